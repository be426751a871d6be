"""What cannot have NumPy's meaning is refused at the user's line, and errors that depend on data reach the caller."""

import inspect
import logging
import math
import re
import types

import numpy as np
import pytest

import cinnpy as cn

TABLE, HISTORY, STATE = np.arange(30.0), [], types.SimpleNamespace(steps=0, total=np.zeros(5))
COUNT = 0


def complex_numbers(x):
    return x * 1j  # complex128 .* real and imaginary


def shaped_by_data(x):
    found = np.nonzero(x > 0)  # np.nonzero selects it.*Return the whole array
    return found[0] + 1


def another_shaped_by_data(x):
    return np.unique(x)  # np.unique is not supported.*np.where


def a_mask_selects_positions(x):
    return np.cumsum(x[x > 0])  # shape that depends on data


def two_masks(x):
    return (x[x > 0] + x[x < 0]).sum()  # another mask


def a_mask_and_its_first_element(x):
    return (x[x > 0] + x[:1][x[:1] > 0]).sum()  # another mask


def a_stale_mask(x):
    chosen = x[x > 0]
    x -= 1
    x[x > 0] = chosen  # another mask


def unknown_function(x):
    return np.linalg.inv(np.outer(x, x))  # np.linalg.inv is not supported.*outside the function


def unknown_keyword(x):
    return np.cov(x, aweights=x)  # np.cov: .*aweights


def unknown_method(x):
    return x.view(np.int64)  # ndarray.view is not supported


def a_while_on_data(x):
    while x.sum() > 1:  # depends on data.*if not done
        x = x / 2
    return x


def a_break_on_data(x):
    for _ in range(100):
        x = x / 2
        if x.sum() < 1:  # depends on data.*because it has a `break`
            break
    return x


def a_size_from_data(x):
    return np.zeros(int(x[0]))  # depends on data


def a_list_indexed_by_data(x):
    return [1, 2][int(x[0])]  # only the kernel will know


def steps_without_a_bound(x):
    for _ in range(int(x[0])):  # depends on data.*Bound the number
        x[1] = x[1] * x[1] + 1


def a_raise_in_a_loop(x):
    for value in x:
        if value < -9:
            raise ValueError("negative")  # would raise ValueError.*before the loop
    return x + 1


def random_numbers(x):
    return x + np.random.rand(5)  # drawn only once


def changes_a_captured_array(x):
    TABLE[:5] = x  # captured from outside


def changes_a_captured_list(x):
    HISTORY.append(1)  # changes a list from outside
    return x + 1


def changes_an_array_in_an_object(x):
    STATE.total[0] += 1  # changes a SimpleNamespace from outside
    return x + 1


def sets_a_global(x):
    global COUNT
    COUNT += 1  # COUNT is outside the function
    return x + COUNT


def swallows_a_refusal(x):
    try:
        return np.linalg.inv(np.outer(x, x))  # np.linalg.inv is not supported
    except Exception:
        return x + 1


def writes_to_a_broadcast(x):
    np.broadcast_to(x, (2, 5))[0] = 1  # read-only


def writes_through_an_uncertain_name(x):
    y = x
    for i in range(5):
        if x[i] > 0:
            y = y + 1
    y[0] = 9  # may be another name


def casts_unsafely(x):
    counts = np.zeros(5, int)
    counts += x  # float64, which cannot be stored as int64


def too_many_statements(x):
    i = 0
    while i < 10**9:
        x, i = x + 1, i + 1  # more than 4000 operations


REFUSED = [x for x in list(globals().values()) if inspect.isfunction(x) and "  # " in inspect.getsource(x)]


@pytest.mark.parametrize("function", REFUSED)
def test_a_refusal_names_the_line_and_the_cause(function):
    """The comment on that line is a pattern for the message."""
    lines, first = inspect.getsourcelines(function)
    ((number, pattern),) = [(k, x.split("  # ")[1].strip()) for k, x in enumerate(lines, first) if "  # " in x]
    x = np.arange(1.0, 6)
    with pytest.raises(cn.DefinitionError, match=f"(?s)^{re.escape(__file__)}, line {number}: .*{pattern}"):
        cn.jit(function, numpy=True)(x)
    assert x.tolist() == [1, 2, 3, 4, 5]
    assert TABLE[4] == 4


