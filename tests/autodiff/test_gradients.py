"""What adjoints are made of, the values at masked elements, and the API."""

import ctypes
from collections import Counter

import numpy as np
import pytest
from fuzzing import gradients as fuzzer
from fuzzing.arrays import Mismatch
from support.ops import normal

import cinnpy as cn
from cinnpy import ops
from cinnpy.ir.analysis.tree import sites_in
from cinnpy.ir.expr.operator_table import OPERATORS


def backward(function, *shapes, target="cpu"):
    inputs = [cn.placeholder(shape, name=name) for shape, name in zip(shapes, "ABC", strict=False)]
    result = function(*inputs)
    seed = cn.placeholder(result.shape, name="G")
    return cn.lower("backward", [*inputs, seed, *cn.gradients([result], inputs, [seed])], target)


def kinds(module):
    return Counter(site.block.kind for site in sites_in(module.body))


def test_random_programs_agree_with_finite_differences():
    counts = Counter()
    for seed in range(24):
        fuzzer.check(seed, counts)
    assert counts["nonzero"] > 2 * counts["at a kink"] and counts["second order"] > 1, counts


def test_the_fuzzer_notices_a_wrong_derivative(monkeypatch):
    monkeypatch.setitem(vars(OPERATORS["sin"]), "derivative", lambda g, y, x: g * y)
    with pytest.raises(Mismatch):
        for seed in range(40):
            fuzzer.check(seed)


def test_that_of_a_matmul_is_two_matmuls_which_can_be_scheduled_by_name():
    m, n, k = map(cn.Var, "mnk")
    s = cn.Schedule(backward(lambda a, b: a @ b, (m, k), (k, n)))
    assert kinds(s.module) == {"reduce": 2}
    s.parallel(s.get_loops("A_grad")[0])
    a, b, g = normal(3, 4), normal(4, 5), normal(3, 5)
    for found, due in zip(cn.build(s)(a, b, g), (g @ b.T, a.T @ g), strict=True):
        np.testing.assert_allclose(found, due, atol=1e-5)


def test_that_of_a_strided_convolution_does_no_work_on_zeros():
    module = backward(lambda x, w: ops.conv2d(x, w, stride=4), (1, 2, 32, 32), (3, 2, 8, 8))
    sums = [site for site in sites_in(module.body) if site.block.is_reduction]
    work = [np.prod([loop.stop.value for loop in site.loops]) for site in sums]
    assert len(work) == 2 and max(work) < 1.4 * (3 * 7 * 7) * (2 * 8 * 8)


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "reflect"])
def test_that_of_a_stencil_has_no_atomics(mode):
    def smooth(x):
        padded = ops.pad(x, 1, mode)
        return padded[:-2, 1:-1] + padded[2:, 1:-1] * padded[1:-1, 2:]

    module = backward(smooth, (40, 50), target="cuda")
    assert "scatter" not in kinds(module) and "atomic" not in cn.build(cn.auto_schedule(module)).source


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("causal", [False, True])
def test_that_of_attention_does_not_store_the_scores(causal, target):
    length = 4096
    module = backward(lambda *x: ops.attention(*x, is_causal=causal), *[(2, length, 32)] * 3, target=target)
    functions = cn.auto_schedule(module).module.functions
    assert max(np.prod(x.shape) for each in functions for x in each.temp_buffers) <= 2 * length * 128


@pytest.mark.parametrize(
    "function",
    [
        lambda x: cn.compute(x.shape, lambda i, j: cn.where(x[i, j] > 0, cn.log(x[i, j]), 0.0)),
        lambda x: cn.where(x > 0, cn.sqrt(x) / x, 0.0),
        lambda x: cn.where(x[:, 0] > 0, cn.sqrt((x * x).sum(1)), 0.0),
        lambda x: cn.log(x)[:1],
        lambda x: cn.where(x > 0, cn.iterate(lambda t, u: cn.sqrt(u), x, 2), 0.0),
    ],
)
def test_what_is_not_chosen_contributes_exactly_zero(function):
    gradient = cn.grad(lambda x: function(x).sum())(np.float32([[2, 3], [0, 0], [np.nan, -1]]))
    assert np.isfinite(gradient).all() and gradient[0].all() and not gradient[1:].any()


def test_masked_rows_of_a_matmul_may_hold_anything_but_others_still_spoil_it():
    gradient = cn.grad(lambda w, x, kept: cn.where(kept[:, None], cn.tanh(x @ w), 0.0).sum())
    w, x, kept = normal(3, 2), normal(4, 3), np.array([True, False, True, True])
    expected, x[1] = gradient(w, x, kept), np.nan
    assert np.array_equal(gradient(w, x, kept), expected) and np.isnan(gradient(w, x, ~kept)).all()


