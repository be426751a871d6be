"""The CPU's rule for a cycle with free axes, which give it threads and vector lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cinnpy.auto.context import Inapplicable, ScheduleContext, balanced_tile, ceil_div, handles
from cinnpy.auto.cpu import blocks
from cinnpy.auto.cpu.candidates import grow
from cinnpy.auto.cpu.lanes import LaneMajor, across_lanes, lanes_of, strided_reads
from cinnpy.auto.cpu.wavefronts import as_wavefront
from cinnpy.auto.cycles import Cycle, FreeAxis, free_axes, hoist
from cinnpy.auto.structure import as_contraction, reads
from cinnpy.cost import model
from cinnpy.cost.points import point_cost
from cinnpy.cost.processor import Processor
from cinnpy.ir.expr import Const, Expr, IndexOp, Op
from cinnpy.ir.expr.walk import postorder
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.schedule.handles import Loop

_MAX_FOLLOWERS = 24
_MIN_LANES = 4
_CONTRACTED_LANES = 64  # enough uses of each element of the other operand to hide its way from memory
_MAX_RECOMPUTED = 1.5
_MIN_SHARE = 1 / 32  # of the work: less is not worth transposing the rest for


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
        inside = LaneMajor(ctx, lanes, loop, inside).carry_out()
    _take_in_producers(ctx, loop, waiting, inside, done)
    if blocks.wants_threads(ctx, processor, cycle.root, serial, (count, count)):
        ctx.s.parallel(loop)
    if is_wavefront:
        as_wavefront(ctx, processor, cycle)
        del inside[cycle.root]
    for name, around in inside.items():
        depth = ctx.depth_of(around)
        if lanes is None or not ctx.attempt(across_lanes, ctx, processor, name, lanes, depth):
            blocks.schedule_in_tile(ctx, processor, name, depth, 0)


def _take_in_producers(
    ctx: ScheduleContext, tile: Loop, waiting: Sequence[str], inside: dict[str, Loop], done: list[str]
) -> None:
    """Computes in each tile the stages that only the tile reads, if the tiles need separate parts of them."""

    def take_in(name: str, points: int) -> None:
        ctx.s.compute_at(name, tile)
        if ctx.count(x.stop for x in ctx.tree.sites[name].loops[ctx.depth :]) > _MAX_RECOMPUTED * points:
            raise Inapplicable("the tiles would repeat its work")

    for name in reversed(waiting):
        site = ctx.tree.sites[name]
        block, readers = site.block, ctx.tree.consumers(site)
        is_plain = (block.is_elementwise or block.is_reduction) and not as_contraction(ctx, block)
        is_free = len(ctx.tree.writers(block.buffer)) == 1 and not ctx.tree.is_output(block.buffer)
        if name in done or not (is_plain and is_free) or ctx.tree.is_carried(block.buffer):
            continue
        is_own = readers and all(x.is_under(tile.var) for x in readers) and ctx.tree.own_depth(site) <= ctx.depth
        if is_own and ctx.attempt(take_in, name, ctx.points(block)):
            inside[name] = tile
            done.append(name)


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


def _lane_axis(ctx: ScheduleContext, processor: Processor, cycle: Cycle, names: Sequence[str]) -> FreeAxis | None:
    """The free axis to store innermost and to vectorize, unless the blocks vectorize well as they are stored."""
    width = lanes_of(processor, ctx.block(cycle.root))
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
        is_one_shuffle = axes[-1].extent in (Const(width), Const(2 * width)) and all(x.free <= {last} for x in shifted)
        return length >= width and (is_one_shuffle or all(last not in x.free or _is_clamp(x) for x in shifted))

    work = {block: ctx.points(block) for block in map(ctx.block, names)}
    is_needed = sum(count for block, count in work.items() if not has_rows(block)) > _MIN_SHARE * sum(work.values())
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
    width, total = lanes_of(processor, ctx.block(cycle.root)), math.prod(sizes)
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
            most = min(max(_CONTRACTED_LANES, processor.registers // 8 * width), total / processor.threads)
        elif any(strided_reads(ctx, block, lanes, names) for block in own):  # each lane is a stream of memory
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
