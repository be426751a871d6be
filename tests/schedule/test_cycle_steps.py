"""Schedules of recurrences and iterates: what dependences allow, `skew`, and folded storage."""

import re

import numpy as np
import pytest
from support.checks import PLACES, check, numbers, raises, refused, schedule, spread, target_of, temporaries
from support.cuda import DEVICES
from support.cycles import (
    GRIDS,
    TABLES,
    X,
    best_path,
    count,
    filtered,
    iir,
    jacobi,
    jacobi_on_the_gpu,
    m,
    n,
    path_sums,
    relaxed,
)

import cinnpy as cn


def halved(Y):
    return cn.compute((m, n), lambda t, j: Y[t, j] / 2, name="Z")


@pytest.mark.parametrize("place", PLACES)
def test_the_independent_axis_of_a_filter_runs_concurrently(place):
    s = schedule(X, halved(iir()), target=target_of(place))
    t, j = s.get_loops("Y")
    outer, inner = s.split(j, [-1, 8])
    s.reorder([outer, t, inner] if place == "cpu" else [outer, inner, t])
    s.reverse_compute_at("Z", t)
    if place == "cpu":
        s.parallel(outer)
        s.vectorize(inner)
        assert temporaries(s) == {"Y": (2, 8)}
    else:
        s.bind(outer, "blockIdx.x")
        s.bind(inner, "threadIdx.x")
    check(s, lambda x: filtered(x) / 2, *TABLES, place=place)


def test_a_filter_is_computed_at_its_consumer_in_whole_columns():
    s = schedule(X, halved(iir()))
    t, j = s.get_loops("Z")
    s.reorder([j, t])
    s.compute_at("Y", j)
    s.parallel(j)
    s.unroll(s.split(s.get_loops("Y")[-1], [-1, 3])[1])
    assert "n" not in str(temporaries(s))
    check(s, lambda x: filtered(x) / 2, *TABLES)