def test_a_closure_cannot_count_its_calls():
    calls = 0

    def counted(x):
        nonlocal calls
        calls += 1
        return x * calls

    with pytest.raises(cn.DefinitionError, match="calls is outside the function"):
        cn.jit(counted, numpy=True)(np.ones(3))


def test_a_dict_of_arrays_can_be_changed_only_in_place():
    def in_place(given):
        given["w"] -= 1

    def rebinding(given):
        given["w"] = given["w"] - 1

    cn.jit(in_place, numpy=True)(given := {"w": np.ones(2)})
    assert given["w"].tolist() == [0, 0]
    with pytest.raises(cn.DefinitionError, match="changes a dict from outside"):
        cn.jit(rebinding, numpy=True)(given)


def test_logging_is_no_change():
    log = logging.getLogger("numpy mode")
    assert cn.jit(lambda x: log.debug("traced") or x + 1, numpy=True)(np.ones(2)).tolist() == [2, 2]


def test_an_unrolled_loop_is_reported_only_if_it_makes_code():
    def history(x):
        rows = [x]
        for _ in range(20):
            rows.append(rows[-1] / 2)
        return np.stack(rows) * sum(k * k for k in range(5000))

    with pytest.warns(UserWarning, match=r"line \d+: each of this loop's 20 steps is compiled, because") as caught:
        assert np.array_equal(cn.jit(history, numpy=True)(np.ones(3)), history(np.ones(3)))
    assert len(caught) == 1


def test_a_loop_that_changes_an_untraced_array_is_not_compiled_once():
    def drifting(x):
        shift = np.float64(1).reshape(1)
        for _ in range(4):
            shift[0] += 1
            x += shift

    cn.jit(drifting, numpy=True)(x := np.zeros(2))
    assert x.tolist() == [14, 14]


def test_an_exception_under_a_branch_is_raised_only_when_that_is_taken():
    @cn.jit(numpy=True)
    def root(x):
        x += 1
        if (x < 0).any():
            raise ValueError("negative")
        x[:] = np.sqrt(x)

    root(x := np.array([3.0, 8]))
    assert x.tolist() == [2, 3]
    with pytest.raises(ValueError, match=r"^negative$"):
        root(x := np.array([3.0, -8]))
    assert x.tolist() == [4, -7]


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x, k: x[k], "an index is out of range"),
        (lambda x, k: x[k[0]], "an index is out of range"),
        (lambda x, k: np.add.at(x, k, 1), "an index is out of range"),
        (lambda x, k: x[x > 9].max(), "the max of no elements"),
        (lambda x, k: 1 / float(x[0]), "division by zero"),
        (lambda x, k: math.log(x[0]), "math.log is out of its range"),
        (lambda x, k: k.astype(np.int8) + int(k[0]) * 99, "does not fit int8"),
        (lambda x, k: k ** (k - 1), "negative power"),
        (lambda x, k: int(k[0]) ** 30, "no longer fits in 64 bits"),
    ],
)
def test_an_error_that_depends_on_data_names_its_line(function, problem):
    with pytest.raises(cn.ArgumentError, match=f"line {function.__code__.co_firstlineno}: .*{problem}"):
        cn.jit(function, numpy=True)(np.zeros(5), np.array([7, 0]))


def test_a_loop_that_runs_past_its_array_fails():
    def run(x, ends):
        for j in range(ends[0], ends[1]):
            x[j] = x[j - 1] * 2

    with pytest.raises(cn.ArgumentError, match="out of range"):
        cn.jit(run, numpy=True)(np.ones(5), np.array([-4, 10**15]))


def test_a_traced_array_cannot_be_used_after_its_trace():
    kept = set()
    with pytest.raises(cn.DefinitionError, match="changes a set"):
        cn.jit(lambda x: kept.add(lambda: x + 1), numpy=True)(np.ones(2))
    with pytest.raises(cn.DefinitionError, match="trace that has ended"):
        kept.pop()()
