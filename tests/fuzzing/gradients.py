"""Checks the gradients of random programs against finite differences in float64: `python -m fuzzing.gradients`."""

import argparse
import re
import sys
import traceback
import types
from collections import Counter
from dataclasses import replace

import numpy as np

import cinnpy as cn
from fuzzing import reference
from fuzzing.arrays import Mismatch
from fuzzing.carried_stages import CarriedWriter
from fuzzing.programs import random_program
from fuzzing.terms import Term

_STEP, _TOLERANCE = 1e-6, 2e-5
# Reducers of floats: the combiner, its identity, whether it commutes, and its terms.
_SMOOTH_REDUCERS = [
    ("a + b + a * b", 0.0, True, ["(cn.sin({0}) * 0.1)"]),
    ("a * b", 1.0, True, ["(cn.sin({0}) * 0.2 + 1)"]),
    ("cn.maximum(a, b)", -1000.0, True, ["{0}"]),
    ("(a[0] * b[0], a[1] * b[0] + b[1])", (1.0, 0.0), False, ["cn.cos({0})", "{0}"]),
    ("(a[0] + b[0], a[1] + b[1] + a[0] * b[0])", (0.0, 0.0), True, ["cn.sin({0})", "({0} * 0.5)"]),
    ("(a[0] + b[0], a[1] + b[1])", (0.0, 0.0), True, ["cn.sin({0})", "{0}"]),
]


class SmoothWriter(CarriedWriter):
    """Mostly floats, with maths functions and reducers of floats among them."""

    def __init__(self, seed, scale):
        super().__init__(seed, "large" if scale == "huge" else scale)

    def some_type(self):
        return "float64" if self.chance(0.95) else "int32"

    def combined(self, a, b):
        result = super().combined(a, b)
        if result.is_float and self.chance(0.3):
            return Term(f"(cn.{self.random.choice(['sin', 'cos'])}({result.text}) * 4)", result.dtype, 4)
        return result

    def reducer(self, value):
        if self.chance(0.15):
            return super().reducer(value)
        combine, identity, commutes, forms = self.random.choice(_SMOOTH_REDUCERS)
        name, value = f"F{len(self.lines)}", value.to("float64").small()
        self.lines.append(f'{name} = cn.reducer(lambda a, b: {combine}, {identity}, {commutes}, name="{name}")')
        return name, [replace(value, text=x.format(value.text)) for x in forms], isinstance(identity, tuple)

    def extern(self):
        return None


def smooth_program(seed):
    program = random_program(seed, writing=SmoothWriter)
    text = re.sub(r'"(float32|float16|bfloat16)"', '"float64"', program.definitions)
    return replace(program, definitions=text, outputs=list(dict.fromkeys(program.outputs)))


def _in_numpy(program, sizes, inputs, rng=None):
    """The outputs. Inputs that are missing are drawn."""

    def placeholder(shape, dtype, name, strided=False):
        if name not in inputs:
            low, high = (eval(limit, dict(sizes)) for limit in program.limits[name])
            draw = rng.uniform if dtype == "float64" else rng.integers
            inputs[name] = np.array(draw(low, high, shape), dtype)
        return reference.Tensor(inputs[name])

    names = {"cn": types.SimpleNamespace(**vars(reference), placeholder=placeholder), **sizes}
    with np.errstate(all="ignore"):
        exec(program.definitions, names)
    return [names[name].array for name in program.outputs]


def _dot(ours, theirs):
    return sum(float(np.sum(a * b)) for a, b in zip(ours, theirs, strict=True))


def _compare(function, inputs, direction, slope, what):
    """Whether finite differences could judge the slope. They cannot at a kink, or where the function is too steep."""
    low, middle, high = (
        function({x: array + k * _STEP * direction[x] if x in direction else array for x, array in inputs.items()})
        for k in (-1, 0, 1)
    )
    left, right = (middle - low) / _STEP, (high - middle) / _STEP
    scale = _TOLERANCE * (1 + abs(left)) + 1e-9 * abs(middle)
    # A chaotic recurrence magnifies the rounding errors of one side or the other.
    nudged = function({x: array * (1 + 1e-14) if array.dtype == float else array for x, array in inputs.items()})
    if not max(abs(left - right), abs(nudged - middle) / _STEP) <= scale:
        return False
    if not abs(slope - (left + right) / 2) <= 2 * scale:
        raise Mismatch(f"{what} is {slope}, but finite differences give {(left + right) / 2}")
    return True


