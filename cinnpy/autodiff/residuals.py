"""Cuts a forward and a backward pass apart, for callers that run them as two kernels."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from cinnpy.ir.expr import Buffer, Load
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.walk import load_rewriter
from cinnpy.language.group import TensorGroup
from cinnpy.language.tensor import Tensor


def residuals(outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Buffer]:
    """The forward results that the gradients read and that are dear to compute again, in a repeatable order.

    Those are the results of reductions, scans, scatters and cycles, and the outputs, which are stored anyway.
    """
    forward, free = set(TensorGroup(outputs).graph), {x.buffer for x in outputs}

    def is_kept(buffer: Buffer) -> bool:
        owner = buffer.tensor.owner
        is_dear = buffer in free or owner.nesting or not all(block.is_elementwise for block in owner.blocks)
        return owner in forward and bool(owner.blocks and is_dear)

    found: dict[Buffer, None] = {}
    seen, pending = set[Tensor](), [x.owner for x in gradients]
    while pending:
        if (tensor := pending.pop()) not in seen:
            seen.add(tensor)
            reads = [buffer for block in tensor.blocks for buffer in block.reads]
            found |= dict.fromkeys(filter(is_kept, reads))
            pending += [buffer.tensor.owner for buffer in reads if buffer not in found]
    return list(found)


def read_instead(gradients: Collection[Tensor], saved: Mapping[Buffer, Tensor]) -> None:
    """Changes the stages of the gradients, which nothing else may use, to read the saved copies of residuals."""
    rule = load_rewriter(lambda x: Load(saved[x.buffer].buffer, x.indices) if x.buffer in saved else x)
    seen, pending = set[Tensor](), list(gradients)
    while pending:
        if (tensor := pending.pop()) not in seen:
            seen.add(tensor)
            tensor.blocks = tuple(
                replace(
                    block,
                    axes=tuple(replace(axis, extent=rule(axis.extent)) for axis in block.axes),
                    formula=Formula.of(*map(rule, block.formula.exprs)),
                )
                for block in tensor.blocks
            )
            pending += tensor.inputs
