"""Range analysis: the bounds of index variables at one point of a program, and proofs by interval arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache

from cinnpy.ir.expr import (
    ZERO,
    Cast,
    Const,
    Expr,
    FusedIndex,
    IndexOp,
    NonNegative,
    Op,
    Select,
    SplitIndex,
    Sum,
    Var,
    index,
)
from cinnpy.ir.expr.operators import conjuncts

Interval = tuple[float, float]  # whole numbers, or infinite
_UNBOUNDED: Interval = (-math.inf, math.inf)
_PROOF_STEPS = 60
_MAX_DEPTH = 100
# A larger bound on a loaded value only reflects its type or the size limit, and is too large to size a buffer by.
LONGEST_DATA_BOUND = 1 << 20


class Ranges:
    """Immutable: `within` and `assuming` return a new object. Answers are conservative, and may be "not known".

    An answer is valid only inside all the loops in `bounds` (so it may assume that none is empty), and under the guard
    of each split that they mention. To prove a fact that will be kept, or used elsewhere, call `about` first.
    """

    def __init__(self, sizes: Iterable[Var] = ()) -> None:
        self.sizes = frozenset(sizes)
        self._entry: Ranges | None = None
        self.bounds: dict[Var, tuple[Expr, Expr]] = {}  # inclusive, outermost variable first
        self._limits: dict[Expr, Interval] = dict.fromkeys(self.sizes, (0, math.inf))
        self._facts: tuple[Expr, ...] = ()  # each is at least 0
        self._intervals: dict[Expr, Interval] = {}
        self._proved: dict[Expr, bool] = {}
        self._eliminated: dict[tuple[Expr, Var, bool], Expr | None] = {}
        self.simplified: dict[Expr, Expr] = {}  # the simplifier's cache

    def within(self, var: Var, stop: Expr, start: Expr = ZERO) -> Ranges:
        """The ranges inside a loop over `start <= var < stop`. They assume that the loop is not empty."""
        return _cached(Ranges._within, self, var, stop, start)

    def _within(self, var: Var, stop: Expr, start: Expr) -> Ranges:
        inner = self._copy()
        inner.bounds = {**self.bounds, var: (start, stop - 1)}
        inner._add_fact(stop - start - 1)
        inner._intervals = {}
        return inner

    def assuming(self, condition: Expr) -> Ranges:
        return _cached(Ranges._assuming, self, condition)

    def _assuming(self, condition: Expr) -> Ranges:
        facts = [part.value for part in conjuncts(condition) if isinstance(part, NonNegative)]
        if not facts:
            return self
        inner = self._copy()
        for fact in facts:
            inner._add_fact(fact)
        inner._intervals = {}
        return inner

    def outside(self) -> Ranges:
        """What is known before any loop is entered."""
        return self._entry or self

    def about(self, *values: Expr) -> Ranges:
        """Keeps only the loops that `values` depend on. Their ranges hold wherever the values can be evaluated.

        Any other loop may be empty there: a reorder can move it inside, and a reduction is initialised outside it.
        """
        needed = set[Var]().union(*[value.free for value in values])
        for var, (first, last) in reversed(self.bounds.items()):
            if var in needed:
                needed |= first.free | last.free
        ranges = self.outside()
        for var, (first, last) in self.bounds.items():
            if var in needed:
                ranges = ranges.within(var, last + 1, first)
        return ranges

    def _copy(self) -> Ranges:
        other = Ranges()
        other.sizes, other._entry = self.sizes, self.outside()
        other.bounds, other._limits, other._facts = self.bounds, dict(self._limits), self._facts
        return other

    def _add_fact(self, fact: Expr) -> None:
        coefficients, offset = index.terms(fact)
        if len(coefficients) != 1:
            self._facts += (fact,) if coefficients else ()
            return
        ((atom, weight),) = coefficients.items()
        low, high = self._limits.get(atom, _UNBOUNDED)
        if weight < 0:
            self._limits[atom] = low, min(high, offset // -weight)
            return
        least = -(offset // weight)
        self._limits[atom] = max(low, least), high
        match atom:
            case IndexOp("min", operands):
                for operand in operands:
                    self._add_fact(operand - least)
            case IndexOp("floordiv", (value, Const(divisor))):
                self._add_fact(value - least * divisor)
            case IndexOp("mul", operands) if least > 0 and all(self.interval(x)[0] >= 0 for x in operands):
                for operand in operands:
                    self._add_fact(operand - 1)

    def interval(self, value: Expr, depth: int = 0) -> Interval:
        """Constant bounds on `value`, inclusive."""
        if isinstance(value, Const):
            return value.value, value.value
        known = self._intervals.get(value)
        if known is None:
            low, high = self._interval(value, depth + 1) if depth < _MAX_DEPTH else _UNBOUNDED
            least, most = self._limits.get(value, _UNBOUNDED)
            known = self._intervals[value] = max(low, least), min(high, most)
        return known

    def _interval(self, value: Expr, depth: int) -> Interval:
        match value:
            case Sum():
                low: float = value.offset
                high: float = value.offset
                for atom, weight in zip(value.operands, value.coefficients, strict=True):
                    least, most = self.interval(atom, depth)
                    low += weight * (least if weight > 0 else most)
                    high += weight * (most if weight > 0 else least)
                return low, high
            case Var() if value in self.bounds:
                first, last = self.bounds[value]
                return self.interval(first, depth)[0], self.interval(last, depth)[1]
            case IndexOp(name, operands) | Op("minimum" | "maximum" as name, operands):
                return _combined(name, [self.interval(operand, depth) for operand in operands])
            case SplitIndex() | FusedIndex():
                return 0, self.interval(value.extent, depth)[1] - 1
            case Select(_, then, otherwise):
                a, b = self.interval(then, depth), self.interval(otherwise, depth)
                return min(a[0], b[0]), max(a[1], b[1])
            case Cast(source) if not source.dtype.is_float and source.dtype.bits < value.dtype.bits:
                return source.dtype.limits if value.dtype.kind == "i" else _UNBOUNDED
        return _UNBOUNDED

    def extreme(self, value: Expr, over: Collection[Var], upper: bool) -> Expr | None:
        """An upper or lower bound on `value` over the ranges of the variables in `over`, in terms of the others."""
        result: Expr | None = value
        for var in reversed(self.bounds):
            if result is not None and var in result.free and var in over:
                result = self._eliminate(result, var, upper, 0)
        return result if result is not None and result.free.isdisjoint(over) else None

    def _eliminate(self, value: Expr, var: Var, upper: bool, depth: int) -> Expr | None:
        if var not in value.free:
            return value
        if value is var:
            return self.bounds[var][upper]
        key = value, var, upper
        if key not in self._eliminated:
            bound = self._eliminate_inside(value, var, upper, depth + 1) if depth < _MAX_DEPTH else None
            limit = LONGEST_DATA_BOUND if value.has_load else math.inf
            if bound is None and abs(constant := self.interval(value)[upper]) < limit:
                bound = Const(int(constant))
            self._eliminated[key] = bound
        return self._eliminated[key]

    def _eliminate_inside(self, value: Expr, var: Var, upper: bool, depth: int) -> Expr | None:
        def bounds_of(operands: Iterable[Expr], directions: Iterable[bool] = ()) -> tuple[Expr, ...] | None:
            flips = iter(directions)
            found = [self._eliminate(x, var, upper != next(flips, False), depth) for x in operands]
            return None if None in found else tuple(x for x in found if x is not None)

        match value:
            case Sum():
                parts = bounds_of(value.operands, [weight < 0 for weight in value.coefficients])
                return index.combine(zip(parts, value.coefficients, strict=True), value.offset) if parts else None
            case IndexOp("min" | "max" as name, operands):
                if (parts := bounds_of(operands)) is not None:
                    return index.build(name, parts)
                if upper == (name == "min"):
                    return next((side[0] for x in operands if (side := bounds_of([x]))), None)
            case IndexOp("floordiv" | "div", (dividend, divisor)) if var not in divisor.free and self.proves(divisor):
                parts = bounds_of([dividend])
                return parts[0] // divisor if parts else None
            case IndexOp("mod" | "rem", (_, divisor)) if self.proves(divisor):
                last = divisor - 1 if self.proves(divisor - 1) else index.maximum(divisor - 1, 0)
                return self._eliminate(last, var, upper, depth) if upper else ZERO
            case IndexOp("mul", operands):
                varying = [x for x in operands if var in x.free]
                fixed = [x for x in operands if var not in x.free]
                parts = bounds_of(varying)
                signed = fixed if len(varying) == 1 else [*operands, *(parts or ())]
                if parts and all(self.proves(x) for x in signed):
                    return index.product([*fixed, *parts])
            case Select(_, then, otherwise):
                parts = bounds_of([then, otherwise])
                return index.build("max" if upper else "min", parts) if parts else None
            case SplitIndex() | FusedIndex():
                return self._eliminate(value.extent - 1, var, upper, depth) if upper else ZERO
        return None

    def proves(self, value: Expr) -> bool:
        """Whether `value >= 0` is certain."""
        low, high = self.interval(value)
        if low >= 0 or high < 0:
            return low >= 0
        if value not in self._proved:
            self._proved[value] = False  # prevents circular proofs
            self._proved[value] = self._search(value, [_PROOF_STEPS])
        return self._proved[value]

    def _search(self, value: Expr, steps: list[int]) -> bool:
        low, high = self.interval(value)
        if low >= 0 or high < 0 or steps[0] <= 0:
            return low >= 0
        steps[0] -= 1
        if any(not fact.free.isdisjoint(value.free) and self.interval(value - fact)[0] >= 0 for fact in self._facts):
            return True
        coefficients, _ = index.terms(value)
        for atom, weight in coefficients.items():
            if isinstance(atom, IndexOp) and atom.name in ("min", "max"):
                lowest = self.extreme(value, self.bounds, upper=False)  # a loop's bound may cancel the atom
                if lowest is not None and self.interval(lowest)[0] >= 0:
                    return True
                cases = (self._search(value + (side - atom) * weight, steps) for side in atom.operands)
                return all(cases) if (atom.name == "min") == (weight > 0) else any(cases)
        for atom, weight in coefficients.items():
            if isinstance(atom, SplitIndex | FusedIndex) and weight < 0:
                return self._search(value + (atom.extent - 1 - atom) * weight, steps)
        var = next((var for var in reversed(self.bounds) if var in value.free), None)
        lower = None if var is None else self._eliminate(value, var, False, 0)
        if lower is not None and self._search(lower, steps):
            return True
        for atom, weight in coefficients.items():
            match atom:
                case IndexOp("floordiv" | "div", (dividend, divisor)) if self.proves(divisor - 1):
                    # Uses dividend - divisor < quotient * divisor <= dividend, and that `value` is an integer.
                    least = dividend - divisor + 1 if weight > 0 else dividend
                    return self._search((value - atom * weight) * divisor + least * weight + divisor - 1, steps)
                case IndexOp("mod" | "rem", (_, divisor)) if weight < 0 and self.proves(divisor - 1):
                    return self._search(value + (divisor - 1 - atom) * weight, steps)
        return False

    def decide(self, condition: NonNegative) -> bool | None:
        if self.proves(condition.value):
            return True
        return False if self.proves(-condition.value - 1) else None


@lru_cache(maxsize=512)
def _cached(make: Callable[..., Ranges], *arguments: object) -> Ranges:
    return make(*arguments)


def _times(a: float, b: float) -> float:
    return a * b if a and b else 0


def _combined(name: str, intervals: list[Interval]) -> Interval:
    """The interval of an operation's result, from those of its operands."""
    (low, high), (least, most) = intervals[0], intervals[1]
    match name:
        case "min" | "minimum":
            return min(low, least), min(high, most)
        case "max" | "maximum":
            return max(low, least), max(high, most)
        case "mul":
            for least, most in intervals[1:]:
                corners = [_times(a, b) for a in (low, high) for b in (least, most)]
                low, high = min(corners), max(corners)
            return low, high
        case "floordiv" | "div" if least >= 0:
            small = max(least, 1)
            bottom = _floor_divided(low, max(most, 1) if low >= 0 else small)
            top = _floor_divided(high, small if high >= 0 else max(most, 1))
            return (bottom, top) if least > 0 else (min(bottom, 0), max(top, 0))
        case "mod" | "rem" if least >= 0:
            return 0, min(max(most - 1, 0), high if low >= 0 else math.inf)
    return _UNBOUNDED


def _floor_divided(value: float, divisor: float) -> float:
    if math.isinf(value):
        return value
    return (0 if value >= 0 else -1) if math.isinf(divisor) else value // divisor
