"""Loads and stores: for each shape of vector access, the cheapest instructions that touch no other memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from llvmlite import ir

from cinnpy.backends.llvm.codegen import shuffles
from cinnpy.backends.llvm.codegen.builder import (
    CACHE_LINE,
    I1,
    I16,
    I32,
    I64,
    VOID,
    Builder,
    KnownMask,
    Type,
    Value,
    bytes_of,
    constant,
    constant_vector,
    mangled,
)
from cinnpy.backends.llvm.codegen.conversions import convert
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, DType


@dataclass(frozen=True)
class BufferPointer:
    """A buffer's address.

    A `padded` buffer is private to this thread, and has a whole vector of padding on each side.
    """

    pointer: Value
    padded: bool = False
    on_stack: bool = False


@dataclass(frozen=True)
class VectorAccess:
    """Lane `k` is `offsets[k] + k * stride + rest[k]` elements past `origin`."""

    storage: BufferPointer
    element: Type
    origin: Value
    offsets: tuple[int, ...]
    stride: Value | None = None
    rest: Value | None = None

    @property
    def width(self) -> int:
        return len(self.offsets)

    @property
    def kind(self) -> Type:
        return ir.VectorType(self.element, self.width)

    @property
    def is_fixed(self) -> bool:
        return self.stride is None and self.rest is None

    @property
    def is_contiguous(self) -> bool:
        """Whether the lanes are neighbours, in increasing or decreasing order."""
        run = tuple(range(min(self.offsets), min(self.offsets) + self.width))
        return self.is_fixed and self.offsets in (run, run[::-1])


def load(b: Builder, access: VectorAccess, mask: Value | None) -> Value:
    """Inactive lanes get 0. From padded storage they may get anything, and some lane must be active."""
    if mask is None or (isinstance(mask, KnownMask) and all(mask.lanes)):
        return _load_all(b, access)
    zeros = constant(access.kind, 0)
    if access.is_contiguous and access.storage.padded:
        # Stale floats on the heap may be subnormal, and slow to compute with.
        whole = _load_all(b, access)
        return whole if access.storage.on_stack else b.select(mask, whole, zeros)
    if isinstance(mask, KnownMask):
        return b.select(mask, _load_lanes(b, access, mask.lanes), zeros) if any(mask.lanes) else zeros
    if access.is_contiguous and _has_masked_moves(b, access):
        operands = [_lowest_address(b, access), I32(1), _reverse_if_descending(b, access, mask), zeros]
        return _reverse_if_descending(
            b, access, b.external(f"llvm.masked.load.{mangled(access.kind)}.p0", access.kind, operands)
        )

    def load_active() -> Value:
        result = b.spill(zeros, 0)
        _copy_active(b, access, mask, result, is_load=True)
        return b.read(access.kind, result)

    return b.choose(b.all(mask), lambda: _load_all(b, access), load_active, likely=True)


def store(b: Builder, access: VectorAccess, value: Value, mask: Value | None) -> None:
    """Stores the active lanes. At least one lane must be active."""
    if mask is None or (isinstance(mask, KnownMask) and all(mask.lanes)):
        _store_all(b, access, value)
    elif isinstance(mask, KnownMask):
        _store_lanes(b, access, value, mask.lanes)
    elif access.is_contiguous and access.storage.padded:
        _store_all(b, access, b.select(mask, value, b.freeze(_load_all(b, access))))
    elif access.is_contiguous and b.machine.has("avx512bw"):
        _store_active(b, access, value, mask)
    else:
        # Branch around AVX2's masked store when all lanes are active: it takes a dozen cycles on AMD.
        b.choose(b.all(mask), lambda: _store_all(b, access, value), lambda: _store_active(b, access, value, mask))


def add_atomically(b: Builder, address: Value, value: Value, dtype: DType) -> None:
    if not dtype.is_half:
        operation = "fadd" if dtype.is_float else "or" if dtype is BOOL else "add"
        b.atomic_rmw(operation, address, value, "monotonic")
        return
    attempt, done = b.append_basic_block(), b.append_basic_block()
    b.branch(attempt)
    b.position_at_end(attempt)
    old = b.load_atomic(address, "monotonic", 2, typ=I16)
    total = b.fadd(convert(b, old, dtype, FLOAT32), convert(b, value, dtype, FLOAT32))
    exchange = b.cmpxchg(address, old, convert(b, total, FLOAT32, dtype), "monotonic")
    b.cbranch(b.extract_value(exchange, 1), done, attempt)
    b.position_at_end(done)


def add_lanes_atomically(b: Builder, access: VectorAccess, value: Value, mask: Value | None, dtype: DType) -> None:
    copy = b.spill(value, 0)
    with _each_address(b, access, mask) as (lane, address):
        add_atomically(b, address, b.read(access.element, copy, lane), dtype)


def prefetch(b: Builder, address: Value, is_far: bool = False) -> None:
    # For reading, into the data cache: every level, or all but the first.
    b.external("llvm.prefetch.p0", VOID, [address, I32(0), I32(3 - is_far), I32(1)])


def prefetch_lanes(b: Builder, access: VectorAccess) -> None:
    per_line = CACHE_LINE // bytes_of(access.element)
    lines = {(offset - min(access.offsets)) // per_line: lane for lane, offset in [*enumerate(access.offsets)][::-1]}
    for lane in sorted(lines.values()) if access.is_fixed else range(access.width):
        prefetch(b, _address(b, access, lane))


def _has_masked_moves(b: Builder, access: VectorAccess) -> bool:
    return b.machine.has("avx" if bytes_of(access.element) >= 4 else "avx512bw")


def _lowest_address(b: Builder, access: VectorAccess) -> Value:
    return b.at(access.origin, access.element, min(access.offsets))


def _reverse_if_descending(b: Builder, access: VectorAccess, vector: Value) -> Value:
    """Converts between the lane order of a contiguous access and memory order."""
    return vector if access.offsets[0] <= access.offsets[-1] else b.shuffle(vector, range(access.width)[::-1])


def _address(b: Builder, access: VectorAccess, lane: int) -> Value:
    address = access.origin
    if access.stride is not None:
        address = b.at(address, access.element, b.mul(access.stride, I64(lane)))
    if access.rest is not None:
        address = b.at(address, access.element, b.lane(access.rest, lane))
    return b.at(address, access.element, access.offsets[lane])


@contextmanager
def _each_address(b: Builder, access: VectorAccess, mask: Value | None) -> Iterator[tuple[Value, Value]]:
    """A loop over the active lanes, where LLVM's masked gathers and scatters would expand to a branch for each."""
    first, step = access.offsets[0], access.offsets[1] - access.offsets[0]
    stride, table = constant(I64, step), access.rest
    if any(offset != first + step * lane for lane, offset in enumerate(access.offsets)):
        offsets = constant_vector(I64, access.offsets)
        first, stride, table = 0, I64(0), offsets if table is None else b.add(table, offsets)
    stride = stride if access.stride is None else b.add(stride, access.stride)
    copy = None if table is None else b.spill(table, 1)
    with b.each_lane(access.width, mask) as lane:
        position = b.add(b.mul(lane, stride), constant(I64, first))
        position = position if copy is None else b.add(position, b.read(I64, copy, lane))
        yield lane, b.at(access.origin, access.element, position)


