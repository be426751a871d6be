"""Sums of products of narrow types: picks an instruction, or else the types to widen the operands to.

Either way each lane then takes four bytes of each operand at a step, so the float32 rules for tiles and panels apply.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cinnpy.auto.context import Inapplicable, ScheduleContext, ceil_div
from cinnpy.auto.cpu.describing import Conversion, LoopNest
from cinnpy.auto.structure import as_contraction, largest_read, main_load
from cinnpy.cost.caches import LINE
from cinnpy.cost.nests import Access
from cinnpy.cost.points import arithmetic_cost
from cinnpy.cost.processor import Processor
from cinnpy.ir.analysis.value_ranges import holds
from cinnpy.ir.errors import BackendError
from cinnpy.ir.expr import Buffer, Cast, Expr, Load, index
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.walk import loads, plain, postorder
from cinnpy.ir.nodes.block import Axis
from cinnpy.ir.nodes.intrinsic import TILE_ROWS, Intrinsic
from cinnpy.ir.planning.matching import Mismatch, operands_for, values_for
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.primitives.matmuls import factors
from cinnpy.vetting import library, missing_features, vet

_PASS_TERMS = 1 << 14  # no pass of a blocked sum is longer
_MAX_DECODING = 16  # instructions for each element of a stage that is computed while it is packed
_LATENCY = 4
_LEAST_TILED_BYTES = 320  # terms: a shorter sum of bytes is faster with VNNI
_LEAST_AHEAD, _MOST_AHEAD = 4 << 10, 64 << 10  # bytes


def converted(ctx: ScheduleContext, described: LoopNest, in_passes: bool) -> LoopNest | None:
    """The nest as it is once its narrow operands are converted, if it has any. `in_passes`: a blocking will run it."""
    block = ctx.block(described.name)
    mains = [load for side in factors(block) or () if (load := main_load(side))]
    if not any(load.dtype.itemsize < 4 or is_decoded(ctx, load.buffer) for load in mains):
        return None
    conversion = next(_instructions(ctx, described, mains, in_passes), None)
    if conversion is None:
        wide = {x.buffer: _widened(ctx, block.values, x) for x in mains}
        conversion = Conversion({x: dtype for x, dtype in wide.items() if dtype is not x.dtype or is_decoded(ctx, x)})
    if not conversion.dtypes:
        return None
    nest, sizes = described.nest, {x.name: dtype.itemsize for x, dtype in conversion.dtypes.items()}
    along = next((d for d, (loop,) in enumerate(described.loops) if loop.axis == conversion.axis), None)

    def grouped(access: Access) -> Access:
        if access.buffer not in sizes:
            return access
        is_adjacent = along is not None and access.strides[along] == 1
        strides = tuple(ceil_div(x, conversion.group) if is_adjacent else x for x in access.strides)
        return access._replace(strides=strides, itemsize=4 if conversion.intrinsic else sizes[access.buffer])

    nest = nest._replace(accesses=tuple(map(grouped, nest.accesses)), instructions=1)
    if along is not None:
        dims = tuple(
            x._replace(size=ceil_div(x.size, conversion.group)) if d == along else x for d, x in enumerate(nest.dims)
        )
        mergeable = frozenset(pair for pair in nest.mergeable if along not in pair)
        nest = nest._replace(dims=dims, mergeable=mergeable, itemsize=4, latency=_LATENCY)
        nest = nest._replace(is_on_tiles=bool(conversion.intrinsic and conversion.intrinsic.is_on_tiles))
    return replace(described, nest=nest, conversion=conversion)


def is_decoded(ctx: ScheduleContext, buffer: Buffer) -> bool:
    """Whether it is a cheap stage that widens, such as a dequantization, which its reader can compute in tiles."""
    tree, writers = ctx.tree, ctx.tree.writers(buffer)
    if len(writers) != 1 or tree.reader_count(buffer) != 1 or tree.is_output(buffer) or tree.own_depth(writers[0]):
        return False
    block = writers[0].block
    source = largest_read(ctx, block) if block.is_elementwise and not tree.is_carried(buffer) else None
    is_widened = source is not None and source.dtype.itemsize < buffer.dtype.itemsize
    return is_widened and arithmetic_cost(block) <= _MAX_DECODING and not tree.is_shared_storage(buffer)


def _widened(ctx: ScheduleContext, values: Sequence[Expr], load: Load) -> DType:
    """The widest type, of at most the block's own, that the load is converted to without loss."""
    node: Expr = load
    nodes = [*postorder(values)]
    while len(users := [x for x in nodes if node in x.operands]) == 1:
        if not isinstance(users[0], Cast) or users[0].bits or not holds(users[0].dtype, ctx.tree, node):
            break
        node = users[0]
    return node.dtype if node.dtype.itemsize > load.dtype.itemsize else load.dtype


