"""Conversion between floats and narrow integers, with a scale and a zero point for a tensor, a channel or a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cinnpy.ir.expr import ONE, ZERO, Expr, Fault, index
from cinnpy.ir.expr.dtypes import FLOAT32, INT32, DType, as_dtype, promote
from cinnpy.ir.expr.operators import select
from cinnpy.language import functions
from cinnpy.language.stages import checked_axis
from cinnpy.language.tensor import Tensor
from cinnpy.language.value import Value, cast, python_number, where
from cinnpy.ops.shapes import Definition, Extents

Point = Sequence[Value]
_BEYOND = 1 << 17  # so many steps from any zero point are out of any range


def quantize(
    x: Tensor,
    scale: Any,
    zero_point: Any = 0,
    dtype: object = "int8",
    *,
    axis: int | None = None,
    group_size: int | None = None,
    bits: int | None = None,
) -> Tensor:
    """`round(x / scale) + zero_point`, clamped to `dtype`. Ties go to even, and NaN gives the zero point.

    `scale` and `zero_point` are each a number, a vector along `axis`, or with `group_size` a tensor that has one
    element for each group along `axis`. With `bits=4`, each byte holds two elements of the last axis, the first in its
    low half.
    """
    op = Definition("quantize", x)
    shape, codes = x.buffer.shape, Codes(op, as_dtype(dtype), bits)
    grid = Grid(op, shape, codes, scale, zero_point, axis, group_size, op.floating(x))

    def code(*at: Value) -> Value:
        return grid.encoded(x[at], at)

    if not codes.is_packed:
        return op.stage(shape, code)
    op.same(last_extent(op, shape) % 2, ZERO, f"with bits=4 the last axis must be even, not {shape[-1]}")
    return op.stage(
        (*shape[:-1], shape[-1] // 2),
        lambda *at: code(*at[:-1], 2 * at[-1]) & 15 | code(*at[:-1], 2 * at[-1] + 1) << 4,
    )


def dequantize(
    q: Tensor,
    scale: Any,
    zero_point: Any = 0,
    dtype: object = "float32",
    *,
    axis: int | None = None,
    group_size: int | None = None,
    bits: int | None = None,
) -> Tensor:
    """`(q - zero_point) * scale`, as `dtype`. The other arguments are those of `quantize`."""
    op, result = Definition("dequantize", q), as_dtype(dtype)
    if not result.is_float:
        raise op.error(f"dtype must be a floating-point type, not {result}")
    codes = Codes(op, q.buffer.dtype, bits)
    shape = codes.shape_of(q)
    grid = Grid(op, shape, codes, scale, zero_point, axis, group_size, promote(result, FLOAT32))
    return op.stage(shape, lambda *at: cast(grid.decoded(codes.element(q, at), at), result))


def last_extent(op: Definition, shape: Extents) -> Expr:
    if not shape:
        raise op.error("it needs a tensor with at least one axis")
    return shape[-1]


class Codes:
    """A type of quantized integers: `dtype` itself, or its halves."""

    def __init__(self, op: Definition, dtype: DType, bits: int | None = None) -> None:
        if not dtype.is_integer or dtype.bits > 16:
            raise op.error(f"quantized values are integers of 8 or 16 bits, not {dtype}")
        count = dtype.bits if bits is None else op.integer(bits, "bits")
        if count != dtype.bits and (count, dtype.bits) != (4, 8):
            raise op.error(f"bits must be {'4 or ' * (dtype.bits == 8)}{dtype.bits} for {dtype}, not {count}")
        self._op, self.dtype, self.is_packed = op, dtype, count == 4
        self.limits = tuple(limit >> dtype.bits - count for limit in dtype.limits)

    def shape_of(self, q: Tensor) -> Extents:
        shape = q.buffer.shape
        return (*shape[:-1], 2 * last_extent(self._op, shape)) if self.is_packed else shape

    def element(self, q: Tensor, at: Point) -> Value:
        """As an int32."""
        if not self.is_packed:
            whole: Value = q[*at]
            return cast(whole, INT32)
        low, high = self.halves(q[*at[:-1], Value(at[-1].node // 2)])
        return where(Value(index.less(at[-1].node % 2, 1)), low, high)

    def halves(self, byte: Value) -> tuple[Value, Value]:
        wide = cast(byte, INT32)
        return (wide << 28 >> 28 if self.dtype.kind == "i" else wide & 15), wide >> 4


class Grid:
    """The scales and zero points of a tensor of `shape`. `work` is the type that they are applied in."""

    def __init__(
        self,
        op: Definition,
        shape: Extents,
        codes: Codes,
        scale: Any,
        zero_point: Any,
        axis: int | None = None,
        group_size: int | None = None,
        work: DType = FLOAT32,
        prefix: str = "",
    ) -> None:
        self._codes, self._work, self._scale, self._zero = codes, work, scale, zero_point
        self._size = None if group_size is None else op.integer(group_size, "group_size", 1)
        is_given = axis is not None or group_size is not None
        self._axis = checked_axis(-1 if axis is None else axis, len(shape)) if is_given else None
        for role, given in ((f"{prefix}scale", scale), (f"{prefix}zero_point", zero_point)):
            is_zero_point = role.endswith("point")
            if not isinstance(given, Tensor | Value):
                _check_number(op, role, python_number(given), codes if is_zero_point else None)
            elif DType[given.dtype].is_float == is_zero_point:
                raise op.error(f"{role} must be {'an integer' if is_zero_point else 'a float'}, not {given.dtype}")
            if isinstance(given, Tensor) and given.buffer.size is not ONE:
                op.match(given, self._shape_of_tables(op, shape, role), role)
        if isinstance(zero_point, Tensor | Value) and zero_point.dtype != codes.dtype.name:
            self._zero = _checked_zero(op, f"{prefix}zero_point", zero_point, codes.dtype)

    def _shape_of_tables(self, op: Definition, shape: Extents, role: str) -> Extents:
        if (axis := self._axis) is None:
            raise op.error(f"{role} must be a single number, or else needs an axis that it runs along")
        if self._size is None:
            return (shape[axis],)
        return (*shape[:axis], index.ceildiv(shape[axis], self._size), *shape[axis + 1 :])

    @property
    def is_symmetric(self) -> bool:
        """Whether the zero point is known to be 0."""
        return not isinstance(self._zero, Tensor | Value) and self._zero == 0

    def _at(self, given: Any, at: Point) -> Any:
        if not isinstance(given, Tensor):
            return given
        if given.buffer.size is ONE or (axis := self._axis) is None:
            return given[(0,) * given.ndim]
        return (
            given[at[axis]]
            if self._size is None
            else given[*at[:axis], Value(at[axis].node // self._size), *at[axis + 1 :]]
        )

    def scale(self, at: Point = ()) -> Value:
        scale: Value = cast(self._at(self._scale, at), self._work)
        return scale

    def zero(self, at: Point = ()) -> Value:
        """As an int32."""
        zero: Value = cast(self._at(self._zero, at), self._codes.dtype)
        return cast(zero, INT32)

    def centred(self, code: Value, at: Point = ()) -> Value:
        return code if self.is_symmetric else code - self.zero(at)

    def decoded(self, code: Value, at: Point) -> Value:
        return cast(self.centred(code, at), self._work) * self.scale(at)

    def encoded(self, x: Value, at: Point = ()) -> Value:
        (low, high), steps = self._codes.limits, functions.round(cast(x, self._work) / self.scale(at))
        # The first clamp keeps the sum from wrapping. It keeps a NaN too, which the cast makes 0.
        whole = cast(functions.clamp(steps, -_BEYOND, _BEYOND), INT32)
        return cast(functions.clamp(whole + self.zero(at), low, high), self._codes.dtype)


def _check_number(op: Definition, role: str, number: Any, codes: Codes | None) -> None:
    if codes and not codes.limits[0] <= op.integer(number, role) <= codes.limits[1]:
        raise op.error(f"{role} must be from {codes.limits[0]} to {codes.limits[1]}, not {number}")
    if not codes and not (isinstance(number, int | float) and number):
        raise op.error(f"{role} must be a tensor, or a number other than 0, not {number!r}")


def _checked_zero(op: Definition, role: str, zero: Tensor | Value, dtype: DType) -> Tensor:
    """In the codes' own type, which tells the compiler how small it is. One that does not fit makes the call fail."""

    def element(*at: Value) -> Value:
        given: Value = zero[at] if isinstance(zero, Tensor) else zero
        low, high = (
            max(dtype.limits[0], DType[given.dtype].limits[0]),
            min(dtype.limits[1], DType[given.dtype].limits[1]),
        )
        fits: Value = (given >= low) & (given <= high)
        return Value(
            select(fits.node, cast(given, dtype).node, Fault(f"{op.name}: {role} does not fit {dtype}", dtype))
        )

    return op.stage(zero.buffer.shape if isinstance(zero, Tensor) else (), element, role)
