"""Where does the difference between two pictures travel? Restore one part at a time, exactly and by gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.fit.stats import Bootstrap
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.model import Model
from vlmscope.studies.common import linked_groups, part_of, picture_digests
from vlmscope.studies.drawing import overlay
from vlmscope.studies.finding import CONTROL, EFFECT, Finding, canvas, label_sites
from vlmscope.studies.locate.shared import (
    QUESTION,
    numbers,
    outcome_of,
    require_difference,
    require_question,
    share,
    spaced,
)

GROUPS = {"image": tokens.visual, "question": QUESTION, "last token": tokens.last}
_MOST_SITES = 10


def causal_tracing(
    model: Model,
    clean: Samples,
    counterfactual: Samples,
    answer: ops.Op | Read,
    sites: Any = None,
    groups: Mapping[str, tokens.Selector] | None = None,
    regions: tuple[int, int] | None = None,
    seed: int = 0,
) -> CausalTrace:
    """Run each counterfactual with one group of tokens, at one site, taken from its clean partner.

    Recovery is (patched - counterfactual) / (clean - counterfactual) of the `answer`, which reads the last token's
    logits as `ops.LogitDiff` does. The `groups` are by default the image, the question and the last token; with
    `regions`, the cells of a grid of so many rows and columns. Attribution patching estimates the same from one
    gradient: (clean - h) . d answer / d h. With several pairs of one shape, the control patches from another pair's
    counterfactual. Recovery shows where the difference is enough, and not that the model needs it there.
    """
    if len(clean) != len(counterfactual) or (groups and regions):
        raise ValueError("Give one counterfactual for each clean sample, and either groups or regions.")
    outcome, speaks = outcome_of(model, answer), model.can_generate
    groups = dict(groups or (_cells(*regions) if regions else GROUPS if speaks else {"image": tokens.visual}))
    sites = model.sites(sites) if sites else spaced(model.sites("llm.*" if speaks else "vision.*")[:-1], _MOST_SITES)
    if groups.get("question") is QUESTION:
        require_question(clean)
    donors = {"clean": clean} | _unrelated(clean, counterfactual)

    high, low = (numbers(model, Graph(answer=outcome), data) for data in (clean, counterfactual))
    require_difference(high - low, high)
    patch = Edit(Sweep("where", sites), Sweep("tokens", groups), ops.Patch(Sweep("donor", donors)))
    effects = np.moveaxis(numbers(model, Graph(patch, answer=outcome), counterfactual), -1, 0) - low[:, None, None]
    found = dict(zip(["patched", "control"], effects, strict=False))
    if not model.is_remote and not any(site.endswith(("heads", "pattern")) for site in sites):
        pairs = range(len(clean))
        found["attributed"] = np.array(
            [_attributed(model, clean[n], counterfactual[n], sites, groups, outcome) for n in pairs]
        )

    bootstrap, coords = Bootstrap(linked_groups(clean), seed), {"site": sites, "tokens": list(groups)}
    recovery = {
        name: xr.DataArray(np.apply_along_axis(share, 0, values, high - low, bootstrap), dims=("end", *coords))
        for name, values in found.items()
    }
    summary = xr.Dataset(recovery, coords | {"end": ["value", "low", "high"]})
    return CausalTrace(summary, high - low, clean[0], regions)


def _unrelated(clean: Samples, others: Samples) -> dict[str, Samples]:
    """For each pair, another's counterfactual that is no clean picture and not its own; if all pairs have one."""
    theirs, cleans = picture_digests(others), set(picture_digests(clean))
    shapes, rows = list(zip(others.image_sizes(), map(others.texts, range(len(others))), strict=True)), []
    for row in range(len(others)):
        following = np.roll(range(len(others)), -row)
        rows += [n for n in following if shapes[n] == shapes[row] and theirs[n] not in {theirs[row], *cleans}][:1]
    return {"unrelated": others[rows]} if len(rows) == len(others) else {}


def _cells(rows: int, columns: int) -> dict[str, tokens.Selector]:
    return {
        f"row {r}, column {c}": tokens.box(c / columns, r / rows, (c + 1) / columns, (r + 1) / rows)
        for r, c in product(range(rows), range(columns))
    }


def _attributed(
    model: Model, clean: Samples, other: Samples, sites: list[str], groups: dict[str, tokens.Selector], outcome: Read
) -> Float[np.ndarray, "site group"]:
    source, found = model.gradients(sites, outcome, clean), model.gradients(sites, outcome, other)
    effects = np.zeros((len(sites), len(groups)))
    # A donor's tokens are selected by the recipient's masks.
    donor = other.assign(**{name: clean.columns.get(name) for name in ("image", "prompt", "response", "history")})
    for (part, site), (column, selector) in product({part_of(s): s for s in sites}.items(), enumerate(groups.values())):
        theirs, ours = (model.select(site, selector, data) for data in (donor, other))
        for row in (row for row, own in enumerate(sites) if part_of(own) == part):
            (wanted,), (hidden,), (gradient,) = theirs.read(source[sites[row]][0]), *map(ours.read, found[sites[row]])
            effects[row, column] = ((wanted - hidden) * gradient).sum()
    return effects


