"""Statements as LLVM code, within one function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from cinnpy.backends.llvm.codegen import memory
from cinnpy.backends.llvm.codegen.builder import I1, I8, I32, I64, PTR, VOID, Value, constant_vector, mangled, width_of
from cinnpy.backends.llvm.codegen.conversions import to_memory
from cinnpy.backends.llvm.codegen.frames import Frame, is_parallel_loop
from cinnpy.backends.llvm.codegen.instructions import emit_issue
from cinnpy.backends.llvm.codegen.lanes import Lanes
from cinnpy.backends.llvm.codegen.tile_registers import TileRegisters, is_on_tiles
from cinnpy.backends.llvm.codegen.transpose import Transposer
from cinnpy.backends.llvm.codegen.unread_lanes import with_unread_lanes
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.ir.analysis.accesses import constant_stride
from cinnpy.ir.expr import Buffer, Load, index
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.walk import substitute
from cinnpy.ir.nodes.stmt import (
    Allocate,
    Body,
    Call,
    Check,
    ExternFunction,
    For,
    If,
    Issue,
    Prefetch,
    Stmt,
    Store,
    walk,
)


@dataclass(frozen=True, eq=False)
class Mark(Stmt):
    """A profiler marker: stores `stage` in this thread's word of `table`. The function at `finder` finds that word."""

    stage: int
    finder: int
    table: int


