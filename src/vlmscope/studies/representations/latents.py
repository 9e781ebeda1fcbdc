"""What does a sparse autoencoder's latent respond to? Its strongest patches, in their pictures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk


@ops.op(batched=True)
def squared_error(estimate: Float[Tensor, "*batch d"], hidden: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch d"]:
    return (estimate - hidden).square()


def latent_patches(model: vs.Model, data: vs.Samples, site: str, sae: Any, latents: Any, top: int = 6) -> LatentPatches:
    """Show the patches that most activate some latents of a sparse autoencoder, in their pictures.

    The strongest patches show what drives a latent most, and not all that it responds to, nor that the model uses it.

    Args:
        model: The model to study.
        data: The pictures to search.
        site: Where the autoencoder reads.
        sae: Any object with dense `encode` and `decode`.
        latents: Their numbers.
        top: How many pictures for each latent, by their most active visual token.

    Returns:
        The patches, and the share of variance that the autoencoder explains.
    """
    data = model.sample_frames(data)
    table = model.token_table(site, data).query("kind == 'visual'")
    if table["x0"].isna().all():
        raise ValueError(f"The tokens at {site} have no place in the picture. Use a site in the vision tower.")

    def moments(at: str) -> dict[str, vs.Read]:
        ways = {"mean": ops.Mean(), "square": squared_error(0.0) >> ops.Mean()}
        return {name: vs.Read(at, tokens.visual, op) for name, op in ways.items()}

    active = vs.Read(site, tokens.visual, ops.Latents(sae, latents))
    error = vs.Read(site, tokens.visual, ops.Reconstruct(sae) >> squared_error(vs.Baseline()) >> ops.Mean())
    results = dict(model.run(vs.Graph(active=active, error=error, **moments(site)), data))
    # A transcoder explains the variance of the site that it decodes to.
    decoded = results["error"]["site"].item()
    if decoded != results["mean"]["site"].item():
        results |= model.run(vs.Graph(**moments(decoded)), data)
    variance = results["square"].astype(float).mean("sample") - results["mean"].astype(float).mean("sample") ** 2

    activations = results["active"].rename(feature="latent")
    strongest = activations.isel(token=activations.argmax("token")).to_dataframe("activation").reset_index()
    strongest = strongest[["latent", "activation", "sample", "position"]].merge(table).query("activation > 0")
    strongest = strongest.sort_values("activation", ascending=False).groupby("latent").head(top)
    density = ((activations > 0).sum(["sample", "token"]) / len(table)).to_pandas()
    explained = 1 - float(results["error"].mean("sample").sum() / variance.sum())
    return LatentPatches(strongest.reset_index(drop=True), data, site, density, explained, top)


@dataclass(frozen=True, repr=False)
class LatentPatches(tk.Finding):
    """The strongest patches of some latents, from `latent_patches`.

    Attributes:
        table: Each `latent`'s strongest tokens: their `activation`, and their rows of the token table.
        density: The share of visual tokens on which each latent is active.
        explained: The share of the tokens' variance that the autoencoder explains, which says whether it fits this site
            and these pictures.
    """

    table: pd.DataFrame
    data: vs.Samples
    site: str
    density: pd.Series
    explained: float
    top: int

    title = "The strongest patches of each latent"

    @property
    def sentence(self) -> str:
        active = ", ".join(f"{latent} on {share:.1%}" for latent, share in self.density.items())
        return (
            f"At {self.site} the autoencoder explains {self.explained:.0%} of the visual tokens' variance in "
            f"{len(self.data)} pictures. The latents are active on these shares of them: {active}."
        )

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.density), self.top

    @property
    def size(self) -> tuple[float, float]:
        return 9, 0.3 + 9 / self.top * len(self.density)

    def draw(self, axes: list[Axes]) -> None:
        for ax in axes:
            ax.set_axis_off()
        for latent, row in zip(self.density.index, np.reshape(np.array(axes), self.grid), strict=True):
            row[0].set_title(f"{latent}: never active")
            for ax, token in zip(row, self.table[self.table["latent"] == latent].itertuples(), strict=False):
                ax.imshow(tk.open_image(self.data.pictures(token.sample)[token.image]))
                corner = (token.x0, token.y0)
                width = token.x1 - token.x0
                height = token.y1 - token.y0
                ax.add_patch(Rectangle(corner, width, height, fill=False, color="red", lw=1.5))
                ax.set_title(f"{latent}: {token.activation:.3g}")
