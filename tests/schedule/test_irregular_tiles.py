"""Tiles that are not plain rectangles: of triangular reductions, of scatters, and of stencils that lag."""

import re

import numpy as np
import pytest
from support.checks import (
    IMAGES,
    blur,
    blurred,
    check,
    lowered,
    numbers,
    raises,
    refused,
    schedule,
    target_of,
    temporaries,
)
from support.cycles import TABLES, X, m, n

import cinnpy as cn
from cinnpy.ir.nodes.stmt import For, If, walk

L = cn.placeholder((m, m), name="L")
PRODUCTS = [(numbers(len(x), len(x)), x) for (x,) in [*TABLES, (numbers(13, 5),)]]
TRIANGLES = {
    "lower": (lambda i: i + 1, lambda i, r: r, np.tril),
    "strict": (lambda i: i, lambda i, r: r, lambda a: np.tril(a, -1)),
    "upper": (lambda i: m - i, lambda i, r: i + r, np.triu),
}


@pytest.mark.parametrize(("shape", "place"), [*[(shape, "cpu") for shape in TRIANGLES], ("strict", "emulated")])
def test_a_triangular_product_is_tiled_and_vectorized(shape, place):
    extent, position, mask = TRIANGLES[shape]

    def element(i, j):
        r = cn.reduce_axis(extent(i), name="r")
        return cn.reduce_sum(L[i, position(i, r)] * X[position(i, r), j], r)

    s = schedule(L, X, cn.compute((m, n), element, name="C"), target=target_of(place))
    i, j, r = s.get_loops("C")
    rows, _, row, column = s.tile(i, j, 4, 4)
    terms, term = s.split(r, [-1, 2])
    s.reorder([terms, term, row, column])
    assert re.search(r"for r_0 in range.*i_0", str(s))  # it stops where the rows of the tile do
    if place == "cpu":
        s.parallel(rows)
        s.vectorize(column if shape == "lower" else row)
    else:
        s.bind(rows, "blockIdx.x")
        s.bind(row, "threadIdx.x")
    check(s, lambda a, x: mask(a) @ x, *PRODUCTS, place=place)


@pytest.mark.parametrize("how", ["rows", "terms"])
def test_a_causal_argmax_is_vectorized(how):
    def element(i):
        r = cn.reduce_axis(i + 1, name="r")
        return cn.reduce_argmax(L[i, r], r)

    s = schedule(L, cn.compute((m,), element, name="C"))
    i, r = s.get_loops("C")
    _, row = s.split(i, [-1, 4])
    terms, term = s.split(r, [-1, 4])
    if how == "terms":
        s.rfactor(term, 1)
    s.reorder([terms, row] if how == "terms" else [terms, term, row])
    s.vectorize(term if how == "terms" else row)
    calls = [(a,) for a, _ in PRODUCTS if len(a)]
    check(s, lambda a: np.where(np.tri(len(a)), a, -99).argmax(1), *calls)


def test_the_tiles_that_a_mask_passes_over_are_skipped():
    r = cn.reduce_axis(n, name="r")
    S = cn.compute((m, m), lambda i, j: cn.where(j <= i, cn.reduce_sum(X[i, r] * X[j, r], r, name="dot"), -1.0), "S")
    s = schedule(X, S)
    _, columns, _, _ = s.tile(*s.get_loops("S"), 4, 4)
    s.compute_at("dot", columns)
    *_, row, column, term = s.get_loops("dot")
    s.reorder([term, row, column])
    s.vectorize(column)
    guarded = [x for x in lowered(s, If) if any(isinstance(y, For) and y.stop is n.node for y in walk((x,)))]
    assert [str(x.condition) for x in guarded] == ["j_0 <= i_0"]
    check(s, lambda x: np.where(np.tri(len(x)), x @ x.T, -1), *TABLES)


def histograms(target="cpu", row=lambda y: y):
    B = cn.placeholder((m, n), "int32", name="B")
    H = cn.scatter_add(cn.compute((m, 8), lambda y, b: 1, "ones"), (m, n), lambda y, x: ((row(y), B[y, x]), x), "H")
    Y = cn.compute((m, 8), lambda y, b: H[y, b] + 2 * H[cn.maximum(y - 1, 0), 7 - b], name="Y")
    s = schedule(B, Y, target=target)
    s.compute_inline("ones")
    return s


