"""The forward blocks of one tensor or cycle, restated so that the chain rule applies to each directly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from cinnpy.autodiff.expressions import dependent
from cinnpy.autodiff.stages import declared, is_size, ranges_over, tensor_of
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import TRUE, Buffer, Expr, Fault, Load, Op, Var, index
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import any_of, apply, cast, select
from cinnpy.ir.expr.paths import holds
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import load_rewriter, loads, substituter
from cinnpy.ir.nodes.block import Axis, Block, block_of, point_of
from cinnpy.language.definition import share_block
from cinnpy.language.lowering import nesting_of
from cinnpy.language.tensor import Equivalent, Tensor


@dataclass(eq=False)
class SharedLoop:
    """The loop over one of the leading axes of some blocks."""

    runs_backwards: bool
    carries: bool = False


@dataclass(frozen=True, eq=False)
class Placed:
    block: Block
    loops: tuple[SharedLoop, ...]

    @property
    def depth(self) -> int:
        """How many leading axes have to keep their order."""
        return shared_depth(self.loops, self.loops)


def shared_depth(ours: Sequence[SharedLoop], theirs: Sequence[SharedLoop]) -> int:
    """The loops that two blocks have to share: those up to the last common one that carries a dependence."""
    pairs = enumerate(zip(ours, theirs, strict=False), 1)
    return max((depth for depth, (loop, other) in pairs if loop is other and loop.carries), default=0)


def is_sum(reducer: Reducer) -> bool:
    """Whether each part is the sum of its own values."""
    if (own := reducer.combiner) is None:
        return reducer.is_sum
    parts = zip(own.combined, own.earlier, own.later, strict=True)
    return all(isinstance(x, Op) and x.name == "add" and set(x.operands) == {a, b} for x, a, b in parts)


def vary(owner: Tensor, varied: set[Buffer]) -> None:
    """Adds those of the owner's buffers that depend smoothly on varied ones."""
    count = -1
    while count < (count := len(varied)):
        for block in owner.blocks:
            rule = owner.derivatives.get(block.buffer)
            if isinstance(rule, Equivalent):
                is_varied = rule.source in varied
            else:
                is_varied = not varied.isdisjoint(block.reads) and (
                    block.is_call or bool(dependent(block.values, varied))
                )
            varied.update(x for x in block.buffers if is_varied and x.dtype.is_float)
        if not owner.nesting:
            break


def restated(owner: Tensor, varied: set[Buffer]) -> list[Placed]:
    """The owner's varied blocks. The only reducers left are sums, and maxima and minima that are not running."""
    placed, around = list[Placed](), tuple[SharedLoop, ...]()
    for block, shared in zip(owner.blocks, nesting_of(owner), strict=True):
        around = (*around[:shared], *[SharedLoop(axis.reverse) for axis in block.axes[shared:]])
        if not varied.isdisjoint(block.buffers):
            placed += _expanded(Placed(_equivalent(owner, block), around), varied)
    writers = {buffer: each for each in placed for buffer in each.block.buffers}
    for reader in placed:
        for load in [x for x in dependent(reader.block.values, writers) if isinstance(x, Load)]:
            pairs = zip(reader.loops, writers[load.buffer].loops, reader.block.axes, load.indices, strict=False)
            for loop, other, axis, value in pairs:
                if loop is not other:
                    break
                loop.carries |= value is not axis.var
                if index.as_int(value - axis.var):  # this loop alone puts the write before the read
                    break
    return placed


def _equivalent(owner: Tensor, block: Block) -> Block:
    rule = owner.derivatives.get(block.buffer)
    if not isinstance(rule, Equivalent) or (source := rule.source) is None:
        return block
    stand_in = tensor_of(source)
    (other,) = rule.define(stand_in).blocks
    direct = load_rewriter(lambda x: Load(source, x.indices) if x.buffer is stand_in.buffer else x)
    return replace(other, name=block.name, buffers=block.buffers, formula=Formula.of(*map(direct, other.formula.exprs)))


