// Built for a newer CPU.
#include "kernels.h"

float FAST(const float *x, int n) {
    float sum = 1;
#ifdef OWN_LOOP
    for (int i = 0; i < n; i++) sum += x[i];
#endif
    return squares(x, n) + sum;
}

#ifdef INITIALISER
struct Table {
    float values[64];
    NOINLINE Table() { for (int i = 0; i < 64; i++) values[i] = i * scale; }
    static volatile float scale;
};
volatile float Table::scale = 2;
Table table;
#endif