def _built(arguments, how):
    module = cn.lower("backward", arguments, "cuda" if how == "emulated" else "cpu")
    return cn.build(
        module if how == "plain" else cn.auto_schedule(module), **{"emulate": True} if how == "emulated" else {}
    )


def check(seed, counts=None):
    """Checks one program. A third of them are differentiated twice."""
    counts = Counter() if counts is None else counts
    program, rng = smooth_program(seed), np.random.default_rng(seed)
    symbols = {x: cn.Var(x) for x in sorted(set(re.findall(r"\b[mnk]\b", program.definitions)))}
    exec(program.definitions, names := {"cn": cn, **symbols})
    floats = [x for x in program.limits if names[x].dtype == "float64"]
    outputs = [names[x] for x in program.outputs]
    cotangents = [cn.placeholder(x.shape, "float64", f"G{k}") for k, x in enumerate(outputs)]
    if not floats:
        return counts
    found = cn.gradients(outputs, [names[x] for x in floats], cotangents)
    listed = [*symbols.values(), *[names[x] for x in program.limits], *cotangents]
    how = (
        "emulated"
        if program.target == "cuda" and sys.platform == "linux"
        else ["plain", "automatic"][rng.random() < 0.7]
    )
    first, second = _built([*listed, *found], how), None
    if seed % 3 == 0:
        weights = [cn.placeholder(x.shape, "float64", f"V{k}") for k, x in enumerate(found)]
        second = _built([*listed, *weights, *cn.gradients(found, [names[x] for x in floats], weights)], "automatic")
    counts[how] += 1

    for sizes in program.sizes[: 2 if symbols else 1]:
        inputs = {}
        seeds = [np.array(rng.normal(size=x.shape)) for x in _in_numpy(program, sizes, inputs, rng)]
        smooth = [seed * (x.dtype == "float64") for seed, x in zip(seeds, outputs, strict=True)]

        def run(kernel, inputs, *more, sizes=sizes, seeds=seeds):
            result = kernel(*[sizes[x] for x in symbols], *[np.array(inputs[x]) for x in program.limits], *seeds, *more)
            return list(result) if floats[1:] else [result]

        def forward(inputs, sizes=sizes, smooth=smooth):
            return _dot(_in_numpy(program, sizes, inputs), smooth)

        gradients = run(first, inputs)
        direction = {x: np.array(rng.normal(size=inputs[x].shape)) for x in floats}
        for name, gradient in zip(floats, gradients, strict=True):
            slope = _dot([gradient], [direction[name]])
            is_judged = _compare(forward, inputs, {name: direction[name]}, slope, f"the slope in {name} with {sizes}")
            counts["nonzero" if is_judged and slope else "zero" if is_judged else "at a kink"] += 1
        if second is not None:
            vectors = [np.array(rng.normal(size=x.shape)) for x in gradients]
            slope = _dot(run(second, inputs, *vectors), direction.values())
            is_judged = _compare(
                lambda x, v=vectors, run=run: _dot(run(first, x), v),
                inputs,
                direction,
                slope,
                f"the curvature with {sizes}",
            )
            counts["second order"] += is_judged and slope != 0
    return counts


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzzing.gradients", description=__doc__)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    options, counts = parser.parse_args(), Counter()
    for seed in range(options.seed, options.seed + options.cases):
        try:
            check(seed, counts)
        except Exception as error:
            if any(limit in str(error) for limit in ("nothing bounds the number of terms", "has room for")):
                counts["refused"] += 1
                continue
            counts["failed"] += 1
            print(f"--- seed {seed}\n{smooth_program(seed).definitions}\n{traceback.format_exc(-4)}", flush=True)
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
