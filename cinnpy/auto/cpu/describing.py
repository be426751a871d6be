"""Describes a block's loops to the cost model."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cinnpy.auto.context import AxisLoop, ScheduleContext
from cinnpy.auto.structure import as_contraction
from cinnpy.cost import points
from cinnpy.cost.nests import Access, Dim, Nest
from cinnpy.cost.processor import Processor
from cinnpy.ir.analysis import accesses
from cinnpy.ir.arith.simplify import unfused
from cinnpy.ir.expr import ZERO, Buffer, Const, Expr, Load, Op, Select, Var
from cinnpy.ir.expr.dtypes import BOOL, DType
from cinnpy.ir.expr.walk import free_vars, postorder
from cinnpy.ir.nodes.block import Axis, AxisKind, Block
from cinnpy.ir.nodes.intrinsic import Intrinsic

_MAX_PIECES = 3  # of a concatenation's loads, this many stand for the others
_MANY_COPIES = 16


@dataclass(frozen=True)
class Conversion:
    """How a contraction's narrow operands are copied on their way to the registers: `dtypes` are those of the copies.

    With an `intrinsic`, each lane takes a group of adjacent terms along `axis`, and a group counts as one element.
    """

    dtypes: Mapping[Buffer, DType]
    intrinsic: Intrinsic | None = None
    axis: Axis | None = None

    @property
    def group(self) -> int:
        return self.intrinsic.extents[-1] if self.intrinsic else 1

    def grouped_dimension(self, load: Load) -> int | None:
        return next((k for k, x in enumerate(load.indices) if self.axis and self.axis.var in x.free), None)


@dataclass(frozen=True)
class LoopNest:
    """`loops[d]` are the loops that make dimension `d` of `nest` once they are fused. `units` have one iteration."""

    name: str
    nest: Nest
    loops: tuple[tuple[AxisLoop, ...], ...]
    units: tuple[AxisLoop, ...] = ()
    conversion: Conversion | None = None

    def fused(self, groups: Sequence[tuple[int, ...]]) -> LoopNest:
        loops = tuple(tuple(loop for d in group for loop in self.loops[d]) for group in groups)
        units = tuple(x for d, own in enumerate(self.loops) if all(d not in group for group in groups) for x in own)
        return LoopNest(self.name, self.nest.fused(groups), loops, self.units + units, self.conversion)

    def coalesced(self) -> LoopNest:
        return self.fused(self.nest.coalescing())


def describe(ctx: ScheduleContext, name: str, depth: int, processor: Processor) -> LoopNest:
    """The block's loops inside the outermost `depth`, each as one dimension."""
    block, loops = ctx.block(name), ctx.loops(name, depth)
    variables = [each.loop.var for each in loops]
    extents = [ctx.tree.paths[var][-1].stop for var in variables]
    shares = points.shares(block)
    places = [*_representatives(ctx, shares), (Load(block.buffer, block.indices), 1.0)]
    total = sum(map(ctx.bytes, {load.buffer for load, _ in places}))
    if total <= processor.threads * processor.caches[1]:  # each core has a second level of its own
        total //= processor.threads
    merged: dict[tuple[Buffer, bool, tuple[Expr | None, ...]], list[Access]] = defaultdict(list)
    for position, (load, share) in enumerate(places, 1):
        steps, access = _access(ctx, block, load, variables)
        is_local = depth > ctx.depth and (len(ctx.tree.scope(load.buffer)) > ctx.depth or load.buffer in ctx.in_tile)
        held = 2 * access.elements([x.size for x in loops]) * access.itemsize if is_local else total
        access = access._replace(share=share, held=int(held), writes=position == len(places))
        merged[load.buffer, access.writes, steps].append(access)

    # An index that is tested or used as a value would need a division in each lane if its loop were fused.
    tests = [x for x in shares if isinstance(x, Select) and points.is_index_test(x.condition)]
    used = free_vars(map(block.bind, [*[x.condition for x in tests], *[x for x in shares if isinstance(x, Var)]]))
    cuts = Counter(x for test in tests if points.is_piecewise(test) for x in block.bind(test.condition).free)
    contraction = as_contraction(ctx, block)
    # Rows of a grouped convolution share their loads only in a tile that lies within one group.
    pinned = free_vars([*extents, *[block.bind(axis.var) for axis, _ in (contraction.periods if contraction else ())]])
    dims = [
        Dim(x.size, _kind(block, x.axis), x.is_fixed, var in pinned, _is_ragged(ctx, extent), 1 + cuts[var])
        for x, var, extent in zip(loops, variables, extents, strict=True)
    ]
    reducer = block.reducer if block.has_accumulator else None
    strides = [steps for _, _, steps in merged]
    if reducer and reducer.is_arg:  # its position is fused just as an address is
        strides.append(tuple(accesses.stride(unfused(block.bind(block.values[0])), var) for var in variables))
    plain = [
        d
        for d, dim in enumerate(dims)
        if variables[d] not in used and not (dim.is_pinned or dim.is_ragged) and dim.kind != "ordered"
        if (dim.size > 1 or not dim.is_fixed) and all(steps[d] is not None for steps in strides)
    ]
    mergeable = frozenset(
        (outer, inner)
        for outer, inner in itertools.permutations(plain, 2)
        if dims[outer].kind == dims[inner].kind
        and all(x[outer] is (x[inner] or ZERO) * extents[inner] for x in strides)
    )
    nest = Nest(
        tuple(dims),
        tuple(_with_taps(group) for group in merged.values()),
        points.vector_instructions(block, shares),
        points.widest_element(block, shares),
        points.update_latency(reducer) if reducer else 0,
        len(reducer.accumulator_types) if reducer else 1,
        bool(reducer and reducer.is_sum and reducer.dtype.is_float and not contraction),
        mergeable,
        points.reused_values(shares),
    )
    nest = nest._replace(is_memcpy=block.is_elementwise and _is_one_of_many_copies(ctx, nest, shares))
    return LoopNest(name, nest, tuple((each,) for each in loops))


