"""Sliding windows. The interpreter computes whole tiles, so what is skipped is counted in the lowered program."""

import contextlib
import itertools
import pickle
import random

import numpy as np
import pytest
from support.checks import IMAGES, blur, blurred, check, matrices, numbers, refused, schedule, temporaries, vectors

import cinnpy as cn
from cinnpy.ir.expr import Const
from cinnpy.ir.expr.walk import substitute
from cinnpy.ir.nodes.stmt import For, If, Store
from cinnpy.ir.passes.pipeline import lower_to_program

n = cn.Var("n")
A = cn.placeholder((n,), name="A")
P = cn.compute((n,), lambda i: A[i] * 2, name="P")


def count_stores(s, name):
    """How often a program of constant sizes writes to a buffer."""

    def count(body, point):
        total = 0
        for stmt in body:
            if isinstance(stmt, For):
                start, stop = (substitute(x, point).value for x in (stmt.start, stmt.stop))
                total += sum(count(stmt.body, {**point, stmt.var: Const(k)}) for k in range(start, stop))
            elif isinstance(stmt, If):
                total += count(stmt.then if substitute(stmt.condition, point).value else stmt.otherwise, point)
            elif isinstance(stmt, Store):
                total += stmt.place.buffer.name == name
            else:
                total += sum(count(inner, point) for inner in stmt.bodies)
        return total

    return sum(count(nest.body, {}) for nest in lower_to_program(s.module).nests)


def sliding_blur(shape=None, depth=1):
    s = schedule(*blur(shape))
    outer, _ = s.split(s.get_loops("Y")[0], [-1, 4])
    s.compute_at("X", s.get_loops("Y")[depth])
    s.store_at("X", outer)
    return s


def test_rows_slide_through_a_ring():
    s = sliding_blur()
    s.parallel(s.get_loops("Y")[0])
    for block in "XY":
        s.vectorize(s.get_loops(block)[-1], 8)
    assert str(temporaries(s)["X"]) == "(4, w)"
    kernel = check(s, blurred, *IMAGES, *matrices((43, 37)))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel))(*IMAGES[3]), blurred(*IMAGES[3]))


@pytest.mark.parametrize("depth", [1, 2])
def test_each_element_is_computed_once_for_each_strip(depth):
    s = sliding_blur((7, 5), depth)
    assert temporaries(s) == {"X": (4, 5)}
    assert count_stores(s, "X") == (4 + 2 + 3 + 2) * 5
    check(s, blurred, *matrices((9, 7)))


def test_the_window_goes_on_across_the_parts_of_a_split():
    s = sliding_blur((8, 5))
    s.split(s.get_loops("Y")[1], [2, 2])
    assert count_stores(s, "X") == 2 * (4 + 2) * 5
    check(s, blurred, *matrices((10, 7)))


def test_a_window_slides_in_two_directions():
    X = cn.placeholder((8, 9), name="X")
    Q = cn.compute(X.shape, lambda y, x: X[y, x] * 2, name="Q")
    s = schedule(X, cn.compute((7, 7), lambda y, x: Q[y, x] - Q[y + 1, x + 2], name="B"))
    outer, _ = s.split(s.get_loops("B")[0], [1, -1])
    s.compute_at(Q, s.get_loops("B")[-1])
    s.store_at(Q, outer)
    assert temporaries(s) == {"Q": (2, 9)} and count_stores(s, "Q") == 8 * 9
    check(s, lambda x: 2 * (x[:-1, :-2] - x[1:, 2:]), *matrices((8, 9)))


