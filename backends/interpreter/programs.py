"""Runs a program after the passes. Each GPU thread is a generator, which pauses at barriers and for its warp."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from cinnpy.backends.interpreter.expressions import Element, Evaluator, Known
from cinnpy.backends.interpreter.externs import call_extern
from cinnpy.backends.interpreter.memory import IN_FLIGHT, Accessor, Memory, Team, Violation
from cinnpy.ir.errors import CinnError
from cinnpy.ir.expr import ONE, Buffer, Expr, Fault, Var
from cinnpy.ir.nodes.fragment import WARP
from cinnpy.ir.nodes.intrinsic import Point, Register, Staged
from cinnpy.ir.nodes.program import Nest, Program
from cinnpy.ir.nodes.stmt import (
    BLOCK_AXES,
    GPU_VARS,
    THREAD_AXES,
    Allocate,
    AwaitCopies,
    Barrier,
    Body,
    Call,
    Check,
    CommitCopies,
    For,
    If,
    IfDistinct,
    Issue,
    Prefetch,
    Stmt,
    Store,
    ThreadReduce,
)


@dataclass(eq=False)
class _Thread:
    position: Element
    variables: Known
    local: dict[Buffer, Memory] = field(default_factory=dict)
    # Its groups of asynchronous stores that have not landed. The last is still open.
    copies: list[list[tuple[Memory, Element, Any]]] = field(default_factory=lambda: [[]])


class ProgramRun:
    """One call of a program. `arrays` are dense, and an output among them is updated in place."""

    def __init__(self, program: Program, scalars: Known, arrays: Mapping[Buffer, NDArray[Any]]) -> None:
        self._program = program
        self._scalars = scalars
        self._evaluate = Evaluator(
            lambda buffer, element: self._memory(buffer).read(element, self._accessor), _no_faults
        )
        self._thread = _Thread((), scalars)
        self._accessor: Accessor = {}
        self._failure = 0
        self._shared: dict[Buffer, Memory] = {}
        self._global = {
            buffer: Memory(buffer, (array.size,), array.reshape(-1), buffer not in program.signature.outputs)
            for buffer, array in arrays.items()
        }
        for buffer in itertools.chain(program.signature.outputs, *program.workspace):
            if buffer not in self._global:
                self._global[buffer] = self._allocate(buffer)

    def run(self) -> dict[Buffer, NDArray[Any]]:
        for phase in self._program.phases:
            var, extent = phase[0].host_loop or (Var("once"), ONE)
            for step in range(*self._values(extent)):
                self._scalars[var] = step
                for nest in phase:
                    self._launch(nest)
        if self._failure:
            failure = self._program.failures[self._failure - 1]
            raise failure.error(failure.message)
        return {
            buffer: self._global[buffer].result().reshape(self._values(*buffer.shape))
            for buffer in self._program.signature.outputs
        }

    def _values(self, *roots: Expr) -> tuple[Any, ...]:
        return self._evaluate(roots, dict(self._thread.variables))

    def _allocate(self, buffer: Buffer) -> Memory:
        return Memory(buffer, self._values(buffer.size))

    def _memory(self, buffer: Buffer) -> Memory:
        return self._thread.local.get(buffer) or self._shared.get(buffer) or self._global[buffer]

    def _launch(self, nest: Nest) -> None:
        extents = {axis: self._values(extent)[0] for axis, extent in nest.launch}
        blocks, threads = (
            list(itertools.product(*[range(extents.get(axis, 1)) for axis in axes]))
            for axes in (BLOCK_AXES, THREAD_AXES)
        )
        grid = Team("the GPU blocks {} and {}")
        for block in blocks if threads else ():
            try:
                self._run_block(nest, grid, block, threads)
            except Violation as violation:
                where = f"In kernel {nest.name}, thread {self._thread.position} of GPU block {block}"
                where = where if self._program.target.is_gpu else f"After the passes, the nest {nest.name}"
                raise CinnError(f"{where} {violation}.") from None

    def _run_block(self, nest: Nest, grid: Team, block: Element, positions: list[Element]) -> None:
        self._shared = {}
        threads = [
            _Thread(position, {**self._scalars, **dict(zip(GPU_VARS.values(), block + position, strict=True))})
            for position in positions
        ]
        runs = {thread: self._body(nest.body) for thread in threads}
        in_order = sorted(threads, key=lambda thread: thread.position[::-1])
        warps = [in_order[first : first + WARP] for first in range(0, len(threads), WARP)]
        team = Team(_BETWEEN_BARRIERS)

        def advance(warp: list[_Thread]) -> Stmt | None:
            while True:
                stops = []
                for thread in warp:
                    self._thread, self._accessor = thread, {grid: block, team: thread.position} if nest.launch else {}
                    stops.append(next(runs[thread], None))
                    _require_converged(stops[-1], stops[0], warp[0])
                if not isinstance(stops[0], Issue):
                    return stops[0]
                self._issue(stops[0], warp)

        while True:
            stop = advance(warps[0])
            for warp in warps[1:]:
                _require_converged(advance(warp), stop, threads[0])
            if stop is None:
                return
            if isinstance(stop, ThreadReduce):  # it may compile to shuffles, so it is no memory barrier
                self._reduce(stop, in_order)
            else:
                team = Team(_BETWEEN_BARRIERS)

    def _reduce(self, stmt: ThreadReduce, threads: list[_Thread]) -> None:
        self._accessor = {}
        groups: dict[Element, list[_Thread]] = {}
        for thread in threads:
            others = tuple(at for axis, at in zip(THREAD_AXES, thread.position, strict=True) if axis not in stmt.axes)
            groups.setdefault(others, []).append(thread)
        for group in groups.values():
            total: tuple[Any, ...] = ()
            for self._thread in group:
                cells = self._values(*stmt.cells)
                operands: Known = dict(zip(stmt.ours + stmt.theirs, total + cells, strict=False))
                total = self._evaluate(stmt.combined, {**self._thread.variables, **operands}) if total else cells
            for self._thread in group:
                for cell, value in zip(stmt.cells, total, strict=True):
                    self._memory(cell.buffer).write(self._values(*cell.indices), value, self._accessor)

    def _body(self, body: Body) -> Iterator[Stmt]:
        """Runs the current thread, and yields each statement at which it has to wait for the others."""
        for stmt in body:
            match stmt:
                case Store(place=place):
                    if place.mask is None or self._values(place.mask)[0]:
                        *element, value = self._values(*place.indices, stmt.value)
                        memory = self._memory(place.buffer)
                        if stmt.asynchronous:
                            self._thread.copies[-1].append((memory, tuple(element), value))
                            value = IN_FLIGHT
                        (memory.add if stmt.atomic else memory.write)(tuple(element), value, self._accessor)
                case If():
                    yield from self._body(stmt.then if self._values(stmt.condition)[0] else stmt.otherwise)
                case For():
                    yield from self._loop(stmt)
                case Allocate():
                    self._enter(stmt)
                    yield from self._body(stmt.body)
                case IfDistinct():
                    yield from self._body(stmt.body)
                case Check():
                    if self._values(stmt.failed)[0]:
                        self._failure = self._failure or stmt.code
                case Call():
                    inputs = [self._memory(x) if isinstance(x, Buffer) else self._values(x)[0] for x in stmt.inputs]
                    call_extern(stmt, inputs, self._memory(stmt.output), self._accessor)
                case CommitCopies():
                    self._thread.copies.append([])
                case AwaitCopies(pending):
                    while len(self._thread.copies) > pending + 1:
                        for memory, at, value in self._thread.copies.pop(0):
                            memory.land(at, value, self._accessor)
                case Issue() if not stmt.intrinsic.cuda:
                    self._issue(stmt, [self._thread])
                case Barrier() | ThreadReduce() | Issue():
                    yield stmt
                case _:
                    assert isinstance(stmt, Prefetch), f"the passes leave no {type(stmt).__name__}"

    def _issue(self, stmt: Issue, threads: list[_Thread]) -> None:
        """Runs the instruction's definition, on the registers of one thread or of a warp."""
        intrinsic = stmt.intrinsic
        if intrinsic.cuda and len(threads) < WARP:
            raise Violation(f"runs {intrinsic.name} in a warp of only {len(threads)} threads")

        def cells(register: Register, staged: Staged) -> Callable[[Point], tuple[Memory, Element]]:
            if not intrinsic.cuda:
                return lambda point: (threads[0].local[staged.buffer], (staged.position(point, intrinsic.extents),))
            slots = [(thread.local[staged.buffer], (slot,)) for thread in threads for slot in range(register.slots)]
            own = operator.itemgetter(*register.axes)
            found = dict(zip(map(own, register.lanes), slots, strict=True))
            return lambda point: found[own(point)]

        inputs, result = (
            {x.value: cells(x, staged) for x, staged in stmt.registers},
            cells(intrinsic.result, stmt.result),
        )
        total, reducer = intrinsic.result.value, intrinsic.reducer
        formula = reducer.combine((total,), intrinsic.values) if reducer else intrinsic.values
        for point in itertools.product(*map(range, intrinsic.extents)):
            (value,) = self._evaluate(formula, {var: Memory.peek(*cell(point)) for var, cell in inputs.items()})
            Memory.write(*result(point), value, {})

    def _loop(self, loop: For) -> Iterator[Stmt]:
        outer, members = self._accessor, _CONCURRENT.get(loop.kind)
        team = members and Team(members)
        for iteration in range(*self._values(loop.start, loop.stop)):
            self._thread.variables[loop.var] = iteration
            if team:
                self._accessor = {**outer, team: iteration}
            yield from self._body(loop.body)
        if team:
            self._accessor = outer

    def _enter(self, allocate: Allocate) -> None:
        for buffer in allocate.buffers:
            if buffer.memory != "shared" or not self._program.target.is_gpu:
                self._thread.local[buffer] = self._allocate(buffer)
            elif buffer not in self._shared:
                # Re-entering the allocation is not a barrier: the memory is the same, so keep its access history.
                self._shared[buffer] = self._allocate(buffer)


_CONCURRENT = {"vectorize": "lanes {} and {} of a vector", "parallel": "iterations {} and {} of a parallel loop"}
_BETWEEN_BARRIERS = "threads {} and {}, with no barrier between them"


def _require_converged(stop: Stmt | None, expected: Stmt | None, leader: _Thread) -> None:
    if stop is not expected:
        what = next((x.intrinsic.name for x in (stop, expected) if isinstance(x, Issue)), "a barrier")
        raise Violation(
            f"makes {what} divergent: it {_describe(stop)}, while thread {leader.position} {_describe(expected, stop)}"
        )


def _describe(stop: Stmt | None, rival: Stmt | None = None) -> str:
    if isinstance(stop, Issue):
        return f"runs {stop.intrinsic.name}"
    return "has finished" if stop is None else "waits at a barrier" if rival is None else "waits at another"


def _no_faults(fault: Fault) -> None:
    raise AssertionError("the passes turn every fault into a check")
