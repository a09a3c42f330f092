// A library that never asks about the CPU.
#include "kernels.h"

API float total(const float *x, int n) { return n > 0 ? own_squares(x, n) : 0; }
#ifdef MORE
API float halved(float x) { return x / 2; }
#endif
#ifdef PROGRAM
int main(int count, char **words) { return total((const float *)words, count); }
#endif
#ifdef SSE3
API void twice() { asm volatile("movddup %xmm0, %xmm1"); }
#endif
#ifdef MANY
template <int N> NOINLINE float scaled(float x) { return x * N + scaled<N - 1>(x); }
template <> float scaled<0>(float x) { return x; }
template float scaled<99>(float);
#endif
