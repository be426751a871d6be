"""Sorting, and selecting the greatest elements."""

from __future__ import annotations

import math
from collections.abc import Callable

from cinnpy.ir.expr import ONE, ZERO, Expr, index
from cinnpy.ir.expr.dtypes import FLOAT64, INT64
from cinnpy.ir.expr.operators import all_of
from cinnpy.language.cycles import recurrence
from cinnpy.language.reductions import reduce_axis, reduce_min
from cinnpy.language.stages import checked_axis
from cinnpy.language.tensor import Equivalent, Tensor
from cinnpy.language.traced_call import expected
from cinnpy.language.value import Value, cast, where
from cinnpy.ops.layout import reshape
from cinnpy.ops.shapes import Definition, clamped
from cinnpy.ops.sort_keys import key_of, packed, position_in, reversible_key, room_for_zeros, value_of
from cinnpy.ops.sort_network import LANES, Keys, Point, sorted_keys

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")
_PACKED_POSITIONS = (1 << 32) - 1  # one fewer than fit, so that no packed key is the greatest int64
_GREATEST = INT64.limits[1]
_TYPICAL_LENGTH = 4096  # topk is arranged for this length where it knows none

_Lookup = Callable[[Point, Value], Value]  # takes a row and a position in it


def sort(a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    """The elements in ascending order along `axis`, with NaN last. It is always stable, whatever `kind` is."""
    return _numpy_ordering("sort", a, axis, kind, stable).values()


def argsort(a: Tensor, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
    """The int64 positions that `sort` takes its elements from. Equal elements keep their order."""
    return _numpy_ordering("argsort", a, axis, kind, stable).first()[1]


def topk(
    input: Tensor, k: int | Value, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` greatest elements along `dim`, or the least, and their int64 positions. NaN is the greatest.

    They always come in order, and of equal elements the earlier comes first.
    """
    ordering = Ordering("topk", input, dim, descending=bool(largest))
    return ordering.first(ordering.size(k, "k"))


def _numpy_ordering(name: str, a: Tensor, axis: int | None, kind: object, stable: object) -> Ordering:
    op = Definition(name, a)
    if kind not in _KINDS:
        raise op.error(f"kind must be one of {', '.join(map(repr, _KINDS))}, not {kind!r}")
    if kind is not None and stable is not None:
        raise op.error("give kind or stable, not both")
    return Ordering(name, reshape(a, -1), 0) if axis is None else Ordering(name, a, axis)


class Ordering(Definition):
    """The rows of a tensor along `axis`, in order. A tensor with no axes is one row of one element."""

    def __init__(self, name: str, tensor: Tensor, axis: int, descending: bool = False) -> None:
        super().__init__(name, tensor)
        self._tensor, self._descending = tensor, descending
        shape = tensor.buffer.shape or (ONE,)
        self._axis = axis = checked_axis(axis, len(shape))
        self._rows, self._length = (*shape[:axis], *shape[axis + 1 :]), shape[axis]

    def values(self) -> Tensor:
        """The sorted elements, which is less work than finding their positions."""
        dtype = work = self._tensor.buffer.dtype
        if dtype.is_float:
            known = expected(self._length)
            work = FLOAT64 if known is None or known > room_for_zeros(dtype) else dtype
            self._limit(room_for_zeros(work))

        def keys(row: Point, position: Value) -> Keys:
            rank = Value(self._length - 1) - position if self._descending else position
            return (self._directed(reversible_key(cast(self._element(row, position), work), rank)),)

        found = sorted_keys(self, self._rows, self._length, keys)
        result = self._result(self._length, lambda *at: cast(value_of(self._directed(found(*at)[0]), work), dtype))
        # The keys are integers, so a gradient has to take the elements by their positions.
        axis = self._axis - len(self._rows) - 1
        result.derivatives[result.buffer] = Equivalent(
            self._tensor.buffer,
            lambda x: Ordering(self.name, x, axis, self._descending).first()[0] if self._tensor.ndim else x,
        )
        return result

    def first(self, count: Expr | None = None) -> tuple[Tensor, Tensor]:
        """The first `count` sorted elements, or all of them, and their positions."""
        if count is None:
            count, lookup = self._length, self._sorted_positions()
        else:
            inside = all_of([index.non_negative(count), index.less_equal(count, self._length)])
            self.require(inside, f"k is {count}, but must be from 0 to the length of a row, {self._length}")
            lookup = self._selected_positions(count) if self._is_few(count) else self._sorted_positions()
        positions = self._result(count, lookup, "indices")

        def element(row: Point, rank: Value) -> Value:
            return self._element(row, clamped(positions[self._point(row, rank)], self._length))

        return self._result(count, element, "values"), positions

    def _sorted_positions(self) -> _Lookup:
        if self._tensor.buffer.dtype.bits == 64:
            pairs = sorted_keys(self, self._rows, self._length, lambda row, at: (self._key(row, at), at))
            return lambda row, rank: pairs(row, rank)[1]
        self._limit(_PACKED_POSITIONS)
        found = sorted_keys(self, self._rows, self._length, lambda row, at: (packed(self._key(row, at), at),))
        return lambda row, rank: position_in(found(row, rank)[0])

    def _is_few(self, count: Expr) -> bool:
        """Whether selecting takes fewer comparisons than sorting. It needs each key and position in one integer."""
        k, length = expected(count), expected(self._length) or _TYPICAL_LENGTH
        is_narrow = self._tensor.buffer.dtype.bits < 64
        return (
            is_narrow
            and k is not None
            and 0 < 4 * k * math.isqrt(max(k, 0) * length) <= length * length.bit_length() ** 2
        )

    def _selected_positions(self, count: Expr) -> _Lookup:
        """Each of the first k elements is in one of the k groups whose own first elements come first.

        Group `g` holds every `groups`-th element from `g`, so that a vector takes one element of adjacent groups.
        """
        self._limit(_PACKED_POSITIONS)
        length = self._length

        def key(row: Point, at: Value) -> Value:
            return where(Value(index.less(at.node, length)), packed(self._key(row, at), at), _GREATEST)

        # This size makes the groups about as many as the elements of the chosen ones, which makes their sum least.
        ratio = (expected(length) or _TYPICAL_LENGTH) // (expected(count) or 1)
        size = 1 << max(ratio.bit_length() - 1, 0) // 2
        if size == 1:
            keys = self.stage((*self._rows, length), lambda *at: key(at[:-1], at[-1]), "keys")
        else:
            groups = Value(index.ceildiv(index.maximum(index.ceildiv(length, size), count), LANES) * LANES)
            member = reduce_axis(size, "member")
            leaders = self.stage(
                (*self._rows, groups.node),
                lambda *at: reduce_min(key(at[:-1], Value(member.node * groups.node + at[-1].node)), member),
                "groups",
            )
            best = self._least(leaders, count, "best_groups")
            chosen = self.stage(best.buffer.shape, lambda *at: position_in(best[at]) % groups, "chosen")

            def candidate(*at: Value) -> Value:
                group = clamped(chosen[*at[:-1], at[-1] // size], groups.node)
                return key(at[:-1], Value(at[-1].node % size * groups.node + group.node))

            keys = self.stage((*self._rows, count * size), candidate, "candidates")
        found = self._least(keys, count, "best")
        return lambda row, rank: position_in(found[*row, rank])

    def _least(self, keys: Tensor, count: Expr, part: str) -> Tensor:
        """The `count` least of each row's distinct keys. Each is the least that is above the one before."""
        j = reduce_axis(keys.shape[-1], "j")

        def element(found: Tensor, *at: Value) -> Value:
            # The shift makes the next key the least, and wraps those found so far round to the greatest.
            shift = where(at[-1] > 0, _GREATEST - found[*at[:-1], at[-1] - 1], 0)
            least: Value = reduce_min(keys[*at[:-1], j] + shift, j) - shift
            return least

        return recurrence([*map(Value, (*self._rows, count))], INT64, element, name=f"{self.name}_{part}")

    def _limit(self, longest: int) -> None:
        if longest < index.SIZE_LIMIT:
            self.require(index.less_equal(self._length, longest), f"a row has more than {longest} elements")

    def _point(self, row: Point, position: Value) -> Point:
        return (*row[: self._axis], position, *row[self._axis :]) if self._tensor.ndim else ()

    def _element(self, row: Point, position: Value) -> Value:
        element: Value = self._tensor[self._point(row, position)]
        return element

    def _key(self, row: Point, position: Value) -> Value:
        return self._directed(key_of(self._element(row, position)))

    def _directed(self, key: Value) -> Value:
        return ~key if self._descending else key

    def _result(self, count: Expr, lookup: _Lookup, part: str = "") -> Tensor:
        axis, rows = self._axis, self._rows
        if not self._tensor.ndim:
            return self.stage((), lambda: lookup((), Value(ZERO)), part)
        shape = (*rows[:axis], count, *rows[axis:])
        return self.stage(shape, lambda *at: lookup((*at[:axis], *at[axis + 1 :]), at[axis]), part)
