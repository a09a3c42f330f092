/* Planted bugs: blocks that are used or freed after they were freed. */
#include "module.h"
#include <pthread.h>
#include <semaphore.h>

typedef struct Node { struct Node *next; long value; } Node;
static Node *queue;

FUNCTION(enqueue) {
    long value;
    ARGUMENTS("l", &value);
    Node *node = malloc(sizeof *node);
    *node = (Node){queue, value};
    queue = node;
    Py_RETURN_NONE;
}

FUNCTION(drain) {
    long total = 0;
    for (Node *node = queue; node; node = node->next) { /* Bug: the node is gone by now. */
        total += node->value;
        free(node);
    }
    queue = NULL;
    return PyLong_FromLong(total);
}

typedef struct { long state, progress; char title[344]; } Job;
static Job *current;

FUNCTION(start_job) {
    current = malloc(sizeof *current);
    current->state = 1;
    Py_RETURN_NONE;
}

FUNCTION(cancel_job) {
    free(current); /* Bug: the pointer is kept. */
    Py_RETURN_NONE;
}

FUNCTION(finish_job) {
    if (current) current->state = 2;
    current = NULL;
    Py_RETURN_NONE;
}

FUNCTION(run_batch) {
    Job *volatile jobs[16];
    for (int i = 0; i < 16; i++) (jobs[i] = malloc(sizeof(Job)))->state = 1;
    for (int i = 0; i < 16; i++) free(jobs[i]);
    Py_RETURN_NONE;
}

static char *line;

FUNCTION(read_header) {
    const char *text;
    ARGUMENTS("s", &text);
    line = strdup(text);
    if (strchr(line, ':')) Py_RETURN_TRUE;
    free(line); /* Bug: close_reader frees it too. */
    Py_RETURN_FALSE;
}

FUNCTION(close_reader) {
    free(line);
    line = NULL;
    Py_RETURN_NONE;
}

typedef struct { const char *body; long length; } Message;

FUNCTION(new_message) {
    Message *message = malloc(sizeof *message);
    *message = (Message){"hello", 5};
    return PyCapsule_New(message, "message", NULL);
}

FUNCTION(first_letter) {
    PyObject *capsule;
    ARGUMENTS("O", &capsule);
    Message *message = PyCapsule_GetPointer(capsule, "message"); /* Bug: it may have been sent. */
    return PyLong_FromLong(message->body[0]);
}

FUNCTION(discard_message) {
    PyObject *capsule;
    ARGUMENTS("O", &capsule);
    free(PyCapsule_GetPointer(capsule, "message")); /* Bug: it may have been sent. */
    Py_RETURN_NONE;
}

typedef struct { long (*step)(long); long value; } Settings;
static sem_t ready;

static void *run_worker(void *argument) {
    Settings *settings = argument;
    sem_wait(&ready);
    return (void *)(settings->step(settings->value) + 1);
}

FUNCTION(compute) {
    pthread_t thread; void *result; long value;
    ARGUMENTS("l", &value);
    Settings *settings = malloc(sizeof *settings);
    *settings = (Settings){labs, value};
    sem_init(&ready, 0, 0);
    pthread_create(&thread, NULL, run_worker, settings);
    free(settings); /* Bug: the thread has no copy of its own. */
    sem_post(&ready);
    pthread_join(thread, &result);
    return PyLong_FromLong((long)result);
}

MODULE(owners, ENTRY(enqueue), ENTRY(drain), ENTRY(start_job), ENTRY(cancel_job), ENTRY(finish_job),
       ENTRY(run_batch), ENTRY(read_header), ENTRY(close_reader), ENTRY(new_message),
       ENTRY(first_letter), ENTRY(discard_message), ENTRY(compute))
