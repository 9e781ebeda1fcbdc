"""Which of the model's candidate tokens tell the classes apart? A sparse probe on its logits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import label_binarize
from sklearn.utils import assert_all_finite
from transformers import PreTrainedTokenizerBase

from vlmscope.display.figures import printable
from vlmscope.studies import toolkit as tk
from vlmscope.studies.probing.concept_flow import ConceptFlow

C = 0.3
PER_CLASS = 24
SHOWN = 12
_ROWS_AT_ONCE = 64
_TOKENS_AT_ONCE = 500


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
        null, null_tokens = fit_sparse(seen, rng.permutation(truth[rows]), flow.seed)
        probe, tokens = fit_sparse(seen, truth[rows], flow.seed)
        # All the tested rows at once would be a second copy of the logits, in float64.
        for part in np.array_split(tested, -(-len(tested) // _ROWS_AT_ONCE)):
            centred = logits[part].values - centre
            predicted[:, part] = probe.predict(centred[:, tokens]), null.predict(centred[:, null_tokens])
    kept = [
        (label, tokenizer.decode(int(tokens[column])), tokens[column], estimator.coef_[0, column])
        for label, estimator in zip(flow.classes[-len(probe.estimators_) :], probe.estimators_, strict=False)
        for column in np.flatnonzero(getattr(estimator, "coef_", []))
    ]
    table = pd.DataFrame(kept, columns=["label", "token", "id", "weight"])
    return LogitProbe(table.sort_values("weight", key=abs, ascending=False, ignore_index=True), *predicted)


def fit_sparse(
    logits: Float[np.ndarray, "sample vocabulary"], labels: Int[np.ndarray, " sample"], seed: int
) -> tuple[OneVsRestClassifier, Int[np.ndarray, " token"]]:
    """Return the probe of the whole vocabulary, fitted on only the tokens that could have a weight, and those tokens.

    At the optimum, a weight stays 0 if the loss's gradient is within the penalty's, which is 1. So tokens are added
    until that holds for all the others.
    """
    # The solver sees only some tokens, and a gradient of NaN at another would never let the loop end.
    assert_all_finite(logits, input_name="logits")
    # Logits are highly correlated, so at the default tolerance tokens are kept that have no weight at the optimum.
    solver = LogisticRegression(C=C, l1_ratio=1, solver="liblinear", tol=1e-6, max_iter=1000, random_state=seed)
    targets = label_binarize(labels, classes=np.unique(labels))
    gradient = C * np.abs(logits.T @ (targets - targets.mean(0))).max(1)
    tokens = np.zeros(0, int)
    while True:
        tokens = np.union1d(tokens, np.argsort(-gradient)[:_TOKENS_AT_ONCE])
        probe = OneVsRestClassifier(solver).fit(logits[:, tokens], labels)
        fitted = np.transpose([one.predict_proba(logits[:, tokens])[:, 1] for one in probe.estimators_])
        gradient = C * np.abs(logits.T @ (targets - fitted)).max(1)
        gradient[tokens] = 0
        if gradient.max() <= 1:
            return probe, tokens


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
