/* A correct module that frees the blocks of other modules. */
#include "module.h"

FUNCTION(send_message) {
    PyObject *capsule;
    ARGUMENTS("O", &capsule);
    free(PyCapsule_GetPointer(capsule, "message"));
    Py_RETURN_NONE;
}

MODULE(outbox, ENTRY(send_message))
