"""A pipeline of stencils through `cn.jit`, beside a hand schedule in Halide."""

import warnings
from functools import partial

import numpy as np
from harness import check, ms, race, random, ratio, table

import cinnpy as cn
from cinnpy.cost.processor import Processor

_WINDOW = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)]


def _gray(red, green, blue):
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _slope(at):
    """A Sobel derivative. `at(along, across)` is a neighbour."""
    return (at(1, -1) - at(-1, -1) + at(1, 1) - at(-1, 1)) * (1 / 12) + (at(1, 0) - at(-1, 0)) * (2 / 12)


def _response(box):
    """`box(a, b)` is the 3 x 3 sum of the product of two derivatives."""
    xx, yy, xy = box(0, 0), box(1, 1), box(0, 1)
    return xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


def corners(image):
    """Harris's corner response, of NumPy arrays or of tensors."""

    def shifted(x, dy, dx):
        return x[1 + dy : dy - 1 or None, 1 + dx : dx - 1 or None]

    gray = _gray(image[0], image[1], image[2])
    slopes = _slope(lambda dx, dy: shifted(gray, dy, dx)), _slope(partial(shifted, gray))

    def box(a, b):
        product = slopes[a] * slopes[b]
        first, *others = (shifted(product, *step) for step in _WINDOW)
        return sum(others, first)

    return _response(box)


def _halide_corners(image, out):
    """Strips of 32 rows in parallel, with the gray image and both derivatives in sliding windows."""
    import halide as hl

    warnings.filterwarnings("ignore", "The floating-point value")  # that a constant is rounded to float32
    X, lanes = hl.ImageParam(hl.Float(32), 3), Processor.of(cn.Target("cpu")).lanes(4)
    x, y, row = (hl.Var(name) for name in ("x", "y", "row"))
    gray, Ix, Iy, response = (hl.Func(name) for name in ("gray", "Ix", "Iy", "response"))
    gray[x, y] = _gray(*[X[x + 2, y + 2, channel] for channel in range(3)])
    Ix[x, y] = _slope(lambda dx, dy: gray[x + dx, y + dy])
    Iy[x, y] = _slope(lambda dy, dx: gray[x + dx, y + dy])

    def box(a, b):
        first, *others = ((Ix, Iy)[a][x + dx, y + dy] * (Ix, Iy)[b][x + dx, y + dy] for dy, dx in _WINDOW)
        return sum(others, first)

    response[x, y] = _response(box)
    response.split(y, y, row, 32).parallel(y).vectorize(x, lanes)
    for stage in (gray, Ix, Iy):
        stage.store_at(response, y).compute_at(response, row).vectorize(x, lanes)
    Ix.compute_with(Iy, x)
    return partial(response.compile_to_callable([X]), hl.Buffer(image), hl.Buffer(out))


def harris():
    row = table("Harris corners through jit", "Image", "cinnpy, ms", "Halide by hand, ms", "Ratio")
    for height, width in ((2564, 1540), (1080, 1920)):
        image, out = random(3, height, width), np.empty((height - 4, width - 4), np.float32)
        ours, peer, exact = partial(cn.jit(corners), image), _halide_corners(image, out), corners(image.astype(float))
        peer()
        for name, result in (("ours", ours()), ("Halide's", out)):
            check(f"harris ({name})", result, exact)
        times = race({"ours": ours, "peer": peer}, rounds=9)
        row(f"3 x {height} x {width}", ms(times["ours"]), ms(times["peer"]), ratio(times["peer"], times["ours"]))
