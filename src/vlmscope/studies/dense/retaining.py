"""Do later blocks keep a change or overwrite it? Patch at every site, and read every later one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int
from matplotlib.axes import Axes

from vlmscope import ops, tokens
from vlmscope.fit.stats import Bootstrap, Estimate
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.studies.common import part_of
from vlmscope.studies.dense.outcome import TOKENS_READ, Output, editable_sites, independent_tests, sites_by_part
from vlmscope.studies.dense.profile import DenseProfile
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
from vlmscope.studies.patching import NothingToPatchError, visual_shapes

Change = Float[np.ndarray, "pair token"]


def retention(
    profile: DenseProfile, sites: list[str] | str | None = None, pairs: int = 8, answer: ops.Op | None = None
) -> Retention:
    """Give each visual token of a test picture another's component along the probe, h + ((donor - h) . u) u.

    Retention at a later site is mean|patched - base| / mean|donor - base| over tokens, as that site's probe reads
    them. It falls even if no block touches the change, because the probes point different ways. So the null is passive
    carry: the later probe applied to the change as it was made. The comparison is to patch the whole activation.
    """
    sites, model, probes = editable_sites(profile, sites), profile.model, profile.probes
    recipients, donors = (profile.data[rows] for rows in _pairs(profile)[:pairs].T)
    # Every site is read along all its part's probes, which gives each null and each share with no further run.
    parts, output, chosen = sites_by_part(profile), Output(profile, answer), tokens.some(TOKENS_READ, profile.seed)
    weights = {part: torch.stack([probes.affine(site)[0] for site in own]) for part, own in parts.items()}
    reads = Graph(
        **{part: Read(own, chosen, ops.Dot(weights[part])) for part, own in parts.items()}, output=output.read
    )
    base, target = model.run(reads, recipients), model.run(reads, donors)

    # With deepstack, the projector is not all of the image, and cannot be swapped whole.
    sites = [site for site in sites if site != "projector" or "deepstack.0" not in model.sites()]
    kinds = Sweep("patch", {"direction": ops.Patch(donors, probes), "whole": ops.Patch(donors)})
    patched = model.run(Graph(Edit(Sweep("source", sites), tokens.visual, kinds)) + reads, recipients)

    bootstrap, found = Bootstrap(np.arange(len(recipients)), profile.seed), []
    full = {name: _numbers(target[name]) - _numbers(base[name]) for name in parts}
    to_donor = output.vectors(target["output"].values - base["output"].values, 1)
    for source in sites:
        for kind in kinds.labels:
            own = {name: read.sel(source=source, patch=kind) for name, read in patched.items()}
            change = {name: _numbers(own[name]) - _numbers(base[name]) for name in parts}
            start = parts[part_of(source)].index(source)
            for site in probes.sites[probes.sites.index(source) :]:
                part, n = part_of(site), parts[part_of(site)].index(site)
                moved, whole = change[part][:, n, :, n], full[part][:, n, :, n]
                measures = _measures(moved, whole)
                if part == part_of(source):
                    measures |= _nulls(moved, whole, change[part][:, start], change[part][:, n], start, n)
                found += [(kind, source, site, name, *_ratio(*pair, bootstrap)) for name, pair in measures.items()]
            moved = output.vectors(own["output"].values - base["output"].values, 1)
            found += [
                (kind, source, "output", name, *_ratio(*pair, bootstrap))
                for name, pair in _measures(moved, to_donor).items()
            ]
    table = pd.DataFrame(found, columns=["patch", "source", "site", "measure", "value", "low", "high"])
    return Retention(table, profile.best(sites), len(recipients))


def _numbers(read: xr.DataArray) -> Float[np.ndarray, "pair site token probe"]:
    """Padding counts as no change."""
    return np.nan_to_num(read.values.astype(float))


def _measures(moved: Change, whole: Change) -> dict[str, tuple[Change, Change]]:
    """The numerator and the denominator of each."""
    return {"observed": (abs(moved), abs(whole)), "signed": (moved * whole, whole**2)}


def _nulls(
    moved: Change,
    whole: Change,
    made: Float[np.ndarray, "pair token probe"],
    left: Float[np.ndarray, "pair token probe"],
    source: int,
    site: int,
) -> dict[str, tuple[Change, Change]]:
    """What needs one residual stream: the change as it was `made`, and as it is `left` at the later site."""
    carried, then, now = made[..., site], made[..., source], left[..., source]
    return {
        "passive": (abs(carried), abs(whole)),
        "excess": (abs(moved) - abs(carried), abs(whole)),
        "along": (now * then, then**2),
    }


def _ratio(top: Change, bottom: Change, bootstrap: Bootstrap) -> Estimate:
    return bootstrap.estimate(lambda weights: (weights @ top.sum(1)) / (weights @ bottom.sum(1)))


def _pairs(profile: DenseProfile) -> Int[np.ndarray, "pair 2"]:
    """Of test pictures whose tokens lie alike and that have the same prompt, each used once."""
    rows = independent_tests(profile)
    shapes = [visual_shapes(profile.model, profile.data[rows], own[0]) for own in sites_by_part(profile).values()]
    alike: dict[Any, list[int]] = {}
    for row, *shape in zip(rows, *shapes, strict=True):
        alike.setdefault((profile.data.text("prompt", row), *shape), []).append(row)
    if not (pairs := [pair for own in alike.values() for pair in zip(own[::2], own[1::2], strict=False)]):
        raise NothingToPatchError("No two test pictures are tiled alike under one prompt, so no tokens can be swapped.")
    return np.array(pairs)


@dataclass(frozen=True, repr=False)
class Retention(Finding):
    table: pd.DataFrame
    """`patch, source, site, measure, value, low, high`. The last site is the model's `output`. The measures are:

    observed   mean|patched - base| / mean|donor - base|
    passive    the same, had the change been carried untouched; only within one tower
    excess     observed less passive
    signed     the slope of patched - base on donor - base
    along      the share of the change that is left along the patched direction itself; only within one tower
    """
    source: str
    """The patched site with the best validation score, which the decay curves are about."""
    pairs: int

    title = "Patching the direction, and what later blocks keep"
    grid = (2, 3)

    def matrix(self, measure: str = "observed", patch: str = "direction", column: str = "value") -> pd.DataFrame:
        """A row for each patched site and a column for each site that is read."""
        own = self.table.query("patch == @patch and measure == @measure").pivot(
            index="source", columns="site", values=column
        )
        return own.reindex(index=self.table["source"].unique(), columns=self.table["site"].unique())

    def half_lives(self, measure: str = "along", patch: str = "direction") -> pd.DataFrame:
        """For each patched site, the blocks until the measure and its interval's ends fall to a half, or infinity."""
        columns = {}
        for column in ("value", "low", "high"):
            curves = self.matrix(measure, patch, column).drop(columns="output")
            columns[column] = [_half_life(curves.loc[source], part_of(source)) for source in curves.index]
        return pd.DataFrame(columns, index=curves.index)

    @property
    def sentence(self) -> str:
        later = self.table.query("patch == 'direction' and source != site")
        excess = later.query("measure == 'excess'")
        within = later.merge(excess[["source", "site"]]).groupby("measure")["value"].mean()
        life = self.half_lives()["value"][self.source]
        fate = "never falls to a half in its tower" if np.isinf(life) else f"is halved after {life:.1f} blocks"
        own, whole = (self.matrix("signed", patch)["output"][self.source] for patch in ("direction", "whole"))
        said = (
            f"Along its own direction, a change made at {self.source} {fate}. It takes the output {own:.1%} of the way "
            f"to the donor's, and the whole activation takes it {whole:.0%}."
        )
        if excess.empty:
            return said
        judged = (
            f"{self.pairs} pairs of pictures are too few to judge the difference"
            if self.pairs < FEWEST_GROUPS
            else f"retention lies below that null in {(excess['high'] < -1e-4).sum()} of them and above it in "
            f"{(excess['low'] > 1e-4).sum()}, each on its own. Only the first shows overwriting"
        )
        return (
            f"Over {len(excess)} pairs of sites, retention averages {within['observed']:.2f}, where carrying the "
            f"change untouched would give {within['passive']:.2f}; {judged}. {said}"
        )

    def summary(self) -> dict[str, Any]:
        lives = {measure: self.half_lives(measure).to_dict("index") for measure in ("observed", "passive", "along")}
        return vars(self) | {"table": self.table.to_dict("records"), "half_lives": lives}

    def draw(self, axes: list[Axes]) -> None:
        titles = {"observed": "Retention", "passive": "Passive carry (null)", "excess": "Retention less its null"}
        for ax, (measure, title) in zip(axes, titles.items(), strict=False):
            matrix = self.matrix(measure).drop(columns="output")
            most = np.nan_to_num(matrix.abs().max(axis=None), nan=1.0)
            scale: Any = (
                {"cmap": "RdBu", "vmin": -most, "vmax": most} if measure == "excess" else {"vmin": 0, "vmax": 1}
            )
            image = ax.imshow(matrix, aspect="auto", interpolation="nearest", **scale)
            # The lower left of a triangular matrix is empty.
            ax.figure.colorbar(image, cax=ax.inset_axes((0.04, 0.05, 0.04, 0.45))).ax.tick_params(labelsize=7)
            label_sites(ax, list(matrix.columns), 7, "read at")
            label_sites(ax, list(matrix.index), 7, "patched at", axis="y")
            ax.set_title(title)

        self._decay(axes[3], {"passive": (CONTROL, "passive carry"), "observed": (EFFECT, "direction")}, "direction")
        self._decay(axes[3], {"observed": (SECOND, "whole activation")}, "whole")
        self._decay(
            axes[4], {"along": (THIRD, "left along the direction"), "signed": (EFFECT, "direction")}, "direction"
        )
        axes[3].set(title=f"A patch at {self.source}", ylabel="retention")
        axes[4].set(title="With its sign", ylabel="signed retention")
        sources = list(self.table["source"].unique())
        for patch, rows in self.table.query("site == 'output' and measure == 'signed'").groupby("patch"):
            colour, label = (SECOND, "whole activation") if patch == "whole" else (EFFECT, "direction")
            band(axes[5], range(len(sources)), rows[["value", "low", "high"]], colour, label)
        label_sites(axes[5], sources, 7, "patched at")
        axes[5].set(title="The model's output", ylabel="share of the way to the donor's")
        for ax in axes[3:]:
            ax.axhline(0, color="black", linewidth=0.6)
        legend_below(axes)

    def _decay(self, ax: Axes, curves: dict[str, tuple[str, str]], patch: str) -> None:
        own = self.table.query("patch == @patch and source == @self.source and site != 'output'")
        sites = list(own["site"].unique())
        for measure, (colour, label) in curves.items():
            rows = own[own["measure"] == measure]
            band(ax, rows["site"].map(sites.index), rows[["value", "low", "high"]], colour, label)
        label_sites(ax, sites, 7, "read at")


def _half_life(curve: pd.Series, part: str) -> float:
    """Within one part of the model, interpolated between the two sites on either side of a half."""
    curve = curve[curve.index.map(part_of) == part].dropna()
    if not len(below := np.flatnonzero(curve.to_numpy() <= 0.5)):
        return np.inf
    after = below[0]
    return float(after - (0.5 - curve.iloc[after]) / (curve.iloc[after - 1] - curve.iloc[after])) if after else 0.0