def test_a_zero_cotangent_keeps_its_own_derivative():
    def loss(x):
        return (cn.where(x > -5, cn.exp(x) - 1, 0.0) ** 2).sum()

    assert cn.grad(lambda x: cn.grad(loss)(x).sum())(np.zeros(2)).tolist() == [2, 2]


def test_ragged_axes_and_a_recurrence_whose_order_data_decides():
    def loss(x, starts, parents):
        def segment(b):
            k = cn.reduce_axis(starts[b + 1] - starts[b])
            return cn.reduce_prod(x[starts[b] + k], k) + cn.reduce_sum(x[k] * x[k], k)

        def depth(Y, i):
            return x[i] + cn.where((parents[i] >= 0) & (parents[i] < i), Y[parents[i]], 0.0)

        return cn.compute((3,), segment).sum() + cn.recurrence(x.shape, x.dtype, depth).sum()

    gradient = cn.grad(loss)(np.float32([2, 3, 0, 5]), np.int64([0, 2, 2, 4]), np.int64([-1, 0, 0, 2]))
    assert gradient.tolist() == [3 + 8 + 4, 2 + 12 + 1, 5 + 2, 0 + 1]


def test_a_bad_index_is_reported_though_the_forward_pass_is_not_computed():
    with pytest.raises(cn.ArgumentError, match="out of range"):
        cn.grad(lambda x, rows: x[rows].sum())(normal(3), np.int64([0, 3]))


def test_containers_several_arguments_and_gradients_inside_a_step():
    def loss(parameters, x, unused):
        return ((parameters["w"] * x + parameters["b"]) ** 2).sum()

    parameters, x = {"w": np.float32([1, 2]), "b": 0.5}, np.float32([3, 4])
    value, (own, other) = cn.jit(cn.value_and_grad(loss, (0, 2)))(parameters, x, normal(3))
    assert (value, own["w"].tolist(), own["b"], other.tolist()) == (84.5, [21, 68], 24, [0, 0, 0])
    assert cn.jit(lambda x: cn.grad(lambda y: (x * y).sum())(x))(x).tolist() == [3, 4]
    descend = cn.jit(lambda x: cn.iterate(lambda t, u: u - 0.25 * cn.grad(lambda v: (v * v).sum())(u), x, 2))
    assert descend(x).tolist() == [0.75, 1]


def test_an_input_may_be_any_stage_and_may_be_listed_twice():
    X = cn.placeholder((2,), name="X")
    Y = cn.compute((2,), lambda i: X[i] * 3, "Y")
    found = cn.gradients([Y * Y, Y], [X, Y, X])
    assert [x.name for x in found] == ["X_grad", "Y_grad", "X_grad"]
    results = cn.build(cn.lower("f", [X, *found]))(np.float32([1, 2]))
    assert [x.tolist() for x in results] == [[21, 39], [7, 13], [21, 39]]


def test_bad_input_is_named():
    X, N = cn.placeholder((3,), name="X"), cn.placeholder((3,), "int32", name="N")
    copied = cn.extern(
        (3,), "float32", [X], ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2)(lambda a, b: None), "copied"
    )
    for define, message in [
        (lambda: cn.gradients([X * N], [N]), "N is int32"),
        (lambda: cn.gradients([copied * 2], [X]), "copied calls a C function"),
        (lambda: cn.gradients([X * 2], [X], [cn.placeholder((4,), name="G")]), r"G has shape \(4,\)"),
        (lambda: cn.gradients([X * 2], [X], []), "0 cotangents for 1 outputs"),
        (lambda: cn.grad(lambda x: x * 2)(normal(3)), r"scalar, but lambda returned .*float32\[3\]"),
        (lambda: cn.grad(lambda count: count.sum() * 1.0)(np.arange(3)), "count is int64"),
        (lambda: cn.grad(lambda x: x.sum(), 1)(normal(3)), "argnums is 1"),
    ]:
        with pytest.raises(cn.DefinitionError, match=message):
            define()
    assert len(cn.gradients([copied * 2], [copied])) == 1
    n, G = cn.Var("n"), cn.placeholder((cn.Var("m"),), name="G")
    Y = cn.placeholder((n,), name="Y")
    with pytest.raises(cn.ArgumentError, match="The cotangent G"):
        cn.build(cn.lower("f", [Y, G, *cn.gradients([Y * 2], [Y], [G])]))(normal(3), normal(4))
