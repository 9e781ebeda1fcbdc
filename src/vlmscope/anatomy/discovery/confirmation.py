"""A family for a model that has none, made of what real forward passes show. Nothing is kept on a guess.

Two passes with different pixels show which sites run, in what order, and which tokens stand for pixels. `measuring`
finds where in the picture those lie.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from vlmscope.anatomy.discovery.block_parts import refuted_parts
from vlmscope.anatomy.discovery.coordinates import Chart, Process, chart_of
from vlmscope.anatomy.discovery.measuring import Measured, measure
from vlmscope.anatomy.discovery.towers import PATHS_HELP, guess_towers
from vlmscope.anatomy.family import Family, Processed, Size
from vlmscope.anatomy.geometry import ImageTokens, Run
from vlmscope.anatomy.inputs.clips import frames_per_token
from vlmscope.anatomy.inputs.prompts import with_pixels_in
from vlmscope.anatomy.inputs.shapes import image_settings
from vlmscope.anatomy.observing.abridging import tuple_length
from vlmscope.anatomy.observing.memory import OUT_OF_MEMORY
from vlmscope.anatomy.observing.observe import Point, Seen, observe, point_of
from vlmscope.anatomy.structure.site import Site
from vlmscope.anatomy.structure.sites import find_sites
from vlmscope.anatomy.structure.unembedding import gives_logits
from vlmscope.data.images import noise_image


class Discovered:
    """`family` and `sites` are guesses until `confirm` has seen a sample with an image."""

    def __init__(self, model: Any, paths: Mapping[str, str]) -> None:
        self.model = model
        vision, llm = guess_towers(model, paths)
        # A processor for learned queries puts their placeholders in by itself.
        marks: Any = {
            "markers": _markers(model.config),
            "placeholder": "" if hasattr(model.config, "num_query_tokens") else None,
        }
        self.family = Family(self.geometry, vision, paths.get("projector"), llm, **marks)
        self.sites = find_sites(model, self.family)
        self.placeholders: list[int] = []
        self.confirmed = self.bypassed = self.has_seen_video = False
        self.is_causal, self.first_fork = False, 0
        """Whether the LLM's tokens attend only to earlier ones, and from which of its sites the stream is untouched
        between blocks."""
        self.has_lens = False
        """Whether its final norm and its head alone make the logits."""
        self.earned: dict[Any, frozenset[str]] = {}
        """The shortcuts that trials have confirmed."""
        self._tuples: dict[str, int] = {}
        self._measured: dict[Any, list[ImageTokens]] = {}
        self._by_chart: dict[str, list[tuple[Chart, list[ImageTokens]]]] = {}

    def confirm(self, batch: Processed) -> None:
        first, second = batch.with_noise(0), batch.with_noise(1)
        blocks = [site for site in self.sites.values() if site.name == site.block]
        points = [*map(point_of, self.sites.values()), *((path, "output") for path in self._other_modules())]
        points += [(block.path, "input") for block in blocks]
        with ExitStack() as stack:
            for path in (block.path for block in blocks if block.space == "vision"):
                stack.enter_context(self.model.get_submodule(path).register_forward_hook(partial(self._note, path)))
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
        parts = {name: site for name, site in self.sites.items() if site.block is None or site.block in self.sites}
        wrong = refuted_parts(self.model, parts, first, seen)
        self.sites = {name: site for name, site in parts.items() if name not in wrong}
        self._mark_unused(first)
        if self.family.llm:
            self._confirm_stream(first, seen)
        if "projector" in self.sites:
            cut = {point_of(self.sites["projector"]): torch.zeros_like}
            self.bypassed = not torch.equal(self._output(first, cut), self._output(second, cut))
        self.confirmed = True

    def geometry(self, batch: Processed) -> list[ImageTokens]:
        """Measured one sample at a time, and once for all sizes of picture that the processor makes the same of."""
        if batch.sizes is None or batch.alone is None:
            if len(batch.inputs.get("input_ids" if self.family.llm else "pixel_values", ())) > 1:
                raise ValueError(
                    "A model with no family runs one sample at a time. Pass vs.Samples, or a batch of one."
                )
            reason = "a processor's output no longer shows where its pixels came from. Use vs.Samples"
            return [ImageTokens(**self._unplaced(list(map(batch.with_noise, (0, 1))), reason), whole=False)]
        images = []
        settings = image_settings(batch.processor)
        for row, sizes in enumerate(batch.sizes):
            span = (
                frames_per_token(batch.processor)
                if batch.times and any(one is not None for one in batch.times[row])
                else 0
            )
            if sizes and (settings, sizes, span) not in self._measured:
                self._measured[settings, sizes, span] = self._recall_or_measure(partial(batch.alone, row), sizes, span)
            images += self._measured[settings, sizes, span] if sizes else []
        return images

    def confirm_video(self, batch: Processed) -> None:
        """Find the placeholders of a clip, and require that it takes a picture's way through the model."""
        first, second = batch.with_noise(0), batch.with_noise(1)
        points = list(map(point_of, self._entries()))
        seen, other = (observe(self.model, inputs, points, until=points[-1]) for inputs in (first, second))
        for site in self._entries():
            if not (_once(seen, site) and _moved(seen, other, site).any()):
                raise ValueError(
                    f"This {self.model.config.model_type!r} model does not take a video through {site.name} once, as "
                    "it does a picture, so its tokens cannot be followed. Give the frames as pictures."
                )
        visual = _moved(seen, other, self.sites["llm.embed"])
        self.placeholders = np.union1d(self.placeholders, first["input_ids"][0].numpy()[visual]).tolist()
        self.has_seen_video = True

    def forget_geometry(self) -> None:
        self._measured.clear()
        self._by_chart.clear()

    def _recall_or_measure(self, process: Process, sizes: tuple[Size, ...], span: int) -> list[ImageTokens]:
        """`span` is how many frames share their tokens, or 0 for still pictures."""
        chart = chart_of(process, sizes)
        alike = self._by_chart.setdefault(f"{chart.shapes} {span}", [])
        for known, images in alike:
            if chart.matches(known):
                return images
        images = [replace(image, frames=span) for image in self._measure(process, sizes, max(span, 1))]
        # What could not be measured on one size, as on a thumbnail, may well be on another.
        if not images[0].vision.unplaced:
            alike.append((chart, images))
        return images

    def _measure(self, process: Process, sizes: tuple[Size, ...], span: int) -> list[ImageTokens]:
        first, *others = self._entries()
        blocks = [site for site in self.sites.values() if site.name == site.block and site.space == "vision"]
        try:
            by_space = measure(self.model, [first, *blocks[-1:], *others], blocks, self._tuples, process, sizes, span)
        except (ValueError, RuntimeError, TypeError, IndexError, KeyError, AttributeError) as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise
            fault = f"it does not run with its vision blocks passed over ({type(error).__name__}: {error})"
            by_space = dict.fromkeys((site.space for site in self._entries()), fault)
        noise = [with_pixels_in(self.model.dtype, process([noise_image(size, n) for size in sizes])) for n in (0, 1)]
        llm = by_space.get("llm")
        if isinstance(llm, Measured):
            slots = np.isin(noise[0]["input_ids"][0], self.placeholders)
            by_space["llm"] = Measured(llm.run[slots], llm.image[slots])

        placed = {space: measured for space, measured in by_space.items() if isinstance(measured, Measured)}
        if len(placed) == len(by_space) and all((np.diff(measured.image) >= 0).all() for measured in placed.values()):
            return [
                ImageTokens(**{space: measured.run[measured.image == number] for space, measured in placed.items()})  # type: ignore[arg-type]
                for number in range(0, len(sizes), span)
            ]
        reason = next(
            (outcome for outcome in by_space.values() if isinstance(outcome, str)),
            "the tokens of its pictures are mixed",
        )
        runs: Any = self._unplaced(noise, reason) | (
            {space: measured.run for space, measured in placed.items()} if not sizes[span:] else {}
        )
        return [ImageTokens(**runs, whole=not sizes[span:])]

    def _entries(self) -> list[Site]:
        return [self.sites[name] for name in ("vision.embed", "projector", "llm.embed") if name in self.sites]

    def _unplaced(self, inputs: list[Any], reason: str) -> dict[str, Any]:
        """By space, which tokens depend on the pixels, from two passes with different ones."""
        points = list(map(point_of, self._entries()))
        seen, other = (observe(self.model, batch, points, until=points[-1]) for batch in inputs)
        reason = f"this {self.model.config.model_type!r} model's tokens have no known place, since {reason}."
        runs = {}
        for site in self._entries():
            # A site is a module's first call, so no later call may see the pixels.
            later = zip(
                seen.get(point_of(site), [None] * 2)[1:], other.get(point_of(site), [None] * 2)[1:], strict=True
            )
            self._require(all(_equal([a], [b]) for a, b in later), f"with these images {site.name} does not run once")
            moved = _moved(seen, other, site)
            first = seen[point_of(site)][0]
            if site.space == "llm":
                moved = moved[np.isin(inputs[0]["input_ids"][0], self.placeholders)]
            rows = len(first) if first.ndim > 2 and site.space == "vision" else 1
            window = np.arange(rows).repeat(len(moved) // rows)
            kinds = np.where(moved, "visual", "filler")
            nowhere = np.full((len(moved), 4), np.nan)
            runs[site.space] = Run(kinds, np.full(len(moved), -1), window, nowhere, f"{reason} tokens.visual works.")
        return runs

    def _confirm_llm(self, inputs: Mapping[str, Any], seen: Seen, other: Seen) -> None:
        embed = self.sites["llm.embed"]
        ids = inputs["input_ids"]
        order = list(seen)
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
        # Some models add the features to an embedding, which the difference between the two passes leaves out.
        arrived = _change(seen, other, point_of(embed))
        outputs = (point for point in between if point[1] == "output")
        assert arrived is not None
        feeding = [point[0] for point in outputs if _feeds(_change(seen, other, point), arrived[0, visual])]
        if named is not None:
            site = self.sites["projector"]
            self._require(point_of(site) in between and _moved(seen, other, site).any(), f"{named} is no projector")
        elif feeding:
            self.sites["projector"] = Site("projector", "projector", feeding[-1], "output")

    def _confirm_stream(self, inputs: Mapping[str, Any], seen: Seen) -> None:
        """Some models add the image between blocks. Some let its tokens attend both ways, as a change to the last of
        them shows."""
        embed = self.sites["llm.embed"]
        blocks = [s for s in self.sites.values() if s.name == s.block and s.space == "llm"]
        gaps = [n for n, (a, b) in enumerate(pairwise(blocks)) if not _equal(seen[point_of(a)], seen[b.path, "input"])]
        self.first_fork = max(gaps, default=-2) + 2
        if "logits" in self.sites:
            ends = [seen[point_of(site)][0] for site in (blocks[-1], self.sites["logits"])]
            self.has_lens = gives_logits(self.model, self.sites, *ends)
        columns = np.flatnonzero(np.isin(inputs["input_ids"][0], self.placeholders))
        if len(columns):
            column = int(columns[-1])
            end = point_of(blocks[-1])
            change = {point_of(embed): lambda hidden: hidden[:, column].neg_()}
            changed = observe(self.model, inputs, [end], change, end)[end][0][:, :column]
            plain = seen[end][0][:, :column]
            # A mixture of experts batches the tokens anew, which changes their rounding.
            error = (changed.float() - plain).norm(dim=-1) / plain.float().norm(dim=-1)
            self.is_causal = bool(error.max() < 1e-5)

    def _note(self, path: str, module: Any, args: Any, output: Any) -> None:
        self._tuples[path] = tuple_length(output)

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
        plain = self._output(inputs)
        vision = [site for site in self.sites.values() if site.space == "vision"]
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
            towers = {"vision": self.family.vision, "llm": self.family.llm}
            paths = {name: tower.blocks[0] for name, tower in towers.items() if tower}
            raise ValueError(
                f"A forward pass refutes {paths} for this {self.model.config.model_type!r} model: {fault}. {PATHS_HELP}"
            )


def _markers(config: Any) -> tuple[str | None, str | None]:
    pairs = [("vision_start", "vision_end"), ("image_start", "image_end"), ("boi", "eoi")]
    named = ((f"{start}_token_id", f"{end}_token_id") for start, end in pairs)
    return next((pair for pair in named if all(getattr(config, name, None) for name in pair)), (None, None))


def _once(seen: Seen, site: Site) -> bool:
    calls = seen.get(point_of(site), [])
    return len(calls) == 1 and calls[0] is not None and calls[0].ndim > 1


def _width(seen: Seen, site: Site) -> int:
    return (
        site.width
        if site.in_kernel or site.kind in ("pattern", "result")
        else seen[point_of(site)][0].shape[-1] // (site.heads or 1)
    )


def _moved(seen: Seen, other: Seen, site: Site) -> Bool[np.ndarray, " token"]:
    """Which tokens depend on the pixels."""
    first, second = seen[point_of(site)][0], other[point_of(site)][0]
    if first.shape != second.shape:
        raise ValueError(f"How many tokens {site.name} has depends on the pixels, so there is no fixed token table.")
    return (first != second).any(-1).flatten().numpy()


def _equal(first: list[Any], second: list[Any]) -> bool:
    return first[0] is not None and torch.equal(first[0], second[0])


def _change(seen: Seen, other: Seen, point: Point) -> Tensor | None:
    first, second = seen[point][0], other.get(point, [None])[0]
    return None if first is None or getattr(second, "shape", None) != first.shape else first.float() - second


def _feeds(output: Float[Tensor, "... d"] | None, arrived: Float[Tensor, "token d"]) -> bool:
    """Whether each of the LLM's visual tokens is, up to scale, a row of a module's output."""
    if output is None or not len(arrived) or output.ndim < 2 or output.shape[-1] != arrived.shape[-1]:
        return False
    rows, arrived = (torch.nn.functional.normalize(t.flatten(0, -2).float(), dim=-1) for t in (output, arrived))
    return bool(((arrived @ rows.T).amax(-1) > 0.999).all())


def _reversed(hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    return hidden.flip(-1)
