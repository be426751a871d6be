"""Exact queries on quasi-affine index sets, answered by isl.

A non-affine term becomes a fresh variable, constrained only by its bounds. If the term varies from point to point,
the set is an over-approximation, and `Points.exact` is false.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import Const, Expr, IndexOp, NonNegative, Op, Select, Var, index
from cinnpy.ir.expr.dtypes import BOOL, INT64
from cinnpy.ir.expr.operators import all_of, any_of, cast, negate
from cinnpy.ir.expr.walk import ordered, plain
from cinnpy.ir.support.locks import critical_section

_MAX_CASE_SPLITS = 10  # each doubles the number of pieces that isl works on
_MAX_TERMS = 100
_lock = threading.RLock()  # isl's context is not thread-safe


@dataclass(frozen=True)
class Points:
    """The values that some coordinates take, as isl text over the variables `inner`."""

    inner: tuple[str, ...]
    coordinates: tuple[str, ...]
    constraints: tuple[str, ...]
    exact: bool

    def not_ascending(self, is_ordered: Sequence[bool], allows_zero: bool) -> Points:
        """The points whose leading coordinates are not lexicographically positive.

        A first nonzero coordinate that is not `is_ordered` does not count as positive.
        """
        zeros = [f"{text} = 0" for text in self.coordinates[: len(is_ordered)]]
        cases = [] if allows_zero else [["0 = 0", *zeros]]
        for k, (text, counts) in enumerate(zip(self.coordinates, is_ordered, strict=False)):
            cases += [[*zeros[:k], f"{text} {sign} 0"] for sign in ("<" if counts else "<>")]
        formula = " or ".join(f"({' and '.join(case)})" for case in cases) or "0 = 1"
        return replace(self, constraints=(*self.constraints, f"({formula})"))


class _Translator:
    """Translates to isl text, with a name and a constraint for each atom that depends on `free`.

    Other atoms go to `outer`.
    """

    def __init__(self, ranges: Ranges, prefix: str, outer: _Translator | None = None, free: Collection[Var] = ()):
        self.ranges, self.prefix, self.outer, self.free = ranges, prefix, outer, frozenset(free)
        self.names: dict[Expr, str] = {}
        self.constraints: list[str] = []
        self.exact = True
        self.case_splits = 0

    def term(self, value: Expr) -> str:
        coefficients, offset = index.terms(value)
        return "(" + "".join(f"{weight}*{self.atom(x)} + " for x, weight in coefficients.items()) + f"{offset})"

    def atom(self, atom: Expr) -> str:
        if self.outer is not None and self.free.isdisjoint(atom.free):
            return self.outer.atom(atom)
        if atom not in self.names:
            name = self.names[atom] = f"{self.prefix}{len(self.names)}"
            self.constraints.append(self._define(atom, name))
        return self.names[atom]

    def _define(self, atom: Expr, name: str) -> str:
        may_split = self.case_splits < _MAX_CASE_SPLITS
        match atom if len(self.names) < _MAX_TERMS else None:
            case Var() if atom in self.ranges.bounds:
                first, last = self.ranges.bounds[atom]
                return f"{self.term(plain(first))} <= {name} <= {self.term(plain(last))}"
            case IndexOp("floordiv", (dividend, Const(divisor))):
                return f"0 <= {self.term(dividend)} - {divisor}*{name} < {divisor}"
            case IndexOp("mod", (dividend, Const(divisor))):
                return f"{name} = {self.term(dividend - dividend // divisor * divisor)}"
            case IndexOp("min" | "max" as kind, (a, b)) if may_split:
                return self._choice(name, index.less_equal(*((a, b) if kind == "min" else (b, a))), a, b)
            case Select(condition, a, b) if may_split:
                return self._choice(name, condition, a, b)
        return self._bound(atom, name)

    def _choice(self, name: str, condition: Expr, a: Expr, b: Expr) -> str:
        self.case_splits += 1
        holds, fails = self.condition(condition), self.condition(negate(condition))
        return f"(({holds} and {name} = {self.term(a)}) or ({fails} and {name} = {self.term(b)}))"

    def _bound(self, atom: Expr, name: str) -> str:
        self.exact &= isinstance(atom, Var) and atom not in self.ranges.bounds  # such a variable may be anything
        known = ["0 = 0"]
        over = self.free or atom.free & self.ranges.bounds.keys()
        for upper, relation in ((False, ">="), (True, "<=")):
            if math.isfinite(constant := self.ranges.interval(atom)[upper]):
                known.append(f"{name} {relation} {int(constant)}")
            bound = self.ranges.extreme(atom, over, upper) if len(self.names) < _MAX_TERMS else None
            if bound is not None and bound is not atom:
                known.append(f"{name} {relation} {self.term(plain(bound))}")
        return " and ".join(known)

    def condition(self, condition: Expr, depth: int = 0) -> str:
        """A formula that holds wherever `condition` does."""
        match condition if depth < 30 else None:
            case Const(value):
                return "0 = 0" if value else "0 = 1"
            case NonNegative(value):
                return f"{self.term(value)} >= 0"
            case Op("less" | "less_equal" as name, (a, b)) if a.dtype.kind == "i" and (a.has_load or b.has_load):
                self.exact = False  # the data may never be such
                # Widening keeps the order, and gives the node that an index with the same value has.
                return f"{self.term(cast(a, INT64))} {'<' if name == 'less' else '<='} {self.term(cast(b, INT64))}"
            case Op("invert", (Op("bitwise_and" | "bitwise_or" as name, operands),)) if condition.dtype is BOOL:
                flipped = (any_of if name == "bitwise_and" else all_of)(map(negate, operands))
                return self.condition(flipped, depth + 1)
            case Op("bitwise_and", (a, b)):
                return f"({self.condition(a, depth + 1)} and {self.condition(b, depth + 1)})"
            case Op("bitwise_or", (a, b)) if self.case_splits < _MAX_CASE_SPLITS:
                self.case_splits += 1
                return f"({self.condition(a, depth + 1)} or {self.condition(b, depth + 1)})"
        self.exact = False
        return "0 = 0"


class Model:
    """Sets of points for fixed, but unknown, values of the sizes and of the variables that `outer` bounds."""

    def __init__(self, outer: Ranges, assumed: Sequence[Expr] = ()) -> None:
        self._params = _Translator(outer, "p")
        for var in outer.bounds:
            self._params.atom(var)
        for condition in assumed:
            self._params.constraints.append(self._params.condition(plain(condition)))

    @property
    def is_exact(self) -> bool:
        """Whether all that the sets so far say about the sizes is affine, so that an example's sizes can occur."""
        return self._params.exact

    def points(
        self,
        ranges: Ranges,
        free: Collection[Var],
        coordinates: Sequence[Expr],
        conditions: Sequence[Expr] = (),
        splits: int = 0,
    ) -> Points:
        """The values that `coordinates` take as the `free` variables vary over `ranges`, where `conditions` hold.

        `splits` allows that many more disjunctions than usual.
        """
        inner = _Translator(ranges, "v", self._params, free)
        inner.case_splits -= splits
        for var in ordered(free):
            inner.atom(var)
        texts = tuple(inner.term(plain(coordinate)) for coordinate in coordinates)
        holds = [inner.condition(plain(condition)) for condition in conditions]
        return Points(tuple(inner.names.values()), texts, (*inner.constraints, *holds), inner.exact)

    @contextmanager
    def _sets(self, *many: Points) -> Iterator[list[Any]]:
        params = ", ".join(self._params.names.values())
        with critical_section(), _lock:
            sets = []
            for points in many:
                names = [f"c{position}" for position in range(len(points.coordinates))]
                equations = [f"{name} = {text}" for name, text in zip(names, points.coordinates, strict=True)]
                parts = dict.fromkeys(["0 = 0", *self._params.constraints, *points.constraints, *equations])
                # isl applies each constraint to every case so far, so disjunctions go last.
                formula = " and ".join(sorted(parts, key=lambda part: " or " in part))
                text = f"[{params}] -> {{ [{', '.join([*names, *points.inner])}] : {formula} }}"
                sets.append(_projected(text, len(names), len(points.inner)))
            yield sets

    def outside(self, points: Points, allowed: Points) -> Example | None:
        """One of `points` that is not `allowed`, if there is any."""
        with self._sets(points, allowed) as (some, others):
            return self._example(some.subtract(others))

    def any_of(self, points: Points) -> Example | None:
        with self._sets(points) as (some,):
            return self._example(some)

    def collision(self, points: Points, inputs: int) -> Example | None:
        """Checks injectivity: an output that two points share. Their first `inputs` coordinates are the inputs."""
        with self._sets(points) as (graph,):
            import islpy

            dims = islpy.dim_type
            mapping = islpy.Map.from_range(graph).move_dims(dims.in_, 0, dims.out, 0, inputs)
            pairs = mapping.apply_range(mapping.reverse())
            repeated = pairs.subtract(islpy.Map.identity(pairs.get_space())).domain()
            return self._example(repeated.apply(mapping))

    def supremum(self, points: Points, position: int = 0) -> float:
        """The greatest value of a coordinate, whatever the sizes. It is inf if unbounded, and -inf with no points."""
        with self._sets(points) as (some,):
            value = self._without_params(some).dim_max_val(len(self._params.names) + position)
            return int(value.to_python()) if value.is_int() else -math.inf if some.is_empty() else math.inf

    def leading_zeros(self, points: Points, limit: int) -> int:
        """How many of the first coordinates are 0 in every point, up to `limit`."""
        with self._sets(points) as (some,):
            import islpy

            return next((k for k in range(limit) if not some.is_subset(some.fix_val(islpy.dim_type.set, k, 0))), limit)

    def occurs_whenever(self, points: Points, others: Points) -> bool:
        """Whether `points` is non-empty for all sizes for which `others` is."""
        with self._sets(points, others) as (some, rest):
            return bool(rest.params().is_subset(some.params()))

    def occurs_when(self, points: Points) -> Expr:
        """The condition on the sizes under which `points` is non-empty."""
        atoms = list(self._params.names)
        with self._sets(points, Points((), (), (), True)) as (some, possible):
            sizes = some.params().gist(possible.params()).compute_divs().coalesce()
            return any_of(_piece_condition(piece, atoms) for piece in sizes.get_basic_sets())

    def _without_params(self, points: Any) -> Any:
        import islpy

        return points.move_dims(islpy.dim_type.set, 0, islpy.dim_type.param, 0, len(self._params.names))

    def _example(self, points: Any) -> Example | None:
        import islpy

        if points.is_empty():
            return None
        whole = self._without_params(points)
        natural = whole.intersect(islpy.Set.nat_universe(whole.get_space()))
        sample = (whole if natural.is_empty() else natural.lexmin()).sample_point()
        values = [sample.get_coordinate_val(islpy.dim_type.set, k).to_python() for k in range(whole.n_dim())]
        given = zip(self._params.names, values, strict=False)
        return Example({x: value for x, value in given if isinstance(x, Var)}, tuple(values[len(self._params.names) :]))


