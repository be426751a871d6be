"""Primitives for tiles in a GPU's shared memory: how they are filled, and how they lie in its banks."""

from __future__ import annotations

from cinnpy.ir.analysis.tree import Site
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import with_storage
from cinnpy.schedule.handles import BlockLike
from cinnpy.schedule.refusal import Refusal, whole_number

_MAX_STAGES = 8


class SharedTileSteps(ScheduleBase):
    @primitive
    def double_buffer(self, block: BlockLike) -> None:
        """Fetches the next iteration's shared tile while the current one is in use. This doubles the tile's memory.

        The tile must be computed at a serial loop, from memory that the loop does not write.

        Before:

            A_shared = alloc(float32[32], "shared")

        After `double_buffer("A_shared")`:

            A_shared = alloc(float32[32], "shared", double=True)
        """
        self._commit(storage=with_storage(self._tree, self._shared_tile(block), double=True, stages=0))

    @primitive
    def pipeline(self, block: BlockLike, stages: int) -> None:
        """Fills a shared tile by asynchronous copies, `stages - 1` iterations ahead. It takes `stages` times the room.

        The block must copy global memory that the loop does not write, with zeros as any padding, and be computed at a
        serial loop. Vectorize it: a copy is of 4, 8 or 16 aligned bytes. The tiles of one loop all get its most stages.

        Before:

            A_shared = alloc(float32[32], "shared")

        After `pipeline("A_shared", 3)`:

            A_shared = alloc(float32[32], "shared", stages=3)
        """
        site, count = self._shared_tile(block), whole_number(stages, "the number of stages", 2, _MAX_STAGES)
        self._commit(storage=with_storage(self._tree, site, double=False, stages=count))

    @primitive
    def swizzle(self, block: BlockLike) -> None:
        """Permutes the 16-byte chunks in each row of a shared tile, so that 8 rows of a column are in different banks.

        It takes no padding. A row must be a power of two of at least 32 bytes.

        Before:

            A_shared = alloc(float32[32], "shared")

        After `swizzle("A_shared")`:

            A_shared = alloc(float32[32], "shared", swizzled=True)
        """
        self._commit(storage=with_storage(self._tree, self._shared_tile(block), swizzled=True))

    def _shared_tile(self, block: BlockLike) -> Site:
        site = self._site(block)
        if not self.module.target.is_gpu or self.module.storage_of(site.block.buffer).memory != "shared":
            advice = 'Make one with cache_read(block, tensor, "shared"), in a module for "cuda".'
            raise Refusal(f"{site.name} is not a tile in a GPU's shared memory", advice)
        return site
