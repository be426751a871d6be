"""Whole functions against NumPy: results, types, the arguments afterwards, and the code that they become."""

import contextlib
import copy
import itertools
import re
import warnings
from collections import Counter

import numpy as np
import pytest
from fuzzing import numpy_mode
from fuzzing.numpy_mode import assert_same
from fuzzing.numpy_programs import compiled
from numpy_examples import PROGRAMS, draw

import cinnpy as cn
from cinnpy.ir.passes.pipeline import lower_to_program
from cinnpy.ir.printing.statements import program_text


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_what_numpy_does(name):
    function, parameters = PROGRAMS[name]
    jitted, seed = cn.jit(function, numpy=True), sum(name.encode())
    for ours in (draw(parameters, seed), *[_refilled(draw(parameters, seed), k) for k in range(4)]):
        theirs = copy.deepcopy(ours)
        with warnings.catch_warnings(action="error"):
            found = jitted(*ours)
        expected = function(*theirs)
        assert_same(found, expected, "the result")
        assert_same(ours, theirs, "the argument")
        assert numpy_mode.aliases([found, ours]) == numpy_mode.aliases([expected, theirs])


def _refilled(arguments, seed):
    """Other values in the same shapes, so the same kernel takes other branches."""
    rng = np.random.default_rng(seed)
    return [rng.permutation(x.ravel()).reshape(x.shape) if isinstance(x, np.ndarray) else x for x in arguments]


@pytest.mark.parametrize("name", ["heat_with_a_swap", "wave_with_three_arrays", "life", "escape_times"])
def test_large_time_steps_are_a_cycle_as_iterate_makes(name):
    function, parameters = PROGRAMS[name]
    ours = draw(parameters.replace(" k", " 13"), 1, 130, 150)
    theirs, jitted = copy.deepcopy(ours), cn.jit(function, numpy=True)
    assert "_steps[" in str(jitted.lower(*ours))
    assert_same((jitted(*ours), ours), (function(*theirs), theirs), "the result")


@pytest.mark.parametrize(
    "name",
    [
        "heat_with_a_swap",
        "logistic_regression",
        "edit_distance",
        "bubble_sort",
        "viterbi",
        "steps_that_follow_a_counter",
    ],
)
def test_the_code_does_not_grow_with_the_number_of_steps(name):
    function, parameters = PROGRAMS[name]
    small, large = (cn.jit(function, numpy=True).lower(*draw(parameters, 0, n, n)) for n in (200, 2000))
    assert len(str(large).splitlines()) == len(str(small).splitlines())


VIEWS = ["a", "a[:1]", "a[:, :1]", "a[:1, :1]", "a[0]", "a[0, :1]", "a[:, 0]", "a[-1:]", "a[::-1]", "a.T", "a[:1].T"]


@pytest.mark.parametrize("target", VIEWS)
def test_a_view_is_assigned_each_view_of_its_own_array(target):
    given, lines = np.arange(9.0).reshape(3, 3), []
    for source, operator in itertools.product(VIEWS, ["=", "+="]):
        with contextlib.suppress(ValueError):
            exec(line := f"a = x.copy(); {target}[...] {operator} {source}", {"x": given})
            lines.append(f"    {line}; found.append(a)\n")
    assign = compiled(f"def program(x):\n    found = []\n{''.join(lines)}    return found")
    assert len(lines) >= 3
    assert_same(cn.jit(assign, numpy=True)(given), assign(given), "the result")


def test_what_follows_a_branch_is_compiled_once():
    def clipped(a, b):
        for k in (0, 1, 2, 3):
            if a[k, 0] > 0:
                a = a / (1 + a[k, 0])
            for _ in range(3):
                b = np.tanh(b @ a)
        return b

    given, jitted = draw("f[n,n] f[m,n]", 0), cn.jit(clipped, numpy=True)
    assert str(jitted.lower(*given)).count("tanh") == 4
    for each in (given, _refilled(given, 0), _refilled(given, 1)):
        assert_same(jitted(*each), clipped(*each), "the result")


def test_loops_that_spell_a_matmul_become_one_block():
    def product(a, b, c):
        for i in range(len(a)):
            for k in range(len(b)):
                for j in range(b.shape[1]):
                    c[i, j] += a[i, k] * b[k, j]

    ours = draw("f[n,k] f[k,m] f[n,m]", 3)
    expected, jitted = ours[2] + ours[0] @ ours[1], cn.jit(product, numpy=True)
    assert not any(x.mutable for x in jitted.lower(*ours).storage.values())
    assert jitted(*ours) is None
    assert_same(ours[2], expected, "c")


def test_a_loop_whose_bounds_are_data_runs_only_its_own_steps():
    function, parameters = PROGRAMS["knapsack"]
    program = lower_to_program(cn.jit(function, numpy=True).schedule(*draw(parameters, 0, 99, 99)).module)
    assert re.search(r"for left in range\(.*(sizes\[|\bt\b)", program_text(program))


def test_a_large_product_with_its_own_transpose_is_symmetric():
    (a,) = draw("f[n,m]", 0, 330, 400)
    assert_same(cn.jit(lambda a: a.T @ a, numpy=True)(a), a.T @ a, "the product")


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs(first):
    counts = Counter()
    for seed in range(first, first + 10):
        numpy_mode.check(seed, counts)
    assert counts["compiled"] >= 6
