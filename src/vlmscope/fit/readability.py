"""Is a target linearly readable? Ridge probes on all samples, and a permutation test that is corrected over sites."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import linalg, stats
from sklearn.covariance import LedoitWolf
from threadpoolctl import threadpool_limits

from vlmscope.fit.design import PERMUTATIONS, Design
from vlmscope.fit.significance import ALPHA
from vlmscope.fit.splits import Column
from vlmscope.fit.stats import FEWEST_GROUPS, Estimate

Features = Float[np.ndarray, "sample d"]
Folds = Int[np.ndarray, " sample"]
"""The fold in which each sample is tested, or -1 if it only trains."""
Drawn = Float[np.ndarray, "sample draw class"]
FOLDS = 10
_PENALTY_PER_FEATURE = 0.1
_MANY_SAMPLES = 1000
_SHARED_TRAINING = 1.5
"""Folds share their training samples, which raises a cross-validated score's variance by about this factor."""


def folds_of(groups: Column, split: Column | None = None, seed: int = 0) -> Folds:
    """Make folds for cross-validation: ten of whole groups, or one of a given split's test rows.

    They are not stratified: folds that depend on the labels would be unfair to the permuted ones.

    Args:
        groups: Each sample's group.
        split: Each sample's side of a split, if there is one.
        seed: For the folds.

    Returns:
        The fold in which each sample is tested, or -1 if it only trains.
    """
    if split is not None:
        return np.where(split == "test", 0, -1)
    member, names = pd.factorize(groups)
    return np.random.default_rng(seed).permutation(len(names))[member] % (FOLDS if len(groups) < _MANY_SAMPLES else 5)


def held_out_outputs(features: Features, targets: Float[np.ndarray, "sample ..."], folds: Folds) -> np.ndarray:
    """Return each tested sample's outputs, from ridge probes that were fitted without its fold.

    The intercept is left out. It leans away from whichever class the fold took, which would count against the probe.
    """
    if not np.isfinite(features).all():
        raise ValueError("The activations hold NaN or infinity.")
    flat = targets.reshape(len(targets), -1)
    outputs = np.zeros_like(flat, dtype=float)
    with threadpool_limits(1 if len(features) < _MANY_SAMPLES else None):
        for fold in np.unique(folds[folds >= 0]):
            tested = folds == fold
            mean = features[~tested].mean(0, float)
            deviation = features[~tested].std(0, float)
            # A feature that varies only by rounding would be blown up into noise that may follow the batch.
            scaled = (features - mean) / np.where(deviation > 1e-5 * np.abs(features).max(), deviation, np.inf)
            outputs[tested] = _ridge(scaled[~tested], flat[~tested] - flat[~tested].mean(0), scaled[tested])
    return outputs.reshape(targets.shape)[folds >= 0]


def _ridge(known: Features, targets: Float[np.ndarray, "sample target"], new: Features) -> np.ndarray:
    """new (X^T X + penalty)^-1 X^T Y, by the smaller system. Hundreds of permuted targets cost one product."""
    is_dual = len(known) < known.shape[1]
    gram = known @ known.T if is_dual else known.T @ known
    factor = linalg.cho_factor(gram + _PENALTY_PER_FEATURE * known.shape[1] * np.eye(len(gram)))
    if is_dual:
        return linalg.cho_solve(factor, known @ new.T).T @ targets
    return new @ linalg.cho_solve(factor, known.T @ targets)


def readability(
    features: Iterable[tuple[Any, Features]],
    design: Design,
    folds: Folds,
    permutations: int = PERMUTATIONS,
    comparisons: int = 1,
) -> pd.DataFrame:
    """Score ridge probes on each set of features, and test each against the best of all under permuted labels (max-T).

    Args:
        features: Pairs of a name and features `[sample, d]`.
        design: The target, with its groups and questions.
        folds: As from `folds_of`.
        permutations: How many.
        comparisons: How many tests of this kind share the level.

    Returns:
        By each set's name: the `value`, which is 2 AUC - 1 or Spearman's correlation, with `low` and `high`; `null`,
        which the best set stays under for 95% of the permutations; and `p`, which is corrected for the number of sets.
    """
    tested = design[folds >= 0]
    labels = np.repeat(design.truth[:, None], 1 + permutations, axis=1)
    labels[folds >= 0] = tested.permuted(permutations)
    scores = {}
    for name, values in features:
        outputs = held_out_outputs(values, design._columns(labels), folds)
        scores[name] = tested._ranking(labels[folds >= 0], outputs)
        # With few samples the classes' means are noisy, so the better reading counts, for the permutations too.
        if outputs.shape[-1] > 2:
            margins = _margins(outputs, tested._columns(labels[folds >= 0]), tested.groups)
            scores[name] = np.maximum(scores[name], tested._ranking(labels[folds >= 0], margins))
    best = np.max(list(scores.values()), axis=0)
    inflation = _SHARED_TRAINING if folds.max() > 0 else 1
    table = pd.DataFrame(
        [tested._ranking_interval(draws[0], inflation) for draws in scores.values()], pd.Index(list(scores))
    )
    p = (comparisons * np.mean(best >= table[["value"]].to_numpy() - 1e-12, axis=1)).clip(max=1)
    null = np.sort(best)[-1 - int(ALPHA * len(best) / comparisons)]
    return table.assign(null=null, p=p if tested.independent >= FEWEST_GROUPS else 1.0)