def _instructions(
    ctx: ScheduleContext, described: LoopNest, mains: Sequence[Load], in_passes: bool
) -> Iterator[Conversion]:
    """With each of the library's instructions that fit, those that do the most in the fewest steps first."""
    block, target, dims = ctx.block(described.name), ctx.s.module.target, described.nest.dims
    axes = [loop.axis for (loop,) in described.loops if _can_group(loop.axis, mains)]
    axis = max(axes[::-1], key=lambda x: ctx.size(x.extent), default=None)
    if axis is None or ctx.size(axis.extent) < 2 or any(x.is_ragged or x.is_pinned for x in dims):
        return
    terms = math.prod(dims[d].size if dims[d].is_fixed else math.inf for d in described.nest.of_kind("reduce"))
    usable = [x for x in library().values() if in_passes or x.rank == 1]
    usable = [x for x in usable if not x.is_on_tiles or _fills_tiles(ctx, described, axis, x)]
    usable = [x for x in usable if not missing_features(x, target)]
    for intrinsic in sorted(usable, key=lambda x: (-math.prod(x.extents), len(x.llvm.splitlines()))):
        try:
            values = values_for(ctx.tree, block, intrinsic, min(terms, _PASS_TERMS) if in_passes else terms)
            operands = operands_for(ctx.tree, values, intrinsic)[0].values()
            if not ctx.choices.pick(f"{block.name}.{intrinsic.name}", True, [False]):
                continue
            vet(intrinsic, target)
        except Mismatch:
            continue
        except BackendError as error:
            warnings.warn(f"{block.name} is scheduled without an instruction that would fit. {error}", stacklevel=1)
            continue
        wanted = {x: value.dtype for value in operands for x in loads([value]) if x in mains}
        dtypes = {x.buffer: dtype if holds(dtype, ctx.tree, x) else x.dtype for x, dtype in wanted.items()}
        yield Conversion(dtypes, intrinsic, axis)


def _fills_tiles(ctx: ScheduleContext, described: LoopNest, axis: Axis, intrinsic: Intrinsic) -> bool:
    """A tile that is partly padding costs several whole ones. So does moving the results in and out of theirs."""
    contraction, sizes = as_contraction(ctx, ctx.block(described.name)), {x.axis: x.size for (x,) in described.loops}
    sides = [contraction.rows, contraction.columns] if contraction and not contraction.periods else [()]
    is_wide = all(math.prod(sizes.get(x, 1) for x in side) >= TILE_ROWS for side in sides)
    terms = math.prod(size for each, size in sizes.items() if each.kind == "reduce")
    is_long = intrinsic.result.value.dtype.is_float or terms >= _LEAST_TILED_BYTES
    return is_wide and is_long and sizes[axis] >= math.prod(intrinsic.extents[intrinsic.rank :])


def oriented(conversion: Conversion, left: Load) -> Conversion:
    """With the instruction that takes `left` as its rows, since tiles want their two operands in different layouts."""
    given = conversion.intrinsic
    if given is None or not given.is_on_tiles or conversion.dtypes.get(left.buffer) is given.operands[0].value.dtype:
        return conversion
    wanted = [x.value.dtype for x in reversed(given.operands)]
    mirrors = (x for x in library().values() if x.is_on_tiles and [y.value.dtype for y in x.operands] == wanted)
    return replace(conversion, intrinsic=next(mirrors, given))


def _can_group(axis: Axis, mains: Sequence[Load]) -> bool:
    """Whether the reduction axis steps through one dimension of each operand, element by element."""
    places = [[(k, x) for k, x in enumerate(load.indices) if axis.var in x.free] for load in mains]
    if axis.kind != "reduce" or any(len(each) != 1 or each[0][1].has_load for each in places):
        return False
    is_consistent = mains[0].buffer is not mains[1].buffer or places[0] == places[1]
    return is_consistent and all(axis.var not in (x - axis.var).free for ((_, x),) in places)


def issue(ctx: ScheduleContext, name: str, intrinsic: Intrinsic, sums: Sequence[Loop]) -> None:
    """Puts the instruction in a register tile. `sums` are the loops outside it over the groups, and over one group."""
    s, loops, terms = ctx.s, ctx.tree.sites[name].loops, [group := sums[-1]]
    if intrinsic.is_on_tiles:  # it takes a run of groups
        terms.insert(0, s.split(sums[-2], [-1, intrinsic.extents[-2]])[1])
    outer, inner = list[Loop](), list[Loop]()
    for loop, extent in zip(loops[-intrinsic.rank :], intrinsic.extents, strict=False):
        *copies, own = [Loop(loop.var)] if index.as_int(loop.stop) == extent else s.split(Loop(loop.var), [-1, extent])
        outer, inner = outer + copies, [*inner, own]
    for each in outer:
        s.unroll(each)
    rows = [Loop(x.var) for x in ctx.tree.sites[name].loops[ctx.depth_of(group) :] if Loop(x.var) not in outer + inner]
    ctx.reorder([*rows, *outer, *inner, *terms])
    s.tensorize(inner[0], intrinsic.name)


def prefetch_next_rows(ctx: ScheduleContext, processor: Processor, name: str) -> None:
    """Widening narrow elements fills the reorder window before their loads run far ahead, so they are prefetched."""
    site, load = ctx.tree.sites[name], largest_read(ctx, ctx.block(name))
    is_large = load and ctx.bytes(load.buffer) >= processor.caches[1] // 8
    if not load or load.dtype.itemsize > 2 or not is_large or not factors(site.block):
        raise Inapplicable("it streams no narrow elements")
    position = plain(site.block.bind(ctx.position(load)))
    moving = [(x, ctx.estimates.stride(position, x.var)) for x in site.loops if x.var in position.free]
    steps = [(x, stride) for x, stride in moving if x.kind == "serial" and x in site.loops_feeding("reduce")]
    rows = [stride * ctx.size(x.stop) for x, stride in moving if x.kind == "unroll"]
    steps = [(x, stride) for x, stride in steps if 1 < stride <= 4 * LINE]
    if not steps or ctx.tree.writers(load.buffer):
        raise Inapplicable("the sum does not run along the rows")
    # Rows that are taken far apart each run on into the next. Adjacent ones are followed by the next tile's.
    outer = [stride for x, stride in moving if x.kind == "serial" and x not in site.loops_feeding("reduce")]
    are_adjacent = min(outer, default=math.inf) >= max(rows, default=0)
    ahead = max([_LEAST_AHEAD // load.dtype.itemsize, *rows * are_adjacent])
    ctx.s.prefetch(name, load, Loop(steps[-1][0].var), min(ahead, _MOST_AHEAD) // steps[-1][1])
