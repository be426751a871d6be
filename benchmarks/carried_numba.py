"""The work of `carried_work.py` in Numba: under each name, a serial and a parallel version."""

import numba
import numpy as np
from numba import prange

_STRIP, _TILE = 256, 512
_njit = numba.njit(fastmath=True, error_model="numpy")
_parallel = numba.njit(fastmath=True, error_model="numpy", parallel=True)


def _both(function):
    return {"Numba": _njit(function), "Numba, prange": _parallel(function)}


@_njit
def _blend(out, before, pixels, alpha):
    for j in range(len(out)):
        out[j] = (np.float32(1) - alpha) * before[j] + alpha * pixels[j]


@_both
def iir_blur(image):
    (m, n), alpha, out = image.shape, np.float32(0.25), np.empty_like(image)
    for strip in prange((n + _STRIP - 1) // _STRIP):  # whole rows of a strip at a time, so that they are vectorized
        low, high = strip * _STRIP, min((strip + 1) * _STRIP, n)
        out[0, low:high] = image[0, low:high]
        for i in range(1, m):
            _blend(out[i, low:high], out[i - 1, low:high], image[i, low:high], alpha)
        for i in range(m - 2, -1, -1):
            row, below = out[i, low:high], out[i + 1, low:high]
            for j in range(high - low):
                row[j] = (np.float32(1) - alpha) * below[j] + alpha * row[j]
    for i in prange(m):
        last = out[i, 0]
        for j in range(1, n):
            last = out[i, j] = (np.float32(1) - alpha) * last + alpha * out[i, j]
        for j in range(n - 2, -1, -1):
            last = out[i, j] = (np.float32(1) - alpha) * last + alpha * out[i, j]
    return out


@_both
def selective_scan(x, delta, A, B, C):
    (batch, length, channels), states, y = x.shape, A.shape[1], np.empty_like(x)
    groups = (channels + 15) // 16  # a cache line of channels
    for task in prange(batch * groups):
        b, low = task // groups, task % groups * 16
        h = np.zeros((16, states), x.dtype)
        for t in range(length):
            for d in range(low, min(low + 16, channels)):
                step, total = delta[b, t, d], np.float32(0)
                push = step * x[b, t, d]
                for n in range(states):
                    h[d - low, n] = np.exp(step * A[d, n]) * h[d - low, n] + push * B[b, t, n]
                    total += h[d - low, n] * C[b, t, n]
                y[b, t, d] = total
    return y


@_njit
def _edit_tile(a, b, row, column, corner):
    """Takes the distances above and left of a tile, and leaves those of its last row and column in their place."""
    for i in range(len(a)):
        diagonal, left, letter = corner, column[i], a[i]
        corner = left
        for j in range(len(b)):
            above = row[j]
            left = min(min(above + 1, diagonal + (letter != b[j])), left + 1)
            row[j], diagonal = left, above
        column[i] = left


@_njit
def _edit_distance(a, b):
    row = np.arange(1, len(b) + 1, dtype=np.int32)
    _edit_tile(a, b, row, np.arange(1, len(a) + 1, dtype=np.int32), 0)
    return row[-1]


@_parallel
def _edit_wavefront(a, b):
    down, across = (len(a) + _TILE - 1) // _TILE, (len(b) + _TILE - 1) // _TILE
    row, column = np.arange(1, len(b) + 1).astype(np.int32), np.arange(1, len(a) + 1).astype(np.int32)
    corners = np.arange(down) * _TILE
    for wave in range(down + across - 1):
        for p in prange(max(0, wave - across + 1), min(down, wave + 1)):
            i, j = np.int64(p) * _TILE, (wave - np.int64(p)) * _TILE
            above = row[j : j + _TILE]
            corner, corners[p] = corners[p], above[-1]
            _edit_tile(a[i : i + _TILE], b[j : j + _TILE], above, column[i : i + _TILE], corner)
    return row[-1]


edit_distance = {"Numba": _edit_distance, "Numba, prange": _edit_wavefront}


@_both
def edit_distances(a, b):
    distances = np.empty(len(a), np.int32)
    for p in prange(len(a)):
        distances[p] = _edit_distance(a[p], b[p])
    return distances


@_both
def jacobi(grid, steps):
    (m, n), u, v = grid.shape, grid.copy(), grid.copy()
    for _ in range(steps):
        for i in prange(m - 2):
            above, row, below, out = u[i], u[i + 1], u[i + 2], v[i + 1]
            for j in range(n - 2):
                out[j + 1] = np.float32(0.25) * (above[j + 1] + below[j + 1] + row[j] + row[j + 2])
        u, v = v, u
    return u


@_both
def heat(grid, steps):
    (depth, m, n), u, v = grid.shape, grid.copy(), grid.copy()
    for _ in range(steps):
        for k in prange(depth - 2):
            for i in range(m - 2):
                front, back, above, below = u[k, i + 1], u[k + 2, i + 1], u[k + 1, i], u[k + 1, i + 2]
                row, out = u[k + 1, i + 1], v[k + 1, i + 1]
                for j in range(n - 2):
                    around = front[j + 1] + back[j + 1] + above[j + 1] + below[j + 1] + row[j] + row[j + 2]
                    out[j + 1] = np.float32(0.25) * row[j + 1] + np.float32(0.125) * around
        u, v = v, u
    return u
