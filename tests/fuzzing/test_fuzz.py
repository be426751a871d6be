"""A quick run of the fuzzer. `make fuzz` makes long ones."""

import runpy
from dataclasses import replace

import pytest

from cinnpy.schedule.trace import PRIMITIVES
from fuzzing.arrays import Mismatch
from fuzzing.campaign import run_campaign
from fuzzing.exhaustive import run_exhaustively
from fuzzing.oracle import Oracle
from fuzzing.planted import FAULTS, place_of
from fuzzing.programs import Program
from fuzzing.shrink import script, shrunk
from fuzzing.trial import Trial
from fuzzing.workers import Worker

DOUBLING = Program(
    'X = cn.placeholder((n,), "float32", "X")\nY = cn.compute((n,), lambda i: X[i] * 2, "Y")',
    outputs=["Y"],
    limits={"X": ("1", "9")},
    sizes=[{"n": 5}, {"n": 8}],
)


def test_no_schedule_changes_an_answer_and_few_are_refused():
    report = run_campaign(cases=320, jobs=2)
    # Few programs are for the GPU, and several primitives are for it alone.
    more = run_campaign(cases=96, seed=1, jobs=2, is_native=False, target="cuda")
    assert not (failures := report.failures + more.failures), "\n\n".join(map(script, failures))
    accepted = report.of("accepted") + more.of("accepted")
    assert all(accepted[name] for name in PRIMITIVES), report
    assert sum(accepted[name] >= 10 for name in PRIMITIVES) >= len(PRIMITIVES) - 2, report
    assert report.of("accepted").total() > 2 * report.of("refused").total(), report
    for target in ("cpu", "cuda"):
        assert report.counts["built", target] > max(report.counts["not built", target], 10), report
    assert report.counts["constraints", "kept"] > report.counts["constraints", "dropped"] / 2, report
    assert report.counts["accesses checked", "whole"] > 10 * report.counts["accesses checked", "in part"], report


def test_no_two_steps_change_the_answer_of_a_tiny_program():
    report = run_exhaustively(["empty", "running"], depth=2)
    assert not report.failures, "\n\n".join(map(script, report.failures))
    assert report.cases > 500, report


@pytest.mark.parametrize("fault", FAULTS)
def test_each_planted_fault_still_has_its_place(fault):
    old, new = FAULTS[fault]
    compile(place_of(old).read_text().replace(old, new), fault, "exec")


def test_a_wrong_answer_is_noticed():
    oracle = Oracle(DOUBLING)
    oracle.module = Oracle(replace(DOUBLING, definitions=DOUBLING.definitions.replace("* 2", "* 3"))).module
    with pytest.raises(Mismatch, match="the kernel is wrong"):
        Trial(oracle).finish()


def test_a_failure_shrinks_to_a_script_that_repeats_it(tmp_path):
    worker = Worker()
    try:
        steps = ["s.split(loop('Y', 0), [-1, 2])", "s.split(loop('Y', 0))", "s.unroll(loop('Y', 1))"]
        failure = shrunk(worker.replay(DOUBLING, steps), worker)
    finally:
        worker.close()
    assert failure.steps == ["s.split(loop('Y', 0))"]
    (path := tmp_path / "failure.py").write_text(script(failure))
    with pytest.raises(TypeError, match="factors"):
        runpy.run_path(str(path), run_name="__main__")
