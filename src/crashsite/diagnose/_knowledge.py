"""What we know of crashes, as tables. Patterns are regular expressions."""

from msgspec import Struct

from crashsite.model import Kind


class KnownCause(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """Applies when every condition that it sets holds."""

    cause: str
    advice: tuple[str, ...] = ()
    kinds: tuple[Kind, ...] = ()
    message: str | None = None
    native_function: str | None = None
    fault_file: str | None = None


class Knowledge(Struct, kw_only=True, frozen=True):
    system_modules: tuple[str, ...]
    """The OS, the C and C++ runtimes and crash handlers: never blamed."""
    system_functions: tuple[str, ...]
    """The same, where it is linked statically into another module."""
    interpreter_modules: tuple[str, ...]
    """CPython and the glue through which it calls native code."""
    helper_functions: tuple[str, ...]
    """Functions that only carry out a death, or an allocation, for their caller."""
    python_noise: tuple[str, ...]
    """Files of the test runner and the import system."""
    signals: dict[str, Kind]
    exit_codes: dict[int, Kind]
    messages: tuple[tuple[str, Kind], ...]
    """The first that matches the dying message decides the kind."""
    abort_functions: tuple[tuple[str, Kind], ...]
    """The first that matches a frame of an abort decides the kind."""
    causes: tuple[KnownCause, ...]


STICKY_GPU_ERRORS = (
    r"(?:CUDA|HIP)\b.{0,80}(?:an illegal (?:memory access|instruction) was encountered"
    r"|device-side assert triggered|misaligned address|unspecified launch failure"
    r"|uncorrectable ECC error|the launch timed out)",
    r"\b(?:cuda|hip)Error(?:IllegalAddress|IllegalInstruction|Assert|MisalignedAddress"
    r"|LaunchFailure|LaunchTimeout|HardwareStackError|InvalidPc|ECCUncorrectable)\b",
    r"\bCUDA_ERROR_(?:ILLEGAL_ADDRESS|ILLEGAL_INSTRUCTION|ASSERT|MISALIGNED_ADDRESS"
    r"|LAUNCH_FAILED|LAUNCH_TIMEOUT|HARDWARE_STACK_ERROR|INVALID_PC|ECC_UNCORRECTABLE)\b",
    r"\bHSA_STATUS_ERROR_(?:MEMORY_APERTURE_VIOLATION|MEMORY_FAULT|EXCEPTION)\b",
    r"Memory access fault by GPU",
    r"\b(?:UR|ZE)_RESULT_ERROR_DEVICE_LOST\b",
)
"""Errors after which each later GPU call in the same process fails too."""

GPU_ERRORS = (
    *STICKY_GPU_ERRORS,
    r"Segmentation fault from GPU|block: \[[\d,]+\], thread: \[[\d,]+\] Assertion",
)

HEAP_ERRORS = (
    r"(?:free|malloc|realloc|calloc|munmap_chunk|malloc_consolidate|mremap_chunk|_int_\w+"
    r"|tcache_thread_shutdown)\(\): (?:invalid|double|corrupt|unaligned|unsorted|memory|mismatch"
    r"|smallbin|largebin|too many|chunks)|double free or corruption \("
    r"|corrupted (?:double-linked list|size vs\. prev_size)|invalid fastbin entry \("
    r"|Fatal glibc error: .*alloc|malloc\.c:\d+: \w+: Assertion|_PyMem_Debug\w+: bad "
    r"|malloc: (?:\*\*\* error for object|Incorrect checksum|Heap corruption|[Dd]ouble free)"
    r"|Attempt to free invalid pointer"
)

_CAUSES = (
    KnownCause(
        message=r"Must construct a Q\w*Application",
        cause="A Qt object was created before the QApplication",
        advice=("Create a QApplication first, in a session fixture (pytest-qt has `qapp`).",),
    ),
    KnownCause(
        native_function=r"^(?:PyThread_exit_thread|_?_?pthread_exit)$",
        kinds=("cpp-exception", "abort"),
        cause="A daemon thread was still inside native code when Python shut down",
        advice=("Stop and join daemon threads before the program ends.",),
    ),
    KnownCause(
        kinds=("bus-error",),
        fault_file=r"^/dev/shm/",
        cause="Shared memory could not be backed: /dev/shm is full, or the segment was truncated",
        advice=("df -h /dev/shm", "In Docker, raise --shm-size."),
    ),
    KnownCause(
        kinds=("bus-error",),
        fault_file=r".",
        cause="A memory-mapped file was truncated, or its disk filled, while it was mapped",
        advice=("Write a new file and rename it, instead of overwriting one that is mapped.",),
    ),
)

BUILT_IN = Knowledge(
    system_modules=(
        r"(?:libc|libm|libdl|librt|libpthread|libutil)(?:-[\d.]+)?\.so",
        r"ld-|libc\.musl-|linux-vdso|\[vdso\]",
        r"lib(?:stdc\+\+|c\+\+|c\+\+abi|gcc_s|unwind)[.-]",
        r"lib(?:a|t|l|ub|hwa)san[.-]|libclang_rt\.",
    ),
    system_functions=(
        r"faulthandler_(?:fatal_error|dump|user|exc_handler)|_Py_Dump(?:Stack|Traceback)",
        r"__restore_rt$|abort$|raise$|__assert_fail",
        r"__cxa_(?:throw|rethrow|call_terminate|call_unexpected|pure_virtual)|__gxx_personality",
        r"std::terminate$|__cxxabiv1::|__gnu_cxx::__verbose_terminate|_Unwind_",
    ),
    interpreter_modules=(
        r"(?:lib)?python[\d.]*[dmt]*(?:\.so[\d.]*)?$",
        r"_ctypes\.|libffi[.-]|_cffi_backend\.",
    ),
    helper_functions=(
        r"(?i)(?:^|::|_)(?:abort|fatal|panic|die)(?:_internal|_?error\w*|_fmt)?$",
        r"(?i)(?:assert(?:ion)?|check)_?fail|(?:^|::)(?:__throw_|throw_exception)",
        r"^(?:std|core)::(?:panicking|panic|sys|process|rt|alloc|result|option|slice::index)::",
        r"^(?:__rustc::)?_*rust_(?:panic|begin_unwind|start_panic|abort|oom|alloc_error)",
        r"^alloc::(?:alloc|raw_vec)::|^__clang_call_terminate$|^qt_(?:message|assert)|^qAbort",
        r"LogMessage|^c10::(?:Error|detail::torch)|^os__exit|^os_kill|^signal_raise_signal",
    ),
    python_noise=(
        r"[\\/](?:_pytest|pluggy|xdist|execnet|pytest|unittest|crashsite[\\/]agent)[\\/]",
        r"^<frozen (?:importlib|runpy)|[\\/]runpy\.py$|[\\/]py\.?test$",
    ),
    signals={
        "SIGSEGV": "segfault",
        "SIGBUS": "bus-error",
        "SIGILL": "illegal-instruction",
        "SIGFPE": "arithmetic",
        "SIGABRT": "abort",
        "SIGTRAP": "abort",
        "SIGSYS": "killed",
    },
    exit_codes={},
    messages=(
        *((pattern, "gpu-fault") for pattern in GPU_ERRORS),
        (HEAP_ERRORS, "heap-corruption"),
        (r"has overflowed its stack|Cannot recover from stack overflow", "stack-overflow"),
        (r"terminate called|terminating due to uncaught exception", "cpp-exception"),
        (r"^Fatal Python error: ", "fatal-python-error"),
    ),
    abort_functions=(
        (r"^malloc_printerr$", "heap-corruption"),
        (r"^std::terminate$|^__cxa_(?:throw|rethrow)$|^__gxx_personality", "cpp-exception"),
        (r"^_?Py_FatalError|^fatal_error_exit$", "fatal-python-error"),
    ),
    causes=_CAUSES,
)
