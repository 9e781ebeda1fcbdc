"""Choosing and naming sites."""

from __future__ import annotations

import re

import numpy as np
import xarray as xr
from jaxtyping import Float

import vlmscope as vs

PARTS = {"vision": "vision tower", "projector": "projector", "llm": "LLM"}


def part_of(site: str) -> str:
    """Return the key in `PARTS` of the part that a site is in."""
    return site.partition(".")[0]


def block_of(site: str) -> int:
    """Return the number of a site's block."""
    return int(site.split(".")[1])


def spaced(sites: list[str], most: int) -> list[str]:
    """Evenly spaced ones, with the first and the last."""
    return [sites[n] for n in np.unique(np.linspace(0, len(sites) - 1, min(most, len(sites))).round().astype(int))]


def blocks_after(model: vs.Model, site: str) -> list[str]:
    """Return the later blocks of the residual stream that a site writes to."""
    order = model.sites()
    stream = model.sites("vision.*" if site.startswith("vision") else "llm.*")
    return [block for block in stream if order.index(block) > order.index(model.sites(site)[0])]


def pattern_sites(model: vs.Model, tower: str = "") -> list[str]:
    """Return the attention patterns of one tower or of both. A model may have none."""
    return [site for site in model.sites() if site.startswith(tower) and site.endswith("pattern")]


def visual_sites(model: vs.Model, data: vs.Samples) -> list[str]:
    """Return the embedding, the blocks, the norms and the projector, where they have visual tokens."""
    sites = [site for site in model.sites() if re.fullmatch(r"(vision|llm)\.(\d+|norm)|vision.embed|projector", site)]
    # CLIP's final norm sees only its CLS token, and an LLM with cross-attention has no visual tokens at all.
    doubtful = {"vision.norm", "llm.0"} & set(sites)
    blind = [site for site in doubtful if "visual" not in model.token_table(site, data[0])["kind"].values]
    return [site for site in sites if site not in blind and not ("llm.0" in blind and site.startswith("llm"))]


def at_site(read: xr.DataArray, site: str) -> Float[np.ndarray, "... d"]:
    """Return one site's values, without the NaN that pads it to the widest site of its read."""
    return (read.sel(site=site) if "site" in read.dims else read).dropna("feature", how="all").values
