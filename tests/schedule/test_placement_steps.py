"""The primitives that move a block into the loops or the expression of another."""

import numpy as np
import pytest
from support.checks import (
    IMAGES,
    PLACES,
    blur,
    blurred,
    check,
    matmul,
    matrices,
    numbers,
    products,
    refused,
    schedule,
    spread,
    target_of,
    temporaries,
    vectors,
)

import cinnpy as cn

n = cn.Var("n")
A = cn.placeholder((n,), name="A")
P = cn.compute((n,), lambda i: A[i] * 2, name="P")


@pytest.mark.parametrize(("depth", "shape"), [(1, (6, 8)), (2, (3, 8)), (3, (3, 1))])
def test_compute_at_shrinks_the_producer_to_the_tile(depth, shape):
    s = schedule(*blur())
    loops = s.tile(*s.get_loops("Y"), 4, 8)
    s.compute_at("X", loops[depth])
    s.parallel(loops[0])
    s.vectorize(loops[-1])
    assert temporaries(s) == {"X": shape}
    check(s, blurred, *IMAGES)


def test_a_block_can_be_placed_again_and_its_new_loops_scheduled():
    s = schedule(*blur())
    outer, inner = s.split(s.get_loops("Y")[0], [-1, 3])
    s.compute_at("X", inner)
    s.compute_at("X", outer)
    s.vectorize(s.get_loops("X")[-1], 4)
    s.split(outer, [2, -1])
    check(s, blurred, *IMAGES)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("factor", [9, 10])
def test_tiles_that_straddle_rows(place, factor):
    s = schedule(*blur((12, 6)), target=target_of(place))
    s.fuse(s.get_loops("Y"))
    spread(s, "Y", threads=factor) if place != "cpu" else s.split(*s.get_loops("Y"), [-1, factor])
    s.compute_at("X", s.get_loops("Y")[0])
    check(s, blurred, *matrices((14, 8)), place=place)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_compute_at_needs_a_loop_that_holds_every_consumer(target):
    B, C = cn.compute((n,), lambda i: P[i] + 1, name="B"), cn.compute((n,), lambda i: P[i] - 1, name="C")
    s = schedule(A, B, C, target=target)
    with refused(s, "one of the loops of P itself"):
        s.compute_at(P, *s.get_loops(P))
    with refused(s, "C reads P, but is not inside i"):
        s.compute_at(P, *s.get_loops(B))
    with refused(s, "reverse_compute_at"):
        s.compute_at(B, *s.get_loops(P))
    spread(s, B)
    s.simple_compute_at(C, s.get_loops(B)[-1])
    s.compute_at(P, s.get_loops(B)[-1])
    check(s, lambda a: (a * 2 + 1, a * 2 - 1), *vectors(0, 11))


