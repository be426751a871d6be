"""Tuples from compute, reducers that users define, and scans."""

import numpy as np
import pytest
from support.checks import check, matrices, numbers, raises, refused, schedule, temporaries
from support.cycles import INTEGER_TABLES, INTEGERS, TABLES, X, compose, composed, m, moments, n

import cinnpy as cn

r = cn.reduce_axis(n, name="r")
ROWS = matrices((5, 9), (1, 1), (0, 3), (2, 37))
sum_and_max = cn.reducer(lambda a, b: (a[0] + b[0], cn.maximum(a[1], b[1])), (0, -np.inf))


def test_the_parts_of_a_tuple_have_their_own_types_and_may_repeat():
    parts = cn.compute((m, n), lambda i, j: (X[i, j] + 1, X[i, j] > 0, j, X[i, j] + 1, 2.5))
    assert [str(part.dtype) for part in parts] == ["float32", "bool", "int64", "float32", "float32"]
    check(schedule(X, *parts), lambda x: (x + 1, x > 0, np.indices(x.shape)[1], x + 1, x * 0 + 2.5), *TABLES)


def test_a_reduction_that_parts_share_is_computed_once():
    def parts(i):
        total = cn.reduce_sum(X[i, r], r)
        return total * 2, total, total + X[i, 0], total

    s = schedule(X, *cn.compute((m,), parts))
    assert str(s).count("for r in") == 1
    check(s, lambda x: (x.sum(1) * 2, x.sum(1), x.sum(1) + x[:, 0], x.sum(1)), *ROWS)


@pytest.mark.parametrize("outputs", [(0, 1), (1,), (2, 0), (2,)])
def test_any_parts_of_a_reducer_can_be_the_outputs(outputs):
    total, top = cn.compute((m,), lambda i: sum_and_max((X[i, r], X[i, r]), r))
    tensors = total, top, cn.compute((m,), lambda i: top[i] * 2)
    s = schedule(X, *[tensors[k] for k in outputs])
    assert str(s).count("for r in") == 1
    check(s, lambda x: tuple((x.sum(1), x.max(1), x.max(1) * 2)[k] for k in outputs), *ROWS)


def test_a_reducer_inside_an_expression_over_two_axes_and_under_a_where():
    q = cn.reduce_axis(m, name="q")

    def ratio(k):
        total, top = sum_and_max((X[q, r], X[q, r] * k), [q, r])
        return cn.where(k < m, sum_and_max((X[k, r], 1.0), r)[0], top) - total

    def reference(x):
        return np.append(x.sum(1), (x * len(x)).max()) - x.sum()

    check(schedule(X, cn.compute((m + 1,), ratio)), reference, *matrices((5, 9), (1, 1)))


def test_an_empty_reduction_gives_the_identity():
    s = schedule(X, *cn.compute((m,), lambda i: sum_and_max((X[i, r], X[i, r]), r)))
    check(s, lambda x: (np.zeros(3), np.full(3, -np.inf)), (numbers(3, 0),))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_accumulated_in_float32(dtype):
    H = cn.placeholder((m, n), dtype, name="H")
    total, top = cn.compute((m,), lambda i: sum_and_max((H[i, r], H[i, r]), r))
    running, _ = cn.scan(sum_and_max, (H, H), 1)
    assert total.dtype == top.dtype == running.dtype == H.dtype

    def reference(h):
        wide = h.astype(np.float32)
        return wide.sum(1).astype(dtype), h.max(1), wide.cumsum(1).astype(dtype)

    check(schedule(H, total, top, running), reference, (np.ones((1, 2100), dtype),), (numbers(2, 5, dtype=dtype),))


@pytest.mark.parametrize("part", [0, 1])
def test_a_part_is_stored_over_a_tensor_only_once_that_is_dead(part):
    old = cn.compute((m,), lambda i: X[i, 0], name="old")
    scaled = cn.compute((m, n), lambda i, j: X[i, j] * old[i])
    parts = cn.compute((m,), lambda i: sum_and_max((scaled[i, r], X[i, r]), r))
    group = cn.TensorGroup(parts)
    group.share_buffer(old, parts[part])
    s = schedule(X, *parts, group=group)
    with refused(s, "stored over old"):
        s.compute_inline(scaled)
    check(s, lambda x: (x.sum(1) * x[:, 0], x.max(1)), *ROWS)


@pytest.mark.parametrize("part", [0, 1])
def test_a_later_stage_can_be_stored_over_a_part(part):
    parts = cn.compute((m,), lambda i: sum_and_max((X[i, r], X[i, r]), r))
    difference = cn.compute((m,), lambda i: parts[0][i] - parts[1][i])
    group = cn.TensorGroup([difference])
    group.share_buffer(parts[part], difference)
    s = schedule(X, difference, group=group)
    assert len(temporaries(s)) == 1
    check(s, lambda x: x.sum(1) - x.max(1), *ROWS)