@pytest.mark.parametrize(
    ("fn", "reference"),
    [
        (lambda i: P[n - 1 - i] - P[cn.maximum(n - 3 - i, 0)], lambda p, i: p[::-1] - p[np.maximum(i[::-1] - 2, 0)]),
        (lambda i: cn.where(i > 0, P[i - 1], 0.0) - P[i], lambda p, i: np.append(0, p)[:-1] - p),
        (lambda i: P[i // 3], lambda p, i: p[i // 3]),
        (lambda i: P[0] + i, lambda p, i: p[:1] + i),
    ],
)
def test_windows_that_move_backwards_unevenly_or_not_at_all(fn, reference):
    s = schedule(A, cn.compute((n,), fn, name="B"))
    outer, inner = s.split(*s.get_loops("B"), [-1, 7])
    s.compute_at(P, inner)
    s.store_at(P, outer)
    check(s, lambda a: reference(a * 2, np.arange(len(a))), *vectors(0, 1, 2, 7, 23))


@pytest.mark.parametrize("reduction_first", [False, True])
def test_a_reduction_slides_through_a_window_of_symbolic_width(reduction_first):
    k, m = cn.Var("k"), cn.Var("m")
    M, W = cn.placeholder((n, m), name="M"), cn.placeholder((k,), name="W")
    r, t = cn.reduce_axis(m), cn.reduce_axis(k)
    S = cn.compute((n,), lambda i: cn.reduce_sum(M[i, r], r), name="S")
    s = schedule(M, W, cn.compute((n - k + 1,), lambda i: cn.reduce_sum(S[i + t] * W[t], t), name="B"))
    outer, inner = s.split(s.get_loops("B")[0], [2, -1])
    s.compute_at(S, inner)
    s.store_at(S, outer)
    if reduction_first:
        s.reorder(s.get_loops(S)[:1:-1])
    calls = [(numbers(13, 4), numbers(width)) for width in (1, 3, 13)]
    check(s, lambda a, w: np.correlate(a.sum(1), w), *calls)


def test_what_cannot_be_stored_at_a_loop():
    s = schedule(*blur())
    outer, inner = s.split(s.get_loops("Y")[0], [-1, 4])
    with refused(s, "X is computed outside the loops of its consumers", "compute_at"):
        s.store_at("X", outer)
    with refused(s, "Y is an output"):
        s.store_at("Y", outer)
    s.compute_at("X", inner)
    for loop in (inner, s.get_loops("X")[-1], s.get_loops("Y")[-1]):
        with refused(s, "X is computed at y_1", "further out"):
            s.store_at("X", loop)
    for step in ("parallel", "vectorize"):
        other = s.copy()
        getattr(other, step)(inner)
        with refused(other, "cannot slide along y_1"):
            other.store_at("X", outer)

    s = schedule(A, cn.compute((n,), lambda i: -P[i], name="B"))
    outer, inner = s.split(*s.get_loops("B"), [-1, 4])
    s.compute_at(P, inner)
    with refused(s, "nothing to keep"):
        s.store_at(P, outer)

    s = schedule(*blur(), target="cuda")
    with refused(s, "on the GPU", '"shared"'):
        s.store_at("X", s.get_loops("Y")[0])


def test_a_later_step_that_would_undo_the_window_is_refused():
    s = sliding_blur()
    outer, inner, _ = s.get_loops("Y")
    steps = [("parallel", inner), ("vectorize", inner), ("split", outer, [-1, 2]), ("fuse", [outer, inner])]
    for name, *args in [*steps, ("reorder", [inner, outer]), ("compute_at", "X", outer)]:
        with refused(s, "the earlier store_at at y_0 would no longer hold", "call store_at last"):
            getattr(s, name)(*args)
    s.compute_inline("X")
    check(s, blurred, *IMAGES)


def random_step(s, rng):
    block = rng.choice(s.get_all_blocks())
    loops = s.get_loops(block)
    loop, at = rng.choice(loops), rng.randrange(len(loops))
    steps = [
        ("split", loop, rng.choice([[-1, 2], [-1, 3], [2, -1]])),
        ("fuse", loops[at : at + 2]),
        ("reorder", loops[at : at + 2][::-1]),
        (rng.choice(["parallel", "unroll", "vectorize"]), loop),
        (rng.choice(["compute_at", "store_at"]), rng.choice(s.get_all_blocks()), loop),
        ("cache_write", block, "local"),
        ("transform_layout", "X", lambda y, x: (x // 2, y // 2, y % 2, x % 2)),
    ]
    name, *args = rng.choice(steps)
    getattr(s, name)(*args)


@pytest.mark.parametrize("seed", range(12))
def test_later_steps_are_refused_or_stay_right(seed):
    rng = random.Random(seed)
    s = sliding_blur(depth=1 + seed % 2)
    wanted = len(s.trace) + 4
    for _ in itertools.takewhile(lambda _: len(s.trace) < wanted, range(60)):
        with contextlib.suppress(cn.ScheduleError):
            random_step(s, rng)
    assert len(s.trace) == wanted, "too few steps were accepted to test anything"
    check(s, blurred, *IMAGES, interpret=False)
