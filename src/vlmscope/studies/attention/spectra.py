"""What does attention's spectrum look like, layer by layer, and does its gap shrink with depth?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.ops.mixing import effective_count, entropy
from vlmscope.studies import toolkit as tk
from vlmscope.studies.attention import figures
from vlmscope.studies.attention.gaps import causal_eigenvalues, image_starts, matrices
from vlmscope.studies.toolkit.sites import PARTS, block_of, spaced

HEADS = "mean of the heads"
MEAN_HEAD = "mean head"
_SUMMARIES = ["singular value 1", "singular value 2", "effective rank", "entropy", "mass on the first token"]


@ops.op(axes="... rank", across="token feature")
def summaries(pattern: Float[Tensor, "*head query key"]) -> Float[Tensor, "*head 5"]:
    """Return the measures that `_SUMMARIES` names, from one decomposition."""
    singular = torch.linalg.svdvals(pattern)
    top = torch.nn.functional.pad(singular, (0, 1), value=torch.nan)[..., :2].unbind(-1)
    return torch.stack([*top, effective_count(singular), entropy(pattern).mean(-1), pattern[..., 0].mean(-1)], -1)


@ops.op(axes="... rank", across="token feature")
def gap_token(pattern: Float[Tensor, "*head query key"]) -> Float[Tensor, "*head 2"]:
    """Return the largest eigenvalue on the diagonal after the first, and its token's position."""
    value, index = causal_eigenvalues(pattern)[..., 1:].max(-1)
    return torch.stack([value, index + 1], -1)


def attention_spectra(model: vs.Model, data: vs.Samples, k: int = 3, seed: int = 0) -> AttentionSpectra:
    """Measure the spectrum of every block's attention in both towers, for each head and for the mean head.

    These are the measures of "Why Representation Engineering Works", beside others that see the whole of a causal
    matrix. They describe attention, and test nothing.

    Args:
        model: The model to study.
        data: The samples. Of a tiled picture the vision tower's last tile is measured, and several windows or images
            are averaged.
        k: How many eigenvalues.
        seed: For the intervals.

    Returns:
        Eigenvalues, gaps, singular values, entropy and alignments, by block.
    """
    data = model.sample_frames(data)
    if k < 2:
        raise ValueError(f"A gap needs k of at least 2, not {k}.")
    towers = matrices(model, data)
    reads = {}
    for tower, (sites, queries) in towers.items():
        reads[f"{tower} {HEADS}: alignment"] = vs.Read(sites, queries, ops.Alignment())
        reads[f"{tower} {MEAN_HEAD}: stationary"] = vs.Read(sites, queries, ops.MeanHead() >> ops.Stationary())
        for of, first in [(HEADS, ops.Rearrange("... -> ...")), (MEAN_HEAD, ops.MeanHead())]:
            reads[f"{tower} {of}: eigenvalue"] = vs.Read(sites, queries, first >> ops.Spectrum(k))
            reads[f"{tower} {of}: summaries"] = vs.Read(sites, queries, first >> summaries)
            if tower == "llm":
                reads[f"llm {of}: diagonal"] = vs.Read(sites, queries, first >> gap_token)
                for name, keys in _masses(model, data).items():
                    mass = first >> ops.Reduce("... q k -> ... q", "sum") >> ops.Mean()
                    reads[f"llm {of}: mass on the {name}"] = vs.Read(sites, queries, mass, keys=keys)
    results = model.run(vs.Graph(**reads), data)

    def reads_of(tower: str, of: str) -> dict[str, xr.DataArray]:
        return {name.partition(": ")[2]: read for name, read in results.items() if name.startswith(f"{tower} {of}:")}

    measures = {(tower, of): _dataset(reads_of(tower, of)) for tower in towers for of in (HEADS, MEAN_HEAD)}
    stationary = {tower: reads_of(tower, MEAN_HEAD)["stationary"] for tower in towers}
    return AttentionSpectra(model, data, measures, stationary, tk.Bootstrap(tk.linked_groups(data), seed))


def _masses(model: vs.Model, data: vs.Samples) -> dict[str, tokens.Selector]:
    """Return the kinds of key that every sample has. An LLM with cross-attention has no visual tokens."""
    having = model.token_table("llm.0", data).groupby("kind")["sample"].nunique()
    keys = {"image": tokens.visual, "text": tokens.text}
    return {name: selector for name, selector in keys.items() if having.get(selector.kind) == len(data)}


