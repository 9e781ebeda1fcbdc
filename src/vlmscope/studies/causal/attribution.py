"""Estimate every component's effect from gradients, and verify the largest by patching."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import roots_sh_legendre

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.graph.components import unit_keyword
from vlmscope.studies.causal.counterfactuals import OWN, Pairs, agreement, beyond, draw_agreement
from vlmscope.studies.causal.ranking import Components, mark, names_of
from vlmscope.studies.causal.regions import cells, draw_cells

_STREAM = r"(vision|llm)\.(\d+|embed|norm)|projector|pixels"


def attribution(
    model: vs.Model,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    answer: Any,
    sites: Any = "llm.*.heads",
    tokens: Any = tokens.all,
    regions: tuple[int, int] | None = None,
    steps: int | None = None,
    verify: int = 20,
    seed: int = 0,
) -> Attribution:
    """Rank blocks, heads, neurons or regions by attribution patching or integrated gradients, and verify the top ones.

    Attribution patching (Syed et al., 2023) estimates what patching a component from the clean run into the
    counterfactual would recover, as `(clean - h) . d answer / d h`, for all of them from one backward pass. That can be
    far off, so the largest are patched for real, with a quarter as many others at random. An effect that the estimate
    misses does not show, unless it is among those drawn.

    Args:
        model: The model to study.
        clean: The samples that have the property.
        counterfactual: For each of them, a sample without it whose tokens line up, such as a twin or
            `vs.scenes.blanked(clean)`.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        sites: Each head of a site with heads is a component, and so is each neuron, and each expert's weight.
            Any other site is one.
        tokens: The tokens at which the components are patched, which are never the later ones of an answer.
        regions: In place of `tokens`, the rows and columns of a grid over the picture, each cell of which counts apart.
            Where all clips have equally many frames, each frame has that grid, so `(1, 1)` ranks whole frames.
        steps: With so many, integrated gradients (Sundararajan et al., 2017) along the dose of the patch. The
            components are patched together, except that each site of the residual stream has a path of its own. Their
            attributions then add up to the effect of patching them all, which `totals` checks.
        verify: How many of the largest are patched.
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        Each component's share of the difference in the answer, and the agreement with patching.

    Example:
        >>> ranking = vs.studies.attribution(model, data[1], data[0], ops.LogitDiff("Yes", "No"), verify=2)
        >>> len(ranking.table)
        270
    """
    pairs = Pairs(model, clean, counterfactual, answer, seed)
    sites = model.sites(sites)
    tokens = tokens & OWN
    groups = cells(model, clean, regions) if regions else {None: tokens}
    totals = []
    if steps is None:
        table = estimated(pairs, sites, groups)
    else:
        nodes, weights = roots_sh_legendre(steps)
        tables = []
        patch = ops.Patch(clean, dose=vs.Sweep("dose", nodes))
        apart = [s for s in sites if re.fullmatch(_STREAM, s)]
        for path in filter(None, [*([site] for site in apart), [site for site in sites if site not in apart]]):
            edit = vs.Edit(path, reduce(operator.or_, groups.values()), patch)
            # A gradient there sees what is left of the difference after the patch.
            tables.append(estimated(pairs, path, groups, edit, weights / (1 - nodes)))
            whole = pairs.share(pairs.effects([[replace(edit, op=ops.Patch(clean))]])).item()
            totals.append({"sites": tuple(path), "attributed": tables[-1]["value"].sum(), "patched": whole})
        table = pd.concat(tables, ignore_index=True)

    rows = to_verify(table["value"], verify, seed)
    cases = []
    whole_patch = ops.Patch(clean)
    for site, name, unit in table.loc[rows, ["site", "tokens", "unit"]].replace({np.nan: None}).to_numpy():
        units = {unit_keyword(site): None if pd.isna(unit) else int(unit)}
        cases.append([vs.Edit(site, groups[name], whole_patch, **units)])
    exact = pd.DataFrame(columns=["value", "low", "high"], dtype=float)
    rounding = 0.0
    if cases:
        exact = pairs.shares(pairs.effects(cases)).set_axis(rows)
        rounding = pairs.rounding(cases)
    method = "Attribution patching" if steps is None else "Integrated gradients"
    table = table.join(exact.rename(columns={"value": "patched"}))
    return Attribution(table, tokens, pairs, method, rounding, min(verify, len(table)), regions, pd.DataFrame(totals))


def to_verify(estimates: pd.Series, count: int, seed: int) -> list[Any]:
    """Return the labels of so many of the largest estimates, and of a quarter as many others at random."""
    order = estimates.abs().sort_values(ascending=False, kind="stable").index
    return [*order[:count], *np.random.default_rng(seed).permutation(order[count:])[: count // 4]]


def about_verification(ranked: pd.DataFrame, verified: int, rounding: float) -> Iterator[str]:
    """Say what patching has made of the largest estimates, which are the table's first rows, and of the others."""
    top = ranked[:verified]
    others = ranked[verified:]["patched"].dropna().abs()
    if verified:
        patched = beyond(top["patched"][:3], rounding)
        shares = ["nothing beyond rounding" if np.isnan(share) else f"{share:+.0%}" for share in patched]
        yield f"Patched for real, they give {', '.join(shares)}."
    fit = agreement(top["patched"], top["value"])
    if fit:
        yield f"Over the top {len(top)}, r = {fit['pearson']:.2f} and the slope is {fit['slope']:.2f}."
    if len(others) and others.max() < rounding:
        yield f"None of {len(others)} drawn at random from the rest exceeds rounding."
    elif len(others):
        yield f"The largest effect among {len(others)} drawn at random from the rest is {others.max():.1%}."


