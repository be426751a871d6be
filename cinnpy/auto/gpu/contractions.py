"""The GPU rule for contractions: each becomes a padded matrix product, with operand tiles in shared memory.

Halves and bytes are multiplied by tensor cores, a warp at a time, and other types by each thread in its registers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NoReturn

from cinnpy.auto.context import Inapplicable, ScheduleContext, ceil_div, handles, round_up
from cinnpy.auto.gpu import operands, tensor_cores
from cinnpy.auto.gpu.tensor_cores import COLUMN_THREADS, ROW_THREADS, RUN
from cinnpy.auto.gpu.thread_mapping import (
    BLOCKS_TO_FILL_GPU,
    THREADS,
    VECTOR_BYTES,
    power_of_two,
    unroll_and_vectorize,
)
from cinnpy.auto.groups import Group
from cinnpy.auto.structure import as_contraction, reads
from cinnpy.ir.nodes.block import Axis
from cinnpy.ir.nodes.fragment import WARP
from cinnpy.ir.nodes.intrinsic import Intrinsic
from cinnpy.schedule.handles import Loop
from cinnpy.schedule.primitives.matmuls import before_widening, factors, matrix_axes

_SMALLEST, _USUAL, _LARGEST = 16, 64, 128  # sides of a block's tile
_PATCH = 4  # neighbouring results along each side, which a thread loads and stores as one vector
_LINE = 128  # bytes
_STAGES = 3  # of the largest tiles, that is 96 KB, which any GPU has
_LEAST_STEPS = 4  # in each part of a split sum
_MIN_PACKED_REUSE = 128  # the other side of the product, from which a packed copy of an operand pays
_MAX_GATHERED = 16  # elements that a thread holds in registers on their way to a tile


@dataclass(frozen=True)
class _Tiling:
    """A GPU block computes `sides` results, `depth` terms at a step, and `chunk` terms in all if the sum is split."""

    sides: tuple[int, int]
    depth: int
    chunk: int | None
    instruction: Intrinsic | None

    @property
    def teams(self) -> tuple[int, int]:
        """The warps along each side, or without tensor cores the threads."""
        rows, columns = self.sides
        if not self.instruction:
            return power_of_two(rows // _PATCH, 8, 16), power_of_two(columns // _PATCH, 8, 16)
        down = min(rows // _SMALLEST, 2 if columns > _SMALLEST else 4)
        return down, min(columns // _SMALLEST, 4 // down)

    @property
    def threads(self) -> list[int]:
        return [WARP, math.prod(self.teams)] if self.instruction else [math.prod(self.teams)]


def schedule(ctx: ScheduleContext, group: Group, done: list[str]) -> None:
    s, name, before = ctx.s, group.contraction, set(ctx.tree.sites)
    if name is None or not as_contraction(ctx, ctx.block(name)):
        raise Inapplicable("there is no contraction")
    operands.inline_copies(ctx, name)
    sides, _, *_ = matrix_axes(ctx.tree.sites[name], factors(ctx.block(name)) or _no_product(), ctx.depth)
    instruction = tensor_cores.instruction_for(ctx, name, sides)
    lanes = VECTOR_BYTES // before_widening(sides[0]).dtype.itemsize
    has_windows = sum(ctx.size(x.extent) > 1 for x in ctx.block(name).axes_of("reduce")) > 1
    is_gathered = has_windows and not (instruction and operands.put_channels_last(ctx, name, sides, lanes))
    _, *axes = matrix_axes(ctx.tree.sites[name], sides, ctx.depth)
    tiling = _tiling(ctx, name, axes, instruction, is_gathered)
    root, groups = _epilogue(ctx, group, axes[:3])
    left, right, product = (x.name for x in s.as_matmul(name, [*tiling.sides, tiling.chunk or tiling.depth]))
    if root != name:
        s.compute_inline(name)
    if tiling.chunk:
        total, product = product, s.rfactor(s.split(s.get_loops(product)[-1], [-1, tiling.chunk])[0], ctx.depth).name
        _add_parts(ctx, total, root)
        done.append(root)
        root = s.cache_write(product, "local").name
        *batch, rows, columns = ctx.block(root).axes
        groups = [batch, [rows], [columns]]
        if ctx.count(x.extent for x in axes[2]) < _SMALLEST // 2:  # most of each row is padding, which is not read
            operands.store_last(ctx, root, len(batch))
    (_multiply_by_warps if instruction else _multiply_by_threads)(ctx, tiling, (left, right), product, root, groups)
    done += [name, root, *before.symmetric_difference(ctx.tree.sites)]


def _no_product() -> NoReturn:
    raise Inapplicable("it is no sum of products")


def _tiling(
    ctx: ScheduleContext, name: str, axes: list[list[Axis]], instruction: Intrinsic | None, is_gathered: bool
) -> _Tiling:
    batch, *lengths, terms = (ctx.count(x.extent for x in ctx.in_one_step(each)) for each in axes)
    itemsize = (ctx.block(name).reducer or ctx.block(name).buffer).dtype.itemsize
    sides = [power_of_two(length, _SMALLEST, _USUAL if itemsize > 4 else _LARGEST) for length in lengths]

    def blocks() -> int:
        return batch * math.prod(map(ceil_div, lengths, sides))

    for k in sorted((0, 1), key=lambda k: lengths[k]):
        is_wasteful = 8 * round_up(lengths[k], _USUAL) < 7 * round_up(lengths[k], _LARGEST)
        sides[k] = min(sides[k], _USUAL) if is_wasteful or blocks() < BLOCKS_TO_FILL_GPU else sides[k]
    options = [x for x in (_SMALLEST, 32, _USUAL, _LARGEST) if itemsize <= 4 or x <= _USUAL]
    sides = [ctx.choices.pick(f"{name}.{key}", x, options) for key, x in zip(("rows", "columns"), sides, strict=True)]
    if instruction:
        least = instruction.extents[-1]
        depth = ctx.choices.pick(
            f"{name}.depth", power_of_two(terms, least, least if is_gathered else 4 * least), [2 * least, 4 * least]
        )
    else:  # a thin tile reuses little, so it needs more bytes in flight
        is_thin = min(sides) < _USUAL
        depth = ctx.choices.pick(f"{name}.depth", power_of_two(terms, 4, 16 if is_thin else 8), [4, 8, 16])
    is_known = not any(ctx.is_unknown(x.extent) for each in axes for x in each)
    parts = min(2 * BLOCKS_TO_FILL_GPU // blocks(), terms // (_LEAST_STEPS * max(depth, 32))) if is_known else 1
    parts = ctx.choices.scaled(f"{name}.parts", parts if parts > 2 else 1)
    chunk = round_up(ceil_div(terms, parts), depth) if parts > 1 and not ctx.depth else None
    return _Tiling((sides[0], sides[1]), depth, chunk, instruction)


def _epilogue(ctx: ScheduleContext, group: Group, axes: list[list[Axis]]) -> tuple[str, list[list[Axis]]]:
    """The block that will store the results, with its axes for the batch, the rows and the columns."""
    assert group.contraction is not None
    block, root = ctx.block(group.contraction), ctx.block(group.root)
    uses = [x for x in reads(root) if x.buffer is block.buffer]
    is_only = ctx.tree.reader_count(block.buffer) == len(uses) == 1 and not ctx.tree.is_output(block.buffer)
    if root is block or not is_only:
        return block.name, axes
    own = {x: axis for x, at in zip(block.axes, uses[0].indices, strict=False) for axis in root.axes if axis.var is at}
    _, rows, columns = ([own[x] for x in each if x in own] for each in axes)
    return root.name, [[x for x in root.axes if x not in rows + columns], rows, columns]


def _add_parts(ctx: ScheduleContext, total: str, root: str) -> None:
    """The second kernel of a split sum. A thread adds its element's parts in order, so results repeat."""
    blocks, threads = ctx.s.split(ctx.fused(ctx.loops(root)).loop, [-1, THREADS])
    ctx.s.bind(blocks, "blockIdx.x")
    ctx.s.bind(threads, "threadIdx.x")
    ctx.s.compute_at(total, threads)


