"""Builds `Module.functions`: a `LoweredFunc` for each kernel that the module will be compiled to."""

from __future__ import annotations

from functools import partial

from cinnpy.ir.analysis.aliasing import homes, slots_by_liveness
from cinnpy.ir.expr import Buffer, Var
from cinnpy.ir.expr.walk import free_vars
from cinnpy.ir.nodes.lowered import LoweredFunc, TempBuffer
from cinnpy.ir.nodes.module import Module, functions_of
from cinnpy.ir.nodes.signature import Argument
from cinnpy.ir.nodes.stmt import all_exprs
from cinnpy.ir.planning.gpu import KernelPlan
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.ir.printing.statements import function_text


@functions_of.define
def _functions_of(module: Module) -> list[LoweredFunc]:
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
        scalars += (kernel.host_loop.var,) if kernel.host_loop else ()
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
    text = partial(function_text, kernel.name, args, kernel.body, plan)
    return LoweredFunc(kernel.name, args, temporaries, kernel.body, _text=text)
