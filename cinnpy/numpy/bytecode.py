"""What the bytecode of a `for` statement says of it, and access to the variables of its frame."""

from __future__ import annotations

import ctypes
import dis
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
_ENDS = (*_RETURNS, "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_APPENDS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")


@dataclass(frozen=True)
class ForStatement:
    target: str  # the first variable that it assigns
    live: frozenset[str]  # the variables that may be read, in a later step or after the loop, before they are set
    used: frozenset[str]  # the variables and the globals that its body reads
    leaves_early: bool  # by `break`, `return` or `yield`


@lru_cache(maxsize=1024)
def for_statement(code: CodeType, offset: int) -> ForStatement | None:
    """The statement whose iterator is made at `offset`. None for a comprehension, or any other use of `iter`."""
    listed = list(dis.get_instructions(code))
    start = next((k for k, x in enumerate(listed) if x.offset == offset), None)
    if start is None or listed[start].opname != "GET_ITER":
        return None
    head = next(k for k in range(start + 1, len(listed)) if listed[k].opname != "EXTENDED_ARG")
    if listed[head].opname != "FOR_ITER" or code.co_name.endswith(("comp>", "<genexpr>")):
        return None
    positions = {x.offset: k for k, x in enumerate(listed)}

    def following(k: int) -> list[int]:
        jumps = [positions[listed[k].argval]] if listed[k].opcode in (*dis.hasjrel, *dis.hasjabs) else []
        return jumps if listed[k].opname in _ENDS else [k + 1, *jumps]

    # A `break` leads out of the loop. It comes back to the head, if at all, only through a new iterator.
    reached = _reach([head + 1], lambda k: [] if k in (head, start) else following(k))
    leaves_early = start in reached or any(listed[k].opname in (*_RETURNS, "YIELD_VALUE") for k in reached)
    loops = [(k, positions[listed[k].argval]) for k in reached - {head} if listed[k].opname == "FOR_ITER"]
    for k in [k for k in reached if listed[k].opname in _APPENDS and not leaves_early]:
        if (listed[k].arg or 0) - 1 > sum(first < k < end for first, end in loops):  # its list is outside this loop
            return None
    accesses = [_accesses(x) for x in listed]

    def is_live(name: str) -> bool:
        first = [next((kind for kind, own in each if own == name), None) for each in accesses]
        return any(first[k] == "LOAD" for k in _reach([head], lambda k: [] if first[k] else following(k)))

    live = {*filter(is_live, code.co_varnames), *code.co_cellvars, *code.co_freevars}
    used = {name for k in reached for kind, name in accesses[k] if kind == "LOAD"}
    target = next((name for each in accesses[head : head + 3] for kind, name in each if kind == "STORE"), "step")
    return ForStatement(target.strip("_") or "step", frozenset(live), frozenset(used), leaves_early)


def _reach(roots: Iterable[int], following: Callable[[int], list[int]]) -> set[int]:
    found, pending = set[int](), list(roots)
    while pending:
        if (k := pending.pop()) not in found:
            found.add(k)
            pending += following(k)
    return found


def _accesses(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """Each variable that it loads, stores or deletes, in order. Some instructions stand for two."""
    kinds = re.findall(r"(LOAD|STORE|DELETE)_(?:FAST|DEREF|GLOBAL)(?!_AND_CLEAR)", instruction.opname)
    names = instruction.argval if len(kinds) > 1 else [instruction.argval]
    return list(zip(kinds, names, strict=False))


@lru_cache(maxsize=1024)
def instruction_names(code: CodeType) -> frozenset[str]:
    """Those of the code, and of the functions that it defines."""
    inner = [instruction_names(x) for x in code.co_consts if isinstance(x, CodeType)]
    return frozenset(x.opname for x in dis.get_instructions(code)).union(*inner)


@lru_cache(maxsize=1024)
def assigned_names(code: CodeType) -> dict[int, str]:
    """The variable that takes an instruction's result, for each offset that a frame may show while it runs."""
    listed, found = [x for x in dis.get_instructions(code) if x.opname != "PRECALL"], dict[int, str]()
    for before, own, after in zip(listed, listed[1:], listed[2:], strict=False):
        if (accesses := _accesses(after)) and accesses[0][0] == "STORE" and own.opname != "FOR_ITER":
            found |= dict.fromkeys(range(own.offset, after.offset), accesses[0][1])
            found |= dict.fromkeys(range(before.offset + 2, own.offset) if own.opname == "CALL" else (), accesses[0][1])
    return found


@lru_cache(maxsize=1024)
def outer_assignments(code: CodeType, free: frozenset[str] | None = None) -> tuple[str, int | None] | None:
    """The first global or variable of its closure that the code assigns, with the line."""
    outer = frozenset(code.co_freevars) if free is None else free.intersection(code.co_freevars)
    for x in dis.get_instructions(code):
        if x.opname == "STORE_GLOBAL" or (x.opname == "STORE_DEREF" and x.argval in outer):
            return x.argval, x.positions and x.positions.lineno
    return next(filter(None, (outer_assignments(x, outer) for x in code.co_consts if isinstance(x, CodeType))), None)


def set_variables(frame: FrameType, values: Mapping[str, Any]) -> None:
    own = frame.f_locals
    for name, value in values.items():
        own[name] = value
    if sys.version_info < (3, 13):  # until then, `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
