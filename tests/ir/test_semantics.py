"""The rules of docs/semantics.md that other compilers have broken, with operands as literals, indices and data."""

import numpy as np
import pytest
from support.elementwise import BACK_ENDS, assert_all, edge_values, run, same_bits, ulp_error

import cinnpy as cn
from cinnpy.language.random import philox

NAN, INF, INT_MIN, INT_MAX = np.nan, np.inf, -(2**31), 2**31 - 1

# The formula, the type of its operands, and rows of operands with the result last.
CASES = {
    "int64": [
        (lambda a, b: a % b, [(-1, 4, 3), (15, 4, 3), (-8, 0, 0), (22, 0, 0), (4, 1, 0), (-(2**63), -1, 0)]),
        (lambda a, b: a // b, [(7, -2, -4), (7, 0, 0), (-(2**63), -1, -(2**63))]),
        (lambda x, y: (3 * x + y) // 3, [(0, -1, -1)]),
        (lambda a, b: a << b, [(1000, 64, 0), (1000, -1, 0)]),
        (lambda a, b: a >> b, [(1000, 64, 0), (-1000, 64, -1)]),
    ],
    "int32": [
        (lambda a, b: a // b, [(INT_MIN, -1, INT_MIN)]),
        (lambda a, b: a % b, [(INT_MIN, -1, 0)]),
        (lambda a, b: a + b > a, [(INT_MAX, 1, False)]),
    ],
    "uint8": [(lambda x, bound: -x < bound, [(6, 4, False)])],
    "float64": [(lambda a, b: a // b, [(1.0, 0.1, 9)])],
    "float32": [
        (lambda x, _: 1 / (cn.ceil(x) + 0.0), [(-0.5, 0, INF)]),
        (lambda x, _: x * 0, [(NAN, 0, NAN), (INF, 0, NAN), (-1, 0, -0.0)]),
        (cn.maximum, [(NAN, 1, NAN), (1, NAN, NAN), (-0.0, 0.0, 0.0), (0.0, -0.0, 0.0)]),
        (cn.minimum, [(NAN, 1, NAN), (1, NAN, NAN), (-0.0, 0.0, -0.0), (0.0, -0.0, -0.0)]),
        (lambda x, _: cn.relu(x), [(NAN, 0, NAN), (-0.0, 0, 0.0)]),
        (lambda x, low: cn.clamp(x, low, 1), [(NAN, 0, NAN), (-3, NAN, -3), (3, NAN, 1), (0, 2, 1)]),
        (lambda x, high: cn.clamp(x, max=high), [(3, NAN, 3), (3, 2, 2)]),
        (lambda x, _: cn.signbit(-x), [(NAN, 0, False), (0.0, 0, True)]),
        (lambda x, _: cn.round(x), [(0.5, 0, 0), (2.5, 0, 2), (-0.5, 0, -0.0)]),
        (lambda x, _: cn.cast(x, "uint8"), [(-1.5, 0, 0)]),
        (lambda x, _: cn.cast(x, "int32"), [(NAN, 0, 0), (INF, 0, INT_MAX), (3e9, 0, INT_MAX)]),
        (lambda x, _: cn.tanh(x), [(50, 0, 1)]),
        (lambda x, _: cn.erf(x), [(4, 0, 1), (-INF, 0, -1)]),
        (lambda x, _: cn.exp(x), [(0, 0, 1), (-INF, 0, 0), (-1.7e14, 0, 0)]),
        (lambda x, _: cn.cos(x), [(0, 0, 1)]),
        (cn.power, [(3, 2, 9), (10, 7, 1e7), (-2, 3, -8), (0.1, 1, 0.1), (2, -149, 2.0**-149)]),
    ],
}


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("dtype", CASES)
def test_known_faults_as_data_and_as_literals(dtype, back_end):
    rows = [row for _, cases in CASES[dtype] for row in cases]
    formulas, wanted = {}, []
    for formula, cases in CASES[dtype]:
        formulas[formula] = formula
        for a, b, result in cases:
            literal = formula(cn.const(a, dtype), cn.const(b, dtype))
            formulas[formula, len(wanted)] = lambda *_, literal=literal: literal
            wanted.append((formula, a, b, result))
    got = run(formulas, [np.array([row[k] for row in rows], dtype) for k in (0, 1)], back_end)
    for position, (formula, a, b, result) in enumerate(wanted):
        for values in (got[formula], got[formula, position]):
            assert same_bits(values[position], np.array(result, values.dtype)), (a, b, values[position])


@pytest.mark.parametrize("make", [cn.interpret, cn.build])
def test_indices_divide_as_data_does(make):
    formulas = [
        lambda i: (i - 9) % 4,
        lambda i: (i - 9) // -2 + 9,
        lambda i: (3 * i - 1) // 3 + 1,
        lambda i: i % -3 + 2,
    ]
    table = cn.placeholder((20,), "int64", name="table")
    values = [cn.compute((18,), formula) for formula in formulas]
    looked_up = [cn.compute((18,), lambda i, formula=formula: table[formula(i)]) for formula in formulas]
    results = make(cn.lower("divide", [table, *values, *looked_up]))(np.arange(20))
    for formula, result in zip(formulas * 2, results, strict=True):
        assert result.tolist() == [formula(i) for i in range(18)]


@pytest.mark.parametrize("length", [3, 8, 64])
def test_a_result_depends_on_neither_length_nor_neighbours(length):
    # The neighbours of the first element send its vector down each slow path.
    x = np.resize(np.array([88.85, 1e30, 0, 1e-40, -1, NAN], np.float32), length)
    formulas = {name: getattr(cn, name) for name in ("sinh", "tanh", "sin", "cos", "log", "log2", "log1p")}
    alone, together = run(formulas, [x[:1]], "scalar"), run(formulas, [x], "vector")
    assert alone["sinh"][0] == pytest.approx(1.93e38, rel=0.01)
    for name in formulas:
        assert (together[name][::6] == alone[name][0]).all(), name


def test_bounded_functions_never_pass_one():
    peaks = np.linspace(-1e-3, 1e-3, 20_001) + np.arange(5)[:, None] * np.pi / 2
    x = np.append(peaks, np.linspace(-20, 20, 100_001)).astype(np.float32)
    formulas = {name: getattr(cn, name) for name in ("sin", "cos", "tanh", "erf", "sigmoid")}
    for name, got in run(formulas, [x], "vector").items():
        assert np.abs(got).max() == 1, name


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exponentials_are_accurate_up_to_overflow_and_down_to_subnormals(dtype):
    reach = 160 if dtype == "float32" else 1100
    x = np.random.default_rng(8).uniform(-reach, reach, 50_001).astype(dtype)
    references = {"exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
    for name, got in run({name: getattr(cn, name) for name in references}, [x], "vector").items():
        wanted = references[name](x.astype(np.longdouble))
        assert_all(ulp_error(got, wanted) <= 4, name, got, wanted, [x])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_small_powers(dtype):
    x = np.concatenate([edge_values(dtype), np.random.default_rng(7).normal(0, 4, 500).astype(dtype)])
    exponents = [-1, -0.5, 0, 0.5, 1, 2, 3, 4, 5, 1.5]
    for exponent, got in run({e: lambda x, e=e: x**e for e in exponents}, [x], "vector").items():
        with np.errstate(all="ignore"):
            wide = x.astype(np.longdouble)
            wanted = np.sqrt(wide) if exponent == 0.5 else wide ** np.full_like(wide, exponent)
        assert_all(ulp_error(got, wanted) <= (0.51 if dtype == "float16" else 3), exponent, got, wanted, [x])


def test_a_square_is_one_multiplication():
    x = cn.placeholder((4,), name="x")
    assert repr(x[0] ** 2) == repr(x[0] * x[0])


def test_numbers_beside_a_half_are_not_rounded_to_it():
    x = np.array([0.1, 3, 1000, 60000], np.float16)
    formulas = {
        "scaled": lambda x: x / 100_000,
        "threshold": lambda x: cn.threshold(x, 0.09997, 7),
        "clamp": lambda x: cn.clamp(x, 0.1, cn.const(2000, "float32")),
    }
    got, wide = run(formulas, [x], "vector"), x.astype(np.float32)
    np.testing.assert_array_equal(got["scaled"], (wide / 100_000).astype(np.float16), strict=True)
    np.testing.assert_array_equal(got["threshold"], x, strict=True)
    np.testing.assert_array_equal(got["clamp"], np.clip(wide, 0.1, 2000), strict=True)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_philox_gives_the_published_vectors(back_end):
    # From Random123's known-answer tests: four words of counter, two of key, and four of result.
    vectors = [
        "00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8",
        "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd",
        "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1",
    ]
    words = np.array([[int(word, 16) for word in vector.split()] for vector in vectors], np.uint32).T
    formulas = {k: lambda *xs, k=k: philox(list(xs[:4]), list(xs[4:]))[k] for k in range(4)}
    got = run({**formulas, "rand": lambda *xs: cn.rand(xs[4], xs[0])}, list(words[:6]), back_end)
    np.testing.assert_array_equal([got[k] for k in range(4)], words[6:])
    assert got["rand"][0] == 0x6627E8 / 2**24


def test_random_numbers_have_their_distributions_under_every_schedule():
    import scipy.stats  # which this file's GPU tests must do without

    formulas = {
        "uniform": lambda i: cn.rand(7, i),
        "normal": lambda i: cn.randn(7, i),
        "high seed": lambda i: cn.rand(7 + 2**32, i),
        "high offset": lambda i: cn.rand(7, i + 2**32),
    }
    offsets = np.arange(-50_000, 50_001)
    got, scalar = run(formulas, [offsets], "vector"), run(formulas, [offsets], "scalar")
    assert all(same_bits(got[name], scalar[name]).all() for name in formulas)
    assert 0 <= got["uniform"].min() < got["uniform"].max() < 1
    assert scipy.stats.kstest(got["uniform"], "uniform").pvalue > 0.001
    assert scipy.stats.kstest(got["normal"], "norm").pvalue > 0.001
    streams = [*got.values(), np.abs(got["normal"]), np.roll(got["uniform"], 1)]
    assert np.abs(np.corrcoef(streams) - np.eye(len(streams))).max() < 0.02


def test_a_seed_must_be_an_integer():
    with pytest.raises(cn.DefinitionError, match=r"seed .* must be an integer, not float32"):
        cn.rand(0.5, 0)


def test_a_sum_widens_the_factors_of_a_product_and_no_other_summand():
    A, r = cn.placeholder((2,), "int8"), cn.reduce_axis(2)
    terms = A[r] * A[r], A[r] * A[r] + 1, A[r].astype("int32") * A[r] + 1
    module = cn.lower("sums", [A, *[cn.compute((), lambda x=x: cn.reduce_sum(x, r, dtype="int32")) for x in terms]])
    for kernel in (cn.build(module), cn.interpret(module)):
        assert kernel(np.int8([100, 100])) == (20_000, 34, 20_002)
