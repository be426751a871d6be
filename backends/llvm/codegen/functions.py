"""The LLVM functions for a nest and for each of its parallel loops.

Each takes the runtime, its scalars and its buffers as parameters, because only a parameter can tell LLVM that a
pointer aliases no other. Each returns a status.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from cinnpy.backends.llvm.codegen import frames
from cinnpy.backends.llvm.codegen.builder import I1, I32, I64, NULL, PTR, Builder, Literal, Type, Value, register_type
from cinnpy.backends.llvm.codegen.frames import OUT_OF_MEMORY, Captures, Frame
from cinnpy.backends.llvm.codegen.lines import LineTable
from cinnpy.backends.llvm.codegen.memory import BufferPointer
from cinnpy.backends.llvm.codegen.statements import Statements
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.backends.llvm.machine import Machine
from cinnpy.backends.llvm.runtime import pool
from cinnpy.ir.expr import ZERO, Buffer, Expr, Var
from cinnpy.ir.nodes.stmt import Body, For


@dataclass(frozen=True)
class Unit:
    """The module being built. `slots` gives the workspace slot of each buffer that has one."""

    module: Any
    machine: Machine
    slots: Mapping[Buffer, int]
    table: LineTable | None = None

    def define(self, name: str, parameters: Sequence[Type], exported: bool = False) -> Builder:
        function = ir.Function(self.module, ir.FunctionType(I32, parameters), self.module.get_unique_name(name))
        function.attributes.add("nounwind")
        if not exported:
            function.linkage = "internal"
            function.attributes.add("noinline")
        return Builder(function, self.machine, None if exported else self.table)


class OutlinedFunction:
    """Emits an LLVM function that runs `body`.

    For a `task`, the body is one parallel loop, and the last parameter is a cursor from which it claims chunks.
    """

    def __init__(self, unit: Unit, name: str, body: Body, task: bool = False) -> None:
        self.unit, self.name = unit, name
        self.captures = captures = Captures.of(body, unit.slots)
        pointers = len(captures.groups) + len(captures.externs) + task
        self.b = b = unit.define(name, [PTR, *[register_type(x.dtype) for x in captures.scalars], *[PTR] * pointers])
        self.llvm = b.function
        parameters = iter(self.llvm.args)
        self.runtime = next(parameters)
        scalars = dict(zip(captures.scalars, parameters, strict=False))
        storage: dict[Buffer, BufferPointer] = {}
        for group, pointer in zip(captures.groups, parameters, strict=False):
            pointer.add_attribute("noalias")
            storage |= dict.fromkeys(group, BufferPointer(pointer))
        self.externs = dict(zip(captures.externs, parameters, strict=False))
        self.status, self.exit = b.stack(4, 4), b.append_basic_block()
        b.write(I32(0), self.status)

        frame = Frame.of(body, forks=not task)
        stack = {buffer: b.stack(size) for buffer, size in frame.stack.items() if buffer not in frame.tiles}
        heap = self._allocate(frame, _bind_scalars(Values(b, {}), scalars))
        for buffer, block in (stack | heap).items():
            storage[buffer] = frame.storage(b, buffer, block)
        self.values = _bind_scalars(Values(b, storage, body), scalars)
        statements = Statements(
            self.values, self.externs, self.status, frame, stack, None if task else self._emit_parallel
        )
        if task:
            self._run_chunks(statements, body, cursor=next(parameters))
        else:
            statements.emit(body)
        b.branch(self.exit)
        b.position_at_end(self.exit)
        for block in heap.values():
            frames.release(b, self.runtime, block)
        b.ret(b.read(I32, self.status))

    def _allocate(self, frame: Frame, values: Values) -> dict[Buffer, Value]:
        b, blocks, failed_to_allocate = self.b, {}, I1(0)
        for buffer in frame.heap:
            size = b.add(frames.size_in_bytes(values, buffer), I64(2 * frame.padding[buffer]))
            blocks[buffer] = frames.allocate(b, self.runtime, size)
            failed_to_allocate = b.or_(failed_to_allocate, b.icmp_unsigned("==", blocks[buffer], NULL))
        if blocks:
            self._fail_if(failed_to_allocate, I32(OUT_OF_MEMORY))
        return blocks

    def _fail_if(self, failed: Value, status: Value) -> None:
        with self.b.when(failed, likely=False):
            self.b.write(status, self.status)
            self.b.branch(self.exit)

    def _run_chunks(self, statements: Statements, body: Body, cursor: Value) -> None:
        b, (loop,) = self.b, body
        assert isinstance(loop, For)
        start = self.values.of(loop.start)
        chunk, done = b.append_basic_block(), b.append_basic_block()
        b.branch(chunk)
        b.position_at_end(chunk)
        with b.loop(*[b.add(start, b.read(I64, cursor, field)) for field in (0, 1)]) as counter:
            statements.iteration(loop, counter)
        b.cbranch(b.compare("!=", frames.call_runtime(b, self.runtime, pool.CLAIM, I32, cursor), 0), chunk, done)
        b.position_at_end(done)

    def _emit_parallel(self, loop: For) -> None:
        b, values = self.b, self.values
        # The caller evaluates the bounds, because the loop may overwrite the memory that they load.
        start: Expr = ZERO if loop.start is ZERO else Var("start")
        task = OutlinedFunction(
            self.unit, f"{self.name}.task", (For(loop.var, start, loop.body, start=start),), task=True
        )
        operands = [
            self.runtime,
            *[values.of(loop.start if x is start else x) for x in task.captures.scalars],
            *[values.storage[group[0]].pointer for group in task.captures.groups],
            *[self.externs[function] for function in task.captures.externs],
        ]
        closure = b.stack(8 * len(operands))
        entry = self.unit.define(f"{self.name}.entry", [PTR, PTR])
        given, cursor = entry.function.args
        for slot, operand in enumerate(operands):
            b.store(operand, b.at(closure, I64, slot))
        unpacked = [entry.load(entry.at(given, I64, slot), typ=x.type) for slot, x in enumerate(operands)]
        entry.ret(entry.call(task.llvm, [*unpacked, cursor]))
        pointer = Literal(PTR, entry.function.get_reference())
        count = values.of(loop.extent)
        status = frames.call_runtime(b, self.runtime, pool.PARALLEL_FOR, I32, self.runtime, pointer, closure, count)
        self._fail_if(b.compare("!=", status, 0), status)


def _bind_scalars(values: Values, scalars: Mapping[Var, Value]) -> Values:
    values.parameters |= scalars.keys()
    for var, value in scalars.items():
        values.bind(var, value)
    return values
