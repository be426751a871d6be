"""A machine instruction as the compiler holds it."""

from __future__ import annotations

from dataclasses import dataclass

from cinnpy.ir.expr import Buffer, Expr, Var
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.nodes.fragment import WARP, Digit, digits_of

Point = tuple[int, ...]  # a value for each axis of an intrinsic
TILES = "amx-tile"  # the feature of AMX's tile registers
TILE_COUNT, TILE_ROWS, TILE_ROW_BYTES = 8, 16, 64


@dataclass(frozen=True, eq=False)
class Register:
    """An operand or the result. Its lane `k` holds the element for `lanes[k]`, in which only `axes` are not 0.

    `axes` are ordered as the lanes step through them, slowest first. The threads of a warp hold equal runs of lanes.
    """

    value: Var  # stands for one element in the intrinsic's formula
    axes: tuple[int, ...]
    lanes: tuple[Point, ...]
    memory: str = "register"
    limits: tuple[int, int] | None = None  # the integers for which the instruction is exact

    @property
    def slots(self) -> int:
        """How many of its lanes each thread of a warp holds."""
        return len(self.lanes) // WARP

    @property
    def digits(self) -> tuple[list[Digit], list[Digit]]:
        """Those of a thread's number in its warp, and those of a slot in the thread."""
        return digits_of(self.lanes[:: self.slots]) or [], digits_of(self.lanes[: self.slots]) or []


@dataclass(frozen=True, eq=False)
class Intrinsic:
    """What `cn.Instruction` declares. Its first `rank` axes are spatial, and `reducer` runs over the others.

    `values` are as a block's. With a reducer, the instruction combines them into the result that it is given.
    """

    name: str
    extents: tuple[int, ...]
    rank: int
    values: tuple[Expr, ...]
    reducer: Reducer | None
    operands: tuple[Register, ...]
    result: Register
    features: tuple[str, ...]
    llvm: str
    tolerance: float
    text: str  # the definition as loops, for messages
    cuda: str = ""  # if given, the threads of a warp run it together

    @property
    def is_on_tiles(self) -> bool:
        return TILES in self.features


@dataclass(frozen=True)
class Tensorized:
    """The loops from `loop` inwards are replaced by `intrinsic`."""

    loop: Var
    intrinsic: Intrinsic


@dataclass(frozen=True)
class Staged:
    """A register's elements in a buffer, row-major over `axes`. They are broadcast along the register's other axes.

    For a warp's instruction, the buffer holds one thread's slots in order.
    """

    buffer: Buffer
    axes: tuple[int, ...]

    def position(self, point: Point, extents: tuple[int, ...]) -> int:
        found = 0
        for axis in self.axes:
            found = found * extents[axis] + point[axis]
        return found
