"""Expression nodes.

Nodes are immutable and interned (hash-consed), so `a is b` is structural equality and a common subexpression is stored
once. There are two arithmetics. `Op` is the user's: it wraps and rounds, and is never rearranged. `Sum`, `IndexOp` and
`NonNegative` are index arithmetic: int64 that never overflows, kept in a canonical form. Python's operators on nodes
build the latter.
"""

from __future__ import annotations

import functools
import itertools
import operator
import struct
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr.dtypes import BOOL, INT64, DType
from cinnpy.ir.support.caching import WeakTable
from cinnpy.ir.support.hooks import Hook
from cinnpy.ir.support.locks import hold_across_fork

Memory = Literal["global", "shared", "local", "warp"]
Number = bool | int | float

expression_text: Hook[[Expr], str] = Hook()  # defined by the printer

_serials = itertools.count()
_interned = WeakTable()
_interning = threading.RLock()
hold_across_fork(_interning)
_NO_VARS: frozenset[Var] = frozenset()


@dataclass(frozen=True, eq=False)
class Buffer:
    """The storage of a tensor, identified by object. It is row-major unless `strides` (in elements) says otherwise."""

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    strides: tuple[Var, ...] | None = None
    memory: Memory = "global"
    double: bool = False  # double-buffered: the next iteration's shared tile is fetched during this one
    tensor: Any = field(default=None, repr=False)  # the front end's link to the definition: never stored or read here
    known_strides: tuple[Expr, ...] | None = None  # what requirements fix `strides` to. An unknown one is its own Var
    folded: bool = False  # one address holds several elements of the tensor, one after another
    stages: int = 0  # the iterations' tiles that are in use, or on their way by asynchronous copies
    swizzle: int = 0  # the length of the rows, if their 16-byte chunks are permuted to spread a column over the banks

    @property
    def steps(self) -> tuple[Expr, ...] | None:
        """The strides that the code uses."""
        return self.known_strides or self.strides

    @property
    def size(self) -> Expr:
        return functools.reduce(operator.mul, self.shape, ONE)

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Expr:
    """The base of all nodes. `serial` numbers them by creation."""

    dtype: DType
    operands: tuple[Expr, ...]
    serial: int = field(init=False)
    free: frozenset[Var] = field(init=False)
    has_load: bool = field(init=False)
    has_fault: bool = field(init=False)

    __match_args__ = ()

    @classmethod
    def _intern(cls, dtype: DType, operands: tuple[Expr, ...], key: object = None, **fields: object) -> Self:
        # Keys hold no nodes, or freeing a long chain would recurse through the table's callbacks.
        full_key = (cls, dtype, key, *[operand.serial for operand in operands])
        node: Self | None = _interned.get(full_key)
        if node is not None:
            return node
        with _interning:
            node = _interned.get(full_key)
            if node is None:
                node = _interned[full_key] = cls._fresh(dtype, operands, fields)
            return node

    @classmethod
    def _fresh(cls, dtype: DType, operands: tuple[Expr, ...], fields: dict[str, object]) -> Self:
        free, has_load, has_fault = _NO_VARS, cls is Load, cls is Fault
        for operand in operands:
            if not operand.free <= free:
                free = free | operand.free if free else operand.free
            has_load = has_load or operand.has_load
            has_fault = has_fault or operand.has_fault
        node = object.__new__(cls)
        node.__dict__.update(
            fields,
            dtype=dtype,
            operands=operands,
            serial=next(_serials),
            free=free,
            has_load=has_load,
            has_fault=has_fault,
        )
        return node

    def __repr__(self) -> str:
        return expression_text(self)

    def __reduce__(self) -> NoReturn:
        raise DefinitionError(
            "A tensor, size or expression cannot be pickled, as it would lose its links to the others. "
            "Pickle the module that cn.lower makes of it, or the kernel."
        )

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    if TYPE_CHECKING:  # `index` defines these, in canonical form

        def __add__(self, other: Expr | int) -> Expr: ...
        def __radd__(self, other: Expr | int) -> Expr: ...
        def __sub__(self, other: Expr | int) -> Expr: ...
        def __rsub__(self, other: int) -> Expr: ...
        def __neg__(self) -> Expr: ...
        def __mul__(self, other: Expr | int) -> Expr: ...
        def __rmul__(self, other: Expr | int) -> Expr: ...
        def __floordiv__(self, other: Expr | int) -> Expr: ...
        def __mod__(self, other: Expr | int) -> Expr: ...


class Var(Expr):
    """A size, scalar argument, block axis or loop variable. Identified by object: the name is only a label."""

    name: str

    def __new__(cls, name: str, dtype: DType = INT64) -> Self:
        node = cls._fresh(dtype, (), {"name": name})
        node.__dict__["free"] = frozenset([node])
        return node


class Const(Expr):
    """A number that `dtype` holds exactly. `operators.constant` rounds any other number."""

    value: Any
    __match_args__ = ("value",)

    def __new__(cls, value: Number, dtype: DType = INT64) -> Self:
        if dtype.is_float:
            return cls._intern(dtype, (), struct.pack("d", value), value=float(value))
        return cls._intern(dtype, (), int(value), value=bool(value) if dtype is BOOL else int(value))


class Op(Expr):
    """A row of the operator table, on operands of one type. Build it with `operators.apply`."""

    name: str
    __match_args__ = ("name", "operands")

    def __new__(cls, name: str, operands: tuple[Expr, ...], dtype: DType) -> Self:
        return cls._intern(dtype, operands, name, name=name)


class Cast(Expr):
    """A conversion of the value or, with `bits`, a reinterpretation as another type of the same width."""

    value: Expr
    bits: bool
    __match_args__ = ("value",)

    def __new__(cls, value: Expr, dtype: DType, bits: bool = False) -> Self:
        return cls._intern(dtype, (value,), bits, value=value, bits=bits)


