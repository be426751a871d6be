"""A lowered program as CUDA C that needs no headers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from cinnpy.backends.cuda import limits
from cinnpy.backends.cuda.codegen.expressions import ExpressionWriter, is_scalar
from cinnpy.backends.cuda.codegen.instructions import function_for
from cinnpy.backends.cuda.codegen.names import CNames
from cinnpy.backends.cuda.codegen.plan import AXES, KernelLaunchPlan, LaunchPlan, Variant
from cinnpy.backends.cuda.codegen.prelude import C_TYPES, prelude_for, storage_type
from cinnpy.backends.cuda.codegen.reductions import Shuffle, expand_reductions
from cinnpy.backends.cuda.codegen.vectors import AsyncCopy, Vectorizer, VectorMove
from cinnpy.backends.cuda.codegen.widths import Widths
from cinnpy.ir.arith.magnitudes import whole_terms
from cinnpy.ir.errors import ScheduleError
from cinnpy.ir.expr import ONE, ZERO, Buffer, Const, Expr, Load, Var, index
from cinnpy.ir.expr.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from cinnpy.ir.expr.operators import apply, in_range
from cinnpy.ir.expr.walk import free_vars, plain
from cinnpy.ir.nodes.program import Nest, Program
from cinnpy.ir.nodes.stmt import (
    BLOCK_AXES,
    GPU_VARS,
    Allocate,
    AwaitCopies,
    Barrier,
    Body,
    Call,
    Check,
    CommitCopies,
    For,
    If,
    IfDistinct,
    Issue,
    Prefetch,
    Stmt,
    Store,
    all_exprs,
    buffers_used,
    buffers_written,
    walk,
)
from cinnpy.ir.passes.lowering.legalize import legalizer

_WORDS = {16: "uint4", 8: "uint2", 4: "u32"}
# Float vector types, because NVRTC may load part of an integer vector twice when it is reinterpreted as floats.
_FLOAT_WORDS = {(FLOAT32, 16): "float4", (FLOAT32, 8): "float2", (FLOAT64, 16): "double2"}
_SHARED_ALIGNMENT = 16
_MAX_LINE_LENGTH = 120


def emit(program: Program, variant: Variant) -> LaunchPlan:
    unit = _Unit(program, variant)
    writers = [_KernelWriter(unit, nest) for nest in program.nests]
    kernels = "\n\n".join(writer.text() for writer in writers) + "\n"
    code = "\n".join([*itertools.starmap(function_for, unit.instructions.items()), kernels])
    return LaunchPlan(
        prelude_for(code) + code,
        tuple(writer.plan() for writer in writers),
        tuple(reduce(index.maximum, map(_bytes, slot)) for slot in program.workspace),
        program.requirements,
        program.failures,
        any(writer.has_checks for writer in writers),
        program.may_alias,
        tuple(whole_terms(unit.widths.bound)),
        tuple((unit.slots[buffer], *assumed) for buffer, assumed in unit.vectorizer.assumed.items()),
        () if variant.aliased else tuple(sorted((unit.slots[a], unit.slots[b]) for a, b in program.may_alias)),
    )


def lines_by_statement(program: Program) -> Iterator[tuple[Nest, Body, dict[Stmt, list[str]]]]:
    """For each kernel of the default variant: the statements that were written, and the lines of each."""
    unit = _Unit(program, Variant(), keeps_spans=True)
    for nest, writer in [(nest, _KernelWriter(unit, nest)) for nest in program.nests]:
        writer.text()
        yield nest, writer._body, writer.spans


def written_by(body: Body) -> list[Buffer]:
    moves = [x.memory if x.is_store else x.registers for x in walk(body) if isinstance(x, VectorMove)]
    copies = [x.shared for x in walk(body) if isinstance(x, AsyncCopy)]
    return [*buffers_written(body), *[place.buffer for place in moves + copies]]


def _bytes(buffer: Buffer) -> Expr:
    return plain(buffer.size) * buffer.dtype.itemsize


class _Unit:
    """The state shared by all the kernels of one source file."""

    def __init__(self, program: Program, variant: Variant, keeps_spans: bool = False) -> None:
        signature, self.keeps_spans = program.signature, keeps_spans
        self.program, self.variant, self.names = program, variant, CNames()
        values: list[Var | Buffer] = [*signature.scalars, *signature.buffers]
        self.slots = {value: slot for slot, value in enumerate(values)}
        for slot, buffers in enumerate(program.workspace, len(values)):
            self.slots.update(dict.fromkeys(buffers, slot))
        self.status_slot = len(values) + len(program.workspace)
        self.host_loops = list(dict.fromkeys(nest.host_loop for nest in program.nests if nest.host_loop))
        self.slots.update({var: self.status_slot + 1 for var, _ in self.host_loops})
        sizes = [*signature.sizes, *[stride for buffer in signature.buffers for stride in buffer.strides or ()]]
        self.widths = Widths(size for size in sizes if size.dtype is INT64 and not variant.wide)
        for var, extent in self.host_loops:
            self.widths.enter(var, ZERO, plain(extent))
        trusted = {x for x, slot in self.slots.items() if isinstance(x, Buffer) and slot not in variant.unaligned}
        self.vectorizer = Vectorizer(signature.scalars, trusted)
        issues = [stmt for nest in program.nests for stmt in walk(nest.body) if isinstance(stmt, Issue)]
        self.instructions = {x: self.names.fresh(x.name) for x in dict.fromkeys(stmt.intrinsic for stmt in issues)}
        # An operand that its instruction reads from shared memory is staged as an address.
        self.addresses = {
            staged.buffer: (stmt.intrinsic.name, register.slots * staged.buffer.dtype.itemsize)
            for stmt in issues
            for register, staged in stmt.registers
            if register.memory == "shared"
        }

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        pairs = self.program.may_alias if self.variant.aliased else ()
        return a is not b and (self.slots[a] == self.slots[b] or (a, b) in pairs or (b, a) in pairs)


class _KernelWriter:
    def __init__(self, unit: _Unit, nest: Nest) -> None:
        self._unit, self._names = unit, unit.names
        self._host_loop = nest.host_loop
        self._symbol = unit.names.fresh(f"{nest.name}_kernel")
        self._launch = {axis: plain(dict(nest.launch).get(axis, ONE)) for axis in AXES}
        self._body = expand_reductions(unit.vectorizer(nest.body), self._launch)
        self._lines: list[str] = []
        self.spans: dict[Stmt, list[str]] = {}
        self._depth = 1
        self._exprs = ExpressionWriter(unit.names, unit.widths, self._line)
        self._labels = self._exprs.labels

        stmts = list(walk(self._body))
        self.has_checks = not unit.variant.asserting and any(isinstance(stmt, Check) for stmt in stmts)
        allocated = dict.fromkeys(buffer for stmt in stmts if isinstance(stmt, Allocate) for buffer in stmt.buffers)
        self._local = sum(index.as_int(_bytes(buffer)) or 0 for buffer in allocated if buffer.memory == "local")
        self._offsets: dict[Buffer, Expr] = {}
        self._shared: Expr = ZERO
        # Constant-size buffers come first, so that their offsets are constants too.
        for buffer in sorted(allocated, key=lambda buffer: not isinstance(_bytes(buffer), Const)):
            if buffer.memory == "shared":
                self._offsets[buffer] = self._shared
                self._shared += index.ceildiv(index.maximum(_bytes(buffer), 1), _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT
        self._is_static = isinstance(self._shared, Const) and self._shared.value <= limits.MAX_STATIC_SHARED

        compared = [x for stmt in stmts if isinstance(stmt, IfDistinct) for x in (stmt.source, stmt.destination)]
        fetched = [stmt.place.buffer.size for stmt in stmts if isinstance(stmt, Prefetch)]
        self._used = {*buffers_used(self._body), *compared}
        self._free = free_vars([*all_exprs(self._body), *self._offsets.values(), *fetched])
        self._params = [value for value in unit.slots if value in self._used or value in self._free]

    def plan(self) -> KernelLaunchPlan:
        slots = self._unit.slots
        match self._body:
            case (IfDistinct(source, destination),):
                skip_if_same: tuple[int, ...] = slots[source], slots[destination]
            case _:
                skip_if_same = ()
        return KernelLaunchPlan(
            self._symbol,
            (*[slots[value] for value in self._params], *[self._unit.status_slot] * self.has_checks),
            tuple(self._launch.values()),
            (index.as_int(self._shared) or 0) if self._is_static else 0,
            ZERO if self._is_static else self._shared,
            self._local,
            skip_if_same,
            self._unit.host_loops.index(self._host_loop) if self._host_loop else None,
            plain(self._host_loop[1]) if self._host_loop else ONE,
        )

    def text(self) -> str:
        with self._names.scope():
            params = self._declare_params()
            positions = {axis: axis for axis in AXES}
            if self._unit.variant.mapped:
                params = self._read_table(params, positions)
            self._declare_positions(positions)
            self._declare_shared()
            self._write(self._body)
        threads = index.as_int(index.product(self._launch[axis] for axis in AXES if axis not in BLOCK_AXES))
        bounds = min(max(threads or limits.MAX_THREADS_PER_BLOCK, 1), limits.MAX_THREADS_PER_BLOCK)
        declarations = [f"{c_type} {name}" for c_type, name in params]
        head = f"{self._symbol}({', '.join(declarations)}) {{"
        if len(head) > _MAX_LINE_LENGTH:
            head = f"{self._symbol}(\n    " + ",\n    ".join(declarations) + ") {"
        return "\n".join([f'extern "C" __global__ void __launch_bounds__({bounds})', head, *self._lines, "}"])

    def _declare_params(self) -> list[tuple[str, str]]:
        written = set(written_by(self._body))
        buffers = [value for value in self._params if isinstance(value, Buffer)]
        # __restrict__ would let the compiler move an access across a barrier, as if no other thread had the pointer.
        exchanged = written if any(isinstance(stmt, Barrier) for stmt in walk(self._body)) else ()
        params = []
        for value in self._params:
            self._labels[value] = self._names.fresh(value.name)
            if isinstance(value, Var):
                c_type = self._exprs.type_of(value)
            else:
                is_restrict = value not in exchanged and not any(
                    self._unit.may_alias(value, other) for other in buffers
                )
                c_type = (
                    "const " * (value not in written) + f"{storage_type(value.dtype)}*" + " __restrict__" * is_restrict
                )
            params.append((c_type, self._labels[value]))
        if self.has_checks:
            self._status = self._names.fresh("status")
            params.append(("int*", self._status))
        return params

    def _read_table(self, params: list[tuple[str, str]], positions: dict[str, str]) -> list[tuple[str, str]]:
        """For `map`: loads this problem's parameters from the table, and exits blocks outside its grid.

        Problems are stacked along blockIdx.z, each `depth` blocks deep. The launch grid covers the largest problem.
        """
        table, depth, row = (self._names.fresh(label) for label in ("table", "depth", "row"))
        item = "blockIdx.z"
        if self._launch["blockIdx.z"] is not ONE:
            item, positions["blockIdx.z"] = f"blockIdx.z / {depth}", f"blockIdx.z % {depth}"
        self._line(f"const u64* {row} = {table} + {item} * {len(BLOCK_AXES) + len(params)};")
        for column, axis in enumerate(BLOCK_AXES):
            if self._launch[axis] is not ONE:
                self._line(f"if ({positions[axis]} >= {row}[{column}]) return;")
            else:
                positions[axis] = "0"
        for column, (c_type, name) in enumerate(params, len(BLOCK_AXES)):
            plain_type = c_type.removesuffix(" __restrict__")
            self._line(f"{c_type} {name} = *({plain_type} const*)&{row}[{column}];")
        return [("const u64* __restrict__", table), ("u32", depth)]

    def _declare_positions(self, positions: dict[str, str]) -> None:
        for axis, extent in self._launch.items():
            var = GPU_VARS[axis]
            if var in self._free:
                self._unit.widths.enter(var, ZERO, extent)
                self._labels[var] = self._names.fresh(axis[0] + axis[-1])
                self._line(f"const {self._exprs.type_of(var)} {self._labels[var]} = {positions[axis]};")

    def _declare_shared(self) -> None:
        for buffer, offset in self._offsets.items():
            name = self._labels[buffer] = self._names.fresh(buffer.name)
            c_type = storage_type(buffer.dtype)
            if self._is_static:
                self._line(f"__shared__ __align__({_SHARED_ALIGNMENT}) {c_type} {name}[{_count(buffer)}];")
            else:
                self._line(f"{c_type}* const {name} = ({c_type}*)&shared_memory[{self._text(offset)}];")

    def _line(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    @contextmanager
    def _braces(self, opening: str, closing: str = "}") -> Iterator[None]:
        self._line(f"{opening} {{")
        self._depth += 1
        with self._names.scope():
            yield
        self._depth -= 1
        self._line(closing)

    def _text(self, expr: Expr) -> str:
        return self._exprs.texts(expr)[0]

    def _element(self, place: Load) -> str:
        return self._exprs.place(place)[0]

    def _write(self, body: Body) -> None:
        for stmt in body:
            first = len(self._lines)
            self._statement(stmt)
            self.spans[stmt] = self._lines[first:] if self._unit.keeps_spans else []

    def _statement(self, stmt: Stmt) -> None:
        addresses = self._unit.addresses
        match stmt:
            case For():
                self._loop(stmt)
            case If(condition, then, otherwise):
                with self._braces(f"if ({self._text(condition)})"):
                    self._write(then)
                if otherwise:
                    self._lines.pop()
                    with self._braces("} else"):
                        self._write(otherwise)
            case IfDistinct(source, destination, body):
                with self._braces(f"if ({self._labels[source]} != {self._labels[destination]})"):
                    self._write(body)
            case Allocate(buffers, body):
                for buffer in [x for x in buffers if x.memory != "shared"]:
                    name = self._labels[buffer] = self._names.fresh(buffer.name)
                    c_type, count = storage_type(buffer.dtype), f"[{_count(buffer)}]" * (not is_scalar(buffer))
                    self._line(f"const {c_type}* {name};" if buffer in addresses else f"{c_type} {name}{count};")
                self._write(body)
            case VectorMove(cell, memory, width) if cell.buffer in addresses and width == addresses[cell.buffer][1]:
                self._line(f"{self._labels[cell.buffer]} = &{self._element(memory)};")
            case Store(cell) | VectorMove(cell) if cell.buffer in addresses:
                instruction, width = addresses[cell.buffer]
                raise ScheduleError(
                    f"build: {instruction} reads {width} adjacent bytes of shared memory for each thread, and these "
                    f"cannot be shown to be adjacent and aligned. Make the tile's rows a multiple of {width} bytes, "
                    "with storage_align if need be, or leave out that tensorize."
                )
            case Issue(intrinsic, operands, result):
                passed = ", ".join("&" * is_scalar(x.buffer) + self._labels[x.buffer] for x in (*operands, result))
                self._line(f"{self._unit.instructions[intrinsic]}({passed});")
            case AsyncCopy(shared, source, width, count):
                first, size = self._exprs.place(source, count * source.dtype.itemsize)
                self._line(f"copy_async<{width}>(&{self._element(shared)}, &{first}, {size});")
            case CommitCopies():
                self._line("commit_copies();")
            case AwaitCopies(pending):
                self._line(f"await_copies<{pending}>();")
            case Store(place, value) if stmt.atomic and place.buffer.memory != "local":
                self._atomic_add(place, value)
            case Store(place, value):
                self._line("{} = {};".format(*self._exprs.place(place, _added(place, value) if stmt.atomic else value)))
            case VectorMove(registers, memory, 16, False) if memory.buffer.memory == "shared":
                self._line(f"load_shared(&{self._element(registers)}, &{self._element(memory)});")
            case VectorMove(registers, memory, width, is_store):
                verb, to, origin = ("store", memory, registers) if is_store else ("load", registers, memory)
                word = _FLOAT_WORDS.get((memory.dtype, width), _WORDS[width])
                self._line(f"{verb}_vector<{word}>(&{self._element(to)}, &{self._element(origin)});")
            case Shuffle(place, value, distance, members):
                lanes = self._text(members)
                self._line(f"{self._element(place)} = __shfl_xor_sync({lanes}, {self._element(value)}, {distance});")
            case Barrier():
                self._line("__syncthreads();")
            case Check(failed, code):
                action = f"*{self._status} = {code}" if self.has_checks else "stop_at_bad_index()"
                self._line(f"if ({self._text(failed)}) {action};")
            case Prefetch(place):
                if place.buffer.memory == "global" and place.buffer.strides is None:
                    inside = self._text(in_range(place.indices[0], plain(place.buffer.size)))
                    self._line(f"if ({inside}) prefetch(&{self._element(place)});")
            case Call(function):
                raise ScheduleError(f'The extern stage {function.name} runs on the CPU. Lower it with target="cpu".')
            case _:
                raise TypeError(f"{type(stmt).__name__} should have been lowered")

    def _loop(self, loop: For) -> None:
        start, stop = self._exprs.codes([loop.start, loop.stop])
        self._unit.widths.enter(loop.var, loop.start, loop.stop)
        with self._names.scope():
            name = self._labels[loop.var] = self._names.fresh(loop.var.name)
            declared, end = f"{self._exprs.type_of(loop.var)} {name} = {start.text}", stop.as_operand()
            if loop.stop.has_load:  # evaluate the bound once, before the loop
                end = self._names.fresh(f"{name}_end")
                declared += f", {end} = {stop.text}"
            if loop.kind == "unroll":
                self._exprs.unrolled.add(loop.var)
                self._line("#pragma unroll")
            with self._braces(f"for ({declared}; {name} < {end}; ++{name})"):
                self._write(loop.body)

    def _atomic_add(self, place: Load, value: Expr) -> None:
        dtype = place.dtype
        element, addend = self._exprs.place(place, value)
        address = f"&{element}"
        if dtype is INT64:
            self._line(f"atomicAdd((u64*){address}, (u64)({addend}));")
        elif dtype.bits >= 32:
            self._line(f"{'atomic_addf' if dtype is FLOAT32 else 'atomicAdd'}({address}, {addend});")
        else:
            old, new = Var("old", dtype), Var("addend", dtype)
            self._labels.update({var: self._names.fresh(var.name) for var in (old, new)})
            c_type, bits = C_TYPES[dtype], C_TYPES[DType[f"uint{dtype.bits}"]]
            self._line(f"const {c_type} {self._labels[new]} = {addend};")
            with self._braces(f"atomic_update(({bits}*){address}, [=]({c_type} {self._labels[old]})", "});"):
                self._line(f"return {self._text(_added(old, new))};")


def _count(buffer: Buffer) -> int:
    return max(index.as_int(plain(buffer.size)) or 0, 1)


def _added(a: Expr, b: Expr) -> Expr:
    return legalizer(prefers_libm=True)(apply("bitwise_or" if a.dtype is BOOL else "add", a, b))
