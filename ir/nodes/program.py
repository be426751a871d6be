"""What the passes hand to a back end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import Buffer, Expr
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
    in use, in terms of sizes. Nothing is launched if one of those is 0 or less.
    """

    name: str
    body: Body
    launch: tuple[tuple[str, Expr], ...] = ()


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

    def with_bodies(self, rule: Callable[[Body, Ranges], Body]) -> Program:
        """Rewrites the body of each nest, given what is known on entering it."""
        nests = []
        for nest in self.nests:
            ranges = self.signature.entry_ranges()
            for axis, extent in nest.launch:
                ranges = ranges.within(GPU_VARS[axis], extent)
            nests.append(replace(nest, body=rule(nest.body, ranges)))
        return replace(self, nests=tuple(nests))