def test_welford_is_stable_where_the_sum_of_squares_is_not():
    _, mean, spread = cn.compute((m,), lambda i: moments((1.0, X[i, r], 0.0), r))

    def reference(x):
        return x.mean(1, float), x.var(1, float) * x.shape[1]

    check(schedule(X, mean, spread), reference, (numbers(3, 50) + 10000,), rtol=1e-3)


@pytest.mark.parametrize(
    ("combine", "identity", "message"),
    [
        (lambda a, b: a + b, 1.0, "wrong identity: f(1, 1) is 2, not 1"),
        (cn.maximum, 0.0, "wrong identity: f(0, -"),
        (lambda a, b: a - b, 0.0, "wrong identity: f(0, "),
        (lambda a, b: b, 0.0, ", 0) is 0, not "),
        (lambda a, b: a + b + a * a * b * b, 0.0, "not associative: f(f("),
        (lambda a, b: cn.where(b == 0, a, b), 0.0, "Pass commutative=False"),
    ],
)
def test_a_combiner_that_breaks_a_law_is_refused_with_an_example(combine, identity, message):
    with raises(cn.DefinitionError, message):
        cn.reducer(combine, identity, name="f")(X[0, r], r)
    cn.reducer(combine, identity, checked=False)(X[0, r], r)


def test_the_example_of_a_broken_law_is_true():
    def f(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    with pytest.raises(cn.DefinitionError, match="not commutative") as caught:
        cn.reducer(f, (1, 0))((INTEGERS[0, r], INTEGERS[1, r]), r)
    claims = str(caught.value).split(": ")[1].split(".")[0].replace(" is ", " == ").split(", but ")
    assert [eval(claim, {"f": f}) for claim in claims] == [True, True]


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: cn.reducer(3, 0), "needs a function of two values"),
        (lambda: cn.reducer(lambda a: a, 0)(X[0, r], r), "function of two values"),
        (lambda: cn.reducer(cn.maximum, ()), "is empty"),
        (lambda: cn.reducer(cn.maximum, None)(X[0, r], r), "identity"),
        (lambda: cn.reducer(cn.maximum, n)(X[0, r], r), "identity"),
        (lambda: cn.reducer(cn.maximum, -np.inf)(INTEGERS[0, r], r), "identity"),
        (lambda: cn.reducer(lambda a, b: a + b, 0.5)(INTEGERS[0, r], r), "identity"),
        (lambda: moments(X[0, r], r), "3 parts, but was given 1"),
        (lambda: moments((1.0, INTEGERS[0, r], 0.0), r), "Give it floats"),
        (lambda: cn.reducer(lambda a, b: None, 0)(X[0, r], r), "must return 1 values"),
        (lambda: cn.reducer(lambda a, b: a + b * X[0, 0], 0)(X[0, r], r), "uses X"),
        (lambda: cn.reducer(lambda a, b: a + b * n, 0)(X[0, r], r), "uses n"),
        (lambda: cn.compute((m,), lambda i: ()), "Is a `return` missing"),
        (lambda: cn.compute((m,), lambda i: (i, None)), "None"),
        (lambda: cn.compute((m,), lambda i: (i, (i, i))), "tuple"),
        (lambda: cn.scan(cn.maximum, X, 1), "needs a reducer"),
        (lambda: cn.scan(lambda a, b: a + b, X, 1), "needs a reducer"),
        (lambda: cn.scan(cn.reduce_sum, (X, X), 1), "tuple"),
        (lambda: cn.scan(cn.reduce_sum, X, 2), "does not name one of 2 axes"),
        (lambda: cn.scan(compose, (X, cn.placeholder((n, m))), 0), "of one shape"),
    ],
)
def test_bad_definitions(define, message):
    with raises(cn.DefinitionError, message):
        define()


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (-1, True)])
def test_scans_of_the_built_in_reducers(axis, reverse):
    reducers = cn.reduce_sum, cn.reduce_max, cn.reduce_argmax

    def reference(x):
        x = np.flip(x, axis) if reverse else x
        top = np.maximum.accumulate(x, axis)
        steps = np.indices(x.shape)[axis]
        rises = np.diff(top, axis=axis, prepend=-99) > 0
        first = np.maximum.accumulate(np.where(rises, steps, 0), axis)
        if reverse:
            # Of equal elements, the one with the least index wins.
            first = x.shape[axis] - 1 - np.maximum.accumulate(np.where(x == top, steps, 0), axis)
        return tuple(np.flip(y, axis) if reverse else y for y in (x.cumsum(axis), top, first))

    check(schedule(X, *[cn.scan(f, X, axis, reverse) for f in reducers]), reference, *TABLES)


def test_a_scan_of_a_tuple_keeps_its_order():
    odd = cn.compute((m, n), lambda i, j: INTEGERS[i, j] | 1)
    forward, (_, backward) = (cn.scan(compose, (odd, INTEGERS), 1, reverse) for reverse in (False, True))
    s = schedule(INTEGERS, *forward, backward)
    check(s, lambda x: (*composed(x), composed(x[:, ::-1])[1][:, ::-1]), *INTEGER_TABLES)
