"""Generated arguments and wider references for the maths functions. benchmarks/accuracy.py uses them too."""

import ctypes
import ctypes.util

import numpy as np
import scipy.special

import cinnpy as cn
from support.elementwise import ulp_error

UNARY = "exp exp2 expm1 log log2 log10 log1p sinh cosh tanh sigmoid sin cos tan arcsin arccos arctan erf erfc lgamma"
BINARY = ["arctan2", "power"]
FUNCTIONS = [*UNARY.split(), *BINARY]
SCALES = (0.05, 0.6, 1.1, 2.2, 4.5, 11, 30, 110, 760, 1100)


def build(name, dtype, cpu=None):
    """A vectorized kernel for one function, on arrays of any length."""
    n = cn.Var("n")
    inputs = [cn.placeholder((n,), dtype) for _ in range(1 if name in UNARY.split() else 2)]
    output = cn.compute((n,), lambda i: getattr(cn, name)(*[x[i] for x in inputs]))
    schedule = cn.Schedule(cn.lower(name, [*inputs, output], cn.Target("cpu", cpu)))
    schedule.vectorize(schedule.get_loops(output)[0], 8)
    return cn.build(schedule)


def any_floats(dtype, count, rng):
    """Random bit patterns, with quiet NaNs: libm treats a signalling one differently."""
    values = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    return np.where(np.isnan(values), np.nan, values)


def nudged(x, rng):
    """Each value moved by up to 3 ULP."""
    return (x.view(f"i{x.itemsize}") + rng.integers(-3, 4, len(x), f"i{x.itemsize}")).view(x.dtype)


def arguments(name, dtype, count, rng):
    """The operands, with `count` from each of several distributions."""
    info, signs = np.finfo(dtype), rng.choice([-1, 1], count)
    # Where a routine has a zero, changes its formula, overflows or underflows.
    limits = np.abs(np.log(np.array([info.max, info.tiny, info.smallest_subnormal], np.float64)))
    landmarks = [0.5, 1, 2, 4, 0.5**0.5, 2**0.5, np.log(2) / 2, *limits, limits[0] + np.log(2), *np.sqrt(limits)]
    parts = [
        any_floats(dtype, count, rng),
        *[rng.uniform(-scale, scale, count) for scale in SCALES],
        signs * 2 ** rng.uniform(-30, 45, count),
        signs * info.tiny * 2 ** rng.uniform(-info.nmant, 3, count),
        rng.choice(landmarks, count) * signs * (1 + rng.normal(size=count) * 2 ** rng.uniform(-info.nmant, -2, count)),
        nudged((np.ceil(2 ** rng.uniform(0, 42, count)) * signs * np.pi / 4).astype(dtype), rng),
    ]
    x = np.concatenate([part.astype(dtype) for part in parts])
    if name == "arctan2":
        return [x, np.where(rng.random(len(x)) < 0.5, rng.permutation(x), x * rng.normal(size=len(x))).astype(dtype)]
    if name == "power":
        # Exponents that spread the results over the whole range, and a little beyond. Some are whole, and some small.
        y = rng.uniform(info.minexp - info.nmant - 5, info.maxexp + 2, len(x)) / np.log2(np.abs(x))
        y = np.where(rng.random(len(x)) < 0.2, rng.normal(0, 3, len(x)), y).astype(dtype)
        is_whole = rng.random(len(x)) < 0.25
        return [np.where(is_whole | (rng.random(len(x)) < 0.05), x, np.abs(x)), np.where(is_whole, np.rint(y), y)]
    return [x]


class _LongDouble(ctypes.c_longdouble):
    """ctypes rounds a result to a Python float, unless its type is a subclass."""


def _from_libm(name, x):
    function = ctypes.CFUNCTYPE(_LongDouble, ctypes.c_longdouble)((name, ctypes.CDLL(ctypes.util.find_library("m"))))
    return np.frombuffer(b"".join(map(bytes, map(function, x.tolist()))), np.longdouble)


def reference(name, arrays):
    """The function in float64 for float32 operands, and in long double for float64 ones."""
    is_single = arrays[0].dtype == np.float32
    wide = [x.astype(np.float64 if is_single else np.longdouble) for x in arrays]
    if name == "sigmoid":
        return 1 / (1 + np.exp(-wide[0]))
    if name in ("erf", "erfc") and is_single:
        return getattr(scipy.special, name)(*wide)
    if name == "lgamma" and is_single:
        return np.where(np.isinf(*wide), np.inf, scipy.special.gammaln(*wide))
    return _from_libm(f"{name}l", *arrays) if name in ("erf", "erfc", "lgamma") else getattr(np, name)(*wide)


def errors(name, kernel, arrays):
    """In ULP. A negative argument of lgamma goes to libm, so only a wrong NaN, infinity or sign counts there."""
    error = ulp_error(kernel(*arrays), reference(name, arrays))
    return np.where((arrays[0] < 0) & (error < np.inf), 0, error) if name == "lgamma" else error
