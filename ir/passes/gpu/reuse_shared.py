"""Reuses shared memory: temporaries of one type whose live ranges do not overlap get the same storage."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import reduce

from cinnpy.ir.expr import ZERO, Buffer, Expr, Load, index
from cinnpy.ir.expr.walk import load_rewriter, loads
from cinnpy.ir.nodes.program import Nest, Program
from cinnpy.ir.nodes.stmt import Allocate, Body, For, Stmt, map_exprs, transform

LiveRange = tuple[float, float]  # positions in program order, inclusive


def reuse_shared(program: Program) -> Program:
    return replace(program, nests=tuple(map(_reuse, program.nests)))


def _reuse(nest: Nest) -> Nest:
    spans = _live_ranges(nest.body)
    slots: list[list[Buffer]] = []
    for buffer in sorted(spans, key=spans.__getitem__):
        alike = [slot for slot in slots if (slot[0].dtype, slot[0].swizzle) == (buffer.dtype, buffer.swizzle)]
        free = [slot for slot in alike if spans[slot[-1]][1] < spans[buffer][0]]
        if free:
            min(free, key=lambda slot: _size_difference(slot, buffer)).append(buffer)
        else:
            slots.append([buffer])
    homes = {buffer: home for slot in slots if len(slot) > 1 for home in [_merge(slot)] for buffer in slot}
    if not homes:
        return nest

    def moved(load: Load) -> Expr:
        if load.buffer not in homes:
            return load
        offset: Expr = ZERO
        for position, extent in zip(load.indices, load.buffer.shape, strict=True):
            offset = offset * extent + position
        return Load(homes[load.buffer], (offset,), load.mask)

    def unallocated(stmt: Stmt) -> Body:
        if not isinstance(stmt, Allocate):
            return (stmt,)
        kept = tuple(buffer for buffer in stmt.buffers if buffer not in homes)
        return (Allocate(kept, stmt.body),) if kept else stmt.body

    body = transform(map_exprs(nest.body, load_rewriter(moved)), unallocated)
    return replace(nest, body=(Allocate(tuple(dict.fromkeys(homes.values())), body),))


def _size_difference(slot: list[Buffer], buffer: Buffer) -> float:
    gap = index.as_int(_slot_size(slot) - buffer.size)
    return math.inf if gap is None else abs(gap)


def _slot_size(slot: list[Buffer]) -> Expr:
    return reduce(index.maximum, [buffer.size for buffer in slot])


def _merge(slot: list[Buffer]) -> Buffer:
    name = "_then_".join(buffer.name for buffer in slot[:2])
    return Buffer(name, (_slot_size(slot),), slot[0].dtype, memory="shared", swizzle=slot[0].swizzle)


def _live_ranges(body: Body) -> dict[Buffer, LiveRange]:
    """The live range of each shared buffer.

    A use in a loop covers the whole loop, if the buffer is allocated outside.
    """
    spans: dict[Buffer, LiveRange] = {}
    clock = itertools.count()

    def visit(stmt: Stmt) -> list[Buffer]:
        """Returns the shared buffers that `stmt` uses and that are allocated outside it."""
        start = next(clock)
        own = [load.buffer for load in loads(stmt.exprs) if load.buffer.memory == "shared"]
        inside = [buffer for inner in stmt.bodies for child in inner for buffer in visit(child)]
        end = next(clock)
        for buffer in own + inside if isinstance(stmt, For) else own:
            first, last = spans.get(buffer, (start, end))
            spans[buffer] = min(first, start), max(last, end)
        allocated = stmt.buffers if isinstance(stmt, Allocate) else ()
        return [buffer for buffer in dict.fromkeys(own + inside) if buffer not in allocated]

    for stmt in body:
        visit(stmt)
    return spans
