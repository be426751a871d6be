"""The CPU's scheduler: for each fusion group and each block, it lists candidates and takes the cost model's pick."""

from __future__ import annotations

import itertools

from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.cpu import blocks
from cinnpy.auto.cpu.channels import by_channels, is_window, slides_over_channels
from cinnpy.auto.cpu.contractions import Blocking
from cinnpy.auto.cpu.cycles import in_tiles
from cinnpy.auto.cpu.describing import describe
from cinnpy.auto.cpu.fusion import Tiling, Tilings, prefetch_next_tile
from cinnpy.auto.cpu.panels import by_panels, is_in_panels, store_columns_innermost
from cinnpy.auto.cpu.plans import store_innermost
from cinnpy.auto.cpu.reductions import split_long_reduction, split_long_scan
from cinnpy.auto.cpu.time_tiling import tile_in_time
from cinnpy.auto.cpu.transforms import ends_transform, in_registers
from cinnpy.auto.cpu.wavefronts import as_wavefront
from cinnpy.auto.cycles import Cycle, cycles_among, distribute_step, updating_nests
from cinnpy.auto.groups import Group, group_of
from cinnpy.auto.inlining import inline_cheap_stages
from cinnpy.auto.structure import as_contraction, is_as_lowered, largest_read, period_of
from cinnpy.auto.tiling import fuse_members, tile_root
from cinnpy.cost import model
from cinnpy.cost.processor import Processor
from cinnpy.ir.errors import ScheduleError

_IN_REGISTERS = ((is_in_panels, by_panels), (ends_transform, in_registers), (slides_over_channels, by_channels))


def schedule_for_cpu(ctx: ScheduleContext) -> None:
    processor = Processor.of(ctx.s.module.target)
    inline_cheap_stages(ctx)
    _schedule_blocks(ctx, processor, [site.name for site in ctx.tree.all_sites()])


def schedule_block(ctx: ScheduleContext, name: str) -> None:
    """Schedules the loops that one block has to itself, in a module that a user has scheduled."""
    site, processor = ctx.tree.sites.get(name), Processor.of(ctx.s.module.target)
    depth = ctx.tree.own_depth(site) if site else 0
    if site is None or len(site.loops) - depth > len(site.block.axes) or ctx.tree.is_on_cycle(site):
        raise ScheduleError(f"The loops of {name} are not for the rules to shape.")
    if depth:
        blocks.schedule_in_tile(ctx, processor, name, depth, 0)
    elif is_as_lowered(ctx, site):
        _schedule_group(ctx, processor, group_of(ctx, name, (), min_tiles=2))


def _schedule_blocks(ctx: ScheduleContext, processor: Processor, names: list[str]) -> None:
    """Schedules the whole module, or the blocks of one step of a cycle."""
    for nest in updating_nests(ctx, names):  # its steps run in order, so each is scheduled alone
        with ctx.one_step(nest):
            _schedule_blocks(ctx, processor, nest)
        names = [name for name in names if name not in nest]
    waiting = dict.fromkeys(names)
    for cycle in cycles_among(ctx, names):
        if cycle.root in waiting:
            for name in _schedule_cycle(ctx, processor, cycle, list(waiting)):
                waiting.pop(name)
    for name in _in_register_tiles(ctx, processor, list(waiting)) if not ctx.depth else ():
        waiting.pop(name)
    known = set(ctx.tree.sites) - set(waiting)
    for name in list(waiting):
        ctx.attempt(split_long_reduction, ctx, processor, name)
        scanned: list[str] = []
        known |= set(scanned) if ctx.attempt(split_long_scan, ctx, processor, name, scanned) else set()
    waiting = dict.fromkeys(site.name for site in ctx.tree.all_sites() if site.name not in known)
    for name in waiting if not ctx.depth else ():
        ctx.attempt(_follow_memory_order, ctx, name)
    while waiting:
        root, _ = waiting.popitem()
        if root in ctx.tree.sites and not ctx.block(root).is_call:  # packing may have inlined it
            for name in _schedule_group(ctx, processor, group_of(ctx, root, waiting, min_tiles=2)):
                waiting.pop(name, None)


def _in_register_tiles(ctx: ScheduleContext, processor: Processor, names: list[str]) -> list[str]:
    """Applies the rules that place a stage's neighbours in its register tile. Returns the blocks that are done."""
    done: list[str] = []
    for name in names if any(is_in_panels(ctx, name) or is_window(ctx, name) for name in names) else ():
        ctx.attempt(store_columns_innermost if is_in_panels(ctx, name) else _follow_memory_order, ctx, name)
    for (applies, rule), name in itertools.product(_IN_REGISTERS, names):
        if name not in done and applies(ctx, name):
            ctx.attempt(rule, ctx, processor, name, [other for other in names if other not in done], done)
    return done


def _schedule_cycle(ctx: ScheduleContext, processor: Processor, cycle: Cycle, waiting: list[str]) -> list[str]:
    """Returns the blocks that it has scheduled: those of the cycle, and any consumers that it has taken in."""
    done: list[str] = []
    if ctx.attempt(in_tiles, ctx, processor, cycle, waiting, done):
        return done
    if not any(ctx.attempt(rule, ctx, processor, cycle) for rule in (as_wavefront, tile_in_time)):
        if len(cycle.levels) == 1 and ctx.depth in cycle.levels:
            ctx.attempt(distribute_step, ctx, cycle.names, ctx.loops(cycle.root)[0].loop)
        with ctx.one_step(cycle.names):
            _schedule_blocks(ctx, processor, list(cycle.names))
    return list(cycle.names)


