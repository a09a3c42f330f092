/* An extension that damages Python's objects, or calls the C API without the GIL. */
#include <Python.h>

static PyObject *lose_type(PyObject *self, PyObject *object) {
    object->ob_type = NULL;
    Py_RETURN_NONE;
}

static PyObject *scribble_type(PyObject *self, PyObject *object) {
    object->ob_type = (PyTypeObject *)0x4141414141414141;
    Py_RETURN_NONE;
}

static PyObject *release(PyObject *self, PyObject *object) {
    Py_DECREF(object);
    Py_RETURN_NONE;
}

static PyObject *bystander(PyObject *self, PyObject *list) {
    return PyBool_FromLong(PyTuple_Check(PyList_GET_ITEM(list, 0)));
}

static PyObject *pass_null(PyObject *self, PyObject *object) {
    return PyLong_FromSsize_t(PyList_Size(NULL));
}

static PyObject *raise_unlocked(PyObject *self, PyObject *object) {
    Py_BEGIN_ALLOW_THREADS
    PyErr_SetString(PyExc_ValueError, "no");
    Py_END_ALLOW_THREADS
    return NULL;
}

static PyObject *allocate_unlocked(PyObject *self, PyObject *object) {
    Py_BEGIN_ALLOW_THREADS
    PyMem_Free(PyMem_Malloc(8));
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *keep_allocating_unlocked(PyObject *self, PyObject *object) {
    Py_BEGIN_ALLOW_THREADS
    for (;;) PyMem_Free(PyMem_Calloc(1, 500));
    Py_END_ALLOW_THREADS
}

static PyObject *null_unlocked(PyObject *self, PyObject *object) {
    Py_BEGIN_ALLOW_THREADS
    *(volatile int *)0 = 1;
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

#define METHOD(name) {#name, name, METH_O}
static PyMethodDef methods[] = {
    METHOD(lose_type), METHOD(scribble_type), METHOD(release), METHOD(bystander),
    METHOD(pass_null), METHOD(raise_unlocked), METHOD(allocate_unlocked),
    METHOD(keep_allocating_unlocked), METHOD(null_unlocked), {0},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "damage", 0, -1, methods};
PyMODINIT_FUNC PyInit_damage(void) { return PyModule_Create(&module); }