@dataclass(frozen=True, repr=False)
class CausalTrace(Finding):
    recovery: xr.Dataset
    """`patched`, and where they can be had `control` and `attributed`, each `[end, site, tokens]` with its interval."""
    difference: Float[np.ndarray, " pair"]
    """The clean answer less the counterfactual one."""
    shown: Samples
    regions: tuple[int, int] | None

    title = "Causal tracing"

    @property
    def agreement(self) -> dict[str, float]:
        """Between attribution and patching, over the cells: correlations, and the slope of the one on the other."""
        if "attributed" not in self.recovery or self.recovery["patched"][0].size < 3:
            return {}
        exact, estimated = (self.recovery[name][0].values.ravel() for name in ("patched", "attributed"))
        if not (np.ptp(exact) and np.ptp(estimated)):
            return {}
        fit = stats.linregress(exact, estimated)
        by_rank = stats.spearmanr(exact, estimated).statistic
        return {"pearson": float(fit.rvalue), "spearman": float(by_rank), "slope": float(fit.slope)}

    @property
    def sentence(self) -> str:
        patched = self.recovery["patched"][0].to_pandas()
        best = patched.max().nlargest(3).index
        places = "; ".join(f"{name}, {patched[name].max():.0%} at {patched[name].idxmax()}" for name in best)
        text = (
            f"Over {len(self.difference)} pair{'s' * (len(self.difference) > 1)} whose answers differ by "
            f"{np.abs(self.difference).mean():.2f}, the most is recovered by: {places}."
        )
        if "control" in self.recovery:
            text += (
                f" Patching from an unrelated picture recovers at most {float(self.recovery['control'][0].max()):.0%}."
            )
        else:
            text += " A control takes several pairs of one size and prompt, with different counterfactuals."
        if agreement := self.agreement:
            text += " Attribution agrees with r = {pearson:.2f} (by rank {spearman:.2f}) and slope {slope:.2f}.".format(
                **agreement
            )
        return text

    def summary(self) -> dict[str, Any]:
        labels = {name: self.recovery[name].values for name in ("site", "tokens", *self.recovery)}
        return labels | {"difference": self.difference, "agreement": self.agreement}

    @property
    def panels(self) -> int:
        return len(self.recovery) + bool(self.agreement)

    @property
    def size(self) -> tuple[float, float]:
        return 1.5 + 2.6 * self.panels, max(3, 1.2 + 0.17 * self.recovery.sizes["tokens"])

    def draw(self, axes: list[Axes]) -> None:
        titles = {"patched": "Patching", "control": "From an unrelated picture", "attributed": "Attribution patching"}
        sites, names = self.recovery["site"].values.tolist(), self.recovery["tokens"].values
        for ax, (name, values) in zip(axes, self.recovery.items(), strict=False):
            shown = ax.imshow(values[0].T, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
            label_sites(ax, sites, most=10)
            ax.set_yticks(range(len(names)), names if ax is axes[0] else [])
            ax.set_title(titles[str(name)])
        axes[0].figure.colorbar(shown, ax=axes[: len(self.recovery)], label="share recovered", pad=0.02)
        if self.agreement:
            axes[-1].axline((0, 0), slope=1, color=CONTROL, linewidth=0.8)
            axes[-1].plot(*(self.recovery[n][0].values.ravel() for n in ("patched", "attributed")), "o", color=EFFECT)
            axes[-1].set(title=f"r = {self.agreement['pearson']:.2f}", xlabel="patching", ylabel="attribution")

    def plot_regions(self, site: str | None = None, ax: Any = None) -> Figure:
        """The recovery at one site, by default the first, over the first clean picture."""
        if self.regions is None:
            raise ValueError("This trace is of token groups. For a picture, pass regions=(rows, columns).")
        values = self.recovery["patched"][0].sel(site=site or self.recovery["site"][0].item())
        (width, height), (rows, columns) = self.shown.image_sizes()[0][0], self.regions
        r, c = np.divmod(np.arange(rows * columns), columns)
        boxes = {"x0": c * width / columns, "x1": (c + 1) * width / columns, "y0": r * height / rows}
        cells = pd.DataFrame(boxes | {"y1": (r + 1) * height / rows, "sample": 0, "image": 0})
        with canvas(ax, (1, 1), (5, 4)) as (ax,):
            overlay(self.shown.pictures(0)[0], cells, values.values, ax=ax, cmap="RdBu", vmin=-1, vmax=1)
            ax.set_title(f"Share recovered at {values['site'].item()}")
        return ax.figure
