"""`pad` and `as_matmul`, which compute extra elements so that tiles are whole."""

import random

import numpy as np
import pytest
from support.checks import check, matmul, numbers, products, refused, schedule, temporaries, vectors

import cinnpy as cn


def test_a_padded_chain_has_no_guards_but_in_its_first_and_last_stage():
    X = cn.placeholder((cn.Var("n"),), name="X")
    P = cn.compute(X.shape, lambda i: X[i], "P")
    Q = cn.compute(X.shape, lambda i: P[i] * 2 + 1, "Q")
    s = schedule(X, cn.compute(X.shape, lambda i: Q[i] - 1, "Y"))
    for name in "PQ":
        s.pad(name, 0, 8)
        s.split(s.get_loops(name)[0], [-1, 8])
    assert str(s).count("where(") == 1 and " if " not in str(s)
    check(s, lambda x: x * 2, *vectors(0, 1, 8, 13))


def test_a_reader_drops_its_own_zeros_only_where_the_padding_has_them():
    X = cn.placeholder((13,), name="X")
    for value, reference, wheres in ((lambda x: x, lambda x: x, 1), (lambda x: x + 1, lambda x: x + 1, 2)):
        P = cn.compute((13,), lambda i, value=value: value(X[i]), "P")
        s = schedule(X, cn.compute((16,), lambda i, P=P: cn.where(i < 13, P[i], 0.0), "Y"))
        s.pad("P", -1, 8)
        assert str(s).count("where(") == wheres
        check(s, lambda x, reference=reference: np.pad(reference(x), (0, 3)), *vectors(13))


def test_a_load_that_only_a_condition_on_the_axis_kept_in_range_stays_in_range():
    X, r = cn.placeholder((5,), name="X"), cn.reduce_axis(8)
    P = cn.compute((5,), lambda i: cn.reduce_sum(cn.where(r <= i, X[r], 0.0), r), "P")
    s = schedule(X, cn.compute((5,), lambda i: -P[i], "Y"))
    s.pad("P", 0, 8)
    assert temporaries(s)["P"] == (8,)
    check(s, lambda x: -x.cumsum(), *vectors(5))


def test_what_pad_refuses():
    X, at = cn.placeholder((9,), name="X"), cn.placeholder((9,), "int32", "at")
    P, G = cn.compute((9,), lambda i: X[i] * 2, "P"), cn.compute((9,), lambda i: X[at[i]], "G")
    s = schedule(X, at, cn.compute((9,), lambda i: P[i] + G[i], "Y"))
    for arguments, phrase in [
        (("Y", 0, 4), "is an output"),
        (("G", 0, 4), "checks indices"),
        (("P", 1, 4), "the axis"),
    ]:
        with refused(s, phrase):
            s.pad(*arguments)
    s.split(s.get_loops("P")[0], [-1, 2])
    with refused(s, "Call pad first"):
        s.pad("P", 0, 4)


@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_contraction_is_the_same_as_a_matrix_product(seed):
    rng = random.Random(seed)
    left, right = ("".join(rng.sample("abcde", rng.randint(2, 4))) for _ in range(2))
    used = sorted({*left, *right})
    kept = "".join(rng.sample(used, rng.randint(0, len(used) - 1)))
    sizes = {axis: rng.randint(1, 4) for axis in used}
    extents = {axis: cn.Var(axis) if rng.random() < 0.4 else size for axis, size in sizes.items()}
    A, B = (cn.placeholder([extents[axis] for axis in side]) for side in (left, right))
    terms = {axis: cn.reduce_axis(extents[axis]) for axis in used if axis not in kept}

    def element(*point):
        at = terms | dict(zip(kept, point, strict=True))
        return cn.reduce_sum(A[*map(at.get, left)] * B[*map(at.get, right)], [*terms.values()])

    s = schedule(A, B, cn.compute([extents[axis] for axis in kept], element, "C"))
    s.as_matmul("C", [rng.choice([1, 2, 8]) for _ in range(3)])
    emptied = sizes | {axis: 0 for axis in used[-1:] if isinstance(extents[axis], cn.Var)}
    calls = [tuple(numbers(*map(each.get, side)) for side in (left, right)) for each in (sizes, emptied)]
    check(s, lambda a, b: np.einsum(f"{left},{right}->{kept}", a, b), *calls)


def test_padding_adds_no_nan_to_a_product_with_infinities():
    s = schedule(*matmul())
    s.as_matmul("C", [4, 4, 4])
    a, b = (abs(x) + 1 for x in products((3, 5, 6))[0])
    a[1, 5] = b[5, 2] = np.inf
    check(s, lambda a, b: (a[:, :, None] * b).sum(1), (a, b))


def test_what_as_matmul_refuses():
    X, r = cn.placeholder((4, 4), name="X"), cn.reduce_axis(4)
    lower = cn.compute((4,), lambda i: cn.reduce_sum(X[i, (t := cn.reduce_axis(i))] * X[t, i], t), "L")
    s = schedule(X, cn.compute((4,), lambda i: cn.reduce_max(X[i, r] * X[r, i], r), "M"), lower)
    with refused(s, "M is not a sum of products"):
        s.as_matmul("M")
    with refused(s, "the same terms for each element"):
        s.as_matmul("L")
    with refused(s := schedule(*matmul()), "three multiples"):
        s.as_matmul("C", [8, 8])
    s.split(s.get_loops("C")[0], [-1, 2])
    with refused(s, "Call as_matmul first"):
        s.as_matmul("C")
