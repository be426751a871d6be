"""Matches what a block computes at one point against an instruction's formula."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.analysis.value_ranges import is_within, limits_of
from cinnpy.ir.expr import Cast, Expr, Op, Select, Var
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.operators import apply, cast
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.intrinsic import Intrinsic

Operands = dict[Expr, Expr]  # for each of the instruction's operands, the block's expression for it

_COMMUTATIVE = ("add", "multiply", "minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor")


class Mismatch(Exception):
    """Says what differs, as a clause."""


def values_for(tree: Tree, block: Block, intrinsic: Intrinsic, terms: float) -> tuple[Expr, ...]:
    """The block's values in the instruction's type. A sum has at most `terms` terms."""
    ours, theirs = block.reducer, intrinsic.reducer
    if not (block.is_reduction if theirs else block.is_elementwise):
        raise Mismatch(
            f"{block.name} is {block.description}, but the instruction is {'a reduction' if theirs else 'elementwise'}"
        )
    if ours and theirs and (ours.kind != theirs.kind or ours.combiner):
        raise Mismatch(f"{block.name} takes the {ours.kind}, but the instruction takes the {theirs.kind}")
    own, wanted = ours.dtype if ours else block.buffer.dtype, intrinsic.result.value.dtype
    if own is wanted:
        return block.values
    if not (ours and ours.is_sum and own.is_integer and wanted.is_integer):
        raise Mismatch(f"{block.name} computes in {own}, but the instruction in {wanted}")
    # A sum wraps alike in any type that is as wide. In a narrower one it must not wrap at all.
    low, high = limits_of(tree, block.values[0])
    if wanted.bits < own.bits and not (
        wanted.limits[0] <= min(low, 0) * terms and max(high, 0) * terms <= wanted.limits[1]
    ):
        raise Mismatch(
            f"{block.name} sums in {own}, and its total might overflow the instruction's {wanted}. Give reduce_sum "
            f'dtype="{wanted}", or rfactor it into shorter sums'
        )
    return (_congruent(block.values[0], wanted),)


def _congruent(value: Expr, dtype: DType) -> Expr:
    """`value` in another integer type, equal modulo the narrower of the two."""
    match value:
        case Op("multiply", (a, b)):
            return apply("multiply", _congruent(a, dtype), _congruent(b, dtype))
        case Cast(source) if source.dtype is dtype and not value.bits:
            return source
    return cast(value, dtype)


def operands_for(tree: Tree, values: Sequence[Expr], intrinsic: Intrinsic) -> list[Operands]:
    """Each way in which `values` are an instance of the instruction's formula. There is at least one."""
    matcher, pattern = _Matcher(tree, intrinsic), intrinsic.values
    orders = [values, values[::-1]][: len(values)] if len(values) == len(pattern) else []
    found = [each for order in orders for each in matcher.all(pattern, order, {})]
    if not found:
        raise Mismatch(matcher.closest[1] or "one is a sum of products, and the other is not")
    return found


class _Matcher:
    def __init__(self, tree: Tree, intrinsic: Intrinsic) -> None:
        self._tree = tree
        self._limits: dict[Expr, tuple[int, int] | None] = {x.value: x.limits for x in intrinsic.operands}
        self.closest = -1, ""  # the failure that came after the most operands had matched

    def all(self, patterns: Sequence[Expr], values: Sequence[Expr], found: Operands) -> Iterator[Operands]:
        if not patterns:
            yield found
            return
        for each in self._one(patterns[0], values[0], found):
            yield from self.all(patterns[1:], values[1:], each)

    def _one(self, pattern: Expr, value: Expr, found: Operands) -> Iterator[Operands]:
        match pattern, value:
            case Var(), _ if value.dtype is pattern.dtype:
                yield from self._bound(pattern, value, found)
            case Cast(Var() as operand), _ if value.dtype is pattern.dtype and _only_widens(pattern):
                yield from self._bound(operand, value, found)
            case Op(name, ours), Op(other, theirs) if name == other:
                for order in [theirs, theirs[::-1]][: 1 + (name in _COMMUTATIVE)]:
                    yield from self.all(ours, order, found)
            case Cast(), Cast() if (pattern.dtype, pattern.bits) == (value.dtype, value.bits):
                yield from self.all(pattern.operands, value.operands, found)
            case Select(), Select():
                yield from self.all(pattern.operands, value.operands, found)
            case _ if pattern is value:
                yield found
            case _:
                self._note(
                    found, f"`{value}` ({value.dtype}) stands where the instruction has `{pattern}` ({pattern.dtype})"
                )

    def _bound(self, operand: Var, value: Expr, found: Operands) -> Iterator[Operands]:
        """Any integers will do that fit the operand, whatever their type."""
        if (wanted := self._limits[operand]) and not is_within(limits := limits_of(self._tree, value), wanted):
            self._note(
                found,
                f"`{value}` may be {limits[0]} to {limits[1]}, but {operand.name} takes {wanted[0]} to {wanted[1]}",
            )
            return
        while isinstance(value, Cast) and _only_widens(value) and value.dtype is not operand.dtype:
            value = value.value
        if found.get(operand, narrow := cast(value, operand.dtype)) is narrow:
            yield found | {operand: narrow}
        else:
            self._note(found, f"{operand.name} would be both `{found[operand]}` and `{narrow}`")

    def _note(self, found: Operands, problem: str) -> None:
        self.closest = max(self.closest, (len(found), problem), key=lambda each: each[0])


def _only_widens(node: Cast) -> bool:
    old, new = node.value.dtype, node.dtype
    return old.is_integer and new.is_integer and not node.bits and is_within(old.limits, new.limits)
