"""Reductions across the threads of a block.

Threads whose numbers differ only in low bits combine by butterfly shuffles. What that leaves goes through shared
memory, where every thread combines the same parts in the same order. Combiners commute, so all end with the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cinnpy.backends.cuda.limits import MOST_THREADS, WARP
from cinnpy.ir.expr import FALSE, ONE, TRUE, ZERO, Buffer, Const, Expr, Load, Var, index
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.operators import all_of, select
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.stmt import GPU_VARS, THREAD_AXES, Allocate, Barrier, Body, For, Stmt, Store, ThreadReduce, guarded

_FEW_PARTS = 8  # each thread reads this many faster than a warp shares them out and shuffles
_MOST_IN_TURN = 16  # more parts than this are first folded in halves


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
            expanded += _Reduction(stmt, launch).expand(in_loop)
        else:
            repeats = in_loop or isinstance(stmt, For)
            expanded.append(stmt.with_bodies(lambda inner: expand_reductions(inner, launch, repeats)))  # noqa: B023
    return tuple(expanded)


class _Reduction:
    """A team is the threads that share one result. Shuffles combine each crew of it into one of its parts."""

    def __init__(self, stmt: ThreadReduce, launch: Mapping[str, Expr]) -> None:
        self._stmt = stmt
        self._distances: list[int] = []
        self._thread: Expr = ZERO
        self._team: Expr = ZERO
        self._part: Expr = ZERO
        self._rank: Expr = ZERO  # within the crew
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
            crew = math.gcd(count, WARP // stride) if count and stride and WARP % stride == 0 else 1
            self._rank += position % crew * (1 << len(self._distances))
            self._distances += [(stride or 0) << bit for bit in range(crew.bit_length() - 1)]
            self._part += position // crew * self._parts
            self._parts *= extent // crew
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

    def _combine(self, theirs: tuple[Load, ...]) -> Body:
        stmt = self._stmt
        rule = substituter(dict(zip(stmt.ours + stmt.theirs, stmt.cells + theirs, strict=True)))
        values = tuple(map(rule, stmt.combined))
        if len(values) == 1:
            return _assign(stmt.cells, values)
        return _assign(self._merged, values) + _assign(stmt.cells, self._merged)

    def _butterfly(self, distances: list[int]) -> Body:
        # With a size among the extents, whole warps are named: lanes that do not exist count as having exited.
        members = _lanes(WARP)
        if (threads := index.as_int(self._threads)) and threads % WARP:
            in_whole_warp = index.less(self._thread, threads - threads % WARP) if threads > WARP else FALSE
            members = select(in_whole_warp, members, _lanes(threads % WARP))
        body: Body = ()
        for distance in distances:
            pairs = zip(self._theirs, self._stmt.cells, strict=True)
            body += tuple(Shuffle(theirs, ours, distance, members) for theirs, ours in pairs)
            body += self._combine(self._theirs)
        return body

    def _through_shared(self, in_loop: bool) -> Body:
        cells, count = self._stmt.cells, index.as_int(self._parts)
        size = (self._teams * self._parts,)
        scratch = [Buffer(f"{cell.buffer.name}_parts", size, cell.dtype, memory="shared") for cell in cells]

        def parts(part: Expr) -> tuple[Load, ...]:
            return tuple(Load(buffer, (part * self._teams + self._team,)) for buffer in scratch)

        leads = index.less(self._rank, 1) if self._distances else TRUE
        # In a loop, some thread may still be reading the last iteration's parts.
        body: Body = (Barrier(),) * in_loop + guarded(leads, _assign(parts(self._part), cells)) + (Barrier(),)
        readers = math.gcd(count, 1 << len(self._distances)) if count and count > _FEW_PARTS else 1
        left = self._parts
        if count is None or count // readers > _MOST_IN_TURN:
            readers, left = 1, index.minimum(left, _MOST_IN_TURN)
            half = 1 << ((count or MOST_THREADS) - 1).bit_length() - 1
            while half >= _MOST_IN_TURN:
                folds = all_of([leads, index.less(self._part, half), index.less(self._part + half, self._parts)])
                fold = self._combine(parts(self._part + half)) + _assign(parts(self._part), cells)
                body += (*guarded(folds, fold), Barrier())
                half //= 2
        first, turn = self._rank % readers, Var("part")
        body += _assign(cells, parts(first))
        if (turns := left // readers) is not ONE:
            kind = "unroll" if isinstance(turns, Const) else "serial"
            body += (For(turn, turns, self._combine(parts(first + turn * readers)), kind, ONE),)
        body += self._butterfly(self._distances[: readers.bit_length() - 1])
        return (Allocate(tuple(scratch), body),)


def _assign(places: tuple[Load, ...], values: tuple[Expr, ...]) -> Body:
    return tuple(Store(place, value) for place, value in zip(places, values, strict=True))


def _lanes(count: int) -> Expr:
    return Const((1 << count) - 1, DType.uint32)