class Select(Expr):
    """`then` where `condition` holds, else `otherwise`.

    Only the chosen side is read. Once loads have their masks, a back end may evaluate both sides.
    """

    condition: Expr
    then: Expr
    otherwise: Expr
    __match_args__ = ("condition", "then", "otherwise")

    def __new__(cls, condition: Expr, then: Expr, otherwise: Expr) -> Self:
        operands = (condition, then, otherwise)
        return cls._intern(then.dtype, operands, condition=condition, then=then, otherwise=otherwise)


class Load(Expr):
    """An element of a buffer. Where `mask` is given and false, memory is not touched and the value is 0."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    mask: Expr | None
    __match_args__ = ("buffer", "indices")

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...], mask: Expr | None = None) -> Self:
        operands = indices if mask is None else (*indices, mask)
        return cls._intern(
            buffer.dtype, operands, (id(buffer), len(indices)), buffer=buffer, indices=indices, mask=mask
        )


class Fault(Expr):
    """The out-of-range branch of a bounds check. It evaluates to 0, and makes the call raise ArgumentError."""

    message: str

    def __new__(cls, message: str, dtype: DType) -> Self:
        return cls._intern(dtype, (), message, message=message)


@dataclass(frozen=True)
class Combiner:
    """A user's reducer at given types: `combined` is in terms of the variables `earlier` and `later`."""

    earlier: tuple[Var, ...]
    later: tuple[Var, ...]
    combined: tuple[Expr, ...]
    identity: tuple[Const, ...]
    commutes: bool


class Reduce(Expr):
    """Result number `part` of a reduction of `values` over `axes`, as the user wrote it. `compute` makes it a stage."""

    kind: str
    values: tuple[Expr, ...]
    axes: tuple[Var, ...]
    extents: tuple[Expr, ...]
    name: str | None
    combiner: Combiner | None
    part: int

    def __new__(
        cls,
        kind: str,
        values: tuple[Expr, ...],
        axes: tuple[Var, ...],
        extents: tuple[Expr, ...],
        dtype: DType,
        name: str | None,
        combiner: Combiner | None = None,
        part: int = 0,
    ) -> Self:
        key = (kind, name, id(combiner), part, *[axis.serial for axis in axes])
        fields = {"kind": kind, "values": values, "axes": axes, "extents": extents, "name": name}
        node = cls._intern(dtype, (*values, *extents), key, **fields, combiner=combiner, part=part)
        node.__dict__["free"] = node.free - frozenset(axes)
        return node

    def with_operands(self, operands: tuple[Expr, ...], part: int | None = None) -> Reduce:
        values, extents = operands[: len(self.values)], operands[len(self.values) :]
        part = self.part if part is None else part
        dtype = self.dtype if part == self.part else values[part].dtype
        return Reduce(self.kind, values, self.axes, extents, dtype, self.name, self.combiner, part)


class Sum(Expr):
    """`offset` plus each operand times its coefficient. No operand is a Sum or a Const."""

    coefficients: tuple[int, ...]
    offset: int

    def __new__(cls, operands: tuple[Expr, ...], coefficients: tuple[int, ...], offset: int) -> Self:
        return cls._intern(INT64, operands, (coefficients, offset), coefficients=coefficients, offset=offset)


class IndexOp(Expr):
    """The index arithmetic that is not linear.

    "mul" has two or more operands. "min", "max", "floordiv" and "mod" have two, and a division by 0 gives 0. "div" and
    "rem" are "floordiv" and "mod" with a dividend known to be at least 0 and a divisor at least 1.
    """

    name: str
    __match_args__ = ("name", "operands")

    def __new__(cls, name: str, operands: tuple[Expr, ...]) -> Self:
        return cls._intern(INT64, operands, name, name=name)


class NonNegative(Expr):
    """`value >= 0`: the one comparison of index arithmetic."""

    value: Expr
    __match_args__ = ("value",)

    def __new__(cls, value: Expr) -> Self:
        return cls._intern(BOOL, (value,), value=value)


class SplitIndex(Expr):
    """The variable of a split loop: `high * stride + low`. Iterations in which it reaches `extent` are skipped.

    As `high` and `low` run over their ranges it takes each value below `extent` once, which analyses can rely on even
    where the arithmetic is not affine. This must hold assuming only the loops that `extent` depends on. `high` is 0
    for a loop that was padded to a larger extent.
    """

    high: Expr
    low: Expr
    stride: Expr
    extent: Expr

    def __new__(cls, high: Expr, low: Expr, stride: Expr, extent: Expr) -> Self:
        return cls._intern(INT64, (high, low, stride, extent), high=high, low=low, stride=stride, extent=extent)


class SkewIndex(SplitIndex):
    """The variable of a loop that was skewed by the loop `high`. `low` is the new loop, and `stride` is negative.

    Iterations in which it is negative are skipped too. For each value of `high`, it takes each value below `extent`.
    """


class FusedIndex(Expr):
    """The variable of one of two fused loops: `whole // stride` for the outer, `whole % stride` for the inner.

    No guard keeps it below `extent`, so no step may change the range of `whole`: it can only be split or padded.
    """

    whole: Expr
    stride: Expr
    extent: Expr
    is_high: bool

    def __new__(cls, whole: Expr, stride: Expr, extent: Expr, is_high: bool) -> Self:
        operands = (whole, stride, extent)
        return cls._intern(INT64, operands, is_high, whole=whole, stride=stride, extent=extent, is_high=is_high)


TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)
ZERO, ONE = Const(0), Const(1)
