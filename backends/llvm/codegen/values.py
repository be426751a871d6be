"""Expressions as LLVM values. In a vectorized loop, those that depend on the lane are vectors and the rest scalars."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np
from llvmlite import ir

from cinnpy.backends.llvm.codegen import arithmetic, conversions, division, memory
from cinnpy.backends.llvm.codegen.builder import (
    I64,
    Builder,
    KnownMask,
    Value,
    constant,
    constant_vector,
    memory_type,
    register_type,
    width_of,
)
from cinnpy.backends.llvm.codegen.lanes import Lanes
from cinnpy.backends.llvm.codegen.memory import BufferPointer, VectorAccess
from cinnpy.backends.llvm.codegen.ordering import Region, is_libm_call, plan
from cinnpy.ir.expr import (
    TRUE,
    ZERO,
    Buffer,
    Cast,
    Const,
    Expr,
    IndexOp,
    Load,
    NonNegative,
    Op,
    Select,
    Sum,
    Var,
    index,
)
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.operators import to_numpy
from cinnpy.ir.expr.walk import postorder
from cinnpy.ir.nodes.stmt import Body, buffers_written


class Values:
    """Emits expressions at the builder's position, and reuses the value of a node while it is valid (CSE).

    `mask` holds the lanes that are active at that position. Masked code runs only if at least one lane is active.
    """

    def __init__(self, b: Builder, storage: dict[Buffer, BufferPointer], body: Body = ()) -> None:
        self.b = b
        self.storage = storage
        self._freezes = True
        self._written = self.written_by(body)
        self.parameters: set[Var] = set()
        self.lanes: Lanes | None = None
        self.mask: Value | None = None
        self._cache: dict[Expr, Value] = {}
        self._mutable_cache: dict[Expr, Value] = {}  # values that depend on memory that this function writes

    def written_by(self, body: Body) -> set[Buffer]:
        """The buffers that `body` may write, and the buffers that alias them."""
        written = set(buffers_written(body))
        changed = {id(self.storage[buffer]) for buffer in written if buffer in self.storage}
        return written | {buffer for buffer, storage in self.storage.items() if id(storage) in changed}

    def bind(self, node: Expr, value: Value) -> None:
        self._cache[node] = value

    def invalidate_loads(self) -> None:
        self._mutable_cache.clear()

    @contextmanager
    def scope(self, lanes: Lanes | None = None, mask: Value | None = None) -> Iterator[None]:
        """A scope whose cached values are dropped on exit: a branch, a loop body, or a different set of lanes."""
        outer = self.lanes, self.mask
        marks = [(known, len(known)) for known in (self._cache, self._mutable_cache)]
        self.lanes, self.mask = lanes or self.lanes, self.mask if mask is None else mask
        yield
        self.lanes, self.mask = outer
        for known, mark in marks:
            while len(known) > mark:
                known.popitem()

    def under(
        self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value], likely: bool | None = None
    ) -> Value:
        """Runs `then` for the active lanes where `condition` holds, or `otherwise` if there are none."""
        mask = None if width_of(condition) is None else self.b.both(self.mask, condition)
        if isinstance(mask, KnownMask):
            return self._scoped(then, mask)() if any(mask.lanes) else self._scoped(otherwise)()
        taken = condition if mask is None else self.b.any(mask)
        return self.b.choose(taken, self._scoped(then, mask), self._scoped(otherwise), likely)

    def _scoped(self, emit: Callable[[], Value], mask: Value | None = None) -> Callable[[], Value]:
        def side() -> Value:
            with self.scope(mask=mask):
                return emit()

        return side

    def width(self, *nodes: Expr) -> int | None:
        """The number of lanes, if any of `nodes` depends on the lane."""
        return self.lanes.width if self.lanes is not None and any(map(self.lanes.varies, nodes)) else None

    def of(self, node: Expr, width: int | None = None) -> Value:
        """The value of `node`, as a vector if it depends on the lane or `width` is given."""
        if not self._is_cached(node):
            self._emit_region(plan(node, self._dependencies, self._is_cached))
        return self.b.splat(self._cache[node] if node in self._cache else self._mutable_cache[node], width)

    def to_store(self, node: Expr, width: int | None) -> Value:
        """The value of a store.

        An untaken select arm or an inactive lane may read uninitialised memory. On the stack LLVM can see that, so
        loads there are frozen: a branch, an address or a division that depends on one would be undefined behaviour.
        A store with none of those needs no freeze, which LLVM would push into a sum, and onto the broadcasts there.
        """
        self._freezes = any(map(_may_be_undefined, postorder([node], lambda each: not each.has_load)))
        value = self.of(node, width)
        self._freezes = True
        return value

    def address(self, buffer: Buffer, position: Expr) -> Value:
        """The address of an element whose position is the same in all lanes."""
        # Add the constant last: adjacent elements then share a base, and the constant folds into the addressing mode.
        coefficients, offset = index.terms(position)
        address, element = self.storage[buffer].pointer, memory_type(buffer.dtype)
        if coefficients:
            address = self.b.at(address, element, self.of(index.from_terms(coefficients)))
        return self.b.at(address, element, offset)

    def access(self, place: Load, use: Callable[[VectorAccess], Value]) -> Value:
        """Calls `use` with the vector access for `place`: twice if it has both a fast path and a general one."""
        assert self.lanes is not None
        usual = self.lanes.fast_path_index(place)

        def with_index(position: Expr) -> Callable[[], Value]:
            return self._scoped(lambda: use(self._access(place.buffer, position)))

        if usual is None or usual[1] is TRUE:
            return use(self._access(place.buffer, place.indices[0] if usual is None else usual[0]))
        return self.b.choose(self.of(usual[1]), with_index(usual[0]), with_index(place.indices[0]), likely=True)

    def _access(self, buffer: Buffer, position: Expr) -> VectorAccess:
        assert self.lanes is not None
        lane_index = self.lanes.decompose(position)
        stride, rest = (None if part is ZERO else self.of(part) for part in (lane_index.stride, lane_index.rest))
        origin = self.address(buffer, lane_index.base)
        return VectorAccess(self.storage[buffer], memory_type(buffer.dtype), origin, lane_index.offsets, stride, rest)

    def _is_cached(self, node: Expr) -> bool:
        return node in self._cache or node in self._mutable_cache

    def _dependencies(self, node: Expr) -> Sequence[Expr]:
        """The nodes to compute before `node`.

        A load computes its own index, since few indices are needed as vectors.
        """
        if self._known_mask(node) is not None:
            return ()
        if isinstance(node, Load):
            loaded = [atom for atom in index.terms(node.indices[0])[0] if atom.has_load]
            return loaded if node.mask is None else [*loaded, node.mask]
        if isinstance(node, NonNegative) and self.lanes is not None and self._threshold_bits(node):
            return [self.lanes.decompose(node.value).base]
        return node.operands

    def _known_mask(self, node: Expr) -> tuple[bool, ...] | None:
        return self.lanes.known(node) if self.lanes is not None and node.dtype is BOOL else None

    def _emit_region(self, region: Region) -> None:
        for node in region.nodes:
            if self._is_cached(node):  # already computed as part of an index
                continue
            if (known := self._known_mask(node)) is not None:
                value: Value = KnownMask(known)
            else:
                value = self._select(node, region) if isinstance(node, Select) else self._emit(node)
            (self._mutable_cache if self._reads_mutable_memory(node) else self._cache)[node] = value

    def _reads_mutable_memory(self, node: Expr) -> bool:
        if isinstance(node, Load) and node.buffer in self._written:
            return True
        # Loads in a conditional select arm were dropped from the cache with its scope, so treat them as mutable too.
        return node.has_load and any(x.has_load and x not in self._cache for x in self._dependencies(node))

    def _emit(self, node: Expr) -> Value:
        b, width = self.b, self.width(node)
        match node:
            case Const():
                number = int(np.asarray(to_numpy(node)).view(np.uint16)) if node.dtype.is_half else node.value
                return constant(register_type(node.dtype), number)
            case Load():
                return conversions.from_memory(b, self._load(node), node.dtype)
            case Sum():
                return self._sum(node)
            case NonNegative():
                return self._non_negative(node)
            case Cast(source):
                cast = conversions.reinterpret if node.bits else conversions.convert
                return cast(b, self.of(source), source.dtype, node.dtype)
            case IndexOp(_, (x, y)) | Op(_, (x, y)) if division.is_division(node):
                is_invariant = y.free <= self.parameters and not y.has_load
                return division.emit_division(b, node, self.of(x, width), self.of(y), is_invariant)
            case IndexOp():
                return arithmetic.emit_index_op(b, node, [self.of(x, width) for x in node.operands])
            case Op():
                operands = [self.of(x, width) for x in node.operands]
                if is_libm_call(node):
                    return arithmetic.call_libm(b, node, operands, self.mask)
                return arithmetic.emit_op(b, node, operands)
        problem = (
            f"the variable {node.name} is unbound" if isinstance(node, Var) else f"a {type(node).__name__} is left"
        )
        raise AssertionError(f"{problem} in a lowered program")

    def _sum(self, node: Sum) -> Value:
        b, width = self.b, self.width(node)
        scalars: list[Value] = []
        vectors: list[Value] = []
        for atom, weight in zip(node.operands, node.coefficients, strict=True):
            value = self.of(atom)
            term = value if weight == 1 else b.mul(value, constant(value.type, weight))
            (scalars if width_of(term) is None else vectors).append(term)
        scalars += [constant(I64, node.offset)] if node.offset else []
        return reduce(b.add, [b.splat(reduce(b.add, scalars), width), *vectors] if scalars else vectors)

    def _threshold_bits(self, node: NonNegative) -> int | None:
        """The bits of a narrow integer type to compare in, if `node` compares one scalar with a constant per lane."""
        if (
            self.lanes is None
            or not self.lanes.varies(node)
            or not (lane_index := self.lanes.decompose(node.value)).is_fixed
        ):
            return None
        span = max(lane_index.offsets) - min(lane_index.offsets)
        min_bits = min(32, 2 * self.b.machine.vector_bits // self.lanes.width)
        return next((bits for bits in (8, 16, 32) if bits >= min_bits and span < 1 << bits - 1), None)

    def _non_negative(self, node: NonNegative) -> Value:
        b, bits = self.b, self._threshold_bits(node)
        if self.lanes is None or bits is None:
            return b.compare(">=", self.of(node.value), 0)
        lane_index, narrow = self.lanes.decompose(node.value), ir.IntType(bits)
        low, high = min(lane_index.offsets), max(lane_index.offsets)
        greatest = b.add(self.of(lane_index.base), constant(I64, high))
        clamped = b.intrinsic("smax", b.intrinsic("smin", greatest, I64(high - low)), I64(-1))
        thresholds = constant_vector(narrow, [high - offset for offset in lane_index.offsets])
        return b.icmp_signed(">=", b.splat(b.trunc(clamped, narrow), self.lanes.width), thresholds)

    def _select(self, node: Select, region: Region) -> Value:
        b, condition, width = self.b, self.of(node.condition), self.width(node)
        lazy = {position: side for position in (1, 2) if (side := region.sides.get((node, position)))}
        if not lazy:
            return b.select(condition, self.of(node.then, width), self.of(node.otherwise, width))

        def override(position: int, other: Value) -> Value:
            wanted = condition if position == 1 else b.not_(condition)

            def compute() -> Value:
                self._emit_region(lazy[position])
                return b.select(wanted, self.of(node.operands[position], width), other)

            # Marked unlikely, so that the register spills around the libm calls stay off the other path.
            return self.under(wanted, compute, lambda: other, likely=False)

        eager = [node.operands[position] for position in (1, 2) if position not in lazy]
        result = self.of(eager[0] if eager else Const(0, node.dtype), width)
        for position in lazy:
            result = override(position, result)
        return result

    def _load(self, node: Load) -> Value:
        b, element, width = self.b, memory_type(node.dtype), self.width(node.indices[0])

        def read(mask: Value | None) -> Value:
            if width is None:
                value = b.read(element, self.address(node.buffer, node.indices[0]))
            else:
                value = self.access(node, lambda access: memory.load(b, access, mask))
            return b.freeze(value) if self._freezes and self.storage[node.buffer].on_stack else value

        if node.mask is None:
            return read(self.mask)
        wanted, zero = self.of(node.mask), constant(element, 0)
        lanes = width_of(wanted)
        if lanes is not None and width is not None and not self.storage[node.buffer].padded:
            return read(b.both(self.mask, wanted))
        value = self.under(wanted, lambda: read(self.mask), lambda: b.splat(zero, width))
        return value if lanes is None else b.select(wanted, b.splat(value, lanes), b.splat(zero, lanes))


def _may_be_undefined(node: Expr) -> bool:
    if isinstance(node, Load):
        return any(operand.has_load for operand in node.operands)
    return division.is_division(node) or is_libm_call(node)
