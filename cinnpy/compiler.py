"""`build` and `interpret`, which turn a module or a schedule into a callable."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cinnpy.backends.kernel import Kernel, build_kernel
from cinnpy.ir.errors import BackendError, DefinitionError
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.locks import collector_paused, critical_section
from cinnpy.vetting import vet

if TYPE_CHECKING:
    from cinnpy.backends.interpreter import Interpreter
    from cinnpy.schedule import Schedule


@build_kernel.define
@collector_paused()
def build(program: Module | Schedule, emulate: bool = False) -> Kernel:
    """Compiles a module, or the current state of a schedule, for its target.

    Building for CUDA needs no GPU, but calling the kernel does. With `emulate`, the kernel instead runs its CUDA C on
    the CPU, on NumPy arrays, which needs a C++ compiler.
    """
    module = _module_of(program, "build")
    if module.target.is_gpu:
        with critical_section():
            from cinnpy.backends.cuda.kernel import build_cuda

        return build_cuda(module, emulate)
    if emulate:
        raise BackendError(f'emulate=True runs CUDA C, but {module.name} is for the CPU. Lower it with target="cuda".')
    with critical_section():
        from cinnpy.backends.llvm.kernel import CpuKernel, machine_for

    machine_for(module)
    for each in module.tensorized:  # a stored module may have been scheduled on another processor
        vet(each.intrinsic, module.target)
    return CpuKernel(module)


def interpret(program: Module | Schedule) -> Interpreter:
    """A reference interpreter for the program. It is called like a kernel, but runs slowly in Python.

    It reports out-of-range and uninitialised accesses, races and divergent barriers.
    """
    with critical_section():
        from cinnpy.backends.interpreter import Interpreter

    return Interpreter(_module_of(program, "interpret"))


def _module_of(program: object, caller: str) -> Module:
    module = getattr(program, "module", program)
    if not isinstance(module, Module):
        raise DefinitionError(
            f"{caller} takes a Schedule or a Module, not {type(program).__name__}. "
            "Make a module with lower(name, [inputs..., outputs...])."
        )
    return module
