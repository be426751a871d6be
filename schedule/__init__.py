"""Schedules: checked rewrites of a lowered module."""

from cinnpy.schedule.primitives.execution import ExecutionSteps
from cinnpy.schedule.primitives.inlining import InliningSteps
from cinnpy.schedule.primitives.instructions import InstructionSteps
from cinnpy.schedule.primitives.loops import LoopSteps
from cinnpy.schedule.primitives.matmuls import MatmulSteps
from cinnpy.schedule.primitives.memory import MemorySteps
from cinnpy.schedule.primitives.padding import PaddingSteps
from cinnpy.schedule.primitives.placement import PlacementSteps
from cinnpy.schedule.primitives.prefetching import PrefetchSteps
from cinnpy.schedule.primitives.reductions import ReductionSteps
from cinnpy.schedule.primitives.shared_tiles import SharedTileSteps
from cinnpy.schedule.primitives.skewing import SkewSteps
from cinnpy.schedule.primitives.windows import WindowSteps
from cinnpy.schedule.trace import Trace

__all__ = ["Schedule", "Trace"]


class Schedule(
    ExecutionSteps,
    InstructionSteps,
    ReductionSteps,
    WindowSteps,
    PrefetchSteps,
    MemorySteps,
    SharedTileSteps,
    MatmulSteps,
    PaddingSteps,
    PlacementSteps,
    InliningSteps,
    SkewSteps,
    LoopSteps,
):
    """A module, and the steps that have been applied to it.

    A step changes speed, never the answer. A step that would change the answer raises ScheduleError, and leaves the
    schedule as it was. A block is given as its handle, its name or its tensor. A loop is given as its handle, which
    stays valid until a step consumes it.
    """
