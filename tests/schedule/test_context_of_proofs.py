"""What one step proved must still hold where later steps and the passes use it."""

import numpy as np
import pytest
from fuzzing.programs import Program
from fuzzing.trial import replay
from support.checks import check, numbers, schedule

import cinnpy as cn


def refused(definitions, steps, outputs="Y"):
    """Runs all of the fuzzer's checks, and gives the steps that were refused."""
    text = "\n".join(line.strip() for line in definitions.split("\n"))
    sizes = [{"m": 5, "n": 7}, {"m": 1, "n": 1}, {"m": 3, "n": 13}]
    trial = replay(Program(text, list(outputs), {"X": ("-9", "10")}, sizes), steps)
    return [step for step in steps if step not in trial.steps]


def reduction(name, shape, axes, value):
    """Over i, and j if `shape` has two extents."""
    declared = ", ".join(f'({axis} := cn.reduce_axis({extent}, "{axis}"))' for axis, extent in axes.items())
    indices = ", ".join("ij"[: len(shape)])
    total = f"cn.reduce_sum({value}, [{', '.join(axes)}])"
    return f'{name} = cn.compute(({", ".join(shape)},), lambda {indices}: [{declared}, {total}][-1], "{name}")'


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_factors_are_not_justified_by_a_reduction_loop_that_may_be_empty(dtype):
    program = f'X = cn.placeholder((n,), "{dtype}", "X")\n' + reduction("Y", ["n"], {"r": "9 - n"}, "X[i]")
    steps = ["s.reorder([loop('Y', 1), loop('Y', 0)])", "s.split(loop('Y', 1), [2, 4])"]
    assert refused(program, steps) == steps[1:]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("step", ["s.split(loop('Y', 1), [-1, 8])", "s.split(loop('Y', 1), [8, -1])"])
def test_every_element_is_initialised_when_the_reduction_outside_is_empty(dtype, step):
    program = f'X = cn.placeholder((n,), "{dtype}", "X")\n' + reduction("Y", ["n"], {"r": "9 - n"}, "X[i]")
    assert not refused(program, ["s.reorder([loop('Y', 1), loop('Y', 0)])", step])


def test_fused_extents_stay_clamped_when_the_loop_that_bounded_them_moves_inside():
    axes = {"a": "n - 2", "b": "n - 3", "c": "n - 3"}
    program = 'X = cn.placeholder((m,), "int32", "X")\n' + reduction("Y", ["m"], axes, "X[i] + cn.cast(a, 'int32')")
    steps = [
        "s.fuse([loop('Y', 2), loop('Y', 3)])",
        "s.reorder([loop('Y', 2), loop('Y', 1)])",
        "s.rfactor(loop('Y', 1))",
    ]
    assert not refused(program, steps)


@pytest.mark.parametrize(
    "reshaping",
    [
        ["s.fuse([loop('Y', 1), loop('Y', 2)])"],
        ["s.split(loop('Y', 1), [2, -1])"],
        ["s.split(loop('Y', 1), [-1, 2])", "s.fuse([loop('Y', 2), loop('Y', 3)])"],
        ["s.split(loop('Y', 1), [2, -1])", "s.fuse([loop('Y', 2), loop('Y', 3)])"],
    ],
)
@pytest.mark.parametrize("rows", ["5", "m"])
def test_rfactor_pads_a_triangular_loop_without_adding_points_to_any_block(reshaping, rows):
    program = "\n".join(
        [
            f'X = cn.placeholder(({rows}, 2, 3), "int32", "X")',
            reduction("Y", [rows], {"a": "i", "b": "2", "c": "3"}, "X[a, b, c]"),
            reduction("Z", [rows], {"a": "i", "b": "2"}, "X[a, b, 0]"),
        ]
    )
    steps = ["s.simple_compute_at('Z', loop('Y', 2))", *reshaping, "s.rfactor(s.get_loops('Y')[-1])"]
    assert not refused(program, steps, "YZ")


@pytest.mark.parametrize("then", ["s.unroll(loop('Y', 1))", "s.vectorize(loop('Y', 1))"])
def test_accumulators_are_not_overrun_in_the_padding_of_a_split(then):
    program = "\n".join(
        [
            'X = cn.placeholder((4, n), "float16", "X")',
            reduction("P", ["n"], {"r": "4"}, "X[r, i]"),
            reduction("Y", ["n"], {"t": "i + 1"}, "P[t]"),
        ]
    )
    steps = ["s.compute_at('P', loop('Y', 0))", "s.reorder([loop('P', 2), loop('P', 1)])"]
    assert not refused(program, [*steps, "s.split(loop('Y', 0), [-1, 4])", then])


def test_names_and_indices_stay_short_through_many_splits_and_fuses():
    x = cn.placeholder((1000,), name="X")
    s = schedule(x, cn.compute((1000,), lambda i: x[i] + 1, "Y"))
    for factor in [4, 3, 7] * 10:
        s.fuse(s.split(s.get_loops("Y")[0], [-1, factor]))
    assert len(str(s)) < 500 and len(str(s.trace)) < 10_000
    check(s, lambda x: x + np.float32(1), (numbers(1000),))