def check_histograms(s, place="cpu", row=lambda y: y):
    def reference(bins):
        h, (y, x) = np.ones((len(bins), 8), np.int64), np.indices(bins.shape)
        np.add.at(h, (row(y), bins), x)
        return h + 2 * np.concatenate([h[:1], h[:-1]])[:, ::-1]

    return check(s, reference, *[(x.astype(np.int32) % 8,) for (x,) in TABLES], place=place)


@pytest.mark.parametrize(("rows", "place"), [(1, "cpu"), (4, "cpu"), (4, "emulated")])
def test_a_histogram_for_each_row_is_computed_at_its_reader(rows, place):
    s = histograms(target_of(place))
    strip, _ = s.split(s.get_loops("Y")[0], [-1, rows])
    s.compute_at("H", strip)
    s.parallel(strip) if place == "cpu" else s.bind(strip, "blockIdx.x")
    assert temporaries(s)["H"] == (rows + 1, 8)
    kernel = check_histograms(s, place)
    with raises(cn.ArgumentError, "out of range"):
        kernel(np.full((2, 2), 8, np.int32))


def test_a_bilateral_grid_is_computed_one_strip_of_cells_at_a_time():
    B = cn.placeholder((m * 2, n), "int32", name="B")
    zeros = cn.compute((m, 8), lambda y, b: 0)
    H = cn.scatter_add(zeros, (m, 2, n), lambda y, k, x: ((y, B[2 * y + k, x] % 8), 1), name="H")
    s = schedule(B, cn.compute((2 * m, n), lambda y, x: H[y // 2, B[y, x] % 8], name="Y"))
    strip, _ = s.split(s.get_loops("Y")[0], [-1, 2])
    s.compute_at("H", strip)
    s.parallel(strip)
    assert np.prod(temporaries(s)["H"]) == 8

    def reference(b):
        cells = b.reshape(len(b) // 2, -1) % 8
        return (cells[:, :, None] == cells[:, None]).sum(2).reshape(b.shape)

    check(s, reference, (numbers(6, 9, dtype="int32"),), (numbers(2, 1, dtype="int32"),))


def test_a_histogram_whose_rows_collide_is_still_right():
    s = histograms(row=lambda y: y // 2)
    s.compute_at("H", s.get_loops("Y")[0])
    check_histograms(s, row=lambda y: y // 2)


@pytest.mark.parametrize("rows", [2, 5])
def test_a_stencil_follows_its_producer_with_a_lag(rows):
    s = schedule(*blur())
    strip, _ = s.split(s.get_loops("X")[0], [-1, rows])
    s.reverse_compute_at("Y", strip)
    s.vectorize(s.get_loops("Y")[-1], 4)
    assert temporaries(s)["X"][0] == (8 if rows == 5 else 4)
    with refused(s, "needs X["):
        s.parallel(strip)
    check(s, blurred, *IMAGES)


@pytest.mark.parametrize(("edge", "tiled"), [("clamped", True), ("padded", False)])
def test_a_lagging_stencil_finishes_its_edges(edge, tiled):
    P = cn.compute((m, n), lambda y, x: X[y, x] * 2, name="P")

    def element(y, x):
        if edge == "clamped":
            return P[cn.maximum(y - 1, 0), x] + P[cn.minimum(y + 2, m - 1), cn.minimum(x + 1, n - 1)]
        return cn.where(y > 0, P[y - 1, x], 0.0) + cn.where((y + 2 < m) & (x + 1 < n), P[y + 2, x + 1], 0.0)

    s = schedule(X, cn.compute((m, n), element, name="Y"))
    plain = cn.interpret(s)
    y, x = s.get_loops("P")
    s.reverse_compute_at("Y", s.tile(y, x, 2, 4)[1] if tiled else y)
    assert isinstance(temporaries(s)["P"][0], int)
    check(s, plain, *TABLES)
