"""The captures and the frame layout of a function outlined for a loop nest or a parallel loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from cinnpy.backends.llvm.codegen.builder import CACHE_LINE, I8, I64, PTR, VOID, Builder, Value
from cinnpy.backends.llvm.codegen.lanes import Lanes
from cinnpy.backends.llvm.codegen.memory import BufferPointer
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.backends.llvm.runtime import pool
from cinnpy.ir.analysis.accesses import constant_stride
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import Buffer, Const, Load, Var, index
from cinnpy.ir.expr.walk import free_vars, ordered, postorder
from cinnpy.ir.nodes.stmt import Allocate, Body, Call, ExternFunction, For, Stmt, all_exprs, buffers_used, walk

OUT_OF_MEMORY = -1
# Per function. A thread has at most two frames, a nest's and a parallel loop's: half of a 256 KiB stack.
_STACK_BUDGET = 64 << 10
_TILE_BYTES = 2048  # the largest register file
_MAX_UNROLLED_TRIPS, _MAX_UNROLLED_NODES = 32, 1000


@dataclass(frozen=True)
class Captures:
    """The free variables, buffers and externs of a body. The buffers of a group alias, so they share a parameter."""

    scalars: list[Var]
    groups: list[list[Buffer]]
    externs: list[ExternFunction]

    @staticmethod
    def of(body: Body, slots: Mapping[Buffer, int]) -> Captures:
        stmts = list(walk(body))
        owned = {buffer for stmt in stmts if isinstance(stmt, Allocate) for buffer in stmt.buffers}
        used = free_vars([*all_exprs(body), *[extent for buffer in owned for extent in buffer.shape]])
        groups: dict[object, list[Buffer]] = {}
        for buffer in buffers_used(body):
            if buffer not in owned:
                groups.setdefault(slots.get(buffer, buffer), []).append(buffer)
        externs = dict.fromkeys(stmt.function for stmt in stmts if isinstance(stmt, Call))
        scalars = ordered(used - {stmt.var for stmt in stmts if isinstance(stmt, For)})
        return Captures(scalars, list(groups.values()), list(externs))


@dataclass(frozen=True)
class Frame:
    """Where a function's buffers go: on the `stack` (with their sizes) or the `heap`, with `padding` bytes each side.

    `tiles` are the stack buffers small enough for registers. Each `Allocate` of one gets its own stack slot, so that
    accesses in tail code do not stop LLVM from promoting the fast path's copy to registers.
    """

    stack: dict[Buffer, int]
    tiles: frozenset[Buffer]
    heap: list[Buffer]
    padding: dict[Buffer, int]

    @staticmethod
    def of(body: Body, forks: bool) -> Frame:
        """If `forks`, the parallel loops of `body` are outlined, and their buffers are not part of this frame."""
        stmts = list(_own_statements(body, forks))
        buffers = Counter(buffer for stmt in stmts if isinstance(stmt, Allocate) for buffer in stmt.buffers)
        widest = max((Lanes.of(x).width for x in stmts if isinstance(x, For) and x.kind == "vectorize"), default=0)
        padding = {buffer: -(-widest * buffer.dtype.itemsize // CACHE_LINE) * CACHE_LINE for buffer in buffers}
        counts = {buffer: count for buffer in buffers if (count := index.as_int(buffer.size)) is not None}
        sizes = {
            buffer: max(count, 1) * buffer.dtype.itemsize + 2 * padding[buffer] for buffer, count in counts.items()
        }
        tiles = frozenset(buffer for buffer, count in counts.items() if count * buffer.dtype.itemsize <= _TILE_BYTES)
        stack, left = {}, _STACK_BUDGET
        for buffer in sorted(sizes, key=sizes.__getitem__):
            left -= -(-sizes[buffer] // CACHE_LINE) * CACHE_LINE * (buffers[buffer] if buffer in tiles else 1)
            if left >= 0:
                stack[buffer] = sizes[buffer]
        return Frame(stack, tiles.intersection(stack), [buffer for buffer in buffers if buffer not in stack], padding)

    def storage(self, b: Builder, buffer: Buffer, block: Value) -> BufferPointer:
        return BufferPointer(b.at(block, I8, self.padding[buffer]), padded=True, on_stack=buffer in self.stack)

    def trips_to_unroll(self, loop: For) -> int | None:
        """The maximum trip count of `loop` if it should be fully unrolled, or else None.

        That is a short innermost loop that indexes a tile: the tile stays in registers only if the loop is unrolled.
        """
        inner = [stmt for stmt in walk(loop.body) if isinstance(stmt, For | Allocate)] if self.tiles else None
        vectors = [stmt for stmt in inner or () if isinstance(stmt, For) and stmt.kind == "vectorize"]
        if inner is None or len(vectors) < len(inner):
            return None
        trips = Ranges().interval(loop.extent)[1]
        if not isinstance(loop.start, Const) or trips > _MAX_UNROLLED_TRIPS:
            return None
        nodes = list(postorder(all_exprs(loop.body)))
        moving = [x for x in nodes if isinstance(x, Load) and x.buffer in self.tiles and loop.var in x.indices[0].free]
        # A tile that is read by columns cannot stay in registers anyway.
        is_by_rows = all(constant_stride(x.indices[0], vector.var) in (0, 1) for x in moving for vector in vectors)
        return int(trips) if moving and is_by_rows and trips * len(nodes) <= _MAX_UNROLLED_NODES else None


def is_parallel_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind == "parallel" and index.as_int(stmt.extent) not in (0, 1)


def _own_statements(body: Body, forks: bool) -> Iterator[Stmt]:
    for stmt in body:
        if not (forks and is_parallel_loop(stmt)):
            yield stmt
            for inner in stmt.bodies:
                yield from _own_statements(inner, forks)


def size_in_bytes(values: Values, buffer: Buffer) -> Value:
    # An extent may be negative where the loops that would use the buffer are empty.
    size = I64(buffer.dtype.itemsize)
    for extent in buffer.shape:
        size = values.b.mul(size, values.of(index.maximum(extent, 0)))
    return size


def call_runtime(b: Builder, runtime: Value, field: int, result: object, *operands: Value) -> Value:
    return b.call_pointer(b.read(PTR, runtime, field), result, operands)


def allocate(b: Builder, runtime: Value, size: Value) -> Value:
    return call_runtime(b, runtime, pool.ALLOCATE, PTR, size)


def release(b: Builder, runtime: Value, pointer: Value) -> None:
    call_runtime(b, runtime, pool.RELEASE, VOID, pointer)
