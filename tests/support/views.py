"""Small programs for the tests of the views."""

import cinnpy as cn


def blur(target="cpu", name="bx"):
    h, w = cn.Var("h"), cn.Var("w")
    X = cn.placeholder((h + 2, w + 2), name="X")
    bx = cn.compute((h + 2, w), lambda i, j: (X[i, j] + X[i, j + 1] + X[i, j + 2]) / 3, name=name)
    by = cn.compute((h, w), lambda i, j: (bx[i, j] + bx[i + 1, j] + bx[i + 2, j]) / 3, name="by")
    return cn.Schedule(cn.lower("blur", [X, by], target))


def mapped(shape, fn, target="cpu", source=None):
    """Y = fn(X, indices)."""
    X = cn.placeholder(source or shape, name="X")
    point = (lambda i: fn(X, i)) if len(shape) == 1 else (lambda i, j: fn(X, i, j))
    return cn.Schedule(cn.lower("mapped", [X, cn.compute(shape, point, name="Y")], target))