def _tile_results(
    ctx: ScheduleContext, name: str, groups: list[list[Axis]], factors: tuple[list[int], list[int]], order: list[int]
) -> tuple[Loop, Loop, list[Loop], list[Loop]]:
    """Splits the rows and the columns. Returns the loops over GPU blocks and teams, and the other parts of each side.

    `order` is the place of the team's loop among the parts of each side.
    """
    s, loops = ctx.s, ctx.loops(name)
    batch, *sides = ([x for axis in axes for x in loops if x.axis.var is axis.var] for axes in groups)
    terms = handles(x for x in loops if x.axis.kind == "reduce")
    ctx.reorder([*handles(batch + sides[0] + sides[1]), *terms])
    rows, columns = (s.split(ctx.fused(side).loop, [-1, *x]) for side, x in zip(sides, factors, strict=True))
    outer = [*handles(batch), rows.pop(0), columns.pop(0)]
    teams = [rows.pop(order[0]), columns.pop(order[1])]
    s.reorder([*outer, *teams, *terms, *rows, *columns])
    return s.fuse(outer), s.fuse(teams), rows, columns


def _tile_product(
    ctx: ScheduleContext,
    product: str,
    root: str,
    groups: list[list[Axis]],
    factors: tuple[list[int], list[int]],
    team: int,
) -> tuple[Loop, list[Loop], list[Loop]]:
    """Tiles the product, and brings the block that stores it into the loop over teams, which it returns."""
    *batch, row, column = ctx.block(product).stored_axes
    blocks, teams, rows, columns = _tile_results(ctx, product, [batch, [row], [column]], factors, [team, team])
    _tile_results(ctx, root, groups, factors, [team, team])
    ctx.s.simple_compute_at(root, teams)
    ctx.s.bind(blocks, "blockIdx.x")
    return teams, rows, columns


