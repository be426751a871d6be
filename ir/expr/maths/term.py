"""A value with Python's operators, in which the routines of this package are written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.nodes import Const, Expr


@dataclass(frozen=True, eq=False)
class Term(ABC):
    """A typed value. A Python number used as an operand takes the term's type.

    The class is abstract so that the operator table can import these routines without an import cycle.
    """

    node: Expr
    prefers_libm: bool = False

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def is_constant(self) -> bool:
        return isinstance(self.node, Const)

    @abstractmethod
    def like(self, value: Term | float) -> Term:
        """A number as a constant of this term's type."""

    @abstractmethod
    def apply(self, name: str, *others: Term | float) -> Term:
        """Applies the operator `name`, with this term as its first operand."""

    @abstractmethod
    def unexpanded(self, name: str, *others: Term) -> Term:
        """Applies the operator without expanding it: as a primitive, or as a call of its libm function."""

    @abstractmethod
    def cast(self, dtype: DType) -> Term: ...

    @abstractmethod
    def bitcast(self, dtype: DType) -> Term: ...

    @abstractmethod
    def select(self, then: Term | float, otherwise: Term | float) -> Term: ...

    @property
    def bits(self) -> Term:
        """A float's representation, as a signed integer."""
        return self.bitcast(DType[f"int{self.dtype.bits}"])

    def times_plus(self, factor: Term | float, addend: Term | float) -> Term:
        """`self * factor + addend`, fused where the target can."""
        return self.apply("multiply_add", factor, addend)

    def fma(self, factor: Term | float, addend: Term | float) -> Term:
        """`self * factor + addend`, for routines that rely on its single rounding."""
        return self.apply("fma", factor, addend)

    def polynomial(self, coefficients: Sequence[float]) -> Term:
        """By Horner's rule, with the constant coefficient first."""
        total = self.like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total.times_plus(self, coefficient)
        return total

    def long_polynomial(self, coefficients: Sequence[float]) -> Term:
        """By second-order Horner, whose two chains halve the latency. The first terms stay serial, for accuracy."""
        square = self * self
        high = square.polynomial(coefficients[3::2]).times_plus(self, square.polynomial(coefficients[2::2]))
        return high.times_plus(self, coefficients[1]).times_plus(self, coefficients[0])

    def equals(self, other: Term | float) -> Term:
        return self.apply("equal", other)

    def differs(self, other: Term | float) -> Term:
        return self.apply("not_equal", other)

    def __add__(self, other: Term | float) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply("subtract", other)

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __mul__(self, other: Term | float) -> Term:
        return self.apply("multiply", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.apply("negative")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def __and__(self, other: Term | int) -> Term:
        return self.apply("bitwise_and", other)

    def __or__(self, other: Term | int) -> Term:
        return self.apply("bitwise_or", other)

    def __xor__(self, other: Term | int) -> Term:
        return self.apply("bitwise_xor", other)

    def __invert__(self) -> Term:
        return self.apply("invert")

    def __lshift__(self, count: int) -> Term:
        return self.apply("left_shift", count)

    def __rshift__(self, count: int) -> Term:
        return self.apply("right_shift", count)

    def __lt__(self, other: Term | float) -> Term:
        return self.apply("less", other)

    def __le__(self, other: Term | float) -> Term:
        return self.apply("less_equal", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.like(other) < self

    def __ge__(self, other: Term | float) -> Term:
        return self.like(other) <= self
