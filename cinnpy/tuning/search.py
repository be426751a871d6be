"""Local search: of the schedules one decision away from the best so far, proposes the most promising."""

from __future__ import annotations

import json
import math
import random
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cinnpy.auto import Choices
from cinnpy.compiler import build
from cinnpy.ir.errors import ScheduleError
from cinnpy.scheduling import Schedule
from cinnpy.tuning import surrogate
from cinnpy.tuning.records import Record, canonical, digest
from cinnpy.tuning.spaces import Space, UserSpace

_PARENTS = 2
_WORST = 3  # a ratio that is worse than this, or a failure, teaches no more than this one
_OPTIMISM, _JITTER = 0.7, 0.01  # the standard deviations that a candidate is credited with, and what breaks ties
_LEAST_SECONDS = 5  # to find a first candidate that is not refused

Chosen = Mapping[str, Any]  # the decisions that differ from their defaults


@dataclass(frozen=True)
class Candidate:
    trace: str
    choices: Chosen


class Search:
    """The baseline, `rule`, takes the first option of each decision, or is the first candidate that is not refused."""

    def __init__(self, space: Space, seed: int, seconds: float) -> None:
        self._space, self._random = space, random.Random(seed)
        self._tried: dict[str, tuple[Chosen, dict[str, list[Any]]]] = {}  # with the options that each met
        self._defaults: dict[str, Any] = {}
        self._cycles: dict[str, dict[str, float]] = {}
        self._measured: dict[str, tuple[float, Candidate]] = {}
        self._refusals: list[Exception] = []
        self._seen: set[str] = set()
        choices, self.schedule = self._baseline(time.monotonic() + max(seconds, _LEAST_SECONDS))
        self.rule = Candidate(canonical(self.schedule.trace.to_json()), choices)
        self.digest = digest(self.rule.trace + space.identity(self._tried[_key(choices)][1]))
        self._seen, self._measured = {self.rule.trace}, {self.rule.trace: (1.0, self.rule)}

    def _baseline(self, deadline: float) -> tuple[Chosen, Schedule]:
        choices: Chosen | None = {}
        while choices is not None and (not self._tried or time.monotonic() < deadline):
            if (schedule := self._schedule(choices, must_build=isinstance(self._space, UserSpace))) is not None:
                return choices, schedule
            choices = next(self._neighbours([each for each, _ in self._tried.values()]), None)
        first = self._refusals[0]
        if not isinstance(self._space, UserSpace):
            raise first
        count = (
            f"Each of the {len(self._refusals)} candidates that were tried" if self._refusals[1:] else "The schedule"
        )
        raise ScheduleError(f"{count} was refused. {' '.join(first.__notes__)} {first}".strip()) from first

    @property
    def _ranked(self) -> list[tuple[float, Candidate]]:
        return sorted(self._measured.values(), key=lambda entry: entry[0])

    @property
    def best_ratio(self) -> float:
        return self._ranked[0][0]

    def leaders(self, count: int) -> list[Candidate]:
        """The fastest candidates, at most `count`, of those that measured faster than the baseline."""
        return [candidate for ratio, candidate in self._ranked[:count] if ratio < 1]

    def learn(self, record: Record) -> None:
        """Records a measurement, replacing any earlier one of the same schedule."""
        if record.trace != self.rule.trace:
            self._seen.add(record.trace)
            self._measured[record.trace] = record.ratio, Candidate(record.trace, record.choices)

    def propose(self, deadline: float) -> Candidate | None:
        """A schedule not seen before, or None if the deadline has passed or every one has been seen."""
        while time.monotonic() < deadline:
            parents = [each.choices for _, each in self._ranked[:_PARENTS]]
            pool = [*self._neighbours(parents)] or [*self._neighbours([each for each, _ in self._tried.values()])]
            if not pool:
                break
            for choices in self._by_promise(pool):
                schedule = self._schedule(choices)
                if schedule is not None and (trace := canonical(schedule.trace.to_json())) not in self._seen:
                    self._seen.add(trace)
                    return Candidate(trace, choices)
                if time.monotonic() >= deadline:
                    break
        return None

    def _schedule(self, chosen: Chosen, must_build: bool = False) -> Schedule | None:
        choices = Choices(chosen, is_wide=True)
        try:
            schedule = self._space.schedule(choices)
            if must_build and schedule.module.target.is_gpu:  # a GPU's limits are checked only then
                build(schedule)
        except self._space.refusal as error:
            vars(error).setdefault("__notes__", [])
            self._refusals.append(error.with_traceback(None) if self._refusals else error)
            return None
        finally:
            self._tried[_key(chosen)] = chosen, choices.offered
            for key, options in choices.offered.items():
                self._defaults.setdefault(key, options[0])
            for key, cycles in choices.cycles.items():
                self._cycles[key] = {**cycles, **self._cycles.get(key, {})}
        return schedule

    def _neighbours(self, parents: Sequence[Chosen]) -> Iterator[Chosen]:
        """The choices that have not been tried, and differ from a parent's in one decision."""
        listed = set[str]()
        for parent in parents:
            if _key(parent) not in self._tried:  # it is from a stored record
                self._schedule(parent)
            offered = self._tried[_key(parent)][1]
            kept = {key: option for key, option in parent.items() if option in offered.get(key, ())}
            for key, options in offered.items():
                for option in options:
                    changed = {name: x for name, x in {**kept, key: option}.items() if x != offered[name][0]}
                    if (text := _key(changed)) not in self._tried and text not in listed:
                        listed.add(text)
                        yield changed

    def _by_promise(self, pool: Sequence[Chosen]) -> list[Chosen]:
        known = [
            (self._features(x.choices), math.log(min(ratio, _WORST)) - self._prior(x.choices))
            for ratio, x in self._measured.values()
        ]
        mean, deviation = surrogate.predicted(known, [self._features(x) for x in pool])
        priors = np.array([self._prior(x) + self._random.gauss(0, _JITTER) for x in pool])
        scores = priors + mean - _OPTIMISM * deviation
        return [pool[k] for k in scores.argsort()]

    def _prior(self, chosen: Chosen) -> float:
        """The logarithm of the cost model's ratio. Each of several decisions bears on only a part of the time."""
        prices = [(self._cycles.get(key, {}), option, self._defaults.get(key)) for key, option in chosen.items()]
        ratios = [max(cycles[x], 1) / max(cycles[y], 1) for cycles, x, y in prices if x in cycles and y in cycles]
        return sum(map(math.log, ratios)) / math.sqrt(max(len(self._cycles), 1))

    def _features(self, chosen: Chosen) -> surrogate.Features:
        features = Counter[Hashable]()
        for key, option in chosen.items():
            features.update((key, *word) for word in surrogate.words_of(option))
            features.subtract((key, *word) for word in surrogate.words_of(self._defaults.get(key)))
        # The measurements also say how far the cost model is to be believed.
        return {**features, "the cost model": 4 * self._prior(chosen)}


def _key(choices: Chosen) -> str:
    return json.dumps(choices, sort_keys=True)
