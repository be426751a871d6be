"""Random expressions and tensors, as text.

Sums are only ever taken of small whole numbers, so they are exact in any order, and every result but that of a maths
function can be compared for equality.
"""

import math
import random
from dataclasses import dataclass, replace

_TYPES = ["float32"] * 8 + ["int32"] * 3 + ["float64", "int64", "float16", "bfloat16", "int8", "int16", "uint8"]
_CONSTANTS = [1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 11, 12, 13, 16, 17]
_TINY_CONSTANTS = [1, 2, 2, 2, 3, 4]  # where loops vanish, and unlike ones happen to fit each other
# For each scale, its extents and the most elements of a tensor. Only huge ones are worth blocking, packing and threads.
SCALES = {
    "small": ([*_CONSTANTS, 1, 1], 256),
    "large": ([3, 8, 15, 16, 17, 24, 31, 32, 33, 48, 61, 64], 4096),
    "huge": ([5, 24, 70, 96, 129, 200, 257, 400, 530, 1100], 1 << 17),
}
_MAX_POINTS = 1 << 23  # of one stage, all of which the reference holds at once
WRAPPED = 2.0**63  # the bound of an integer that may have any value
SMALL = 40  # the greatest factor of a term of a sum
# Reducers that are exact in any grouping: the combiner, its identity, whether it commutes, and its terms. A term is
# made of `{0}`, a small integer, or is `{1}`, a small number of any type.
_REDUCERS = [
    ("a ^ b", 0, True, ["{0}"]),
    ("a + b + a * b", 0, True, ["({0} * 2)"]),
    ("cn.where(a != 0, a, b)", 0, False, ["{0}"]),
    ("cn.where(b != 0, b, a)", 0, False, ["{0}"]),
    ("(a[0] * b[0], a[1] * b[0] + b[1])", (1, 0), False, ["({0} * 2 + 1)", "{0}"]),  # affine maps
    ("(a[0] * b[0], a[1] * b[0] + b[1])", (1, 0), False, ["({0} * 0 + 3)", "{0}"]),  # Horner's rule
    ("(a[0] | b[0], cn.where(b[0] != 0, 0, a[1]) + b[1])", (0, 0), False, ["({0} // 8)", "{1}"]),  # segmented sum
    ("(a[0] + b[0], a[1] + b[1], a[2] + b[2] + a[0] * b[1])", (0, 0, 0), False, ["{0}", "({0} + 1)", "({0} * 0)"]),
    ("(a[0] + b[0], a[1] ^ b[1])", (0, 0), True, ["{1}", "{0}"]),
    (  # the minimum, and how often it occurs
        "(cn.minimum(a[0], b[0]), cn.where(a[0] < b[0], a[1], cn.where(b[0] < a[0], b[1], a[1] + b[1])))",
        (127, 0),
        True,
        ["{0}", "({0} * 0 + 1)"],
    ),
]


@dataclass(frozen=True)
class Term:
    """An expression, or with a shape a tensor. Its values are whole numbers up to `bound`, unless that is infinite."""

    text: str
    dtype: str
    bound: float
    shape: tuple = ()

    @property
    def is_float(self):
        return "float" in self.dtype

    def to(self, dtype):
        if dtype == self.dtype:
            return self
        term = self if "float" in dtype or not self.is_float else self.small()
        return Term(f'cn.cast({term.text}, "{dtype}")', dtype, max(term.bound, 256 * (dtype == "uint8")))

    def small(self):
        if self.bound <= SMALL:
            return self
        return Term(f"({f'cn.floor({self.text})' if self.bound == math.inf else self.text} % 13)", self.dtype, 13)


