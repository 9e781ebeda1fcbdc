"""Does the property lie in the probe's direction, and does the model use it? Project it out, by site and dose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes

from vlmscope import ops, tokens
from vlmscope.fit import metrics
from vlmscope.fit.rows import TOKEN_DRAWS, aligned
from vlmscope.fit.stats import Bootstrap, Estimate, Weights, chance_range, weighted_mean
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.ops.base import Place
from vlmscope.ops.steps import Step
from vlmscope.studies.common import enough, part_of, random_directions
from vlmscope.studies.dense.outcome import TOKENS_READ, Output, editable_sites, independent_tests, sites_by_part
from vlmscope.studies.dense.profile import NAMES, DenseProfile
from vlmscope.studies.dose import DOSES, checked_doses, displace
from vlmscope.studies.finding import (
    CONTROL,
    EFFECT,
    FEWEST_GROUPS,
    SECOND,
    THIRD,
    Finding,
    band,
    label_sites,
    legend_below,
)

CONTROLS = 4
Arm = tuple[int, float]
"""A direction, of which 0 is the probe's, and a dose."""


class Control(ops.Op):
    """Move each token as far as projecting out its site's probe would, along the random direction `number`."""

    probes: Any
    number: int
    dose: float
    seed: int

    def steps(self, place: Place) -> list[Step]:
        u, center = self.probes.direction(place.site).unit(), self.probes.center(place.site)
        return displace(u, center, _control(u.vector, self.number, self.seed), self.dose).steps(place)


def dense_ablation(
    profile: DenseProfile,
    sites: list[str] | str | None = None,
    doses: Sequence[float] = DOSES,
    samples: int = 16,
    controls: int = CONTROLS,
    answer: ops.Op | None = None,
) -> DenseAblation:
    """At each site, h - dose * ((h - center) . u) u on every visual token, with u the direction of that site's probe.

    The same probe and a refitted one are scored on all test pictures. The model runs on `samples` of them, for the
    change in its output, and for the mean score of the later probes in the next site's part of the model. Each control
    moves every token just as far.
    The same probe fails by algebra, and later probes also lose whatever the residual stream merely carries to them.
    """
    sites, doses, probes = editable_sites(profile, sites), checked_doses(doses), profile.probes
    # The controls take every other dose, which leaves time for more of them.
    arms: dict[Arm, Any] = {(0, dose): ops.ProjectOut(probes, dose, probes) for dose in doses}
    for number in range(1, enough(controls) + 1):
        arms |= {(number, dose): Control(probes, number, dose, profile.seed) for dose in doses[:0:-2]}

    rows, output = independent_tests(profile)[:samples], Output(profile, answer)
    chosen = tokens.some(TOKENS_READ, profile.seed)
    reads = {part: Read(own, chosen, ops.Score(probes)) for part, own in sites_by_part(profile).items()}
    edit = Edit(Sweep("edited", sites), tokens.visual, Sweep("arm", list(arms.values())))
    result = profile.model.run(Graph(edit, **reads, output=output.read), profile.data[rows])
    outputs = output.vectors(result.pop("output").values, 3)
    changes, bootstrap = output.distance(outputs[:, :, :1], outputs), Bootstrap(rows, profile.seed, TOKEN_DRAWS)
    scorers = {part: _Scorer(profile, read.assign_coords(sample=rows), part) for part, read in result.items()}
    said = {site: result[part_of(site)].sel(site=site).values for site in probes.sites}

    def downstream(edited: int, arm: int, weights: Weights) -> Float[np.ndarray, " draw"]:
        later = probes.sites[probes.sites.index(sites[edited]) + 1 :]
        later = [site for site in later if part_of(site) == part_of(later[0])]
        return np.mean([scorers[part_of(site)](said[site][:, edited, arm], weights) for site in later], 0)

    found = []
    for n, site in enumerate(sites):
        found += [(site, *row) for row in _reread(profile, site, list(arms))]
        for a, arm in enumerate(arms):
            found.append((site, "later probes", *_row(arm, partial(downstream, n, a), bootstrap)))
            found.append((site, "output", *_row(arm, partial(weighted_mean, changes[:, n, a]), bootstrap)))
    table = pd.DataFrame(found, columns=["site", "curve", "control", "dose", "value", "low", "high"])
    return DenseAblation(table, profile.best(sites), profile.metric, output.measure, len(rows))


def _row(arm: Arm, statistic: Any, bootstrap: Bootstrap) -> tuple[float, ...]:
    """Controls need no interval, since their spread is what the effect is judged by."""
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate = (statistic(bootstrap.weights[:1])[0], np.nan, np.nan) if arm[0] else bootstrap.estimate(statistic)
    return (*arm, *estimate)


class _Scorer:
    """The profile's metric on the labelled tokens of a read, for weights of its samples."""

    def __init__(self, profile: DenseProfile, read: xr.DataArray, part: str) -> None:
        labels = aligned(profile.labels[part].sel(sample=read["sample"].values), read)
        self.labelled, self.metric = ~np.isnan(labels), getattr(metrics, profile.metric)
        self.owner, self.truth = np.nonzero(self.labelled)[0], labels[self.labelled]
        if profile.probes.task == "binary":
            self.truth = (self.truth == profile.probes.classes[1]).astype(int)

    def __call__(self, said: Float[np.ndarray, "sample token"], weights: Weights) -> Float[np.ndarray, " draw"]:
        return self.metric(self.truth, said[self.labelled], weights[:, self.owner])


