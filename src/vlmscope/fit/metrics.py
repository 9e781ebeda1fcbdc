"""A probe's scores, for every bootstrap draw at once.

`truth` is class numbers or values, and `output` is the probe's log-odds, class logits or predicted values.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from jaxtyping import Float, Shaped
from scipy import stats

from vlmscope.fit.stats import LEVEL, Bootstrap, Weights, weighted_mean, wilson

Truth = Shaped[np.ndarray, " sample"]
Output = Float[np.ndarray, "sample *classes"]
Draws = Float[np.ndarray, " draw"]


def predicted_class(output: Output) -> Truth:
    return output.argmax(-1) if output.ndim == 2 else (output > 0).astype(int)


def accuracy(truth: Truth, output: Output, weights: Weights) -> Draws:
    return weighted_mean(truth == predicted_class(output), weights)


def chance_agreement(truth: Truth, output: Output, weights: Weights) -> Draws:
    predicted = predicted_class(output)
    shares = [weighted_mean(truth == c, weights) * weighted_mean(predicted == c, weights) for c in np.unique(truth)]
    return np.sum(shares, axis=0)


def kappa(truth: Truth, output: Output, weights: Weights) -> Draws:
    """Return Cohen's kappa, which is 0 at chance and 1 when perfect."""
    chance = chance_agreement(truth, output, weights)
    return (accuracy(truth, output, weights) - chance) / (1 - chance)


def ap(truth: Truth, output: Output, weights: Weights) -> Draws:
    """Average precision for the second class."""
    order = np.argsort(-output)
    thresholds = np.flatnonzero(np.append(np.diff(output[order]) != 0, True))
    ranked = weights[:, order]
    hits = (ranked * truth[order]).cumsum(-1)[:, thresholds]
    flagged = ranked.cumsum(-1)[:, thresholds]
    return (np.diff(hits, prepend=0) * hits / np.maximum(flagged, 1)).sum(-1) / hits[:, -1]


def f1(truth: Truth, output: Output, weights: Weights) -> Draws:
    """Return F1 for the second class, which is predicted where the probe gives it even odds or better."""
    return 2 * (weights @ (truth * (output > 0))) / (weights @ (truth + (output > 0)))


def mae(truth: Truth, output: Output, weights: Weights) -> Draws:
    return weighted_mean(np.abs(truth - output), weights)


def r2(truth: Truth, output: Output, weights: Weights) -> Draws:
    centred = truth - truth.mean()
    variance = weighted_mean(centred**2, weights) - weighted_mean(centred, weights) ** 2
    return 1 - weighted_mean((truth - output) ** 2, weights) / np.where(variance > 1e-12 * truth.var(), variance, 0)


METRICS = {"binary": [accuracy, kappa, ap], "multiclass": [accuracy, kappa], "regression": [mae, r2]}


def scored(
    kind: str, truth: Truth, outputs: list[Output], bootstrap: Bootstrap, dense: bool
) -> list[tuple[str, float, float, float, float]]:
    """Return a row per metric. The first of `outputs` is the probe's, and the rest are the nulls'."""
    rows = []
    whole = bootstrap.weights[:1]
    for metric in METRICS[kind] + ([f1] if dense and kind == "binary" else []):
        value, low, high = bootstrap.estimate(partial(metric, truth, outputs[0]))
        with np.errstate(divide="ignore", invalid="ignore"):
            null = np.mean([metric(truth, output, whole) for output in outputs[1:]] or np.nan)
            # The bootstrap is too narrow near a perfect score, so a sample's one answer gets Wilson's interval too.
            if metric in (accuracy, kappa) and not dense:
                chance = chance_agreement(truth, outputs[0], whole)[0] if metric is kappa else 0
                bounds = np.array(wilson(accuracy(truth, outputs[0], whole)[0], bootstrap.groups))
                lowest, highest = np.clip((bounds - chance) / (1 - chance), -1, 1).tolist()
                low, high = float(np.minimum(lowest, low)), float(np.maximum(highest, high))
            elif metric is r2 and np.isfinite(low):
                lowest, highest = _ratio_interval(r2(truth, outputs[0], bootstrap.weights), bootstrap.groups)
                low, high = min(lowest, low), max(highest, high)
            elif metric is ap and not dense:
                lowest, highest = wilson(value, min(int(truth.sum()), bootstrap.groups))
                low, high = float(np.minimum(lowest, low)), float(np.maximum(highest, high))
        limits = {mae: (0, np.inf), r2: (-np.inf, 1), kappa: (-1, 1)}.get(metric, (0, 1))
        low, high = np.clip([low, high], *limits).tolist()
        rows.append((metric.__name__, value, low, high, float(null)))
    return rows


def _ratio_interval(draws: Draws, groups: int) -> tuple[float, float]:
    """Return an interval for R², made on the logarithm of its ratio of variances.

    A sample seldom holds a skewed target's tail, which a bootstrap therefore misses. So this allows for fewer degrees
    of freedom and a larger deviation than it sees.
    """
    logs = np.log((1 - draws[np.isfinite(draws)]).clip(1e-12))
    half = stats.t.ppf((1 + LEVEL) / 2, max(groups / 4, 2)) * 1.2 * logs.std()
    return float(1 - np.exp(logs[0] + half)), float(1 - np.exp(logs[0] - half))
