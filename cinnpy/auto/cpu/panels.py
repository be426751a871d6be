"""The rule for a contraction with an operand that is stored in panels already, as a model's frozen weights are.

Such weights come from memory at each call. So each panel meets a whole band of rows while the next is prefetched. With
nothing to pack, a register tile sums all its terms at once, and its epilogue follows while the next tile's sum starts.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext, balanced_tile, ceil_div, handles, round_up
from cinnpy.auto.cpu import blocks
from cinnpy.auto.cpu.candidates import even_span
from cinnpy.auto.cpu.epilogues import schedule_epilogue, take_in_epilogue
from cinnpy.auto.cpu.plans import store_innermost
from cinnpy.auto.structure import as_contraction, panel_width
from cinnpy.cost.processor import Processor
from cinnpy.ir.analysis.accesses import stride
from cinnpy.ir.arith.simplify import unfused
from cinnpy.ir.expr import Load
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.schedule.handles import Loop

_MAX_TERMS = 8192  # a longer sum is made in passes, for accuracy
_MAX_ROWS, _MAX_ALIASED_ROWS = 14, 8  # in a register tile
_LATENCY, _ADDRESS = 10, 0.15  # in multiply-adds
_LONG_SUM = 64  # terms: the loop over fewer is not unrolled
_PAGE = 4096  # rows this far apart compete for one set of the cache
_BAND_ROWS = (64, 256)  # with fewer, a panel is used up before the next has come from memory
_MANY_ROWS = 384
_TASKS_PER_THREAD = 6


@dataclass(frozen=True)
class _Product:
    """`other * panels`, whose lanes are along the axis `column`."""

    other: Load
    panels: Load
    rows: tuple[Axis, ...]
    column: Axis
    width: int

    @staticmethod
    def of(ctx: ScheduleContext, block: Block) -> _Product | None:
        given = as_contraction(ctx, block)
        for x in (given, given.transposed()) if given else ():
            for axis in x.columns:
                if isinstance(x.left, Load) and isinstance(x.right, Load) and (width := panel_width(x.right, axis.var)):
                    return _Product(x.left, x.right, x.rows, axis, width)
        return None


def is_in_panels(ctx: ScheduleContext, name: str) -> bool:
    """Whether an operand is in panels as wide as a register tile. A reshape may give any other width."""
    product = _Product.of(ctx, ctx.block(name))
    if product is None or not product.panels.dtype.is_float or product.panels.dtype.is_half:
        return False
    processor = Processor.of(ctx.s.module.target)
    vectors, rest = divmod(product.width, processor.lanes(product.panels.dtype.itemsize))
    return not rest and vectors <= processor.panel_vectors


def store_columns_innermost(ctx: ScheduleContext, name: str) -> None:
    product = _Product.of(ctx, ctx.block(name))
    if product is not None and not ctx.tree.is_output(ctx.block(name).buffer):
        store_innermost(ctx, name, [product.column])


def by_panels(ctx: ScheduleContext, processor: Processor, name: str, waiting: Collection[str], done: list[str]) -> None:
    """Adds the block to `done`, with those of the `waiting` blocks that make its epilogue."""
    s, block = ctx.s, ctx.block(name)
    product, depth = _Product.of(ctx, block), ctx.count(x.extent for x in block.axes_of("reduce"))
    assert product is not None
    if depth > _MAX_TERMS or any(x.extent.free for x in (product.column, *block.axes_of("reduce"))):
        raise Inapplicable("its sum needs passes")
    loops = sorted(ctx.loops(name), key=lambda x: -ctx.stride(product.panels, x.axis.var))
    column = next(x for x in loops if x.axis == product.column)
    terms = [x for x in loops if x.axis.kind == "reduce"]
    rows = _fusible([x for x in loops if x.axis in product.rows])
    batches = [x for x in loops if x not in (column, *terms, *rows)]
    terms.sort(key=lambda x: x.size > 1)
    ctx.reorder(handles([*batches, *rows, column, *terms]))
    row = ctx.fused(rows)

    height = _height(ctx, processor, name, product, row, rows[-1].size)
    size, panel_count = depth * product.panels.dtype.itemsize, ceil_div(column.size, product.width)
    # Weights that stay in the cache are walked for each tile of rows instead, so that the rows stream through once.
    is_resident = size * column.size <= processor.caches[1] // 2 and row.size >= _MANY_ROWS
    beside = ctx.count(x.axis.extent for x in batches) * (1 if is_resident else panel_count)
    read = ctx.bytes(product.other.buffer) / ctx.count(x.axis.extent for x in (*batches, *rows))
    band = 1 if is_resident else _band(processor, ceil_div(row.size, height), height, min(read, size), beside)
    bands, tiles, unrolled = s.split(row.loop, [-1, band, height])
    panels, lanes = s.split(column.loop, [-1, product.width])
    passes, steps = _passes(
        ctx, terms, depth if is_resident else processor.caches[1] * depth // (5 * size * product.width)
    )
    *serial_steps, last = handles(steps)
    count = (
        steps[-1].size
        if steps[-1].size < 2 * blocks.UNROLLED_TERMS
        else math.gcd(steps[-1].size, blocks.UNROLLED_TERMS)
    )
    last, *copies = s.split(last, [-1, count]) if depth >= _LONG_SUM and count > 1 else [last]
    outer, inner = ([bands, tiles], panels) if is_resident else ([bands, panels], tiles)
    ctx.reorder([*handles(batches), *outer, *passes, inner, *serial_steps, last, *copies, unrolled, lanes])
    s.vectorize(lanes)
    for each in (*copies, unrolled):
        s.unroll(each)

    finished = panels if passes else inner
    epilogue = take_in_epilogue(ctx, name, finished, waiting)
    if len(rows) > 1 and ctx.tree.scope(block.buffer):
        _flatten_rows(ctx, name, [x.axis for x in rows], column.axis)
    schedule_epilogue(ctx, processor, epilogue, finished, product.width)
    count, serial = beside * ceil_div(row.size, band * height), ctx.points(block) / processor.lanes(4) / 2
    is_parallel = blocks.wants_threads(ctx, processor, name, serial, (count, count))
    task = blocks.as_tasks(ctx, [*handles(batches), *outer], is_parallel)
    if not is_resident and ctx.count(product.panels.buffer.shape) > product.width * (not passes) * depth:
        each_slice = blocks.as_tasks(ctx, passes, False) if passes else task
        ctx.attempt(s.prefetch, name, product.panels, each_slice, 1, 1 + len(steps))
    done += [name, *epilogue]


def _passes(ctx: ScheduleContext, terms: Sequence[AxisLoop], most: int) -> tuple[list[Loop], list[AxisLoop]]:
    """The loops over the slices of a panel, of about `most` terms each, and those over a slice."""
    for position, each in reversed(list(enumerate(terms))):
        if each.size > most + most // 4:
            if most < blocks.UNROLLED_TERMS:
                return handles(terms[: position + 1]), list(terms[position + 1 :])
            size = even_span(each.size, most, blocks.UNROLLED_TERMS)
            outer, inner = ctx.split_by(each, size)
            return [*handles(terms[:position]), *outer], [replace(each, loop=inner, size=size), *terms[position + 1 :]]
        most = max(most // each.size, 1)
    return [], list(terms)


def _fusible(rows: Sequence[AxisLoop]) -> list[AxisLoop]:
    """The innermost of the loops, back to the first of unknown extent."""
    return list(rows[max((k for k, x in enumerate(rows) if not x.is_fixed), default=0) :])


def _height(ctx: ScheduleContext, processor: Processor, name: str, product: _Product, row: AxisLoop, run: int) -> int:
    """The rows of a register tile. Each tile loads the panel once more, and a shorter last one doubles the code."""
    itemsize = product.panels.dtype.itemsize
    vectors = ceil_div(product.width, processor.lanes(itemsize))
    step = stride(unfused(ctx.block(name).bind(ctx.position(product.other))), row.loop.var)
    limit = _MAX_ALIASED_ROWS if step and ctx.size(step) * itemsize % _PAGE == 0 else _MAX_ROWS
    heights = range(min((processor.registers - vectors - 1) // vectors, limit, row.size), 0, -1)

    def cycles(height: int) -> float:
        whole, rest = divmod(row.size, height)
        # A tile that may cross from one `run` of evenly spaced rows to the next computes an address for each row.
        is_scattered = (step is None and run % height > 0) or bool(step and step.free)
        each = [max(count * (vectors + _ADDRESS * is_scattered), _LATENCY) + 0.75 * vectors for count in (height, rest)]
        return (whole * each[0] + each[1] * bool(rest)) * (1.03 if rest else 1)

    return ctx.choices.pick(f"{name}.rows", min(heights, key=cycles), heights)


def _band(processor: Processor, tiles: int, height: int, row_bytes: float, beside: int) -> int:
    """The register tiles in a band of rows. It stays in the cache, and with `beside` tasks each, threads are even."""
    rows = min(max(int(processor.caches[1] / 2 / row_bytes), _BAND_ROWS[0]), _BAND_ROWS[1])
    count = ceil_div(tiles * height, rows + rows // 8)
    if tiles * height >= processor.threads * _BAND_ROWS[0]:  # each thread keeps its rows from layer to layer
        count = round_up(count, processor.threads)
    while (
        count < tiles and count * beside < _TASKS_PER_THREAD * processor.threads and count * beside % processor.threads
    ):
        count += 1
    return balanced_tile(tiles, ceil_div(tiles, count))


def _flatten_rows(ctx: ScheduleContext, name: str, rows: Sequence[Axis], column: Axis) -> None:
    """Results that stay in their tile get one dimension for the fused rows, so that the tile is a rectangle of them."""
    axes = ctx.block(name).stored_axes
    steps = {axes.index(x): ctx.count(y.extent for y in rows[k + 1 :]) for k, x in enumerate(rows)}
    others, last = [k for k, x in enumerate(axes) if x != column and k not in steps], axes.index(column)
    ctx.s.transform_layout(
        name, lambda *at: (*[at[k] for k in others], sum(at[k] * step for k, step in steps.items()), at[last])
    )
