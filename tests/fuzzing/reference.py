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
    result = fn(*itertools.starmap(_along, enumerate(shape)))
    return tuple(Tensor(_over(shape, x)) for x in result) if isinstance(result, tuple) else Tensor(_over(shape, result))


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
    values, inside = _points(value, axes)
    return np.where(inside, values.astype(np.float64), -np.inf).argmax(-1)


def reduce_argmin(value, axes):
    values, inside = _points(value, axes)
    return np.where(inside, values.astype(np.float64), np.inf).argmin(-1)


def reduce_any(value, axes):
    values, inside = _points(value, axes)
    return (inside & (values != 0)).any(-1)


def reduce_all(value, axes):
    values, inside = _points(value, axes)
    return (~inside | (values != 0)).all(-1)


def cumsum(tensor, axis, name):
    wide, result = _types(tensor.array.dtype)
    return Tensor(tensor.array.astype(wide).cumsum(axis).astype(result))


def reducer(combine, identity, commutative, name):
    """Combines neighbours until one is left, which keeps the order of the terms."""
    is_tuple = isinstance(identity, tuple)
    starts = identity if is_tuple else (identity,)

    def reduce(value, axes):
        given = np.broadcast_arrays(*(value if is_tuple else [value]))
        parts = []
        for each, start in zip(given, starts, strict=True):
            values, inside = _points(each, axes)
            values = np.where(inside, values.astype(np.float64) if is_float(values.dtype) else values, start)
            padding = (1 << (values.shape[-1] - 1).bit_length()) - values.shape[-1]
            parts.append(np.concatenate([values, np.full((*values.shape[:-1], padding), start, values.dtype)], -1))
        while parts[0].shape[-1] > 1:
            a, b = ([x[..., side::2] for x in parts] for side in (0, 1))
            parts = combine(a, b) if is_tuple else [combine(a[0], b[0])]
        results = tuple(x[..., 0].astype(each.dtype) for x, each in zip(parts, given, strict=True))
        return results if is_tuple else results[0]

    reduce.commutes = commutative
    return reduce


def scan(function, tensors, axis, reverse, name):
    """Reduces each prefix afresh."""
    sources = tensors if isinstance(tensors, tuple) else (tensors,)
    shape = sources[0].array.shape

    def prefix(*point):
        r, last = reduce_axis(shape[axis], "r"), shape[axis] - 1
        # An argmax counts from the start in either direction, so terms are reversed only where their order matters.
        at = last - np.asarray(r) if reverse and not getattr(function, "commutes", True) else np.asarray(r)
        r.inside = at >= point[axis] if reverse else at <= point[axis]
        terms = tuple(x[(*point[:axis], at, *point[axis + 1 :])] for x in sources)
        return function(terms if isinstance(tensors, tuple) else terms[0], [r])

    return compute(shape, prefix, name)


def recurrence(shape, dtype, fn, reverse, name):
    own = Tensor(np.zeros(shape, numpy_type(dtype)))
    for point in itertools.product(*[np.arange(x)[:: -1 if k in reverse else 1] for k, x in enumerate(shape)]):
        own.array[point] = np.reshape(fn(own, *point), ())
    return own


def iterate(step, state, count, history, name):
    states = [state]
    for t in np.arange(count):
        states.append(step(t, states[-1]))

    def stacked(tensors):
        return Tensor(np.stack([x.array for x in tensors])[1:])

    if not history:
        return states[-1]
    return tuple(map(stacked, zip(*states, strict=True))) if isinstance(state, tuple) else stacked(states)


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
