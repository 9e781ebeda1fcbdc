"""Intervals. They resample whole groups, since twins and the patches of one picture are not independent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped
from scipy import stats

LEVEL = 0.95
FEWEST_GROUPS = 5
"""Fewer independent samples than this give no interval and no test."""
_FEW_GROUPS = 8
Weights = Float[np.ndarray, "draw sample"]


class Estimate(NamedTuple):
    """A value with its 95% interval. It formats as "0.52 (95% interval 0.41 to 0.63)".

    Attributes:
        value: The estimate.
        low: The interval's lower end, or NaN for fewer than five groups.
        high: Its upper end.
    """

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, row: Any) -> Estimate:
        """Take an estimate from a finding's table.

        Args:
            row: A row with the entries `value`, `low` and `high`.

        Returns:
            The estimate.
        """
        return cls(*(row[name] for name in cls._fields))

    @property
    def excludes_zero(self) -> bool:
        """Whether the whole interval lies on one side of zero."""
        return self.low > 0 or self.high < 0

    def __format__(self, spec: str) -> str:
        if np.isnan(self.low):
            return f"{self.value:{spec}}"
        return f"{self.value:{spec}} (95% interval {self.low:{spec}} to {self.high:{spec}})"


class Bootstrap:
    """A cluster bootstrap, which resamples whole groups of samples.

    Args:
        groups: Each sample's group, `[sample]`.
        seed: For the draws.
        draws: How many.
    """

    def __init__(self, groups: Shaped[np.ndarray, " sample"], seed: int = 0, draws: int = 1000) -> None:
        member, names = pd.factorize(groups)
        self.groups = n = len(names)
        counts = np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), size=draws)
        self.weights: Weights = np.vstack([np.ones(n), counts])[:, member]
        """How often each sample appears in each draw. Draw 0 is the data as it is."""

    def estimate(self, statistic: Callable[[Weights], Float[np.ndarray, " draw"]]) -> Estimate:
        """Give a statistic its percentile interval, widened as Student's t widens a normal one for few groups.

        Args:
            statistic: From how often each sample appears in each draw, `[draw, sample]`, to a value for each draw.
                Draws that leave it undefined, by missing a class, are left out.

        Returns:
            The statistic of the data as it is, with its interval.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            values = statistic(self.weights)
        if not np.isfinite(values[0]) or self.groups < FEWEST_GROUPS:
            return Estimate(float(values[0]), np.nan, np.nan)
        n = self.groups
        tail = stats.norm.cdf(np.sqrt(n / (n - 1)) * stats.t.ppf((1 - LEVEL) / 2, n - 1))
        drawn = values[np.isfinite(values)]
        low, high = np.quantile(drawn, [tail, 1 - tail])
        if n < _FEW_GROUPS:  # No draw can leave the range of so few groups, which their mean's interval must.
            half = -stats.norm.ppf(tail) * drawn.std()
            low, high = min(low, values[0] - half), max(high, values[0] + half)
        return Estimate(float(values[0]), float(low), float(high))

    def mean(self, values: Shaped[np.ndarray, " sample"]) -> Estimate:
        """Estimate a mean over the samples.

        Args:
            values: `[sample]`.

        Returns:
            The mean, with its interval.
        """
        return self.estimate(lambda weights: weighted_mean(values, weights))

    def ratio(self, top: Float[np.ndarray, " sample"], bottom: Float[np.ndarray, " sample"]) -> Estimate:
        """Estimate a ratio of two sums over the samples.

        Args:
            top: The numerator's terms, `[sample]`.
            bottom: The denominator's.

        Returns:
            The ratio, with its interval.
        """
        return self.estimate(lambda weights: (weights @ top) / (weights @ bottom))


def weighted_mean(values: Shaped[np.ndarray, " sample"], weights: Weights) -> Float[np.ndarray, " draw"]:
    return weights @ values / weights.sum(-1)


def wilson(proportion: float, n: float) -> tuple[float, float]:
    """Return Wilson's interval, which unlike the bootstrap's does not collapse at a perfect score."""
    z = stats.norm.ppf((1 + LEVEL) / 2)
    centre = proportion + z**2 / (2 * n)
    half = z * np.sqrt(proportion * (1 - proportion) / n + z**2 / (4 * n**2))
    low, high = np.clip(np.array([centre - half, centre + half]) / (1 + z**2 / n), 0, 1)
    return float(low), float(high)


def effective_groups(groups: Shaped[np.ndarray, " sample"]) -> float:
    """Return how many groups of one size would say as much about a mean over the samples (Kish, 1965)."""
    sizes = np.bincount(pd.factorize(groups)[0])
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def paired_change(changes: Float[np.ndarray, " sample"], groups: Shaped[np.ndarray, " sample"]) -> Estimate:
    """Estimate a change in a proportion from each sample's own, which is -1, 0 or 1.

    The interval is Bonett and Price's (2012), with groups in the place of samples: one group that gains all and one
    that loses all are added. Unlike the bootstrap's, it does not collapse where no sample has changed.
    """
    member = pd.factorize(groups)[0]
    sizes = np.bincount(member)
    sums = np.bincount(member, changes)
    typical = np.square(sizes).sum() / sizes.sum()
    sizes = np.append(sizes, [typical, typical])
    sums = np.append(sums, [typical, -typical])
    centre = sums.sum() / sizes.sum()
    half = stats.norm.ppf((1 + LEVEL) / 2) * np.linalg.norm(sums - centre * sizes) / sizes.sum()
    value = float(np.mean(changes))
    return Estimate(value, float(np.clip(centre - half, -1, value)), float(np.clip(centre + half, value, 1)))