def estimated(
    pairs: Pairs, sites: list[str], groups: Any, edit: vs.Edit | None = None, weights: Any = None
) -> pd.DataFrame:
    """Estimate the effects, as `site, tokens, unit, value`. With an `edit`, they are a weighted sum over its doses."""
    where = vs.Sweep("tokens", list(groups.values()))
    grads = {}
    for kind, of_kind in pd.Series(sites).groupby(lambda n: re.sub(r"\d+", "", sites[n]), sort=False):
        total = ops.Sum("token", "feature") if unit_keyword(kind) == "heads" else ops.Sum("token")
        grads[kind] = vs.Grad(list(of_kind), where, ops.Attribution(pairs.clean) >> total, of="answer")
    results = pairs.model.run(vs.Graph(*filter(None, [edit]), answer=pairs.outcome, **grads), pairs.counterfactual)
    tables = []
    for read in (results[kind].sum("tile") if "tile" in results[kind].dims else results[kind] for kind in grads):
        summed = (read * xr.DataArray(weights, dims="dose")).sum("dose") if edit else read
        shares = pairs.share(summed.transpose("sample", "site", "tokens", ...).values.astype(float))
        rows = product(read["site"].values.tolist(), groups, range(shares.shape[2]) if shares.ndim > 2 else [None])
        tables.append(pd.DataFrame(rows, columns=["site", "tokens", "unit"]).assign(value=shares.ravel()))
    return pd.concat(tables, ignore_index=True).astype({"unit": "Int64"})


@dataclass(frozen=True, repr=False)
class Attribution(Components):
    """Each component's estimated effect, from `attribution`.

    Attributes:
        table: By `site`, `unit` and region (`tokens`): the estimated share as `value`, and for the verified rows the
            `patched` share with its interval.
        verified: How many of the largest were patched.
        rounding: The share that rounding alone can give a patch. An estimate is no difference of two answers, and so is
            reported however small it is.
        totals: For integrated gradients, each path's `attributed` sum beside the share that is `patched` at its end.
    """

    verified: int
    regions: tuple[int, int] | None
    totals: pd.DataFrame

    @property
    def agreement(self) -> dict[str, float]:
        """Between the estimates and patching, over the largest estimates."""
        return agreement(*(self.top(self.verified)[column] for column in ("patched", "value")))

    @property
    def _floor(self) -> float:
        return 0.0

    def statements(self) -> Iterator[str]:
        yield from super().statements()
        yield from about_verification(self.top(None), self.verified, self.rounding)
        if len(self.totals):
            error = (self.totals["attributed"] - self.totals["patched"]).abs().max()
            yield f"The attributions add up to the whole effect to within {error:.1%}; more steps narrow that."

    @property
    def panels(self) -> int:
        return 1 + bool(self.verified)

    def draw(self, axes: list[Axes]) -> None:
        super().draw(axes)
        for ax in axes[1:]:
            top = self.top(self.verified)
            draw_agreement(ax, top["patched"], top["value"])
            mark(ax, top["patched"][:3], top["value"][:3], names_of(top[:3]))

    def plot_regions(self, site: str | None = None, ax: Any = None) -> Figure:
        """Draw the regions' mean attributions over up to 24 clean pictures, or over the first clip's frames.

        Args:
            site: Whose attributions, by default the first site's.
            ax: A matplotlib axes for each picture to draw, or for each frame. By default, those of a new figure.

        Returns:
            The figure.
        """
        site = site or self.table["site"][0]
        rows = self.table[self.table["site"] == site]
        values = rows.groupby("tokens", sort=False)["value"].sum()
        return draw_cells(self.pairs.model, self.pairs.clean, self.regions, values, f"{self.method} at {site}", ax)
