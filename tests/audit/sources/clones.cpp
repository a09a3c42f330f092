// Dispatch by the compiler and the loader.
#include "kernels.h"

__attribute__((target_clones("avx512f", "avx2", "default"))) float cloned(const float *x, int n) SQUARES
API float total(const float *x, int n) { return cloned(x, n); }
