"""Picks a tensor-core instruction for a block, and loads its fragments from shared tiles."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from cinnpy.auto.context import Inapplicable, ScheduleContext
from cinnpy.auto.gpu.thread_mapping import VECTOR_BYTES
from cinnpy.ir.errors import BackendError
from cinnpy.ir.expr import Expr
from cinnpy.ir.nodes.intrinsic import Intrinsic
from cinnpy.ir.planning.matching import Mismatch, operands_for, values_for
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.primitives.matmuls import before_widening
from cinnpy.vetting import library, missing_features, vet

# In a result, 8 threads go down the rows, and 4 along them with 2 elements each.
ROW_THREADS, COLUMN_THREADS, RUN = 8, 4, 2


def instruction_for(ctx: ScheduleContext, name: str, sides: Sequence[Expr]) -> Intrinsic | None:
    """The one for the types of the left and the right operand. float32 is never narrowed."""
    block, dtypes = ctx.block(name), [before_widening(side).dtype for side in sides]
    for intrinsic in library().values():
        fits = intrinsic.cuda and [x.value.dtype for x in intrinsic.operands] == dtypes and not intrinsic.tolerance
        try:
            if fits:
                operands_for(ctx.tree, values_for(ctx.tree, block, intrinsic, float("inf")), intrinsic)
        except Mismatch:
            continue
        if fits and ctx.choices.pick(f"{name}.{intrinsic.name}", True, [False]) and _is_usable(ctx, name, intrinsic):
            return intrinsic
    return None


def _is_usable(ctx: ScheduleContext, name: str, intrinsic: Intrinsic) -> bool:
    try:
        vet(intrinsic, ctx.s.module.target)
    except BackendError as error:
        warnings.warn(f"{name} is scheduled without an instruction that would fit. {error}", stacklevel=1)
        return False
    return not missing_features(intrinsic, ctx.s.module.target)


def spread_over_banks(ctx: ScheduleContext, tile: str, row: int) -> None:
    """Puts the 8 rows that ldmatrix reads together, which are `row` elements long, in different banks."""
    chunk = VECTOR_BYTES // ctx.block(tile).buffer.dtype.itemsize
    if row.bit_count() == 1 and row >= 2 * chunk:
        ctx.s.swizzle(tile)
    else:
        ctx.s.storage_align(tile, -2, 2 * chunk, chunk)


def load_matrices(
    ctx: ScheduleContext, fragment: str, under: Loop, terms_last: bool, role: str, transposed: bool
) -> None:
    """Fills a fragment by ldmatrix, as the operand `role`. It is `transposed` if the tile's rows are not the terms."""
    s, size = ctx.s, ctx.block(fragment).buffer.dtype.itemsize
    intrinsic = library()[f"ldmatrix_{role}{'_trans' if transposed else '_8bit' if size == 1 else ''}"]
    loops = ctx.loops(fragment, ctx.depth_of(under))[:: 1 if terms_last else -1]
    if len(loops) != 2 or not _is_usable(ctx, fragment, intrinsic):
        raise Inapplicable("ldmatrix cannot be used")
    (down, rows), (across, terms) = (s.split(x.loop, [-1, n]) for x, n in zip(loops, intrinsic.extents, strict=True))
    s.reorder([down, across, rows, terms])
    s.unroll(down)
    s.unroll(across)
    s.tensorize(rows, intrinsic.name)
