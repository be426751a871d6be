"""How the threads of a warp share out a tile: each digit of a thread's number, or of a slot's, moves along one axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cinnpy.ir.expr import ZERO, Expr

WARP = 32


class Digit(NamedTuple):
    """Its `extent` values are `step` apart along `axis`."""

    axis: int
    step: int
    extent: int


def digits_of(points: Sequence[Sequence[int]]) -> list[Digit] | None:
    """The digits of a number `k`, least significant first, that give `points[k]`. None unless each bit is one step."""
    digits: list[Digit] = []
    expected = [[0] * len(points[0])]
    while len(expected) < len(points):
        moved = [(axis, step) for axis, step in enumerate(points[len(expected)]) if step]
        if len(moved) != 1 or moved[0][1] < 0:
            return None
        ((axis, step),) = moved
        expected += [[x + step * (k == axis) for k, x in enumerate(point)] for point in expected]
        if digits and digits[-1].axis == axis and digits[-1].step * digits[-1].extent == step:
            digits[-1] = digits[-1]._replace(extent=2 * digits[-1].extent)
        else:
            digits.append(Digit(axis, step, 2))
    return digits if expected == [list(point) for point in points] else None


def point_of(digits: Sequence[Digit], number: Expr, rank: int) -> list[Expr]:
    point: list[Expr] = [ZERO] * rank
    for k, (axis, step, extent) in enumerate(digits, 1):
        point[axis] += (number % extent if k < len(digits) else number) * step
        number //= extent
    return point
