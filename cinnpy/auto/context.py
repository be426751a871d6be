"""The state that the rules share: the schedule being built, the tuner's choices, and size estimates."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cinnpy.auto.choices import Choices
from cinnpy.cost.sizes import TYPICAL_SIZE, Estimates
from cinnpy.ir.analysis.accesses import flat_position, row_major
from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import ONE, Buffer, Const, Expr, Load, Var
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.schedule import Schedule
from cinnpy.schedule.handles import Loop

IRREGULAR = 1 << 30  # the stride of an index that depends on data
_log = logging.getLogger("cinnpy.auto")


class Inapplicable(Exception):
    """The rule does not apply to this block. Unlike a ScheduleError from a primitive, this is not logged."""


@dataclass(frozen=True)
class AxisLoop:
    """A loop that runs over (part of) one axis of a block. `size` is its extent, or an estimate if not `is_fixed`."""

    loop: Loop
    axis: Axis
    size: int
    is_fixed: bool


class ScheduleContext:
    def __init__(self, schedule: Schedule, choices: Choices, sizes: Mapping[Var, int]) -> None:
        self.s, self.choices, self.hints = schedule, choices, sizes
        self.estimates = Estimates(dict.fromkeys(schedule.module.signature.sizes, TYPICAL_SIZE) | dict(sizes))
        # Inside a cycle, the rules schedule one step: they leave alone `depth` loops, which run the axes `stepped`.
        self.depth = 0
        self.stepped: frozenset[Var] = frozenset()
        self.in_tile: set[Buffer] = set()  # the carried buffers that are private to a tile

    @property
    def tree(self) -> Tree:
        return self.s._tree

    def block(self, name: str) -> Block:
        return self.tree.sites[name].block

    @contextmanager
    def one_step(self, names: Iterable[str]) -> Iterator[None]:
        """Goes inside the next loop, which all the blocks `names` share."""
        before = self.depth, self.stepped
        self.stepped |= {self.loops(name)[0].axis.var for name in names}
        self.depth += 1
        try:
            yield
        finally:
            self.depth, self.stepped = before

    def in_one_step(self, axes: Iterable[Axis]) -> list[Axis]:
        return [replace(axis, extent=ONE) if axis.var in self.stepped else axis for axis in axes]

    def results(self, block: Block) -> int:
        """The elements that the block computes in one step."""
        if self.depth and not block.updates_in_place:
            return self.count(axis.extent for axis in self.in_one_step(block.stored_axes))
        return self.count(block.buffer.shape[self.depth :])

    def attempt(self, steps: Callable[..., object], *args: object) -> bool:
        """Runs `steps(*args)` and returns whether it succeeded. On failure the schedule is rolled back."""
        schedule, before = self.s, self.s.copy()
        try:
            steps(*args)
        except (Inapplicable, ScheduleError) as error:
            if isinstance(error, ScheduleError):
                _log.debug(
                    "%s keeps a plainer schedule, as %s was refused: %s", before.module.name, steps.__name__, error
                )
            vars(schedule).update(vars(before))  # in place, since callers hold on to the schedule
            return False
        return True

    def size(self, extent: Expr) -> int:
        return max(self.estimates.extent(extent), 1)

    def count(self, extents: Iterable[Expr]) -> int:
        return math.prod(map(self.size, extents))

    def bytes(self, buffer: Buffer) -> int:
        """Those of one step, if the buffer is computed in each."""
        writers = self.tree.writers(buffer) if self.depth else []
        is_stepped = writers and any(axis.var in self.stepped for axis in writers[0].block.axes)
        return self.count(buffer.shape[self.depth if is_stepped else 0 :]) * buffer.dtype.itemsize

    def points(self, block: Block) -> int:
        return self.count(axis.extent for axis in self.in_one_step(block.axes))

    def is_unknown(self, extent: Expr) -> bool:
        """Whether the extent uses a variable that has no size hint."""
        return not extent.free <= self.hints.keys()

    def stride(self, load: Load, var: Var) -> int:
        """The estimated stride of `load` along `var`, in elements."""
        if var not in load.free:
            return 0
        if any(value.has_load and var in value.free for value in load.indices):
            return IRREGULAR
        return self.estimates.stride(self.position(load), var) or 1

    def position(self, load: Load) -> Expr:
        """The load's offset in its whole buffer. Strides of which nothing is known are taken to be row-major."""
        if load.buffer.known_strides:
            return flat_position(load)
        order: Sequence[int] = range(len(load.indices))
        layout = self.s.module.storage_of(load.buffer).layout
        if layout and set(layout.indices) == set(layout.axes):
            order = [layout.axes.index(axis) for axis in layout.indices]
        return row_major([load.indices[k] for k in order], [load.buffer.shape[k] for k in order])

    def loops(self, name: str, depth: int = 0) -> list[AxisLoop]:
        """The block's loops, without the outermost `depth`. Each is paired with the last axis whose binding uses it."""
        site = self.tree.sites[name]
        found = []
        for loop in site.loops[max(depth, self.depth) :]:
            bound_axes = [
                axis for axis, x in zip(site.block.axes, site.block.bindings, strict=True) if loop.var in x.free
            ]
            if bound_axes:
                found.append(
                    AxisLoop(Loop(loop.var), bound_axes[-1], self.size(loop.stop), isinstance(loop.stop, Const))
                )
        return found

    def depth_of(self, loop: Loop | None) -> int:
        """How many loops are round the body of `loop`, or with None round the step."""
        return self.depth if loop is None else len(self.tree.paths[loop.var])

    def spatial_loops(self, name: str, kinds: Sequence[str] = ("spatial",)) -> list[AxisLoop]:
        """The loops over axes of the given `kinds`, in axis order. After `rfactor` that differs from the loop order."""
        axes = self.block(name).axes
        return sorted((x for x in self.loops(name) if x.axis.kind in kinds), key=lambda x: axes.index(x.axis))

    def fused(self, loops: Sequence[AxisLoop]) -> AxisLoop:
        """Fuses the loops, which must be perfectly nested. A single loop is left as it is."""
        loop = self.s.fuse([each.loop for each in loops]) if len(loops) > 1 else loops[0].loop
        return AxisLoop(loop, loops[-1].axis, math.prod(x.size for x in loops), all(x.is_fixed for x in loops))

    def split_by(self, loop: AxisLoop, size: int) -> tuple[list[Loop], Loop]:
        """Splits by `size` into ([outer], inner), or returns ([], loop) if the loop is known to be no longer."""
        if loop.is_fixed and loop.size <= size:
            return [], loop.loop
        outer, inner = self.s.split(loop.loop, [-1, size])
        return [outer], inner

    def copy_of(self, name: str, load: Load, memory: str, dtype: DType) -> str:
        """Makes the block read a copy. The trace names its type only if that is new."""
        if dtype is load.dtype:
            return self.s.cache_read(name, load, memory).name
        return self.s.cache_read(name, load, memory, dtype.name).name

    def reorder(self, loops: Sequence[Loop]) -> None:
        """Reorders the loops. Adds no step to the trace if they are already in that order."""
        depths = [len(self.tree.paths[loop.var]) for loop in loops]
        if depths != sorted(depths):
            self.s.reorder(loops)


def handles(loops: Iterable[AxisLoop]) -> list[Loop]:
    return [each.loop for each in loops]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, unit: int) -> int:
    return ceil_div(a, unit) * unit


def balanced_tile(total: int, limit: int, unit: int = 1) -> int:
    """A tile size of at most about `limit` that divides `total` into near-equal tiles. It is a multiple of `unit`."""
    return round_up(ceil_div(total, ceil_div(total, max(limit, 1))), unit)
