"""The rule-based auto-scheduler. It only reads the program's structure and calls the public primitives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar, cast

from cinnpy.auto.choices import Choices
from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.cpu.rules import schedule_for_cpu
from cinnpy.auto.structure import is_as_lowered
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Var
from cinnpy.ir.support.locks import critical_section
from cinnpy.schedule import Schedule

__all__ = ["Choices", "apply_rules"]

S = TypeVar("S", bound=Schedule)


def apply_rules(schedule: S, choices: Choices, sizes: Mapping[Var, int]) -> S:
    """Applies the rules to an unscheduled module. `choices` can override their tunable decisions."""
    ctx = ScheduleContext(schedule, choices, sizes)
    for site in ctx.tree.all_sites():
        if not is_as_lowered(ctx, site):
            raise ScheduleError(
                f"auto_schedule: the loops of {site.name} have been scheduled already. Give it the module that "
                "cn.lower returned, and edit the result."
            )
    if schedule.module.target.is_gpu:
        with critical_section():
            from cinnpy.auto.gpu.rules import schedule_for_gpu

        schedule_for_gpu(ctx)
    else:
        schedule_for_cpu(ctx)
    return cast(S, ctx.s)
