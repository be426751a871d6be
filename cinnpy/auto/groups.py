"""Fusion groups: decides which stages are computed together, one tile at a time."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.structure import as_contraction
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import ONE, Expr, Load, Var, index
from cinnpy.ir.expr.walk import loads
from cinnpy.ir.nodes.block import Axis, Block

_MAX_MEMBERS, _MAX_SIBLINGS = 24, 32
_MAX_HALO = 16
_MIN_RESULT_RATIO = 2  # a contraction is made tile-local only if its result is this many times its operands' size


@dataclass(frozen=True)
class Follows:
    """A member's dimension is tiled along the root's axis number `axis`. Each tile needs `halo` extra elements."""

    axis: int
    halo: int = 0


@dataclass(frozen=True)
class Member:
    name: str
    dims: tuple[Follows | None, ...]  # None where each tile needs the whole dimension
    is_sibling: bool = False  # has no consumers, and shares an input and the root's shape (horizontal fusion)


@dataclass
class Group:
    """A fusion group. `members[0]` is the root. Tiling the axes `tiled` recomputes no member, halos aside."""

    axes: list[Axis]
    members: list[Member]
    tiled: list[int]
    contraction: str | None = None  # the contraction whose blocking sets the tile sizes
    tile_local: list[str] = field(default_factory=list)  # contractions whose results exist only one tile at a time

    @property
    def root(self) -> str:
        return self.members[0].name


def group_of(ctx: ScheduleContext, root: str, waiting: Collection[str], min_tiles: int, hold: bool = True) -> Group:
    """The group of `root` and those `waiting` blocks that can be fused into it, leaving at least `min_tiles` tiles.

    With `hold`, it first tries to fuse across contractions, so that a large result is never stored whole.
    """
    if hold:
        group = _Collector(ctx, root, waiting, min_tiles, cross_contractions=True).collect()
        if len(group.tile_local) > 0 and ctx.choices.pick(f"{root}.hold", True, [False]):
            return group
    return _Collector(ctx, root, waiting, min_tiles, cross_contractions=False).collect()


class _Collector:
    """Grows a group from its root, visiting candidate blocks from the last in program order to the first."""

    def __init__(
        self, ctx: ScheduleContext, root: str, waiting: Collection[str], min_tiles: int, cross_contractions: bool
    ):
        self._ctx, self._waiting, self._min_tiles = ctx, waiting, min_tiles
        self._cross_contractions = cross_contractions
        block = ctx.block(root)
        axes = ctx.in_one_step(block.stored_axes) if not block.updates_in_place else []
        self._members = {
            root: Member(root, tuple(Follows(k) if x.kind == "spatial" else None for k, x in enumerate(axes)))
        }
        tiled = self._kept(range(len(axes)), lambda k: axes[k].kind == "spatial")
        self._group = Group(axes, [], tiled, root if as_contraction(ctx, block) else None)
        self._queue: list[tuple[bool, int, int, str]] = []
        self._seen = {root}

    def _kept(self, axes: Iterable[int], can_tile: Callable[[int], bool]) -> list[int]:
        """A tile with a contraction in it takes whole rows."""
        return list(itertools.takewhile(can_tile, axes) if self._cross_contractions else filter(can_tile, axes))

    def collect(self) -> Group:
        tree, group = self._ctx.tree, self._group
        (root,) = self._members
        if _is_fusible(self._ctx, tree.sites[root]):
            self._enqueue_neighbours(tree.sites[root])
        while self._queue and len(self._members) < _MAX_MEMBERS:
            site = tree.sites[heapq.heappop(self._queue)[-1]]
            member = self._as_member(site)
            if member is not None and self._admit(site, member):
                self._members[site.name] = member
                self._enqueue_neighbours(site)
        group.members = list(self._members.values())
        return group

    def _enqueue_neighbours(self, site: Site) -> None:
        tree = self._ctx.tree
        if as_contraction(self._ctx, site.block) and not self._cross_contractions:
            return
        # The many readers of a split share none of it.
        shared = [buffer for buffer in site.block.reads if tree.reader_count(buffer) <= _MAX_SIBLINGS]
        siblings = [x for buffer in shared for x in tree.readers(buffer)[-_MAX_MEMBERS:]]
        for other in tree.producers(site) + siblings:
            if other.name in self._waiting and other.name not in self._seen and _is_fusible(self._ctx, other):
                self._seen.add(other.name)
                # A contraction goes first, or a reduction beside it, such as a zero point's, would claim its epilogue.
                is_later = as_contraction(self._ctx, other.block) is None
                heapq.heappush(self._queue, (is_later, -tree.nest_number(other), -other.rank, other.name))

    def _as_member(self, site: Site) -> Member | None:
        readers = self._ctx.tree.consumers(site)
        stored = self._ctx.in_one_step(site.block.stored_axes)
        if self._ctx.tree.is_carried(site.block.buffer):  # it is computed whole in each step, for the later ones
            return None
        if not readers:
            root = next(iter(self._members.values()))
            has_root_shape = [(x.extent, x.kind) for x in stored] == [(x.extent, x.kind) for x in self._group.axes]
            return Member(site.name, root.dims, is_sibling=True) if has_root_shape else None
        if not all(reader.name in self._members for reader in readers):
            self._seen.discard(site.name)  # it is queued again when another of its readers joins
            return None
        if not self._cross_contractions and any(as_contraction(self._ctx, reader.block) for reader in readers):
            return None
        uses = [
            (x, load) for x in readers for load in loads(x.block.formula.exprs) if load.buffer in site.block.buffers
        ]
        dims = tuple(self._follows(k, uses) if axis.kind == "spatial" else None for k, axis in enumerate(stored))
        return Member(site.name, dims)

    def _follows(self, dim: int, uses: list[tuple[Site, Load]]) -> Follows | None:
        found = [_match_affine_index(self._ctx, x.block, self._members[x.name], load.indices[dim]) for x, load in uses]
        known = [each for each in found if each is not None]
        if not known or len(known) < len(found) or len({(follows.axis, scale) for follows, scale, _ in known}) > 1:
            return None
        offsets = [index.as_int(offset - known[0][2]) for _, _, offset in known]
        spread = [offset for offset in offsets if offset is not None]
        halo = max(spread) - min(spread) + max(follows.halo for follows, _, _ in known)
        return Follows(known[0][0].axis, halo) if len(spread) == len(offsets) and halo <= _MAX_HALO else None

    def _admit(self, site: Site, member: Member) -> bool:
        """Whether the member can be fused. If so, the group tiles only the axes that it follows."""
        ctx, group = self._ctx, self._group
        followed = {dim.axis for dim in member.dims if dim}
        tiled = self._kept(group.tiled, lambda k: k in followed or ctx.size(group.axes[k].extent) == 1)
        has_halo = any(x and x.halo for x in member.dims)
        if ctx.count(group.axes[k].extent for k in tiled) < self._min_tiles:
            return False
        if has_halo and ctx.tree.is_output(site.block.buffer):
            return False
        if as_contraction(ctx, site.block) is None:
            own = zip(ctx.in_one_step(site.block.stored_axes), member.dims, strict=True)
            is_many = site.block.is_reduction and any(dim is None and ctx.size(axis.extent) > 1 for axis, dim in own)
            if is_many and ctx.s.module.target.is_gpu:
                return False  # one team of threads would do what the whole GPU could
            if tiled != group.tiled and not _is_or_follows_reduction(ctx, site):
                return False  # a small broadcast operand is not worth restricting the tiling
            is_epilogue = tiled == group.tiled and site.block.is_elementwise
            if group.contraction and not self._cross_contractions and not is_epilogue:
                return False
        elif not self._admit_contraction(site, member, tiled):
            return False
        group.tiled = tiled
        return True

    def _admit_contraction(self, site: Site, member: Member, axes: Collection[int]) -> bool:
        ctx, group = self._ctx, self._group
        is_alone = group.contraction is None and all(ctx.block(x).is_elementwise for x in self._members)
        own = zip(ctx.in_one_step(site.block.axes), member.dims, strict=False)
        dims = {axis: dim for axis, dim in own if axis.extent is not ONE}
        wanted = [Follows(k) for k, axis in enumerate(group.axes) if axis.extent is not ONE]
        is_aligned = (
            len(group.tiled) == len(group.axes) and len(dims) == len(wanted) and set(dims.values()) == set(wanted)
        )
        is_epilogue = is_alone and is_aligned
        contraction = as_contraction(ctx, site.block)
        sides = (contraction.rows, contraction.columns) if contraction else ()
        tiled = {axis for axis, dim in dims.items() if dim and dim.axis in axes}
        if not is_epilogue and not any(tiled.isdisjoint(side) for side in sides):
            return False  # tiling both its rows and its columns narrowly would leave no operand reuse
        operands = sum(ctx.count(buffer.shape) for buffer in site.block.reads)
        is_large = ctx.results(site.block) >= _MIN_RESULT_RATIO * operands
        if self._cross_contractions and is_large and not is_epilogue:
            group.tile_local.append(site.name)
        elif is_epilogue or (self._cross_contractions and group.contraction is None and not group.tile_local):
            group.contraction = site.name
        else:
            return False
        return True


def _is_or_follows_reduction(ctx: ScheduleContext, site: Site, steps: int = 3) -> bool:
    producers = ctx.tree.producers(site) if steps else []
    return not site.block.is_elementwise or any(_is_or_follows_reduction(ctx, x, steps - 1) for x in producers)


def _is_fusible(ctx: ScheduleContext, site: Site) -> bool:
    return not site.block.is_call and len(ctx.tree.writers(site.block.buffer)) == 1


def _match_affine_index(
    ctx: ScheduleContext, reader: Block, member: Member, value: Expr
) -> tuple[Follows, int, Expr] | None:
    """Matches an index as scale * (a spatial axis of the reader) + offset + a window over reduction axes.

    Returns the root axis that it follows with its halo, the scale and the offset, or None if it does not match.
    """
    dims = dict(zip([axis.var for axis in reader.stored_axes], member.dims, strict=True))
    windows = {axis.var: ctx.size(axis.extent) for axis in reader.axes_of("reduce")}
    coefficients, _ = index.terms(value)
    moving = {
        atom: x for atom, x in coefficients.items() if atom.has_load or not atom.free.isdisjoint([*dims, *windows])
    }
    axes = [atom for atom in moving if atom not in windows]
    if len(axes) != 1 or not isinstance(axes[0], Var) or (follows := dims[axes[0]]) is None:
        return None
    scale = moving[axes[0]]
    window_span = sum(
        abs(x) * (windows[atom] - 1) for atom, x in moving.items() if isinstance(atom, Var) and atom in windows
    )
    halo = follows.halo * abs(scale) + max(window_span + 1 - abs(scale), 0)
    return Follows(follows.axis, halo), scale, value - index.from_terms(moving)
