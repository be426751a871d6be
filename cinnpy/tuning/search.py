"""Local search: proposes the best schedule so far with one decision changed, and then random mutations."""

from __future__ import annotations

import itertools
import json
import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cinnpy.auto import Choices
from cinnpy.ir.errors import CinnError
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.module import Module
from cinnpy.scheduling import schedule_with
from cinnpy.tuning.records import Record, canonical

_PARENTS = 4
_MUTATIONS = 200  # after this many mutations with no new schedule, the search space counts as exhausted


@dataclass(frozen=True)
class Candidate:
    trace: str
    choices: Mapping[str, Any]


class Search:
    def __init__(self, module: Module, sizes: Mapping[Var, int], seed: int) -> None:
        self._module, self._sizes, self._random = module, sizes, random.Random(seed)
        # The options, keyed by the JSON of each set of choices tried.
        self._offered: dict[str, dict[str, list[Any]]] = {}
        self.schedule = schedule_with(module, choices := Choices({}), sizes)
        self._offered["{}"] = choices.offered
        self.rule = Candidate(canonical(self.schedule.trace.to_json()), {})
        self._seen = {self.rule.trace}
        self._ranked: list[tuple[float, Candidate]] = [(1.0, self.rule)]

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
            self._ranked = [entry for entry in self._ranked if entry[1].trace != record.trace]
            self._ranked += [] if record.failure else [(record.ratio, Candidate(record.trace, record.choices))]
            self._ranked.sort(key=lambda entry: entry[0])

    def propose(self, deadline: float) -> Candidate | None:
        """A schedule not seen before, or None if the deadline has passed or the search space is exhausted."""
        for choices in itertools.chain(self._neighbours(self._ranked[0][1].choices), self._mutants()):
            if time.monotonic() >= deadline:
                break
            trace = None if _choices_key(choices) in self._offered else self._trace(choices)
            if trace is not None and trace not in self._seen:
                self._seen.add(trace)
                return Candidate(trace, choices)
        return None

    def _trace(self, overrides: Mapping[str, Any]) -> str | None:
        choices = Choices(overrides)
        try:
            return canonical(schedule_with(self._module, choices, self._sizes).trace.to_json())
        except CinnError:
            return None
        finally:
            self._offered[_choices_key(overrides)] = choices.offered

    def _options(self, choices: Mapping[str, Any]) -> dict[str, list[Any]]:
        if _choices_key(choices) not in self._offered:  # choices from a stored record
            self._trace(choices)
        return {key: options for key, options in self._offered[_choices_key(choices)].items() if len(options) > 1}

    def _neighbours(self, choices: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """The choices with one decision changed: every decision's first alternative, then every second, and so on."""
        offered = self._options(choices)
        for rank in range(max(map(len, offered.values()), default=0)):
            for key, options in offered.items():
                if rank < len(options) and options[rank] != choices.get(key, options[0]):
                    yield {**choices, key: options[rank]}

    def _mutants(self) -> Iterator[dict[str, Any]]:
        for _ in range(_MUTATIONS):
            parent = self._random.choice(self._ranked[:_PARENTS])[1].choices
            offered = self._options(parent)
            keys = self._random.sample(list(offered), min(len(offered), self._random.randint(1, 3)))
            yield {**parent, **{key: self._random.choice(offered[key]) for key in keys}}


def _choices_key(choices: Mapping[str, Any]) -> str:
    return json.dumps(choices, sort_keys=True)