def test_an_output_is_neither_computed_twice_nor_in_part():
    pairs = cn.compute((n,), lambda i: P[i] + P[cn.maximum(i - 1, 0)], name="B")
    evens = cn.compute((n // 2,), lambda i: P[2 * i], name="B")
    for consumer, reason in ((pairs, "more than once"), (evens, "never compute")):
        s = schedule(A, P, consumer)
        with refused(s, reason):
            s.compute_at(P, *s.get_loops("B"))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("depth", [0, 1])
def test_reverse_compute_at_under_either_part_of_a_split(place, depth):
    B = cn.placeholder((n,), name="B")
    C = cn.compute((n,), lambda i: A[i] + B[i], name="C")
    D = cn.compute((n,), lambda i: C[i] + C[i], name="D")
    E = cn.compute((n,), lambda i: D[i] + A[i], name="E")
    s = schedule(A, B, E, target=target_of(place))
    spread(s, C, D, threads=32) if place != "cpu" else s.split(*s.get_loops(D), [-1, 32])
    s.reverse_compute_at(E, s.get_loops(D)[depth])
    calls = [(np.arange(size, dtype=np.float32),) * 2 for size in (1, 33, 1000)]
    check(s, lambda a, _: 5 * a, *calls, place=place)


def test_a_consumer_is_not_moved_to_where_its_inputs_are_unfinished():
    X, Y, C = matmul()
    s = schedule(X, Y, cn.compute(C.shape, lambda i, j: cn.maximum(C[i, j], 0), name="R"))
    _, j, r = s.get_loops(C)
    with refused(s, "its reduction is unfinished", "rfactor"):
        s.reverse_compute_at("R", r)
    s.reverse_compute_at("R", s.split(j, [-1, 4])[0])
    assert temporaries(s) == {"C": (1, 4)}
    check(s, lambda a, b: np.maximum(a @ b, 0), *products())

    s = schedule(*blur())
    s.reverse_compute_at("Y", s.get_loops("X")[0])
    check(s, blurred, *IMAGES)

    s = schedule(*P.inputs, cn.compute((n,), lambda i: P[i] + P[n - 1 - i], name="B"))
    with refused(s, "which P does not compute in that iteration", "compute_at"):
        s.reverse_compute_at("B", s.get_loops("P")[0])


def test_a_step_is_judged_the_same_before_and_after_an_annotation():
    B = cn.compute((n,), lambda i: P[i] + P[n - 1 - i], name="B")
    for order in (1, -1):
        s = schedule(A, B)
        outer, _ = s.split(*s.get_loops(B), [-1, 4])
        for name, *args in [("parallel", outer), ("compute_at", P, outer)][::order]:
            getattr(s, name)(*args)
        check(s, lambda a: 2 * (a + a[::-1]), *vectors(1, 10))


def test_simple_compute_at_joins_a_sibling_that_has_been_split():
    C = cn.compute((n,), lambda i: A[i] - 1, name="C")
    s = schedule(A, P, C)
    outer, _ = s.split(*s.get_loops(P), [-1, 4])
    s.simple_compute_at(C, outer)
    assert s.get_loops(C)[0] == outer and len(s.module.body) == 1
    check(s, lambda a: (a * 2, a - 1), *vectors(0, 3, 9))


def test_simple_compute_at_refuses_a_sibling_that_is_too_short():
    s = schedule(A, P, cn.compute((n + 1,), lambda i: i, name="C"))
    with refused(s, "never compute"):
        s.simple_compute_at("C", *s.get_loops(P))


def test_inlining_keeps_every_rounding():
    product = cn.compute((n,), lambda i: A[i] * A[i], name="product")
    half = cn.compute((n,), lambda i: cn.cast(product[i] - 1, "float16"), name="half")
    r = cn.reduce_axis(2)
    total = cn.compute((n // 2,), lambda i: cn.reduce_sum(product[2 * i + r], r), name="total")
    s = schedule(A, cn.compute((n,), lambda i: half[i] * A[i], name="B"), total)
    s.compute_inline(half)
    s.compute_inline(product)
    assert not temporaries(s)
    a = np.random.default_rng(0).uniform(0.9, 1.1, 200).astype(np.float32)
    check(s, lambda a: ((a * a - 1).astype(np.float16) * a, (a * a)[::2] + (a * a)[1::2]), (a,))


def test_what_cannot_be_inlined():
    X, Y, C = matmul()
    s = schedule(X, Y, cn.compute(C.shape, lambda i, j: -C[i, j], name="R"))
    with refused(s, "C is a reduction", "compute_at"):
        s.compute_inline(C)
    with refused(s, "R is an output"):
        s.compute_inline("R")
    s = schedule(*blur())
    with refused(s, "one element for one element", "compute_inline"):
        s.reverse_compute_inline("Y")


@pytest.mark.parametrize("place", PLACES)
def test_reverse_compute_inline_keeps_the_guard_of_an_oversized_split(place):
    X = cn.placeholder((32, 64), name="X")
    copied = cn.compute(X.shape, lambda i, j: X[i, j], name="P")
    Q = cn.compute(X.shape, lambda i, j: copied[i, j] + 1, name="Q")
    s = schedule(X, copied, Q, target=target_of(place))
    with refused(s, "P is an output"):
        s.reverse_compute_inline(Q)
    s = schedule(X, Q, target=target_of(place))
    s.split(s.get_loops(copied)[1], [4, 32, 2])
    s.reverse_compute_inline(Q)
    spread(s, Q)
    check(s, lambda x: x + 1, (numbers(32, 64),), place=place)
