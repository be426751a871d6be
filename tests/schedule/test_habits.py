"""Forms that users of other compilers type work, or get the right hint."""

import pytest
from support.checks import raises
from support.views import mapped

import cinnpy as cn


def fresh(target="cpu"):
    s = mapped((12, 20), lambda X, i, j: X[i, j] + 1, target)
    return s, *s.get_loops("Y")


@pytest.mark.parametrize(
    ("habit", "usual"),
    [
        ("s.reorder(j, i)", "s.reorder([j, i])"),
        ("s.fuse(i, j)", "s.fuse([i, j])"),
        ("s.fuse(i)", "s.fuse([i])"),
        ("s.reorder(*s.split(j, [None, 8])[::-1], i)", "s.reorder([*s.split(j, [-1, 8])[::-1], i])"),
        ("s.parallel(s.unroll(i, 5)[0])", "a, b = s.split(i, [-1, 5]); s.unroll(b); s.parallel(a)"),
    ],
)
def test_a_habit_makes_the_same_loops_and_a_trace_that_replays(habit, usual):
    schedules = []
    for steps in (habit, usual):
        s, i, j = fresh()
        exec(steps, {"s": s, "i": i, "j": j})
        schedules += [s, replayed := fresh()[0], printed := fresh()[0]]
        cn.Trace.from_json(s.trace.to_json()).apply(replayed)
        exec(str(s.trace), {"s": printed})
    assert len(set(map(str, schedules))) == 1


def test_hints():
    s, i, _ = fresh("cuda")
    for axis in ("vthread", "vthread.x"):
        with raises(cn.ScheduleError, "no virtual threads"):
            s.bind(i, axis)
    with raises(TypeError, "split(loop, [nparts, -1])"):
        s.split(i, nparts=4)
    with raises(AttributeError, "set_buffer"):
        s.set_scope("Y", "shared")
    with raises(cn.ScheduleError, "expected a loop"):
        s.reorder(i, "j")
    assert not len(s.trace)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_rewind_gives_the_schedule_as_it_was_after_each_step(target):
    X = cn.placeholder((64, 200))
    s = cn.auto_schedule(cn.lower("f", [X, cn.ops.softmax(X @ X.T, 1)], target))
    with raises(cn.ScheduleError, f"from 0 to {len(s.trace)}"):
        s.rewind(len(s.trace) + 1)
    steps = s.trace._steps
    for count in range(len(steps), -1, -7):
        s.rewind(count)
        cn.Trace(steps[:count]).apply(earlier := cn.Schedule(s._state.initial.module))
        assert str(s) == str(earlier) and s.trace == earlier.trace
