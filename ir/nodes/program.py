"""What the passes hand to a back end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import Buffer, Expr, Var
from cinnpy.ir.nodes.signature import Requirement, Signature
from cinnpy.ir.nodes.stmt import GPU_VARS, Body, ExternFunction
from cinnpy.ir.target import Target


@dataclass(frozen=True)
class Failure:
    """The error that a call raises when a `Check` fails."""

    message: str
    error: type[Exception]


@dataclass(frozen=True, eq=False)
class Nest:
    """One top-level piece of work: an LLVM function on the CPU, and a kernel on the GPU.

    On the GPU, `body` is what one thread runs, in terms of `GPU_VARS`, and `launch` gives the extent of each GPU axis
    in use, in terms of sizes. Nothing is launched if one of those is 0 or less. Neighbouring kernels with one
    `host_loop`, a variable and its extent, are launched in turn for each of its values.
    """

    name: str
    body: Body
    launch: tuple[tuple[str, Expr], ...] = ()
    host_loop: tuple[Var, Expr] | None = None


@dataclass(frozen=True, eq=False)
class Program:
    """A module on its way through the passes.

    After the last pass there are no blocks, and no `SplitIndex`, `FusedIndex` or `Fault`. Each access has one index, in
    elements. Each `Op` is a primitive or a libm function, and none is on a half type. Every expression is safe to
    evaluate in full. A vectorized loop may hold `If`, `Store`, `Check`, `Prefetch` and serial loops, any of which may
    depend on the lane, but no `Allocate` and no other vectorized or parallel loop.

    `failures[code - 1]` is the error for a status `code`. The first ones are those of `requirements`, in order.
    """

    signature: Signature
    target: Target
    nests: tuple[Nest, ...]
    # Temporaries that outlive a nest. Those in one slot are never live together, and so share its memory.
    workspace: tuple[tuple[Buffer, ...], ...] = ()
    requirements: tuple[Requirement, ...] = ()
    failures: tuple[Failure, ...] = ()
    externs: tuple[ExternFunction, ...] = ()
    # The (input, output) pairs for which the caller may pass the very same memory.
    may_alias: frozenset[tuple[Buffer, Buffer]] = frozenset()

    @property
    def phases(self) -> list[list[Nest]]:
        """The nests, with those of one host loop together. Each phase runs once."""
        return [list(nests) for _, nests in groupby(self.nests, lambda nest: nest.host_loop or nest)]

    def with_bodies(self, rule: Callable[[Body, Ranges], Body]) -> Program:
        """Rewrites the body of each nest, given what is known on entering it."""
        nests = []
        for nest in self.nests:
            ranges = self.signature.entry_ranges()
            ranges = ranges.within(*nest.host_loop) if nest.host_loop else ranges
            for axis, extent in nest.launch:
                ranges = ranges.within(GPU_VARS[axis], extent)
            nests.append(replace(nest, body=rule(nest.body, ranges)))
        return replace(self, nests=tuple(nests))
