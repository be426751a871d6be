"""Every operator on every type, on each back end, against NumPy and the C library."""

import ctypes
import functools
import inspect
import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from support.elementwise import (
    BACK_ENDS,
    FLOATS,
    INTEGERS,
    TYPES,
    assert_all,
    edge_values,
    numpy_type,
    random_values,
    run,
    same_bits,
    ulp_error,
)

import cinnpy as cn
from cinnpy.language import functions

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def whole(function):
    """On Python's unbounded integers, wrapped afterwards."""

    def reference(*arrays):
        exact = [function(*map(int, row)) % 2**64 for row in zip(*arrays, strict=True)]
        return np.array(exact, np.uint64).astype(arrays[0].dtype)

    return reference


def integer_power(a, b):
    return pow(a, abs(b), 2**64) if b >= 0 or abs(a) == 1 else 0


def extreme(pick):
    def reference(a, b):
        zeros = (a == 0) & (b == 0)
        return np.where(zeros, 0 * pick(np.copysign(1, a), np.copysign(1, b)), pick(a, b))

    return reference


def nearest(exact, dtype):
    """The float of `dtype` nearest to a Fraction, as a Python float."""
    from ml_dtypes import finfo

    info = finfo(dtype)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = abs(round(exact / step) * step)
    return (float(size) if size <= float(info.max) else math.inf) * (-1 if exact < 0 else 1)


def fma(a, b, c):
    result = np.where(np.isfinite(a) & np.isfinite(b) & ~np.isfinite(c), c, a * b + c)
    for k in np.flatnonzero(np.isfinite(a) & np.isfinite(b) & np.isfinite(c) & (a != 0) & (b != 0)):
        result[k] = nearest(Fraction(float(a[k])) * Fraction(float(b[k])) + Fraction(float(c[k])), a.dtype)
    return result


def in_long_double(name):
    """The C library's function in its widest type, rounded to float64."""
    function = ctypes.CFUNCTYPE(ctypes.c_longdouble, ctypes.c_longdouble)((f"{name}l", ctypes.CDLL(None)))
    return lambda x: np.array([function(each) for each in x.astype(np.float64).tolist()])


def with_numpy(names):
    return {name: getattr(np, name) for name in names.split()}


