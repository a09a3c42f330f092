"""The table of causes that can be recognised from a crash. The first that applies is given."""

from msgspec import Struct

from crashsite.model import Kind, Phase


class KnownCause(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    """A rule that names the cause of a crash. It applies when each condition that it sets holds."""

    cause: str
    advice: tuple[str, ...] = ()
    certain: bool = True
    """If not, the conditions only suggest the cause, and it is offered as a thing to check."""

    kinds: tuple[Kind, ...] = ()
    phases: tuple[Phase, ...] = ()
    free_threaded: bool | None = None
    message: str | None = None
    output: str | None = None
    """The message, or a line printed shortly before it."""
    native_function: str | None = None
    native_module: str | None = None
    python_frame: str | None = None
    """Any frame, as `file:function` with forward slashes."""
    fault_file: str | None = None
    variable: str | None = None
    """Any recorded environment variable, as `NAME=value`."""
    package: str | None = None
    """Any installed package, as `name==version`."""
    gpu: str | None = None


PATTERN_FIELDS = (
    "message",
    "output",
    "native_function",
    "native_module",
    "python_frame",
    "fault_file",
    "variable",
    "package",
    "gpu",
)

_OPENMP = (
    "List the copies: python -m threadpoolctl -i numpy MODULE",
    "Install those packages from one source (all conda or all pip), so that they share one.",
)
_NUMPY = ("Upgrade or rebuild the extension, or go back: python -m pip install 'numpy<2'",)
_SPAWN = ("Start children afresh: multiprocessing.set_start_method('spawn')",)
_JOIN = ("Stop and join daemon threads before the program ends.",)
_SHM = ("df -h /dev/shm", "In Docker, raise --shm-size.")
_FLOAT32 = ("Use float32 on this device, or skip the test where the device lacks fp64.",)
_GIL = ("See whether it goes away with the GIL: PYTHON_GIL=1 {rerun}",)
_MEMORY = ("Use less memory or fewer parallel workers, or raise the memory limit.",)
_FORKED = r"multiprocessing/popen_fork\.py:_launch$"
_FAULTS: tuple[Kind, ...] = ("segfault", "bus-error", "abort", "heap-corruption")

CAUSES = (
    KnownCause(
        output=r"OMP: Error #15",
        cause="Two copies of the OpenMP runtime were loaded",
        advice=_OPENMP,
    ),
    KnownCause(
        output=r"compiled using NumPy 1\.x cannot be run|_ARRAY_API not found"
        r"|compiled against (?:ABI|API) version 0x|numpy\.\w+ size changed.*Expected \d+",
        kinds=(*_FAULTS, "cpp-exception", "fatal-python-error", "exception"),
        cause="An extension was built for another NumPy ABI than the installed one",
        advice=_NUMPY,
    ),
    KnownCause(
        message=r"^symbol lookup error: ",
        cause="A library called a function that none of those loaded has",
        advice=(
            "Rebuild it against the installed libraries, or install the versions it was built for.",
            "Meet it at import instead: LD_BIND_NOW=1 {rerun}",
        ),
    ),
    KnownCause(
        output=r"OpenBLAS ?: .*too many memory regions|OpenBLAS blas_thread_init: .*failed",
        kinds=_FAULTS,
        cause="OpenBLAS had more threads than it, or this system, allows",
        advice=("Give it fewer: OPENBLAS_NUM_THREADS=4 {rerun}",),
    ),
    KnownCause(
        output=r"Cannot re-initialize (?:CUDA|XPU) in forked subprocess",
        cause="The process was forked after its parent had initialised the GPU",
        advice=_SPAWN,
    ),
    KnownCause(
        message=r"CUDA (?:driver )?(?:error: )?initiali[sz]ation",
        python_frame=_FORKED,
        cause="The process was forked after its parent had initialised CUDA",
        advice=_SPAWN,
    ),
    KnownCause(
        output=r"in progress in another thread when fork\(\) was called"
        r"|fork\(\) called from a process already using GNU OpenMP",
        cause="The process was forked while its parent had threads",
        advice=_SPAWN,
    ),
    KnownCause(
        message=r"Must construct a Q\w*Application",
        cause="A Qt object was created before the QApplication",
        advice=("Create a QApplication first, in a session fixture (pytest-qt has `qapp`).",),
    ),
    KnownCause(
        output=r"[Cc]ould not connect to (?:any X )?display",
        kinds=("abort", "abnormal-exit"),
        cause="Qt found no display",
        advice=("Run without one: QT_QPA_PLATFORM=offscreen {rerun}", "Or: xvfb-run {rerun}"),
    ),
    KnownCause(
        message=r"no Qt platform plugin could be initialized|not find or load the Qt platform",
        cause="Qt could not start its platform plugin: a display or a library is missing",
        advice=(
            "Run without a display: QT_QPA_PLATFORM=offscreen {rerun}",
            "See what is missing: QT_DEBUG_PLUGINS=1 {rerun}",
        ),
    ),
    KnownCause(
        message=r"QThread: Destroyed while thread",
        cause="A QThread was destroyed while it ran",
        advice=("Keep a reference to the thread, and call quit() and wait() before it goes.",),
    ),
    KnownCause(
        native_function=r"^(?:PyThread_exit_thread|_?_?pthread_exit)$",
        kinds=("cpp-exception", "abort"),
        cause="A daemon thread was still inside native code when Python shut down",
        advice=_JOIN,
    ),
    KnownCause(
        message=r"possibly due to daemon threads",
        cause="A daemon thread held a lock when Python shut down",
        advice=_JOIN,
    ),
    KnownCause(
        kinds=("bus-error",),
        fault_file=r"^/dev/shm/",
        cause="Shared memory could not be backed: /dev/shm is full, or the segment was truncated",
        advice=_SHM,
    ),
    KnownCause(
        kinds=("bus-error",),
        fault_file=r".",
        cause="A memory-mapped file was truncated, or its disk filled, while it was mapped",
        advice=("Write a new file and rename it, instead of overwriting one that is mapped.",),
    ),
    KnownCause(
        output=r"unable to (?:write to file|allocate shared memory).*No space left on device",
        cause="/dev/shm is full",
        advice=_SHM,
    ),
    KnownCause(
        output=r"aspect fp64 is not supported|[Dd]ouble type is not supported on this platform"
        r"|(?:does not|doesn't) support (?:fp64|float64|double precision)",
        cause="The code uses double precision (fp64), which this GPU lacks",
        advice=_FLOAT32,
    ),
    KnownCause(
        output=r"no kernel image is available for execution|hipErrorNoBinaryForGpu",
        cause="The package holds no code for this GPU's architecture",
        advice=("Install a build for this GPU, or build with its architecture listed.",),
    ),
    KnownCause(
        message=r"std::bad_alloc|memory allocation of \d+ bytes failed|libgomp: Out of memory"
        r"|Sanitizer: (?:out.of.memory|allocator is out of)|Cannot recover from MemoryErrors",
        cause="Memory ran out, or an absurd amount was asked for",
        advice=_MEMORY,
    ),
    KnownCause(
        message=r"_dealloc: deallocating ",
        cause="Native code gave up references that it did not own, over many earlier calls",
        advice=("Find the call after which sys.getrefcount(None), or that of the object, falls.",),
    ),
    KnownCause(
        kinds=("segfault",),
        phases=("exit",),
        native_module=r"^libjvm\.",
        certain=False,
        cause="The JVM needs its SIGSEGV handler, which pytest's faulthandler removes as it ends",
        advice=("Leave faulthandler out: PYTEST_ADDOPTS=-pno:faulthandler {rerun}",),
    ),
    KnownCause(
        message=r"PyGILState_|must be called with the GIL held|without holding the GIL",
        phases=("exit",),
        certain=False,
        cause="A native thread called into Python while it shut down",
        advice=("Close the extension's pools and clients before the program ends.",),
    ),
    KnownCause(
        message=r"terminate called without an active exception|exception not rethrown",
        phases=("exit",),
        certain=False,
        cause="A daemon thread was still inside native code when Python shut down",
        advice=_JOIN,
    ),
    KnownCause(
        kinds=_FAULTS,
        phases=("exit",),
        python_frame=r"threading\.py:_bootstrap$",
        certain=False,
        cause="A daemon thread was still running when Python shut down",
        advice=_JOIN,
    ),
    KnownCause(
        kinds=("bus-error",),
        output=r"insufficient shared memory|out of shared memory",
        certain=False,
        cause="/dev/shm is full",
        advice=_SHM,
    ),
    KnownCause(
        kinds=_FAULTS,
        native_module=r"^libi?omp",
        variable=r"^KMP_DUPLICATE_LIB_OK=(?i:true|1|yes)",
        certain=False,
        cause="KMP_DUPLICATE_LIB_OK let two copies of the OpenMP runtime load",
        advice=_OPENMP,
    ),
    KnownCause(
        kinds=_FAULTS,
        free_threaded=True,
        variable=r"^PYTHON_GIL=0",
        certain=False,
        cause="PYTHON_GIL=0 keeps the GIL off for an extension that is not safe without it",
        advice=_GIL,
    ),
    KnownCause(
        kinds=_FAULTS,
        free_threaded=True,
        python_frame=r"threading\.py:_bootstrap$",
        certain=False,
        cause="Native code that is not safe without the GIL ran in several threads",
        advice=_GIL,
    ),
    KnownCause(
        kinds=(*_FAULTS, "timeout"),
        python_frame=_FORKED,
        certain=False,
        cause="This is a forked child; its parent's threads, locks and GPU do not survive a fork",
        advice=_SPAWN,
    ),
    KnownCause(
        kinds=(*_FAULTS, "gpu-fault"),
        gpu=r"no fp64",
        certain=False,
        cause="The code uses double precision (fp64), which this GPU lacks",
        advice=_FLOAT32,
    ),
    KnownCause(
        kinds=("bus-error",),
        certain=False,
        cause="A memory-mapped file was truncated, or /dev/shm or a disk is full",
        advice=("df -h /dev/shm .",),
    ),
)
