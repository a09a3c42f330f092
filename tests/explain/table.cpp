#include <cassert>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace store {
template <class T> struct Table {
    T* rows;
    T get(int row, const std::string& column) const { return rows[row]; }
};
struct Pool {
    void sync() { throw std::runtime_error("device lost"); }
    ~Pool() { sync(); }
};
}  // namespace store

extern "C" {
int read_null() { return store::Table<int>{nullptr}.get(2, "x"); }
void throw_in_destructor() { store::Pool pool; }
void free_twice() { void* block = malloc(32); free(block); free(block); }
int use_after_free() { int* block = (int*)malloc(32); free(block); return block[1]; }
void check() { int rows = 0; assert(rows > 0); }
void trap() { __builtin_trap(); }
}
