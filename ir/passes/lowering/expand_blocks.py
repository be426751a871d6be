"""Turns blocks into guarded stores, and the module into a program of nests."""

from __future__ import annotations

from dataclasses import replace

from cinnpy.ir.analysis.aliasing import clobbered_reader, homes
from cinnpy.ir.analysis.space import guards
from cinnpy.ir.analysis.tree import sites_in
from cinnpy.ir.expr import TRUE, Buffer, Expr, Load, Var
from cinnpy.ir.expr.operators import all_of, apply
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.program import Nest, Program
from cinnpy.ir.nodes.stmt import Allocate, Body, For, IfDistinct, Stmt, Store, guarded
from cinnpy.ir.passes.lowering.accumulators import (
    LoweredReduction,
    first_reduction_loop,
    lower_reduction,
    predicated_block,
    written_places,
)
from cinnpy.ir.passes.lowering.instructions import LoweredInstruction
from cinnpy.ir.passes.lowering.warp_instructions import LoweredWarpInstruction
from cinnpy.ir.planning.demand import demands
from cinnpy.ir.planning.gpu import lane_of
from cinnpy.ir.planning.storage import StoragePlan
from cinnpy.ir.planning.tensorizing import Match


def expand_blocks(plan: StoragePlan) -> Program:
    module = plan.module
    expander = _Expander(plan)
    if module.target.is_gpu:
        nests = [
            Nest(
                x.name,
                expander.nests(x.body),
                tuple(x.launch.items()),
                (x.host_loop.var, x.host_loop.stop) if x.host_loop else None,
            )
            for x in plan.kernels
        ]
    else:
        nests = [Nest(list(sites_in((nest,)))[-1].name, expander.nests((nest,))) for nest in module.body]
    return Program(
        module.signature,
        module.target,
        tuple(nest for nest in nests if nest.body),
        workspace=tuple(
            (x,) for each in expander.reductions.values() for x in each.accumulators if x.memory == "global"
        ),
        requirements=module.signature.requirements,
        externs=tuple(site.block.call.function for kernel in plan.kernels for site in kernel.sites if site.block.call),
        may_alias=expander.may_alias,
    )


class _Expander:
    def __init__(self, plan: StoragePlan) -> None:
        self._plan, self._tree = plan, plan.tree
        self._homes = homes(plan.module.shares)
        self._demands = demands(plan.tree)
        self.reductions: dict[str, LoweredReduction] = {}
        self._starting: dict[Var, list[LoweredReduction]] = {}
        signature = plan.module.signature
        inputs = [x.value for x in signature.params if x.io == "input" and isinstance(x.value, Buffer)]
        self.may_alias = frozenset(
            (old, new)
            for new in signature.outputs
            for old in inputs
            if old.dtype is new.dtype and old.strides is None and _may_be_equal(old.shape, new.shape)
            if not self._tree.is_shared_storage(new) and clobbered_reader(self._tree, old, new, plan.step) is None
        )
        self._instructions = {var: _lowered(plan, match) for var, match in plan.matches.items()}
        matches = {x.own.site.name: (var, x.own) for var, x in self._instructions.items()}
        self._sites = {**self._tree.sites, **{name: match.site for name, (_, match) in matches.items()}}
        for site in self._sites.values():
            if site.block.has_accumulator:
                top, match = matches.get(site.name, (None, None))
                self.reductions[site.name] = reduction = lower_reduction(plan, site, match)
                if loop := first_reduction_loop(site, match):
                    var = top if top and match and loop in match.nest else loop.var
                    self._starting.setdefault(var, []).append(reduction)
        self._staging: list[Buffer] = []  # of the instructions in the thread's code that is being expanded

    def nests(self, nests: Body) -> Body:
        body = self._on_one_thread(nests)
        first, *others = sites_in(nests)
        source = _copied(first.block)
        if others or source is None:
            return body
        if self._homes.get(source) is self._homes.get(first.block.buffer, first.block.buffer):
            return ()
        is_skippable = (source, first.block.buffer) in self.may_alias and len(
            self._tree.writers(first.block.buffer)
        ) > 1
        return (IfDistinct(source, first.block.buffer, body),) if is_skippable else body

    def _body(self, body: Body) -> Body:
        return tuple(new for stmt in body for new in self._stmt(stmt))

    def _on_one_thread(self, body: Body) -> Body:
        """Instructions' buffers are allocated here, once, and not in each unrolled or partitioned copy."""
        outer, self._staging = self._staging, []
        body = self._body(body)
        own, self._staging = tuple(self._staging), outer
        return (Allocate(own, body),) if own else body

    def _loop(self, loop: For) -> Body:
        if (instruction := self._instructions.get(loop.var)) is None:
            return (replace(loop, body=(self._on_one_thread if loop.kind == "parallel" else self._body)(loop.body)),)
        block = instruction.own.site.block
        self._staging += instruction.buffers
        place = self.reductions[block.name].running if block.reducer else written_places(block)[0]
        _, threads = predicated_block(self._plan, instruction.own.site)
        body = instruction.replacing(self._stmt(block), place, place.buffer is not block.buffer)
        return guarded(all_of(threads.values()), body)

    def _stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, For):
            body = self._loop(stmt)
            for reduction in self._starting.get(stmt.var, ()):
                body = reduction.around(body)
            return guarded(self._demands.get(stmt, TRUE), body)
        assert isinstance(stmt, Block)
        site = self._sites[stmt.name]
        if stmt.name in self.reductions:
            reduction = self.reductions[stmt.name]
            return reduction.update if site.loops_feeding("reduce", "ordered") else reduction.around(reduction.update)
        if stmt.call is not None:
            return (stmt.call,)
        block, threads = predicated_block(self._plan, site)
        place, value = written_places(block)[0], block.bind(block.values[0])
        is_atomic = any(loop.kind not in ("serial", "unroll") for loop in site.loops_feeding("reduce"))
        if block.reducer is not None and not is_atomic:
            value = apply("add", place, value)
        store = guarded(block.bind(block.condition or TRUE), (Store(place, value, is_atomic),))
        return guarded(all_of([*threads.values(), *guards(block)]), store)


def _lowered(plan: StoragePlan, match: Match) -> LoweredInstruction:
    if not match.intrinsic.cuda:
        return LoweredInstruction(match)
    return LoweredWarpInstruction(match, lane_of(plan.kernel_of[match.site.name].launch))


def _may_be_equal(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> bool:
    return len(a) == len(b) and all(x is y or x.free or y.free for x, y in zip(a, b, strict=True))


def _copied(block: Block) -> Buffer | None:
    """The buffer that the block copies element for element."""
    value = block.values[0] if block.is_elementwise else None
    is_copy = (
        isinstance(value, Load)
        and value.buffer is not block.buffer
        and value.indices == block.indices
        and value.buffer.shape == block.buffer.shape
    )
    return value.buffer if is_copy and isinstance(value, Load) else None
