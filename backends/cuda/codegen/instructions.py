"""A warp's instruction as a C function: its own text for a GPU, and its definition for the emulator."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence

from cinnpy.backends.cuda.codegen.expressions import ExpressionWriter
from cinnpy.backends.cuda.codegen.names import CNames
from cinnpy.backends.cuda.codegen.prelude import C_TYPES
from cinnpy.backends.cuda.codegen.widths import Widths
from cinnpy.ir.analysis.accesses import row_major
from cinnpy.ir.expr import ZERO, Buffer, Expr, Load, Var, index
from cinnpy.ir.expr.walk import substitute
from cinnpy.ir.nodes.fragment import WARP, point_of
from cinnpy.ir.nodes.intrinsic import Intrinsic, Register
from cinnpy.ir.passes.lowering.legalize import legalizer


def function_for(intrinsic: Intrinsic, symbol: str) -> str:
    """It takes a pointer to the thread's slots of each operand, and then of the result."""
    registers = [*intrinsic.operands, intrinsic.result]
    params = ", ".join(
        f"{'const ' * (x is not intrinsic.result)}{C_TYPES[x.value.dtype]}* {_slots(k)}"
        for k, x in enumerate(registers)
    )
    return "\n".join(
        [
            "#ifdef __CUDACC__",
            *_function(f"__device__ inline void {symbol}({params})", _for_hardware(intrinsic)),
            "#else",
            *_function(f"inline void {symbol}({params}, int line = __builtin_LINE())", _for_emulator(intrinsic)),
            "#endif\n",
        ]
    )


def _slots(position: int) -> str:
    return f"slots_{position}"


def _function(head: str, body: Sequence[str]) -> list[str]:
    return [head + " {", *[f"  {line}" for line in body], "}"]


def _for_hardware(intrinsic: Intrinsic) -> list[str]:
    lines = []
    for k, register in enumerate([*intrinsic.operands, intrinsic.result]):
        name, dtype = register.value.name, register.value.dtype
        if register.memory == "shared":
            lines.append(f"const u32 {name} = (u32)__cvta_generic_to_shared({_slots(k)});")
            continue
        size = register.slots * dtype.itemsize
        words = f"u32 {name}[{-(-size // 4)}]" if dtype.itemsize < 4 else f"{C_TYPES[dtype]} {name}[{register.slots}]"
        lines.append(f"{words} = {{}};")
        if register is not intrinsic.result or intrinsic.reducer:
            lines.append(f"memcpy({name}, {_slots(k)}, {size});")
    own = textwrap.dedent(intrinsic.cuda).strip().splitlines()
    return [*lines, *own, f"memcpy({_slots(k)}, {name}, {size});"]


def _for_emulator(intrinsic: Intrinsic) -> list[str]:
    """Each thread puts its slots of the operands where the others can read them, and then computes its own results."""
    lines: list[str] = []
    names, widths = CNames(), Widths(())
    writer = ExpressionWriter(names, widths, lambda line: lines.append("  " + line))
    lane, slot, term = counters = [Var(name) for name in ("lane", "slot", "term")]
    terms = intrinsic.extents[intrinsic.rank :]
    for var, extent in zip(counters, (WARP, len(intrinsic.result.lanes) * WARP, math.prod(terms)), strict=True):
        writer.labels[var] = names.fresh(var.name)
        widths.enter(var, ZERO, index.of(extent))

    def own(position: int, register: Register) -> tuple[Load, list[Expr]]:
        buffer = Buffer("slots", (index.of(register.slots),), register.value.dtype)
        writer.labels[buffer] = _slots(position)
        parts = [point_of(*x, len(intrinsic.extents)) for x in zip(register.digits, (lane, slot), strict=True)]
        return Load(buffer, (slot,)), [a + b for a, b in zip(*parts, strict=True)]

    def element(tile: Buffer, register: Register, point: Sequence[Expr]) -> Load:
        extents = [index.of(intrinsic.extents[k]) for k in register.axes]
        return Load(tile, (row_major([point[k] for k in register.axes], extents),))

    def assign(loops: str, place: Load, value: Expr) -> None:
        lines.append(loops + " {")
        lines.extend(["  {} = {};".format(*writer.place(place, value)), "}"])

    lines.append("const int lane = emulator::lane();")
    tiles = [Buffer("tile", (index.of(len(x.lanes)),), x.value.dtype) for x in intrinsic.operands]
    for k, (tile, register) in enumerate(zip(tiles, intrinsic.operands, strict=True)):
        writer.labels[tile] = names.fresh("tile")
        lines.append(f"static {C_TYPES[tile.dtype]} {writer.labels[tile]}[{tile.size}];")
        if register.memory == "shared":
            lines.append(f"aligned_as<char[{register.slots * tile.dtype.itemsize}]>({_slots(k)});")
        held, point = own(k, register)
        assign(f"for (int slot = 0; slot < {register.slots}; ++slot)", element(tile, register, point), held)
    lines.append("emulator::meet(line);")
    total, point = own(len(tiles), intrinsic.result)
    point[intrinsic.rank :] = [term // math.prod(terms[k + 1 :]) % extent for k, extent in enumerate(terms)]
    given = {x.value: element(tile, x, point) for tile, x in zip(tiles, intrinsic.operands, strict=True)}
    values = tuple(substitute(value, given) for value in intrinsic.values)
    (value,) = intrinsic.reducer.combine((total,), values) if intrinsic.reducer else values
    loops = f"for (int slot = 0; slot < {intrinsic.result.slots}; ++slot)"
    loops += f" for (int term = 0; term < {math.prod(terms)}; ++term)" * bool(terms)
    assign(loops, total, legalizer(prefers_libm=True)(value))
    return [*lines, "emulator::meet(line);"]