@lru_cache(maxsize=2048)
def _projected(text: str, first: int, count: int) -> Any:
    """Parses a set, with a cache. Parsing takes most of isl's time, and numbered variables make the same text recur."""
    import islpy

    return islpy.Set(text).project_out(islpy.dim_type.set, first, count)


@dataclass(frozen=True)
class Example:
    given: dict[Var, int]
    point: tuple[int, ...]

    @property
    def setting(self) -> str:
        """The values of the sizes and outer loop variables, as a suffix for an error message."""
        values = ", ".join(f"{var.name} = {value}" for var, value in self.given.items())
        return f" (with {values})" if values else ""


def _piece_condition(piece: Any, atoms: list[Expr]) -> Expr:
    import islpy

    dims = islpy.dim_type
    divisions: list[Expr] = []

    def linear(form: Any, scale: Any) -> Expr:
        parts = [(x, form.get_coefficient_val(dims.param, k)) for k, x in enumerate(atoms)]
        parts += [(x, form.get_coefficient_val(dims.div, k)) for k, x in enumerate(divisions)]
        offset = form.get_constant_val().mul(scale).to_python()
        return index.combine([(x, weight.mul(scale).to_python()) for x, weight in parts], offset)

    for position in range(piece.dim(dims.div)):
        form = piece.get_div(position)
        denominator = form.get_denominator_val()
        divisions.append(linear(form, denominator) // denominator.to_python())
    conditions = []
    for constraint in piece.get_constraints():
        value = linear(constraint, islpy.Val(1))
        conditions += [index.non_negative(x) for x in ([value, -value] if constraint.is_equality() else [value])]
    return all_of(conditions)
