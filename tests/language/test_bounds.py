"""Every index is proved in range, refused, checked on entry, or checked where it is used."""

import numpy as np
import pytest
from support.checks import PLACES, check, lowered, numbers, raises, schedule, spread, target_of, vectors

import cinnpy as cn
from cinnpy.ir.nodes.stmt import Check

m, n = cn.Var("m"), cn.Var("n")
V, ROWS = cn.placeholder((n,), name="V"), cn.placeholder((m,), "int32", name="rows")


def test_an_index_that_is_always_out_of_range_is_refused_with_an_example():
    T, r = cn.placeholder((3,), name="T"), cn.reduce_axis(64, name="r")
    with raises(cn.DefinitionError, "at r = 3 the index is 3"):
        cn.compute((), lambda: cn.reduce_sum(T[r], r))
    for fn in (lambda i: V[i + 1], lambda i: V[i - 1], lambda i: V[-1], lambda i: cn.where(i <= n, V[i + 1], 0.0)):
        with raises(cn.DefinitionError, "axis 0 of V has n elements"):
            cn.compute((n,), fn)


@pytest.mark.parametrize(
    ("fn", "reference"),
    [
        (lambda i: cn.where(i > 0, V[i - 1], 0.0), lambda v: np.append(0, v)[:-1]),
        (lambda i: cn.where((i < 1) | (i >= n - 1), 0.0, V[i + 1]), lambda v: np.r_[0, v[2:], 0][: len(v)]),
        (lambda i: V[cn.minimum(i + 1, n - 1)], lambda v: np.append(v[1:], v[-1:])),
        (lambda i: V[cn.clamp(i - 1, 0, n - 1)], lambda v: np.append(v[:1], v[:-1])),
        (lambda i: V[(i + 3) % n], lambda v: np.roll(v, -3)),
        (lambda i: V[n - 1 - i // 2], lambda v: v[::-1].repeat(2)[: len(v)]),
    ],
)
def test_an_index_that_is_proved_in_range_needs_no_check(fn, reference):
    s = schedule(V, cn.compute((n,), fn, name="B"))
    s.vectorize(*s.get_loops("B"), 4)
    assert not s.module.signature.requirements and not lowered(s, Check)
    check(s, reference, *vectors(0, 1, 2, 13))


@pytest.mark.parametrize("place", PLACES)
def test_what_holds_only_for_some_sizes_is_checked_on_entry(place):
    short = cn.compute((n - 10,), lambda i: V[i + 10] + V[11], name="short")
    s = schedule(V, short, target=target_of(place))
    spread(s, short)
    assert not lowered(s, Check)
    kernel = check(s, lambda v: v[10:] + v[11:12], *vectors(12, 21), place=place)
    for run in (kernel, cn.interpret(s)):
        assert run(numbers(10)).shape == (0,)
        with raises(cn.ArgumentError, "n - 10 elements, which is negative"):
            run(numbers(8))
        output = np.full(1, 7, np.float32)
        with raises(cn.ArgumentError, "too few"):
            run(numbers(11), output)
        assert output[0] == 7


@pytest.mark.parametrize("place", PLACES)
def test_a_gather_counts_from_the_end_and_is_checked_also_after_inlining(place):
    shifted = cn.compute((m,), lambda i: ROWS[i] - 1, name="shifted")
    G = cn.compute((m,), lambda i: V[shifted[i]], name="G")
    s = schedule(V, ROWS, G, target=target_of(place))
    s.compute_inline(shifted)
    s.vectorize(*s.get_loops(G), 4)
    spread(s, G)
    rows = numbers(23, dtype="int32", low=-4, high=6)
    kernel = check(s, lambda v, rows: v[rows - 1], (numbers(5), rows), (numbers(0), rows[:0]), place=place)
    for run in (kernel, cn.interpret(s)):
        for bad in (6, -5, 2**31 - 1):
            with raises(cn.ArgumentError, "G reads V at an index that is out of range"):
                run(numbers(5), np.append(rows, np.int32(bad)))


def test_an_index_from_a_tensor_of_constants_still_counts_from_the_end_once_inlined():
    back = cn.compute((n,), lambda i: -1 - i, name="back")
    s = schedule(V, cn.compute((n,), lambda i: V[back[i]]))
    s.compute_inline(back)
    check(s, lambda v: v[::-1], *vectors(0, 5))


def test_a_gather_on_the_side_that_is_not_chosen_raises_nothing():
    s = schedule(V, ROWS, cn.compute((m,), lambda i: cn.where(ROWS[i] < n, V[ROWS[i]], 9.0), name="G"))
    s.vectorize(*s.get_loops("G"), 8)
    rows = np.array([0, 2**30, 2, 3, -1], np.int32)
    check(s, lambda v, _: [v[0], 9, v[2], 9, v[2]], (numbers(3), rows))


def test_a_huge_unsigned_index_does_not_count_from_the_end():
    rows = cn.placeholder((m,), "uint64")
    kernel = cn.build(schedule(V, rows, cn.compute((m,), lambda i: V[rows[i]])))
    with raises(cn.ArgumentError, "out of range"):
        kernel(numbers(3), np.array([2**64 - 1], np.uint64))


def test_an_index_beyond_analysis_is_checked_where_it_is_used():
    kernel = check(schedule(V, m, cn.compute((m,), lambda i: V[i * i])), lambda v, _: v[[0, 1, 4]], (numbers(5), 3))
    with raises(cn.ArgumentError, "V"):
        kernel(numbers(5), 4)


def test_a_scalar_argument_in_an_index_is_checked():
    start = cn.Var("start")
    s = schedule(V, start, cn.compute((2,), lambda i: V[start + i]))
    kernel = check(s, lambda v, k: v[k : k + 2], (numbers(5), 0), (numbers(5), 3))
    for bad in (4, -1, 2**63 - 1):
        with pytest.raises(cn.ArgumentError):
            kernel(numbers(5), bad)


def test_the_maximum_of_nothing_is_refused():
    def top(source):
        r = cn.reduce_axis(source.shape[0], name="r")
        return cn.compute((), lambda: cn.reduce_max(source[r], r), name="top")

    with raises(cn.DefinitionError, "top takes the max over r, which is empty"):
        top(cn.placeholder((0,)))
    with raises(cn.ArgumentError, "top takes the max over r, which is empty"):
        cn.build(schedule(V, top(V)))(numbers(0))
