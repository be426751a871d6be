"""Primitives that move a block into the loops of another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Path, Site, sites_in
from cinnpy.ir.expr import Buffer
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.module import Storage
from cinnpy.ir.nodes.stmt import THREAD_AXES, Body, Stmt, map_exprs
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import Edit, branch, edited, followed_by, preceded_by, replaced_by
from cinnpy.schedule.handles import BlockLike, Loop
from cinnpy.schedule.ordering import BrokenDependence
from cinnpy.schedule.refusal import Refusal
from cinnpy.schedule.tiles import Tiler, tiles_for


class PlacementSteps(ScheduleBase):
    @primitive
    def compute_at(self, block: BlockLike, loop: Loop) -> None:
        """Moves a producer into a loop that holds all its consumers, to compute there just what one iteration reads.

        Its buffer shrinks to that region. It gets one new loop for each axis on which the region exceeds one element.
        A scatter moves with its base, and is tiled along the axes that it uses directly as indices.

        Before:

            for i in range(34):
              P[i] = A[i] * 2.0
            for i_0 in range(4):
              for i_1 in range(8):
                B[i_0 * 8 + i_1] = P[i_0 * 8 + i_1] + P[i_0 * 8 + i_1 + 2]

        After `compute_at("P", i_0)`:

            for i_0 in range(4):
              P = alloc(float32[10], "local")
              for i in range(10):
                P[i] = A[i_0 * 8 + i] * 2.0
              for i_1 in range(8):
                B[i_0 * 8 + i_1] = P[i_1] + P[i_1 + 2]
        """
        site, path = self._movable(block, loop, with_scatters=True)
        *fill, site = self._tree.writers(site.block.buffer)
        readers = [reader for reader in self._tree.consumers(site) if reader is not site]
        if not readers:
            raise Refusal(f"nothing reads {site.name}", "To move a consumer to its producer, use reverse_compute_at.")
        for reader in readers:
            if not reader.is_under(loop.var):
                advice = f"Choose a loop that holds every consumer, or first bring {reader.name} into this one."
                if self._tree.position(reader) < self._tree.position(site):
                    advice = "It is read in the next step. Give it loops like these, and use simple_compute_at."
                raise Refusal(f"{reader.name} reads {site.name}, but is not inside {loop.name}", advice, loop.var)
        is_shared = self.module.storage_of(site.block.buffer).memory == "shared" or site.name in self._deferred.shared
        first = branch(readers[0], len(path))
        threads = [x for x in path if is_shared and (x.kind in THREAD_AXES or x.var in self._deferred.threads)]
        nests = tiles_for(self._tree, site.block, path, readers, self._new_var, threads)
        storage = self.module.storage
        if self._tree.is_carried(site.block.buffer) and not self._tree.is_on_cycle(site):
            storage = self._carrying([site], False)
        if not fill:
            bodies = (self._moved(site, path, first, preceded_by(nest)) for nest in nests)
            return self._commit_first(bodies, [site.name], storage=storage)
        return self._commit_first(
            (self._with_fill(fill[0], site, path, first, x, readers) for x in nests), [fill[0].name, site.name]
        )

    def _with_fill(self, fill: Site, scatter: Site, path: Path, anchor: Stmt, nest: Stmt, readers: list[Site]) -> Body:
        """Moves a scatter to `nest`, after a tile of its base that holds all that it updates and its readers read."""
        users = [*sites_in((nest,), path), *readers]
        filling = next(tiles_for(self._tree, fill.block, path, users, self._new_var))
        edits = [(fill.block, replaced_by()), (scatter.block, replaced_by()), (anchor, preceded_by(filling, nest))]
        return edited(self._tree, [fill.nest, scatter.nest, path[0]], edits)

    def _carrying(self, sites: Sequence[Site], carried: bool) -> dict[Buffer, Storage]:
        buffers = [buffer for site in sites for buffer in site.block.buffers]
        return {**self.module.storage, **{x: replace(self.module.storage_of(x), carried=carried) for x in buffers}}

    @primitive
    def reverse_compute_at(self, block: BlockLike, loop: Loop) -> None:
        """Moves a consumer into a loop of its producer, to compute there the part whose inputs that iteration produces.

        A stencil lags behind its producer, whose buffer then keeps the earlier iterations' elements that it needs.

        Before:

            for i_0 in range(4):
              for i_1 in range(8):
                P[i_0 * 8 + i_1] = A[i_0 * 8 + i_1] * 2.0
            for i in range(32):
              B[i] = P[i] + 1.0

        After `reverse_compute_at("B", i_0)`:

            for i_0 in range(4):
              P = alloc(float32[8], "local")
              for i_1 in range(8):
                P[i_1] = A[i_0 * 8 + i_1] * 2.0
              for i in range(8):
                B[i_0 * 8 + i] = P[i] + 1.0
        """
        site, path = self._movable(block, loop)
        writers = [writer for writer in self._tree.producers(site) if writer.is_under(loop.var) and writer is not site]
        if not writers:
            advice = "To move a producer to its consumers use compute_at, and for a sibling simple_compute_at."
            raise Refusal(f"{loop.name} holds no block that {site.name} reads", advice, loop.var)
        for writer in writers:
            _require_analysable(writer, with_scatters=self._tree.own_depth(writer) > 0)
        last = branch(writers[-1], len(path))
        spaces = [Space.below(writer, len(path), self._tree.ranges(path)) for writer in reversed(writers)]
        nests = (nest for space in spaces for nest in Tiler(site.block, [space], self._new_var).after_writer(space))
        try:
            self._commit_first((self._moved(site, path, last, followed_by(nest)) for nest in nests), [site.name])
        except Refusal as refusal:
            lagging = [x for space in spaces for x in Tiler(site.block, [space], self._new_var).behind_writer(space)]
            if not lagging or not all(self._can_carry(writer) for writer in writers):
                raise
            try:
                bodies = (self._moved(site, path, last, followed_by(nest)) for nest in lagging)
                self._commit_first(bodies, [x.name for x in (site, *writers)], storage=self._carrying(writers, True))
            except Refusal as second:
                raise second if isinstance(second, BrokenDependence) else refusal from None

    def _can_carry(self, site: Site) -> bool:
        storage = self.module.storage_of(site.block.buffer)
        is_plain = storage.window is None and not storage.is_filled_early
        return len(self._tree.writers(site.block.buffer)) == 1 and is_plain

    @primitive
    def simple_compute_at(self, block: BlockLike, loop: Loop) -> None:
        """Makes a block share `loop`, and the loops around it, with a sibling over the same range.

        If the block's outer loops have the same extents as those, it keeps its inner loops. Otherwise its axes are
        matched with the sibling's by position.

        Before:

            for i in range(n):
              B[i] = A[i] + 1.0
            for i in range(n):
              C[i] = A[i] * 2.0

        After `simple_compute_at("C", i)`:

            for i in range(n):
              B[i] = A[i] + 1.0
              C[i] = A[i] * 2.0
        """
        site, path = self._movable(block, loop)
        if site.is_under(loop.var):
            return
        moved = [x.name for x in self._tree.sites_under(site.loops[:1])] if site.loops else [site.name]
        # In a loop that all of them share already, the others in it stay, and need not come after this one.
        self._commit_first((x for each in (moved, [site.name]) for x in self._beside_siblings(site, path, each)), moved)

    def _beside_siblings(self, site: Site, path: Path, moved: Sequence[str]) -> Iterator[Body]:
        tree, depth = self._tree, len(path)
        residents = tree.sites_under(path)
        waiting = [x for x in residents if any(producer.name in moved for producer in tree.producers(x))]
        anchor, beside = (branch(waiting[0], depth), preceded_by) if waiting else (path[-1].body[-1], followed_by)
        rename = substituter({own.var: other.var for own, other in zip(site.loops, path, strict=False)})
        own = site.loops[:depth]
        if [rename(mine.stop) for mine in own] == [other.stop for other in path] and own[-1] not in path:
            edits = [(own[-1], replaced_by()), (anchor, beside(*map_exprs(own[-1].body, rename)))]
            yield edited(tree, [site.nest, path[0]], edits)
        for sibling in residents[-1:] + residents[:-1]:
            space = Space.below(sibling, depth, tree.ranges(path))
            tiler = Tiler(site.block, [space], self._new_var)
            pairs = zip(site.block.axes, sibling.block.axes, space.block.bindings, strict=False)
            wanted = {
                mine: binding
                for position, (mine, theirs, binding) in enumerate(pairs)
                if mine.kind != "ordered" and not space.spans_whole(position)
            }
            yield self._moved(site, path, anchor, beside(tiler.nest(tiler.mirror(space, wanted) or {})))

    def _movable(self, block: BlockLike, loop: Loop, with_scatters: bool = False) -> tuple[Site, Path]:
        site, path = self._site(block), self._path(loop)
        _require_analysable(site, with_scatters)
        if self._tree.is_mutable(site.block.buffer):
            raise Refusal(f"{site.name} writes {site.block.buffer.name}, which is changed in place, so it cannot move")
        if len(self._tree.writers(site.block.buffer)) > 1 and not with_scatters:
            raise Refusal(f"{site.name} fills the buffer of a scatter, and moves only with it", "Use compute_at.")
        if self._tree.sites_under(path) == [site]:
            problem = f"{loop.name} is one of the loops of {site.name} itself"
            raise Refusal(problem, "Choose a loop of the block that it is to join.", loop.var)
        return site, path

    def _moved(self, site: Site, path: Path, anchor: Stmt, beside: Edit) -> Body:
        return edited(self._tree, [site.nest, path[0]], [(site.block, replaced_by()), (anchor, beside)])


def _require_analysable(site: Site, with_scatters: bool) -> None:
    if not site.block.has_known_writes and not (with_scatters and site.block.updates_in_place):
        problem = (
            f"{site.name} is {site.block.description}, so it is not known when each part of its result is finished"
        )
        raise Refusal(
            problem, "Leave it in a nest of its own, or move a scatter into its consumer with compute_at.", site.name
        )
