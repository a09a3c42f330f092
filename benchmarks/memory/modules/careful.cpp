// Correct code that a guard could break. Each function returns True if all was as promised.
#include "module.h"
#include <immintrin.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <string>
#include <vector>

#define CHECK(condition) if (!(condition)) return PyErr_Format(PyExc_AssertionError, #condition)

// Keeps the compiler from removing an allocation, or from assuming its alignment.
template <class T> static T *opaque(T *pointer) { asm volatile("" : "+r"(pointer) : : "memory"); return pointer; }
static bool aligned(void *pointer, size_t to) { return (uintptr_t)opaque(pointer) % to == 0; }

FUNCTION(sse) {
    for (size_t size = 16; size < 200; size++) {
        for (void *block : {malloc(size), calloc(size, 1), realloc(opaque(malloc(3)), size)}) {
            _mm_store_ps((float *)opaque(block), _mm_set1_ps(1));
            CHECK(aligned(block, 16));
            free(block);
        }
    }
    Py_RETURN_TRUE;
}

__attribute__((target("avx"))) static void store_avx(void *block) {
    _mm256_store_ps((float *)opaque(block), _mm256_set1_ps(1));
    opaque(block);
}

FUNCTION(avx) {
    struct alignas(64) Line { float values[16]; };
    for (size_t to = 32; to <= 16384; to *= 2) {
        void *first;
        CHECK(posix_memalign(&first, to, 100) == 0);
        for (void *block : {first, aligned_alloc(to, to), memalign(to, 33)}) {
            CHECK(aligned(block, to));
            if (__builtin_cpu_supports("avx")) store_avx(block);
            free(block);
        }
    }
    std::vector<Line> lines(3);
    CHECK(aligned(lines.data(), 64));
    Py_RETURN_TRUE;
}

FUNCTION(tagged_pointers) {
    for (size_t size = 8; size < 64; size++) {
        uintptr_t tagged = (uintptr_t)opaque(malloc(size)) | 5;
        char *block = (char *)(tagged & ~(uintptr_t)7);
        memset(opaque(block), 1, size);
        free(opaque(block));
    }
    Py_RETURN_TRUE;
}

FUNCTION(realloc_chain) {
    char *block = NULL;
    size_t old = 0;
    for (size_t size : {1, 7, 4096, 4097, 13, 300000, 4095, 5000000, 2, 64}) {
        block = (char *)opaque(realloc(block, size));
        for (size_t i = 0; i < std::min(old, size); i++) CHECK(block[i] == char(old));
        memset(block, char(size), old = size);
    }
    CHECK(opaque(realloc(block, SIZE_MAX / 4)) == NULL && opaque(block)[63] == 64);
    memset(block, 0, malloc_usable_size(block));
    free(opaque(block));
    Py_RETURN_TRUE;
}

FUNCTION(zero_sizes) {
    void *first = opaque(malloc(0)), *second = opaque(calloc(0, 8)), *third = PyMem_Malloc(0);
    CHECK(first && second && third && first != second);
    CHECK((third = PyMem_Realloc(third, 0)));
    volatile size_t huge = SIZE_MAX / 2 + 2;
    CHECK(opaque(calloc(huge, 2)) == NULL);
    free(first), free(second), free(opaque((void *)NULL)), PyMem_Free(third);
    delete[] opaque(new int[0]);
    Py_RETURN_TRUE;
}

FUNCTION(many_blocks) {
    std::vector<long *> blocks;
    for (long i = 0; i < 100000; i++) blocks.push_back(new long(i));
    for (long i = 0; i < 100000; i++) { CHECK(*blocks[i] == i); delete blocks[i]; }
    Py_RETURN_TRUE;
}

FUNCTION(forked) {
    char *shared = opaque(strdup("parent")), *own = (char *)opaque(calloc(40, 1));
    int status;
    if (pid_t child = fork()) {
        waitpid(child, &status, 0);
    } else {
        own = (char *)opaque(realloc(own, 9000));
        own[8999] = own[0] = 1;
        free(opaque(own)), free(shared), free(opaque(malloc(5)));
        _exit(0);
    }
    CHECK(status == 0 && own[0] == 0 && !strcmp(shared, "parent"));
    free(shared), free(own);
    Py_RETURN_TRUE;
}

FUNCTION(libc_blocks) {
    std::string text(5000, 'x');  // libstdc++ and this module resize and free each other's blocks.
    text += "\nend\n";
    FILE *file = fmemopen(text.data(), text.size(), "r");
    size_t size = 4;
    char *line = (char *)malloc(size), *printed;
    CHECK(getline(&line, &size, file) == 5001 && getline(&line, &size, file) == 4);
    char *copy = (char *)realloc(opaque(strdup(line)), 100);
    CHECK(asprintf(&printed, "%s!", copy) == 5);
    free(line), free(copy), free(printed), fclose(file);
    Py_RETURN_TRUE;
}

static void *allocate_masked(void *block) {
    sigset_t all, after;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (int i = 1; i < 200; i++) free(opaque(memset(malloc(i), 0, i)));
    free(block);
    pthread_sigmask(SIG_BLOCK, NULL, &after);
    return sigismember(&after, SIGSEGV) && sigismember(&after, SIGTRAP) ? malloc(9) : NULL;
}

FUNCTION(blocked_signals) {
    struct sigaction before, after;
    sigaction(SIGSEGV, NULL, &before);
    pthread_t threads[4];
    for (pthread_t &thread : threads) pthread_create(&thread, NULL, allocate_masked, malloc(9));
    for (pthread_t thread : threads) {
        void *block;
        pthread_join(thread, &block);
        CHECK(block);
        free(block);
    }
    sigaction(SIGSEGV, NULL, &after);
    CHECK(before.sa_handler == after.sa_handler);
    Py_RETURN_TRUE;
}

FUNCTION(give_away) { return PyCapsule_New(malloc(21), "message", NULL); }

MODULE(careful, ENTRY(sse), ENTRY(avx), ENTRY(tagged_pointers), ENTRY(realloc_chain),
       ENTRY(zero_sizes), ENTRY(many_blocks), ENTRY(forked), ENTRY(libc_blocks),
       ENTRY(blocked_signals), ENTRY(give_away))
