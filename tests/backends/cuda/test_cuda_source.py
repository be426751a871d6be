"""The emitted CUDA C: names, types, vectors, index widths and aliasing."""

import re

import ml_dtypes
import numpy as np
import pytest
from cuda_examples import add, on_the_gpu, random, schedule_of, spread
from numpy.testing import assert_array_equal
from support.cuda import DEVICES, build_on

import cinnpy as cn
from cinnpy.backends.cuda.codegen.plan import Variant
from cinnpy.backends.cuda.nvrtc import compile_source

pytestmark = pytest.mark.parametrize("device", DEVICES)

TYPES = ["bool", *[f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]]
TYPES += ["float16", ml_dtypes.bfloat16, "float32", "float64"]
NAMES = [
    "int",
    "asm",
    "threadIdx",
    "expf",
    "größe",
    "a b*/",
    "行",
    "tx",
    "t",
    "u32",
    "least",
    "NULL",
    "linux",
    "__CUDACC__",
]
NAMES += ["0", "uint4", "status", "row", "cudaStreamLegacy", "x\n#error", "same", "same"]


def together(outputs, args, lanes=None, name="f"):
    """One kernel that computes all of `outputs`, which are vectors of one length."""
    s = schedule_of([*args, *outputs], name)
    for output in outputs:
        spread(s, output, lanes=lanes)
    return s


@pytest.mark.parametrize("function", ["main", "exp", "a b*/"])
def test_any_text_is_a_name(device, function):
    n = cn.Var("blockDim")
    inputs = [cn.placeholder((n,), name=name) for name in NAMES]
    r = cn.reduce_axis(2, name="float")
    C = cn.compute((n,), lambda asm: cn.reduce_sum(sum(cn.exp(x[asm] * 0) * x[asm] for x in inputs), r), name="return")
    arrays = [np.full(5, 2.0**k, np.float32) for k in range(len(NAMES))]
    kernel = build_on(device, together([C], inputs, name=function))
    assert_array_equal(kernel(*arrays), 2 * sum(arrays))
    assert_array_equal(kernel.map([arrays[0]], *arrays[1:]), [2 * sum(arrays)])


