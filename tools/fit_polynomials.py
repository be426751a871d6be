"""Fits the polynomials and rational functions of the maths routines, and rewrites ir/expr/maths/coefficients.py.

    python tools/fit_polynomials.py

Each is a weighted minimax fit, found by linear programming on residuals that mpmath computes. Coefficients are rounded
to their type one at a time, so that the later ones make up for the rounding of the earlier.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np
from scipy.optimize import linprog

mp.mp.dps = 60
POINTS = 400
HALF_LN2 = 0.3466
LOG_RANGE = (0.7071 - 1, 1.41422 - 1)
RATIO_RANGE = (0, 0.02944)  # of (f / (2 + f)) ** 2 for f in LOG_RANGE
LGAMMA_ANCHOR = 2.640625  # as in ir/expr/maths/special.py


@dataclass
class Fit:
    name: str
    meaning: str
    function: Callable
    interval: tuple[float, float]
    degrees: dict[str, int | tuple[int, int]]  # for each type; a pair is a numerator's and a denominator's
    weight: Callable | None = None  # what an error in the polynomial does to the routine's relative error
    fixed: tuple[float, ...] = ()  # the first coefficients


def log_tail(f):
    return (mp.log1p(f) - f) / f**2


def atanh_ratio(z):
    return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def sinc(z):
    return mp.sinc(mp.sqrt(z))


def tan_ratio(z):
    return mp.tan(mp.sqrt(z)) / mp.sqrt(z)


def odd_tail(function):
    """The p for which `function(s) = s + s * z * p(z)`, where z = s ** 2."""
    return lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z


def erf_root(a):
    return 8 * (1 - mp.erfc(a) ** 0.125) / a - 1


def erf_weight(a):
    return a * mp.erfc(a) ** 0.875 / mp.erf(a)


def erfcx(a):
    return mp.erfc(a) * mp.exp(a * a)


def erfc_tail(a):
    return (1 + 2 * a - 1 / erfcx(a)) / a


def lgamma_ratio(x):
    return mp.loggamma(x) / ((x - 1) * (x - 2))


def stirling_tail(z):
    x = 1 / mp.sqrt(z)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


FITS = [
    Fit("EXP", "exp(r)", mp.exp, (-HALF_LN2, HALF_LN2), {"float32": 5, "float64": 11}, fixed=(1,)),
    Fit("EXP2", "2 ** r", lambda r: 2**r, (-0.5, 0.5), {"float32": 5, "float64": 11}, fixed=(1,)),
    Fit(
        "EXPM1",
        "expm1(r) / r",
        lambda r: mp.expm1(r) / r,
        (-HALF_LN2, HALF_LN2),
        {"float32": 5, "float64": 10},
        fixed=(1,),
    ),
    Fit("LOG", "(log1p(f) - f) / f ** 2", log_tail, LOG_RANGE, {"float32": 7}, lambda f: f**2 / mp.log1p(f)),
    Fit("LOG2", "log2(1 + f) / f", lambda f: mp.log(1 + f, 2) / f, LOG_RANGE, {"float32": 8}),
    Fit("LOG10", "log10(1 + f) / f", lambda f: mp.log10(1 + f) / f, LOG_RANGE, {"float32": 8}),
    Fit(
        "ATANH",
        "(2 * atanh(s) / s - 2) / z, where z = s ** 2",
        lambda z: (atanh_ratio(z) - 2) / z,
        RATIO_RANGE,
        {"float64": 6},
        lambda z: z / 2,
    ),
    Fit(
        "POWER_LOG2",
        "2 * atanh(s) / s / log(2), where z = s ** 2",
        lambda z: atanh_ratio(z) / mp.ln2,
        RATIO_RANGE,
        {"float64": 4},
    ),
    Fit("POWER_EXP2", "2 ** r", lambda r: 2**r, (-0.5, 0.5), {"float64": 6}, fixed=(1,)),
    Fit(
        "POWER_LOG_TAIL",
        "(3 * atanh(s) / s - 3 - z) / z ** 2, where z = s ** 2",
        lambda z: (1.5 * atanh_ratio(z) - 3 - z) / z**2,
        RATIO_RANGE,
        {"float64": 6},
        lambda z: z**2 / 3,
    ),
    Fit("POWER_SLOPE", "1.5 / (1 + s)", lambda s: 1.5 / (1 + s), (-0.1716, 0.1716), {"float64": 3}),
    Fit(
        "POWER_EXP_TAIL",
        "(expm1(r / 1.5) - r / 1.5) / r ** 2",
        lambda r: (mp.expm1(r / 1.5) - r / 1.5) / r**2,
        (-0.52, 0.52),
        {"float64": 9},
        lambda r: r**2 / mp.exp(r / 1.5),
    ),
    Fit(
        "SINH",
        "sinh(r) / r, where z = r ** 2",
        lambda z: sinc(-z).real,
        (0, HALF_LN2**2),
        {"float32": 2, "float64": 5},
        fixed=(1,),
    ),
    Fit(
        "COSH",
        "(cosh(r) - 1) / z, where z = r ** 2",
        lambda z: (mp.cosh(mp.sqrt(z)) - 1) / z,
        (0, HALF_LN2**2),
        {"float32": 2, "float64": 4},
        lambda z: z,
    ),
    Fit("SIN", "sin(r) / r, where z = r ** 2", sinc, (0, 1.615**2), {"float32": 4}, fixed=(1,)),
    Fit("SIN", "sin(r) / r, where z = r ** 2", sinc, (0, 1.572**2), {"float64": 8}, fixed=(1,)),
    Fit("TAN", "tan(r) / r, where z = r ** 2", tan_ratio, (0, 0.8**2), {"float32": (1, 2)}, fixed=(1,)),
    Fit("TAN", "tan(r) / r, where z = r ** 2", tan_ratio, (0, 0.786**2), {"float64": (3, 3)}, fixed=(1,)),
    Fit(
        "ARCSIN",
        "(arcsin(s) / s - 1) / z, where z = s ** 2",
        odd_tail(mp.asin),
        (0, 0.25),
        {"float32": 4, "float64": 11},
        lambda z: z,
    ),
    Fit(
        "ARCTAN",
        "(arctan(s) / s - 1) / z, where z = s ** 2",
        odd_tail(mp.atan),
        (0, 1),
        {"float32": 7, "float64": 18},
        lambda z: z**1.5 / mp.atan(mp.sqrt(z)),
    ),
    Fit("ERF", "8 * (1 - erfc(a) ** (1 / 8)) / a - 1", erf_root, (0, 4), {"float32": 7}, erf_weight),
    Fit("ERF", "8 * (1 - erfc(a) ** (1 / 8)) / a - 1", erf_root, (0, 6), {"float64": 24}, erf_weight),
    Fit("ERFC", "(1 + 2 * a - 1 / erfcx(a)) / a", erfc_tail, (0, 10.1), {"float32": (4, 4)}, lambda a: a * erfcx(a)),
    Fit("ERFC", "(1 + 2 * a - 1 / erfcx(a)) / a", erfc_tail, (0, 27.3), {"float64": (10, 10)}, lambda a: a * erfcx(a)),
    Fit(
        "LGAMMA",
        f"the slope of lgamma(x) / ((x - 1) * (x - 2)) from {LGAMMA_ANCHOR} to x = t + 0.5",
        lambda t: (lgamma_ratio(t + 0.5) - lgamma_ratio(LGAMMA_ANCHOR)) / (t + 0.5 - LGAMMA_ANCHOR),
        (0, 3.5),
        {"float32": (4, 4), "float64": (9, 9)},
        lambda t: (t + 0.5 - LGAMMA_ANCHOR) / lgamma_ratio(t + 0.5),
    ),
    Fit(
        "STIRLING",
        "x * (lgamma(x) - Stirling's approximation), where z = 1 / x ** 2",
        stirling_tail,
        (0, 1 / 16),
        {"float32": 1, "float64": 7},
        lambda z: mp.sqrt(z) / mp.loggamma(1 / mp.sqrt(z)),
    ),
]


def orthonormalise(columns):
    """Gram-Schmidt. Returns orthonormal vectors, and each as a combination of `columns`."""
    vectors, combinations = [], []
    for column, combination in zip(columns, np.identity(len(columns), object), strict=True):
        for earlier, its_combination in zip(vectors, combinations, strict=True):
            share = mp.fdot(column, earlier)
            column, combination = column - earlier * share, combination - its_combination * share
        norm = mp.sqrt(mp.fdot(column, column))
        vectors.append(column / norm)
        combinations.append(combination / norm)
    return np.array(vectors), np.array(combinations)


def minimax(vectors, target):
    """The combination of the orthonormal `vectors` whose greatest distance from `target` is least."""
    basis, target = vectors.T.astype(float), target.astype(float)
    scale, ones = np.abs(target).max(), np.ones((len(target), 1))
    solution = linprog(
        [0] * len(vectors) + [1],
        np.block([[basis, -ones], [-basis, -ones]]),
        np.concatenate([target, -target]) / scale,
        bounds=(None, None),
    )
    return solution.x[:-1] * scale


def solve(fit, dtype):
    """The coefficients of the numerator and of the denominator, constant first, and the greatest weighted error."""
    low, high = fit.interval
    points = np.array([low + (high - low) * (1 + mp.cospi((k + 0.5) / POINTS)) / 2 for k in range(POINTS)])
    wanted = np.array([fit.function(x) for x in points])
    weights = np.abs(np.array([fit.weight(x) for x in points]) if fit.weight else 1 / wanted)
    degree = fit.degrees[dtype]
    top_degree, bottom_degree = degree if isinstance(degree, tuple) else (degree, 0)
    top, bottom = [*fit.fixed] + [0] * (top_degree + 1 - len(fit.fixed)), [1] + [0] * bottom_degree
    # The unknowns, highest power first. They are rounded from the end of this list.
    free = [(top, k) for k in range(len(fit.fixed), len(top))] + [(bottom, k) for k in range(1, len(bottom))]
    free.sort(key=lambda unknown: -unknown[1])

    def residual():
        return (wanted - np.polyval(top[::-1], points) / np.polyval(bottom[::-1], points)) * weights

    def move(steps):
        for (part, k), change in zip(free, steps @ combinations[: len(steps), : len(steps)], strict=True):
            part[k] += change

    # Least squares gives the start. `wanted * bottom - top` is linear, and is reweighted by the previous denominator.
    for _ in range(4 if bottom_degree else 1):
        scale = weights / np.polyval(bottom[::-1], points)
        vectors, combinations = orthonormalise(
            [points**k * scale * (1 if part is top else -wanted) for part, k in free]
        )
        move(vectors @ residual())
    while free:
        move(minimax(vectors[: len(free)], residual()))
        part, k = free.pop()
        part[k] = mp.mpf(float(np.dtype(dtype).type(float(part[k]))))
    return *[[np.dtype(dtype).type(float(c)) for c in part] for part in (top, bottom)], float(np.abs(residual()).max())


def main():
    lines = [
        '"""Polynomials, constant coefficient first. Written by tools/fit_polynomials.py: change that, not this."""',
        "",
        "# fmt: off",
    ]
    for fit in FITS:
        for dtype in fit.degrees:
            top, bottom, error = solve(fit, dtype)
            lines += [f"# {fit.meaning}, on [{fit.interval[0]:.4g}, {fit.interval[1]:.4g}]; relative error {error:.1e}"]
            for part, values in ({"_TOP": top, "_BOTTOM": bottom} if len(bottom) > 1 else {"": top}).items():
                lines += [f"{fit.name}{part}_{dtype.removeprefix('float')} = ("]
                lines += ["    " + " ".join(f"{c!s}," for c in values[k : k + 4]) for k in range(0, len(values), 4)]
                lines += [")"]
    (Path(__file__).parents[1] / "ir/expr/maths/coefficients.py").write_text("\n".join([*lines, "# fmt: on", ""]))


if __name__ == "__main__":
    main()
