"""`store_at`: sliding windows, which reuse a temporary's elements from one iteration to the next."""

from __future__ import annotations

from cinnpy.ir.planning.window import window_of
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import with_storage
from cinnpy.schedule.handles import BlockLike, Loop
from cinnpy.schedule.refusal import Refusal


class WindowSteps(ScheduleBase):
    @primitive
    def store_at(self, block: BlockLike, loop: Loop) -> None:
        """Allocates a temporary in an outer loop, and computes only the new elements of each tile (a sliding window).

        The loops between `loop` and where the temporary is computed must be serial or unrolled. The storage is folded
        to a circular buffer that holds one iteration of the outermost of them. It is for the CPU only.

        Before:

            for i_0 in range(4):
              for i_1 in range(8):
                P = alloc(float32[2], "local")
                for i in range(2):
                  P[i] = A[i_0 * 8 + i_1 + i] * 2.0
                B[i_0 * 8 + i_1] = P[0] + P[1]

        After `store_at("P", i_0)`:

            for i_0 in range(4):
              P = alloc(float32[2], "local")
              for i_1 in range(8):
                for i in range(2):
                  if where(i_1 >= 1, 1, 0) <= i:
                    P[(i_1 + i) % 2] = A[i_0 * 8 + i_1 + i] * 2.0
                B[i_0 * 8 + i_1] = P[i_1 % 2] + P[(i_1 + 1) % 2]
        """
        site, path = self._site(block), self._path(loop)
        if self.module.target.is_gpu:
            raise Refusal(
                "on the GPU a tile lives for one iteration: barriers and the work of each thread depend on that",
                'Compute a tile with its halo in "shared" memory, at a loop further out.',
            )
        if self._tree.is_carried(site.block.buffer):
            raise Refusal(f"{site.name} is kept from one iteration to the next already", "Its storage is folded too.")
        self._commit(storage=with_storage(self._tree, site, window=path[-1].var))
        window = window_of(self._tree, site.block.buffer, loop.var)
        if not window.kept:
            along = " or ".join(each.var.name for each in window.sliding)
            problem = f"no iteration of {along} needs an element of {site.name} that the one before has computed"
            raise Refusal(problem, "There is nothing to keep, so compute_at is enough.", site.name)
