"""Runs cases in another process, so that a crash or a hang is one more failure with a seed."""

import gc
import multiprocessing
import os
import random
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
    def __init__(self):
        self._process = None

    def run_case(self, case):
        """The counts of what happened, and the failure if there is one."""
        return self._ask(case, random_program(case // SCHEDULES_PER_PROGRAM), case)

    def replay(self, program, steps):
        return self._ask((program, steps), program, None, steps)[1]

    def _ask(self, task, program, case, steps=()):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(task)
            while self._pipe.poll(_PATIENCE):
                message = self._pipe.recv()
                if isinstance(message, tuple):
                    counts, error = message
                    return counts, error and Failure(*error, program, list(steps), case)
                steps = message
            kind = "hang"
        except (EOFError, OSError):
            self._process.join()
            kind = f"crash with status {self._process.exitcode}"
        self.close()
        return Counter(), Failure(kind, kind, program, list(steps), case)

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


@lru_cache(maxsize=1)
def _oracle(seed):
    from fuzzing.oracle import Oracle

    return Oracle(random_program(seed))


def run_case(case, announce=lambda steps: None, counts=None):
    """Runs one case in this process."""
    from fuzzing.schedules import schedule_randomly
    from fuzzing.trial import Trial

    trial = Trial(_oracle(case // SCHEDULES_PER_PROGRAM), announce)
    trial.counts = Counter() if counts is None else counts
    with pretending(trial.oracle.program):
        schedule_randomly(trial, random.Random(case))
        trial.finish(is_thorough=case % _THOROUGH_EVERY == 0)


def _serve(pipe):
    os.environ.update(CINNPY_VERIFY="1", CINNPY_CACHE="0", CINNPY_NUM_THREADS="2")
    from fuzzing.trial import gist, replay

    gc.set_threshold(20_000)  # by default, collecting takes a tenth of the time
    while True:
        task, counts, error, start = pipe.recv(), Counter(), None, time.process_time()
        try:
            if isinstance(task, int):
                run_case(task, pipe.send, counts)
            else:
                replay(*task)
        except Exception as raised:
            where = traceback.extract_tb(raised.__traceback__)[-1].name
            kind = f"{type(raised).__name__} in {where}: {gist(str(raised).partition(':')[0])[:70]}"
            error = kind, "".join(traceback.format_exception(raised, limit=-6))
        counts["seconds", ""] = time.process_time() - start
        pipe.send((counts, error))
