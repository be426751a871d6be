"""Fits the polynomials of the vector maths routines, and rewrites ir/expr/maths/coefficients.py.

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

mp.mp.dps = 40
POINTS = 400
HALF_LN2 = 0.3466
LOG_RANGE = (0.7071 - 1, 1.41422 - 1)
RATIO_RANGE = (0, 0.02944)  # of (f / (2 + f)) ** 2 for f in LOG_RANGE


@dataclass
class Fit:
    name: str
    meaning: str
    function: Callable
    interval: tuple[float, float]
    degrees: dict[str, int]  # for each type
    weight: Callable | None = None  # what an error in the polynomial does to the routine's relative error
    fixed: tuple[float, ...] = ()  # the first coefficients


def log_tail(f):
    return (mp.log1p(f) - f) / f**2


def atanh_ratio(z):
    return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)


def sinc(z):
    return mp.sinc(mp.sqrt(z))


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
    Fit("SIN", "sin(r) / r, where z = r ** 2", sinc, (0, 1.615**2), {"float32": 4}, fixed=(1,)),
    Fit(
        "ERF",
        "8 * (1 - erfc(a) ** (1 / 8)) / a - 1",
        lambda a: 8 * (1 - mp.erfc(a) ** 0.125) / a - 1,
        (0, 4),
        {"float32": 7},
        lambda a: a * mp.erfc(a) ** 0.875 / mp.erf(a),
    ),
]


def minimax(basis, target):
    """The combination of the columns of `basis` whose greatest distance from `target` is least."""
    orthogonal, triangle = np.linalg.qr(basis)
    scale, ones = np.abs(target).max(), np.ones((len(target), 1))
    solution = linprog(
        [0] * basis.shape[1] + [1],
        np.block([[orthogonal, -ones], [-orthogonal, -ones]]),
        np.concatenate([target, -target]) / scale,
        bounds=(None, None),
    )
    return np.linalg.solve(triangle, solution.x[:-1]) * scale


def solve(fit, dtype):
    """The coefficients, constant first, and the greatest weighted error."""
    low, high = fit.interval
    points = [low + (high - low) * (1 + mp.cospi((k + 0.5) / POINTS)) / 2 for k in range(POINTS)]
    wanted = [fit.function(x) for x in points]
    weights = [abs(fit.weight(x) if fit.weight else 1 / y) for x, y in zip(points, wanted, strict=True)]
    count = fit.degrees[dtype] + 1
    basis = np.array([[float(weight * x**k) for k in range(count)] for x, weight in zip(points, weights, strict=True)])
    coefficients = [mp.mpf(c) for c in fit.fixed] + [mp.mpf(0)] * (count - len(fit.fixed))

    def residual():
        rows = zip(points, wanted, weights, strict=True)
        return np.array([float((y - mp.polyval(coefficients[::-1], x)) * weight) for x, y, weight in rows])

    for first in range(len(fit.fixed), count):
        # The solver's tolerance is relative to the residual, which is large at the start.
        for _ in range(4 if first == len(fit.fixed) else 1):
            for k, change in enumerate(minimax(basis[:, first:], residual()), first):
                coefficients[k] += change
        coefficients[first] = mp.mpf(float(np.dtype(dtype).type(float(coefficients[first]))))
    return [np.dtype(dtype).type(float(c)) for c in coefficients], np.abs(residual()).max()


def main():
    lines = [
        '"""Polynomials, constant coefficient first. Written by tools/fit_polynomials.py: change that, not this."""',
        "",
        "# fmt: off",
    ]
    for fit in FITS:
        for dtype in fit.degrees:
            coefficients, error = solve(fit, dtype)
            lines += [f"# {fit.meaning}, on [{fit.interval[0]:.4g}, {fit.interval[1]:.4g}]; relative error {error:.1e}"]
            lines += [f"{fit.name}_{dtype.removeprefix('float')} = ("]
            lines += [
                "    " + " ".join(f"{c!s}," for c in coefficients[k : k + 4]) for k in range(0, len(coefficients), 4)
            ]
            lines += [")"]
    (Path(__file__).parents[1] / "ir/expr/maths/coefficients.py").write_text("\n".join([*lines, "# fmt: on", ""]))


if __name__ == "__main__":
    main()