def _expanded(placed: Placed, varied: set[Buffer]) -> Iterator[Placed]:
    block, reducer = placed.block, placed.block.reducer
    if (
        not block.has_accumulator
        or reducer is None
        or is_sum(reducer)
        or (block.is_reduction and reducer.needs_a_value)
    ):
        yield placed
    elif block.stores_each_step:
        yield from _as_recurrence(placed, reducer)
    else:
        running = _running(block, reducer)
        varied.update(buffer for buffer in running.buffers if buffer.dtype.is_float)
        stored = block.stored_axes
        yield from _as_recurrence(Placed(running, (*placed.loops[: len(stored)], SharedLoop(False))), reducer)
        point, length = point_of(stored), running.axes[-1].extent
        for buffer, whole, start in zip(block.buffers, running.buffers, reducer.identity, strict=False):
            last = select(index.less(0, length), Load(whole, (*point, length - 1)), start)
            yield Placed(
                block_of([buffer], "assign", stored, [*point, cast(last, buffer.dtype)]), placed.loops[: len(stored)]
            )


def _as_recurrence(placed: Placed, reducer: Reducer) -> Iterator[Placed]:
    """A scan as one elementwise block for each part, which combines the element before with the new values."""
    block = placed.block
    (along,) = block.axes_of("ordered")
    before = along.var + (1 if along.reverse else -1)
    has_before = index.less(before, along.extent) if along.reverse else index.non_negative(before)
    place = tuple(before if x is along.var else x for x in block.indices)
    held = tuple(cast(Load(x, place), dtype) for x, dtype in zip(block.buffers, reducer.accumulator_types, strict=True))
    combined = reducer.combine(held, block.values)
    if reducer.needs_a_value:  # as in PyTorch's cummax, the last of equal elements has the whole gradient
        new = block.values[0]
        combined = (select(any_of([apply("equal", combined[0], new), apply("isnan", new)]), new, held[0]),)
    for buffer, value, first in zip(block.buffers, combined, block.values, strict=True):
        element = cast(select(has_before, value, first), buffer.dtype)
        yield replace(placed, block=block_of([buffer], "assign", block.axes, [*block.indices, element]))


def _running(block: Block, reducer: Reducer) -> Block:
    """Defines the scan over a reduction's terms, which are flattened to one axis and padded with the identity."""
    over = block.axes_of("reduce")
    bounds = [_longest(block, axis) for axis in over]
    flat = Axis(Var(over[-1].var.name), index.product(bounds), "ordered")
    digits: dict[Var, Expr] = {}
    for k, axis in enumerate(over):
        above = flat.var // index.product(bounds[k + 1 :])
        digits[axis.var] = above % bounds[k] if k else above
    at, path = substituter(digits), []
    for axis, bound in zip(over, bounds, strict=True):
        if axis.extent.has_load:
            message = f"{block.name} has more terms than its gradient has room for. Limit its extent with cn.minimum"
            path.append(at(select(index.less_equal(axis.extent, bound), TRUE, Fault(message, BOOL))))
        path += [at(index.less(axis.var, axis.extent))] * (bound is not axis.extent)
    values = [select(holds(path), at(x), start) for x, start in zip(block.values, reducer.identity, strict=True)]
    axes = [*[replace(x, reverse=False) for x in block.stored_axes], flat]
    parts = [
        declared(f"{x.name}_running", axes, dtype)
        for x, dtype in zip(block.buffers, reducer.accumulator_types, strict=True)
    ]
    share_block(parts, block_of([x.buffer for x in parts], "scan", axes, [*point_of(axes), *values], reducer))
    return parts[0].blocks[0]


def _longest(block: Block, axis: Axis) -> Expr:
    """A bound on a reduction axis. For a ragged one, it is the longest axis that it indexes."""
    ranges = ranges_over(block.axes[: block.axes.index(axis)], [axis.extent])
    bound = ranges.extreme(axis.extent, ranges.bounds, upper=True)
    if bound is not None and is_size(bound):
        return bound if ranges.outside().proves(bound) else index.maximum(bound, 0)
    pairs = [pair for x in loads(block.values) for pair in zip(x.indices, x.buffer.shape, strict=True)]
    indexed = [extent for value, extent in pairs if axis.var in value.free]
    if not indexed:
        raise DefinitionError(
            f"The gradient of {block.name} keeps a partial result for each term, and nothing bounds the number of "
            f"terms along {axis.var.name}. Limit its extent with cn.minimum."
        )
    return reduce(index.maximum, indexed)
