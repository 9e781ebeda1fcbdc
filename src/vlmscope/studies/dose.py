"""Does the model use a direction? Project it out by degrees, and watch what follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from einops import einsum
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from torch import Tensor

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.fit import Probes, fit_probes
from vlmscope.fit.stats import Bootstrap, Estimate, Weights, chance_range, weighted_mean
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.model import Model
from vlmscope.studies.common import blocks_after, enough, held_out, linked_groups, positives, random_directions
from vlmscope.studies.finding import EFFECT, FEWEST_GROUPS, SECOND, THIRD, Finding, band, control_lines

DOSES = (0.0, 0.25, 0.5, 0.75, 1.0)
CONTROLS = 8


@ops.op(batched=True)
def displace(
    hidden: Float[Tensor, "*batch d"],
    u: Float[Tensor, " d"],
    center: Float[Tensor, " d"],
    along: Float[Tensor, " d"],
    dose: float,
) -> Float[Tensor, "*batch d"]:
    """Move each token exactly as far as projecting out `u` would, but along another direction."""
    return hidden - dose * einsum(einsum(hidden - center, u, "... d, d -> ..."), along, "..., d -> ... d")


def dose_response(
    model: Model,
    data: Samples,
    probes: Probes,
    site: str,
    acts: xr.DataArray,
    answer: ops.Op | None = None,
    label: str = "label",
    groups: str | None = None,
    doses: Sequence[float] = DOSES,
    controls: int = CONTROLS,
    seed: int = 0,
) -> DoseResponse:
    """Project a binary probe's direction out of the visual tokens of the held-out rows of `data`.

    Rows that the probes were fitted on, or that the `split` column does not mark test, are left out. `groups` is as in
    `fit_probes`.

    `acts` is what the probes were fitted on, for refitting. `answer` reads the last token's logits, as `ops.LogitDiff`
    does. The outcome is how far apart the two classes stay, in the last probe downstream and in the answer.
    """
    data = held_out(data, probes)
    positive, doses = positives(data, label, probes), checked_doses(doses)
    u, center = probes.direction(site).unit(), probes.center(site)

    # The controls take every other dose, which leaves time for more of them.
    arms: dict[tuple[int, float], ops.Op] = {(0, dose): ops.ProjectOut(u, dose, center) for dose in doses}
    for number, along in enumerate(random_directions(enough(controls), u.vector, seed), start=1):
        arms |= {(number, dose): displace(u, center, along, dose) for dose in doses[:0:-2]}
    later = [block for block in blocks_after(model, site) if block in probes.sites]
    reads = {f"probe at {later[-1]}": Read(later[-1], tokens.visual, ops.Mean() >> ops.Score(probes))} if later else {}
    reads |= {"answer": Read("logits", tokens.last, answer)} if answer else {}
    result = model.run(Graph(Edit(site, tokens.visual, Sweep("arm", list(arms.values()))), **reads), data)

    bootstrap = Bootstrap(linked_groups(data, label, groups), seed)
    outcomes = {
        name: _outcome(pd.DataFrame(read.values, columns=pd.MultiIndex.from_tuples(arms)), positive, bootstrap)
        for name, read in result.items()
    }
    same, refitted = zip(
        *(_reread(acts.sel(site=site), probes, label, groups, arms[0, dose]) for dose in doses), strict=True
    )
    return DoseResponse(site, doses, list(same), list(refitted), outcomes, len(data), bootstrap.groups)


def checked_doses(given: Sequence[float]) -> list[float]:
    doses = sorted({0.0, 1.0, *given})
    if doses[0] < 0 or doses[-1] > 1:
        raise ValueError(f"Doses run from 0, unedited, to 1, fully removed, and these are {doses}.")
    return doses


def _reread(acts: xr.DataArray, probes: Probes, label: str, groups: str | None, edit: ops.Op) -> tuple[float, Estimate]:
    """Test accuracy of the same probe and of a new one. The edit is affine, so it can follow the pooling."""
    acts = acts.dropna("feature")
    edited = edit(torch.tensor(acts.values))
    test = np.array(probes.split) == "test"
    # At a full dose the output is a constant, and rounding keeps its float noise from deciding the class.
    says = ops.Score(probes, acts["site"].item())(edited).round(decimals=3).numpy() > 0
    same = np.mean(says[test] == (acts[label].values == probes.classes[1])[test])
    refit = fit_probes(acts.copy(data=edited.numpy()), label, np.array(probes.split), groups, shuffles=0).scores
    return float(same), Estimate(*refit.set_index("metric").loc["accuracy", ["value", "low", "high"]])


def _outcome(values: pd.DataFrame, positive: Bool[np.ndarray, " sample"], bootstrap: Bootstrap) -> Outcome:
    """`values` has a column for each direction and dose, and direction 0 is the probe's."""

    def separation(column: pd.Series, weights: Weights = bootstrap.weights[:1]) -> Float[np.ndarray, " draw"]:
        return weighted_mean(column.values, weights * positive) - weighted_mean(column.values, weights * ~positive)

    own = values[0]
    curve = [bootstrap.estimate(partial(separation, own[dose])) for dose in own]
    random = values.drop(columns=0, level=0).apply(lambda column: separation(column)[0]).unstack().sort_index(axis=1)
    random.insert(0, 0.0, curve[0].value)
    sign = np.sign(curve[0].value)
    loss = bootstrap.estimate(partial(separation, sign * (own.iloc[:, 0] - own.iloc[:, -1])))
    return Outcome(curve, random, loss, chance_range(sign * (curve[0].value - random.iloc[:, -1].values)))


