"""`recurrence` and `iterate`, with no schedule."""

import numpy as np
import pytest
from support.checks import check, numbers, raises, schedule, temporaries, vectors
from support.cycles import GRIDS, TABLES, X, count, filtered, iir, jacobi, m, n, relaxed

import cinnpy as cn
from cinnpy.ir import serialize

V = cn.placeholder((n,), name="V")


def test_a_filter_forwards_and_then_backwards():
    down = iir()
    up = cn.recurrence((m, n), "float32", lambda Z, t, j: down[t, j] + cn.where(t < m - 1, Z[t + 1, j], 0), reverse=0)
    check(schedule(X, up), lambda x: filtered(x)[::-1].cumsum(0)[::-1], *TABLES)


def test_edit_distance_keeps_two_rows():
    A, B = cn.placeholder((m,), "uint8", name="A"), cn.placeholder((n,), "uint8", name="B")

    def cell(D, i, j):
        change = D[i - 1, j - 1] + (A[i - 1] != B[j - 1])
        return cn.where((i == 0) | (j == 0), i + j, cn.minimum(change, cn.minimum(D[i - 1, j], D[i, j - 1]) + 1))

    D = cn.recurrence((m + 1, n + 1), "int32", cell, name="D")
    s = schedule(A, B, cn.compute((), lambda: D[m, n]))
    assert str(temporaries(s)["D"]) == "(2, n + 1)"
    known = {(b"kitten", b"sitting"): 3, (b"", b"abc"): 3, (b"ab", b""): 2, (b"intention", b"execution"): 5}
    calls = [tuple(np.frombuffer(word, np.uint8) for word in pair) for pair in known]
    check(s, lambda a, b: known[a.tobytes(), b.tobytes()], *calls)


def test_a_selective_scan_reads_its_state_in_a_reduction():
    A, k = cn.placeholder((m, 3), name="A"), cn.reduce_axis(3)
    H = cn.recurrence(
        (m, n, 3), "float32", lambda H, t, d, q: cn.where(t > 0, A[t, q] * H[t - 1, d, q], 0) + X[t, d], name="H"
    )
    s = schedule(A, X, cn.compute((m, n), lambda t, d: cn.reduce_sum(H[t, d, k] * k, k), name="Y"))

    def reference(a, x):
        h, y = np.zeros((x.shape[1], 3)), np.zeros_like(x)
        for t in range(len(x)):
            h = a[t] * h + x[t, :, None]
            y[t] = h @ np.arange(3)
        return y

    s.reverse_compute_at("Y", s.get_loops("H")[0])
    assert temporaries(s)["H"][0] in (1, 2)
    check(s, reference, *[(numbers(len(x), 3, low=-1, high=3), x) for (x,) in TABLES])


def test_a_table_over_intervals_with_one_reversed_axis():
    """The cheapest way to merge neighbours, as in a chain of matrix products."""

    def cost(C, i, j):
        k = cn.reduce_axis(j - i)
        return cn.where(i < j, cn.reduce_min(C[i, i + k] + C[i + k + 1, j], k) + V[i] * V[j], 0.0)

    def reference(v):
        c = np.zeros((len(v), len(v)))
        for i in reversed(range(len(v))):
            for j in range(i + 1, len(v)):
                c[i, j] = min(c[i, i:j] + c[i + 1 : j + 1, j]) + v[i] * v[j]
        return c

    check(schedule(V, cn.recurrence((n, n), "float32", cost, reverse=[0])), reference, *vectors(0, 1, 7))


def test_a_read_at_a_loaded_index_that_is_guarded_to_be_earlier():
    P = cn.placeholder((n,), "int32", name="P")
    depth = cn.recurrence((n,), "int32", lambda D, i: cn.where((P[i] >= 0) & (P[i] < i), D[P[i]] + 1, 0))
    check(schedule(P, depth), lambda p: [0, 1, 1, 2, 0, 3], (np.array([-1, 0, 0, 2, 5, 3], np.int32),))


def test_a_recurrence_rounds_to_its_type_at_every_step():
    Y = cn.recurrence((n,), "float16", lambda Y, i: cn.where(i > 0, Y[i - 1], 2046.0) + V[i])
    check(schedule(V, Y), lambda v: [2047, 2048, 2048, 2048], (np.ones(4, np.float32),))


