"""Loops that carry state, drawn in many shapes. The rules must keep the unscheduled result, and find parallel work."""

import random
import sys

import numpy as np
import pytest
from support.cuda import DEVICES, build_on
from support.paths import ROOT

import cinnpy as cn
from cinnpy import ops
from cinnpy.cost import processor

sys.path.insert(0, str(ROOT / "benchmarks"))
import carried_work as work

AFFINE = cn.reducer(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (1.0, 0.0), commutative=False)


def clamped(u, *at):
    return u[tuple(cn.minimum(cn.maximum(x, 0), n - 1) for x, n in zip(at, u.shape, strict=True))]


def biquad(x):
    def sample(y, *at):
        def before(k):
            return cn.where(at[-1] >= k, y[*at[:-1], at[-1] - k], 0.0)

        return x[at] + 0.5 * before(1) - 0.25 * before(2)

    return cn.recurrence(x.shape, x.dtype, sample)


def table(cost, back=False):
    """Dynamic time warping, for each leading index."""
    step, (m, n) = 1 if back else -1, cost.shape[-2:]

    def cell(D, *at):
        def near(a, b):
            i, j = at[-2] + a * step, at[-1] + b * step
            return cn.where((i >= 0) & (i < m) & (j >= 0) & (j < n), D[*at[:-2], i, j], 0.0)

        return cost[at] + cn.minimum(cn.minimum(near(1, 0), near(0, 1)), near(1, 1))

    return cn.recurrence(cost.shape, cost.dtype, cell, reverse=(-2, -1) if back else ())


def diffused_error(x):
    def cell(E, i, j):
        above = cn.where((i > 0) & (j < x.shape[1] - 1), E[i - 1, j + 1], 0.0)
        return x[i, j] + 0.25 * above + 0.5 * cn.where(j > 0, E[i, j - 1], 0.0)

    return cn.recurrence(x.shape, x.dtype, cell)


def viterbi(emitted, moves):
    r = cn.reduce_axis(moves.shape[0])

    def best(V, t, j):
        return emitted[t, j] + cn.where(t > 0, cn.reduce_max(V[t - 1, r] + moves[r, j], r), 0.0)

    return cn.recurrence(emitted.shape, emitted.dtype, best)


def elimination(a):
    def entry(L, i, j):
        r = cn.reduce_axis(j)
        return cn.where(j < i, cn.tanh(a[i, j] - cn.reduce_sum(L[i, r] * L[j, r], r) / 100), 0.0)

    return cn.recurrence(a.shape, a.dtype, entry)


def smoothing(u, steps=9, radius=1):
    def step(t, u):
        def point(*at):
            moved = [(*at[:k], at[k] + d, *at[k + 1 :]) for k in range(u.ndim) for d in (-radius, radius)]
            return sum(clamped(u, *x) for x in moved) / len(moved)

        return cn.compute(u.shape, point)

    return cn.iterate(step, u, steps)


def wave(u, v):
    def step(t, state):
        now, before = state

        def point(i, j):
            return (
                2 * now[i, j] - before[i, j] + 0.1 * (clamped(now, i - 1, j) + clamped(now, i + 1, j) - 2 * now[i, j])
            )

        return cn.compute(u.shape, point), now

    return cn.iterate(step, (u, v), 7)


def periodic(u):
    m, n = u.shape
    return cn.iterate(lambda t, u: cn.compute((m, n), lambda i, j: (u[(i + 1) % m, j] + u[i, (j + 1) % n]) / 2), u, 6)


def power_iteration(a, x):
    def step(t, x):
        y = a @ x
        return y / cn.sqrt(ops.sum(y * y))

    return cn.iterate(step, x, 5)


def alternating(u):
    return cn.iterate(lambda t, u: work.iir_blur(u) + cn.cumsum(u, 1) / 100, u, 3)


def nested(u):
    m, n = u.shape

    def mirrored(k, v):
        return cn.compute(v.shape, lambda i, j: v[m - 1 - i, n - 1 - j] / 2 + u[i, j])

    return cn.iterate(lambda t, v: cn.iterate(mirrored, v, 3), u, 2)


def ordered_sum(x):
    r = cn.reduce_axis(x.shape[1])
    return cn.compute(x.shape[:1], lambda i: AFFINE((cn.sign(x[i, r]), x[i, r]), r))


