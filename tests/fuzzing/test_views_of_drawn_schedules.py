"""`explain` and `listing` take any schedule, and a fix keeps the answer."""

import random

import pytest

from fuzzing.carried_schedules import CarriedScheduler
from fuzzing.gpu_schedules import GpuScheduler
from fuzzing.oracle import Oracle
from fuzzing.processors import pretending
from fuzzing.programs import random_program
from fuzzing.trial import Trial


@pytest.mark.parametrize("seed", range(18))
def test_a_drawn_schedule_is_explained_and_listed(seed):
    trial = Trial(Oracle(program := random_program(seed, most_stages=2)))
    with pretending(program):
        (GpuScheduler if program.target == "cuda" else CarriedScheduler)(trial, random.Random(seed)).run()
        s, sizes = trial.schedule, {x.name: 300 for x in trial.schedule.module.signature.sizes}
        assert program.target == "cuda" or s.listing(s.get_all_blocks()[-1], **sizes).ir
        for finding in s.explain(**sizes)[:1]:
            exec(finding.fix, {"s": s})
        trial.finish(is_thorough=False, is_native=False)
