"""The CPU's maths routines on generated arguments, with and without FMA hardware."""

import functools
import platform

import numpy as np
import pytest
from support.elementwise import assert_all, edge_values, same_bits
from support.maths import BINARY, FUNCTIONS, any_floats, arguments, build, errors, nudged

from cinnpy.ir.expr import Op, Var
from cinnpy.ir.expr.dtypes import DType
from cinnpy.ir.expr.expansion import ExpandedTerm, instruction_count
from cinnpy.ir.expr.operators import OPERATORS
from cinnpy.ir.expr.walk import postorder

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.parametrize("dtype", ["float32", "float64"]),
]
CPUS = [None, "nehalem"] if platform.machine() == "x86_64" else [None]
DIVISIONS = ["fmod", "remainder", "floor_divide"]
kernel = functools.cache(build)


def with_edges(arrays):
    edges = edge_values(arrays[0].dtype.name)
    return [np.append(x, grid) for x, grid in zip(arrays, np.meshgrid(*[edges] * len(arrays)), strict=True)]


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_4_ulp(name, dtype, cpu):
    arrays = with_edges(arguments(name, dtype, 4000 if name in BINARY else 2000, np.random.default_rng(1)))
    error = errors(name, kernel(name, dtype, cpu), arrays)
    assert error.max() <= 4, f"{error.max()} ULP at {[x[error.argmax()] for x in arrays]}"


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("name", DIVISIONS)
def test_divisions_give_the_bits_that_numpy_does(name, dtype, cpu):
    rng, count, info = np.random.default_rng(2), 20_000, np.finfo(dtype)
    divisors = [any_floats(dtype, count, rng), rng.normal(0, 3, count), rng.integers(-9, 10, count)]
    b = np.tile(np.concatenate([*divisors, rng.normal(0, 1, count) * info.tiny]).astype(dtype), 3)
    quotients = rng.choice([-1, 1], len(b)) * 2 ** rng.uniform(-4, info.nmant + 6, len(b))
    # Near a multiple of the divisor, the rounded quotient can be on the wrong side of a whole number.
    choices = [nudged((np.rint(quotients) * b).astype(dtype), rng), quotients * b, any_floats(dtype, len(b), rng)]
    arrays = with_edges([np.choose(rng.choice([0, 0, 0, 1, 1, 2], len(b)), choices).astype(dtype), b])
    got, wanted = kernel(name, dtype, cpu)(*arrays), getattr(np, name)(*arrays)
    assert_all(same_bits(got, wanted), name, got, wanted, arrays)


def test_whole_results_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(a, b, a**b) for a in range(-100, 101) for b in range(54) if abs(a**b) < limit]
    base, exponent, wanted = np.array(cases, dtype).T.copy()
    got = kernel("power", dtype, None)(base, exponent)
    assert_all(got == wanted, "power", got, wanted, [base, exponent])
    digits = np.arange(11 if dtype == "float32" else 23)
    assert (kernel("log10", dtype, None)(np.array([10 ** int(k) for k in digits], dtype)) == digits).all()


def test_results_stay_in_the_range_of_the_function(dtype):
    peaks = np.geomspace(1e-12, 1e-2, 5000) * [[-1], [1]] + np.arange(5)[:, None, None] * np.pi / 2
    x = np.append(peaks, np.linspace(-30, 30, 100_001)).astype(dtype)
    ranges = {"sin": (-1, 1), "cos": (-1, 1), "erf": (-1, 1), "erfc": (0, 2), "cosh": (1, np.inf)}
    for name, (low, high) in ranges.items():
        got = kernel(name, dtype, None)(x)
        assert low <= got.min() <= got.max() <= high, name


@pytest.mark.parametrize("name", FUNCTIONS + DIVISIONS)
def test_no_function_calls_libm_on_its_common_path(name, dtype):
    assert 10 < instruction_count(name, DType[dtype]) < 120


@pytest.mark.parametrize("name", [name for name, row in OPERATORS.items() if row.libm])
def test_the_gpu_keeps_its_own_functions(name, dtype):
    first, *rest = [ExpandedTerm(Var(f"x{k}", DType[dtype]), prefers_libm=True) for k in range(OPERATORS[name].arity)]
    assert [node.name for node in postorder([first.apply(name, *rest).node]) if isinstance(node, Op)] == [name]


def test_instruction_counts(dtype):
    division = 8 if dtype == "float32" else 10
    counts = {name: instruction_count(name, DType[dtype]) for name in OPERATORS}
    assert (counts["add"], counts["relu"], counts["divide"], counts["rsqrt"]) == (1, 2, division, 2 * division)
    assert instruction_count("exp", DType.int32) == instruction_count("exp", DType.float32)
