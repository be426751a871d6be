"""The CPU's rules for contractions: a tile of results in registers, fed from a packed panel that stays in cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext, ceil_div, even_part, handles, round_up
from cinnpy.auto.cpu import elementwise
from cinnpy.auto.structure import Contraction, as_contraction, widest_element
from cinnpy.cost.processor import LEVEL_2, Processor
from cinnpy.ir.expr import Const, Expr, IndexOp, Load, index
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.schedule.handles import Loop

_DEPTH = 512  # terms of the sum in each pass over the results
_ONE_PASS_BYTES = 4096  # a row of the left operand up to this long is not cut at all
_MOST_ROWS = 2048
_LEAST_BAND = 384  # rows, each band of which packs the right operand again
_PREFETCHED_ROWS = 8
_FEW_ROWS = 16  # below which packing the right operand costs more than it saves
_STREAMED_DEPTH = 16
_CACHE_WAYS = 8  # more rows than this evict each other when their stride is a power of two
_TRANSPOSE_CYCLES = 5  # cycles for each vector of results that has to be transposed
_LINE_MISS = 12  # cycles
_FMAS_PER_CYCLE, _LOADS_PER_CYCLE = 2, 1.7
_LATENCY = 4 * 1.15  # cycles of a multiply-add, with a margin


@dataclass(frozen=True)
class Shape:
    """The register tile: `rows` elements of `left`, each against `width` elements of `right` along `column`."""

    contraction: Contraction
    column: Axis
    rows: int
    width: int

    @property
    def panel(self) -> Load:
        return next(load for load in reversed(loads([self.contraction.right])) if self.column.var in load.free)


def _shape(ctx: ScheduleContext, processor: Processor, name: str) -> Shape | None:
    block = ctx.block(name)
    contraction = as_contraction(ctx, block)
    ranked = sorted(_candidates(ctx, processor, block, contraction) if contraction else [], key=lambda each: each[0])
    shapes = {f"{block.axes.index(x.column)}:{x.rows}x{x.width}": x for _, x in ranked[:6]}
    return shapes[ctx.choices.pick(f"{name}.registers", next(iter(shapes)), shapes)] if shapes else None


def _candidates(
    ctx: ScheduleContext, processor: Processor, block: Block, given: Contraction
) -> Iterator[tuple[float, Shape]]:
    """Each tile that fits the registers, with an estimate of the cycles that the whole block would take."""
    lanes = processor.lanes(widest_element(block))
    depth = ctx.count(axis.extent for axis in block.axes_of("reduce"))
    last = [axis for axis in block.axes_of("spatial") if ctx.size(axis.extent) > 1][-1]
    for contraction in (given, given.transposed()):
        column = contraction.columns[-1]
        if not any(column.var in load.free for load in loads([contraction.right])):
            continue
        panel = Shape(contraction, column, 1, 1).panel
        is_contiguous = ctx.stride(panel, column.var) == 1
        if not is_contiguous and _packed_dimension(panel, column) is None:
            continue
        height, length = ctx.count(x.extent for x in contraction.rows), ctx.size(column.extent)
        repeats = ctx.count(x.extent for x in contraction.columns[:-1])
        run = _run_length(panel, column)
        packing = 0 if run else depth * length * (0.15 if is_contiguous else 0.7)
        thrashing = _LINE_MISS * any(_crowds_one_cache_set(ctx, block, x) for x in loads([contraction.left]))
        for vectors in (count for count in range(1, 5) if run % (count * lanes) == 0):
            for rows in range(1, min((processor.registers - 1) // vectors - 1, _CACHE_WAYS) + 1):
                fma_cycles, load_cycles = rows * vectors / _FMAS_PER_CYCLE, (rows + vectors) / _LOADS_PER_CYCLE
                loop_overhead = 0.3 + 0.1 * vectors
                step = max(fma_cycles, load_cycles, _LATENCY) + loop_overhead + thrashing
                stores = rows * vectors * (1 if column is last else _TRANSPOSE_CYCLES)
                tiles = _tiles(height, rows, contraction.rows[-1].extent) * _tiles(
                    length, vectors * lanes, column.extent
                )
                yield (
                    repeats * (tiles * (depth * step + stores) + packing),
                    Shape(contraction, column, rows, vectors * lanes),
                )


def _crowds_one_cache_set(ctx: ScheduleContext, block: Block, load: Load) -> bool:
    """Whether each step of the sum moves a large operand on by whole kilobytes, which defeats the caches."""
    step = min((ctx.stride(load, axis.var) for axis in block.axes_of("reduce") if axis.var in load.free), default=1)
    return step * load.dtype.itemsize % 1024 == 0 and ctx.count(load.buffer.shape) * load.dtype.itemsize > LEVEL_2


def _tiles(total: int, size: int, extent: Expr) -> float:
    """How many tiles' time it takes, given that one at the edge is slower than a whole one."""
    return total // size + (1.3 * (total % size > 0) if isinstance(extent, Const) else 0.7 + total % size / size)


