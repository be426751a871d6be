"""The GPU rule for contractions: operand tiles are staged in shared memory, and results accumulate in registers."""

from __future__ import annotations

from cinnpy.auto.context import Inapplicable, ScheduleContext, handles
from cinnpy.auto.gpu.thread_mapping import VECTOR_BYTES, distribute
from cinnpy.auto.groups import Group
from cinnpy.auto.structure import as_contraction
from cinnpy.ir.expr import Load, Var
from cinnpy.ir.expr.walk import loads
from cinnpy.schedule.handles import Loop

_SIDE = 16  # threads along each side of a block's tile
_PATCH = 4  # neighbouring results along each side, which a thread loads and stores as one vector
_DEPTH = 8
_BLOCKS_TO_FILL_GPU = 128
_LARGEST_TILE = 12 << 10  # bytes: two operands, each double-buffered, fit in the shared memory of any GPU


def schedule(ctx: ScheduleContext, group: Group, done: list[str]) -> None:
    s, name = ctx.s, group.contraction
    contraction = as_contraction(ctx, ctx.block(name)) if name else None
    if name is None or contraction is None:
        raise Inapplicable("there is no contraction")
    block, loops = ctx.block(name), ctx.loops(name, 0)
    if block.axes.index(contraction.rows[-1]) > block.axes.index(contraction.columns[-1]):
        contraction = contraction.transposed()
    row, column = (next(x for x in loops if x.axis == side[-1]) for side in (contraction.rows, contraction.columns))
    reducing = [each for each in loops if each.axis.kind == "reduce"]
    if min(row.size, column.size) < _SIDE or not reducing:
        raise Inapplicable("most of a tile would be empty")
    is_large = ctx.results(block) >= _BLOCKS_TO_FILL_GPU * (2 * _SIDE * _PATCH) ** 2 and block.buffer.dtype.bits <= 32
    patches = ctx.choices.pick(f"{name}.patches", 2 if is_large and min(row.size, column.size) > 64 else 1, [1, 2])
    factors = [-1, patches, _SIDE, _PATCH]
    (block_i, patch_i, thread_i, i), (block_j, patch_j, thread_j, j) = (s.split(x.loop, factors) for x in (row, column))
    depth = ctx.choices.pick(f"{name}.depth", _DEPTH, [4, 8, 16]) if len(reducing) == 1 else _DEPTH // 2
    step, inner = s.split(reducing[0].loop, [-1, depth])
    outer = [*handles(each for each in loops if each not in (row, column, *reducing)), block_i, block_j]
    window = [inner, *handles(reducing[1:])]
    s.reorder([*outer, thread_i, thread_j, step, *window, patch_i, i, patch_j, j])
    s.bind(s.fuse(outer), "blockIdx.x")
    thread = s.fuse([thread_i, thread_j])
    s.bind(thread, "threadIdx.x")
    for loop in (*window[: len(reducing) == 1], patch_i, i, patch_j, j):
        s.unroll(loop)

    epilogue = s.cache_write(name, "local").name if group.root == name else group.root
    s.reverse_compute_at(epilogue, thread)
    _unroll_and_vectorize(ctx, epilogue, thread)
    # cache_read redirects every read of a tensor, so a tensor in both operands would get one tile spanning both.
    on_both_sides = {x.buffer for x in loads([contraction.left])} & {x.buffer for x in loads([contraction.right])}
    for operand, axis in ((contraction.left, row.axis), (contraction.right, column.axis)):
        for load in loads([operand])[-1:]:
            if load.buffer not in on_both_sides:
                ctx.attempt(_stage_operand, ctx, name, load, axis.var, step, window[-1])
    done += [name, group.root]


def _stage_operand(ctx: ScheduleContext, name: str, load: Load, along: Var, step: Loop, inner: Loop) -> None:
    """Stages an operand from global memory through a shared-memory tile into each thread's registers."""
    s = ctx.s
    tile = s.cache_read(name, load, "shared")
    fragment = s.cache_read(name, tile, "local")
    s.compute_at(fragment, inner)
    s.compute_at(tile, step)
    inner_loops = ctx.loops(tile.name, len(ctx.tree.paths[step.var]))
    whole = ctx.fused(inner_loops) if inner_loops else None
    if whole is None or not whole.is_fixed or whole.size * load.dtype.itemsize > _LARGEST_TILE:
        raise Inapplicable("the operand's tile does not fit")
    _unroll_and_vectorize(ctx, fragment.name, inner)
    lanes = min(VECTOR_BYTES // load.dtype.itemsize, _PATCH)
    distribute(ctx, whole, _SIDE * _SIDE, lanes if inner_loops[-1].size % lanes == 0 else 1, vectorize=True)
    dim = max(k for k, value in enumerate(load.indices) if along in value.free or k == 0)
    if dim < len(load.indices) - 1:
        # Transpose the tile so that a thread's elements are contiguous, and pad it against bank conflicts.
        s.transform_layout(tile, lambda *indices: (*indices[:dim], *indices[dim + 1 :], indices[dim]))
        s.storage_align(tile, -2, 32, _PATCH)
    s.double_buffer(tile)


def _unroll_and_vectorize(ctx: ScheduleContext, name: str, under: Loop) -> None:
    inner_loops = ctx.loops(name, len(ctx.tree.paths[under.var]))
    for each in inner_loops[:-1]:
        ctx.s.unroll(each.loop)
    for each in inner_loops[-1:]:
        ctx.s.vectorize(each.loop)
