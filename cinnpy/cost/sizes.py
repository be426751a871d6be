"""Estimates of extents, strides and trip counts, given values for the sizes."""

from __future__ import annotations

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from cinnpy.ir.analysis import accesses
from cinnpy.ir.expr import Buffer, Expr, Fault, Load, Var
from cinnpy.ir.expr.evaluate import evaluate
from cinnpy.ir.expr.operators import constant
from cinnpy.ir.expr.walk import Rewriter, plain
from cinnpy.ir.nodes.block import Block
from cinnpy.ir.nodes.stmt import For

TYPICAL_SIZE = 1024  # assumed for a symbolic size whose value is not given
_SAMPLES = 96
_RAGGED_EXTENT = 32  # assumed for a data-dependent extent, and for a loop index that an extent depends on


class Estimates:
    def __init__(self, scalars: Mapping[Var, Any]) -> None:
        self.scalars: dict[Var, Any] = defaultdict(int, scalars)
        self._typical: dict[Var, Any] = defaultdict(lambda: _RAGGED_EXTENT, scalars)
        # An interior point, away from padding and clamping.
        self._interior: dict[Var, Any] = defaultdict(lambda: 2, scalars)
        self._without_data = Rewriter(lambda node: constant(0, node.dtype) if isinstance(node, Load | Fault) else node)
        self._plain: dict[Expr, Expr] = {}

    def value(self, expr: Expr, point: Mapping[Var, Any] | None = None) -> Any:
        """Evaluates `expr`, taking every load to be 0."""
        return evaluate(self._simple(expr), self.scalars if point is None else point)

    def _simple(self, expr: Expr) -> Expr:
        if expr not in self._plain:
            self._plain[expr] = plain(self._without_data(expr))
        return self._plain[expr]

    def extent(self, expr: Expr, point: Mapping[Var, Any] | None = None) -> int:
        """Estimates an extent. Without a `point`, any loop index in it is taken to be `_RAGGED_EXTENT`."""
        return (
            _RAGGED_EXTENT
            if expr.has_load
            else max(int(self.value(expr, self._typical if point is None else point)), 0)
        )

    def stride(self, position: Expr, var: Var) -> int:
        """The absolute change in the flat index `position` when `var` increases by 1.

        For an index that wraps round or is clamped, this is the median over a few steps.
        """
        step = accesses.stride(self._simple(position), var)
        if step is not None:
            return abs(int(evaluate(step, self._interior)))
        positions = [int(self.value(position, self._interior | {var: k})) for k in range(2, 6)]
        return statistics.median_low(abs(b - a) for a, b in pairwise(positions))

    def offset(self, position: Expr) -> int:
        """The flat index `position` at an interior point."""
        return int(self.value(position, self._interior))

    def samples(self, loops: Sequence[For]) -> Iterator[tuple[dict[Var, Any], float]]:
        """A fixed pseudo-random sample of a loop nest's iterations, each weighted by how many it represents."""
        generator = random.Random(0)
        for _ in range(_SAMPLES):
            point, weight = defaultdict(int, self.scalars), 1.0
            for loop in loops:
                extent = self.extent(loop.stop, point)
                point[loop.var], weight = generator.randrange(max(extent, 1)), weight * extent
            yield point, weight / _SAMPLES

    def iterations(self, loops: Sequence[For]) -> float:
        return sum(weight for _, weight in self.samples(loops))

    def points(self, block: Block) -> float:
        """The size of the block's iteration domain.

        An extent that depends on an axis is taken at that axis's midpoint.
        """
        low, high, count = defaultdict(int, self.scalars), defaultdict(int, self.scalars), 1.0
        for axis in block.axes:
            extent = (self.extent(axis.extent, low) + self.extent(axis.extent, high)) / 2
            low[axis.var], high[axis.var], count = max(int(extent) - 1, 0) // 2, int(extent) // 2, count * extent
        return count

    def elements(self, buffer: Buffer) -> int:
        return math.prod(map(self.extent, buffer.shape))
