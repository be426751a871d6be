"""The GPU's rules for products, attention and rows, on drawn shapes. NumPy in float64 is the reference."""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.checks import check, numbers
from support.cuda import DEVICES, build_on

import cinnpy as cn
from cinnpy import ops
from cinnpy.auto import Choices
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
    depth, features = rng.choice([(16, 16), (32, 32), (24, 40), (20, 10)])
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
