"""The CUDA C of a program, with all that the host must know to launch it.

A call's values are numbered slots of 8 bytes: the signature's scalars, the addresses of its buffers, those of the
workspace, the address of the status word, and last the step of a host loop.
"""

from __future__ import annotations

import itertools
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
    aliased: bool = False  # an input may alias an output exactly, where the program allows that
    mapped: bool = False  # each kernel takes a table with a row for each problem: its grid, then its parameters
    asserting: bool = False  # a failed check stops the GPU, as PyTorch's do, so that the host need not wait for it


class KernelLaunchPlan(NamedTuple):
    symbol: str
    params: tuple[int, ...]  # slots
    extents: tuple[Expr, ...]  # along AXES
    static_shared: int
    dynamic_shared: Expr
    local: int
    skip_if_same: tuple[int, ...]  # two slots, or none; the launch is skipped if they hold the same address
    host_loop: int | None  # neighbouring kernels with one number are launched in turn, `steps` times
    steps: Expr


class LaunchPlan(NamedTuple):
    source: str
    kernels: tuple[KernelLaunchPlan, ...]
    workspace: tuple[Expr, ...]  # bytes
    requirements: tuple[Requirement, ...]
    failures: tuple[Failure, ...]
    has_checks: bool
    may_alias: frozenset[tuple[Buffer, Buffer]]
    # The remaining fields are the code's assumptions. First: the sum of these terms, each a weight times a product of
    # absolute sizes, fits in 32 bits.
    index_bound: tuple[tuple[int, tuple[Var, ...]], ...]
    # (slot, bytes, expressions): the address in the slot is aligned to `bytes`, and the expressions are 0.
    alignments: tuple[tuple[int, int, tuple[Expr, ...]], ...]
    # Pairs of slots that do not alias, which lets loads move ahead of stores.
    distinct: tuple[tuple[int, int], ...]

    @property
    def phases(self) -> list[list[int]]:
        """The numbers of the kernels, with those of one host loop together."""
        keys = [kernel.symbol if kernel.host_loop is None else kernel.host_loop for kernel in self.kernels]
        return [list(numbers) for _, numbers in itertools.groupby(range(len(keys)), keys.__getitem__)]

    def packed(self, module: Module) -> bytes:
        return serialize.pack(self, module).encode()

    @staticmethod
    def unpacked(packed: bytes, module: Module) -> LaunchPlan:
        plan = LaunchPlan(*serialize.unpack(packed.decode(), module))
        return plan._replace(kernels=tuple(KernelLaunchPlan(*kernel) for kernel in plan.kernels))


class LaunchSizes(NamedTuple):
    """A plan's expressions, at one call's sizes."""

    extents: tuple[tuple[int, ...], ...]  # for each kernel
    dynamic_shared: tuple[int, ...]
    steps: tuple[int, ...]
    workspace: tuple[int, ...]
    overflows: bool
    ragged: tuple[int, ...]  # the slots of buffers whose row lengths break their vector alignment

    @staticmethod
    def of(plan: LaunchPlan, scalars: Mapping[Var, Any]) -> LaunchSizes:
        def amounts(exprs: Sequence[Expr]) -> tuple[int, ...]:
            return tuple(max(evaluate(expr, scalars), 0) for expr in exprs)

        bound = sum(weight * math.prod(abs(scalars[size]) for size in term) for weight, term in plan.index_bound)
        return LaunchSizes(
            tuple(amounts(kernel.extents) for kernel in plan.kernels),
            amounts([kernel.dynamic_shared for kernel in plan.kernels]),
            amounts([kernel.steps for kernel in plan.kernels]),
            amounts(plan.workspace),
            bound >= INT_LIMIT,
            tuple(slot for slot, _, zeros in plan.alignments if any(amounts(zeros))),
        )
