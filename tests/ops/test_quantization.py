"""The operators for quantized inference, against NumPy and PyTorch in float64."""

import random

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.checks import raises
from support.ops import module_for, normal

import cinnpy as cn
from cinnpy import ops


def codes(shape, dtype, seed=0, bits=None):
    low, high = limits(dtype, bits)
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


def limits(dtype, bits=None):
    return [x >> 4 * (bits == 4) for x in (np.iinfo(dtype).min, np.iinfo(dtype).max)]


def packed(q):
    return q[..., ::2] & 15 | q[..., 1::2] << 4


def tables(shape, dtype, axis, size, bits):
    """A scale and a zero point, and each spread over `shape`."""
    own = (
        ()
        if axis is None
        else shape[axis : axis + 1]
        if size is None
        else (*shape[:axis], -(-shape[axis] // size), *shape[axis + 1 :])
    )
    given = np.asarray(np.abs(normal(*own)) / 8 + 1 / 64, np.float32), np.asarray(codes(own, dtype, 1, bits))
    if size:
        return given, [x.repeat(size, axis).take(range(shape[axis]), axis) for x in given]
    return given, [x.reshape([-1 if k == axis else 1 for k in range(len(shape))]) for x in given]


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize(("axis", "size"), [(None, None), (0, None), (2, None), (1, 2), (2, 4)])
@pytest.mark.parametrize(("dtype", "bits"), [("int8", None), ("uint8", 4), ("int8", 4), ("uint16", None)])
def test_quantize_and_dequantize(dtype, bits, axis, size, is_symbolic):
    x = normal(3, 5, 10) * 9
    x.flat[:4] = np.inf, -np.inf, np.nan, 3e38
    given, (scale, zero) = tables(x.shape, dtype, axis, size, bits)

    def both(x, scale, zero):
        q = ops.quantize(x, scale, zero, dtype, axis=axis, group_size=size, bits=bits)
        return [q, ops.dequantize(q, scale, zero, axis=axis, group_size=size, bits=bits)]

    q, restored = cn.build(module_for(both, [x, *given], is_symbolic))(x, *given)
    with np.errstate(over="ignore"):
        expected = np.clip(np.rint(np.nan_to_num(x / scale)).astype(float) + zero, *limits(dtype, bits))
    assert_array_equal(q, packed(expected.astype(dtype)) if bits else expected)
    assert_array_equal(restored, (expected - zero).astype(np.float32) * scale)


def test_ties_go_to_even_before_the_zero_point_is_added():
    assert cn.jit(ops.quantize)(np.float32([0.25, 0.75, -0.25, 1.25]), 0.5, 1).tolist() == [1, 3, 1, 3]


@pytest.mark.parametrize("seed", range(14))
def test_a_drawn_layer_on_integers(seed):
    draw, is_convolution = random.Random(seed), seed % 2
    groups, features, depth = (
        draw.choice([1, 1, 2]) if is_convolution else 1,
        2 * draw.randint(1, 20),
        draw.randint(1, 40),
    )
    geometry = {
        "stride": draw.choice([1, 2]),
        "padding": draw.choice([0, 1, 2]),
        "dilation": draw.choice([1, 1, 2]),
        "groups": groups,
    }
    shapes = [(2, depth * groups, 9, 11), (features, depth, draw.choice([1, 3]), 3)]
    shapes = shapes if is_convolution else [(*draw.choice([(), (3,), (2, 21)]), 7 * depth), (features, 7 * depth)]
    x, w = (codes(shape, draw.choice(["int8", "uint8"]), k) for k, shape in enumerate(shapes))
    x_zero = draw.choice([0, 100, x.dtype.type(7), np.array(90, x.dtype)])
    w_zero, w_scale = (
        draw.choice([0, 0, 5, codes(features, w.dtype)]),
        draw.choice([0.01, np.abs(normal(features)) / 100]),
    )
    bias = draw.choice([None, normal(features), codes(features, "int16").astype(np.int32)])

    def along(values, rank):
        return np.reshape(values, (-1, *[1] * rank)).astype(float)

    real = (
        torch.tensor((x - float(x_zero)) * 0.02),
        torch.tensor((w - along(w_zero, w.ndim - 1)) * along(w_scale, w.ndim - 1)),
    )
    offset = (
        None
        if bias is None
        else torch.tensor(bias * (0.02 * along(w_scale, 0) if bias.dtype == np.int32 else 1.0)).double()
    )
    exact = (
        torch.conv2d(*real, offset, **geometry) if is_convolution else torch.nn.functional.linear(*real, offset)
    ).numpy()
    step = float(np.abs(exact).max()) / 200  # so that some results are clamped
    layer = cn.jit(ops.quantized_conv2d if is_convolution else ops.quantized_linear)
    given = {"input_zero_point": x_zero, "weight_zero_point": w_zero} | (geometry if is_convolution else {})
    if seed % 4 < 2:
        assert_allclose(layer(x, w, 0.02, w_scale, bias, **given), exact, atol=step / 1000)
    else:
        q = layer(x, w, 0.02, w_scale, bias, **given, output_scale=step, output_zero_point=11)
        assert q.dtype == x.dtype and np.abs(q - np.clip(exact / step + 11, *limits(x.dtype))).max() < 0.501


@pytest.mark.parametrize("seed", range(14))
def test_a_drawn_layer_on_quantized_weights(seed):
    draw = random.Random(seed)
    bits, size, dtype = draw.choice([None, 4, 4]), draw.choice([None, 32, 32, 6, 7]), draw.choice(["int8", "uint8"])
    rows, depth = draw.choice([(), (1,), (3,), (2, 20)]), draw.choice([96, 2 * draw.randint(1, 150)])
    x, w = (
        normal(*rows, depth, dtype=draw.choice(["float32", "float32", "float16"])),
        codes((draw.randint(1, 70), depth), dtype, bits=bits),
    )
    given, (scale, zero) = tables(w.shape, dtype, 1 if size else draw.choice([0, None]), size, bits)
    bias = normal(len(w))
    y = cn.jit(ops.weight_only_linear)(x, packed(w) if bits else w, *given, bias, group_size=size, bits=bits)
    exact = x.astype(float) @ ((w - zero.astype(float)) * scale).T + bias
    assert y.dtype == x.dtype
    assert_allclose(y, exact, atol=8 * np.finfo(x.dtype).eps * np.abs(exact).max())


def test_the_layers_run_on_the_gpu():
    x, w = codes((20, 33), "uint8"), codes((18, 33), "int8")
    inputs = [cn.placeholder(each.shape, each.dtype) for each in (x, w)]
    y = (
        ops.quantized_linear(*inputs, 0.5, 0.25, input_zero_point=9),
        ops.weight_only_linear(inputs[0] * 1.0, inputs[1], 0.5),
    )
    first, second = cn.build(cn.auto_schedule(cn.lower("f", [*inputs, *y], "cuda")), emulate=True)(x, w)
    assert_array_equal(first, (x - 9.0) @ w.T / 8)
    assert_array_equal(second, (x + 0.0) @ w.T / 2)


X, Q, W, S = (
    cn.placeholder((4, 6)),
    cn.placeholder((4, 6), "uint8"),
    cn.placeholder((5, 6), "int8"),
    cn.placeholder((5,)),
)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: ops.quantize(Q, 0.1), "not a floating-point type"),
        (lambda: ops.quantize(X, 0), "a number other than 0"),
        (lambda: ops.quantize(X, None), "scale must be a tensor, or a number"),
        (lambda: ops.quantize(X, 0.1, 200), "zero_point must be from -128 to 127"),
        (lambda: ops.quantize(X, 0.1, 16, "uint8", bits=4), "from 0 to 15"),
        (lambda: ops.quantize(X, 0.1, 0.5), "zero_point must be a Python int"),
        (lambda: ops.quantize(X, S, S, axis=0), "scale must have shape (4,)"),
        (lambda: ops.quantize(X, S), "needs an axis"),
        (lambda: ops.quantize(X, X, group_size=4), "scale must have shape (4, 2)"),
        (lambda: ops.quantize(X, 0.1, X[0, 0]), "zero_point must be an integer"),
        (lambda: ops.quantize(X, 0.1, dtype="float32"), "integers of 8 or 16 bits"),
        (lambda: ops.quantize(X, 0.1, bits=3), "bits must be 4 or 8"),
        (lambda: ops.quantize(S, 0.1, bits=4), "the last axis must be even"),
        (lambda: ops.dequantize(Q, 0.1, dtype="int8"), "must be a floating-point type"),
        (lambda: ops.quantized_linear(X, W, 0.1, 0.1), "input must be int8 or uint8"),
        (lambda: ops.quantized_linear(Q, W.T, 0.1, 0.1), "the input has 6 features, but the weight takes 5"),
        (lambda: ops.quantized_linear(Q, W, S, 0.1), "input_scale must be a single number"),
        (lambda: ops.quantized_linear(Q, W, 0.1, S, X), "bias must have shape (5,)"),
        (lambda: ops.quantized_linear(Q, W, 0.1, S, dtype="int8"), "needs an output_scale"),
        (lambda: ops.quantized_linear(*[cn.placeholder((2, 40000), "int8")] * 2, 0.1, 0.1), "might overflow int32"),
        (lambda: ops.quantized_conv2d(Q[None], W, 0.1, 0.1), "weight must be (filters"),
        (lambda: ops.weight_only_linear(X, W, S, bits=4), "the weight takes 12"),
        (lambda: ops.weight_only_linear(X, W[0], 0.1), "weight must be (output features"),
    ],
)
def test_bad_arguments(call, phrase):
    with raises(cn.DefinitionError, phrase):
        call()


@pytest.mark.parametrize("make", [np.int64, lambda x: np.int32([x]), lambda x: np.array([3, x])])
def test_a_zero_point_of_another_type_is_checked_at_the_call(make):
    quantize, x = cn.jit(ops.quantize), np.float32([1, 2])
    assert quantize(x, np.float32([0.5]), make(3), "uint8", axis=0).tolist() == [5, 7]
    with raises(cn.ArgumentError, "zero_point does not fit uint8"):
        quantize(x, 0.5, make(300), "uint8", axis=0)
