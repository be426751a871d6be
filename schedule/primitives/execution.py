"""Primitives that say how a loop is run."""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.nodes.stmt import GPU_VARS
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import edited, replaced_by
from cinnpy.schedule.habits import VIRTUAL_THREADS
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.legality import MAX_LANES, MAX_UNROLLED
from cinnpy.schedule.primitives.loops import split_loop
from cinnpy.schedule.refusal import Refusal, suggestion, whole_number


class ExecutionSteps(ScheduleBase):
    @primitive
    def parallel(self, loop: Loop) -> None:
        """Distributes a loop's iterations over the CPU's threads. It must not be a reduction loop.

        Before:

            for i in range(n):
              B[i] = A[i] * 2.0

        After `parallel(i)`:

            for i in parallel(n):
              B[i] = A[i] * 2.0
        """
        if self.module.target.is_gpu:
            raise Refusal("a GPU has no thread pool", 'Use bind(loop, "blockIdx.x") and bind(loop, "threadIdx.x").')
        self._mark(loop, "parallel")

    @primitive
    def vectorize(self, loop: Loop, factor: int | None = None) -> list[Loop]:
        """Runs a loop of constant extent, at most 256, as the lanes of a vector. It must not be a reduction loop.

        With a `factor`, the loop is split first. Returns the loop, or its outer and inner parts.

        Before:

            for i in range(64):
              B[i] = A[i] * 2.0

        After `vectorize(i, 8)`:

            for i_0 in range(8):
              for i_1 in vectorized(8):
                B[i_0 * 8 + i_1] = A[i_0 * 8 + i_1] * 2.0
        """
        parts = [loop] if factor is None else self._split_off(loop, whole_number(factor, "the factor", 1, MAX_LANES))
        self._mark(parts[-1], "vectorize")
        return parts

    @primitive
    def unroll(self, loop: Loop, factor: int | None = None) -> list[Loop] | None:
        """Fully unrolls a loop of constant extent, up to 1024 copies of any one block.

        With a `factor`, the loop is split first, and its outer and inner parts are returned. A tail that would need
        over 128 guarded copies stays a loop.

        Before:

            for i in range(4):
              B[i] = A[i] * 2.0

        After `unroll(i)`:

            for i in unrolled(4):
              B[i] = A[i] * 2.0
        """
        parts = None if factor is None else self._split_off(loop, whole_number(factor, "the factor", 1, MAX_UNROLLED))
        self._mark(parts[-1] if parts else loop, "unroll")
        return parts

    @primitive
    def bind(self, loop: Loop, axis: str) -> None:
        """Runs a loop along a GPU axis, from "blockIdx.x" to "threadIdx.z".

        A reduction loop may be bound to threads, which then reduce together, but not to blocks.

        Before:

            for i in range(256):
              B[i] = A[i] * 2.0

        After `bind(i, "threadIdx.x")`:

            for i in bound(256, "threadIdx.x"):
              B[i] = A[i] * 2.0
        """
        if not self.module.target.is_gpu:
            raise Refusal("this module is for the CPU", 'Use parallel, or lower with target="cuda".')
        if not isinstance(axis, str) or axis not in GPU_VARS:
            is_virtual = str(axis).startswith(("vthread", "cthread"))
            raise Refusal(
                f"{axis!r} is not a GPU axis", VIRTUAL_THREADS if is_virtual else suggestion(str(axis), GPU_VARS)
            )
        self._mark(loop, axis)

    def _split_off(self, loop: Loop, factor: int) -> list[Loop]:
        body, parts = split_loop(self._tree, self._path(loop), [-1, factor], self._new_var)
        self._commit(body, reorders=False)
        return parts

    def _mark(self, loop: Loop, kind: str) -> None:
        path = self._path(loop)
        if path[-1].kind not in ("serial", kind):
            problem = f"{loop.name} is already marked {path[-1].kind}"
            raise Refusal(problem, "Split a loop first to run its parts in different ways.", loop.var)
        body = edited(self._tree, path[:1], [(path[-1], replaced_by(replace(path[-1], kind=kind)))])
        self._commit(body, reorders=kind != "unroll" and loop.var)
