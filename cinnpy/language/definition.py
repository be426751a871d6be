"""Turns the expression that a user wrote into checked blocks, lifting inner reductions into stages of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import TRUE, ZERO, Buffer, Const, Expr, Load, Op, Reduce, Var, index
from cinnpy.ir.expr.dtypes import FLOAT32, DType
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import all_of, apply, cast, select
from cinnpy.ir.expr.paths import ALWAYS, Reach, reach
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import Rewriter, free_vars, loads, ordered, postorder
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.ir.nodes.signature import Requirement
from cinnpy.language.bounds import BoundsChecker
from cinnpy.language.indexing import Indexer
from cinnpy.language.steps import steps_in
from cinnpy.language.tensor import Tensor, sizes_in
from cinnpy.language.value import Value, scalar_vars


def accumulator_type(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_half else dtype


class BlockBuilder:
    """Collects the axes of one block, and bounds-checks the expressions over them."""

    def __init__(self, tensor: Tensor, roots: Sequence[Expr], extents: Sequence[Expr] = ()) -> None:
        self.tensor = tensor
        self.axes: list[Axis] = []
        self._steps = steps_in([*roots, *extents])
        shapes = [extent for load in loads(roots) for extent in load.buffer.shape] + [x.extent for x in self._steps]
        self.sizes = sizes_in([*tensor.buffer.shape, *extents, *shapes])
        self.indexer = Indexer(self.sizes)
        for step in self._steps:
            self.indexer.add_axis(step.var, step.extent)

    def add_axis(self, axis: Axis) -> None:
        extent = self.indexer.index(axis.extent)
        if extent.has_load:
            extent = self._ragged(extent)
        self.indexer.add_axis(axis.var, extent)
        self.axes.append(replace(axis, extent=extent))

    def _ragged(self, extent: Expr) -> Expr:
        (checked,) = self.checked([extent])
        if checked.has_fault:
            # A loop's extent is evaluated even in skipped iterations, so its bounds check needs a stage of its own.
            checked = Lifter(self.tensor.name, self.axes).stage_for(extent, f"{self.tensor.name}_extent")
        return apply("minimum", apply("maximum", checked, ZERO), Const(index.SIZE_LIMIT))

    def checker(self) -> BoundsChecker:
        return BoundsChecker(self.tensor.name, self._steps + self.axes, self.sizes)

    def checked(self, roots: list[Expr]) -> list[Expr]:
        checker = self.checker()
        result = checker.checked(self.indexer.body(roots))
        self.require(*checker.requirements)
        return result

    def require(self, *requirements: Requirement) -> None:
        every = (*self.tensor.requirements, *self.indexer.requirements, *requirements)
        self.tensor.requirements = tuple(dict.fromkeys(each for each in every if each.condition is not TRUE))

    @property
    def point(self) -> tuple[Expr, ...]:
        return tuple(axis.var for axis in self.axes)


class Lifter:
    """Defines tensors over one set of axes, and a stage for each reduction inside their expressions.

    For a recurrence, `own` is its buffer. `cyclic` lists the stages that read it, with how many of the axes they have.
    """

    def __init__(self, name: str, axes: Sequence[Axis], own: Buffer | None = None) -> None:
        self._name, self._own = name, own
        self._axes = {axis.var: axis for axis in axes}
        self._extents = {axis.var: axis.extent for axis in axes}
        self._lifted: dict[Expr, Load] = {}
        self.cyclic: list[tuple[Tensor, int]] = []

    def check_variables(self, roots: Sequence[Expr]) -> None:
        for var in ordered(free_vars(roots) - {step.var for step in steps_in(roots)}):
            if var not in self._extents and var not in scalar_vars:
                raise DefinitionError(
                    f"{self._name} uses {var.name} where it has no value: it is a reduction axis outside its "
                    f"reduction, or an index of another tensor.\n\n"
                    f"Wrap the expression, as in cn.reduce_sum(..., {var.name})."
                )

    def outputs(self, names: Sequence[str], shape: object, bodies: Sequence[Expr]) -> list[Tensor]:
        """Defines tensors over all the axes. A whole reduction writes its own, and later expressions read it there."""
        variables, made = tuple(self._axes), dict[int, Tensor]()
        # A node is newer than its operands, so a reduction is defined before any part that uses it.
        for k, body in sorted(enumerate(bodies), key=lambda each: (not isinstance(each[1], Reduce), each[1].serial)):
            if isinstance(body, Reduce) and (whole := body.with_operands(body.operands, 0)) not in self._lifted:
                nodes = [whole.with_operands(whole.operands, part) for part in range(len(whole.values))]
                labels = [names[bodies.index(x)] if x in bodies else f"{self._name}_part{x.part}" for x in nodes]
                parts = [Tensor(label, shape, x.dtype) for label, x in zip(labels, nodes, strict=True)]
                made |= {bodies.index(x): part for x, part in zip(nodes, parts, strict=True) if x in bodies}
                self._reduction(parts, variables, whole)
                if len(parts) > 1:
                    share_block(parts, replace(parts[0].blocks[0], name=self._name))
                self._lifted[whole] = Load(parts[0].buffer, variables)
            elif k not in made:
                made[k] = self.elementwise(Tensor(names[k], shape, body.dtype), variables, body)
        return [made[k] for k in range(len(bodies))]

    def _builder(
        self, tensor: Tensor, variables: Sequence[Var], roots: Sequence[Expr], is_cyclic: bool
    ) -> BlockBuilder:
        stage = BlockBuilder(tensor, roots)
        for var, extent in zip(variables, tensor.buffer.shape, strict=True):
            stage.add_axis(Axis(var, extent, reverse=is_cyclic and var in self._axes and self._axes[var].reverse))
        return stage

    def elementwise(self, tensor: Tensor, variables: Sequence[Var], body: Expr) -> Tensor:
        (value,) = self.lift([body])
        stage = self._builder(tensor, variables, [value], tensor.buffer is self._own)
        formula = Formula.of(*variables, *stage.checked([value]))
        tensor.blocks = (Block(tensor.name, "assign", tuple(stage.axes), stage.point, (tensor.buffer,), formula),)
        return tensor

    def _reduction(
        self, parts: Sequence[Tensor], variables: Sequence[Var], body: Reduce, guarded: bool = False
    ) -> None:
        if self._reads_own(body.extents):
            raise DefinitionError(f"In {self._name}, the extent of a reduction depends on the recurrence itself.")
        self._extents.update(zip(body.axes, body.extents, strict=True))
        lifted = self.lift(body.operands)
        values, extents = lifted[: len(body.values)], lifted[len(body.values) :]
        stage = self._builder(parts[0], variables, lifted, self._reads_own([body]))
        for var, extent in zip(body.axes, extents, strict=True):
            stage.add_axis(Axis(var, extent, "reduce"))
        reducer = reducer_of(body)
        if reducer.needs_a_value and not guarded:
            _require_non_empty(stage, body.kind)
        formula = Formula.of(*variables, *stage.checked(contributions(reducer, values, stage.axes)))
        buffers = tuple(part.buffer for part in parts)
        share_block(parts, Block(parts[0].name, "reduce", tuple(stage.axes), stage.point, buffers, formula, reducer))

    def _reads_own(self, roots: Sequence[Expr]) -> bool:
        return self._own is not None and any(load.buffer is self._own for load in loads(roots))

    def lift(self, roots: Sequence[Expr]) -> list[Expr]:
        """`roots` with each outermost reduction replaced by a load from its own stage."""
        reductions = [node for node in _outside_reductions(roots) if isinstance(node, Reduce)]
        if not reductions:
            return list(roots)
        reaches = reach(roots)
        local: dict[Expr, Expr] = {}
        # The parts of one reduction are computed together, wherever any of them is needed.
        wholes: dict[Reduce, list[Reduce]] = {}
        for node in reductions:
            wholes.setdefault(node.with_operands(node.operands, 0), []).append(node)
        for whole, parts in wholes.items():
            when = reduce(Reach.joined, [reaches.get(part, ALWAYS) for part in parts])
            if when.always or self._can_speculate(whole):
                if whole not in self._lifted:
                    self._lifted[whole] = self.stage_for(whole, self._stage_name(whole))
                first = self._lifted[whole]
            else:
                # A `where` around the reduction may be what keeps its loads in range.
                condition = Rewriter(given=local)(when.condition)
                first = self.stage_for(_predicated(whole, condition), self._stage_name(whole), guarded=True)
            local |= {x: Load(first.buffer.tensor.blocks[0].buffers[x.part], first.indices) for x in parts}
        return list(map(Rewriter(given=local), roots))

    def _stage_name(self, node: Reduce) -> str:
        return node.name or f"{self._name}_{node.kind}"

    def _can_speculate(self, node: Reduce) -> bool:
        """Whether the reduction is safe to speculate: computing it outside its `where` can raise no error."""
        node = node.with_operands(node.operands, 0)
        if node in self._lifted:
            return True
        if self._reads_own([node]):  # the `where` may be what keeps it from reading a later element
            return False
        if any(isinstance(inner, Reduce) and not self._can_speculate_nested(node, inner) for inner in _inside(node)):
            return False
        try:
            load = self.stage_for(node, self._stage_name(node))
        except DefinitionError:
            return False
        tensor = load.buffer.tensor
        if tensor.requirements or any(value.has_fault for value in tensor.blocks[0].values):
            return False
        self._lifted[node] = load
        return True

    def _can_speculate_nested(self, outer: Reduce, inner: Reduce) -> bool:
        self._extents.update(zip(outer.axes, outer.extents, strict=True))
        return self._can_speculate(inner)

    def stage_for(self, body: Expr, name: str, guarded: bool = False) -> Load:
        """Defines a stage that computes `body` over the indices that it uses, and returns the load from it."""
        used = set(body.free)
        for var in reversed(self._extents):
            if var in used:
                used |= self._extents[var].free
        is_cyclic, axes = self._reads_own([body]), list(self._axes)
        depth = max((k + 1 for k, var in enumerate(axes) if var in used and is_cyclic), default=0)
        variables = [var for var in self._extents if var in used or var in axes[:depth]]
        steps = steps_in(self._extents[var] for var in variables)
        shapes = [extent for load in loads([body]) for extent in load.buffer.shape]
        sizes = sizes_in([*shapes, *[step.extent for step in steps]])
        indexer, ranges, shape, inside = Indexer(sizes), Ranges(sizes), [], []
        for step in steps:
            indexer.add_axis(step.var, step.extent)
            ranges = ranges.within(step.var, step.extent)
        for var in variables:
            extent = indexer.index(self._extents[var])
            longest = ranges.extreme(extent, ranges.bounds, upper=True)
            if longest is None or longest.has_load:
                raise DefinitionError(
                    f"{name} is a reduction for each {var.name}, whose extent depends on data, so its results cannot "
                    "be stored. Define it as a tensor of its own, over a range that is known from the sizes."
                )
            inside += [] if longest is extent else [apply("less", var, extent)]
            shape.append(Value(longest if ranges.proves(longest) else index.maximum(longest, 0)))
            indexer.add_axis(var, extent)
            ranges = ranges.within(var, extent)
        if inside and isinstance(body, Reduce):
            body = _predicated(body, all_of(inside))
        tensor = Tensor(name, shape, body.dtype)
        if isinstance(body, Reduce):
            others = [Tensor(f"{name}_{k}", shape, value.dtype) for k, value in enumerate(body.values) if k]
            self._reduction([tensor, *others], variables, body, guarded)
        else:
            self.elementwise(tensor, variables, body)
        self.cyclic += [(tensor, depth)] * is_cyclic
        return Load(tensor.buffer, tuple(variables))


def _outside_reductions(roots: Sequence[Expr]) -> list[Expr]:
    """Nodes, operands first, down to and including the outermost reductions."""
    found: list[Expr] = []

    def stop(node: Expr) -> bool:
        if isinstance(node, Reduce):
            found.append(node)
        return isinstance(node, Reduce)

    for node in postorder(roots, stop):
        found.append(node)
    return found


def _inside(node: Reduce) -> list[Expr]:
    return _outside_reductions(node.operands)


def _predicated(node: Reduce, condition: Expr) -> Reduce:
    values = [select(condition, value, Const(0, value.dtype)) for value in node.values]
    extents = [select(condition, extent, ZERO) if extent.has_load else extent for extent in node.extents]
    return node.with_operands((*values, *extents))


def reducer_of(node: Reduce) -> Reducer:
    reducer = Reducer(node.kind, accumulator_type(node.dtype), node.combiner)
    return replace(reducer, dtype=accumulator_type(node.values[0].dtype)) if reducer.is_arg else reducer


def share_block(parts: Sequence[Tensor], block: Block) -> None:
    """Makes one block compute all of `parts`. The first stands for them in the graph."""
    for part in parts:
        part.blocks, part.owner = (block,), parts[0]


def contributions(reducer: Reducer, values: Sequence[Expr], axes: Sequence[Axis]) -> list[Expr]:
    """The values that one point passes to `Reducer.combine`."""
    if reducer.combiner is not None:
        return [*map(cast, values, reducer.accumulator_types)]
    (value,) = values
    if reducer.is_arg:
        position: Expr = ZERO
        for axis in axes:
            position = position * axis.extent + axis.var if axis.kind != "spatial" else position
        return [position, cast(value, reducer.dtype)]
    match value:
        case Op("multiply", factors) if reducer.is_sum and reducer.dtype.is_float >= value.dtype.is_float:
            widened = [cast(factor, reducer.dtype) for factor in factors]
            return widened if reducer.dtype.is_float else [apply("multiply", *widened)]
    return [cast(value, reducer.dtype)]


def _require_non_empty(stage: BlockBuilder, kind: str) -> None:
    """Rejects an empty reduction axis, as NumPy does.

    A ragged axis may be empty in some rows, which get the identity.
    """
    for axis in stage.axes:
        is_ragged = axis.extent.has_load or not axis.extent.free.isdisjoint(stage.point) or steps_in([axis.extent])
        if axis.kind == "reduce" and not is_ragged:
            message = f"{stage.tensor.name} takes the {kind} over {axis.var.name}, which is empty"
            if isinstance(axis.extent, Const) and axis.extent.value < 1:
                raise DefinitionError(f"{message}.")
            stage.require(Requirement(index.less(0, axis.extent), message))
