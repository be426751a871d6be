"""A kernel for the CPU."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cinnpy.backends.cache import cached
from cinnpy.backends.kernel import Kernel, Timing
from cinnpy.backends.llvm.entry.calls import Caller, Compiled
from cinnpy.backends.llvm.entry.loading import natively_callable
from cinnpy.backends.llvm.machine import Machine
from cinnpy.backends.llvm.runtime.pool import GuestRuntime
from cinnpy.backends.runtime.binding import bind
from cinnpy.ir import serialize
from cinnpy.ir.errors import BackendError
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.support.caching import cached_property
from cinnpy.ir.support.dump import dump
from cinnpy.ir.support.locks import critical_section


def machine_for(module: Module) -> Machine:
    """A module that was scheduled for one host may be built on another, which need not have its instructions."""
    machine = Machine.of(module.target)
    for each in module.tensorized:
        if missing := machine.lacks(each.intrinsic.features):
            raise BackendError(
                f"{module.name} uses the instruction {each.intrinsic.name}, which needs {' and '.join(missing)}, and "
                f"this {machine.cpu} processor lacks that. Schedule it again here."
            )
    return machine.including(module.features)


@natively_callable
class CpuKernel(Kernel):
    def __init__(self, module: Module, program: Program | None = None) -> None:
        """If `program` is given, it is compiled instead of lowering `module`, and the cache is bypassed."""
        super().__init__(module)
        self._machine = machine = machine_for(module)
        if program is None:
            object_code, metadata = cached([module, *machine.cache_key], self._compile)
        else:
            self._program = program
            object_code, metadata = self._compile()
        self._caller = None
        if machine.runs_on_host:
            self._caller = Caller(module.signature, Compiled(object_code, *serialize.unpack(metadata.decode(), module)))
            self._caller.attach(self)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        # `kernel(...)` goes straight to the native entry, if there is one.
        return self._runnable().call(*args, **keywords)

    def map(self, *args: Any) -> list[Any]:
        return self._runnable().map(args)

    @cached_property
    def source(self) -> str:
        with critical_section():
            from cinnpy.backends.llvm.codegen.core import emit_core

        return str(emit_core(self._program, self._machine))

    @cached_property
    def asm(self) -> str:
        return self._machine.assembly(self.source)

    def export(self, path: str | os.PathLike[str]) -> list[Path]:
        with critical_section():
            from cinnpy.backends.llvm.export import export

        return export(self._program, self.source, self._machine, self.module.features, path)

    def _use_runtime(self, runtime: GuestRuntime) -> None:
        """The caller keeps `runtime` alive."""
        self._runnable().use_runtime(ctypes.addressof(runtime))

    def _time_stages(self, args: Sequence[Any]) -> Timing:
        with critical_section():
            from cinnpy.backends.llvm.sampling import time_stages

        scalars = bind(self.module.signature, args).scalars
        return time_stages(self, self._program, args, scalars, partial(CpuKernel, self.module))

    @cached_property
    def _program(self) -> Program:
        """Lowered lazily: a kernel that comes from the cache and is only called never needs it."""
        with critical_section():
            from cinnpy.ir.passes.pipeline import lower_to_program

        return lower_to_program(self.module)

    def _compile(self) -> list[bytes]:
        program = self._program
        metadata = serialize.pack((program.failures, program.may_alias, program.externs), self.module)
        dump(self.module.name, "llvm", lambda: self.source, "ll")
        dump(self.module.name, "assembly", lambda: self.asm, "s")
        return [self._machine.object_code(self.source), metadata.encode()]

    def _runnable(self) -> Caller:
        if self._caller is None:
            raise BackendError(
                f"{self.module.name} was built for {self.module.target}, which has instructions that this "
                f'{Machine.host().cpu} processor lacks. Lower it with target="cpu" to run it here, or export it.'
            )
        return self._caller
