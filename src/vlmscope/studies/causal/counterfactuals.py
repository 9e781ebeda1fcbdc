"""Samples beside their counterfactuals, and effects as shares of the difference in the answer."""

from __future__ import annotations

import copy
import operator
import re
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.rounding import Case, against_own_baseline, largest_by_rounding, swept
from vlmscope.studies.toolkit.answers import answer_read

QUESTION = tokens.text & tokens.after(tokens.visual) & ~tokens.last
"""The prompt between the image and its last token."""
OWN = ~tokens.generated
"""A sample's own tokens, without those of an answer that is being scored. Reads and gradients have only these."""
LEAST_DIFFERENCE = 0.1
"""In logits, which is a tenth of the odds. Almost any edit moves an answer by several times a smaller difference."""


class Pairs:
    """`answer` is an op on the last token's logits, or a read of one number."""

    def __init__(
        self, model: vs.Model, clean: vs.Samples, counterfactual: vs.Samples, answer: vs.ops.Op | vs.Read, seed: int
    ) -> None:
        if len(clean) != len(counterfactual):
            raise ValueError("Give one counterfactual for each clean sample.")
        if not isinstance(answer, vs.Read) and "logits" not in model.sites():
            raise ValueError("An image encoder has no logits. Give answer=vs.Read(site, tokens, op), with one number.")
        clean = model.sample_frames(clean)
        counterfactual = model.sample_frames(counterfactual)
        self.model = tk.without_thinking(model, clean)
        self.clean = clean
        self.counterfactual = counterfactual
        self.outcome = answer_read(answer)
        self.high = self.answers(data=clean)
        self.low = self.answers()
        self.difference = self.high - self.low
        groups = tk.linked_groups(clean)
        self.bootstrap = tk.Bootstrap(groups, seed)
        self._require_difference()
        self.p_by_sign = {sign: tk.sign_test(sign * self.difference, groups, seed) for sign in (1, -1)}
        """The p-values that the clean answers are the higher, and that they are the lower."""
        self.differs_p = min(2 * min(self.p_by_sign.values()), 1.0)
        """The p-value that they differ the same way across the pairs, whichever that is."""

    def _require_difference(self) -> None:
        if np.all(np.abs(self.difference) <= 1e-4 * np.maximum(np.abs(self.high), 1)):
            raise ValueError("The answer is the same for each counterfactual, so there is no difference to follow.")
        size = np.abs(self.difference).mean()
        if isinstance(self.outcome.op, ops.LogitDiff | ops.LogProbs) and size < LEAST_DIFFERENCE:
            raise ValueError(
                f"The clean and counterfactual answers differ by only {size:.2g} logits, and shares of a difference "
                f"under {LEAST_DIFFERENCE} mean nothing. Choose pairs that the model answers differently."
            )

    def part(self, rows: list[int]) -> Pairs:
        """Return some of the pairs, for taking their effects. Shares and tests are those of all."""
        part = copy.copy(self)
        part.clean = self.clean[rows]
        part.counterfactual = self.counterfactual[rows]
        part.high = self.high[rows]
        part.low = self.low[rows]
        part.difference = self.difference[rows]
        return part

    def caveats(self) -> Iterator[str]:
        """Say so if the pairs are not shown to have a difference in common."""
        if self.differs_p > tk.ALPHA and len(set(np.sign(self.difference))) > 1:
            test = f" (p = {self.differs_p:.2g})" if self.bootstrap.groups >= FEWEST_GROUPS else ""
            yield (
                f"The answers are not shown to differ the same way across the pairs{test}, so what follows is about "
                "whatever sets each pair apart, and not about a property that they share."
            )

    def answers(self, *edits: vs.Edit, data: vs.Samples | None = None) -> Float[np.ndarray, "pair *sweeps"]:
        """Return the answers under some edits, by default for the counterfactuals."""
        graph = vs.Graph(*edits, answer=self.outcome)
        read = self.model.run(graph, data or self.counterfactual)["answer"]
        dims = 1 + len(graph.sweeps)
        if read[(0,) * dims].size > 1:
            raise ValueError("The answer must be one number for each sample, as ops.LogitDiff gives.")
        return read.values.astype(float).reshape(read.shape[:dims])

    def share(self, effects: Float[np.ndarray, "pair ..."]) -> Float[np.ndarray, "..."]:
        """Return the effects' share of the pairs' differences, as a ratio of sums, which small differences cannot
        upset.
        """
        return np.tensordot(np.sign(self.difference), effects, 1) / np.abs(self.difference).sum()

    def shares(self, effects: Float[np.ndarray, "pair ..."]) -> pd.DataFrame:
        """Return each effect's share as a row, with its interval."""
        signed = np.sign(self.difference) * effects.reshape(len(effects), -1).T
        return pd.DataFrame([self.bootstrap.ratio(terms, np.abs(self.difference)) for terms in signed])

    def effects(
        self, cases: Sequence[Case], *always: vs.Edit, on_clean: bool = False
    ) -> Float[np.ndarray, "pair case"]:
        """Return how far each case moves the answer, by default the counterfactual's."""
        answers = partial(self.answers, *always, data=self.clean if on_clean else None)
        if self.model.rounding:
            return against_own_baseline(answers, cases)
        return answers(*swept(cases)) - (self.high if on_clean else self.low)[:, None]

    def rounding(self, cases: Sequence[Case]) -> float:
        """Return the share below which an effect cannot be told from rounding, as measured at the earliest site."""
        if not self.model.rounding:
            return 0.0
        sites = {site for case in cases for site in np.atleast_1d(case[0].site).tolist()}
        # A pattern's probabilities are jittered where they end up.
        site = re.sub(r"pattern$", "heads", self.model.sites(sorted(sites))[0])
        where = reduce(operator.or_, dict.fromkeys(case[0].tokens for case in cases))
        bound = largest_by_rounding(self.answers, site, where, self.model.rounding, len(cases))
        return bound / np.abs(self.difference).sum()

    def __str__(self) -> str:
        count = len(self.difference)
        reversed_pairs = np.sum(self.difference < 0)
        text = f"{count} pair{'s' if count > 1 else ''} whose answers differ by {np.abs(self.difference).mean():.2f}"
        return f"{text}, with the counterfactual's the higher in {reversed_pairs}" if reversed_pairs else text


