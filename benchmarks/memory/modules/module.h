/* What each hand-written module needs. A function takes its arguments as a tuple. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define FUNCTION(name) static PyObject *name(PyObject *self, PyObject *args)
#define ARGUMENTS(...) if (!PyArg_ParseTuple(args, __VA_ARGS__)) return NULL
#define ENTRY(name) {#name, name, METH_VARARGS, NULL}

#ifdef Py_GIL_DISABLED
#define GIL_SLOT {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#else
#define GIL_SLOT
#endif

#define MODULE(name, ...) \
    static PyMethodDef methods[] = {__VA_ARGS__, {NULL}}; \
    static PyModuleDef_Slot slots[] = {GIL_SLOT {0, NULL}}; \
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, #name, NULL, 0, methods, slots}; \
    PyMODINIT_FUNC PyInit_##name(void) { return PyModuleDef_Init(&module); }
