"""Reducers, recurrences and iterates that several tests use, each with its result in NumPy."""

import numpy as np

import cinnpy as cn
from support.checks import matrices, schedule

m, n, count = cn.Var("m"), cn.Var("n"), cn.Var("count")
X = cn.placeholder((m, n), name="X")
INTEGERS = cn.placeholder((m, n), "int32", name="X")
TABLES = matrices((5, 9), (1, 1), (0, 3), (3, 0), (9, 4), (6, 21))
INTEGER_TABLES = [(x.astype(np.int32),) for (x,) in TABLES]


def merge(a, b):
    """Welford's count, mean and sum of squared deviations."""
    total, d = a[0] + b[0], b[1] - a[1]
    share = cn.where(total == 0, 0.0, b[0] / total)
    return total, a[1] + d * share, a[2] + b[2] + d * d * a[0] * share


moments = cn.reducer(merge, (0.0, 0.0, 0.0))
compose = cn.reducer(lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]), (1, 0), commutative=False, name="compose")


def composed(x):
    """Along each row, the running composition of the maps v -> (x | 1) v + x. Odd factors never wrap round to 0."""
    scale, shift = np.cumprod(x | 1, 1, dtype=x.dtype), x.copy()
    for j in range(1, x.shape[1]):
        shift[:, j] += shift[:, j - 1] * (x[:, j] | 1)
    return scale, shift


def iir(name="Y"):
    """A filter of the second order, down the columns."""

    def element(Y, t, j):
        return X[t, j] + cn.where(t > 0, 2 * Y[t - 1, j], 0.0) - cn.where(t > 1, Y[t - 2, j], 0.0)

    return cn.recurrence((m, n), "float32", element, name=name)


def filtered(x):
    return x.cumsum(0).cumsum(0)


def best_path():
    """Each element needs the one above it and the one to its left."""

    def element(D, i, j):
        return X[i, j] + cn.maximum(cn.where(i > 0, D[i - 1, j], 0.0), cn.where(j > 0, D[i, j - 1], 0.0))

    return cn.recurrence((m, n), "float32", element, name="D")


def path_sums(x):
    d = np.zeros((x.shape[0] + 1, x.shape[1] + 1), x.dtype)
    for i, j in np.ndindex(x.shape):
        d[i + 1, j + 1] = x[i, j] + max(d[i, j + 1], d[i + 1, j])
    return d[1:, 1:]


def jacobi(steps=count, history=False):
    def step(t, u):
        def element(i, j):
            sides = cn.where(j > 0, u[i, j - 1], 0.0) - cn.where(j < n - 1, u[i, j + 1], 0.0)
            return sides + cn.where(i > 0, u[i - 1, j], 0.0) + u[cn.minimum(i + 1, m - 1), j] + t

        return cn.compute((m, n), element)

    return cn.iterate(step, X, steps, history, name="U")


def relaxed(x, steps):
    for t in range(steps):
        p = np.pad(x, 1)
        x = p[1:-1, :-2] - p[1:-1, 2:] + p[:-2, 1:-1] + np.concatenate([x[1:], x[-1:]]) + t
    return x


GRIDS = [(x, steps) for (x,), steps in zip(TABLES * 2, (5, 2, 1, 2, 0, 6, 1, 0), strict=False)]


def carrying():
    """A schedule with no steps yet, of one of each thing that carries state."""
    odd = cn.compute((m, n), lambda i, j: X[i, j].astype("int32") | 1, name="odd")
    _, shifts = cn.scan(compose, (odd, X.astype("int32")), 1, reverse=True, name="S")
    r = cn.reduce_axis(n, name="r")
    counts, _, _ = cn.compute((m,), lambda i: moments((1.0, X[i, r], 0.0), r), name="W")
    return schedule(X, count, best_path(), jacobi(), shifts, counts)


def carrying_schedule():
    s = carrying()
    i, j = s.skew(*s.get_loops("D"), 1)
    s.reorder([j, i])
    s.vectorize(i, 4)
    s.compute_inline("U_before")
    s.tile(*s.skew(*s.get_loops("U_steps")[:2], factor=2), 2, 4)
    s.rfactor(s.split(s.get_loops("S")[1], [-1, 4])[0])
    s.rfactor(s.split(s.get_loops("W")[1], [-1, 4])[1])
    s.cache_write("W", "local")
    return s


def carried(x, steps):
    shifts = composed(x.astype(np.int32)[:, ::-1])[1][:, ::-1]
    return path_sums(x), relaxed(x, steps), shifts, np.full(len(x), x.shape[1])


def jacobi_on_the_gpu(inline=True):
    s = schedule(X, count, jacobi(), target="cuda")
    if inline:
        s.compute_inline("U_before")
    for block in s.get_all_blocks():
        i, j = s.get_loops(block)[-2:]
        s.bind(i, "blockIdx.x")
        s.bind(s.split(j, [-1, 8])[1], "threadIdx.x")
    return s