def _piece_size(access: VectorAccess) -> int:
    """The lanes per load or store.

    LLVM promotes a stack buffer to registers only if its vectors have power-of-two lengths, so 24 lanes are accessed as
    3 pieces of 8.
    """
    power = access.width & -access.width
    return power if access.storage.on_stack and power * bytes_of(access.element) >= 16 else access.width


def _load_all(b: Builder, access: VectorAccess) -> Value:
    if access.is_contiguous:
        lowest, size = _lowest_address(b, access), _piece_size(access)
        piece = ir.VectorType(access.element, size)
        return _reverse_if_descending(
            b, access, b.concatenate([b.read(piece, lowest, k) for k in range(0, access.width, size)])
        )
    return _load_lanes(b, access, [True] * access.width)


def _load_lanes(b: Builder, access: VectorAccess, active: Sequence[bool]) -> Value:
    if access.is_fixed:
        return shuffles.load(b, access.element, access.origin, _offsets(access, active))
    # Scalar loads beat the gather instructions on AMD, and on Intel since a security mitigation slowed those.
    zero = constant(access.element, 0)
    return b.pack([b.read(access.element, _address(b, access, k)) if x else zero for k, x in enumerate(active)])


def _store_lanes(b: Builder, access: VectorAccess, value: Value, active: Sequence[bool]) -> None:
    if access.is_fixed:
        shuffles.store(b, access.origin, _offsets(access, active), value)
        return
    for lane in (lane for lane, is_active in enumerate(active) if is_active):
        b.write(b.lane(value, lane), _address(b, access, lane))


def _offsets(access: VectorAccess, active: Sequence[bool]) -> list[int | None]:
    return [offset if is_active else None for offset, is_active in zip(access.offsets, active, strict=True)]


def _store_all(b: Builder, access: VectorAccess, value: Value) -> None:
    if access.is_contiguous:
        lowest, size, ordered = (
            _lowest_address(b, access),
            _piece_size(access),
            _reverse_if_descending(b, access, value),
        )
        for k in range(0, access.width, size):
            b.write(ordered if size == access.width else b.shuffle(ordered, range(k, k + size)), lowest, k)
        return
    _store_lanes(b, access, value, [True] * access.width)


def _store_active(b: Builder, access: VectorAccess, value: Value, mask: Value) -> None:
    if access.is_contiguous and _has_masked_moves(b, access):
        alignment = I32(bytes_of(access.element))
        operands = [
            _reverse_if_descending(b, access, value),
            _lowest_address(b, access),
            alignment,
            _reverse_if_descending(b, access, mask),
        ]
        b.external(f"llvm.masked.store.{mangled(access.kind)}.p0", VOID, operands)
        return
    _copy_active(b, access, mask, b.spill(value, 0), is_load=False)


def _copy_active(b: Builder, access: VectorAccess, mask: Value, spilled: Value, is_load: bool) -> None:
    """Copies the active lanes between memory and a vector on the stack."""
    element = access.element
    if access.is_contiguous and access.offsets[0] < access.offsets[-1] and bytes_of(element) < 4:
        with b.each_run(mask) as (first, count):
            ends = [b.at(pointer, element, first) for pointer in (spilled, _lowest_address(b, access))]
            size = b.mul(count, I64(bytes_of(element)))
            b.external("llvm.memcpy.p0.p0.i64", VOID, [*ends[:: 1 if is_load else -1], size, I1(0)])
        return
    with _each_address(b, access, mask) as (lane, address):
        target, source = [b.at(spilled, element, lane), address][:: 1 if is_load else -1]
        b.write(b.read(element, source), target)
