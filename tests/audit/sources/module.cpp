// A Python module with one dispatched method, and one that may forget the check.
#include <Python.h>
#include "kernels.h"

static float data[64];

static PyObject *careful(PyObject *, PyObject *) {
    return PyFloat_FromDouble(__builtin_cpu_supports("avx512f") ? FAST(data, 64) : 0);
}

static PyObject *careless(PyObject *, PyObject *args) {
    int n;
    if (!PyArg_ParseTuple(args, "i", &n)) return NULL;
    return PyFloat_FromDouble(FALLBACK(data, n));
}

static PyMethodDef methods[] = {
    {"careful", careful, METH_NOARGS, NULL}, {"careless", careless, METH_VARARGS, NULL}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "module", NULL, -1, methods};
PyMODINIT_FUNC PyInit_module() { return PyModule_Create(&module); }
