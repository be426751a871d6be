"""Expressions as LLVM values. In a vectorized loop, those that depend on the lane are vectors and the rest scalars."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np
from llvmlite import ir

from cinnpy.backends.llvm.codegen import arithmetic, conversions, memory
from cinnpy.backends.llvm.codegen.builder import (
    I64,
    Builder,
    Value,
    constant,
    constant_vector,
    memory_type,
    register_type,
    width_of,
)
from cinnpy.backends.llvm.codegen.lanes import Lanes
from cinnpy.backends.llvm.codegen.memory import Access, Storage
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
from cinnpy.ir.expr.operators import to_numpy
from cinnpy.ir.nodes.stmt import Body, buffers_written


class Values:
    """Emits expressions at the builder's position, each node once for as long as its value can be reused.

    `mask` is the lanes that are active there. Code under a mask runs only if it has at least one.
    """

    def __init__(self, b: Builder, storage: dict[Buffer, Storage], body: Body = ()) -> None:
        self.b = b
        self.storage = storage
        self.wanted: Collection[Expr] = ()  # what the store being emitted reads whichever way its selects go
        self._written = self.written_by(body)
        self.lanes: Lanes | None = None
        self.mask: Value | None = None
        self._lasting: dict[Expr, Value] = {}
        self._fleeting: dict[Expr, Value] = {}  # those that read what this function writes

    def written_by(self, body: Body) -> set[Buffer]:
        """The buffers that `body` may change, with those that share their memory."""
        written = set(buffers_written(body))
        changed = {id(self.storage[buffer]) for buffer in written if buffer in self.storage}
        return written | {buffer for buffer, storage in self.storage.items() if id(storage) in changed}

    def bind(self, node: Expr, value: Value) -> None:
        self._lasting[node] = value

    def forget_memory(self) -> None:
        self._fleeting.clear()

    @contextmanager
    def scope(self, lanes: Lanes | None = None, mask: Value | None = None) -> Iterator[None]:
        """For code whose values cannot be used after it: a branch, a loop body, or other lanes."""
        outer = self.lanes, self.mask
        marks = [(known, len(known)) for known in (self._lasting, self._fleeting)]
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
        if not self._is_known(node):
            self._run(plan(node, self._needs, self._is_known))
        return self.b.splat(self._lasting[node] if node in self._lasting else self._fleeting[node], width)

    def address(self, buffer: Buffer, position: Expr) -> Value:
        """That of an element whose position is the same in all lanes."""
        # Neighbouring elements share all but the constant, which ends up in the instruction.
        coefficients, offset = index.terms(position)
        address, element = self.storage[buffer].pointer, memory_type(buffer.dtype)
        if coefficients:
            address = self.b.at(address, element, self.of(index.from_terms(coefficients)))
        return self.b.at(address, element, offset)

    def access(self, place: Load, use: Callable[[Access], Value]) -> Value:
        """Gives `use` the elements of `place`. It is called once for each form that they may have at run time."""
        assert self.lanes is not None
        usual = self.lanes.usual_form(place)

        def with_index(position: Expr) -> Callable[[], Value]:
            return self._scoped(lambda: use(self._access(place.buffer, position)))

        if usual is None or usual[1] is TRUE:
            return use(self._access(place.buffer, place.indices[0] if usual is None else usual[0]))
        return self.b.choose(self.of(usual[1]), with_index(usual[0]), with_index(place.indices[0]), likely=True)

    def _access(self, buffer: Buffer, position: Expr) -> Access:
        assert self.lanes is not None
        spread = self.lanes.spread(position)
        stride, rest = (None if part is ZERO else self.of(part) for part in (spread.stride, spread.rest))
        origin = self.address(buffer, spread.base)
        return Access(self.storage[buffer], memory_type(buffer.dtype), origin, spread.offsets, stride, rest)

    def _is_known(self, node: Expr) -> bool:
        return node in self._lasting or node in self._fleeting

    def _needs(self, node: Expr) -> Sequence[Expr]:
        """What is computed before `node`. Indices are left to it, as only a few are ever needed as vectors."""
        if isinstance(node, Load):
            loaded = [atom for atom in index.terms(node.indices[0])[0] if atom.has_load]
            return loaded if node.mask is None else [*loaded, node.mask]
        if isinstance(node, NonNegative) and self.lanes is not None and self._threshold_bits(node):
            return [self.lanes.spread(node.value).base]
        return node.operands

    def _run(self, region: Region) -> None:
        for node in region.nodes:
            if self._is_known(node):  # as part of an index
                continue
            value = self._select(node, region) if isinstance(node, Select) else self._emit(node)
            (self._fleeting if self._is_fleeting(node) else self._lasting)[node] = value

    def _is_fleeting(self, node: Expr) -> bool:
        if isinstance(node, Load) and node.buffer in self._written:
            return True
        # What a skipped side read is no longer on record, so it counts too.
        return node.has_load and any(x.has_load and x not in self._lasting for x in self._needs(node))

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
        """If the test is of one scalar against a constant for each lane, a narrow width that it can be done in."""
        if self.lanes is None or not self.lanes.varies(node) or not (spread := self.lanes.spread(node.value)).is_fixed:
            return None
        reach = max(spread.offsets) - min(spread.offsets)
        roomy = min(32, 2 * self.b.machine.vector_bits // self.lanes.width)
        return next((bits for bits in (8, 16, 32) if bits >= roomy and reach < 1 << bits - 1), None)

    def _non_negative(self, node: NonNegative) -> Value:
        b, bits = self.b, self._threshold_bits(node)
        if self.lanes is None or bits is None:
            return b.compare(">=", self.of(node.value), 0)
        spread, narrow = self.lanes.spread(node.value), ir.IntType(bits)
        low, high = min(spread.offsets), max(spread.offsets)
        greatest = b.add(self.of(spread.base), constant(I64, high))
        clamped = b.intrinsic("smax", b.intrinsic("smin", greatest, I64(high - low)), I64(-1))
        thresholds = constant_vector(narrow, [high - offset for offset in spread.offsets])
        return b.icmp_signed(">=", b.splat(b.trunc(clamped, narrow), self.lanes.width), thresholds)

    def _select(self, node: Select, region: Region) -> Value:
        b, condition, width = self.b, self.of(node.condition), self.width(node)
        lazy = {position: side for position in (1, 2) if (side := region.sides.get((node, position)))}
        if not lazy:
            return b.select(condition, self.of(node.then, width), self.of(node.otherwise, width))

        def override(position: int, other: Value) -> Value:
            wanted = condition if position == 1 else b.not_(condition)

            def compute() -> Value:
                self._run(lazy[position])
                return b.select(wanted, self.of(node.operands[position], width), other)

            # Being unlikely keeps the spills around the calls out of the other side's way.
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
            # An unchosen side or inactive lane may read what was never written. LLVM can see that on the stack, and
            # would take a branch or a division that depends on it for undefined behaviour.
            # A frozen scalar cannot be broadcast straight from memory, so one that is surely wanted is left alone.
            is_wanted = width_of(value) is None and node in self.wanted
            return b.freeze(value) if self.storage[node.buffer].on_stack and not is_wanted else value

        if node.mask is None:
            return read(self.mask)
        wanted, zero = self.of(node.mask), constant(element, 0)
        lanes = width_of(wanted)
        if lanes is not None and width is not None and not self.storage[node.buffer].padded:
            return read(b.both(self.mask, wanted))
        value = self.under(wanted, lambda: read(self.mask), lambda: b.splat(zero, width))
        return value if lanes is None else b.select(wanted, b.splat(value, lanes), b.splat(zero, lanes))
