"""Checks an instruction against its definition, before it is first used on a processor or a GPU."""

from __future__ import annotations

import itertools
import math
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cinnpy.backends.cache import cached
from cinnpy.backends.kernel import Kernel
from cinnpy.ir import serialize
from cinnpy.ir.errors import BackendError
from cinnpy.ir.expr import Const, Expr, Reduce
from cinnpy.ir.expr.operators import apply
from cinnpy.ir.expr.walk import substituter
from cinnpy.ir.nodes.intrinsic import Intrinsic, Register, Tensorized
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.support.dump import listening
from cinnpy.ir.support.locks import critical_section
from cinnpy.ir.target import Target
from cinnpy.language.instruction import declared
from cinnpy.language.lowering import lower
from cinnpy.language.reductions import checked_axes, reduce_axis
from cinnpy.language.stages import compute_one
from cinnpy.language.tensor import placeholder
from cinnpy.language.value import Value
from cinnpy.schedule import Schedule
from cinnpy.schedule.primitives import instructions as primitive
from cinnpy.schedule.recording import declared_intrinsics

_SAMPLES, _STEPS = 256, 2  # the second step shows that it adds to the result so far
_PATIENCE = 120  # seconds
_CHILD = "import sys, cinnpy.vetting as v; sys.exit(v.difference(v.serialize.loads(sys.stdin.read())) or None)"


@cache
def library() -> dict[str, Intrinsic]:
    with critical_section():
        from cinnpy import instructions

    return {name: getattr(instructions, name)._intrinsic for name in instructions.__all__}


@declared_intrinsics.define
def _declared_intrinsics() -> dict[str, Intrinsic]:
    return declared | library()


class _Hardware(NamedTuple):
    """What a trial is compiled for. It `runs` here if this machine has all that it needs."""

    name: str
    lacks: list[str]
    runs: bool
    cache_key: tuple[str, ...]
    is_busy: bool = False  # a stream is being captured, which a trial in this process would break


def _hardware(intrinsic: Intrinsic, target: Target) -> _Hardware:
    if target.is_gpu:
        with critical_section():
            from cinnpy.backends.cuda import limits
            from cinnpy.backends.cuda.runtime import driver, foreign

        present = driver.current_arch()
        arch = target.arch or present or limits.DEFAULT_ARCH
        runs = present == arch.rstrip("af")
        is_busy = runs and foreign.is_capturing(driver.current_ordinal())
        return _Hardware(arch, limits.lacks(arch, intrinsic.features), runs, (arch, str(runs)), is_busy)
    with critical_section():
        from cinnpy.backends.llvm.machine import Machine

    machine = Machine.of(target)
    needed = machine.including(intrinsic.features)
    key = (*needed.cache_key, *Machine.of(Target("cpu")).cache_key)
    return _Hardware(machine.cpu, machine.lacks(intrinsic.features), needed.runs_on_host, key)


@primitive.missing_features.define
def missing_features(intrinsic: Intrinsic, target: Target) -> list[str]:
    if target.is_gpu != bool(intrinsic.cuda):
        return ["a GPU" if intrinsic.cuda else "a CPU"]
    return _hardware(intrinsic, target).lacks


@primitive.vet.define
def vet(intrinsic: Intrinsic, target: Target) -> None:
    if problem := _problem(intrinsic, target):
        name = _hardware(intrinsic, target).name
        raise BackendError(f"The instruction {intrinsic.name} cannot be used on {name}: {problem}")


@cache
def _problem(intrinsic: Intrinsic, target: Target) -> str:
    """For a processor that this host cannot stand in for, a user's instruction is only compiled."""
    hardware, text = _hardware(intrinsic, target), serialize.fingerprint(intrinsic)
    is_ours = intrinsic.name in library() and text == serialize.fingerprint(library()[intrinsic.name])
    if is_ours and not hardware.runs:
        return ""

    def passed() -> list[bytes]:
        with listening(lambda *_: None):
            module = _trial(intrinsic, target)
            if problem := difference(module) if is_ours and not hardware.is_busy else _in_another_process(module):
                raise BackendError(problem)
        return [b""]

    try:
        cached(["vetted", text, *hardware.cache_key], passed)
    except BackendError as error:
        return str(error)
    return ""


