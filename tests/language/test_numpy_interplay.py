"""Code that was written for NumPy either means the same on tensors, or is told what to write instead."""

import functools
import importlib
import math
import operator
import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal, overrides
from support.checks import numbers, raises

import cinnpy as cn
from cinnpy import ops
from cinnpy.language.numpy_functions import TAKE_TENSORS

X = numbers(3, 4)


@pytest.fixture
def built(monkeypatch):
    """Has `jit` interpret its programs, which is quicker for tiny ones, and lists them."""
    modules = []

    def build(module):
        modules.append(module)
        return cn.interpret(module)

    jit = importlib.import_module("cinnpy.jit")
    monkeypatch.setattr(jit, "auto_schedule", lambda module, sizes: module)
    monkeypatch.setattr(jit, "build", build)
    return modules


def assert_advises(error, name):
    assert f"np.{name} cannot take" in str(error)
    for path in re.findall(r"\bcn\.([\w.]*\w)", str(error)):
        operator.attrgetter(path)(cn)


def test_every_numpy_function_names_itself_and_a_replacement_that_exists():
    tensor, refused = cn.placeholder((3, 3)), set()
    for function in overrides.get_overridable_numpy_array_functions():
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if name not in TAKE_TENSORS:
            with pytest.raises(cn.DefinitionError) as caught:
                tensor.__array_function__(function, (), (tensor,), {})
            assert_advises(caught.value, name)
            refused.add(name)
    assert len(refused) > 200


def test_every_ufunc_is_an_operator_or_is_refused_by_name():
    tensor, accepted = cn.placeholder((3, 3), "int32"), 0
    for ufunc in {value for value in vars(np).values() if isinstance(value, np.ufunc)}:
        for operand in (tensor, tensor[0, 0]):
            try:
                accepted += isinstance(ufunc(*[operand] * ufunc.nin), type(operand))
            except cn.DefinitionError as error:
                assert_advises(error, ufunc.__name__)
    assert accepted == 2 * 18


@pytest.mark.parametrize(
    ("function", "phrases"),
    [
        (lambda x: np.where(x > 0, x, 0), ["np.where", "cn.where"]),
        (lambda x: np.where(x[0, 0] > 0, 1, 0), ["np.where", "cn.where"]),
        (lambda x: np.sum(x, axis=0), ["np.sum", "cn.ops.sum"]),
        (lambda x: np.concatenate([x, x]), ["np.concatenate", "cn.ops.concatenate"]),
        (lambda x: np.clip(x, 0, 1), ["np.clip", "cn.clamp"]),
        (lambda x: np.array_equal(x, x), ["np.array_equal", "cn.compute"]),
        (lambda x: np.linalg.norm(x), ["np.linalg.norm", "cn.compute"]),
        (lambda x: np.add.reduce(x), ["np.add.reduce", "cn.ops.sum"]),
        (lambda x: np.add(x, 1, out=x), ["np.add", "in place"]),
        (lambda x: np.greater(x, 1, dtype=bool), ["np.greater", "dtype="]),
        (lambda x: operator.iadd(np.zeros(4), x), ["np.add", "in place"]),
        (lambda x: np.asarray(x), ["np.asarray", "cn.ops"]),
        (lambda x: np.array([x, x]), ["np.asarray", "cn.ops"]),
        (lambda x: np.zeros(3, like=x), ["np.zeros", "cn.compute"]),
    ],
)
def test_the_advice(function, phrases):
    with pytest.raises(cn.DefinitionError, match=".*".join(map(re.escape, phrases))):
        cn.jit(function)(X)


