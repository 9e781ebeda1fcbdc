"""Where is a per-pixel property readable? A probe on every visual token, at every site."""

from __future__ import annotations

import operator
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce as fold
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from einops import einsum
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import expit

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.rows import aligned, by_amount
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.plots import mark_parts
from vlmscope.studies.toolkit.sites import PARTS, part_of

MOST_TOKENS = 120_000
METRICS = {"binary": ("ap", "accuracy", "f1"), "multiclass": ("accuracy", "kappa"), "regression": ("mae", "r2")}
NAMES = {"ap": "AP", "accuracy": "accuracy", "f1": "F1", "kappa": "kappa", "mae": "MAE", "r2": "R²"}
_CURVES = {"linear": tk.EFFECT, "MLP": tk.THIRD, "random weights": tk.SECOND}
_KNOTS = 16
_PICTURES_FOR_CONTROLS = 64
_ORDERS = 100


def dense_profile(
    model: vs.Model,
    data: vs.Samples,
    target: str,
    reduce: str | None = None,
    invalid: Any = None,
    *,
    penalty: float | None = None,
    most_tokens: int = MOST_TOKENS,
    store: str | Path | None = None,
    seed: int = 0,
) -> DenseProfile:
    """Fit dense probes, linear and MLP, that read a per-pixel property from single visual tokens at every site.

    This is the method of "What a Vision Transformer Knows About Space". One control is the same architecture with
    random weights, which shows what training added. The other is a probe that is given only each token's place in the
    picture. A readable property need not be one that the model uses.

    Args:
        model: The model to study.
        data: The samples. Their `split`, `twin` and `group` columns are followed.
        target: The column of masks or maps.
        reduce: As in `model.token_labels`.
        invalid: Likewise.
        penalty: The probes' L2 penalty. By default it is chosen on validation data.
        most_tokens: Beyond so many at a site, each picture gives a random share of its tokens.
        store: The folder that activations wait in. By default, a temporary one.
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        The scores and the probes, for `dense_ablation`, `erasure` and `retention`.
    """
    data = model.sample_frames(data)
    parts = probed_sites(model, data)
    labels = {part: model.token_labels(sites[0], data, target, reduce, invalid) for part, sites in parts.items()}
    groups = tk.linked_groups(data)
    split = tk.split_of(data, by_amount(labels["vision"].values), groups, seed, "regression")
    data = data.assign(split=split, group=groups)
    chosen = tokens.some(max(most_tokens // len(data), 1), seed)
    scratch = None if store else tempfile.TemporaryDirectory(prefix="vlmscope-")
    folder = Path(store or scratch.name)  # type: ignore[union-attr]
    graph = vs.Graph(**{part: vs.Read(sites, chosen) for part, sites in parts.items()})

    def recorded(subject: vs.Model) -> dict[str, xr.DataArray]:
        return subject.storing(folder).run(graph, data)

    def probed(reads: dict[str, xr.DataArray], shuffles: int = 0) -> vs.Probes:
        options: Any = {"penalty": penalty, "shuffles": shuffles, "seed": seed}
        fits = (vs.fit_probes(read, labels[part], split, groups, **options) for part, read in reads.items())
        return fold(operator.or_, fits)

    acts = recorded(model)
    probes = probed(acts, shuffles=1)
    tables = {
        "linear": probes.scores,
        "MLP": pd.concat(vs.mlp_scores(read, labels[part], split, groups, seed=seed) for part, read in acts.items()),
        "random weights": probed(recorded(model.randomised(seed))).scores,
    }
    places = probed({part: _places(model, data, read) for part, read in acts.items()}).scores
    firsts = {site: sites[0] for sites in parts.values() for site in sites}
    tables["position"] = pd.concat(places[places["site"] == first].assign(site=site) for site, first in firsts.items())
    scores = pd.concat(tables, names=["probe"]).reset_index("probe").reset_index(drop=True)
    return DenseProfile(model, data, target, acts, labels, probes, scores, seed, scratch)


def probed_sites(model: vs.Model, data: vs.Samples) -> dict[str, list[str]]:
    """Return the residual stream's sites in each part of the model whose tokens have a place in the picture."""
    parts: dict[str, list[str]] = {}
    for site in model.sites():
        if re.fullmatch(r"(vision|llm)\.(\d+|embed)|projector", site):
            parts.setdefault(part_of(site), []).append(site)
    tables = {part: model.token_table(sites[0], data[0]) for part, sites in parts.items()}
    return {part: sites for part, sites in parts.items() if part == "vision" or tables[part]["x0"].notna().any()}


def explore_probes(
    model: vs.Model, data: vs.Samples, probes: vs.Probes, sites: list[str], **also: vs.Read
) -> vs.Explorer:
    """Show what the probes make of each visual token, with a map for each part of the model."""
    parts = {f"probe in the {PARTS[part]}": list(members) for part, members in groupby(sites, part_of)}
    reads = {name: vs.Read(members, tokens.visual, ops.Score(probes)) for name, members in parts.items()}
    return vs.explore(model, data, model.run(vs.Graph(**reads, **also), data), lens=False, title="Token by token")


def _places(model: vs.Model, data: vs.Samples, read: xr.DataArray) -> xr.DataArray:
    """Return each token's size, and bumps on a grid around its centre, which can fit any prior over places."""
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
class DenseProfile(tk.Finding):
    """Where a per-pixel property is readable, from `dense_profile`.

    Attributes:
        data: The samples, with their `split` and `group`.
        acts: For each part of the model, its activations `[sample, site, token, feature]`, which stay on disk.
        labels: For each part, its tokens' labels `[sample, token]`.
        probes: The linear probes.
        scores: Test scores as in `Probes.scores`, for each `probe`: linear, MLP, random weights and position.
    """

    model: vs.Model
    data: vs.Samples
    target: str
    acts: dict[str, xr.DataArray]
    labels: dict[str, xr.DataArray]
    probes: vs.Probes
    scores: pd.DataFrame
    seed: int
    _scratch: Any

    title = "Where the property is readable"

    @property
    def table(self) -> pd.DataFrame:
        return self.scores

    @property
    def metric(self) -> str:
        """The name of the score, which depends on the task."""
        return METRICS[self.probes.task][0]

    def curve(self, probe: str, metric: str | None = None) -> pd.DataFrame:
        """Get one kind of probe's test scores by site.

        Args:
            probe: "linear", "MLP", "random weights" or "position".
            metric: By default average precision for a mask, accuracy for classes, and the mean absolute error for
                amounts.

        Returns:
            `value, low, high` and `null`, for each site.
        """
        is_wanted = (self.scores["probe"] == probe) & (self.scores["metric"] == (metric or self.metric))
        return self.scores[is_wanted].set_index("site")[["value", "low", "high", "null"]]

    def _score(self, probe: str, site: str) -> tk.Estimate:
        return tk.Estimate.of(self.curve(probe).loc[site])

    def best(self, among: list[str] | None = None) -> str:
        """Find the site that gets furthest from chance toward a perfect score, on validation data.

        Raw scores would not do: a larger token holds some boundary more often, which raises chance.

        Args:
            among: The sites to choose from. By default, all.

        Returns:
            Its name.
        """
        table = self.probes.validation.query("metric == @self.metric").set_index("site")
        chance = table["null"].groupby(part_of).transform("mean")
        return ((table["value"] - chance) / ((self.metric != "mae") - chance))[among or self.probes.sites].idxmax()

    def _beats(self, control: str, site: str) -> bool:
        """Say whether the linear probe's interval lies clear of the control's at every site of that part."""
        linear = self._score("linear", site)
        others = self.curve(control).groupby(part_of).get_group(part_of(site))
        return bool(linear.high < others["low"].min() if self.metric == "mae" else linear.low > others["high"].max())

    def _fit(self, acts: xr.DataArray) -> tk.Estimate:
        """Return a new probe's test score on a changed copy of one site's activations, with that site's penalty."""
        probes = self._refitted(acts, self.labels[part_of(acts["site"].item())])
        return tk.Estimate.of(probes.scores.set_index("metric").loc[self.metric])

    def _shuffled_direction(self, site: str, number: int) -> vs.Direction:
        """Fit a probe in the same way, after the training pictures have traded their labels by that seed."""
        acts = self.at(site)
        labels = aligned(self.labels[part_of(site)], acts)
        train = np.flatnonzero(self.data["split"] == "train")
        # Whole maps are traded, since neighbouring tokens are alike and so are their labels.
        orders = np.random.default_rng([self.seed, number]).permuted(np.tile(range(len(train)), (_ORDERS, 1)), axis=1)
        # A trade that agrees with the labels by chance would hand its probe a part of the property.
        centred = np.nan_to_num(labels[train] - np.nanmean(labels[train]))
        agreement = (centred @ centred.T)[np.arange(len(train)), orders].sum(1)
        traded = labels[train[orders[np.abs(agreement).argmin()]]]
        labels[train] = np.where(np.isnan(labels[train]), np.nan, traded)
        return self._refitted(acts, labels).direction(site)

    def _refitted(self, acts: xr.DataArray, labels: Any) -> vs.Probes:
        penalty = self.probes.fits[acts["site"].item()]["penalty"]
        task = "regression" if self.probes.task == "regression" else "classification"
        split = self.data["split"]
        groups = self.data["group"]
        return vs.fit_probes(acts, labels, split, groups, task=task, penalty=penalty, shuffles=0, seed=self.seed)

    def _editable(self, sites: str | Sequence[str] | None = None) -> list[str]:
        """Return those of the `sites` that an intervention can follow, by default all that have a probe after them."""
        if self.probes.task == "multiclass":
            raise ValueError("This follows one direction, and a probe for several classes has several. Use a mask.")
        possible = self.model.sites(self.probes.sites[:-1], used=True)
        others = [site for site in self.model.sites(sites or possible) if site not in possible]
        if others:
            raise ValueError(f"{others[0]} is not a probed site with a probe after it. Choose from {possible}.")
        return [site for site in possible if site in self.model.sites(sites or possible)]

    @property
    def parts(self) -> dict[str, list[str]]:
        """The probed sites, by the part of the model that they are in."""
        return {part: read["site"].values.tolist() for part, read in self.acts.items()}

    def _independent_tests(self) -> np.ndarray:
        """Return one test sample of each group, in a seeded order. Those with one label throughout come last."""
        rows = np.random.default_rng(self.seed).permutation(np.flatnonzero(self.data["split"] == "test"))
        labels = self.labels["vision"][rows]
        rows = rows[np.argsort(~(labels.max("token") > labels.min("token")).values, kind="stable")]
        return rows[np.sort(np.unique(self.data["group"][rows], return_index=True)[1])]

    def _residuals(self, site: str) -> Float[np.ndarray, "token d"]:
        """Return some training tokens' activations, less what their labels explain, for drawing controls."""
        acts = self.acts[part_of(site)].sel(site=site)[self.data["split"] == "train"][:_PICTURES_FOR_CONTROLS]
        labels = aligned(self.labels[part_of(site)].sel(sample=acts["sample"].values), acts)
        hidden = acts.values[~np.isnan(labels)]
        known = np.vander(labels[~np.isnan(labels)], 2)
        return hidden - known @ np.linalg.lstsq(known, hidden)[0]

    def at(self, site: str) -> xr.DataArray:
        """Load one site's activations into memory.

        Args:
            site: One of the probed sites.

        Returns:
            The activations, `[sample, token, feature]`.
        """
        if site not in self.probes.sites:
            raise ValueError(f"No probe was fitted at {site}. There are probes at {', '.join(self.probes.sites)}.")
        return self.acts[part_of(site)].sel(site=site).load()

    @property
    def sentence(self) -> str:
        best = self.best()
        tested = len(set(self.data["group"][self.data["split"] == "test"]))
        linear, mlp, random, position = (self._score(probe, best) for probe in (*_CURVES, "position"))
        text = (
            f"At {best}, the best site on validation data, the linear probe's test {NAMES[self.metric]} is "
            f"{linear:.3f} and the MLP's {mlp.value:.3f}, against {random.value:.3f} with random weights and "
            f"{position.value:.3f} from position alone."
        )
        if tested < FEWEST_GROUPS:
            return f"With {tested} independent test pictures it is too early to tell. {text}"
        unbeaten = [control for control in ("random weights", "position") if not self._beats(control, best)]
        if unbeaten:
            return f"{text} These pictures do not show that the model adds anything to {' or to '.join(unbeaten)}."
        return f"{text} It lies clear of the best that either control does."

    def summary(self) -> dict[str, Any]:
        facts = {"task": self.probes.task, "classes": self.probes.classes, "metric": self.metric}
        return super().summary() | facts | {"reduce": self.labels["vision"].attrs["reduce"], "best_site": self.best()}

    @property
    def panels(self) -> int:
        return 1 if len(self.acts) > 1 else len(METRICS[self.probes.task])

    def draw(self, axes: list[Axes]) -> None:
        x = np.arange(len(self.probes.sites))
        for ax, metric in zip(axes, METRICS[self.probes.task], strict=False):
            for probe, colour in _CURVES.items():
                tk.band(ax, x, self.curve(probe, metric), colour, probe)
            ax.plot(x, self.curve("position", metric)["value"], "--", color=tk.CONTROL, label="position only")
            ax.plot(x, self.curve("linear", metric)["null"], ":", color="black", label="shuffled labels")
            mark_parts(ax, self.probes.sites, most=24 // len(axes))
            ax.set(ylabel=f"test {NAMES[metric]}")
        tk.legend_below(axes)

    def explore(self, count: int = 4) -> vs.Explorer:
        """Show the linear probes' outputs over some test pictures, with a slider for the site.

        Args:
            count: How many pictures.

        Returns:
            The view, as from `vs.explore`.
        """
        return explore_probes(self.model, self.data[self._independent_tests()[:count]], self.probes, self.probes.sites)

    def plot_predictions(self, site: str | None = None, count: int = 4, ax: Any = None) -> Figure:
        """Draw the labels and the linear probe's predictions over some test pictures.

        Args:
            site: Whose probe, by default the best.
            count: How many pictures.
            ax: As many matplotlib axes as there are panels. By default, those of a new figure.

        Returns:
            The figure.
        """
        site = site or self.best()
        rows = self._independent_tests()[:count]
        read = vs.Read(site, tokens.visual, ops.Score(self.probes))
        outputs = self.model.run(vs.Graph(out=read), self.data[rows], progress=False)["out"].assign_coords(sample=rows)
        truth = aligned(self.labels[part_of(site)][rows], outputs)
        classes = np.array(self.probes.classes)
        if self.probes.task == "binary":
            truth = np.interp(truth, classes, [0, 1])
            outputs = outputs.copy(data=expit(outputs.values))
        elif self.probes.task == "multiclass":
            outputs = outputs.sum("feature", skipna=False) * 0 + classes[outputs.values.argmax(-1)]
        maps = {self.target: outputs.copy(data=truth), f"probe at {site}": outputs}
        return tk.overlay_rows(self.data[rows], self.model.token_table(site, self.data[rows]), maps, ax=ax)
