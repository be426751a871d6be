"""The adjoint of a read: for each element, the sum of the cotangents of the points that read it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cinnpy.autodiff.expressions import total, variables_of
from cinnpy.autodiff.stages import as_spatial, axes_over, declared, define, define_scatter, is_size, ranges_over, stage
from cinnpy.ir.arith.inversion import Preimage, preimages
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplifier, simplify
from cinnpy.ir.expr import ONE, TRUE, ZERO, Cast, Const, Expr, IndexOp, Load, Op, Var, index
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.operators import all_of, apply, cast, conjuncts, in_range, select
from cinnpy.ir.expr.paths import Path, guarded, holds
from cinnpy.ir.expr.walk import free_vars, loads, postorder, substitute, substituter
from cinnpy.ir.nodes.block import Axis, Block, block_of, point_of
from cinnpy.language.definition import accumulator_type
from cinnpy.language.tensor import Tensor


@dataclass(frozen=True)
class Read:
    """At each point of `axes` where `path` holds, `value` is added to the cotangent of the element `load`."""

    reader: str
    axes: tuple[Axis, ...]
    load: Load
    value: Expr
    path: Path = ()

    @property
    def takes_whole_steps(self) -> bool:
        """Whether it reads every element of a cycle's buffer, or every element of its last step."""
        indices, shape = self.load.indices, self.load.buffer.shape
        first = bool(indices) and indices[0] is shape[0] - 1
        whole = {(axis.var, axis.extent) for axis in self.axes}
        return len(set(indices)) == len(indices) and whole.issuperset(zip(indices[first:], shape[first:], strict=True))

    @property
    def factors(self) -> tuple[Expr, Expr] | None:
        """The two sides, if the sum is like a matmul: each has an axis of the element that the other lacks."""
        match self.value:
            case Op("multiply", (a, b)) if a.has_load and b.has_load:
                own = self.load.free & {axis.var for axis in self.axes}
                is_summed = any(axis.var not in own for axis in self.axes)
                return (a, b) if is_summed and own & (a.free - b.free) and own & (b.free - a.free) else None
        return None


@dataclass(frozen=True)
class Scattered:
    """A read that has no inverse. The first `depth` indices of its load are the target's own axes."""

    read: Read
    depth: int


def bounds_of(load: Load) -> set[Expr]:
    """The conditions that say only that the load is in range."""
    pairs = zip(load.indices, load.buffer.shape, strict=True)
    return {test for value, extent in pairs for test in conjuncts(in_range(value, extent))}


