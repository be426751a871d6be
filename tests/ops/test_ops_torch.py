"""The operators that NumPy lacks, against PyTorch's in float64."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.ops import compare, normal, refusal

import cinnpy as cn
from cinnpy import ops
from cinnpy.ops import reductions

torch = pytest.importorskip("torch")
THEIRS = SimpleNamespace(
    **vars(torch.nn.functional), attention=torch.nn.functional.scaled_dot_product_attention, logsumexp=torch.logsumexp
)

IMAGES, SEEN = (2, 4, 7, 8), np.tril(np.ones((5, 6), bool), -1)  # the first query sees nothing
QKV = (2, 3, 5, 4), (2, 3, 6, 4), (2, 3, 6, 7)
CASES = {
    "softmax": (lambda m, x: [m.softmax(x, -1), m.softmax(x * 100, 0), m.log_softmax(x * 100, 1)], (3, 4, 5)),
    "softmax of nothing": (lambda m, x: [m.softmax(x, 1), m.log_softmax(x, 1), m.softmax(x, 0)], (3, 0)),
    "logsumexp": (
        lambda m, x: [m.logsumexp(x * 200, -1), m.logsumexp(x, (0, 2), keepdims=True)],
        (3, 4, 5),
    ),
    "logsumexp at the extremes": (
        lambda m, x: m.logsumexp(x, 1),
        np.float32([*itertools.product([-np.inf, -3e38, -0.0, 3e38, np.inf, np.nan], repeat=2)]),
    ),
    "logsumexp of nothing": (lambda m, x: [m.logsumexp(x, 1), m.logsumexp(x, 0)], (3, 0)),
    "softmax of a scalar": (lambda m, x: m.softmax(x, 0), ()),
    "layer_norm": (
        lambda m, x, w, b: [m.layer_norm(x, (4, 5), w, b), m.layer_norm(x, [5], eps=0.5)],
        (3, 4, 5),
        (4, 5),
        (4, 5),
    ),
    "rms_norm": (lambda m, x, w: [m.rms_norm(x, (5,), w), m.rms_norm(x, (3, 5), eps=0.5)], (3, 5), (5,)),
    "gelu": (lambda m, x: [m.gelu(x * 3), m.gelu(x * 3, approximate="tanh")], (50,)),
    "conv": (lambda m, x, w, b: m.conv2d(x, w, b, padding=1), IMAGES, (3, 4, 3, 3), (3,)),
    "strided conv": (lambda m, x, w: m.conv2d(x, w, None, (2, 3), (2, 0), (1, 2), 2), IMAGES, (6, 2, 3, 2)),
    "depthwise conv": (lambda m, x, w: m.conv2d(x, w, groups=4, padding="same"), IMAGES[1:], (4, 1, 2, 4)),
    "pointwise conv": (lambda m, x, w: m.conv2d(x, w, padding="valid"), IMAGES, (5, 4, 1, 1)),
    "max pool": (lambda m, x: [m.max_pool2d(x, 2), m.max_pool2d(x - 9, 3, (1, 2), 1, 2)], IMAGES),
    "max pool overhang": (
        lambda m, x: [m.max_pool2d(x - 9, k, s, p, ceil_mode=True) for k, s, p in [(3, 2, 0), (2, 2, 1), (1, 3, 0)]],
        IMAGES,
    ),
    "avg pool": (
        lambda m, x: [m.avg_pool2d(x, (2, 3)), m.avg_pool2d(x, 3, 1, 1), m.avg_pool2d(x, 2, divisor_override=3)],
        IMAGES,
    ),
    "avg pool edges": (
        lambda m, x: [m.avg_pool2d(x, 3, 2, 1, up, pad) for up in (False, True) for pad in (False, True)],
        IMAGES,
    ),
    "attention": (lambda m, *qkv: [m.attention(*qkv), m.attention(*qkv, is_causal=True, scale=2.0)], *QKV),
    "masked attention": (lambda m, *args: m.attention(*args), *QKV, SEEN),
    "biased attention": (lambda m, *args: m.attention(*args), *QKV, np.where(SEEN, normal(3, 1, 6), -np.inf)),
    "shared keys": (lambda m, *qkv: m.attention(*qkv), (2, 3, 5, 4), (1, 6, 4), (6, 7)),
    "grouped heads": (lambda m, *qkv: m.attention(*qkv, enable_gqa=True), (2, 6, 5, 4), (2, 2, 6, 4), (2, 2, 6, 7)),
    "no keys": (lambda m, *qkv: m.attention(*qkv), (2, 4), (0, 4), (0, 3)),
}


def drawn_transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    stride, dilation, taps = (tuple(rng.integers(1, top, 2).tolist()) for top in (5, 4, 6))
    padding, groups = tuple(rng.integers(0, 3, 2).tolist()), int(rng.choice([1, 1, 2, 4]))
    extra, filters = tuple(rng.integers(0, np.maximum(stride, dilation)).tolist()), int(rng.choice([1, 3]))

    def convolve(m, x, w, b=None):
        return m.conv_transpose2d(x, w, b, stride, padding, extra, groups, dilation)

    return convolve, IMAGES[seed % 5 == 0 :], (4, filters, *taps), *[(filters * groups,)] * (seed % 2)


CASES |= {f"transposed conv {seed}": drawn_transposed_convolution(seed) for seed in range(12)}


def in_float64(function):
    def reference(*arrays):
        tensors = [torch.tensor(x if x.dtype == bool else x.astype(float)) for x in arrays]
        result = function(THEIRS, *tensors)
        if isinstance(result, list):
            return [each.numpy().astype(arrays[0].dtype) for each in result]
        return result.numpy().astype(arrays[0].dtype)

    return reference


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_as_pytorch(name):
    function, *specs = CASES[name]
    compare(partial(function, ops), in_float64(function), *specs)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_types_keep_their_type_and_accuracy(dtype):
    def function(m, x, image):
        rows = [
            m.softmax(x, 1),
            m.logsumexp(x, 1),
            m.layer_norm(x, (300,)),
            m.rms_norm(x, (300,), eps=0.1),
            m.attention(x / 64, x, x / 64),
        ]
        return [*rows, m.gelu(x), m.conv2d(image, image, image[:, 0, 0, 0]), m.avg_pool2d(image, 2)]

    pytest.importorskip("ml_dtypes")
    arrays = (normal(3, 300) * 200).astype(dtype), normal(2, 3, 4, 4, dtype=dtype)  # squares overflow a float16
    compare(partial(function, ops), in_float64(function), *arrays, symbolic=False)


def test_softmax_at_the_extremes():
    softmax = cn.jit(ops.softmax)
    assert_array_equal(softmax(np.float32([-np.inf] * 4096 + [0, 0])), [0] * 4096 + [0.5, 0.5])
    scores = normal(4, 100)
    assert_array_equal(cn.jit(lambda x: ops.softmax(x * -1.7e14))(scores), scores == scores.min(1, keepdims=True))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_constant_row_has_no_spread(dtype):
    x = np.array([[0.1], [1234.567], [-3e36]], dtype).repeat(777, 1)
    results = cn.jit(lambda x: [ops.layer_norm(x, (777,), eps=1e-12), ops.var(x, 1), ops.std(x.T, 0)])(x)
    assert not any(each.any() for each in results)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_long_rows_are_read_once_for_their_moments(monkeypatch, dtype):
    def function(m, x):
        return [x.var(1, **({"ddof": 1} if m is ops else {})), m.layer_norm(x, x.shape[1:])]

    monkeypatch.setattr(reductions, "ONE_PASS_LENGTH", 3001)
    # Far from 0, constant, with an outlier at either end or at both, and not finite.
    x = normal(8, 3001) + np.float32([0, 1000, 0, 0, 0, 0, 0, 0])[:, None]
    x[2], x[3, 0], x[4, -1], x[5, [0, -1]], x[6, 9], x[7, 0] = 0.1, 5000, -5000, 5000, np.inf, np.nan
    x = x.astype(dtype)
    for length, sums in [(3000, 2), (3001, 1)]:
        assert str(cn.jit(lambda x: x.var(1)).lower(x[:, :length])).count(f"range({length})") == sums
    results = cn.jit(partial(function, ops))(x)
    for ours, theirs, atol in zip(results, in_float64(function)(x), (0, 1e-4), strict=True):
        assert_allclose(ours, theirs, rtol=np.finfo(dtype).eps * 2, atol=atol, strict=True)


def test_dropout():
    x, drop = normal(200, 100), cn.jit(ops.dropout)
    result = drop(x, 0.25, seed=np.int64(7))
    kept = result != 0
    assert abs(kept.mean() - 0.75) < 0.01 and kept.any(0).all() and kept.any(1).all()
    assert_allclose(result[kept], x[kept] / 0.75, rtol=1e-6)
    assert_array_equal(drop(x.ravel(), 0.25, seed=7), result.ravel())
    assert_array_equal(drop(x, training=False), x)
    assert not drop(x, 1.0, seed=1).any()


def test_attention_drops_weights_after_normalising_them():
    q, identity = normal(20, 4), np.eye(20, dtype="f")
    weights = cn.jit(ops.attention)(q, q, identity)
    dropped = cn.jit(ops.attention)(q, q, identity, dropout_p=0.5, seed=3)
    assert_allclose(dropped, cn.jit(ops.dropout)(weights, 0.5, seed=3), rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "specs", "phrase"),
    [
        (ops.softmax, [[1, 2]], "not a floating-point type"),
        (lambda x: ops.softmax(x, axis=1), [(3,)], "axis=1"),
        (lambda x: ops.layer_norm(x, (3,)), [(3, 4)], "normalized_shape"),
        (lambda x: ops.layer_norm(x, (4,), x), [(3, 4)], "weight must have shape (4,)"),
        (lambda x: ops.gelu(x, "erf"), [(3,)], "approximate"),
        (ops.dropout, [(3,)], "seed="),
        (lambda x: ops.dropout(x, 1.5, seed=0), [(3,)], "from 0 to 1"),
        (ops.conv2d, [IMAGES, (3, 5, 3, 3)], "channels"),
        (ops.conv2d, [IMAGES, (3, 4, 8, 3)], "larger"),
        (ops.conv2d, [(7, 8), (3, 4, 3, 3)], "height, width"),
        (ops.conv2d, [IMAGES, (3, 4, 3, 3), (4,)], "bias"),
        (partial(ops.conv2d, groups=2), [IMAGES, (3, 2, 3, 3)], "equal groups"),
        (partial(ops.conv2d, stride=0), [IMAGES, (3, 4, 3, 3)], "at least 1"),
        (partial(ops.conv2d, stride=2, padding="same"), [IMAGES, (3, 4, 3, 3)], "stride of 1"),
        (ops.conv_transpose2d, [IMAGES, (3, 4, 3, 3)], "for 3 channels"),
        (ops.conv_transpose2d, [IMAGES, (4, 3, 3)], "weight must be"),
        (partial(ops.conv_transpose2d, output_padding=1), [IMAGES, (4, 3, 3, 3)], "output_padding"),
        (partial(ops.conv_transpose2d, padding=5), [IMAGES, (4, 3, 3, 3)], "no rows"),
        (partial(ops.conv_transpose2d, groups=3), [IMAGES, (4, 3, 3, 3)], "equal groups"),
        (lambda x: ops.max_pool2d(x, 2, padding=2), [IMAGES], "at most half"),
        (lambda x: ops.avg_pool2d(x, (1, 2, 3)), [IMAGES], "pair"),
        (ops.attention, [(5, 4), (6, 3), (6, 7)], "features"),
        (ops.attention, [(5, 4), (6, 4), (5, 7)], "6 keys, but 5 values"),
        (ops.attention, [(5, 4), (6, 4), (6, 7), (6, 5)], "attn_mask"),
        (ops.attention, [(5, 4), (6, 4), (6, 7), SEEN.astype(int)], "bools or floats"),
    ],
)
def test_refusals(function, specs, phrase):
    assert phrase in refusal(function, *specs)
