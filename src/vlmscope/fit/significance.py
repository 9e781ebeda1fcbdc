"""Tests that need no assumption about a distribution: by the rank among controls, and by flipping signs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from vlmscope.fit.stats import FEWEST_GROUPS

ALPHA = 0.05
CONTROLS = 19
"""The fewest among which an effect can rank first with p = 0.05."""
FIRST_CONTROLS = 4
"""So many always run, to be shown beside the effect."""
_FLIPS = 1999


def control_directions(residuals: Any, count: int, seed: int) -> Float[Tensor, "count d"]:
    """Draw random control directions from the activations' own covariance.

    A model responds far more to the directions in which its activations vary than to others, and a direction that is
    estimated from activations lies mostly among those. So isotropic directions would be too easy to beat.

    Args:
        residuals: Activations less their class means, `[row, d]`.
        count: How many. More of them begin with the same ones.
        seed: For the draw.

    Returns:
        Unit directions, `[count, d]`.
    """
    rows = np.asarray(residuals, dtype=float)
    noise = np.random.default_rng(seed).standard_normal((count, sum(rows.shape)))
    # Where nothing varies, any direction is as good as another.
    drawn = noise[:, : len(rows)] @ rows if rows.any() else noise[:, len(rows) :]
    return torch.from_numpy(drawn / np.linalg.norm(drawn, axis=1, keepdims=True)).float()


def matched_halves(groups: Shaped[np.ndarray, " sample"], *keys: Any) -> list[Int[np.ndarray, " row"]]:
    """Return the rows of two halves of the groups, which are alike in the groups' means of some keys.

    Controls take turns on the halves, at half the cost. A control's mean over a half is on average that over all the
    samples, and varies more, so that an effect on all the samples is no easier to tell from the controls.
    """
    means = pd.DataFrame(np.transpose(keys)).groupby(groups).mean()
    in_order = means.sort_values(list(means), kind="stable").index
    # With turns of A, B, B, A, neither half always gets the lower one of two neighbours.
    is_first = np.isin(groups, in_order[np.isin(np.arange(len(in_order)) % 4, (0, 3))])
    return [np.flatnonzero(is_first), np.flatnonzero(~is_first)]


def rank_test(
    effect: float,
    controls: Callable[[range], Any],
    most: int = CONTROLS,
    comparisons: int = 1,
    is_settled: bool = False,
) -> tuple[float, Float[np.ndarray, " control"]]:
    """Test that an effect is larger than its controls', by Monte Carlo with early stopping (Besag and Clifford, 1991).

    `p = comparisons * (1 + controls that reach the effect) / (1 + controls that ran)`. Controls run in growing batches,
    until so many have reached the effect that the rest could not make it significant.

    Args:
        effect: The observed effect.
        controls: Runs the controls with those numbers, and returns their effects.
        most: The most controls to run.
        comparisons: Of how many effects this is the largest, for Bonferroni's correction.
        is_settled: Whether the claim has already failed for another reason, so that the first batch will do.

    Returns:
        The p-value, and the effects of the controls that ran.
    """
    if most < 1:
        raise ValueError(f"It takes at least one control, and {CONTROLS * comparisons} for a test, not {most}.")
    effects = np.zeros(0)
    while True:
        numbers = range(len(effects), min(max(3 * len(effects), FIRST_CONTROLS), most))
        effects = np.append(effects, controls(numbers))
        reached = 1 + np.sum(~(effects < effect))
        could_pass = comparisons * reached / (1 + most) <= ALPHA
        if len(effects) == most or is_settled or (not could_pass and reached > 1):
            return min(float(comparisons * reached / (1 + len(effects))), 1.0), effects


def sign_test(leads: Float[np.ndarray, " sample"], groups: Shaped[np.ndarray, " sample"], seed: int = 0) -> float:
    """Test that paired differences sum to more than 0, by flipping the signs of whole groups at random.

    Args:
        leads: The differences, `[sample]`.
        groups: Each one's group.
        seed: For the flips.

    Returns:
        The one-sided p-value, which is 1 for fewer than five groups.
    """
    sums = np.bincount(pd.factorize(groups)[0], leads)
    if len(sums) < FEWEST_GROUPS or not np.isfinite(sums).all():
        return 1.0
    flipped = np.random.default_rng(seed).choice([-1, 1], (_FLIPS, len(sums))) @ sums
    return float((1 + np.sum(flipped >= sums.sum() - 1e-9 * np.abs(sums).sum())) / (1 + _FLIPS))
