"""A small DSL for writing LLVM IR, in which every value is a 64-bit word: an integer, an address or a boolean."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

WORD = 8


def _binary(instruction: str) -> Callable[[Word, Operand], Word]:
    return lambda a, b: a.function.compute(f"{instruction} i64 {a}, {b}")


def _comparison(predicate: str) -> Callable[[Word, Any], Word]:
    return lambda a, b: a.function.widen(f"icmp {predicate} i64 {a}, {b}", "i1")


class Word:
    """A value at run time. Arithmetic is signed, a comparison gives 0 or 1, and indexing treats it as an address."""

    def __init__(self, function: FunctionBuilder, name: str) -> None:
        self.function = function
        self.name = name

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        raise TypeError("a Word has no value until run time")

    __add__, __sub__, __mul__ = _binary("add"), _binary("sub"), _binary("mul")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__, trunc_div = _binary("shl"), _binary("ashr"), _binary("sdiv")
    __lt__, __le__, __gt__, __ge__ = _comparison("slt"), _comparison("sle"), _comparison("sgt"), _comparison("sge")
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")  # type: ignore[assignment]
    is_outside = _comparison("uge")  # whether the value is outside [0, other)

    def checked(self, name: str, other: Operand) -> tuple[Word, Word]:
        """The result of "sadd" or "smul", and whether it overflowed."""
        function = self.function
        function.module.declarations.add(f"declare {{i64, i1}} @llvm.{name}.with.overflow.i64(i64, i64)")
        pair = function.compute(f"call {{i64, i1}} @llvm.{name}.with.overflow.i64(i64 {self}, i64 {other})")
        part = f"extractvalue {{i64, i1}} {pair}"
        return function.compute(f"{part}, 0"), function.widen(f"{part}, 1", "i1")

    def choose(self, then: Operand, otherwise: Operand) -> Word:
        return self.function.compute(f"select i1 {self.as_condition()}, i64 {then}, i64 {otherwise}")

    def as_condition(self) -> Word:
        return self.function.compute(f"icmp ne i64 {self}, 0")

    def as_pointer(self) -> Word:
        return self.function.compute(f"inttoptr i64 {self} to ptr")

    def load(self, size: int = WORD) -> Word:
        """The unsigned number of `size` bytes at this address."""
        return self.function.widen(f"load i{8 * size}, ptr {self.as_pointer()}", f"i{8 * size}")

    def __getitem__(self, index: Operand) -> Word:
        return (self + index * WORD).load()

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.function.emit(f"store i64 {value}, ptr {(self + index * WORD).as_pointer()}")


Operand = Word | int


class StructRef:
    """A ctypes structure at a run-time address. Reading an attribute loads that field."""

    def __init__(self, layout: type[ctypes.Structure], address: Word) -> None:
        self.layout = layout
        self.address = address

    def __getattr__(self, name: str) -> Word:
        field = getattr(self.layout, name)
        return (self.address + int(field.offset)).load(field.size)


class Variable:
    def __init__(self, function: FunctionBuilder, initial: Operand) -> None:
        self._function = function
        self._place = function.reserve(1)
        self.value = initial

    @property
    def value(self) -> Word:
        return self._function.compute(f"load i64, ptr {self._place}")

    @value.setter
    def value(self, value: Operand) -> None:
        self._function.emit(f"store i64 {value}, ptr {self._place}")


class FunctionBuilder:
    """The function being written. It takes and returns words, which 64-bit C ABIs pass just as they do pointers."""

    def __init__(self, module: ModuleBuilder) -> None:
        self.module = module
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def fresh(self) -> Word:
        return Word(self, f"%v{next(self._numbers)}")

    def constant(self, value: int) -> Word:
        return Word(self, str(value))

    def compute(self, instruction: str) -> Word:
        result = self.fresh()
        self.emit(f"{result} = {instruction}")
        return result

    def widen(self, instruction: str, kind: str, signed: bool = False) -> Word:
        result = self.compute(instruction)
        return result if kind == "i64" else self.compute(f"{'sext' if signed else 'zext'} {kind} {result} to i64")

    def reserve(self, words: int) -> Word:
        """Allocates `words` on the stack, and returns an LLVM pointer to them."""
        place = self.fresh()
        self.allocations.append(f"{place} = alloca [{words} x i64]")
        return place

    def scratch(self, words: Operand) -> Word:
        """Allocates `words` on the stack, and returns their address as an integer."""
        place = self.reserve(words) if isinstance(words, int) else self.compute(f"alloca i64, i64 {words}")
        return self.compute(f"ptrtoint ptr {place} to i64")

    def address_of(self, name: str) -> Word:
        return self.compute(f"ptrtoint ptr @{name} to i64")

    def call(self, callee: str | Word, *args: Operand, returns: str = "i64") -> Word:
        """Calls a function by address, or by name if this module or the process defines it."""
        if isinstance(callee, str) and callee not in self.module.definitions:
            self.module.declarations.add(f"declare {returns} @{callee}({', '.join(['i64'] * len(args))})")
        target = f"@{callee}" if isinstance(callee, str) else callee.as_pointer()
        instruction = f"call {returns} {target}({', '.join(f'i64 {arg}' for arg in args)})"
        if returns == "void":
            self.emit(instruction)
            return self.constant(0)
        return self.widen(instruction, returns, signed=True) if returns.startswith("i") else self.compute(instruction)

    def ret(self, value: Operand) -> None:
        self.emit(f"ret i64 {value}")
        self._start(self.fresh())

    def ret_if(self, condition: Word, value: Operand = 0) -> None:
        with self.when(condition):
            self.ret(value)

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        inside, after = self.fresh(), self.fresh()
        self.emit(f"br i1 {condition.as_condition()}, label {inside}, label {after}")
        self._start(inside)
        yield
        self._jump(after, after)

    @contextmanager
    def forever(self) -> Iterator[None]:
        top = self.fresh()
        self._jump(top, top)
        yield
        self._jump(top, self.fresh())

    @contextmanager
    def loop(self, start: Operand, stop: Word, step: Operand = 1) -> Iterator[Word]:
        counter, top = Variable(self, start), self.fresh()
        self._jump(top, top)
        current = counter.value
        with self.when(current < stop):
            yield current
            counter.value = current + step
            self._jump(top, self.fresh())

    @contextmanager
    def each(self, layout: type[ctypes.Structure], start: Word, stop: Word) -> Iterator[StructRef]:
        """A loop over the array of structures between two addresses."""
        with self.loop(start, stop, ctypes.sizeof(layout)) as address:
            yield StructRef(layout, address)

    def _jump(self, target: Word, following: Word) -> None:
        self.emit(f"br label {target}")
        self._start(following)

    def _start(self, label: Word) -> None:
        self.emit(f"{label.name[1:]}:")


class ModuleBuilder:
    def __init__(self) -> None:
        self.declarations: set[str] = set()
        self.definitions: dict[str, str] = {}

    def define(self, write: Callable[..., Operand]) -> None:
        """Adds a function named after `write`.

        `write` takes a `FunctionBuilder` and the parameters, emits the body, and returns the result.
        """
        function = FunctionBuilder(self)
        params = [function.fresh() for _ in range(write.__code__.co_argcount - 1)]
        function.emit(f"ret i64 {write(function, *params)}")
        header = f"define i64 @{write.__name__}({', '.join(f'i64 {param}' for param in params)}) nounwind {{"
        self.definitions[write.__name__] = "\n".join([header, *function.allocations, *function.lines, "}"])

    def __str__(self) -> str:
        return "\n".join([*sorted(self.declarations), *self.definitions.values()])
