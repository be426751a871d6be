"""Runs a CUDA schedule in each way that this machine can.

@pytest.mark.parametrize("device", DEVICES)
def test_something(device):
    kernel = build_on(device, schedule)
    assert_array_equal(kernel(a, b), a + b)
"""

import functools

import numpy as np
import pytest

import cinnpy as cn
from cinnpy.backends.cuda.runtime import driver


@functools.cache
def why_no_gpu():
    try:
        driver.arch_of(0)
    except cn.BackendError as error:
        return str(error).partition(". ")[0]
    return None


def require_gpu():
    if why_no_gpu():
        pytest.skip(f"needs a GPU: {why_no_gpu()}")


DEVICES = ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)]


def build_on(device, program):
    """A kernel for one of DEVICES. Either way, the real NVRTC has compiled it."""
    if device == "gpu":
        require_gpu()
        return cn.build(program)
    kernel = cn.build(program, emulate=True)
    assert ".entry" in kernel.asm
    return BothOrders(kernel)


class BothOrders:
    """An emulated kernel that makes each call twice, the first time on copies and with its threads in reverse."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getattr__(self, name):
        return getattr(self.kernel, name)

    def __call__(self, *args):
        return self._twice(self.kernel, args)

    def map(self, *args):
        return self._twice(self.kernel.map, args)

    def _twice(self, run, args):
        reverse = run(*_copied(args), reverse=True)
        forward = run(*args)
        for one, other in zip(_arrays(forward), _arrays(reverse), strict=True):
            if one.dtype.kind == "f" and "atomic" in self.kernel.source:
                np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-4)
            else:
                assert one.tobytes() == other.tobytes(), "the result depends on the order of the threads"
        return forward


def _copied(value):
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) and value.flags.writeable else value


def _arrays(result):
    if isinstance(result, list | tuple):
        return [array for item in result for array in _arrays(item)]
    return [np.asarray(result)]
