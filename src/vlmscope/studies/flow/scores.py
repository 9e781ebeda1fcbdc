"""Chance-corrected accuracy, and the difference between two readers of the same samples."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from vlmscope.fit import metrics
from vlmscope.fit.stats import Bootstrap, Estimate, wilson

Classes = Int[np.ndarray, " sample"]
"""Class numbers, with -1 for no answer."""


def kappa(truth: Classes, said: Classes, bootstrap: Bootstrap) -> Estimate:
    """Cohen's. With equally common classes it is (accuracy - chance) / (1 - chance)."""
    return _scored(truth, said, bootstrap)["kappa"]


def accuracy(truth: Classes, said: Classes, bootstrap: Bootstrap) -> Estimate:
    return _scored(truth, said, bootstrap)["accuracy"]


def gain(truth: Classes, before: Classes, after: Classes, bootstrap: Bootstrap) -> Estimate:
    """In kappa, with a paired interval.

    Resampling cannot show what no sample did, so it is at least as wide as Wilson's interval for something never seen.
    """
    first, second = _one_hot(truth, before), _one_hot(truth, after)
    value, low, high = bootstrap.estimate(lambda w: metrics.kappa(truth, second, w) - metrics.kappa(truth, first, w))
    unseen = wilson(0, bootstrap.groups)[1] / (1 - 1 / len(np.unique(truth)))
    return Estimate(value, min(low, value - unseen), max(high, min(value + unseen, max(value, 1))))


def _scored(truth: Classes, said: Classes, bootstrap: Bootstrap) -> dict[str, Estimate]:
    rows = metrics.scored("multiclass", truth, [_one_hot(truth, said)], bootstrap, dense=False)
    return {name: Estimate(value, low, high) for name, value, low, high, _ in rows}


def _one_hot(truth: Classes, said: Classes) -> Float[np.ndarray, "sample classes"]:
    # No answer is a class that no sample has.
    return np.eye(max(truth.max(), said.max()) + 2)[said]
