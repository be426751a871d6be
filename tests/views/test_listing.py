"""`listing` shows the code of what was asked for, and of nothing else."""

import re
from collections import Counter

import pytest
from support.checks import raises

import cinnpy as cn
from cinnpy import demo


def two_stages(target, name="P"):
    X = cn.placeholder((256, 256), name="X")
    P = cn.compute(X.shape, lambda i, j: cn.sqrt(X[i, j]), name)
    Y = cn.compute(X.shape, lambda i, j: P[i, 255 - j] / X[i, j], "Y")
    s = cn.Schedule(cn.lower("f", [X, Y], target))
    s.compute_at(P, row := s.get_loops(Y)[0])
    for block in (P, Y):
        s.bind(s.get_loops(block)[-1], "threadIdx.x") if target == "cuda" else s.vectorize(s.get_loops(block)[-1], 8)
    if target == "cuda":
        s.set_buffer(P, "shared")
        s.bind(row, "blockIdx.x")
    return s


def code_of(listing):
    return "\n".join(code for _, code in listing.rows)


@pytest.mark.parametrize("target", ["cpu", cn.Target("neoverse-n1"), "cuda"], ids=str)
def test_a_block_or_a_loop_has_its_own_code(target):
    s = two_stages(target)
    row, own, *_ = s.get_loops("P")
    for where, wanted in [("P", [True, False]), (own, [True, False]), ("Y", [False, True]), (row, [True, True])]:
        listing = s.listing(where)
        assert [bool(re.search(x, code_of(listing))) for x in ("sqrt", "div| / ")] == wanted
        assert "sqrt(X[" in repr(listing) or not wanted[0]
    assert code_of(s.listing()) == code_of(s.listing(row))


def test_the_code_is_the_kernel_s_own():
    s = demo.matmul()
    list(demo.steps(s))
    shown, whole = (Counter(re.findall(r"\w*f(?:madd|mla)\w*", x)) for x in (code_of(s.listing()), cn.build(s).asm))
    assert shown == whole and whole
    assert re.search(r"about [\d.]+ cycles a step, \d\d% of all", repr(s.listing("C_rf")))
    s = two_stages("cuda")
    assert {x.strip() for x in code_of(s.listing()).splitlines()} <= {
        x.strip() for x in cn.build(s).source.splitlines()
    }


def test_bad_places_and_names():
    s = two_stages("cpu", "<b>{x}")
    assert "<b>" not in s.listing("<b>{x}")._repr_html_()
    with raises(cn.ScheduleError, "no block called 'Z'"):
        s.listing("Z")
    with raises(cn.ScheduleError, "no longer exists"):
        s.listing(two_stages("cpu").get_loops("Y")[0])
