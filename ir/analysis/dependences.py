"""Dependence analysis: whether the loops run one instance of a block before another, decided exactly by isl.

Every element is written once, so a schedule is correct if each read comes after the write of its element. The same
question, asked of a read and a later write, tells how far a buffer's storage can be folded.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cinnpy.ir.analysis.space import Space, guards
from cinnpy.ir.analysis.tree import Path, Site, Tree, common_depth
from cinnpy.ir.arith.isl import Example, Model, Points
from cinnpy.ir.expr import Const, Expr, FusedIndex, IndexOp, SplitIndex, Var, index
from cinnpy.ir.expr.operators import all_of, any_of, conjuncts, in_range
from cinnpy.ir.expr.walk import Rewriter, free_vars, plain_rule, postorder
from cinnpy.ir.nodes.stmt import For


@dataclass(frozen=True)
class Order:
    """How two instances are ordered: by the first of `loops` in which they differ, or else as `ties` says.

    They are unordered if that loop is one of the `concurrent`.
    """

    loops: Path
    concurrent: frozenset[For]
    ties: bool

    @staticmethod
    def of(tree: Tree, first: Site, second: Site) -> Order:
        loops = first.loops[: common_depth([first, second])]
        concurrent = frozenset(loop for loop in loops if loop.kind not in ("serial", "unroll"))
        return Order(loops, concurrent, tree.position(first) < tree.position(second))


class Instance:
    """One unknown execution of a block. Calling it restates an expression of the loops in variables of its own.

    Arithmetic with a symbolic stride is not affine. Its result becomes a variable, and `digits` keeps what is needed
    to order two such results.
    """

    def __init__(self, tree: Tree, site: Site, element_only: bool = False) -> None:
        self.site, self._ranges = site, tree.ranges(site.loops)
        self.digits: dict[object, tuple[Expr, Expr, Expr]] = {}  # (whole, high, low)
        self.facts: list[Expr] = []
        self._fused = {x.stride for x in postorder(site.block.exprs) if isinstance(x, FusedIndex)}
        self._variables = {loop.var: Var(loop.var.name) for loop in site.loops}
        self._restated = Rewriter(self._affine)
        self._renamed = Rewriter(given=self._variables)
        # An element of a reduction is written even if its loops are empty.
        unused = site.loops_feeding("reduce") if element_only else []
        conditions = [in_range(loop.var, loop.stop) for loop in site.loops if loop not in unused]
        block = site.block
        conditions += [in_range(block.bind(axis.var), axis.extent) for axis in block.stored_axes]
        self.facts += [self(x) for x in [*conditions, *guards(block, element_only and block.is_reduction)]]

    def __call__(self, value: Expr) -> Expr:
        return self._renamed(self._restated(value))

    def _affine(self, node: Expr) -> Expr:
        """Variables that are made here are shared by no other instance, so need no renaming."""
        match node:
            case SplitIndex() if self._is_symbolic(node.stride):
                whole = Var("whole")
                self.facts.append(in_range(whole, self._renamed(node.extent)))
                self.digits[node] = whole, self._renamed(node.high), self._renamed(node.low)
                return whole
            case SplitIndex() | FusedIndex():
                return self._restated(plain_rule(node))
            case IndexOp("floordiv" | "mod" as name, (whole, stride)) if self._is_symbolic(stride):
                if stride not in self._fused and not self._ranges.proves(stride - 1):
                    return node
                key = self._name_of(whole), stride
                if key not in self.digits:
                    self.digits[key] = self._renamed(whole), Var("high"), Var("low")
                    self.facts.append(in_range(self.digits[key][2], stride))
                return self.digits[key][1 if name == "floordiv" else 2]
        return node

    def _name_of(self, whole: Expr) -> object:
        """A key for a dividend, which is the same in another instance even if it is a digit itself."""
        return next(((key, parts.index(whole)) for key, parts in self.digits.items() if whole in parts), whole)

    def _is_symbolic(self, stride: Expr) -> bool:
        return not isinstance(stride, Const) and stride.free <= self._ranges.sizes and not stride.has_load

    @property
    def element(self) -> list[Expr]:
        """The element that it writes."""
        block = self.site.block
        return [self(block.bind(axis.var)) for axis in block.stored_axes]


def equal(ours: Sequence[Expr], theirs: Sequence[Expr]) -> list[Expr]:
    return [index.less_equal(*x) for a, b in zip(ours, theirs, strict=True) for x in ((a, b), (b, a))]


def _alike_ordered(ours: tuple[Expr, Expr, Expr], theirs: tuple[Expr, Expr, Expr]) -> Expr:
    """Two numbers of one radix compare as their digits do."""

    def below(a: tuple[Expr, Expr, Expr], b: tuple[Expr, Expr, Expr]) -> Expr:
        # Low digits are less than the radix, but that is no constant, so weights cannot say it.
        digits = any_of([index.less(a[1], b[1]), all_of([*equal(a[1:2], b[1:2]), index.less(a[2], b[2])])])
        return all_of([index.less(a[0], b[0]), digits])

    return any_of([all_of(equal(ours, theirs)), below(ours, theirs), below(theirs, ours)])


class Pairs:
    """The pairs of instances `first` and `second` that meet `conditions`, each described by the values `shown`."""

    def __init__(
        self,
        tree: Tree,
        first: Instance,
        second: Instance,
        order: Order,
        conditions: Sequence[Expr],
        shown: Sequence[Expr] = (),
    ) -> None:
        self._order, self._model = order, Model(tree.ranges())
        steps = [second(loop.var) - first(loop.var) for loop in order.loops]
        related = [_alike_ordered(x, second.digits[key]) for key, x in first.digits.items() if key in second.digits]
        facts = [part for x in (*first.facts, *second.facts, *related, *conditions) for part in conjuncts(x)]
        unknown = free_vars([*facts, *steps, *shown]) - set(tree.module.signature.scalars)
        self._points = self._model.points(tree.ranges(), unknown, [*steps, *shown], facts, splits=4 * len(related))
        self.is_exact = self._points.exact and self._model.is_exact and not (first.digits or second.digits)

    @property
    def _misordered(self) -> Points:
        return self._points.not_ascending(
            [x not in self._order.concurrent for x in self._order.loops], self._order.ties
        )

    def misordered(self) -> tuple[Example, For | None] | None:
        """A pair whose first does not come first, and the loop that decides so."""
        example, loops = self._model.any_of(self._misordered), self._order.loops
        if example is None:
            return None
        culprit = next((loop for loop, step in zip(loops, example.point, strict=False) if step), None)
        return Example(example.given, example.point[len(loops) :]), culprit

    def greatest_misordered(self) -> float:
        """The greatest first shown value of such a pair. It is -inf if there is none."""
        return self._model.supremum(self._misordered, len(self._order.loops))

    def shared_depth(self) -> int:
        """The number of outer loops in which the two of a pair are always in the same iteration."""
        return self._model.leading_zeros(self._points, len(self._order.loops))


def reads(tree: Tree, reader: Site, writer: Site) -> Iterator[tuple[Instance, list[Expr], Expr]]:
    """For each of the reader's loads of the writer's results: an instance, the element, and the condition."""
    instance = Instance(tree, reader)
    for indices, condition in Space(reader.block, {}, tree.ranges()).reads(writer.block.buffers):
        element = [*map(instance, indices)]
        inside = map(in_range, element, writer.block.buffer.shape)
        yield instance, element, all_of([*inside, instance(condition)])


def flows(tree: Tree, writer: Site, reader: Site, order: Order) -> Iterator[Pairs]:
    """The pairs of a write and a read of one element. They show that element, and then the reader's."""
    written = Instance(tree, writer, element_only=True)
    for instance, element, condition in reads(tree, reader, writer):
        conditions = [*equal(written.element, element), condition]
        yield Pairs(tree, written, instance, order, conditions, [*element, *instance.element])


