"""A kernel as an object file and a C header, which need no Python."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from cinnpy.backends.cuda.codegen.names import CNames, identifier
from cinnpy.backends.exporting import export_stem, write_export
from cinnpy.backends.llvm.codegen.core import MAIN_SYMBOL
from cinnpy.backends.llvm.machine import Machine
from cinnpy.backends.llvm.processors import HWCAPS, TILE_PERMIT
from cinnpy.backends.llvm.runtime import pool
from cinnpy.ir.expr import Buffer, Var
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, FLOAT64, DType
from cinnpy.ir.expr.index import SIZE_LIMIT
from cinnpy.ir.expr.printer import ExprPrinter, Names
from cinnpy.ir.nodes.intrinsic import TILES
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.support.locks import critical_section

VERSION = 1
_OUT_OF_MEMORY, _BAD_SIZE, _NO_INSTRUCTION = -1, -2, -3
_WRAPPER = "cinnpy.exported"


@dataclass(frozen=True)
class _Parameter:
    value: object  # the Var, Buffer or ExternFunction that it passes
    name: str
    declaration: str
    llvm_type: str
    meaning: str


def export(
    program: Program, core: str, machine: Machine, features: Sequence[str], path: str | os.PathLike[str]
) -> list[Path]:
    """Writes `path` with the suffixes .o and .h. `core` is the LLVM IR of `program`, which needs `features`."""
    stem = export_stem(path, (".o", ".h"))
    names = CNames()
    for taken in ("I", *map(_c_type, DType)):  # I is a macro of complex.h
        names.fresh(taken)
    name = identifier(program.signature.name)
    is_taken = name == "main" or name.startswith("cinnpy_") or hasattr(ctypes.CDLL(None), name)  # by the C library
    name = names.fresh(f"{name}_kernel" if is_taken else name)
    symbol = names.fresh(f"{name}_unchecked") if features else name
    parameters = _parameters(program, names)
    linked = _link(symbol, core, pool.runtime_ir(machine), _wrapper(program, parameters))
    header = _header(name, program, parameters, machine, _entry(name, symbol, parameters, machine, features), features)
    return write_export(stem, {".o": machine.object_code(linked), ".h": header.encode()})


def _c_type(dtype: DType) -> str:
    others = {BOOL: "bool", FLOAT32: "float", FLOAT64: "double"}
    return f"{dtype}_t" if dtype.is_integer else others.get(dtype, "uint16_t")


def _parameters(program: Program, names: CNames) -> list[_Parameter]:
    """The listed arguments in their order, then sizes, strides and extern functions."""
    signature = program.signature
    values = list(dict.fromkeys([*[param.value for param in signature.params], *signature.scalars]))
    c_names = {value: names.fresh(value.name) for value in values}
    printer = ExprPrinter(_FixedNames(c_names))
    meanings: dict[Var | Buffer, str] = dict.fromkeys(signature.sizes, "a size")
    for param in signature.params:
        if isinstance(buffer := param.value, Buffer):
            shape = ", ".join(map(printer.text, buffer.shape))
            meanings[buffer] = f"{'read and written' if param.in_place else param.io}, {buffer.dtype}[{shape}]"
            for axis, stride in enumerate(buffer.strides or ()):
                meanings[stride] = f"the stride of axis {axis} of {c_names[buffer]}, in elements"
            if partners := sorted(c_names[source] for source, output in program.may_alias if output is buffer):
                meanings[buffer] += f"; may be the very same memory as {' or '.join(partners)}"
    parameters = []
    for value, name in c_names.items():
        c_type = _c_type(value.dtype)
        if isinstance(value, Buffer):
            declaration, llvm_type = f"{'' if value in signature.outputs else 'const '}{c_type} *{name}", "ptr"
        else:
            declaration = f"{c_type} {name}"
            llvm_type = c_type if value.dtype in (FLOAT32, FLOAT64) else f"i{value.dtype.bits}"
        parameters.append(_Parameter(value, name, declaration, llvm_type, meanings.get(value, str(value.dtype))))
    for extern in program.externs:
        name = names.fresh(extern.name)
        parameters.append(_Parameter(extern, name, f"void (*{name})(void)", "ptr", "an extern stage's function, cast"))
    return parameters


class _FixedNames(Names):
    def __init__(self, c_names: dict[Var | Buffer, str]) -> None:
        super().__init__()
        self._c_names = c_names

    def of(self, thing: Var | Buffer) -> str:
        return self._c_names[thing]


def _wrapper(program: Program, parameters: list[_Parameter]) -> str:
    """IR that checks the sizes, and puts its parameters in the slots that the core takes."""
    signature = program.signature
    slots = {value: slot for slot, value in enumerate([*signature.scalars, *signature.buffers, *program.externs])}
    lines = [f"%slots = alloca [{len(slots)} x i64]", f"store [{len(slots)} x i64] zeroinitializer, ptr %slots"]
    for parameter in parameters:
        value, slot = parameter.value, slots[parameter.value]
        lines.append(f"%slot{slot} = getelementptr i64, ptr %slots, i64 {slot}")
        lines.append(f"store {parameter.llvm_type} %given{slot}, ptr %slot{slot}")
        if isinstance(value, Var) and value in signature.sizes:
            limit = min(SIZE_LIMIT - 1, value.dtype.limits[1])
            lines.append(f"%bad{slot} = icmp ugt {parameter.llvm_type} %given{slot}, {limit}")
            lines += [f"br i1 %bad{slot}, label %refuse, label %good{slot}", f"good{slot}:"]
    lines.append(f"%status = call i32 @{MAIN_SYMBOL}(ptr %slots, ptr @{pool.RUNTIME_SYMBOL})")
    lines += ["ret i32 %status", "refuse:", f"ret i32 {_BAD_SIZE}"]
    declared = ", ".join(f"{parameter.llvm_type} %given{slots[parameter.value]}" for parameter in parameters)
    externals = [f"@{pool.RUNTIME_SYMBOL} = external global i8", f"declare i32 @{MAIN_SYMBOL}(ptr, ptr)"]
    return "\n".join([*externals, f"define i32 @{_WRAPPER}({declared}) nounwind {{", *lines, "}"])


@critical_section()
def _link(name: str, core: str, runtime: str, wrapper: str) -> str:
    """Links one module that exports only `name` and the runtime.

    The runtime is a weak symbol named by its hash, so kernels with identical runtimes share one.
    """
    with closing(llvm.create_context()) as context, closing(llvm.parse_assembly(core, context)) as module:
        for part in (runtime, wrapper):
            module.link_in(llvm.parse_assembly(part, context))
        shared = module.get_global_variable(pool.RUNTIME_SYMBOL)
        symbols: list[Any] = [*module.functions, *module.global_variables]
        for symbol in symbols:
            if symbol.name == name:
                symbol.name = f"{name}.inner"
            if not symbol.is_declaration and symbol.name != _WRAPPER:
                symbol.linkage = "internal"
        module.get_function(_WRAPPER).name = name
        shared.name, shared.linkage = f"{shared.name}_{hashlib.sha256(runtime.encode()).hexdigest()[:12]}", "weak_any"
        return str(module)


def _entry(name: str, symbol: str, parameters: list[_Parameter], machine: Machine, features: Sequence[str]) -> str:
    """The kernel's declaration. With `features`, it is a function that first asks the processor for them."""
    declared = ", ".join(parameter.declaration for parameter in parameters)
    if not features:
        return f"int {name}({declared});"
    if machine.is_x86:
        tests = [f'__builtin_cpu_supports("{_c_text(x)}")' for x in features]
    else:
        tests = [f"(getauxval({HWCAPS[x][0]}) >> {HWCAPS[x][1]} & 1)" for x in features if x in HWCAPS]
    permit = f"""
    {{ /* Linux lends the tile registers only to a process that asks. */
        long _status = {TILE_PERMIT[0]};
        __asm__ volatile("syscall" : "+a"(_status) : "D"({TILE_PERMIT[1]}L), "S"({TILE_PERMIT[2]}L) : "rcx", "r11");
        if (_status) return {_NO_INSTRUCTION};
    }}"""
    return f"""\
static inline int {name}({declared}) {{
    int {symbol}({declared});
    if (!({" && ".join(tests) or "1"})) return {_NO_INSTRUCTION};{permit * (TILES in features)}
    return {symbol}({", ".join(parameter.name for parameter in parameters)});
}}"""


