"""Which of the model's candidate tokens tell the classes apart? A sparse probe on its logits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from transformers import PreTrainedTokenizerBase

from vlmscope.display.figures import printable
from vlmscope.studies import toolkit as tk
from vlmscope.studies.probing.concept_flow import ConceptFlow

C = 0.3
PER_CLASS = 24
SHOWN = 12
_ROWS_AT_ONCE = 64


def fit_logit_probe(flow: ConceptFlow, tokenizer: PreTrainedTokenizerBase) -> LogitProbe:
    """Fit an L1 logistic regression on the raw logits of a few training samples, drawn from all subsets together."""
    rng = np.random.default_rng(flow.seed)
    truth = flow.design.truth
    logits = flow.reads["logits"]
    folds = flow._folds_in_turn
    predicted = np.full((2, len(truth)), -1)
    for fold in np.unique(folds[folds >= 0]):
        train = rng.permutation(np.flatnonzero(folds != fold))
        tested = np.flatnonzero(folds == fold)
        rows = np.sort(np.concatenate([train[truth[train] == c][:PER_CLASS] for c in range(len(flow.classes))]))
        # The solver penalises its intercept, which centring makes needless.
        seen = logits[rows].values.astype(float)
        centre = seen.mean(0)
        seen -= centre
        solver = LogisticRegression(C=C, l1_ratio=1, solver="liblinear", random_state=flow.seed)
        null = OneVsRestClassifier(solver).fit(seen, rng.permutation(truth[rows]))
        probe = OneVsRestClassifier(solver).fit(seen, truth[rows])
        # All the tested rows at once would be a second copy of the logits, in float64.
        for part in np.array_split(tested, -(-len(tested) // _ROWS_AT_ONCE)):
            centred = logits[part].values - centre
            predicted[:, part] = probe.predict(centred), null.predict(centred)
    kept = [
        (label, tokenizer.decode(token), token, estimator.coef_[0, token])
        for label, estimator in zip(flow.classes[-len(probe.estimators_) :], probe.estimators_, strict=False)
        for token in np.flatnonzero(getattr(estimator, "coef_", [])).tolist()
    ]
    table = pd.DataFrame(kept, columns=["label", "token", "id", "weight"])
    return LogitProbe(table.sort_values("weight", key=abs, ascending=False, ignore_index=True), *predicted)


@dataclass(frozen=True)
class LogitProbe:
    tokens: pd.DataFrame
    """Those with a weight in the last fold's probe. A positive `weight` speaks for the `label`."""
    predicted: np.ndarray
    null: np.ndarray
    """Each tested sample's class, by the probe and by one that was fitted to shuffled labels."""

    def draw(self, ax: Axes) -> None:
        shown = self.tokens[:SHOWN][::-1]
        several = self.tokens["label"].nunique() > 1
        ax.barh(range(len(shown)), shown["weight"], color=[tk.EFFECT if w > 0 else tk.SECOND for w in shown["weight"]])
        names = [printable(row.token) + (f" ({row.label})" if several else "") for row in shown.itertuples()]
        ax.set_yticks(range(len(shown)), names)
        toward = "the class in brackets" if several or shown.empty else shown["label"].iloc[0]
        ax.set(title=f"The sparse probe keeps {self.tokens['id'].nunique()} tokens", xlabel=f"weight toward {toward}")
