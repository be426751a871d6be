"""The arrays of one call, laid out between sentinels, and the checks on what the call leaves in them."""

import numpy as np

_GUARD = 64  # bytes on either side of each array
_SENTINEL, _POISON = 0x5A, 0x6B


class Mismatch(Exception):
    """The promise was broken."""


class Placed:
    """`in_place` gives, for an output, the input that it is stored over."""

    def __init__(self, call, in_place, skew, turned):
        self._call = call
        self._inputs = {name: _Guarded(array, skew, turned) for name, array in call.inputs.items()}
        self._outputs = {name: _Guarded(array, skew, poisoned=True) for name, array in call.expected.items()}
        self._outputs |= {output: self._inputs[name] for output, name in in_place.items()}

    def overlap(self, rng):
        """Makes one array both an input and an output, if any two are alike."""
        pairs = [
            (name, x) for name, output in self._outputs.items() for x in self._inputs.values() if output.is_like(x)
        ]
        if pairs:
            name, self._outputs[name] = pairs[rng.integers(len(pairs))]
        return bool(pairs)

    def arguments(self, order):
        arrays = self._inputs | self._outputs
        return [arrays[name].array if name in arrays else self._call.sizes[name] for name in order]

    def check_memory(self, who):
        call = self._call
        for name, each in (self._inputs | self._outputs).items():
            if not each.is_intact():
                raise Mismatch(f"{who} wrote outside an array: {name} with {call.sizes}")
            if each not in self._outputs.values() and each.array.tobytes() != call.inputs[name].tobytes():
                raise Mismatch(f"{who} changed an input: {name} with {call.sizes}")

    def check_results(self, who, approximate):
        call = self._call
        for name, expected in call.expected.items():
            got, tolerance = self._outputs[name].array, 1e-5 if name in approximate else 0
            same = np.isclose(got.astype(np.float64), expected.astype(np.float64), tolerance, 0, equal_nan=True)
            if not same.all():
                at = tuple(np.argwhere(~same)[0].tolist())
                raise Mismatch(f"{who} is wrong: {name}{list(at)} = {got[at]}, not {expected[at]}, with {call.sizes}")
        return {name: each.array for name, each in self._outputs.items()}


class _Guarded:
    """A copy of an array between sentinels.

    With `skew`, it is aligned to its elements and no more. With `turned`, it is column-major and upside down.
    """

    def __init__(self, array, skew, turned=False, poisoned=False):
        self._memory = np.full(array.nbytes + 3 * _GUARD, _SENTINEL, np.uint8)
        start = _GUARD + skew * array.itemsize
        self._inside = slice(start, start + array.nbytes)
        self._memory[self._inside] = _POISON
        flat = self._memory[self._inside].view(array.dtype)
        self.array = flat.reshape(array.shape, order="F")[::-1] if turned and array.ndim else flat.reshape(array.shape)
        if not poisoned:
            self.array[...] = array

    def is_like(self, other):
        return (self.array.shape, self.array.dtype) == (other.array.shape, other.array.dtype)

    def is_intact(self):
        around = self._memory[: self._inside.start].tobytes() + self._memory[self._inside.stop :].tobytes()
        return around.count(_SENTINEL) == len(around)