def _kind(block: Block, axis: Axis) -> AxisKind:
    keeps_order = axis.kind == "reduce" and block.reducer is not None and not block.reducer.commutes
    return "ordered" if keeps_order else axis.kind


def _is_one_of_many_copies(ctx: ScheduleContext, nest: Nest, shares: dict[Expr, float]) -> bool:
    sources = [node for node in shares if isinstance(node, Load)]
    count = max([len(sources), *[ctx.tree.reader_count(load.buffer) for load in sources[:1]]])
    row = nest.accesses[-1].order[:1]
    is_adjacent = all(x.order[:1] == row and x.strides[d] == 1 for x in nest.accesses for d in row)
    return count > _MANY_COPIES and is_adjacent and not nest.instructions and sources[0].dtype is not BOOL


def _is_ragged(ctx: ScheduleContext, extent: Expr) -> bool:
    return extent.has_load or not extent.free.isdisjoint(ctx.tree.paths)


def _representatives(ctx: ScheduleContext, shares: dict[Expr, float]) -> list[tuple[Load, float]]:
    found = [(node, share) for node, share in shares.items() if isinstance(node, Load)]
    pieces = sorted((x for x in found if x[1] < 1), key=lambda x: -ctx.count(x[0].buffer.shape))
    share = sum(share for _, share in pieces) / max(len(pieces[:_MAX_PIECES]), 1)
    return [x for x in found if x[1] >= 1] + [(load, share) for load, _ in pieces[:_MAX_PIECES]]


def _access(
    ctx: ScheduleContext, block: Block, load: Load, variables: Sequence[Var]
) -> tuple[tuple[Expr | None, ...], Access]:
    """Also gives the exact stride along each loop, or None where the address is not linear in it."""
    position = unfused(block.bind(ctx.position(load)))
    steps = tuple(accesses.stride(position, var) for var in variables)
    strides, gathered = [], set()
    for d, var in enumerate(variables):
        loaded = [k for k, x in enumerate(load.indices) if var in _scattering(block.bind(x))]
        if loaded:  # its lines are those of a walk along the buffer's own dimension
            gathered.add(d)
            walk = Load(load.buffer, tuple(var if k in loaded else ZERO for k in range(len(load.indices))))
            strides.append(ctx.estimates.stride(ctx.position(walk), var))
        else:
            strides.append(ctx.estimates.stride(position, var) if var in position.free else 0)
    symbolic = frozenset(d for d, step in enumerate(steps) if step is not None and not isinstance(step, Const))
    offsets = (ctx.estimates.offset(position),)
    return steps, Access(
        tuple(strides), load.dtype.itemsize, offsets, False, 1, frozenset(gathered), symbolic, load.buffer.name
    )


def _scattering(value: Expr) -> frozenset[Var]:
    """The variables that reach an index through a load or an exclusive or, and so with no stride."""
    return free_vars(
        x for x in postorder([value]) if isinstance(x, Load) or (isinstance(x, Op) and x.name == "bitwise_xor")
    )


def _with_taps(group: Sequence[Access]) -> Access:
    offsets = sorted({access.offsets[0] for access in group})
    return group[0]._replace(offsets=tuple(offset - offsets[0] for offset in offsets))
