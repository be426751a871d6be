"""Runs hand-built lowered programs, to reach forms of the code generator that few schedules give."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import numpy as np

from cinnpy.backends.llvm.codegen.core import MAIN_SYMBOL, emit_core
from cinnpy.backends.llvm.machine import Machine
from cinnpy.backends.llvm.runtime import loader, pool
from cinnpy.ir.expr import Buffer, Const, Load, Var, index
from cinnpy.ir.expr.dtypes import as_dtype
from cinnpy.ir.nodes.program import Nest, Program
from cinnpy.ir.nodes.signature import Argument, Signature
from cinnpy.ir.nodes.stmt import For, Store
from cinnpy.ir.target import Target
from support.paths import TESTS

HOST = Machine.host()
# The host, and the oldest processor of its kind, for which conversions and masked moves are spelled out.
RUNNABLE = [HOST, Machine.of(Target("x86-64"))] if HOST.is_x86 else [HOST]

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def buffer(dtype="float32", size=1, strides=None):
    return Buffer("b", (index.of(size),), as_dtype(dtype), strides)


def at(source, position, mask=None):
    return Load(source, (index.of(position),), mask)


def put(destination, position, value, atomic=False):
    return Store(at(destination, position), value, atomic)


def loop(stop, body, kind="serial", start=0):
    """`body` takes the loop's variable, and gives a statement or a list of them."""
    var = Var("i")
    inner = body(var)
    return For(var, index.of(stop), tuple(inner) if isinstance(inner, list) else (inner,), kind, index.of(start))


def lanes(width, body):
    return loop(width, body, "vectorize")


def f32(number):
    return Const(number, as_dtype("float32"))


def program(params, *nests, **fields):
    """Each of `nests` is one statement."""
    signature = Signature("f", tuple(map(Argument, params)), (), (), frozenset())
    return Program(signature, Target("cpu"), tuple(Nest("nest", (nest,)) for nest in nests), **fields)


class Compiled:
    """Called with the scalars, the strides and then the arrays. Returns the status."""

    def __init__(self, lowered, machine=HOST):
        self.program = lowered
        self.library = loader.load(machine.object_code(emit_core(lowered, machine)))
        self.main = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(
            self.library.address(MAIN_SYMBOL)
        )

    def __call__(self, *args, runtime=None):
        scalars = self.program.signature.scalars
        slots = np.zeros(len(args) + len(self.program.externs), np.uint64)
        for slot, (var, value) in enumerate(zip(scalars, args, strict=False)):
            slots[slot : slot + 1].view(var.dtype.numpy)[0] = value
        externs = [ctypes.cast(function.pointer, ctypes.c_void_p).value for function in self.program.externs]
        slots[len(scalars) :] = [array.ctypes.data for array in args[len(scalars) :]] + externs
        return self.main(slots.ctypes.data, runtime or pool.runtime_address())


def assembly(lowered, cpu):
    machine = Machine.of(Target(cpu))
    return machine.assembly(emit_core(lowered, machine))


def fenced(array, side):
    """A copy of `array` that touches a forbidden page at its "start" or its "end"."""
    pages = -(-array.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        assert _protect(memory.ctypes.data + page * mmap.PAGESIZE, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE if side == "start" else (pages + 1) * mmap.PAGESIZE - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype)
    copy[:] = array
    return copy


def run_script(text, **environment):
    """What a fresh interpreter prints, with this module's names at hand."""
    script = "from support.llvm import *\n" + textwrap.dedent(text)
    inherited = {name: value for name, value in os.environ.items() if name != "CINNPY_NUM_THREADS"}
    settings = inherited | {"PYTHONPATH": str(TESTS), "OPENBLAS_NUM_THREADS": "1"} | environment
    done = subprocess.run([sys.executable, "-c", script], env=settings, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def counting():
    """Adds 1 to each of `n` elements, in parallel."""
    n, out = Var("n"), buffer()
    return Compiled(program([n, out], loop(n, lambda i: put(out, i, f32(1), atomic=True), "parallel")))


Task = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64))
ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, Task, ctypes.c_void_p, ctypes.c_int64)
Claim = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)


def parallel_for(count, step, runtime=None):
    """Calls `step` on each iteration, through the pool's own interface."""
    runtime = runtime or pool.runtime_address()
    fields = (ctypes.c_void_p * 4).from_address(runtime)

    def task(_, cursor):
        more = True
        while more:
            for i in range(cursor[0], cursor[1]):
                step(i)
            more = Claim(fields[pool.CLAIM])(cursor)
        return 0

    assert ParallelFor(fields[pool.PARALLEL_FOR])(runtime, Task(task), None, count) == 0
