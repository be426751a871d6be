"""Counts, scalars, sizes and errors, and the native entry's agreement with Python's binding."""

import ctypes
import gc
import itertools
import math
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.runtime import add_kernel, add_module, gather_module, natively

import cinnpy as cn
from cinnpy.backends.llvm.machine import Machine
from cinnpy.ir.expr.dtypes import DType

ONES = np.ones(4, np.float32)


@pytest.fixture(params=["kernel", "interpreter"])
def make(request):
    return cn.build if request.param == "kernel" else cn.interpret


def test_outputs_are_passed_or_allocated(make):
    n = cn.Var("n")
    A, r = cn.placeholder((n,), name="A"), cn.reduce_axis(n)
    double, total = cn.compute((n,), lambda i: A[i] * 2), cn.compute((), lambda: cn.reduce_sum(A[r], r))
    kernel = make(cn.lower("both", [double, A, total]))
    first, second = np.empty(4, np.float32), np.empty((), np.float32)
    results = kernel(first, ONES, second)
    assert results[0] is first and results[1] is second
    for doubled, summed in (results, kernel(ONES)):
        assert doubled.tolist() == [2] * 4 and summed.shape == () and summed == 4
    with pytest.raises(cn.ArgumentError, match=r"given 2 arguments, but takes 3 .* or 1 \(A\)"):
        kernel(first, ONES)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((ONES, np.ones(4)), "B must have elements of type float32, not float64"),
        ((ONES, np.ones(4, np.int32)), "B must have elements of type float32, not int32"),
        ((ONES, np.array(list("abcd"))), "B must have elements of type float32, not str"),
        ((ONES, np.ones(4, object)), "B must have elements of type float32, not object"),
        ((ONES, np.ones(5, np.float32)), r"B must have shape \(4,\), but has \(5,\). In this call, n = 4"),
        ((ONES.reshape(2, 2), ONES), "A must have rank 1"),
        (([1.0] * 4, ONES), "A must be a NumPy array or support DLPack, but is of type list"),
        ((None, ONES), "A must be a NumPy array"),
        ((np.ndarray, ONES), "A must be a NumPy array"),
        ((np.ma.array(ONES, mask=[0, 1, 0, 0]), ONES), "A is a masked array"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(make, args, message):
    out = np.full(4, 7, np.float32)
    with pytest.raises(cn.ArgumentError, match=message):
        make(add_module())(*args, out)
    assert (out == 7).all()


def test_keywords_are_refused():
    with pytest.raises(cn.ArgumentError, match="by position, not as out="):
        add_kernel()(ONES, ONES, out=ONES.copy())


def outcome(function, *args):
    try:
        result = function(*args)
    except cn.ArgumentError as error:
        return str(error)
    return result.shape, result.tobytes()


def scalar_kernel(dtype):
    x = cn.Var("x", dtype)
    return cn.build(cn.lower("fill", [x, cn.compute((), lambda: x)]))


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_scalars(dtype):
    kernel, scalar = scalar_kernel(dtype.name), dtype.numpy.type
    if dtype.is_float:
        good, bad = [0.1, -0.0, 3, -math.inf, np.float64(0.5), np.int8(2)], ["1", None, 1j, True, 10**400]
        bad += [1e300] * (dtype.bits < 64)
    elif dtype.is_integer:
        low, high = dtype.limits
        good, bad = (
            [low, high, np.uint8(5), np.array(5)],
            [low - 1, high + 1, 1.0, np.float32(1), True, np.ones(1, int)],
        )
    else:
        good, bad = [True, False], [1, 0.0, "yes"]
    for value in [*good, *map(scalar, good)]:
        assert outcome(kernel, value) == outcome(kernel.__call__, value) == ((), scalar(value).tobytes())
    for value in bad:
        with pytest.raises(cn.ArgumentError, match=r"^x is"):
            kernel(value)
    with natively():
        assert kernel(scalar(good[0])) == scalar(good[0])
        assert dtype.is_half or kernel(good[0]) == scalar(good[0])


def test_sizes_are_solved_from_affine_extents():
    n, m, pad = cn.Var("n"), cn.Var("m"), cn.Var("pad")
    A, B = cn.placeholder((2 * n + 1,), name="A"), cn.placeholder((m + n + pad,), name="B")
    shape = ((n + 2) // 3, (m - 7) % 4, n * m, cn.minimum(n, 2), cn.maximum(m - 2, 1))
    kernel = cn.build(cn.lower("shapes", [A, B, pad, cn.compute(shape, lambda *_: n * 100 + m)]))
    for a, b, padding in itertools.product(range(9), range(9), [-1, 0, 2, np.int64(1), 1 << 40]):
        args = np.ones(a, np.float32), np.ones(b, np.float32), padding
        size, other = a // 2, b - a // 2 - padding
        if a % 2 and other >= 0 and padding >= 0:
            with natively():
                result = kernel(*args)
            assert result.shape == ((size + 2) // 3, (other - 7) % 4, size * other, min(size, 2), max(other - 2, 1))
            assert (result == size * 100 + other).all()
            assert outcome(kernel.__call__, *args) == (result.shape, result.tobytes())
        else:
            with pytest.raises(cn.ArgumentError, match=r"Axis 0 of [AB] must have|pad is a size"):
                kernel(*args)


def test_a_negative_extent_is_refused(make):
    n = cn.Var("n")
    A = cn.placeholder((n,), name="A")
    kernel = make(cn.lower("trim", [A, cn.compute((n - 10,), lambda i: A[i + 10], name="B")]))
    assert kernel(np.arange(12, dtype=np.float32)).tolist() == [10, 11]
    with pytest.raises(cn.ArgumentError, match="n = 8"):
        kernel(np.ones(8, np.float32))


def test_sizes_whose_product_overflows_are_refused():
    n = cn.Var("n")
    flat = cn.build(cn.lower("flat", [n, cn.compute((n * n,), lambda i: 1)]))
    square = cn.build(cn.lower("square", [n, cn.compute((n, n), lambda i, j: 1)]))
    with pytest.raises(cn.ArgumentError):
        flat(1 << 32)
    for size in (1 << 25, 1 << 32):
        with pytest.raises((MemoryError, cn.ArgumentError)):
            square(size)


def test_a_temporary_that_cannot_be_allocated_is_a_memory_error():
    n, where = cn.Var("n"), cn.placeholder((), "int64")
    huge = cn.compute((n, n), lambda i, j: i + j)
    kernel = cn.build(cn.lower("huge", [n, where, cn.compute((), lambda: huge[where[()], where[()]])]))
    assert kernel(3, np.array(2)) == 4
    with pytest.raises(MemoryError, match="could not allocate"):
        kernel(1 << 24, np.array(2))


def test_failed_checks_show_the_sizes(make):
    kernel, out = make(gather_module()), np.full(2, 7, np.float32)
    with pytest.raises(cn.ArgumentError, match=r"X.*n = 2, m = 2"):
        kernel(ONES[:2], np.array([0, 1]), out)
    assert (out == 7).all()
    with pytest.raises(cn.ArgumentError, match="X"):
        kernel(ONES, np.array([0, 4]))


def test_calls_leak_no_references():
    n, scale = cn.Var("n"), cn.Var("scale", "float32")
    X, positions = cn.placeholder((n,)), cn.placeholder((2,), "int64")
    outputs = [cn.compute((n,), lambda i: X[i] * scale), cn.compute((2,), lambda i: X[positions[i]])]
    kernel = cn.build(cn.lower("pair", [X, positions, scale, *outputs]))
    x, good, bad, factor = np.ones(5000, np.float32), np.array([0, 1]), np.array([0, 9999]), float("2.5")
    y, z = kernel(x, good, factor)
    watched = [x, good, bad, factor, y, z, x.dtype, np.dtype(np.uint8), kernel]

    def exercise():
        for _ in range(100):
            kernel(x, good, factor), kernel(x, good, factor, y, z), kernel(x[::-1], good, factor, y, z)
            kernel.map([x, x[::2]], good, factor), kernel.map(x, good, factor, [y], [z])
            for args in ((x, bad, factor), (x, bad, factor, y, z), (x, x, factor)):
                assert isinstance(outcome(kernel, *args), str)
        gc.collect()
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks()

    # Python's and NumPy's own caches take a few rounds to fill.
    *_, (counts, blocks), (later_counts, later_blocks) = [exercise() for _ in range(5)]
    assert later_counts == counts and later_blocks - blocks < 80


def test_a_dropped_kernel_frees_its_code_by_the_next_build():
    kernel = cn.build(add_module())
    kernel(ONES, ONES[::-1])
    library, code = weakref.ref(kernel._caller._library), kernel._caller._library._jit
    del kernel
    assert library() is None
    cn.build(add_module())
    assert code.closed


def test_the_gil_is_released():
    """The kernel waits, in an extern stage, for a lock that only another Python thread can release."""
    libc = ctypes.CDLL(None)
    semaphore = np.zeros(16, np.int64)
    address = ctypes.c_void_p(semaphore.ctypes.data)
    if libc.sem_init(address, 0, 0):
        pytest.skip("no unnamed semaphores")
    S = cn.placeholder((16,), "int64")
    kernel = cn.build(cn.lower("wait", [S, cn.extern((1,), "int8", [S], libc.sem_wait)]))
    poster = threading.Timer(0.05, libc.sem_post, [address])
    poster.start()
    with natively():
        assert kernel(semaphore).shape == (1,)
    poster.join()


def test_builds_and_calls_from_many_threads():
    def work(seed):
        n = cn.Var("n")
        A = cn.placeholder((n,), "int64")
        s = cn.Schedule(cn.lower("shift", [A, cn.compute((n,), lambda i: A[i] + seed % 4, name="B")]))
        s.parallel(s.get_loops("B")[0])
        kernel = cn.build(s)
        for size in range(100):
            values = np.arange(size * 20)
            assert_array_equal(kernel(values), values + seed % 4)
            assert_array_equal(shared(values, values[::-1]), values + values[::-1])
            assert_array_equal(shared.map([values] * 3, values)[2], values * 2)

    shared = add_kernel("int64")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_a_kernel_for_another_cpu_builds_but_does_not_run():
    kernel = cn.build(add_module(target=cn.Target("cpu", "aarch64" if Machine.host().is_x86 else "haswell")))
    assert "fadd" in kernel.source and ("fadd" in kernel.asm or "vaddss" in kernel.asm)
    for call in (lambda: kernel(ONES, ONES), lambda: kernel.map([ONES], ONES)):
        with pytest.raises(cn.BackendError, match="processor lacks"):
            call()


def test_a_kernel_describes_and_times_itself():
    kernel, out = add_kernel(), np.zeros(4, np.float32)
    assert isinstance(kernel, cn.Kernel) and repr(kernel) == "<Kernel add(A, B, C) for cpu>"
    assert kernel.benchmark(ONES, ONES, out) > 0 and (out == 2).all()


def test_build_refuses_what_it_cannot_build():
    with pytest.raises(cn.DefinitionError, match="takes a Schedule or a Module, not Tensor"):
        cn.build(cn.placeholder((1,)))
    with pytest.raises(cn.BackendError, match="emulate=True runs CUDA C"):
        cn.build(add_module(), emulate=True)
