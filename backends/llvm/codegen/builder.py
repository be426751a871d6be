"""llvmlite's builder, with the constants, intrinsics and control flow that scalar and vector code share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from cinnpy.backends.llvm.codegen.lines import LineTable, key_of
from cinnpy.backends.llvm.machine import Machine
from cinnpy.ir.expr.dtypes import BOOL, DType
from cinnpy.ir.nodes.stmt import Stmt

Value = Any
Type = Any

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
PTR, VOID = ir.PointerType(), ir.VoidType()
NULL = ir.Constant(PTR, None)
CACHE_LINE = 64

_UNROLLABLE_TRIPS = 16
_LONG_BLOCK = 1000  # instructions


class Literal(ir.Value):  # type: ignore[misc]
    """A constant kept as IR text, because llvmlite's constants create a Python object for each vector lane."""

    def __init__(self, kind: Type, text: str) -> None:
        self.type, self._text = kind, text

    def get_reference(self) -> str:
        return self._text


class KnownMask(Literal):
    """A mask whose lanes are known at compile time, as in the tail of a loop of constant extent."""

    def __init__(self, lanes: Sequence[bool]) -> None:
        super().__init__(ir.VectorType(I1, len(lanes)), f"<{', '.join(f'i1 {int(x)}' for x in lanes)}>")
        self.lanes = tuple(lanes)


def register_type(dtype: DType) -> Type:
    """The LLVM type of a value in a register. Half-precision floats are held as their integer bits."""
    if dtype.is_float and not dtype.is_half:
        return F32 if dtype.bits == 32 else F64
    return I1 if dtype is BOOL else ir.IntType(dtype.bits)


def memory_type(dtype: DType) -> Type:
    return I8 if dtype is BOOL else register_type(dtype)


def width_of(value: Value) -> int | None:
    return value.type.count if isinstance(value.type, ir.VectorType) else None


def element_of(kind: Type) -> Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def bytes_of(kind: Type) -> int:
    if isinstance(kind, ir.VectorType):
        return int(kind.count) * bytes_of(kind.element)
    return int(kind.width) // 8 if isinstance(kind, ir.IntType) else 4 if kind == F32 else 8


def shaped(element: Type, like: Value) -> Type:
    """`element`, or a vector of it if `like` is one."""
    width = width_of(like)
    return element if width is None else ir.VectorType(element, width)


def constant(kind: Type, number: float) -> Value:
    """`number` in every lane."""
    if isinstance(kind, ir.VectorType):
        return Literal(kind, f"splat ({constant(kind.element, number)})")
    if isinstance(kind, ir.IntType):
        half = 1 << kind.width - 1
        return ir.Constant(kind, (int(number) + half) % (2 * half) - half)
    return ir.Constant(kind, float(number))


def constant_vector(element: Type, numbers: Sequence[int]) -> Value:
    name, half = str(element), 1 << element.width - 1
    lanes = ", ".join([f"{name} {(number + half) % (2 * half) - half}" for number in numbers])
    return Literal(ir.VectorType(element, len(numbers)), f"<{lanes}>")


