"""The GPU's rules for products, attention and rows, on drawn shapes. NumPy in float64 is the reference."""

import importlib
import random
import sys
from importlib import metadata

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.checks import check, numbers, schedule
from support.cuda import DEVICES, build_on
from support.paths import ROOT
from support.tensor_cores import pipelined, product

import cinnpy as cn
from cinnpy import ops
from cinnpy.auto import Choices
from cinnpy.ir.nodes.stmt import For, If, Issue, walk
from cinnpy.ir.passes.pipeline import lower_to_program
from cinnpy.scheduling import schedule_with

TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


class AnyChoices(Choices):
    """Takes any option but to do without an instruction, so that small shapes get the tiles of large ones."""

    def __init__(self, seed):
        super().__init__()
        self._seed = seed

    def pick(self, key, default, others):
        return default if "mma" in key else random.Random(f"{self._seed} {key}").choice([default, *others])


def scheduled(function, arrays, caplog, symbolic=(), choices=None):
    """The extents that are among `symbolic` become symbols."""
    caplog.set_level("DEBUG", "cinnpy.auto")
    symbols = {size: cn.Var(f"n{size}") for size in symbolic}
    tensors = [cn.placeholder([symbols.get(n, n) for n in x.shape], x.dtype.name) for x in arrays]
    module = cn.lower("f", [*tensors, function(*tensors)], "cuda")
    s = schedule_with(module, choices or Choices(), {var.node: size for size, var in symbols.items()})
    assert not caplog.text
    return s


