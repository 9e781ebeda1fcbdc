"""A concept's score for each token of a response: as coloured text, and as a LAT scan of layers by tokens."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

from vlmscope.studies import toolkit as tk

_COLOURS = "RdBu"
_LIMIT = 2.5


@dataclass(frozen=True, repr=False)
class Scan(tk.Finding):
    """A concept's score for each token of some responses, from `ReadingVectors.scan`.

    Attributes:
        scores: `[sample, site, token]`, with each token's `word`, in standard deviations from the middle of the
            training pairs.
        site: Whose scores colour the text by default.
    """

    concept: str
    scores: xr.DataArray
    prompts: list[str]
    site: str

    title = "The concept, token by token"

    @property
    def table(self) -> pd.DataFrame:
        return self.scores.to_dataframe("score")[["word", "score"]].dropna()

    @property
    def sentence(self) -> str:
        means = ", ".join(f"{mean:+.2f}" for mean in self.scores.sel(site=self.site).mean("token").values)
        return f"At {self.site}, the responses' mean scores for {self.concept} are {means}. Blue is the positive side."

    def html(self, site: str | None = None) -> str:
        """Show each response under its prompt, with every token on the colour of its score.

        Args:
            site: Whose scores, by default the best site's.

        Returns:
            HTML, in which the text is escaped.
        """
        passages = []
        for prompt, row in zip(self.prompts, self.scores.sel(site=site or self.site), strict=True):
            marked = (_marked(word, score) for word, score in zip(row["word"].values, row.values, strict=True) if word)
            passages.append(f"<small>{html.escape(prompt)}</small><br>{''.join(marked)}")
        return "".join(f'<p style="white-space:pre-wrap">{passage}</p>' for passage in passages)

    def _repr_html_(self) -> str:
        return self.html() + super()._repr_html_()

    @property
    def panels(self) -> int:
        return len(self.prompts)

    def draw(self, axes: list[Axes]) -> None:
        sites = self.scores["site"].values
        shown = range(0, len(sites), -(-len(sites) // 8))
        for ax, prompt, row in zip(axes, self.prompts, self.scores, strict=True):
            row = row.dropna("token", how="all")
            image = ax.imshow(row, cmap=_COLOURS, vmin=-_LIMIT, vmax=_LIMIT, origin="lower", aspect="auto")
            if row.sizes["token"] * len(axes) <= 80:
                ax.set_xticks(range(row.sizes["token"]), map(str.strip, row["word"].values), rotation=90, size=7)
            ax.set_yticks(shown, sites[shown] if ax is axes[0] else [])
            ax.set_title(textwrap.fill(prompt, 110 // len(axes), max_lines=2), size=8)
        axes[0].figure.colorbar(image, ax=axes, label=f"score for {self.concept}")


def _marked(word: str, score: float) -> str:
    # Only the paler part of the scale, on which black text stays legible.
    colour = to_hex(plt.get_cmap(_COLOURS)(0.5 + 0.3 * np.clip(score / _LIMIT, -1, 1)))
    return f'<span style="background:{colour};color:black" title="{score:+.2f}">{html.escape(word)}</span>'
