"""Checks a candidate's result against the baseline (the rule-based schedule), and times the two side by side."""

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
_GIVE_UP_RATIO = 2  # stop timing a candidate whose best round is this many times slower than the baseline
_POISON = 0xA5


@dataclass(frozen=True)
class Problem:
    """Everything that a worker process needs to measure candidates."""

    module: str  # serialised
    rule: str  # the baseline schedule's trace, as JSON
    args: tuple[Any, ...]
    threads: int
    timeout: float | None


@dataclass(frozen=True)
class Strided:
    """A view that a kernel reads in place. Pickling alone would make it dense."""

    values: Array
    strides: tuple[int, ...]

    def array(self) -> Array:
        values = self.values
        reaches = [(n - 1) * step for n, step in zip(values.shape, self.strides, strict=True)]
        memory = np.zeros(sum(map(abs, reaches)) + values.itemsize, np.uint8)
        view = np.ndarray(values.shape, values.dtype, memory, -sum(min(x, 0) for x in reaches), self.strides)
        view[...] = values
        return view


@dataclass(frozen=True)
class Outcome:
    """A candidate's time divided by the baseline's, or the reason why it failed."""

    ratio: float = math.inf
    failure: str | None = None


class Bench:
    def __init__(self, problem: Problem) -> None:
        set_num_threads(problem.threads)
        self._module = serialize.loads(problem.module)
        self._binding = bind(self._module.signature, [x.array() if isinstance(x, Strided) else x for x in problem.args])
        rule, self._timed_args = self._build(problem.rule), self._fresh_args()
        self._expected = self._results(rule)
        self._reference = self._timer(rule), 1.0  # what candidates are timed beside, and its ratio to the baseline

    def measure(self, trace: str, rounds: int) -> Outcome:
        kernel = self._build(trace)
        if not all(map(agrees, self._results(kernel), self._expected)):
            return Outcome(failure="its result differs from the rule's")
        # Interleave the timings, so that drift in the machine's speed favours neither.
        time_candidate, (time_reference, scale), ratios = self._timer(kernel), self._reference, list[float]()
        while len(ratios) < rounds and (not ratios or min(ratios) < _GIVE_UP_RATIO):
            ratios.append(time_candidate() / time_reference())
        ratio = statistics.median(ratios)
        if ratio * _GIVE_UP_RATIO < 1:  # a slow baseline would use up the time
            self._reference = time_candidate, ratio * scale
        return Outcome(ratio * scale)

    def _build(self, trace: str) -> Kernel:
        schedule = Schedule(self._module)
        Trace.from_json(trace).apply(schedule)
        return build(schedule)

    def _fresh_args(self) -> list[Any]:
        """The arguments, with new, poisoned output arrays, so that an earlier run's result cannot pass the check."""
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
    """Whether the arrays are equal, up to the rounding differences of a reordered floating-point sum."""
    if expected.dtype.kind in "biu":
        return bool(np.array_equal(result, expected))
    with critical_section():
        import ml_dtypes

    tolerance = math.sqrt(ml_dtypes.finfo(expected.dtype).eps)  # type: ignore[no-untyped-call]
    result, expected = (x.astype(np.promote_types(x.dtype, np.float32), copy=False) for x in (result, expected))
    # Use an absolute tolerance: a sum that cancels has as much absolute error as the largest results.
    scale = float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    return bool(np.allclose(result, expected, rtol=0, atol=tolerance * scale, equal_nan=True))
