"""The checking interpreter: slow, and the oracle for both back ends."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cinnpy.backends.interpreter.blocks import ModuleRun
from cinnpy.backends.interpreter.expressions import Known, held
from cinnpy.backends.interpreter.programs import ProgramRun
from cinnpy.backends.runtime.binding import bind
from cinnpy.backends.runtime.staging import stage
from cinnpy.ir.analysis.tree import sites_in
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import Buffer, Expr
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.planning.gpu import bound_loops
from cinnpy.ir.support.locks import critical_section


class Interpreter:
    """Called like a kernel, but runs in Python and checks every step.

    It raises a `CinnError` for an out-of-range or uninitialised access, an output element that is never written, a race
    or a divergent barrier, and then leaves the outputs as they were. A GPU module is lowered and run as threads. If
    `build` would refuse it, its loops are run in order instead, and `refusal` says why. A given `program` is run as is.
    """

    def __init__(self, module: Module, program: Program | None = None) -> None:
        self.module, self.program = module, program
        self.refusal: str | None = None
        if program is None and module.target.is_gpu:
            self._lower()

    def _lower(self) -> None:
        with critical_section():
            from cinnpy.ir.passes.pipeline import lower_to_program

        try:
            self.program = lower_to_program(self.module)
        except ScheduleError as error:
            self.refusal = str(error).partition("\n")[0].removeprefix("build: ")
            # A module with no bound loop has no threads to check, so nothing is lost.
            if any(bound_loops(site.loops) for site in sites_in(self.module.body)):
                warnings.warn(
                    f"{self.module.name} is interpreted loop by loop, with no check of its threads, barriers or "
                    f"memories, because build refuses it: {self.refusal}",
                    stacklevel=4,
                )

    def __call__(self, *args: Any) -> Any:
        signature = self.module.signature
        binding = bind(signature, args)
        staged = stage(binding)
        read = [param.value for param in signature.params if param.io == "input" or param.in_place]
        arrays = {buffer: np.asarray(array, order="C") for buffer, array in staged.arrays.items() if buffer in read}
        scalars: dict[Expr, Any] = {var: held(value, var.dtype) for var, value in binding.scalars.items()}
        for buffer, array in arrays.items():
            scalars.update(zip(buffer.strides or (), [step // array.itemsize for step in array.strides], strict=False))
        with np.errstate(all="ignore"):
            if self.program is None:
                replaces = {new: old for old, new in self.module.shares}
                for buffer in [out for out in signature.outputs if out in arrays]:
                    oldest = buffer
                    while oldest in replaces:
                        oldest = replaces[oldest]
                    arrays[oldest] = arrays.pop(buffer)
                results = self._module_run(scalars, arrays).run()
            else:
                binding.require(self.program.requirements)
                results = ProgramRun(self.program, scalars, arrays).run()
        for buffer, result in results.items():
            staged.arrays[buffer][...] = result
        return staged.finish()

    def _module_run(self, scalars: Known, arrays: Mapping[Buffer, NDArray[Any]]) -> ModuleRun:
        return ModuleRun(self.module, scalars, arrays)

    def __repr__(self) -> str:
        how = ", loop by loop" if self.refusal else ""
        return f"<Interpreter of {self.module.name} for {self.module.target}{how}>"
