"""The GPU rule for matrix products that are chained through work on their rows, as in attention.

It makes one kernel. A warp takes 16 rows through every stage, and through every step if there is a loop over blocks of
keys. Its threads keep the layout of a tensor core's result throughout, so the rows never leave their registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext, ceil_div, handles
from cinnpy.auto.cycles import Cycle, FreeAxis, distribute_step, free_axes, loop_of, share_tiles
from cinnpy.auto.gpu import operands, tensor_cores
from cinnpy.auto.gpu.tensor_cores import COLUMN_THREADS, ROW_THREADS, RUN
from cinnpy.auto.gpu.thread_mapping import BLOCKS_TO_FILL_GPU, VECTOR_BYTES, unroll_and_vectorize
from cinnpy.auto.structure import as_contraction, main_load, reads
from cinnpy.backends.cuda import limits
from cinnpy.backends.cuda.runtime.driver import current_arch
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import Load, index
from cinnpy.ir.nodes.fragment import WARP
from cinnpy.ir.nodes.intrinsic import Intrinsic
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.primitives.matmuls import factors

_ROWS = 16  # of a warp
_MAX_STAGES = 32
_MAX_RESULT_REGISTERS = 192  # for a thread's share of the rows of all the products
_PART = 64  # columns
_DEPTH = 8  # terms in a tile, without tensor cores


@dataclass(frozen=True)
class _Product:
    """`left` runs along the rows, and `right` comes from outside the chain."""

    name: str
    left: Load
    right: Load
    columns: int
    terms: int
    instruction: Intrinsic | None
    tiles: tuple[str, ...] = ()  # the blocks that give it its two operands


def schedule(ctx: ScheduleContext, first: str, cycle: Cycle | None, waiting: Sequence[str], done: list[str]) -> None:
    """Schedules the chain that starts at the block `first`, which is in `cycle` if there is one."""
    s = ctx.s
    if ctx.depth or not as_contraction(ctx, ctx.block(first)):
        raise Inapplicable("it is no product")
    names, free = _chain(ctx, first, cycle, waiting)
    *batch, rows = free
    products = [_product(ctx, name, rows, names) for name in names if factors(ctx.block(name))]
    size = max(ctx.block(x.name).buffer.dtype.itemsize for x in products)
    has_row_reduction = any(ctx.block(x).is_reduction and not factors(ctx.block(x)) for x in names)
    if len(products) != 2 or not has_row_reduction:
        raise Inapplicable("its products do not need whole rows")
    if sum(x.columns for x in products) * _ROWS // WARP * size // 4 > _MAX_RESULT_REGISTERS:
        raise Inapplicable("its rows do not fit in registers")
    tiles = math.prod(ctx.size(x[first].extent) for x in batch), ceil_div(ctx.size(rows[first].extent), _ROWS)
    warps, stages = _warps_and_stages(ctx, products, names, *tiles)

    products = [_with_copies(ctx, x, rows, names, warps * _ROWS) for x in products]
    private = [x for x in names if _is_private(ctx, x, names)]
    for name in private if (index.as_int(rows[first].extent) or 1) % (warps * _ROWS) else ():
        s.pad(name, [x.var for x in ctx.block(name).stored_axes].index(rows[name].var), warps * _ROWS)
    core = cycle.names if cycle else [first]
    steps = [loop_of(ctx, cycle.root, axis).loop for axis in cycle.steps(ctx)] if cycle else []
    *outer, tile = share_tiles(ctx, core, [*[(x, 1) for x in batch], (rows, _ROWS)])
    block, warp = s.split(tile, [-1, warps])
    shared = s.get_loops(core[-1])[: ctx.depth_of(warp)]
    units = [x for x in shared if x not in (*outer, block, warp, *steps)]
    ctx.reorder([*units, *outer, block, warp, *steps])
    block = s.fuse([*units, *outer, block]) if units or outer else block
    s.bind(block, "blockIdx.x")
    s.bind(warp, "threadIdx.z")
    distribute_step(ctx, core, (steps or [warp])[-1])
    for name in [x for x in names if x not in core]:
        s.reverse_compute_at(name, warp)

    ctx.attempt(_merge_in_parts, ctx, products[-1], names)
    run = RUN if any(x.instruction for x in products) else VECTOR_BYTES // size
    layout = _Layout(ctx, rows, warp, [COLUMN_THREADS, ROW_THREADS, warps], run)
    for name in names:
        if name in private:
            s.set_buffer(name, "warp")
        if name not in [x.name for x in products]:
            layout.share_out(name)
    for product in products:
        if product.instruction:
            layout.multiply_by_warp(product, (steps or [warp])[-1], stages if steps else 1)
        else:
            layout.multiply_by_threads(product)
    done += [*names, *[tile for x in products for tile in x.tiles]]


def _merge_in_parts(ctx: ScheduleContext, product: _Product, names: Sequence[str]) -> None:
    """Has the last product's reader take its columns a part at a time, so that they need not all be in registers."""
    reader, *others = ctx.tree.consumers(ctx.tree.sites[product.name]) or [ctx.tree.sites[product.name]]
    if others or reader.name not in names or not reader.block.is_elementwise or product.columns % (2 * _PART):
        raise Inapplicable("its columns are few, or have no one reader")
    loops = ctx.loops(reader.name, ctx.tree.own_depth(reader))
    part, _ = ctx.s.split(loops[-1].loop, [-1, _PART])
    ctx.reorder([part, *handles(loops[:-1])])
    ctx.s.unroll(part)
    ctx.s.compute_at(product.name, part)


