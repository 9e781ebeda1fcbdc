"""Find a concept's direction at every layer from contrasting inputs; then read it in a response, or steer by it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.stats import wilson
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.steering import STEERED, steering_op
from vlmscope.studies.representations.instructions import instructed, instructions_for, joined
from vlmscope.studies.representations.scan import Scan
from vlmscope.studies.toolkit.plots import mark_parts

_CONTROLS = 100


def reading_vectors(
    model: vs.Model,
    data: vs.Samples,
    contrast: Any,
    sites: str | Sequence[str] | None = None,
    method: str = "pca",
    seed: int = 0,
) -> ReadingVectors:
    """Representation engineering (Zou et al., 2023): fit a reading vector at each site, and test it on other pairs.

    Every token of a `response` is a pair: in a causal model, one pass gives the activations at every truncation. With
    no response the last token is read, and in the vision tower the mean visual token.

    At the site that validates best, the test pairs must be in the right order more often than not, and further apart
    than along random directions from the covariance within the two sides. That shows that the model tells the two
    inputs apart, not that it has the concept that they are named for.

    Args:
        model: The model to study.
        data: The samples. Their `split`, `twin` and `group` columns are followed.
        contrast: A name in `INSTRUCTIONS`; or two instructions that go before each prompt, the positive one first; or
            the negatives themselves as `Samples`, paired with `data` by row.
        sites: By default every block of the LLM, or of an encoder.
        method: "pca" or "mean", as in `vs.reading_vector`.
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        The vectors and their scores, which can scan a response or steer one.
    """
    data = model.sample_frames(data)
    instructions = None if isinstance(contrast, vs.Samples) else instructions_for(contrast)
    positive, negative = (instructed(data, text) for text in instructions) if instructions else (data, contrast)
    if len(negative) != len(data):
        raise ValueError(f"The negatives pair with the data by row, and there are {len(negative)} for {len(data)}.")
    sites = model.sites(sites or ("llm.*" if model.can_generate else "vision.*"))
    both = joined(positive, negative)
    count = len(data)
    groups = tk.linked_groups(data)
    split = tk.split_of(data, np.arange(count, dtype=float), groups, seed, "regression")

    acts = model.run(vs.Graph(acts=_read(sites, both)), both)["acts"]
    acts = acts if "token" in acts.dims else acts.expand_dims("token", 2)
    train = np.flatnonzero(split == "train")
    directions = {}
    controls = {}
    rows = []
    for site in sites:
        read = acts.sel(site=site).dropna("feature", how="all")
        sides = read.values.reshape(2, count, *read.shape[1:])
        if np.nanmax(abs(sides[0] - sides[1])) < 1e-5 * np.nanmax(abs(sides)):
            continue  # The difference has not reached this site, and its rounding would give a direction.
        directions[site] = vs.reading_vector(read[train], read[count + train], method, split=False)
        seen = (sides[:, train] - np.nanmean(sides[:, train], (1, 2), keepdims=True)).reshape(-1, read.shape[-1])
        controls[site] = tk.control_directions(np.nan_to_num(seen), _CONTROLS, seed)
        along = sides @ torch.cat([directions[site].vector[None], controls[site]]).numpy().T
        rows.append(scored(along[0], along[1], split, groups, seed))
    if not directions:
        raise ValueError(f"The two sides have the same activations at {', '.join(sites)}, so nothing tells them apart.")
    name = contrast if isinstance(contrast, str) else "the concept"
    tested = len(set(groups[split == "test"]))
    scores = pd.DataFrame(rows, pd.Index(list(directions), name="site"))
    return ReadingVectors(scores["p"][_best(scores)], model, name, instructions, directions, controls, scores, tested)


def _best(scores: pd.DataFrame) -> str:
    return scores.assign(width=scores["gap"] / scores["spread"]).sort_values(["validation", "width"]).index[-1]


def _read(sites: list[str], data: vs.Samples) -> vs.Read:
    in_llm = {site.startswith("llm") for site in sites}
    if len(in_llm) > 1:
        raise ValueError("The LLM's sites and the vision tower's have different tokens. Fit each on its own.")
    if not in_llm.pop():
        return vs.Read(sites, tokens.visual, ops.Mean())
    return vs.Read(sites, tokens.response if "response" in data else tokens.last)


def scored(
    positive: np.ndarray, negative: np.ndarray, split: np.ndarray, groups: np.ndarray, seed: int
) -> dict[str, float]:
    """Score projections `[sample, token, direction]`, of which the first direction is the reading vector."""
    if np.any(np.isnan(positive) != np.isnan(negative)):
        raise ValueError("The two sides of a pair must have the same response, or responses of one length.")
    owner = np.nonzero(~np.isnan(positive[..., 0]))[0]
    present = ~np.isnan(positive[..., 0])
    above = positive[present]
    below = negative[present]
    part = split[owner]
    lead = above - below
    train = part == "train"
    test = part == "test"
    signs = np.sign(np.median(lead[train], 0))
    right = lead * np.r_[1, signs[1:]] > 0

    bootstrap = tk.Bootstrap(groups[owner][test], seed)
    value, low, high = bootstrap.mean(right[test, 0])
    lowest, highest = wilson(value, bootstrap.groups)
    nulls = right[test, 1:].mean(0)
    seen = np.concatenate([above[train, 0], below[train, 0]])
    apart = np.median(lead[test], 0) * np.r_[1, signs[1:]]
    p = max(np.mean(apart >= apart[0]), tk.sign_test(np.sign(lead[test, 0]), groups[owner][test], seed))
    low, high = np.minimum(lowest, low).clip(0), np.maximum(highest, high).clip(max=1)
    row = {"value": value, "low": low, "high": high, "p": p}
    row |= {"null": nulls.mean(), "null_low": np.quantile(nulls, 0.025), "null_high": np.quantile(nulls, 0.975)}
    row |= {"validation": right[part == "val", 0].mean(), "gap": abs(np.median(lead[train, 0]))}
    return row | {"center": seen.mean(), "spread": seen.std()}


@dataclass(frozen=True, repr=False)
class ReadingVectors(tk.Test):
    """A concept's reading vector at each site, from `reading_vectors`.

    Attributes:
        directions: Of length 1, by site.
        scores: By site: the share of test pairs in the right order (`value, low, high`), that of random directions
            (`null`, and the range of 95% of them), and that on `validation` pairs. On the training pairs, the median
            `gap` between the two sides along the direction, and their `center` and `spread`.
    """

    model: vs.Model
    concept: str
    instructions: tuple[str, str] | None
    directions: dict[str, vs.Direction]
    controls: dict[str, torch.Tensor]
    scores: pd.DataFrame
    test_groups: int

    title = "Reading vectors"

    @property
    def table(self) -> pd.DataFrame:
        return self.scores

    def best(self) -> str:
        """Find the site with the best validation accuracy; of equals, the one whose gap is widest for its spread.

        Returns:
            Its name.
        """
        return _best(self.scores)

    def scan(self, data: vs.Samples, **generate_kwargs: Any) -> Scan:
        """Score each token of a response at every site, which is a scan by linear artificial tomography (LAT).

        Args:
            data: The samples. With no `response`, the model writes one, which is tokenised again.
            **generate_kwargs: For that response.

        Returns:
            The scores, as coloured text and as a figure.
        """
        sites = list(self.directions)
        if not sites[0].startswith("llm"):
            raise ValueError("A response has activations only in the LLM, and these vectors are from before it.")
        if "response" not in data:
            texts = self.model.generate(vs.Graph(), data, **generate_kwargs)["text"].values
            silent = np.flatnonzero(texts == "")
            if len(silent):
                raise ValueError(f"The model says nothing for sample {silent[0]}. Supply a response.")
            data = data.assign(response=texts)
        reads = {site: vs.Read(site, tokens.response, ops.Dot(u)) for site, u in self.directions.items()}
        results = self.model.run(vs.Graph(**reads), data)
        along = xr.concat([results[site] for site in sites], "site").transpose("sample", "site", "token")
        scale = self.scores[["center", "spread"]].to_xarray()
        scores = along.copy(data=((along.variable - scale["center"].variable) / scale["spread"].variable).values)

        titles = [data.text("prompt", row) for row in range(len(data))]
        return Scan(self.concept, scores.assign_coords(word=along["token_text"]), titles, self.best())

    def scan_both(self, sample: vs.Samples, **generate_kwargs: Any) -> Scan:
        """Scan one sample under the positive instruction and under the negative, side by side.

        Args:
            sample: One row.
            **generate_kwargs: As in `scan`.

        Returns:
            A scan of the two.
        """
        if self.instructions is None or len(sample) != 1:
            raise ValueError("scan_both takes one sample, and vectors that came from instructions. Use scan.")
        return self.scan(joined(*(instructed(sample, text) for text in self.instructions)), **generate_kwargs)

    def control(
        self,
        strength: Any,
        sites: str | Sequence[str] | None = None,
        *,
        remove: bool = False,
        random: int | None = None,
    ) -> vs.Graph:
        """Make the edits of representation control, which add the vectors at every step of `model.generate`.

        Args:
            strength: A number or a `Sweep`, in units of each site's `gap`. The effects of several sites add up.
            sites: By default, all that have a vector.
            remove: Whether to project the direction out instead, toward the middle between the two sides. `strength` is
                then the dose.
            random: A seed. With one, each direction is replaced by a random one, as a control for adding.

        Returns:
            A graph with an edit for each site.
        """
        edits = []
        for site in self.model.sites(sites) if sites else self.directions:
            if site not in self.directions:
                raise ValueError(f"No vector was fitted at {site}. There are vectors at {', '.join(self.directions)}.")
            u: Any = self.directions[site]
            center, gap = self.scores.loc[site, ["center", "gap"]]
            if random is not None:
                if remove:
                    raise ValueError("Removing a random direction is a far smaller change, so it is no control.")
                u = self.controls[site][random % _CONTROLS]
            op = ops.ProjectOut(u, strength, u.vector * center) if remove else steering_op(u * float(gap), strength)
            edits.append(vs.Edit(site, STEERED["last" if site.startswith("llm") else "visual"], op))
        return vs.Graph(*edits)

    @property
    def sentence(self) -> str:
        row = self.scores.loc[self.best()]
        return (
            f"At {self.best()}, the best site on validation data, the vector for {self.concept} orders "
            f"{tk.Estimate.of(row):.0%} of the test pairs rightly. Random directions, signed on the training pairs, "
            f"order {row['null']:.0%} ({row['null_low']:.0%} to {row['null_high']:.0%}). "
            f"By the gap between the two sides, it {self.judged('beats them', 'is not shown to beat them')}."
        )

    def draw(self, axes: list[Axes]) -> None:
        (ax,) = axes
        x = np.arange(len(self.scores))
        null = self.scores[["null", "null_low", "null_high"]]
        tk.band(ax, x, null, tk.CONTROL, "random directions, signed on training pairs")
        tk.band(ax, x, self.scores, tk.EFFECT, f"vector for {self.concept}")
        mark_parts(ax, list(self.directions), most=16)
        ax.set(ylabel="test pairs in the right order", ylim=(0, 1.02))
        ax.legend(loc="lower right", ncols=2)
