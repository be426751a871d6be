"""`tune`: the driver that connects the search, the measurements and the stored records."""

from __future__ import annotations

import math
import numbers
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from cinnpy.backends.runtime.arrays import Array
from cinnpy.backends.runtime.binding import Binding, bind, is_required
from cinnpy.backends.runtime.thread_count import get_num_threads
from cinnpy.ir import serialize
from cinnpy.ir.errors import ArgumentError, DefinitionError
from cinnpy.ir.expr import Buffer, Var
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.locks import critical_section
from cinnpy.language.value import python_number
from cinnpy.scheduling import Schedule
from cinnpy.tuning.bench import Outcome, Problem, Strided
from cinnpy.tuning.records import Record, Records, announce_result, key_of
from cinnpy.tuning.search import Candidate, Search
from cinnpy.tuning.spaces import RuleSpace, ScheduleFunction, UserSpace
from cinnpy.tuning.worker import Worker, measure_batch

_SEARCH_ROUNDS, _FINAL_ROUNDS = 3, 15
_FINALISTS = 3
_MAX_WINNING_RATIO = 0.98  # a smaller gain may be noise
_BATCH = 4  # candidates per executor task, to amortize starting a worker process


def tune(
    module: Module,
    *args: Any,
    schedule: ScheduleFunction | None = None,
    seconds: float = 30,
    executor: Executor | None = None,
    jobs: int = 4,
    timeout: float | None = None,
    records: str | os.PathLike[str] | None = None,
    progress: bool = True,
    seed: int = 0,
) -> Schedule:
    """The fastest schedule found for `kernel(*args)` in about `seconds`, or `auto_schedule`'s if none beats it.

    With `schedule`, the search is among that function's choices. `schedule(s, choose)` applies steps to `s`, and
    `choose(name, options)` returns one of the options. A refused step discards that candidate.

    Candidates are checked and timed in a worker process, with `timeout` seconds each, or in up to `jobs` tasks of
    `executor` at a time. Measurements go to the file `records`, by default in the cache folder. A search that was
    interrupted resumes from them, and a finished one with at least as many seconds is reused. `args` are not modified.
    """
    _check_options(module, seconds, executor, jobs, timeout)
    seconds, jobs, timeout, seed = map(python_number, (seconds, jobs, timeout, seed))
    binding = bind(module.signature, _on_host(module, args))
    sizes = {var: int(size) for var, size in binding.scalars.items() if var in module.signature.sizes}
    for buffer, view in binding.views.items():
        sizes |= zip(buffer.strides or (), view.element_strides, strict=False)
    space = RuleSpace(module, sizes) if schedule is None else UserSpace(module, schedule)
    search, store = Search(space, seed, seconds), Records(_key(module, binding), records)
    rule, past = search.digest, store.read()
    # Only the rules' search can use what another search has found.
    results = [record for record in past if record.budget is not None and (schedule is None or record.rule == rule)]
    for result in results[-1:]:
        if result.rule == rule and (result.budget or 0) >= seconds and (stored := result.replayed(module)):
            if result is not [record for record in past if record.budget is not None][-1]:
                store.add(result)  # `jit` takes the last
                announce_result()
            return stored
    for record in past:
        if record.rule == rule:
            search.learn(record)
    problem = Problem(serialize.dumps(module), search.rule.trace, _portable(binding), get_num_threads(), timeout)
    worker, began = Worker(problem), time.monotonic()

    def measure(candidates: Sequence[Candidate], rounds: int) -> Iterator[Record]:
        traces = [candidate.trace for candidate in candidates]
        outcomes = (
            (worker.measure(x, rounds) for x in traces)
            if executor is None
            else _measure_on_executor(executor, problem, traces, rounds)
        )
        for candidate, outcome in zip(candidates, outcomes, strict=True):
            record = Record(candidate.trace, candidate.choices, rule, outcome.ratio, outcome.failure)
            store.add(record)
            search.learn(record)
            show(search.best_ratio)
            yield record

    @critical_section()  # tqdm has a global lock
    def show(ratio: float) -> None:
        bar.set_postfix_str(f"{1 / ratio:.2f}x the rule's speed", refresh=False)
        bar.update(min(time.monotonic() - began, seconds) - bar.n)

    layout = "{l_bar}{bar}| {n:.0f}/{total:.0f} s{postfix}"
    with critical_section():
        from tqdm import tqdm  # tqdm.auto warns in a notebook that lacks ipywidgets

        bar = tqdm(total=seconds, desc=f"Tuning {module.name}", bar_format=layout, disable=not (progress and seconds))
    try:
        # A winner measured against a different baseline is still a valid schedule, and may still be the best.
        batch = [Candidate(x.trace, x.choices) for x in results[-1:] if x.rule != rule and x.trace != search.rule.trace]
        while batch := batch or _proposals(search, 1 if executor is None else jobs * _BATCH, began + seconds):
            list(measure(batch, _SEARCH_ROUNDS))
            batch = []
        # The minimum of many noisy timings is biased low, so the finalists are timed again, for more rounds.
        winners = [x for x in measure(search.leaders(_FINALISTS), _FINAL_ROUNDS) if x.ratio < _MAX_WINNING_RATIO]
        best = min(
            winners, key=lambda record: record.ratio, default=Record(search.rule.trace, search.rule.choices, rule, 1.0)
        )
        store.add(replace(best, budget=float(seconds)))
        show(best.ratio)
        announce_result()
    finally:
        with critical_section():
            worker.close()
            bar.close()
    return (winners and best.replayed(module)) or search.schedule