def extent(rng, most):
    return rng.choice([rng.randint(2, most), rng.randint(2, 20), 8 * rng.randint(1, most // 8)])


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("seed", range(28))
def test_a_drawn_product_is_exact_and_halves_and_bytes_use_tensor_cores(seed, place, caplog):
    rng = random.Random(seed)
    left, right = rng.choice([("float16",) * 2, ("bfloat16",) * 2, ("int8",) * 2, ("uint8", "int8"), ("float32",) * 2])
    total, batch = "int32" if "int" in left else "float32", rng.choice([(), (), (3,)])
    m, n, k = extent(rng, 140), extent(rng, 140), extent(rng, 100)
    if seed % 4 == 0:
        m, n, k, batch = extent(rng, 24), extent(rng, 24), rng.randint(1600, 2000), ()
    turned = [rng.random() < 0.5 for _ in "ab"]
    shapes = (*batch, *(m, k)[:: 1 - 2 * turned[0]]), (*rng.choice([batch, ()]), *(k, n)[:: 1 - 2 * turned[1]])
    a, b = numbers(*shapes[0], dtype=left, low=0 if left == "uint8" else -8), numbers(*shapes[1], dtype=right, seed=1)
    bias, epilogue = numbers(n, dtype=total), rng.choice([0, 1, 2])

    def function(a, b, bias):
        x, y = (each.astype(total).swapaxes(-1, -2) if t else each.astype(total) for each, t in zip((a, b), turned))  # noqa: B905
        return [lambda: x @ y, lambda: abs(x @ y + bias), lambda: (x @ y - bias).swapaxes(-1, -2)][epilogue]()

    symbolic = rng.sample([m, n, k, 3], rng.choice([0, 0, 1, 4]))
    s = scheduled(function, (a, b, bias), caplog, symbolic, AnyChoices(seed) if seed % 2 else None)
    assert ("mma_" in str(s)) == (left != "float32")
    assert ("rfactor" in str(s.trace)) or seed % 4
    check(s, function, (a, b, bias), place=place, interpret=False)


def convolved(x, w, stride, padding):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("nchwyx,fcyx->nfhw", windows, w.astype(float))


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("seed", range(10))
def test_a_drawn_convolution_fills_its_tiles_from_every_image(seed, place, caplog):
    rng = random.Random(seed)
    dtype, taps, stride = rng.choice(["float16", "float16", "float32"]), rng.choice([1, 3, 3]), rng.choice([1, 1, 2])
    channels, filters = rng.choice([3, 8, 16, 24]), rng.randint(4, 40)
    x = numbers(5, channels, rng.randint(6, 9), rng.randint(9, 11), dtype=dtype, low=-2, high=3)
    w = numbers(filters, channels, taps, taps, dtype=dtype, low=-2, high=3)
    symbolic = [5] * (seed % 3 == 0 and filters != 5)
    s = scheduled(lambda x, w: abs(ops.conv2d(x, w, stride=stride, padding=taps // 2)), (x, w), caplog, symbolic)
    assert "as_matmul" in str(s.trace) and ("mma_" in str(s)) == (dtype == "float16")
    check(s, lambda x, w: abs(convolved(x, w, stride, taps // 2)), (x, w), place=place, interpret=False)


def assert_close(found, exact, dtype):
    np.testing.assert_allclose(np.asarray(found, float), exact, rtol=0, atol=TOLERANCES[dtype] * abs(exact).max())


def normal(rng, shape, dtype):
    return np.random.default_rng(rng.randrange(1000)).normal(size=shape).astype(dtype)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("seed", range(10))
def test_drawn_attention_is_one_kernel_with_no_workspace(seed, place, caplog):
    rng = random.Random(seed)
    dtype, is_causal, heads = ["float16", "bfloat16", "float32"][seed % 3], rng.random() < 0.5, rng.choice([1, 2])
    queries, keys = rng.randint(17, 150), rng.randint(257, 400) if seed % 2 else rng.randint(17, 130)
    depth, features = rng.choice([(16, 16), (32, 32), (24, 40), (20, 10)]) if seed != 3 else (16, 128)
    q, k = normal(rng, (1, heads, queries, depth), dtype), normal(rng, (1, rng.choice([1, heads]), keys, depth), dtype)
    v, mask = normal(rng, (*k.shape[:-1], features), dtype), normal(rng, (queries, keys), dtype)
    arrays = (q, k, v) if seed % 4 else (q, k, v, mask)
    symbolic = [queries, keys] * (seed % 6 == 1)
    s = scheduled(lambda *x: ops.attention(*x, is_causal=is_causal), arrays, caplog, symbolic)
    kernel = build_on(place, s)
    assert len(kernel.resources) == 1 and not kernel._planner.default_plan.workspace
    assert ("mma.sync" in kernel.source) == (dtype != "float32")
    scores = q.astype(float) @ k.astype(float).swapaxes(-1, -2) / depth**0.5 + (0 if seed % 4 else mask.astype(float))
    scores = np.where(np.tri(queries, keys, dtype=bool) | (not is_causal), scores, -np.inf)
    assert_close(kernel(*arrays), softmax(scores) @ v.astype(float), dtype)


@pytest.mark.parametrize("depth", [64, 128])
def test_causal_attention_skips_both_products_for_the_keys_that_a_block_cannot_see(depth):
    X = cn.placeholder((2, 1024, depth), "float16")
    (nest,) = lower_to_program(
        cn.auto_schedule(cn.lower("f", [X, ops.attention(X, X, X, is_causal=True)], "cuda")).module
    ).nests
    issues = {x for x in walk(nest.body) if isinstance(x, Issue)}
    steps = [x for x in walk(nest.body) if isinstance(x, For) and x.kind == "serial"]
    guards = [x for step in steps for x in walk(step.body) if isinstance(x, If) and step.var in x.condition.free]
    assert issues and issues <= {x for guard in guards for x in walk(guard.then)}


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize(("length", "depth", "is_one"), [(70, 16, True), (270, 16, True), (260, 320, False)])
def test_a_tensor_attends_to_itself_in_one_kernel_unless_its_rows_are_too_long(length, depth, is_one, place, caplog):
    x = normal(random.Random(0), (length, depth), "float16") / np.float16(depth**0.25)
    kernel = build_on(place, scheduled(lambda x: ops.attention(x, x, x), (x,), caplog))
    assert (len(kernel.resources) == 1) == is_one and "mma.sync" in kernel.source
    assert_close(kernel(x), softmax(x.astype(float) @ x.astype(float).T / depth**0.5) @ x.astype(float), "float16")


NORMS = {
    "softmax": (lambda x, axis: ops.softmax(x, axis), softmax),
    "log_softmax": (lambda x, axis: ops.log_softmax(x, axis), lambda x, axis: np.log(softmax(x, axis))),
    "layer_norm": (
        lambda x, _: ops.layer_norm(x, x.shape[-1:], eps=0.5),
        lambda x, _: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.5),
    ),
    "rms_norm": (
        lambda x, _: ops.rms_norm(x, x.shape[-1:], eps=0.5),
        lambda x, _: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5),
    ),
}


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("seed", range(24))
def test_a_softmax_or_a_norm_of_any_width_is_one_kernel(seed, place, caplog):
    rng = random.Random(seed)
    dtype, (function, reference) = rng.choice(list(TOLERANCES)), list(NORMS.values())[seed % 4]
    width = rng.choice([1, 8]) * round(2 ** rng.uniform(1, 13 if seed % 3 else 5)) + (seed == 4) * 50257
    x, axis = normal(rng, (3, max(2, 500 // width), width), dtype), rng.choice([-1, -1, 1])
    s = scheduled(lambda x: function(x, axis), (x,), caplog, [width] * (seed % 5 == 0))
    kernel = build_on(place, s)
    assert len(kernel.resources) == 1 and not kernel._planner.default_plan.workspace
    assert_close(kernel(x), reference(x.astype(float), axis), dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("function", [lambda x: x * x + 1, lambda x: x.sum(1), lambda x: x.T, ops.softmax])
def test_halves_are_moved_16_bytes_at_a_time_and_converted_by_the_hardware(function, dtype):
    X = cn.placeholder((4096, 1024), dtype)
    kernel = cn.build(cn.auto_schedule(cn.lower("f", [X, function(X)], "cuda")))
    assert "load_vector<uint4>" in kernel.source and "32767" not in kernel.source


@pytest.fixture(scope="module")
def reporting():
    pytest.importorskip("torch")
    pytest.importorskip("scipy")
    if not any(x.name == "nvidia-cuda-nvdisasm" for x in metadata.distributions()):
        pytest.skip("needs the nvdisasm wheel")
    sys.path.insert(0, str(ROOT / "benchmarks"))
    return importlib.import_module("gpu_report")


@pytest.mark.parametrize("number", range(32))
def test_drawn_work_at_full_size_neither_spills_nor_wastes_its_accesses(number, reporting, monkeypatch):
    monkeypatch.setenv("CINNPY_VERIFY", "0")  # the same rules are verified above, at sizes that can be run
    ((_, case, module),) = reporting.drawn_modules("test", 32, cn.Target("sm_90"), [str(number)])
    kernels = [*reporting.report(cn.auto_schedule(module))]
    assert all(not x.spilled and x.used >= reporting.COALESCED and x.turns <= 2 for x in kernels), kernels
    if (
        case.kind in ("matmul", "int8", "convolution", "attention")
        and number % 2
        and case.operands[0].dtype != "float32"
    ):
        assert any(x.mix["tensor"] >= 32 for x in kernels)


def test_the_report_sees_a_spill_a_stride_and_a_bank_conflict(reporting):
    X, at = cn.placeholder((4096, 256), name="X"), cn.placeholder((32,), "int32")
    P = cn.compute(X.shape, lambda i, j: X[i, j] * 2, "P")
    s = schedule(X, at, cn.compute((4096,), lambda i: P[i, at[i % 32] % 256] + X[i, 0], "Y"), target="cuda")
    blocks, threads = s.split(s.get_loops("Y")[0], [-1, 32])
    s.bind(blocks, "blockIdx.x")
    s.bind(threads, "threadIdx.x")
    s.compute_at("P", threads)
    s.unroll(s.get_loops("P")[-1])
    (private,) = reporting.report(s)
    assert private.spilled >= 128 and private.mix["local"]
    s.compute_inline("P")
    assert next(reporting.report(s)).used < reporting.COALESCED
    s = pipelined(product("mma_f16", 64, 64, 4096), "mma_f16", swizzled=False)
    assert next(reporting.report(s)).turns > 2
    assert next(reporting.report(pipelined(product("mma_f16", 64, 64, 4096), "mma_f16"))).turns == 1
