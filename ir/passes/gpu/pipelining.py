"""Fetches later iterations' shared tiles while this iteration's are in use. `double_buffer` goes through registers:

    for k in range(n):              tile[0] = fetch(0)
      tile = fetch(k)               for k in range(n):
      use(tile)             ->        if k + 1 < n: registers = fetch(k + 1)
                                      use(tile[k % 2])
                                      if k + 1 < n: tile[1 - k % 2] = registers

Nothing waits for the loads until `use` is done, and one barrier in each iteration is enough. `pipeline_copies`
copies asynchronously into a ring, here of 3 stages:

    for k in range(2): tile[k] <- fetch(k); commit
    for k in range(n):
      await all groups but 1; barrier
      if k + 2 < n: tile[(k + 2) % 3] <- fetch(k + 2)
      commit
      use(tile[k % 3])

The barrier shows every thread's copies to the others, and ends their use of the stage that is refilled next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Buffer, Const, Expr, Load, Var, index
from cinnpy.ir.expr.operators import all_of
from cinnpy.ir.expr.walk import load_rewriter, loads, substituter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import (
    Allocate,
    AwaitCopies,
    Barrier,
    Body,
    CommitCopies,
    For,
    If,
    Stmt,
    Store,
    buffers_written,
    guarded,
    map_exprs,
    transform,
    walk,
)

# A thread's share of a tile is staged in registers up to this many elements, and beyond it copied directly.
_MAX_STAGED = 64


def double_buffer(program: Program) -> Program:
    return program.with_bodies(lambda body, _: transform(body, _double_buffered))


def pipeline_copies(program: Program) -> Program:
    return program.with_bodies(lambda body, _: transform(body, _pipelined))


def _separated(loop: For, tiles: list[Buffer], copies: int, step: str) -> tuple[dict[Buffer, Buffer], Body, Body]:
    """A ring for each tile, the part of the loop's body that fills the tiles, and the rest."""
    rings = {tile: replace(tile, shape=(Const(copies), *tile.shape), double=False, stages=0) for tile in tiles}

    def fills(stmt: Stmt) -> bool:
        return isinstance(stmt, Store) and stmt.place.buffer in rings

    fill = _filtered(loop.body, fills, lambda buffer: False)
    _check_independent(fill, loop, step)
    return rings, fill, _filtered(loop.body, lambda stmt: not fills(stmt), lambda buffer: buffer not in rings)


def _pipelined(loop: Stmt) -> Body:
    if not isinstance(loop, For) or not (tiles := [x for x in _allocated(loop.body) if x.stages]):
        return (loop,)
    stages = max(tile.stages for tile in tiles)
    rings, fill, use = _separated(loop, tiles, stages, "pipeline")
    if any(isinstance(stmt, CommitCopies) for stmt in walk(use)):  # a thread's groups are awaited in one order
        raise ScheduleError(
            f"pipeline({tiles[0].name}): the loop {loop.var.name} has another pipeline inside it. Keep one of the two."
        )
    fill = transform(fill, lambda stmt: (replace(stmt, asynchronous=True) if isinstance(stmt, Store) else stmt,))

    def started(step: Expr) -> Body:
        copies = _in_stage(map_exprs(fill, substituter({loop.var: step})), rings, step % stages)
        return *guarded(index.less(step, loop.stop), copies), CommitCopies()

    early = Var(loop.var.name)
    prologue = For(early, loop.start + (stages - 1), started(early), "unroll", loop.start)
    use = _in_stage(use, rings, loop.var % stages)
    body = AwaitCopies(stages - 2), Barrier(), *started(loop.var + (stages - 1)), *use
    return (Allocate(tuple(rings.values()), (prologue, replace(loop, body=body))),)


