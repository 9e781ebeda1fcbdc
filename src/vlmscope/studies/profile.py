"""Where is a concept readable? A probe on the mean visual token at every site."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.fit import Probes, fit_probes
from vlmscope.fit.splits import task_of
from vlmscope.fit.stats import Estimate
from vlmscope.graph import Graph, Read
from vlmscope.model import Model
from vlmscope.studies.common import PARTS, linked_groups, part_of, split_of, steadied, visual_sites
from vlmscope.studies.finding import CONTROL, EFFECT, FEWEST_GROUPS, Finding, band, mark_parts


def layer_profile(
    model: Model,
    data: Samples,
    label: str = "label",
    split: str | bool | None = None,
    groups: str | None = None,
    also: Graph | None = None,
    seed: int = 0,
    task: str | None = None,
) -> LayerProfile:
    """Probe the vision tower, the projector and the LLM for `label`. Reads in `also` share the one pass.

    `split`, `groups` and `task` are as in `fit_probes`, so the data's `split`, `twin` and `group` columns are followed.
    """
    if split is not None:
        data = data.assign(split=data[split] if split else None)
    kind, members = task_of(data[label], label, task), linked_groups(data, label, groups)
    sides = split_of(data, data[label], members, seed, kind)
    reads = model.run(Graph(acts=Read(visual_sites(model, data), tokens.visual, ops.Mean())) + (also or Graph()), data)
    return profile_of(reads, data[label], sides, "sample" if groups == "sample" else members, seed, kind)


def profile_of(
    reads: dict[str, xr.DataArray], target: np.ndarray, sides: np.ndarray, members: Any, seed: int, kind: str
) -> LayerProfile:
    task = "regression" if kind == "regression" else "classification"
    probes = fit_probes(reads["acts"], target, sides, members, task=task, seed=seed)
    tested = np.sum(sides == "test") if isinstance(members, str) else len(set(members[sides == "test"]))
    return LayerProfile(probes, reads, int(tested))


@dataclass(frozen=True, repr=False)
class LayerProfile(Finding):
    probes: Probes
    reads: dict[str, xr.DataArray]
    """`acts`, the pooled activations, and whatever else was asked for."""
    test_groups: int

    title = "Where the concept is readable"

    @property
    def metric(self) -> str:
        return "r2" if self.probes.task == "regression" else "accuracy"

    @property
    def readable(self) -> list[str]:
        """The sites whose test interval lies above chance, each taken on its own."""
        above = _rows(self.probes.scores, "r2" if self.metric == "r2" else "kappa")["low"] > 0
        return list(above.index[above]) if self.test_groups >= FEWEST_GROUPS else []

    def best(self, among: list[str] | None = None) -> str:
        """The site with the best validation score; of equals, the earliest."""
        return _rows(self.probes.validation, self.metric)["value"][among or self.probes.sites].idxmax()

    @property
    def judged_at(self) -> str:
        """Where readability is judged: the best site on validation data; of equals, that with the best neighbours."""
        return steadied(_rows(self.probes.validation, self.metric)["value"]).idxmax()

    def score(self, site: str) -> Estimate:
        return Estimate(*_rows(self.probes.scores, self.metric).loc[site, ["value", "low", "high"]])

    @property
    def sentence(self) -> str:
        best, sites = self.judged_at, self.probes.sites
        name, spec = ("R²", ".2f") if self.metric == "r2" else ("accuracy", ".0%")
        null = _rows(self.probes.scores, self.metric)["null"][best]
        scored = (
            f"At {best}, the best site on validation data, test {name} is {self.score(best):{spec}}, "
            f"against {null:{spec}} for shuffled labels."
        )
        if self.test_groups < FEWEST_GROUPS:
            return f"With {self.test_groups} independent test samples it is too early to tell. {scored}"
        if best not in self.readable:
            passed = len(self.readable)
            luck = f" {passed} of {len(sites)} sites pass on their own, which can be luck." * bool(passed)
            return f"These samples do not show that the concept is readable. {scored}{luck}"
        parts = {PARTS[part]: list(group) for part, group in groupby(sites, key=part_of)}
        counts = ", ".join(
            f"{len(set(own) & set(self.readable))} of {len(own)} in the {part}" for part, own in parts.items()
        )
        where = f"at {len(self.readable)} sites, first at {self.readable[0]}"
        return f"The concept is readable above chance {where}: {counts}. {scored}"

    def summary(self) -> dict[str, Any]:
        return {
            "task": self.probes.task,
            "classes": self.probes.classes,
            "best_site": self.best(),
            "judged_at": self.judged_at,
            "readable_sites": self.readable,
            "test": self.probes.scores.to_dict("records"),
            "validation": self.probes.validation.to_dict("records"),
        }

    def draw(self, axes: list[Axes]) -> None:
        (ax,), scores, sites = axes, _rows(self.probes.scores, self.metric), self.probes.sites
        x = np.arange(len(sites))
        band(ax, x, scores[["value", "low", "high"]], EFFECT, "probe, with its 95% interval")
        ax.plot(x, scores["null"], "--", color=CONTROL, label="shuffled labels")
        mark_parts(ax, sites, most=24)
        ax.set(ylabel="test R²" if self.metric == "r2" else "test accuracy")
        ax.set_ylim(-0.5 if self.metric == "r2" else 0, 1.04)
        ax.legend(loc="lower right", ncols=2)


def _rows(scores: pd.DataFrame, metric: str) -> pd.DataFrame:
    return scores[scores["metric"] == metric].set_index("site")
