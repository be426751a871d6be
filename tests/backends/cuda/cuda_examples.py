"""Small CUDA schedules that several test files use."""

from dataclasses import replace

import numpy as np

import cinnpy as cn
from cinnpy.backends.cuda.runtime.gpu_queue import queue_for
from cinnpy.backends.runtime.arrays import view_of
from cinnpy.ir.expr.dtypes import DType


def random(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def on_the_gpu(array):
    """A copy as a DeviceArray, which takes no other library."""
    with queue_for([], None) as queue:
        copy = queue.new_array(array.shape, DType[array.dtype.name])
        queue.copy(copy, replace(view_of("array", array), address=queue.upload(array)))
        queue.wait()
    return copy.owner


def schedule_of(args, name="f", target="cuda"):
    return cn.Schedule(cn.lower(name, args, target=cn.Target(target)))


def spread(s, block, threads=32, lanes=None):
    """Gives each thread one element, or one vector, of a block's result. Returns the loops of blocks and threads."""
    loops = s.get_loops(block)[: len(block.shape)]
    fused = s.fuse(loops) if len(loops) > 1 else loops[0]
    blocks, inner, *vector = s.split(fused, [-1, threads, lanes] if lanes else [-1, threads])
    s.bind(blocks, "blockIdx.x")
    s.bind(inner, "threadIdx.x")
    if lanes:
        s.vectorize(vector[0])
    return blocks, inner


def add(dtype="float32", lanes=4, target="cuda"):
    """C = A + B, of any length."""
    n = cn.Var("n")
    A, B = (cn.placeholder((n,), dtype, name=name) for name in "AB")
    C = cn.compute((n,), lambda i: A[i] + B[i], name="C")
    s = schedule_of([A, B, C], "add", target=target)
    spread(s, C, lanes=lanes)
    return s


def reverse_doubled():
    """C = 2 * A reversed, in two kernels with a temporary between them."""
    n = cn.Var("n")
    A = cn.placeholder((n,), name="A")
    B = cn.compute((n,), lambda i: A[i] * 2, name="B")
    C = cn.compute((n,), lambda i: B[n - 1 - i], name="C")
    s = schedule_of([A, C], "flip")
    spread(s, B)
    spread(s, C)
    return s


def gather():
    n, m = cn.Var("n"), cn.Var("m")
    A, picks = cn.placeholder((n,), name="A"), cn.placeholder((m,), "int32", name="picks")
    C = cn.compute((m,), lambda i: A[picks[i]], name="C")
    s = schedule_of([A, picks, C], "gather")
    spread(s, C)
    return s


def mirror_through_shared(width, threads=64):
    """C[i] = A[i] reversed, with each row staged in shared memory."""
    m = cn.Var("m")
    A = cn.placeholder((m, width), name="A")
    C = cn.compute((m, width), lambda i, j: A[i, width - 1 - j], name="C")
    s = schedule_of([A, C], "mirror")
    rows, columns = s.get_loops(C)
    s.bind(rows, "blockIdx.x")
    s.bind(s.split(columns, [-1, threads])[1], "threadIdx.x")
    tile = s.cache_read(C, A, "shared")
    s.compute_at(tile, rows)
    s.bind(s.split(s.get_loops(tile)[-1], [-1, threads])[1], "threadIdx.x")
    return s
