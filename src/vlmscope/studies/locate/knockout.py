"""By which route, and in which blocks, does the picture reach the answer? Cut attention between groups of tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.fit.stats import Bootstrap
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.model import Model
from vlmscope.studies.common import linked_groups
from vlmscope.studies.finding import EFFECT, FEWEST_GROUPS, SECOND, THIRD, Finding, band, legend_below
from vlmscope.studies.locate.shared import (
    QUESTION,
    blanked,
    numbers,
    outcome_of,
    require_difference,
    require_question,
    share,
)

ROUTES = {
    "image to question": (tokens.visual, QUESTION),
    "image to last token": (tokens.visual, tokens.last),
    "question to last token": (QUESTION, tokens.last),
}


@ops.op(batched=True)
def renormalise(pattern: Float[Tensor, "*batch key"]) -> Float[Tensor, "*batch key"]:
    return pattern / pattern.sum(-1, keepdim=True).clamp(min=1e-30)


def attention_knockout(
    model: Model,
    data: Samples,
    answer: ops.Op | Read,
    counterfactual: Samples | None = None,
    routes: Mapping[str, tuple[tokens.Selector, tokens.Selector]] | None = None,
    window: int | None = None,
    stride: int | None = None,
    seed: int = 0,
) -> AttentionKnockout:
    """For each route (source, target) and each `window` of LLM blocks, let no head of the target attend to the source.

    The other keys share what is freed, as if the scores had been masked. The picture's contribution is the `answer`
    less that for a `counterfactual`, by default a grey picture. Both get the same cut, and the result is the share of
    that difference which is lost. The control is how far the cut moves the counterfactual's answer alone, in the same
    unit. A small loss does not clear a route, since later blocks may read the same tokens again.
    """
    blocks = [site for site in model.sites() if site.startswith("llm") and site.endswith("pattern")]
    if not blocks:
        raise ValueError("A knockout cuts an LLM's attention, and this model has no llm pattern sites.")
    window = max(len(blocks) // 5, 1) if window is None else window
    stride = max(window // 2, 1) if stride is None else stride
    other, outcome = blanked(data) if counterfactual is None else counterfactual, outcome_of(model, answer)
    if not (1 <= window <= len(blocks) and stride >= 1 and len(other) == len(data)):
        raise ValueError(
            f"Give a window of 1 to {len(blocks)} blocks, a stride above 0, and a counterfactual per sample."
        )
    if not routes:
        require_question(data)
    starts = sorted({*range(0, len(blocks) - window, stride), len(blocks) - window})
    windows = Sweep("window", [blocks[start : start + window] for start in starts])

    high, low = (numbers(model, Graph(answer=outcome), own) for own in (data, other))
    require_difference(high - low, high)
    bootstrap, rows = Bootstrap(linked_groups(data), seed), []
    for name, (source, target) in (routes or ROUTES).items():
        cut = Graph(Edit(windows, target, ops.Zero(), keys=source), Edit(windows, target, renormalise), answer=outcome)
        for span, ours, theirs in zip(
            windows.values, numbers(model, cut, data).T, numbers(model, cut, other).T, strict=True
        ):
            lost = share((high - low) - (ours - theirs), high - low, bootstrap)
            moved = np.abs(theirs - low).sum() / np.abs(high - low).sum()
            rows.append((name, *(int(site.split(".")[1]) for site in (span[0], span[-1])), *lost, moved))
    table = pd.DataFrame(rows, columns=["route", "first", "last", "value", "low", "high", "control"])
    return AttentionKnockout(table, high - low)


@dataclass(frozen=True, repr=False)
class AttentionKnockout(Finding):
    table: pd.DataFrame
    """For each route and window, from its `first` block to its `last`: the share lost, and the `control`."""
    difference: Float[np.ndarray, " sample"]

    title = "Attention knockout"

    @property
    def sentence(self) -> str:
        worst = self.table.loc[self.table.groupby("route", sort=False)["value"].idxmax()]
        losses = "; ".join(f"{r.route}, {r.value:.0%} in blocks {r.first} to {r.last}" for r in worst.itertuples())
        return (
            f"In {len(self.difference)} sample{'s' * (len(self.difference) > 1)}, the picture moves the answer by "
            f"{np.abs(self.difference).mean():.2f}. The most of that which a cut removes: {losses}."
        ) + " So few samples give no reliable interval." * (len(self.difference) < FEWEST_GROUPS)

    def summary(self) -> dict[str, Any]:
        return {"difference": self.difference, "losses": self.table.to_dict("records")}

    @property
    def panels(self) -> int:
        return 2

    def draw(self, axes: list[Axes]) -> None:
        for (name, own), colour in zip(self.table.groupby("route", sort=False), cycle([EFFECT, SECOND, THIRD])):
            middle = (own["first"] + own["last"]) / 2
            band(axes[0], middle, own[["value", "low", "high"]], colour, name)
            axes[1].plot(middle, own["control"], "o--", color=colour)
        titles = ["The picture's contribution that is lost", "Control: the counterfactual's answer moves"]
        width = self.table["last"][0] - self.table["first"][0] + 1
        for ax, title in zip(axes, titles, strict=True):
            ax.axhline(0, color="black", linewidth=0.6)
            ax.set(title=title, xlabel=f"middle of a window of {width} LLM blocks", ylabel="share of the contribution")
        legend_below(axes)
