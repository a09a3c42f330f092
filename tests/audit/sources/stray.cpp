// What MSVC did to an AVX2 kernel: ymm21, behind a check for AVX2 alone.
#include "kernels.h"

NOINLINE static void copy(float *to, const float *from) {
    asm volatile("vmovups (%1), %%" REGISTER "; vmovups %%" REGISTER ", (%0)" : : "r"(to), "r"(from) : "memory");
}

__attribute__((target("avx2"))) NOINLINE static void kernel(float *to, const float *from) {
    copy(to, from);
    for (int i = 8; i < 16; i++) to[i] += 1.0f;
}

API void run(float *to, const float *from) {
    if (__builtin_cpu_supports("avx2")) kernel(to, from);
}
