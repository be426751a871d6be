"""The error for a sliding window, a prefetch or an instruction that is not valid on the loop tree."""

from __future__ import annotations

from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Var


class UnmetHint(ScheduleError):
    """`culprit` is the variable of the loop, or the name of the block, that makes the annotation invalid."""

    def __init__(self, problem: str, advice: str = "", culprit: Var | str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.advice, self.culprit = problem, advice, culprit