def about_rounding(bound: float) -> Iterator[str]:
    if bound:
        yield f"At this precision, rounding alone can give an edit up to {bound:.1%}, so less counts as no effect."


def beyond(values: Any, bound: float) -> Any:
    """Return a series or a table, with NaN for whatever rounding could have given."""
    return values.where(values.abs() >= bound)


def require_question(data: vs.Samples) -> None:
    for row in range(len(data)):
        if not re.split("<image>|<video>", data.text("prompt", row))[-1].strip():
            raise ValueError(f"In sample {row} no question follows the image. Name the groups of tokens yourself.")


def agreement(exact: Any, estimated: Any) -> dict[str, float]:
    """Return the correlations and the slope of the estimates on the exact effects, or nothing if there are too few."""
    exact = pd.Series(np.ravel(exact))
    estimated = pd.Series(np.ravel(estimated))
    if len(exact) < 3 or not (exact.var() > 0 and estimated.var() > 0):
        return {}
    correlations = {method: float(exact.corr(estimated, method)) for method in ("pearson", "spearman")}
    return correlations | {"slope": float(exact.cov(estimated) / exact.var())}


def draw_agreement(ax: Axes, exact: Float[np.ndarray, " unit"], estimated: Float[np.ndarray, " unit"]) -> None:
    ax.axline((0, 0), slope=1, color=tk.CONTROL, linewidth=0.8)
    ax.plot(np.ravel(exact), np.ravel(estimated), "o", color=tk.EFFECT)
    r = agreement(exact, estimated).get("pearson", np.nan)
    ax.set(title=f"r = {r:.2f}", xlabel="patching", ylabel="attribution")
