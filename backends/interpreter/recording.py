"""An interpreter that records the order in which elements get their final values, and in which iterations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from cinnpy.backends.interpreter import Interpreter
from cinnpy.backends.interpreter.blocks import ModuleRun
from cinnpy.backends.interpreter.expressions import Element, Known
from cinnpy.backends.interpreter.memory import UNFINISHED, Accessor, Memory
from cinnpy.ir.expr import Buffer, Expr
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.stmt import GPU_VARS, THREAD_AXES, For
from cinnpy.ir.planning.storage import StoragePlan


@dataclass(frozen=True, eq=False)
class Write:
    buffer: Buffer
    element: Element
    iterations: tuple[tuple[For, Any], ...]  # of the parallel and bound loops around it, outermost first
    point: Mapping[Expr, Any]  # the values of all the loops around it


class Recorder(Interpreter):
    """Runs the loops as they are printed, on the GPU too, and adds to `writes`."""

    def __init__(self, module: Module) -> None:
        self.module, self.program = module, None
        self.writes: list[Write] = []

    def _module_run(self, scalars: Known, arrays: Mapping[Buffer, NDArray[Any]]) -> ModuleRun:
        run, windows = ModuleRun(self.module, scalars, arrays), StoragePlan(self.module).windows

        def note(buffer: Buffer, element: Element, accessor: Accessor) -> None:
            # The interpreter computes whole tiles, but the kernel skips the elements that a sliding window reuses.
            window = windows.get(buffer)
            if not (window and any(run.locate(window.kept, run.loops | dict(zip(window.axes, element, strict=True))))):
                self._note(buffer, element, accessor, dict(run.loops))

        class RecordedMemory(Memory):
            def write(self, element: Element, value: Any, accessor: Accessor) -> None:
                super().write(element, value, accessor)
                if value is not UNFINISHED:
                    note(self.buffer, element, accessor)

            def add(self, element: Element, value: Any, accessor: Accessor) -> None:
                super().add(element, value, accessor)
                note(self.buffer, element, accessor)

        run.new_memory = RecordedMemory
        return run

    def _note(self, buffer: Buffer, element: Element, accessor: Accessor, point: Mapping[Expr, Any]) -> None:
        loops = [(team.source, at) for team, at in accessor.items() if isinstance(team.source, For)]
        innermost = {loop.kind: loop for loop, _ in loops}
        # The threads fill a shared tile once, cooperatively, although it is printed inside their loops.
        unused = [(x, at) for x, at in loops if x.kind in GPU_VARS and innermost[x.kind] is not x]
        is_shared = self.module.storage_of(buffer).memory == "shared"
        if not (is_shared and any(at for loop, at in unused if loop.kind in THREAD_AXES)):
            kept = [pair for pair in loops if pair[0].kind != "vectorize" and pair not in unused]
            self.writes.append(Write(buffer, element, tuple(kept), point))