# Each is a function, the shapes of its arguments, and the range of each extent.
KINDS = {
    "iir_blur": (work.iir_blur, "mn", (20, 90)),
    "biquad": (biquad, "bmn", (9, 40)),
    "selective_scan": (lambda x, d, a, b: work.selective_scan(x, abs(d), -abs(a), b, b), "btd btd dn btn", (5, 40)),
    "edit_distance": (lambda a, b: work.edit_distance(a > 0, b > 0), "m n", (30, 200)),
    "edit_distances": (lambda a, b: work.edit_distances(a > 0, b > 0), "pm pn", (17, 40)),
    "table": (table, "mn", (20, 90)),
    "table_backwards": (lambda x: table(x, back=True), "mn", (20, 90)),
    "tables": (table, "bmn", (17, 30)),
    "diffused_error": (diffused_error, "mn", (20, 90)),
    "viterbi": (viterbi, "tn nn", (17, 60)),
    "elimination": (elimination, "nn", (20, 70)),
    "solve": (lambda a, b: work.solve_lower(a / 50 + 1, b), "nn nm", (17, 70)),
    "smoothing_1d": (lambda u: smoothing(u, radius=2), "n", (9000, 20000)),
    "smoothing_2d": (smoothing, "mn", (100, 200)),
    "smoothing_3d": (smoothing, "kmn", (24, 40)),
    "jacobi": (lambda u: work.jacobi(u, 13), "mn", (100, 200)),
    "wave": (wave, "mn mn", (100, 200)),
    "periodic": (periodic, "mn", (100, 200)),
    "power_iteration": (power_iteration, "nn n", (40, 200)),
    "alternating": (alternating, "mn", (20, 60)),
    "lstm": (
        lambda x, h, a, b: work.lstm(x, h, h, *[ops.concatenate([w] * 4) for w in (a, b)], 0.0),
        "tbf bh hf hh",
        (8, 40),
    ),
    "affine_scan": (lambda x: cn.scan(AFFINE, (cn.sign(x), x), 0, reverse=True), "n", (70000, 90000)),
    "ordered_sum": (ordered_sum, "mn", (20, 300)),
    "nested": (nested, "mn", (20, 60)),
}
TIME_TILED = ["smoothing_1d", "smoothing_2d", "smoothing_3d", "jacobi", "wave"]


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    """So that small grids are tiled in time."""
    monkeypatch.setattr(processor, "host_caches", lambda: (32 << 10, 16 << 10, 16 << 20))


def drawn(name, target="cpu", is_symbolic=False):
    """Functions of the target that give the module, and the arguments of a call or two."""
    function, shapes, limits = KINDS[name]
    draw, letters = random.Random(f"{name} {target} {is_symbolic}"), sorted(set(shapes) - {" "})
    sizes = {x: draw.randint(*limits) for x in letters}
    extents = {x: cn.Var(x) for x in letters} if is_symbolic else sizes
    inputs = [cn.placeholder([extents[x] for x in shape]) for shape in shapes.split()]
    outputs = function(*inputs)
    tensors = [*inputs, *(outputs if isinstance(outputs, tuple) else [outputs])]
    hints = {extents[x]: sizes[x] for x in letters} if is_symbolic else None
    rng, every = np.random.default_rng(0), [sizes, {x: draw.randint(1, 3) for x in letters}][: 1 + is_symbolic]
    calls = [[rng.standard_normal([n[x] for x in shape], np.float32) / 4 for shape in shapes.split()] for n in every]
    return cn.auto_schedule(cn.lower("f", tensors, target), hints), cn.lower("f", tensors), calls


def assert_same(kernel, plain, calls):
    for arrays in calls:
        found, expected = np.asarray(kernel(*arrays)), np.asarray(cn.build(plain)(*arrays))
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_on_the_cpu(name, is_symbolic):
    s, plain, calls = drawn(name, is_symbolic=is_symbolic)
    assert "vectorized(" in str(s)
    if name in TIME_TILED:
        assert "skew" in str(s.trace) and "parallel(" in str(s)
    assert_same(cn.build(s), plain, calls)


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize(("number", "name"), list(enumerate(KINDS)))
def test_on_the_gpu(number, name, place, caplog):
    s, plain, calls = drawn(name, "cuda", is_symbolic=number % 3 == 0)
    assert "threadIdx.x" in str(s) and not caplog.text
    assert_same(build_on(place, s.module), plain, calls)


def test_a_cycle_that_is_left_in_one_gpu_thread_is_reported(caplog):
    X = cn.placeholder((500,))
    Y = cn.recurrence(X.shape, X.dtype, lambda Y, i: cn.where(i > 0, cn.tanh(Y[i - 1]), 0.0) + X[i], name="Y")
    cn.auto_schedule(cn.lower("f", [X, Y], "cuda"))
    assert "Y runs in one GPU thread" in caplog.text