def _multiply_by_threads(
    ctx: ScheduleContext, tiling: _Tiling, stages: tuple[str, str], product: str, root: str, groups: list[list[Axis]]
) -> None:
    s = ctx.s
    patches = [min(side // team, _PATCH) for side, team in zip(tiling.sides, tiling.teams, strict=True)]
    down, across = (
        [side // team // x, team, x] for side, team, x in zip(tiling.sides, tiling.teams, patches, strict=True)
    )
    thread, rows, columns = _tile_product(ctx, product, root, groups, (down, across), 1)
    s.bind(thread, "threadIdx.x")
    step, inner = s.split(s.get_loops(product)[ctx.depth_of(thread)], [-1, tiling.depth])
    for loop in (inner, *rows, *columns):
        s.unroll(loop)
    s.set_buffer(product, "local")
    unroll_and_vectorize(ctx, root, thread)
    for stage in stages:
        along = _contiguous_axis(ctx, stage)
        lanes = operands.aligned_lanes(ctx, stage, along)
        s.set_buffer(stage, "shared")
        fragment = s.cache_read(product, stage, "local").name
        s.compute_at(fragment, inner)
        unroll_and_vectorize(ctx, fragment, inner)
        side = tiling.sides[stages.index(stage)]
        operands.fill_tile(
            ctx, stage, step, along, tiling.threads, min(lanes, max(side * tiling.depth // tiling.threads[0], 1))
        )
        # A thread's elements are contiguous, and the padding spreads a transposing store over the banks.
        operands.store_last(ctx, stage, len(ctx.block(stage).axes) - 2)
        s.storage_align(stage, -2, 32, _PATCH)
        s.double_buffer(stage)


def _contiguous_axis(ctx: ScheduleContext, stage: str) -> Axis:
    return min(ctx.block(stage).axes[:-3:-1], key=lambda axis: operands.source_stride(ctx, stage, axis))


def _multiply_by_warps(
    ctx: ScheduleContext, tiling: _Tiling, stages: tuple[str, str], product: str, root: str, groups: list[list[Axis]]
) -> None:
    s, instruction = ctx.s, tiling.instruction
    assert instruction is not None
    down, across = (
        [team, side // team // n, n]
        for side, team, n in zip(tiling.sides, tiling.teams, instruction.extents, strict=False)
    )
    warp, (tiles_i, i), (tiles_j, j) = _tile_product(ctx, product, root, groups, (down, across), 0)
    s.bind(warp, "threadIdx.y")
    terms = s.get_loops(product)[ctx.depth_of(warp)]
    step, inner, r = s.split(terms, [-1, tiling.depth // instruction.extents[-1], instruction.extents[-1]])
    s.reorder([tiles_i, tiles_j, i, j, r])
    for loop in (inner, tiles_i, tiles_j):
        s.unroll(loop)
    s.set_buffer(product, "warp")

    tiles_i, own_i, tiles_j, own_j = s.get_loops(root)[-4:]
    (half, row), (column, run) = s.split(own_i, [-1, ROW_THREADS]), s.split(own_j, [COLUMN_THREADS, RUN])
    s.reorder([row, column, tiles_i, half, tiles_j, run])
    s.bind(s.fuse([row, column]), "threadIdx.x")
    unroll_and_vectorize(ctx, root, s.get_loops(root)[-5])

    for side, (stage, role) in enumerate(zip(stages, "ab", strict=True)):
        tile, transposed, lanes = _shared_tile(ctx, stage, product, ctx.block(stages[1 - side]).axes[-2])
        fragment = s.cache_read(product, tile, "warp").name
        s.compute_at(fragment, inner)
        axes = ctx.block(tile).axes
        whole = operands.fill_tile(ctx, tile, step, axes[-1 - transposed], tiling.threads, lanes)
        if transposed:
            operands.store_last(ctx, tile, len(axes) - 2)
        tensor_cores.spread_over_banks(ctx, tile, tiling.sides[side] if transposed else tiling.depth)
        if operands.is_plain_copy(ctx, tile) and lanes * ctx.block(tile).buffer.dtype.itemsize >= 4:
            s.pipeline(tile, ctx.choices.pick(f"{product}.stages", _STAGES, [2]))
        elif whole.size <= _MAX_GATHERED * lanes * math.prod(tiling.threads):
            s.double_buffer(tile)
        tensor_cores.load_matrices(ctx, fragment, inner, True, role, transposed)
    s.tensorize(i, instruction.name)


def _shared_tile(ctx: ScheduleContext, stage: str, product: str, other: Axis) -> tuple[str, bool, int]:
    """The block that fills an operand's tile, whether its rows run across the terms, and the lanes of its copies."""
    block, along = ctx.block(stage), _contiguous_axis(ctx, stage)
    most, lanes = VECTOR_BYTES // block.buffer.dtype.itemsize, operands.aligned_lanes(ctx, stage, along)
    transposed = along is not block.axes[-1]
    must_turn = transposed and block.buffer.dtype.itemsize == 1  # ldmatrix transposes only 16-bit elements
    is_slow = lanes < most or not operands.is_plain_copy(ctx, stage)
    is_gathered = ctx.results(block) > 4 * max(ctx.count(x.shape) for x in block.reads)  # as windows are
    if not must_turn and not (is_slow and ctx.size(other.extent) >= _MIN_PACKED_REUSE and not is_gathered):
        ctx.s.set_buffer(stage, "shared")
        return stage, transposed, lanes
    operands.pack(ctx, stage, block.axes[-1])
    return ctx.s.cache_read(product, stage, "shared").name, False, most
