"""Random programs, as the text of their definitions.

Sums are only ever taken of small whole numbers, so they are exact in any order, and every result but that of a maths
function can be compared for equality.
"""

import math
import random
from dataclasses import dataclass, replace

_TYPES = ["float32"] * 8 + ["int32"] * 3 + ["float64", "int64", "float16", "bfloat16", "int8", "uint8"]
_CONSTANTS = [1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 11, 12, 13, 16, 17]
_MAX_ELEMENTS = 256
_SMALL = 40  # the greatest factor of a term of a sum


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
        if self.bound <= _SMALL:
            return self
        return Term(f"({f'cn.floor({self.text})' if self.bound == math.inf else self.text} % 13)", self.dtype, 13)


def _tuple(items):
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


class Writer:
    """Writes stages one after another. Extents are text, and `sizes` holds the values of the symbols in each call."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        choices = [*_CONSTANTS, 1, 1, *[0] * (4 if rng.random() < 0.15 else 0)]
        self.sizes = [{name: rng.choice(choices) for name in "mnk"} for _ in range(3)]
        share = rng.choice([0, 0, 0.5, 1])
        self.extents = [name if rng.random() < share else str(rng.choice(choices)) for name in "mnk"]
        self.dtype = rng.choice(_TYPES)
        self.lines, self.tensors, self.inputs, self.read = [], [], {}, set()
        self.approximate, self._declared, self._reduce_axes = [], [], 0
        self.tensors.append(self.placeholder(rng.sample(self.extents, rng.choice([1, 2, 2, 2, 2, 3]))))

    def values(self, extent):
        return [eval(extent, dict(sizes)) for sizes in self.sizes]

    def least(self, extent):
        return min(self.values(extent))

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
        while self.elements(shape) > _MAX_ELEMENTS and limits is None:
            shape = shape[1:]
        name, dtype = f"X{len(self.inputs)}", dtype or self.some_type()
        strided = ", strided=True" if self.chance(0.05) else ""
        self.lines.append(f'{name} = cn.placeholder({_tuple(shape)}, "{dtype}", "{name}"{strided})')
        self.inputs[name] = limits or (("0", "10") if dtype == "uint8" else ("-9", "10"))
        return Term(name, dtype, 9 if limits is None else 1000, shape)

    def positions(self, axes, low, high):
        """Loaded integers from `low` up to `high`, over one of `axes`."""
        chosen = self.random.sample(list(axes), min(len(axes), 1))
        table = self.placeholder([axes[x] for x in chosen], self.random.choice(["int32", "int64"]), (low, high))
        if chosen and self.chance(0.3):
            table = self.define(table.shape, self.load(table, ["i"]))
        return self.load(table, chosen).to("int64").text

    def source(self):
        return self.tensors[-1] if self.chance(0.7) else self.random.choice(self.tensors)

    def load(self, tensor, indices, guards=()):
        self.read.add(tensor.text)
        text = f"{tensor.text}[{', '.join(indices) or '()'}]"
        if guards:
            text = f'cn.where({" & ".join(guards)}, {text}, cn.const({self.random.randint(0, 2)}, "{tensor.dtype}"))'
        return Term(text, tensor.dtype, max(tensor.bound, 2))

    def operand(self, axes):
        """An element of an old or a new tensor, broadcast over `axes`, which maps index names to extents."""
        rng = self.random
        if self.chance(0.4):
            shape = rng.sample(list(axes.values()), rng.randint(min(len(axes), 1), min(len(axes), 2)))
            tensor = self.placeholder(shape)
        else:
            tensor = rng.choice(self.tensors)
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
        name = self._function(len(shape), value.text)
        self.lines.append(f'{name} = cn.compute({_tuple(shape)}, {name.lower()}, "{name}")')
        return Term(name, value.dtype, value.bound, tuple(shape))

    def _function(self, rank, result):
        name = f"T{len(self.lines)}"
        used = [line for line in self._declared if line.split()[0] in result]
        self._declared = [line for line in self._declared if line not in used]
        self.lines.append(
            "\n    ".join([f"def {name.lower()}({', '.join('ijpq'[:rank])}):", *used, f"return {result}"])
        )
        return name

    def reduce_axis(self, extent):
        self._reduce_axes += 1
        name = f"r{self._reduce_axes}_"
        self._declared.append(f'{name} = cn.reduce_axis({extent}, "{name[:-1]}")')
        return name

    def reduced(self, value, over, axes, is_full):
        """A reduction of `value`. With `is_full`, no axis of `over` is ever empty."""
        kinds = ["sum"] * 7 + ["any", "all", "prod"] + ["max", "min", "argmax", "argmin"] * is_full
        kind, dtype, bound = self.random.choice(kinds), value.dtype, value.bound
        if kind == "sum":
            value = value.small()
            if self.chance(0.5):
                factor = "float32" if value.is_float else "int32"
                factors = value.to(factor), self.operand(axes).to(factor).small()
                value = Term(f"{factors[0].text} * {factors[1].text}", factor, _SMALL**2)
            dtype, bound = value.dtype if value.is_float else "int64", value.bound * _MAX_ELEMENTS
            value = value.to("int32") if value.dtype == "uint8" else value
        elif kind == "prod":
            value, dtype, bound = Term(f"{value.to('int32').text} * 2 + 1", "int32", 0), "int64", 2.0**63
        elif kind in ("any", "all"):
            test = f"cn.reduce_{kind}({value.text} {'> 5' if kind == 'any' else '< 7'}, [{', '.join(over)}])"
            return Term(f'cn.cast({test}, "int32")', "int32", 1)
        elif kind.startswith("arg"):
            value, dtype, bound = value.small(), "int64", _MAX_ELEMENTS
        result = Term(f"cn.reduce_{kind}({value.text}, [{', '.join(over)}])", dtype, bound)
        return Term(f"({result.text} % 101)", dtype, 101) if kind == "prod" else result

    def view(self, extent, plain):
        """A new extent, and ways to read the old axis from an index `@` of it, each with its guard."""
        rng, least = self.random, self.least(extent)
        if self.chance(plain):
            return extent, [("@", None)]
        width = rng.choice([1, 2, 2, 3])
        shifts = [f"@ - {width}", "@", "@ + 1"]
        views = [
            (extent, [(f"{extent} - 1 - @", None)]),
            (extent, [(x, None if x == "@" else f"({x} >= 0) & ({x} < {extent})") for x in shifts]),
            (self.extent(f"{extent} + 2"), [("@ - 1", f"(@ >= 1) & (@ <= {extent})")]),
            (extent, [("cn.maximum(@ - 1, 0)", None), (f"cn.minimum(@ + {width}, {extent} - 1)", None)]),
            (self.extent(f"({extent} + 1) // 2"), [("2 * @", None)]),
            (self.extent(f"{extent} // 2"), [("2 * @", None), ("2 * @ + 1", None)]),
            (self.extent(f"{extent} * 2"), [("@ // 2", None)]),
            (extent, [(f"(@ + {width}) % {extent}", None)]),
        ]
        if least >= width:
            views += [(self.extent(f"{extent} - {width}"), [("@", None), (f"@ + {width}", None)])] * 4
        return rng.choice(views)

    def mapping(self, plain):
        """Elementwise work, stencils, transposes and broadcasts."""
        rng, source = self.random, self.source()
        views = [self.view(extent, plain) for extent in source.shape]
        shape = [extent for extent, _ in views]
        if len(shape) < 3 and self.chance(0.15 if shape else 0.8):
            shape.append(rng.choice(self.extents))
        order = rng.sample(range(len(shape)), len(shape)) if self.chance(0.25) else range(len(shape))
        names = dict(zip(order, "ijpq", strict=False))
        axes = {names[k]: shape[k] for k in order}
        value = None
        for tap in range(max([len(taps) for _, taps in views], default=1)):
            picks = [
                [x and x.replace("@", names[k]) for x in taps[tap % len(taps)]] for k, (_, taps) in enumerate(views)
            ]
            term = self.load(source, [index for index, _ in picks], [guard for _, guard in picks if guard])
            value = term if value is None else self.combined(value, term)
        if self.chance(0.6):
            value = self.combined(value, self.operand(axes))
        elif axes and self.chance(0.5):
            value = self.combined(value, Term(rng.choice(list(axes)), "int64", _MAX_ELEMENTS))
        return self.define(list(axes.values()), value)

    def elementwise(self):
        return self.mapping(plain=1)

    def stencil(self):
        return self.mapping(plain=0.35)

    def reshape(self):
        source = self.source()
        if len(source.shape) >= 2:
            a, b, *rest = source.shape
            indices = [f"i // {b}", f"i % {b}", "j"] if self.least(b) else None
            return indices and self.define(
                [self.extent(f"{a} * {b}"), *rest], self.load(source, indices[: 2 + len(rest)])
            )
        width = self.random.choice([2, 3, 4])
        shape = [self.extent(f"{x} // {width}") for x in source.shape]
        return shape and self.define([*shape, str(width)], self.load(source, [f"i * {width} + j"]))

    def _along_one_axis(self):
        source = self.source()
        position = self.random.randrange(len(source.shape)) if source.shape else None
        return source, position, dict(zip("ijpq", source.shape, strict=False))

    def concatenation(self):
        first, position, axes = self._along_one_axis()
        if position is None:
            return None
        name, extent = list(axes)[position], first.shape[position]
        second = self.random.choice([x for x in self.tensors if x.shape == first.shape])
        a, b = self.load(first, list(axes)), self.load(second, [f"{x} - {extent}" if x == name else x for x in axes])
        b = b.to(a.dtype)
        value = Term(f"cn.where({name} < {extent}, {a.text}, {b.text})", a.dtype, max(a.bound, b.bound))
        return self.define(list((axes | {name: self.extent(f"{extent} * 2")}).values()), value)

    def piecewise(self):
        """Nested `where`s and padded reads, whose tests mix the axes and recur, as in a chain of inlined views."""
        rng, (source, position, axes) = self.random, self._along_one_axis()
        if position is None or len(axes) > 2:
            return None
        plain, extra = list(axes), "ijpq"[len(axes)]
        name, extent = plain[position], source.shape[position]
        axes |= {name: self.extent(f"{extent} + {rng.randint(0, 3)}"), extra: rng.choice([*"2234", self.extents[0]])}
        mixes = ["{} + {}"] * 5 + ["{} - {}", "{} * 2 + {}", "({} + {}) // 2", "{} * {}", "{} % 3 + {}"]
        mix, shape = rng.choice(mixes).format(*rng.sample([name, extra], 2)), list(axes.values())
        forms = [mix, extra, extra, rng.choice(plain)]

        def padded():
            index = f"({mix if self.chance(0.8) else rng.choice(forms)} - {rng.randint(0, 2)})"
            indices = [index if x == name else x for x in plain]
            return self.load(source, indices, [f"({index} >= 0) & ({index} < {extent})"]).text

        def test():
            return f"({rng.choice(forms)} {rng.choice(['<', '<', '>=', '=='])} {rng.choice([*'11223', extent])})"

        def piece(depth):
            if not depth or self.chance(0.25):
                return padded()
            condition = test() if self.chance(0.7) else f"{test()} {rng.choice('&&|')} {test()}"
            return f"cn.where({condition}, {piece(depth - 1)}, {piece(depth - 1)})"

        return self.define(shape, Term(piece(2), source.dtype, max(source.bound, 2)))

    def gather(self):
        source, position, axes = self._along_one_axis()
        if position is None or not self.least(source.shape[position]):
            return None
        indices, extent = list(axes), source.shape[position]
        axes[indices[position]] = self.random.choice(self.extents)
        indices[position] = self.positions(axes, f"-{extent}", extent)
        return self.define(list(axes.values()), self.load(source, indices))

    def reduction(self):
        """Over whole axes, perhaps as a matrix product, nested, or inside a larger expression."""
        rng, source = self.random, self.source()
        if not source.shape:
            return None
        gone = rng.sample(range(len(source.shape)), min(rng.choice([1, 1, 1, 2]), len(source.shape)))
        shape = [x for k, x in enumerate(source.shape) if k not in gone]
        kept = iter("ijpq")
        indices = [self.reduce_axis(x) if k in gone else next(kept) for k, x in enumerate(source.shape)]
        if self.chance(0.4) and self.elements([*source.shape, extra := rng.choice(self.extents)]) < 3 * _MAX_ELEMENTS:
            shape.append(extra)
        axes = dict(zip("ijpq", shape, strict=False))
        over = {indices[k]: source.shape[k] for k in gone}
        is_full, value = all(map(self.least, over.values())), self.load(source, indices)
        if len(over) > 1 and self.chance(0.3):
            inner, extent = over.popitem()
            value = self.reduced(value, [inner], axes | over | {inner: extent}, is_full)
        value = self.reduced(value, list(over), axes | over, is_full)
        return self.define(shape, self.combined(value, self.operand(axes)) if self.chance(0.2) else value)

    def window(self):
        """Convolutions, pooling, and triangular and ragged sums."""
        source, position, axes = self._along_one_axis()
        if position is None:
            return None
        name, extent = list(axes)[position], source.shape[position]
        width = self.random.choice([2, 3])
        forms = [
            (extent, str(width), f"{name} + @ - 1", [f"({name} + @ >= 1) & ({name} + @ <= {extent})"]),
            (self.extent(f"{extent} // {width}"), str(width), f"{name} * {width} + @", []),
            (extent, f"{name} + 1", "@", []),
            (extent, f"{extent} - {name} - 2", f"{name} + @", []),
            (self.random.choice(self.extents), None, "@", []),
        ]
        if self.least(extent) >= width:
            forms += [(self.extent(f"{extent} - {width - 1}"), str(width), f"{name} + @", [])] * 2
        axes[name], length, index, guards = self.random.choice(forms)
        r = self.reduce_axis(length or self.positions(axes, "-1", f"{extent} + 1"))
        indices = [index.replace("@", r) if x == name else x for x in axes]
        value = self.load(source, indices, [guard.replace("@", r) for guard in guards])
        is_even = length == str(width)
        value = self.reduced(value, [r], axes | ({r: length} if is_even else {}), is_even or length == f"{name} + 1")
        return self.define(list(axes.values()), value)

    def _summable(self, source):
        if source.bound <= _SMALL and source.dtype != "uint8":
            return source
        value = self.load(source, list("ijpq"[: len(source.shape)]))
        return self.define(source.shape, value.to("int32" if source.dtype == "uint8" else source.dtype).small())

    def scan(self):
        source, position, _ = self._along_one_axis()
        if position is None:
            return None
        source = self._summable(source)
        name = f"T{len(self.lines)}"
        self.read.add(source.text)
        self.lines.append(f'{name} = cn.cumsum({source.text}, {position}, "{name}")')
        return Term(name, source.dtype if source.is_float else "int64", _SMALL * _MAX_ELEMENTS, source.shape)

    def scatter(self):
        base, position, axes = self._along_one_axis()
        if position is None or not self.least(base.shape[position]):
            return None
        adds, extent, indices = self.chance(0.6), base.shape[position], list(axes)
        base = self._summable(base) if adds else base
        axes[indices[position]] = self.random.choice(self.extents)
        wrapped = f"({indices[position]} * 2) % {extent}"
        indices[position] = self.positions(axes, f"-{extent}", extent) if self.chance(0.7) else wrapped
        value = self.operand(axes).to(base.dtype).small()
        name = self._function(len(axes), f"{_tuple(indices)}, {value.text}")
        self.read.add(base.text)
        shape = _tuple(list(axes.values()))
        self.lines.append(f'{name} = cn.scatter{"_add" * adds}({base.text}, {shape}, {name.lower()}, "{name}")')
        return replace(base, text=name, bound=base.bound + _SMALL * _MAX_ELEMENTS)

    def maths(self):
        source = self.source()
        value = self.load(source, list("ijpq"[: len(source.shape)])).to("float32")
        self.approximate.append(self.define(source.shape, replace(value, text=f"cn.tanh({value.text} * 0.1)")).text)

    def add_stage(self):
        kinds = [self.elementwise] * 6 + [self.stencil] * 6 + [self.reduction] * 7 + [self.window] * 4
        kinds += [self.reshape, self.concatenation, self.gather, self.scan, self.scatter, self.scatter, self.maths]
        kinds += [self.piecewise] * 3
        before = list(self.lines), dict(self.inputs), set(self.read), list(self.approximate)
        while True:
            kind = self.random.choice(kinds)
            tensor = kind()
            if tensor and self.elements(tensor.shape) <= _MAX_ELEMENTS:
                return self.tensors.append(tensor)
            if kind == self.maths:
                return None
            self.lines, self.inputs, self.read, self.approximate = (type(each)(each) for each in before)


@dataclass(frozen=True)
class Program:
    """`definitions` and `constraints` are Python. `limits` gives the range of each input's values."""

    definitions: str
    outputs: list
    limits: dict
    sizes: list
    target: str = "cpu"
    approximate: tuple = ()  # the outputs of a maths function
    constraints: tuple = ()  # on `group`, each dropped if it is refused
    seed: int = 0


def random_program(seed, most_stages=5):
    """With a lower `most_stages`, the first stages of the same program."""
    writer, rng = Writer(seed), random.Random(f"around {seed}")
    count, target = rng.choice([1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 5]), "cuda" if rng.random() < 0.15 else "cpu"
    for _ in range(min(count, most_stages)):
        writer.add_stage()
    made = [x.text for x in writer.tensors[1:]]
    outputs = [name for name in made if name not in writer.read or rng.random() < 0.12] + writer.approximate
    alike = [(a, b) for a in writer.tensors for b in writer.tensors if (a.shape, a.dtype) == (b.shape, b.dtype)]
    options = [f"group.share_buffer({a.text}, {b.text})" for a, b in alike if a.text < b.text]
    options += [
        f"group.ctrl_depend({a}, {b})" for a, b in zip(made, rng.sample(made, len(made)), strict=True) if a != b
    ]
    constraints = tuple(rng.sample(options, min(len(options), rng.choice([0] * 8 + [1, 2]))))
    text = "\n".join(writer.lines)
    return Program(text, outputs, writer.inputs, writer.sizes, target, tuple(writer.approximate), constraints, seed)
