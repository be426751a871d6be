"""Statements as text that reads like Python."""

from __future__ import annotations

from collections.abc import Sequence

from cinnpy.ir.analysis.space import guards
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplifier
from cinnpy.ir.expr import TRUE, ZERO, Buffer, Expr, Load, Var
from cinnpy.ir.expr.operators import all_of, apply, conjuncts
from cinnpy.ir.expr.printer import ExprPrinter, Names, identifier
from cinnpy.ir.expr.walk import Rule, load_rewriter, substitute
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.signature import Argument
from cinnpy.ir.nodes.stmt import (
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
    ThreadReduce,
)
from cinnpy.ir.planning.storage import StoragePlan

_LOOP_WORDS = {"serial": "range", "parallel": "parallel", "vectorize": "vectorized", "unroll": "unrolled"}
_INDENT = "  "


class Printer:
    """Prints statements. With a `plan`, temporaries are shown with their allocations and their physical indices."""

    def __init__(self, plan: StoragePlan | None = None, culprit: Var | str | None = None) -> None:
        self.lines: list[str] = []
        self.names = Names()
        self._exprs = ExprPrinter(self.names)
        self._culprit = culprit  # a loop's variable or a block's name
        self._placements = plan.placements if plan else {}
        self._windows = plan.windows if plan else {}
        self._prefetches = plan.prefetches if plan else {}
        # The loops that an instruction replaces. The outermost shows its name.
        matches = plan.matches.values() if plan else ()
        self._tensorized = {x.var: f', "{m.intrinsic.name}"' * (x is m.nest[0]) for m in matches for x in m.nest}
        self._declared: dict[Var | None, list[Buffer]] = {}
        for placement in plan.temporaries if plan else ():
            self._declared.setdefault(placement.scope[-1].var if placement.scope else None, []).append(placement.buffer)
        self._bound: dict[Var, Expr] = {}

    def line(self, depth: int, template: str, *exprs: Expr) -> None:
        before, texts = self._exprs.texts(exprs)
        self.lines += [_INDENT * depth + text for text in (*before, template.format(*texts))]

    def type_of(self, buffer: Buffer) -> str:
        return f"{buffer.dtype}[{', '.join(map(self._exprs.text, buffer.shape)) or '()'}]"

    def declare(self, depth: int, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            given = {"double": buffer.double, "stages": buffer.stages, "swizzled": bool(buffer.swizzle)}
            options = "".join(f", {name}={value}" for name, value in given.items() if value)
            self.line(depth, f'{self.names.of(buffer)} = alloc({self.type_of(buffer)}, "{buffer.memory}"{options})')

    def body(self, body: Body, depth: int, ranges: Ranges) -> None:
        for stmt in body:
            self._stmt(stmt, depth, ranges)
        if not body:
            self.line(depth, "pass")

    def _stmt(self, stmt: Stmt, depth: int, ranges: Ranges) -> None:
        match stmt:
            case For():
                self._loop(stmt, depth, ranges)
            case Block():
                self._block(stmt, depth, ranges)
            case If():
                self.line(depth, "if {}:", stmt.condition)
                self.body(stmt.then, depth + 1, ranges)
                if stmt.otherwise:
                    self.line(depth, "else:")
                    self.body(stmt.otherwise, depth + 1, ranges)
            case IfDistinct():
                self.line(depth, f"if {self.names.of(stmt.source)} is not {self.names.of(stmt.destination)}:")
                self.body(stmt.body, depth + 1, ranges)
            case Allocate():
                self.declare(depth, stmt.buffers)
                self.body(stmt.body, depth, ranges)
            case Store():
                special = "atomic_add" if stmt.atomic else "copy_async" if stmt.asynchronous else ""
                self.line(depth, f"{special}({{}}, {{}})" if special else "{} = {}", stmt.place, stmt.value)
            case CommitCopies():
                self.line(depth, "commit_copies()")
            case AwaitCopies():
                self.line(depth, f"await_copies(pending={stmt.pending})")
            case Check():
                self.line(depth, f"fail_if({{}}, code={stmt.code})", stmt.failed)
            case Call():
                passed = [self.names.of(x) if isinstance(x, Buffer) else "{}" for x in (*stmt.inputs, stmt.output)]
                self.line(depth, f"extern({', '.join(passed)})", *stmt.exprs)
            case Issue():
                passed = [*map(self.names.of, stmt.inputs)]
                self.line(depth, f"{self.names.of(stmt.output)} = {stmt.intrinsic.name}({', '.join(passed)})")
            case Prefetch():
                self.line(depth, "prefetch({})", self._shown(ranges)(stmt.place))
            case Barrier():
                self.line(depth, "barrier()")
            case ThreadReduce():
                holes = ", ".join(["{}"] * len(stmt.cells))
                self.line(depth, f"{holes} = across({', '.join(stmt.axes)}, combine=({holes}))", *stmt.exprs)

    def _loop(self, loop: For, depth: int, ranges: Ranges) -> None:
        tidy = simplifier(ranges)
        bounds = [tidy(x) for x in ([loop.stop] if loop.start is ZERO else loop.exprs)]
        holes, name = ", ".join(["{}"] * len(bounds)), self.names.of(loop.var)
        call = f"{_LOOP_WORDS[loop.kind]}({holes})" if loop.kind in _LOOP_WORDS else f'bound({holes}, "{loop.kind}")'
        call = f"tensorized({holes}{self._tensorized[loop.var]})" if loop.var in self._tensorized else call
        self.line(depth, f"for {name} in {call}:", *bounds)
        if loop.var is self._culprit:
            self.lines.append(_INDENT * depth + "    " + "^" * len(name))
        self.declare(depth + 1, self._declared.get(loop.var, []))
        around = self._bound
        if loop.kind in GPU_VARS:
            self._bound = {**around, GPU_VARS[loop.kind]: loop.var}
        body = self._prefetches.get(loop.var, ()) + loop.body
        self.body(body, depth + 1, ranges.within(loop.var, loop.stop, loop.start))
        self._bound = around
        self.names.release(loop.var)

    def _block(self, block: Block, depth: int, ranges: Ranges) -> None:
        if block.call is not None:
            call = block.call
            passed = tuple(self._stored(x) if isinstance(x, Buffer) else x for x in call.inputs)
            self._stmt(Call(call.function, passed, self._stored(call.output)), depth, ranges)
            return
        shown, window = self._shown(ranges), self._windows.get(block.buffer)
        is_new = window.is_new([*map(block.bind, block.indices)], ranges) if window else TRUE
        conditions = conjuncts(shown(all_of([*guards(block), block.bind(block.condition or TRUE), is_new])))
        if conditions:
            self.line(depth, f"if {' and '.join(['{}'] * len(conditions))}:", *conditions)
            depth += 1
        places = [shown(block.bind(Load(buffer, block.indices))) for buffer in block.buffers]
        values = [shown(block.bind(value)) for value in block.values]
        reducer = block.reducer
        if reducer and reducer.is_sum and len(values) == 2:
            values = [apply("multiply", *values)]
        targets, sources = ", ".join(["{}"] * len(places)), ", ".join(["{}"] * len(values))
        if reducer is None:
            template = f"{targets} = {sources}"
        elif block.stores_each_step:
            template = f"{targets} = running_{identifier(reducer.kind)}({sources})"
        elif reducer.update_symbol:
            template = f"{targets} {reducer.update_symbol} {sources}"
        else:
            template, places = f"{targets} = {identifier(reducer.kind)}({targets}, {sources})", places * 2
        self.line(depth, template, *places, *values)
        if block.name == self._culprit:
            self.lines.append(_INDENT * depth + "^" * (self.lines[-1].index("]") + 1 - len(_INDENT) * depth))
        if block.name != block.buffer.name:
            self.lines[-1 - (block.name == self._culprit)] += f"  # block {identifier(block.name)}"

    def _shown(self, ranges: Ranges) -> Rule:
        place = load_rewriter(lambda x: self._placements[x.buffer].place(x) if x.buffer in self._placements else x)
        tidy = simplifier(ranges)
        return lambda value: tidy(substitute(place(value), self._bound))

    def _stored(self, buffer: Buffer) -> Buffer:
        return self._placements[buffer].buffer if buffer in self._placements else buffer

    def header(self, name: str, args: Sequence[Argument]) -> None:
        params = []
        for arg in args:
            value = self._stored(arg.value) if isinstance(arg.value, Buffer) else arg.value
            kind = self.type_of(value) if isinstance(value, Buffer) else value.dtype.name
            params.append(f"{self.names.of(value)}: {f'Out[{kind}]' if arg.io == 'output' else kind}")
        self.lines.append(f"def {identifier(name)}({', '.join(params)}):")


def function_text(name: str, args: Sequence[Argument], body: Body, plan: StoragePlan) -> str:
    printer = Printer(plan)
    printer.header(name, args)
    passed = {arg.value for arg in args}
    kernel = next(kernel for kernel in plan.kernels if kernel.body is body)
    if kernel.host_loop is not None:
        printer.line(
            1, f"# launched for {printer.names.of(kernel.host_loop.var)} in range({{}})", kernel.host_loop.stop
        )
    own = [plan.placements.get(x) for site in kernel.sites for x in site.block.buffers if x not in passed]
    printer.declare(1, list({x.buffer: None for x in own if x and not x.scope and x.buffer not in passed}))
    printer.body(body, 1, plan.tree.ranges())
    return "\n".join(printer.lines)


def excerpt(body: Body, ranges: Ranges, culprit: Var | str | None) -> str:
    """The text of `body` for an error message, with the loop or block `culprit` underlined."""
    printer = Printer(culprit=culprit)
    printer.body(body, 2, ranges)
    return "\n".join(printer.lines)


def program_text(program: Program) -> str:
    printer, signature = Printer(), program.signature
    scalars = [Argument(var) for var in signature.scalars]
    printer.header(signature.name, scalars + [x for x in signature.params if isinstance(x.value, Buffer)])
    for requirement in program.requirements:
        printer.line(1, "assert {}", requirement.condition)
    for slot in program.workspace:
        printer.declare(1, slot)
    for phase in program.phases:
        if host := phase[0].host_loop:
            printer.line(1, f"for {printer.names.of(host[0])} in range({{}}):", host[1])
        for nest in phase:
            launch, depth = "".join(f", {axis.replace('Idx.', '_')}={{}}" for axis, _ in nest.launch), 1 + bool(host)
            printer.line(depth, f'with nest("{identifier(nest.name)}"{launch}):', *[x for _, x in nest.launch])
            printer.body(nest.body, depth + 1, Ranges(signature.sizes))
    return "\n".join(printer.lines)