def test_an_lstm():
    W, k = cn.placeholder((2 * n, 4 * n), name="W"), cn.reduce_axis(n)

    def step(t, state):
        h, c = state
        gates = cn.compute((4 * n,), lambda g: cn.reduce_sum(X[t, k] * W[k, g] + h[k] * W[n + k, g], k))

        def cell(j):
            keep, add, show = (cn.sigmoid(gates[part * n + j]) for part in range(3))
            new = keep * c[j] + add * cn.tanh(gates[3 * n + j])
            return show * cn.tanh(new), new

        return cn.compute((n,), cell)

    def reference(x, w):
        h = c = np.zeros(x.shape[1])
        shown = np.zeros(x.shape)
        for t, row in enumerate(x):
            gates = (np.append(row, h) @ w).reshape(4, -1)
            keep, add, show = 1 / (1 + np.exp(-gates[:3]))
            c = keep * c + add * np.tanh(gates[3])
            h = shown[t] = show * np.tanh(c)
        return shown

    zeros = cn.compute((n,), lambda j: 0.0)
    s = schedule(X, W, cn.iterate(step, (zeros, zeros), m, history=True)[0])
    assert not any("m" in str(shape) for shape in temporaries(s).values())
    calls = [(abs(x), numbers(2 * x.shape[1], 4 * x.shape[1], low=0) / 64) for (x,) in TABLES[:4]]
    check(s, reference, *calls, rtol=1e-5)


def test_a_symbolic_count_of_steps_takes_the_storage_of_two():
    s = schedule(X, count, jacobi())
    assert not any("count" in str(shape) for shape in temporaries(s).values())
    kernel = check(s, relaxed, *GRIDS)
    with pytest.raises(cn.CinnError, match="count"):
        kernel(numbers(2, 2), -1)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_constant_count_with_and_without_history(steps):
    def reference(x):
        return relaxed(x, steps), np.reshape([relaxed(x, t + 1) for t in range(steps)], (steps, *x.shape))

    check(schedule(X, jacobi(steps), jacobi(steps, history=True)), reference, *TABLES[:3])


def test_the_size_of_the_program_does_not_depend_on_the_steps():
    few, many = (schedule(X, jacobi(steps)).module for steps in (100, 1000000))
    assert len(serialize.dumps(many)) < 1.02 * len(serialize.dumps(few))
    assert len(cn.build(many).source) < 1.1 * len(cn.build(few).source)


def test_parts_of_the_state_may_swap_stay_or_be_replaced():
    twice = cn.compute((n,), lambda i: V[i] * 2)

    def step(t, state):
        a, b, same, _, total = state
        return b, a + b, same, twice, total + a.sum()

    def reference(v, steps):
        a, b, last, total = v, v * 2, v, 0
        for _ in range(steps):
            a, b, last, total = b, a + b, v * 2, total + a.sum()
        return a, b, v, last, total

    results = cn.iterate(step, (V, twice, V, V, cn.compute((), lambda: 0.0)), count)
    check(schedule(V, count, *results), reference, (numbers(5), 0), (numbers(5), 1), (numbers(3), 6), (numbers(0), 2))


@pytest.mark.parametrize("inner", [3, None])
def test_nested_iterates(inner):
    def step(t, u):
        def shifted(k, w):
            return cn.compute((n,), lambda i: cn.where(i > 0, w[i - 1], u[i]) + k - t)

        return cn.iterate(shifted, u * 2, inner or n)

    def reference(u, steps):
        for t in range(steps):
            w = u * 2
            for k in range(inner or len(u)):
                w = np.append(u[:1], w[:-1]) + k - t
            u = w
        return u

    s = schedule(V, count, cn.iterate(step, V, count))
    check(s, reference, (numbers(5), 0), (numbers(4), 5), (numbers(0), 2))