def tuple_of(items):
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class TermWriter:
    """Extents are text, and `sizes` holds the values of the symbols in each call."""

    def __init__(self, seed, scale):
        self.random = rng = random.Random(seed)
        self.is_large, (choices, self.most_elements) = scale != "small", SCALES[scale]
        self.most_points = min(self.most_elements * 64, _MAX_POINTS)
        if not self.is_large:
            choices = _TINY_CONSTANTS if rng.random() < 0.2 else choices + [0] * (4 if rng.random() < 0.15 else 0)
        self.sizes = [{name: rng.choice(choices) for name in "mnk"} for _ in range(3)]
        share = rng.choice([0, 0, 0.5, 1])
        self.extents = [name if rng.random() < share else str(rng.choice(choices)) for name in "mnk"]
        self.dtype, self._chaining = rng.choice(_TYPES), rng.choice([0.8, 0.8, 0.3])
        self.lines, self.tensors, self.inputs, self.read = [], [], {}, set()
        self.counters = {}  # of the steps that are being written, with their counts
        self.approximate, self._declared, self._reduce_axes = [], [], 0
        self.tensors.append(self.placeholder(rng.sample(self.extents, rng.choice([1, 2, 2, 2, 2, 3]))))

    def values(self, extent):
        return [eval(extent, dict(sizes)) for sizes in self.sizes]

    def least(self, extent):
        return min(self.values(extent))

    def greatest(self, extent):
        return max(self.values(extent))

    def elements(self, shape):
        return max(self.values(" * ".join(["1", *shape])))

    def extent(self, text):
        return str(eval(text)) if set(text).isdisjoint("mnk") else f"({text})"

    def chance(self, probability):
        return self.random.random() < probability

    def some_type(self):
        return self.dtype if self.chance(0.8) else self.random.choice(_TYPES)

    def placeholder(self, shape, dtype=None, limits=None):
        shape = tuple(shape)
        while self.elements(shape) > self.most_elements and limits is None:
            shape = shape[1:]
        name, dtype = f"X{len(self.inputs)}", dtype or self.some_type()
        strided = ", strided=True" if self.chance(0.08) else ""
        self.lines.append(f'{name} = cn.placeholder({tuple_of(shape)}, "{dtype}", "{name}"{strided})')
        self.inputs[name] = limits or (("0", "10") if dtype == "uint8" else ("-9", "10"))
        return Term(name, dtype, 9 if limits is None else 2000, shape)

    def positions(self, axes, low, high):
        """Loaded integers from `low` up to `high`, over one of `axes`."""
        chosen = self.random.sample(list(axes), min(len(axes), 1))
        if chosen and self.chance(0.5 if self.counters else 0.2):  # computed by any stage, a state among them
            return f"({self.operand({x: axes[x] for x in chosen}, self.source()).to('int64').text} % ({high}))"
        table = self.placeholder([axes[x] for x in chosen], self.random.choice(["int32", "int64"]), (low, high))
        if chosen and self.chance(0.3):
            table = self.define(table.shape, self.load(table, ["i"]))
        return self.load(table, chosen).to("int64").text

    def source(self):
        return self.tensors[-1] if self.chance(self._chaining) else self.random.choice(self.tensors)

    def load(self, tensor, indices, guards=()):
        self.read.add(tensor.text)
        text = f"{tensor.text}[{', '.join(indices) or '()'}]"
        if guards:
            text = f'cn.where({" & ".join(guards)}, {text}, cn.const({self.random.randint(0, 2)}, "{tensor.dtype}"))'
        return Term(text, tensor.dtype, max(tensor.bound, 2))

    def operand(self, axes, tensor=None):
        """An element of an old or a new tensor, broadcast over `axes`, which maps index names to extents."""
        rng = self.random
        axes = axes | self.counters if self.counters and self.chance(0.5) else axes
        if tensor is None and self.chance(0.4):
            shape = rng.sample(list(axes.values()), rng.randint(min(len(axes), 1), min(len(axes), 2)))
            tensor = self.placeholder(shape)
        tensor = tensor or rng.choice(self.tensors)
        indices, guards = [], []
        for extent in tensor.shape:
            alike = [name for name in axes if axes[name] == extent]
            unused = [name for name in alike if name not in indices]
            index = rng.choice(unused or alike or list(axes) or ["0"])
            if not alike and index != "0" and self.least(extent) > 0 and self.chance(0.6):
                index = rng.choice([f"{index} % {extent}", f"cn.minimum({index}, {extent} - 1)", "0"])
            elif not alike:
                guards.append(f"({index} < {extent})")
            indices.append(index)
        return self.load(tensor, indices, guards)

    def combined(self, a, b):
        dtype = a.dtype if self.chance(0.85) else self.some_type()
        a, b = a.to(dtype), b.to(dtype)
        forms = [("({} + {})", a.bound + b.bound), ("({} - {} * 2)", a.bound + 2 * b.bound)] * 2
        forms += [("({} * {})", a.bound * b.bound), ("cn.maximum({}, {} + 1)", max(a.bound, b.bound + 1))]
        forms += [("cn.where({0} < 3, {1}, {0})", max(a.bound, b.bound))]
        if dtype in ("float32", "float64"):
            forms += [("({} * 0.3 + {})", math.inf)]
        form, bound = self.random.choice(forms)
        return Term(form.format(a.text, b.text), dtype, max(bound, 256 * (dtype == "uint8")))

    def define(self, shape, value):
        name = self.function(len(shape), value.text)
        self.lines.append(f'{name} = cn.compute({tuple_of(shape)}, {name.lower()}, "{name}")')
        return Term(name, value.dtype, value.bound, tuple(shape))

    def function(self, rank, result, first=()):
        name = f"T{len(self.lines)}"
        used = [line for line in self._declared if line.split()[0] in result]
        self._declared = [line for line in self._declared if line not in used]
        self.lines.append(
            "\n    ".join([f"def {name.lower()}({', '.join([*first, *'ijpq'[:rank]])}):", *used, f"return {result}"])
        )
        return name

    def reduce_axis(self, extent):
        self._reduce_axes += 1
        name = f"r{self._reduce_axes}_"
        self._declared.append(f'{name} = cn.reduce_axis({extent}, "{name[:-1]}")')
        return name

    def reducer(self, value):
        """Defines one. Gives its name, its terms for `value`, and whether they are a tuple."""
        combine, identity, commutes, forms = self.random.choice(_REDUCERS)
        name = f"F{len(self.lines)}"
        self.lines.append(f'{name} = cn.reducer(lambda a, b: {combine}, {identity}, {commutes}, name="{name}")')
        whole = value.to(self.random.choice(["int32"] * 4 + ["int64", "int16"])).small()
        terms = [value.small() if x == "{1}" else replace(whole, text=x.format(whole.text)) for x in forms]
        return name, terms, isinstance(identity, tuple)

    def folded(self, value, over):
        """The parts of a reduction of `value` by a reducer of the user's."""
        name, terms, is_tuple = self.reducer(value)
        values = tuple_of([x.text for x in terms]) if is_tuple else terms[0].text
        call = f"{name}({values}, [{', '.join(over)}])"
        return [Term(f"{call}[{k}]" if is_tuple else call, x.dtype, WRAPPED) for k, x in enumerate(terms)]

    def reduced(self, value, over, axes, is_full):
        """A reduction of `value`. With `is_full`, no axis of `over` is ever empty."""
        if self.chance(0.2):
            return self.random.choice(self.folded(value, over)).small()
        kinds = ["sum"] * 7 + ["any", "all", "prod"] + ["max", "min", "argmax", "argmin"] * is_full
        kind, dtype, bound = self.random.choice(kinds), value.dtype, value.bound
        if kind == "sum":
            value = value.small()
            if self.chance(0.5):
                factor = "float32" if value.is_float else "int32"
                factors = value.to(factor), self.operand(axes).to(factor).small()
                value = Term(f"{factors[0].text} * {factors[1].text}", factor, SMALL**2)
            dtype, bound = value.dtype if value.is_float else "int64", value.bound * self.most_points
            value = value.to("int32") if value.dtype == "uint8" else value
        elif kind == "prod":
            value, dtype, bound = Term(f"{value.to('int32').text} * 2 + 1", "int32", 0), "int64", WRAPPED
        elif kind in ("any", "all"):
            test = f"cn.reduce_{kind}({value.text} {'> 5' if kind == 'any' else '< 7'}, [{', '.join(over)}])"
            return Term(f'cn.cast({test}, "int32")', "int32", 1)
        elif kind.startswith("arg"):
            value, dtype, bound = value.small(), "int64", self.most_elements
        result = Term(f"cn.reduce_{kind}({value.text}, [{', '.join(over)}])", dtype, bound)
        return Term(f"({result.text} % 101)", dtype, 101) if kind == "prod" else result
