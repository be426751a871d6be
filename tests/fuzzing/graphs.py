"""Random chains of PyTorch's operators, compiled by the rules and compared with eager: `python -m fuzzing.graphs`.

They reach what the other fuzzer seldom does: deep stacks of inlined views, and sizes large enough to be tiled. Values
are small whole numbers, so that every sum is exact.
"""

import argparse
import random
import sys

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from tqdm import tqdm

from cinnpy.pytorch import Report
from cinnpy.pytorch.compiling import GraphCompiler
from cinnpy.pytorch.decompositions import decompositions

_EXTENTS = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33, 64, 70]
_TYPES = [torch.float32] * 6 + [torch.float64, torch.int32, torch.int64]
_MAX_ELEMENTS = 300_000
_NAMES = {"torch": torch, "F": torch.nn.functional}


class Chain:
    """Writes lines of Python, and keeps those that eager PyTorch can run."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype, self.inputs, self.values, self.lines, self.outputs = rng.choice(_TYPES), {}, {}, [], []
        self.last = self.new([rng.choice(_EXTENTS) for _ in range(rng.choice([1, 2, 2, 3, 3, 4, 4]))])
        for _ in range(rng.randint(2, 9)):
            while not self.add_line():
                pass
        self.outputs.append(self.last)

    def new(self, shape, below=None):
        shape = [min(extent, 9) for extent in shape] if torch.Size(shape).numel() > _MAX_ELEMENTS else list(shape)
        order = self.random.sample(range(len(shape)), len(shape)) if self.random.random() < 0.2 else range(len(shape))
        value = torch.randint(-3, 4, shape).to(self.dtype) if below is None else torch.randint(below, shape)
        name = f"x{len(self.inputs)}"
        self.values[name] = self.inputs[name] = torch.empty_permuted(shape, list(order), dtype=value.dtype).copy_(value)
        return name

    def add_line(self):
        rng = self.random
        source = self.last if rng.random() < 0.9 else rng.choice(list(self.values))
        kinds = [self.view] * 4 + [self.movement] * 5 + [self.pointwise] * 2 + [self.reduction, self.layer] * 2
        known = dict(self.inputs), dict(self.values)
        try:
            shape = list(self.values[source].shape)
            text = rng.choice(kinds)(source, shape, rng.randrange(len(shape))) if shape else f"{source}[None]"
            value = eval(text, _NAMES | self.values)
        except (RuntimeError, IndexError, ValueError):
            value = None
        if value is None or not 0 < value.numel() <= _MAX_ELEMENTS or value.ndim > 5 or not value.isfinite().all():
            self.inputs, self.values = known
            return False
        text = f"({text}).to({self.dtype})" if value.dtype != self.dtype else text
        text = f"({text}) % 7" if value.abs().max() > 30 else text
        self.outputs += [self.last] if rng.random() < 0.1 or source != self.last else []
        self.last = f"t{len(self.lines)}"
        self.values[self.last] = eval(text, _NAMES | self.values)
        self.lines.append(f"{self.last} = {text}")
        return True

    def like(self, shape):
        old = [name for name, value in self.values.items() if list(value.shape) == shape and value.dtype == self.dtype]
        return self.random.choice(old) if old and self.random.random() < 0.6 else self.new(shape)

    def view(self, x, shape, dim):
        rng, extent = self.random, shape[dim]
        factor, start = rng.choice([k for k in range(1, extent + 1) if extent % k == 0]), rng.randrange(extent)
        forms = [
            f"{x}.permute({rng.sample(range(len(shape)), len(shape))})",
            f"{x}.flatten({dim}, {rng.randrange(dim, len(shape))})",
            f"{x}.unflatten({dim}, (-1, {factor}))",
            f"{x}.reshape(-1, {factor})",
            f"{x}[{':, ' * dim}{rng.choice([0, 1, start])}:{rng.choice([-1, '', ''])}:{rng.choice([1, 1, 2, 3])}]",
            f"{x}.select({dim}, {start})",
            f"{x}.unsqueeze({dim}).expand({[-1] * dim + [rng.choice([2, 3])] + [-1] * (len(shape) - dim)})",
            f"{x}.chunk(2, {dim})[1]",
        ]
        return rng.choice(forms)

    def movement(self, x, shape, dim):
        rng, length = self.random, self.random.choice(_EXTENTS)
        other = [*shape[:dim], length, *shape[dim + 1 :]]
        widths = [rng.choice([0, 0, 1, 1, 2, 3, -1]) for _ in range(2 * rng.randint(1, min(len(shape), 3)))]
        forms = [
            lambda: f"F.pad({x}, {widths}, value={rng.choice([0, 5])})",
            lambda: f"F.pad({x}, {widths})",
            lambda: f"F.pad({x}, {widths}, {rng.choice(['reflect', 'replicate'])!r})",
            lambda: f"torch.cat([{', '.join(rng.sample([x, self.like(shape), self.like(other)], 3))}], {dim})",
            lambda: f"torch.cat([{self.like(shape)}, {x}], {dim})",
            lambda: f"torch.stack([{x}, {self.like(shape)}], {rng.choice([dim, -1])})",
            lambda: f"{x}.flip({dim})",
            lambda: f"{x}.roll({rng.randint(-3, 3)}, {dim})",
            lambda: f"{x}.{rng.choice(['tril', 'triu'])}({rng.randint(-2, 2)})",
            lambda: f"{x}.repeat({[rng.choice([1, 1, 2]) for _ in shape]})",
            lambda: f"{x}.index_select({dim}, {self.new([length], shape[dim])})",
            lambda: f"{x}.scatter_add({dim}, {self.new(other, shape[dim])}, {self.like(other)})",
            lambda: f"{x}.slice_scatter({x}[{':, ' * dim}1::2] + 1, {dim}, 1, None, 2)",
        ]
        return rng.choice(forms)()

    def pointwise(self, x, shape, dim):
        rng = self.random
        y = self.like(rng.choice([shape, shape, shape[dim:], [rng.choice([1, extent]) for extent in shape]]))
        return rng.choice([f"{x} + {y}", f"{x} * {y}", f"torch.where({y} > 0, {x}, 2)", f"({x} - {y}).relu()"])

    def reduction(self, x, shape, dim):
        rng = self.random
        dims, keep = rng.sample(range(len(shape)), rng.randint(1, len(shape))), rng.random() < 0.5
        forms = [f"{x}.sum({dims}, {keep})", f"{x}.amax({dim}, {keep})", f"{x}.argmax({dim})", f"{x}.cumsum({dim})"]
        return rng.choice([*forms, f"{x} - {x}.amax({dim}, True)", f"{x} + {x}.sum({dim}, True)"])

    def layer(self, x, shape, dim):
        rng, width = self.random, self.random.choice(_EXTENTS)
        if len(shape) not in (3, 4) or rng.random() < 0.4 or not self.dtype.is_floating_point:
            forms = [
                lambda: f"{x} @ {self.like([*rng.choice([[], shape[:-2]]), shape[-1], width])}",
                lambda: f"{self.like([width, shape[-2]])} @ {x}",
                lambda: f"F.linear({x}, {self.like([width, shape[-1]])}, {self.like([width])})",
                lambda: f"{x} @ {x}.mT",
            ]
            return rng.choice(forms)()
        side, stride, groups = rng.choice([1, 2, 3, 3, 5]), rng.choice([1, 1, 2]), rng.choice([1, 1, 1, shape[-3]])
        if rng.random() < 0.3:
            return f"F.max_pool2d({x}, {side}, {stride}, {rng.randint(0, side // 2)}, ceil_mode={rng.random() < 0.3})"
        weight = self.like([groups if groups > 1 else width, shape[-3] // groups, side, rng.choice([side, side, 1])])
        return f"F.conv2d({x}, {weight}, None, {stride}, {rng.randint(0, 2)}, {rng.choice([1, 1, 2])}, {groups})"

    def __str__(self):
        results = ", ".join(f"{name} + 1" for name in dict.fromkeys(self.outputs))
        return "\n    ".join([f"def chain({', '.join(self.inputs)}):", *self.lines, f"return [{results}]"])


def check(seed):
    """Raises an error that shows the chain, unless it gives eager's results. Returns the report."""
    chain, names, report = Chain(seed), dict(_NAMES), Report()
    exec(str(chain), names)
    inputs, mode = list(chain.inputs.values()), "symbolic" if chain.random.random() < 0.25 else "fake"
    try:
        graph = make_fx(torch.func.functionalize(names["chain"]), decompositions(), mode)(*inputs)
        results = GraphCompiler(report).compile(graph, inputs)(list(inputs))
        torch.testing.assert_close(results, names["chain"](*inputs), rtol=0, atol=0)
        assert not report.reruns
    except Exception as error:
        error.add_note(f"seed {seed}, {mode} sizes {[list(x.shape) for x in inputs]}, {chain.dtype}\n{chain}")
        raise
    return report


def run_cases(check, description, count):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cases", type=int, default=count)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first case")
    arguments, failures = parser.parse_args(), 0
    for seed in tqdm(range(arguments.first, arguments.first + arguments.cases), disable=None):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            tqdm.write("\n".join([repr(error), *getattr(error, "__notes__", [])]))
    print(f"{arguments.cases} cases, {failures} failures")
    sys.exit(failures > 0)


if __name__ == "__main__":
    run_cases(check, __doc__, 1000)
