"""The interpreter gives NumPy's results for every kind of block, and reports programs that were broken on purpose."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import cinnpy as cn
from cinnpy.backends.interpreter import Interpreter
from cinnpy.ir.expr import Load, Var, index
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.stmt import GPU_VARS, Barrier, For, If, Store, transform
from cinnpy.ir.passes.pipeline import lower_to_program

DATA = np.arange(12, dtype=np.float32).reshape(3, 4)


def edited(module, kind, rule):
    """`module` with each statement of one class replaced, past the checks of any schedule."""
    return replace(module, body=transform(module.body, lambda stmt: rule(stmt) if isinstance(stmt, kind) else (stmt,)))


def with_loop(module, name, **changes):
    return edited(module, For, lambda loop: (replace(loop, **changes) if loop.var.name == name else loop,))


def row_sums(target="cpu"):
    m, k = cn.Var("m"), cn.Var("k")
    a, r = cn.placeholder((m, k), name="A"), cn.reduce_axis(k, name="r")
    return cn.lower("row_sums", [a, cn.compute((m,), lambda i: cn.reduce_sum(a[i, r], r), name="S")], target=target)


def reversal(target="cpu"):
    a = cn.placeholder((4,), name="A")
    doubled = cn.compute((4,), lambda t: a[t] * 2, name="T")
    return cn.lower("reversal", [a, cn.compute((4,), lambda i: doubled[3 - i], name="B")], target=target)


def swapped(module):
    (outer,) = module.body
    (inner,) = outer.body
    return replace(module, body=(replace(inner, body=(replace(outer, body=inner.body),)),))


@pytest.mark.parametrize("shape", [(3, 4), (3, 1), (3, 0), (0, 4)])
@pytest.mark.parametrize("arrange", [lambda m: m, swapped, lambda m: with_loop(m, "r", kind="threadIdx.x")])
def test_reductions_start_from_the_identity_wherever_their_loops_are(shape, arrange):
    a = DATA[: shape[0], : shape[1]]
    np.testing.assert_array_equal(Interpreter(arrange(row_sums()))(a), a.sum(1))


def test_ragged_rows_under_a_split_that_does_not_divide():
    starts, values = cn.placeholder((6,), "int32", name="starts"), cn.placeholder((9,), name="values")

    def row(i):
        r = cn.reduce_axis(starts[i + 1] - starts[i])
        return cn.reduce_sum(values[starts[i] + r], r)

    schedule = cn.Schedule(cn.lower("bags", [starts, values, cn.compute((5,), row, name="bags")]))
    rows, _ = schedule.get_loops("bags")
    schedule.split(rows, [-1, 4])
    got = cn.interpret(schedule)(np.array([0, 3, 3, 8, 6, 9], np.int32), np.arange(9, dtype=np.float32))
    assert got.tolist() == [3, 0, 25, 0, 21]


def test_scans_scatters_and_argmax():
    a, slots = cn.placeholder((3, 4), name="A"), cn.placeholder((4,), "int64", name="slots")
    r = cn.reduce_axis(4)
    outputs = [
        cn.cumsum(a, 1),
        cn.scatter_add(a, (4,), lambda p: ((slots[p], 0), a[1, p])),
        cn.scatter(a, (4,), lambda p: ((slots[p], 0), a[1, p])),
        cn.compute((3,), lambda i: cn.reduce_argmax(a[i, r] % 3, r)),
    ]
    running, added, assigned, best = cn.interpret(cn.lower("kinds", [a, slots, *outputs]))(
        DATA, np.array([0, -1, 0, 2])
    )
    np.testing.assert_array_equal(running, DATA.cumsum(1))
    assert added[:, 0].tolist() == [10, 4, 20]
    assert assigned[:, 0].tolist() == [6, 4, 7]
    np.testing.assert_array_equal(best, (DATA % 3).argmax(1))


def test_an_extern_stage_gets_dense_memory_and_scalars():
    floats = ctypes.POINTER(ctypes.c_float)

    @ctypes.CFUNCTYPE(None, floats, ctypes.c_int64, ctypes.c_float, floats)
    def scale(source, count, factor, destination):
        for k in range(count):
            destination[k] = source[k] * factor

    n, factor = cn.Var("n"), cn.Var("factor", "float32")
    a = cn.placeholder((n,), name="A")
    module = cn.lower("scaled", [a, factor, cn.extern((n,), "float32", [a, n, factor], scale)])
    assert cn.interpret(module)(DATA[:, 1], 0.5).tolist() == [0.5, 2.5, 4.5]


def test_an_in_place_output_starts_with_the_old_values():
    weights = cn.placeholder((3, 4), name="weights")
    updated = cn.compute((3, 4), lambda i, j: weights[i, j] + 1, name="updated")
    group = cn.TensorGroup([updated])
    group.share_buffer(weights, updated)
    array = DATA.copy()
    assert cn.interpret(cn.lower("step", [updated], group=group))(array) is array
    np.testing.assert_array_equal(array, DATA + 1)


def test_only_the_chosen_side_is_read_and_a_bad_index_raises():
    a, slots = cn.placeholder((4,), name="A"), cn.placeholder((2,), "int64", name="slots")
    picked = cn.compute((2,), lambda i: cn.where(slots[i] == 99, -1, a[slots[i]]))
    kernel = cn.interpret(cn.lower("pick", [a, slots, picked]))
    assert kernel(DATA[1], np.array([99, -1])).tolist() == [-1, 7]
    with pytest.raises(cn.ArgumentError, match="A"):
        kernel(DATA[1], np.array([0, 4]))


def test_deep_diamonds_of_selects_need_no_recursion():
    a = cn.placeholder((2,), "int32", name="A")

    def chain(i):
        value = a[i]
        for _ in range(3000):
            value = cn.where(i == 0, value + 1, value - 1)
        return value

    assert cn.interpret(cn.lower("deep", [a, cn.compute((2,), chain)]))(np.zeros(2, np.int32)).tolist() == [3000, -3000]


def shifted_read(block):
    indices, value = block.formula.exprs
    return (
        replace(block, formula=Formula.of(indices, Load(value.buffer, (indices + 1,)))) if block.name == "B" else block,
    )


def in_one_loop(module):
    first, second = module.body
    moved = replace(second.body[0], bindings=(first.var,))
    return replace(module, body=(replace(first, body=(*first.body, moved)),))


def with_early_reader(module):
    (outer,) = module.body
    (inner,) = outer.body
    (block,) = inner.body
    axis = block.axes[0]
    formula = Formula.of(axis.var, Load(block.buffer, (axis.var,)))
    reader = Block("early", "assign", (axis,), (outer.var,), (replace(block.buffer, name="E"),), formula)
    return replace(module, body=(replace(outer, body=(replace(inner, body=(block, reader)),)),))


def repeated(module, kind):
    return edited(module, Block, lambda block: (For(Var("again"), index.of(2), (block,), kind),))


BROKEN = [
    (reversal, lambda m: edited(m, Block, shifted_read), r"Block B reads T\[4\], which is out of range"),
    (reversal, lambda m: with_loop(m, "t", stop=index.of(3)), r"Block B reads T\[3\], which is uninitialised"),
    (reversal, in_one_loop, r"Block B reads T\[3\], which is uninitialised"),
    (reversal, lambda m: with_loop(m, "i", stop=index.of(3)), r"B\[3\] is never written"),
    (reversal, lambda m: repeated(m, "parallel"), r"Block T has a race on T\[0\] between iterations 0 and 1 .* again"),
    (row_sums, lambda m: with_loop(m, "r", kind="parallel"), r"Block S has a race on S\[0\]"),
    (row_sums, lambda m: with_loop(m, "r", kind="vectorize"), r"Block S has a race on S\[0\]"),
    (row_sums, lambda m: with_loop(m, "r", kind="blockIdx.x"), r"Block S has a race on S\[0\]"),
    (row_sums, lambda m: repeated(m, "serial"), r"Block S combines the point \(0,\) into S\[0\] twice"),
    (row_sums, lambda m: with_loop(m, "r", stop=index.of(3)), r"leaves S\[0\] unfinished, with 3 of its 4"),
    (row_sums, lambda m: with_loop(m, "r", stop=index.of(0)), r"leaves S\[0\] unfinished, with 0 of its 4"),
    (row_sums, with_early_reader, r"Block early reads S\[0\], an unfinished reduction"),
]


@pytest.mark.parametrize(("make", "breakage", "report"), BROKEN)
def test_a_broken_module_is_reported_and_writes_nothing(make, breakage, report):
    a, out = (DATA[0], np.full(4, -1, np.float32)) if make is reversal else (DATA, np.full(3, -1, np.float32))
    with pytest.raises(cn.CinnError, match=report):
        Interpreter(breakage(make()))(a, out)
    assert (out == -1).all()


def test_concurrent_scatters_race_unless_they_add():
    base, slots = cn.placeholder((2,), name="base"), cn.placeholder((4,), "int64", name="slots")
    added, assigned = (
        with_loop(cn.lower("f", [base, slots, scatter(base, (4,), lambda p: ((slots[p],), 1.0))]), "p", kind="parallel")
        for scatter in (cn.scatter_add, cn.scatter)
    )
    arrays = DATA[0, :2], np.array([0, 1, 0, 0])
    assert Interpreter(added)(*arrays).tolist() == [3, 2]
    with pytest.raises(cn.CinnError, match=r"race .* between iterations 0 and 2"):
        Interpreter(assigned)(*arrays)


def test_a_parallel_scan_races():
    a = cn.placeholder((4,), name="A")
    module = edited(cn.lower("scan", [a, cn.cumsum(a, 0)]), For, lambda loop: (replace(loop, kind="parallel"),))
    with pytest.raises(cn.CinnError, match="race on the running value"):
        Interpreter(module)(DATA[0])


def shared_reversal():
    schedule = cn.Schedule(reversal("cuda"))
    block, thread = schedule.split(schedule.get_loops("B")[0], [1, 4])
    schedule.bind(block, "blockIdx.x")
    schedule.bind(thread, "threadIdx.x")
    schedule.compute_at("T", block)
    schedule.set_buffer("T", "shared")
    schedule.bind(schedule.get_loops("T")[-1], "threadIdx.x")
    return schedule.module


def with_program(module, kind, rule):
    program = lower_to_program(module)
    return Interpreter(module, replace(program, nests=tuple(edited(nest, kind, rule) for nest in program.nests)))


def test_threads_meet_at_barriers():
    interpreter = Interpreter(shared_reversal())
    assert interpreter.program is not None
    assert interpreter(DATA[0]).tolist() == [6, 4, 2, 0]


def test_a_missing_barrier_is_reported():
    with pytest.raises(cn.CinnError, match=r"thread \(0, 0, 0\) .* reads T\[3\], which is uninitialised"):
        with_program(shared_reversal(), Barrier, lambda barrier: ())(DATA[0])


def test_a_divergent_barrier_is_reported():
    some = index.less(GPU_VARS["threadIdx.x"], 2)
    with pytest.raises(cn.CinnError, match=r"thread \(2, 0, 0\) .* divergent"):
        with_program(shared_reversal(), Barrier, lambda barrier: (barrier, If(some, (Barrier(),))))(DATA[0])


@pytest.mark.parametrize(("axis", "rivals"), [("threadIdx.x", "threads"), ("blockIdx.x", "the GPU blocks")])
def test_races_within_and_between_gpu_blocks(axis, rivals):
    schedule = cn.Schedule(row_sums("cuda"))
    schedule.bind(schedule.get_loops("S")[0], axis)

    def to_first(store):
        return (replace(store, place=Load(store.place.buffer, (index.of(0),))),)

    with pytest.raises(cn.CinnError, match=rf"race on S\[0\] between {rivals} \(0, 0, 0\) and \(1, 0, 0\)"):
        with_program(schedule.module, Store, to_first)(DATA)


def test_a_reduction_across_threads():
    schedule = cn.Schedule(row_sums("cuda"))
    rows, points = schedule.get_loops("S")
    schedule.bind(schedule.split(points, [-1, 3])[1], "threadIdx.x")
    schedule.bind(rows, "threadIdx.y")
    np.testing.assert_array_equal(cn.interpret(schedule)(DATA), DATA.sum(1))


def test_an_unfinished_gpu_schedule_runs_by_the_meaning_of_its_loops():
    interpreter = cn.interpret(row_sums("cuda"))
    np.testing.assert_array_equal(interpreter(DATA), DATA.sum(1))
    assert "no loop of S is bound" in interpreter.refusal and "loop by loop" in repr(interpreter)


def test_a_bound_schedule_that_build_refuses_is_interpreted_with_a_warning():
    schedule = cn.Schedule(row_sums("cuda"))
    for loop in schedule.split(schedule.get_loops("S")[0], [-1, 2]):
        schedule.bind(loop, "threadIdx.x")
    with pytest.warns(UserWarning, match="no check of its threads.*S depends on two loops") as caught:
        np.testing.assert_array_equal(cn.interpret(schedule)(DATA), DATA.sum(1))
    assert caught[0].filename == __file__
