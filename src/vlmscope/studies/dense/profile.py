"""Where is a per-pixel property readable? A probe on every visual token, at every site."""

from __future__ import annotations

import operator
import re
import tempfile
from dataclasses import dataclass
from functools import reduce as fold
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from einops import einsum
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.fit import Probes, fit_probes, mlp_scores
from vlmscope.fit.rows import aligned, by_amount
from vlmscope.fit.stats import Estimate
from vlmscope.graph import Graph, Read
from vlmscope.model import Model
from vlmscope.studies.common import linked_groups, part_of, split_of
from vlmscope.studies.drawing import overlay_rows
from vlmscope.studies.finding import (
    CONTROL,
    EFFECT,
    FEWEST_GROUPS,
    SECOND,
    THIRD,
    Finding,
    band,
    legend_below,
    mark_parts,
)

MOST_TOKENS = 120_000
METRICS = {"binary": ("ap", "accuracy", "f1"), "multiclass": ("accuracy", "kappa"), "regression": ("mae", "r2")}
NAMES = {"ap": "AP", "accuracy": "accuracy", "f1": "F1", "kappa": "kappa", "mae": "MAE", "r2": "R²"}
_CURVES = {"linear": EFFECT, "MLP": THIRD, "random weights": SECOND}
_KNOTS = 16