def _is_private(ctx: ScheduleContext, name: str, names: Sequence[str]) -> bool:
    site = ctx.tree.sites[name]
    return not ctx.tree.is_output(site.block.buffer) and all(x.name in names for x in ctx.tree.consumers(site))


def _with_copies(
    ctx: ScheduleContext, product: _Product, rows: FreeAxis, names: Sequence[str], height: int
) -> _Product:
    """Gives each operand from outside the chain a copy for its shared tiles, which zeros make whole."""
    block, tiles = ctx.block(product.name), list[str]()
    units = {rows[product.name].var: height, block.stored_axes[-1].var: product.columns}
    units[block.axes_of("reduce")[0].var] = product.terms
    for load in (product.left, product.right):
        own = [x.name for x in ctx.tree.writers(load.buffer) if x.name in names]
        alike = [x for x in reads(ctx.block(product.name)) if x.buffer is load.buffer]
        which = {"read": alike.index(load)} if alike[1:] else {}
        tiles += own or [ctx.s.cache_read(product.name, load, "shared", **which).name]
        for axis, value in enumerate(load.indices) if not own else ():
            for var in value.free & units.keys():
                unit = units[var] if var is not value or units[var] == height else _ROWS
                if (index.as_int(load.buffer.shape[axis]) or 1) % unit:
                    ctx.s.pad(tiles[-1], axis, unit)
    return replace(product, tiles=tuple(tiles))


def _chain(
    ctx: ScheduleContext, first: str, cycle: Cycle | None, waiting: Sequence[str]
) -> tuple[list[str], tuple[FreeAxis, ...]]:
    """The blocks that work on the same rows as `first`, and their axes for the batch and then the rows."""
    tree, start = ctx.tree, ctx.tree.sites[first]
    sites = [tree.sites[name] for name in cycle.names] if cycle else [start]
    own = [x for x in start.block.stored_axes[bool(cycle) : -1] if ctx.size(x.extent) > 1]

    def along_rows(members: Sequence[Site]) -> tuple[FreeAxis, ...]:
        return tuple(x for x in free_axes(ctx, members, start) if x[first] in own)

    for site in [tree.sites[name] for name in waiting]:
        block, producers = site.block, tree.producers(site)
        if site in sites or len(sites) >= _MAX_STAGES or not any(x in sites for x in producers):
            continue
        is_plain = (block.is_elementwise or block.is_reduction) and not tree.own_depth(site)
        is_ready = all(x in sites or tree.position(x) < tree.position(start) or _is_operand(ctx, x) for x in producers)
        products = sum(factors(x.block) is not None for x in (*sites, site))
        if is_plain and is_ready and products <= 2 and len(along_rows([*sites, site])) == len(own):
            sites.append(site)
    free = along_rows(sites)
    if not own or len(free) < len(own) or own[-1] is not start.block.stored_axes[-2]:
        raise Inapplicable("its stages do not keep to their rows")
    return [site.name for site in sites], free


