"""From a lowered program to LLVM IR.

The module exports two functions:

    int32_t cinnpy_main(void *args, struct runtime *);
    int32_t cinnpy_check(void *args);  /* only tests the requirements, and reads only the scalars */

`args` is an array of 8-byte slots: the signature's scalars, each in the low bytes of its slot, then a pointer for each
of its buffers, then one for each extern. They return 0, the code of a failure, or -1 if memory ran out. Every name in
the module is generated.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir

from cinnpy.backends.llvm.codegen import frames
from cinnpy.backends.llvm.codegen.builder import I32, I64, NULL, PTR, Builder, Value, memory_type
from cinnpy.backends.llvm.codegen.conversions import from_memory
from cinnpy.backends.llvm.codegen.functions import OutlinedFunction, Unit
from cinnpy.backends.llvm.codegen.lines import LineTable
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.backends.llvm.machine import Machine
from cinnpy.ir.expr import Buffer, Expr, Var
from cinnpy.ir.expr.dtypes import BOOL
from cinnpy.ir.expr.walk import free_vars, ordered
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import Body, If, IfDistinct, Stmt, transform

MAIN_SYMBOL, CHECK_SYMBOL = "cinnpy_main", "cinnpy_check"


def emit_core(program: Program, machine: Machine, table: LineTable | None = None) -> Any:
    """An llvmlite module."""
    module = ir.Module("cinnpy", context=ir.Context())
    module.triple = machine.triple
    slots = {buffer: slot for slot, buffers in enumerate(program.workspace) for buffer in buffers}
    unit = Unit(module, machine, slots, table)
    arguments = _Arguments(program)
    check = _emit_check(unit, program, arguments)
    nests = [
        OutlinedFunction(unit, f"nest{n}", arguments.with_distinct_flags(nest.body))
        for n, nest in enumerate(program.nests)
    ]
    _Main(unit, program, arguments).emit(check, nests)
    return module


class _Arguments:
    """Loads from `args`, the first parameter of the function being built."""

    def __init__(self, program: Program) -> None:
        passed = (*program.signature.scalars, *program.signature.buffers, *program.externs)
        self._slots: dict[object, int] = {item: slot for slot, item in enumerate(passed)}
        self._flags: dict[Var, IfDistinct] = {}

    def with_distinct_flags(self, body: Body) -> Body:
        """Replaces each `IfDistinct` with a test of a flag that the caller computes.

        Inside a nest the pointers are `noalias`, so LLVM could assume that they differ.
        """

        def rule(stmt: Stmt) -> Body:
            if not isinstance(stmt, IfDistinct):
                return (stmt,)
            if stmt.source not in self._slots or stmt.destination not in self._slots:
                return stmt.body
            flag = Var("distinct", BOOL)
            self._flags[flag] = stmt
            return (If(flag, stmt.body),)

        return transform(body, rule)

    def pointer(self, b: Builder, item: object) -> Value:
        return b.read(PTR, b.function.args[0], self._slots[item])

    def scalar(self, b: Builder, var: Var) -> Value:
        if (copy := self._flags.get(var)) is not None:
            return b.icmp_unsigned("!=", self.pointer(b, copy.source), self.pointer(b, copy.destination))
        slot = b.at(b.function.args[0], I64, self._slots[var])
        return from_memory(b, b.read(memory_type(var.dtype), slot), var.dtype)

    def values(self, b: Builder, exprs: Iterable[Expr]) -> Values:
        values = Values(b, {})
        for var in ordered(free_vars(exprs)):
            values.bind(var, self.scalar(b, var))
        return values


def _emit_check(unit: Unit, program: Program, arguments: _Arguments) -> Any:
    b = unit.define(CHECK_SYMBOL, [PTR], exported=True)
    values = arguments.values(b, [requirement.condition for requirement in program.requirements])
    for code, requirement in enumerate(program.requirements, 1):
        with b.when(b.not_(values.of(requirement.condition)), likely=False):
            b.ret(I32(code))
    b.ret(I32(0))
    return b.function


class _Main:
    """Emits `cinnpy_main`, which calls the nests in order until one fails.

    Each workspace slot is allocated before its first use and freed after its last.
    """

    def __init__(self, unit: Unit, program: Program, arguments: _Arguments) -> None:
        self.slots, self.workspace, self.arguments = unit.slots, program.workspace, arguments
        self.b = b = unit.define(MAIN_SYMBOL, [PTR, PTR], exported=True)
        self.args, self.runtime = b.function.args
        self.slot_pointers = b.stack(8 * len(self.workspace), 8)  # each slot's memory, or null
        self.status, self.failure = b.stack(4, 4), b.append_basic_block()

    def emit(self, check: Any, nests: Sequence[OutlinedFunction]) -> None:
        b = self.b
        for slot in range(len(self.workspace)):
            b.write(NULL, self.slot_pointers, slot)
        self._exit_on_failure(b.call(check, [self.args]))
        users = defaultdict(list)
        for nest in nests:
            for slot in self._slots_of(nest):
                users[slot].append(nest)
        for nest in nests:
            for slot in self._slots_of(nest):
                if users[slot][0] is nest:
                    self._allocate(slot)
            self._exit_on_failure(b.call(nest.llvm, self._operands(nest)))
            for slot in self._slots_of(nest):
                if users[slot][-1] is nest:
                    frames.release(b, self.runtime, b.read(PTR, self.slot_pointers, slot))
                    b.write(NULL, self.slot_pointers, slot)
        b.ret(I32(0))
        b.position_at_end(self.failure)
        with b.loop(I64(0), I64(len(self.workspace))) as position:
            frames.release(b, self.runtime, b.read(PTR, self.slot_pointers, position))
        b.ret(b.read(I32, self.status))

    def _slots_of(self, nest: OutlinedFunction) -> list[int]:
        return [self.slots[group[0]] for group in nest.captures.groups if group[0] in self.slots]

    def _exit_on_failure(self, status: Value) -> None:
        with self.b.when(self.b.compare("!=", status, 0), likely=False):
            self.b.write(status, self.status)
            self.b.branch(self.failure)

    def _allocate(self, slot: int) -> None:
        b = self.b
        buffers = {(buffer.shape, buffer.dtype.itemsize): buffer for buffer in self.workspace[slot]}.values()
        values = self.arguments.values(b, [extent for buffer in buffers for extent in buffer.shape])
        sizes = [frames.size_in_bytes(values, buffer) for buffer in buffers]
        block = frames.allocate(b, self.runtime, reduce(lambda x, y: b.intrinsic("umax", x, y), sizes))
        b.write(block, self.slot_pointers, slot)
        self._exit_on_failure(b.select(b.icmp_unsigned("==", block, NULL), I32(frames.OUT_OF_MEMORY), I32(0)))

    def _operands(self, nest: OutlinedFunction) -> list[Value]:
        return [
            self.runtime,
            *[self.arguments.scalar(self.b, var) for var in nest.captures.scalars],
            *[self._pointer(group[0]) for group in nest.captures.groups],
            *[self.arguments.pointer(self.b, function) for function in nest.captures.externs],
        ]

    def _pointer(self, buffer: Buffer) -> Value:
        if buffer in self.slots:
            return self.b.read(PTR, self.slot_pointers, self.slots[buffer])
        return self.arguments.pointer(self.b, buffer)
