"""Times drawn loops that carry state through `cn.jit`, with no hand schedule. Every side allocates its output."""

import argparse
import math
import statistics
import time
from dataclasses import dataclass
from functools import partial
from random import Random

import carried_numba
import carried_work as work
import numba
import numpy as np
import scipy.linalg
import torch
from harness import check, ms, race, random, ratio, table
from overheads import LOADED, fresh_process
from run import describe_machine, restart_for_benchmarks

import cinnpy as cn

_GRID_BYTES = 96 << 20  # a stencil holds two grids, which must not fit in the last cache together
F = torch.nn.functional


@dataclass(frozen=True)
class Case:
    """`ours` and each of `peers` are called with `arguments`. `exact` is the result, by default the first peer's."""

    sizes: str
    ours: object
    arguments: tuple
    peers: dict
    exact: object = None


class Draw:
    """Seeded extents. With `tiny` they are all small, which checks the results and is no use for timing."""

    def __init__(self, key, tiny):
        self._random, self._tiny = Random(key), tiny

    def extent(self, low, high=None):
        """Log-uniform, and a multiple of 64 one time in three."""
        n = round(math.exp(self._random.uniform(math.log(low), math.log(high or low))))
        n = n // 64 * 64 if self._random.random() < 1 / 3 and n >= 256 and high else n
        return min(n, 50 + n % 23) if self._tiny else n

    def choice(self, *options):
        return self._random.choice(options)


def _by(*extents):
    return " x ".join(map(str, extents))


def _in_torch(function):
    return torch.no_grad()(lambda *arrays: function(*map(torch.from_numpy, arrays)))


def _with_torch(sizes, ours, arrays, function):
    peer = _in_torch(function)
    return Case(sizes, ours, arrays, {"PyTorch": peer}, peer(*[x.astype(float) for x in arrays]))