def _header(
    name: str, program: Program, parameters: list[_Parameter], machine: Machine, entry: str, features: Sequence[str]
) -> str:
    width = max(len(parameter.name) for parameter in parameters)
    messages = {
        0: "Success.",
        _OUT_OF_MEMORY: "Temporary buffers could not be allocated.",
        _BAD_SIZE: "A size is negative, or 2**40 or more.",
        **({_NO_INSTRUCTION: f"This processor lacks {' or '.join(features)}."} if features else {}),
        **{code: failure.message for code, failure in enumerate(program.failures, 1)},
    }
    meanings = "\n".join(f" *   {parameter.name:{width}}  {parameter.meaning}" for parameter in parameters)
    cases = "\n".join(f'    case {code}: return "{_c_text(message)}";' for code, message in messages.items())
    hwcaps = "#include <sys/auxv.h>\n" if features and not machine.is_x86 else ""
    return f"""\
/* Made by cinnpy (export format {VERSION}) for {machine.triple}.
 * It needs the instructions of the {machine.cpu} processor.
 * Link with the object file of the same name, -pthread and -lm. */
#ifndef CINNPY_EXPORT_{name}_H
#define CINNPY_EXPORT_{name}_H

#include <stdbool.h>
#include <stdint.h>
{hwcaps}
#ifdef __cplusplus
extern "C" {{
#endif

/* Returns 0, or a status that {name}_message explains. Many threads may call it at once.
 *
{meanings}
 *
 * Arrays are aligned to their element, and row-major unless their strides are given. An output must not overlap any
 * other array, except as noted. A float16 or bfloat16 is given as its bits. Parallel loops run on CINNPY_NUM_THREADS
 * threads, or else on all the CPUs that the process may use. */
{entry}

static inline const char *{name}_message(int status) {{
    switch (status) {{
{cases}
    default: return "Unknown status.";
    }}
}}

#ifdef __cplusplus
}}
#endif

#endif
"""


def _c_text(text: str) -> str:
    """Escapes `text` for a C string literal. `?` is escaped because it could start a trigraph."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace"))
    return escaped.decode()
