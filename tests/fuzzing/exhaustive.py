"""Every sequence of a few steps, on tiny programs that each have one awkward feature."""

import itertools
import multiprocessing
import re
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from cinnpy.ir.analysis.tree import Tree
from cinnpy.ir.serialize import fingerprint
from fuzzing.campaign import Report
from fuzzing.oracle import Oracle
from fuzzing.programs import Program
from fuzzing.trial import Trial
from fuzzing.workers import Failure, described, prepare_process


def _tiny(outputs, *lines, inputs='X = cn.placeholder((n,), "float16", "X")', limits=None, sizes=(0, 3, 7)):
    """Each of `lines` is `name, shape, {reduce axis: extent}, value`, over the axes i and j."""
    text = [inputs]
    for name, shape, axes, value in lines:
        text += [f"def {name.lower()}({', '.join('ij'[: shape.count(',')])}):"]
        text += [f'    {axis} = cn.reduce_axis({extent}, "{axis}")' for axis, extent in axes.items()]
        text += [f"    return {value}", f'{name} = cn.compute(({shape}), {name.lower()}, "{name}")']
    limits = dict.fromkeys(re.findall(r"(\w+) = ", inputs), ("-9", "10")) | (limits or {})
    return Program("\n".join(text), list(outputs), limits, [{"n": size} for size in sizes])


TINY = {
    "empty": _tiny(
        "B", ("B", "n,", {"r": "5 - n"}, "cn.reduce_sum(X[i] * cn.cast(r, 'float16'), [r])"), sizes=(0, 3, 7)
    ),
    "siblings": _tiny(
        "BC",
        ("B", "3,", {"a": "i", "b": "2", "c": "2"}, "cn.reduce_sum(X[a + b + c], [a, b, c])"),
        ("C", "3,", {"a": "i", "b": "2"}, "cn.reduce_sum(X[a * b], [a, b])"),
        inputs='X = cn.placeholder((4,), "int32", "X")',
    ),
    "running": _tiny(
        "C",
        ("B", "n,", {"r": "2"}, "cn.reduce_sum(X[i] * cn.cast(r, 'float16'), [r])"),
        ("C", "n,", {"t": "i + 1"}, "cn.reduce_max(B[t], [t])"),
        sizes=(1, 4, 5),
    ),
    "stencil": _tiny(
        "C", ("B", "n,", {}, "X[i] * 2"), ("C", "n,", {}, "cn.where(i > 0, B[i - 1], X[i]) + B[i]"), sizes=(0, 1, 7)
    ),
    "ragged": _tiny(
        "B",
        ("B", "n,", {"r": "cn.cast(L[i], 'int64')", "q": "2 - r"}, "cn.reduce_sum(X[(r + q) % n], [r, q])"),
        inputs='X = cn.placeholder((n,), "int32", "X")\nL = cn.placeholder((n,), "int32", "L")',
        limits={"L": ("-1", "4")},
    ),
    "transposed": _tiny("C", ("B", "3, n,", {}, "X[j] + cn.cast(i, 'float16')"), ("C", "n, 3,", {}, "B[j, i]")),
    "argmax": _tiny(
        "C",
        ("B", "n,", {"r": "n - i"}, "cn.reduce_argmax(X[i + r], [r])"),
        ("C", "n // 2,", {}, "B[2 * i + 1]"),
    ),
}


def _steps(tree):
    """One step of each kind for each place where it could go."""
    loops = {}
    for site in tree.all_sites():
        loops |= {x.var: (x, f"loop('{site.name}', {k})", site, k) for k, x in enumerate(site.loops)}
    for loop, text, site, position in loops.values():
        if loop.kind == "serial":
            yield from (f"s.split({text}, {factors})" for factors in ([-1, 2], [2, -1], [2, 2]))
            yield from (f"s.parallel({text})", f"s.vectorize({text}, 4)", f"s.unroll({text})")
        if loop in site.loops_feeding("reduce") or len(loop.body) > 1:
            yield f"s.rfactor({text})"
        if position + 1 < len(site.loops) and len(loop.body) == 1:
            inner = f"loop('{site.name}', {position + 1})"
            yield from (f"s.fuse([{text}, {inner}])", f"s.reorder([{inner}, {text}])")
    for site in tree.all_sites():
        name = repr(site.name)
        yield from (f"s.compute_inline({name})", f"s.reverse_compute_inline({name})", f"s.cache_write({name}, 'local')")
        for loop, text, *_ in loops.values():
            under = tree.sites_under(tree.paths[loop.var])
            ways = ["store_at"] if site in under else ["simple_compute_at"]
            ways += ["compute_at"] * any(x in under for x in tree.consumers(site))
            ways += ["reverse_compute_at"] * any(x in under for x in tree.producers(site))
            yield from (f"s.{way}({name}, {text})" for way in ways)


_checked = set()  # by this process


def _extended(name, steps):
    """Checks each schedule that one more step makes. Gives the counts, the failures, and the steps by fingerprint."""
    start, counts, failures, made = time.process_time(), Counter(), [], {}
    oracle = Oracle(TINY[name])
    parent = Trial(oracle)
    for step in steps:
        parent.attempt(step)
    for step in _steps(Tree(parent.schedule.module)):
        trial = Trial(oracle)
        trial.schedule, trial.counts = parent.schedule.copy(), counts
        try:
            if trial.attempt(step):
                made[key := fingerprint(trial.schedule.module)] = [*steps, step]
                if key not in _checked:
                    _checked.add(key)
                    trial.finish(is_thorough=False, is_native=False)
        except Exception as error:
            failures.append(Failure(*described(error), oracle.program, [*steps, step]))
    counts["seconds", ""] = time.process_time() - start
    return counts, failures, made


def run_exhaustively(names, depth, jobs=1, on_failure=lambda failure: None, stops=False):
    """Breadth first. A case is one distinct module, however many sequences lead to it."""
    report = Report()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), prepare_process) as pool:
        for name in names:
            seen, level = set(), [[]]
            for _ in range(depth):
                # Sequences that move blocks and loops are fewer than those that split and mark, and riskier.
                level.sort(key=lambda steps: sum(not re.search("compute_at|fuse|reorder|rfactor", x) for x in steps))
                results, level = pool.map(partial(_extended, name), level), []
                for counts, failures, made in results:
                    report.counts.update(counts)
                    level += [steps for key, steps in made.items() if key not in seen]
                    seen.update(made)
                    for failure in itertools.filterfalse(report.is_familiar, failures):
                        failure.case = f"{name}_{len(report.failures)}"
                        report.failures.append(failure)
                        on_failure(failure)
                    if failures and stops:
                        pool.shutdown(cancel_futures=True)
                        report.cases += len(seen)
                        return report
            report.cases += len(seen)
    return report
