"""The adjoint of one block: from the cotangent of its results to the reads that it makes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from cinnpy.autodiff.expressions import Cotangent, pulled_back, widened, zero_if_unused
from cinnpy.autodiff.reads import Read, bounds_of
from cinnpy.autodiff.stages import axes_over, declared, define_scatter, stage
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import ZERO, Buffer, Cast, Const, Expr, Load, Var
from cinnpy.ir.expr.dtypes import INT64
from cinnpy.ir.expr.operators import any_of, apply, cast, select
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import loads, substitute
from cinnpy.ir.nodes.block import Axis, Block, block_of, point_of
from cinnpy.language.tensor import Tensor


@dataclass(frozen=True)
class Adjoint:
    """The cotangent of a buffer is `value` at `point`. That is a load, or a constant."""

    point: tuple[Var, ...]
    value: Expr
    has_gaps: bool = False  # some elements may be unused, and so have a cotangent of exactly zero
    is_masked: bool = False  # a `where` may have passed over them

    def at(self, indices: Sequence[Expr]) -> Expr:
        return widened(substitute(self.value, dict(zip(self.point, indices, strict=True))))


def reads_of(
    writers: Sequence[Block], part: int, adjoint: Adjoint, varied: Collection[Buffer], keep: Callable[[Tensor], None]
) -> list[Read]:
    """The reads behind one buffer: `part` of its block, or a fill and a scatter. `keep` hears of each new stage.

    Stages that depend on the forward pass alone are not passed to it.
    """
    block, found = writers[-1], []
    if not any(buffer in varied for each in writers for buffer in each.reads):
        return []
    if block.is_call:
        raise DefinitionError(
            f"{block.name} calls a C function, which has no derivative. Define it with cn.compute, or take the "
            "gradient with respect to its result."
        )
    for each, seed in zip(writers, _seeds(writers, part, adjoint, keep), strict=True):
        is_product = each.is_reduction and each.reducer and each.reducer.is_sum and len(each.values) == 2
        root = apply("multiply", *each.values) if is_product else each.values[part]
        is_whole = len(writers) == 1 and each.is_elementwise
        stored: dict[Expr, Expr] = {root: Load(each.buffer, each.indices)} if is_whole else {}
        for load, cotangent in pulled_back([(root, seed)], varied, stored).items():
            read = Read(block.name, each.axes, load, cotangent.value, cotangent.path)
            found.append(_without_nans(read, seed.value) if adjoint.has_gaps else read)
    return found


def _seeds(writers: Sequence[Block], part: int, adjoint: Adjoint, keep: Callable[[Tensor], None]) -> list[Cotangent]:
    """For each writer, the cotangent of what one of its points contributes."""
    block, reducer = writers[-1], writers[-1].reducer
    own = adjoint.at(block.indices)
    if block.condition is not None:
        fill, path = writers[0], (block.condition,)
        if reducer is not None:
            return [Cotangent(adjoint.at(fill.indices)), Cotangent(own, path)]
        number, winner = _last_writers(fill, block)
        is_kept = apply("less", Load(winner, fill.indices), ZERO)
        wins = apply("equal", Load(winner, block.indices), number)
        return [Cotangent(adjoint.at(fill.indices), (is_kept,)), Cotangent(own, (*path, wins))]
    stored = [Axis(axis.var, axis.extent) for axis in block.stored_axes]
    if block.stores_each_step:
        backwards = [replace(x, reverse=x.kind == "ordered" and not x.reverse) for x in block.axes]
        later = declared(f"{block.buffers[part].name}_grad_scan", stored, own.dtype)
        later.blocks = (block_of([later.buffer], "scan", backwards, [*block.indices, own], Reducer("sum", own.dtype)),)
        keep(later)
        return [Cotangent(cast(Load(later.buffer, block.indices), block.values[part].dtype))]
    if reducer is not None and reducer.needs_a_value:  # as in PyTorch's amax, equal elements share the gradient
        value, best = block.values[0], widened(Load(block.buffer, block.indices))
        is_best = any_of([apply("equal", value, best), apply("isnan", value)])
        ties = stage(f"{block.name}_ties", stored, cast(is_best, own.dtype), block.axes_of("reduce"))
        share = stage(
            f"{block.name}_grad_share", stored, apply("divide", own, apply("maximum", ties, Const(1, own.dtype)))
        )
        keep(share.buffer.tensor)
        return [Cotangent(share, (is_best,))]
    return [Cotangent(cast(own, widened(block.values[part]).dtype))]


def _last_writers(fill: Block, scatter: Block) -> tuple[Expr, Buffer]:
    """The number of a scatter's point, and for each element that of the last point to write it, or -1."""
    number: Expr = ZERO
    for axis in scatter.axes:
        number = number * axis.extent + axis.var
    winner = declared(f"{scatter.name}_writer", fill.axes, INT64)
    unwritten = block_of([winner.buffer], "assign", fill.axes, [*fill.indices, Const(-1)])
    assert scatter.condition is not None
    define_scatter(winner, unwritten, scatter.axes, scatter.indices, number, scatter.condition, adds=False)
    return number, winner.buffer


def _without_nans(read: Read, seed: Expr) -> Read:
    """A contraction is left alone, since a test of each term would ruin it: `cleaned` is for that."""
    is_linear = set(loads([read.value])) <= set(loads([seed]))
    return read if is_linear or read.factors else replace(read, value=zero_if_unused(read.value, seed))


def is_masking(read: Read) -> bool:
    """Whether a `where` passes over elements that exist, and does not merely keep the load in range."""
    bounds, own = bounds_of(read.load), read.load.free
    return any(not x.has_fault and x not in bounds and (x.has_load or not own.isdisjoint(x.free)) for x in read.path)


def has_mask(block: Block, varied: Collection[Buffer]) -> bool:
    seeds = [(value, Cotangent(widened(value))) for value in block.values]
    found = pulled_back(seeds, varied, {}).items()
    return any(is_masking(Read(block.name, block.axes, load, x.value, x.path)) for load, x in found)


def cleaned(read: Read, cotangent: Buffer) -> Read:
    """Zeroes a contraction's other operand wherever it is not finite and meets only zero cotangents.

    That is exact if the chosen results are finite, since such an element spoils all the results that use it.
    """
    sides = [x.value if isinstance(x, Cast) else x for x in read.factors or ()]
    match sorted(sides, key=lambda x: not (isinstance(x, Load) and x.buffer is cotangent)):
        case [Load() as seed, Load() as other] if seed.buffer is cotangent and other.dtype.is_float:
            rows, columns = axes_over(seed.buffer), axes_over(other.buffer)
            shared = {
                rows[k]: columns[other.indices.index(x)]
                for k, x in enumerate(seed.indices)
                if isinstance(x, Var)
                and x in other.indices
                and rows[k].extent is columns[other.indices.index(x)].extent
            }
            is_used = apply("not_equal", Load(seed.buffer, point_of(rows)), Const(0, seed.dtype))
            used = stage(f"{cotangent.name}_used", list(shared), is_used, [x for x in rows if x not in shared], "any")
            element = Load(other.buffer, point_of(columns))
            is_kept = any_of([apply("isfinite", element), Load(used.buffer, point_of(shared.values()))])
            clean = stage(f"{other.buffer.name}_clean", columns, select(is_kept, element, Const(0, other.dtype)))
            factors = [cast(x, read.value.dtype) for x in (seed, Load(clean.buffer, other.indices))]
            return replace(read, value=apply("multiply", *factors))
    return read
