"""The `geometry` of a discovered family, which measures each new size of picture and remembers the result."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from vlmscope.anatomy.discovery.coordinates import Process, chart_of
from vlmscope.anatomy.discovery.measuring import Measured, measure
from vlmscope.anatomy.discovery.pairs import Pair, entries, refutation
from vlmscope.anatomy.family import Family, Processed, Size
from vlmscope.anatomy.geometry import ImageTokens, Run
from vlmscope.anatomy.inputs.clips import frames_per_token
from vlmscope.anatomy.inputs.prompts import with_pixels_in
from vlmscope.anatomy.inputs.shapes import image_settings
from vlmscope.anatomy.observing.memory import OUT_OF_MEMORY
from vlmscope.anatomy.observing.observe import point_of
from vlmscope.anatomy.structure.site import Site
from vlmscope.data.images import noise_image


@dataclass(frozen=True, eq=False)
class MeasuredGeometry:
    """In its methods, `span` is how many frames share their tokens, or 0 for still pictures."""

    model: Any
    family: Family
    sites: dict[str, Site]
    tuple_lengths: dict[str, int]
    """The form of each vision block's output, by its path."""
    remembered: dict[Any, Any]

    def __call__(self, batch: Processed) -> list[ImageTokens]:
        """Measure one sample at a time."""
        if batch.sizes is None or batch.alone is None:
            return self._of_processed(batch)
        images = []
        settings = image_settings(batch.processor)
        for row, sizes in enumerate(batch.sizes):
            if not sizes:
                continue
            has_frames = batch.times is not None and any(time is not None for time in batch.times[row])
            span = frames_per_token(batch.processor) if has_frames else 0
            key = (settings, sizes, span)
            if key not in self.remembered:
                self.remembered[key] = self._recall_or_measure(partial(batch.alone, row), sizes, span)
            images += self.remembered[key]
        return images

    def _of_processed(self, batch: Processed) -> list[ImageTokens]:
        if len(batch.inputs.get("input_ids" if self.family.llm else "pixel_values", ())) > 1:
            raise ValueError("A model with no family runs one sample at a time. Pass vs.Samples, or a batch of one.")
        reason = "a processor's output no longer shows where its pixels came from. Use vs.Samples"
        runs = self._unplaced([batch.with_noise(0), batch.with_noise(1)], reason)
        return [_image_tokens(runs, whole=False)]

    def _recall_or_measure(self, process: Process, sizes: tuple[Size, ...], span: int) -> list[ImageTokens]:
        """Measure only once for all the sizes of picture that the processor makes the same of."""
        chart = chart_of(process, sizes)
        alike = self.remembered.setdefault((chart.shapes, span), [])
        for known, images in alike:
            if chart.matches(known):
                return images
        images = [replace(image, frames=span) for image in self._measure(process, sizes, max(span, 1))]
        # What could not be measured on one size, as on a thumbnail, may well be on another.
        if not images[0].vision.unplaced:
            alike.append((chart, images))
        return images

    def _measure(self, process: Process, sizes: tuple[Size, ...], frames: int) -> list[ImageTokens]:
        """Return the tokens of each picture, or of each group of so many `frames`."""
        by_space = self._by_space(process, sizes, frames)
        noise = []
        for seed in (0, 1):
            inputs = process([noise_image(size, seed) for size in sizes])
            noise.append(with_pixels_in(self.model.dtype, inputs))
        llm = by_space.get("llm")
        if isinstance(llm, Measured):
            is_slot = self._is_placeholder(noise[0])
            by_space["llm"] = Measured(llm.run[is_slot], llm.image[is_slot])

        placed = {space: tokens for space, tokens in by_space.items() if isinstance(tokens, Measured)}
        faults = [fault for fault in by_space.values() if isinstance(fault, str)]
        is_in_order = all((np.diff(tokens.image) >= 0).all() for tokens in placed.values())
        if is_in_order and not faults:
            return [
                _image_tokens({space: tokens.run[tokens.image == number] for space, tokens in placed.items()})
                for number in range(0, len(sizes), frames)
            ]

        runs = self._unplaced(noise, faults[0] if faults else "the tokens of its pictures are mixed")
        is_single = len(sizes) <= frames
        if is_single:
            runs |= {space: tokens.run for space, tokens in placed.items()}
        return [_image_tokens(runs, whole=is_single)]

    def _by_space(self, process: Process, sizes: tuple[Size, ...], frames: int) -> dict[str, Measured | str]:
        """Return each space's tokens, or the reason why they have no place."""
        first, *others = entries(self.sites)
        blocks = [site for site in self.sites.values() if site.is_block and site.space == "vision"]
        watched = [first, *blocks[-1:], *others]
        try:
            return measure(self.model, watched, blocks, self.tuple_lengths, process, sizes, frames)
        except (ValueError, RuntimeError, TypeError, IndexError, KeyError, AttributeError) as error:
            if OUT_OF_MEMORY.search(str(error)):
                raise
            fault = f"it does not run with its vision blocks passed over ({type(error).__name__}: {error})"
            return {site.space: fault for site in watched}

    def _unplaced(self, inputs: list[Any], reason: str) -> dict[str, Run]:
        """Return each space's tokens with no boxes. Two inputs with different pixels show which of them are visual."""
        sites = entries(self.sites)
        points = [point_of(site) for site in sites]
        pair = Pair.of(self.model, inputs, points, until=points[-1])
        model_type = self.model.config.model_type
        reason = f"this {model_type!r} model's tokens have no known place, since {reason}. tokens.visual works."
        runs = {}
        for site in sites:
            if pair.sees_pixels_again(site):
                raise refutation(self.model, self.family, f"with these images {site.name} does not run once")
            moved = pair.moved(site)
            if site.space == "llm":
                moved = moved[self._is_placeholder(inputs[0])]
            hidden = pair.activation(site)
            rows = len(hidden) if hidden.ndim > 2 and site.space == "vision" else 1
            runs[site.space] = Run(
                kind=np.where(moved, "visual", "filler"),
                tile=np.full(len(moved), -1),
                window=np.arange(rows).repeat(len(moved) // rows),
                box=np.full((len(moved), 4), np.nan),
                unplaced=reason,
            )
        return runs

    def _is_placeholder(self, inputs: Mapping[str, Any]) -> np.ndarray:
        return np.isin(inputs["input_ids"][0], self.family.placeholder_ids or ())


def _image_tokens(runs: Mapping[str, Run], whole: bool = True) -> ImageTokens:
    return ImageTokens(runs["vision"], runs.get("projector"), runs.get("llm"), whole=whole)
