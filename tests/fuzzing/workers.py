"""Runs cases in another process, so that a crash or a hang is one more failure with a seed."""

import contextlib
import gc
import multiprocessing
import os
import random
import signal
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from fuzzing.processors import pretending
from fuzzing.programs import Program, random_program

SCHEDULES_PER_PROGRAM = 8
_PATIENCE = 60  # seconds without a word
_THOROUGH_EVERY = 8


@dataclass
class Failure:
    """`kind` is the same for failures that probably have one cause."""

    kind: str
    detail: str
    program: Program
    steps: list
    case: int | None = None


class Worker:
    def __init__(self, is_native=True):
        self._process, self._is_native = None, is_native

    def run_case(self, case):
        """The counts of what happened, and the failure if there is one."""
        return self._ask(case, random_program(case // SCHEDULES_PER_PROGRAM), case)

    def replay(self, program, steps):
        return self._ask((program, steps), program, None, steps)[1]

    def _ask(self, task, program, case, steps=()):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._is_native), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(task)
            while any(self._pipe.poll(1) for _ in range(_PATIENCE)):  # a run that was suspended has not hung
                message = self._pipe.recv()
                if isinstance(message, tuple):
                    counts, error = message
                    return counts, error and Failure(*error, program, list(steps), case)
                steps = message
            kind = "hang"
        except (EOFError, OSError):
            self._process.join()
            kind = f"crash with status {self._process.exitcode}"
        self._process.kill()
        self.close()
        return Counter(), Failure(kind, kind, program, list(steps), case)

    def close(self):
        if self._process is not None:
            self._pipe.close()  # an orderly end lets the process save its coverage
            self._process.join(_PATIENCE)
            self._process.kill()
            self._process = None


@lru_cache(maxsize=1)
def _oracle(seed):
    from fuzzing.oracle import Oracle

    return Oracle(random_program(seed))


def run_case(case, announce=lambda steps: None, counts=None, is_native=True):
    """Runs one case in this process."""
    from fuzzing.carried_schedules import CarriedScheduler
    from fuzzing.gpu_schedules import GpuScheduler
    from fuzzing.trial import Trial

    trial = Trial(_oracle(case // SCHEDULES_PER_PROGRAM), announce)
    trial.counts = Counter() if counts is None else counts
    with pretending(trial.oracle.program):
        scheduler = GpuScheduler if trial.oracle.program.target == "cuda" else CarriedScheduler
        scheduler(trial, random.Random(case)).run()
        trial.finish(is_thorough=case % _THOROUGH_EVERY == 0, is_native=is_native)


def prepare_process():
    os.environ.update(CINNPY_VERIFY="1", CINNPY_CACHE="0", CINNPY_NUM_THREADS="2")
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    gc.set_threshold(20_000)  # by default, collecting takes a tenth of the time


def described(error):
    """The kind of a failure, and its detail."""
    from fuzzing.trial import gist

    where = traceback.extract_tb(error.__traceback__)[-1].name
    cause = str(error).removeprefix("After the last pass: ").partition(":")[0]
    return f"{type(error).__name__} in {where}: {gist(cause)[:70]}", "".join(
        traceback.format_exception(error, limit=-6)
    )


def _serve(pipe, is_native):
    prepare_process()
    from cinnpy import vetting
    from cinnpy.ir.verify.memory import reached
    from fuzzing.trial import replay

    vetting._in_another_process = vetting.difference  # this is another process already
    with contextlib.suppress(EOFError):
        while True:
            task, counts, error, start = pipe.recv(), Counter(), None, time.process_time()
            try:
                if isinstance(task, int):
                    run_case(task, pipe.send, counts, is_native)
                else:
                    replay(*task, is_native=is_native)
            except Exception as raised:
                error = described(raised)
            counts.update({("accesses checked", how): count for how, count in reached.items()})
            reached.clear()
            counts["seconds", ""] = time.process_time() - start
            pipe.send((counts, error))