def test_a_filter_with_cached_and_laid_out_buffers():
    s = schedule(X, iir())
    t, j = s.get_loops("Y")
    s.compute_at(s.cache_read("Y", "X", "local"), t)
    s.reverse_compute_at(s.cache_write("Y", "global"), t)
    s.transform_layout("Y", lambda t, j: (j // 4, t, j % 4))
    s.storage_align("Y", 0, 8, 1)
    s.prefetch("X_local", "X", t, 2)
    s.cache_read("Y", "Y_global", "local")
    s.vectorize(j, 4)
    assert "m" not in str(temporaries(s))
    check(s, filtered, *TABLES)


def test_what_a_filter_refuses():
    s = schedule(X, halved(iir()))
    t, _ = s.get_loops("Y")
    with refused(s, "0] needs Y[0, 0] (with m = ", "another iteration of t", "which allows `s.parallel(j)`"):
        s.parallel(t)
    with refused(s, "must be stored"):
        s.compute_inline("Y")
    with refused(s):
        s.reverse_compute_inline("Z")
    with refused(s):
        s.rfactor(t)
    outer, inner = s.split(t, [-1, 4])
    with refused(s, "needs", "which would be computed after it"):
        s.reorder([inner, outer])


def follow(error, s, block):
    """Runs the steps that a refusal suggests."""
    names = {"s": s, **{loop.name: loop for loop in s.get_loops(block)}}
    steps = re.findall("`(.+?)`", str(error).rpartition("\n")[2])
    assert "s.skew" in steps[0]
    for step in steps:
        exec(step, names)
    return names


@pytest.mark.parametrize(
    ("attempt", "elements"),
    [
        (lambda s, i, j: s.parallel(i), "D[1, 0] needs D[0, 0]"),
        (lambda s, i, j: s.vectorize(j, 4), "D[0, 1] needs D[0, 0]"),
        (lambda s, i, j: s.vectorize(s.split(j, [-1, 4])[1]), "D[0, 1] needs"),
        (lambda s, i, j: s.parallel(s.tile(i, j, 2, 4)[0]), "D[2, 0] needs D[1, 0]"),
        (lambda s, i, j: s.vectorize(s.tile(i, j, 4, 8)[3]), "D[0, 1] needs D[0, 0]"),
    ],
)
def test_the_suggested_wavefront_works(attempt, elements):
    s = schedule(X, best_path())
    start = s.copy()
    with raises(cn.ScheduleError, elements) as caught:
        attempt(s, *s.get_loops("D"))
    s = start if "in place of the split" in str(caught.value) else s
    follow(caught.value, s, "D")
    assert re.search("parallel|vectorized", str(s))
    np.testing.assert_array_equal(cn.interpret(s)(numbers(9, 21)), path_sums(numbers(9, 21)))


@pytest.mark.parametrize("tiled", [False, True])
def test_a_wavefront_in_lanes_or_of_tiles_in_threads(tiled):
    s = schedule(X, best_path())
    loops = s.get_loops("D")
    i, j = s.skew(*(s.tile(*loops, 2, 4)[:2] if tiled else loops), 1)
    s.reorder([j, i])
    s.parallel(i) if tiled else s.vectorize(i, 4)
    check(s, path_sums, *TABLES)


def test_the_suggested_skew_is_steep_enough_to_tile():
    reach = 3

    def element(Y, i, j):
        return X[i, j] + cn.where((i > 0) & (j + reach < n), Y[i - 1, j + reach], 0.0)

    s = schedule(X, cn.recurrence((m, n), "float32", element, name="Y"))
    plain = cn.interpret(s)
    with raises(cn.ScheduleError, f"s.skew(i, j, {reach})") as caught:
        s.tile(*s.get_loops("Y"), 4, 4)
    names = follow(caught.value, s, "Y")
    s.tile(names["i"], names["j"], 4, 4)
    check(s, plain, *TABLES)


@pytest.mark.parametrize("factor", [2, -1])
def test_a_skew_alone_changes_no_result(factor):
    s = schedule(X, halved(best_path()))
    i, j = s.skew(*s.get_loops("D"), factor)
    if factor < 0:
        with refused(s, "needs"):
            s.reorder([j, i])
    s.reverse_compute_at("Z", i)
    s.split(s.fuse([*s.split(j, [-1, 4])]), [3, -1])
    check(s, lambda x: path_sums(x) / 2, *TABLES)


def test_bad_skews():
    r = cn.reduce_axis(n, name="r")
    s = schedule(X, best_path(), cn.compute((m,), lambda i: cn.reduce_sum(X[i, r], r), name="S"))
    i, j = s.get_loops("D")
    for arguments, phrase in [
        ((j, i, 1), "is not inside"),
        ((i, i, 1), "is not inside"),
        ((i, j, 0.5), "whole number"),
        ((i, "j", 1), "expected a loop"),
        ((*s.get_loops("S"), 1), "the accumulator of S"),
    ]:
        with refused(s, phrase):
            s.skew(*arguments)
    s.skew(i, j, 1)
    with refused(s, "skew consumed it"):
        s.unroll(j)


@pytest.mark.parametrize("parallel", [False, True])
def test_time_tiling(parallel):
    s = schedule(X, count, jacobi())
    s.compute_inline("U_before")
    t, i, _ = s.get_loops("U_steps")
    with refused(s, "which would be computed after it", "s.skew(t, i, 1)"):
        s.tile(t, i, 4, 3)
    steps, rows, _, _ = s.tile(*s.skew(t, i, 1), 4, 3)
    if parallel:
        steps, rows = s.skew(steps, rows, 1)
        s.reorder([rows, steps])
        s.parallel(steps)
    assert temporaries(s)["U_steps"][0] == 2
    check(s, relaxed, *GRIDS, (numbers(14, 3), 11))


def test_the_stages_of_a_step_are_scheduled_like_any_others():
    s = schedule(X, count, jacobi())
    t, i, j = s.get_loops("U_steps")
    strip, row = s.split(i, [-1, 4])
    s.compute_at("U_before", row)
    s.store_at("U_before", strip)
    s.parallel(strip)
    s.vectorize(j, 4)
    with refused(s, "needs U_steps["):
        s.parallel(t)
    with refused(s):
        s.compute_at("U_before", s.get_loops("U")[0])
    check(s, relaxed, *GRIDS)


def solver(target="cpu"):
    L = cn.placeholder((m, m), name="L")

    def element(Y, i, j):
        r = cn.reduce_axis(i, name="r")
        return X[i, j] - cn.reduce_sum(L[i, r] * Y[r, j], r, name="dot")

    return schedule(L, X, cn.recurrence((m, n), "float32", element, name="Y"), target=target)


def check_solver(s, place="cpu"):
    def reference(lower, x):
        return np.linalg.solve(np.tril(lower, -1) + np.eye(len(x)), x).round()

    check(s, reference, *[(numbers(len(x), len(x), low=-1, high=2), x) for (x,) in TABLES], place=place)


@pytest.mark.parametrize("how", ["columns", "rfactor"])
def test_a_triangular_solve(how):
    s = solver()
    i, j, r = s.get_loops("dot")
    with refused(s, "needs Y["):
        s.parallel(i)
    if how == "columns":
        outer, _ = s.split(j, [-1, 4])
        s.reorder([outer, i])
        s.parallel(outer)
        s.compute_at("dot", i)
        *_, lane, r = s.get_loops("dot")
        s.reorder([r, lane])
        s.vectorize(lane)
    else:
        lane = s.split(r, [-1, 4])[1]
        s.rfactor(lane, 2)
        s.vectorize(lane)
    check_solver(s)


def test_a_scan_inside_a_step_is_made_parallel():
    s = schedule(X, count, cn.iterate(lambda t, u: cn.cumsum(u, 1, name="S") % 5, X, count))
    plain = cn.interpret(s)
    chunk, _ = s.split(s.get_loops("S")[-1], [-1, 4])
    s.rfactor(chunk)
    s.parallel(chunk)
    check(s, plain, *GRIDS)


@pytest.mark.parametrize("define", [iir, lambda: jacobi(3)])
def test_the_output_of_a_cycle_may_be_the_array_of_its_input(define):
    kernel, x = cn.build(schedule(X, define())), numbers(5, 9)
    expected = kernel(x)
    kernel(x, x)
    np.testing.assert_array_equal(x, expected)


def flash_attention(target, block=4, width=3):
    """Causal, in one pass over blocks of keys."""
    Q, K, V = (cn.placeholder((n, width), name=name) for name in "QKV")
    d, r = cn.reduce_axis(width, name="d"), cn.reduce_axis(block, name="r")

    def step(t, state):
        top, total, out = state

        def key(k):
            return cn.minimum(t * block + k, n - 1)

        def score(i, k):
            return cn.where(t * block + k <= i, cn.reduce_sum(Q[i, d] * K[key(k), d], d, name="dot"), -np.inf)

        S = cn.compute((n, block), score, name="S")
        new = cn.compute((n,), lambda i: cn.maximum(top[i], cn.reduce_max(S[i, r], r, name="max")), name="top")
        P = cn.compute((n, block), lambda i, k: cn.exp(S[i, k] - new[i]), name="P")
        scale = cn.compute((n,), lambda i: cn.exp(top[i] - new[i]), name="scale")
        total = cn.compute((n,), lambda i: total[i] * scale[i] + cn.reduce_sum(P[i, r], r, name="sum"), name="total")
        mix = cn.compute((n, width), lambda i, c: cn.reduce_sum(P[i, r] * V[key(r), c], r), name="mix")
        return new, total, cn.compute((n, width), lambda i, c: out[i, c] * scale[i] + mix[i, c], name="out")

    start = (
        *cn.compute((n,), lambda i: (-np.inf, 0.0), name="first"),
        cn.compute((n, width), lambda i, c: 0.0, "zero"),
    )
    _, total, out = cn.iterate(step, start, (n + block - 1) // block, name="F")
    return schedule(Q, K, V, cn.compute((n, width), lambda i, c: out[i, c] / total[i], name="O"), target=target)


def attended(q, k, v):
    weights = np.tril(np.exp(q.astype(float) @ k.T))
    return weights @ v / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("place", PLACES)
def test_flash_attention(place):
    s = flash_attention(target_of(place))
    for name in ("first_0", "first_1", "zero", "F_1", "F_2"):
        s.compute_inline(name)
    t, i, _ = s.get_loops("F_2_steps")
    tile, _ = s.split(i, [-1, 8])
    for name in ("F_0_steps", "F_1_steps"):
        with refused(s, "read in the next step", "simple_compute_at"):
            s.compute_at(name, tile)
        s.split(s.get_loops(name)[1], [-1, 8])
        s.simple_compute_at(name, tile)
    for block in reversed(s.get_all_blocks()):
        if s.get_loops(block)[0] == t and "steps" not in block.name:
            s.compute_at(block, tile)
    s.reorder([tile, t])
    s.reverse_compute_at("O", tile)
    if place == "cpu":
        s.parallel(tile)
        s.vectorize(s.get_loops("P")[-1])
    else:
        s.bind(tile, "blockIdx.x")
        for block in s.get_all_blocks():
            s.bind(s.get_loops(block)[1 if block.name == "O" else 2], "threadIdx.x")
    assert all(isinstance(extent, int) for shape in temporaries(s).values() for extent in shape), temporaries(s)
    calls = [[numbers(size, 3, low=1, high=4, seed=seed) for seed in range(3)] for size in (0, 1, 8, 19)]
    check(s, attended, *calls, place=place, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_wavefront_among_the_threads_of_a_block(device):
    s = schedule(X, best_path(), target="cuda")
    i, j = s.skew(*s.get_loops("D"), 1)
    s.reorder([j, i])
    s.bind(s.split(i, [-1, 4])[1], "threadIdx.x")
    assert "__syncthreads" in check(s, path_sums, *TABLES, place=device).source


@pytest.mark.parametrize("device", DEVICES)
def test_a_wavefront_of_tiles_is_one_launch_for_each_diagonal(device):
    s = schedule(X, best_path(), target="cuda")
    rows, columns, i, j = s.tile(*s.get_loops("D"), 2, 4)
    for outer, inner, axis in [(rows, columns, "blockIdx.x"), (i, j, "threadIdx.x")]:
        outer, inner = s.skew(outer, inner, 1)
        s.reorder([inner, outer])
        s.bind(outer, axis)
    check(s, path_sums, *TABLES, place=device)


@pytest.mark.parametrize("device", DEVICES)
def test_the_host_runs_the_steps_of_an_iterate(device):
    kernel = check(jacobi_on_the_gpu(), relaxed, *GRIDS, place=device)
    for got, call in zip(kernel.map(*zip(*GRIDS, strict=True)), GRIDS, strict=True):
        np.testing.assert_array_equal(got, relaxed(*call))


def test_gpu_blocks_cannot_wait_for_each_other_inside_a_launch():
    s = schedule(X, count, jacobi(), target="cuda")
    s.compute_inline("U_before")
    spread(s, "U")
    t, i, _ = s.get_loops("U_steps")
    s.split(t, [-1, 2])
    s.bind(i, "blockIdx.x")
    with raises(cn.ScheduleError, "blocks cannot wait for each other"):
        cn.build(s, emulate=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_stays_in_shared_memory_for_all_its_steps(device):
    A = cn.placeholder((m, 16), name="A")

    def step(t, u):
        return cn.compute(A.shape, lambda i, j: u[i, (j + 1) % 16] * 2 + u[i, j])

    s = schedule(A, count, cn.iterate(step, A, count, name="U"), target="cuda")
    plain = cn.interpret(s)
    s.compute_inline("U_before")
    t, i, j = s.get_loops("U_steps")
    s.reorder([i, t])
    s.reverse_compute_at("U", i)
    s.set_buffer("U_steps", "shared")
    s.bind(i, "blockIdx.x")
    for loop in (j, s.get_loops("U")[-1]):
        s.bind(loop, "threadIdx.x")
    assert np.prod(temporaries(s)["U_steps"]) == 2 * 16
    check(s, plain, (numbers(3, 16), 3), (numbers(2, 16), 0), place=device)
