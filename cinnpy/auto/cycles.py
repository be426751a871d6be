"""The cycles that recurrence and iterate make: which axes carry a dependence, which are free, and how to tile those."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext
from cinnpy.auto.structure import as_contraction
from cinnpy.ir.analysis.tree import Site, common_depth
from cinnpy.ir.expr import Expr, Load
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.schedule.handles import Loop

_WAVEFRONT_FACTORS = (1, 2, 3, 4)

FreeAxis = Mapping[str, Axis]  # each block's own axis. No value passes from one of its points to another


@dataclass(frozen=True)
class Cycle:
    """The blocks of one nest, in order. `levels` are the positions of their axes that carry a dependence."""

    names: tuple[str, ...]
    levels: frozenset[int]
    free: tuple[FreeAxis, ...]

    @property
    def root(self) -> str:
        return self.names[-1]

    def steps(self, ctx: ScheduleContext) -> list[Axis]:
        """The root's axes that have to run in order, outside everything else."""
        free = [each[self.root] for each in self.free]
        return [x for x in ctx.block(self.root).axes[ctx.depth : max(self.levels) + 1] if x not in free]

    def size(self, ctx: ScheduleContext, axis: FreeAxis) -> int:
        return ctx.size(axis[self.root].extent)

    def is_wavefront(self, ctx: ScheduleContext) -> bool:
        """Whether it is a table whose last two axes both carry a dependence."""
        block = ctx.block(self.root)
        rank = len(block.axes)
        return len(self.names) == 1 and block.is_elementwise and {rank - 2, rank - 1} <= self.levels


def _nests(ctx: ScheduleContext, names: Iterable[str]) -> list[list[Site]]:
    nests: dict[object, list[Site]] = {}
    for site in (ctx.tree.sites[name] for name in names):
        nests.setdefault(site.loops[ctx.depth].var if site.loops[ctx.depth :] else site.name, []).append(site)
    return list(nests.values())


def updating_nests(ctx: ScheduleContext, names: Iterable[str]) -> list[list[str]]:
    """The blocks of each loop whose steps update a mutable buffer in order."""

    def is_step(block: Block) -> bool:
        return ctx.tree.is_mutable(block.buffer) and any(x.kind == "ordered" for x in block.axes[ctx.depth :][:1])

    return [[x.name for x in sites] for sites in _nests(ctx, names) if any(is_step(x.block) for x in sites)]


def cycles_among(ctx: ScheduleContext, names: Iterable[str]) -> list[Cycle]:
    """The cycles that the blocks form within one step of the loops round them."""
    found = []
    for sites in _nests(ctx, names):
        carried = [x for x in _flows(ctx, sites) if ctx.tree.is_carried(x[2].buffer)]
        levels = {k for reader, _, load in carried if (k := _level(reader.block, load)) is not None}
        if levels or len(sites) > 1:
            # A cycle inside this one's step has its turn later.
            levels = {k for k in levels if k < common_depth(sites)}
            found.append(Cycle(tuple(x.name for x in sites), frozenset(levels or [ctx.depth]), free_axes(ctx, sites)))
    return found


def _level(reader: Block, load: Load) -> int | None:
    """The first axis on which the element that is read differs from the reader's own."""
    return next(
        (k for k, (x, own) in enumerate(zip(load.indices, reader.axes, strict=False)) if x is not own.var), None
    )


def _flows(ctx: ScheduleContext, sites: Collection[Site]) -> list[tuple[Site, Site, Load]]:
    """The reader, the writer and the load of each value that passes among the blocks within one step."""
    writers = {buffer: site for site in sites for buffer in site.block.buffers}
    return [
        (site, writers[load.buffer], load)
        for site in sites
        for load in loads([*site.block.formula.exprs, *site.block.extent_reads])
        if load.buffer in writers and all(x in ctx.stepped for x in load.indices[: ctx.depth])
    ]


def free_axes(ctx: ScheduleContext, sites: Sequence[Site], root: Site | None = None) -> tuple[FreeAxis, ...]:
    """Each axis of the root along which every block that depends on a state reads only its own position."""
    flows, root = _flows(ctx, sites), root or sites[-1]
    dependent = {x for x in sites if ctx.tree.is_carried(x.block.buffer) or x.nest is not root.nest}
    for reader, writer, _ in flows:
        dependent |= {reader} if writer in dependent else set()
    found = [_followed(flows, dependent, root, x) for x in root.block.axes[ctx.depth :] if x.kind == "spatial"]
    free = [each for each in found if each is not None]
    # Each tile of an axis that a contraction lacks would compute all of that contraction again.
    products = [x.name for x in sites if x.nest is root.nest and as_contraction(ctx, x.block)]
    return tuple([each for each in free if all(name in each for name in products)] or free)


