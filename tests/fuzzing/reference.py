"""The definitions of cinnpy in plain NumPy, so that a program's text can be run with this module as `cn`.

Every index is an array that varies along a dimension of its own, and broadcasting does the rest. Both sides of a
`where` are evaluated, so loads wrap their indices into range.
"""

import itertools

import ml_dtypes
import numpy as np

_SPATIAL, _REDUCING = 4, 6
_RANK = _SPATIAL + _REDUCING
_axes_made = itertools.count()

where, minimum, maximum, floor, sqrt = np.where, np.minimum, np.maximum, np.floor, np.sqrt
tanh, exp, log, sin, cos = np.tanh, np.exp, np.log, np.sin, np.cos


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def is_float(dtype):
    return dtype.kind not in "iub"


class Tensor:
    def __init__(self, array):
        self.array = array

    def __getitem__(self, key):
        indices = [np.asarray(each, np.int64) for each in (key if isinstance(key, tuple) else (key,))]
        if self.array.size == 0:
            return np.zeros(np.broadcast_shapes(*[each.shape for each in indices]), self.array.dtype)
        return np.asarray(self.array[tuple(x % extent for x, extent in zip(indices, self.array.shape, strict=True))])


class _ReduceAxis(np.ndarray):
    dimension = inside = None


def _along(dimension, extent):
    return np.arange(extent).reshape([extent if k == dimension else 1 for k in range(_RANK)])


def _over(shape, value):
    return np.broadcast_to(value, (*shape, *[1] * (_RANK - len(shape)))).reshape(shape)


def compute(shape, fn, name):
    return Tensor(_over(shape, fn(*itertools.starmap(_along, enumerate(shape)))))


def cast(value, dtype):
    value, wanted = np.asarray(value), numpy_type(dtype)
    if is_float(value.dtype) and not is_float(wanted):
        limits = np.iinfo(wanted)
        value = np.clip(np.nan_to_num(value.astype(np.float64)), max(limits.min, -(2**62)), min(limits.max, 2**62))
    return value.astype(wanted)


const = cast


def reduce_axis(extent, name):
    dimension = _SPATIAL + next(_axes_made) % _REDUCING
    values = _along(dimension, max(int(np.max(extent, initial=0)), 1))
    axis = values.view(_ReduceAxis)
    axis.dimension, axis.inside = dimension, values < np.asarray(extent)
    return axis


def _points(value, axes):
    """The values, and which of them count, with the axes merged into a last dimension."""
    inside = True
    for axis in axes:
        inside = inside & np.asarray(axis.inside)
    dimensions = [axis.dimension for axis in axes]
    merged = []
    for array in np.broadcast_arrays(np.asarray(value), inside):
        kept = [1 if k in dimensions else extent for k, extent in enumerate(array.shape)]
        count = np.prod([array.shape[k] for k in dimensions])
        merged.append(np.moveaxis(array, dimensions, range(-len(axes), 0)).reshape([*kept, count]))
    return merged


def _types(dtype):
    """The type in which a sum is exact, and that of its result."""
    whole = np.uint64 if dtype.kind == "u" else np.int64
    return (np.float64, dtype) if is_float(dtype) else (whole, whole)


def reduce_sum(value, axes):
    values, inside = _points(value, axes)
    wide, result = _types(values.dtype)
    return np.where(inside, values.astype(wide), 0).sum(-1, dtype=wide).astype(result)


def reduce_prod(value, axes):
    values, inside = _points(value, axes)
    wide, result = _types(values.dtype)
    return np.where(inside, values.astype(wide), 1).prod(-1, dtype=wide).astype(result)


def _padded(value, axes, is_max):
    values, inside = _points(value, axes)
    low, high = (
        (-np.inf, np.inf) if is_float(values.dtype) else (np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
    )
    return np.where(inside, values, np.array(low if is_max else high, values.dtype))


def reduce_max(value, axes):
    return _padded(value, axes, is_max=True).max(-1)


def reduce_min(value, axes):
    return _padded(value, axes, is_max=False).min(-1)


def reduce_argmax(value, axes):
    return _padded(value, axes, is_max=True).astype(np.float64).argmax(-1)


def reduce_argmin(value, axes):
    return _padded(value, axes, is_max=False).astype(np.float64).argmin(-1)


def reduce_any(value, axes):
    values, inside = _points(value, axes)
    return (inside & (values != 0)).any(-1)


def reduce_all(value, axes):
    values, inside = _points(value, axes)
    return (~inside | (values != 0)).all(-1)


def cumsum(tensor, axis, name):
    wide, result = _types(tensor.array.dtype)
    return Tensor(tensor.array.astype(wide).cumsum(axis).astype(result))


def extern(shape, dtype, inputs, function, name):
    """The only function is a copy."""
    return Tensor(inputs[0].array)


def _updates(shape, fn):
    indices, value = fn(*itertools.starmap(_along, enumerate(shape)))
    return zip(zip(*[_over(shape, x).ravel() for x in indices], strict=True), _over(shape, value).ravel(), strict=True)


def scatter(base, shape, fn, name):
    result = base.array.copy()
    for place, value in _updates(shape, fn):
        result[place] = value
    return Tensor(result)


def scatter_add(base, shape, fn, name):
    result = base.array.astype(_types(base.array.dtype)[0])
    for place, value in _updates(shape, fn):
        result[place] += value.astype(result.dtype)
    return Tensor(result.astype(base.array.dtype))
