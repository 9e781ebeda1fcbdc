"""Where is a concept readable? A probe at every site, and one test for them all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.splits import task_of
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.near_copies import regrouped, with_near_copies
from vlmscope.studies.toolkit.nuisances import Nuisances, Within, holding_fixed
from vlmscope.studies.toolkit.plots import mark_parts
from vlmscope.studies.toolkit.sites import at_site, part_of, spaced, visual_sites

Curves = Mapping[tuple[str, str], Callable[[str], Float[np.ndarray, "sample d"]]]
"""For each subset's name and each pooling, a site's features for all samples."""


def layer_profile(
    model: vs.Model,
    data: vs.Samples,
    label: str = "label",
    split: str | bool | None = None,
    groups: str | None = None,
    also: vs.Graph | None = None,
    seed: int = 0,
    task: str | None = None,
    within: Within = None,
) -> LayerProfile:
    """Test where a concept is linearly readable from the mean visual token, with a correction for all sites.

    The test permutes the labels, and compares each site with the best of all (max-T; Westfall and Young, 1993). A
    readable concept need not be one that the model uses.

    Args:
        model: The model to study.
        data: The samples. Their `split`, `twin` and `group` columns are followed. With no split, every sample is
            tested, by cross-validation.
        label: The column of classes or amounts.
        split: Another column to split by, or False for none.
        groups: A further column whose rows are not independent, as in `vs.fit_probes`.
        also: Further reads, which share the one pass.
        seed: For whatever is drawn at random: splits, controls and intervals.
        task: "classification" or "regression", where the label does not say.
        within: One or several columns to hold fixed, such as a colour that goes with the label. By default, those that
            predict the label. With False none is held, and near copies are not looked for.

    Returns:
        Each site's score and p-value, and the probes.
    """
    data = model.sample_frames(data)
    if split is not None:
        data = data.assign(split=data[split] if split else None)
    kind = task_of(data[label], label, task)
    sites = visual_sites(model, data)
    data, nuisances = holding_fixed(data, label, within, groups, kind == "regression", groups or split)
    design = tk.design_of(data, label, groups, seed, kind == "regression")
    sides = tk.split_of(data, data[label], design.groups, seed, kind)
    reads = model.run(vs.Graph(acts=vs.Read(sites, tokens.visual, ops.Mean())) + (also or vs.Graph()), data)
    joined = design.groups if within is False or groups == "sample" else near_copies([reads["acts"]], design)
    count = design.independent - len(set(joined))
    if count:
        data = regrouped(data, joined)
        nuisances = replace(nuisances, regrouped=count)
        design = tk.design_of(data, label, joined, seed, kind == "regression")
        sides = tk.split_of(data, data[label], joined, seed, kind)
        reads["acts"] = reads["acts"].assign_coords(group=("sample", joined), split=("sample", sides))
    if nuisances.held:
        reads["acts"].attrs["held"] = ", ".join(nuisances.held)
    members = "sample" if groups == "sample" else design.groups
    task = "regression" if design.regresses else "classification"
    probes = vs.fit_probes(reads["acts"], data[label], sides, members, task=task, seed=seed)
    folds = tk.folds_of(design.groups, sides if "split" in data else None, seed)
    curves = {("all pictures", "average"): partial(at_site, reads["acts"])}
    profile = profile_of(curves, sites, design, folds, np.full(len(data), "all pictures"), nuisances)
    return replace(profile, probes=probes, reads=reads)


def near_copies(reads: list[xr.DataArray], design: tk.Design) -> np.ndarray:
    """Return the groups, joined by a few sites of the vision tower, which has not seen the question."""
    sites = spaced([site for site in reads[0]["site"].values.tolist() if part_of(site) == "vision"], 3)
    features = [np.hstack([at_site(read, site) for read in reads]) for site in sites]
    return with_near_copies(features, design) if features else design.groups


def profile_of(
    curves: Curves,
    sites: list[str],
    design: tk.Design,
    folds: np.ndarray,
    subset_of: np.ndarray,
    nuisances: Nuisances = Nuisances(),  # noqa: B008 - it is frozen
) -> LayerProfile:
    """Test where the concept is readable.

    Each subset is one test over its sites and poolings, and all share the level.
    """
    sites = [site for site in sites if not (design.is_confounded and part_of(site) == "llm")]
    tables = {}
    subsets = list(dict.fromkeys(subset for subset, _ in curves))
    for subset in subsets:
        rows = subset_of == subset
        poolings = [pooling for name, pooling in curves if name == subset]
        features = (((pooling, site), curves[subset, pooling](site)[rows]) for pooling in poolings for site in sites)
        tables[subset] = tk.readability(features, design[rows], folds[rows], comparisons=len(subsets))
    table = pd.concat(tables, names=["subset", "pooling", "site"]).reset_index()
    questions = "several" if design.has_several_questions else "one"
    if design.is_confounded:
        questions = "confounded"
    table = table.assign(p=1.0) if nuisances.inseparable else table
    tested = design[folds >= 0]
    return LayerProfile(table["p"].min(), table, len(tested), tested.independent, questions, nuisances)


@dataclass(frozen=True, repr=False)
class LayerProfile(tk.Test):
    """Where a concept is readable, from `layer_profile` or `ConceptFlow.profile`.

    Attributes:
        table: By `subset`, `pooling` and `site`, the columns of `toolkit.readability`.
        questions: Whether the samples have "one" question, "several", or are "confounded" with theirs.
        nuisances: The columns that were `held` fixed, any that is `inseparable` from the label and leaves no test, and
            how many groups were `regrouped` as near copies.
        probes: From `layer_profile`: probes from the training rows of a split, for their directions.
        reads: From `layer_profile`: `acts`, the pooled activations, and whatever else was asked for.
    """

    table: pd.DataFrame
    samples: int
    test_groups: int
    questions: str
    nuisances: Nuisances
    probes: Any = None
    reads: dict[str, xr.DataArray] = field(default_factory=dict)

    title = "Where the concept is readable"

    @property
    def readable(self) -> list[str]:
        """The sites that are significant in some subset, with the correction for all sites."""
        return list(self.table["site"][self.table["p"] <= tk.ALPHA].unique())

    def best(self, among: list[str] | None = None) -> str:
        """Find the earliest site with the best score. As the best of many, that score runs a little high.

        Args:
            among: The sites to choose from. By default, all.

        Returns:
            Its name.
        """
        return self.table.groupby("site", sort=False)["value"].max()[among or slice(None)].idxmax()

    def statements(self) -> Iterator[str]:
        if self.nuisances.inseparable:
            yield from self.nuisances.statements()
            return
        if self.test_groups < FEWEST_GROUPS:
            yield f"With {self.test_groups} independent test samples it is too early to tell."
            yield from self.nuisances.statements()
            return
        for subset, rows in self.table.groupby("subset", sort=False):
            best = rows.loc[rows["value"].idxmax()]
            passing = rows["site"][rows["p"] <= tk.ALPHA].unique()
            first = min(passing, key=list(rows["site"]).index, default=None)
            claim = f"is readable at {len(passing)} of {rows['site'].nunique()} sites, first at {first}"
            if rows["pooling"].nunique() > 1:
                claim += ", by at least one way of pooling"
            yield (
                f"In {subset}, the concept {claim if first else 'is not shown to be readable'} (p = {best['p']:.2g}). "
                f"The best site, {best['site']}, scores {tk.Estimate.of(best):.2f}, where with "
                f"shuffled labels the best stays under {best['null']:.2f}."
            )
        yield from self.nuisances.statements()
        if self.questions == "several":
            yield "Only pictures with the same question are compared."
        if self.questions == "confounded":
            yield "The question could give the label away, so the LLM, which sees it, is left out."

    def draw(self, axes: list[Axes]) -> None:
        (ax,) = axes
        sites = list(self.table["site"].unique())
        x = np.arange(len(sites))
        colours = cycle(tk.PALETTE)
        for (subset, of_subset), colour in zip(self.table.groupby("subset", sort=False), colours, strict=False):
            first, *others = (rows for _, rows in of_subset.groupby("pooling", sort=False))
            tk.band(ax, x, first, colour, subset)
            for rows in others:
                ax.plot(
                    x,
                    rows["value"],
                    color=colour,
                    linewidth=0.7,
                    label="with each half of the picture pooled separately",
                )
            limit = of_subset["null"].max()
            ax.axhline(limit, linestyle="--", color=colour, linewidth=0.8, label="limit of shuffled labels")
        ax.axhline(0, color="black", linewidth=0.6)
        mark_parts(ax, sites, most=24)
        ax.set(ylabel="held-out score: 0 chance, 1 perfect", ylim=(-0.6, 1.04))
        tk.legend_below(axes)