def _dataset(reads: dict[str, xr.DataArray]) -> xr.Dataset:
    """Gather a variable `[sample, site]`, or `[sample, site, head]`, for each measure."""
    moduli = reads["eigenvalue"]
    measures = {f"eigenvalue {n + 1}": moduli.isel(rank=n) for n in range(moduli.sizes["rank"])}
    measures["gap"] = measures["eigenvalue 1"] - measures["eigenvalue 2"]
    measures |= {name: reads["summaries"].isel(rank=n) for n, name in enumerate(_SUMMARIES)}
    measures |= {name: read for name, read in reads.items() if name.startswith("mass")}
    if "alignment" in reads:
        measures |= {str(name): read for name, read in reads["alignment"].to_dataset("feature").items()}
    if "diagonal" in reads:
        value, position = (reads["diagonal"].isel(rank=n) for n in (0, 1))
        measures["gap token"] = position.where(abs(value - measures["eigenvalue 2"]) < 1e-6)
    measures = {name: read.mean("tile") if "tile" in read.dims else read for name, read in measures.items()}
    return xr.Dataset({name: read.drop_vars("position", errors="ignore") for name, read in measures.items()})


@dataclass(frozen=True, repr=False)
class AttentionSpectra(tk.Finding):
    """The spectra of attention by block, from `attention_spectra`.

    Attributes:
        measures: By tower, and by "mean head" or "mean of the heads": each measure `[sample, site]`, for the latter
            with `head`. `gap token` is the position whose attention to itself is the second eigenvalue, where there is
            one.
        stationary: The mean head's stationary distribution, by tower.
    """

    model: vs.Model
    data: vs.Samples
    measures: dict[tuple[str, str], xr.Dataset]
    stationary: dict[str, xr.DataArray]
    _bootstrap: tk.Bootstrap

    title = "The spectra of attention"

    @property
    def towers(self) -> list[str]:
        """The towers whose attention was read."""
        return list(self.stationary)

    @property
    def table(self) -> pd.DataFrame:
        """Every `curve`, by tower, `of`, measure and block."""
        keys = [(*key, name) for key, named in self.measures.items() for name in named if name != "gap token"]
        curves = {(tower, of, name): self.curve(tower, str(name), of) for tower, of, name in keys}
        return pd.concat(curves, names=["tower", "of", "measure"])

    def curve(self, tower: str, measure: str, of: str = MEAN_HEAD, head: int | None = None) -> pd.DataFrame:
        """Get one measure by block.

        Args:
            tower: "vision" or "llm".
            measure: A name in `measures`, such as "gap" or "entropy".
            of: "mean head" or "mean of the heads", which differ.
            head: One head, in place of either mean.

        Returns:
            For each block, the mean over the samples with its interval.
        """
        read = self._by_block(tower, measure, of, head)
        rows = [self._bootstrap.mean(values) for values in read.values.T]
        return pd.DataFrame(rows, pd.Index(read["block"].values, name="block"))

    def trend(self, tower: str, of: str = MEAN_HEAD) -> tk.Estimate:
        """Fit a line through the spectral gaps. Neighbouring blocks are not independent draws, so it has no p-value.

        Args:
            tower: "vision" or "llm".
            of: "mean head" or "mean of the heads", which differ.

        Returns:
            The slope per block, with its interval over pictures.
        """
        gap = self._by_block(tower, "gap", of, None)
        return self._bootstrap.mean(np.polyfit(gap["block"].values, gap.values.T, 1)[0])

    def gap_tokens(self, of: str = MEAN_HEAD) -> pd.DataFrame:
        """Find the token that sets each spectral gap in the LLM.

        Args:
            of: "mean head" or "mean of the heads", which differ.

        Returns:
            For each sample and block, and perhaps head: the token's `position`, `kind` and `word`, and whether it comes
            `before_image`, in which case the gap says nothing about the picture.
        """
        gaps = self.measures["llm", of]["gap token"].to_series().dropna().astype(int).rename("position").reset_index()
        table = self.model.token_table("llm.0", self.data)
        gaps = gaps.merge(table[["sample", "position", "kind", "token_text"]]).rename(columns={"token_text": "word"})
        return gaps.assign(before_image=gaps["position"] < gaps["sample"].map(image_starts(table)))

    def _by_block(self, tower: str, measure: str, of: str, head: int | None) -> xr.DataArray:
        read = self.measures[tower, of if head is None else HEADS][measure]
        if head is not None:
            read = read.sel(head=head)
        elif "head" in read.dims:
            read = read.mean("head")
        return read.assign_coords(block=("site", [block_of(site) for site in read["site"].values]))

    def statements(self) -> Iterator[str]:
        for tower in self.towers:
            slope = self.trend(tower)
            shares = self.measures[tower, HEADS].mean()
            yield (
                f"In the {PARTS[tower]} a line through the mean head's gaps has a slope of {slope:+.4f} per block. "
                f"The heads' outputs have a cosine of {shares['principal of output']:.2f} with their principal "
                f"component, against {shares['principal of values']:.2f} for the values before attention."
            )
        setters = self.gap_tokens() if "llm" in self.towers else pd.DataFrame()
        if len(setters):
            blind = setters["before_image"].sum() / self.measures["llm", MEAN_HEAD]["gap"].size
            yield f"A token before the image sets {blind:.0%} of the LLM's gaps, which then cannot depend on it."

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.towers), 3

    def draw(self, axes: list[Axes]) -> None:
        for tower, row in zip(self.towers, np.reshape(np.array(axes), self.grid), strict=True):
            names = [str(name) for name in self.measures[tower, MEAN_HEAD].data_vars]
            for ax, start in [(row[0], "eigenvalue"), (row[2], "mass on")]:
                figures.curves(ax, {name: self.curve(tower, name) for name in names if name.startswith(start)})
            trends = {of: (self.curve(tower, "gap", of), self.trend(tower, of)) for of in (MEAN_HEAD, HEADS)}
            figures.gaps(row[1], trends)
            row[0].set(title=f"The {PARTS[tower]}", ylabel="modulus, mean head", ylim=(0, 1.04))
            row[2].set(ylabel="share of attention, mean head")
        for ax in row:
            ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22))

    def plot_alignment(self, tower: str | None = None, ax: Any = None) -> Figure:
        """Draw the outputs' cosine with their principal component by block, beside that of the values before attention.

        Args:
            tower: "vision" or "llm". By default the last.
            ax: Three polar axes. By default, those of a new figure.

        Returns:
            The figure.
        """
        return figures.alignment(self.measures[tower or self.towers[-1], HEADS].mean(["sample", "head"]), ax)

    def plot_maps(self, tower: str | None = None, sample: int = 0, count: int = 6, ax: Any = None) -> Figure:
        """Draw one sample's attention matrices, for the mean head at evenly spaced blocks.

        Args:
            tower: "vision" or "llm". By default the last.
            sample: Its row.
            count: How many blocks.
            ax: As many matplotlib axes as there are panels. By default, those of a new figure.

        Returns:
            The figure.
        """
        sites, queries = matrices(self.model, self.data[sample])[tower or self.towers[-1]]
        shown = spaced(sites, count)
        read = self.model.run(vs.Graph(maps=vs.Read(shown, queries, ops.MeanHead())), self.data[sample])["maps"][0]
        return figures.maps(read.dropna("tile", how="all").isel(tile=0) if "tile" in read.dims else read, ax)

    def plot_stationary(self, sites: Any = None, count: int = 4, ax: Any = None) -> Figure:
        """Draw the vision tower's stationary distribution over the first pictures, against the uniform one.

        Args:
            sites: Pattern sites, by default the first, the middle and the last.
            count: How many pictures.
            ax: As many matplotlib axes as there are panels. By default, those of a new figure.

        Returns:
            The figure.
        """
        read = self.stationary["vision"][:count]
        shown = self.data[:count]
        sites = self.model.sites(sites) if sites else read["site"].values[[0, read.sizes["site"] // 2, -1]]
        reads = {site.removesuffix(".pattern"): _by_position(read.sel(site=site)) for site in sites}
        table = self.model.token_table("vision.0", shown)
        return tk.overlay_rows(shown, table, reads, (-3, 3), "log2 of the share over uniform", ax)


def _by_position(read: xr.DataArray) -> xr.DataArray:
    """Lay the tokens of all windows out in one row, each as log2 of its share relative to an even one."""
    relative = np.log2((read * read.count("token")).values.clip(1e-9))
    position = read["position"].broadcast_like(read).transpose(*read.dims).values.reshape(len(read), -1)
    coords = {"position": (("sample", "token"), position)}
    return xr.DataArray(relative.reshape(len(read), -1), dims=("sample", "token"), coords=coords)
