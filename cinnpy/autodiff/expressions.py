"""The chain rule within one expression: from the cotangent of its value to those of its loads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import TRUE, Buffer, Cast, Const, Expr, Fault, Load, Op, Select, Var, operators
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.expansion import ExpandedTerm
from cinnpy.ir.expr.maths.term import Term
from cinnpy.ir.expr.operators import all_of, any_of, apply, cast, conjuncts, negate, select
from cinnpy.ir.expr.paths import Path, guarded, holds
from cinnpy.ir.expr.walk import postorder
from cinnpy.language.definition import accumulator_type


@dataclass(frozen=True)
class Cotangent:
    """It is `value` where `path` holds, and exactly zero elsewhere. `value` may be unsafe to evaluate there."""

    value: Expr
    path: Path = ()


class _PlainTerm(ExpandedTerm):
    """A `Term` whose operators stay as they are written."""

    def _wrap(self, node: Expr) -> Term:
        return _PlainTerm(node)

    def apply(self, name: str, *others: Term | float) -> Term:
        operands = [self.node, *[self.like(x).node for x in others]]
        if name == "multiply" and (one := Const(1, self.dtype)) in operands:
            return self._wrap(operands[operands[0] is one])
        return self._wrap(apply(name, *operands))


def widened(value: Expr) -> Expr:
    """Cotangents of the half types are computed in float32, and rounded when they are stored."""
    return cast(value, accumulator_type(value.dtype))


def total(values: Iterable[Expr]) -> Expr:
    return reduce(partial(apply, "add"), values)


def dependent(roots: Iterable[Expr], varied: Collection[Buffer]) -> list[Expr]:
    """The nodes whose values change smoothly with the `varied` buffers, operands first."""
    found: dict[Expr, None] = {}
    for node in postorder(roots, lambda node: not (node.has_load and node.dtype.is_float)):
        if node.buffer in varied if isinstance(node, Load) else any(x in found for x in node.operands):
            found[node] = None
    return list(found)


def pulled_back(
    seeds: Sequence[tuple[Expr, Cotangent]], varied: Collection[Buffer], stored: Mapping[Expr, Expr]
) -> dict[Load, Cotangent]:
    """The cotangent of each load of a varied buffer. `stored` says where a node's value can be loaded from."""
    parts: dict[Expr, list[Cotangent]] = {node: [] for node in dependent([root for root, _ in seeds], varied)}
    for root, seed in seeds:
        parts.get(root, []).append(seed)
    found = {}
    for node in [*reversed(parts)]:
        if parts[node]:
            own = _merged(parts[node])
            if isinstance(node, Load):
                found[node] = own
                continue
            for operand, cotangent in _of_operands(node, own, stored.get(node, node)):
                parts.get(operand, []).append(cotangent)
    return dict(reversed(found.items()))


def _of_operands(node: Expr, own: Cotangent, result: Expr) -> list[tuple[Expr, Cotangent]]:
    match node:
        case Select(inside, load, Fault() as fault):  # the gradient has to report a bad index too
            return [(load, Cotangent(own.value, (*own.path, select(inside, TRUE, Fault(fault.message, BOOL)))))]
        case Select(condition, then, otherwise):
            sides = [(then, condition), (otherwise, negate(condition))]
            return [(side, Cotangent(own.value, _extended(own.path, test))) for side, test in sides]
        case Cast(value) if not node.bits:
            return [(value, Cotangent(cast(own.value, accumulator_type(value.dtype)), own.path))]
        case Op(name, operands):
            derivative = operators.OPERATORS[name].derivative
            if derivative is None:
                raise DefinitionError(f"{name} has no derivative in the operator table.")
            given = derivative(*[_PlainTerm(widened(x)) for x in (own.value, result, *operands)])
            pairs = zip(operands, given if isinstance(given, tuple) else [given], strict=False)
            return [(x, Cotangent(term.node, own.path)) for x, term in pairs if term is not None]
    return []


def _extended(path: Path, test: Expr) -> Path:
    return tuple(dict.fromkeys([*path, *([test] if test.has_load else conjuncts(test))]))


def _merged(parts: Sequence[Cotangent]) -> Cotangent:
    """Their sum. Its path still excludes the points that none of them reaches, where a derivative may be NaN."""
    by_path: dict[Path, list[Expr]] = {}
    for part in parts:
        by_path.setdefault(part.path, []).append(part.value)
    shared = next(
        (k for k, tests in enumerate(zip(*by_path, strict=False)) if len(set(tests)) > 1), min(map(len, by_path))
    )
    value = total(guarded(path[shared:], total(values)) for path, values in by_path.items())
    tests = [holds(path[shared:]) for path in by_path]
    is_always = TRUE in tests or any(negate(test) in tests for test in tests)
    return Cotangent(value, parts[0].path[:shared] + (() if is_always else (any_of(tests),)))


def zero_if_unused(value: Expr, seed: Expr) -> Expr:
    """An element that nothing uses has a zero `seed`, and must contribute zero even if its derivative is infinite.

    Finite values pass through, so that the result keeps its own derivative.
    """
    is_void = all_of([apply("equal", seed, Const(0, seed.dtype)), negate(apply("isfinite", value))])
    return select(is_void, Const(0, value.dtype), value)


def variables_of(value: Expr) -> list[Var]:
    """In the order in which they appear."""
    return [node for node in postorder([value]) if isinstance(node, Var)]
