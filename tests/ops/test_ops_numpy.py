"""The operators that NumPy has, against NumPy's. Each case is one function, which is given `np` and then `cn.ops`."""

import itertools
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.checks import numbers, raises
from support.ops import compare, module_for, normal, refusal

import cinnpy as cn
from cinnpy import ops

INTS, BYTES = numbers(4, 5, dtype="int32"), numbers(4, 5, dtype="uint8", low=0, high=256)
CASES = {
    "arithmetic": (lambda m, a, b: (2 - a) * b / (abs(-b) + 1) ** 2, (3, 1, 5), (4, 1)),
    "integers": (lambda m, a, b: (a // b + a % 3) ^ (~a << 1), INTS, INTS[0]),
    "comparisons": (lambda m, a, b: [a == b, a != 0, a > 1, np.int32(2) >= a, (a <= b) | (a == a)], INTS, INTS[0]),
    "an element": (lambda m, a, s: (a - a[0, 1]) * s, (3, 4), ()),
    "empty": (lambda m, a: [-a, a.sum(0), a.max(1), a.T @ a, a.reshape(2, 0, 2)], (0, 4)),
    "slices": (lambda m, a: [a[1], a[-1, ::-1], a[..., None, 1:-1:2], a[:, -2], a[None, 9:], a[1, 2]], (3, 4, 5)),
    "transposes": (lambda m, a: [a.T, a.mT, a.transpose(1, -1, 0), m.swapaxes(a, 0, 1), m.transpose(a)], (2, 3, 4)),
    "reshapes": (lambda m, a: [a.ravel(), a.reshape(4, 6), a.reshape(-1, 4), m.reshape(a, (2, 1, 2, -1))], (2, 3, 4)),
    "heads": (lambda m, a: a.reshape(a.shape[0], -1, 2).reshape(-1, a.shape[1]), (3, 8)),
    "unit axes": (lambda m, a: [m.expand_dims(a, (0, -1)), a.squeeze(1), m.broadcast_to(a, (2, 3, 4))], (3, 1)),
    "one element": (lambda m, a: [a.reshape(1, 1), a.reshape(-1).reshape(()), a.sum(), a.argmax(), a[...]], ()),
    "concatenate": (
        lambda m, a, b: [m.concatenate([a, b, a[:, :0], a], -1), m.concatenate([a, b], None)],
        (3, 4),
        (3, 2),
    ),
    "stack": (lambda m, a, b: m.stack([a, b], -1), INTS, BYTES),
    "split": (lambda m, a: [*m.split(a, 3, 1), *m.split(a, [1, -1, 9])], (4, 6)),
    "pad": (lambda m, a: [m.pad(a, 2), m.pad(a, [(0, 1), (2, 3)], constant_values=[(1, 2), (3, 4)])], INTS),
    "pad modes": (lambda m, a: [m.pad(a, (7, 2), x) for x in ("edge", "wrap", "reflect", "symmetric")], (1, 3)),
    "take": (
        lambda m, a, k: [m.take(a, k), a.take(k, 1), a[k], a[:, 1, k], m.take(a, -1, 0)],
        (3, 4, 3),
        [[2, -1], [0, 0]],
    ),
    "sums": (
        lambda m, a: [a.sum(), a.sum((0, -1), keepdims=True), a.sum(()), m.prod(a, 1), a.sum(0, "float64")],
        (2, 3, 4),
    ),
    "integer sums": (lambda m, a: [a.sum(0), (a > 9).sum(), a.sum(1, "uint8"), a.mean(0), a.var()], BYTES),
    "statistics": (lambda m, a: [a.mean(), a.var(1, ddof=1), a.std((0, 2), keepdims=True)], (2, 3, 4)),
    "offset variance": (lambda m, a: a.var(), numbers(64) + 10_000),
    "extremes": (lambda m, a: [a.max(), a.min(0), a.argmax(), a.argmin(1), a.argmax(0, keepdims=True)], INTS - 9),
    "extremes of NaN": (lambda m, a: [a.max(), a.argmax(), a.argmin()], [1, np.nan, 5, np.nan]),
    "running totals": (
        lambda m, a, b: [m.cumprod(a), a.cumprod(1), a.cumsum(0), m.cumprod(b, -1), b.cumprod(0, "uint8")],
        np.float32([[2, -0.5, 0, 3], [1, np.inf, -0.0, 2], [np.nan, 1, 2, 3]]),
        BYTES,
    ),
    "running products of little": (lambda m, a, b: [a.cumprod(), a.cumprod(0), m.cumprod(b, 0)], (0, 3), ()),
    "any and all": (lambda m, a: [a.any(), a.all(0), m.any(a > 7, 1, keepdims=True)], INTS),
    "matmul": (lambda m, a, b: a @ b, (2, 1, 3, 4), (5, 4, 6)),
    "vectors": (lambda m, a, v: [a @ v, v @ a.mT, m.matmul(v, v)], (2, 3, 4), (4,)),
    "integer matmul": (lambda m, a: [a @ a.T, (a > 99) @ (a.T > 200)], BYTES),
    "einsum": (
        lambda m, a, b: [m.einsum(x, a, b) for x in ("ij,jk->ki", "Aj, jk", "ij,kl->il", "ij,jk->ijk")],
        (3, 4),
        (4, 5),
    ),
    "diagonals": (lambda m, a: [m.einsum(x, a) for x in ("ii", "ii->i", "ji", "ij->")], INTS[:, :4]),
    "einsum batches": (
        lambda m, a, b: [m.einsum("...ij,...jk", a, b), m.einsum("a...j,bjk->...", a, b)],
        (2, 1, 3, 4),
        (5, 4, 1),
    ),
    "einsum chain": (lambda m, a, b, c: m.einsum("ij,kl,jk,l->i", a, c, b, c[0]), (2, 3), (3, 4), (4, 5)),
}


@pytest.mark.parametrize("name", CASES)
def test_as_numpy(name):
    function, *specs = CASES[name]
    compare(partial(function, ops), partial(function, np), *specs)


def test_the_elementwise_functions_take_tensors():
    def ours(a, b):
        return [cn.exp(a), cn.maximum(0.5, a), cn.where(a > b, a, 0), cn.clamp(a, max=b), cn.cast(a * 9, "int8")]

    def theirs(a, b):
        return [np.exp(a), np.maximum(0.5, a), np.where(a > b, a, 0), np.minimum(a, b), (a * 9).astype("int8")]

    compare(ours, theirs, (3, 4), (4,))


@pytest.mark.parametrize("step", [None, 3, -1, -2])
def test_slices_are_clamped_to_any_length(step):
    bounds = [None, 0, 2, -1, -4, 10**20, -(10**20)]
    keys = [slice(start, stop, step) for start, stop in itertools.product(bounds, bounds)]
    symbolic = cn.interpret(module_for(lambda x: [x[key] for key in keys], [numbers(2)], True))
    for x in (np.arange(n, dtype="f") for n in (0, 1, 3, 7)):
        constant = cn.interpret(module_for(lambda x: [x[key] for key in keys], [x], False))
        for run in (symbolic, constant):
            assert [result.tolist() for result in run(x)] == [x[key].tolist() for key in keys]


def test_reshape_between_any_shapes():
    shapes = [(12,), (3, 4), (4, 3), (1, 12, 1), (2, 2, 3), (2, 1, 6), (3, 1, 2, 2)]
    for old in shapes:
        x = np.arange(12, dtype="f").reshape(old)
        for symbolic in (False, True):
            results = cn.interpret(module_for(lambda x: [x.reshape(new) for new in shapes], [x], symbolic))(x)
            assert [result.tolist() for result in results] == [x.reshape(new).tolist() for new in shapes]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_mean_of_many_halves(dtype):
    pytest.importorskip("ml_dtypes")
    halves = np.full(100_000, 0.5, dtype)
    assert [float(x) for x in cn.jit(lambda x: (x.mean(), (x * 4).mean(), x.var()))(halves)] == [0.5, 2, 0]


def test_the_mean_of_nothing_is_nan():
    assert np.isnan(
        cn.jit(lambda x: (x.mean(0), x.var(0), x.T.var(0, ddof=9).sum() / 0 + x.sum(0)))(normal(0, 2))
    ).all()


@pytest.mark.parametrize(
    ("function", "specs", "phrase"),
    [
        (lambda a, b: a + b, [(3, 4), (3,)], "(3, 4) and (3,) do not broadcast"),
        (lambda a, b: cn.where(a == b, 1, 0), [(3,), (4,)], "do not broadcast"),
        (lambda a, b: a @ b, [(3, 4), (3, 4)], "inner extents"),
        (lambda a: a @ 2, [(3,)], "expected a tensor, not int"),
        (lambda a: a @ a, [()], "no axes"),
        (lambda a: a[3], [(3, 4)], "index 3 is out of range"),
        (lambda a: a[:, :, :], [(3, 4)], "2 axes, but was given 3"),
        (lambda a: a[::0], [(3,)], "cannot be 0"),
        (lambda a: a[1.5:], [(3,)], "Python int"),
        (lambda a: a[..., ...], [(3,)], "only once"),
        (lambda a: a[a > 0], [(3,)], "cn.where"),
        (lambda a, k: a[k, k], [(3, 3), [0]], "one tensor"),
        (lambda a, k: a[0, :, k], [(3, 3, 3), [0]], "next to it"),
        (lambda a: cn.compute((3,), lambda i: a[i, :]), [(3, 3)], "not on indices"),
        (lambda a: cn.compute((3,), lambda i: a * i), [(3,)], "Index it"),
        (lambda a: a.reshape(5, -1), [(3, 4)], "do not fill"),
        (lambda a: a.reshape(-1, -1), [(3, 4)], "only one"),
        (lambda a: a.reshape(0, -1), [(0, 4)], "do not fill"),
        (lambda a: a.reshape(-3, -4), [(3, 4)], "negative"),
        (lambda a: a.transpose(0), [(3, 4)], "all 2 axes"),
        (lambda a: a.squeeze(0), [(3, 1)], "not 1"),
        (lambda a: ops.broadcast_to(a, (1, 4)), [(3, 4)], "does not broadcast"),
        (lambda a: ops.concatenate([a, a.T]), [(3, 4)], "must have shape"),
        (lambda a: ops.concatenate([]), [(3,)], "one or more"),
        (lambda a: ops.split(a, 2), [(3,)], "equal parts"),
        (lambda a: ops.pad(a, -1), [(3,)], "negative"),
        (lambda a: ops.pad(a, (1, 2, 3)), [(3,)], "pad_width"),
        (lambda a: ops.pad(a, 1, "edge"), [(0,)], "no edge"),
        (lambda a: ops.pad(a, 1, "mean"), [(3,)], "mode"),
        (lambda a: a.sum(2), [(3, 4)], "axis=2"),
        (lambda a: a.sum((0, -2)), [(3, 4)], "twice"),
        (lambda a: a.max(0), [(0, 4)], "empty"),
        (lambda a: a.argmax((0, 1)), [(3, 4)], "one int"),
        (lambda a: ops.einsum("ij->k", a), [(3, 4)], "k must be in an operand"),
        (lambda a: ops.einsum("i", a), [(3, 4)], "2 axes"),
        (lambda a: ops.einsum("ii", a), [(3, 4)], "differ"),
        (lambda a: ops.einsum("ij,jk", a), [(3, 4)], "2 operands"),
        (lambda a: ops.einsum("i1", a), [(3, 4)], "subscripts"),
        (lambda a: ops.einsum("...j->j", a), [(3, 4)], "`...`"),
    ],
)
def test_refusals(function, specs, phrase):
    assert phrase in refusal(function, *specs)


@pytest.mark.parametrize("name", [name for name in ops.__all__ if name not in ("gelu", "einsum")])
def test_an_array_in_place_of_a_tensor_is_refused(name):
    function = getattr(ops, name)
    required = function.__code__.co_argcount - len(function.__defaults__ or ())
    with pytest.raises(cn.DefinitionError, match="expected a"):
        function(*[normal(2, 2)] * required)


@pytest.mark.parametrize(
    ("function", "shapes", "phrase"),
    [
        (lambda a, b: a + b, [(3,), (4,)], "do not broadcast"),
        (lambda a, b: a + b, [(4,), (3,)], "do not broadcast"),
        (lambda a, b: a @ b, [(2, 3), (4, 2)], "inner extents"),
        (lambda a: a.reshape(2, -1), [(5,)], "do not fill"),
        (lambda a: a[-3], [(2, 2)], "out of range"),
        (lambda a: ops.split(a, 2), [(5,)], "equal parts"),
    ],
)
def test_symbolic_sizes_are_checked_at_the_call(function, shapes, phrase):
    arrays = [normal(*shape) for shape in shapes]
    with raises(cn.ArgumentError, phrase):
        cn.build(module_for(function, arrays, True))(*arrays)


def test_take_checks_its_indices():
    with raises(cn.ArgumentError, "out of range"):
        cn.jit(ops.take)(normal(3), np.array([3]))
    assert_array_equal(cn.jit(ops.take)(numbers(3), np.array([-3], "int8")), numbers(3)[:1])


def test_containers_tell_tensors_apart_by_identity():
    a, b, c = cn.placeholder((3,)), cn.placeholder((3,)), cn.placeholder((4,))
    assert [a, b, c].index(c) == 2 and a not in [b, c, None, "a"] and a != b and len({a, b, a}) == 2
    with raises(cn.DefinitionError, "cannot branch"):
        bool(a == 0)
