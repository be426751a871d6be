"""Calls of each NumPy function that `jit(numpy=True)` supports, and arguments for them of drawn shapes and types."""

import random

import numpy as np

from cinnpy.numpy.ufuncs import ELEMENTWISE
from fuzzing.numpy_programs import options

PARAMETERS = "a, b, c, q, v, w, m, k, s, n"
TYPES = ["float64", "float32", "float16", "int64", "int32", "int8", "uint8", "uint64", "bool"]

# a, b and the mask m are matrices, v and w are rows of them, c has three axes, q is square, and k indexes a row.
_CALLS = """
np.zeros(a.shape) + a; np.ones((2, n), a.dtype); np.empty(3).shape; np.empty_like(a).dtype == a.dtype; np.zeros_like(c)
np.ones_like(a, float); np.full((2, 3), s); np.full(a.shape, v); np.full_like(a, 1, shape=(4,)); np.array([v, w])
np.array([[s, 1], [v[0], 2]]); np.array(a, np.float32, ndmin=3); np.asarray(a, float); np.asanyarray(v); np.copy(a)
np.ascontiguousarray(a.T); np.astype(a, bool); a.astype("float32"); (k * 99.5).astype(np.uint8)
(k * 1.5).astype(np.uint64); np.arange(n); np.arange(1, n + 5, 2, dtype=float); np.arange(0, s, 0.3)
np.linspace(0, s, 7); np.linspace(s, 4, n, False, True); np.linspace(-3, s, 5, dtype=int); np.tri(n, 4, -1)
np.eye(n, 5, 1); np.identity(n); np.tril(a, 1); np.triu(c); np.triu(v, 1); np.indices((2, n))
np.fromfunction(lambda i, j: i * s + j, (n, 2)); np.meshgrid(v, k); np.meshgrid(v, k, w, indexing="ij", sparse=True)
np.where(m, a, 0); np.where(a, 1.5, b); np.where(m, a, v); np.select([m, a > 1], [a, b], 1); np.clip(a, 0, 2)
np.clip(a, None, v); a.clip(0.5, s); np.clip(a, min=1); np.clip(a, -1000, 1000); np.round(a, 1); np.around(a)
a.round(-1); np.nan_to_num(a); np.nan_to_num(a, nan=2, posinf=3); np.isclose(a, b, atol=1)
np.allclose(a, a, equal_nan=True); np.array_equal(a, b); np.shape(a); np.ndim(c); np.size(c, 1); np.isscalar(s)
np.iscomplexobj(a); np.real(a); np.fix(a); np.sinc(a); np.reciprocal(abs(a) + 1); np.zeros(2, np.result_type(a, s))
a.nbytes; a.itemsize; np.imag(a); np.logspace(0, s, 4); np.transpose(c, (1, 2, 0)); c.transpose(2, 0, 1); c.mT
np.matrix_transpose(c); np.swapaxes(c, 0, -1); c.swapaxes(1, 2); np.moveaxis(c, 0, -1); np.rollaxis(c, 2)
np.reshape(c, (-1, len(v))); a.reshape(-1, order="F"); np.ravel(c, "F"); c.flatten(); np.expand_dims(a, (0, 2))
np.squeeze(a[:1]); np.broadcast_to(v, a.shape); np.broadcast_arrays(v, a); np.flip(c); np.flip(c, (0, 2)); np.fliplr(a)
np.flipud(a); np.rot90(a, 3); np.diagonal(c, 1, 0, 2); np.diag(v, -1); np.diag(a)
np.lib.stride_tricks.sliding_window_view(a, (2, 2)); np.concatenate([a, b], 1); np.concatenate([a, v], None)
np.concatenate(c); np.stack([a, b], -1); np.hstack([v, 1, w]); np.vstack([a, v]); np.dstack([a, b]); np.append(v, s)
np.column_stack([v, w]); np.atleast_1d(s); np.atleast_2d(v, a); np.atleast_3d(v); np.atleast_3d(a); np.append(a, b, 0)
np.split(c, [1], 2); np.array_split(v, 3); np.hsplit(a, [1]); np.vsplit(a, [1]); np.dsplit(c, 1); np.roll(a, n)
np.roll(c, (1, -2), (0, 2)); np.roll(a, k[0], 1); np.tile(v, (2, 2)); np.tile(a, 2); np.repeat(a, 2); a.repeat(n, 0)
np.repeat(a[:2], [2, 1], 0); np.pad(a, 1); np.pad(a, ((1, 0), (0, n)), constant_values=1); np.pad(v, 3, "reflect")
np.pad(a, (1, 2), "wrap"); np.pad(a, 2, "symmetric"); np.pad(c, 1, mode="edge"); np.pad(v, 1, constant_values=s)
np.diff(a); np.diff(c, 2, 1); np.diff(v, prepend=v[0]); np.diff(a, axis=0, append=b); np.take(a, k); a.take(k, 1)
np.take(v, k * 9, mode="wrap"); np.take(v, k * 9, mode="clip"); np.take_along_axis(a, np.argsort(b, kind="stable"), 1)
np.sort(a); np.sort(c, 0); np.sort(a, None); np.argsort(a, 0, stable=True); np.delete(a, 1, 1)
np.unravel_index(a.argmax(), a.shape); np.r_[0, v, 1:3]; np.c_[v, w]; np.mgrid[:2, :3] * s
np.apply_along_axis(np.cumsum, 1, c); np.apply_along_axis(lambda x: x @ x, 0, a); np.nanargmax(v); np.nanargmin(a)
np.subtract.reduce(v); np.sum(c); np.sum(c, (0, 2), keepdims=True); a.sum(0, np.float64); np.sum(a, initial=2, where=m)
np.prod(a[:3], 0); np.max(c, 1); np.amax(a); np.min(a, 0, keepdims=True); np.amin(a, initial=0, where=m); np.ptp(a, 1)
np.any(a, 0); np.all(a); m.any(); np.argmax(a); np.argmin(c, 1); a.argmax(0, keepdims=True); np.count_nonzero(a, 1)
np.trace(a, 1); np.cumsum(a); np.cumsum(c, 1, float); np.cumprod(a[:3], 0); np.mean(c); np.mean(a, 0, np.float64)
a.mean(1, keepdims=True); np.mean(a, where=m); np.var(a); np.var(c, (0, 1), ddof=1); np.std(a, 0)
a.std(1, ddof=1, keepdims=True); np.nansum(a, 0); np.nanprod(a[:3], 0); np.nancumsum(a); np.nanmean(a, 1); np.nanvar(a)
np.nanstd(a, 0); np.nanmax(a, 0); np.nanmin(a); np.add.reduce(c); np.maximum.reduce([a, b]); np.logical_and.reduce(a, 1)
np.add.accumulate(a); np.minimum.accumulate(v); np.subtract.outer(v, a); np.multiply.outer(v, w)
np.add(a, b, dtype=float); np.divmod(a, 3); np.fmax.reduce(a); np.bitwise_xor.reduce(a, 1); np.bitwise_or.reduce(v)
np.logaddexp.reduce(a, 1); np.bitwise_xor.accumulate(v); a @ v; v @ q; a @ q; c @ q; v @ w; np.matmul(c, c.mT); a.T @ a
np.dot(c, q); np.dot(a, s); a.dot(v); np.inner(a, b); np.vdot(a, b); np.outer(v, a); np.vecdot(a, b); np.tensordot(c, a)
np.tensordot(c, q, ([2], [0])); np.kron(a[:2], v); np.einsum("ij,kj->ik", a, b); np.einsum("ii", q)
np.einsum("bij,jk,k->bi", c, q, v, optimize=True); np.einsum("ij->j", a); np.cross(a[:, :3], b[:, :3])
np.convolve(v, w[:2]); np.convolve(w[:3], v, "same"); np.correlate(v, w[:2], "full"); np.correlate(w[:2], v, "same")
np.linalg.matrix_power(q, 3); np.linalg.multi_dot([a, q, v]); np.linalg.norm(c)
np.linalg.norm(a, axis=1, keepdims=True); np.linalg.norm(v, 1); np.linalg.norm(a, np.inf); np.linalg.norm(v, 3)
np.quantile(a, 0.3); np.quantile(c, [0.1, 1], 1, keepdims=True); np.percentile(a, [25, 75], axis=0); np.median(a)
np.nanmedian(a, 0); np.nanpercentile(a, [10, 50], 1); np.nanquantile(v, 0.4, method="higher"); np.insert(v, 1, w[0])
np.insert(a, -1, 1, 1); np.insert(a, 0, b, 0); np.block([[a, b], [v, w]]); a.flat[2]; q[np.diag_indices_from(q)]
a[np.where(m)].sum(); np.nonzero(a)[1].sum(); len(np.flatnonzero(a)); q[k[k > 0]].sum(0); max(x for x in v[:3])
np.percentile(v, 40, method="nearest"); np.percentile(v, 10 * s, method="midpoint"); np.median(c, (0, 1))
np.average(a, 1, abs(v) + 1); np.average(a, weights=m + 1); np.cov(a); np.cov(v, w); np.cov(a, rowvar=False, ddof=0)
np.corrcoef(a); np.histogram(a); np.histogram(a, 4, (0, 3), weights=b); np.histogram(v, [-5, 0, 1, 5], density=True)
np.bincount(abs(k), minlength=len(v) + 1); np.bincount(abs(k), k * s, len(v) + 1); np.searchsorted(np.sort(v), a)
np.searchsorted(np.sort(v), s, "right"); np.digitize(a, [0, 1, 2.5]); np.digitize(a, [2, 1], True); np.polyval(v[:3], a)
np.interp(a, np.arange(len(v)), v); np.trapezoid(a, dx=s); np.trapezoid(v, w); np.gradient(a); np.gradient(v, s)
np.isin(a, v); np.isin(a, [1, 2], invert=True); a[k % 2, k]; a[:, k]; c[..., k, None]; c[k % 2, :, k]
a[np.ix_([0, 1], k)]; a[m].sum(); a[m].mean(); v[::-2]; a[1, -1]; a[m[:, 0]].sum(0)
a[:, [True] + [False] * (len(v) - 1)]; a + 1; 2.5 * a; a / 2; a // 2; a // (b * 0); a % (b * 0); a << (k[0] * 30)
a >> 70; a[:0].sum(0); a[:0] + 1; np.array(v[0]) * 2; a[:, :0] @ q[:0]; 7 % a; a**2; 2**a; a**0.5; a**-1.0; -a; abs(a)
~a; a & b; a << 1; a == 1; a < -1000; a >= s; a * v[0]; a - np.float32(1); v[0] * s; v[0] // n; sum(a); max(v)
min(v[0], v[1]); float(v[0]); int(k[0]); bool(v[0]); round(s); len(a); v.tolist(); v[:1].item(); any(v); 1 in v
sum(a[:0]); np.zeros((0, 2)).reshape(2, 0) + 1; np.convolve(v * v + 1, w[:3] * w[:3] + np.inf)
np.convolve(v, w, "same")
"""
_UFUNCS = [getattr(np, name) for name in ELEMENTWISE if hasattr(np, name) and name != "reciprocal"]
CALLS = options(_CALLS) + [f"np.{x.__name__}({'a, b' if x.nin == 2 else 'a'})" for x in _UFUNCS]


def arguments(seed, dtype=None):
    """Floats are quarters, so that most sums are exact. With every third seed, some are not finite."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    rows, columns, dtype = draw.choice([2, 3, 5, 8]), draw.choice([3, 4, 7, 18]), dtype or draw.choice(TYPES)

    def array(*shape, dtype=dtype):
        kind = np.dtype(dtype).kind
        values = rng.integers(0 if kind in "ub" else -12, 2 if kind == "b" else 13, shape)
        values = values / 4 if kind == "f" else values // 3 if kind != "b" else values
        if kind == "f" and seed % 3 == 2:
            values = np.where(rng.random(shape) < 0.1, rng.choice([np.nan, np.inf, -np.inf], shape), values)
        return np.array(values, dtype, order=draw.choice("CCF"))

    other = draw.choice([dtype, dtype, *TYPES[:2], "int32"])
    arrays = [array(rows, columns), array(rows, columns, dtype=other), array(2, rows, columns), array(columns, columns)]
    arrays += [array(columns), array(2 * columns, dtype=other)[::2], array(rows, columns, dtype="bool")]
    return [*arrays, rng.integers(-columns, columns, 5), draw.choice([1.5, 2.0, 2.75]), draw.choice([2, 3])]