class Statements:
    """Emits statements. `status` points to the function's result.

    `emit_parallel` emits a parallel loop. It is None inside one, where further parallel loops run serially.
    """

    def __init__(
        self,
        values: Values,
        externs: Mapping[ExternFunction, Value],
        status: Value,
        frame: Frame,
        stack: dict[Buffer, Value],
        emit_parallel: Callable[[For], None] | None,
    ) -> None:
        self.b = values.b
        self.values = values
        self.externs = externs
        self.status = status
        self.frame = frame
        self.stack = stack
        self.emit_parallel = emit_parallel
        self._unmasked: set[Buffer] = set()
        self._write_later: Callable[[Store, Value], bool] | None = None  # in a vectorized loop
        self._stage_word: Value | None = None
        self._tiles = TileRegisters(values, self.emit)

    def emit(self, body: Body) -> None:
        if any(map(is_on_tiles, body)):
            self._tiles.emit(body)
            return
        body = tuple(piece for stmt in body for piece in _in_powers_of_two(stmt))
        transposer = Transposer(self.values, body)
        for stmt in body:
            self.values.invalidate_loads()
            self.b.attribute_to(stmt)
            if isinstance(stmt, For) and stmt.kind == "vectorize":
                self._write_later = partial(transposer.holds, stmt)
                self._vector_loop(stmt, transposer.loaded(stmt))
                self._write_later = None
            else:
                self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case For() if self.emit_parallel is not None and is_parallel_loop(stmt):
                self.emit_parallel(stmt)
            case For() if self.values.width(*stmt.exprs) is not None:
                self._ragged_loop(stmt)
            case For() if self.values.lanes is None and (source := _copied(stmt)) is not None:
                self._copy(stmt, source)
            case For() if (trips := self.frame.trips_to_unroll(stmt)) is not None:
                self._unrolled_loop(stmt, trips)
            case For():
                start, stop = self.values.of(stmt.start), self.values.of(stmt.stop)
                with self._tiles.around(stmt), self.b.loop(start, stop, index.as_int(stmt.extent)) as counter:
                    self.iteration(stmt, counter)
            case If():
                self._if(stmt)
            case Store():
                self._store(stmt)
            case Allocate():
                self._allocate(stmt)
            case Check():
                self._check(stmt)
            case Call():
                self._call_extern(stmt)
            case Issue():
                emit_issue(self.values, stmt)
            case Prefetch(place) if self.values.width(*place.indices) is None:
                memory.prefetch(self.b, self.values.address(place.buffer, place.indices[0]), stmt.is_far)
            case Prefetch(place):
                self.values.access(place, lambda access: memory.prefetch_lanes(self.b, access))
            case Mark():
                self._mark(stmt)
            case _:
                raise AssertionError(f"a {type(stmt).__name__} is left in a program for the CPU")

    def iteration(self, loop: For, counter: Value, lanes: Lanes | None = None, mask: Value | None = None) -> None:
        with self.values.scope(lanes, mask):
            self.values.bind(loop.var, counter)
            self.emit(loop.body)
        self.b.attribute_to(loop, is_step=loop.kind != "vectorize")

    def _vector_loop(self, loop: For, loaded: Mapping[Load, Value]) -> None:
        assert self.values.lanes is None, "vectorized loops do not nest"
        lanes = Lanes.of(loop)
        with self.values.scope():
            for load, value in loaded.items():
                self.values.bind(load, value)
            if lanes.width == 1:
                self.iteration(loop, I64(lanes.values.start))
            else:
                self.iteration(loop, constant_vector(I64, lanes.values), lanes)

    def _copy(self, loop: For, source: Load) -> None:
        """One call does as well as a loop, and takes LLVM less time, which counts in a concatenation of hundreds."""
        (store,), values = loop.body, self.values
        assert isinstance(store, Store)
        ends = [
            values.address(x.buffer, substitute(x.indices[0], {loop.var: loop.start})) for x in (store.place, source)
        ]
        size = values.of(index.maximum(loop.extent, 0) * source.dtype.itemsize)
        self.b.external("llvm.memcpy.p0.p0.i64", VOID, [*ends, size, I1(0)])

    def _unrolled_loop(self, loop: For, trips: int) -> None:
        stop = self.values.of(loop.stop)
        for trip in range(trips):
            counter = self.values.of(loop.start + trip)
            with self.b.when(self.b.icmp_signed("<", counter, stop)):
                self.iteration(loop, counter)

    def _ragged_loop(self, loop: For) -> None:
        """Emits a serial loop whose bounds differ by lane. It runs, masked, until the last lane is done."""
        b, values, lanes = self.b, self.values, self.values.lanes
        assert lanes is not None
        start = values.of(loop.start)
        trips = b.sub(values.of(loop.stop, lanes.width), b.splat(start, lanes.width))
        if values.mask is not None:
            trips = b.select(values.mask, trips, b.splat(I64(0), lanes.width))
        with b.loop(I64(0), b.external(f"llvm.vector.reduce.smax.{mangled(trips.type)}", I64, [trips])) as trip:
            active = b.icmp_signed("<", b.splat(trip, lanes.width), trips)
            inner = lanes if width_of(start) is None else lanes.including(loop.var)
            self.iteration(loop, b.add(start, b.splat(trip, width_of(start))), inner, active)

    def _if(self, stmt: If) -> None:
        condition = self.values.of(stmt.condition)
        if width_of(condition) is None:
            self.values.under(condition, lambda: self.emit(stmt.then), lambda: self.emit(stmt.otherwise))
            return
        if stmt.then:
            self.values.under(condition, lambda: self.emit(stmt.then), lambda: None)
        if stmt.otherwise:
            self.values.under(self.b.not_(condition), lambda: self.emit(stmt.otherwise), lambda: None)

    def _store(self, stmt: Store) -> None:
        b, values, place = self.b, self.values, stmt.place
        assert place.mask is None, "a store is guarded by an If"
        # An atomic add is done for every lane, even if the value and the address are the same in all of them.
        width = values.lanes.width if stmt.atomic and values.lanes is not None else values.width(*stmt.exprs)
        value = to_memory(b, values.to_store(stmt.value, width), place.dtype)
        if self._write_later is not None and self._write_later(stmt, value):
            return
        if width is None and stmt.atomic:
            memory.add_atomically(b, values.address(place.buffer, place.indices[0]), value, place.dtype)
        elif width is None:
            b.write(value, values.address(place.buffer, place.indices[0]))
        elif stmt.atomic:
            values.access(place, lambda at: memory.add_lanes_atomically(b, at, value, values.mask, place.dtype))
        else:
            mask = None if place.buffer in self._unmasked else values.mask
            values.access(place, lambda at: memory.store(b, at, value, mask))

    def _allocate(self, stmt: Allocate) -> None:
        b, tiles = self.b, [buffer for buffer in stmt.buffers if buffer in self.frame.tiles]
        for buffer in tiles:
            self.stack[buffer] = b.stack(self.frame.stack[buffer])
            self.values.storage[buffer] = self.frame.storage(b, buffer, self.stack[buffer])
        # Lifetime markers let LLVM drop the final stores and overlap stack slots.
        slots = [self.stack[buffer] for buffer in stmt.buffers if buffer in self.stack]
        for slot in slots:
            b.external("llvm.lifetime.start.p0", VOID, [slot])
        if tiles and any(isinstance(inner, If) for inner in walk(stmt.body)):
            # Zero the tiles. Otherwise elements that a guard leaves unwritten would keep their values from the previous
            # iteration, and stay live in registers across all the enclosing loops.
            for buffer in tiles:
                size = I64(self.frame.stack[buffer] - 2 * self.frame.padding[buffer])
                b.external("llvm.memset.p0.i64", VOID, [self.values.storage[buffer].pointer, I8(0), size, I1(0)])
        self._unmasked |= with_unread_lanes(stmt)
        self.emit(stmt.body)
        self._unmasked -= set(stmt.buffers)
        for slot in slots:
            b.external("llvm.lifetime.end.p0", VOID, [slot])

    def _check(self, stmt: Check) -> None:
        b, failed = self.b, self.values.of(stmt.failed)
        with b.when(failed if width_of(failed) is None else b.any(b.both(self.values.mask, failed)), likely=False):
            earlier = b.read(I32, self.status)
            b.write(b.select(b.compare("==", earlier, 0), I32(stmt.code), earlier), self.status)

    def _mark(self, mark: Mark) -> None:
        b = self.b
        if self._stage_word is None:
            with b.goto_entry_block():
                finder, table = (b.inttoptr(I64(address), PTR) for address in (mark.finder, mark.table))
                self._stage_word = b.call_pointer(finder, PTR, [table])
        # Volatile, or LLVM would remove these as dead stores.
        b.verbatim(f"store volatile i32 {mark.stage}, ptr {self._stage_word.get_reference()}")

    def _call_extern(self, stmt: Call) -> None:
        given = (*stmt.inputs, stmt.output)
        operands = [self.values.storage[x].pointer if isinstance(x, Buffer) else self.values.of(x) for x in given]
        # The ABI has the caller extend narrow register arguments. Do it by attribute and keep the narrow type, because
        # macOS packs narrow arguments on the stack.
        narrow = {k: x.dtype for k, x in enumerate(given) if not isinstance(x, Buffer) and x.dtype.bits < 32}
        extensions = {k: "signext" if dtype.kind == "i" else "zeroext" for k, dtype in narrow.items()}
        self.b.call_pointer(self.externs[stmt.function], VOID, operands, extensions)


