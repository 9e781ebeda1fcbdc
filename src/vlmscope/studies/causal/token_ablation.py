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

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.rows import TOKEN_DRAWS, aligned
from vlmscope.fit.significance import CONTROLS, FIRST_CONTROLS
from vlmscope.fit.stats import FEWEST_GROUPS, weighted_mean
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.ablation import DOSES, checked_doses
from vlmscope.studies.causal.output import TOKENS_READ, Output
from vlmscope.studies.probing.token_probes import NAMES, DenseProfile
from vlmscope.studies.toolkit.sites import part_of

Arm = tuple[int, float]
"""A direction, of which 0 is the probe's, and a dose."""


def dense_ablation(
    profile: DenseProfile,
    sites: list[str] | str | None = None,
    doses: Sequence[float] = DOSES,
    samples: int = 16,
    controls: int = CONTROLS,
    answer: ops.Op | None = None,
) -> DenseAblation:
    """Directional ablation of a dense probe: remove its direction from every visual token, by site and dose.

    Each token becomes `h - dose * ((h - center) . u) u`, as in "What a Vision Transformer Knows About Space". The same
    probe and a refitted one are scored on all test pictures. The model runs for the change in its output, and for the
    mean score of the later probes in the next site's part of the model. The same probe's output becomes constant
    whatever the model holds, and later probes also lose whatever the residual stream merely carries to them. So only
    the change in the output is tested, against changes as large along probes that are fitted to shuffled labels.

    Args:
        profile: What `dense_profile` returned.
        sites: Where to remove it, by default at every probed site but the last.
        doses: From 0, unedited, to 1, fully removed.
        samples: How many test pictures the model runs on.
        controls: The most probes of shuffled labels, which are fitted at the best site. Four random directions run at
            every site, to be shown beside the curves.
        answer: What counts as a VLM's output, such as `ops.LogitDiff("Yes", "No")`. By default it is the next token's
            distribution, and for an encoder the final CLS token.

    Returns:
        Four curves: the same probe, a refitted probe, later probes and the output.
    """
    sites = profile._editable(sites)
    doses = checked_doses(doses)
    probes = profile.probes
    rows = profile._independent_tests()[:samples]
    best = profile.best(sites)
    model = tk.without_thinking(profile.model, profile.data) if answer else profile.model
    output = Output(model, profile.data, answer)
    bootstrap = tk.Bootstrap(rows, profile.seed, TOKEN_DRAWS)
    chosen = tokens.some(TOKENS_READ, profile.seed)
    reads = vs.Graph(**{part: vs.Read(members, chosen, ops.Score(probes)) for part, members in profile.parts.items()})

    def removal(site: str, dose: float) -> ops.Op:
        return ops.ProjectOut(probes.direction(site), dose, probes.center(site))

    def control(site: str, along: Any) -> ops.Op:
        return ops.Displace(probes.direction(site), along, probes.center(site))

    arms = [(0, dose) for dose in doses] + [(1 + number, 1.0) for number in range(FIRST_CONTROLS)]
    along = {}
    for site in sites:
        random = tk.control_directions(profile._residuals(site), FIRST_CONTROLS, profile.seed)
        along[site] = [probes.direction(site).unit().vector, *random]
    cases = [(site, n, dose) for site in sites for n, dose in arms]
    edits = [(site, control(site, along[site][n]) if n else removal(site, dose)) for site, n, dose in cases]
    where, op = vs.Sweep("arm", edits)
    result = model.run(vs.Graph(vs.Edit(where, tokens.visual, op), output=output.read) + reads, profile.data[rows])

    outputs = output.vectors(result.pop("output").values, 2)
    scorers = {part: _Scorer(profile, read.assign_coords(sample=rows), part) for part, read in result.items()}
    records: list[tuple[Any, ...]] = []
    for number, (site, n, dose) in enumerate(cases):
        later = probes.sites[probes.sites.index(site) + 1 :]
        part = part_of(later[0])
        said = result[part].isel(arm=number).sel(site=[one for one in later if part_of(one) == part])
        change = output.distance(outputs[:, cases.index((site, 0, 0.0))], outputs[:, number])
        records.append((site, "later probes", *_row((n, dose), partial(scorers[part].mean, said), bootstrap)))
        records.append((site, "output", *_row((n, dose), partial(weighted_mean, change), bootstrap)))
    records += [(site, *row) for site in sites for row in _probe_scores(profile, site, arms, along[site])]
    table = pd.DataFrame(records, columns=["site", "curve", "control", "dose", "value", "low", "high"])

    def changes(numbers: range) -> np.ndarray:
        # The controls have a baseline in their own run. In 16 bits each run rounds differently.
        edits = [removal(best, 0), *(control(best, profile._shuffled_direction(best, n)) for n in numbers)]
        graph = vs.Graph(vs.Edit(best, tokens.visual, vs.Sweep("arm", edits)), output=output.read)
        vectors = output.vectors(model.run(graph, profile.data[rows])["output"].values, 2)
        return output.distance(vectors[:, :1], vectors[:, 1:]).mean(0)

    effect = table.query("site == @best and curve == 'output' and control == 0 and dose == 1")["value"].item()
    is_too_few = len(rows) < FEWEST_GROUPS
    p, shuffled = tk.rank_test(effect, changes, controls, is_settled=is_too_few)
    p = 1.0 if is_too_few else p
    return DenseAblation(p, table, best, profile.metric, output.measure, len(rows), tuple(shuffled.tolist()))


