"""Reducers that users define."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Const, Expr, Reduce, Var
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.nodes import Combiner
from cinnpy.ir.expr.walk import free_vars, loads, ordered, postorder
from cinnpy.language.definition import accumulator_type
from cinnpy.language.laws import check_laws
from cinnpy.language.reductions import Axes, checked_axes
from cinnpy.language.tensor import name_or
from cinnpy.language.value import Value, as_node, checked_name, common_type, const, converted, unwrap


def reducer(
    combine: Callable[[Any, Any], Any],
    identity: Any,
    commutative: bool = True,
    checked: bool = True,
    name: str | None = None,
) -> Callable[..., Any]:
    """A function that is used like `reduce_sum`: `f(value, axes)`, or `f(tuple of values, axes)`, which gives a tuple.

    `combine(a, b)` takes two values or two tuples, `a` being the earlier. It must be associative, and `identity` must
    change nothing on either side. Schedules regroup the terms, and reorder them only if it is `commutative`. With
    `checked`, these laws are tried on sample values at the first use, which is a test and no proof.
    """
    if not _takes_two(combine):
        raise DefinitionError(
            f"A reducer needs a function of two values, such as `lambda a, b: a + b`, not {combine!r}."
        )
    label = getattr(combine, "__name__", "")
    kind = name_or(name, label if label.isidentifier() else "combine")
    is_tuple, starts = isinstance(identity, tuple | list), _listed(identity)
    if not starts:
        raise DefinitionError(f"The identity of {kind} is empty. Give a number, or a tuple of numbers.")
    passed: set[object] = set()

    @cache
    def at_types(dtypes: tuple[DType, ...]) -> Combiner:
        earlier, later = (tuple(_operand(side, *each) for each in enumerate(dtypes)) for side in "ab")
        result = combine(*[tuple(map(Value, side)) if is_tuple else Value(side[0]) for side in (earlier, later)])
        combined = _combined(kind, result, dtypes, earlier + later)
        constants = tuple(_identity(kind, *each) for each in zip(starts, dtypes, strict=True))
        return Combiner(earlier, later, combined, constants, bool(commutative))

    def reduce(value: Any, axes: Axes, name: str | None = None) -> Any:
        variables, extents = checked_axes(kind, axes)
        values = tuple(map(as_node, _listed(value)))
        if len(values) != len(starts):
            raise DefinitionError(f"{kind} has an identity of {len(starts)} parts, but was given {len(values)} values.")
        combiner = at_types(tuple(accumulator_type(x.dtype) for x in values))
        # A constant, such as a count of 1, is sampled as itself, and an index is never negative.
        samples = tuple(x if isinstance(x, Const) else x.has_load or x.dtype.is_float for x in values)
        if checked and (combiner, samples) not in passed:
            check_laws(kind, combiner, samples)
            passed.add((combiner, samples))
        name = None if name is None else checked_name(name)
        parts = [
            Value(Reduce(kind, values, variables, extents, x.dtype, name, combiner, k)) for k, x in enumerate(values)
        ]
        return tuple(parts) if is_tuple else parts[0]

    reduce.__name__ = kind
    return reduce


def _takes_two(combine: Any) -> bool:
    try:
        inspect.signature(combine).bind("a", "b")
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        pass
    return True


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


@cache
def _operand(side: str, position: int, dtype: DType) -> Var:
    """All reducers share their variables, so that tracing one twice gives equal results."""
    return Var(f"{side}{position}", dtype)


def _identity(kind: str, start: Any, dtype: DType) -> Const:
    try:
        node = const(start, dtype.name).node
    except DefinitionError:
        raise DefinitionError(
            f"The identity of {kind} must be a number that its values' type, {dtype}, can hold, not {start!r}."
        ) from None
    assert isinstance(node, Const)
    return node


def _combined(kind: str, result: object, dtypes: Sequence[DType], operands: Sequence[Var]) -> tuple[Expr, ...]:
    parts = [] if result is None else [*map(unwrap, _listed(result))]
    if len(parts) != len(dtypes):
        raise DefinitionError(f"{kind} must return {len(dtypes)} values, as its identity has, not {len(parts)}.")
    for position, (part, dtype) in enumerate(zip(parts, dtypes, strict=True)):
        if common_type([part]).is_float and not dtype.is_float:
            raise DefinitionError(
                f"{kind} returns a float as part {position}, whose values are {dtype}. Give it floats, as in 1.0."
            )
    combined = tuple(map(converted, parts, dtypes))
    foreign = [x.buffer.name for x in loads(combined)] + [x.name for x in ordered(free_vars(combined) - set(operands))]
    if foreign or any(isinstance(node, Reduce) for node in postorder(combined)):
        raise DefinitionError(
            f"{kind} uses {foreign[0] if foreign else 'a reduction'}, but may use only its two arguments and numbers. "
            "Pass anything else as a part of the values."
        )
    return combined
