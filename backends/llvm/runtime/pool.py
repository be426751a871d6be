"""The runtime that compiled code calls: a thread pool and an allocator, written in LLVM IR in `runtime/`.

    struct runtime {
        int32_t (*parallel_for)(struct runtime *, task *, void *closure, int64_t count);
        int32_t (*claim)(struct cursor *);
        void *(*allocate)(int64_t bytes);  /* aligned to 64 bytes, or null */
        void (*release)(void *);           /* takes null too */
        int32_t threads;
    };
    struct cursor { int64_t begin, end; /* then the pool's own fields */ };
    typedef int32_t task(void *closure, struct cursor *);

`parallel_for` calls the task at most once on each thread, with a first chunk of the iterations in the cursor:

    do { for (i = cursor->begin; i < cursor->end; i++) ...; } while (runtime->claim(cursor));

It returns 0, or the nonzero status of a task, in which case some iterations may not have run. If the pool is already in
use, as in a nested call, the caller runs its whole loop serially. Threads are started lazily.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from importlib import resources
from string import Template

from cinnpy.backends import cache
from cinnpy.backends.llvm.machine import LLVM_LOCK, Machine
from cinnpy.backends.llvm.runtime import loader
from cinnpy.backends.runtime import thread_count
from cinnpy.ir.support.locks import critical_section

RUNTIME_SYMBOL = "cinnpy_runtime"
# The positions of the runtime's fields, in units of a pointer.
PARALLEL_FOR, CLAIM, ALLOCATE, RELEASE, THREADS = range(5)

_library: loader.LoadedLibrary | None = None


def runtime_ir(machine: Machine, standalone: bool = True) -> str:
    """A standalone module sizes the pool itself, and `RUNTIME_SYMBOL` is its only external definition."""
    parts = ["pool", "heap", machine.triple.partition("-")[0], "darwin" if "-apple-" in machine.triple else "linux"]
    parts += ["standalone"] if standalone else ["hosted", "openmp", "sequence", "fingerprint"]
    folder = resources.files(__package__)
    text = "\n".join((folder / f"{part}.ll").read_text(encoding="utf-8") for part in parts)
    return Template(text).substitute(max_threads=thread_count.MAX_THREADS)


@functools.cache
def runtime_address() -> int:
    """The address of this process's runtime, which is compiled on first use."""
    address = _loaded().address(RUNTIME_SYMBOL)
    setting = ctypes.c_int32.from_address(address + THREADS * ctypes.sizeof(ctypes.c_void_p))
    thread_count.watch(lambda count: setattr(setting, "value", count))
    return address


@functools.cache
def native_function(name: str) -> Callable[[int, int, int], int]:
    """The function of sequence.ll or fingerprint.ll. Each takes three words, and releases the GIL."""
    return ctypes.CFUNCTYPE(*[ctypes.c_uint64] * 4)(_loaded().address(f"cinnpy_{name}"))


class GuestRuntime(ctypes.Structure):
    """The runtime for kernels that run among another library's operators, with a thread count of its own."""

    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("parallel_for", "claim", "allocate", "release")],
        ("threads", ctypes.c_int32),
        *[(name, ctypes.c_void_p) for name in ("GOMP_parallel", "omp_get_thread_num")],
    )

    @staticmethod
    def of(library: ctypes.CDLL) -> GuestRuntime:
        """The runtime that uses the OpenMP team of `library`, or the pool's workers if `library` has no OpenMP.

        A process has only one OpenMP runtime structure, which every call of this method rebinds.
        """
        guest = GuestRuntime.from_address(_loaded().address("cinnpy_openmp_runtime"))
        try:
            for name in ("GOMP_parallel", "omp_get_thread_num"):
                setattr(guest, name, ctypes.cast(getattr(library, name), ctypes.c_void_p))
        except AttributeError:
            return GuestRuntime(*(ctypes.c_void_p * THREADS).from_address(runtime_address()), 1)
        return guest


def _loaded() -> loader.LoadedLibrary:
    global _library
    with critical_section(), LLVM_LOCK:
        _library = _library or _load()
    return _library


def _load() -> loader.LoadedLibrary:
    thread_count.get_num_threads()  # refuses a bad CINNPY_NUM_THREADS before anything is loaded
    host, process = Machine.host(), ctypes.CDLL(None)
    # In glibc, pthread_atfork is a static wrapper around this function, which is why the IR passes a fourth argument.
    at_fork = getattr(process, "__register_atfork", None) or process.pthread_atfork
    imports = {"pthread_atfork": ctypes.cast(at_fork, ctypes.c_void_p).value or 0}
    (code,) = cache.cached(
        ["pool", *host.cache_key],
        lambda: [host.object_code(runtime_ir(host, standalone=False), optimize=False, quick=not cache.is_on())],
    )
    library = loader.load(code, imports)
    # Workers run this code until the process ends, so it has to outlive the interpreter's clean-up.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    return library