def mangled(kind: Type) -> str:
    """A type as the name of an overloaded intrinsic spells it."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """Builds the body of one function. A mask is a vector of i1, or None when every lane is active."""

    def __init__(self, function: Any, machine: Machine, table: LineTable | None = None) -> None:
        self._allocas = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block())
        self._allocas.position_before(self._allocas.branch(self.block))
        self.machine = machine
        self._scratch: dict[tuple[int, int], Value] = {}
        self._table = table

    def attribute_to(self, stmt: Stmt, is_step: bool = False) -> None:
        """Gives the next instructions the line of `stmt`, if there is a line table."""
        if self._table is not None:
            self.debug_metadata = self._table.location(self.function, key_of(stmt, is_step))

    @contextmanager
    def _attributed(self, is_unlikely: bool) -> Iterator[None]:
        table, before = self._table, self.debug_metadata
        if table is not None and is_unlikely:
            self._table, self.debug_metadata = None, table.location(self.function, None)
        yield
        if is_unlikely:
            self._table, self.debug_metadata = table, before

    def stack(self, size: int, align: int = CACHE_LINE) -> Value:
        """Allocates `size` bytes in the function's stack frame."""
        pointer = self._allocas.alloca(ir.ArrayType(I8, size))
        pointer.type, pointer.align = PTR, align
        return pointer

    def spill(self, vector: Value, role: int) -> Value:
        """Stores `vector` in a stack slot, to be indexed by lane. The next spill with this `role` may overwrite it."""
        key = role, 1 << (bytes_of(vector.type) - 1).bit_length()
        if key not in self._scratch:
            self._scratch[key] = self.stack(key[1])
        self.write(vector, self._scratch[key])
        return self._scratch[key]

    def at(self, pointer: Value, element: Type, position: Value | int) -> Value:
        # Never `inbounds`: masked lanes and prefetches start from addresses outside their buffers.
        if isinstance(position, int):
            return self.at(pointer, element, constant(I64, position)) if position else pointer
        return self.gep(pointer, [position], source_etype=element)

    def read(self, kind: Type, pointer: Value, position: Value | int = 0) -> Value:
        # Inputs may be unaligned, as memory-mapped weights are. Alignment 1 selects the same instructions.
        return self.load(self.at(pointer, element_of(kind), position), typ=kind, align=1)

    def write(self, value: Value, pointer: Value, position: Value | int = 0) -> None:
        element = element_of(value.type)
        self.store(value, self.at(pointer, element, position), align=bytes_of(element))

    def external(self, name: str, result: Type, operands: Sequence[Value], attributes: Sequence[str] = ()) -> Value:
        """Calls a function or intrinsic by name."""
        function = self.module.globals.get(name)
        if function is None:
            function = ir.Function(self.module, ir.FunctionType(result, [x.type for x in operands]), name)
            for attribute in attributes:
                function.attributes.add(attribute)
        return self.call(function, operands)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Calls an intrinsic that is overloaded on the type of its first operand and returns that type."""
        kind = operands[0].type
        return self.external(f"llvm.{name}.{mangled(kind)}", kind, operands)

    def call_pointer(
        self, pointer: Value, result: Type, operands: Sequence[Value], attributes: dict[int, str] | None = None
    ) -> Value:
        callee = _Callee(pointer, ir.FunctionType(result, [x.type for x in operands]))
        return self.call(callee, operands, arg_attrs=attributes)

    def verbatim(self, instruction: str) -> None:
        """Appends an instruction that llvmlite has no way to make."""
        self.block.instructions.append(instruction)
        self.position_at_end(self.block)

    def freeze(self, value: Value) -> Value:
        frozen = ir.Instruction(self.block, value.type, "freeze", [value])
        self._insert(frozen)
        return frozen

    def compare(self, symbol: str, value: Value, number: float, signed: bool = True) -> Value:
        """An integer or ordered floating-point comparison with a constant."""
        if not isinstance(element_of(value.type), ir.IntType):
            return self.fcmp_ordered(symbol, value, constant(value.type, number))
        return (self.icmp_signed if signed else self.icmp_unsigned)(symbol, value, constant(value.type, number))

    def resize(self, value: Value, element: Type, signed: bool = False) -> Value:
        """Truncates or extends an integer to the type `element`."""
        if element.width < element_of(value.type).width:
            return self.trunc(value, shaped(element, value))
        return (self.sext if signed else self.zext)(value, shaped(element, value))

    def splat(self, value: Value, width: int | None) -> Value:
        """`value` as a vector, unless it is one already or `width` is None."""
        if width is None or width_of(value) is not None:
            return value
        if isinstance(value, ir.Constant):
            return Literal(ir.VectorType(value.type, width), f"splat ({value})")
        return self.shuffle(self.pack([value]), [0] * width)

    def pack(self, values: Sequence[Value]) -> Value:
        vector = Literal(ir.VectorType(values[0].type, len(values)), "poison")
        for lane, value in enumerate(values):
            vector = self.insert_element(vector, value, I32(lane))
        return vector

    def lane(self, vector: Value, lane: int) -> Value:
        return self.extract_element(vector, I32(lane))

    def shuffle(self, first: Value, picks: Sequence[int], second: Value | None = None) -> Value:
        kind = ir.VectorType(first.type.element, len(picks))
        operands = [first, first if second is None else second, constant_vector(I32, picks)]
        shuffled = _Shuffle(self.block, kind, "shufflevector", operands)
        self._insert(shuffled)
        return shuffled

    def concatenate(self, vectors: Sequence[Value]) -> Value:
        """Joins vectors of one type."""
        total = sum(vector.type.count for vector in vectors)
        while len(vectors) > 1:
            pairs = zip(vectors[::2], [*vectors[1::2], None], strict=False)
            vectors = [self.shuffle(a, range(2 * a.type.count), b) for a, b in pairs]
        return vectors[0] if vectors[0].type.count == total else self.shuffle(vectors[0], range(total))

    def not_(self, value: Value) -> Value:
        if isinstance(value, KnownMask):
            return KnownMask([not lane for lane in value.lanes])
        return self.xor(value, constant(value.type, -1))

    def both(self, mask: Value | None, condition: Value) -> Value:
        if isinstance(mask, KnownMask) and isinstance(condition, KnownMask):
            return KnownMask([a and b for a, b in zip(mask.lanes, condition.lanes, strict=True)])
        # Unlike `and`, a select does not pass on poison from an inactive lane.
        return condition if mask is None else self.select(mask, condition, constant(mask.type, 0))

    def any(self, mask: Value) -> Value:
        return mask if width_of(mask) is None else self.compare("!=", self._bits(mask), 0)

    def all(self, mask: Value) -> Value:
        return self.compare("==", self._bits(mask), -1)

    def _bits(self, mask: Value) -> Value:
        return self.bitcast(mask, ir.IntType(mask.type.count))

    def choose(
        self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value], likely: bool | None = None
    ) -> Value:
        """Emits an if/else. Returns a phi of the two sides' values, or None if they have none."""
        sides, join = [self.append_basic_block(), self.append_basic_block()], self.append_basic_block()
        branch = self.cbranch(condition, *sides)
        if likely is not None:
            branch.set_weights([99, 1] if likely else [1, 99])
        results = []
        for block, side in zip(sides, (then, otherwise), strict=True):
            self.position_at_end(block)
            with self._attributed(is_unlikely=likely == (block is sides[1])):
                results.append((side(), self.block))
            self.branch(join)
        self.position_at_end(join)
        if results[0][0] is None:
            return None
        merged = self.phi(results[0][0].type)
        for result, block in results:
            merged.add_incoming(result, block)
        return merged

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        # Not llvmlite's `if_then`: it derives block names from the current block's, so the names keep growing.
        body, after = self.append_basic_block(), self.append_basic_block()
        branch = self.cbranch(condition, body, after)
        if likely is not None:
            branch.set_weights([99, 1] if likely else [1, 99])
        self.position_at_end(body)
        with self._attributed(is_unlikely=likely is False):
            yield
        if not self.block.is_terminated:
            self.branch(after)
        self.position_at_end(after)

    @contextmanager
    def loop(self, start: Value, stop: Value, trips: int | None = None) -> Iterator[Value]:
        """A loop from `start` up to `stop`. LLVM may unroll it only if its trip count `trips` is known and small."""
        with self.when(self.icmp_signed("<", start, stop)):
            counter = self._begin_loop(start)
            yield counter
            following = self.add(counter, I64(1), flags=["nsw"])
            unrollable = trips is not None and trips <= _UNROLLABLE_TRIPS
            self._end_loop(counter, following, self.icmp_signed("<", following, stop), unrollable)

    @contextmanager
    def each_lane(self, width: int, mask: Value | None) -> Iterator[Value]:
        """A loop over the indices of the active lanes, in increasing order."""
        if mask is None:
            with self.loop(I64(0), I64(width)) as lane:
                yield lane
            return
        with self._until_cleared(mask, lambda left: self.sub(left, constant(left.type, 1))) as left:
            yield self._lowest_bit(left)

    @contextmanager
    def each_run(self, mask: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over the runs of adjacent active lanes, which gives the first lane and the length of each."""

        def carried(left: Value) -> Value:
            return self.add(left, self.and_(left, self.neg(left)))

        with self._until_cleared(mask, carried) as left:
            first = self._lowest_bit(left)
            yield first, self.sub(self._lowest_bit(carried(left)), first)

    @contextmanager
    def _until_cleared(self, mask: Value, keep: Callable[[Value], Value]) -> Iterator[Value]:
        """A loop over the mask's bits, of which each iteration clears those that are not in `keep(bits)`."""
        active = self.resize(self._bits(mask), ir.IntType(-(-mask.type.count // 64) * 64))
        with self.when(self.compare("!=", active, 0)):
            left = self._begin_loop(active)
            yield left
            rest = self.and_(left, keep(left))
            self._end_loop(left, rest, self.compare("!=", rest, 0), unrollable=False)

    def _lowest_bit(self, bits: Value) -> Value:
        return self.resize(self.intrinsic("cttz", bits, I1(0)), I64)

    def _begin_loop(self, first: Value) -> Value:
        before, head = self.block, self.append_basic_block()
        self.branch(head)
        self.position_at_end(head)
        state = self.phi(first.type)
        state.add_incoming(first, before)
        return state

    def _end_loop(self, state: Value, following: Value, again: Value, unrollable: bool) -> None:
        if len(self.block.instructions) > _LONG_BLOCK:
            # LLVM compares every two accesses of a loop, to forward stores to loads, unless it has a call like this.
            self.verbatim('call void asm sideeffect "", ""() nounwind willreturn memory(inaccessiblemem: readwrite)')
        state.add_incoming(following, self.block)
        after = self.append_basic_block()
        latch = self.cbranch(again, state.parent, after)
        if not unrollable:
            hint = self.module.add_metadata(["llvm.loop.unroll.disable"])
            identity = ir.MDValue(self.module, [], name=str(len(self.module.metadata)))
            identity.operands = (identity, hint)
            latch.set_metadata("llvm.loop", identity)
        self.position_at_end(after)


class _Callee:
    """A function pointer with its signature, which llvmlite cannot read off an opaque pointer."""

    def __init__(self, pointer: Value, signature: Type) -> None:
        self.type, self.function_type, self.get_reference = PTR, signature, pointer.get_reference


class _Shuffle(ir.Instruction):  # type: ignore[misc]
    """llvmlite's own shuffle makes and checks an object for each lane, which is slow for wide vectors."""

    def descr(self, out: list[str]) -> None:
        out.append(f"shufflevector {', '.join(f'{x.type} {x.get_reference()}' for x in self.operands)}")
        out.append(f"{self._stringify_metadata(leading_comma=True)}\n")
