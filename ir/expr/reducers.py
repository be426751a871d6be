"""Reductions: a tuple of typed accumulators with an identity, a combiner and a final step."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cinnpy.ir.expr.dtypes import INT64, UINT64, DType
from cinnpy.ir.expr.nodes import Combiner, Const, Expr
from cinnpy.ir.expr.operators import all_of, any_of, apply, cast, negate, select
from cinnpy.ir.expr.walk import substituter


@dataclass(frozen=True)
class _Row:
    combiner: str  # a row of the operator table
    identity: float  # an infinity stands for an integer type's least or greatest value
    update: str | None = None  # how it is printed, if as an augmented assignment
    is_arg: bool = False


_ROWS = {
    "sum": _Row("add", 0, "+="),
    "prod": _Row("multiply", 1, "*="),
    "any": _Row("bitwise_or", 0, "|="),
    "all": _Row("bitwise_and", 1, "&="),
    "max": _Row("maximum", -math.inf),
    "min": _Row("minimum", math.inf),
    "argmax": _Row("maximum", -math.inf, is_arg=True),
    "argmin": _Row("minimum", math.inf, is_arg=True),
}
_USER_DEFINED = _Row("", 0)


@dataclass(frozen=True)
class Reducer:
    """`kind` names a row of the table above, or a user's `combiner`. `dtype` is the type that values are combined in.

    Other code asks for the properties below, and does not test `kind`.
    """

    kind: str
    dtype: DType
    combiner: Combiner | None = None

    @property
    def _row(self) -> _Row:
        return _USER_DEFINED if self.combiner else _ROWS[self.kind]

    @property
    def commutes(self) -> bool:
        """Whether terms may be reordered. They may always be regrouped."""
        return self.combiner is None or self.combiner.commutes

    @property
    def is_arg(self) -> bool:
        """Whether the result is the position of the best value. It then accumulates (index, value)."""
        return self._row.is_arg

    @property
    def is_sum(self) -> bool:
        return self._row.combiner == "add"

    @property
    def needs_a_value(self) -> bool:
        """Whether an empty reduction has no meaningful result."""
        return math.isinf(self._row.identity)

    @property
    def update_symbol(self) -> str | None:
        return self._row.update

    @property
    def accumulator_types(self) -> tuple[DType, ...]:
        if self.combiner:
            return tuple(start.dtype for start in self.combiner.identity)
        return (INT64, self.dtype) if self.is_arg else (self.dtype,)

    @property
    def identity(self) -> tuple[Const, ...]:
        if self.combiner:
            return self.combiner.identity
        start = self._row.identity
        if math.isinf(start) and not self.dtype.is_float:
            start = self.dtype.limits[start > 0]
        # Indices are compared unsigned, so -1 loses every tie.
        return (Const(-1), Const(start, self.dtype)) if self.is_arg else (Const(start, self.dtype),)

    def combine(self, held: tuple[Expr, ...], new: tuple[Expr, ...], is_later: bool = False) -> tuple[Expr, ...]:
        """The accumulators `held`, updated with `new`.

        For a sum of products, `new` is the two factors. `is_later` promises that `held` has a valid index and the new
        index is no smaller, so it loses ties.
        """
        if (own := self.combiner) is not None:
            return tuple(map(substituter(dict(zip(own.earlier + own.later, held + new, strict=True))), own.combined))
        if self.is_arg:
            return self._combine_arg(held, new, is_later)
        if len(new) == 2:
            return (apply("multiply_add", *new, held[0]),)
        return (apply(self._row.combiner, held[0], new[0]),)

    def _combine_arg(self, held: tuple[Expr, ...], new: tuple[Expr, ...], is_later: bool) -> tuple[Expr, ...]:
        (held_index, held_value), (new_index, new_value) = held, new

        def beats(a: Expr, b: Expr) -> Expr:
            no_better = apply("less_equal", *((a, b) if self._row.combiner == "maximum" else (b, a)))
            return all_of([negate(no_better), apply("equal", b, b)]) if self.dtype.is_float else negate(no_better)

        wins = beats(new_value, held_value)
        if is_later:
            return select(wins, new_index, held_index), select(wins, new_value, held_value)
        earlier = apply("less", cast(new_index, UINT64), cast(held_index, UINT64))
        takes_index = any_of([wins, all_of([earlier, negate(beats(held_value, new_value))])])
        return select(takes_index, new_index, held_index), select(wins, new_value, held_value)

    def final(self, held: tuple[Expr, ...], dtypes: tuple[DType, ...]) -> tuple[Expr, ...]:
        """What is stored in buffers of `dtypes`: the result, or every accumulator of a partial reduction."""
        return tuple(cast(value, dtype) for value, dtype in zip(held, dtypes, strict=False))
