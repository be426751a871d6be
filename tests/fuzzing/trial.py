"""One schedule of a program: its steps, each a line of Python on `s`, and all that is checked about it."""

import re
from collections import Counter

import cinnpy as cn
from cinnpy.ir.evaluate import evaluate
from cinnpy.ir.tree import sites_in
from cinnpy.ir.walk import plain
from fuzzing.oracle import Mismatch, Oracle

_MAX_INTERPRETED = 2500  # iterations


def gist(message):
    """What errors of one kind have in common."""
    first = re.sub(r"\(with [^)]*\)|\[[^\]]*\]", "", str(message).partition("\n")[0])
    return re.sub(r"\b([TX]\d\w*|[ijpqmnk](_\w+)?|(ax|r|i)\d\w*|\d+)\b", "_", first)[:150]


def _primitive(step):
    return re.search(r"\.(\w+)", step)[1]


class Trial:
    """`announce` hears of each step before it is tried, so that a crash can be traced to it."""

    def __init__(self, oracle, announce=lambda steps: None):
        self.oracle, self._announce = oracle, announce
        self.schedule = cn.Schedule(oracle.module)
        self.steps = []
        self.counts = Counter()

    def attempt(self, step):
        """Whether the step was accepted."""
        self._announce([*self.steps, step])
        name, module, length = _primitive(step), self.schedule.module, len(self.schedule.trace)
        names = {"s": self.schedule, "cn": cn, "loop": self._loop, "sizes": self.oracle.by_variable}
        try:
            exec(step, names)
        except cn.ScheduleError as error:
            if self.schedule.module is not module or len(self.schedule.trace) != length:
                raise Mismatch(f"a refusal changed the schedule: {step}") from error
            self.counts["refused", name] += 1
            self.counts["reason", f"{name}: {gist(str(error).partition(': ')[2])}"] += 1
            return False
        self.schedule = names["s"]
        self.steps.append(step)
        self.counts["accepted", name] += 1
        return True

    def undo(self, schedule):
        """Goes back to a copy from before the last step."""
        self.schedule = schedule
        self.counts["accepted", _primitive(self.steps.pop())] -= 1

    def iterations(self):
        """Roughly how many the blocks make. Splits that do not divide, and recomputation, multiply them."""
        module, total = self.schedule.module, 0
        largest = {
            x: max(sizes.get(x.name, 1) for sizes in self.oracle.program.sizes) for x in module.signature.scalars
        }
        for site in sites_in(module.body):
            known, count = dict(largest), 1
            for loop in site.loops:
                count *= 8 if loop.stop.has_load else max(evaluate(plain(loop.stop), known), 1)
                known[loop.var] = 0
            total += count
        return total

    def _loop(self, block, position):
        loops = self.schedule.get_loops(block)
        if position >= len(loops):
            raise cn.ScheduleError("loop: shrinking has removed it")
        return loops[position]

    def finish(self, replays=True):
        self._announce(self.steps)
        schedule, target = self.schedule, self.oracle.program.target
        self._check_trace(replays)
        try:
            kernel = cn.build(schedule, emulate=target == "cuda")
        except cn.ScheduleError as error:
            if target == "cpu":
                raise
            self.counts["not built", target] += 1
            self.counts["reason", f"build: {gist(str(error).removeprefix('build: '))}"] += 1
        else:
            self._check_built(kernel, target)
        if self.iterations() <= _MAX_INTERPRETED:
            self.counts["interpreted", target] += 1
            self.oracle.check_interpreter(cn.interpret(schedule))

    def _check_built(self, kernel, target):
        try:
            self.oracle.check_kernel(kernel)
        except cn.ArgumentError as error:
            if target == "cpu" or "and the limit is" not in str(error):
                raise
            self.counts["not built", target] += 1
            self.counts["reason", "call: a symbolic extent is over a hardware limit"] += 1
        else:
            self.counts["built", target] += 1

    def _check_trace(self, replays):
        trace = self.schedule.trace
        loaded = cn.Trace.from_json(trace.to_json())
        if loaded != trace or str(loaded) != str(trace):
            raise Mismatch("the trace changed in JSON")
        if replays:
            from_json, from_python = cn.Schedule(self.oracle.module), cn.Schedule(self.oracle.module)
            loaded.apply(from_json)
            exec(str(trace), {"s": from_python})
            # Terms are printed in the order in which they were made, which a replay need not keep, nor their brackets.
            texts = [re.sub("[()]", "", str(each)) for each in (self.schedule, from_json, from_python)]
            if len({"".join(sorted(text)) for text in texts}) > 1:
                raise Mismatch("a replayed trace gives another module")


def replay(program, steps):
    """Raises if the program under those of `steps` that are accepted breaks the promise."""
    trial = Trial(Oracle(program))
    for step in steps:
        trial.attempt(step)
    trial.finish()
    return trial