@pytest.mark.parametrize("dtype", TYPES)
def test_each_type_moves_16_bytes_at_a_time_and_is_a_scalar_argument(device, dtype):
    n, other = cn.Var("n"), cn.Var("other", dtype)
    A = cn.placeholder((n,), dtype, name="A")
    C = cn.compute((n,), lambda i: cn.maximum(A[i], other), name="C")
    kernel = build_on(device, together([C], [A, other], lanes=16 // np.dtype(dtype).itemsize))
    assert re.search(r"ld\.global\.nc\.v(4\.[a-z]32|2\.[a-z]64)", kernel.asm)
    assert re.search(r"st\.global\.v(4\.[a-z]32|2\.[a-z]64)", kernel.asm)
    a, low = (random(601) * 40).astype(np.int64).astype(dtype), False if dtype == "bool" else 3
    for view in (a, a[1:], a[:0]):
        assert_array_equal(kernel(view, low), np.maximum(view, np.array(low, dtype)))
        assert_array_equal(kernel.map([view], low)[0], np.maximum(view, np.array(low, dtype)))


def test_half_types_and_infinite_constants_need_no_header(device):
    halves = [cn.placeholder((3,), dtype, name="A") for dtype in ("float16", "bfloat16", "float32", "float64")]
    outputs = [cn.compute((3,), lambda i, A=A: cn.where(A[i] > 0, A[i] * 3, -np.inf), name="C") for A in halves]
    kernel = build_on(device, together(outputs, halves))
    assert "#include" not in kernel.source
    results = kernel(*[np.array([1.5, -1, np.nan], dtype) for dtype in ("f2", ml_dtypes.bfloat16, "f4", "f8")])
    assert_array_equal(np.array(results, np.float64), [[4.5, -np.inf, -np.inf]] * 4)


def test_every_float16_converts_both_ways(device):
    A, B = cn.placeholder((1 << 16,), "float16", name="A"), cn.placeholder((1 << 16,), name="B")
    wide = cn.compute(A.shape, lambda i: cn.cast(A[i], "float32"), name="wide")
    narrow = cn.compute(A.shape, lambda i: cn.cast(B[i], "float16"), name="narrow")
    a = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        midpoints = (a.astype(np.float32) + np.roll(a, 1)) / 2
        midpoints[:3] = 65519.99, 65520, 1e30
        expected = a.astype(np.float32), midpoints.astype(np.float16)
    for result, right in zip(build_on(device, together([wide, narrow], [A, B]))(a, midpoints), expected, strict=True):
        assert_array_equal(result, right)


def test_a_product_and_a_sum_round_separately(device):
    A = cn.placeholder((64,), name="A")
    C = cn.compute((64,), lambda i: A[i] * A[i] + A[63 - i], name="C")
    kernel, a = build_on(device, together([C], [A])), random(64)
    assert "fma" not in kernel.asm
    assert_array_equal(kernel(a), a * a + a[::-1])


def test_rows_of_any_length_and_alignment_under_vectorize(device):
    m, n = cn.Var("m"), cn.Var("n")
    A, bias = cn.placeholder((m, n), name="A"), cn.placeholder((n,), "float16", name="bias")
    C = cn.compute((m, n), lambda i, j: cn.where(j >= 6, A[i, j] + bias[j], A[i, n - 1 - j]), name="C")
    s = schedule_of([A, bias, C])
    rows, columns = s.get_loops(C)
    s.bind(rows, "blockIdx.x")
    _, threads, lanes = s.split(columns, [-1, 8, 8])
    s.bind(threads, "threadIdx.x")
    s.vectorize(lanes)
    kernel = build_on(device, s)
    assert "ld.global.nc.v4" in kernel.asm
    for width, skip in ((128, 0), (68, 0), (70, 0), (128, 1), (3, 0)):
        a, b = random(3 * width + skip)[skip:].reshape(3, width), random(width, dtype="float16")
        assert_array_equal(kernel(a, b), np.where(np.arange(width) >= 6, a + b, a[:, ::-1]))


def test_strided_placeholders_read_views_in_place(device):
    m, n = cn.Var("m"), cn.Var("n")
    A = cn.placeholder((m, n), name="A", strided=True)
    C = cn.compute((m, n), lambda i, j: A[i, j] + 1, name="C")
    kernel, a = build_on(device, together([C], [A], lanes=4)), random(12, 20)
    for view in (a, a.T, a[::-1, 1::3], np.broadcast_to(a[0], (5, 20))):
        assert_array_equal(kernel(view), view + 1)


def test_indices_widen_only_when_the_sizes_call_for_it(device):
    n, step = cn.Var("n"), cn.Var("step")
    A = cn.placeholder((n, step), "uint8", name="A")
    C = cn.compute((n,), lambda i: A[i, step - 1], name="C")
    D = cn.compute((n,), lambda i: i * step + 1, name="D")
    kernel = build_on(device, together([C, D], [A]))
    assert "int step" in kernel.source
    for length in (5, 1 << 30):
        a = np.zeros((3, length), np.uint8)  # its pages are never touched
        a[:, -1] = 1, 2, 3
        plain = getattr(kernel, "kernel", kernel)  # which copies no argument
        assert_array_equal(plain(a), [[1, 2, 3], np.arange(3) * length + 1])


def test_every_variant_compiles(device):
    kernel = build_on(device, add())
    for variant in (Variant(wide=True), Variant(unaligned=(1, 2, 3)), Variant(aliased=True, mapped=True)):
        ptx = compile_source(kernel._planner.plan(variant).source, kernel.arch).ptx
        assert (".v4." in ptx) == (not variant.unaligned)


def test_only_pointers_that_cannot_alias_are_restricted(device):
    A, B = cn.placeholder((100,), name="A"), cn.placeholder((100,), name="B")
    C = cn.compute((100,), lambda i: A[i] + B[99 - i], name="C")
    kernel = build_on(device, together([C], [A, B], lanes=4))
    assert re.findall(r"__restrict__ (\w+)", kernel.source) == ["A", "B", "C"]
    a = random(100)
    if device == "gpu":  # arrays on the host are uploaded apart, and so never alias
        a = on_the_gpu(a)
    assert_array_equal(np.asarray(kernel(a, a, a)), random(100) + random(100)[::-1])
    assert re.findall(r"__restrict__ (\w+)", kernel._planner._plans[Variant(aliased=True)].source) == ["B"]


def test_an_update_in_place_skips_the_copy_of_its_base(device):
    cache, new = cn.placeholder((50, 8), name="cache"), cn.placeholder((8,), name="new")
    position = cn.placeholder((1,), "int64", name="position")
    updated = cn.scatter(cache, (8,), lambda j: ((position[0], j), new[j]), name="updated")
    s = schedule_of([cache, new, position, updated])
    for block in s.get_all_blocks():
        s.bind(s.get_loops(block)[-1], "threadIdx.x")
    kernel, a, expected = build_on(device, s), random(50, 8), random(50, 8)
    expected[-2] = random(8)
    assert_array_equal(kernel(a, random(8), np.array([-2])), expected)
    a = on_the_gpu(a) if device == "gpu" else a
    assert_array_equal(np.asarray(kernel(a, random(8), np.array([-2]), a)), expected)


def test_a_deep_graph_with_many_diamonds(device):
    def formula(x):
        for _ in range(600):
            x = (x * 3) ^ (x >> 5)
        return x

    A = cn.placeholder((4,), "int32", name="A")
    kernel = build_on(device, together([cn.compute((4,), lambda i: formula(A[i]), name="C")], [A]))
    a = np.array([1, -7, 2**31 - 1, 12345], np.int32)
    assert_array_equal(kernel(a), formula(a))


def test_all_six_axes_and_a_nest_with_no_loop(device):
    shape = (2, 3, 4, 3, 2, 5)
    A = cn.placeholder(shape, name="A")
    first = cn.compute((), lambda: A[0, 0, 0, 0, 0, 1], name="first")
    C = cn.compute(shape, lambda a, b, c, d, e, f: A[a, b, c, d, e, f] - first[()], name="C")
    s = schedule_of([A, C])
    axes = [f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "zyx"]
    for loop, axis in zip(s.get_loops(C), axes, strict=True):
        s.bind(loop, axis)
    assert_array_equal(build_on(device, s)(random(*shape)), random(*shape) - random(*shape).flat[1])


def test_a_prefetch_past_the_end_is_harmless(device):
    A, r = cn.placeholder((9, 32), "int32", name="A"), cn.reduce_axis(9)
    C = cn.compute((32,), lambda i: cn.reduce_max(A[r, i], r), name="C")
    s = schedule_of([A, C])
    columns, rows = s.get_loops(C)
    s.bind(columns, "threadIdx.x")
    s.prefetch(C, A, rows, 4)
    kernel, a = build_on(device, s), (random(9, 32) * 99).astype(np.int32)
    assert "prefetch.global.L2" in kernel.asm
    assert_array_equal(kernel(a), a.max(0))
