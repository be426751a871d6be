"""Primitives that move a block into the loops of another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cinnpy.ir.analysis.space import Space
from cinnpy.ir.analysis.tree import Path, Site
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.stmt import THREAD_AXES, Body, Stmt, map_exprs
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import Edit, branch, edited, followed_by, preceded_by, replaced_by
from cinnpy.schedule.handles import BlockLike, Loop
from cinnpy.schedule.refusal import Refusal
from cinnpy.schedule.tiles import Tiler, tiles_for


class PlacementSteps(ScheduleBase):
    @primitive
    def compute_at(self, block: BlockLike, loop: Loop) -> None:
        """Moves a producer into a loop that holds all its consumers, to compute there just what one iteration reads.

        Its buffer shrinks to that region. It gets one new loop for each axis on which the region exceeds one element.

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
        site, path = self._movable(block, loop)
        readers = self._tree.consumers(site)
        if not readers:
            raise Refusal(f"nothing reads {site.name}", "To move a consumer to its producer, use reverse_compute_at.")
        for reader in readers:
            if not reader.is_under(loop.var):
                raise Refusal(
                    f"{reader.name} reads {site.name}, but is not inside {loop.name}",
                    f"Choose a loop that holds every consumer, or first bring {reader.name} into this one.",
                    loop.var,
                )
        is_shared = self.module.storage_of(site.block.buffer).memory == "shared" or site.name in self._deferred.shared
        first = branch(readers[0], len(path))
        threads = [x for x in path if is_shared and (x.kind in THREAD_AXES or x.var in self._deferred.threads)]
        nests = tiles_for(self._tree, site.block, path, readers, self._new_var, threads)
        self._commit_first((self._moved(site, path, first, preceded_by(nest)) for nest in nests), [site.name])

    @primitive
    def reverse_compute_at(self, block: BlockLike, loop: Loop) -> None:
        """Moves a consumer into a loop of its producer, to compute there the part whose inputs that iteration produces.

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
        writers = [writer for writer in self._tree.producers(site) if writer.is_under(loop.var)]
        if not writers:
            advice = "To move a producer to its consumers use compute_at, and for a sibling simple_compute_at."
            raise Refusal(f"{loop.name} holds no block that {site.name} reads", advice, loop.var)
        for writer in writers:
            _require_analysable(writer)
        last = branch(writers[-1], len(path))
        spaces = [Space.below(writer, len(path), self._tree.ranges(path)) for writer in reversed(writers)]
        nests = (nest for space in spaces for nest in Tiler(site.block, [space], self._new_var).after_writer(space))
        self._commit_first((self._moved(site, path, last, followed_by(nest)) for nest in nests), [site.name])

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
        self._commit_first(self._beside_siblings(site, path, moved), moved)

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

    def _movable(self, block: BlockLike, loop: Loop) -> tuple[Site, Path]:
        site, path = self._site(block), self._path(loop)
        _require_analysable(site)
        if len(self._tree.writers(site.block.buffer)) > 1:
            raise Refusal(f"{site.name} fills the buffer of a scatter, and must do so in a nest of its own")
        if self._tree.sites_under(path) == [site]:
            problem = f"{loop.name} is one of the loops of {site.name} itself"
            raise Refusal(problem, "Choose a loop of the block that it is to join.", loop.var)
        return site, path

    def _moved(self, site: Site, path: Path, anchor: Stmt, beside: Edit) -> Body:
        return edited(self._tree, [site.nest, path[0]], [(site.block, replaced_by()), (anchor, beside)])


def _require_analysable(site: Site) -> None:
    if not site.block.has_known_writes:
        problem = (
            f"{site.name} is {site.block.description}, so it is not known when each part of its result is finished"
        )
        raise Refusal(problem, "Leave it, and its consumers, in nests of their own.", site.name)
