"""The thread pool that builds a graph's kernels.

LLVM and NVRTC release the GIL, so one kernel compiles while another is still being lowered in Python.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

from cinnpy.ir.support.locks import PerProcessLock

_THREADS = 3  # one in LLVM, one waiting for it, and one in Python
_SWITCH_SECONDS = 2e-4  # the GIL switch interval: each of a kernel's dozens of LLVM calls waits this long to return
_YOUNG_OBJECTS = 100_000  # with the default GC threshold, Python rescans all of PyTorch's heap again and again
_lock = PerProcessLock()


@contextmanager
def builders() -> Iterator[Executor]:
    """The pool. Only one graph uses it at a time, because it changes the GIL switch interval and the GC threshold."""
    with _lock(), _tuned_interpreter():
        executor = ThreadPoolExecutor(_THREADS)
        try:
            yield executor
            executor.shutdown()
        finally:
            executor.shutdown(wait=False, cancel_futures=True)


@contextmanager
def _tuned_interpreter() -> Iterator[None]:
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
    gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG_OBJECTS), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)
