"""Schedules and builds a graph's kernels on all the cores, unless the disk cache has them.

Each thread hands its modules to a process of its own. A few modules are not worth starting those: LLVM and NVRTC
release the GIL, so one kernel still compiles while another is scheduled.
"""

from __future__ import annotations

import gc
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import NamedTuple

from tqdm import tqdm

import cinnpy as cn
from cinnpy.backends.cache import cached
from cinnpy.backends.kernel import Kernel
from cinnpy.ir import serialize
from cinnpy.ir.expr import Var
from cinnpy.ir.support.dump import is_dumping
from cinnpy.ir.support.locks import PerProcessLock
from cinnpy.jit.remote import RemoteScheduler, stored_schedule
from cinnpy.jit.stored import machine_key

_THREADS = 3  # with no processes: one in LLVM, one waiting for it, and one in Python
_MODULES_PER_PROCESS, _MAX_PROCESSES = 3, 16
_PATIENCE = 5  # seconds before a progress bar is shown
_SWITCH_SECONDS = 2e-4  # the GIL switch interval: each of a kernel's dozens of LLVM calls waits this long to return
_YOUNG_OBJECTS = 100_000  # with the default GC threshold, Python rescans all of PyTorch's heap again and again
_lock = PerProcessLock()


class Built(NamedTuple):
    kernel: Kernel
    schedule: Callable[[], cn.Schedule]  # replays the trace, which only a report needs


class Builders:
    def __init__(self, count: int) -> None:
        processes = min(cn.get_num_threads(), count // _MODULES_PER_PROCESS, _MAX_PROCESSES)
        self._is_remote = processes > 1 and not is_dumping()
        self._executor = ThreadPoolExecutor(processes if self._is_remote else _THREADS)
        self._remotes = defaultdict[int, RemoteScheduler](RemoteScheduler)  # by thread
        self._futures: list[Future[Built]] = []

    def built(self, schedule: cn.Schedule) -> Future[Built]:
        return self._submit(lambda: Built(cn.build(schedule), lambda: schedule))

    def scheduled(self, module: cn.Module, hints: Mapping[Var, int]) -> Future[Built]:
        """Builds the automatic schedule."""
        machine = "" if module.target.is_gpu else machine_key(module.target)  # the rules do not ask the driver

        def build() -> Built:
            text, trace = cached(["group", machine, (module, hints)], lambda: self._stored_schedule(module, hints))

            def replayed() -> cn.Schedule:
                cn.Trace.from_json(trace.decode()).apply(schedule := cn.Schedule(module))
                return schedule

            return Built(cn.build(serialize.loads(text.decode())), replayed)

        return self._submit(build)

    def _submit(self, build: Callable[[], Built]) -> Future[Built]:
        self._futures.append(self._executor.submit(build))
        return self._futures[-1]

    def _stored_schedule(self, module: cn.Module, hints: Mapping[Var, int]) -> list[bytes]:
        if self._is_remote and not module.target.is_gpu:
            try:
                return self._remotes[threading.get_ident()].stored_schedule(module, hints)
            except (EOFError, OSError) as error:
                if self._is_remote:
                    self._is_remote = False
                    warnings.warn(f"cinnpy compiles in one process, as a worker failed: {error!r}", stacklevel=1)
        return stored_schedule(module, hints)

    def wait(self) -> None:
        done = as_completed(self._futures)
        for future in tqdm(done, "cinnpy: compiling", len(self._futures), leave=False, unit="kernel", delay=_PATIENCE):
            future.result()

    def close(self) -> None:
        self._is_remote = False
        self._executor.shutdown(wait=False, cancel_futures=True)
        for remote in list(self._remotes.values()):
            remote.close()


@contextmanager
def building(count: int) -> Iterator[Builders]:
    """Builders for about `count` modules, which have finished when the block ends."""
    builders = Builders(count)
    try:
        yield builders
        builders.wait()
    finally:
        builders.close()


@contextmanager
def tuned_interpreter() -> Iterator[None]:
    """Only one graph is compiled at a time, because this changes the GIL switch interval and the GC threshold."""
    with _lock():
        interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
        sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
        gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG_OBJECTS), *thresholds[1:])
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)
            sys.setswitchinterval(interval)