def _run_length(panel: Load, column: Axis) -> int:
    """The width of the panels of an operand that comes packed already, or else 0."""
    match panel.indices[-1]:
        case IndexOp("mod", (dividend, Const(width))) if dividend is column.var:
            return int(width)
    return 0


def _packed_dimension(panel: Load, column: Axis) -> int | None:
    dims = [k for k, value in enumerate(panel.indices) if column.var in value.free]
    is_linear = len(dims) == 1 and column.var not in (panel.indices[dims[0]] - column.var).free
    return dims[0] if is_linear and not any(value.has_load for value in panel.indices) else None


def _blocking(ctx: ScheduleContext, name: str, shape: Shape) -> tuple[int, int]:
    """The depth of one pass over the results, and how many columns of the right operand are kept for it."""
    block = ctx.block(name)
    itemsize = shape.panel.dtype.itemsize
    depth = ctx.count(axis.extent for axis in block.axes_of("reduce"))
    if _is_streamed(ctx, shape):
        return ctx.choices.scaled(f"{name}.depth", _STREAMED_DEPTH), round_up(2048, shape.width)
    most = ctx.choices.scaled(f"{name}.depth", _DEPTH)
    # Partial sums stay in registers only if the tile is a box, and one over several axes of rows is not.
    longest = most * _ONE_PASS_BYTES // (_DEPTH * itemsize) * (1 if len(shape.contraction.rows) == 1 else 8)
    step = depth if depth <= longest else even_part(depth, most)
    columns = max(LEVEL_2 // (step * itemsize) // shape.width, 1) * shape.width
    return step, ctx.choices.scaled(f"{name}.columns", columns, shape.width)


def _is_streamed(ctx: ScheduleContext, shape: Shape) -> bool:
    """Whether the right operand is read too few times to be packed, and so is read in the order that it lies in."""
    few = ctx.count(axis.extent for axis in shape.contraction.rows) <= _FEW_ROWS
    return few and ctx.stride(shape.panel, shape.column.var) == 1 and not _is_narrow(ctx, shape)


def _is_narrow(ctx: ScheduleContext, shape: Shape) -> bool:
    """Whether the right operand's rows are so short that it is as good as packed."""
    panel = shape.panel
    is_short = ctx.size(panel.buffer.shape[-1]) * panel.dtype.itemsize <= 512
    return is_short and ctx.stride(panel, shape.column.var) == 1 and not panel.buffer.strides


def _is_transposed(ctx: ScheduleContext, name: str, shape: Shape) -> bool:
    """Whether a vector of results lies across the rows of their buffer."""
    return shape.column != [x for x in ctx.block(name).axes_of("spatial") if ctx.size(x.extent) > 1][-1]


def _store_along_lanes(ctx: ScheduleContext, processor: Processor, name: str, shape: Shape, depth: int) -> None:
    """Keeps a tile's results with the lanes last, and leaves it to whoever reads them to turn them in registers."""
    s, position = ctx.s, ctx.block(name).axes.index(shape.column)
    copy = None if ctx.tree.scope(ctx.block(name).buffer) else s.cache_write(name, "local")
    if copy is not None:
        s.reverse_compute_at(copy, s.get_loops(name)[depth - 1])
    s.transform_layout(name, lambda *at: (*at[:position], *at[position + 1 :], at[position]))
    if copy is not None:
        elementwise.schedule(ctx, processor, copy.name, depth)


def cache_tile(ctx: ScheduleContext, processor: Processor, name: str) -> list[int | None]:
    """How much of each spatial axis one thread takes at a time."""
    spatial, shape = ctx.block(name).axes_of("spatial"), _shape(ctx, processor, name)
    if shape is None:
        return [1 if axis is not spatial[-1] else None for axis in spatial]
    rows, length = shape.contraction.rows, ctx.size(shape.column.extent)
    batches = ctx.count(axis.extent for axis in spatial if axis not in rows and axis is not shape.column)
    height = ctx.count(axis.extent for axis in rows)
    panels = ceil_div(length, _blocking(ctx, name, shape)[1])
    held = ceil_div(length, panels) * shape.panel.dtype.itemsize  # of one row of results, until they are read again
    is_read = bool(ctx.tree.consumers(ctx.tree.sites[name])) or _is_transposed(ctx, name, shape)
    bands = ceil_div(height, max(LEVEL_2 // held, _LEAST_BAND) if is_read else _MOST_ROWS)
    # Equal shares for the threads, by cutting the side of which each thread would otherwise read the more.
    while (tasks := batches * panels * bands) % processor.threads and tasks < 6 * processor.threads:
        if length / panels >= max(2 * shape.width, height / bands / 4):
            panels += 1
        elif height / bands >= 4 * shape.rows:
            bands += 1
        else:
            break
    tile: dict[Axis, int | None] = {shape.column: round_up(ceil_div(length, panels), shape.width)}
    room = ceil_div(height, bands)
    for axis in reversed(rows):
        size = ctx.size(axis.extent)
        if room >= size and (axis is not rows[0] or isinstance(axis.extent, Const)):
            tile[axis], room = None, room // size
        else:
            unit = shape.rows if axis is rows[-1] else 1
            tile[axis], room = even_part(size, room, unit) if bands > 1 else round_up(max(room, 256), unit), 1
    return [tile.get(axis, 1) for axis in spatial]


def schedule(ctx: ScheduleContext, processor: Processor, name: str, depth: int) -> None:
    shape, loops = _shape(ctx, processor, name), ctx.loops(name, depth)
    column = next((each for each in loops if shape and each.axis == shape.column), None)
    rows = [each for each in loops if shape and each.axis in shape.contraction.rows]
    reducing = [each for each in loops if each.axis.kind == "reduce"]
    if shape is None or column is None or not rows or not reducing:
        raise Inapplicable(f"{name} has no tile to keep in registers")
    block = ctx.block(name)
    if depth and _is_transposed(ctx, name, shape):
        ctx.tried(_store_along_lanes, ctx, processor, name, shape, depth)
    s = ctx.s
    batches = handles(each for each in loops if each not in (column, *rows, *reducing))
    ctx.arrange([*batches, column.loop, *handles(rows), *handles(reducing)])
    *bands, band = [ctx.fused(rows)] if all(each.is_fixed for each in rows[1:]) else rows
    tiles_down, row = ctx.cut(band, shape.rows)

    step, kept = _blocking(ctx, name, shape)
    panels, column = _cut(ctx, column, kept if column.size > kept * 5 // 4 or not column.is_fixed else column.size)
    tiles_across, lane = ctx.cut(column, shape.width)
    inside = math.prod(each.size for each in reducing[1:])
    passes, first = _cut(ctx, reducing[0], max(step // inside, 1) if reducing[0].is_fixed else max(step // inside, 64))
    sweep = [*handles(bands), *tiles_down, *tiles_across]
    if _is_streamed(ctx, shape):
        sweep = [*tiles_across, *handles(bands), *tiles_down]
    # The longest loop goes innermost: LLVM would unroll a short one, and run out of registers.
    terms = handles(sorted([first, *reducing[1:]], key=lambda each: each.size))
    ctx.arrange([*batches, *panels, *passes, *sweep, *terms, row, lane])
    s.unroll(row)
    s.vectorize(lane)
    if (steps := ctx.choices.pick(f"{name}.unroll", 1, [1, 2, 4])) > 1:
        s.unroll(s.split(terms[-1], [-1, steps])[1])
    inner = name
    if passes:
        position = ctx.block(name).axes.index(shape.column)
        inner = s.rfactor(passes[0]).name
        s.reverse_compute_at(name, (passes + sweep)[-1])
        _finish_tile(ctx, name, len(ctx.tree.paths[(passes + sweep)[-1].var]), position)
    if not _is_streamed(ctx, shape) and not _is_narrow(ctx, shape):
        around = s.get_loops(inner)[:depth] + batches + panels + passes
        ctx.tried(_pack, ctx, processor, block, inner, shape, around[-1] if around else None)


def _finish_tile(ctx: ScheduleContext, name: str, depth: int, column: int) -> None:
    """Keeps the tile in registers while it is added to the results."""
    loops = ctx.loops(name, depth)
    lanes = [each for each in loops if each.axis == ctx.block(name).axes[column]]
    rows = [each for each in loops if each not in lanes]
    ctx.arrange(handles(rows + lanes))
    for each in rows + lanes[:-1]:
        ctx.s.unroll(each.loop)
    for each in lanes[-1:]:
        ctx.s.vectorize(each.loop)


def _cut(ctx: ScheduleContext, loop: AxisLoop, size: int) -> tuple[list[Loop], AxisLoop]:
    outer, inner = ctx.cut(loop, size)
    return outer, AxisLoop(inner, loop.axis, size, True) if outer else loop


def _pack(ctx: ScheduleContext, processor: Processor, block: Block, name: str, shape: Shape, loop: Loop | None) -> None:
    """Copies the right operand so that each column of register tiles is one run of memory."""
    s, panel = ctx.s, shape.panel
    dim = _packed_dimension(panel, shape.column)
    is_both = any(load.buffer is panel.buffer for load in loads([shape.contraction.left]))
    is_contiguous = ctx.stride(panel, shape.column.var) == 1
    coefficients, offset = index.terms(panel.indices[dim or 0] - shape.column.var)
    is_aligned = all(x % shape.width == 0 for x in (offset, *coefficients.values()))
    if dim is None or (is_contiguous and (is_both or not is_aligned)):
        return
    packed = s.cache_read(name, panel, "global")
    if loop is not None and not is_both:
        s.compute_at(packed, loop)

    # The dimensions are stored in the order of the loops over them, in which the longest of the sum is innermost.
    terms = {axis.var: ctx.size(axis.extent) for axis in block.axes_of("reduce")}
    lengths = [max((terms.get(var, 0) for var in value.free), default=0) for value in panel.indices]
    order = sorted((k for k in range(len(lengths)) if k != dim), key=lengths.__getitem__)

    def layout(*indices: Expr) -> tuple[Expr, ...]:
        others, along = [indices[k] for k in order], indices[dim]
        return (along // shape.width, *others, along % shape.width) if is_aligned else (*others, along)

    s.transform_layout(packed, layout)
    loops = ctx.loops(packed.name, len(ctx.tree.paths[loop.var]) if loop and not is_both else 0)
    columns = next(each for each in loops if each.axis == ctx.block(packed.name).axes[dim])
    others = [each for each in loops if each is not columns]
    if is_contiguous or not others:
        s.vectorize(ctx.cut(columns, shape.width)[1])
        if others and ctx.count(panel.buffer.shape) * panel.dtype.itemsize > LEVEL_2:
            # Each row is too short a run for the hardware to fetch ahead.
            distance = ctx.choices.pick(f"{block.name}.prefetch", _PREFETCHED_ROWS, [0, 4, 16])
            if distance:
                ctx.tried(s.prefetch, packed, panel, others[-1].loop, distance)
        return
    ctx.arrange([columns.loop, *handles(others)])
    others = [ctx.fused(others)] if all(each.is_fixed for each in others) else others
    side = min(processor.lanes(max(panel.dtype.itemsize, 4)), 8)
    elementwise.transpose(ctx, [columns, *others], others[-1], columns, side)
