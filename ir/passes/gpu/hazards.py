"""Data hazards: whether two accesses in a GPU kernel can touch one element from different threads of a block."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from cinnpy.ir.arith.isl import Model
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import Const, Expr, IndexOp, Load, Var, index
from cinnpy.ir.expr.operators import any_of
from cinnpy.ir.expr.walk import Rewriter, free_vars, plain


@dataclass(frozen=True)
class Access:
    """A read or write of `place`, made only where each of `facts` is at least 0."""

    place: Load
    kind: Literal["read", "write", "atomic"]
    facts: tuple[Expr, ...]


def conflict(
    first: Access, second: Access, threads: Mapping[Var, Expr], fixed: Collection[Var], across: Var | None = None
) -> bool:
    """Whether the two accesses may race. The answer is conservative: True unless they are proved not to.

    `threads` gives the extent of each thread axis. The variables in `fixed` have one value in both accesses, and the
    second is in a later iteration of the loop over `across`.
    """
    if first.place.buffer is not second.place.buffer or first.kind == second.kind != "write" or not threads:
        return False
    if _is_own_element(first, second) or _is_own_element(second, first):
        return False
    ours, theirs = _private_copy(fixed), _private_copy(fixed)
    bounds = [fact for thread, extent in threads.items() for fact in (thread, extent - 1 - thread)]
    facts = [copy(fact) for copy, access in ((ours, first), (theirs, second)) for fact in (*bounds, *access.facts)]
    for a, b in _equal_if_same_element(first.place, second.place):
        facts += [ours(a) - theirs(b), theirs(b) - ours(a)]
    if across is not None:
        facts.append(theirs(across) - ours(across) - 1)
    gaps = [ours(thread) - theirs(thread) for thread in threads]
    differ = any_of(index.less(0, gap * sign) for gap in gaps for sign in (1, -1))
    conditions = [differ, *map(index.non_negative, facts)]
    model = Model(Ranges())
    return model.any_of(model.points(Ranges(), free_vars(conditions), (), conditions)) is not None


def _private_copy(fixed: Collection[Var]) -> Rewriter:
    """Gives one access fresh copies of the variables that are not `fixed`, and a fresh unknown for each load."""

    def rule(node: Expr) -> Expr:
        is_private = isinstance(node, Load) or (isinstance(node, Var) and node not in fixed)
        return Var("private", node.dtype) if is_private else node

    return Rewriter(rule)


def _is_own_element(write: Access, other: Access) -> bool:
    """Whether `other` only touches global elements that the same thread writes in `write`.

    A legal schedule never has two threads make one store to the same element of a tensor. That holds where the
    indices are not affine too, but not for shared or folded memory, which holds one element after another.
    """
    return (
        write.kind == "write"
        and write.place.buffer.memory == "global"
        and not write.place.buffer.folded
        and write.place.indices == other.place.indices
        and set(write.facts) <= set(other.facts)
    )


def _equal_if_same_element(a: Load, b: Load) -> list[tuple[Expr, Expr]]:
    pairs = [(plain(x), plain(y)) for x, y in zip(a.indices, b.indices, strict=True)]
    # Division by a symbolic size is not affine, so add that equal quotients and remainders imply equal dividends.
    for x, y in pairs:
        match x, y:
            case IndexOp("mod", (left, divisor)), IndexOp("mod", (right, other)) if divisor is other:
                if not isinstance(divisor, Const) and (left // divisor, right // divisor) in pairs:
                    pairs.append((left, right))
    return pairs
