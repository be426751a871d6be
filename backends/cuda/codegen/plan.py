"""The CUDA C of a program, with all that the host must know to launch it.

A call's values are numbered slots of 8 bytes: the signature's scalars, the addresses of its buffers, those of the
workspace, and last the address of the status word.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cinnpy.backends.cuda.codegen.widths import INT_LIMIT
from cinnpy.ir import serialize
from cinnpy.ir.expr import Buffer, Expr, Var
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.program import Failure
from cinnpy.ir.nodes.signature import Requirement
from cinnpy.ir.nodes.stmt import BLOCK_AXES, THREAD_AXES

AXES = BLOCK_AXES + THREAD_AXES


class Variant(NamedTuple):
    """One version of a program's code. The default is the fastest; another is compiled when a call needs it."""

    wide: bool = False  # indices that depend on sizes have 64 bits
    unaligned: tuple[int, ...] = ()  # the slots of buffers that get no vector accesses
    aliased: bool = False  # an input may be the very memory of an output, where the program allows that
    mapped: bool = False  # each kernel takes a table with a row for each problem: its grid, then its parameters


class KernelPlan(NamedTuple):
    symbol: str
    params: tuple[int, ...]  # slots
    extents: tuple[Expr, ...]  # along AXES
    static_shared: int
    dynamic_shared: Expr
    local: int
    unless_same: tuple[int, ...]  # two slots, if it has nothing to do when they are equal


class Plan(NamedTuple):
    source: str
    kernels: tuple[KernelPlan, ...]
    workspace: tuple[Expr, ...]  # bytes
    requirements: tuple[Requirement, ...]
    failures: tuple[Failure, ...]
    has_checks: bool
    may_alias: frozenset[tuple[Buffer, Buffer]]
    # What the code assumes. The sum of these terms, each a weight times the magnitudes of sizes, fits in 32 bits.
    index_bound: tuple[tuple[int, tuple[Var, ...]], ...]
    # A slot holds a multiple of so many bytes, and these expressions are 0.
    alignments: tuple[tuple[int, int, tuple[Expr, ...]], ...]
    # These pairs of slots differ, which lets loads move ahead of stores.
    distinct: tuple[tuple[int, int], ...]

    def packed(self, module: Module) -> bytes:
        return serialize.pack(self, module).encode()

    @staticmethod
    def unpacked(packed: bytes, module: Module) -> Plan:
        plan = Plan(*serialize.unpack(packed.decode(), module))
        return plan._replace(kernels=tuple(KernelPlan(*kernel) for kernel in plan.kernels))


class Sized(NamedTuple):
    """A plan's expressions, at one call's sizes."""

    extents: tuple[tuple[int, ...], ...]  # for each kernel
    dynamic_shared: tuple[int, ...]
    workspace: tuple[int, ...]
    overflows: bool
    ragged: tuple[int, ...]  # the slots of buffers whose rows do not keep their alignment

    @staticmethod
    def of(plan: Plan, scalars: Mapping[Var, Any]) -> Sized:
        def amounts(exprs: Sequence[Expr]) -> tuple[int, ...]:
            return tuple(max(evaluate(expr, scalars), 0) for expr in exprs)

        bound = sum(weight * math.prod(abs(scalars[size]) for size in term) for weight, term in plan.index_bound)
        return Sized(
            tuple(amounts(kernel.extents) for kernel in plan.kernels),
            amounts([kernel.dynamic_shared for kernel in plan.kernels]),
            amounts(plan.workspace),
            bound >= INT_LIMIT,
            tuple(slot for slot, _, zeros in plan.alignments if any(amounts(zeros))),
        )