def _is_operand(ctx: ScheduleContext, site: Site) -> bool:
    return not ctx.tree.producers(site) or as_contraction(ctx, site.block) is not None


def _product(ctx: ScheduleContext, name: str, rows: FreeAxis, names: Sequence[str]) -> _Product:
    block = ctx.block(name)
    sides = sorted(factors(block) or (), key=lambda side: rows[name].var not in side.free)
    (left, right), column, terms = map(main_load, sides), block.stored_axes[-1], block.axes_of("reduce")
    columns, depth = index.as_int(column.extent), index.as_int(terms[0].extent)
    if not (left and right and columns and depth) or terms[1:] or rows[name].var in sides[1].free:
        raise Inapplicable("it is no product of rows by a small matrix")
    is_outside = not any(x.name in names for x in ctx.tree.writers(right.buffer))
    if not is_outside or column.var in left.free:
        raise Inapplicable("it is no product of rows by a small matrix")
    instruction = tensor_cores.instruction_for(ctx, name, sides)
    is_half = instruction is not None and instruction.operands[0].value.dtype.is_half
    return _Product(name, left, right, columns, depth, instruction if is_half else None)


def _warps_and_stages(
    ctx: ScheduleContext, products: Sequence[_Product], names: Sequence[str], batch: int, tiles: int
) -> tuple[int, int]:
    """More warps share each tile of the right operands. Two stages of those hide their copies."""
    room = limits.max_shared(ctx.s.module.target.arch or current_arch() or limits.DEFAULT_ARCH)

    def needed(warps: int, stages: int) -> int:
        total = 0
        for x in products:
            is_held = x.instruction and any(site.name in names for site in ctx.tree.writers(x.left.buffer))
            total += 0 if is_held else warps * _ROWS * (x.terms + 16) * x.left.dtype.itemsize
            rows, length = sorted((x.terms, x.columns) if x.instruction else (_DEPTH, x.columns), reverse=True)
            total += (stages if x.instruction else 2) * (rows + 16) * (length + 8) * x.right.dtype.itemsize
        return total

    most = 8 if batch * ceil_div(tiles, 8) >= BLOCKS_TO_FILL_GPU and products[0].instruction else 4
    options = [(x, stages) for x in (8, 4, 2, 1) if x <= most and x < 2 * tiles for stages in (2, 1)]
    if not (fitting := [x for x in options if needed(*x) <= room]):
        raise Inapplicable("its tiles do not fit in shared memory")
    warps, stages = ctx.choices.pick(f"{names[0]}.warps", list(fitting[0]), map(list, fitting))
    return warps, stages


