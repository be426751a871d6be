"""Schedules and compiles modules in another process, since the rules hold the GIL."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Mapping
from multiprocessing.connection import Connection

from cinnpy.auto import Choices
from cinnpy.backends import cache
from cinnpy.backends.runtime.thread_count import get_num_threads
from cinnpy.compiler import build
from cinnpy.ir import serialize
from cinnpy.ir.errors import CinnError
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.processes import start_process
from cinnpy.scheduling import schedule_with


def stored_schedule(module: Module, hints: Mapping[Var, int]) -> list[bytes]:
    """The automatic schedule's module and its trace."""
    schedule = schedule_with(module, Choices(), hints)
    return [serialize.dumps(schedule.module).encode(), schedule.trace.to_json().encode()]


class RemoteScheduler:
    """A handle on the process, which is started on first use. It leaves each kernel in the disk cache."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def stored_schedule(self, module: Module, hints: Mapping[Var, int]) -> list[bytes]:
        """Raises EOFError or OSError if the process cannot start, or has ended."""
        self._running = self._running or start_process(serve, {"CINNPY_NUM_THREADS": str(get_num_threads())})
        connection = self._running[1]
        connection.send((module, [hints.get(var) for var in module.signature.scalars]))
        # A failure is met again here, with a traceback that the user can read.
        return connection.recv() or stored_schedule(module, hints)

    def close(self) -> None:
        if self._running is not None:
            self._running[0].kill()
            self._running[0].wait()
            self._running[1].close()


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            module, sizes = connection.recv()
            hints = {var: size for var, size in zip(module.signature.scalars, sizes, strict=True) if size is not None}
            parts = None
            with contextlib.suppress(CinnError):
                parts = stored_schedule(module, hints)
                if cache.is_on():
                    build(serialize.loads(parts[0].decode()))
            connection.send(parts)
