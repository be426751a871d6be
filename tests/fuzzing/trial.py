"""One schedule of a program: its steps, each a line of Python on `s`, and all that is checked about it."""

import pickle
import random
import re
import warnings
from collections import Counter

from support.instructions import portable

import cinnpy as cn
from cinnpy.auto import Choices
from cinnpy.backends.interpreter import Interpreter
from cinnpy.backends.llvm.kernel import CpuKernel
from cinnpy.ir.analysis.tree import sites_in
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.walk import plain
from cinnpy.ir.passes.pipeline import lower_to_program
from cinnpy.ir.serialize import fingerprint
from cinnpy.scheduling import schedule_with
from fuzzing import features
from fuzzing.arrays import Mismatch
from fuzzing.oracle import Oracle
from fuzzing.processors import pretending

_MAX_INTERPRETED = 2500  # iterations


def gist(message):
    """What errors of one kind have in common."""
    first = re.sub(r"\(with [^)]*\)|\[[^\]]*\]", "", str(message).partition("\n")[0])
    return re.sub(r"\b([TXUFt]\d\w*|[ijpqmnk](_\w+)?|(ax|r|i)\d\w*|\d+)\b", "_", first)[:150]


def _primitive(step):
    return re.search(r"\.(\w+)", step)[1]


class _RandomTuner(Choices):
    """Takes any of the options that the tuner might try."""

    def __init__(self, seed):
        super().__init__(is_wide=seed % 2 == 1)
        self._seed = seed

    def pick(self, key, rule, others):
        return random.Random(f"{self._seed} {key}").choice([rule, *others])

    def candidate(self, module, sizes):
        return schedule_with(module, self, {var.node: size for var, size in sizes.items()})


class Trial:
    """`announce` hears of each step before it is tried, so that a crash can be traced to it."""

    def __init__(self, oracle, announce=lambda steps: None):
        portable()  # steps name these instructions
        self.oracle, self._announce = oracle, announce
        self.schedule = cn.Schedule(oracle.module)
        self.steps = []  # those that were accepted
        self._tried = []  # a refused step should leave no mark, but a failure may be that it did
        self.counts = Counter()

    def attempt(self, step):
        """Whether the step was accepted."""
        self._tried.append(step)
        self._announce(self._tried)
        name, module, length = _primitive(step), self.schedule.module, len(self.schedule.trace)
        names = {"s": self.schedule, "cn": cn, "loop": self._loop, "sizes": self.oracle.by_variable}
        names["tuner"] = _RandomTuner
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
        self._tried.pop()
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
                extent = 8 if loop.stop.has_load else max(evaluate(plain(loop.stop), known), 1)
                count, known[loop.var] = count * extent, extent // 2
            total += count
        return total

    def _loop(self, block, position):
        loops = self.schedule.get_loops(block)
        if position >= len(loops):
            raise cn.ScheduleError("loop: shrinking has removed it")
        return loops[position]

    def finish(self, is_thorough=True, is_native=True):
        """The thorough checks are those that a schedule seldom bears on, and that would double the time.

        Unless `is_native`, no machine code is made, and the program after the passes is interpreted at every size.
        """
        self._announce(self._tried)
        oracle, module, target = self.oracle, self.schedule.module, self.oracle.program.target
        self.counts.update(("drawn", x) for x in features.drawn(oracle.program))
        self._check_trace()
        if is_thorough:
            self._check_replays()
        if oracle.program.constraints:
            self.counts["constraints", "dropped" if oracle.dropped_because else "kept"] += 1
        if oracle.dropped_because:
            self.counts["reason", f"constraint: {gist(oracle.dropped_because)}"] += 1
        program = self._lowered()
        if program is not None:
            oracle.check_accesses(program)
            self.counts.update(("reached", x) for x in features.reached(oracle, module, program))
        if program is not None and is_native:
            kernel = CpuKernel(module, program) if target == "cpu" else cn.build(module, emulate=True)
            self._check_built(kernel, target, is_thorough)
        if self.iterations() <= _MAX_INTERPRETED:
            self.counts["interpreted", target] += 1
            if program is not None:
                oracle.check_interpreter(Interpreter(module, program), "the lowered program", not is_native)
            if program is None or (target == "cpu" and (is_native or is_thorough)):
                with warnings.catch_warnings(action="ignore"):  # that build has refused it
                    oracle.check_interpreter(cn.interpret(module))

    def _lowered(self):
        try:
            return lower_to_program(self.schedule.module)
        except cn.ScheduleError as error:
            if self.oracle.program.target == "cpu":
                raise
            self.counts["not built", "cuda"] += 1
            self.counts["reason", f"build: {gist(str(error).removeprefix('build: '))}"] += 1
            return None

    def _check_built(self, kernel, target, is_thorough):
        try:
            self.oracle.check_kernel(kernel)
            if is_thorough or target == "cpu":  # on the GPU it is a kernel of its own
                self.oracle.check_map(kernel)
        except cn.ArgumentError as error:
            if target == "cpu" or "and the limit " not in str(error):
                raise
            self.counts["not built", target] += 1
            self.counts["reason", "call: a symbolic extent is over a hardware limit"] += 1
        else:
            self.counts["built", target] += 1

    def _check_trace(self):
        trace = self.schedule.trace
        loaded = cn.Trace.from_json(trace.to_json())
        if loaded != trace or str(loaded) != str(trace):
            raise Mismatch("the trace changed in JSON")

    def _check_replays(self):
        schedule, from_json, from_python = self.schedule, *(cn.Schedule(self.oracle.module) for _ in range(2))
        cn.Trace.from_json(schedule.trace.to_json()).apply(from_json)
        exec(str(schedule.trace), {"s": from_python})
        if not str(schedule) == str(from_json) == str(from_python):
            raise Mismatch("a replayed trace gives another module")
        if "cn.extern" not in self.oracle.program.definitions:
            unpickled = pickle.loads(pickle.dumps(schedule.module))
            if fingerprint(unpickled) != fingerprint(schedule.module) or str(unpickled) != str(schedule.module):
                raise Mismatch("the module changed in pickling")


def replay(program, steps, is_native=True):
    """Raises if the program under those of `steps` that are accepted breaks the promise."""
    trial = Trial(Oracle(program))
    with pretending(program):
        for step in steps:
            trial.attempt(step)
        trial.finish(is_native=is_native)
    return trial
