"""Tries the laws of a user's reducer on seeded samples. This is a test, and no proof."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import Const, Expr
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.nodes import Combiner
from cinnpy.ir.verify.instances import Instances

_SAMPLES = 256
_TOLERANCE = 2e-3  # of the largest magnitude involved
# Few values, so that ties are common. No three of the floats add up to nearly 0, which would magnify rounding.
_FLOATS = (0.37, 0.81, 1.59, 2.93, -0.53, -1.31, -3.41)
_INTEGERS = (1, 2, 3, 5, 6, 11, 0, -1, -4, -7)

Parts = tuple[Any, ...]  # an array of samples for each accumulator


def check_laws(name: str, combiner: Combiner, samples: Sequence[Const | bool]) -> None:
    """Each of `samples` is the constant that a part always has, or else whether it may be negative."""
    rng = np.random.default_rng(0)
    dtypes = [start.dtype for start in combiner.identity]

    def drawn() -> Parts:
        return tuple(_drawn(rng, *each) for each in zip(samples, dtypes, strict=True))

    def f(a: Parts, b: Parts) -> Parts:
        known: dict[Expr, Any] = dict(zip(combiner.earlier + combiner.later, a + b, strict=True))
        return tuple(np.broadcast_to(x, _SAMPLES) for x in map(Instances(known), combiner.combined))

    e = tuple(_drawn(rng, start, start.dtype) for start in combiner.identity)
    with np.errstate(all="ignore"):
        a, b, c = drawn(), drawn(), drawn()
        laws = [
            ("has the wrong identity", "{f}({e}, {e}) is {left}, not {e}", f(e, e), e),
            ("has the wrong identity", "{f}({e}, {a}) is {left}, not {a}", f(e, a), a),
            ("has the wrong identity", "{f}({a}, {e}) is {left}, not {a}", f(a, e), a),
            ("is not associative", _REGROUPED, f(f(a, b), c), f(a, f(b, c))),
            *[("is not commutative", _SWAPPED, f(a, b), f(b, a))] * combiner.commutes,
        ]
        for problem, example, left, right in laws:
            wrong = np.flatnonzero(np.any([_differs(x, y) for x, y in zip(left, right, strict=True)], axis=0))
            if len(wrong):
                shown = {"e": e, "a": a, "b": b, "c": c, "left": left, "right": right}
                text = example.format(f=name, **{key: _shown(x, wrong[0]) for key, x in shown.items()})
                advice = "Pass commutative=False." if example is _SWAPPED else _ADVICE
                raise DefinitionError(f"{name} {problem}: {text}.\n\n{advice}")


_REGROUPED = "{f}({f}({a}, {b}), {c}) is {left}, but {f}({a}, {f}({b}, {c})) is {right}"
_SWAPPED = "{f}({a}, {b}) is {left}, but {f}({b}, {a}) is {right}"
_ADVICE = (
    "Schedules rely on this law. If such values never occur, pass checked=False. For any other step, use cn.recurrence."
)


def _drawn(rng: np.random.Generator, sample: Const | bool, dtype: DType) -> Any:
    if isinstance(sample, Const):
        return np.full(_SAMPLES, sample.value, dtype.numpy)
    pool = _FLOATS if dtype.is_float else (0, 1) if dtype.kind == "b" else _INTEGERS
    return rng.choice([x for x in pool if x >= 0 or (sample and dtype.kind != "u")], _SAMPLES).astype(dtype.numpy)


def _differs(x: Any, y: Any) -> Any:
    return ~np.isclose(x, y, _TOLERANCE, _TOLERANCE / 10, equal_nan=True) if x.dtype.kind == "f" else x != y


def _shown(parts: Parts, sample: int) -> str:
    texts = [f"{x[sample]:.6g}" if x.dtype.kind == "f" else str(x[sample]) for x in parts]
    return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"
