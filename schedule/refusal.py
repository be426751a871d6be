"""The exception by which a step is refused, and helpers for its message."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

import numpy as np

from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Var
from cinnpy.ir.nodes.stmt import Stmt
from cinnpy.ir.printing.statements import excerpt

_MAX_LINES = 40


class Refusal(Exception):
    """Raised inside a step, and shown as a ScheduleError with the `culprit` loop or block underlined."""

    def __init__(self, problem: str, advice: str = "", culprit: Var | str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.advice, self.culprit = problem, advice, culprit
        self.tree: Tree | None = None  # the tree that the step would have produced, if it got that far

    def as_error(self, call: str, tree: Tree) -> ScheduleError:
        if self.tree is not None and not (isinstance(self.culprit, Var) and self.culprit in tree.paths):
            tree = self.tree
        parts = [f"{call}: {self.problem}."]
        shown: Stmt | None = None
        if isinstance(self.culprit, Var) and self.culprit in tree.paths:
            shown = tree.paths[self.culprit][0]
        elif isinstance(self.culprit, str) and self.culprit in tree.sites:
            shown = tree.sites[self.culprit].nest
        if shown is not None:
            lines = excerpt((shown,), tree.ranges(), self.culprit).split("\n")
            mark = next((k for k, line in enumerate(lines) if set(line) == {" ", "^"}), 0)
            parts.append("\n".join(lines[max(mark - _MAX_LINES // 2, 0) :][:_MAX_LINES]))
        return ScheduleError("\n\n".join([*parts, self.advice] if self.advice else parts))


def suggestion(word: str, choices: Iterable[str]) -> str:
    known = list(choices)
    nearest = [x for x in known if x.lower() == word.lower()] or get_close_matches(word, known, n=1)
    listed = ", ".join(map(repr, known[:20])) + (", ..." if len(known) > 20 else "")
    return f"Did you mean {nearest[0]!r}?" if nearest else f"The choices are {listed}."


def whole_number(value: object, role: str, least: int, most: int) -> int:
    number = int(value) if isinstance(value, np.integer) else value
    if isinstance(number, bool) or not isinstance(number, int) or not least <= number <= most:
        raise Refusal(f"{role} must be a whole number from {least} to {most}, not {value!r}")
    return number


def shown(value: object) -> str:
    """An argument of a step, as it appears in a message."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(shown, value))}]"
    name = getattr(value, "name", None)
    return name if isinstance(name, str) else "..." if callable(value) else repr(value)
