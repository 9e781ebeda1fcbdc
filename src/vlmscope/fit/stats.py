"""Intervals. They resample whole groups, since twins and the patches of one picture are not independent."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped
from scipy import stats

LEVEL = 0.95
Weights = Float[np.ndarray, "draw sample"]


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} (95% interval {self.low:{spec}} to {self.high:{spec}})"


def resample(groups: Shaped[np.ndarray, " sample"], seed: int, draws: int = 1000) -> Weights:
    """How often each sample appears in each bootstrap draw. Draw 0 is the data as it is."""
    member, names = pd.factorize(groups)
    counts = np.random.default_rng(seed).multinomial(len(names), np.full(len(names), 1 / len(names)), size=draws)
    return np.vstack([np.ones(len(names)), counts])[:, member]


def weighted_mean(values: Shaped[np.ndarray, " sample"], weights: Weights) -> Float[np.ndarray, " draw"]:
    return weights @ values / weights.sum(-1)


def estimate(statistic: Callable[[Weights], Float[np.ndarray, " draw"]], weights: Weights) -> Estimate:
    """A statistic with its percentile interval. Draws that leave it undefined, by missing a class, are left out."""
    with np.errstate(divide="ignore", invalid="ignore"):
        values = statistic(weights)
    if not np.isfinite(values[0]):
        return Estimate(np.nan, np.nan, np.nan)
    low, high = np.quantile(values[np.isfinite(values)], [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return Estimate(float(values[0]), float(low), float(high))


def wilson(proportion: float, n: int) -> tuple[float, float]:
    """Wilson's interval, which unlike the bootstrap's does not collapse at a perfect score."""
    z = stats.norm.ppf((1 + LEVEL) / 2)
    centre, half = proportion + z**2 / (2 * n), z * np.sqrt(proportion * (1 - proportion) / n + z**2 / (4 * n**2))
    low, high = np.clip(np.array([centre - half, centre + half]) / (1 + z**2 / n), 0, 1)
    return float(low), float(high)


def chance_range(controls: Float[np.ndarray, " control"]) -> Estimate:
    """Where one more random control would fall: the controls' mean with Student's prediction interval."""
    n, mean = len(controls), float(np.mean(controls))
    half = float(stats.t.ppf((1 + LEVEL) / 2, n - 1) * np.std(controls, ddof=1) * np.sqrt(1 + 1 / n))
    return Estimate(mean, mean - half, mean + half)
