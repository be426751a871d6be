"""Reductions across the threads of a block.

Threads whose indices differ only in low bits combine by butterfly shuffles. The remaining partial results ("parts") go
through shared memory, where every thread combines the same parts in the same order. So all threads get bitwise
identical results: the built-in combiners commute exactly, and a user's gets its operands in the threads' order.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cinnpy.backends.cuda.limits import MAX_THREADS_PER_BLOCK
from cinnpy.ir.expr import FALSE, ONE, TRUE, ZERO, Buffer, Const, Expr, Load, Var, index
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.operators import all_of, select
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.fragment import WARP
from cinnpy.ir.nodes.stmt import GPU_VARS, THREAD_AXES, Allocate, Barrier, Body, For, Stmt, Store, ThreadReduce, guarded

_FEW_PARTS = 8  # up to this many, reading them all in each thread beats splitting them and shuffling
_MAX_SERIAL_PARTS = 16  # more parts than this are first combined by a tree reduction


@dataclass(frozen=True, eq=False)
class Shuffle(Stmt):
    """Sets `place` to the `value` of the lane whose number differs in the bits of `distance`."""

    place: Load
    value: Load
    distance: int
    members: Expr  # a bit for each lane of the warp that exists

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.place, self.value, self.members


def expand_reductions(body: Body, launch: Mapping[str, Expr], in_loop: bool = False) -> Body:
    expanded: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, ThreadReduce):
            expanded += _ThreadReduction(stmt, launch).expand(in_loop)
        else:
            repeats = in_loop or isinstance(stmt, For)
            expanded.append(stmt.with_bodies(lambda inner: expand_reductions(inner, launch, repeats)))  # noqa: B023
    return tuple(expanded)


class _ThreadReduction:
    """Expands one `ThreadReduce`.

    A team is the set of threads that share one result. It divides into shuffle groups, each of which is reduced by
    shuffles to one part.
    """

    def __init__(self, stmt: ThreadReduce, launch: Mapping[str, Expr]) -> None:
        self._stmt = stmt
        self._distances: list[int] = []
        self._thread: Expr = ZERO
        self._team: Expr = ZERO
        self._part: Expr = ZERO
        self._rank: Expr = ZERO  # within the shuffle group
        self._threads: Expr = ONE
        self._teams: Expr = ONE
        self._parts: Expr = ONE
        for axis in THREAD_AXES:
            if launch.get(axis, ONE) is not ONE:
                self._add_axis(GPU_VARS[axis], launch[axis], axis in stmt.axes)
        self._theirs = self._registers("theirs")
        self._merged = self._registers("merged")

    def _add_axis(self, position: Var, extent: Expr, is_reduced: bool) -> None:
        if is_reduced:
            stride, count = index.as_int(self._threads), index.as_int(extent)
            shuffle_group = math.gcd(count, WARP // stride) if count and stride and WARP % stride == 0 else 1
            self._rank += position % shuffle_group * (1 << len(self._distances))
            self._distances += [(stride or 0) << bit for bit in range(shuffle_group.bit_length() - 1)]
            self._part += position // shuffle_group * self._parts
            self._parts *= extent // shuffle_group
        else:
            self._team += position * self._teams
            self._teams *= extent
        self._thread += position * self._threads
        self._threads *= extent

    def _registers(self, role: str) -> tuple[Load, ...]:
        return tuple(Load(Buffer(role, (ONE,), cell.dtype, memory="local"), (ZERO,)) for cell in self._stmt.cells)

    def expand(self, in_loop: bool) -> Body:
        body = self._butterfly(self._distances)
        if self._parts is not ONE:
            body += self._through_shared(in_loop)
        registers = self._theirs + (self._merged if len(self._merged) > 1 else ())
        return (Allocate(tuple(cell.buffer for cell in registers), body),) if body else ()

    def _combine(self, theirs: tuple[Load, ...], is_first: Expr = TRUE) -> Body:
        stmt = self._stmt
        operands = [select(is_first, *pair) for pair in zip(stmt.cells + theirs, theirs + stmt.cells, strict=True)]
        rule = substituter(dict(zip(stmt.ours + stmt.theirs, operands, strict=True)))
        values = tuple(map(rule, stmt.combined))
        if len(values) == 1:
            return _assign(stmt.cells, values)
        return _assign(self._merged, values) + _assign(stmt.cells, self._merged)

    def _butterfly(self, distances: list[int]) -> Body:
        # If the block size is symbolic, the mask names the whole warp: lanes that do not exist count as exited.
        members = _lanes(WARP)
        if (threads := index.as_int(self._threads)) and threads % WARP:
            in_whole_warp = index.less(self._thread, threads - threads % WARP) if threads > WARP else FALSE
            members = select(in_whole_warp, members, _lanes(threads % WARP))
        body: Body = ()
        for distance in distances:
            pairs = zip(self._theirs, self._stmt.cells, strict=True)
            body += tuple(Shuffle(theirs, ours, distance, members) for theirs, ours in pairs)
            is_first = index.less(self._thread % (2 * distance), distance) if self._stmt.in_order else TRUE
            body += self._combine(self._theirs, is_first)
        return body

    def _through_shared(self, in_loop: bool) -> Body:
        cells, count = self._stmt.cells, index.as_int(self._parts)
        size = (self._teams * self._parts,)
        scratch = [Buffer(f"{cell.buffer.name}_parts", size, cell.dtype, memory="shared") for cell in cells]

        def parts(part: Expr) -> tuple[Load, ...]:
            return tuple(Load(buffer, (part * self._teams + self._team,)) for buffer in scratch)

        is_leader = index.less(self._rank, 1) if self._distances else TRUE
        # In a loop, some thread may still be reading the last iteration's parts.
        body: Body = (Barrier(),) * in_loop + guarded(is_leader, _assign(parts(self._part), cells)) + (Barrier(),)
        readers = math.gcd(count, 1 << len(self._distances)) if count and count > _FEW_PARTS else 1
        left = self._parts
        if self._stmt.in_order:
            readers = 1
        elif count is None or count // readers > _MAX_SERIAL_PARTS:
            readers, left = 1, index.minimum(left, _MAX_SERIAL_PARTS)
            half = 1 << ((count or MAX_THREADS_PER_BLOCK) - 1).bit_length() - 1
            while half >= _MAX_SERIAL_PARTS:
                folds = all_of([is_leader, index.less(self._part, half), index.less(self._part + half, self._parts)])
                fold = self._combine(parts(self._part + half)) + _assign(parts(self._part), cells)
                body += (*guarded(folds, fold), Barrier())
                half //= 2
        first, step = self._rank % readers, Var("part")
        body += _assign(cells, parts(first))
        if (steps := left // readers) is not ONE:
            kind = "unroll" if isinstance(steps, Const) and steps.value <= WARP else "serial"
            body += (For(step, steps, self._combine(parts(first + step * readers)), kind, ONE),)
        body += self._butterfly(self._distances[: readers.bit_length() - 1])
        return (Allocate(tuple(scratch), body),)


def _assign(places: tuple[Load, ...], values: tuple[Expr, ...]) -> Body:
    return tuple(Store(place, value) for place, value in zip(places, values, strict=True))


def _lanes(count: int) -> Expr:
    return Const((1 << count) - 1, DType.uint32)
