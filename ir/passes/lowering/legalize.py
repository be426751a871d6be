"""Expands operators into what back ends emit: primitives and libm calls, none of them on a half type.

Half types remain in loads, stores, selects, constants, bit casts, and casts between float16 and float32, or on the GPU
to bfloat16. An expansion may drop an operand or select between its uses, so `mask_loads` and `check_faults` come first.
"""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.expr import Cast, Expr, Op
from cinnpy.ir.expr.expansion import ExpandedTerm
from cinnpy.ir.expr.walk import Rewriter
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import map_exprs


def legalize(program: Program) -> Program:
    rule = legalizer(prefers_libm=program.target.is_gpu)
    nests = tuple(replace(nest, body=map_exprs(nest.body, rule)) for nest in program.nests)
    requirements = tuple(replace(each, condition=rule(each.condition)) for each in program.requirements)
    return replace(program, nests=nests, requirements=requirements)


def legalizer(prefers_libm: bool) -> Rewriter:
    def expand(node: Expr) -> Expr:
        match node:
            case Op(name, operands):
                first, *rest = [ExpandedTerm(operand, prefers_libm) for operand in operands]
                return first.apply(name, *rest).node
            case Cast(value) if not node.bits:
                return ExpandedTerm(value, prefers_libm).cast(node.dtype).node
        return node

    return Rewriter(expand)
