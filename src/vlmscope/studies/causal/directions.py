"""A two-class concept's directions at one site, and the choice of that site."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk

TOKENS = {"visual": tokens.visual, "last": tokens.last}
WHERE = {"visual": "the visual tokens", "last": "the last token", "both": "the visual and last tokens"}
MEANS, PROBE, WHOLE = "difference of means", "probe's direction", "whole activation"
Run = Callable[[list[ops.Op]], Float[np.ndarray, "sample op"]]
"""Makes each of some edits at one site, and returns an outcome."""
_ENOUGH_OF_WHOLE, _ENOUGH_ON_VISUAL, _NEARLY_THE_BEST = 1 / 2, 1 / 3, 0.9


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
    residuals: Float[np.ndarray, "sample d"]
    chosen: str | None = None
    """The direction to test, if one was chosen on validation data."""
    follows: tuple[float, float] | None = None
    """The p-value and the sign of the answer's separation, if they are known from all the samples."""
    candidates: pd.DataFrame | None = None
    """Each site's losses on validation data, if this site was chosen among them."""

    @classmethod
    def of(cls, acts: np.ndarray, design: tk.Design, probes: vs.Probes, site: str, where: str = "visual") -> Concept:
        """From the training samples' pooled activations."""
        probe, difference = probes.direction(site).unit(), torch.tensor(design.difference(acts)).float()
        directions = {MEANS: replace(probe, vector=difference).unit(), PROBE: probe}
        return cls(site, where, directions, torch.tensor(acts.mean(0)).float(), difference, design.residuals(acts))

    def removals(self, dose: float = 1.0) -> dict[str, ops.Op]:
        return {name: ops.ProjectOut(u, dose, self.center) for name, u in self.directions.items()}

    def controls(self, numbers: range, seed: int) -> Float[Tensor, "control d"]:
        return tk.control_directions(self.residuals, numbers.stop, seed)[numbers.start :]

    def runner(self, model: vs.Model, data: vs.Samples, outcome: vs.Read) -> Run:
        def run(edits: list[ops.Op]) -> Float[np.ndarray, "sample op"]:
            edit = vs.Edit(self.site, TOKENS[self.where], vs.Sweep("arm", edits))
            return model.run(vs.Graph(edit, outcome=outcome), data)["outcome"].values.astype(float)

        return run


def choose_concept(
    model: vs.Model, data: vs.Samples, design: tk.Design, candidates: list[Concept], answer: ops.Op, sign: float
) -> Concept:
    """On validation data, the site, tokens and direction whose removal costs the answer most.

    A site counts only if its tokens still reach the answer: replacing them with their mean must lose at least half as
    much as anywhere. Visual tokens go first if a direction there takes a third of that, because late in the LLM the
    last token's direction is little more than the answer itself. Of sites that are nearly as good, the earliest wins.
    """
    losses = []
    for concept in candidates:
        edits = concept.removals() | {WHOLE: ops.Replace(concept.center)}
        run = concept.runner(model, data, tk.answer_read(answer))
        before, *after = sign * design.difference(run([ops.ProjectOut(concept.difference, 0), *edits.values()]))
        lost = dict(zip(edits, before - np.array(after), strict=True))
        losses.append({"site": concept.site, "where": concept.where} | lost)
    table = pd.DataFrame(losses).fillna(0)
    most = table[WHOLE].max()
    reaching = table[table[WHOLE] >= min(_ENOUGH_OF_WHOLE * most, most)]
    best = reaching[[MEANS, PROBE]].max(axis=1)
    visual = best[(reaching["where"] == "visual") & (best >= _ENOUGH_ON_VISUAL * most)]
    best = visual if len(visual) else best
    number = (best >= min(_NEARLY_THE_BEST * best.max(), best.max())).idxmax()
    return replace(candidates[number], chosen=table[[MEANS, PROBE]].loc[number].idxmax(), candidates=table)
