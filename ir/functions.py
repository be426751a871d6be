"""A module seen as the functions that it will be compiled to."""

from __future__ import annotations

from dataclasses import dataclass, field

from cinnpy.ir import index
from cinnpy.ir.aliasing import homes, slots_by_liveness
from cinnpy.ir.expr import Buffer, Const, Expr, Var
from cinnpy.ir.gpu import KernelPlan
from cinnpy.ir.locks import critical_section
from cinnpy.ir.module import Module
from cinnpy.ir.printer import function_text
from cinnpy.ir.signature import Argument
from cinnpy.ir.stmt import Body, all_exprs
from cinnpy.ir.storage import StoragePlan
from cinnpy.ir.walk import free_vars


@dataclass(frozen=True)
class TempBuffer:
    """Memory that a function has for itself. `tensors` names those that are stored in it, one after another."""

    name: str
    shape: tuple[int | Expr, ...]
    dtype: str
    memory: str
    tensors: tuple[str, ...]

    @staticmethod
    def holding(buffers: list[Buffer]) -> TempBuffer:
        first = buffers[0]
        shape, dtype = first.shape, first.dtype.name
        if any(buffer.size is not first.size or buffer.dtype is not first.dtype for buffer in buffers):
            size = first.size * first.dtype.itemsize
            for buffer in buffers:
                size = index.maximum(size, buffer.size * buffer.dtype.itemsize)
            shape, dtype = (size,), "uint8"
        extents = tuple(extent.value if isinstance(extent, Const) else extent for extent in shape)
        return TempBuffer(first.name, extents, dtype, first.memory, tuple(buffer.name for buffer in buffers))


@dataclass(frozen=True, eq=False, repr=False)
class LoweredFunc:
    """One kernel. `args` holds its scalars, then its buffers, each with a `name` and an `io`."""

    name: str
    args: list[Argument]
    temp_buffers: list[TempBuffer]
    body: Body
    _plan: StoragePlan = field(kw_only=True)

    def __repr__(self) -> str:
        return function_text(self.name, self.args, self.body, self._plan)

    def _repr_html_(self) -> str:
        with critical_section():
            from cinnpy.ir.display import code_html

        return code_html(self)


def functions_of(module: Module) -> list[LoweredFunc]:
    plan = StoragePlan(module)
    return [_function(kernel, plan) for kernel in plan.kernels]


def _function(kernel: KernelPlan, plan: StoragePlan) -> LoweredFunc:
    signature, tree = plan.module.signature, plan.tree
    home = homes(plan.module.shares)
    written = {home.get(buffer, buffer): None for site in kernel.sites for buffer in site.block.buffers}
    used = {home.get(buffer, buffer): None for site in kernel.sites for buffer in site.block.reads} | written

    def crosses_kernels(buffer: Buffer) -> bool:
        return any(plan.kernel_of[site.name] is not kernel for site in tree.writers(buffer) + tree.readers(buffer))

    listed = dict.fromkeys(signature.buffers)
    passed = [buffer for buffer in listed if buffer in used or not plan.module.target.is_gpu]
    passed += [buffer for buffer in used if buffer not in listed and crosses_kernels(buffer)]
    scalars: tuple[Var, ...] = signature.scalars
    if plan.module.target.is_gpu:
        exprs = [x for site in kernel.sites for x in site.block.formula.exprs] + all_exprs(kernel.body)
        needed = free_vars([*exprs, *[x for buffer in passed for x in buffer.shape + (buffer.strides or ())]])
        scalars = tuple(var for var in scalars if var in needed)
    args = [Argument(var) for var in scalars] + [Argument(x, "output" if x in written else "input") for x in passed]

    position = {nest: k for k, nest in enumerate(kernel.body)}
    lives, inner = [], []
    for buffer in written:
        if buffer not in passed:
            placement = plan.placements[buffer]
            stored = [buffer, *[old for old, new in home.items() if new is buffer]]
            steps = [position.get(site.nest, 0) for x in stored for site in tree.writers(x) + tree.readers(x)]
            if placement.scope:
                inner.append([placement.buffer])
            else:
                lives.append((placement.buffer, min(steps), max(steps)))
    temporaries = [TempBuffer.holding(slot) for slot in slots_by_liveness(lives) + inner]
    return LoweredFunc(kernel.name, args, temporaries, kernel.body, _plan=plan)
