"""The verifier catches IR that a faulty step or pass would make."""

from dataclasses import replace

import pytest
from support.checks import blur, raises, schedule

import cinnpy as cn
from cinnpy.ir.errors import InvalidIRError
from cinnpy.ir.expr import ONE, ZERO, Buffer, Const, Fault, Load, Op, Var, index
from cinnpy.ir.expr.dtypes import FLOAT32
from cinnpy.ir.expr.walk import load_rewriter
from cinnpy.ir.nodes.stmt import Allocate, For, If, Store, map_exprs, transform
from cinnpy.ir.passes import pipeline
from cinnpy.ir.verify.memory import reached, verify_memory
from cinnpy.ir.verify.structure import verify_module, verify_program

MODULE = schedule(*blur()).module
X, Y = MODULE.body
PLACE, VALUE = Load(MODULE.signature.outputs[0], (ZERO,)), Const(1.0, FLOAT32)
STORE, SCRATCH = Store(PLACE, VALUE), Buffer("scratch", (ONE,), FLOAT32)
i, j = Var("i"), Var("j")


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ((X,), "an output is never written"),
        ((Y,), "Y reads what nothing writes"),
        ((X, X, Y), "two blocks have one name"),
        ((X, *Y.body), "y is used where it has no value"),
        ((X, replace(Y, var=X.var)), "two loops have one variable"),
        ((X, Y, For(i, ONE, ())), "a loop is empty"),
        ((X, replace(Y, kind="unroll")), "the extent of y is not constant"),
    ],
)
def test_a_broken_module(body, problem):
    verify_module(MODULE)
    with raises(InvalidIRError, problem):
        verify_module(replace(MODULE, body=body))


@pytest.mark.parametrize(
    ("stmt", "problem"),
    [
        (Store(PLACE, ONE), "a store to Y mixes types"),
        (Store(PLACE, Op("add", (VALUE, ONE), FLOAT32)), "add mixes types"),
        (Store(Load(PLACE.buffer, (VALUE,)), VALUE), "not int64"),
        (Store(Load(PLACE.buffer, (ZERO, ZERO)), VALUE), "wrong number of indices"),
        (Store(Load(SCRATCH, (ZERO,)), VALUE), "scratch is used where it does not exist"),
        (Store(PLACE, Fault("bad", FLOAT32)), "a Fault is left"),
        (If(ONE, (STORE,)), "a guard is not a bool"),
        (For(i, ONE, (For(i, ONE, (STORE,)),)), "inside itself"),
        (For(i, ONE, (For(j, ONE, (STORE,), "parallel"),), "vectorize"), "j is inside a vector"),
        (For(i, ONE, (Allocate((SCRATCH,), (STORE,)),), "vectorize"), "an allocation is inside a vector"),
    ],
)
def test_a_broken_program(stmt, problem):
    program = pipeline.lower_to_program(MODULE)
    with raises(InvalidIRError, problem):
        verify_program(replace(program, nests=(replace(program.nests[0], body=(stmt,)),)), "a pass", final=True)


def test_the_pass_that_broke_the_program_is_named(monkeypatch):
    def drop_loops(program):
        return program.with_bodies(lambda body, _: body[0].body)

    monkeypatch.setattr(pipeline, "PASSES", [(drop_loops, ("cpu",)), *pipeline.PASSES])
    monkeypatch.setenv("CINNPY_VERIFY", "1")
    monkeypatch.setenv("CINNPY_CACHE", "0")
    with raises(InvalidIRError, "After drop_loops: y is used where it has no value"):
        cn.build(MODULE)


def tiled_blur(target="cpu", shape=None):
    s = schedule(*blur(shape), target=target)
    outer, inner = s.split(s.get_loops("Y")[0], [-1, 4])
    if target == "cuda":
        s.bind(outer, "blockIdx.x")
        s.bind(inner, "threadIdx.x")
        s.set_buffer("X", "shared")
    s.compute_at("X", outer)
    return s.module


def each_statement(rule):
    return lambda body: transform(body, rule)


def shifted(name, distance):
    def rule(load):
        return Load(load.buffer, (load.indices[0] + distance,), load.mask) if load.buffer.name == name else load

    return lambda body: map_exprs(body, load_rewriter(rule))


def skipping_the_first(name):
    def rule(stmt):
        is_it = isinstance(stmt, Store) and stmt.place.buffer.name == name
        return (If(index.less(0, stmt.place.indices[0]), (stmt,)),) if is_it else (stmt,)

    return each_statement(rule)


def backwards(stmt):
    return (stmt.with_bodies(lambda body: body[::-1]),)


@pytest.mark.parametrize("shape", [None, (10, 7)])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (shifted("A", 1), r"reads A\[\d+\], which is outside"),
        (shifted("X", -1), r"writes X\[-1\], which is outside"),
        (shifted("Y", 1), r"writes Y\[\d+\], which is outside"),
        (skipping_the_first("X"), r"X\[0\] is read before it is written"),
        (skipping_the_first("Y"), r"the output element Y\[0\] is never written"),
        (each_statement(backwards), r"X\[\d+\] is read before it is written"),
    ],
)
def test_a_pass_that_breaks_an_access_is_noticed(monkeypatch, target, shape, damage, problem):
    def faulty(program):
        return program.with_bodies(lambda body, _: damage(body))

    monkeypatch.setenv("CINNPY_VERIFY", "1")
    module = tiled_blur(target, shape)
    pipeline.lower_to_program(module)
    monkeypatch.setattr(pipeline, "PASSES", [*pipeline.PASSES, (faulty, (target,))])
    with pytest.raises(InvalidIRError, match=problem):
        pipeline.lower_to_program(module)


def test_a_huge_program_is_checked_at_the_ends_of_its_outer_loops_and_counted():
    program, before = pipeline.lower_to_program(tiled_blur(shape=(1 << 20, 1 << 10))), reached["in part"]
    verify_memory(program)
    assert reached["in part"] == before + 1
    for damage, problem in [(shifted("Y", 1), "outside"), (skipping_the_first("X"), "read before")]:
        with raises(InvalidIRError, problem):
            verify_memory(program.with_bodies(lambda body, _, damage=damage: damage(body)))


def test_temporaries_that_are_live_together_cannot_share_memory():
    a = cn.placeholder((4,), name="a")
    p = cn.compute((4,), lambda i: a[i] + 1, "p")
    q = cn.compute((4,), lambda i: p[3 - i] * 2, "q")
    program = pipeline.lower_to_program(schedule(a, cn.compute((4,), lambda i: q[i] + 1, "y")).module)
    with raises(InvalidIRError, "p and q share memory"):
        verify_memory(replace(program, workspace=(sum(program.workspace, ()),)))
