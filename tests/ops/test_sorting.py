"""sort, argsort and topk, against NumPy's stable sort."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.checks import raises
from support.ops import module_for, refusal

import cinnpy as cn
from cinnpy import ops
from cinnpy.ir.expr.dtypes import DType
from cinnpy.jit.calls import Call
from cinnpy.jit.equivalence import bindings
from cinnpy.ops import sort_keys

DTYPES = [dtype.name for dtype in DType]


def awkward(*shape, dtype="float32"):
    """Arbitrary bits, of which half are replaced by a few extreme values, so that there are ties."""
    rng, kind = np.random.default_rng(shape), DType[dtype]
    if dtype == "bool":
        return rng.random(shape) < 0.5
    x = np.frombuffer(rng.bytes(int(np.prod(shape)) * kind.bits // 8), dtype).reshape(shape)
    if kind.is_float:
        least = np.array([1, 1 + (1 << kind.bits - 1)], f"uint{kind.bits}").view(dtype)
        extremes = np.concatenate([np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf]).astype(dtype), least])
    else:
        extremes = np.array([*kind.limits, 0, 1], dtype)
    return np.where(rng.random(shape) < 0.5, rng.choice(extremes, shape), x)


def widened(x):
    with np.errstate(invalid="ignore"):
        return x.astype(float) if DType[x.dtype.name].is_float else x


def order_of(x, axis=-1, descending=False):
    if descending:
        return x.shape[axis] - 1 - np.flip(order_of(np.flip(x, axis), axis), axis)
    return np.argsort(widened(x), axis, kind="stable")


def assert_taken(values, x, order, axis=-1):
    """Zeros must have the right signs too."""
    expected = np.take_along_axis(x, order, axis)
    assert_array_equal(widened(values), widened(expected), strict=True)
    assert values.dtype == x.dtype
    assert_array_equal(*[np.signbit(widened(each))[widened(expected) == 0] for each in (values, expected)])


def assert_sorted(results, x, axis=-1):
    assert_array_equal(results[1], order_of(x, axis), strict=True)
    assert_taken(results[0], x, results[1], axis)


def assert_top(results, x, k, axis=-1, largest=True):
    assert_array_equal(results[1], order_of(x, axis, largest).take(range(k), axis), strict=True)
    assert_taken(results[0], x, results[1], axis)


def both(x, axis=-1):
    return [ops.sort(x, axis), ops.argsort(x, axis)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type(dtype):
    x = awkward(2, 24, dtype=dtype)
    results = cn.interpret(module_for(lambda x: [*both(x), *ops.topk(x, 2)], [x], False))(x)
    assert_sorted(results[:2], x)
    assert_top(results[2:], x, 2)


@pytest.mark.parametrize(("dtype", "axis"), [("float32", 1), ("uint64", 0)])
def test_one_kernel_sorts_any_length(dtype, axis):
    kernel = cn.build(module_for(lambda x: both(x, axis), [awkward(2, 2, 2, dtype=dtype)], True))
    for length in [*range(20), 31, 32, 33, 255, 257, 4097]:
        for x in (awkward(*np.roll((length, 3, rest), axis), dtype=dtype) for rest in (0, 2)):
            assert_sorted(kernel(x), x, axis)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "function"),
    [((3, 1000), 1, "float32", ops.sort), ((64, 2), 0, "float64", ops.argsort), ((1, 129), 1, "int8", ops.argsort)],
)
def test_long_rows_are_sorted_in_lanes(shape, axis, dtype, function):
    x = awkward(*shape, dtype=dtype)
    result = cn.build(cn.auto_schedule(module_for(lambda x: function(x, axis), [x], False)))(x)
    if function is ops.sort:
        assert_taken(result, x, order_of(x, axis), axis)
    else:
        assert_array_equal(result, order_of(x, axis))


@pytest.mark.parametrize(("shape", "axis"), [((2, 0), 1), ((0, 70), 1), ((2, 1), -1), ((3, 2), None), ((), None)])
def test_few_elements(shape, axis):
    x = awkward(*shape)
    results = cn.interpret(module_for(lambda x: both(x, axis), [x], False))(x)
    assert_sorted(results, x.ravel() if axis is None else x)


def test_a_row_with_no_room_for_its_zeros_takes_wider_keys():
    def key_type(length):
        return cn.lower("f", [x := cn.placeholder((length,)), ops.sort(x)]).functions[0].temp_buffers[0].dtype

    room = sort_keys.room_for_zeros(DType.float32)
    assert [str(key_type(length)) for length in (room, room + 1)] == ["int32", "int64"]
    edge = cn.placeholder((4,))
    keys = cn.compute((4,), lambda i: sort_keys.reversible_key(edge[i], cn.where(i < 2, 0, room - 1)))
    assert (np.diff(cn.interpret(cn.lower("f", [edge, keys]))(np.float32([-1e-45, 0, -0.0, 1e-45]))) > 0).all()


@pytest.mark.parametrize(("k", "axis", "largest", "dtype"), [(1, 0, True, "uint32"), (8, 1, False, "float32")])
def test_one_kernel_selects_from_any_length(k, axis, largest, dtype):
    kernel = cn.build(module_for(lambda x: [*ops.topk(x, k, axis, largest)], [awkward(2, 2, dtype=dtype)], True))
    for length in (k, k + 1, 16, 17, 255, 256, 257, 1025, 5000):
        x = awkward(*np.roll((length, 3), axis), dtype=dtype)
        for each in (x, np.sort(x, axis), np.zeros_like(x)):
            assert_top(kernel(each), each, k, axis, largest)
    with raises(cn.ArgumentError, f"k is {k}"):
        kernel(awkward(k - 1, k - 1, dtype=dtype))


@pytest.mark.parametrize(("length", "k"), [(3001, 50), (40, 11), (9, 9), (9, 0), (1, 1)])
def test_topk_under_jit(length, k):
    x = awkward(length, 6)[::-1, ::2].T
    assert_top(cn.jit(ops.topk)(x, k), x, k)


@pytest.mark.parametrize(
    ("function", "lengths"),
    [
        (lambda x: [ops.sort(x), x.argsort()], (17, 20, 31)),
        (ops.sort, (65, 100, 127)),
        (lambda x: ops.topk(x, 3), (400, 500, 511)),
        (lambda x: ops.attention(x.T, x.T, x.T, is_causal=True), (600, 700, 1000)),
    ],
)
def test_jit_can_share_a_kernel_among_near_lengths(function, lengths):
    calls = [Call(function, (np.zeros((2, length), "f"),), {}) for length in lengths]
    general = calls[0].trace((), {(0, 1): cn.Var("n")})
    assert all(bindings(general, call.trace((), {}), call.leaves) is not None for call in calls)


def test_k_may_be_known_only_at_the_call():
    k, X, x = cn.Var("k"), cn.placeholder((2, 9)), awkward(2, 9)
    kernel = cn.build(cn.lower("f", [X, k, *ops.topk(X, k)]))
    for count in (0, 4, 9):
        assert_top(kernel(x, count), x, count)


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: ops.sort(x, 2), "axis=2"),
        (lambda x: ops.sort(x, kind="fast"), "kind must be"),
        (lambda x: x.argsort(kind="stable", stable=True), "not both"),
        (lambda x: ops.argsort([3, 1]), "expected a tensor"),
        (lambda x: ops.topk(x, 5), "k is 5, but must be from 0"),
        (lambda x: ops.topk(x, -1), "k is -1"),
        (lambda x: ops.topk(x, 1.0), "Python int"),
        (np.sort, "cn.ops.sort"),
    ],
)
def test_refusals(function, phrase):
    assert phrase in refusal(function, (3, 4))
