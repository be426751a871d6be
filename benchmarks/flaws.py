"""Schedules by hand, each with one deliberate flaw, on drawn sizes. `advice.py` follows `explain` from them."""

import random
from dataclasses import dataclass

import cinnpy as cn
from cinnpy.cost.processor import Processor


@dataclass(frozen=True)
class Flawed:
    flaw: str
    schedule: cn.Schedule
    shapes: list


def _started(inputs, output):
    return cn.Schedule(cn.lower("flawed", [*inputs, output]))


def _matmul(rng, transposed=False, sizes=None):
    m, k, n = sizes or (rng.randrange(300, 900) for _ in range(3))
    A, B = cn.placeholder((m, k), name="A"), cn.placeholder((n, k) if transposed else (k, n), name="B")
    r = cn.reduce_axis(k, "r")
    C = cn.compute((m, n), lambda i, j: cn.reduce_sum(A[i, r] * (B[j, r] if transposed else B[r, j]), r), "C")
    return _started([A, B], C)


def _register_tile(s, rows, vectors):
    i, j, r = s.get_loops("C")
    band, _, row, lanes = s.tile(i, j, rows, int(vectors * Processor.of(s.module.target).lanes(4)))
    s.reorder(r, row, lanes)
    s.unroll(row)
    s.vectorize(lanes)
    s.parallel(band)
    return s


def _rows(s, block, lanes=16):
    s.parallel(s.get_loops(block)[0])
    s.vectorize(s.get_loops(block)[-1], lanes)
    return s


def _image(rng):
    return rng.randrange(1500, 2500), rng.randrange(1500, 2500)


def _mapped(rng, element, shape=None):
    X = cn.placeholder(shape := shape or _image(rng), name="X")
    return _started([X], cn.compute(shape, lambda *at: element(X, *at), "Y"))


def _blur(rng):
    h, w = _image(rng)
    X = cn.placeholder((h + 4, w + 4), name="X")
    P = cn.compute((h + 4, w), lambda i, j: sum(X[i, j + k] * (k + 0.5) for k in range(5)), "P")
    return _started([X], cn.compute((h, w), lambda i, j: sum(P[i + k, j] * (k + 0.5) for k in range(5)), "Y"))


def unscheduled_matmul(rng):
    return _matmul(rng)


def tile_that_spills(rng):
    return _register_tile(_matmul(rng), rng.choice([12, 16]), rng.choice([4, 6]))


def one_accumulator(rng):
    return _register_tile(_matmul(rng), 1, rng.choice([0.5, 1]))


def lanes_across_rows(rng):
    return _register_tile(_matmul(rng, transposed=True), 4, 1)


def unpacked_operand(rng):
    return _register_tile(_matmul(rng, sizes=(rng.randrange(200, 400), 2048, rng.choice([1024, 2048]))), 4, 2)


def sums_in_memory(rng):
    s = _matmul(rng)
    s.reorder(*s.get_loops("C")[:0:-1])
    return _rows(s, "C")


def one_thread(rng):
    s = _mapped(rng, lambda X, i, j: cn.tanh(X[i, j]) * cn.exp(X[i, j]))
    s.vectorize(s.get_loops("Y")[-1], 32)
    return s


def no_vectors(rng):
    s = _mapped(rng, lambda X, i, j: cn.exp(X[i, j] * 0.5) + 1)
    s.parallel(s.get_loops("Y")[0])
    return s


def down_the_columns(rng):
    s = _mapped(rng, lambda X, i, j: X[i, j] * 2 + 1)
    s.reorder(s.get_loops("Y")[::-1])
    return _rows(s, "Y")


def fused_indices(rng):
    s = _mapped(rng, lambda X, i, j, k: X[i, j, k] * X[0, j, 0], (rng.randrange(200, 400), rng.randrange(50, 99), 67))
    s.parallel(s.split(s.fuse(s.get_loops("Y")), [None, 5000])[0])
    return s


def short_vectors_in_a_sum(rng):
    X, r = cn.placeholder((rng.randrange(40, 80), 4000), name="X"), cn.reduce_axis(4000, "r")
    s = _started([X], cn.compute(X.shape[:1], lambda i: cn.reduce_sum(X[i, r] * X[i, r], r), "Y"))
    partial = s.rfactor(s.split(s.get_loops("Y")[1], [None, 4])[1], 1)
    s.vectorize(s.get_loops(partial)[-1])
    return s


def stages_apart(rng):
    X = T = cn.placeholder(shape := _image(rng), name="X")
    for k in range(3):
        T = cn.compute(shape, lambda i, j, T=T: T[i, j] * X[i, j] + 1, f"T{k}")
    s = _started([X], T)
    for block in s.get_all_blocks():
        _rows(s, block)
    return s


def overlapping_tiles(rng):
    s = _blur(rng)
    _, row = s.split(s.get_loops("Y")[0], [None, rng.choice([32, 64])])
    s.compute_at("P", row)
    s.vectorize(s.get_loops("P")[-1], 16)
    return _rows(s, "Y")


def dear_stage_inlined(rng):
    h, w = _image(rng)
    X = cn.placeholder((h + 4, w), name="X")
    P = cn.compute(X.shape, lambda i, j: cn.tanh(cn.exp(X[i, j])), "P")
    s = _started([X], cn.compute((h, w), lambda i, j: sum(P[i + k, j] for k in range(5)), "Y"))
    s.compute_inline(P)
    return _rows(s, "Y")


def padding_in_the_sum(rng):
    c, side = rng.choice([32, 48]), rng.randrange(40, 70)
    X, W = cn.placeholder((c, side, side), name="X"), cn.placeholder((c, c, 3, 3), name="W")
    k, y, x = (cn.reduce_axis(n, name) for n, name in ((c, "k"), (3, "y"), (3, "x")))

    def padded(i, j):
        return cn.where((i >= 0) & (i < side) & (j >= 0) & (j < side), X[k, i, j], 0.0)

    Y = cn.compute(X.shape, lambda f, i, j: cn.reduce_sum(padded(i + y - 1, j + x - 1) * W[f, k, y, x], [k, y, x]), "Y")
    s = _started([X, W], Y)
    f, _, j, *terms = s.get_loops(Y)
    lanes = s.split(j, [None, 16])[1]
    s.reorder(*terms, lanes)
    s.vectorize(lanes)
    s.parallel(f)
    return s


FLAWS = [
    *(unscheduled_matmul, tile_that_spills, one_accumulator, lanes_across_rows, unpacked_operand, sums_in_memory),
    *(one_thread, no_vectors, down_the_columns, fused_indices, short_vectors_in_a_sum, stages_apart),
    *(overlapping_tiles, dear_stage_inlined, padding_in_the_sum),
]


def drawn(seed, number):
    flaw = FLAWS[number % len(FLAWS)]
    s = flaw(random.Random(f"{seed} {number}"))
    shapes = [[int(str(n)) for n in x.value.shape] for x in s.module.signature.params if x.io == "input"]
    return Flawed(flaw.__name__.replace("_", " "), s, shapes)
