"""Iterative traversals of expressions. Each visits a shared node once, so cost is linear in the size of the DAG."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from cinnpy.ir.expr import index, operators
from cinnpy.ir.expr.nodes import (
    Cast,
    Const,
    Expr,
    FusedIndex,
    IndexOp,
    Load,
    NonNegative,
    Op,
    Reduce,
    Select,
    SkewIndex,
    SplitIndex,
    Sum,
    Var,
)

Rule = Callable[[Expr], Expr]


def postorder(roots: Iterable[Expr], skip: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each node once, operands first. Nodes for which `skip` holds are left out, and not entered."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(list(roots)))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                if skip is not None and skip(node):
                    continue
                if node.operands:
                    stack.append((node, iter(node.operands)))
                    break
                yield node
        else:
            if (done := stack.pop()[0]) is not None:
                yield done


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [node for node in postorder(roots, lambda node: not node.has_load) if isinstance(node, Load)]


def rebuild(node: Expr, operands: tuple[Expr, ...]) -> Expr:
    """`node` with other operands, in canonical form."""
    if operands == node.operands:
        return node
    match node:
        case Sum():
            return index.combine(zip(operands, node.coefficients, strict=True), node.offset)
        case Op(name):
            return operators.apply(name, *operands)
        case Load(buffer, indices):
            return Load(buffer, operands[: len(indices)], None if node.mask is None else operands[-1])
        case IndexOp(name):
            return index.build(name, operands)
        case NonNegative():
            return index.non_negative(*operands)
        case Select():
            return operators.select(*operands)
        case Cast():
            return (operators.bitcast if node.bits else operators.cast)(operands[0], node.dtype)
        case SplitIndex():
            return type(node)(*operands)
        case FusedIndex():
            return FusedIndex(operands[0], operands[1], operands[2], node.is_high)
        case Reduce():
            return node.with_operands(operands)
    raise TypeError(f"{type(node).__name__} has no operands")


class Rewriter:
    """Rewrites expressions bottom-up, and memoises each node's result across calls.

    A node in `given` is replaced outright, and one for which `keep` holds stays as it is. Any other is rebuilt from its
    new operands and passed through `rule`. Equivalent rewriters may share their `memory`.
    """

    def __init__(
        self,
        rule: Rule | None = None,
        keep: Callable[[Expr], bool] | None = None,
        given: Mapping[Expr, Expr] | Mapping[Var, Expr] | None = None,
        memory: dict[Expr, Expr] | None = None,
    ) -> None:
        self._rule = rule
        self._keep = keep
        self._done = {} if memory is None else memory
        self._done.update(given.items() if given else ())

    def __call__(self, root: Expr) -> Expr:
        done, keep, rule = self._done, self._keep, self._rule
        stack = [root]
        while stack:
            node = stack[-1]
            if node in done:
                stack.pop()
            elif keep is not None and keep(node):
                done[stack.pop()] = node
            elif type(node) is Select and node.condition not in done:
                stack.append(node.condition)
            elif type(node) is Select and isinstance(known := done[node.condition], Const):
                # The other arm is dead, and may be most of the expression, as in a concatenation.
                if (arm := node.then if known.value else node.otherwise) in done:
                    done[stack.pop()] = done[arm]
                else:
                    stack.append(arm)
            elif waiting := [operand for operand in node.operands if operand not in done]:
                stack += waiting
            else:
                rebuilt = rebuild(node, tuple([done[operand] for operand in node.operands]))
                # A node may fold to a load inside it, as `where(c, x, x)` does. That load has been through the rule.
                is_done = type(rebuilt) is Load and type(node) is not Load
                done[stack.pop()] = rebuilt if rule is None or is_done else rule(rebuilt)
        return done[root]


def substituter(mapping: Mapping[Var, Expr]) -> Rewriter:
    changed = frozenset(var for var, value in mapping.items() if var is not value)
    return Rewriter(keep=lambda node: changed.isdisjoint(node.free), given=mapping)


def substitute(root: Expr, mapping: Mapping[Var, Expr]) -> Expr:
    return substituter(mapping)(root)


def load_rewriter(rule: Callable[[Load], Expr]) -> Rewriter:
    return Rewriter(lambda node: rule(node) if isinstance(node, Load) else node, keep=lambda node: not node.has_load)


def plain_rule(node: Expr) -> Expr:
    """Lowers a `SplitIndex` or a `FusedIndex` to plain index arithmetic."""
    match node:
        case SplitIndex():
            return node.high * node.stride + node.low
        case FusedIndex():
            return node.whole // node.stride if node.is_high else node.whole % node.stride
    return node


def plain(root: Expr) -> Expr:
    return Rewriter(plain_rule)(root)


def split_guards(split: SplitIndex) -> list[Expr]:
    """The conditions for an iteration of a split or skewed loop to run."""
    value = split.high * split.stride + split.low
    return [*[index.non_negative(value)] * isinstance(split, SkewIndex), index.less(value, split.extent)]


def free_vars(roots: Iterable[Expr]) -> frozenset[Var]:
    return frozenset[Var]().union(*[root.free for root in roots])


def stepping_vars(bindings: Iterable[Expr]) -> frozenset[Var]:
    """The variables that step through `bindings`, excluding those only in the stride or extent of a split or fuse."""
    seen: set[Expr] = set()
    pending = list(bindings)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += node.operands[: {SplitIndex: 2, SkewIndex: 2, FusedIndex: 1}.get(type(node))]
    return frozenset(node for node in seen if isinstance(node, Var))


def ordered(variables: Iterable[Var]) -> list[Var]:
    """Sorts by creation order, since the order of a set changes from run to run."""
    return sorted(variables, key=lambda var: var.serial)