def _margins(outputs: Drawn, marks: Drawn, groups: Column) -> Drawn:
    """Return how much nearer each output is to a class's mean than to any other's, with means from other groups.

    Where classes lie in a row, as counts do, a middle one's own output does not rank its samples first. This does.
    """
    parts = pd.factorize(groups)[0] % FOLDS
    nearness = np.zeros_like(outputs)
    for part in np.unique(parts):
        is_own = parts == part
        counts = marks[~is_own].sum(0).clip(1)
        means = marks[~is_own].transpose(1, 2, 0) @ outputs[~is_own].transpose(1, 0, 2) / counts[..., None]
        nearness[is_own] = 2 * np.einsum("sdk,dck->sdc", outputs[is_own], means) - np.square(means).sum(-1)
    second, first = np.split(np.sort(nearness, -1)[..., -2:], 2, -1)
    return nearness - np.where(nearness == first, second, first)


def decided(outputs: Float[np.ndarray, "sample column"], design: Design) -> Int[np.ndarray, " sample"]:
    """Return each sample's class, with thresholds midway between the classes' mean outputs in the other groups."""
    centred = outputs - np.nan_to_num(_class_means(outputs, design)).mean(1)
    return centred.argmax(1) if outputs.shape[1] > 1 else (centred[:, 0] > 0).astype(int)


def nearest_class(outputs: Float[np.ndarray, "sample column"], design: Design) -> Int[np.ndarray, " sample"]:
    """Return each sample's class, as the one whose mean output in the other groups is nearest.

    Where classes lie in a row, as counts do, a middle one's own output is never the largest. Its mean is still apart.
    """
    means = _class_means(outputs, design)
    own = means[np.arange(len(outputs)), design.truth]
    # Without the spread within classes, the outputs that hold only noise would decide.
    precision = LedoitWolf(assume_centered=True).fit(np.nan_to_num(outputs - own)).precision_
    gaps = outputs[:, None] - means
    distances = np.einsum("sci,ij,scj->sc", gaps, precision, gaps)
    return np.nan_to_num(distances, nan=np.inf).argmin(1)


def _class_means(
    outputs: Float[np.ndarray, "sample column"], design: Design
) -> Float[np.ndarray, "sample class column"]:
    """Return the classes' mean outputs outside each sample's group, which are NaN for a class that has no other."""
    marks = np.eye(len(design.classes))[design.truth]
    terms = marks[:, :, None] * np.hstack([outputs, np.ones((len(outputs), 1))])[:, None]
    of_group = pd.DataFrame(terms.reshape(len(terms), -1)).groupby(design.groups).transform("sum").to_numpy()
    others = terms.sum(0) - of_group.reshape(terms.shape)
    return others[..., :-1] / np.where(others[..., -1:] > 0, others[..., -1:], np.nan)


def ceiling(score: Estimate, width: int, training: Design) -> float:
    """Return the most chance-corrected accuracy that a linear probe could reach with any number of samples.

    Classes that lie D deviations apart in `width` dimensions give a probe that is fitted to n1 and n2 samples a
    separation of about D^2 / sqrt(D^2 + width * (1 / n1 + 1 / n2)). This solves that for D, at the one-sided 95%
    bound of the held-out `score`. A concept whose directions vary far less than the rest can hide below it.
    """
    bound = score.value + (score.high - score.value) * stats.norm.ppf(1 - ALPHA) / stats.norm.ppf(1 - ALPHA / 2)
    seen = 2 * stats.norm.ppf(np.clip((1 + bound) / 2, 0.5, 1)) ** 2
    noise = width * (1 / max(training.rarest, 1) + 1 / max(training.independent - training.rarest, training.rarest, 1))
    distance = np.sqrt((seen + np.sqrt(seen**2 + 4 * seen * noise)) / 2)
    return float(2 * stats.norm.cdf(distance / 2) - 1)
