"""CPU rules for contractions, as in BLAS: a register tile of results, fed from a packed panel that stays in cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext, balanced_tile, ceil_div, handles, round_up
from cinnpy.auto.cpu import elementwise
from cinnpy.auto.structure import Contraction, as_contraction, widest_element
from cinnpy.cost.processor import LEVEL_2, Processor
from cinnpy.ir.expr import Const, Expr, IndexOp, Load, index
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.schedule.handles import Loop

_DEPTH = 512  # the reduction block size (BLAS's KC): terms summed in each pass over the results
_ONE_PASS_BYTES = 4096  # the reduction is not blocked if a row of the left operand is at most this long
_MAX_BAND_ROWS = 2048
_MIN_BAND_ROWS = 384  # each band of rows repacks the right operand, so bands must not be too small
_PREFETCHED_ROWS = 8
_FEW_ROWS = 16  # with no more rows than this, packing the right operand costs more than it saves
_STREAMED_DEPTH = 16
_CACHE_WAYS = 8  # more rows than this evict each other when their stride is a power of two
_TRANSPOSE_CYCLES = 5  # cycles for each vector of results that has to be transposed
_LINE_MISS = 12  # cycles
_FMAS_PER_CYCLE, _LOADS_PER_CYCLE = 2, 1.7
_LATENCY = 4 * 1.15  # cycles of a multiply-add, with a margin


@dataclass(frozen=True)
class RegisterTile:
    """The micro-kernel's shape: `rows` elements of `left` times `width` elements of `right` along axis `column`."""

    contraction: Contraction
    column: Axis
    rows: int
    width: int

    @property
    def panel(self) -> Load:
        return next(load for load in reversed(loads([self.contraction.right])) if self.column.var in load.free)


def _register_tile(ctx: ScheduleContext, processor: Processor, name: str) -> RegisterTile | None:
    block = ctx.block(name)
    contraction = as_contraction(ctx, block)
    ranked = sorted(_candidates(ctx, processor, block, contraction) if contraction else [], key=lambda each: each[0])
    shapes = {f"{block.axes.index(x.column)}:{x.rows}x{x.width}": x for _, x in ranked[:6]}
    return shapes[ctx.choices.pick(f"{name}.registers", next(iter(shapes)), shapes)] if shapes else None


