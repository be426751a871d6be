"""Reductions across threads, and atomic additions."""

import ml_dtypes
import numpy as np
import pytest
from cuda_examples import random, schedule_of, spread
from numpy.testing import assert_array_equal
from support.cuda import DEVICES, build_on

import cinnpy as cn

pytestmark = pytest.mark.parametrize("device", DEVICES)


def integers(*shape):
    return np.random.default_rng(shape).integers(-99, 100, shape).astype(np.int32)


def row_reduction(reduce, dtype, threads, rows=1, axes="xy"):
    """Each row of a matrix of any size, across `threads` threads, with `rows` rows in a block."""
    m, n = cn.Var("m"), cn.Var("n")
    A, r = cn.placeholder((m, n), dtype, name="A"), cn.reduce_axis(n, name="r")
    C = cn.compute((m,), lambda i: reduce(A[i, r], r), name="C")
    s = schedule_of([A, C])
    i, r = s.get_loops(C)
    block, row = s.split(i, [-1, rows])
    s.bind(block, "blockIdx.x")
    s.bind(row, f"threadIdx.{axes[1]}")
    s.bind(s.split(r, [-1, threads])[1], f"threadIdx.{axes[0]}")
    return s


def test_the_sum_of_1_to_48_across_48_threads(device):
    assert build_on(device, row_reduction(cn.reduce_sum, "float32", 48))(np.arange(1, 49, dtype="f")[None]) == [1176]


@pytest.mark.parametrize(
    ("threads", "rows", "axes"),
    [
        *[(threads, 1, "xy") for threads in (1, 7, 32, 33, 384, 999, 1024)],
        *[(26, 16, "xy"), (8, 3, "xy"), (64, 5, "xy"), (16, 26, "yx"), (24, 4, "yx"), (12, 64, "zx")],
    ],
)
def test_any_shape_of_block(device, threads, rows, axes):
    kernel = build_on(device, row_reduction(cn.reduce_sum, "int32", threads, rows, axes))
    for shape in ((rows + 1, 2 * threads + 1), (1, 1), (2, 0)):
        assert_array_equal(kernel(integers(*shape)), integers(*shape).sum(1))


@pytest.mark.parametrize("shape", [(4, 3, 8), (5, 2, 7), (2, 16, 32), (cn.Var("a"), cn.Var("b"), cn.Var("c"))])
def test_two_axes_around_a_third(device, shape):
    A = cn.placeholder(shape, "int32", name="A")
    r, q = cn.reduce_axis(shape[0]), cn.reduce_axis(shape[2])
    C = cn.compute(shape[1:2], lambda i: cn.reduce_sum(A[r, i, q], [r, q]), name="C")
    s = schedule_of([A, C])
    for loop, axis in zip(s.get_loops(C), "yzx", strict=True):
        s.bind(loop, f"threadIdx.{axis}")
    kernel = build_on(device, s)
    for size in [shape] if isinstance(shape[0], int) else [(1, 1, 1), (3, 2, 5), (3, 1, 341), (0, 2, 3)]:
        assert_array_equal(kernel(integers(*size)), integers(*size).sum((0, 2)))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint64", "float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_the_maximum_of_negative_numbers_in_each_type(device, dtype):
    a = (-1 - np.abs(integers(3, 150))).astype(dtype)
    assert_array_equal(build_on(device, row_reduction(cn.reduce_max, dtype, 80))(a), a.max(1))


def test_any_across_threads(device):
    a = np.arange(3 * 70).reshape(3, 70) % 139 == 68
    assert_array_equal(build_on(device, row_reduction(cn.reduce_any, "bool", 40))(a), [True, False, True])


@pytest.mark.parametrize("threads", [4, 37, 512])
def test_nans_infinities_and_ties(device, threads):
    a = np.full((4, 600), -np.inf, np.float32)
    a[0, :5], a[1, :4], a[2, [599, 70, 300]] = [2, 4, 3, 4, 4], [1, np.nan, 5, np.nan], 3
    assert_array_equal(build_on(device, row_reduction(cn.reduce_argmax, "float32", threads))(a), [1, 1, 70, 0])
    assert_array_equal(build_on(device, row_reduction(cn.reduce_max, "float32", threads))(a), [4, np.nan, 3, -np.inf])


