"""Turns the expression that a user wrote into checked blocks, lifting inner reductions into stages of their own."""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import TRUE, ZERO, Const, Expr, Load, Op, Reduce, Var, index
from cinnpy.ir.expr.dtypes import FLOAT32, DType
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import all_of, apply, cast, select
from cinnpy.ir.expr.paths import ALWAYS, reach
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import Rewriter, free_vars, loads, ordered, postorder
from cinnpy.ir.nodes.block import Axis, Block
from cinnpy.ir.nodes.signature import Requirement
from cinnpy.language.bounds import BoundsChecker
from cinnpy.language.indexing import Indexer
from cinnpy.language.tensor import Tensor, sizes_in
from cinnpy.language.value import Value, scalar_vars


def accumulator_type(dtype: DType) -> DType:
    return FLOAT32 if dtype.is_half else dtype


class BlockBuilder:
    """Collects the axes of one block, and bounds-checks the expressions over them."""

    def __init__(self, tensor: Tensor, roots: Sequence[Expr], extents: Sequence[Expr] = ()) -> None:
        self.tensor = tensor
        self.axes: list[Axis] = []
        shapes = [extent for load in loads(roots) for extent in load.buffer.shape]
        self.sizes = sizes_in([*tensor.buffer.shape, *extents, *shapes])
        self.indexer = Indexer(self.sizes)

    def add_axis(self, axis: Axis) -> None:
        extent = self.indexer.index(axis.extent)
        if extent.has_load:
            extent = self._ragged(extent)
        self.indexer.add_axis(axis.var, extent)
        self.axes.append(Axis(axis.var, extent, axis.kind))

    def _ragged(self, extent: Expr) -> Expr:
        (checked,) = self.checked([extent])
        if checked.has_fault:
            # A loop's extent is evaluated even in skipped iterations, so its bounds check needs a stage of its own.
            checked = Lifter(self.tensor.name, self.axes).stage_for(extent, f"{self.tensor.name}_extent")
        return apply("minimum", apply("maximum", checked, ZERO), Const(index.SIZE_LIMIT))

    def checker(self) -> BoundsChecker:
        return BoundsChecker(self.tensor.name, self.axes, self.sizes)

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
    """Defines one tensor, and a stage for each reduction inside its expression."""

    def __init__(self, name: str, axes: Sequence[Axis]) -> None:
        self._name = name
        self._extents = {axis.var: axis.extent for axis in axes}
        self._lifted: dict[Expr, Expr] = {}

    def check_variables(self, roots: Sequence[Expr]) -> None:
        for var in ordered(free_vars(roots)):
            if var not in self._extents and var not in scalar_vars:
                raise DefinitionError(
                    f"{self._name} uses {var.name} where it has no value: it is a reduction axis outside its "
                    f"reduction, or an index of another tensor.\n\n"
                    f"Wrap the expression, as in cn.reduce_sum(..., {var.name})."
                )

    def define(self, name: str, variables: Sequence[Var], shape: object, body: Expr, guarded: bool = False) -> Tensor:
        tensor = Tensor(name, shape, body.dtype)
        reduction = body if isinstance(body, Reduce) else None
        if reduction is not None:
            self._extents.update(zip(reduction.axes, reduction.extents, strict=True))
        value, *extents = self.lift([body] if reduction is None else body.operands)
        stage = BlockBuilder(tensor, [value, *extents])
        for var, extent in zip(variables, tensor.buffer.shape, strict=True):
            stage.add_axis(Axis(var, extent))
        if reduction is None:
            formula = Formula.of(*variables, *stage.checked([value]))
            tensor.blocks = (Block(name, "assign", tuple(stage.axes), stage.point, (tensor.buffer,), formula),)
            return tensor
        for var, extent in zip(reduction.axes, extents, strict=True):
            stage.add_axis(Axis(var, extent, "reduce"))
        reducer = Reducer(reduction.kind, accumulator_type(body.dtype))
        if reducer.is_arg:
            reducer = Reducer(reduction.kind, accumulator_type(value.dtype))
        if reducer.needs_a_value and not guarded:
            _require_non_empty(stage, reduction.kind)
        formula = Formula.of(*variables, *stage.checked(_contributions(reducer, value, stage.axes)))
        tensor.blocks = (Block(name, "reduce", tuple(stage.axes), stage.point, (tensor.buffer,), formula, reducer),)
        return tensor

    def lift(self, roots: Sequence[Expr]) -> list[Expr]:
        """`roots` with each outermost reduction replaced by a load from its own stage."""
        reductions = [node for node in _outside_reductions(roots) if isinstance(node, Reduce)]
        if not reductions:
            return list(roots)
        reaches = reach(roots)
        local: dict[Expr, Expr] = {}
        for node in reductions:
            when = reaches.get(node, ALWAYS)
            if when.always or self._can_speculate(node):
                if node not in self._lifted:
                    self._lifted[node] = self.stage_for(node, self._stage_name(node))
                local[node] = self._lifted[node]
            else:
                # A `where` around the reduction may be what keeps its loads in range.
                guarded = _predicated(node, Rewriter(given=local)(when.condition))
                local[node] = self.stage_for(guarded, self._stage_name(node), guarded=True)
        return list(map(Rewriter(given=local), roots))

    def _stage_name(self, node: Reduce) -> str:
        return node.name or f"{self._name}_{node.kind}"

    def _can_speculate(self, node: Reduce) -> bool:
        """Whether the reduction is safe to speculate: computing it outside its `where` can raise no error."""
        if node in self._lifted:
            return True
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
        variables = [var for var in self._extents if var in used]
        sizes = sizes_in(extent for load in loads([body]) for extent in load.buffer.shape)
        indexer, ranges, shape, inside = Indexer(sizes), Ranges(sizes), [], []
        for var in variables:
            extent = indexer.index(self._extents[var])
            longest = ranges.extreme(extent, variables, upper=True)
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
        return Load(self.define(name, variables, shape, body, guarded).buffer, tuple(variables))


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
    value = select(condition, node.value, Const(0, node.value.dtype))
    extents = tuple(select(condition, extent, ZERO) if extent.has_load else extent for extent in node.extents)
    return Reduce(node.kind, value, node.axes, extents, node.dtype, node.name)


def _contributions(reducer: Reducer, value: Expr, axes: Sequence[Axis]) -> list[Expr]:
    """The values that one point passes to `Reducer.combine`."""
    if reducer.is_arg:
        position: Expr = ZERO
        for axis in axes:
            position = position * axis.extent + axis.var if axis.kind == "reduce" else position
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
        if axis.kind == "reduce" and not axis.extent.has_load and axis.extent.free.isdisjoint(stage.point):
            message = f"{stage.tensor.name} takes the {kind} over {axis.var.name}, which is empty"
            if isinstance(axis.extent, Const) and axis.extent.value < 1:
                raise DefinitionError(f"{message}.")
            stage.require(Requirement(index.less(0, axis.extent), message))