def _in_another_process(module: Module) -> str:
    """LLVM aborts on an intrinsic that it cannot select, and a processor on an instruction that it lacks."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "CINNPY_CACHE": "0"}
    command, text = [sys.executable, "-c", _CHILD], serialize.dumps(module)
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, env=environment, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return f"a trial of it did not end within {_PATIENCE} seconds."
    said = done.stderr.strip()[:2000]
    return (
        f"a trial of it died of signal {-done.returncode}. {said}"
        if done.returncode < 0
        else said * bool(done.returncode)
    )


def _trial(intrinsic: Intrinsic, target: Target) -> Module:
    """Computes the definition twice for each sample: with the instruction, and as plain loops."""
    extents, rank, reducer = intrinsic.extents, intrinsic.rank, intrinsic.reducer
    steps = _STEPS if reducer else 1
    inputs = [
        placeholder((_SAMPLES, steps, *[extents[k] for k in x.axes]), x.value.dtype, x.value.name)
        for x in intrinsic.operands
    ]

    def element(sample: Value, *at: Value) -> Value:
        step, *others = over = [reduce_axis(extent) for extent in (steps, *extents[rank:])]
        point = [*at, *others]
        given = {
            x.value: _clamped(tensor[sample, step if reducer else 0, *[point[k] for k in x.axes]].node, x)
            for x, tensor in zip(intrinsic.operands, inputs, strict=True)
        }
        values = [*map(substituter(given), intrinsic.values)]
        term = apply("multiply", *values) if values[1:] else values[0]
        return Value(Reduce(reducer.kind, (term,), *checked_axes("", over), reducer.dtype, None) if reducer else term)

    outputs = [compute_one((_SAMPLES, *extents[:rank]), element, name) for name in ("issued", "defined")]
    s = Schedule(lower("trial", [*inputs, *outputs], target))
    loops = s.get_loops(outputs[0])
    if reducer and rank:
        s.reorder([loops[1 + rank], *loops[1 : 1 + rank]])
    if target.is_gpu:
        for output in outputs:
            s.bind(s.get_loops(output)[0], "blockIdx.x")
        for x, tensor in zip(intrinsic.operands, inputs, strict=True):
            if x.memory == "shared":
                s.compute_at(s.cache_read(outputs[0], tensor, "shared"), loops[0])
    return replace(s.module, tensorized=(Tensorized(s.get_loops(outputs[0])[-len(extents)].var, intrinsic),))


def _clamped(value: Expr, register: Register) -> Expr:
    if register.limits in (None, value.dtype.limits):
        return value
    low, high = (Const(x, value.dtype) for x in register.limits or ())
    return apply("minimum", apply("maximum", value, low), high)


def _built(trial: Module) -> Kernel:
    """`build` is in a higher layer. Only the back end that is needed is imported."""
    with critical_section():
        if trial.target.is_gpu:
            from cinnpy.backends.cuda.kernel import GpuKernel as Built
        else:
            from cinnpy.backends.llvm.kernel import CpuKernel as Built  # type: ignore[assignment]

    return Built(trial)


def difference(trial: Module) -> str:
    """Builds and runs a trial. Says what is wrong, if anything."""
    intrinsic, rng = trial.tensorized[0].intrinsic, np.random.default_rng(0)
    try:
        kernel = _built(trial)
    except (RuntimeError, BackendError) as error:
        return f"{'NVRTC' if intrinsic.cuda else 'LLVM'} refuses its text. {error}"
    if not _hardware(intrinsic, trial.target).runs:
        return ""
    # First every combination of edge values, each in all the lanes of its operand. Then a mix, and then any values.
    edges = [_edges(x) for x in intrinsic.operands]
    uniform = [*itertools.islice(itertools.product(*edges), _SAMPLES // 2)]
    arrays = []
    for k, (x, buffer) in enumerate(zip(intrinsic.operands, trial.signature.buffers, strict=False)):
        shape, dtype = [int(extent.value) for extent in buffer.shape if isinstance(extent, Const)], buffer.dtype.numpy
        array = (
            rng.integers(*x.limits, shape, dtype, endpoint=True) if x.limits else rng.normal(size=shape).astype(dtype)
        )
        array[: 3 * _SAMPLES // 4] = np.array(edges[k], dtype)[rng.integers(len(edges[k]), size=shape)][
            : 3 * _SAMPLES // 4
        ]
        for sample, values in enumerate(uniform):
            array[sample] = values[k]
        arrays.append(array)
    issued, defined = (np.asarray(x).reshape(_SAMPLES, -1) for x in kernel(*arrays))
    wrong = np.flatnonzero(~_agree(intrinsic, arrays, issued, defined).all(1))
    if not wrong.size:
        return ""
    given = "".join(
        f"\n    {x.value.name} = {array[wrong[0]].tolist()}"
        for x, array in zip(intrinsic.operands, arrays, strict=True)
    )
    steps = f", after {_STEPS} steps" * bool(intrinsic.reducer)
    ours, theirs = issued[wrong[0]].tolist(), defined[wrong[0]].tolist()
    return f"it gives {ours}, but its definition gives {theirs}{steps}, with{given}"


def _edges(register: Register) -> list[float]:
    if register.limits is None:
        tiny = 2.0**-14 if register.value.dtype.name == "float16" else 2.0**-126
        return [0.0, -0.0, 1.0, -1.0, tiny, 1024.0, -1024.0, math.inf, -math.inf, math.nan]
    low, high = register.limits
    return [x for x in dict.fromkeys([high, low, high - 1, low + 1, 0, 1, -1]) if low <= x <= high]


def _agree(
    intrinsic: Intrinsic, arrays: list[NDArray[Any]], issued: NDArray[Any], defined: NDArray[Any]
) -> NDArray[Any]:
    """A reduction of floats may round in any order, and flush what underflows."""
    if not intrinsic.result.value.dtype.is_float:
        return np.asarray(issued == defined)
    issued, defined, slack = issued.astype(float), defined.astype(float), np.zeros(1)
    if intrinsic.reducer:
        sizes = [
            np.abs(np.nan_to_num(x.astype(float), posinf=0, neginf=0)).reshape(_SAMPLES, -1).max(1) for x in arrays
        ]
        limits, terms = np.finfo(intrinsic.reducer.dtype.numpy), _STEPS * math.prod(intrinsic.extents[intrinsic.rank :])
        slack = terms * (np.prod(sizes, 0)[:, None] * (terms * limits.eps + intrinsic.tolerance) + limits.tiny)
    return np.asarray(np.isclose(issued, defined, intrinsic.tolerance, slack, equal_nan=True))
