"""Hand-written schedules, beside OpenBLAS and Halide."""

from functools import partial

import numpy as np
from harness import check, ms, race, random, ratio, table, threads

import cinnpy as cn
from cinnpy import demo
from cinnpy.cost.limits import peak_flops, streaming
from cinnpy.cost.processor import Processor

STRIP = 32  # rows of the blur that one thread takes at a time


def matmul():
    """The demo's last schedule: one kernel with symbolic sizes."""
    s = demo.matmul()
    list(demo.steps(s))
    kernel = cn.build(s)
    row = table("Matmul by hand", "m x k x n", "Threads", "cinnpy, ms", "OpenBLAS, ms", "Floor, ms", "Ratio")
    for m, k, n in ((1024, 1024, 1024), (1000, 777, 1013), (4096, 4096, 4096)):
        a, b, c = random(m, k), random(k, n, seed=1), np.empty((m, n), np.float32)
        check("matmul", kernel(a, b), a.astype(np.float64) @ b.astype(np.float64))
        for count in sorted({1, cn.get_num_threads()}):
            with threads(count):
                contenders = {"ours": partial(kernel, a, b, c), "peer": partial(np.matmul, a, b, out=c)}
                ours, peer = race(contenders, rounds=3 if m > 2048 else 15).values()
                floor = 2 * m * k * n / peak_flops(count)
            row(f"{m} x {k} x {n}", count, ms(ours), ms(peer), ms(floor), ratio(peer, ours))


def _our_blur(width):
    m, n = cn.Var("m"), cn.Var("n")
    X = cn.placeholder((m + 2, n + 2), name="X")
    H = cn.compute((m + 2, n), lambda y, x: (X[y, x] + X[y, x + 1] + X[y, x + 2]) * (1 / 3), name="H")
    V = cn.compute((m, n), lambda y, x: (H[y, x] + H[y + 1, x] + H[y + 2, x]) * (1 / 3), name="V")
    s = cn.Schedule(cn.lower("blur", [X, V]))
    y, x = s.get_loops(V)
    strip, _ = s.split(y, [-1, STRIP])
    s.vectorize(x, width)
    s.parallel(strip)
    s.compute_at(H, strip)
    s.vectorize(s.get_loops(H)[-1], width)
    return s


def _halide_blur(width):
    import halide as hl

    X = hl.ImageParam(hl.Float(32), 2)
    x, y, strip, inner = (hl.Var(name) for name in ("x", "y", "strip", "inner"))
    H, V, third = hl.Func("H"), hl.Func("V"), hl.f32(1 / 3)
    H[x, y] = (X[x, y] + X[x + 1, y] + X[x + 2, y]) * third
    V[x, y] = (H[x, y] + H[x, y + 1] + H[x, y + 2]) * third
    V.split(y, strip, inner, STRIP).parallel(strip).vectorize(x, width)
    H.compute_at(V, strip).vectorize(x, width)
    compiled = V.compile_to_callable([X])
    return lambda image, out: partial(compiled, hl.Buffer(image), hl.Buffer(out))


def blur():
    width = 2 * Processor.of(cn.Target("cpu")).lanes(4)
    s, image = _our_blur(width), random(2050, 2050)
    wide = image.astype(np.float64)
    rows = (wide[:, :-2] + wide[:, 1:-1] + wide[:, 2:]) / 3
    out = np.empty((2048, 2048), np.float32)
    contenders = {"ours": partial(cn.build(s), image, out), "peer": _halide_blur(width)(image, out)}
    for name, run in contenders.items():
        out.fill(np.nan)
        run()
        check(f"blur ({name})", out, (rows[:-2] + rows[1:-1] + rows[2:]) / 3)
    ours, peer, floor = race(contenders | {"floor": streaming(image.nbytes, out.nbytes)}, rounds=15).values()
    (temporary,) = s.module.functions[0].temp_buffers
    row = table("Blur by hand", "Image", "Intermediate", "cinnpy, ms", "Halide, ms", "Floor, ms", "Ratio")
    row("2050 x 2050", " x ".join(map(str, temporary.shape)), ms(ours), ms(peer), ms(floor), ratio(peer, ours))