def _in_powers_of_two(loop: Stmt) -> Iterator[Stmt]:
    """Splits a vectorized loop, since LLVM scalarizes a vector of 12 or 24 lanes that is live across a branch.

    Pieces at the end with no active lane are dropped. One round an inner loop stays whole: its registers must be
    interleaved to hide each other's latency.
    """
    if not (isinstance(loop, For) and loop.kind == "vectorize"):
        yield loop
        return
    lanes, is_nest = Lanes.of(loop), any(isinstance(stmt, For) for stmt in walk(loop.body))
    left, active = lanes.values, lanes.guarded(loop.body)[0]
    while needed := max((k + 1 for k, is_active in enumerate(active) if is_active), default=0):
        size = len(left) if is_nest else min(1 << len(left).bit_length() - 1, 1 << max(needed - 1, 1).bit_length())
        yield replace(loop, start=index.of(left.start), stop=index.of(left.start + size))
        left, active = left[size:], active[size:]


def _copied(loop: For) -> Load | None:
    """The source of a loop that only copies adjacent elements to another buffer."""
    match loop.body:
        case (Store(place, Load(mask=None) as source, False),) if source.buffer is not place.buffer:
            positions = place.indices[0], source.indices[0]
            is_adjacent = all(constant_stride(x, loop.var) == 1 and not x.has_load for x in positions)
            return source if is_adjacent and source.dtype is not BOOL else None  # a bool is stored as 0 or 1
    return None
