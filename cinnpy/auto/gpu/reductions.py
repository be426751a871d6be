"""The GPU rules for reductions: a team of threads takes a row through all its stages, and long sums are split."""

from __future__ import annotations

import math
from dataclasses import replace

from cinnpy.auto.context import AxisLoop, Inapplicable, ScheduleContext, ceil_div
from cinnpy.auto.gpu.thread_mapping import (
    BLOCKS_TO_FILL_GPU,
    THREADS,
    THREADS_TO_FILL_GPU,
    bind_terms,
    distribute,
    lanes_for,
    power_of_two,
)
from cinnpy.auto.groups import Group
from cinnpy.auto.structure import as_contraction, contiguous_axis, largest_read
from cinnpy.auto.tiling import fuse_members, tile_root
from cinnpy.ir.expr import index
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.fragment import WARP
from cinnpy.ir.nodes.stmt import THREAD_AXES

_CHUNK = 8192  # elements that one block sums in the first stage of a long reduction
_LONGEST_NORMALIZED = 1 << 18  # up to here, a block's passes over a row take less time than more launches would
_MAX_HELD = 32  # elements of a row in a thread's registers
_MIN_BLOCK = 128
_MIN_COLUMNS = 2048  # enough warps, side by side, to take a whole column each


def _terms(ctx: ScheduleContext, block: Block) -> int:
    return ctx.count(axis.extent for axis in block.axes_of("reduce"))


def _runs_along_rows(ctx: ScheduleContext, block: Block) -> bool:
    along = contiguous_axis(ctx, block, largest_read(ctx, block))
    return along is None or along.kind == "reduce"


def _is_broadcast_back(ctx: ScheduleContext, name: str, steps: int = 6) -> bool:
    """Whether a later stage has an element for each term, as in a softmax or a norm."""
    own, readers = ctx.results(ctx.block(name)), ctx.tree.consumers(ctx.tree.sites[name])[:4] if steps else []
    return any(ctx.points(x.block) > own or _is_broadcast_back(ctx, x.name, steps - 1) for x in readers)


def split_if_long(ctx: ScheduleContext, name: str) -> None:
    """Splits a reduction into chunks with rfactor if it has too few results to fill the GPU."""
    block = ctx.block(name)
    reducing = [each for each in ctx.loops(name, 0) if each.axis.kind == "reduce"]
    if not block.is_reduction or not reducing or as_contraction(ctx, block):
        return
    terms, results, is_norm = math.prod(x.size for x in reducing), ctx.results(block), _is_broadcast_back(ctx, name)
    if terms >= WARP and _runs_along_rows(ctx, block):
        has_unknown_length = results == 1 and any(ctx.is_unknown(each.axis.extent) for each in reducing)
        is_long = terms > (_LONGEST_NORMALIZED if is_norm else 2 * _CHUNK)
        if has_unknown_length or (results < BLOCKS_TO_FILL_GPU and is_long):
            ctx.s.rfactor(ctx.s.split(ctx.fused(reducing).loop, [-1, _CHUNK])[0], -1)
        return
    wanted = THREADS_TO_FILL_GPU * lanes_for(block.reads)
    is_one_kernel = is_norm and (results >= _MIN_COLUMNS or terms <= _CHUNK)
    if results < wanted and terms >= 256 and not is_one_kernel:
        rows = max(ceil_div(terms * results, 4 * wanted), math.isqrt(terms))
        ctx.s.rfactor(ctx.s.split(ctx.fused(reducing).loop, [-1, rows])[0])


