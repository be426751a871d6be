"""Many cases, and the report on them."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from fuzzing.programs import random_program
from fuzzing.shrink import shrunk
from fuzzing.workers import SCHEDULES_PER_PROGRAM, Worker

CASES_PER_SEED = 10**7
_SHRUNK_OF_A_KIND = 2


@dataclass
class Report:
    cases: int = 0
    counts: Counter = field(default_factory=Counter)
    kinds: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)  # the first few of each kind, shrunk

    def of(self, heading):
        return Counter({name: count for (key, name), count in self.counts.items() if key == heading})

    def is_familiar(self, failure):
        """Counts a failure, and says whether there are enough of its kind already."""
        self.kinds[failure.kind] += 1
        return self.kinds[failure.kind] > _SHRUNK_OF_A_KIND

    def __str__(self):
        accepted, refused, built, unbuilt = map(self.of, ("accepted", "refused", "built", "not built"))
        lines = [f"{'primitive':24}{'accepted':>9}{'refused':>9}"]
        lines += [f"{name:24}{accepted[name]:9}{refused[name]:9}" for name in sorted(accepted + refused)]
        lines += ["", "The commonest refusals:"]
        lines += [f"{count:7} {reason}" for reason, count in self.of("reason").most_common(30)]
        lines.append("")
        for target in sorted(built + unbuilt):
            interpreted = self.counts["interpreted", target]
            lines += [f"{target}: {built[target]} built, {unbuilt[target]} refused by build, {interpreted} interpreted"]
        for heading in ("drawn", "reached", "constraints", "accesses checked"):
            lines += [f"{heading}: {', '.join(f'{count} {name}' for name, count in sorted(self.of(heading).items()))}"]
        seconds = self.counts["seconds", ""] / max(self.cases, 1)
        lines += [f"{self.cases} cases, {seconds:.3f} s each in the workers, {self.kinds.total()} failures"]
        return "\n".join(lines + [f"{count:7} {kind}" for kind, count in self.kinds.most_common()])


def run_campaign(
    cases,
    seed=0,
    jobs=1,
    on_failure=lambda failure: None,
    on_case=lambda: None,
    is_native=True,
    stops=False,
    target=None,
):
    """With `is_native=False` no machine code is made, and with `stops=True` the first failure is the last."""
    report, lock, stopping = Report(), threading.Lock(), threading.Event()
    programs = itertools.count(seed * CASES_PER_SEED // SCHEDULES_PER_PROGRAM)
    programs = (x for x in programs if target is None or random_program(x).target == target)
    numbers = [
        *itertools.islice(
            (x * SCHEDULES_PER_PROGRAM + k for x in programs for k in range(SCHEDULES_PER_PROGRAM)), cases
        )
    ]
    batches = iter([numbers[k : k + SCHEDULES_PER_PROGRAM] for k in range(0, cases, SCHEDULES_PER_PROGRAM)])

    def record(worker, case):
        counts, failure = worker.run_case(case)
        with lock:
            report.cases += 1
            report.counts.update(counts)
            is_new = failure and not report.is_familiar(failure)
            on_case()
        if failure and stops:
            stopping.set()
            report.failures.append(failure)
            on_failure(failure)
        elif is_new:
            report.failures.append(failure := shrunk(failure, worker))
            on_failure(failure)
        return failure

    def drive():
        worker = Worker(is_native)
        try:
            for batch in batches:
                if stopping.is_set():
                    break
                # One failure is enough of a program, whose other schedules would tend to repeat it.
                any(record(worker, case) for case in batch)
        finally:
            worker.close()

    with ThreadPoolExecutor(jobs) as pool:
        try:
            for running in [pool.submit(drive) for _ in range(jobs)]:
                running.result()
        except KeyboardInterrupt:
            stopping.set()
    return report
