// A library that never asks about the CPU.
#include "kernels.h"

API float total(const float *x, int n) { return n > 0 ? own_squares(x, n) : 0; }
#ifdef MORE
API float halved(float x) { return x / 2; }
#endif
#ifdef PROGRAM
int main(int count, char **words) { return total((const float *)words, count); }
#endif