def _double_buffered(loop: Stmt) -> Body:
    if not isinstance(loop, For) or not (tiles := [x for x in _allocated(loop.body) if x.double]):
        return (loop,)
    halves, fill, use = _separated(loop, tiles, 2, "double_buffer")
    half = loop.var % 2
    first = map_exprs(_in_stage(fill, halves, half), substituter({loop.var: loop.start}))
    following = _in_stage(map_exprs(fill, substituter({loop.var: loop.var + 1})), halves, 1 - half)
    use = _in_stage(use, halves, half)
    has_next = index.less(loop.var + 1, loop.stop)
    if _fits_registers(following):
        registers: list[Buffer] = []
        fetch, commit = _stage(following, (), has_next, registers)
        body: Body = (Allocate(tuple(registers), (*fetch, *use, *commit)),)
    else:
        body = (*guarded(has_next, following), *use)
    pipelined = (*guarded(index.less(loop.start, loop.stop), first), replace(loop, body=body))
    return (Allocate(tuple(halves.values()), pipelined),)


def _allocated(body: Body) -> Iterator[Buffer]:
    for stmt in body:
        if isinstance(stmt, Allocate):
            yield from stmt.buffers
            yield from _allocated(stmt.body)


def _filtered(body: Body, keeps: Callable[[Stmt], bool], allocates: Callable[[Buffer], bool]) -> Body:
    """Filters the leaf statements and the allocations of `body`, and drops the loops and guards left empty."""

    def rule(stmt: Stmt) -> Body:
        if isinstance(stmt, Allocate):
            buffers = tuple(filter(allocates, stmt.buffers))
            return (Allocate(buffers, stmt.body),) if buffers and stmt.body else stmt.body
        return (stmt,) if (any(stmt.bodies) if stmt.bodies else keeps(stmt)) else ()

    return transform(body, rule)


def _check_independent(fill: Body, loop: For, step: str) -> None:
    read: list[Expr] = []
    for stmt in walk(fill):
        read += (*stmt.place.operands, stmt.value) if isinstance(stmt, Store) else stmt.exprs
    written = buffers_written(loop.body)
    for load in loads(read):
        if load.buffer in written:
            tile = buffers_written(fill)[0].name
            raise ScheduleError(
                f"{step}({tile}): filling {tile} reads {load.buffer.name}, which the loop {loop.var.name} "
                f"writes, so it cannot be done an iteration early. Fill {tile} straight from memory that the loop only "
                f"reads, or leave out {step}."
            )


def _in_stage(body: Body, rings: Mapping[Buffer, Buffer], stage: Expr) -> Body:
    def rule(load: Load) -> Expr:
        return Load(rings[load.buffer], (stage, *load.indices), load.mask) if load.buffer in rings else load

    return map_exprs(body, load_rewriter(rule))


def _fits_registers(fill: Body) -> bool:
    def count(body: Body) -> float:
        total = 0.0
        for stmt in body:
            trips = index.as_int(stmt.extent) if isinstance(stmt, For) else 1
            inside = sum(map(count, stmt.bodies)) if stmt.bodies else 1
            total += math.inf if trips is None else trips * inside
        return total

    return count(fill) <= _MAX_STAGED


def _stage(fill: Body, loops: tuple[For, ...], has_next: Expr, registers: list[Buffer]) -> tuple[Body, Body]:
    """`fill` as a part that loads into new `registers`, and a part that stores them."""
    fetch: Body = ()
    commit: Body = ()
    for stmt in fill:
        match stmt:
            case Store(place, value):
                shape = tuple(loop.extent for loop in loops)
                registers.append(Buffer(f"{place.buffer.name}_next", shape, place.dtype, memory="local"))
                cell = Load(registers[-1], tuple(loop.var - loop.start for loop in loops))
                fetch += guarded(has_next, (Store(cell, value),))
                commit += guarded(has_next, (replace(stmt, value=cell),))
            case For():
                # Registers can only be indexed by constants.
                kind = "vectorize" if stmt.kind == "vectorize" else "unroll"
                early, late = _stage(stmt.body, (*loops, stmt), has_next, registers)
                fetch += (replace(stmt, body=early, kind=kind),)
                commit += (replace(stmt, body=late, kind=kind),)
            case If(condition, then, otherwise):
                assert not otherwise, "guards have no other side before loops are partitioned"
                early, late = _stage(then, loops, all_of([has_next, condition]), registers)
                if condition.has_load:  # its loads are in range only if there is a next iteration
                    early, late = (guarded(has_next, part) for part in (early, late))
                fetch += early
                commit += late
    return fetch, commit
