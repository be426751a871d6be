"""Puts each tile in "warp" memory into registers: every thread keeps the elements that it, and no other, touches.

    C[i * 8 + lane // 4, lane % 4 * 2 + e]   ->   C[i, e]

It proves that of every access, so it relies on nothing that the schedule or an instruction claims.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import ZERO, Buffer, Expr, Load, Var, index
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.walk import load_rewriter
from cinnpy.ir.nodes.fragment import WARP, Digit, digits_of
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import GPU_VARS, Allocate, Body, For, Stmt, buffers_written, transform
from cinnpy.ir.planning.gpu import lane_axes


def distribute_fragments(program: Program) -> Program:
    launches = {nest.body: dict(nest.launch) for nest in program.nests}

    def distributed(body: Body, ranges: Ranges) -> Body:
        has_fragments = any(buffer.memory == "warp" for buffer in buffers_written(body))
        return _Distributor(launches[body]).kernel(body, ranges) if has_fragments else body

    return program.with_bodies(distributed)


class _Distributor:
    def __init__(self, launch: Mapping[str, Expr]) -> None:
        self._lanes: list[dict[Var, int]] = [{} for _ in range(WARP)]
        stride = 1
        for axis in lane_axes(launch):
            extent = index.as_int(launch[axis]) or 1
            for lane, position in enumerate(self._lanes):
                position[GPU_VARS[axis]] = lane // stride % extent
            stride *= extent
        self._layouts: dict[Buffer, tuple[list[Digit], Buffer, Load]] = {}

    def kernel(self, body: Body, ranges: Ranges) -> Body:
        def allocated(stmt: Stmt) -> Body:
            if not isinstance(stmt, Allocate):
                return (stmt,)
            return (
                replace(stmt, buffers=tuple(self._layouts[x][1] if x in self._layouts else x for x in stmt.buffers)),
            )

        return transform(self._body(body, ranges), allocated)

    def _body(self, body: Body, ranges: Ranges) -> Body:
        """Guards are not assumed: under one on the lane, an index would simplify to one that hides its owner."""
        rewrite = load_rewriter(lambda load: self._own(load, ranges) if load.buffer.memory == "warp" else load)

        def rewritten(stmt: Stmt) -> Stmt:
            inner = ranges.within(stmt.var, stmt.stop, stmt.start) if isinstance(stmt, For) else ranges
            return stmt.with_exprs(rewrite).with_bodies(lambda nested: self._body(nested, inner))

        return tuple(map(rewritten, body))

    def _own(self, load: Load, ranges: Ranges) -> Load:
        shown = Load(load.buffer, tuple(simplify(x, ranges) for x in load.indices))
        moving = [self._along_lanes(x) for x in shown.indices]
        table = [[int(evaluate(x, position)) for x in moving] for position in self._lanes]
        slots = [x - part for x, part in zip(shown.indices, moving, strict=True)]
        digits = digits_of(table)
        if digits is None or any(not x.free.isdisjoint(self._lanes[0]) for x in slots):
            _refuse(shown, "does not give each thread of a warp elements of its own")
        if load.buffer not in self._layouts:
            self._layouts[load.buffer] = digits, _share_of(shown, digits), shown
        known, share, first = self._layouts[load.buffer]
        for axis, step, extent in sorted(digits, reverse=True):
            if digits != known or simplify(slots[axis] // step % extent, ranges) is not ZERO:
                _refuse(shown, f"may be in the registers of another thread, going by {first}")
            slots[axis] = simplify(slots[axis] // (step * extent) * step + slots[axis] % step, ranges)
        return Load(share, tuple(slots), load.mask)

    def _along_lanes(self, value: Expr) -> Expr:
        """The terms that depend on the lane alone, from where they are in the first lane."""
        terms = {x: weight for x, weight in index.terms(value)[0].items() if not x.has_load}
        part = index.from_terms({x: weight for x, weight in terms.items() if x.free <= self._lanes[0].keys()})
        return part - int(evaluate(part, self._lanes[0]))


def _share_of(place: Load, digits: list[Digit]) -> Buffer:
    shape, above = list(place.buffer.shape), dict[int, int]()
    for axis, step, extent in sorted(digits, reverse=True):
        if above.get(axis, 0) % (step * extent):
            _refuse(place, "does not give each thread of a warp elements of its own")
        shape[axis], above[axis] = index.ceildiv(shape[axis], step * extent) * step, step
    if index.as_int(index.product(shape)) is None:
        _refuse(place, "is in a tile whose size is not a constant")
    return replace(place.buffer, shape=tuple(shape), memory="local")


def _refuse(place: Load, problem: str) -> NoReturn:
    raise ScheduleError(
        f'build: {place.buffer.name} is in "warp" memory, but {place} {problem}. Bind the loops of all the blocks that '
        'use it so that one thread has each element, or keep it in "shared" memory.'
    )
