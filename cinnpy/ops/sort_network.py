"""A bitonic sorting network in which every comparison puts the lesser key first.

A row is held as a matrix of [slots, lanes], and is sorted in column-major order. So all but ten layers of the network
compare whole contiguous vectors, and those ten shuffle the lanes in fixed patterns.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cinnpy.ir.expr import Const, Expr, index, operators
from cinnpy.ir.expr.dtypes import FLOAT64, INT64, DType
from cinnpy.language.cycles import iterate
from cinnpy.language.functions import maximum, minimum, sqrt
from cinnpy.language.tensor import Tensor
from cinnpy.language.traced_call import expected
from cinnpy.language.value import Value, cast, where
from cinnpy.ops.shapes import Definition, Extents, clamped

LANES = 16
# A shorter row, or one of unknown length, is a single column with no padding. Vectors then run across the rows.
LEAST_FOR_LANES = 64

Point = tuple[Value, ...]
Keys = tuple[Value, ...]  # compared by the first, and then by the second if there is one
_State = tuple[Tensor, ...]


def sorted_keys(
    op: Definition, rows: Extents, length: Expr, keys_at: Callable[[Point, Value], Keys]
) -> Callable[[Point, Value], Keys]:
    """Sorts the integers `keys_at(row, position)` along each row. The result reads them in the same way."""
    known = expected(length)
    if known is None or known < LEAST_FOR_LANES:
        return _in_one_column(op, rows, length, keys_at)
    slots = (1 << (known - 1).bit_length()) // LANES
    op.require(index.less_equal(length, slots * LANES), f"a row has more than {slots * LANES} elements")

    def padded(*at: Value) -> Keys:
        position = at[-2] * LANES + at[-1]
        return tuple(where(position < Value(length), x, DType[x.dtype].limits[1]) for x in keys_at(at[:-2], position))

    state = _sort_columns(op, op.stages((*rows, Const(slots), Const(LANES)), padded, "keys"), len(rows))
    for level in range(LANES.bit_length() - 1):
        state = _merge_columns(op, state, slots, 1 << level)
    return lambda row, position: tuple(x[*row, position % slots, position // slots] for x in state)


def _in_one_column(
    op: Definition, rows: Extents, length: Expr, keys_at: Callable[[Point, Value], Keys]
) -> Callable[[Point, Value], Keys]:
    state = _sort_columns(op, op.stages((*rows, length), lambda *at: keys_at(at[:-1], at[-1]), "keys"), len(rows))
    return lambda row, position: tuple(x[*row, position] for x in state)


def _sort_columns(op: Definition, state: _State, axis: int) -> _State:
    """Phase `p` merges runs of 2**p in `p + 1` layers: it mirrors each pair of runs, and then halves the distance."""
    slots = state[0].buffer.shape[axis]
    layers = _layers(op, slots)

    def mask(t: Value) -> Value:
        phase = cast((sqrt(cast(8 * t + 1, "float32")) - 1) / 2, INT64)
        layer = t - (phase * (phase + 1) >> 1)
        return where(layer < 1, (2 << phase) - 1, 1 << phase - layer)

    masks = op.stage([layers], mask, "masks")
    is_padded = state[0].ndim > axis + 1  # with lanes, the slots are a power of two

    def step(t: Value, before: _State) -> _State:
        def partner(at: Point) -> tuple[Point, Value]:
            slot = at[axis]
            other = slot ^ masks[t]
            # Padding would be the greatest and would never move, so a slot without a partner may meet itself.
            place = Value(other.node % slots) if is_padded else clamped(where(other < Value(slots), other, slot), slots)
            return (*at[:axis], place, *at[axis + 1 :]), slot < other

        return _exchange(op, before, partner)

    result: _State = iterate(step, state, Value(layers), name=f"{op.name}_columns")
    return result


def _layers(op: Definition, slots: Expr) -> Expr:
    """How many layers sort `slots` keys."""
    if (known := expected(slots)) is not None:
        phases = max(known - 1, 0).bit_length()
        op.require(index.less_equal(slots, 1 << phases), f"a row has more than {1 << phases} elements")
        return Const(phases * (phases + 1) // 2)
    # The bit length of `slots - 1` is a float's exponent. The narrow type tells the analyses that the result is small.
    odd = cast(Value(2 * index.maximum(slots, 1) - 1), FLOAT64)
    bits = (Value(operators.bitcast(odd.node, INT64)) >> 52) - 1023
    return cast(cast(bits * (bits + 1) >> 1, "uint16"), INT64).node


def _merge_columns(op: Definition, state: _State, slots: int, width: int) -> _State:
    """Merges each pair of sorted runs that are `width` columns long."""

    def mirrored(at: Point) -> tuple[Point, Value]:
        within = at[-1] % (2 * width)
        return (*at[:-2], slots - 1 - at[-2], at[-1] + (2 * width - 1) - 2 * within), within < width

    def across(distance: int, at: Point) -> tuple[Point, Value]:
        side = at[-1] // distance % 2
        return (*at[:-1], at[-1] + distance - 2 * distance * side), side < 1

    def down(t: Value, at: Point) -> tuple[Point, Value]:
        distance = slots // 2 >> t
        return (*at[:-2], Value((at[-2] ^ distance).node % slots), at[-1]), at[-2] & distance == 0

    state = _exchange(op, state, mirrored, "mirrored")
    for level in reversed(range(width.bit_length() - 1)):
        state = _exchange(op, state, partial(across, 1 << level), "across")
    layers, name = slots.bit_length() - 1, f"{op.name}_merged"
    result: _State = iterate(lambda t, before: _exchange(op, before, partial(down, t)), state, layers, name=name)
    return result


def _exchange(
    op: Definition, state: _State, partner: Callable[[Point], tuple[Point, Value]], part: str = "layer"
) -> _State:
    """One layer. `partner` gives the place that a place is compared with, and whether the latter comes first."""

    def element(*at: Value) -> Keys:
        place, is_first = partner(at)
        ours, theirs = [x[at] for x in state], [x[place] for x in state]
        if len(state) == 1:
            return (where(is_first, minimum(ours[0], theirs[0]), maximum(ours[0], theirs[0])),)
        is_less = (ours[0] < theirs[0]) | ((ours[0] == theirs[0]) & (ours[1] < theirs[1]))
        return tuple(where(is_less == is_first, *pair) for pair in zip(ours, theirs, strict=True))

    return op.stages(state[0].buffer.shape, element, part)
