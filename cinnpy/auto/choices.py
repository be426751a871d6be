"""The tunable decisions of the auto-scheduler's rules, which form the tuner's search space."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

_Option = TypeVar("_Option")


class Choices:
    """Overrides for tunable decisions. `offered` records the options of each decision taken, the default first."""

    def __init__(self, overrides: Mapping[str, Any] | None = None) -> None:
        self._overrides = dict(overrides or {})
        self.offered: dict[str, list[Any]] = {}

    def pick(self, key: str, default: _Option, others: Iterable[_Option]) -> _Option:
        """The override for `key` if it is one of the options, and otherwise `default`."""
        options = [default]
        for option in others:
            options += [] if option in options else [option]
        self.offered[key] = options
        chosen: _Option = self._overrides.get(key, default)
        return chosen if chosen in options else default

    def scaled(self, key: str, default: int, unit: int = 1) -> int:
        """Picks a size. The alternatives are 1/4 to 4 times the default, rounded to multiples of `unit`."""
        return self.pick(key, default, [max(round(default * scale / unit), 1) * unit for scale in (0.5, 2, 0.25, 4)])