def team_per_row(ctx: ScheduleContext, group: Group, done: list[str]) -> None:
    """One team of threads runs all the group's stages for a row, with intermediates in registers or recomputed.

    The team lies along threadIdx.x if a row is contiguous. Otherwise neighbouring rows do, and the team lies along y.
    """
    s, blocks = ctx.s, [ctx.block(member.name) for member in group.members]
    reduced = [x for x in blocks if x.is_reduction]
    if not reduced or group.contraction or not all(x.is_elementwise or x.is_reduction for x in blocks):
        raise Inapplicable("no row is reduced")
    longest = max(reduced, key=lambda block: _terms(ctx, block))
    length, is_contiguous = _terms(ctx, longest), _runs_along_rows(ctx, longest)
    if len(blocks) == 1 and not (is_contiguous and length >= WARP // 4):
        raise Inapplicable("a thread for each element does as well")
    own = {buffer for block in blocks[1:] for buffer in block.buffers}
    outside = [x for block in blocks for x in (*block.reads, *block.buffers) if x not in own]
    lanes = lanes_for(x for x in outside if ctx.count(x.shape) > ctx.results(longest)) if is_contiguous else 1
    extents = [index.as_int(axis.extent) for axis in longest.axes_of("reduce")]
    lanes = lanes if None in extents else math.gcd(lanes, math.prod(filter(None, extents)))
    lanes = max(lanes // 2, 1) if lanes == length else lanes  # a team has at least two threads, and each needs a part
    team = ctx.choices.pick(f"{group.root}.threads", *_teams(ctx, longest, lanes, is_contiguous))
    side_by_side = max(_MIN_BLOCK // team, 1) if is_contiguous else WARP
    is_ragged = any(not x.extent.free <= s.module.signature.sizes for y in reduced for x in y.axes_of("reduce"))
    if is_ragged:  # the teams of a block would reach its barriers at different times
        if not is_contiguous:
            raise Inapplicable("the columns differ in length")
        team, side_by_side = max(team, WARP), 1

    loop = tile_root(ctx, group.root, [1 if k in group.tiled else None for k in range(len(group.axes))])
    if loop is not None and side_by_side > 1:
        outer, loop = s.split(loop, [-1, side_by_side])
        s.bind(outer, "blockIdx.x")
        s.bind(loop, THREAD_AXES[is_contiguous])
    elif loop is not None:
        s.bind(loop, "blockIdx.x")
    if length > _MAX_HELD * team or None in extents:
        for block in blocks[1:]:
            if block.is_elementwise and ctx.results(block) > ctx.results(longest):
                done += [block.name] * ctx.attempt(s.compute_inline, block.name)
        group = replace(group, members=[x for x in group.members if x.name not in done])
    shape = [team] if is_contiguous else [0, team]
    for name in (fused := fuse_members(ctx, group, loop)):
        loops = ctx.loops(name, ctx.depth_of(loop))
        spatial, reducing = ([x for x in loops if x.axis.kind == kind] for kind in ("spatial", "reduce"))
        is_shared_out = any(x.size > 1 or not x.is_fixed for x in spatial)
        if reducing and (not is_shared_out or _terms(ctx, ctx.block(name)) >= WARP):
            _reduce_across(ctx, name, reducing, shape, lanes)
        elif is_shared_out:
            distribute(ctx, ctx.fused(spatial), shape, 1 if reducing else lanes, vectorize=True)
    done += fused


def _teams(ctx: ScheduleContext, block: Block, lanes: int, is_contiguous: bool) -> tuple[int, list[int]]:
    """The threads for a row, and other numbers worth trying."""
    length = _terms(ctx, block)
    if not is_contiguous:
        wanted = max(ceil_div(length, _MAX_HELD // 2), 4 * THREADS_TO_FILL_GPU // ctx.results(block))
        return power_of_two(min(wanted, length), 4, 16), [4, 8, 16]
    most = THREADS if length <= _MAX_HELD * THREADS else 2 * THREADS
    return power_of_two(ceil_div(length, max(2 * lanes, 8)), 2, most), [32, 64, 128, 256, 512]


def _reduce_across(ctx: ScheduleContext, name: str, reducing: list[AxisLoop], team: list[int], lanes: int) -> None:
    is_rectangle = all(each.axis.extent.free <= ctx.s.module.signature.sizes for each in reducing)
    reducer = ctx.block(name).reducer
    if reducer is not None and not reducer.commutes:
        bind_terms(
            ctx, name, ctx.fused(reducing) if is_rectangle else reducing[0], team[-1], THREAD_AXES[len(team) - 1]
        )
    else:
        distribute(ctx, ctx.fused(reducing) if is_rectangle else reducing[-1], team, lanes, vectorize=False)