class _Layout:
    """threadIdx.y goes down a warp's rows, and threadIdx.x along them, `run` elements at a time."""

    def __init__(self, ctx: ScheduleContext, rows: FreeAxis, warp: Loop, threads: list[int], run: int) -> None:
        self._ctx, self._s, self._rows, self._warp, self._threads, self._run = ctx, ctx.s, rows, warp, threads, run

    def _loops(self, name: str) -> tuple[Loop, list[AxisLoop], list[AxisLoop]]:
        """Its loop over the rows, and its other spatial and reduction loops. Those of one iteration go outermost."""
        ctx = self._ctx
        loops = ctx.loops(name, ctx.tree.own_depth(ctx.tree.sites[name]))
        row = next((x for x in loops if x.axis.var is self._rows[name].var), None)
        others = [x for x in loops if x is not row and (x.size > 1 or not x.is_fixed)]
        spatial, reducing = ([x for x in others if x.axis.kind == kind] for kind in ("spatial", "reduce"))
        if row is None or spatial[1:] or reducing[1:] or not all(x.is_fixed for x in others):
            raise Inapplicable(f"{name} is no tile of rows")
        ctx.reorder(handles([*[x for x in loops if x is not row and x not in others], row, *spatial, *reducing]))
        return row.loop, spatial, reducing

    def share_out(self, name: str) -> Loop:
        """Gives each thread its elements, or its terms of a row's reduction. Returns the innermost bound loop."""
        s = self._s
        row, spatial, reducing = self._loops(name)
        half, down = s.split(row, [-1, ROW_THREADS])
        s.bind(down, "threadIdx.y")
        s.unroll(half)
        if not spatial + reducing:
            s.reorder([down, half])
            return down
        group, across, run = s.split((spatial + reducing)[0].loop, [-1, COLUMN_THREADS, self._run])
        terms = handles(reducing) if spatial else []
        s.reorder([down, across, *terms, half, group, run] if spatial else [down, half, across, group, run])
        s.bind(across, "threadIdx.x")
        s.unroll(group)
        (s.vectorize if spatial and not terms else s.unroll)(run)
        return across

    def _fill(self, tile: str, at: Loop) -> None:
        ctx = self._ctx
        axis = min(ctx.block(tile).axes[::-1], key=lambda x: operands.source_stride(ctx, tile, x))
        operands.fill_tile(ctx, tile, at, axis, self._threads, operands.aligned_lanes(ctx, tile, axis))

    def _is_held(self, tile: str) -> bool:
        return self._s.module.storage_of(self._ctx.block(tile).buffer).memory == "warp"

    def multiply_by_warp(self, product: _Product, step: Loop, stages: int) -> None:
        ctx, s, name, instruction = self._ctx, self._s, product.name, product.instruction
        assert instruction is not None
        row, spatial, reducing = self._loops(name)
        (down, i), (across, j), (deep, r) = (
            s.split(loop, [-1, n])
            for loop, n in zip([row, *handles(spatial + reducing)], instruction.extents, strict=True)
        )
        s.reorder([down, deep, across, i, j, r])
        for loop in (down, deep, across):
            s.unroll(loop)
        term = ctx.block(name).axes_of("reduce")[0].var
        for role, load, tile, at in zip(
            "ab", (product.left, product.right), product.tiles, (self._warp, step), strict=True
        ):
            if self._is_held(tile):
                continue
            terms_last = term in load.indices[-1].free
            self._fill(tile, at)
            length = product.terms if terms_last else product.columns if role == "b" else self._threads[-1] * _ROWS
            tensor_cores.spread_over_banks(ctx, tile, length)
            if role == "b" and stages > 1:
                s.pipeline(tile, stages)
            if min(product.terms, product.columns) >= _ROWS:
                fragment = s.cache_read(name, tile, "warp").name
                s.compute_at(fragment, deep)
                tensor_cores.load_matrices(ctx, fragment, deep, terms_last, role, transposed=not terms_last)
        s.tensorize(i, instruction.name)

    def multiply_by_threads(self, product: _Product) -> None:
        """Each thread needs whole rows of the left operand, so those go through shared memory."""
        ctx, s, name = self._ctx, self._s, product.name
        across = self.share_out(name)
        step, term = s.split(s.get_loops(name)[ctx.depth_of(across)], [-1, min(_DEPTH, product.terms)])
        s.unroll(term)
        left, right = product.tiles
        if self._is_held(left):
            s.set_buffer(left, "shared")
        else:
            self._fill(left, self._warp)
        chunk = VECTOR_BYTES // product.left.dtype.itemsize
        s.storage_align(left, -2, 2 * chunk, chunk)
        self._fill(right, step)
        column = ctx.block(name).stored_axes[-1].var
        if column not in product.right.indices[-1].free:
            operands.store_last(ctx, right, next(k for k, x in enumerate(product.right.indices) if column in x.free))
        s.storage_align(right, -2, 8 * chunk, chunk)
        s.double_buffer(right)
        fragment = s.cache_read(name, right, "local").name
        s.compute_at(fragment, term)
        unroll_and_vectorize(ctx, fragment, term)