@dataclass(frozen=True)
class Outcome:
    """The mean of the second class less the mean of the first, in one readout."""

    curve: list[Estimate]
    random: pd.DataFrame
    """A row per random direction and a column per dose."""
    loss: Estimate
    """How much of the separation the full dose removes."""
    chance: Estimate
    """The same for a random direction, with the range that one more would fall in."""

    @property
    def is_specific(self) -> bool:
        return self.curve[0].excludes_zero and self.loss.low > 0 and self.loss.value > self.chance.high


@dataclass(frozen=True, repr=False)
class DoseResponse(Finding):
    site: str
    doses: list[float]
    same_probe: list[float]
    refitted_probe: list[Estimate]
    outcomes: dict[str, Outcome]
    samples: int
    groups: int

    title = "Removing the probe's direction"

    @property
    def sentence(self) -> str:
        refit = f"A probe refitted after the full dose scores {self.refitted_probe[-1]:.0%}."
        name, outcome = list(self.outcomes.items())[-1]
        before, after = outcome.curve[0], outcome.curve[-1]
        if self.groups < FEWEST_GROUPS:
            return f"With {self.groups} independent samples, the effect on the {name} cannot be judged. {refit}"
        if not before.excludes_zero:
            return (
                f"The {name} does not clearly tell the classes apart even unedited: its log-odds differ by "
                f"{before:.2f}, so a loss cannot be judged. {refit}"
            )
        if name != "answer":
            refit += " Part of a loss in a later probe is the edit itself, carried along the residual stream."
        judged = "That is beyond" if outcome.is_specific else "That cannot be told from"
        return (
            f"Removing the direction at {self.site} takes the classes' separation in the {name} from "
            f"{before.value:.2f} to {after.value:.2f} logits, a loss of {outcome.loss:.2f}. {judged} what an equally "
            f"large change in a random direction removes "
            f"({outcome.chance.low:.2f} to {outcome.chance.high:.2f}). {refit}"
        )

    def summary(self) -> dict[str, Any]:
        outcomes = {
            name: {"separation": outcome.curve, "loss": outcome.loss, "random_loss": outcome.chance}
            | {"random_doses": list(outcome.random), "random": outcome.random.values, "specific": outcome.is_specific}
            for name, outcome in self.outcomes.items()
        }
        return vars(self) | {"outcomes": outcomes}

    @property
    def panels(self) -> int:
        return 1 + len(self.outcomes)

    def draw(self, axes: list[Axes]) -> None:
        band(axes[0], self.doses, self.refitted_probe, THIRD, "refitted probe")
        axes[0].plot(self.doses, self.same_probe, "s--", color=SECOND, label="same probe (fails by construction)")
        axes[0].set(title=f"Probes at {self.site}", ylabel="test accuracy", ylim=(0, 1.04))
        for ax, (name, outcome) in zip(axes[1:], self.outcomes.items(), strict=True):
            control_lines(ax, outcome.random.columns, outcome.random.values)
            band(ax, self.doses, outcome.curve, EFFECT, "probe's direction")
            ax.axhline(0, color="black", linewidth=0.6)
            ax.set(title=f"The {name}", ylabel="separation of the classes (logits)")
        for ax in axes:
            ax.set(xlabel="dose", xticks=self.doses)
            ax.legend()