def _followed(
    flows: Sequence[tuple[Site, Site, Load]], dependent: set[Site], root: Site, axis: Axis
) -> FreeAxis | None:
    axes, count = {root: axis}, 0
    while count < (count := len(axes)):
        for reader, writer, load in flows:
            for own, value in zip(writer.block.indices, load.indices, strict=True):
                pair = {writer: _spatial(writer, own), reader: _spatial(reader, value)}
                if any(axes.get(site) == x for site, x in pair.items() if x) and all(pair.values()):
                    axes = {site: x for site, x in pair.items() if x} | axes
    if not dependent <= axes.keys() or any(x.extent is not axis.extent for x in axes.values()):
        return None
    for reader, writer, load in flows:
        pairs = zip(writer.block.indices, load.indices, strict=True)
        if writer in dependent and any(x is not axes[reader].var for own, x in pairs if own is axes[writer].var):
            return None
    return {site.name: x for site, x in axes.items()}


def _spatial(site: Site, value: Expr) -> Axis | None:
    return next((x for x in site.block.axes_of("spatial") if x.var is value and not x.reverse), None)


def loop_of(ctx: ScheduleContext, name: str, axis: Axis) -> AxisLoop:
    """The block's innermost loop over `axis`."""
    loops = [each for each in ctx.loops(name) if each.axis.var is axis.var]
    if not loops:
        raise Inapplicable(f"{name} has no loop over {axis.var.name}")
    return loops[-1]


def share_tiles(ctx: ScheduleContext, names: Sequence[str], tiles: Sequence[tuple[FreeAxis, int]]) -> list[Loop]:
    """Tiles these axes by these sizes, and brings all the blocks into the loops over the tiles, which it returns."""

    def tiled(name: str) -> list[Loop]:
        loops = [(loop_of(ctx, name, axis[name]), size) for axis, size in tiles]
        outer = [x.loop if size == 1 else ctx.s.split(x.loop, [-1, size])[0] for x, size in loops]
        if len(names) > 1:
            own = ctx.s.get_loops(name)[ctx.tree.own_depth(ctx.tree.sites[name]) :]
            ctx.reorder([*[x for x in outer if x in own], *[x for x in own if x not in outer]])
        return outer

    outer = tiled(names[-1])
    for name in reversed(names[:-1]):
        site = ctx.tree.sites[name]
        is_filling = ctx.tree.writers(site.block.buffer)[-1] is not site  # it moves with its scatter
        if site.is_under(outer[-1].var) or is_filling:
            continue
        is_kept = any(x.nest is not site.nest for x in ctx.tree.consumers(site))  # for a later nest, as in a gradient
        if ctx.tree.is_carried(site.block.buffer) or (is_kept and all(name in axis for axis, _ in tiles)):
            tiled(name)
            ctx.s.simple_compute_at(name, outer[-1])
        else:
            ctx.s.compute_at(name, outer[-1])
    return outer


def hoist(ctx: ScheduleContext, cycle: Cycle, tiles: Sequence[tuple[FreeAxis, int]]) -> tuple[Loop, list[Loop]]:
    """Makes each tile of the free axes run through all the steps. Returns the loop over tiles, and those over steps."""
    steps = [loop_of(ctx, cycle.root, axis).loop for axis in cycle.steps(ctx)]
    outer = share_tiles(ctx, cycle.names, tiles)
    site = ctx.tree.sites[cycle.root]
    shared = ctx.s.get_loops(cycle.root)[ctx.depth : ctx.tree.own_depth(site) or None]
    ctx.reorder([*outer, *steps, *[x for x in shared if x not in outer + steps]])
    loop = ctx.s.fuse(outer) if len(outer) > 1 else outer[0]
    distribute_step(ctx, cycle.names, steps[-1] if steps else loop)
    return loop, steps


def distribute_step(ctx: ScheduleContext, names: Sequence[str], step: Loop) -> None:
    """Gives each reduction of a recurrence its own loops inside `step`, so that it can be vectorized along them."""
    for name in reversed(names[:-1]):
        site = ctx.tree.sites[name]
        if ctx.tree.own_depth(site) > ctx.depth_of(step) and not ctx.tree.is_carried(site.block.buffer):
            ctx.s.compute_at(name, step)


def make_wavefront(ctx: ScheduleContext, name: str) -> tuple[Loop, Loop, int]:
    """Skews the last two axes. Returns the loop over the fronts, that along one, and the factor."""
    outer, inner = (loop_of(ctx, name, axis).loop for axis in ctx.block(name).axes[-2:])
    fronts: list[Loop] = []

    def skew_by(factor: int) -> None:
        fronts.append(ctx.s.skew(outer, inner, factor)[1])
        ctx.s.reorder([fronts[-1], outer])
        trial = ctx.s.copy()  # the front has to be free of dependences, not only in a legal order
        trial.bind(outer, "threadIdx.x") if trial.module.target.is_gpu else trial.parallel(outer)

    for factor in _WAVEFRONT_FACTORS:
        if ctx.attempt(skew_by, factor):
            return fronts[-1], outer, factor
    raise Inapplicable("no skew frees a loop of its dependences")