def _attention(keys, causal, draw):
    shape = 1, draw.choice(2, 4, 8), draw.extent(keys * 7 // 8, keys * 9 // 8), draw.choice(64, 64, 128)
    arrays, fused = tuple(random(*shape, seed=k) for k in range(3)), F.scaled_dot_product_attention
    return _with_torch(_by(*shape), partial(work.attention, causal=causal), arrays, partial(fused, is_causal=causal))


def _iir_blur(draw):
    shape = draw.extent(1000, 3000), draw.extent(1000, 4000)
    return Case(_by(*shape), work.iir_blur, (random(*shape),), carried_numba.iir_blur)


def _selective_scan(draw):
    batch, length, channels, states = draw.choice(1, 2, 4), draw.extent(256, 2048), draw.extent(256, 1536), 16
    x, delta = random(batch, length, channels), np.abs(random(batch, length, channels, seed=1)) / 10
    A, B, C = -np.exp(random(channels, states)), random(batch, length, states), random(batch, length, states, seed=1)
    sizes = _by(batch, length, channels, states)
    return Case(sizes, work.selective_scan, (x, delta, A, B, C), carried_numba.selective_scan)


def _letters(*shape, seed):
    return np.random.default_rng([seed, *shape]).integers(0, 4, shape, np.uint8)


def _edit_distance(draw):
    m, n = draw.extent(5000, 20000), draw.extent(5000, 20000)
    return Case(_by(m, n), work.edit_distance, (_letters(m, seed=0), _letters(n, seed=1)), carried_numba.edit_distance)


def _edit_distances(draw):
    pairs, m, n = draw.extent(2000, 20000), draw.extent(20, 150), draw.extent(20, 150)
    strings = _letters(pairs, m, seed=0), _letters(pairs, n, seed=1)
    return Case(f"{pairs} of {_by(m, n)}", work.edit_distances, strings, carried_numba.edit_distances)


def _stencil(ours, peers, rank, draw):
    side = round((_GRID_BYTES / 4) ** (1 / rank))
    shape = [draw.extent(side, side * 5 // 4) for _ in range(rank)]
    return Case(f"{_by(*shape)}, 100 steps", ours, (random(*shape), 100), peers)


def _lstm(draw):
    steps, batch, features, hidden = (
        draw.extent(64, 512),
        draw.choice(1, 8, 32),
        *map(draw.extent, (64, 128), (512,) * 2),
    )
    weights = [random(4 * hidden, n, seed=k) / np.float32(n**0.5) for k, n in enumerate((features, hidden))]
    arrays = random(steps, batch, features), *[random(batch, hidden, seed=k) for k in (0, 1)], *weights
    bias = random(4 * hidden)

    def layer(dtype):
        module = torch.nn.LSTM(features, hidden, dtype=dtype).eval().requires_grad_(False)
        for parameter, values in zip(module.parameters(), (*weights, bias, 0 * bias), strict=True):
            parameter.copy_(torch.from_numpy(values))
        return _in_torch(lambda x, h, c, *_: module(x, (h[None], c[None]))[0])

    sizes = f"{steps} steps of {_by(batch, features)}, {hidden} hidden"
    exact = layer(torch.float64)(*[x.astype(float) for x in arrays])
    return Case(sizes, work.lstm, (*arrays, bias), {"PyTorch": layer(torch.float32)}, exact)


def _solve(draw):
    n, columns = draw.extent(500, 3000), draw.choice(1, draw.extent(8, 64), draw.extent(64, 1000))
    L, B = np.tril(random(n, n)) / np.float32(n) + np.eye(n, dtype=np.float32), random(n, columns, seed=1)
    peer = partial(scipy.linalg.solve_triangular, lower=True, check_finite=False)
    sizes = f"{_by(n, n)}, {columns} columns"
    return Case(sizes, work.solve_lower, (L, B), {"SciPy": peer}, peer(L.astype(float), B.astype(float)))


def _rows(draw, shortest, longest, elements):
    length = draw.extent(shortest, longest)
    return random(draw.extent(max(elements // length, 1)), length)


def _distinct(rows):
    """The ranks within each row. Without ties, every side must give the same positions."""
    return rows.argsort().argsort().astype(np.float32)


def _topk(k, draw):
    x = _distinct(_rows(draw, 1000, 150_000, 4 << 20))
    return Case(_by(*x.shape), partial(work.topk, k=k), (x,), {"PyTorch": _in_torch(partial(torch.topk, k=k))})


def _sort(draw):
    x = _rows(draw, 32, 16384, 2 << 20)
    return Case(_by(*x.shape), work.sort, (x,), {"NumPy": np.sort})


def _argsort(draw):
    x = _distinct(_rows(draw, 32, 16384, 2 << 20))
    peers = {"NumPy": np.argsort, "NumPy, stable": partial(np.argsort, stable=True)}
    return Case(_by(*x.shape), work.argsort, (x,), peers)


def _long_rows(ours, function, draw):
    x = _rows(draw, 1 << 20, 1 << 24, 1 << 25) + 3
    return _with_torch(_by(*x.shape), ours, (x,), function)


KINDS = {
    "causal_attention": partial(_attention, 4096, True),
    "attention": partial(_attention, 8192, False),
    "iir_blur": _iir_blur,
    "selective_scan": _selective_scan,
    "edit_distance": _edit_distance,
    "edit_distances": _edit_distances,
    "jacobi": partial(_stencil, work.jacobi, carried_numba.jacobi, 2),
    "heat": partial(_stencil, work.heat, carried_numba.heat, 3),
    "lstm": _lstm,
    "solve": _solve,
    "top_8": partial(_topk, 8),
    "top_50": partial(_topk, 50),
    "sort": _sort,
    "argsort": _argsort,
    "variance": partial(_long_rows, work.variance, partial(torch.var, dim=-1, correction=0)),
    "layer_norm": partial(_long_rows, work.layer_norm, lambda x: F.layer_norm(x, x.shape[-1:])),
}


def drawn_case(kind, seed=0, number=0, tiny=False):
    return KINDS[kind](Draw(f"{kind} {seed} {number}", tiny))


def check_parts(name, results, exact):
    """Integers must be equal, and so must floats that are only moved, which positions come with."""
    parts = [[*map(np.asarray, x if isinstance(x, tuple) else [x])] for x in (results, exact)]
    for result, wanted in zip(*parts, strict=True):
        check(name, result, wanted, 1e-4 if wanted.dtype.kind == "f" and len(parts[0]) == 1 else 0)


def _measure(kind, case, row, rounds):
    """Checks every side, prints the case's row, and returns its ratio to the best peer."""
    ours, start = partial(cn.jit(case.ours), *case.arguments), time.perf_counter()
    results = {"cinnpy": ours()}
    first_call = time.perf_counter() - start
    peers = {name: partial(peer, *case.arguments) for name, peer in case.peers.items()}
    results |= {name: run() for name, run in peers.items()}
    exact = results[next(iter(peers))] if case.exact is None else case.exact
    for name, result in results.items():
        check_parts(f"{kind} of {case.sizes} in {name}", result, exact)
    times = race({"cinnpy": ours} | peers, rounds)
    best, seconds = min(peers, key=times.get), times["cinnpy"]
    row(kind, case.sizes, ms(seconds), best, ms(times[best]), ratio(times[best], seconds), ms(first_call))
    return times[best] / seconds


def carried(kinds=tuple(KINDS), seed=0, count=3, rounds=3, tiny=False):
    numba.set_num_threads(min(cn.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
    columns = "Work", "Sizes", "cinnpy, ms", "Best peer", "Its ms", "Ratio", "First call, ms"
    row = table(f"Loops that carry state, seed {seed}", *columns)
    ratios = {x: [_measure(x, drawn_case(x, seed, k, tiny), row, rounds) for k in range(count)] for x in kinds}
    row = table("By kind", "Work", "Count", "Geometric mean", "Under 0.9", "Worst")
    for kind, each in (ratios | {"all": [x for own in ratios.values() for x in own]}).items():
        losses = sum(x < 0.9 for x in each) / len(each)
        row(kind, len(each), f"{statistics.geometric_mean(each):.2f}", f"{losses:.0%}", f"{min(each):.2f}")


def steps(counts=(4, 64, 1024, 16384)):
    arguments = {
        "jacobi": "random(512, 512), {0}",
        "selective_scan": "*[random(1, {0}, 256)] * 2, random(256, 16), *[random(1, {0}, 16)] * 2",
        "lstm": "random({0}, 8, 64), *[random(8, 64)] * 2, *[random(256, 64)] * 2, random(256)",
    }
    row = table("Trace, schedule and build, in a fresh process with the cache off, ms", "Steps", *arguments)
    setup = f"{LOADED}; import carried_work; from harness import random; x = "
    for count in counts:
        timed = {f"cn.build(cn.jit(carried_work.{name}).schedule(*x))": x for name, x in arguments.items()}
        row(count, *[ms(fresh_process(setup + x.format(count), build, runs=1)) for build, x in timed.items()])


def started(description, kinds, count):
    """The options of a benchmark of drawn `kinds` of work, once it runs in the benchmarks' environment."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", default=kinds, help=f"any of: {', '.join(kinds)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=count, help="how many cases to draw of each kind")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="small sizes, to check the results")
    options = parser.parse_args()
    if unknown := set(options.only) - set(kinds):
        parser.error(f"there is no work called {unknown.pop()!r}")
    restart_for_benchmarks()
    describe_machine()
    return options


def main():
    options = started(f"{__doc__} The kind `steps` times the compiler.", [*KINDS, "steps"], count=3)
    if kinds := [kind for kind in options.only if kind in KINDS]:
        carried(kinds, options.seed, options.count, options.rounds, options.tiny)
    if "steps" in options.only:
        steps()


if __name__ == "__main__":
    main()
