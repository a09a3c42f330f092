/* Planted bugs: accesses outside a block. */
#include "module.h"
#include <pthread.h>
#include <stdint.h>

static char *copy_name(const char *name, size_t length) {
    char *copy = malloc(length); /* Bug: there is no room for the terminator. */
    memcpy(copy, name, length);
    copy[length] = 0;
    return copy;
}

FUNCTION(normalize) {
    const char *name; Py_ssize_t length;
    ARGUMENTS("s#", &name, &length);
    char *copy = copy_name(name, length);
    PyObject *result = PyUnicode_FromString(copy);
    free(copy);
    return result;
}

static void count_values(uint32_t *bins, const char *data, Py_ssize_t length) {
    for (Py_ssize_t i = 0; i < length; i++) bins[(unsigned char)data[i]] += 1001;
}

FUNCTION(histogram) {
    const char *data; Py_ssize_t length;
    ARGUMENTS("y#", &data, &length);
    uint32_t *bins = calloc(128, sizeof *bins); /* Bug: not all text is ASCII. */
    count_values(bins, data, length);
    PyObject *result = PyBytes_FromStringAndSize((char *)bins, 128 * sizeof *bins);
    free(bins);
    return result;
}

typedef struct { long *values; size_t used, capacity; } Series;

static void push_value(Series *series, long value) {
    if (series->used == series->capacity) {
        series->capacity *= 2; /* Bug: the next line counts in ints. */
        series->values = realloc(series->values, series->capacity * sizeof(int));
    }
    series->values[series->used++] = value;
}

FUNCTION(squares) {
    long count;
    ARGUMENTS("l", &count);
    Series series = {malloc(200 * sizeof(long)), 0, 200};
    for (long i = 0; i < count; i++) push_value(&series, i * i * 2);
    PyObject *result = PyBytes_FromStringAndSize((char *)series.values, count * sizeof(long));
    free(series.values);
    return result;
}

static void shade_rows(float *pixels, int rows, int width) {
    int stride = (width + 15) & ~15;
    for (int y = 0; y < rows; y++)
        for (int x = 0; x < stride; x++) pixels[y * stride + x] = 1.0f + y;
}

FUNCTION(gradient) {
    int rows, width; void *pixels;
    ARGUMENTS("ii", &rows, &width);
    size_t size = sizeof(float) * rows * width; /* Bug: the rows are padded. */
    if (posix_memalign(&pixels, 64, size)) return PyErr_NoMemory();
    shade_rows(pixels, rows, width);
    PyObject *result = PyBytes_FromStringAndSize(pixels, size);
    free(pixels);
    return result;
}

static char *escape_bytes(char *out, const char *data, Py_ssize_t length) {
    for (Py_ssize_t i = 0; i < length; i++) {
        unsigned char byte = data[i];
        if (byte >= ' ') { *out++ = byte; continue; }
        *out++ = '\\'; *out++ = 'x'; *out++ = '0' + byte / 16; *out++ = "0123456789abcdef"[byte % 16];
    }
    return out;
}

FUNCTION(escape) {
    const char *data; Py_ssize_t length;
    ARGUMENTS("y#", &data, &length);
    char *text = PyMem_Malloc(2 * length); /* Bug: an escape has four characters. */
    PyObject *result = PyBytes_FromStringAndSize(text, escape_bytes(text, data, length) - text);
    PyMem_Free(text);
    return result;
}

FUNCTION(end_line) {
    const char *text; Py_ssize_t length;
    ARGUMENTS("y#", &text, &length);
    char *line = PyMem_Malloc(length + 1); /* Bug: the line ends with two characters. */
    memcpy(line, text, length);
    line[length] = '\r';
    line[length + 1] = '\n';
    PyObject *result = PyBytes_FromStringAndSize(line, length + 2);
    PyMem_Free(line);
    return result;
}

static char *write_digits(char *end, long value) {
    long rest = labs(value);
    do *--end = '0' + rest % 10; while (rest /= 10);
    if (value < 0) *--end = '-';
    return end;
}

FUNCTION(format_number) {
    long value; int width;
    ARGUMENTS("li", &value, &width);
    char *field = malloc(width); /* Bug: the width does not count the sign. */
    char *start = write_digits(field + width, value);
    PyObject *result = PyBytes_FromStringAndSize(start, field + width - start);
    free(field);
    return result;
}

static void reflect_edge(double *first, int radius) {
    for (int i = 1; i <= radius; i++) first[-i] = first[i];
}

FUNCTION(pad_signal) {
    int length, radius;
    ARGUMENTS("ii", &length, &radius);
    double *padded = malloc((length + 4) * sizeof *padded); /* Bug: the radius may exceed 4. */
    for (int i = 0; i < length; i++) padded[4 + i] = 0.1 * i;
    reflect_edge(padded + 4, radius);
    PyObject *result = PyBytes_FromStringAndSize((char *)padded, length * sizeof *padded);
    free(padded);
    return result;
}

static unsigned checksum(const unsigned char *packet) {
    uint32_t length, sum = 0;
    memcpy(&length, packet, 4); /* Bug: the packet's own word is trusted. */
    for (uint32_t i = 0; i < length; i++) sum = sum * 31 + packet[4 + i];
    return sum;
}

FUNCTION(receive) {
    const char *data; Py_ssize_t length;
    ARGUMENTS("y#", &data, &length);
    unsigned char *packet = memcpy(malloc(length), data, length);
    unsigned sum = checksum(packet);
    free(packet);
    return PyLong_FromUnsignedLong(sum);
}

typedef struct { double *out; int start, count; } Slice;

static void *fill_slice(void *argument) {
    Slice *slice = argument;
    for (int i = slice->start; i < slice->start + slice->count; i++) slice->out[i] = i * 0.5;
    return NULL;
}

FUNCTION(parallel_ramp) {
    int length; pthread_t threads[4]; Slice slices[4];
    ARGUMENTS("i", &length);
    double *out = malloc(length * sizeof *out);
    int share = (length + 3) / 4; /* Bug: the last share is not cut short. */
    for (int i = 0; i < 4; i++) {
        slices[i] = (Slice){out, i * share, share};
        pthread_create(&threads[i], NULL, fill_slice, &slices[i]);
    }
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    PyObject *result = PyBytes_FromStringAndSize((char *)out, length * sizeof *out);
    free(out);
    return result;
}

MODULE(buffers, ENTRY(normalize), ENTRY(histogram), ENTRY(squares), ENTRY(gradient), ENTRY(escape),
       ENTRY(end_line), ENTRY(format_number), ENTRY(pad_signal), ENTRY(receive), ENTRY(parallel_ramp))
