"""The gradient of each operator beside PyTorch's, at kinks and ties too."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.ops import arrays_for, assert_same, module_for, normal

import cinnpy as cn
from cinnpy import ops
from cinnpy.ir.expr.operator_table import OPERATORS
from cinnpy.language.value import call
from cinnpy.ops import attention_forward


def with_gradients(function):
    def backward(cotangent, *inputs):
        return cn.gradients([function(*inputs)], [x for x in inputs if "float" in x.dtype], [cotangent])

    return backward


def assert_as_autograd(ours, theirs, *specs, symbolic=False, run=lambda module: cn.build(cn.auto_schedule(module))):
    arrays = [x.astype(float) if x.dtype.kind == "f" else x for x in arrays_for(specs)]
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    result = theirs(*tensors)
    cotangent, smooth = normal(*result.shape, dtype="float64", seed=9), [x for x in tensors if x.requires_grad]
    expected = torch.autograd.grad(result, smooth, torch.tensor(cotangent), materialize_grads=True)
    found = run(module_for(with_gradients(ours), [cotangent, *arrays], symbolic))(cotangent, *arrays)
    for gradient, due in zip(found if smooth[1:] else [found], expected, strict=True):
        np.testing.assert_allclose(gradient, due, rtol=1e-9, atol=1e-11)


IN_TORCH = {
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    **dict.fromkeys(["fma", "multiply_add"], lambda a, b, c: a * b + c),
    "power": torch.pow,
    "threshold": lambda x, limit, value: torch.where(x <= limit, value, x),
    "sigmoid_backward": torch.ops.aten.sigmoid_backward,
    "tanh_backward": torch.ops.aten.tanh_backward,
}


@pytest.mark.parametrize("name", [name for name, row in OPERATORS.items() if "f" in row.kinds and not row.is_test])
def test_each_row_of_the_operator_table(name):
    edges = [0.0, 1.0, -1.0, 0.5, 2.0, -2.25, 0.3, 7.6]
    points = np.array(list(itertools.product(edges, repeat=OPERATORS[name].arity))).T
    if name in ("lgamma", "remainder", "fmod", "divide", "reciprocal"):  # PyTorch has no rule at their poles
        points = points[:, (points[-1] != 0) & (points[0] != -1)]

    def ours(*operands):
        return cn.compute(operands[0].shape, lambda i: call(name, *[x[i] for x in operands]))

    assert_as_autograd(ours, IN_TORCH.get(name) or getattr(torch, name), *points, run=cn.interpret)


TIES = np.array([[1.0, 3, 3, 0], [2, 2, 2, 2], [0, 5, 0, -1]])
ROWS = np.array([2, 0, 2, -1])
CASES = {
    "broadcast": (lambda a, b: a * b[:, None] + b.sum(), None, (3, 4), (3,)),
    "matmul": (lambda a, b: a @ b, None, (2, 1, 3, 4), (5, 4, 2)),
    "einsum": (lambda a, b: ops.einsum("ii,ij->j", a, b), lambda a, b: torch.einsum("ii,ij->j", a, b), (3, 3), (3, 4)),
    "layout": (lambda a: a.T.reshape(2, -1)[:, 1::2], None, (4, 6)),
    "reversed": (lambda a: a[::-2], lambda a: a.flip(0)[::2], (7,)),
    "concatenate": (lambda a, b: ops.concatenate([a, b, a]), lambda a, b: torch.cat([a, b, a]), (2, 3), (4, 3)),
    "take": (lambda a, rows: a[rows], None, (3, 4), ROWS),
    "max": (lambda a: a.max(1), lambda a: a.amax(1), TIES),
    "min": (lambda a: a.min(), lambda a: a.amin(), TIES),
    "prod": (lambda a: a.prod(1), None, TIES),
    "cumprod": (lambda a: a.cumprod(1), None, TIES),
    "cumsum": (lambda a: a.cumsum(0), None, (3, 4)),
    "cummax": (lambda a: cn.scan(cn.reduce_max, a, 1), lambda a: a.cummax(1).values, TIES),
    "std": (lambda a: a.std(0, ddof=1), lambda a: a.std(0), (5, 3)),
    "softmax": (lambda a: ops.softmax(a, 0), lambda a: a.softmax(0), (5, 3)),
    "log_softmax": (ops.log_softmax, lambda a: a.log_softmax(-1), TIES),
    "logsumexp": (lambda a: ops.logsumexp(a, 1), lambda a: a.logsumexp(1), TIES),
    "layer_norm": (
        lambda a, w: ops.layer_norm(a, w.shape, w, w),
        lambda a, w: F.layer_norm(a, (4,), w, w),
        (3, 4),
        (4,),
    ),
    "rms_norm": (lambda a, w: ops.rms_norm(a, w.shape, w), lambda a, w: F.rms_norm(a, (4,), w), (3, 4), (4,)),
    "gelu": (ops.gelu, F.gelu, (9,)),
    "sort": (lambda a: ops.sort(a, 1), lambda a: a.sort(dim=1, stable=True).values, TIES),
    "topk": (lambda a: ops.topk(a, 2)[0], lambda a: a.topk(2).values, (3, 9)),
    "max_pool": (lambda a: ops.max_pool2d(a, 3, 2, 1), lambda a: F.max_pool2d(a, 3, 2, 1), np.round(normal(2, 7, 6))),
    "avg_pool": (lambda a: ops.avg_pool2d(a, 3, 2, 1), lambda a: F.avg_pool2d(a, 3, 2, 1), (2, 7, 6)),
    "transposed": (
        lambda x, w: ops.conv_transpose2d(x, w, stride=2),
        lambda x, w: F.conv_transpose2d(x, w, stride=2),
        (1, 2, 3, 4),
        (2, 3, 3, 3),
    ),
    **{
        mode: (
            lambda a, mode=mode: ops.pad(a, [(0, 0), (1, 2), (2, 1)], mode),
            lambda a, x=x: F.pad(a, (2, 1, 1, 2), x),
            (1, 4, 5),
        )
        for mode, x in {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}.items()
    },
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["constant", "symbolic"])
@pytest.mark.parametrize("name", CASES)
def test_each_whole_tensor_operator(name, symbolic):
    ours, theirs, *specs = CASES[name]
    assert_as_autograd(ours, theirs or ours, *specs, symbolic=symbolic, **{"run": cn.build} if symbolic else {})


@pytest.mark.parametrize("seed", range(12))
def test_drawn_convolutions(seed):
    rng = np.random.default_rng(seed)
    groups, taps = int(rng.choice([1, 1, 2, 4])), rng.integers(1, 5, 2).tolist()
    options = {x: rng.integers(low, 4, 2).tolist() for x, low in {"stride": 1, "dilation": 1, "padding": 0}.items()}
    shapes = (2, 4, *rng.integers(10, 14, 2).tolist()), (int(rng.choice([4, 8])), 4 // groups, *taps)
    ours, theirs = (lambda x, w, f=f: f(x, w, groups=groups, **options) for f in (ops.conv2d, F.conv2d))
    assert_as_autograd(ours, theirs, *shapes, symbolic=seed % 4 == 0)


@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "learned mask", "grouped"])
@pytest.mark.parametrize("by_blocks", [False, True])
def test_attention(kind, by_blocks, monkeypatch):
    for name in ("FEW_KEYS", "FEW_QUERIES", "KEY_BLOCK", "_EVEN_BLOCKS") if by_blocks else ():
        monkeypatch.setattr(attention_forward, name, 0 if name == "_EVEN_BLOCKS" else 4)
    heads = 2 if kind == "grouped" else 4
    mask = {"masked": [np.tri(7, 10, 2, dtype=bool)], "learned mask": [(7, 10)]}.get(kind, [])
    options = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"}
    ours, theirs = (lambda *x, f=f: f(*x, **options) for f in (ops.attention, F.scaled_dot_product_attention))
    assert_as_autograd(ours, theirs, (4, 7, 3), (heads, 10, 3), (heads, 10, 5), *mask, run=cn.build)


def test_dropout_in_attention_uses_one_mask_both_ways():
    def mixed(q, v):
        return ops.attention(q, q, v, dropout_p=0.5, seed=3).sum()

    q, v = normal(300, 2, dtype="float64"), normal(300, 2, dtype="float64", seed=1)
    value, gradient = cn.value_and_grad(mixed, 1)(q, v)
    assert math.isclose(value, (gradient * v).sum())  # it is linear in the values


def test_sorting_and_pooling_inside_a_step():
    def ours(x):
        return cn.iterate(lambda t, u: ops.sort(cn.sin(3 * u)) * ops.max_pool2d(u, 3, 1, 1), x, 2)

    def theirs(x):
        for _ in range(2):
            x = torch.sin(3 * x).sort().values * F.max_pool2d(x, 3, 1, 1)
        return x

    assert_as_autograd(ours, theirs, (1, 3, 4), run=cn.build)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_type_has_gradients_of_its_own_type(dtype):
    x, w = normal(5, 300, dtype=dtype), normal(300, 4, dtype=dtype)
    found = cn.grad(lambda x, w: (x @ w).astype("float32").sum() + x[:, np.int64(0)].sum(), 1)(x, w)
    assert_same(found, np.tile(x.astype(float).sum(0)[:, None], 4).astype(dtype))