def _row(arm: Arm, statistic: Any, bootstrap: tk.Bootstrap) -> tuple[float, ...]:
    """Return an arm's row of the table. Controls need no interval, since their spread is what judges the effect."""
    with np.errstate(divide="ignore", invalid="ignore"):
        estimate = (statistic(bootstrap.weights[:1])[0], np.nan, np.nan) if arm[0] else bootstrap.estimate(statistic)
    return (*arm, *estimate)


class _Scorer:
    """The profile's metric on the labelled tokens of a read, for weights of its samples."""

    def __init__(self, profile: DenseProfile, read: xr.DataArray, part: str) -> None:
        labels = aligned(profile.labels[part].sel(sample=read["sample"].values), read)
        self.labelled = ~np.isnan(labels)
        self.metric = getattr(tk.metrics, profile.metric)
        self.owner = np.nonzero(self.labelled)[0]
        self.truth = labels[self.labelled]
        if profile.probes.task == "binary":
            self.truth = (self.truth == profile.probes.classes[1]).astype(int)

    def __call__(self, outputs: Float[np.ndarray, "sample token"], weights: np.ndarray) -> Float[np.ndarray, " draw"]:
        return self.metric(self.truth, outputs[self.labelled], weights[:, self.owner])

    def mean(self, read: xr.DataArray, weights: np.ndarray) -> Float[np.ndarray, " draw"]:
        return np.mean([self(outputs, weights) for outputs in read.transpose("site", ...).values], 0)


def _probe_scores(profile: DenseProfile, site: str, arms: list[Arm], along: list[Any]) -> list[tuple[Any, ...]]:
    """Score the same probe and a refitted one, on the recorded activations."""
    probes = profile.probes
    acts = profile.at(site)
    test = profile.data["split"] == "test"
    scorer = _Scorer(profile, acts[test], part_of(site))
    bootstrap = tk.Bootstrap(profile.data["group"][test], profile.seed, TOKEN_DRAWS)
    u = probes.direction(site).unit()
    center = probes.center(site)
    score = ops.Score(probes, site)
    hidden = torch.from_numpy(acts.values)
    neutral = float(score(center))
    lean = score(hidden).numpy()[test] - neutral

    rows = []
    for number, dose in arms:
        # By algebra, and not by editing: at the full dose, rounding errors would be left to rank the tokens.
        cosine = float(along[number] @ u.vector) if number else 1.0
        outputs = neutral + (1 - dose * cosine) * lean
        rows.append(("same probe", *_row((number, dose), partial(scorer, outputs), bootstrap)))
        if not number:
            edited = ops.ProjectOut(u, dose, center)
            refit = profile._fit(acts.copy(data=edited(hidden).numpy())) if dose else profile._score("linear", site)
            rows.append(("refitted probe", 0, dose, *refit))
    return rows


