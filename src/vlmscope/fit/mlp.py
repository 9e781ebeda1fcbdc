"""How much more can a nonlinear probe read than a linear one?"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import pandas as pd
from sklearn.neural_network import MLPClassifier, MLPRegressor

from vlmscope.fit import metrics
from vlmscope.fit.probes import COLUMNS
from vlmscope.fit.rows import Features, Rows
from vlmscope.fit.training import fitting_threads, validation_loss

_BATCH = 256
_STEPS_PER_CHECK = 100
_PATIENCE = 2
_MOST_CHECKS = 50


def mlp_scores(
    acts: Any,
    target: Any,
    split: Any = None,
    groups: Any = None,
    *,
    task: str | None = None,
    hidden: int = 256,
    seed: int = 0,
) -> pd.DataFrame:
    """Score a nonlinear probe at every site: a network with one layer of ReLUs.

    It is trained with Adam, and stopped by the loss on the validation samples. It has no direction, and a high score
    may be the probe's own work rather than the model's.

    Args:
        acts: A read, `[sample, site, feature]` or `[sample, feature]`. For dense probes it also has `token`.
        target: The name of one of the data's columns, or an array `[sample]`. With `[sample, token]`, as from
            `model.token_labels`, every labelled token is a row, while splits and intervals still go by sample.
        split: A column or array of train, val and test; by default the data's `split`. With none, or with False, a
            stratified one is made.
        groups: A column or array whose rows stay on one side of the split and are resampled together, as twins and
            copies of a picture always are. "sample" makes every row its own group.
        task: "classification" or "regression", where the target does not say.
        hidden: The number of ReLUs.
        seed: For the split, the training and the intervals.

    Returns:
        The test scores, as in `Probes.scores`.
    """
    rows = Rows(acts, target, split, groups, task, seed, validate=True)
    scores = []
    test = rows.split == "test"
    bootstrap = rows.bootstraps()["test"]
    with fitting_threads(rows):
        for site in rows.sites:
            x = rows.standardised(site)[0]
            scored = metrics.scored(
                rows.kind, rows.truth[test], [_output(rows, x, hidden)[test]], bootstrap, rows.dense
            )
            scores += [(site, *row) for row in scored]
    return pd.DataFrame(scores, columns=COLUMNS)


def _output(rows: Rows, x: Features, hidden: int) -> metrics.Output:
    regresses = rows.kind == "regression"
    rng = np.random.default_rng(rows.seed)
    known = np.flatnonzero(rows.train)
    shift = rows.truth[known].mean()
    scale = rows.truth[known].std()
    y = ((rows.truth - shift) / scale).astype(x.dtype) if regresses else rows.truth
    options = {} if regresses else {"classes": np.arange(len(rows.classes))}
    batch = min(_BATCH, len(known))
    unseen = x[rows.val]
    network = (MLPRegressor if regresses else MLPClassifier)(
        hidden_layer_sizes=(hidden,), batch_size=batch, random_state=rows.seed
    )

    losses: list[float] = []
    best = network
    while len(losses) < _MOST_CHECKS and (not losses or len(losses) - np.argmin(losses) <= _PATIENCE):
        drawn = rng.choice(known, min(_STEPS_PER_CHECK * batch, 4 * len(known)))
        network.partial_fit(x[drawn], y[drawn], **options)
        losses.append(validation_loss(rows.kind, network, unseen, y[rows.val]))
        best = copy.deepcopy(network) if losses[-1] == min(losses) else best
    if regresses:
        return best.predict(x) * scale + shift
    chances = best.predict_proba(x)
    return chances[:, 1] - 0.5 if rows.kind == "binary" else chances
