"""Checks a candidate's result against the rule's, and times the two side by side."""

from __future__ import annotations

import math
import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cinnpy.backends.kernel import Kernel
from cinnpy.backends.runtime.arrays import Array, allocate
from cinnpy.backends.runtime.binding import bind
from cinnpy.backends.runtime.thread_count import set_num_threads
from cinnpy.compiler import build
from cinnpy.ir import serialize
from cinnpy.ir.expr import Var
from cinnpy.ir.support.locks import critical_section
from cinnpy.schedule import Trace
from cinnpy.scheduling import Schedule

_ROUND_SECONDS = 0.005
_HOPELESS = 2  # times the rule's time
_POISON = 0xA5


@dataclass(frozen=True)
class Problem:
    """All that another process needs in order to measure."""

    module: str  # serialised
    rule: str  # the JSON of a trace
    args: tuple[Any, ...]
    threads: int
    timeout: float | None


@dataclass(frozen=True)
class Outcome:
    """A candidate's time over the rule's, or why it has none."""

    ratio: float = math.inf
    failure: str | None = None


class Bench:
    def __init__(self, problem: Problem) -> None:
        set_num_threads(problem.threads)
        self._module = serialize.loads(problem.module)
        self._binding = bind(self._module.signature, problem.args)
        rule, self._timed_args = self._built(problem.rule), self._fresh_args()
        self._expected = self._results(rule)
        self._time_rule = self._timer(rule)

    def measure(self, trace: str, rounds: int) -> Outcome:
        kernel = self._built(trace)
        if not all(map(agrees, self._results(kernel), self._expected)):
            return Outcome(failure="its result differs from the rule's")
        # In turns, so that a machine that speeds up or slows down favours neither.
        time_candidate, ratios = self._timer(kernel), list[float]()
        while len(ratios) < rounds and (not ratios or min(ratios) < _HOPELESS):
            ratios.append(time_candidate() / self._time_rule())
        return Outcome(statistics.median(ratios))

    def _built(self, trace: str) -> Kernel:
        schedule = Schedule(self._module)
        Trace.from_json(trace).apply(schedule)
        return build(schedule)

    def _fresh_args(self) -> list[Any]:
        """The arguments, with outputs of their own that no earlier run has left its result in."""
        args: list[Any] = []
        for param in self._module.signature.params:
            value = param.value
            if isinstance(value, Var):
                args.append(self._binding.scalars[value])
            elif param.io == "input":
                args.append(self._binding.passed[value])
            else:
                args.append(output := allocate(self._binding.shapes[value], value.dtype))
                output.reshape(-1).view(np.uint8).fill(_POISON)
                if param.in_place:
                    output[...] = self._binding.passed[value]
        return args

    def _results(self, kernel: Kernel) -> tuple[Array, ...]:
        results = kernel(*self._fresh_args())
        return results if isinstance(results, tuple) else (results,)

    def _timer(self, kernel: Kernel) -> Callable[[], float]:
        if self._module.target.is_gpu:
            return partial(kernel.benchmark, *self._timed_args)
        timer = timeit.Timer(partial(kernel, *self._timed_args))
        calls = math.ceil(_ROUND_SECONDS / max(min(timer.repeat(2, 1)), 1e-7))
        return lambda: timer.timeit(calls) / calls


def agrees(result: Array, expected: Array) -> bool:
    """Whether they are the same, but for what another order of a floating-point sum can change."""
    if expected.dtype.kind in "biu":
        return bool(np.array_equal(result, expected))
    with critical_section():
        import ml_dtypes

    tolerance = math.sqrt(ml_dtypes.finfo(expected.dtype).eps)  # type: ignore[no-untyped-call]
    result, expected = (x.astype(np.promote_types(x.dtype, np.float32), copy=False) for x in (result, expected))
    # A sum that cancels is as inexact as its neighbours that do not.
    scale = float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    return bool(np.allclose(result, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
