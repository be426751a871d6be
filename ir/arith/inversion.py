"""Inverts a quasi-affine index map: finds the points of a loop nest that access a given element.

This is integer elimination on index arithmetic. isl is not used, since the strides of a reshape may be symbolic.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.expr import FALSE, ONE, ZERO, Const, Expr, IndexOp, NonNegative, Select, Var, index
from cinnpy.ir.expr.operators import all_of, conjuncts, in_range, negate
from cinnpy.ir.expr.walk import Rewriter, postorder, substituter

_MAX_CASES = 32
_MAX_STEPS = 64


@dataclass(frozen=True)
class Preimage:
    """The points `values`, for each point of the `free` loops at which all `conditions` hold.

    A condition that loads data is safe to evaluate only where those before it hold.
    """

    values: Mapping[Var, Expr]
    free: Mapping[Var, Expr]  # each with its extent, outermost first
    conditions: tuple[Expr, ...]
    is_window: bool  # several loops move one index over the same elements, as in a convolution


class _Stuck(Exception):
    """The map is not quasi-affine, or has too many pieces."""


def preimages(
    loops: Mapping[Var, Expr],
    indices: Sequence[Expr],
    element: Sequence[Expr],
    known: Ranges,
    tests: Sequence[Expr] = (),
) -> list[Preimage] | None:
    """The points of `loops` at which `tests` hold and `indices` equal `element`, in disjoint parts.

    `known` has the ranges of the variables in `element`. The result is None if the map cannot be inverted.
    """
    if any(value.has_load for value in indices):
        return None
    pending, found = (
        [_System(loops, [a - b for a, b in zip(indices, element, strict=True)], known, tests)],
        list[Preimage](),
    )
    try:
        while pending:
            if len(pending) + len(found) > _MAX_CASES:
                return None
            if (cases := (system := pending.pop()).solve()) is not None:
                pending += reversed(cases)
            elif (part := system.result()) is not None:
                found.append(part)
    except _Stuck:
        return None
    return found


def linear_parts(value: Expr, variables: Collection[Var]) -> tuple[dict[Var, Expr], Expr] | None:
    """`value` as a coefficient for each of the variables and a rest, none of which uses them. None if not linear."""
    weights: dict[Var, Expr] = {}
    rest = value
    for atom, weight in index.terms(value)[0].items():
        match [x for x in index.factors(atom) if not x.free.isdisjoint(variables)]:
            case [Var() as var]:
                scale = index.product(x for x in index.factors(atom) if x is not var) * weight
                weights[var], rest = weights.get(var, ZERO) + scale, rest - atom * weight
            case [_, *_]:
                return None
    return weights, rest


class _System:
    """Equations, each `== 0`, in the variables `unknown`. A variable that is `fixed` will be a free loop."""

    def __init__(self, loops: Mapping[Var, Expr], equations: list[Expr], known: Ranges, tests: Sequence[Expr]) -> None:
        self._known, self._equations, self._is_window = known, equations, False
        self._values: dict[Var, Expr] = {var: var for var in loops}
        self._conditions: list[Expr] = []
        self._unknown: dict[Var, Expr] = {}
        self._fixed: dict[Var, Expr] = {}
        ranges = known
        for var, extent in loops.items():
            # A triangular loop becomes its bounding box and a condition, so that the loops can go in any order.
            box = ranges.extreme(extent, loops, upper=True)
            self._unknown[var] = extent if box is None or box.has_load else box
            self._conditions += [index.less(var, extent)] * (self._unknown[var] is not extent)
            ranges = ranges.within(var, extent)
        self._conditions += tests
        self._nonempty = all_of(index.less(0, x) for x in self._unknown.values() if x.free.isdisjoint(loops))

    def _ranges(self) -> Ranges:
        """What holds at any solution."""
        ranges = self._known.assuming(self._nonempty)
        for var, extent in (self._fixed | self._unknown).items():
            ranges = ranges.within(var, extent)
        return ranges.assuming(all_of(x for x in self._conditions if not x.has_load))

    def _rewrite(self, rule: Rewriter) -> None:
        self._equations, self._conditions = [*map(rule, self._equations)], [*map(rule, self._conditions)]
        self._values, self._unknown, self._fixed = (
            {var: rule(x) for var, x in table.items()} for table in (self._values, self._unknown, self._fixed)
        )

    def _assign(self, var: Var, value: Expr, is_in_range: bool = False) -> None:
        extent = self._unknown.pop(var)
        if not is_in_range:
            # The test against a loaded extent goes before the conditions that may rely on it.
            place = next((k for k, x in enumerate(self._conditions) if var in x.free and x.has_load), None)
            place = len(self._conditions) if place is None else place
            self._conditions[place:place] = conjuncts(in_range(value, extent))
        self._rewrite(substituter({var: value}))

    def _new(self, name: str, extent: Expr) -> Var:
        self._unknown[var := Var(name)] = extent
        return var

    def solve(self) -> list[_System] | None:
        """Solves every equation, or stops to return the cases that the system splits into."""
        for _ in range(_MAX_STEPS):
            parts = [(linear_parts(x, self._unknown), k) for k, x in enumerate(self._equations)]
            if not parts:
                return None
            linear = [(len(each[0]), k, each) for each, k in parts if each is not None]
            if linear and (min(linear)[0] < 2 or len(linear) == len(parts)):
                _, position, (weights, rest) = min(linear)
                del self._equations[position]
                self._eliminate(weights, -rest)
            elif (cases := self._linearise(next(k for each, k in parts if each is None))) is not None:
                return cases
        raise _Stuck

    def _linearise(self, position: int) -> list[_System] | None:
        """Removes the innermost division or choice from an equation."""
        ranges = self._ranges()
        if (plainer := simplify(self._equations[position], ranges)) is not self._equations[position]:
            self._equations[position] = plainer
            return None
        nodes = [x for x in postorder([plainer]) if not x.free.isdisjoint(self._unknown)]
        for node in [x for x in reversed(nodes) if isinstance(x, Select)] + nodes:
            match node:
                case Select(condition, a, b):
                    return self._cases(node, condition, a, b)
                case IndexOp("min" | "max" as name, (a, b)):
                    # On a tie the moving operand is taken, so that a clamp's other case is just its overhang.
                    a, b = (b, a) if a.free.isdisjoint(self._unknown) else (a, b)
                    return self._cases(node, index.less_equal(*((a, b) if name == "min" else (b, a))), a, b)
                case IndexOp("floordiv" | "mod", (dividend, divisor)):
                    ends = [ranges.extreme(dividend // divisor, self._unknown, upper) for upper in (False, True)]
                    first, last = ends
                    if first is None or last is None or not self._is_step(divisor, ranges):
                        raise _Stuck
                    first, last = simplify(first, ranges), simplify(last, ranges)
                    high, low = first + self._new("q", last - first + 1), self._new("m", divisor)
                    self._rewrite(Rewriter(given={dividend // divisor: high, dividend % divisor: low}))
                    self._equations.append(dividend - high * divisor - low)
                    return None
        raise _Stuck

    def _is_step(self, value: Expr, ranges: Ranges) -> bool:
        return value.free.isdisjoint([*self._unknown, *self._fixed]) and ranges.proves(value - 1)

    def _cases(self, node: Expr, condition: Expr, then: Expr, otherwise: Expr) -> list[_System]:
        tests = conjuncts(condition)
        options = [(tests, then), *[([*tests[:k], negate(x)], otherwise) for k, x in enumerate(tests)]]
        found = []
        for assumed, value in options:
            case = copy.copy(self)
            case._conditions = [*self._conditions, *assumed]
            case._rewrite(Rewriter(given={node: value}))
            found.append(case)
        return found

    def _eliminate(self, weights: dict[Var, Expr], total: Expr) -> None:
        """Solves `sum(weight * var) == total` for one of the variables."""
        ranges = self._ranges()
        if not weights:
            self._conditions += [index.non_negative(total), index.non_negative(-total)]
            return None
        extents = [self._unknown[var] for var in weights]
        if extents[1:] and any(x.has_load or not x.free.isdisjoint(self._unknown) for x in extents):
            raise _Stuck
        equation = index.combine([(var * weight, 1) for var, weight in weights.items()]) - total
        for var, weight in weights.items():
            if len(weights) == 1 and weight is Const(-1):
                return self._assign(var, -total)
            if not ranges.proves(weight - 1):  # the loop is reversed, so that every weight is positive
                if not ranges.proves(-weight - 1):
                    raise _Stuck
                self._equations.append(equation)
                extent = self._unknown[var]
                return self._assign(var, extent - 1 - self._new(var.name, extent), is_in_range=True)
        for var, weight in weights.items():
            span = index.combine(
                [(x * (self._unknown[other] - 1), 1) for other, x in weights.items() if other is not var]
            )
            if ranges.proves(weight - 1 - span):  # the others cannot make up one step of it, as in a row-major position
                self._equations.append(equation + total - var * weight - total % weight)
                return self._assign(var, total // weight)
        return self._slide(weights, total)

    def _slide(self, weights: dict[Var, Expr], total: Expr) -> None:
        """Solves for the loop that moves overlapping windows the furthest. The others stay, and run over the taps."""
        self._is_window = True
        steps = {var: index.as_int(weight) or index.SIZE_LIMIT for var, weight in weights.items()}
        longest = max(weights, key=lambda var: steps[var] * (index.as_int(self._unknown[var]) or index.SIZE_LIMIT))
        stride = weights.pop(longest)
        if stride is not ONE:
            *others, tap = weights
            for var in others:
                self._fixed[var], total = self._unknown.pop(var), total - var * weights[var]
            step, gap = index.as_int(stride), index.as_int(weights[tap])
            if step and gap:
                # Only every `period`-th tap lands on a window's position, so no other is visited.
                common = math.gcd(step, gap)
                period = step // common
                phase = total // common * pow(gap // common, -1, period) % period
                self._fixed[turn := Var(tap.name)] = index.ceildiv(self._unknown[tap] - phase, period)
                self._assign(tap, phase + turn * period, is_in_range=True)
                self._conditions.append(index.less(total % common, 1))
                start = total // step if gap == 1 else (total - phase * gap) // step
                return self._assign(longest, start - turn * (gap // common))
            self._fixed[tap], weights = self._unknown.pop(tap), {tap: weights[tap]}
        total -= index.combine([(var * weight, 1) for var, weight in weights.items()])
        self._conditions.append(index.less(total % stride, 1))
        return self._assign(longest, total // stride)

    def result(self) -> Preimage | None:
        """None if there are no solutions."""
        self._unknown, self._fixed = dict(self._in_order()), {}
        for var in list(self._unknown):
            self._narrow(var)
        ranges, free = self._known, dict(self._in_order())
        for var, extent in free.items():
            free[var] = simplify(extent, ranges)
            if free[var].has_load and self._conditions:  # it might be loaded where they do not hold
                raise _Stuck
            if ranges.proves(-free[var]):
                return None
            ranges = ranges.within(var, free[var])
        conditions: list[Expr] = []
        for test in sorted(self._conditions, key=lambda x: x.has_load):
            conditions += conjuncts(simplify(test, ranges)) if not test.has_load else [test]
            ranges = ranges.assuming(conditions[-1]) if conditions else ranges
        if FALSE in conditions:
            return None
        values = {var: simplify(x, self._known) for var, x in self._values.items()}
        return Preimage(values, free, tuple(dict.fromkeys(conditions)), self._is_window)

    def _in_order(self) -> Iterator[tuple[Var, Expr]]:
        """The free loops, each after those that its extent uses."""
        left = self._unknown | self._fixed
        while left:
            var = next((var for var, extent in left.items() if extent.free.isdisjoint(left)), None)
            if var is None:
                raise _Stuck
            yield var, left.pop(var)

    def _narrow(self, var: Var) -> None:
        """Shortens a loop to the stretch that the conditions allow, where that has a constant length."""
        extent = self._unknown[var]
        firsts, stops = list[Expr]([ZERO]), [extent]
        for test in self._conditions:
            parts = linear_parts(test.value, self._unknown) if isinstance(test, NonNegative) else None
            if parts and not test.has_load and parts[0] == {var: ONE}:
                firsts.append(-parts[1])
            elif parts and not test.has_load and parts[0] == {var: Const(-1)}:
                stops.append(parts[1] + 1)
        lengths = [
            (length, first) for first in firsts for stop in stops if (length := index.as_int(stop - first)) is not None
        ]
        length, first = min(lengths, key=lambda each: each[0], default=(None, ZERO))
        if length == 1:
            self._assign(var, first)
        elif length is not None and length < self._known.interval(extent)[1]:
            self._assign(var, first + self._new(var.name, index.of(length)))
