"""The worker process that builds and runs candidates, so that a hang or a crash does not take down the tuner."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection

from cinnpy.ir.errors import BackendError
from cinnpy.ir.support.processes import start_process
from cinnpy.tuning.bench import Bench, Outcome, Problem

_MIN_TIMEOUT = 10  # seconds
_TIMEOUT_FACTOR = 10  # the default timeout is this many times the baseline's build and run time


class Worker:
    """A handle on the worker process, which is started on first use and restarted after it dies."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def measure(self, trace: str, rounds: int) -> Outcome:
        process, connection = self._running or self._start()
        try:
            connection.send((trace, rounds))
            outcome: Outcome = connection.recv()
        except (EOFError, OSError):
            status = process.wait()
            self.close()
            return Outcome(failure="it ran out of time" if status == -signal.SIGALRM else f"it crashed ({status})")
        return outcome

    def close(self) -> None:
        if self._running is not None:
            (process, connection), self._running = self._running, None
            process.kill()
            process.wait()
            connection.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        process, ours = start_process(serve, {"CINNPY_CACHE": "0", "CINNPY_DUMP_IR": ""})
        self._running = process, ours
        try:
            ours.send(self._problem)
            error = ours.recv()
        except (EOFError, OSError):
            error = BackendError(f"The tuner's worker ended with status {process.wait()} on the rule's own schedule.")
        if error is not None:
            self.close()
            raise error
        return process, ours


def measure_batch(problem: Problem, traces: Sequence[str], rounds: int) -> list[Outcome]:
    """One executor task: measures the traces in a new worker process, and then ends that process."""
    worker = Worker(problem)
    try:
        return [worker.measure(trace, rounds) for trace in traces]
    finally:
        worker.close()


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    problem, began = connection.recv(), time.monotonic()
    try:
        bench = Bench(problem)
    except Exception as error:
        connection.send(error)
        return
    connection.send(None)
    timeout = problem.timeout or max(_MIN_TIMEOUT, _TIMEOUT_FACTOR * (time.monotonic() - began))
    # The alarm ends the process even inside compiled code, and even if the tuner itself has been killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    while True:
        try:
            trace, rounds = connection.recv()
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_REAL, timeout)
        try:
            outcome = bench.measure(trace, rounds)
        except Exception as error:
            outcome = Outcome(failure=f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(outcome)
