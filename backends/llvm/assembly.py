"""A program's assembly as basic blocks in loops, with the statement that each instruction came from."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from cinnpy.backends.llvm.codegen.core import emit_core
from cinnpy.backends.llvm.codegen.lines import UNLIKELY, LineTable, key_of
from cinnpy.backends.llvm.machine import Machine
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import For, Stmt, transform, walk

_LABEL = re.compile(r"(?:\.?L(BB\d+_\d+):|(?:#|//|;) %bb\.(\d+):)")
_OPERAND = re.compile(r"(?:\([^)]*\)|\[[^\]]*\]|\{[^}]*\}|[^,])+")


@dataclass(frozen=True)
class Instruction:
    """`operands` has the result last. `source` is a statement with no body, or the loop whose step this is."""

    text: str
    name: str
    operands: tuple[str, ...]
    source: Stmt | None
    is_unlikely: bool
    is_spill: bool  # or a reload


@dataclass(eq=False)
class BasicBlock:
    """`loop` is the label of the header of the innermost loop that it is in, and `outer` that of the next."""

    label: str
    loop: str | None = None
    outer: str | None = None  # known only for a header
    instructions: list[Instruction] = field(default_factory=list)


def annotated(program: Program, machine: Machine) -> tuple[Program, list[BasicBlock]]:
    """The program with a statement of its own in each place, and its code. Line tables do not change the code."""
    program, table = program.with_bodies(lambda body, _: transform(body, lambda x: (replace(x),))), LineTable()
    text = machine.assembly(emit_core(program, machine, table), verbose=True)
    stmts = [x for nest in program.nests for x in walk(nest.body) if isinstance(x, For) or not x.bodies]
    keys = {key_of(x, is_step=True): x for x in stmts}
    sources = {line: keys.get(key) for key, line in table.lines.items()}
    blocks, line = list[BasicBlock](), 0
    comment_mark = "#" if machine.is_x86 else ";" if "-apple-" in machine.triple else "//"
    for row in text.splitlines():
        code, _, comment = (x.strip() for x in row.partition(comment_mark))
        if label := _LABEL.match(row):
            blocks.append(BasicBlock(label[1] or ""))
        if not blocks:
            continue
        if found := re.search(r"in Loop: Header=(\w+)|Parent Loop (\w+)|(This (?:Inner )?Loop Header)", comment):
            block = blocks[-1]
            block.loop, block.outer = block.label if found[3] else found[1] or block.loop, found[2] or block.outer
        elif code.startswith(".loc"):
            line = int(code.split()[2])
        elif code and not code.startswith(".") and not code.endswith(":"):
            name, _, rest = code.replace("\t", " ").partition(" ")
            operands = [x.strip() for x in _OPERAND.findall(rest)][:: 1 if machine.is_x86 else -1]
            is_spill = comment.endswith(("Spill", "Reload"))
            made = Instruction(
                f"{name} {rest}".strip(), name, tuple(operands), sources.get(line), line == UNLIKELY, is_spill
            )
            blocks[-1].instructions.append(made)
    return program, blocks