def _check_options(module: object, seconds: Any, executor: object, jobs: Any, timeout: Any) -> None:
    if not isinstance(module, Module):
        raise DefinitionError(
            f"tune takes a Module, not {type(module).__name__}. Make one with cn.lower, or with a jit function's lower."
        )
    if not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) < math.inf:
        raise ArgumentError(f"seconds must be a finite number that is at least 0, not {seconds!r}.")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and 0 < float(timeout) < 1e8):
        raise ArgumentError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
    if not isinstance(jobs, numbers.Integral) or jobs < 1:
        raise ArgumentError(f"jobs must be a whole number that is at least 1, not {jobs!r}.")
    if executor is not None and not isinstance(executor, Executor):
        raise ArgumentError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )


def _key(module: Module, binding: Binding) -> dict[str, Any]:
    return key_of(module, [int(binding.scalars[x]) for x in module.signature.scalars if x in module.signature.sizes])


def _on_host(module: Module, args: Sequence[Any]) -> Sequence[Any]:
    if not module.target.is_gpu:
        return args
    with critical_section():
        from cinnpy.backends.cuda.runtime.transfers import host_copies

    return host_copies(module.signature, args)


def _portable(binding: Binding) -> tuple[Any, ...]:
    """The input arguments as numbers and NumPy arrays, which can be sent to a worker process."""

    def array(buffer: Buffer) -> Array | Strided:
        values = binding.views[buffer].as_numpy(buffer.dtype)
        return Strided(values, values.strides) if buffer.strides and values.size else values

    values = [param.value for param in binding.signature.params if is_required(param)]
    return tuple(binding.scalars[x] if isinstance(x, Var) else array(x) for x in values)


def _proposals(search: Search, count: int, deadline: float) -> list[Candidate]:
    batch: list[Candidate] = []
    while len(batch) < count and (candidate := search.propose(deadline)) is not None:
        batch.append(candidate)
    return batch


def _measure_on_executor(executor: Executor, problem: Problem, traces: Sequence[str], rounds: int) -> Iterator[Outcome]:
    futures = [
        executor.submit(measure_batch, problem, traces[k : k + _BATCH], rounds) for k in range(0, len(traces), _BATCH)
    ]
    try:
        for future in futures:
            yield from future.result()
    finally:
        for future in futures:
            future.cancel()
