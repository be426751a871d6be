"""Bounds checking: each access is proved in range, rejected, checked on kernel entry, or checked when it runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cinnpy.ir.arith.isl import Model
from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.arith.simplify import simplify
from cinnpy.ir.errors import DefinitionError
from cinnpy.ir.expr import TRUE, ZERO, Buffer, Expr, Fault, Load, Var, index
from cinnpy.ir.expr.dtypes import BOOL, UINT64
from cinnpy.ir.expr.operators import all_of, apply, cast, in_range, negate, select
from cinnpy.ir.expr.paths import ALWAYS, Reach, reach
from cinnpy.ir.expr.walk import postorder, rebuild
from cinnpy.ir.nodes.block import Axis
from cinnpy.ir.nodes.signature import Requirement


class BoundsChecker:
    def __init__(self, stage: str, axes: Sequence[Axis], sizes: Collection[Var]) -> None:
        self.requirements: dict[Requirement, None] = {}
        self._stage, self._axes, self._outside = stage, axes, Ranges(sizes)
        self._ranges = self._outside
        for axis in axes:
            self._ranges = self._ranges.within(axis.var, axis.extent)

    def checked(self, roots: Sequence[Expr]) -> list[Expr]:
        reaches = reach(roots)
        done: dict[Expr, Expr] = {}
        for node in postorder(roots, lambda node: not node.has_load):
            operands = tuple(done.get(operand, operand) for operand in node.operands)
            if isinstance(node, Load):
                indices, inside = self._access(node.buffer, operands, reaches[node], "reads")
                done[node] = select(inside, Load(node.buffer, indices), self._fault(node.buffer, "reads"))
            else:
                done[node] = rebuild(node, operands)
        return [done.get(root, root) for root in roots]

    def written(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[tuple[Expr, ...], Expr]:
        """The indices of a scattered write, and the condition under which it is made."""
        places, inside = self._access(buffer, self.checked(indices), ALWAYS, "writes")
        return places, select(inside, TRUE, Fault(self._fault(buffer, "writes").message, BOOL))

    def _fault(self, buffer: Buffer, verb: str) -> Fault:
        return Fault(f"{self._stage} {verb} {buffer.name} at an index that is out of range", buffer.dtype)

    def _access(self, buffer: Buffer, indices: Sequence[Expr], when: Reach, verb: str) -> tuple[tuple[Expr, ...], Expr]:
        places, tests = [], []
        for axis, (value, extent) in enumerate(zip(indices, buffer.shape, strict=True)):
            if any(value is each.var and extent is each.extent for each in self._axes):
                places.append(value)
                continue
            # The buffer's extent is not negative in any call that passes the entry checks.
            contexts = [self._ranges.assuming(all_of([path, index.non_negative(extent)])) for path in when.conditions]
            if value.has_load and not self._ranges.proves(value):
                value = select(apply("less", value, ZERO), apply("add", value, extent), value)
            places.append(value)
            if all(simplify(in_range(value, extent), ranges) is TRUE for ranges in contexts):
                continue
            if value.has_load or not self._needs_no_runtime_check(Load(buffer, tuple(indices)), axis, when, verb):
                tests.append(apply("less", cast(value, UINT64), cast(extent, UINT64)))
        return tuple(places), all_of(tests)

    def _needs_no_runtime_check(self, access: Load, axis: int, when: Reach, verb: str) -> bool:
        """Whether the index is always in range, or is made so by an entry check, which this method then adds."""
        value, extent = access.indices[axis], access.buffer.shape[axis]
        variables = [each.var for each in self._axes]
        model = Model(self._outside, [index.non_negative(size) for size in access.buffer.shape])
        coordinates = [*variables, value]
        bad = model.points(self._ranges, variables, coordinates, [when.condition, negate(in_range(value, extent))])
        example = model.any_of(bad)
        if example is None:
            return True
        on_data = when.condition.has_load or any(each.extent.has_load for each in self._axes)
        if on_data or not (bad.exact and when.exact):
            return False
        problem = f"{self._stage} {verb} {access}, but axis {axis} of {access.buffer.name} has {extent} elements"
        if model.occurs_whenever(bad, model.points(self._ranges, variables, coordinates, [when.condition])):
            point = ", ".join(f"{var.name} = {at}" for var, at in zip(variables, example.point, strict=False))
            raise DefinitionError(
                f"{problem}: {f'at {point} ' if point else ''}the index is {example.point[-1]}{example.setting}.\n\n"
                "Make the loop shorter, clamp the index, or guard the load with cn.where."
            )
        self.requirements[Requirement(negate(model.occurs_when(bad)), f"{problem}, which is too few")] = None
        return True
