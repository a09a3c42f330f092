// Ways to die that real packages showed. Each is called through ctypes.
#include <elf.h>
#include <sys/mman.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>

#define NOINLINE __attribute__((noinline))

int *volatile nowhere;
volatile size_t large = 1 << 28;

namespace ops {
template <int N> NOINLINE std::function<void()> schema() { return [] { nowhere[N] = N; }; }

struct CheckLog {
    NOINLINE ~CheckLog() {
        fputs("/src/a.cc:7:  Check failed: ok\nBad status: no\n", stderr);
        abort();
    }
};
}  // namespace ops

struct Object {
    Elf64_Ehdr header;
    Elf64_Shdr sections[4];
    Elf64_Sym symbols[2];
    char names[32];
};
struct Entry {
    Entry *next, *previous;
    Object *object;
    size_t size;
};

// mov dword ptr [0], eax
static void (*compile())() {
    void *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0);
    return reinterpret_cast<void (*)()>(memcpy(code, "\x89\x04\x25\0\0\0\0", 7));
}

extern "C" {
struct {
    int version, action;
    Entry *relevant, *first;
} __jit_debug_descriptor = {1};

void generated_nameless() { compile()(); }
void generated_named() {
    auto code = compile();
    static Object object = {.names = "\0_ZN5model4stepEv"}, other;
    memcpy(object.header.e_ident, "\177ELF\2\1", 6);
    object.header.e_type = ET_REL;
    object.header.e_shoff = offsetof(Object, sections);
    object.header.e_shnum = 4;
    object.sections[1] = {.sh_type = SHT_PROGBITS, .sh_addr = Elf64_Addr(code), .sh_size = 7};
    object.sections[2] = {0, SHT_SYMTAB, 0, 0, offsetof(Object, symbols), sizeof object.symbols, 3};
    object.sections[3] = {.sh_type = SHT_STRTAB, .sh_offset = offsetof(Object, names)};
    object.symbols[1] = {1, STT_FUNC, 0, 1, 0, 7};
    static Entry last = {0, 0, &object, sizeof object}, first = {&last, 0, &other, sizeof other};
    __jit_debug_descriptor.first = &first;
    code();
}

void big_frame() {
    auto *buffer = static_cast<volatile char *>(alloca(large));
    for (size_t i = large; i--;) buffer[i] = 0;
}
void first_lambda() { ops::schema<1>()(); }
void second_lambda() { ops::schema<2>()(); }
void first_check() { ops::CheckLog(); }
void second_check() { nowhere = 0; ops::CheckLog(); }
void paragraph() {
    fputs("starting\nThe pool is not reentrant.\n\n - Use another one.\n\n", stderr);
    abort();
}
void damage_heap() {
    void *volatile blocks[60];
    for (auto &block : blocks) block = malloc(90000);
    free(blocks[55]);
    auto *links = static_cast<volatile size_t *>(blocks[55]);
    links[0] = links[1] = 16;
    blocks[0] = malloc(80000);
}
void free_wild() { void *volatile wild = reinterpret_cast<void *>(4096); free(wild); }
void trap() { __builtin_trap(); }
}