def _follow_memory_order(ctx: ScheduleContext, name: str) -> None:
    """Lays a temporary out as its main input is, so that a transposed input is transposed once, at the end."""
    site, tree = ctx.tree.sites[name], ctx.tree
    block = site.block
    if tree.is_output(block.buffer) or tree.is_shared_storage(block.buffer) or len(tree.writers(block.buffer)) > 1:
        return
    load, users = largest_read(ctx, block), [x.block for x in (site, *tree.consumers(site))]
    if any(tree.own_depth(x) or x.block.reads_itself for x in tree.consumers(site)):
        return  # a cycle has settled on its layout
    if load is None or any(x.has_load for x in load.indices) or any(x.is_call for x in users):
        return
    if any(as_contraction(ctx, x) and not is_in_panels(ctx, x.name) for x in users):
        return  # it packs or transposes for itself
    moving = [x for x in block.stored_axes if x.var in load.free and ctx.size(x.extent) > 1]
    strides = {x: ctx.stride(load, x.var) for x in moving if not period_of(load, x.var)}
    in_order = iter(sorted(strides, key=lambda axis: -strides[axis]))
    store_innermost(ctx, name, [next(in_order) if axis in strides else axis for axis in block.stored_axes])


def _schedule_group(ctx: ScheduleContext, processor: Processor, group: Group) -> list[str]:
    """Returns the blocks that it has scheduled: the root, and the members if fusing them pays."""
    if group.tile_local:
        held = Tilings(ctx, processor, group).round_contractions()
        threads = processor.threads
        if held.tasks[0] > 1 or held.serial < 1.5 * model.parallel_cycles(held.serial, (threads, threads), processor):
            return _fuse(ctx, processor, group, held)
        # Its few rows are one tile, which would hold the whole result anyway, and on one thread.
        group = group_of(ctx, group.root, [x.name for x in group.members[1:]], min_tiles=2, hold=False)
    name = group.contraction or group.root
    if group.contraction or len(group.members) == 1:
        described = describe(ctx, name, ctx.depth, processor)
        for chosen in blocks.shortlist(ctx, processor, described, has_tasks=True):
            done: list[str] = []
            if isinstance(chosen, Blocking):
                if ctx.attempt(_block_contraction, ctx, processor, group, chosen, done):
                    return done
            elif len(group.members) > 1:
                break
            elif ctx.attempt(blocks.carry_out, ctx, processor, described, chosen, ctx.depth):
                return [name]
        if len(group.members) == 1:
            return [name]
    tilings = Tilings(ctx, processor, group)
    fused = tilings.ranked()
    named: dict[str, Tiling | None] = {str(tiling): tiling for _, tiling in fused} | {"apart": None}
    prices = {str(tiling): cycles for cycles, tiling in fused} | {"apart": tilings.apart()}
    # Outputs that share an input are fused wherever that does no harm.
    default = "apart" if 1.05 * prices["apart"] < fused[0][0] else next(iter(named))
    tiling = named[ctx.choices.priced(f"{group.root}.tiling", default, prices)]
    if tiling is None:
        return _schedule_group(ctx, processor, group_of(ctx, group.root, (), min_tiles=2))
    return _fuse(ctx, processor, group, tiling)


def _fuse(ctx: ScheduleContext, processor: Processor, group: Group, tiling: Tiling) -> list[str]:
    sizes = [size for size, axis in zip(tiling.sizes, group.axes, strict=True) if axis.kind == "spatial"]
    loop = row = tile_root(ctx, group.root, sizes)
    rows = 1 if tiling.slides is None else tiling.sizes[tiling.slides] or 1
    if loop is not None and tiling.slides is not None:
        loops = ctx.loops(group.root, ctx.depth + 1)
        row = next(each.loop for each in loops if each.axis == group.axes[tiling.slides])
        ctx.reorder([row, *[each.loop for each in loops if each.loop != row]])
    names = fuse_members(ctx, group, row)
    if loop is not None and blocks.wants_threads(ctx, processor, group.root, tiling.serial, tiling.tasks):
        ctx.attempt(ctx.s.parallel, loop)
    # A contraction goes first: it may change the layout of its result, which affects its consumers' schedules.
    for name in sorted(names, key=lambda name: name != group.contraction):
        blocks.schedule_in_tile(ctx, processor, name, ctx.depth_of(row), tiling.serial / tiling.tasks[1] / rows)
    if loop is not None and row == loop and not ctx.depth:
        ctx.attempt(prefetch_next_tile, ctx, processor, names)
    for member in group.members if row != loop else ():
        if member.name in names and any(x and x.axis == tiling.slides and x.halo for x in member.dims):
            ctx.attempt(ctx.s.store_at, member.name, loop)
    return names


def _block_contraction(
    ctx: ScheduleContext, processor: Processor, group: Group, chosen: Blocking, done: list[str]
) -> None:
    """Tiles the group by the contraction's tasks, so that its epilogue runs on each task's results."""
    name, nest = chosen.described.name, chosen.described.nest
    member = next(each for each in group.members if each.name == name)
    own = zip(member.dims, ctx.block(name).stored_axes, strict=True)
    sizes = {dim.axis: chosen.task_sizes.get(axis) for dim, axis in own if dim}
    loop = tile_root(ctx, group.root, [sizes.get(k, 1) for k in range(len(group.axes))])
    names = fuse_members(ctx, group, loop)
    tasks = model.task_count(nest, chosen.plan)
    if loop is not None and blocks.wants_threads(ctx, processor, name, chosen.task_cycles * tasks[1], tasks):
        ctx.attempt(ctx.s.parallel, loop)
    if name in names:
        blocks.carry_out_blocking(ctx, processor, chosen, ctx.depth_of(loop))
    for other in names:
        if other != name:
            blocks.schedule_in_tile(ctx, processor, other, ctx.depth_of(loop), chosen.task_cycles)
    done += names