def dense_profile(
    model: Model,
    data: Samples,
    target: str,
    reduce: str | None = None,
    invalid: Any = None,
    *,
    penalty: float | None = None,
    most_tokens: int = MOST_TOKENS,
    store: str | Path | None = None,
    seed: int = 0,
) -> DenseProfile:
    """Fit linear and MLP probes to the maps in the column `target`, which become labels as in `model.token_labels`.

    One control is the same architecture with random weights, which shows what training added. The other is a probe
    that is given only each token's place in the picture. A `split` column is followed, and a `twin` or `group` column
    is kept on one side of the split. Beyond `most_tokens` at a site, each picture gives a random share of its tokens.
    Activations go to the folder `store`, or to a temporary one.
    """
    parts = probed_sites(model, data)
    labels = {part: model.token_labels(sites[0], data, target, reduce, invalid) for part, sites in parts.items()}
    groups = linked_groups(data)
    split = split_of(data, by_amount(labels["vision"].values), groups, seed, "regression")
    data, chosen = data.assign(split=split, group=groups), tokens.some(max(most_tokens // len(data), 1), seed)
    scratch = None if store else tempfile.TemporaryDirectory(prefix="vlmscope-")
    folder = Path(store or scratch.name)  # type: ignore[union-attr]

    def recorded(subject: Model) -> dict[str, xr.DataArray]:
        return subject.storing(folder).run(Graph(**{part: Read(sites, chosen) for part, sites in parts.items()}), data)

    def probed(reads: dict[str, xr.DataArray], shuffles: int = 0) -> Probes:
        options: Any = {"penalty": penalty, "shuffles": shuffles, "seed": seed}
        fits = (fit_probes(read, labels[part], split, groups, **options) for part, read in reads.items())
        return fold(operator.or_, fits)

    acts = recorded(model)
    probes = probed(acts, shuffles=1)
    tables = {
        "linear": probes.scores,
        "MLP": pd.concat(mlp_scores(read, labels[part], split, groups, seed=seed) for part, read in acts.items()),
        "random weights": probed(recorded(model.randomised(seed))).scores,
    }
    places = probed({part: _places(model, data, read) for part, read in acts.items()}).scores
    tables["position"] = pd.concat(
        places[places["site"] == sites[0]].assign(site=site) for sites in parts.values() for site in sites
    )
    scores = pd.concat(tables, names=["probe"]).reset_index("probe").reset_index(drop=True)
    return DenseProfile(model, data, target, acts, labels, probes, scores, seed, scratch)


def probed_sites(model: Model, data: Samples) -> dict[str, list[str]]:
    """The residual stream of each part of the model in which tokens have a place in the picture."""
    parts: dict[str, list[str]] = {}
    for site in model.sites():
        if re.fullmatch(r"(vision|llm)\.(\d+|embed)|projector", site):
            parts.setdefault(part_of(site), []).append(site)
    tables = {part: model.token_table(sites[0], data[0]) for part, sites in parts.items()}
    return {part: sites for part, sites in parts.items() if part == "vision" or tables[part]["x0"].notna().any()}


def _places(model: Model, data: Samples, read: xr.DataArray) -> xr.DataArray:
    """Each token's size, and bumps on a grid around its centre, so that any prior over places can be fitted."""
    site = str(read["site"].values[0])
    table = model.token_table(site, data).query("kind == 'visual'")
    sizes = data.image_sizes()
    extent = np.array([sizes[row][image] for row, image in zip(table["sample"], table["image"], strict=True)])
    low, high = table[["x0", "y0"]].to_numpy() / extent, table[["x1", "y1"]].to_numpy() / extent

    boxes = np.zeros((len(data), table["position"].max() + 2, 4), np.float32)
    boxes[table["sample"], table["position"]] = np.hstack([(low + high) / 2, high - low])
    boxes = np.take_along_axis(boxes, read["position"].values[..., None], 1)
    x, y = (_bumps(boxes[..., axis]) for axis in (0, 1))
    grid = einsum(x, y, "sample token x, sample token y -> sample token x y").reshape(*boxes.shape[:2], -1)
    coords = {"sample": read["sample"], "position": read["position"].variable, "site": site}
    return xr.DataArray(np.dstack([grid, boxes[..., 2:]]), dims=("sample", "token", "feature"), coords=coords)


def _bumps(centres: Float[np.ndarray, "sample token"]) -> Float[np.ndarray, "sample token knot"]:
    return np.maximum(1 - np.abs(centres.clip(0, 1)[..., None] * (_KNOTS - 1) - np.arange(_KNOTS, dtype=np.float32)), 0)


@dataclass(frozen=True, repr=False)
class DenseProfile(Finding):
    model: Model
    data: Samples
    """With its `split` and `group`."""
    target: str
    acts: dict[str, xr.DataArray]
    labels: dict[str, xr.DataArray]
    """Both for each part of the model: vision, projector and llm."""
    probes: Probes
    scores: pd.DataFrame
    """Test scores as in `Probes.scores`, for each `probe`: linear, MLP, random weights and position."""
    seed: int
    _scratch: Any
    """A temporary folder, and `acts` with it, lasts as long as this does."""

    title = "Where the property is readable"

    @property
    def metric(self) -> str:
        return METRICS[self.probes.task][0]

    def curve(self, probe: str, metric: str | None = None) -> pd.DataFrame:
        """`value, low, high` and `null` by site."""
        own = (self.scores["probe"] == probe) & (self.scores["metric"] == (metric or self.metric))
        return self.scores[own].set_index("site")[["value", "low", "high", "null"]]

    def score(self, probe: str, site: str) -> Estimate:
        return Estimate(*self.curve(probe).loc[site, ["value", "low", "high"]])

    def best(self, among: list[str] | None = None) -> str:
        """The site that gets furthest from chance toward a perfect score, on validation data.

        Raw scores would not do: a larger token holds some boundary more often, which raises chance.
        """
        table = self.probes.validation.query("metric == @self.metric").set_index("site")
        chance = table["null"].groupby(part_of).transform("mean")
        return ((table["value"] - chance) / ((self.metric != "mae") - chance))[among or self.probes.sites].idxmax()

    def beats(self, control: str, site: str) -> bool:
        """Whether the linear probe's interval lies clear of the control's at every site of that part."""
        own, others = self.score("linear", site), self.curve(control).groupby(part_of).get_group(part_of(site))
        return bool(own.high < others["low"].min() if self.metric == "mae" else own.low > others["high"].max())

    def fit(self, acts: xr.DataArray) -> Estimate:
        """The test score of a new probe on a changed copy of one site's activations, with that site's penalty."""
        site = acts["site"].item()
        options = {"penalty": self.probes.fits[site]["penalty"], "shuffles": 0, "seed": self.seed}
        scores = fit_probes(acts, self.labels[part_of(site)], self.data["split"], self.data["group"], **options).scores
        return Estimate(*scores.set_index("metric").loc[self.metric, ["value", "low", "high"]])

    def at(self, site: str) -> xr.DataArray:
        """One site's activations, in memory."""
        if site not in self.probes.sites:
            raise ValueError(f"No probe was fitted at {site}. There are probes at {', '.join(self.probes.sites)}.")
        return self.acts[part_of(site)].sel(site=site).load()

    @property
    def sentence(self) -> str:
        best, tested = self.best(), len(set(self.data["group"][self.data["split"] == "test"]))
        linear, mlp, random, position = (self.score(probe, best) for probe in (*_CURVES, "position"))
        said = (
            f"At {best}, the best site on validation data, the linear probe's test {NAMES[self.metric]} is "
            f"{linear:.3f} and the MLP's {mlp.value:.3f}, against {random.value:.3f} with random weights and "
            f"{position.value:.3f} from position alone."
        )
        if tested < FEWEST_GROUPS:
            return f"With {tested} independent test pictures it is too early to tell. {said}"
        unbeaten = [control for control in ("random weights", "position") if not self.beats(control, best)]
        if unbeaten:
            return f"{said} These pictures do not show that the model adds anything to {' or to '.join(unbeaten)}."
        return f"{said} It lies clear of the best that either control does."

    def summary(self) -> dict[str, Any]:
        labels = {
            "task": self.probes.task,
            "classes": self.probes.classes,
            "reduce": self.labels["vision"].attrs["reduce"],
        }
        tables = {"test": self.scores.to_dict("records"), "validation": self.probes.validation.to_dict("records")}
        return labels | {"metric": self.metric, "best_site": self.best()} | tables

    @property
    def panels(self) -> int:
        return 1 if len(self.acts) > 1 else len(METRICS[self.probes.task])

    def draw(self, axes: list[Axes]) -> None:
        x = np.arange(len(self.probes.sites))
        for ax, metric in zip(axes, METRICS[self.probes.task], strict=False):
            for probe, colour in _CURVES.items():
                band(ax, x, self.curve(probe, metric).iloc[:, :3], colour, probe)
            ax.plot(x, self.curve("position", metric)["value"], "--", color=CONTROL, label="position only")
            ax.plot(x, self.curve("linear", metric)["null"], ":", color="black", label="shuffled labels")
            mark_parts(ax, self.probes.sites, most=24 // len(axes))
            ax.set(ylabel=f"test {NAMES[metric]}")
        legend_below(axes)

    def plot_predictions(self, site: str | None = None, count: int = 4, ax: Any = None) -> Figure:
        """The labels and the linear probe's predictions, over the first test pictures."""
        site, rows = site or self.best(), np.flatnonzero(self.data["split"] == "test")
        rows = rows[np.sort(np.unique(self.data["group"][rows], return_index=True)[1])][:count]
        read = Read(site, tokens.visual, ops.Score(self.probes))
        said = self.model.run(Graph(said=read), self.data[rows], progress=False)["said"].assign_coords(sample=rows)
        truth, classes = aligned(self.labels[part_of(site)][rows], said), np.array(self.probes.classes)
        if self.probes.task == "binary":
            truth, said = np.interp(truth, classes, [0, 1]), said.copy(data=torch.tensor(said.values).sigmoid())
        elif self.probes.task == "multiclass":
            said = said.sum("feature", skipna=False) * 0 + classes[said.values.argmax(-1)]
        maps = {self.target: said.copy(data=truth), f"probe at {site}": said}
        return overlay_rows(self.data[rows], self.model.token_table(site, self.data[rows]), maps, ax=ax)
