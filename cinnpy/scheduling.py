"""The public `Schedule`, which adds the views to the primitives, and `auto_schedule`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cinnpy import schedule
from cinnpy.auto import Choices, apply_rules
from cinnpy.auto.context import ScheduleContext
from cinnpy.auto.cpu.rules import schedule_block
from cinnpy.ir import expr
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.locks import collector_paused, critical_section
from cinnpy.language.value import Var
from cinnpy.schedule.handles import BlockLike, Loop

if TYPE_CHECKING:
    from cinnpy.ir.printing.diagram import Diagram
    from cinnpy.views.explain import Findings
    from cinnpy.views.figures import Picture
    from cinnpy.views.history import History
    from cinnpy.views.listing import Listing


class Schedule(schedule.Schedule):
    __doc__ = schedule.Schedule.__doc__

    def history(self) -> History:
        """Each step so far, with what it changed in the IR."""
        with critical_section():
            from cinnpy.views.history import History

        return History.of(self)

    def graph(self) -> Diagram:
        """The current dataflow graph, with a box round the tensors of each GPU kernel or CPU loop nest."""
        with critical_section():
            from cinnpy.views.graph import graph_of

        return graph_of(self.module)

    def picture(self, /, *args: Any, **sizes: int) -> Picture:
        """The order in which each tensor's elements are computed, and by which thread, from a run of the interpreter.

        Give the kernel's arguments, or its symbolic sizes by name. They must be small.
        """
        with critical_section():
            from cinnpy.views.picture import picture_of

        return picture_of(self.module, args, sizes)

    def explain(self, /, **sizes: int) -> Findings:
        """What will be slow, why, and tried steps that mend it. Symbolic sizes are 1024 unless given by name."""
        with critical_section():
            from cinnpy.views.explain import explain

        return explain(self, sizes, lambda known: _Rules(self._state.initial.module, known))

    def listing(self, where: BlockLike | Loop | None = None, /, **sizes: int) -> Listing:
        """The assembly or CUDA C of one block or loop, or of them all, beside its IR. Sizes are as for `explain`."""
        with critical_section():
            from cinnpy.views.listing import listing

        return listing(self, where, sizes)

    def _repr_html_(self) -> str:
        return self.module._repr_html_()


@dataclass(frozen=True)
class _Rules:
    module: Module
    sizes: Mapping[expr.Var, int]

    def automatic(self) -> Schedule | None:
        """None if the module had been scheduled before the first step."""
        with contextlib.suppress(ScheduleError):
            return schedule_with(self.module, Choices(), self.sizes)
        return None

    def schedule_block(self, s: schedule.Schedule, name: str) -> None:
        schedule_block(ScheduleContext(s, Choices(), self.sizes), name)


def auto_schedule(module: Module, sizes: Mapping[Var, int] | None = None) -> Schedule:
    """A rule-based schedule, whose trace can be printed, edited and replayed.

    `sizes` gives typical values of symbolic sizes. They guide the choice of tiles. The result is right for all sizes.
    """
    given: Mapping[Any, Any] = {} if sizes is None else sizes
    if not isinstance(given, Mapping) or not all(
        isinstance(x, Var) and hasattr(n, "__index__") for x, n in given.items()
    ):
        raise ScheduleError(f"sizes must map Vars to whole numbers, as in {{n: 1024}}, not {sizes!r}.")
    return schedule_with(module, Choices(), {var.node: int(size) for var, size in given.items()})


@collector_paused()
def schedule_with(module: Module, choices: Choices, sizes: Mapping[expr.Var, int]) -> Schedule:
    return apply_rules(Schedule(module), choices, sizes)
