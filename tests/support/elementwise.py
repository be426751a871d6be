"""Runs many elementwise formulas as one kernel, on each back end, and compares floats by their bits or in ULP."""

import ml_dtypes
import numpy as np

import cinnpy as cn
from support.cuda import DEVICES, build_on

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
TYPES = ["bool", *INTEGERS, *FLOATS]
BACK_ENDS = ["interpreter", "scalar", "vector", *DEVICES]


def run(formulas, arrays, back_end):
    """Each of `formulas`, a function of one element of each array, over the whole arrays."""
    count, is_cuda = len(arrays[0]), back_end in ("emulated", "gpu")
    inputs = [cn.placeholder((count,), array.dtype, name=f"x{k}") for k, array in enumerate(arrays)]
    outputs = [
        cn.compute((count,), lambda i, formula=formula: formula(*[x[i] for x in inputs]), name=f"y{k}")
        for k, formula in enumerate(formulas.values())
    ]
    schedule = cn.Schedule(cn.lower("formulas", inputs + outputs, target="cuda" if is_cuda else "cpu"))
    for output in outputs:
        (loop,) = schedule.get_loops(output)
        if back_end == "vector":
            schedule.vectorize(loop, 8)
        elif is_cuda:
            schedule.bind(loop, "blockIdx.x")
    if is_cuda:
        kernel = build_on(back_end, schedule)
    else:
        kernel = (cn.interpret if back_end == "interpreter" else cn.build)(schedule)
    results = kernel(*arrays)
    return dict(zip(formulas, results if len(outputs) > 1 else [results], strict=True))


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def edge_values(name):
    if name == "bool":
        return np.array([False, True])
    if name in INTEGERS:
        info = np.iinfo(name)
        small = np.array([0, 1, -1, 2, -2, 3, 7, -7, info.bits - 1, info.bits, info.bits + 1]).astype(name)
        return np.append(small, np.array([info.min, info.min + 1, info.max], name))
    info = ml_dtypes.finfo(numpy_type(name))
    sizes = np.array([0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 2, 2.5, 3, info.max, np.inf], np.float64)
    return np.concatenate([sizes, -sizes, [np.nan]]).astype(numpy_type(name))


def random_values(name, count, rng):
    """Half are of any bit pattern, and half of an everyday size."""
    if name == "bool":
        return rng.random(count) < 0.5
    dtype = numpy_type(name)
    values = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype).copy()
    everyday = rng.normal(0, 4, count // 2)
    values[: count // 2] = (everyday if name in FLOATS else everyday.astype(np.int64)).astype(dtype)
    if name in FLOATS:
        with np.errstate(invalid="ignore"):
            values[values != values] = np.nan  # libm treats a signalling NaN differently
    return values


def same_bits(got, wanted):
    unsigned = f"u{wanted.itemsize}"
    with np.errstate(invalid="ignore"):
        return (got.view(unsigned) == wanted.view(unsigned)) | ((got != got) & (wanted != wanted))


def ulp_error(got, exact):
    """The distance from `exact`, which is of a wider type. A wrong NaN, infinity or sign counts as infinite."""
    info = ml_dtypes.finfo(got.dtype)
    with np.errstate(all="ignore"):
        nearest, wide = exact.astype(got.dtype).astype(exact.dtype), got.astype(exact.dtype)
        exponent = np.frexp(np.maximum(np.abs(exact), float(info.tiny)))[1]
        error = np.abs(np.ldexp(wide - exact, info.nmant + 1 - exponent)).astype(np.float64)
    is_finite = np.isfinite(nearest) & np.isfinite(wide) & (np.signbit(nearest) == np.signbit(wide))
    return np.where(
        is_finite, error, np.where((wide == nearest) & (wide != 0) | np.isnan(wide) & np.isnan(exact), 0, np.inf)
    )


def assert_all(holds, name, got, wanted, arrays):
    wrong = np.flatnonzero(~holds)[:5]
    assert not len(wrong), f"{name} of {[x[wrong] for x in arrays]} gave {got[wrong]}, not {wanted[wrong]}"
