"""Which of the model's candidate tokens tell the classes apart? A sparse probe on its logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from vlmscope.fit.stats import Estimate
from vlmscope.studies.finding import EFFECT, SECOND, printable
from vlmscope.studies.flow.following import ConceptFlow
from vlmscope.studies.flow.scores import Classes, kappa

C, PER_CLASS, SHOWN = 0.3, 24, 12


def fit_logit_probe(flow: ConceptFlow, tokenizer: Any) -> LogitProbe:
    """L1 logistic regression on the raw logits of a few training samples, drawn from all subsets together."""
    rng, truth, logits = np.random.default_rng(flow.seed), flow.truth, flow.reads["logits"]
    train = rng.permutation(np.concatenate([flow.rows(subset, "train") for subset in flow.subsets]))
    rows = np.sort(np.concatenate([train[truth[train] == c][:PER_CLASS] for c in range(len(flow.classes))]))
    # The solver penalises its intercept, which centring makes needless.
    seen = logits[rows].values.astype(float)
    centre = seen.mean(0)

    def fitted(labels: Classes) -> Any:
        solver = LogisticRegression(C=C, l1_ratio=1, solver="liblinear", random_state=flow.seed)
        return OneVsRestClassifier(solver).fit(seen - centre, labels)

    def scored(probe: Any, subset: Any) -> Estimate:
        test = flow.rows(subset, "test")
        return kappa(truth[test], probe.predict(logits[test].values - centre), flow.bootstrap(subset))

    probe, control = fitted(truth[rows]), fitted(rng.permutation(truth[rows]))
    tokens = [
        (label, tokenizer.decode(token), token, own.coef_[0, token])
        for label, own in zip(flow.classes[-len(probe.estimators_) :], probe.estimators_, strict=True)
        for token in np.flatnonzero(own.coef_[0]).tolist()
    ]
    table = pd.DataFrame(tokens, columns=["label", "token", "id", "weight"])
    return LogitProbe(
        table.sort_values("weight", key=abs, ascending=False, ignore_index=True),
        {subset: scored(probe, subset) for subset in flow.subsets},
        {subset: scored(control, subset).value for subset in flow.subsets},
    )


@dataclass(frozen=True)
class LogitProbe:
    tokens: pd.DataFrame
    """Those with a weight. A positive `weight` speaks for the `label`, and a negative one against it."""
    scores: dict[Any, Estimate]
    null: dict[Any, float]
    """With shuffled training labels."""

    def draw(self, ax: Axes) -> None:
        shown, several = self.tokens[:SHOWN][::-1], self.tokens["label"].nunique() > 1
        ax.barh(range(len(shown)), shown["weight"], color=[EFFECT if w > 0 else SECOND for w in shown["weight"]])
        names = [printable(row.token) + f" ({row.label})" * several for row in shown.itertuples()]
        ax.set_yticks(range(len(shown)), names)
        toward = "the class in brackets" if several or shown.empty else shown["label"].iloc[0]
        ax.set(title=f"The sparse probe keeps {self.tokens['id'].nunique()} tokens", xlabel=f"weight toward {toward}")
