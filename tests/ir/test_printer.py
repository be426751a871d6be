"""Printed IR, against the files in golden/. CINNPY_UPDATE_GOLDEN=1 writes them again."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.checks import blur, check, numbers, schedule, spread
from support.runtime import matmul_schedule

import cinnpy as cn
from cinnpy.ir.passes.pipeline import lower_to_program
from cinnpy.ir.printing.statements import program_text

GOLDEN = Path(__file__).parent / "golden"


def window():
    A, Y = blur()
    s = schedule(A, Y)
    strip, row = s.split(s.get_loops(Y)[0], [-1, 32])
    s.compute_at("X", row)
    s.store_at("X", strip)
    s.prefetch("X", A, row, 4)
    s.parallel(strip)
    return s


def kinds_of_block():
    m, n = cn.Var("m"), cn.Var("n")
    X, bins, r = cn.placeholder((m, n), name="X"), cn.placeholder((n,), "int32", name="bins"), cn.reduce_axis(n)
    best = cn.compute((m,), lambda i: cn.reduce_argmax(X[i, r], r), name="best")
    votes = cn.scatter_add(bins, (m,), lambda i: ((best[i],), 1), name="votes")
    return schedule(X, bins, cn.cumsum(votes, 0, name="total"))


def two_kernels():
    s = schedule(*blur((16, 4)), target="cuda")
    spread(s, "X", "Y")
    s.compute_at(s.cache_read("Y", "X", "shared"), s.get_loops("Y")[0])
    return s


def after_the_passes():
    A = cn.placeholder((cn.Var("n"),), name="A")
    s = schedule(A, cn.compute(A.shape, lambda i: A[i] * 2, name="B"))
    s.vectorize(*s.get_loops("B"), 8)
    return program_text(lower_to_program(s.module))


@pytest.mark.parametrize("make", [matmul_schedule, window, kinds_of_block, two_kernels, after_the_passes])
def test_golden(make):
    text, path = f"{make()}\n", GOLDEN / f"{make.__name__}.txt"
    if os.environ.get("CINNPY_UPDATE_GOLDEN") == "1":
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")
    compile(text, path.name, "exec")


@pytest.mark.parametrize(
    "formula",
    [
        "a - (b - c) * -(a + i)",
        "a // (b * c) % (i + 2) - a * (b // c)",
        "(a | b) & c ^ a << (b & 3) + 1",
        "((a < b) == (b < c)) & ~(a == c)",
        "A[(11 - i) // 2] + A[(i * 5 + 1) % 7 // 2] + A[5 - i // 3 * 1] + A[-i % 4]",
    ],
)
def test_a_printed_expression_means_the_same_in_python(formula):
    A = cn.placeholder((12,), "int64", name="A")

    def value(A, i):
        return eval(formula, {"A": A, "i": i, "a": A[i], "b": A[11 - i], "c": A[i // 2]})

    s = schedule(A, cn.compute((12,), lambda i: value(A, i), name="B"))
    data, printed = numbers(12, dtype="int64", low=1, high=40), np.zeros(12, np.int64)
    exec("if True:\n" + str(s).partition("\n")[2], {"A": data, "B": printed})
    assert printed.tolist() == [value(data, i) for i in range(12)]
    check(s, lambda _: printed, (data,))
