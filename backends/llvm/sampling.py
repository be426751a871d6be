"""Finds the share of a kernel's time that each stage takes, even where stages are fused and run on many threads.

A copy of the kernel is built in which each thread stores the number of its current stage in a word of its own. Another
thread looks at those words every 100 microseconds or so, and divides each tick among the threads that are in a stage.
Marks are added after the last pass, so they change none of the passes' decisions.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import resources
from string import Template
from typing import Any

import numpy as np

from cinnpy.backends.kernel import Kernel, Timing
from cinnpy.backends.llvm.codegen.statements import Mark
from cinnpy.backends.llvm.machine import Machine
from cinnpy.backends.llvm.runtime import loader
from cinnpy.backends.runtime.thread_count import MAX_THREADS
from cinnpy.ir.expr import Number, Var
from cinnpy.ir.nodes.program import Nest, Program
from cinnpy.ir.nodes.stmt import Body, For, Stmt, walk
from cinnpy.ir.planning.origins import Blocks, Origins

_SLOT_WORDS = 16  # so that no two threads write one cache line
_MIN_TICKS, _MAX_ROUNDS = 1000, 5


def time_stages(
    kernel: Kernel,
    program: Program,
    args: Sequence[Any],
    scalars: dict[Var, Number],
    build: Callable[[Program], Kernel],
) -> Timing:
    seconds, origins = kernel.benchmark(*args), Origins(kernel.module)
    blocks = [name for nest in program.nests for name in origins.of_nest(nest)]
    if len(blocks) < 2:
        return Timing(seconds, {(name,): seconds for name in blocks}, scalars)
    # A slot for each thread of the pool and for the caller, and an empty one that ends the table.
    table = np.zeros((MAX_THREADS + 2, _SLOT_WORDS), np.int64)
    marker = _Marker(origins, Mark(0, _sampler().address("word_of_thread"), table.ctypes.data))
    marked = build(replace(program, nests=tuple(map(marker.nest, program.nests))))
    ticks, stop = np.zeros(len(marker.stages) + 1), ctypes.c_int32(0)
    sample = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(_sampler().address("sample"))
    watcher = threading.Thread(target=sample, args=(table.ctypes.data, ticks.ctypes.data, ctypes.byref(stop)))
    watcher.start()
    try:
        for _ in range(_MAX_ROUNDS):
            marked_seconds = marked.benchmark(*args)
            if ticks.sum() >= _MIN_TICKS:
                break
    finally:
        stop.value = 1
        watcher.join()
    total = float(ticks.sum())
    shares = ticks[1:] / total if total else np.full(len(marker.stages), 1 / max(len(marker.stages), 1))
    stages = dict(zip(marker.stages, (seconds * shares).tolist(), strict=True))
    return Timing(seconds, stages, scalars, round(total), marked_seconds / seconds)


class _Marker:
    """Inserts a `Mark` before each maximal statement that belongs to one stage. `idle` is the mark for no stage."""

    def __init__(self, origins: Origins, idle: Mark) -> None:
        self._origins, self._idle = origins, idle
        self.stages: dict[Blocks, int] = {}

    def nest(self, nest: Nest) -> Nest:
        return replace(nest, body=(*self._body(nest, nest.body), self._idle))

    def _body(self, nest: Nest, body: Body) -> Body:
        marked: list[Stmt] = []
        current: Blocks = ()
        for stmt in body:
            blocks = self._origins.of(nest, (stmt,))
            if len(blocks) > 1 and _can_time_separately(stmt):
                stmt, current = stmt.with_bodies(lambda inner: self._body(nest, inner)), ()
                if isinstance(stmt, For) and stmt.kind == "parallel":  # a thread that has no more to do is in no stage
                    stmt = replace(stmt, body=(*stmt.body, self._idle))
            elif blocks and blocks != current:
                marked.append(replace(self._idle, stage=self.stages.setdefault(blocks, len(self.stages) + 1)))
                current = blocks
            marked.append(stmt)
        return tuple(marked)


def _can_time_separately(stmt: Stmt) -> bool:
    """Stages interleaved in an innermost loop overlap in the processor, so they cannot be timed separately."""
    if not isinstance(stmt, For):
        return bool(stmt.bodies)
    return stmt.kind != "vectorize" and any(isinstance(x, For) and x.kind != "vectorize" for x in walk(stmt.body))


@functools.cache
def _sampler() -> loader.LoadedLibrary:
    text = (resources.files(__package__) / "runtime" / "sampler.ll").read_text(encoding="utf-8")
    return loader.load(Machine.host().object_code(Template(text).substitute(slot_bytes=8 * _SLOT_WORDS)))