ON_ALL = {
    **{name: getattr(operator, name) for name in ("add", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    **with_numpy("abs minimum maximum floor ceil trunc isnan isinf isfinite"),
    **with_numpy("logical_and logical_or logical_xor logical_not"),
    "signbit": lambda x: np.signbit(x) & ~np.isnan(x),
    "clamp": lambda x, low, high: np.where(np.isnan(x), x, np.fmin(np.fmax(x, low), high)),
}
ON_NUMBERS = {
    **ON_ALL,
    **with_numpy("negative sign square floor_divide remainder fmod"),
    "sub": operator.sub,
    "round": lambda x: np.round(x),
    "relu": lambda x: np.maximum(x, 0) + x.dtype.type(0),
    "threshold": lambda x, limit, value: np.where(x <= limit, value, x),
}
ON_BITS = with_numpy("bitwise_and bitwise_or bitwise_xor invert")
ON_INTEGERS = {
    **ON_NUMBERS,
    **ON_BITS,
    **with_numpy("left_shift right_shift"),
    "truediv": lambda a, b: a.astype(np.float32) / b.astype(np.float32),
    "trunc_divide": whole(lambda a, b: math.trunc(Fraction(a, b)) if b else 0),
    "power": whole(integer_power),
}
ON_FLOATS = {
    **ON_NUMBERS,
    **with_numpy("sqrt reciprocal"),
    "truediv": operator.truediv,
    "minimum": extreme(np.minimum),
    "maximum": extreme(np.maximum),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "frac": lambda x: x - np.trunc(x),
    "trunc_divide": lambda a, b: np.trunc(a / b),
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "fma": fma,
}
ROUNDED = {
    **with_numpy("exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh power"),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    **{name: in_long_double(name) for name in ("erf", "erfc", "lgamma")},
}
# NVIDIA's bounds for float32, where they reach ours of 4 ULP. They count from the rounded result, hence the half.
CUDA_ULP = {"tan": 4.5, "power": 4.5, "erfc": 4.5, "lgamma": 6.5}


def exact_references(dtype):
    return ON_FLOATS if dtype in FLOATS else ON_INTEGERS if dtype in INTEGERS else ON_ALL | ON_BITS


def function(name):
    return getattr(cn, name) if name in functions.__all__ else getattr(operator, name)


def arity(name):
    return inspect.unwrap(function(name)).__code__.co_argcount if name in functions.__all__ else 2


@functools.cache
def operands(dtype):
    """Every pair of edge values, then random ones. The length is odd, so vector loops have a tail."""
    rng, edges = np.random.default_rng(4), edge_values(dtype)
    grids = [np.repeat(edges, len(edges)), np.tile(edges, len(edges)), rng.choice(edges, len(edges) ** 2)]
    return [np.concatenate([grid, random_values(dtype, 301 + len(grid) % 2, rng)]) for grid in grids]


@functools.cache
def results(dtype, back_end):
    names = [*exact_references(dtype), *(ROUNDED if dtype in FLOATS else ())]
    formulas = {name: lambda *xs, name=name: function(name)(*xs[: arity(name)]) for name in names}
    return run(formulas, operands(dtype), back_end)


def test_every_function_has_a_reference():
    assert set(functions.__all__) <= {*ON_INTEGERS, *ON_FLOATS, *ROUNDED}


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("dtype", TYPES)
def test_exact_operators(dtype, back_end):
    is_half = dtype.endswith("float16")
    for name, reference in exact_references(dtype).items():
        arrays, got = operands(dtype)[: arity(name)], results(dtype, back_end)[name]
        wanted = reference(*[x.astype(np.float32) if is_half else x for x in arrays])
        wanted = wanted.astype(numpy_type(dtype)) if is_half and wanted.dtype != bool else wanted
        assert got.dtype == wanted.dtype, name
        # NumPy leaves it open which of two zeros fmin and fmax give.
        assert_all(same_bits(got, wanted) | (name == "clamp") & (got == wanted), name, got, wanted, arrays)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_rounded_operators(dtype, back_end):
    for name, reference in ROUNDED.items():
        arrays, got = operands(dtype)[: arity(name)], results(dtype, back_end)[name]
        wanted = reference(*[x.astype(np.float64).astype(np.longdouble) for x in arrays])
        limit = CUDA_ULP.get(name, 4) if (back_end, dtype) == ("gpu", "float32") else 4
        close = ulp_error(got, wanted) <= (0.51 if dtype.endswith("float16") else limit)
        if (back_end, name) == ("gpu", "lgamma") and dtype != "float64":
            # NVIDIA gives no bound among the zeros of lgamma, where terms as large as 16 cancel.
            among_zeros = (arrays[0] > -10.001) & (arrays[0] < -2.264)
            close |= among_zeros & (np.abs(got.astype(np.float64) - wanted) <= 6.5 * np.spacing(np.float32(16)))
        if dtype == "float64" and name in ("erfc", "lgamma"):  # where neither libm nor Python keeps to 4 ULP
            close |= np.isclose(got, wanted, rtol=1e-13, atol=1e-14 if name == "lgamma" else 1e-300)
            close |= (name == "lgamma") & (np.abs(arrays[0]) < 1e-307) & np.isclose(got, -np.log(np.abs(arrays[0])))
        assert_all(close, name, got, wanted, arrays)


@pytest.mark.parametrize("dtype", FLOATS)
def test_vectors_give_the_bits_that_scalars_do(dtype):
    for name in ROUNDED:
        scalar, vector = results(dtype, "scalar")[name], results(dtype, "vector")[name]
        assert_all(same_bits(vector, scalar), name, vector, scalar, operands(dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint64", "bfloat16", "float32", "float64"])
def test_literals_give_the_bits_that_data_does(dtype):
    arrays, compiled = operands(dtype), results(dtype, "scalar")
    rows = np.random.default_rng(5).choice(len(arrays[0]), 8, replace=False)

    def on_literals(row, name):
        value = 0
        for k in rows:
            literals = [cn.const(x[k].item(), dtype) for x in arrays[: arity(name)]]
            result = function(name)(*literals)
            value = cn.where(row == int(k), result, result if isinstance(value, int) else value)
        return value

    folded = run({name: functools.partial(on_literals, name=name) for name in compiled}, [rows], "scalar")
    for name, got in folded.items():
        assert_all(same_bits(got, compiled[name][rows]), name, got, compiled[name][rows], [x[rows] for x in arrays])


def near_ties(dtype):
    """Values that a second rounding would take to the wrong half or float32, and the limits of each integer type."""
    exact = [
        sign * (2**top + tie * 2 ** (top - digits) + nudge)
        for sign in (1, -1)
        for top in (14, 30, 52, 62)
        for digits in (8, 11, 24)[: 2 + (top > 24)]
        for tie in (1, 3)
        for nudge in (-1, 0, 1)
    ]
    exact += [
        sign * 2**bits + nudge for sign in (1, -1) for bits in (7, 8, 15, 16, 31, 32, 63, 64) for nudge in (-1, 0)
    ]
    if dtype not in FLOATS:
        return np.array([x % 2**64 for x in exact], np.uint64).astype(dtype)
    wide = np.array([float(x) for x in exact])
    return np.concatenate([wide, wide * 2.0**-52, wide * 2.0**-72, wide * 2.0**-183]).astype(numpy_type(dtype))


@functools.cache
def cast_inputs(dtype):
    return np.concatenate([edge_values(dtype), near_ties(dtype), random_values(dtype, 100, np.random.default_rng(6))])


@functools.cache
def cast_reference(source, target):
    def convert(x):
        if target == "bool":
            return x != 0
        if target in FLOATS:
            return nearest(Fraction(x), numpy_type(target)) if x and math.isfinite(x) else x
        low, high = np.iinfo(target).min, np.iinfo(target).max
        if source in FLOATS:
            return 0 if x != x else math.trunc(min(max(x, low), high))
        return (x - low) % (high - low + 1) + low

    return np.array([convert(x.item()) for x in cast_inputs(source)], numpy_type(target))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("source", TYPES)
def test_casts(source, back_end):
    formulas = {target: functools.partial(cn.cast, dtype=target) for target in TYPES}
    for target, got in run(formulas, [cast_inputs(source)], back_end).items():
        wanted = cast_reference(source, target)
        assert_all(same_bits(got, wanted), f"cast to {target}", got, wanted, [cast_inputs(source)])
