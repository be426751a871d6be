"""Packs an operand of a contraction, so that each register tile reads its part of it contiguously."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cinnpy.auto.context import Inapplicable, ScheduleContext, ceil_div, handles
from cinnpy.auto.cpu.describing import Conversion, LoopNest
from cinnpy.auto.cpu.low_precision import is_decoded
from cinnpy.auto.cpu.plans import store_innermost
from cinnpy.auto.structure import main_load, panel_width
from cinnpy.cost import model
from cinnpy.cost.caches import level_of
from cinnpy.cost.nests import Nest, Plan, RegisterTile
from cinnpy.cost.processor import Processor
from cinnpy.ir.expr import Const, Expr, IndexOp, Load, Var, index
from cinnpy.ir.expr.walk import loads, plain
from cinnpy.schedule.handles import Loop

_PREFETCHED_ROWS = 8
_TRANSPOSED_ROWS = 16  # of narrow elements at a time: more only make the code longer
_CONVERTED_VECTOR = 3  # cycles
_TRANSPOSED_VECTOR = 10  # cycles to transpose a vector of results and store it


@dataclass(frozen=True)
class Operand:
    """The main load of one side, `Nest.accesses[access]`. A register tile takes `width` of dimension `along`."""

    load: Load
    access: int
    along: int
    dimension: int | None  # of the buffer, if `along` steps through it one by one
    alignment: int  # the first index of a task along that dimension is a multiple of this, or it is 0
    prepacked: int  # the width of its panels, if it is stored that way already
    is_on_both_sides: bool
    width: int = 0

    @property
    def is_plain(self) -> bool:
        """Whether each index is one axis, or constant."""
        return self.dimension is not None and all(isinstance(x, Var | Const) for x in self.load.indices)

    def is_packable(self, width: int) -> bool:
        return self.dimension is not None and self.alignment % width == 0 and width > 1


def operand(ctx: ScheduleContext, described: LoopNest, side: Expr, other: Expr, along: int) -> Operand | None:
    block, loop = ctx.block(described.name), described.loops[along][-1]
    var = loop.axis.var
    load = main_load(side, var)
    accesses = described.nest.accesses[:-1]
    access = next(
        (k for k, x in enumerate(accesses) if load and x.buffer == load.buffer.name and x.strides[along]), None
    )
    if load is None or access is None:
        return None
    dims = [k for k, value in enumerate(load.indices) if var in value.free]
    is_linear = len(dims) == len(described.loops[along]) == 1 and var not in (load.indices[dims[0]] - var).free
    is_linear &= not any(value.has_load for value in load.indices)
    coefficients, offset = index.terms(plain(block.bind(load.indices[dims[0]])) - loop.loop.var)
    alignment = math.gcd(offset, *coefficients.values(), *_periods(other, var))
    is_shared = any(each.buffer is load.buffer for each in loads([other]))
    return Operand(load, access, along, dims[0] if is_linear else None, alignment, panel_width(load, var), is_shared)


def _periods(other: Expr, var: Var) -> list[int]:
    """A grouped convolution has a task for each group, which the other operand reads at `var // period`."""
    atoms = [atom for load in loads([other]) for value in load.indices for atom in index.terms(value)[0]]
    divisors = [atom.operands[1] for atom in atoms if isinstance(atom, IndexOp) and atom.operands[0] is var]
    return [int(divisor.value) for divisor in divisors if isinstance(divisor, Const)]


def cycles(nest: Nest, plan: Plan, packed: Operand, place: int, processor: Processor) -> float:
    """Of all the copies, one of which is made in each iteration of the plan's first `place` loops."""
    source, along = nest.accesses[packed.access], packed.along
    extents = plan.tile.extents(len(nest.dims))
    for d, span in reversed(plan.loops[place:]):
        extents[d] = span
    count = math.prod(nest.sizes) / math.prod(extents)
    moving = source.order
    dims = tuple(x._replace(size=extents[d] if d in moving else 1, kind="spatial") for d, x in enumerate(nest.dims))
    written = source._replace(strides=tuple(x and (1 if d == along else 64) for d, x in enumerate(source.strides)))
    written = written._replace(writes=True, is_packed=True, held=processor.caches[1] // 2, symbolic=frozenset())
    copy = Nest(dims, (source._replace(offsets=(0,)), written._replace(offsets=(0,))), 0, source.itemsize)
    columns = ((moving[0], min(8, extents[moving[0]])),) if moving[0] != along else ()
    loops = tuple((d, extents[d]) for d in reversed(moving))
    return count * model.serial_cycles(copy, Plan(RegisterTile(((along, packed.width),), columns), loops), processor)


def converting_cycles(nest: Nest, converted: Operand, spans: Sequence[int], processor: Processor) -> float:
    return nest.accesses[converted.access].elements(spans) / processor.lanes(nest.itemsize) * _CONVERTED_VECTOR


def transposing_cycles(nest: Nest, processor: Processor) -> float:
    results = math.prod(nest.dims[d].size for d in nest.of_kind("spatial"))
    return results / processor.lanes(nest.itemsize) * _TRANSPOSED_VECTOR


def _copy(ctx: ScheduleContext, name: str, source: Operand, loop: Loop | None, conversion: Conversion | None) -> str:
    dtypes, load = conversion.dtypes if conversion else {}, source.load
    copy = ctx.copy_of(name, load, "global", dtypes.get(load.buffer, load.dtype))
    if loop is not None:
        ctx.s.compute_at(copy, loop)
    return copy


def convert(ctx: ScheduleContext, name: str, source: Operand, loop: Loop | None, conversion: Conversion) -> str:
    """Copies the operand in its new type, with no panels, but with each group of terms adjacent. Returns the copy."""
    buffer, grouped = source.load.buffer, conversion.grouped_dimension(source.load)
    decodes, copy = is_decoded(ctx, buffer), _copy(ctx, name, source, loop, conversion)
    if grouped is not None:
        store_innermost(ctx, copy, [ctx.block(copy).axes[grouped]])
    if decodes:
        ctx.s.compute_inline(ctx.tree.writers(buffer)[0].name)
    return copy


def pack(
    ctx: ScheduleContext,
    processor: Processor,
    name: str,
    packed: Operand,
    loop: Loop | None,
    terms: Sequence[Var],
    conversion: Conversion | None,
) -> None:
    """Copies the operand in each iteration of `loop`. `terms` are the axes of the inner sum, outermost first."""
    s, load, dim, width = ctx.s, packed.load, packed.dimension, packed.width
    assert dim is not None
    loop, decodes = None if packed.is_on_both_sides else loop, conversion and is_decoded(ctx, load.buffer)
    copy = _copy(ctx, name, packed, loop, conversion)
    grouped, group = (conversion.grouped_dimension(load), conversion.group) if conversion else (None, 1)
    ranks = [max((k for k, var in enumerate(terms) if var in value.free), default=-1) for value in load.indices]
    order = sorted((k for k in range(len(ranks)) if k != dim), key=ranks.__getitem__)

    def layout(*at: Any) -> tuple[Any, ...]:
        rows = [at[k] // group if k == grouped else at[k] for k in order]
        return at[dim] // width, *rows, at[dim] % width, *([] if grouped is None else [at[grouped] % group])

    s.transform_layout(copy, layout)
    block = ctx.block(copy)
    loops = ctx.loops(copy, len(ctx.tree.paths[loop.var]) if loop else 0)
    along = next((each for each in loops if each.axis == block.axes[dim]), None)
    if along is None:  # the copy is outside a cycle, and its first loop passes for the step's
        raise Inapplicable("the panels would run along a loop that is held fixed")
    (source,) = loads(block.values)
    others = sorted((x for x in loops if x is not along), key=lambda x: -ctx.stride(source, x.axis.var))
    interleaved = [x for x in others if grouped is not None and x.axis == block.axes[grouped]]
    level = level_of(ctx.count(load.buffer.shape) * load.dtype.itemsize, processor)
    tiles, lane = ctx.split_by(along, width)
    if ctx.stride(source, along.axis.var) == 1 or not others:
        rows, unrolled = [x.loop for x in others if x not in interleaved], []
        for each in interleaved:
            *outer, inner = s.split(each.loop, [-1, group])
            rows, unrolled = rows + outer, [inner]
        ctx.reorder([*rows, *tiles, *unrolled, lane])
        if rows and level > 1 and not decodes:
            # Each row of the panel is too short for the hardware prefetcher.
            distance = ctx.choices.pick(f"{copy}.prefetch", _PREFETCHED_ROWS, [0, 4, 16])
            if distance:
                ctx.attempt(s.prefetch, copy, load, rows[-1], ceil_div(distance, group))
    else:
        others = [x for x in others if x not in interleaved] + interleaved
        ctx.reorder([*tiles, *handles(others), lane])
        is_adjacent = all(each.is_fixed for each in others) and others[-1].size < 16 and not interleaved
        last = ctx.fused(others) if is_adjacent else others[-1]
        unrolled = [ctx.split_by(last, max(8, 16 // load.dtype.itemsize) if conversion else 8)[1]]
        if interleaved and width > _TRANSPOSED_ROWS:
            strips, lane = s.split(lane, [-1, _TRANSPOSED_ROWS])
            ctx.reorder([strips, *unrolled])
        if loop is None and tiles and level > 0:
            s.parallel(tiles[0])
    for copies in unrolled:
        s.unroll(copies)
    s.vectorize(lane)
    if decodes:
        s.compute_inline(ctx.tree.writers(load.buffer)[0].name)
