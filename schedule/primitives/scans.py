"""`rfactor` on a scan: reduce each chunk, scan the totals, and scan each chunk from there."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from cinnpy.ir.analysis.tree import Site, sites_in
from cinnpy.ir.expr import ZERO, Buffer, Expr, Load, Var, index
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import select
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.block import Axis, Block, BlockKind
from cinnpy.ir.nodes.stmt import For, Stmt
from cinnpy.schedule.editing import branch, edited, preceded_by, replaced_by
from cinnpy.schedule.handles import BlockHandle, Loop
from cinnpy.schedule.primitives.placement import PlacementSteps
from cinnpy.schedule.refusal import Refusal
from cinnpy.schedule.tiles import tiles_for, whole_nest


def part_name(name: str, position: int, reducer: Reducer) -> str:
    """The name of the buffer for one accumulator."""
    return name if not position else f"{name}_value" if reducer.is_arg else f"{name}_{position}"


class ScanSteps(PlacementSteps):
    def _factor_scan(self, site: Site, loop: For) -> BlockHandle:
        tree, old = self._tree, site.block
        depth = tree.own_depth(site)
        length = next((x.stride for x in old.splits if x.high is loop.var and x.extent is _along(old).extent), None)
        if length is None or loop is not site.loops_feeding("ordered")[0] or loop in site.loops[:depth]:
            problem = f"{loop.var.name} is not the outer part of a split of the whole axis that {site.name} scans"
            raise Refusal(
                problem, "Split that axis and factor the outermost part, before other blocks share it.", loop.var
            )
        names = [self._new_name(f"{site.name}_{part}") for part in ("totals", "carry", "rf")]
        *producers, final = _chunked(old, loop.stop, length, names)
        # Inside the loops that it shares with other blocks, each new block computes what the next ones read.
        readers, nests = [replace(site, block=final)], list[Stmt]()
        for block in reversed(producers):
            around = site.loops[:depth]
            nest = (
                next(tiles_for(tree, block, around, readers, self._new_var))
                if depth
                else whole_nest(block, self._new_var)
            )
            readers += sites_in((nest,), around)
            nests.insert(0, nest)
        edits = [(old, replaced_by(final)), (branch(site, depth), preceded_by(*nests))]
        self._commit(edited(tree, [site.nest], edits), [*names, site.name])
        with suppress(Refusal):  # if the loops do not allow it, it keeps a nest of its own
            self.compute_at(names[-1], Loop(loop.var))
        return BlockHandle(names[-1])


def _along(scan: Block) -> Axis:
    return scan.axes_of("ordered")[0]


def _chunked(scan: Block, chunks: Expr, length: Expr, names: Sequence[str]) -> list[Block]:
    """The blocks of the totals, of what precedes each chunk, of each chunk's own scan, and of the result."""
    along, reducer = _along(scan), scan.reducer
    assert reducer is not None
    others = [axis for axis in scan.axes if axis is not along]
    rows = tuple(axis.var for axis in others)
    chunk, step = Axis(Var(f"{along.var.name}_chunk"), chunks), Axis(Var(f"{along.var.name}_step"), length)

    def block(name: str, kind: BlockKind, axes: Sequence[Axis], values: Sequence[Expr]) -> Block:
        stored = [axis for axis in axes if axis.kind != "reduce"]
        shape, point = tuple(axis.extent for axis in stored), tuple(axis.var for axis in axes)
        buffers = tuple(Buffer(part_name(name, k, reducer), shape, x) for k, x in enumerate(reducer.accumulator_types))
        return Block(name, kind, tuple(axes), point, buffers, Formula.of(*[x.var for x in stored], *values), reducer)

    def loaded(source: Block, *at: Expr) -> tuple[Expr, ...]:
        return tuple(Load(buffer, (*rows, *at)) for buffer in source.buffers)

    def or_identity(exists: Expr, values: Sequence[Expr]) -> list[Expr]:
        return [select(exists, value, start) for value, start in zip(values, reducer.identity, strict=True)]

    position = chunk.var * length + step.var
    terms = map(substituter({along.var: along.at(position, along.extent)}), scan.values)
    padded = or_identity(index.less(position, along.extent), list(terms))
    totals = block(names[0], "reduce", [*others, chunk, replace(step, kind="reduce")], padded)
    earlier = or_identity(index.less(ZERO, chunk.var), loaded(totals, chunk.var - 1))
    carry = block(names[1], "scan", [*others, replace(chunk, kind="ordered")], earlier)
    partial = block(names[2], "scan", [*others, chunk, replace(step, kind="ordered")], padded)
    done = along.at(along.var, along.extent)
    combined = reducer.combine(loaded(carry, done // length), loaded(partial, done // length, done % length))
    axes = tuple(replace(axis, kind="spatial") for axis in scan.axes)
    if len(scan.buffers) > 1:  # only a reduction has several results. This one has a single term
        final = replace(scan, kind="reduce", axes=axes, formula=Formula.of(*scan.indices, *combined))
    else:
        value = reducer.final(combined, (scan.buffer.dtype,))
        final = replace(scan, kind="assign", axes=axes, formula=Formula.of(*scan.indices, *value), reducer=None)
    return [totals, carry, partial, final]
