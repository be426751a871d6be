"""The software prefetch primitive."""

from __future__ import annotations

from cinnpy.ir.nodes.module import PrefetchHint
from cinnpy.ir.planning.prefetch import prefetches_of
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.handles import BlockLike, Loop
from cinnpy.schedule.refusal import whole_number

_MAX_DISTANCE = 1 << 16


class PrefetchSteps(ScheduleBase):
    @primitive
    def prefetch(self, block: BlockLike, tensor: BlockLike, loop: Loop, distance: int, spread: int = 0) -> None:
        """At the top of `loop`, prefetches what `block` will read of `tensor` `distance` iterations later.

        This also works for a gather that reads one row per iteration. Prefetching past the tensor's end is harmless.

        Many prefetches at once stall the core. With `spread`, they are dealt out evenly over the iterations of that
        many of the block's loops inside `loop`, and stop at the second level of cache. That is for one long run of
        elements, such as the next panel of a matmul's weights.

        Before:

            for i in range(m):
              for j in range(32):
                B[i, j] = A[i, j] * 2.0

        After `prefetch("B", A, i, 4)`:

            for i in range(m):
              for line in range(2):
                prefetch(A[i + 4, line * 16])
              for j in range(32):
                B[i, j] = A[i, j] * 2.0
        """
        site, var = self._site(block), self._path(loop)[-1].var
        buffer = self._state.read_by(site, tensor)
        distance = whole_number(distance, "the distance", 1, _MAX_DISTANCE)
        hint = PrefetchHint(site.name, buffer, var, distance, whole_number(spread, "the spread", 0, len(site.loops)))
        prefetches_of(self._tree, hint)
        others = [x for x in self.module.prefetches if (x.block, x.buffer, x.loop) != (site.name, buffer, var)]
        self._commit(prefetches=(*others, hint))
