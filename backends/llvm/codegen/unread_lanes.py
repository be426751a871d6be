"""Finds the private buffers whose masked stores may write every lane, because the inactive ones are never read.

The typical case is the accumulator of a partial tile. Blending each update with the old value would need more registers
than there are, and make the tile about three times as slow as a full one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from cinnpy.ir.expr import Buffer, Expr, Load, Var, index
from cinnpy.ir.expr.operators import conjuncts, negate
from cinnpy.ir.expr.walk import loads, substitute
from cinnpy.ir.nodes.stmt import Allocate, Body, Call, For, If, Issue, Store, buffers_used, walk

# Stands for the variable of any vectorized loop, so that the guards of different ones can be compared.
_LANE = Var("lane")


@dataclass(frozen=True)
class _Use:
    """An access in the vectorized `loop`, if any, by the lanes for which all of `guards` hold."""

    access: Load
    writes: bool
    loop: For | None
    guards: frozenset[Expr]


def with_unread_lanes(allocation: Allocate) -> set[Buffer]:
    stmts = list(walk(allocation.body))
    if not any(isinstance(stmt, If) for stmt in stmts):
        return set()
    passed = buffers_used(stmt for stmt in stmts if isinstance(stmt, Call | Issue))
    changing = frozenset(stmt.var for stmt in stmts if isinstance(stmt, For))
    uses = defaultdict(list)
    for use in _uses(allocation.body, None, frozenset()):
        uses[use.access.buffer].append(use)
    return {buffer for buffer in allocation.buffers if buffer not in passed and _is_unread(uses[buffer], changing)}


def _uses(body: Body, loop: For | None, guards: frozenset[Expr]) -> Iterator[_Use]:
    for stmt in body:
        read = stmt.exprs
        if isinstance(stmt, Store):
            yield _Use(stmt.place, True, loop, guards)
            read = read if stmt.atomic else (*stmt.place.indices, stmt.value)
        yield from (_Use(load, False, loop, guards) for load in loads(read))
        match stmt:
            case For(kind="vectorize"):
                yield from _uses(stmt.body, stmt, guards)
            case For() if loop is not None and loop.var in stmt.start.free | stmt.stop.free:
                # The loop variable stands for the lane mask of this ragged loop, so it equals no other guard.
                yield from _uses(stmt.body, loop, guards | {stmt.var})
            case If(condition) if loop is not None and loop.var in condition.free:
                test = substitute(condition, {loop.var: _LANE})
                yield from _uses(stmt.then, loop, guards.union(conjuncts(test)))
                yield from _uses(stmt.otherwise, loop, guards.union(conjuncts(negate(test))))
            case _:
                for inner in stmt.bodies:
                    yield from _uses(inner, loop, guards)


def _is_unread(uses: list[_Use], changing: frozenset[Var]) -> bool:
    """Whether each element is always accessed by the same lane, and only read under every guard of its writes."""
    bounds, offsets, period = set(), [], 0
    for use in uses:
        if use.loop is None:
            return False
        row = use.access.indices[0] - use.loop.var
        if use.loop.var in row.free:
            return False
        coefficients, offset = index.terms(row)
        bounds.add((use.loop.start, use.loop.extent))
        offsets.append(offset)
        period = math.gcd(period, *coefficients.values())
    width = index.as_int(bounds.pop()[1]) if len(bounds) == 1 else None
    if not width or math.gcd(period, *offsets) % width:
        return False
    # Two accesses can alias only if their offsets are equal modulo the period.
    groups = defaultdict(list)
    for use, offset in zip(uses, offsets, strict=True):
        groups[offset % period if period else offset].append(use)
    for group in groups.values():
        needed = frozenset[Expr]().union(*[use.guards for use in group if use.writes])
        if any(guard.has_load or not changing.isdisjoint(guard.free) for guard in needed):
            return False
        if not all(use.writes or needed <= use.guards for use in group):
            return False
    return True
