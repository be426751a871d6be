"""The tunable decisions of the auto-scheduler's rules, which form the tuner's search space."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

_Option = TypeVar("_Option")


class Choices:
    """Overrides for tunable decisions. `offered` records the options of each decision taken, the default first.

    With `is_wide`, the rules offer all that the cost model can price. That takes longer, and changes no default.
    """

    def __init__(self, overrides: Mapping[str, Any] | None = None, is_wide: bool = False) -> None:
        self._overrides, self.is_wide = dict(overrides or {}), is_wide
        self.offered: dict[str, list[Any]] = {}
        self.cycles: dict[str, Mapping[str, float]] = {}  # the cost model's, for the decisions that it has priced

    def pick(self, key: str, default: _Option, others: Iterable[_Option]) -> _Option:
        """The override for `key` if it is one of the options, and otherwise `default`."""
        options = self.offered[key] = [default, *[option for option in others if option != default]]
        chosen: _Option = self._overrides.get(key, default)
        return chosen if chosen in options else default

    def priced(self, key: str, default: str, cycles: Mapping[str, float]) -> str:
        self.cycles[key] = cycles
        return self.pick(key, default, cycles)

    def scaled(self, key: str, default: int, unit: int = 1) -> int:
        """Picks a size. The alternatives are 1/4 to 4 times the default, rounded to multiples of `unit`."""
        sizes = [max(round(default * scale / unit), 1) * unit for scale in (0.5, 2, 0.25, 4)]
        return self.pick(key, default, dict.fromkeys(sizes))
