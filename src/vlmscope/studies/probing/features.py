"""What a probe sees of a site: the mean of the visual tokens or of each side's, and in the LLM the last token too."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.sites import at_site, part_of, visual_sites

POOLINGS = {"average": ("visual", "last"), "sides": ("left", "right", "last")}
Reads = Mapping[str, xr.DataArray]


@dataclass(frozen=True)
class Features:
    poolings: tuple[str, ...]
    at: float
    """Where left ends and right begins, as a fraction of the picture's width."""
    visual: list[str]
    llm: list[str]

    @classmethod
    def of(cls, model: vs.Model, data: vs.Samples, pooling: str | Sequence[str] | None, at: float) -> Features:
        visual = visual_sites(model, data)
        if pooling is None:
            pooling = list(POOLINGS) if _has_sides(model, data, visual, at) else "average"
        poolings = tuple(dict.fromkeys([pooling] if isinstance(pooling, str) else pooling))
        if not poolings or set(poolings) - POOLINGS.keys():
            raise ValueError(f"pooling is 'average', 'sides' or both, not {pooling!r}.")
        llm = [*model.sites("llm.*"), *{"llm.norm"} & set(model.sites())] if "llm.0" in model.sites() else []
        return cls(tuple(sorted(poolings)), at, visual, llm)

    @property
    def sites(self) -> list[str]:
        return list(dict.fromkeys([*self.visual, *self.llm]))

    def graph(self) -> vs.Graph:
        regions: dict[str, tokens.Selector] = {"visual": tokens.visual}
        if "sides" in self.poolings:
            regions |= {"left": tokens.left(self.at), "right": tokens.right(self.at)}
        reads = {part: vs.Read(self.visual, region, ops.Mean()) for part, region in regions.items()}
        return vs.Graph(**reads | ({"last": vs.Read(self.llm, tokens.last)} if self.llm else {}))

    def parts(self, pooling: str, site: str) -> list[str]:
        """Return the equally wide parts of a pooling at a site, in the order in which they are joined."""
        return [part for part in POOLINGS[pooling] if site in (self.llm if part == "last" else self.visual)]

    def at_site(self, reads: Reads, pooling: str, site: str, rows: Any = ...) -> Float[np.ndarray, "sample d"]:
        return np.hstack([at_site(reads[part], site)[rows] for part in self.parts(pooling, site)])

    def joined(self, reads: Reads, pooling: str, site: str, rows: Int[np.ndarray, " row"]) -> xr.DataArray:
        """Return one site's features, as `fit_probes` takes them."""
        values = self.at_site(reads, pooling, site, rows)
        return xr.DataArray(values, {"site": site}, ("sample", "feature"), attrs=reads["visual"].attrs)

    def output(
        self, probes: vs.Probes, reads: Reads, pooling: str, site: str, rows: Int[np.ndarray, " row"]
    ) -> tk.metrics.Output:
        weight, bias = (part.double().numpy() for part in probes.affine(site))
        return self.at_site(reads, pooling, site, rows) @ weight.T + bias


def _has_sides(model: vs.Model, data: vs.Samples, sites: list[str], at: float) -> bool:
    width = data[0].image_sizes()[0][0][0]
    for site in {part_of(site): site for site in reversed(sites)}.values():
        table = model.token_table(site, data[0]).query("kind == 'visual' and image == 0")
        centres = (table["x0"] + table["x1"]) / 2 / width
        if not centres.min() < at <= centres.max():
            return False
    return True
