"""Checks that IR is well formed. With CINNPY_VERIFY=1 it runs after every schedule step and pass."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from cinnpy.ir.analysis.tree import sites_in
from cinnpy.ir.errors import InvalidIRError
from cinnpy.ir.expr import Buffer, Const, Expr, Fault, FusedIndex, Load, Op, Reduce, Select, SplitIndex, Var
from cinnpy.ir.expr.dtypes import BOOL, INT64
from cinnpy.ir.expr.walk import free_vars, postorder
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.module import Module
from cinnpy.ir.nodes.program import Program
from cinnpy.ir.nodes.stmt import GPU_VARS, Allocate, Body, For, If, Stmt, Store, ThreadReduce, walk
from cinnpy.ir.support import settings


def is_verifying() -> bool:
    return settings.switch("CINNPY_VERIFY")


class _Verifier:
    def __init__(self, after: str, final: bool = False) -> None:
        self._after, self._final = after, final

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            raise InvalidIRError(f"After {self._after}: {problem}.")

    def exprs(self, roots: Iterable[Expr], variables: Collection[Var], buffers: Collection[Buffer]) -> None:
        for node in postorder(roots):
            match node:
                case Var():
                    self.require(node in variables, f"{node.name} is used where it has no value")
                case Load(buffer, indices):
                    self.require(buffer in buffers, f"{buffer.name} is used where it does not exist")
                    is_whole = len(indices) == len(buffer.shape) and not self._final
                    self.require(is_whole or len(indices) == 1, f"{buffer.name} has the wrong number of indices")
                    self.require(all(x.dtype is INT64 for x in indices), f"an index of {buffer.name} is not int64")
                case Select(condition, then, otherwise):
                    self.require(condition.dtype is BOOL and then.dtype is otherwise.dtype, "a select mixes types")
                case Op(name, (first, *rest)):
                    self.require(all(x.dtype is first.dtype for x in rest), f"{name} mixes types")
                    self.require(not (self._final and first.dtype.is_half), f"{name} is left on a half type")
                case Reduce() | SplitIndex() | FusedIndex() | Fault():
                    self.require(not self._final and not isinstance(node, Reduce), f"a {type(node).__name__} is left")

    def body(self, body: Body, variables: frozenset[Var], buffers: Collection[Buffer], in_vector: bool = False) -> None:
        for stmt in body:
            own = stmt.ours + stmt.theirs if isinstance(stmt, ThreadReduce) else ()
            self.exprs(stmt.exprs, variables.union(own), buffers)
            self._stmt(stmt, variables, buffers, in_vector)

    def _stmt(self, stmt: Stmt, variables: frozenset[Var], buffers: Collection[Buffer], in_vector: bool) -> None:
        match stmt:
            case For():
                self.require(stmt.var not in variables, f"the loop {stmt.var.name} is inside itself")
                if stmt.kind in ("vectorize", "unroll"):
                    self.require(isinstance(stmt.extent, Const), f"the extent of {stmt.var.name} is not constant")
                self.require(not in_vector or stmt.kind in ("serial", "unroll"), f"{stmt.var.name} is inside a vector")
                variables, in_vector = variables | {stmt.var}, in_vector or stmt.kind == "vectorize"
            case Allocate():
                self.require(not (self._final and in_vector), "an allocation is inside a vector")
                buffers = {*buffers, *stmt.buffers}
            case If():
                self.require(stmt.condition.dtype is BOOL, "a guard is not a bool")
            case Store():
                self.require(stmt.place.dtype is stmt.value.dtype, f"a store to {stmt.place.buffer.name} mixes types")
            case Block():
                axes = [axis.var for axis in stmt.axes]
                self.require(len(stmt.bindings) == len(axes), f"{stmt.name} has unbound axes")
                own = [*stmt.formula.written, *[axis.extent for axis in stmt.axes], stmt.where]
                self.require(free_vars(own) <= variables.union(axes), f"{stmt.name} uses a variable that has no value")
                self.require(all(x in buffers for x in stmt.reads), f"{stmt.name} reads what nothing writes")
        for inner in stmt.bodies:
            self.body(inner, variables, buffers, in_vector)


def verify_module(module: Module, after: str = "scheduling") -> None:
    verifier, signature = _Verifier(after), module.signature
    blocks = [site.block for site in sites_in(module.body)]
    loops = [stmt for stmt in walk(module.body) if isinstance(stmt, For)]
    verifier.require(len({block.name for block in blocks}) == len(blocks), "two blocks have one name")
    verifier.require(len({loop.var for loop in loops}) == len(loops), "two loops have one variable")
    verifier.require(all(loop.body for loop in loops), "a loop is empty")
    written = {buffer for block in blocks for buffer in block.buffers}
    verifier.require(written.issuperset(signature.outputs), "an output is never written")
    existing = written.union(signature.buffers, [old for old, _ in module.shares])
    verifier.body(module.body, frozenset(signature.scalars), existing)


def verify_program(program: Program, after: str, final: bool = False) -> None:
    verifier, scalars = _Verifier(after, final), frozenset(program.signature.scalars)
    buffers = {*program.signature.buffers, *[buffer for slot in program.workspace for buffer in slot]}
    for nest in program.nests:
        allocated = [buffer for stmt in walk(nest.body) if isinstance(stmt, Allocate) for buffer in stmt.buffers]
        verifier.exprs([*[x for _, x in nest.launch], *[x for each in allocated for x in each.shape]], scalars, ())
        given = [GPU_VARS[axis] for axis, _ in nest.launch] + ([nest.host_loop[0]] if nest.host_loop else [])
        verifier.body(nest.body, scalars.union(given), buffers)
