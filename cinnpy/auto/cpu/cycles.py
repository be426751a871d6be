"""The CPU's rules for a cycle with free axes, which give it threads and vector lanes, and for a wavefront."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cinnpy.auto.context import Inapplicable, ScheduleContext, balanced_tile, ceil_div, handles
from cinnpy.auto.cpu import blocks
from cinnpy.auto.cpu.candidates import grow
from cinnpy.auto.cpu.plans import store_innermost
from cinnpy.auto.cycles import Cycle, FreeAxis, free_axes, hoist, make_wavefront
from cinnpy.auto.structure import as_contraction, reads
from cinnpy.cost import model
from cinnpy.cost.points import point_cost
from cinnpy.cost.processor import Processor
from cinnpy.ir.expr import Expr, IndexOp, Load, Op
from cinnpy.ir.expr.walk import postorder
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.language.value import Value
from cinnpy.schedule.handles import Loop

_MAX_FOLLOWERS = 8
_CHUNK = 16  # steps whose inputs and results are transposed together
_MIN_LANES = 4
_MAX_ROWS = 8  # of a register tile
_MAX_TERMS, _MAX_PRODUCTS = 128, 1024  # a longer sum is cascaded, for accuracy


def in_tiles(ctx: ScheduleContext, processor: Processor, cycle: Cycle, waiting: Sequence[str], done: list[str]) -> None:
    """Each task takes a tile of the free axes through all the steps, with its state in the cache.

    Those of the `waiting` blocks that follow it tile by tile join in, and are added to `done`.
    """
    cycle, followers = _with_followers(ctx, processor, cycle, waiting)
    names = [*cycle.names, *followers]
    lanes = _lane_axis(ctx, processor, cycle, names)
    tiles = _tiles(ctx, processor, cycle, names, lanes)
    count = math.prod(ceil_div(cycle.size(ctx, axis), size) for axis, size in tiles)
    serial = sum(ctx.points(x) * point_cost(x) for x in map(ctx.block, names)) / processor.lanes(4)
    is_wavefront = lanes is None and cycle.is_wavefront(ctx)
    if lanes is None and not is_wavefront and not _is_worth_tiling(ctx, processor, cycle, count):
        raise Inapplicable("the steps have more parallel work than the free axes")
    step_axes = cycle.steps(ctx)
    loop, steps = hoist(ctx, cycle, tiles)
    depths = dict.fromkeys(cycle.names, steps[-1:] or [loop])
    for name in followers if not is_wavefront else ():
        is_inside = len(steps) == 1 and _keeps_step(ctx, name, step_axes[0], depths, steps[0])
        if is_inside and ctx.attempt(ctx.s.reverse_compute_at, name, steps[0]):
            depths[name] = steps
        elif ctx.attempt(ctx.s.reverse_compute_at, name, loop):
            depths[name] = [loop, *_steps_of_follower(ctx, name, loop)][-1:]
    done += depths
    ctx.in_tile |= {buffer for name in depths for buffer in ctx.block(name).buffers}
    inside = {name: around[0] for name, around in depths.items()}
    if lanes is not None:
        inside = _LaneMajor(ctx, lanes, loop, inside).carry_out()
    if blocks.wants_threads(ctx, processor, cycle.root, serial, (count, count)):
        ctx.s.parallel(loop)
    if is_wavefront:
        as_wavefront(ctx, processor, cycle)
        return
    for name, around in inside.items():
        depth = ctx.depth_of(around)
        if lanes is None or not ctx.attempt(_across_lanes, ctx, processor, name, lanes, depth):
            blocks.schedule_in_tile(ctx, processor, name, depth, 0)


def _across_lanes(ctx: ScheduleContext, processor: Processor, name: str, lanes: FreeAxis, depth: int) -> None:
    """The tile's lanes are one wide vector. A contraction needs no packing then: its operand is packed already."""
    block, loops = ctx.block(name), ctx.loops(name, depth)
    lane = next((x for x in loops if x.axis == lanes.get(name) and x.is_fixed), None)
    spatial, terms = ([x for x in loops if x is not lane and (x.axis.kind == "spatial") == k] for k in (True, False))
    is_contraction = as_contraction(ctx, block) is not None
    is_long = math.prod(x.size for x in terms) > (_MAX_PRODUCTS if is_contraction else _MAX_TERMS)
    if lane is None or block.updates_in_place or is_long or not all(x.is_fixed for x in terms):
        raise Inapplicable("the block needs a plan of its own")
    vectors = ceil_div(lane.size, processor.lanes(_itemsize(block)))
    if is_contraction and spatial:
        most = min((processor.registers - vectors - 1) // vectors, _MAX_ROWS)
        tiles, row = ctx.split_by(spatial[-1], ctx.choices.pick(f"{name}.rows", most, range(2, most)))
        ctx.reorder([*handles(spatial[:-1]), *tiles, *handles(terms), row, lane.loop])
        ctx.s.unroll(row)
    else:
        ctx.reorder(handles([*spatial, *terms, lane]))
    ctx.s.vectorize(lane.loop)


def _with_followers(
    ctx: ScheduleContext, processor: Processor, cycle: Cycle, waiting: Sequence[str]
) -> tuple[Cycle, list[str]]:
    """The consumers that can be computed tile by tile, and the cycle with the axes that are free in them too."""
    tree, followers = ctx.tree, list[str]()
    sites = [tree.sites[name] for name in cycle.names]
    enough = min(math.prod(cycle.size(ctx, x) for x in cycle.free), 2 * processor.threads * processor.lanes(4))
    readers = tree.in_order(x for site in sites for x in tree.consumers(site))
    while readers and len(followers) < _MAX_FOLLOWERS and not ctx.depth:
        site, *readers = readers
        block = site.block
        is_single = block.has_known_writes and len(tree.writers(block.buffer)) == 1 and not tree.own_depth(site)
        if site in sites or site.name not in waiting or not is_single or as_contraction(ctx, block):
            continue
        free = free_axes(ctx, [*sites, site], tree.sites[cycle.root])
        if free and math.prod(cycle.size(ctx, x) for x in free) >= enough:
            cycle, sites = Cycle(cycle.names, cycle.levels, free), [*sites, site]
            followers.append(site.name)
            readers = tree.in_order([*readers, *tree.consumers(site)])
    return cycle, followers


def _keeps_step(ctx: ScheduleContext, name: str, step: Axis, placed: dict[str, list[Loop]], loop: Loop) -> bool:
    """Whether the follower has an axis along which it reads the results of one step at a time."""
    site = ctx.tree.sites[name]
    writers = [x for x in ctx.tree.producers(site) if x.name in placed]
    if site.block.reads_itself or any(placed[x.name] != [loop] for x in writers):
        return False
    at = {
        load.indices[k]
        for writer in writers
        for k, axis in enumerate(writer.block.stored_axes)
        for load in reads(site.block)
        if load.buffer in writer.block.buffers and loop.var in writer.block.bind(axis.var).free
    }
    return len(at) == 1 and any(x.var in at for x in site.block.axes_of("spatial"))


def _steps_of_follower(ctx: ScheduleContext, name: str, tile: Loop) -> list[Loop]:
    """Puts the loops that carry a follower's own dependence outermost in the tile, and returns them."""
    loops = ctx.loops(name, ctx.depth_of(tile))
    steps = handles(x for x in loops if x.axis in ctx.block(name).recurrent_axes)
    ctx.reorder([*steps, *[x for x in handles(loops) if x not in steps]])
    return steps


def _in_one_step(ctx: ScheduleContext, cycle: Cycle, block: Block) -> list[Axis]:
    """The stored axes of one of the cycle's blocks or followers, without those of its steps."""
    steps = ctx.stepped | {x.var for x in (cycle.steps(ctx) if block.name in cycle.names else block.recurrent_axes)}
    return [axis for axis in block.stored_axes if axis.var not in steps]


def _step_bytes(ctx: ScheduleContext, cycle: Cycle) -> float:
    """The storage that one point of the free axes needs for a step."""
    total = 0.0
    for name in cycle.names:
        block = ctx.block(name)
        own = [x for x in _in_one_step(ctx, cycle, block) if all(x != free.get(name) for free in cycle.free)]
        total += ctx.count(x.extent for x in own) * sum(buffer.dtype.itemsize for buffer in block.buffers)
    return total


def _itemsize(block: Block) -> int:
    dtype = block.buffer.dtype
    return 4 if dtype.is_half else dtype.itemsize


def _lane_axis(ctx: ScheduleContext, processor: Processor, cycle: Cycle, names: Sequence[str]) -> FreeAxis | None:
    """The free axis to store innermost and to vectorize, unless the blocks vectorize well as they are stored."""
    width = processor.lanes(_itemsize(ctx.block(cycle.root)))
    usable = [x for x in cycle.free if cycle.size(ctx, x) >= _MIN_LANES]
    lanes = max(usable[::-1], key=lambda x: min(cycle.size(ctx, x), width), default=None)
    own = {buffer for name in names for buffer in ctx.block(name).buffers}

    def has_rows(block: Block) -> bool:
        """Whether its last axes are long, are in no order, and are contiguous in what it reads of the others."""
        axes = _in_one_step(ctx, cycle, block)
        if not block.is_elementwise or not axes or axes[-1] != block.axes[-1]:
            return False
        last = axes[-1].var
        shifted = [x.indices[-1] - last for x in reads(block) if x.buffer in own and last in x.free]
        trailing = [x for k, x in enumerate(axes[::-1]) if x == block.axes[-1 - k]]
        is_fusible = all(any(x == free.get(block.name) for free in cycle.free) for x in trailing)
        length = ctx.count(x.extent for x in (trailing if is_fusible else trailing[:1]))
        return length >= width and all(last not in x.free or _is_clamp(x) for x in shifted)

    is_needed = not all(has_rows(ctx.block(name)) for name in names)
    if any(as_contraction(ctx, ctx.block(name)) for name in names):  # it has rows and columns of its own to share out
        is_needed &= math.prod(cycle.size(ctx, x) for x in cycle.free) >= processor.threads * width
    fits = _step_bytes(ctx, cycle) * width <= processor.caches[2] / processor.threads
    if lanes is None or not ctx.choices.pick(f"{cycle.root}.across", is_needed and fits, [True, False]):
        return None
    return lanes


def _is_clamp(offset: Expr) -> bool:
    return all(node.name in ("min", "max") for node in postorder([offset]) if isinstance(node, IndexOp | Op))


def _tiles(
    ctx: ScheduleContext, processor: Processor, cycle: Cycle, names: Sequence[str], lanes: FreeAxis | None
) -> list[tuple[FreeAxis, int]]:
    """The free axes that are tiled, with their sizes."""
    if not cycle.free:
        raise Inapplicable("no axis is free")
    sizes = [cycle.size(ctx, axis) for axis in cycle.free]
    width, total = processor.lanes(_itemsize(ctx.block(cycle.root))), math.prod(sizes)
    most = max(min(processor.caches[0] / 2 / _step_bytes(ctx, cycle), total / processor.threads), 1)
    spans = [1] * len(sizes)
    if lanes is None:
        if not cycle.is_wavefront(ctx):
            grow(spans, sizes, range(len(sizes))[::-1], most / total)
        spans = [balanced_tile(n, x, width if x >= width else 1) for n, x in zip(sizes, spans, strict=True)]
    else:
        k = cycle.free.index(lanes)
        own = [ctx.block(name) for name in names]
        if any(as_contraction(ctx, block) for block in own):
            most = min(processor.registers // 8 * width, total / processor.threads)
        elif any(_strided(ctx, block, lanes, names) for block in own):  # each lane is a stream of memory
            most = min(most, 2 * width)
        vectors = ctx.choices.scaled(f"{cycle.root}.vectors", 1 << max(int(most) // width, 1).bit_length() - 1)
        is_fixed = not lanes[cycle.root].extent.free
        spans[k] = balanced_tile(sizes[k], vectors * width, width) if is_fixed else vectors * width
        spans[k] = min(spans[k], sizes[k]) if is_fixed else spans[k]
    return list(zip(cycle.free, spans, strict=True))


def _is_worth_tiling(ctx: ScheduleContext, processor: Processor, cycle: Cycle, count: int) -> bool:
    """Few large tiles leave threads idle, and one that overflows the cache is better tiled in time."""
    step = _step_bytes(ctx, cycle)
    if any(as_contraction(ctx, ctx.block(name)) for name in cycle.names):  # a tile would not reuse its operand
        return count >= processor.threads and not _shares_an_operand(ctx, cycle)
    is_small = step * count < model.TASK_CYCLES
    return is_small or (count >= processor.threads and 2 * step <= processor.caches[1])


def _shares_an_operand(ctx: ScheduleContext, cycle: Cycle) -> bool:
    """Whether a free axis is among the rows or the columns of a contraction, which a tile would cut short."""
    found = {name: as_contraction(ctx, ctx.block(name)) for name in cycle.names}
    return any(x and free.get(name) in x.rows + x.columns for name, x in found.items() for free in cycle.free)


def _strided(ctx: ScheduleContext, block: Block, lanes: FreeAxis, names: Sequence[str]) -> list[Load]:
    """The block's loads of other tensors than those of `names` in which the lanes are not adjacent."""
    own = {buffer for name in names for buffer in ctx.block(name).buffers}
    var = lanes[block.name].var if block.name in lanes else None
    return [x for x in reads(block) if var and x.buffer not in own and ctx.stride(x, var) > 1]


class _LaneMajor:
    """Stores a tile's temporaries with the lanes innermost. Its inputs and results are transposed on their way."""

    def __init__(self, ctx: ScheduleContext, lanes: FreeAxis, tile: Loop, inside: dict[str, Loop]) -> None:
        self._ctx, self._lanes, self._tile, self._inside = ctx, lanes, tile, inside
        self._names = list(inside)
        self._chunks: dict[Loop, Loop] = {}

    def carry_out(self) -> dict[str, Loop]:
        """Returns, for each block and each copy that was made, the loop inside which it is still to be scheduled."""
        ctx = self._ctx
        for name in [name for name in self._names if name in self._lanes]:
            block, axis = ctx.block(name), self._lanes[name]
            for load in {x.buffer: x for x in _strided(ctx, block, self._lanes, self._names)}.values():
                self._try(self._stage_input, name, load)
            if block.updates_in_place or axis == block.stored_axes[-1]:
                continue
            site = ctx.tree.sites[name]
            outside = [x.block for x in ctx.tree.consumers(site) if not x.is_under(self._tile.var)]
            is_wanted = 4 * sum(map(ctx.points, outside)) >= ctx.results(block)
            if is_wanted or ctx.tree.is_output(block.buffer) or ctx.tree.is_shared_storage(block.buffer):
                self._try(self._stage_result, name)
            ctx.attempt(store_innermost, ctx, name, [axis])
        return self._inside

    def _try(self, steps: Callable[..., None], *args: object) -> None:
        before = dict(self._inside), dict(self._chunks)
        if not self._ctx.attempt(steps, *args):
            self._inside, self._chunks = before

    def _chunk(self, name: str) -> Loop:
        """The loop over chunks of the block's steps, or that over the tiles if it has none."""
        step = self._inside[name]
        if step != self._tile and step not in self._chunks:
            outer, inner = self._ctx.s.split(step, [-1, _CHUNK])
            self._inside = {key: inner if x == step else x for key, x in self._inside.items()}
            self._chunks[inner], step = outer, inner
        return self._chunks.get(step, step)

    def _stage_input(self, name: str, load: Load) -> None:
        ctx, var = self._ctx, self._lanes[name].var
        dims = [k for k, value in enumerate(load.indices) if var in value.free]
        if len(dims) > 1 or load.indices[dims[0]].has_load or var in (load.indices[dims[0]] - var).free:
            raise Inapplicable("the lanes do not follow one axis of the input")
        site = ctx.tree.sites[name]
        around = site.loops[ctx.depth_of(self._tile) : ctx.depth_of(self._inside[name])]
        moving = [x for x in around if x.var in site.block.bind(load).free]
        # What some steps read again is transposed once for the whole tile.
        is_step_input = bool(moving) and moving[0] is around[0] and moving[-1] is around[-1]
        loop = self._chunk(name) if is_step_input else self._tile
        copy = ctx.s.cache_read(name, load, "local").name
        ctx.s.compute_at(copy, loop)
        store_innermost(ctx, copy, [ctx.block(copy).axes[dims[0]]])
        self._inside[copy] = loop

    def _stage_result(self, name: str) -> None:
        ctx, loop = self._ctx, self._chunk(name)
        copy = ctx.s.cache_write(name, "local").name
        ctx.s.reverse_compute_at(copy, loop)
        ctx.in_tile.add(ctx.block(name).buffer)
        self._inside[copy] = loop


def as_wavefront(ctx: ScheduleContext, processor: Processor, cycle: Cycle) -> None:
    """Vectorizes a table along its slanted fronts, which are stored as rows."""
    s, name = ctx.s, cycle.root
    block, width = ctx.block(name), processor.lanes(_itemsize(ctx.block(cycle.root)))
    if not cycle.is_wavefront(ctx) or min(ctx.size(x.extent) for x in block.axes[-2:]) < width:
        raise Inapplicable("the fronts would be short")
    outside = [x.block for x in ctx.tree.consumers(ctx.tree.sites[name]) if x.name != name]
    is_wanted = ctx.tree.is_output(block.buffer) or 4 * sum(map(ctx.points, outside)) >= ctx.results(block)
    copy = s.cache_write(name, "global") if is_wanted else None
    front, along, factor = make_wavefront(ctx, name)
    (outer, inner), (rows, columns) = block.axes[-2:], block.buffer.shape[-2:]

    def by_fronts(*at: Any) -> tuple[Any, ...]:
        i, j = (
            Value(n) - 1 - x if axis.reverse else x for axis, n, x in ((outer, rows, at[-2]), (inner, columns, at[-1]))
        )
        return *at[:-2], factor * i + j, i

    s.transform_layout(name, by_fronts)
    if copy is not None:
        front, _ = s.split(front, [-1, _CHUNK])
        s.reverse_compute_at(copy, front)
        *_, rows_loop, fronts = s.get_loops(copy)
        tiles, lane = s.split(rows_loop, [-1, width])
        s.reorder([tiles, fronts, lane])
        s.unroll(fronts)
        s.vectorize(lane)
    s.vectorize(along, width)