def test_a_step_may_hold_a_recurrence_a_scan_a_scatter_and_a_tuple_reduction():
    pair, r = cn.reducer(lambda a, b: (a[0] + b[0], cn.maximum(a[1], b[1])), (0, -99)), cn.reduce_axis(n)

    def step(t, u):
        swept = cn.recurrence((n,), "float32", lambda Y, i: u[i] - cn.where(i < n - 1, Y[i + 1], 0.0), reverse=0)
        binned = cn.scatter_add(cn.cumsum(swept, 0), (n,), lambda i: ((i // 2,), u[i] + t))
        total, top = cn.compute((), lambda: pair((u[r], u[r]), r))
        return (binned + total - top) % 17

    def reference(u, steps):
        for t in range(steps):
            signs = (-1) ** np.arange(len(u))
            binned = ((u * signs)[::-1].cumsum()[::-1] * signs).cumsum()
            np.add.at(binned, np.arange(len(u)) // 2, u + t)
            u = (binned + u.sum() - u.max()) % 17
        return u

    s = schedule(V, count, cn.iterate(step, V, count))
    assert not any("count" in str(shape) for shape in temporaries(s).values())
    check(s, reference, (numbers(7), 4), (numbers(1), 1), (numbers(2), 0))


def test_the_result_can_be_stored_over_the_first_state():
    U = jacobi()
    group, x = cn.TensorGroup([U]), numbers(4, 5)
    group.share_buffer(X, U)
    kernel = cn.build(schedule(count, U, group=group))
    for steps in (0, 3):
        expected = relaxed(x.copy(), steps)
        kernel(steps, x)
        np.testing.assert_array_equal(x, expected)


def test_whole_tensors_mix_with_the_counter():
    def step(t, u):
        return cn.where(t % 2 == 0, u + X[t] * t, u * X[t, 0])

    def reference(x, v):
        for t, row in enumerate(x):
            v = v * row[0] if t % 2 else v + row * t
        return v

    check(schedule(X, V, cn.iterate(step, V, m)), reference, (numbers(5, 3), numbers(3)), (numbers(0, 2), numbers(2)))


def test_a_count_too_large_for_an_input_is_refused_at_the_call():
    s = schedule(X, count, cn.iterate(lambda t, u: cn.compute((n,), lambda j: u[j] + X[t, j]), X.sum(0), count))
    kernel = check(s, lambda x, steps: x.sum(0) + x[:steps].sum(0), (numbers(3, 4), 3), (numbers(0, 2), 0))
    with pytest.raises(cn.CinnError, match="X"):
        kernel(numbers(3, 4), 4)


def earlier_or_not(Y, i):
    r = cn.reduce_axis(i + 1)
    return cn.reduce_sum(Y[r], r)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (
            lambda Y, i: cn.where(i < n - 1, Y[i + 1], 0.0),
            {},
            "Y[0] reads Y[1], which does not come earlier (with n = 2)",
        ),
        (lambda Y, i: Y[i] + 1, {}, "Y[0] reads Y[0], which does not come earlier"),
        (lambda Y, i: cn.where(i > 0, Y[i - 1], 0.0), {"reverse": 0}, "Y[1] reads Y[0], which does not come earlier"),
        (lambda Y, i: cn.where(i > 3, Y[n - i], 0.0), {}, "Y[4] reads Y[4], which does not come earlier (with n = 8)"),
        (earlier_or_not, {}, "reads Y[0], which does not come earlier"),
        (lambda Y, i: Y[V[i].astype("int32")], {}, "as far as can be proved"),
        (lambda Y, i: Y[i - 1], {}, "at i = 0 the index is -1"),
        (lambda Y, i: (Y * 2)[0], {}, "is a whole tensor that is made from Y"),
        (lambda i: 0.0, {}, "The function of Y must take"),
        (lambda Y, i: (0.0, 1.0), {}, "cn.iterate"),
        (lambda Y, i: None, {}, "Is a `return` missing"),
        (lambda Y, i: 0.0, {"reverse": 1}, "does not name one of 1 axes"),
        (lambda Y, i: 0.0, {"reverse": True}, "reverse"),
        (lambda Y, i: V[i], {"dtype": "int32"}, "gave a float"),
    ],
)
def test_bad_recurrences(fn, options, message):
    with raises(cn.DefinitionError, message):
        cn.recurrence(**{"shape": (n,), "dtype": "float32", "fn": fn, "name": "Y", **options})


@pytest.mark.parametrize(
    ("step", "state", "steps", "message"),
    [
        (lambda t, u: u.sum(0), X, 2, "its state from float32[m, n] to float32[n]"),
        (lambda t, u: cn.compute((n, m), lambda j, i: u[i, j]), X, 2, "from float32[m, n] to float32[n, m]"),
        (lambda t, u: (u[0], u[1] > 0), (X, V), 2, "part 1 of its state from float32[n] to bool[n]"),
        (lambda t, u: cn.compute((t,), lambda i: 0.0), V, 2, "shape"),
        (lambda t, u: u[0], (X, V), 2, "must return a tuple of 2 tensors"),
        (lambda t, u: (u,), V, 2, "must return one tensor"),
        (lambda t, u: u[0], V, 2, "must be a tensor"),
        (lambda u: u, V, 2, "the step's number and the state"),
        (lambda t, u: u, 0.0, 2, "must be a tensor"),
        (lambda t, u: u, (), 2, "no tensors"),
        (lambda t, u: cn.iterate(lambda k, w: w, u, t), V, 2, "an expression of Vars, not t"),
        (lambda t, u: u, V, -1, "count"),
        (lambda t, u: u, V, 2.5, "count"),
        (lambda t, u: u, V, V[0].astype("int64"), "count"),
    ],
)
def test_bad_iterates(step, state, steps, message):
    with raises(cn.DefinitionError, message):
        cn.iterate(step, state, steps)


@pytest.mark.parametrize("uses", ["counter", "state"])
def test_a_stage_of_a_step_cannot_be_used_outside(uses):
    leaked = []

    def step(t, u):
        leaked.append(V + t if uses == "counter" else u * 2)
        return u + leaked[0]

    result = cn.iterate(step, V, 3)
    with raises(cn.DefinitionError, "Return it in the state"):
        schedule(V, result + leaked[0])
