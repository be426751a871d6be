"""What a NumPy function did: statements that run in order, on buffers that they may change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from cinnpy.ir.arith.ranges import Ranges
from cinnpy.ir.expr import Buffer, Expr, Load, Var
from cinnpy.ir.expr.formula import Formula
from cinnpy.ir.expr.paths import Path
from cinnpy.ir.expr.walk import Rule, loads
from cinnpy.ir.nodes.block import Axis, Block, point_of
from cinnpy.ir.support.caching import cached_property
from cinnpy.language.tensor import MAX_RANK

# Every array uses these for its axes, so equal computations are equal expressions.
AXES = tuple(Var(f"i{k}") for k in range(MAX_RANK))


def axes_of(shape: Iterable[Expr]) -> tuple[Axis, ...]:
    return tuple(Axis(var, extent) for var, extent in zip(AXES, shape, strict=False))


def inside(ranges: Ranges, axes: Iterable[Axis], guard: Path = ()) -> Ranges:
    for axis in axes:
        ranges = ranges.within(axis.var, axis.extent)
    for test in guard:
        ranges = ranges.assuming(test)
    return ranges


def _resized(axes: Iterable[Axis], rule: Rule) -> tuple[Axis, ...]:
    return tuple(replace(axis, extent=rule(axis.extent)) for axis in axes)


class _Reading:
    @property
    def exprs(self) -> tuple[Expr, ...]:
        raise NotImplementedError

    @cached_property
    def loads(self) -> list[Load]:
        return loads(self.exprs)


@dataclass(frozen=True, eq=False)
class Stage(_Reading):
    """Makes a new array: `buffer[axes] = value`, reduced over `over`. It is needed only where `guard` holds.

    An extent may depend on the counters of loops, on earlier axes and on data.
    """

    buffer: Buffer
    axes: tuple[Axis, ...]
    value: Expr
    guard: Path = ()
    over: tuple[Axis, ...] = ()
    kind: str = "sum"

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.value, *self.guard, *[axis.extent for axis in self.axes + self.over]

    @property
    def place(self) -> Load:
        return Load(self.buffer, point_of(self.axes))

    def rewritten(self, rule: Rule) -> Self:
        axes, over, guard = _resized(self.axes, rule), _resized(self.over, rule), tuple(map(rule, self.guard))
        return replace(self, axes=axes, over=over, value=rule(self.value), guard=guard)


@dataclass(frozen=True, eq=False)
class Update(_Reading):
    """`place = value`, or with `adds` `place += value`, at each point of `axes` where `guard` holds.

    Points that write one element differ in an axis that is not spatial. No point reads another's element.
    """

    place: Load
    axes: tuple[Axis, ...]
    value: Expr
    guard: Path = ()
    adds: bool = False
    is_carry: bool = False  # it stands for binding a Python variable, and not for a change to an array

    @property
    def buffer(self) -> Buffer:
        return self.place.buffer

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.value, *self.guard, *self.place.indices, *[axis.extent for axis in self.axes]

    def rewritten(self, rule: Rule) -> Self:
        place, guard = Load(self.buffer, tuple(map(rule, self.place.indices))), tuple(map(rule, self.guard))
        return replace(self, place=place, axes=_resized(self.axes, rule), value=rule(self.value), guard=guard)


@dataclass(frozen=True, eq=False)
class Operator(_Reading):
    """The blocks of a call of `cn.ops`, with the `nesting` that `loop_nests` takes. They are safe under any guard."""

    blocks: tuple[Block, ...]
    nesting: tuple[int, ...]

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for block in self.blocks for buffer in block.buffers))

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(x for block in self.blocks for x in (*block.formula.exprs, *block.extent_reads))

    def rewritten(self, rule: Rule) -> Self:
        blocks = [
            replace(x, axes=_resized(x.axes, rule), formula=Formula.of(*map(rule, x.formula.exprs)))
            for x in self.blocks
        ]
        return replace(self, blocks=tuple(blocks))


@dataclass(frozen=True, eq=False)
class Loop(_Reading):
    """`line` is the user's. The statements have their own guards, and `guard` only makes the extent safe."""

    axis: Axis
    body: tuple[Statement, ...]
    guard: Path
    line: str
    longest: int  # with more steps, one would index past an array's end

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.axis.extent, *self.guard

    def rewritten(self, rule: Rule) -> Self:
        """The body is left as it is."""
        return replace(self, axis=_resized([self.axis], rule)[0], guard=tuple(map(rule, self.guard)))


Statement: TypeAlias = Stage | Update | Operator | Loop


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)


def defined(body: Sequence[Statement]) -> list[Buffer]:
    found: list[Buffer] = []
    for each in walk(body):
        found += [each.buffer] if isinstance(each, Stage) else each.buffers if isinstance(each, Operator) else []
    return found


def updated(body: Sequence[Statement], carries: bool = True) -> list[Buffer]:
    return list(dict.fromkeys(x.buffer for x in walk(body) if isinstance(x, Update) and (carries or not x.is_carry)))


def without_dead_code(body: Sequence[Statement], results: Iterable[Buffer]) -> tuple[Statement, ...]:
    live = set(results)

    def kept(statements: Sequence[Statement]) -> tuple[Statement, ...]:
        found = []
        for each in reversed(statements):
            if isinstance(each, Loop):
                each = replace(each, body=kept(each.body))
                is_live = bool(each.body)
            else:
                is_live = not live.isdisjoint(each.buffers if isinstance(each, Operator) else [each.buffer])
            if is_live:
                live.update(load.buffer for load in each.loads)
                found.append(each)
        return tuple(reversed(found))

    count, result = -1, tuple(body)
    while count < (count := len(live)):
        result = kept(body)
    return result