@dataclass(frozen=True)
class Breach:
    """A read that does not come after its write. `loop` is the loop that decides so, if one does."""

    read: str
    reader: str
    setting: str
    is_certain: bool
    loop: For | None


def breach(tree: Tree, writer: Site, reader: Site, order: Order | None = None) -> Breach | None:
    rank = len(writer.block.buffer.shape)
    for pairs in flows(tree, writer, reader, order or Order.of(tree, writer, reader)):
        if found := pairs.misordered():
            example, loop = found
            read, own = (_label(*x) for x in ((writer, example.point[:rank]), (reader, example.point[rank:])))
            return Breach(read, own, example.setting, pairs.is_exact, loop)
    return None


def _label(site: Site, element: Sequence[int]) -> str:
    return f"{site.block.buffer.name}[{', '.join(map(str, element)) or '()'}]"


def reorders_terms(tree: Tree, site: Site, order: Order) -> bool:
    """Whether a reduction may take two terms of one element in another order than that of its axes."""
    first, second = Instance(tree, site), Instance(tree, site)
    ours, theirs = ([*map(each, site.block.bindings_of("reduce"))] for each in (first, second))
    for k in range(len(ours)):
        conditions = [*equal(first.element + ours[:k], second.element + theirs[:k]), index.less(ours[k], theirs[k])]
        if Pairs(tree, first, second, order, conditions).misordered():
            return True
    return False
