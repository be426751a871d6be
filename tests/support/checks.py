"""Runs a module or a schedule both compiled and interpreted, and compares each with NumPy.

check(schedule, lambda a, b: a @ b, (numbers(5, 3), numbers(3, 7)), (numbers(0, 2), numbers(2, 1)))
"""

import functools
import itertools
import re
from contextlib import contextmanager

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
import pytest

import cinnpy as cn
from cinnpy.ir.nodes.stmt import walk
from cinnpy.ir.passes.pipeline import lower_to_program
from support.cuda import DEVICES, build_on

PLACES = ["cpu", *DEVICES]
_MARGIN = 256  # bytes on each side of an array
_SENTINEL, _POISON = 0x7B, 0x6D  # each is huge in every numeric type


def target_of(place):
    return "cpu" if place == "cpu" else "cuda"


def numbers(*shape, dtype="float32", low=-8, high=9, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def vectors(*lengths):
    return [(numbers(length),) for length in lengths]


def matrices(*shapes):
    return [(numbers(*shape),) for shape in shapes]


class _Fenced:
    """An array full of poison, between sentinels."""

    def __init__(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._memory = np.full(size + 2 * _MARGIN, _SENTINEL, np.uint8)
        self._memory[_MARGIN:-_MARGIN] = _POISON
        self.array = self._memory[_MARGIN:-_MARGIN].view(dtype).reshape(shape)

    def is_intact(self):
        return (self._memory[:_MARGIN] == _SENTINEL).all() and (self._memory[-_MARGIN:] == _SENTINEL).all()


def check(program, reference, *calls, place="emulated", rtol=0, interpret=True):
    """Each call is a tuple of inputs, of which `reference` gives the output or a tuple of them. Returns the kernel."""
    assert calls
    module = getattr(program, "module", program)
    kernel = build_on(place, module) if module.target.is_gpu else cn.build(module)
    runners = {"compiled": kernel, **({"interpreted": cn.interpret(module)} if interpret else {})}
    for inputs, how in itertools.product(calls, runners):
        expected = reference(*inputs)
        _check_call(runners[how], module, inputs, expected if isinstance(expected, tuple) else (expected,), rtol, how)
    return kernel


def _check_call(run, module, inputs, expected, rtol, how):
    args, fences, finals = [], [], []
    inputs, expected = list(inputs), list(expected)
    for param in module.signature.params:
        is_output = param.io == "output"
        value = np.asarray(expected.pop(0)) if is_output else inputs.pop(0)
        if not isinstance(value, np.ndarray):
            args.append(value)
            continue
        fences.append(_Fenced(value.shape, param.value.dtype.name))
        args.append(fences[-1].array)
        if not is_output:
            args[-1][...] = value
        finals.append((param.name, args[-1], value))
    assert not inputs and not expected
    run(*args)
    for name, array, value in finals:
        message = f"{name}, {how}, with arguments of shapes {[np.shape(x) for x in args]}"
        if array.dtype.kind in "fV":
            np.testing.assert_allclose(array.astype(float), value.astype(float), rtol=rtol, err_msg=message)
        else:
            np.testing.assert_array_equal(array, value, err_msg=message)
    assert all(fence.is_intact() for fence in fences), f"something was written outside an array, {how}"


@contextmanager
def refused(schedule, *phrases):
    """Expects a ScheduleError that holds each phrase, and that leaves the schedule as it was."""
    module, trace = schedule.module, schedule.trace
    with pytest.raises(cn.ScheduleError) as caught:
        yield
    for phrase in phrases:
        assert phrase in str(caught.value)
    assert schedule.module is module and schedule.trace == trace


def raises(error, phrase):
    return pytest.raises(error, match=re.escape(phrase))


def schedule(*args, target="cpu", group=None):
    return cn.Schedule(cn.lower("f", args, target=target, group=group))


def spread(s, *blocks, threads=8):
    """On the GPU, shares the outermost loop of each block out among GPU blocks and threads."""
    for block in blocks if s.module.target.is_gpu else ():
        outer, inner = s.split(s.get_loops(block)[0], [-1, threads])
        s.bind(outer, "blockIdx.x")
        s.bind(inner, "threadIdx.x")


def lowered(program, kind):
    """The statements of one class that the back end is given."""
    nests = lower_to_program(getattr(program, "module", program)).nests
    return [stmt for nest in nests for stmt in walk(nest.body) if isinstance(stmt, kind)]


def temporaries(program):
    """The shape of each temporary, by name."""
    functions = getattr(program, "module", program).functions
    return {buffer.name: buffer.shape for function in functions for buffer in function.temp_buffers}


@functools.cache
def matmul():
    m, n, k = cn.Var("m"), cn.Var("n"), cn.Var("k")
    A, B = cn.placeholder((m, k), name="A"), cn.placeholder((k, n), name="B")
    r = cn.reduce_axis(k, name="r")
    return A, B, cn.compute((m, n), lambda i, j: cn.reduce_sum(A[i, r] * B[r, j], r), name="C")


def products(*sizes):
    """Operands for each (m, n, k)."""
    return [(numbers(m, k), numbers(k, n, seed=1)) for m, n, k in sizes or [(5, 9, 7), (1, 1, 1), (0, 3, 2), (3, 4, 0)]]


def blur(shape=None):
    """The input and the output Y of a 3 x 3 box filter, whose first stage, along the rows, is X."""
    h, w = shape or (cn.Var("h"), cn.Var("w"))
    A = cn.placeholder((h + 2, w + 2), name="A")
    X = cn.compute((h + 2, w), lambda y, x: A[y, x] + A[y, x + 1] + A[y, x + 2], name="X")
    return A, cn.compute((h, w), lambda y, x: X[y, x] + X[y + 1, x] + X[y + 2, x], name="Y")


def blurred(a):
    x = a[:, :-2] + a[:, 1:-1] + a[:, 2:]
    return x[:-2] + x[1:-1] + x[2:]


IMAGES = matrices((2, 2), (3, 3), (6, 10), (11, 13), (2, 7), (7, 2))
