"""Runs a function of tensors with constant and with symbolic sizes, and compares it with a reference."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import cinnpy as cn

_TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def normal(*shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def arrays_for(specs):
    """A tuple stands for random numbers of that shape."""
    return [normal(*spec, seed=k) if isinstance(spec, tuple) else np.asarray(spec) for k, spec in enumerate(specs)]


def module_for(function, arrays, symbolic):
    """Extents other than 1 are symbols if `symbolic`, each of its own."""
    inputs = [
        cn.placeholder([cn.Var("n") if symbolic and size != 1 else size for size in array.shape], array.dtype)
        for array in arrays
    ]
    outputs = function(*inputs)
    return cn.lower("f", [*inputs, *(outputs if isinstance(outputs, list) else [outputs])])


def compare(function, reference, *specs, symbolic=True):
    """The constant program runs under the automatic schedule, and the symbolic one as it was lowered."""
    arrays = arrays_for(specs)
    with np.errstate(all="ignore"):
        expected = reference(*arrays)
    programs = [cn.auto_schedule(module_for(function, arrays, False))]
    for program in programs + ([module_for(function, arrays, True)] if symbolic else []):
        results = cn.build(program)(*arrays)
        pairs = zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
        for result, due in pairs:
            assert_same(result, np.asarray(due))


def assert_same(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if tolerance := _TOLERANCES.get(expected.dtype.name):
        assert_allclose(result.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance)
    else:
        assert_array_equal(result, expected)


def refusal(function, *specs):
    """What the DefinitionError says."""
    try:
        module_for(function, arrays_for(specs), False)
    except cn.DefinitionError as error:
        return str(error)
    raise AssertionError("it was not refused")
