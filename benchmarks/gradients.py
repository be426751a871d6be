"""Times the forward and the backward pass of drawn layers, with no hand schedule, beside torch.compile and JAX."""

import statistics
import time
from functools import partial

import gradient_work as work
import jax
import numpy as np
import torch
from carried import Draw, started
from harness import check, ms, race, random, ratio, table, us

import cinnpy as cn
from cinnpy.pytorch import custom_op


def _swiglu(draw):
    tokens, width = draw.extent(128, 1024), draw.extent(256, 768)
    hidden = draw.extent(2 * width, 4 * width)
    weights = [random(*shape, seed=k) / 16 for k, shape in enumerate([(width, hidden)] * 2 + [(hidden, width)])]
    return [random(tokens, width), *weights], {}


def _rms_norm(draw):
    width = draw.extent(256, 4096)
    return [random(draw.extent(512, 4096), width), random(width)], {}


def _cross_entropy(draw):
    rows, classes = draw.extent(128, 1024), draw.extent(1000, 32000)
    return [random(rows, classes), np.random.default_rng(rows).integers(0, classes, rows)], {}


def _convolution(draw):
    batch, side, channels = draw.choice(2, 4, 8, 16), draw.extent(14, 64), draw.extent(32, 128)
    taps, filters = draw.choice(3, 3, 3, 5), draw.extent(32, 128)
    return [random(batch, channels, side, side), random(filters, channels, taps, taps)], {
        "stride": draw.choice(1, 1, 2)
    }


def _attention(draw):
    shape = draw.choice(1, 2), draw.choice(4, 8), draw.extent(200, 2048), draw.choice(64, 64, 128)
    return [random(*shape, seed=k) for k in range(3)], {"causal": draw.choice(False, True)}


def _warp(draw):
    batch, channels, height, width = (
        draw.choice(2, 4, 8),
        draw.choice(3, 8, 32),
        draw.extent(64, 256),
        draw.extent(64, 256),
    )
    # The offsets keep clear of whole pixels, where the three sides may round to different cells.
    offsets = np.round(3 * random(batch, height, width, 2)) + 0.5 + np.tanh(random(batch, height, width, 2, seed=1)) / 3
    pixels = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1)
    return [random(batch, channels, height, width), (pixels + offsets).astype(np.float32)], {}


def _selective_scan(draw):
    batch, length, channels = draw.choice(1, 2, 4), draw.extent(128, 1024), draw.extent(128, 768)
    x, delta = random(batch, length, channels), np.abs(random(batch, length, channels, seed=1)) / 10
    return [x, delta, -np.exp(random(channels, 16)), random(batch, length, 16), random(batch, length, 16, seed=1)], {}


KINDS = {
    "swiglu": _swiglu,
    "rms_norm": _rms_norm,
    "cross_entropy": _cross_entropy,
    "convolution": _convolution,
    "attention": _attention,
    "warp": _warp,
    "selective_scan": _selective_scan,
}


def with_gradients(layer):
    """The function from a cotangent and the layer's arrays to its result and its gradients."""

    def both(cotangent, *arrays):
        result = layer(*arrays)
        return result, *cn.gradients([result], [x for x in arrays if x.dtype == "float32"], [cotangent])

    return cn.jit(both)


def _in_torch(layer, cotangent, arrays):
    tensors = [torch.from_numpy(x).requires_grad_(x.dtype == np.float32) for x in arrays]
    smooth, seed = [x for x in tensors if x.requires_grad], torch.from_numpy(cotangent)

    def both():
        result = layer(*tensors)
        return result.detach(), *torch.autograd.grad(result, smooth, seed)

    return both


def _in_jax(layer, cotangent, arrays):
    smooth, others = ([jax.numpy.asarray(x) for x in arrays if (x.dtype == np.float32) == kind] for kind in (1, 0))

    @jax.jit
    def both(seed, smooth, others):
        result, pull = jax.vjp(lambda *x: layer(*x, *others), *smooth)
        return result, *pull(seed)

    return partial(lambda *args: jax.block_until_ready(both(*args)), jax.numpy.asarray(cotangent), smooth, others)


def _measure(kind, arrays, options, row, rounds):
    ours, in_torch, in_jax = (partial(getattr(work, kind + x), **options) for x in ("", "_in_torch", "_in_jax"))
    cotangent = np.asarray(random(*in_torch(*map(torch.from_numpy, arrays)).shape))
    torch._dynamo.reset()
    contenders = {
        "cinnpy": partial(with_gradients(ours), cotangent, *arrays),
        "custom_op": _in_torch(custom_op(lambda *x: ours(*x)), cotangent, arrays),
        "torch.compile": _in_torch(torch.compile(in_torch), cotangent, arrays),
        "JAX": _in_jax(in_jax, cotangent, arrays),
    }
    start = time.perf_counter()
    contenders["cinnpy"]()
    first_call, expected = time.perf_counter() - start, _in_torch(in_torch, cotangent, arrays)()
    for name, run in contenders.items():
        for result, due in zip(run(), expected, strict=True):
            check(f"{kind} in {name}", result, due, 1e-3)
    times = race(contenders, rounds)
    best = min(times["torch.compile"], times["JAX"])
    sizes = ", ".join([" x ".join(map(str, x.shape)) for x in arrays[:2]] + [f"{k} {v}" for k, v in options.items()])
    ratios = [ratio(best, times[x]) for x in ("cinnpy", "custom_op")]
    row(kind, sizes, *map(ms, times.values()), *ratios, f"{first_call:.1f}")
    return best / times["cinnpy"]


def overhead():
    @torch.library.custom_op("benchmark::empty", mutates_args=())
    def empty(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    empty.register_autograd(lambda ctx, gradient: (gradient, gradient))
    ours, row = (
        custom_op(lambda x, y: x * y),
        table("A call on two small tensors, µs", "Autograd", "custom_op", "Empty"),
    )
    for is_recorded in (False, True):
        x, y = (torch.ones(16, requires_grad=is_recorded) for _ in range(2))
        times = race({"ours": partial(ours, x, y), "empty": partial(empty, x, y)})
        row("on" if is_recorded else "off", *map(us, times.values()))


def main():
    options = started(f"{__doc__} The kind `overhead` times a call of custom_op.", [*KINDS, "overhead"], count=3)
    if kinds := [kind for kind in options.only if kind in KINDS]:
        times = [f"{x}, ms" for x in ("jit", "custom_op", "torch.compile", "JAX")]
        row = table(f"Seed {options.seed}", "Work", "Sizes", *times, "Ratio", "Through custom_op", "First call, s")
        ratios = {
            x: [
                _measure(x, *KINDS[x](Draw(f"{x} {options.seed} {k}", options.tiny)), row, options.rounds)
                for k in range(options.count)
            ]
            for x in kinds
        }
        row = table("By kind", "Work", "Geometric mean", "Worst")
        for kind, each in (ratios | {"all": [x for own in ratios.values() for x in own]}).items():
            row(kind, f"{statistics.geometric_mean(each):.2f}", f"{min(each):.2f}")
    if "overhead" in options.only:
        overhead()


if __name__ == "__main__":
    main()
