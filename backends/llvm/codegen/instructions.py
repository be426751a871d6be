"""Emits a machine instruction: its LLVM text becomes a function, which LLVM inlines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from cinnpy.backends.llvm.codegen.builder import VOID, Builder, Type, Value, bytes_of, memory_type
from cinnpy.backends.llvm.codegen.values import Values
from cinnpy.ir.nodes.intrinsic import Intrinsic, Register, Staged
from cinnpy.ir.nodes.stmt import Issue


class _Inline(ir.Function):  # type: ignore[misc]
    """A function whose body is text."""

    def __init__(self, module: Any, intrinsic: Intrinsic, body: str, parameters: dict[str, Type]) -> None:
        result = VOID if intrinsic.is_on_tiles else _vector_type(intrinsic.result)
        name = module.get_unique_name(f"instruction.{intrinsic.name}")
        super().__init__(module, ir.FunctionType(result, parameters.values()), name)
        self.key, listed = (intrinsic, body), ", ".join(f"{kind} %{x}" for x, kind in parameters.items())
        self._text = f"define internal {result} {self.get_reference()}({listed}) alwaysinline {{\n{body}\n}}\n"

    def descr(self, out: list[str]) -> None:
        out.append(self._text)


def emit_issue(values: Values, stmt: Issue) -> None:
    b, intrinsic = values.b, stmt.intrinsic
    given = {register.value.name: _gathered(values, intrinsic, register, staged) for register, staged in stmt.registers}
    picks = [stmt.result.position(point, intrinsic.extents) for point in intrinsic.result.lanes]
    result = _call(b, intrinsic, intrinsic.llvm, given)
    b.write(_shuffled(b, result, sorted(range(len(picks)), key=picks.__getitem__)), values.storage[stmt.output].pointer)


def emit_on_tiles(b: Builder, intrinsic: Intrinsic, registers: Sequence[int]) -> None:
    """`registers` are those of the operands and then the result's. LLVM takes their numbers only as literals."""
    numbers = {x.value.name: k for x, k in zip((*intrinsic.operands, intrinsic.result), registers, strict=True)}
    _call(b, intrinsic, re.sub(r"%([\w.]+)", lambda x: str(numbers.get(x[1], x[0])), intrinsic.llvm), {})


def _call(b: Builder, intrinsic: Intrinsic, body: str, given: dict[str, Value]) -> Value:
    known = (x for x in b.module.globals.values() if isinstance(x, _Inline) and x.key == (intrinsic, body))
    function = next(known, None) or _Inline(b.module, intrinsic, body, {name: x.type for name, x in given.items()})
    return b.call(function, [*given.values()])


def _vector_type(register: Register) -> Type:
    return ir.VectorType(memory_type(register.value.dtype), len(register.lanes))


def _gathered(values: Values, intrinsic: Intrinsic, register: Register, staged: Staged) -> Value:
    b, picks = values.b, [staged.position(point, intrinsic.extents) for point in register.lanes]
    stored = b.read(
        ir.VectorType(memory_type(staged.buffer.dtype), max(picks) + 1), values.storage[staged.buffer].pointer
    )
    vector = _shuffled(b, stored, picks)
    if register.memory == "register":
        return vector
    b.write(vector, pointer := b.stack(bytes_of(vector.type)))
    return pointer


def _shuffled(b: Builder, vector: Value, picks: Sequence[int]) -> Value:
    count = vector.type.count
    if picks == [*range(count)]:
        return vector
    if picks == [*range(count)] * (len(picks) // count) and bytes_of(vector.type) in (2, 4, 8):
        # As one integer, so that it is broadcast straight from memory.
        whole = b.splat(b.bitcast(vector, ir.IntType(8 * bytes_of(vector.type))), len(picks) // count)
        return b.bitcast(whole, ir.VectorType(vector.type.element, len(picks)))
    return b.shuffle(vector, picks)
