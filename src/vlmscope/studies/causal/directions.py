"""A two-class concept's directions at one site, and the choice of that site."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.answers import answer_read

TOKENS = {"visual": tokens.visual, "last": tokens.last}
WHERE = {"visual": "the visual tokens", "last": "the last token", "both": "the visual and last tokens"}
MEANS = "difference of means"
PROBE = "probe's direction"
WHOLE = "whole activation"
_NEGLIGIBLE_DEVIATIONS = 0.3
_NEGLIGIBLE_LOGITS = 0.05
_ENOUGH_OF_WHOLE = 1 / 2
_ENOUGH_ON_VISUAL = 1 / 3
_NEARLY_THE_BEST = 0.9


class Following(NamedTuple):
    """Whether an unedited answer differs between the classes, and which way."""

    p: float
    sign: float
    is_negligible: bool
    """Whether the difference's whole interval is small, in deviations or in logits."""

    @classmethod
    def of(cls, design: tk.Design, answers: Float[np.ndarray, " sample"]) -> Following:
        difference = design.contrast(answers)
        margin = max(_NEGLIGIBLE_DEVIATIONS * float(design._centred(answers).std()), _NEGLIGIBLE_LOGITS)
        # Two one-sided tests at 5% take the 90% interval.
        reach = abs(difference.value) + (difference.high - difference.value) * stats.norm.ppf(0.95) / stats.norm.ppf(
            0.975
        )
        return cls(design.differs(answers), -1.0 if difference.value < 0 else 1.0, bool(reach < margin))


@dataclass(frozen=True)
class Concept:
    site: str
    where: str
    """Its tokens, as a key of `TOKENS`."""
    directions: dict[str, vs.Direction]
    """Of length 1, and toward the second class."""
    center: Float[Tensor, " d"]
    difference: Float[Tensor, " d"]
    """Between the means of the classes."""
    acts: Float[np.ndarray, "sample d"]
    design: tk.Design
    """Those are the training samples'."""
    follows: Following | None = None
    """How the answer follows the label, if that is known from all the samples."""
    candidates: pd.DataFrame | None = None
    """Each site's losses on validation data, if this site was chosen among them. Those not needed are NaN."""

    @classmethod
    def of(cls, acts: np.ndarray, design: tk.Design, probes: vs.Probes, site: str, where: str = "visual") -> Concept:
        """Estimate the concept's directions from the training samples' pooled activations."""
        if not design.comparable:
            raise ValueError("No training samples of the two classes agree in what is held fixed. Pass within=False.")
        probe = probes.direction(site).unit()
        difference = torch.tensor(design.difference(acts)).float()
        directions = {MEANS: replace(probe, vector=difference).unit(), PROBE: probe}
        center = torch.tensor(acts.mean(0)).float()
        return cls(site, where, directions, center, difference, acts, design)

    @property
    def residuals(self) -> Float[np.ndarray, "sample d"]:
        return self.design.residuals(self.acts)

    def removals(self, dose: float = 1.0) -> dict[str, ops.Op]:
        return {name: ops.ProjectOut(u, dose, self.center) for name, u in self.directions.items()}

    def errors(self, count: int) -> Float[Tensor, "count d"]:
        """Draw errors that the difference of means might have."""
        return torch.from_numpy(self.design.errors(self.acts, count)).float()


def choose_concept(
    model: vs.Model, data: vs.Samples, design: tk.Design, candidates: list[Concept], answer: ops.Op, sign: float
) -> Concept:
    """Choose, on validation data, the site and tokens where removing the difference of means costs the answer most.

    Visual tokens go first, because late in the LLM the last token's direction is little more than the answer itself. If
    a direction of theirs takes a third of the separation, nothing else is run. Otherwise a site counts only if its
    tokens still reach the answer: replacing them with their mean must lose at least half as much as anywhere, and a
    third of that largest loss is enough for visual tokens. Of sites that are nearly as good, the earliest wins.
    """
    table = pd.DataFrame([{"site": one.site, "where": one.where, MEANS: np.nan, WHOLE: np.nan} for one in candidates])
    is_visual = table["where"] == "visual"

    def measure(cells: list[tuple[int, str]]) -> float:
        """Fill in some of the table's losses, and return the unedited separation."""
        arms: list[tuple[Concept, ops.Op]] = [(candidates[0], candidates[0].removals(0)[MEANS])]
        for number, name in cells:
            one = candidates[number]
            arms.append((one, one.removals()[MEANS] if name == MEANS else ops.Replace(one.center)))
        site, where, op = vs.Sweep("arm", [(one.site, TOKENS[one.where], op) for one, op in arms])
        graph = vs.Graph(vs.Edit(site, where, op), answer=answer_read(answer))
        before, *after = sign * design.difference(model.run(graph, data)["answer"].values.astype(float))
        for cell, left in zip(cells, after, strict=True):
            table.loc[cell] = np.nan_to_num(before - left)
        return before

    separation = measure([(number, MEANS) for number in table.index[is_visual]]) if is_visual.any() else np.nan
    best = table.loc[table[MEANS] >= _ENOUGH_ON_VISUAL * separation, MEANS]
    if best.empty or separation <= 0:
        measure([(number, name) for number in table.index for name in (MEANS, WHOLE) if pd.isna(table[name][number])])
        most = table[WHOLE].max()
        best = table.loc[table[WHOLE] >= min(_ENOUGH_OF_WHOLE * most, most), MEANS]
        visual = best[is_visual[best.index] & (best >= _ENOUGH_ON_VISUAL * most)]
        best = visual if len(visual) else best
    number = (best >= min(_NEARLY_THE_BEST * best.max(), best.max())).idxmax()
    return replace(candidates[number], candidates=table)
