"""`as_matmul`, which turns any sum of products into a matrix product that whole tiles divide."""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.ir.analysis.accesses import row_major
from cinnpy.ir.analysis.tree import Site
from cinnpy.ir.expr import ONE, TRUE, ZERO, Buffer, Cast, Const, Expr, Load, Op, Select, Var, index
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.operators import all_of, apply, cast, select
from cinnpy.ir.expr.reducers import Reducer
from cinnpy.ir.expr.walk import substitute
from cinnpy.ir.nodes.block import Axis, Block, BlockKind
from cinnpy.schedule.base import ScheduleBase, primitive
from cinnpy.schedule.editing import branch, edited, replaced_by
from cinnpy.schedule.handles import BlockHandle, BlockLike
from cinnpy.schedule.primitives.padding import MAX_MULTIPLE
from cinnpy.schedule.refusal import Refusal, whole_number
from cinnpy.schedule.tiles import whole_nest


class MatmulSteps(ScheduleBase):
    @primitive
    def as_matmul(self, block: BlockLike, multiples: Sequence[int] = (1, 1, 1)) -> list[BlockHandle]:
        """Rewrites a sum of products, such as a convolution, as a matrix product with no edges.

        Its rows `i` are the axes that only one operand uses, fused. Its columns `j` are those that only the other uses,
        which include the last. The reduction axes become its terms `r`, in the order of their loops. The three are
        padded with zeros to `multiples`. Returns the blocks `_left` and `_right`, which gather the operands, and
        `_product`. Each starts with its other axes. The original block is left to copy its elements from the product.

        Before:

            for i in range(5):
              for j in range(8):
                for r in range(3):
                  C[i, j] += A[i, r] * A[j, r]

        After `as_matmul("C", [1, 8, 4])`:

            for i in range(5):
              for r in range(4):
                C_left[i, r] = where(r < 3, A[i, r], 0.0)
            for j in range(8):
              for r in range(4):
                C_right[j, r] = where(r < 3, A[j, r], 0.0)
            for i in range(5):
              for j in range(8):
                for r in range(4):
                  C_product[i, j] += C_left[i, r] * C_right[j, r]
            for i in range(5):
              for j in range(8):
                C[i, j] = C_product[i, j]
        """
        site = self._site(block)
        old, sides = site.block, factors(site.block)
        if sides is None or old.reducer is None:
            raise Refusal(f"{site.name} is not a sum of products of two operands", culprit=site.name)
        own = {axis.var for axis in old.axes}
        if old.where is not TRUE or any(axis.extent.has_load or axis.extent.free & own for axis in old.axes):
            raise Refusal(f"{site.name} does not have the same terms for each element", culprit=site.name)
        depth = self._tree.own_depth(site)
        loops: dict[Expr, Expr] = {loop.var: loop.stop for loop in site.loops if loop.kind == "serial"}
        if set(old.bindings) != {x.var for x in site.loops} or [*map(loops.get, old.bindings)] != [
            x.extent for x in old.axes
        ]:
            raise Refusal(f"the loops of {site.name} are no longer one for each axis", "Call as_matmul first.")
        if any(loop in site.loops[:depth] for loop in site.loops_feeding("reduce")):
            raise Refusal(f"other blocks share a reduction loop of {site.name}", "Call as_matmul first.")
        if not isinstance(multiples, Sequence) or len(multiples) != 3:
            raise Refusal(f"expected three multiples, for the rows, the columns and the terms, but got {multiples!r}")
        units = [whole_number(x, "a multiple", 1, MAX_MULTIPLE) for x in multiples]

        shared = {x.var: at for x, at in zip(old.axes, old.bindings, strict=True) if at in [*loops][:depth]}
        sides, batch, *groups = matrix_axes(site, sides, depth)
        rows, columns, terms = (_Fused(*each) for each in zip("ijr", groups, units, strict=True))
        blocks, operands = [], []
        for role, value, fused in zip(("left", "right"), sides, (rows, columns), strict=True):
            stored, dtype = before_widening(value), value.dtype
            kept = [axis for axis in batch if axis.var in value.free or axis.var in shared]
            element = substitute(stored, fused.point | terms.point)
            # Its indices were proved in range only for a product that has elements.
            others = [index.less(0, x.extent) for x in old.axes_of("spatial") if x.var not in value.free]
            element = select(all_of([fused.is_inside, terms.is_inside, *others]), element, Const(0, stored.dtype))
            axes = [*kept, fused.axis, terms.axis]
            blocks.append(_block(self._new_name(f"{site.name}_{role}"), "assign", axes, [element]))
            operands.append(cast(Load(blocks[-1].buffer, tuple(axis.var for axis in axes)), dtype))
        values = operands if len(old.values) == 2 else [apply("multiply", *operands)]
        axes = [*batch, rows.axis, columns.axis, Axis(terms.axis.var, terms.axis.extent, "reduce")]
        blocks.append(_block(self._new_name(f"{site.name}_product"), "reduce", axes, values, old.reducer))
        total = Load(blocks[-1].buffer, (*[axis.var for axis in batch], rows.position, columns.position))
        spatial = tuple(old.axes_of("spatial"))
        formula = Formula.of(*old.indices, *old.reducer.final((total,), (old.buffer.dtype,)))
        blocks.append(Block(old.name, "assign", spatial, old.indices, old.buffers, formula))
        edit = branch(site, depth), replaced_by(*[whole_nest(each, self._new_var, shared) for each in blocks])
        self._commit(edited(self._tree, [site.nest], [edit]), [each.name for each in blocks])
        return [BlockHandle(each.name) for each in blocks[:3]]


