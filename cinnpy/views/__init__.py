"""Ways to look at a schedule or a kernel. They need both schedules and back ends, so they live above them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cinnpy import schedule
from cinnpy.ir.locks import critical_section

if TYPE_CHECKING:
    from cinnpy.ir.diagram import Diagram
    from cinnpy.views.explain import Findings
    from cinnpy.views.figures import Picture
    from cinnpy.views.history import History

__all__ = ["Schedule"]


class Schedule(schedule.Schedule):
    __doc__ = schedule.Schedule.__doc__

    def history(self) -> History:
        """Each step so far, with what it changed in the IR."""
        with critical_section():
            from cinnpy.views.history import History

        return History.of(self)

    def graph(self) -> Diagram:
        """The tensors as they stand, with a box round those of each GPU kernel, or of each loop nest on the CPU."""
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
        """What will be slow, why, and the step that would mend it. Symbolic sizes are 1024 unless given by name."""
        with critical_section():
            from cinnpy.views.explain import explain

        return explain(self._state.initial.module, self.module, sizes)

    def _repr_html_(self) -> str:
        return self.module._repr_html_()