class Gathering:
    """Collects what the reads of one buffer contribute to its element at `axes`.

    Each of the `stages` that it makes comes with the number of the buffer's leading loops that it must run inside.
    """

    def __init__(self, name: str, axes: Sequence[Axis]) -> None:
        self._name, self._axes, self._point = name, axes, point_of(axes)
        self._depth = 0
        self.terms: list[Expr] = []
        self.scattered: list[Scattered] = []
        self.stages: list[tuple[Tensor, int]] = []
        self.has_gaps = False  # some element may be read by no point

    def add(self, read: Read, depth: int = 0) -> None:
        """In a cycle, the reader shares the loops over its first `depth` axes with the writer."""
        self._depth = depth
        parts = self._inverse(read)
        if parts is not None and len(parts) == 1 and parts[0].is_window:
            self._gather(self._by_phases(read, parts[0]) or read)
        elif (summed := self._summed_first(read)) is not None and (inverse := self._inverse(summed)) is not None:
            self.stages += [(load.buffer.tensor, depth) for load in loads([summed.value])]
            self._gather(summed, inverse)
        elif parts is not None:
            self._gather(read, parts)
        else:
            self._scatter(read)

    def copied(self, dtype: DType) -> Expr | None:
        """The total, if it is a constant or a load of that type, and so needs no stage."""
        match self.terms:
            case [Const() | Load() as value] if value.dtype is dtype and not (self.scattered or self._only_sum()):
                return value
        return None

    def _only_sum(self) -> Block | None:
        """The block of a sum over just the element's axes, if that is the whole total."""
        match self.terms, self.stages[-1:]:
            case [Load(buffer, point)], [(last, _)] if buffer is last.buffer and not self.scattered:
                is_whole = point == self._point and buffer.shape == tuple(axis.extent for axis in self._axes)
                return last.blocks[0] if is_whole else None
        return None

    def define(self, tensor: Tensor, is_in_cycle: bool = False) -> None:
        """Defines the tensor as the total. Outside a cycle, it is itself the last sum or scatter if it can be."""
        if not is_in_cycle and (block := self._only_sum()):
            tensor.blocks = (replace(block, name=tensor.name, buffers=(tensor.buffer,)),)
            return
        groups: dict[tuple[int, tuple[Axis, ...]], list[Read]] = {}
        for each in self.scattered:
            groups.setdefault((each.depth, each.read.axes), []).append(each.read)
        zero = Const(0, accumulator_type(tensor.buffer.dtype))
        terms = [term for term in self.terms if term is not zero]
        for number, ((depth, _), group) in enumerate(groups.items(), 1):
            is_last = number == len(groups) and not is_in_cycle and zero.dtype is tensor.buffer.dtype
            read = _merged(group)
            part = tensor if is_last else declared(f"{self._name}_from_{read.reader}", self._axes, zero.dtype)
            base = total(terms) if is_last and terms else zero
            fill = block_of([part.buffer], "assign", self._axes, [*self._point, base])
            define_scatter(part, fill, read.axes, read.load.indices, read.value, holds(read.path), adds=True)
            if is_last:
                return
            terms.append(Load(part.buffer, self._point))
            self.stages.append((part, depth))
        define(tensor, self._axes, total(terms or [zero]))

    def _known(self, read: Read, axes: Sequence[Axis]) -> Ranges:
        return ranges_over(axes, [read.load, read.value, *read.path, *[axis.extent for axis in read.axes]])

    def _inverse(self, read: Read, rank: int | None = None) -> list[Preimage] | None:
        loops = {axis.var: axis.extent for axis in read.axes}
        known = self._known(read, self._axes[:rank])
        return preimages(loops, read.load.indices[:rank], self._point[:rank], known, read.path)

    def _stage(self, read: Read, axes: Sequence[Axis], summed: Sequence[Axis], value: Expr, path: Path) -> Load:
        known = self._known(read, [*axes, *summed])
        masked = self._masked_product(value, path, known) if read.factors and path else guarded(path, value)
        return stage(f"{self._name}_from_{read.reader}", axes, masked, summed)

    def _masked_product(self, product: Expr, path: Path, known: Ranges) -> Expr:
        """Keeps the two factors apart under a path, so that the sum stays a contraction."""
        if not (isinstance(product, Op) and product.name == "multiply"):
            return guarded(path, product)
        tested = free_vars(path) & known.bounds.keys()
        first, second = sorted(product.operands, key=lambda side: not tested <= side.free)
        # A factor that lacks one of the tested axes is used at other points anyway, so it needs no mask.
        if tested <= second.free or not all(_is_in_range(load, known) for load in loads([second])):
            return apply("multiply", guarded(path, first), guarded(path, second))
        return apply("multiply", self._padded(first, path, known) or guarded(path, first), second)

    def _padded(self, factor: Expr, path: Path, known: Ranges) -> Expr | None:
        """A load from a copy that is padded with zeros, if the path only keeps the factor's load in range."""
        load = factor.value if isinstance(factor, Cast) else factor
        if not isinstance(load, Load) or load.indices[: self._depth] != self._point[: self._depth]:
            return None
        inside = known.assuming(all_of(bounds_of(load)))
        if any(simplify(x, inside) is not TRUE for x in path):
            return None
        axes, source, place = list[Axis](), list[Expr](), list[Expr]()
        for axis, value in zip(axes_over(load.buffer), load.indices, strict=True):
            first, last = (known.extreme(value, known.bounds, upper) for upper in (False, True))
            if simplify(in_range(value, axis.extent), known) is TRUE:
                first, last = ZERO, axis.extent - 1
            if first is None or last is None or not is_size(last - first):
                return None
            first = simplify(first, known.outside())
            axes.append(Axis(axis.var, simplify(index.maximum(last - first + 1, 0), known.outside())))
            source.append(axis.var + first)
            place.append(value - first)
        element = Load(load.buffer, tuple(source))
        is_inside = simplify(all_of(map(in_range, source, load.buffer.shape)), ranges_over(axes, [element]))
        copy = stage(f"{load.buffer.name}_padded", axes, guarded([is_inside], element))
        self.stages.append((copy.buffer.tensor, self._depth))
        return cast(Load(copy.buffer, tuple(place)), factor.dtype)

    def _summed_first(self, read: Read) -> Read | None:
        """Sums over the axes that the indices do not use, in the reader's own domain. What is left is to place that."""
        own = {axis.var: axis for axis in read.axes}
        kept = [
            own[var] for var in dict.fromkeys(x for at in read.load.indices for x in variables_of(at)) if var in own
        ]
        summed = [axis for axis in read.axes if axis not in kept]
        steps = read.axes[: self._depth]
        is_in_step = read.load.indices[: self._depth] == point_of(steps)
        if all(x.extent is ONE for x in summed) or not is_in_step or not all(is_size(axis.extent) for axis in kept):
            return None
        # A sum that is the same all along an axis is computed once, as it is under a cotangent of ones.
        used = free_vars([read.value, *read.path, *[axis.extent for axis in summed]])
        unused = [x for x in kept if x.var not in used and x not in steps]
        path = (*conjuncts(all_of(index.less(0, axis.extent) for axis in unused)), *read.path)
        partial = self._stage(read, [as_spatial(x) for x in kept if x not in unused], summed, read.value, path)
        self.has_gaps |= not bounds_of(read.load).issuperset(read.path)
        return Read(read.reader, tuple(kept), read.load, partial)

    def _by_phases(self, read: Read, part: Preimage) -> Read | None:
        """Splits each strided axis into a phase and a position, so that each phase is a plain convolution."""
        divisions = {
            var: (int(node.operands[1].value), index.terms(node.operands[0])[1])
            for node in postorder(part.values.values())
            if isinstance(node, IndexOp) and node.name == "floordiv" and isinstance(node.operands[1], Const)
            for var in self._point[self._depth :]
            if index.terms(node.operands[0])[0] == {var: 1}
        }
        if not divisions or not read.factors:
            return None
        phases, others, element = list[Axis](), list[Axis](), list[Expr]()
        for axis in self._axes:
            stride, offset = divisions.get(axis.var, (1, 0))
            others.append(Axis(Var(axis.var.name), index.ceildiv(axis.extent + offset, stride)))
            phases += [Axis(Var("phase"), Const(stride))] * (stride > 1)
            element.append(others[-1].var * stride + (phases[-1].var if stride > 1 else ZERO) - offset)
        # The phases go after the axes of the batch, which the reader's first axis is taken to end.
        split = max(self._depth, min(len(others) - len(phases), 1))
        axes = [*others[:split], *phases, *others[split:]]
        # A position past the target's end is computed from zeros, and is never read.
        is_safe = all(_is_in_range(x, self._known(read, read.axes)) for x in loads([read.value]))
        path = [test for test in read.path if not (is_safe and test in bounds_of(read.load))]
        loops = {axis.var: axis.extent for axis in read.axes}
        match preimages(loops, read.load.indices, element, self._known(read, axes), path):
            case [phased]:
                partial = self._summed(read, axes, phased)
                return Read(read.reader, tuple(axes), Load(read.load.buffer, tuple(element)), partial)
        return None

    def _summed(self, read: Read, axes: Sequence[Axis], part: Preimage) -> Load:
        summed = [Axis(var, extent, "reduce") for var, extent in part.free.items()]
        value = simplify(substitute(read.value, part.values), self._known(read, [*axes, *summed]))
        partial = self._stage(read, axes, summed, value, part.conditions)
        self.stages.append((partial.buffer.tensor, self._depth))
        return partial

    def _gather(self, read: Read, parts: Sequence[Preimage] | None = None) -> None:
        parts = self._inverse(read) if parts is None else parts
        assert parts is not None, "a phase and a position give a row-major index"
        self.has_gaps |= not parts or any(part.conditions for part in parts)
        plainer = simplifier(self._known(read, self._axes))
        for part in parts:
            if part.free:
                self.terms.append(self._summed(read, self._axes, part))
            else:
                self.terms.append(guarded(part.conditions, plainer(substitute(read.value, part.values))))

    def _scatter(self, read: Read) -> None:
        self.has_gaps = True
        depth, parts = next(
            (k, parts) for k in range(self._depth, -1, -1) if (parts := self._inverse(read, k) if k else []) is not None
        )
        shifts = [index.as_int(x - own.var) for x, own in zip(read.load.indices[:depth], read.axes, strict=False)]
        is_ordered = depth == self._depth or any(shifts)
        if not depth and is_ordered:
            self.scattered.append(Scattered(read, 0))
            return
        for part in parts if depth else [Preimage({}, {x.var: x.extent for x in read.axes}, read.path, False)]:
            at = substituter(part.values)
            place = [*map(at, read.load.indices[depth:])]
            if is_ordered:
                axes = (*self._axes[:depth], *[Axis(var, extent, "reduce") for var, extent in part.free.items()])
                load = Load(read.load.buffer, (*self._point[:depth], *place))
                self.scattered.append(Scattered(Read(read.reader, axes, load, at(read.value), part.conditions), depth))
            else:  # data decides which step reads an element, so each element has to search for its readers
                is_here = all_of(apply("equal", *pair) for pair in zip(place, self._point[depth:], strict=True))
                self.terms.append(self._summed(read, self._axes, replace(part, conditions=(*part.conditions, is_here))))


def _merged(group: Sequence[Read]) -> Read:
    """Scatters over the same axes as one, with an innermost axis that chooses among them."""
    if len(group) == 1:
        return group[0]
    tap = Axis(Var("tap"), Const(len(group)), "reduce")

    def chosen(options: Sequence[Expr]) -> Expr:
        result = options[-1]
        for k in reversed(range(len(options) - 1)):
            result = select(index.less_equal(tap.var, k), options[k], result)
        return result

    place = tuple(map(chosen, zip(*[x.load.indices for x in group], strict=True)))
    value, condition = chosen([x.value for x in group]), chosen([holds(x.path) for x in group])
    return Read(group[0].reader, (*group[0].axes, tap), Load(group[0].load.buffer, place), value, (condition,))


def _is_in_range(load: Load, known: Ranges) -> bool:
    return not any(x.has_load for x in load.indices) and simplify(all_of(bounds_of(load)), known) is TRUE
