"""The survey's cases: seeded draws of everyday work, each written for cinnpy, NumPy and PyTorch."""

import math
import random
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import scipy.special
import torch

import cinnpy as cn
from cinnpy.ops import convolutions

_NAMES = {"cn": cn, "ops": cn.ops, "np": np, "special": scipy.special, "torch": torch, "F": torch.nn.functional}
_NAMES["conv2d_weight"] = convolutions.weight_gradient
_FLOATS = {"float32": 10, "float64": 3, "float16": 1.5, "bfloat16": 1.5}
_TYPES = _FLOATS | {"uint8": 2, "int32": 2}
_LAYOUTS = {"dense": 10, "fortran": 2, "transposed": 2, "cropped": 2, "stepped": 2, "broadcast": 1}
_NOTABLE = [2, 3, 3, 4, 5, 7, 8, 13, 13, 16, 17, 31, 32, 64, 67, 128, 251, 256, 512, 1021, 1024]
# The range of each function's arguments, and its name in NumPy (or SciPy) and PyTorch where that differs.
_FUNCTIONS = {
    **dict.fromkeys(["exp", "exp2", "expm1", "sinh", "cosh", "tanh", "sin", "cos", "tan", "arctan"], (-5, 5)),
    **dict.fromkeys(["erf", "erfc", "sigmoid", "floor", "round"], (-5, 5)),
    **dict.fromkeys(["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "lgamma", "power"], (0.1, 8)),
    **dict.fromkeys(["arcsin", "arccos"], (-1, 1)),
    **dict.fromkeys(["arctan2", "fmod", "remainder"], (0.1, 8)),
}
_IN_NUMPY = {"erf": "special.erf", "erfc": "special.erfc", "sigmoid": "special.expit", "lgamma": "special.gammaln"}


@dataclass(frozen=True)
class Operand:
    shape: tuple
    dtype: str
    layout: str = "dense"
    limits: tuple = (-2, 2)  # of a float's values; integers are drawn from 0 up to `limits[1]`, at least 100

    def __str__(self):
        return f"{self.dtype}{list(self.shape)}{'' if self.layout == 'dense' else ' ' + self.layout}"

    def make(self, seed):
        """The same memory as a NumPy array and as a PyTorch tensor."""
        rng, shape, order = random.Random(seed), list(self.shape), list(range(len(self.shape)))
        axis, key = rng.randrange(len(shape)), [slice(None)] * len(shape)
        if self.layout == "fortran":
            order.reverse()
        while self.layout == "transposed" and order == sorted(order) and len(order) > 1:
            rng.shuffle(order)
        for k in {axis, len(shape) - 1} if self.layout == "cropped" else ():
            before = rng.randint(0, 3)
            key[k], shape[k] = slice(before, before + shape[k]), before + shape[k] + rng.randint(1, 3)
        if self.layout == "stepped":
            step = rng.choice([2, 2, 3])
            key[axis], shape[axis] = slice(None, None, step), shape[axis] * step
        if self.layout == "broadcast":
            shape[axis] = 1
        whole = self._values([shape[k] for k in order], np.random.default_rng(seed))
        is_bfloat = self.dtype == "bfloat16"
        tensor = torch.from_numpy(whole.view(np.int16)).view(torch.bfloat16) if is_bfloat else torch.from_numpy(whole)
        back = np.argsort(order).tolist()
        array, tensor = whole.transpose(back)[*key], tensor.permute(back)[*key]
        return (np.broadcast_to(array, self.shape) if array.shape != self.shape else array), tensor.expand(self.shape)

    def _values(self, shape, generator):
        if self.dtype not in _FLOATS:
            return generator.integers(0, self.limits[1] if self.dtype == "int64" else 100, shape, self.dtype)
        low, high = self.limits
        values = generator.random(shape, np.float32) * np.float32(high - low) + np.float32(low)
        return values.astype(ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype)


@dataclass(frozen=True)
class Case:
    """Expressions of the operands, which are `a`, `b` and so on, or the list `x`. A peer that has no way is None."""

    kind: str
    operands: list
    ours: str
    numpy: str | None
    torch: str

    def __str__(self):
        shown = "; ".join(map(str, self.operands[:3]))
        return f"{self.ours} of {shown}{f' and {len(self.operands) - 3} more' if self.operands[3:] else ''}"


def function_of(text):
    return eval(f"lambda *x: (lambda a, b=None, c=None, *_: {text})(*x)", dict(_NAMES))


def drawn_case(seed, number, scale=1):
    """`scale` multiplies the amount of work."""
    draw = _Draw(f"{seed} {number}")
    draw.elements, draw.products = (3e5 * scale, 4e6 * scale), (5e6 * scale, 4e8 * scale)
    kind = draw.weighted(_KINDS)
    operands, ours, *peers = getattr(draw, kind)()
    in_numpy, in_torch = peers or (ours, ours)
    return Case(kind, operands, ours, in_numpy, in_torch)


_KINDS = {
    "elementwise": 4, "maths": 3, "reduction": 4, "matmul": 3, "convolution": 2.5, "normalization": 2,
    "transposition": 1, "padding": 1, "concatenation": 1, "gather": 1, "scan": 1, "stencil": 1, "chain": 2,
}  # fmt: skip


class _Draw(random.Random):
    """Each kind of work is a method that returns the operands and one expression, or one for each library."""

    def weighted(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def log_uniform(self, low, high):
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def extents(self, rank, total, least=2):
        """Extents that multiply to about `total`. One of them, in any position, takes what the others leave."""
        while True:
            known = [self.choice(_NOTABLE) if self.random() < 0.5 else self.log_uniform(2, 4096) for _ in range(rank)]
            known[0] = total // math.prod(known[1:])
            if min(known) >= least:
                return tuple(self.sample(known, rank))

    def operand(self, types=_TYPES, least=2, **more):
        shape = self.extents(self.randint(2, 4), self.log_uniform(*self.elements), least)
        return Operand(shape, self.weighted(types), self.weighted(_LAYOUTS), **more)

    def partner(self, first, broadcasts=True):
        """An operand of the same type and shape, or of a shape that broadcasts to it."""
        shape, layout = first.shape, self.choice([first.layout, "dense"])
        if broadcasts and self.random() < 0.5:
            shape, layout = tuple(self.choice([1, extent]) for extent in shape), "dense"
        return replace(first, shape=shape, layout=layout)

    def axis(self, operand):
        return self.randrange(len(operand.shape))

    def elementwise(self):
        a = self.operand()
        operands = [a, self.partner(a)]
        rounding = ["a / b", "a % 0.75"] if a.dtype in _FLOATS else ["a // 7", "a // (b + 1)", "a & b"]
        plain = self.choice(["a + b", "a + b", "a * b", "a - b", "a > b", "a == b", "a * b + a", *rounding, None, None])
        if plain:
            return operands[: 1 + ("b" in plain)], plain
        form = self.choice(["{}.maximum(a, b)", "{}.where(a > b, a, b + 1)"])
        return operands, form.format("cn"), form.format("np"), form.format("torch")

    def maths(self):
        name = self.choice(list(_FUNCTIONS))
        a = self.operand(_FLOATS, limits=_FUNCTIONS[name])
        is_binary = name in ("power", "arctan2", "fmod", "remainder")
        call = "(a, b)" if is_binary else "(a)"
        in_numpy = "1 / np.sqrt(a)" if name == "rsqrt" else _IN_NUMPY.get(name, f"np.{name}") + call
        operands = [a, replace(self.partner(a), limits=(0.5, 3))][: 1 + is_binary]
        return operands, f"cn.{name}{call}", in_numpy, f"torch.{'pow' if name == 'power' else name}{call}"

    def reduction(self):
        name = self.choice(["sum", "sum", "sum", "max", "min", "mean", "argmax", "var"])
        a = self.operand(_FLOATS if name in ("mean", "var") else _TYPES)
        rank = len(a.shape)
        axes = tuple(sorted(self.sample(range(rank), self.choice([1, 1, self.randint(1, rank)]))))
        if name == "argmax":
            return [a], f"a.argmax({self.choice([None, *range(rank)])})"
        in_torch = {"max": "amax", "min": "amin"}.get(name, name), ", correction=0" * (name == "var")
        return [a], f"a.{name}({axes})", f"a.{name}({axes})", f"a.{in_torch[0]}({axes}{in_torch[1]})"

    def matmul(self):
        dtype, rank = self.weighted(_FLOATS | {"int32": 0.5}), self.choice([3, 3, 4])
        while True:
            m, k, n, *batch = self.extents(rank, self.log_uniform(*self.products))
            if math.prod(batch) * max(m * k, k * n, m * n) <= 8e6:
                break
        shapes = (*batch, m, k), (*self.choice([batch, batch, []]), k, n)
        turned = [self.random() < 0.3 for _ in shapes]
        layouts = _LAYOUTS | {"dense": 30, "broadcast": 0}
        operands = [
            Operand((*x[:-2], x[-1], x[-2]) if is_turned else x, dtype, self.weighted(layouts))
            for x, is_turned in zip(shapes, turned, strict=True)
        ]
        text = f"a{'.mT' * turned[0]} @ b{'.mT' * turned[1]}"
        # NumPy has no BLAS for other types, and takes seconds.
        return operands, text, text if dtype in ("float32", "float64") else None, text

    def convolution(self):
        dtype = self.weighted(_FLOATS | {"float32": 30})
        while True:
            taps, stride, batch = (
                self.choice([1, 3, 3, 3, 5, 7]),
                self.choice([1, 1, 1, 2, 2, 4]),
                self.choice([1, 1, 4]),
            )
            channels, filters = (self.choice([3, 8, 16, 24, 32, 64, 96, 128, 256, self.randint(2, 200)]) for _ in "cf")
            groups = self.choice([1, 1, 1, 1, 2, 4, channels, channels])
            filters = channels if groups == channels else filters
            height, width = self.log_uniform(7, 256), self.log_uniform(7, 256)
            sides = [(side - 1) // stride + 1 for side in (height, width)]
            work = batch * filters * math.prod(sides) * taps**2 * channels // groups
            largest = batch * max(channels * height * width, filters * math.prod(sides))
            if (
                self.products[0] <= work <= self.products[1]
                and largest <= self.elements[1]
                and not channels % groups
                and not filters % groups
            ):
                break
        layout = self.weighted({"dense": 8, "transposed": 1, "cropped": 1})
        images = Operand((batch, channels, height, width), dtype, layout)
        weight = Operand((filters, channels // groups, taps, taps), dtype)
        features = Operand((batch, filters, *sides), dtype)
        options = f"stride={stride}, padding={taps // 2}" + f", groups={groups}" * (groups > 1)
        match self.choice(["forward", "forward", "forward", "input", "weight"]):
            case "input":
                extra = tuple((side - 1) % stride for side in (height, width))
                call = f"conv_transpose2d(a, b, {options}, output_padding={extra})"
                return [features, weight], f"ops.{call}", None, f"F.{call}"
            case "weight":
                call = f"conv2d_weight(a, {weight.shape}, b, {options})"
                return [images, features], call, None, f"torch.nn.grad.{call}"
        return [images, weight], f"ops.conv2d(a, b, {options})", None, f"F.conv2d(a, b, {options})"

    def normalization(self):
        a = self.operand(_FLOATS)
        axis, last = self.axis(a), a.shape[-1:]
        match name := self.choice(["softmax", "softmax", "log_softmax", "layer_norm", "standardize", "normalize"]):
            case "layer_norm":
                call = f"layer_norm(a, {last}, b, c)"
                formula = "(a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 1e-5) * b + c"
                return [a, *[Operand(last, a.dtype)] * 2], f"ops.{call}", formula, f"F.{call}"
            case "standardize":
                form = f"(a - a.mean({axis}, keepdims=True)) / (a.std({axis}, keepdims=True{{}}) + 1)"
                return [a], form.format(""), form.format(""), form.format(", correction=0")
            case "normalize":
                form = f"a / {{}}.sqrt((a * a).sum({axis}, keepdims=True) + 1)"
                return [a], *map(form.format, ("cn", "np", "torch"))
        return [a], f"ops.{name}(a, {axis})", f"special.{name}(a, {axis})", f"a.{name}({axis})"

    def transposition(self):
        a = self.operand()
        order = list(range(len(a.shape)))
        while order == sorted(order):
            self.shuffle(order)
        copy = "clone(memory_format=torch.contiguous_format)"
        return [a], f"a.transpose({order})", f"a.transpose({order}).copy()", f"a.permute({order}).{copy}"

    def padding(self):
        a, mode = self.operand(least=3), self.choice(["constant", "constant", "reflect", "edge"])
        padded = len(a.shape) if mode == "constant" else min(len(a.shape) - 1, 2)
        widths = [(0, 0)] * (len(a.shape) - padded) + [(self.randint(0, 2), self.randint(1, 2)) for _ in range(padded)]
        flat = [width for pair in widths[::-1][:padded] for width in pair]
        call = f"pad(a, {widths}, {mode!r})"
        return [a], f"ops.{call}", f"np.{call}", f"F.pad(a, {flat}, {'replicate' if mode == 'edge' else mode!r})"

    def concatenation(self):
        whole, count = self.operand(), self.choice([2, 2, 3, 4, self.log_uniform(5, 200)])
        axis, name = self.axis(whole), self.choice(["concatenate", "concatenate", "stack"])
        count, before, after = min(count, whole.shape[axis]), whole.shape[:axis], whole.shape[axis + 1 :]
        if name == "stack" and whole.shape[axis] <= 200:
            operands = [replace(whole, shape=(*before, *after))] * whole.shape[axis]
        else:
            name, cuts = "concatenate", [0, *sorted(self.sample(range(1, whole.shape[axis]), count - 1))]
            lengths = np.diff([*cuts, whole.shape[axis]]).tolist()
            operands = [replace(whole, shape=(*before, length, *after)) for length in lengths]
        return operands, *[f"{library}.{name}(x, {axis})" for library in ("ops", "np", "torch")]

    def gather(self):
        a = self.operand()
        axis = self.axis(a)
        count = max(self.log_uniform(*self.elements) * a.shape[axis] // math.prod(a.shape), 2)
        indices = Operand((count,), "int64", limits=(0, a.shape[axis]))
        return [a, indices], f"a.take(b, {axis})", f"a.take(b, {axis})", f"a.index_select({axis}, b)"

    def scan(self):
        a = self.operand()
        axis = self.axis(a)
        return [a], f"cn.cumsum(a, {axis})", f"a.cumsum({axis})", f"a.cumsum({axis})"

    def stencil(self):
        a = self.operand(_FLOATS | {"int32": 1}, least=4)
        axes = self.sample(range(len(a.shape)), 2)

        def at(*shifts):
            spans = dict(zip(axes, shifts, strict=True))
            return (
                f"a[{', '.join((':-2', '1:-1', '2:')[spans[k]] if k in spans else ':' for k in range(len(a.shape)))}]"
            )

        laplacian = f"{at(0, 1)} + {at(2, 1)} + {at(1, 0)} + {at(1, 2)} - 4 * {at(1, 1)}"
        box = " + ".join(at(y, x) for y in range(3) for x in range(3))
        return [a], self.choice([laplacian, box, f"{at(2, 1)} - {at(0, 1)}"])

    def chain(self):
        a = self.operand(_FLOATS)
        axis = self.axis(a)
        first = self.choice(["(a - b) * (a - b)", "abs(a - b)", "a * b + 1", "{0}.exp(a) * b", "{0}.tanh(a + b)"])
        form = self.choice(
            [f"({first}).sum({axis})", f"({first}).mean({axis})", f"({first}) * 0.5 + a", f"a - ({first}).sum()"]
        )
        return [a, self.partner(a)], *map(form.format, ("cn", "np", "torch"))