@pytest.mark.parametrize("threads", [96, 100, 512])
def test_a_reduction_in_a_serial_loop_gives_every_thread_the_same_bits(device, threads):
    A, r = cn.placeholder((5, threads), name="A"), cn.reduce_axis(threads)
    total = cn.compute((5,), lambda i: cn.reduce_sum(A[i, r], r), name="total")
    C = cn.compute((5, threads), lambda i, j: total[i], name="C")
    s = schedule_of([A, C])
    rows, columns = s.get_loops(C)
    s.bind(columns, "threadIdx.x")
    s.compute_at(total, rows)
    s.set_buffer(total, "local")
    s.bind(s.get_loops(total)[-1], "threadIdx.x")
    a = random(5, threads)
    for result in (build_on(device, s)(a), cn.interpret(s)(a)):
        assert (result == result[:, :1]).all()
        np.testing.assert_allclose(result[:, 0], a.sum(1, dtype=np.float64), atol=1e-4)


def histogram(dtype):
    n = cn.Var("n")
    base, bins = cn.placeholder((7,), dtype, name="base"), cn.placeholder((n,), "int32", name="bins")
    weights = cn.placeholder((n,), dtype, name="weights")
    H = cn.scatter_add(base, (n,), lambda i: ((bins[i],), weights[i]), name="H")
    s = schedule_of([base, bins, weights, H])
    for block in s.get_all_blocks():
        blocks, threads = s.split(s.get_loops(block)[0], [-1, 32])
        s.bind(blocks, "blockIdx.x")
        s.bind(threads, "threadIdx.x")
    return s


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint32", "int64", "float16", ml_dtypes.bfloat16, "float64"])
def test_a_histogram_adds_atomically(device, dtype):
    base, bins, weights = np.arange(7).astype(dtype), integers(100) % 14 - 7, (integers(100, 1)[:, 0] % 5).astype(dtype)
    expected = base.copy()
    np.add.at(expected, bins, weights)
    kernel = build_on(device, histogram(dtype))
    assert "atom" in kernel.asm
    assert_array_equal(kernel(base, bins, weights), expected)


def test_an_atomic_addition_keeps_subnormals(device):
    tiny = np.finfo(np.float32).smallest_subnormal
    base, bins = np.zeros(7, np.float32), np.arange(70, dtype=np.int32) % 2
    result = build_on(device, histogram("float32"))(base, bins, np.where(bins, 1, tiny).astype(np.float32))
    assert_array_equal(result[:3], [35 * tiny, 35, 0])


def test_ragged_rows_one_to_a_thread_or_to_a_block(device):
    m = cn.Var("m")
    A, lengths = cn.placeholder((m, 90), "int32", name="A"), cn.placeholder((m,), "int32", name="lengths")

    def row_sum(i):
        r = cn.reduce_axis(lengths[i])
        return cn.reduce_sum(A[i, r], r)

    C = cn.compute((m,), row_sum, name="C")
    by_thread, by_block = schedule_of([A, lengths, C]), schedule_of([A, lengths, C])
    spread(by_thread, C)
    rows, columns = by_block.get_loops(C)
    by_block.bind(rows, "blockIdx.x")
    by_block.bind(by_block.split(columns, [-1, 64])[1], "threadIdx.x")
    a, counts = integers(5, 90), np.array([0, 90, 1, -3, 65], np.int32)
    for s in (by_thread, by_block):
        kernel = build_on(device, s)
        assert_array_equal(
            kernel(a, counts), [row[: max(count, 0)].sum() for row, count in zip(a, counts, strict=True)]
        )
        with pytest.raises(cn.ArgumentError):
            kernel(a, counts + 1)
