# cython: language_level=3, boundscheck=False, wraparound=False, freethreading_compatible=True
"""Planted bugs in Cython."""
from cpython.ref cimport Py_DECREF
from libc.stdlib cimport calloc, free, malloc


cdef void spread(double *out, int length, int taps) noexcept nogil:
    cdef int i, j
    for i in range(length):
        for j in range(taps):
            out[i + j] += 0.25


def convolve(int length, int taps):
    cdef double *out = <double *>calloc(length, sizeof(double))  # Bug: the result is longer.
    spread(out, length, taps)
    first = out[0]
    free(out)
    return first


cdef class Table:
    cdef double **rows

    def __cinit__(self):
        self.rows = <double **>malloc(sizeof(double *))
        self.rows[0] = <double *>calloc(8, sizeof(double))

    def close(self):
        free(self.rows[0])
        free(self.rows)  # Bug: nothing records that the table is closed.

    def corner(self):
        return self.rows[0][0]


cdef class Stream:
    cdef char *window

    def __cinit__(self):
        self.window = <char *>malloc(600)

    def finish(self):
        free(self.window)  # Bug: the pointer is kept.

    def __dealloc__(self):
        free(self.window)


def unregister(dict handlers, key):
    handler = handlers.pop(key)
    Py_DECREF(handler)  # Bug: Cython releases it too.


def label_sizes(long[::1] labels, double[::1] sizes):
    cdef Py_ssize_t i
    for i in range(labels.shape[0]):
        sizes[labels[i]] = 1.5 + i  # Bug: a label is not checked.


cdef class Recorder:
    cdef double *samples
    cdef Py_ssize_t count

    def __init__(self, double[::1] target):
        self.samples, self.count = &target[0], target.shape[0]  # Bug: the array is not kept.

    def record(self, double value):
        cdef Py_ssize_t i
        for i in range(self.count):
            self.samples[i] = value