@dataclass(frozen=True, repr=False)
class DenseAblation(tk.Test):
    """What removing a dense probe's direction does, from `dense_ablation`.

    Attributes:
        table: `site, curve, control, dose, value, low, high`. Control 0 is the probe's own direction.
        site: The edited site with the best validation score, which the test and the plot by dose are about.
        measure: How the change in the model's output is measured.
        shuffled: That change at `site`, along each probe of shuffled labels.
    """

    table: pd.DataFrame
    site: str
    metric: str
    measure: str
    samples: int
    shuffled: tuple[float, ...]

    title = "Removing the probe's direction"
    grid = (2, 3)

    def at(self, curve: str, site: str, dose: float = 1.0) -> tk.Estimate:
        """Look up one point of a curve, for the probe's direction.

        Args:
            curve: "same probe", "refitted probe", "later probes" or "output".
            site: The edited site.
            dose: One of those that ran.

        Returns:
            The value, with its interval.
        """
        rows = self.table.query("curve == @curve and site == @site and dose == @dose and control == 0")
        return tk.Estimate.of(rows.iloc[0])

    def random(self, curve: str, site: str) -> pd.Series:
        """Look up the controls of a curve.

        Args:
            curve: "same probe", "refitted probe", "later probes" or "output".
            site: The edited site.

        Returns:
            Each control's value at the full dose.
        """
        return self.table.query("curve == @curve and site == @site and control > 0")["value"]

    @property
    def sentence(self) -> str:
        site = self.site
        name = NAMES[self.metric]
        before = self.at("refitted probe", site, 0)
        same = self.at("same probe", site)
        change = self.at("output", site)
        judged = self.judged("so it is beyond chance", "so it is not shown to be beyond chance")
        if self.samples < FEWEST_GROUPS:
            judged = f"a test takes {FEWEST_GROUPS} pictures"
        return (
            f"Removing the direction at {site} takes the same probe's {name} from {before.value:.3f} to "
            f"{same.value:.3f}, which is true by construction. A refitted probe scores "
            f"{self.at('refitted probe', site):.3f}. Later probes go from {self.at('later probes', site, 0).value:.3f} "
            f"to {self.at('later probes', site).value:.3f} on average, and to "
            f"{self.random('later probes', site).mean():.3f} under random directions. In {self.samples} pictures the "
            f"{self.measure} is {change.value:.2g}, and along {len(self.shuffled)} probes of shuffled labels "
            f"{min(self.shuffled):.2g} to {max(self.shuffled):.2g}; {judged}."
        )

    def draw(self, axes: list[Axes]) -> None:
        sites = list(dict.fromkeys(self.table["site"]))
        by_dose = self.table.query("site == @self.site").assign(x=lambda table: table["dose"])
        by_site = self.table.query("dose == 1").assign(x=lambda table: table["site"].map(sites.index))
        for row, shown in zip((axes[:3], axes[3:]), (by_dose, by_site), strict=True):
            for ax, curve in zip(row, ("same probe", "later probes", "output"), strict=True):
                self._panel(ax, shown, curve, sites if shown is by_site else None)
        for ax, title in zip(axes, (f"Probes at {self.site}", "Later probes", "The model's output"), strict=False):
            ax.set(title=title, xlabel="dose")
        ends = np.full(len(self.shuffled), 1.05)
        axes[2].plot(ends, self.shuffled, "_", color=tk.FOURTH, ms=7, label="probes of shuffled labels")
        axes[3].set_title("The full dose, at each site")
        tk.legend_below(axes)

    def _panel(self, ax: Axes, shown: pd.DataFrame, curve: str, sites: list[str] | None) -> None:
        def points(name: str, rows: pd.DataFrame = shown) -> tuple[Any, Any]:
            rows = rows[(rows["curve"] == name) & (rows["control"] == 0)]
            return rows["x"], rows

        random = shown[(shown["curve"] == curve) & ((shown["control"] > 0) | (shown["dose"] == 0))]
        for number in range(1, random["control"].max() + 1):
            line = random[random["control"].isin([0, number])].sort_values("x")
            ax.plot(line["x"], line["value"], ".-", color=tk.CONTROL, linewidth=0.8, label="random directions")
        if curve == "same probe":
            tk.band(ax, *points(curve), tk.SECOND, "same probe (by construction)")
            tk.band(ax, *points("refitted probe"), tk.THIRD, "refitted probe")
        else:
            tk.band(ax, *points(curve), tk.EFFECT, "probe's direction")
        if sites:
            if curve != "output":
                unedited = [self.at(curve, site, 0).value for site in sites]
                ax.plot(unedited, ":", color="black", label="unedited")
            tk.label_sites(ax, sites, 7, "edited at")
        ax.set_ylabel(self.measure.replace(" of ", " of\n") if curve == "output" else f"test {NAMES[self.metric]}")