def _reread(profile: DenseProfile, site: str, arms: list[Arm]) -> list[tuple[Any, ...]]:
    """The same probe and a refitted one, on the recorded activations."""
    probes, acts, test = profile.probes, profile.at(site), profile.data["split"] == "test"
    scorer = _Scorer(profile, acts[test], part_of(site))
    bootstrap = Bootstrap(profile.data["group"][test], profile.seed, TOKEN_DRAWS)
    u, center, score = probes.direction(site).unit(), probes.center(site), ops.Score(probes, site)
    hidden, neutral = torch.from_numpy(acts.values), float(score(center))
    lean = score(hidden).numpy()[test] - neutral

    found = []
    for number, dose in arms:
        # By algebra, and not by editing: at the full dose, rounding errors would be left to rank the tokens.
        cosine = float(_control(u.vector, number, profile.seed) @ u.vector) if number else 1.0
        found.append(
            ("same probe", *_row((number, dose), partial(scorer, neutral + (1 - dose * cosine) * lean), bootstrap))
        )
        if not number:
            edited = ops.ProjectOut(u, dose, center)
            refit = profile.fit(acts.copy(data=edited(hidden).numpy())) if dose else profile.score("linear", site)
            found.append(("refitted probe", 0, dose, *refit))
    return found


def _control(u: Float[torch.Tensor, " d"], number: int, seed: int) -> Float[torch.Tensor, " d"]:
    return random_directions(number, u, seed)[-1]


@dataclass(frozen=True, repr=False)
class DenseAblation(Finding):
    table: pd.DataFrame
    """`site, curve, control, dose, value, low, high`. Control 0 is the probe's own direction."""
    site: str
    """The edited site with the best validation score, which the sentence and the plot by dose are about."""
    metric: str
    measure: str
    """Of the change in the model's output."""
    samples: int

    title = "Removing the probe's direction"
    grid = (2, 3)

    def at(self, curve: str, site: str, dose: float = 1.0) -> Estimate:
        own = self.table.query("curve == @curve and site == @site and dose == @dose and control == 0")
        return Estimate(*own.iloc[0][["value", "low", "high"]])

    def chance(self, curve: str, site: str) -> Estimate:
        """At the full dose, where one more random direction would fall."""
        return chance_range(self.table.query("curve == @curve and site == @site and dose == 1 and control")["value"])

    @property
    def sentence(self) -> str:
        site, name = self.site, NAMES[self.metric]
        before, same = self.at("refitted probe", site, 0), self.at("same probe", site)
        change, chance = self.at("output", site), self.chance("output", site)
        if self.samples < FEWEST_GROUPS:
            judged = f"{self.samples} pictures are too few to judge that"
        else:
            judged = (
                f"that {'is beyond' if change.value > chance.high else 'is no more than'} what random directions do"
            )
        return (
            f"Removing the direction at {site} takes the same probe's {name} from {before.value:.3f} to "
            f"{same.value:.3f}, which is true by construction. A refitted probe scores "
            f"{self.at('refitted probe', site):.3f}. Later probes go from {self.at('later probes', site, 0).value:.3f} "
            f"to {self.at('later probes', site).value:.3f} on average, and to "
            f"{self.chance('later probes', site).value:.3f} under random directions. The {self.measure} is "
            f"{change.value:.2g}; {judged} ({max(chance.low, 0):.2g} to {chance.high:.2g})."
        )

    def summary(self) -> dict[str, Any]:
        return vars(self) | {"table": self.table.to_dict("records")}

    def draw(self, axes: list[Axes]) -> None:
        sites = list(dict.fromkeys(self.table["site"]))
        by_dose = self.table.query("site == @self.site").assign(x=lambda table: table["dose"])
        by_site = self.table.query("dose == 1").assign(x=lambda table: table["site"].map(sites.index))
        for row, shown in zip((axes[:3], axes[3:]), (by_dose, by_site), strict=True):
            for ax, curve in zip(row, ("same probe", "later probes", "output"), strict=True):
                self._panel(ax, shown, curve, sites if shown is by_site else None)
        for ax, title in zip(axes, (f"Probes at {self.site}", "Later probes", "The model's output"), strict=False):
            ax.set(title=title, xlabel="dose")
        axes[3].set_title("The full dose, at each site")
        legend_below(axes)

    def _panel(self, ax: Axes, shown: pd.DataFrame, curve: str, sites: list[str] | None) -> None:
        def own(name: str, rows: pd.DataFrame = shown) -> tuple[Any, Any]:
            rows = rows[(rows["curve"] == name) & (rows["control"] == 0)]
            return rows["x"], rows[["value", "low", "high"]]

        random = shown[(shown["curve"] == curve) & ((shown["control"] > 0) | (shown["dose"] == 0))]
        for number in range(1, random["control"].max() + 1):
            line = random[random["control"].isin([0, number])].sort_values("x")
            ax.plot(line["x"], line["value"], ".-", color=CONTROL, linewidth=0.8, label="random directions")
        if curve == "same probe":
            band(ax, *own(curve), SECOND, "same probe (by construction)")
            band(ax, *own("refitted probe"), THIRD, "refitted probe")
        else:
            band(ax, *own(curve), EFFECT, "probe's direction")
        if sites:
            if curve != "output":
                unedited = [self.at(curve, site, 0).value for site in sites]
                ax.plot(unedited, ":", color="black", label="unedited")
            label_sites(ax, sites, 7, "edited at")
        ax.set_ylabel(self.measure.replace(" of ", " of\n") if curve == "output" else f"test {NAMES[self.metric]}")
