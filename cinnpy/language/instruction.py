"""`Instruction`: a machine instruction, declared by what it computes."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Buffer, Expr, Load, Select, Var, index
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.walk import free_vars, load_rewriter, loads, postorder
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.fragment import WARP, digits_of
from cinnpy.ir.nodes.intrinsic import TILE_COUNT, TILE_ROW_BYTES, TILE_ROWS, TILES, Intrinsic, Point, Register
from cinnpy.ir.nodes.stmt import Body, For
from cinnpy.ir.printing.statements import excerpt
from cinnpy.language.tensor import Tensor

MAX_LANES, MAX_POINTS, MAX_AXES = 256, 4096, 6
MAX_WARP_LANES = 1024
_ACCUMULATOR = "acc"

declared: dict[str, Intrinsic] = {}  # the latest of each name


class Instruction:
    """A machine instruction, for `Schedule.tensorize`.

    `definition` is one `compute` of constant shape, elementwise or one reduction. The placeholders that it reads are
    the operands. `llvm` is the body of an LLVM function that returns the result as a vector. It gets each operand as
    the vector `%` and its name, and for a reduction the result so far as `%acc`. `features` are LLVM's names for what
    the processor must have. `tolerance` is the relative error of a float result. Halves are passed as their bits.
    With the feature "amx-tile", these names stand for the numbers of tile registers, and it returns nothing.

    The other arguments map tensors to what the instruction wants of them. `layouts`: a function from an element's
    indices to its place in the vector, which is row-major by default. `memory`: "local" for a pointer to the vector in
    place of its value. `ranges`: the least and greatest integer for which it is exact.

    With `cuda` in place of `llvm`, the 32 threads of a warp run it together, and `features` is the oldest architecture
    that has it. A layout gives a thread and then a slot. `cuda` is the body of a C function, which gets the thread's
    slots of each operand as an array of that name, and leaves those of the result in `acc`. Elements of under 4 bytes
    are packed into `unsigned` words. The `memory` of one operand may be "shared", for the address of its slots there.
    """

    def __init__(
        self,
        name: str,
        definition: Tensor,
        *,
        llvm: str | None = None,
        cuda: str | None = None,
        features: Sequence[str] = (),
        layouts: Mapping[Tensor, Callable[..., Any]] | None = None,
        memory: Mapping[Tensor, str] | None = None,
        ranges: Mapping[Tensor, tuple[int, int]] | None = None,
        tolerance: float = 0.0,
    ) -> None:
        if not _is_name(name):
            raise DefinitionError(f"An instruction's name is made of letters, digits and underscores, not {name!r}.")
        self.name, self.definition = name, definition
        self._is_warp_wide = cuda is not None
        self._require(llvm is None or cuda is None, "it is for the CPU or for a GPU, so give llvm or cuda, not both")
        role, body = ("cuda", cuda) if self._is_warp_wide else ("llvm", llvm)
        self._require(isinstance(body, str) and body.strip(), f"{role} must be the text of a function's body")
        form, example = (r"sm_\d+a?", "sm_80") if self._is_warp_wide else (r"[\w.-]+", "avx2")
        given = [features] if isinstance(features, str) else features
        is_listed = isinstance(given, Sequence) and all(isinstance(x, str) and re.fullmatch(form, x) for x in given)
        self._require(is_listed, f'features must be names such as ["{example}"], not {features!r}')
        self._require(
            isinstance(tolerance, int | float) and 0 <= tolerance < 1,
            f"the tolerance must be from 0 to 1, not {tolerance!r}",
        )
        self.features = tuple(given)
        self._block = block = self._checked_block()
        self._extents = tuple(index.as_int(axis.extent) or 0 for axis in block.axes)
        self._require(all(x > 0 for x in self._extents), "its extents must be constants of at least 1")
        most = 4 * MAX_POINTS if TILES in self.features else MAX_POINTS
        is_small = math.prod(self._extents) <= most and len(self._extents) <= MAX_AXES
        self._require(is_small and self._extents, f"it must have 1 to {MAX_AXES} axes, and at most {most} points")
        reads = self._checked_reads()
        operands = [load.buffer for load in reads]
        self._layouts = self._by_buffer("layouts", layouts, [*operands, block.buffer])
        self._memory, self._ranges = (
            self._by_buffer("memory", memory, operands),
            self._by_buffer("ranges", ranges, operands),
        )
        self._require([*self._memory.values()].count("shared") < 2, 'only one operand can be in "shared" memory')
        self._require(TILES not in self.features or len(reads) < TILE_COUNT, f"there are only {TILE_COUNT} tiles")
        registers = {load: self._register(load.buffer.name, load) for load in reads}
        values = tuple(map(load_rewriter(lambda load: registers[load].value), block.values))
        strays = free_vars(values) - {x.value for x in registers.values()}
        self._require(
            not strays, f"it uses {min((x.name for x in strays), default='')} as a value. Make that an operand"
        )
        result = self._register(_ACCUMULATOR, Load(block.buffer, block.indices))
        self._intrinsic = declared[name] = Intrinsic(
            name,
            self._extents,
            definition.ndim,
            values,
            block.reducer,
            tuple(registers.values()),
            result,
            self.features,
            llvm or "",
            float(tolerance),
            _as_loops(block),
            cuda or "",
        )

    def __repr__(self) -> str:
        needs = f", which needs {' and '.join(self.features)}" if self.features else ""
        return f"Instruction {self.name}{needs}:\n{self._intrinsic.text}"

    def _require(self, holds: object, problem: str) -> None:
        if not holds:
            raise DefinitionError(f"The instruction {self.name}: {problem}.")

    def _checked_block(self) -> Block:
        blocks = self.definition.blocks if isinstance(self.definition, Tensor) else ()
        self._require(
            len(blocks) == 1 and len(blocks[0].buffers) == 1, "its definition must be one tensor from cn.compute"
        )
        (block,) = blocks
        reducer = block.reducer
        is_plain = block.is_reduction and reducer and not (reducer.combiner or reducer.is_arg)
        self._require(
            block.is_elementwise or is_plain,
            "its definition must be elementwise, or a sum, product, maximum or minimum",
        )
        self._require(
            not reducer or reducer.dtype is block.buffer.dtype, f"it cannot accumulate in {block.buffer.dtype}"
        )
        return block

    def _checked_reads(self) -> list[Load]:
        values = self._block.values
        reads = loads(values)
        names = [load.buffer.name for load in reads]
        self._require(reads, "its definition reads no placeholder")
        for load, name in zip(reads, names, strict=True):
            self._require(not load.buffer.tensor.blocks, f"{name} is computed. Write the definition as one stage")
            self._require(_is_name(name) and name != _ACCUMULATOR, f"an operand cannot be called {name!r}")
            self._require(
                names.count(name) == 1, f"it reads two elements called {name} at a point. Read each operand once"
            )
        is_lazy = any(isinstance(x, Select) and (x.then.has_load or x.otherwise.has_load) for x in postorder(values))
        self._require(
            not is_lazy, "an instruction reads all its operands, so none can be inside a where, or be a gather"
        )
        return reads

    def _by_buffer(self, role: str, given: object, allowed: Sequence[Buffer]) -> dict[Buffer, Any]:
        pairs = [*given.items()] if isinstance(given, Mapping) else [(given, None)] * (given is not None)
        found = {key.buffer: value for key, value in pairs if isinstance(key, Tensor) and key.buffer in allowed}
        self._require(
            len(found) == len(pairs), f"{role} must be a dict whose keys are among {', '.join(x.name for x in allowed)}"
        )
        return found

    def _register(self, name: str, load: Load) -> Register:
        buffer, variables = load.buffer, [axis.var for axis in self._block.axes]
        size, axes = index.as_int(buffer.size), [k for k, var in enumerate(variables) if var in load.free]
        most = MAX_WARP_LANES if self._is_warp_wide or TILES in self.features else MAX_LANES
        self._require(size and size <= most and buffer.dtype is not BOOL, f"{buffer.name} must be 1 to {most} numbers")
        self._require(
            load.free.issubset(variables) and not any(x.has_load for x in load.indices),
            f"the indices of {buffer.name} may use only the axes",
        )
        places: dict[Any, Point] = {}
        points = [*itertools.product(*[range(x if k in axes else 1) for k, x in enumerate(self._extents)])]
        columns = [_at_each(x, variables, points) for x in load.indices]
        for point, *element in zip(points, *columns, strict=True):
            places[self._place(buffer, tuple(element))] = point
        self._require(
            len(places) == len(points) == size,
            f"each element of {buffer.name} must have one place, and be read at one point of its axes",
        )
        lanes = tuple(places[key] for key in sorted(places))
        axes.sort(key=lambda k: -next((lane for lane, point in enumerate(lanes) if point[k] != lanes[0][k]), 0))
        memory, other = self._memory.get(buffer, "register"), "shared" if self._is_warp_wide else "local"
        self._require(
            memory in ("register", other),
            f"the memory of {buffer.name} must be 'register' or {other!r}, not {memory!r}",
        )
        register = Register(Var(name, buffer.dtype), tuple(axes), lanes, memory, self._limits(buffer))
        if self._is_warp_wide:
            self._check_fragment(buffer.name, register)
        if TILES in self.features:
            is_tile = [self._extents[k] for k in axes[:1]] == [TILE_ROWS] and buffer not in self._layouts | self._memory
            self._require(
                is_tile
                and len(lanes) * buffer.dtype.itemsize == TILE_ROWS * TILE_ROW_BYTES
                and [*lanes] == sorted(lanes, key=operator.itemgetter(*axes)),
                f"with {TILES}, {buffer.name} must be {TILE_ROWS} rows of {TILE_ROW_BYTES} bytes, read in order, with "
                "no layout or memory of its own",
            )
        return register

    def _check_fragment(self, name: str, register: Register) -> None:
        self._require(
            register.slots and digits_of(register.lanes) is not None,
            f"the layout of {name} must share it out among {WARP} threads, so that each bit of a thread's number, and "
            "of a slot's, is a step along one axis",
        )
        if register.memory == "shared":
            self._require(
                [x.step for x in register.digits[1]] == [1]
                and register.slots * register.value.dtype.itemsize in (4, 8, 16),
                f"each thread's slots of {name}, which is in shared memory, must be 4, 8 or 16 adjacent bytes",
            )

    def _place(self, buffer: Buffer, element: tuple[int, ...]) -> tuple[int, ...]:
        if buffer not in self._layouts:
            return element
        try:
            place = self._layouts[buffer](*element)
            return tuple(x.__index__() for x in (place if isinstance(place, tuple) else [place]))
        except (TypeError, AttributeError) as error:
            problem = (
                f"the layout of {buffer.name} must take {len(element)} indices, and give an int or a tuple of them"
            )
            raise DefinitionError(f"The instruction {self.name}: {problem}.") from error

    def _limits(self, buffer: Buffer) -> tuple[int, int] | None:
        match self._ranges.get(buffer, buffer.dtype.limits):
            case _ if buffer.dtype.is_float and buffer not in self._ranges:
                return None
            case (int(low), int(high)) if (
                buffer.dtype.is_integer and buffer.dtype.limits[0] <= low <= high <= buffer.dtype.limits[1]
            ):
                return low, high
        raise DefinitionError(
            f"The instruction {self.name}: the range of {buffer.name} must be two integers of its type, in order."
        )


def _at_each(value: Expr, variables: list[Var], points: list[Point]) -> list[int]:
    if value in variables:  # the usual case, and the library has thousands of points
        return [*map(operator.itemgetter(variables.index(value)), points)]
    return [int(evaluate(value, dict(zip(variables, point, strict=True)))) for point in points]


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier()


def _as_loops(block: Block) -> str:
    body: Body = (block,)
    for axis in reversed(block.axes):
        body = (For(axis.var, axis.extent, body),)
    return excerpt(body, Ranges(), None)