def test_numpy_functions_that_only_rearrange_axes_work(built):
    def function(x):
        parts = [part for split in (np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit) for part in split(x, 2)]
        moved = [np.transpose(x), np.swapaxes(x, 0, 2), np.moveaxis(x, 0, 2), np.rollaxis(x, 2), np.flip(x, 1)]
        return [*parts, *moved, np.squeeze(x[:1]) * (np.size(x) + np.ndim(x) + np.shape(x)[1])]

    x = numbers(2, 4, 2)
    for result, expected in zip(cn.jit(function)(x), function(x), strict=True):
        assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift"]
)
def test_an_in_place_operator_on_an_argument_warns(built, name):
    in_place, x = getattr(operator, f"i{name}"), np.int32([[1, 2], [4, 1]])
    for view in (lambda p: p, lambda p: p.T[::-1].reshape(2, 2)):
        with pytest.warns(UserWarning, match="does not change the caller's array p") as seen:
            result = cn.jit(lambda p, g, view=view: in_place(view(p), g))(x, x)
        assert seen[0].filename == __file__
        assert_array_equal(result, getattr(operator, f"__{name}__")(view(x), x))
    with warnings.catch_warnings(action="error"):
        cn.jit(lambda p: in_place((p * 1)[::-1], p)).lower(x)
        in_place(*[cn.placeholder((2, 2), "int32")] * 2)


SUBSCRIPTS = {
    "x[i]": (lambda x, i: x[i], range(-3, 3)),
    "x[-1, i]": (lambda x, i: x[-1, i], range(-4, 4)),
    "x[i, i]": (lambda x, i: x[i, i] + x, range(-3, 3)),
    "x[..., i]": (lambda x, i: x[..., i], range(-4, 4)),
    "x[i][i]": (lambda x, i: x[i][i], range(-3, 3)),
    "take": (lambda x, i: x.take(i, 1), range(-4, 4)),
}
OTHER_USES = {
    "x[i:]": (lambda x, i: x[i:], [1, -2, 0, -1, 9, -9]),
    "x[:, :i]": (lambda x, i: x[:, :i], [-1, 2, 0, 9, -3]),
    "x[i::-1]": (lambda x, i: x[i::-1], [-2, 1, 5]),
    "step": (lambda x, i: x[:, ::i], [2, -1, 3]),
    "axis": (lambda x, i: x.sum(i) + x.argmax(i).sum().astype("float32"), [0, 1, -1]),
    "swapaxes": (lambda x, i: x.swapaxes(i, 0), [1, 0, -1]),
    "reshape": (lambda x, i: x.reshape(i, 2), [6, -1]),
    "reshape with -1": (lambda x, i: x.reshape(i, -1), [6, 2]),
    "keepdims": (lambda x, i: x.sum(0, keepdims=i), [0, 1]),
    "range": (lambda x, i: sum((x * k for k in range(i)), x * 1), [2, 3, 0]),
    "if": (lambda x, i: x + 1 if i > 1 else x * 2, [1, 2, 0]),
    "list": (lambda x, i: x * [5, 6, 7][i], [0, -1, 1]),
    "repeat": (lambda x, i: x.reshape((1,) * i + (-1,)), [0, 2]),
    "dict": (lambda x, i: x * {2: 5}.get(i, 1), [1, 2]),
    "math": (lambda x, i: x * math.sqrt(i), [4, 16]),
    "np.sqrt": (lambda x, i: x * float(np.sqrt(i)), [4, 16]),
}


@pytest.mark.parametrize("name", SUBSCRIPTS | OTHER_USES)
def test_a_numpy_integer_works_as_a_python_int_does(built, name):
    function, values = (SUBSCRIPTS | OTHER_USES)[name]
    jitted = cn.jit(function)
    for kind in (np.int64, np.int8, np.uint32, np.uint64):
        for value in (x for x in values if np.iinfo(kind).min <= x):
            for x in (X, -X):
                assert_array_equal(jitted(x, kind(value)), function(x, value), strict=True)
            captured = cn.jit(functools.partial(function, i=kind(value)))
            assert_array_equal(captured(X), function(X, value), strict=True)


@pytest.mark.parametrize("name", SUBSCRIPTS)
def test_an_index_is_an_argument_of_the_kernel_and_is_checked(name, built):
    function, values = SUBSCRIPTS[name]
    jitted = cn.jit(function)
    for value in values:
        jitted(X, np.int64(value))
    assert len(built) == 2  # one for each sign
    for bad in (np.int64(values.start - 1), np.int64(values.stop), np.int64(-(2**63)), np.uint64(2**64 - 1)):
        with pytest.raises(cn.ArgumentError):
            jitted(X, bad)


