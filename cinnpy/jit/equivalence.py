"""Checks that a symbolic trace, with values substituted for its symbols, is the same program as a constant trace."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cinnpy.ir.expr import Buffer, Const, Expr, Fault, Load, Select, Var
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.walk import Rewriter
from cinnpy.ir.nodes.block import Block
from cinnpy.jit.arguments import structure
from cinnpy.jit.calls import Traced
from cinnpy.language.tensor import Tensor


def bindings(general: Traced, special: Traced, leaves: Sequence[Any]) -> dict[Var, Expr] | None:
    """The substitution that turns `general` into `special`, or None if bit-identical results cannot be shown.

    Python code can treat a symbol and a number differently in too many ways to list, so the traces are compared.
    """
    values: dict[Var, Expr] = {}
    counterparts: dict[Buffer, Buffer] = {}
    for position, param in general.params.items():
        other: Any = special.params.get(position)
        if isinstance(param, Tensor):
            counterparts[param.buffer] = other.buffer
            for extent, size in zip(param.buffer.shape, other.buffer.shape, strict=True):
                if (values.setdefault(extent, size) if isinstance(extent, Var) else extent) is not size:
                    return None
        else:
            values[param.node] = Const(leaves[position], param.node.dtype) if other is None else other.node
    if structure(general.form, int) != structure(special.form, int):
        return None
    pairs = _pair_stages(list(zip(general.outputs, special.outputs, strict=True)), counterparts)
    return values if pairs is not None and all(_same_tensor(*pair, values, counterparts) for pair in pairs) else None


def _pair_stages(
    pending: list[tuple[Tensor, Tensor]], counterparts: dict[Buffer, Buffer]
) -> list[tuple[Tensor, Tensor]] | None:
    """Pairs up the corresponding stages of two graphs, also in `counterparts`. None if the structures differ."""
    pairs, seen = [], set[Tensor]()
    while pending:
        a, b = pair = pending.pop()
        if a.buffer not in counterparts or (a.blocks and a not in seen and counterparts[a.buffer] is b.buffer):
            if not a.blocks or len(a.blocks) != len(b.blocks) or len(a.inputs) != len(b.inputs):
                return None
            if a.nesting != b.nesting or [len(x.buffers) for x in a.blocks] != [len(x.buffers) for x in b.blocks]:
                return None
            seen.add(a)
            for x, y in zip(a.blocks, b.blocks, strict=True):
                counterparts.update(zip(x.buffers, y.buffers, strict=True))
            if counterparts[a.buffer] is not b.buffer:
                return None
            pairs.append(pair)
            pending += zip(a.inputs, b.inputs, strict=True)
        elif counterparts[a.buffer] is not b.buffer:
            return None
    return pairs


def _same_tensor(a: Tensor, b: Tensor, values: Mapping[Var, Expr], counterparts: Mapping[Buffer, Buffer]) -> bool:
    def without_checks(node: Expr) -> Expr:
        # Ignore bounds checks: one trace may have proved an index in range that the other checks at run time.
        match node:
            case Select(_, value, Fault()):
                return value
            case Load(buffer, indices) if buffer in counterparts:
                return Load(counterparts[buffer], indices, node.mask)
        return node

    def contents(block: Block, rewrite: Rewriter) -> list[object]:
        exprs = [*block.buffer.shape, *[axis.extent for axis in block.axes], *block.formula.exprs]
        passed = (
            [counterparts.get(x, x) if isinstance(x, Buffer) else rewrite(x) for x in block.call.inputs]
            if block.call
            else []
        )
        function = block.call and id(block.call.function.pointer)
        kinds = block.kind, block.reducer, [x.dtype for x in block.buffers], [(x.kind, x.reverse) for x in block.axes]
        return [kinds, function, passed, *map(rewrite, exprs)]

    for x, y in zip(a.blocks, b.blocks, strict=True):
        axes = {mine.var: theirs.var for mine, theirs in zip(x.axes, y.axes, strict=False)}
        if contents(x, Rewriter(without_checks, given={**values, **axes})) != contents(y, Rewriter(without_checks)):
            return False
    specialised = Rewriter(given=values)
    shared = {each.condition for each in b.requirements}
    conditions = [specialised(each.condition) for each in a.requirements]
    return all(each in shared or (not each.free and evaluate(each, {})) for each in conditions)
