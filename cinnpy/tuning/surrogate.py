"""Predicts a candidate's time: the cost model's figure, plus a correction that is fitted to the measurements."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from cinnpy.backends.runtime.arrays import Array

Features = Mapping[Hashable, float]

# Standard deviations of the logarithm of a time: what one feature may add, and the noise of a measurement.
_EFFECT, _NOISE = 0.08, 0.05


def words_of(option: object) -> list[tuple[str, ...]]:
    """The parts of an option, so that what is learnt of one plan's lanes or tasks carries over to others."""
    words = str(option).split()
    parts = [(kind, item) for kind, value in itertools.pairwise(words) for item in (value, *value.split(","))]
    return [(str(option),), *dict.fromkeys(parts)]


def predicted(known: Sequence[tuple[Features, float]], unknown: Sequence[Features]) -> tuple[Array, Array]:
    """Bayesian linear regression on the `known` values: the mean and the standard deviation for each `unknown`."""
    columns = {name: k for k, name in enumerate(dict.fromkeys(name for features, _ in known for name in features))}

    def matrix(rows: Sequence[Features]) -> Array:
        values = np.zeros((len(rows), len(columns)))
        for row, features in zip(values, rows, strict=True):
            for name in features.keys() & columns.keys():
                row[columns[name]] = features[name] * _EFFECT
        return values

    seen = matrix([features for features, _ in known])
    covariance = matrix(unknown) @ seen.T
    weights = np.linalg.solve(seen @ seen.T + _NOISE**2 * np.eye(len(known)), covariance.T).T
    before = _EFFECT**2 * np.array([sum(x * x for x in features.values()) for features in unknown])
    variance = np.maximum(before - (weights * covariance).sum(1), 0)
    return weights @ np.array([value for _, value in known]), np.sqrt(variance)
