"""How much does each block turn the residual stream? The cosine of adjacent layers, by kind of token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.sites import PARTS

_VISUAL_TOKENS = 128


def layer_similarity(model: vs.Model, data: vs.Samples, seed: int = 0) -> LayerSimilarity:
    """Measure the cosine similarity between each block's input and its output, by kind of token.

    The null pairs a token with another of its kind instead. Where that is as high, the similarity is only what all
    tokens share.

    Args:
        model: The model to study.
        data: The samples. Of each, up to 128 visual tokens are drawn.
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        The cosines by tower, kind of token and block.
    """
    towers = [tower for tower in ("vision", "llm") if f"{tower}.0" in model.sites()]
    chosen = tokens.some(_VISUAL_TOKENS, seed) | ~tokens.visual
    reads = model.run(vs.Graph(**{tower: vs.Read([f"{tower}.embed", f"{tower}.*"], chosen) for tower in towers}), data)
    groups = tk.linked_groups(data)
    rng = np.random.default_rng(seed)
    records = []
    for tower, read in reads.items():
        kinds = model.token_table(f"{tower}.0", data).set_index(["sample", "position"])["kind"]
        by_kind: dict[str, dict[int, Any]] = {}
        for row, positions in enumerate(read["position"].values):
            token_kinds = kinds[row].reindex(positions).to_numpy()
            for kind in pd.unique(token_kinds[positions >= 0]):
                hidden = torch.from_numpy(read.values[row][:, rng.permutation(np.flatnonzero(token_kinds == kind))])
                other = hidden.roll(1, 1) if hidden.shape[1] > 1 else hidden * torch.nan
                afters = torch.stack([hidden[1:], other[1:]])
                cosines = torch.cosine_similarity(hidden[:-1], afters, dim=-1).mean(-1)
                by_kind.setdefault(kind, {})[row] = cosines.T.numpy()
        for kind, rows in by_kind.items():
            bootstrap = tk.Bootstrap(groups[list(rows)], seed)
            values = np.stack(list(rows.values()), -1)
            for block, (same, null) in enumerate(values):
                records.append((tower, kind, block, *bootstrap.mean(same), null.mean()))
    return LayerSimilarity(pd.DataFrame(records, columns=["tower", "kind", "block", "value", "low", "high", "null"]))


@dataclass(frozen=True, repr=False)
class LayerSimilarity(tk.Finding):
    """How alike adjacent layers are, from `layer_similarity`.

    Attributes:
        table: `tower, kind, block, value, low, high, null`.
    """

    table: pd.DataFrame

    title = "The similarity of adjacent layers"

    def statements(self) -> Iterator[str]:
        described = self.table.query("kind in ('visual', 'text')")
        for (tower, kind), rows in described.groupby(["tower", "kind"], sort=False):
            first, second = (rows["value"][half].mean() for half in np.array_split(rows.index.to_numpy(), 2))
            yield (
                f"For {kind} tokens in the {PARTS[tower]} the cosine averages {first:.2f} over the first half of "
                f"the blocks and {second:.2f} over the second, against {rows['null'].mean():.2f} between other tokens."
            )

    @property
    def panels(self) -> int:
        return self.table["tower"].nunique()

    def draw(self, axes: list[Axes]) -> None:
        colours = dict(zip(self.table["kind"].unique(), cycle(tk.PALETTE)))
        for ax, (tower, of_tower) in zip(axes, self.table.groupby("tower", sort=False), strict=True):
            for kind, rows in of_tower.groupby("kind", sort=False):
                tk.band(ax, rows["block"], rows, colours[kind], kind)
                ax.plot(rows["block"], rows["null"], "--", color=colours[kind], linewidth=0.8)
            ax.plot([], "--", color="black", linewidth=0.8, label="another token of its kind")
            ax.set(title=f"The {PARTS[tower]}", xlabel="block", ylabel="cosine of its input and output")
            ax.legend()
