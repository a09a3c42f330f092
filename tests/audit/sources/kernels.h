#ifdef _WIN32
#define API extern "C" __declspec(dllexport)
#else
#define API extern "C" __attribute__((visibility("default")))
#endif
#define NOINLINE __attribute__((noipa))
#ifndef FAST
#define FAST fast
#endif

#define SQUARES \
    { float sum = 0; for (int i = 0; i < n; i++) sum += x[i] * x[i]; return sum; }

// Every object that calls this has a copy, and the linker keeps the first.
NOINLINE inline float squares(const float *x, int n) SQUARES
NOINLINE static float own_squares(const float *x, int n) SQUARES

float FAST(const float *x, int n);
