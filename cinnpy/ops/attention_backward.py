"""Attention's backward pass. It computes the scores again, a block of keys at a time, and so never stores them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from cinnpy.ir.expr import Expr, index
from cinnpy.ir.expr.walk import loads
from cinnpy.language.cycles import iterate
from cinnpy.language.functions import exp
from cinnpy.language.reductions import reduce_axis, reduce_sum
from cinnpy.language.tensor import Pullback, Tensor
from cinnpy.language.value import Value, cast, where
from cinnpy.ops.attention_forward import Attention, Point, Span
from cinnpy.ops.shapes import flat_index

_Gradients = tuple[Tensor, Tensor, Tensor]  # of the queries, the keys and the values, for each head of the queries


class AttentionBackward(Attention):
    def pullback(self, result: Tensor, log_sum: Tensor) -> Pullback:
        """A mask or a scale that is learned needs the gradient of each score, so it is left to the general rules."""
        fixed = [x.buffer for x in (*loads([self._scale.node]), self._mask) if x is not None]

        def define(gradient: Tensor) -> list[tuple[Tensor, Callable[..., Value]]]:
            places: list[Callable[..., Value]] = [
                self._query_at,
                *[partial(self._shared_at, x) for x in (self._key, self._value)],
            ]
            return list(zip(self.gradients(gradient, result, log_sum), places, strict=True))

        return Pullback(tuple(fixed), define)

    def _shared_at(self, of: Tensor, *at: Value) -> Any:
        return of[*self._head(of, at), *at[-2:]]

    def gradients(self, gradient: Tensor, result: Tensor, log_sum: Tensor) -> _Gradients:
        e = reduce_axis(Value(self._result[-1]), "e")
        # For each query, the mean of its weights' gradients under those weights.
        mean = self.stage(
            self._rows, lambda *row: reduce_sum(gradient[*row, e] * result[*row, e], e, dtype=self._work), "grad_mean"
        )
        of_tile = partial(self._of_tile, gradient, mean, log_sum)
        all_keys, all_queries = Span(self._keys), Span(self._rows[-1])
        if self._is_small:
            return of_tile(all_keys, all_queries)
        (across, key_blocks), (down, query_blocks) = self._blocks(self._keys), self._blocks(self._rows[-1])

        def zeros(length: Expr | int, width: Expr) -> Tensor:
            return self.stage(
                (*self._rows[:-1], index.of(length), width), lambda *at: cast(0, self._work), "first_grad"
            )

        def added(old: Tensor, new: Tensor, is_seen: Callable[[Value], Any]) -> Tensor:
            # A condition on indices alone, so that a tile in which no query sees a key is skipped.
            return self.stage(
                old.buffer.shape, lambda *at: where(is_seen(at[-2]), old[at] + new[at], old[at]), "grad_sum"
            )

        def key_step(t: Value, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            queries, *others = of_tile(Span(self._keys, t, across), all_queries)
            return added(state[0], queries, lambda i: t * across <= i if self._is_causal else True), *others[
                : len(state) - 1
            ]

        def query_step(t: Value, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            _, *new = of_tile(all_keys, Span(self._rows[-1], t, down))
            return tuple(added(*pair, lambda j: j < (t + 1) * down) for pair in zip(state, new, strict=True))

        first, widths = zeros(self._rows[-1], self._depth), (self._depth, self._result[-1])
        if self._is_causal:
            # Half of the tiles can be skipped only along an axis that is not summed, so each side has its own loop.
            (queries,) = iterate(key_step, (first,), key_blocks, name="attention_query_grads")
            start = tuple(zeros(self._keys, width) for width in widths)
            keys, values = iterate(query_step, start, query_blocks, name="attention_key_grads")
            return queries, keys, values
        start = (first, *[zeros(across, width) for width in widths])
        sums, *parts = iterate(key_step, start, key_blocks, history=True, name="attention_grads")
        keys, values = (
            self.stage((*self._rows[:-1], self._keys, width), partial(_from_blocks, x, across), f"{name}_grad")
            for x, width, name in zip(parts, widths, ("key", "value"), strict=True)
        )
        return self.stage(first.buffer.shape, lambda *at: sums[key_blocks - 1, *at], "query_grad"), keys, values

    def _of_tile(self, gradient: Tensor, mean: Tensor, log_sum: Tensor, keys: Span, queries: Span) -> _Gradients:
        scores, work, dtype, batch = self._scores(keys, queries), self._work, self._value.dtype, self._rows[:-1]
        extents = {"i": queries.extent, "j": keys.extent, "e": self._result[-1]}
        shape, (i, j, e) = scores.buffer.shape, (reduce_axis(Value(x), name) for name, x in extents.items())

        def for_key(of: Tensor, at: Point, key: Value, feature: Value) -> Value:
            return keys.or_else(key, of[*self._head(of, at), keys.position(key), feature], 0)

        def for_query(of: Callable[..., Value], at: Point, query: Value, *feature: Value) -> Value:
            return queries.or_else(query, of(*at[:-2], queries.position(query), *feature), 0)

        def dropped(value: Value, at: Point) -> Value:
            position = flat_index((*at[:-2], queries.position(at[-2]), keys.position(at[-1])), self._pairs)
            return self._drop(value, position) if self._drop else value

        def slope(*at: Value) -> Any:
            return cast(weights[at] * (dropped(spread[at], at) - for_query(mean_at, at, at[-2])) * self._scale, dtype)

        def summed(extent: Expr, width: Expr, term: Callable[[Point], Value], over: Value, part: str) -> Tensor:
            return self.stage((*batch, extent, width), lambda *at: reduce_sum(term(at), over, dtype=work), part)

        gradient_at, mean_at, log_sum_at = (lambda *at, x=x: x[at] for x in (gradient, mean, log_sum))
        kept = weights = self.stage(shape, lambda *at: exp(scores[at] - for_query(log_sum_at, at, at[-2])), "weights")
        if self._drop or kept.dtype != dtype:
            kept = self.stage(shape, lambda *at: cast(dropped(weights[at], at), dtype), "kept")
        spread = summed(
            queries.extent,
            keys.extent,
            lambda at: for_query(gradient_at, at, at[-2], e) * for_key(self._value, at, at[-1], e),
            e,
            "weights_grad",
        )
        slopes = self.stage(shape, slope, "scores_grad")
        return (
            summed(
                queries.extent,
                self._depth,
                lambda at: slopes[*at[:-1], j] * for_key(self._key, at, j, at[-1]),
                j,
                "query_grad",
            ),
            summed(
                keys.extent,
                self._depth,
                lambda at: slopes[*at[:-2], i, at[-2]] * for_query(self._query_at, at, i, at[-1]),
                i,
                "key_grad",
            ),
            summed(
                keys.extent,
                self._result[-1],
                lambda at: kept[*at[:-2], i, at[-2]] * for_query(gradient_at, at, i, at[-1]),
                i,
                "value_grad",
            ),
        )


def _from_blocks(history: Tensor, size: int, *at: Value) -> Any:
    return history[at[-2] // size, *at[:-2], at[-2] % size, at[-1]]
