// A dispatcher and its fallback, built for any CPU. STYLE picks how it chooses.
#include "kernels.h"

NOINLINE float slow(const float *x, int n) { return FALLBACK(x, n) + 1.0f; }

typedef float (*Kernel)(const float *, int);

#if STYLE == 1  // a branch
API float total(const float *x, int n) {
    return __builtin_cpu_supports("avx512f") ? FAST(x, n) : slow(x, n);
}
#elif STYLE == 2  // a pointer, overwritten at load time
static volatile Kernel kernel = slow;
__attribute__((constructor)) static void choose() {
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f")) kernel = FAST;
}
API float total(const float *x, int n) { return kernel(x, n); }
#elif STYLE == 3  // a pointer, chosen each time
NOINLINE static Kernel choose() { return __builtin_cpu_supports("avx512f") ? FAST : slow; }
API float total(const float *x, int n) { return choose()(x, n); }
#elif STYLE == 4  // a flag that CPUID set earlier
#include <cpuid.h>
static int capable;
NOINLINE static bool probe() {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX512F);
}
__attribute__((constructor)) static void remember() { capable = probe(); }
API float total(const float *x, int n) { return capable ? FAST(x, n) : slow(x, n); }
#elif STYLE == 5  // a flag that travels through a structure and an argument
struct Context { int capable; };
API void prepare(Context *context) { context->capable = __builtin_cpu_supports("avx512f"); }
NOINLINE float pick(int capable, const float *x, int n) { return capable ? FAST(x, n) : slow(x, n); }
API float total(Context *context, const float *x, int n) { return pick(context->capable, x, n) * 2; }
#elif STYLE == 6  // a check that fails by a call that never returns
#include <stdlib.h>
API float total(const float *x, int n) {
    if (__builtin_expect(!__builtin_cpu_supports("avx512f"), 0)) exit(1);
    if (__builtin_expect(n == 7, 0)) n = rand();
    return FAST(x, n) + 1;
}
#elif STYLE == 7  // an answer through a pointer to the stack
NOINLINE static void probe(int *capable) { *capable = __builtin_cpu_supports("avx512f"); }
API float total(const float *x, int n) {
    int capable = 0;
    probe(&capable);
    return capable ? FAST(x, n) : slow(x, n);
}
#elif STYLE == 8  // three levels
float middle(const float *x, int n);
API float total(const float *x, int n) {
    if (__builtin_cpu_supports("avx512f")) return FAST(x, n);
    return __builtin_cpu_supports("avx2") ? middle(x, n) : slow(x, n);
}
#endif
