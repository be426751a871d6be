"""Statements as LLVM code, within one function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cinnpy.backends.llvm.codegen import memory
from cinnpy.backends.llvm.codegen.builder import I1, I8, I32, I64, PTR, VOID, Value, constant_vector, mangled, width_of
from cinnpy.backends.llvm.codegen.conversions import to_memory
from cinnpy.backends.llvm.codegen.frames import Frame, is_shared_out
from cinnpy.backends.llvm.codegen.lanes import Lanes
from cinnpy.backends.llvm.codegen.transpose import read_tiles
from cinnpy.backends.llvm.codegen.unread_lanes import with_unread_lanes
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.ir.expr import Buffer, Load, index
from cinnpy.ir.expr.paths import reach
from cinnpy.ir.nodes.stmt import Allocate, Body, Call, Check, ExternFunction, For, If, Prefetch, Stmt, Store, walk


@dataclass(frozen=True, eq=False)
class Mark(Stmt):
    """For the profiler: stores `stage` in this thread's word, which the function at `finder` finds in `table`."""

    stage: int
    finder: int
    table: int


class Statements:
    """`status` points to the function's result. `share_out` emits a parallel loop, or is None inside of one."""

    def __init__(
        self,
        values: Values,
        externs: Mapping[ExternFunction, Value],
        status: Value,
        frame: Frame,
        stack: dict[Buffer, Value],
        share_out: Callable[[For], None] | None,
    ) -> None:
        self.b = values.b
        self.values = values
        self.externs = externs
        self.status = status
        self.frame = frame
        self.stack = stack
        self.share_out = share_out
        self._unmasked: set[Buffer] = set()
        self._stage_word: Value | None = None

    def emit(self, body: Body) -> None:
        tiles = read_tiles(self.values, body)
        for stmt in body:
            self.values.forget_memory()
            if isinstance(stmt, For) and stmt.kind == "vectorize":
                self._vector_loop(stmt, tiles.get(stmt, {}))
            else:
                self._statement(stmt)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case For() if self.share_out is not None and is_shared_out(stmt):
                self.share_out(stmt)
            case For() if self.values.width(*stmt.exprs) is not None:
                self._ragged_loop(stmt)
            case For() if (trips := self.frame.trips_to_unroll(stmt)) is not None:
                self._unrolled_loop(stmt, trips)
            case For():
                start, stop = self.values.of(stmt.start), self.values.of(stmt.stop)
                with self.b.loop(start, stop, index.as_int(stmt.extent)) as counter:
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
            case Prefetch(place) if self.values.width(*place.indices) is None:
                memory.prefetch(self.b, self.values.address(place.buffer, place.indices[0]))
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

    def _vector_loop(self, loop: For, loaded: Mapping[Load, Value]) -> None:
        assert self.values.lanes is None, "vectorized loops do not nest"
        whole = Lanes.of(loop)
        if whole.width == 1:
            self.iteration(loop, I64(whole.values.start))
            return
        # LLVM takes a vector of 12 or 24 apart into scalars wherever it outlives a branch. Around an inner loop,
        # though, the pieces are what hides each other's latency.
        splits = whole.width % 4 == 0 and not loaded and not any(isinstance(stmt, For) for stmt in walk(loop.body))
        for lanes in whole.in_powers_of_two() if splits or not whole.width else [whole]:
            with self.values.scope():
                for load, value in loaded.items():
                    self.values.bind(load, value)
                self.iteration(loop, constant_vector(I64, lanes.values), lanes)

    def _unrolled_loop(self, loop: For, trips: int) -> None:
        stop = self.values.of(loop.stop)
        for trip in range(trips):
            counter = self.values.of(loop.start + trip)
            with self.b.when(self.b.icmp_signed("<", counter, stop)):
                self.iteration(loop, counter)

    def _ragged_loop(self, loop: For) -> None:
        """A serial loop whose bounds differ by lane goes on until the last lane is done."""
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
        # Each lane adds, even if they all add the same to the same element.
        width = values.lanes.width if stmt.atomic and values.lanes is not None else values.width(*stmt.exprs)
        values.wanted = {node for node, when in reach([stmt.value]).items() if when.always}
        value = to_memory(b, values.of(stmt.value, width), place.dtype)
        values.wanted = ()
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
        # The markers tell LLVM that nothing need be stored at the end, and which slots can share memory.
        slots = [self.stack[buffer] for buffer in stmt.buffers if buffer in self.stack]
        for slot in slots:
            b.external("llvm.lifetime.start.p0", VOID, [slot])
        if tiles and any(isinstance(inner, If) for inner in walk(stmt.body)):
            # What a guard leaves unwritten would be carried from the last iteration, in registers, round all the loops.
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
        # Volatile, or LLVM would drop each store that another follows. llvmlite has no way to ask for that.
        word = self._stage_word.get_reference()
        b.block.instructions.append(f"store volatile i32 {mark.stage}, ptr {word}")
        b.position_at_end(b.block)

    def _call_extern(self, stmt: Call) -> None:
        given = (*stmt.inputs, stmt.output)
        operands = [self.values.storage[x].pointer if isinstance(x, Buffer) else self.values.of(x) for x in given]
        # The caller extends a narrow argument in a register. It keeps its type, as macOS packs those on the stack.
        narrow = {k: x.dtype for k, x in enumerate(given) if not isinstance(x, Buffer) and x.dtype.bits < 32}
        extensions = {k: "signext" if dtype.kind == "i" else "zeroext" for k, dtype in narrow.items()}
        self.b.call_pointer(self.externs[stmt.function], VOID, operands, extensions)
