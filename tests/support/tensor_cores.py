"""Matrix products on tensor cores, scheduled by hand."""

import cinnpy as cn
import cinnpy.instructions
from support.checks import numbers, schedule

OPERANDS = {
    "mma_f16": ("float16", "float16"),
    "mma_bf16": ("bfloat16", "bfloat16"),
    "mma_tf32": ("float32", "float32"),
    "mma_s8": ("int8", "int8"),
    "mma_u8": ("uint8", "uint8"),
    "mma_u8_s8": ("uint8", "int8"),
    "mma_s8_u8": ("int8", "uint8"),
}


def total_of(mma):
    return "int32" if "int" in OPERANDS[mma][0] else "float32"


def product(mma, m, n, k, target="cuda"):
    """C = A @ B.T, not yet scheduled."""
    (left, right), total, r = OPERANDS[mma], total_of(mma), cn.reduce_axis(k, "r")
    A, B = cn.placeholder((m, k), left, "A"), cn.placeholder((n, k), right, "B")
    C = cn.compute(
        (m, n), lambda i, j: cn.reduce_sum(A[i, r].astype(total) * B[j, r].astype(total), r, dtype=total), "C"
    )
    return schedule(A, B, C, target=target)


def operands(mma, m, n, k):
    """Bytes take their extreme values too."""
    limits = {"int8": (-128, 128), "uint8": (0, 256)}
    return tuple(
        numbers(rows, k, dtype=dtype, seed=seed, low=(each := limits.get(dtype, (-8, 9)))[0], high=each[1])
        for seed, (rows, dtype) in enumerate(zip((m, n), OPERANDS[mma], strict=True))
    )


def multiplied(a, b):
    return a.astype(float) @ b.astype(float).T


def depth_of(mma):
    return getattr(cn.instructions, mma)._intrinsic.extents[-1]


def straight(s, mma, warps="threadIdx.y"):
    """Each warp reads its operands from global memory."""
    (down, i), (across, j), (step, r) = (
        s.split(loop, [-1, n]) for loop, n in zip(s.get_loops("C"), (16, 8, depth_of(mma)), strict=True)
    )
    across, warp = s.split(across, [-1, 2])
    s.reorder([down, across, warp, step, i, j, r])
    s.bind(down, "blockIdx.x")
    s.bind(across, "blockIdx.y")
    s.bind(warp, warps)
    s.tensorize(i, mma)
    return s


def in_result_layout(s, block, run=2):
    rows, columns = s.get_loops(block)[-2:]
    (tiles, row), (groups, column, own) = s.split(rows, [-1, 8]), s.split(columns, [-1, 4, run])
    s.reorder([row, column, tiles, groups, own])
    s.bind(s.fuse([row, column]), "threadIdx.x")
    s.unroll(tiles)
    s.unroll(groups)
    s.vectorize(own)


def pipelined(s, mma, stages=3, run=2, swizzled=True):
    """Two warps take 32 x 16 results each, through a pipeline of shared tiles and ldmatrix."""
    depth = depth_of(mma)
    *tiles, total = s.as_matmul("C", [32, 32, 2 * depth])
    rows, columns, terms = s.get_loops(total)
    (down, tile_i, i), (across, warp, tile_j, j) = s.split(rows, [-1, 2, 16]), s.split(columns, [-1, 2, 2, 8])
    step, inner, r = s.split(terms, [-1, 2, depth])
    s.reorder([down, across, warp, step, inner, tile_i, tile_j, i, j, r])
    s.bind(down, "blockIdx.x")
    s.bind(across, "blockIdx.y")
    s.bind(warp, "threadIdx.y")
    for loop in (inner, tile_i, tile_j):
        s.unroll(loop)
    s.set_buffer(total, "warp")
    s.reverse_compute_at("C", warp)
    in_result_layout(s, "C", run)
    for tile, role in zip(tiles, "ab", strict=True):
        s.set_buffer(tile, "shared")
        s.compute_at(tile, step)
        _, y, x, lane = s.split(s.fuse(s.get_loops(tile)[-2:]), [-1, 2, 32, depth // 2])
        s.bind(y, "threadIdx.y")
        s.bind(x, "threadIdx.x")
        s.vectorize(lane)
        s.pipeline(tile, stages)
        if swizzled:
            s.swizzle(tile)
        if mma != "mma_tf32":
            fragment = s.cache_read(total, tile, "warp")
            s.compute_at(fragment, inner)
            copies, own = s.split(s.get_loops(fragment)[-2], [-1, 16])
            s.unroll(copies)
            s.tensorize(own, f"ldmatrix_{role}{'_8bit' * (depth == 32)}")
    s.tensorize(i, mma)
    return s
