"""How fast does attention mix its tokens? The spectral gap of the mean head, by layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.sites import PARTS, block_of, pattern_sites

# Uniform attention has rank 1, or under a causal mask the eigenvalues 1, 1/2, 1/3, ...
_UNIFORM = {"vision": ("uniform attention", 1.0), "llm": ("uniform causal attention", 0.5)}


def causal_eigenvalues(pattern: Float[Tensor, "*head query key"]) -> Float[Tensor, "*head query"]:
    """Return the diagonal for as long as no token has looked ahead, where it holds eigenvalues, and 0 after."""
    return pattern.diagonal(dim1=-2, dim2=-1) * (pattern.triu(1).sum(-1).cumsum(-1) == 0)


def matrices(model: vs.Model, data: vs.Samples) -> dict[str, tuple[list[str], tokens.Selector]]:
    """Return for each tower that has patterns their sites, and the queries that make whole matrices."""
    patterns = {tower: pattern_sites(model, tower) for tower in _UNIFORM}
    # A tile is a whole matrix only where tiles are known, and none is filled out as Mllama's are.
    vision = model.token_table("vision.embed", data)
    tiled = (vision["tile"] >= 0).all() and "filler" not in vision["kind"].values
    queries = {"vision": tokens.tile(-1) if tiled else tokens.all, "llm": tokens.all}
    return {tower: (sites, queries[tower]) for tower, sites in patterns.items() if sites}


def image_starts(table: pd.DataFrame) -> pd.Series:
    """Return each sample's first position of an image in the LLM, or under cross-attention that of its marker."""
    image = table[table["kind"] == ("visual" if "visual" in table["kind"].values else "marker")]
    return image.groupby("sample")["position"].min()


def spectral_gaps(model: vs.Model, data: vs.Samples) -> SpectralGaps:
    """Measure the spectral gap of the mean head's attention in each block, `|lambda_1| - |lambda_2|`.

    A large gap pulls all tokens quickly toward one mixture. Under a causal mask it depends on the diagonal alone, and
    may be set by a token that has not seen the picture.

    Args:
        model: The model to study.
        data: The samples. Of a tiled picture, the vision tower's last tile is measured.

    Returns:
        The gaps in both towers.
    """
    towers = matrices(model, data)
    reads = {tower: vs.Read(*where, ops.MeanHead() >> ops.SpectralGap()) for tower, where in towers.items()}
    if "llm" in towers:
        reads["diagonal"] = vs.Read(*towers["llm"], ops.MeanHead() >> ops.op(causal_eigenvalues, axes="... token"))
    gaps = model.run(vs.Graph(**reads), data)
    blind = None
    diagonal = gaps.pop("diagonal", None)
    if diagonal is not None:
        first = xr.DataArray(image_starts(model.token_table("llm.0", data)).values, dims="sample")
        before = diagonal.where((diagonal["position"] > 0) & (diagonal["position"] < first))
        blind = (abs(before - (1 - gaps["llm"])) < 1e-5).any("token").all("sample").values
    return SpectralGaps({tower: gap.mean("tile") if "tile" in gap.dims else gap for tower, gap in gaps.items()}, blind)


@dataclass(frozen=True, repr=False)
class SpectralGaps(tk.Finding):
    """The spectral gap of attention by block, from `spectral_gaps`.

    Attributes:
        gaps: For each tower, `[sample, site]`.
        blind: For each LLM block, whether a token before the image sets its gap in every sample.
    """

    gaps: dict[str, xr.DataArray]
    blind: np.ndarray | None

    title = "The spectral gap of attention"

    @property
    def table(self) -> pd.DataFrame:
        return pd.concat(gap.to_series() for gap in self.gaps.values()).rename("gap").to_frame()

    def statements(self) -> Iterator[str]:
        for tower, gap in self.gaps.items():
            mean = gap.mean("sample").values
            blocks = _blocks(gap)
            half = len(mean) // 2
            yield (
                f"In the {PARTS[tower]} the gap runs from {mean.min():.2f} (block {blocks[mean.argmin()]}) to "
                f"{mean.max():.2f} (block {blocks[mean.argmax()]}), and averages {mean[:half].mean():.2f} over the "
                f"first half of the blocks and {mean[half:].mean():.2f} over the second."
            )
        if self.blind is not None:
            count = f"{self.blind.sum()} of {len(self.blind)}"
            yield f"In {count} LLM blocks a token before the image sets it, so it says nothing about the picture."

    @property
    def panels(self) -> int:
        return len(self.gaps)

    def draw(self, axes: list[Axes]) -> None:
        for ax, (tower, gap) in zip(axes, self.gaps.items(), strict=True):
            x = _blocks(gap)
            label, uniform = _UNIFORM[tower]
            spread = np.transpose([gap.mean("sample"), gap.min("sample"), gap.max("sample")])
            count = gap.sizes["sample"]
            tk.band(ax, x, spread, tk.EFFECT, f"mean and range of {count} pictures" if count > 1 else "one picture")
            ax.axhline(uniform, linestyle="--", color=tk.CONTROL, label=label)
            if tower == "llm" and self.blind is not None and self.blind.any():
                hollow: Any = {"color": tk.EFFECT, "markerfacecolor": "white", "markersize": 5}
                ax.plot(x[self.blind], spread[self.blind, 0], "o", label="set before the image", **hollow)
            ax.set(title=f"The {PARTS[tower]}", xlabel="block", ylabel="spectral gap of the mean head")
            ax.set_ylim(0, 1.04)
            ax.locator_params(axis="x", integer=True)
            ax.legend()


def _blocks(gap: xr.DataArray) -> np.ndarray:
    return np.array([block_of(site) for site in gap["site"].values])
