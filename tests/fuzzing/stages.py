"""The kinds of stage that a random program is made of."""

import math
from dataclasses import replace

from fuzzing import reference
from fuzzing.terms import SMALL, Term, TermWriter, tuple_of

# The types of a contraction's operands that instructions and packing are for, by the type of their products.
_NARROW = {
    "int32": [("uint8", "int8"), ("uint8", "int8"), ("int8", "int8"), ("int16", "uint8")],
    "float32": [("bfloat16", "bfloat16"), ("float16", "float16"), ("float32", "int8")],
}


class StageWriter(TermWriter):
    """Each kind gives its tensor, or nothing if its source does not suit it."""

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
            (self.extent(f"{extent} * {width}"), [(f"@ % {extent}", None)]),
        ]
        if least >= width:
            views += [(self.extent(f"{extent} - {width}"), [("@", None), (f"@ + {width}", None)])] * 4
        return rng.choice(views)

    def mapping(self, plain, source=None):
        """Elementwise work, stencils, transposes and broadcasts."""
        rng, source = self.random, source or self.source()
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
            value = self.combined(value, Term(rng.choice(list(axes)), "int64", self.most_elements))
        return self.define(list(axes.values()), value)

    def elementwise(self):
        return self.mapping(plain=1)

    def stencil(self):
        return self.mapping(plain=0.35)

    def reshape(self):
        source = self.source()
        if len(source.shape) >= 2:
            a, b, *rest = source.shape
            if not self.least(b):
                return None
            indices = [f"i // {b}", f"i % {b}", *"jp"[: len(rest)]]
            flat = self.define([self.extent(f"{a} * {b}"), *rest], self.load(source, indices))
            if self.chance(0.6):
                return flat
            rows, columns = self.random.sample([a, b], 2)
            return self.define([rows, columns, *rest], self.load(flat, [f"i * {columns} + j", *"pq"[: len(rest)]]))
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
        extra = rng.choice(self.extents)
        if self.chance(0.4) and self.elements([*source.shape, extra]) < 3 * self.most_elements:
            shape.append(extra)
        axes = dict(zip("ijpq", shape, strict=False))
        over = {indices[k]: source.shape[k] for k in gone}
        is_full, value = all(map(self.least, over.values())), self.load(source, indices)
        if len(over) > 1 and self.chance(0.3):
            inner, extent = over.popitem()
            value = self.reduced(value, [inner], axes | over | {inner: extent}, is_full)
        value = self.reduced(value, list(over), axes | over, is_full)
        return self.define(shape, self.combined(value, self.operand(axes)) if self.chance(0.2) else value)

    def contraction(self):
        """A matrix product or a convolution as users write it, which is what the rules for tiles look for."""
        rng, (source, position, _) = self.random, self._along_one_axis()
        if position is None:
            return None
        source, dtype = self._summable(source), rng.choice(["float32"] * 4 + ["float64", "int32"])
        shape = [x for k, x in enumerate(source.shape) if k != position]
        shape.insert(new := rng.choice([0, len(shape), len(shape)]), rng.choice(self.extents))
        if self.elements([*source.shape, shape[new]]) > self.most_points:
            return None
        names = list("ijpq"[: len(shape)])
        over, guards = {self.reduce_axis(source.shape[position]): source.shape[position]}, []
        indices = names[:new] + names[new + 1 :]
        if indices and self.chance(0.3):
            over[tap := self.reduce_axis("3")] = "3"
            extent, indices[-1] = shape[names.index(indices[-1])], f"{indices[-1]} + {tap} - 1"
            guards = [f"({indices[-1]} >= 0) & ({indices[-1]} < {extent})"]
        indices.insert(position, next(iter(over)))
        axes = dict(rng.sample([(names[new], shape[new]), *over.items()], len(over) + 1))
        narrow = rng.choice(_NARROW["int32" if dtype == "float64" else dtype]) if self.chance(0.5) else None
        dtype = "int32" if narrow and dtype == "float64" else dtype
        weights = self.placeholder(axes.values(), narrow[1] if narrow else dtype)
        left, right = self.load(source, indices, guards), self.load(weights, list(axes)[-len(weights.shape) :])
        left = left.to(narrow[0]) if narrow else left
        total = f"cn.reduce_sum({left.to(dtype).text} * {right.to(dtype).text}, [{', '.join(over)}])"
        return self.define(shape, Term(total, "int64" if dtype == "int32" else dtype, 256 * SMALL * self.most_elements))

    def window(self):
        """Convolutions, pooling, and triangular and ragged sums."""
        source, position, axes = self._along_one_axis()
        if position is None:
            return None
        name, extent = list(axes)[position], source.shape[position]
        if self.elements([*source.shape, max([extent, *self.extents], key=self.greatest)]) > self.most_points:
            return None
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

    def polytope(self):
        """Reductions over several axes, whose extents may be triangular, ragged or empty. Siblings start alike."""
        rng, source = self.random, self.source()
        shape = [rng.choice(self.extents) for _ in range(rng.choice([1, 1, 2]))]
        axes = dict(zip("ij", shape, strict=False))
        lengths = [self._length(axes, position) for position in range(rng.choice([1, 2, 2, 3]))]
        if self.elements(shape) * math.prod(longest for _, longest in lengths) > self.most_points // 4:
            return None
        if self.chance(0.5):
            self.siblings.append(self._reduction_over(source, axes, lengths[: rng.randint(1, len(lengths))]))
        return self._reduction_over(self.source() if self.chance(0.3) else source, axes, lengths)

    def _length(self, axes, position):
        """The extent of a reduce axis, in which `@` is the axis before it, and a bound on that."""
        rng = self.random
        name, other, limit = rng.choice(list(axes)), rng.choice(self.extents), rng.choice([3, 5, 9, 13])
        own = self.greatest(axes[name])
        forms = [(name, own), (f"{name} + 1", own), (f"{axes[name]} - {name}", own), (f"{name} - 2", own)]
        forms += [(f"{limit} - {name}", limit), (f"{name} // 2 + 1", own), (f"cn.minimum({name}, 3)", 3)]
        forms += [(f"{limit} - {axes[name]}", limit), (f"{limit} - {other}", limit)] * 2
        forms += [("2", 2), ("3", 3), (other, self.greatest(other)), (f"{other} - 2", self.greatest(other))]
        forms += [("@", own), ("3 - @", 3)] * bool(position)
        forms += [(f"{t} + {rng.randint(0, 1)}", self.greatest(count)) for t, count in self.counters.items()] * 4
        return (self.positions(axes, "-1", "5"), 4) if self.chance(0.12) else rng.choice(forms)

    def _reduction_over(self, source, axes, lengths):
        over = []
        for length, _ in lengths:
            over.append(self.reduce_axis(length.replace("@", over[-1] if over else "")))
        indices, guards = [], []
        for extent in source.shape:
            index = " + ".join(self.random.sample([*axes, *over, *over], self.random.choice([1, 1, 2])))
            wraps = self.least(extent) > 0 and self.chance(0.4)
            indices.append(f"({index}) % {extent}" if wraps else index)
            guards += [] if wraps else [f"({index} < {extent})"]
        return self.define(list(axes.values()), self.reduced(self.load(source, indices, guards), over, axes, False))

    def _summable(self, source):
        if source.bound <= SMALL and source.dtype != "uint8":
            return source
        value = self.load(source, list("ijpq"[: len(source.shape)]))
        return self.define(source.shape, value.to("int32" if source.dtype == "uint8" else source.dtype).small())

    def cumsum(self):
        source, position, _ = self._along_one_axis()
        if position is None:
            return None
        source = self._summable(source)
        name = f"T{len(self.lines)}"
        self.read.add(source.text)
        self.lines.append(f'{name} = cn.cumsum({source.text}, {position}, "{name}")')
        return Term(name, source.dtype if source.is_float else "int64", SMALL * self.most_elements, source.shape)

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
        name = self.function(len(axes), f"{tuple_of(indices)}, {value.text}")
        self.read.add(base.text)
        shape = tuple_of(list(axes.values()))
        self.lines.append(f'{name} = cn.scatter{"_add" * adds}({base.text}, {shape}, {name.lower()}, "{name}")')
        return replace(base, text=name, bound=base.bound + SMALL * self.most_elements)

    def maths(self):
        source = self.source()
        value = self.load(source, list("ijpq"[: len(source.shape)])).to("float32")
        forms = ["cn.tanh({0} * 0.1)", "cn.exp({0} % 13)", "cn.log(abs({0}) + 1.5)", "cn.sin({0} * 1000.5)"]
        forms += ["cn.where({0} > 2, cn.cos({0} * 65536), cn.sqrt(abs({0})))"]
        result = replace(value, text=self.random.choice(forms).format(value.text))
        self.approximate.append(self.define(source.shape, result).text)

    def masking(self):
        """By way of a tensor of bools."""
        source = self.source()
        axes = dict(zip("ijpq", source.shape, strict=False))
        value, other = self.load(source, list(axes)), self.operand(axes).to(source.dtype)
        mask = self.load(self.define(source.shape, Term(f"{value.text} > 1", "bool", 1)), list(axes))
        chosen = f"cn.where({mask.text}, {value.text}, {other.text})"
        return self.define(source.shape, Term(chosen, source.dtype, max(value.bound, other.bound)))

    def extern(self):
        """A copy, made by a C function."""
        source, name = self.source(), f"T{len(self.lines)}"
        size = " * ".join([str(reference.numpy_type(source.dtype).itemsize), *source.shape])
        self.read.add(source.text)
        inputs = f"[{source.text}, {size}]"
        self.lines.append(f'{name} = cn.extern({tuple_of(source.shape)}, "{source.dtype}", {inputs}, copy, "{name}")')
        return replace(source, text=name)

    def kinds(self, target):
        """Inside a step, where `target` is None, every result must be exact and no C function is called."""
        kinds = [self.elementwise] * 6 + [self.stencil] * 6 + [self.reduction] * 7 + [self.window] * 4
        kinds += [self.reshape, self.concatenation, self.gather, self.cumsum, self.scatter, self.scatter]
        kinds += [self.polytope] * 7 + [self.piecewise] * 3 + [self.masking] + [self.extern] * (target == "cpu")
        contractions = 20 if self.is_large else 12 if target == "cuda" else 4  # only those can use tensor cores
        return kinds + [self.contraction] * contractions + [self.maths] * bool(target)

    def add_stage(self, target):
        kinds = self.kinds(target)
        before = list(self.lines), dict(self.inputs), set(self.read), list(self.approximate)
        while True:
            kind, self.siblings = self.random.choice(kinds), []
            tensor = kind()
            if tensor and self.elements(tensor.shape) <= self.most_elements:
                return self.tensors.extend([*self.siblings, tensor])
            if kind == self.maths:
                return None
            self.lines, self.inputs, self.read, self.approximate = (type(each)(each) for each in before)