def test_compiled_kernels_take_an_index_at_every_shape():
    jitted = cn.jit(lambda x, i: (x[i, -1], x[i], x[i:]))
    for rows, i in [(3, np.int64(1)), (4, np.int64(-2)), (5, np.int64(-2)), (6, np.int64(5)), (6, np.uint8(2))]:
        x = numbers(rows, 2)
        for result, expected in zip(jitted(x, i), (x[i, -1], x[i], x[i:]), strict=True):
            assert_array_equal(result, expected)


def test_a_scalar_that_python_reads_keeps_its_type_and_is_never_stale(built):
    def function(x, flag, a, b):
        return x * a if flag else x * (int(a) if b < 0.5 else a + b)

    jitted = cn.jit(function)
    for flag, a, b in [(True, 2.5, 0), (True, 3.5, 1), (False, 2.5, 0), (False, 3.5, 0), (False, 3.5, 1), (True, 1, 0)]:
        for b_type in (np.float32, float):
            args = X, np.bool_(flag), np.float64(a), b_type(b)
            assert_array_equal(jitted(*args), function(*args), strict=True)


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x, k: ops.pad(x, k), 2),
        (lambda x, k: ops.pad(x, 1, "edge", constant_values=k), 0),
        (lambda x, k: ops.split(x, k, 1)[1], 2),
        (lambda x, k: ops.split(x, [k], 1)[1], -1),
        (lambda x, k: ops.broadcast_to(x, (k, 3, 4)), 2),
        (lambda x, k: ops.expand_dims(x, k), -1),
        (lambda x, k: ops.stack([x, x], k), 1),
        (lambda x, k: ops.concatenate([x, x], k), 1),
        (lambda x, k: ops.softmax(x, k), 0),
        (lambda x, k: ops.var(x, 1, ddof=k), 1),
        (lambda x, k: ops.layer_norm(x, k), 4),
        (lambda x, k: ops.layer_norm(x, (4,), eps=k), 0.5),
        (lambda x, k: ops.max_pool2d(x[None], k), 2),
        (lambda x, k: ops.avg_pool2d(x[None], 2, k, k), 1),
        (lambda x, k: ops.conv2d(x[None, None], x[None, None], None, k, k, k, k), 1),
        (lambda x, k: ops.dropout(x, k, seed=1), 0.5),
        (lambda x, k: ops.attention(x, x, x, scale=k), 0.5),
        (lambda x, k: ops.attention(x, x, x, dropout_p=k, seed=1), 0.5),
        (lambda x, k: ops.attention(x, x, x, is_causal=k), True),
        (lambda x, k: cn.cumsum(x, k), 1),
        (lambda x, k: x * cn.const(k, "float32"), 3),
        (lambda x, k: cn.compute((k,), lambda i: x[0, i]), 3),
        (lambda x, k: cn.compute((1 - k,), lambda i: x[0, i]), -2),
        (lambda x, k: k, 3),
    ],
)
def test_operators_take_numpy_scalars_for_their_options(built, function, value):
    expected = cn.jit(function)(X, value)
    for kind in {int: [np.int64, np.int16], float: [np.float32], bool: [np.bool_]}[type(value)]:
        assert_array_equal(cn.jit(function)(X, kind(value)), expected)
        assert_array_equal(cn.jit(functools.partial(function, k=kind(value)))(X), expected)


@pytest.mark.parametrize("size", [2**40, 2**41, 2**63 + 5, 2**70])
def test_an_error_about_a_huge_axis_gives_its_length(size):
    x = cn.placeholder((1,))
    for define in (cn.placeholder, x.reshape, functools.partial(ops.broadcast_to, x), functools.partial(ops.pad, x)):
        with raises(cn.DefinitionError, str(size)):
            define(size)