def _candidates(
    ctx: ScheduleContext, processor: Processor, block: Block, given: Contraction
) -> Iterator[tuple[float, RegisterTile]]:
    """Each tile that fits the registers, with an estimate of the cycles that the whole block would take."""
    lanes = processor.lanes(widest_element(block))
    depth = ctx.count(axis.extent for axis in block.axes_of("reduce"))
    last = [axis for axis in block.axes_of("spatial") if ctx.size(axis.extent) > 1][-1]
    for contraction in (given, given.transposed()):
        column = contraction.columns[-1]
        if not any(column.var in load.free for load in loads([contraction.right])):
            continue
        panel = RegisterTile(contraction, column, 1, 1).panel
        is_contiguous = ctx.stride(panel, column.var) == 1
        if not is_contiguous and _packed_dimension(panel, column) is None:
            continue
        height, length = ctx.count(x.extent for x in contraction.rows), ctx.size(column.extent)
        repeats = ctx.count(x.extent for x in contraction.columns[:-1])
        prepacked = _prepacked_width(panel, column)
        packing = 0 if prepacked else depth * length * (0.15 if is_contiguous else 0.7)
        thrashing = _LINE_MISS * any(_has_conflict_misses(ctx, block, x) for x in loads([contraction.left]))
        for vectors in (count for count in range(1, 5) if prepacked % (count * lanes) == 0):
            for rows in range(1, min((processor.registers - 1) // vectors - 1, _CACHE_WAYS) + 1):
                fma_cycles, load_cycles = rows * vectors / _FMAS_PER_CYCLE, (rows + vectors) / _LOADS_PER_CYCLE
                loop_overhead = 0.3 + 0.1 * vectors
                step = max(fma_cycles, load_cycles, _LATENCY) + loop_overhead + thrashing
                stores = rows * vectors * (1 if column is last else _TRANSPOSE_CYCLES)
                tiles = _tile_cost(height, rows, contraction.rows[-1].extent) * _tile_cost(
                    length, vectors * lanes, column.extent
                )
                yield (
                    repeats * (tiles * (depth * step + stores) + packing),
                    RegisterTile(contraction, column, rows, vectors * lanes),
                )


def _has_conflict_misses(ctx: ScheduleContext, block: Block, load: Load) -> bool:
    """Whether a large operand's stride along the reduction is a multiple of 1 KiB, which causes conflict misses."""
    step = min((ctx.stride(load, axis.var) for axis in block.axes_of("reduce") if axis.var in load.free), default=1)
    return step * load.dtype.itemsize % 1024 == 0 and ctx.count(load.buffer.shape) * load.dtype.itemsize > LEVEL_2


def _tile_cost(total: int, size: int, extent: Expr) -> float:
    """The cost of covering `total` with tiles of `size`, in full tiles.

    A partial tail tile is slower than a full one.
    """
    return total // size + (1.3 * (total % size > 0) if isinstance(extent, Const) else 0.7 + total % size / size)


def _prepacked_width(panel: Load, column: Axis) -> int:
    """The panel width of an operand that is already packed, or 0 if it is not."""
    match panel.indices[-1]:
        case IndexOp("mod", (dividend, Const(width))) if dividend is column.var:
            return int(width)
    return 0


def _packed_dimension(panel: Load, column: Axis) -> int | None:
    dims = [k for k, value in enumerate(panel.indices) if column.var in value.free]
    is_linear = len(dims) == 1 and column.var not in (panel.indices[dims[0]] - column.var).free
    return dims[0] if is_linear and not any(value.has_load for value in panel.indices) else None


def _blocking(ctx: ScheduleContext, name: str, shape: RegisterTile) -> tuple[int, int]:
    """Cache blocking: the reduction terms in one pass, and the columns of the right operand kept in L2 for it."""
    block = ctx.block(name)
    itemsize = shape.panel.dtype.itemsize
    depth = ctx.count(axis.extent for axis in block.axes_of("reduce"))
    if _is_streamed(ctx, shape):
        return ctx.choices.scaled(f"{name}.depth", _STREAMED_DEPTH), round_up(2048, shape.width)
    max_depth = ctx.choices.scaled(f"{name}.depth", _DEPTH)
    # Partial sums stay in registers only for a rectangular tile. A tile over several fused row axes is not one, so such
    # a reduction is blocked only when it is much longer.
    longest = max_depth * _ONE_PASS_BYTES // (_DEPTH * itemsize) * (1 if len(shape.contraction.rows) == 1 else 8)
    step = depth if depth <= longest else balanced_tile(depth, max_depth)
    columns = max(LEVEL_2 // (step * itemsize) // shape.width, 1) * shape.width
    return step, ctx.choices.scaled(f"{name}.columns", columns, shape.width)


def _is_streamed(ctx: ScheduleContext, shape: RegisterTile) -> bool:
    """Whether the right operand has too little reuse to be worth packing, and is streamed in memory order."""
    few = ctx.count(axis.extent for axis in shape.contraction.rows) <= _FEW_ROWS
    return few and ctx.stride(shape.panel, shape.column.var) == 1 and not _is_narrow(ctx, shape)


def _is_narrow(ctx: ScheduleContext, shape: RegisterTile) -> bool:
    """Whether the right operand's rows are contiguous and so short that packing would gain nothing."""
    panel = shape.panel
    is_short = ctx.size(panel.buffer.shape[-1]) * panel.dtype.itemsize <= 512
    return is_short and ctx.stride(panel, shape.column.var) == 1 and not panel.buffer.strides


def _is_transposed(ctx: ScheduleContext, name: str, shape: RegisterTile) -> bool:
    """Whether the vectorized axis is not the result's innermost axis, so that stores need a transpose."""
    return shape.column != [x for x in ctx.block(name).axes_of("spatial") if ctx.size(x.extent) > 1][-1]


def _store_lanes_innermost(
    ctx: ScheduleContext, processor: Processor, name: str, shape: RegisterTile, depth: int
) -> None:
    """Stores a tile's results with the vectorized axis innermost. Their consumer transposes them in registers."""
    s, position = ctx.s, ctx.block(name).axes.index(shape.column)
    copy = None if ctx.tree.scope(ctx.block(name).buffer) else s.cache_write(name, "local")
    if copy is not None:
        s.reverse_compute_at(copy, s.get_loops(name)[depth - 1])
    s.transform_layout(name, lambda *at: (*at[:position], *at[position + 1 :], at[position]))
    if copy is not None:
        elementwise.schedule(ctx, processor, copy.name, depth)


def cache_tile(ctx: ScheduleContext, processor: Processor, name: str) -> list[int | None]:
    """The tile size along each spatial axis, for one parallel task. None means the whole axis."""
    spatial, shape = ctx.block(name).axes_of("spatial"), _register_tile(ctx, processor, name)
    if shape is None:
        return [1 if axis is not spatial[-1] else None for axis in spatial]
    rows, length = shape.contraction.rows, ctx.size(shape.column.extent)
    batches = ctx.count(axis.extent for axis in spatial if axis not in rows and axis is not shape.column)
    height = ctx.count(axis.extent for axis in rows)
    panels = ceil_div(length, _blocking(ctx, name, shape)[1])
    # Of one result row of a tile, live until it is read again.
    row_bytes = ceil_div(length, panels) * shape.panel.dtype.itemsize
    is_read = bool(ctx.tree.consumers(ctx.tree.sites[name])) or _is_transposed(ctx, name, shape)
    bands = ceil_div(height, max(LEVEL_2 // row_bytes, _MIN_BAND_ROWS) if is_read else _MAX_BAND_ROWS)
    # Balance the load: add tasks until the threads divide them evenly. Split the side, rows or columns, of which each
    # thread would otherwise read more.
    while (tasks := batches * panels * bands) % processor.threads and tasks < 6 * processor.threads:
        if length / panels >= max(2 * shape.width, height / bands / 4):
            panels += 1
        elif height / bands >= 4 * shape.rows:
            bands += 1
        else:
            break
    tile: dict[Axis, int | None] = {shape.column: round_up(ceil_div(length, panels), shape.width)}
    rows_left = ceil_div(height, bands)
    for axis in reversed(rows):
        size = ctx.size(axis.extent)
        if rows_left >= size and (axis is not rows[0] or isinstance(axis.extent, Const)):
            tile[axis], rows_left = None, rows_left // size
        else:
            unit = shape.rows if axis is rows[-1] else 1
            tile[axis], rows_left = (
                balanced_tile(size, rows_left, unit) if bands > 1 else round_up(max(rows_left, 256), unit),
                1,
            )
    return [tile.get(axis, 1) for axis in spatial]


def schedule(ctx: ScheduleContext, processor: Processor, name: str, depth: int) -> None:
    shape, loops = _register_tile(ctx, processor, name), ctx.loops(name, depth)
    column = next((each for each in loops if shape and each.axis == shape.column), None)
    rows = [each for each in loops if shape and each.axis in shape.contraction.rows]
    reducing = [each for each in loops if each.axis.kind == "reduce"]
    if shape is None or column is None or not rows or not reducing:
        raise Inapplicable(f"{name} has no tile to keep in registers")
    block = ctx.block(name)
    if depth and _is_transposed(ctx, name, shape):
        ctx.attempt(_store_lanes_innermost, ctx, processor, name, shape, depth)
    s = ctx.s
    batches = handles(each for each in loops if each not in (column, *rows, *reducing))
    ctx.reorder([*batches, column.loop, *handles(rows), *handles(reducing)])
    *bands, band = [ctx.fused(rows)] if all(each.is_fixed for each in rows[1:]) else rows
    tiles_down, row = ctx.split_by(band, shape.rows)

    step, panel_columns = _blocking(ctx, name, shape)
    panels, column = _split_axis_loop(
        ctx, column, panel_columns if column.size > panel_columns * 5 // 4 or not column.is_fixed else column.size
    )
    tiles_across, lane = ctx.split_by(column, shape.width)
    inside = math.prod(each.size for each in reducing[1:])
    passes, first = _split_axis_loop(
        ctx, reducing[0], max(step // inside, 1) if reducing[0].is_fixed else max(step // inside, 64)
    )
    sweep = [*handles(bands), *tiles_down, *tiles_across]
    if _is_streamed(ctx, shape):
        sweep = [*tiles_across, *handles(bands), *tiles_down]
    # The longest loop goes innermost: LLVM would unroll a short one, and run out of registers.
    terms = handles(sorted([first, *reducing[1:]], key=lambda each: each.size))
    ctx.reorder([*batches, *panels, *passes, *sweep, *terms, row, lane])
    s.unroll(row)
    s.vectorize(lane)
    if (steps := ctx.choices.pick(f"{name}.unroll", 1, [1, 2, 4])) > 1:
        s.unroll(s.split(terms[-1], [-1, steps])[1])
    inner = name
    if passes:
        position = ctx.block(name).axes.index(shape.column)
        inner = s.rfactor(passes[0]).name
        s.reverse_compute_at(name, (passes + sweep)[-1])
        _accumulate_tile(ctx, name, len(ctx.tree.paths[(passes + sweep)[-1].var]), position)
    if not _is_streamed(ctx, shape) and not _is_narrow(ctx, shape):
        enclosing = s.get_loops(inner)[:depth] + batches + panels + passes
        ctx.attempt(_pack, ctx, processor, block, inner, shape, enclosing[-1] if enclosing else None)


def _accumulate_tile(ctx: ScheduleContext, name: str, depth: int, column: int) -> None:
    """Unrolls and vectorizes the addition of a pass's partial sums to the results, so that they stay in registers."""
    loops = ctx.loops(name, depth)
    lanes = [each for each in loops if each.axis == ctx.block(name).axes[column]]
    rows = [each for each in loops if each not in lanes]
    ctx.reorder(handles(rows + lanes))
    for each in rows + lanes[:-1]:
        ctx.s.unroll(each.loop)
    for each in lanes[-1:]:
        ctx.s.vectorize(each.loop)


def _split_axis_loop(ctx: ScheduleContext, loop: AxisLoop, size: int) -> tuple[list[Loop], AxisLoop]:
    outer, inner = ctx.split_by(loop, size)
    return outer, AxisLoop(inner, loop.axis, size, True) if outer else loop


def _pack(
    ctx: ScheduleContext, processor: Processor, block: Block, name: str, shape: RegisterTile, loop: Loop | None
) -> None:
    """Packs the right operand, so that the panel read by each column of register tiles is contiguous."""
    s, panel = ctx.s, shape.panel
    dim = _packed_dimension(panel, shape.column)
    on_both_sides = any(load.buffer is panel.buffer for load in loads([shape.contraction.left]))
    is_contiguous = ctx.stride(panel, shape.column.var) == 1
    coefficients, offset = index.terms(panel.indices[dim or 0] - shape.column.var)
    is_aligned = all(x % shape.width == 0 for x in (offset, *coefficients.values()))
    if dim is None or (is_contiguous and (on_both_sides or not is_aligned)):
        return
    packed = s.cache_read(name, panel, "global")
    if loop is not None and not on_both_sides:
        s.compute_at(packed, loop)

    # Lay the dimensions out in loop order, which has the longest reduction loop innermost.
    terms = {axis.var: ctx.size(axis.extent) for axis in block.axes_of("reduce")}
    lengths = [max((terms.get(var, 0) for var in value.free), default=0) for value in panel.indices]
    order = sorted((k for k in range(len(lengths)) if k != dim), key=lengths.__getitem__)

    def layout(*indices: Expr) -> tuple[Expr, ...]:
        others, along = [indices[k] for k in order], indices[dim]
        return (along // shape.width, *others, along % shape.width) if is_aligned else (*others, along)

    s.transform_layout(packed, layout)
    loops = ctx.loops(packed.name, len(ctx.tree.paths[loop.var]) if loop and not on_both_sides else 0)
    columns = next(each for each in loops if each.axis == ctx.block(packed.name).axes[dim])
    others = [each for each in loops if each is not columns]
    if is_contiguous or not others:
        s.vectorize(ctx.split_by(columns, shape.width)[1])
        if others and ctx.count(panel.buffer.shape) * panel.dtype.itemsize > LEVEL_2:
            # Each row of the panel is too short for the hardware prefetcher.
            distance = ctx.choices.pick(f"{block.name}.prefetch", _PREFETCHED_ROWS, [0, 4, 16])
            if distance:
                ctx.attempt(s.prefetch, packed, panel, others[-1].loop, distance)
        return
    ctx.reorder([columns.loop, *handles(others)])
    others = [ctx.fused(others)] if all(each.is_fixed for each in others) else others
    side = min(processor.lanes(max(panel.dtype.itemsize, 4)), 8)
    elementwise.transpose(ctx, [columns, *others], others[-1], columns, side)
