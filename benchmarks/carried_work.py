"""Loops that carry state, as a user would define them. Each is a function of tensors, for `cn.jit`."""

import cinnpy as cn
from cinnpy import ops


def attention(query, key, value, causal=False):
    return ops.attention(query, key, value, is_causal=causal)


def _smoothed(x, alpha, axis, backwards):
    """One pass of a first-order low-pass filter over an image. It starts from the pixel at the edge."""
    first, step = (x.shape[axis] - 1, 1) if backwards else (0, -1)

    def pixel(y, i, j):
        before = y[i + step, j] if axis == 0 else y[i, j + step]
        return cn.where((i, j)[axis] == first, x[i, j], (1 - alpha) * before + alpha * x[i, j])

    name = [["down", "up"], ["right", "left"]][axis][backwards]
    return cn.recurrence(x.shape, x.dtype, pixel, reverse=axis if backwards else (), name=name)


def iir_blur(image, alpha=0.25):
    for axis in (0, 1):
        for backwards in (False, True):
            image = _smoothed(image, alpha, axis, backwards)
    return image


def selective_scan(x, delta, A, B, C):
    """Mamba's scan. `x` and `delta` are (batch, length, channels), `A` is (channels, states), `B` and `C` are
    (batch, length, states)."""
    states = A.shape[1]

    def state(h, b, t, d, n):
        before = cn.where(t > 0, h[b, t - 1, d, n], 0.0)
        return cn.exp(delta[b, t, d] * A[d, n]) * before + delta[b, t, d] * x[b, t, d] * B[b, t, n]

    h, n = cn.recurrence((*x.shape, states), x.dtype, state, name="h"), cn.reduce_axis(states, name="n")
    return cn.compute(x.shape, lambda b, t, d: cn.reduce_sum(h[b, t, d, n] * C[b, t, n], n), name="y")


def _cheapest_edit(i, j, above, left, diagonal, differ):
    inside = cn.minimum(cn.minimum(above, left) + 1, diagonal + cn.cast(differ, "int32"))
    return cn.where((i > 0) & (j > 0), inside, cn.cast(i + j, "int32"))


def edit_distance(a, b):
    """Levenshtein's distance between two strings."""
    (m,), (n,) = a.shape, b.shape

    def cell(D, i, j):
        return _cheapest_edit(i, j, D[i - 1, j], D[i, j - 1], D[i - 1, j - 1], a[i - 1] != b[j - 1])

    D = cn.recurrence((m + 1, n + 1), "int32", cell, name="D")
    return cn.compute((), lambda: D[m, n], name="distance")


def edit_distances(a, b):
    """The distance between each row of `a` and the same row of `b`."""
    (pairs, m), (_, n) = a.shape, b.shape

    def cell(D, p, i, j):
        return _cheapest_edit(i, j, D[p, i - 1, j], D[p, i, j - 1], D[p, i - 1, j - 1], a[p, i - 1] != b[p, j - 1])

    D = cn.recurrence((pairs, m + 1, n + 1), "int32", cell, name="D")
    return cn.compute((pairs,), lambda p: D[p, m, n], name="distance")


def jacobi(grid, steps=100):
    """Each step replaces an inner point by the mean of its four neighbours. The border stays."""
    m, n = grid.shape

    def step(t, u):
        def point(i, j):
            inside = (i > 0) & (i < m - 1) & (j > 0) & (j < n - 1)
            return cn.where(inside, 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]), u[i, j])

        return cn.compute((m, n), point)

    return cn.iterate(step, grid, steps, name="u")


def heat(grid, steps=100):
    """Explicit steps of the heat equation in three dimensions. The border stays."""
    depth, m, n = grid.shape

    def step(t, u):
        def point(k, i, j):
            inside = (k > 0) & (k < depth - 1) & (i > 0) & (i < m - 1) & (j > 0) & (j < n - 1)
            around = u[k - 1, i, j] + u[k + 1, i, j] + u[k, i - 1, j] + u[k, i + 1, j] + u[k, i, j - 1] + u[k, i, j + 1]
            return cn.where(inside, 0.25 * u[k, i, j] + 0.125 * around, u[k, i, j])

        return cn.compute(grid.shape, point)

    return cn.iterate(step, grid, steps, name="u")


def lstm(x, h0, c0, input_weights, hidden_weights, bias):
    """The hidden state after each step of `x`, which is (steps, batch, features). The weights are as PyTorch's."""
    inputs = x @ input_weights.T + bias

    def step(t, state):
        h, c = state
        gates = cn.compute(inputs.shape[1:], lambda b, k: inputs[t, b, k]) + h @ hidden_weights.T
        keep, forget, new, show = ops.split(gates, 4, axis=1)
        c = cn.sigmoid(forget) * c + cn.sigmoid(keep) * cn.tanh(new)
        return cn.sigmoid(show) * cn.tanh(c), c

    return cn.iterate(step, (h0, c0), x.shape[0], history=True, name="lstm")[0]


def solve_lower(L, B):
    """`X` such that `L @ X == B`, by forward substitution."""

    def element(X, i, j):
        r = cn.reduce_axis(i, name="r")
        return (B[i, j] - cn.reduce_sum(L[i, r] * X[r, j], r)) / L[i, i]

    return cn.recurrence(B.shape, B.dtype, element, name="X")


def topk(x, k):
    return tuple(ops.topk(x, k))


def sort(x):
    return ops.sort(x)


def argsort(x):
    return ops.argsort(x)


def variance(x):
    return ops.var(x, axis=-1)


def layer_norm(x):
    return ops.layer_norm(x, x.shape[-1:])
