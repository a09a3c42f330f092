/* Planted bugs: wrong reference counts, and the C API without the GIL. */
#include "module.h"
#include <pthread.h>

FUNCTION(count_true) {
    PyObject *list; long count = 0;
    ARGUMENTS("O!", &PyList_Type, &list);
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        PyObject *item = PyList_GetItem(list, i);
        count += PyObject_IsTrue(item);
        Py_DECREF(item); /* Bug: the reference is borrowed. */
    }
    return PyLong_FromLong(count);
}

FUNCTION(find_setting) {
    PyObject *table, *key;
    ARGUMENTS("O!O", &PyDict_Type, &table, &key);
    PyObject *value = PyDict_GetItem(table, key);
    if (!value) Py_RETURN_NONE;
    return value; /* Bug: the reference is borrowed. */
}

FUNCTION(with_index) {
    PyObject *item; long index;
    ARGUMENTS("lO", &index, &item);
    PyObject *pair = PyTuple_New(2);
    PyTuple_SET_ITEM(pair, 0, PyLong_FromLong(index));
    PyTuple_SET_ITEM(pair, 1, item); /* Bug: this takes a reference that is not ours. */
    return pair;
}

FUNCTION(build_rows) {
    long count;
    ARGUMENTS("l", &count);
    PyObject *rows = PyList_New(count);
    Py_BEGIN_ALLOW_THREADS /* Bug: the loop makes objects. */
    for (long i = 0; i < count; i++) PyList_SET_ITEM(rows, i, PyBytes_FromStringAndSize("row of text", 11));
    Py_END_ALLOW_THREADS
    return rows;
}

static void *notify_listener(void *listener) {
    PyObject *result = PyObject_CallFunction(listener, "s", "done"); /* Bug: no PyGILState_Ensure. */
    Py_XDECREF(result);
    return NULL;
}

FUNCTION(download) {
    PyObject *listener; pthread_t thread;
    ARGUMENTS("O", &listener);
    Py_BEGIN_ALLOW_THREADS
    pthread_create(&thread, NULL, notify_listener, listener);
    pthread_join(thread, NULL);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

MODULE(objects, ENTRY(count_true), ENTRY(find_setting), ENTRY(with_index), ENTRY(build_rows),
       ENTRY(download))
