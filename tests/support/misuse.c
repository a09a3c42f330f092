/* Misuses of memory for AddressSanitizer and valgrind to find. The argument chooses one. */
#include <stdlib.h>
#include <string.h>

#define APART __attribute__((noinline))
char table[8];

APART char *make(void) { return calloc(13, 1); }
APART void release(char *block) { free(block); }
APART void release_again(char *block) { free(block); }
APART void fill(volatile char *block, int at) { block[at] = 1; }
APART void copy(char *block, size_t size) { memset(block, 1, size); }
APART int peek(volatile char *block, int at) { return block[at]; }
APART int follow(char **block) { return *block[0]; }

int main(int count, char **words) {
    char *block = make(), local[8] = "";
    switch (words[1][0]) {
    case 'o': fill(block, 13); fill(block, 14); break;
    case 'u': fill(block, -2); break;
    case 'm': copy(block, 12 + count); break;
    case 'r': release(block); peek(block, 4); break;
    case 'd': release(block); release_again(block); break;
    case 'g': fill(table, 8); break;
    case 's': fill(local, 8); break;
    case 'f': release(block); return follow((char **)block);
    case 'n': peek(block, 13); fill(0, 0); break;
    }
    return 0;
}
