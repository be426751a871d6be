"""Other processors than the host, whose code the host can run all the same."""

import contextlib
from unittest import mock

import cinnpy as cn
from cinnpy.backends.llvm.machine import Machine

_AS_IF_AVX512 = "as if avx512"
NAMES = ["x86-64", "sandybridge", _AS_IF_AVX512, _AS_IF_AVX512] if Machine.host().has("avx") else [None]


def target_of(program):
    return cn.Target(program.target, None if program.processor == _AS_IF_AVX512 else program.processor)


def pretending(program):
    """For AVX-512, the rules and the emitter take its paths, and LLVM makes the host's instructions of their IR."""
    if program.processor != _AS_IF_AVX512:
        return contextlib.nullcontext()
    has = Machine.has
    return mock.patch.object(Machine, "has", lambda machine, name: name.startswith("avx512") or has(machine, name))
