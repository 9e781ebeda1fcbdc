"""A family for a model that has none, made of what real forward passes show. Nothing is kept on a guess.

Two passes with different pixels show which sites run, in what order, and which tokens stand for pixels. They cannot
show where in the picture a token lies, so regions are refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmscope.anatomy.discovery import PATHS_HELP, guess_towers
from vlmscope.anatomy.family import Family, Processed
from vlmscope.anatomy.geometry import ImageTokens, Run
from vlmscope.anatomy.observe import Point, Seen, observe
from vlmscope.anatomy.site import Site
from vlmscope.anatomy.sites import find_sites, is_basic


class Discovered:
    """`family` and `sites` are guesses until `confirm` has seen a sample with an image."""

    def __init__(self, model: Any, paths: Mapping[str, str]) -> None:
        self.model = model
        vision, llm = guess_towers(model, paths)
        self.family = Family(self.geometry, vision, paths.get("projector"), llm, causal=False)
        self.sites = {name: site for name, site in find_sites(model, self.family).items() if is_basic(site)}
        self.placeholders: list[int] = []
        self.confirmed = self.bypassed = False
        self._measured: dict[Any, list[ImageTokens]] = {}

    def confirm(self, batch: Processed) -> None:
        first, second = batch.with_noise(0), batch.with_noise(1)
        points = [*map(point_of, self.sites.values()), *((path, "output") for path in self._other_modules())]
        seen, other = (observe(self.model, inputs, points) for inputs in (first, second))
        self._require(_once(seen, self.sites["vision.embed"]), "the vision blocks do not run exactly once")
        self._require(_moved(seen, other, self.sites["vision.embed"]).any(), "the vision blocks do not see the pixels")
        block = self.model.get_submodule(self.sites["vision.embed"].path)
        widths = {weight.shape[-1] for weight in block.parameters() if weight.ndim <= 2}
        self._require(
            _width(seen, self.sites["vision.embed"]) in widths, "the vision blocks' last axis is not features"
        )
        if self.family.llm:
            self._confirm_llm(first, seen, other)

        order = list(seen)
        kept = [replace(s, width=_width(seen, s)) for s in self.sites.values() if self._behaves(s, seen)]
        self.sites = {site.name: site for site in sorted(kept, key=lambda site: order.index(point_of(site)))}
        self._mark_unused(first)
        if "projector" in self.sites:
            cut = {point_of(self.sites["projector"]): torch.zeros_like}
            self.bypassed = not torch.equal(self._output(first, cut), self._output(second, cut))
        self.confirmed = True

    def geometry(self, batch: Processed) -> list[ImageTokens]:
        """Measured for each new size of picture. All of a sample's images count as one unit."""
        if len(batch.inputs.get("input_ids" if self.family.llm else "pixel_values", ())) > 1:
            raise ValueError("A model with no family runs one sample at a time. Pass vs.Samples, or a batch of one.")
        key = repr(
            (batch.sizes, [getattr(v, "shape", None) for v in batch.inputs.values() if getattr(v, "ndim", 0) > 2])
        )
        if batch.sizes is None or key not in self._measured:
            self._measured[key] = [self._measure(batch)]
        return self._measured[key]

    def _measure(self, batch: Processed) -> ImageTokens:
        sites = [self.sites[name] for name in ("vision.embed", "projector", "llm.embed") if name in self.sites]
        points = list(map(point_of, sites))
        seen, other = (observe(self.model, batch.with_noise(n), points, until=points[-1]) for n in (0, 1))
        reason = (
            f"vlmscope has no token geometry for {self.model.config.model_type!r} models, so it cannot say where a "
            "token lies. tokens.visual works, and a family would add regions."
        )
        runs = {}
        for site in sites:
            # A site is a module's first call, so no later call may see the pixels.
            later = zip(
                seen.get(point_of(site), [None] * 2)[1:], other.get(point_of(site), [None] * 2)[1:], strict=True
            )
            self._require(all(_equal([a], [b]) for a, b in later), f"with these images {site.name} does not run once")
            moved, first = _moved(seen, other, site), seen[point_of(site)][0]
            if site.space == "llm":
                moved = moved[np.isin(batch.inputs["input_ids"][0], self.placeholders)]
            rows = len(first) if first.ndim > 2 and site.space == "vision" else 1
            window = np.arange(rows).repeat(len(moved) // rows)
            kinds, nowhere = np.where(moved, "visual", "filler"), np.full((len(moved), 4), np.nan)
            runs[site.space] = Run(kinds, np.full(len(moved), -1), window, nowhere, reason)
        whole = batch.sizes is not None and len(batch.sizes[0]) == 1
        return ImageTokens(runs["vision"], runs.get("projector"), runs.get("llm"), whole=whole)

    def _confirm_llm(self, inputs: Mapping[str, Any], seen: Seen, other: Seen) -> None:
        embed, ids, order = self.sites["llm.embed"], inputs["input_ids"], list(seen)
        self._require(_once(seen, embed), "the LLM's blocks do not run exactly once")
        self._require(
            order.index(point_of(self.sites["vision.embed"])) < order.index(point_of(embed)), "the LLM runs first"
        )
        self._require(seen[point_of(embed)][0].shape[:-1] == ids.shape, "the LLM's tokens are not those of input_ids")
        visual = _moved(seen, other, embed)
        self.placeholders = np.unique(ids[0].numpy()[visual]).tolist()
        self._require(len(self.placeholders) < max(2, visual.sum() / 4), "the image has no placeholder tokens")

        if "logits" in self.sites:
            logits = self.sites["logits"]
            self._require(_once(seen, logits) and _moved(seen, other, logits).any(), "its logits ignore the image")
            # A model's own generate may call an inner language model and never the outer forward.
            heads = [
                p for p, _ in seen if embed.path.startswith(f"{p}.") and _equal(seen[p, "output"], seen["", "output"])
            ]
            self.sites["logits"] = replace(logits, path=max(heads, key=len, default=""))
        named = self.family.projector
        between = order[order.index(point_of(self.sites["vision.embed"])) : order.index(point_of(embed))]
        arrived = seen[point_of(embed)][0][0, visual]
        feeding = [path for path, port in between if port == "output" and _feeds(seen[path, port][0], arrived)]
        if named is not None:
            site = self.sites["projector"]
            self._require(point_of(site) in between and _moved(seen, other, site).any(), f"{named} is no projector")
        elif feeding:
            self.sites["projector"] = Site("projector", "projector", feeding[-1], "output")

    def _other_modules(self) -> list[str]:
        """Everything outside the blocks: what might be the projector, or hold the logits."""
        stacks = [tower.blocks[0] for tower in (self.family.vision, self.family.llm) if tower]
        paths = [path for path, _ in self.model.named_modules()]
        return [path for path in paths if self.family.llm and not path.startswith(tuple(stacks))]

    def _behaves(self, site: Site, seen: Seen) -> bool:
        """Whether a site runs once, on as many tokens as its tower's first."""
        if site.space == "projector":
            return True
        tokens = seen[point_of(self.sites[f"{site.space}.embed"])][0].shape[:-1].numel()
        return _once(seen, site) and seen[point_of(site)][0].shape[:-1].numel() == tokens

    def _mark_unused(self, inputs: Mapping[str, Any]) -> None:
        """Disturb the vision tower from its end backwards, until the output moves."""
        if not self.family.llm:
            return
        plain, vision = self._output(inputs), [site for site in self.sites.values() if site.space == "vision"]
        ends = [site for site in vision if site.name.count(".") == 1 and site.kind == "output"]
        used = next(
            (s for s in ends[::-1] if not torch.equal(plain, self._output(inputs, {point_of(s): _reversed}))), None
        )
        self._require(used is not None, "the vision blocks have no effect on the output")
        assert used is not None
        reason = f"this model takes its image features from {used.name}. Edit that site or an earlier one"
        self.sites |= {site.name: replace(site, unused=reason) for site in vision[vision.index(used) + 1 :]}

    def _output(self, inputs: Mapping[str, Any], change: Any = None) -> Tensor:
        last = point_of(list(self.sites.values())[-1])
        return observe(self.model, inputs, [last], change)[last][0]

    def _require(self, holds: Any, fault: str) -> None:
        if not holds:
            found = {"vision": self.family.vision.blocks[0]} | (
                {"llm": self.family.llm.blocks[0]} if self.family.llm else {}
            )
            raise ValueError(
                f"A forward pass refutes {found} for this {self.model.config.model_type!r} model: {fault}. {PATHS_HELP}"
            )


def point_of(site: Site) -> Point:
    """Where a hook sees a site. A pattern is seen as its attention module's input, which comes just before it."""
    return site.path, "output" if site.kind in ("output", "result", "logits") else "input"


def _once(seen: Seen, site: Site) -> bool:
    calls = seen.get(point_of(site), [])
    return len(calls) == 1 and calls[0] is not None and calls[0].ndim > 1


def _width(seen: Seen, site: Site) -> int:
    return 0 if site.kind == "pattern" else seen[point_of(site)][0].shape[-1] // (site.heads or 1)


def _moved(seen: Seen, other: Seen, site: Site) -> Bool[np.ndarray, " token"]:
    """Which tokens depend on the pixels."""
    first, second = seen[point_of(site)][0], other[point_of(site)][0]
    if first.shape != second.shape:
        raise ValueError(f"How many tokens {site.name} has depends on the pixels, so there is no fixed token table.")
    return (first != second).any(-1).flatten().numpy()


def _equal(first: list[Any], second: list[Any]) -> bool:
    return first[0] is not None and torch.equal(first[0], second[0])


def _feeds(output: Float[Tensor, "... d"] | None, arrived: Float[Tensor, "token d"]) -> bool:
    """Whether each of the LLM's visual tokens is, up to scale, a row of a module's output."""
    if output is None or not len(arrived) or output.ndim < 2 or output.shape[-1] != arrived.shape[-1]:
        return False
    rows, arrived = (torch.nn.functional.normalize(t.flatten(0, -2).float(), dim=-1) for t in (output, arrived))
    return bool(((arrived @ rows.T).amax(-1) > 0.9999).all())


def _reversed(hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    return hidden.flip(-1)