def factors(block: Block) -> tuple[Expr, Expr] | None:
    """The two sides of a sum of products."""
    match block.values if block.is_reduction and block.reducer and block.reducer.is_sum else ():
        case (left, right) | (Op("multiply", (left, right)),) if left.has_load and right.has_load:
            return left, right
    return None


def matrix_axes(
    site: Site, sides: tuple[Expr, Expr], depth: int
) -> tuple[tuple[Expr, Expr], list[Axis], list[Axis], list[Axis], list[Axis]]:
    """The left and the right operand, and then the axes of the batch, the rows, the columns and the terms.

    The block has a loop for each axis. Those of the outermost `depth` are part of the batch.
    """
    block, order = site.block, {loop.var: k for k, loop in enumerate(site.loops)}
    places = {
        x: max(map(order.__getitem__, at.free & order.keys()), default=-1)
        for x, at in zip(block.axes, block.bindings, strict=True)
    }
    spatial, terms = block.axes_of("spatial"), sorted(block.axes_of("reduce"), key=places.__getitem__)
    own = [x for x in spatial if (x.var in sides[0].free) != (x.var in sides[1].free) and places[x] >= depth]
    left, right = sides[::-1] if own and own[-1].var in sides[0].free else sides
    rows, columns = ([x for x in own if x.var in side.free] for side in (left, right))
    return (left, right), [x for x in spatial if x not in own], rows, columns, terms


class _Fused:
    """Some axes as one, padded to a multiple."""

    def __init__(self, name: str, axes: Sequence[Axis], multiple: int) -> None:
        extents = [index.maximum(axis.extent, 0) if axis.kind == "reduce" else axis.extent for axis in axes]
        length, var = index.product(extents), Var(name)
        self.axis = Axis(var, index.ceildiv(length, multiple) * multiple)
        self.is_inside = TRUE if length is self.axis.extent else index.less(var, length)
        self.position = row_major([axis.var for axis in axes], extents)
        self.point: dict[Var, Expr] = {}
        rest: Expr = var
        for axis, extent in reversed([*zip(axes, extents, strict=True)]):
            is_first = all(x is ONE for x in extents[: axes.index(axis)])
            self.point[axis.var], rest = (rest, ZERO) if is_first else (rest % extent, rest // extent)


def before_widening(value: Expr) -> Expr:
    """A narrow operand stays narrow until it is multiplied. Zero converts to zero."""
    match value:
        case Cast(source) if not value.bits and source.dtype.bits < value.dtype.bits and source.dtype is not BOOL:
            return source
        case Select(condition, then, otherwise) if otherwise is Const(0, value.dtype):
            narrow = before_widening(then)
            return select(condition, narrow, Const(0, narrow.dtype))
    return value


def _block(
    name: str, kind: BlockKind, axes: Sequence[Axis], values: Sequence[Expr], reducer: Reducer | None = None
) -> Block:
    stored = [axis for axis in axes if axis.kind == "spatial"]
    buffer = Buffer(name, tuple(axis.extent for axis in stored), reducer.dtype if reducer else values[0].dtype)
    formula = Formula.of(*[axis.var for axis in stored], *values)
    return Block(name, kind, tuple(axes), tuple(axis.var for axis in axes), (buffer,), formula, reducer)
