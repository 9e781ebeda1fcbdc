"""Assemble a batch's token tables from its family's geometry."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from torch import Tensor

from vlmscope.anatomy.family import Family, Processed
from vlmscope.anatomy.geometry import ImageTokens, Run, join, special
from vlmscope.graph.layout import Layout


class Pictures(NamedTuple):
    """One sample's still pictures and frames, in the prompt's order."""

    sizes: tuple[Any, ...]
    times: tuple[float | None, ...]
    """None for a still picture."""

    def placing(self, images: list[ImageTokens], owners: Int[np.ndarray, " token"]) -> dict[str, Any]:
        """Return the fields of a layout that say where its tokens come from, given which of `images` each is in."""
        times = tuple(time for time in self.times if time is not None)
        places = []
        picture = frame = 0
        for image in images:
            # An odd last frame has its tokens to itself.
            count = min(image.frames, len(times) - frame)
            places.append((picture, frame, frame + count - 1) if count else (picture, -1, -1))
            picture += max(count, 1)
            frame += count
        # The extra last row is where owner -1 points.
        numbers, first, last = np.array([*places, (-1, -1, -1)])[owners].T
        return {"image": numbers, "frame": first, "last_frame": last, "sizes": self.sizes, "times": times}


class Encoded:
    """Some samples as the model takes them. Their token tables are made when they are first needed.

    `like` is another batch whose pictures have the same sizes and times, and so the same geometry.
    """

    def __init__(
        self,
        family: Family,
        batch: Processed,
        placeholders: list[int],
        responses: list[int],
        like: Encoded | None = None,
    ) -> None:
        self.inputs = dict(batch.inputs)
        self._family = family
        self._batch = batch
        self._placeholders = placeholders
        self._responses = responses
        if like is not None:
            self._images = like._images
            self._outside_llm = like._outside_llm

    def __len__(self) -> int:
        return len(self.inputs["input_ids"] if self._family.llm else self._images_by_sample)

    def table_key(self, row: int) -> Any:
        """Return a key that is equal for samples whose token tables differ only in where they lie in the batch."""
        return row if self._family.llm else id(self._images_by_sample[row][0])

    @cached_property
    def layouts(self) -> list[dict[str, Layout]]:
        """For each sample, its token table in each space."""
        samples = [dict(layouts) for layouts in self._outside_llm[0]]
        if self._family.llm is None:
            return samples
        for row, images in enumerate(self._images_by_sample):
            layout = _prompt_layout(self._family, self._batch, row, images, self._placeholders, self._pictures[row])
            samples[row]["llm"] = layout
            layout.kind[len(layout) - self._responses[row] :] = "response"
        return samples

    @property
    def slots(self) -> Counter[str]:
        """How many tokens, padding included, an activation holds in each space but the LLM's."""
        return self._outside_llm[1]

    @cached_property
    def patches(self) -> Int[np.ndarray, " patch"]:
        """The slot of the vision token that each patch of the pixels becomes, or -1."""
        slots = []
        offset = 0
        for image in self._images:
            in_order = np.flatnonzero(~np.isin(image.vision.kind, ["cls", "register"]))
            order = in_order if image.patches is None else image.patches
            slots.append(np.where(order >= 0, order + offset, -1))
            offset += len(image.vision)
        return np.concatenate(slots)

    @cached_property
    def _images(self) -> list[ImageTokens]:
        return self._family.geometry(self._batch) if has_images(self.inputs) else []

    @cached_property
    def _images_by_sample(self) -> list[list[ImageTokens]]:
        if self._family.llm:
            return _assign_to_samples(self._images, self._batch, self._placeholders)
        return [[image] for image in self._images]

    @cached_property
    def _pictures(self) -> list[Pictures]:
        sizes = self._batch.sizes
        times = self._batch.times
        if sizes is None:
            return list(map(_as_the_model_saw, self._images_by_sample))
        if times is None:
            return [Pictures(of_row, (None,) * len(of_row)) for of_row in sizes]
        return [Pictures(*pair) for pair in zip(sizes, times, strict=True)]

    @cached_property
    def _outside_llm(self) -> tuple[list[dict[str, Layout]], Counter[str]]:
        """Each sample's tables outside the LLM, and each space's slots. There a batch counts as one row of tokens."""
        samples: list[dict[str, Layout]] = []
        slots: Counter[str] = Counter()
        known: dict[Any, dict[str, tuple[Layout, int]]] = {}
        for row, images in enumerate(self._images_by_sample):
            pictures = self._pictures[row]
            key = (*map(id, images), pictures if self._batch.sizes else None)
            if key not in known:
                known[key] = self._alone(images, pictures)
            samples.append({space: _moved(layout, slots[space]) for space, (layout, _) in known[key].items()})
            for space, (_, count) in known[key].items():
                slots[space] += count
        return samples, slots

    def _alone(self, images: list[ImageTokens], pictures: Pictures) -> dict[str, tuple[Layout, int]]:
        """Return one sample's tables as if it came first in the batch, each with the slots that it takes."""
        spaces = {
            "vision": [image.vision for image in images],
            "cls": [image.vision[image.vision.kind == "cls"] for image in images],
            "projector": [join([]) if image.projector is None else image.projector for image in images],
        }
        if not self._family.llm:
            spaces["pooled"] = [special("pooled") for _ in images]
        return {space: (_flat_layout(images, runs, pictures), sum(map(len, runs))) for space, runs in spaces.items()}


def has_images(inputs: Mapping[str, Any]) -> bool:
    """Say whether the inputs have pixels, which are their only floating-point tensors."""
    return any(isinstance(value, Tensor) and value.is_floating_point() for value in inputs.values())


def _assign_to_samples(images: list[ImageTokens], batch: Processed, placeholders: list[int]) -> list[list[ImageTokens]]:
    """Give each sample the next images, until its placeholders are filled."""
    wanted = np.isin(batch.inputs["input_ids"], placeholders).sum(-1)
    ends = np.cumsum([0, *(len(image.in_prompt()) for image in images)])
    if wanted.sum() != ends[-1] or not np.isin(wanted.cumsum(), ends).all():
        raise ValueError(
            f"The prompts have {wanted.tolist()} image placeholders, but the images make {np.diff(ends).tolist()} "
            "tokens. Check that the processor and its settings fit this model, and that nothing was truncated."
        )
    bounds = [0, *(np.searchsorted(ends, wanted.cumsum(), side="right") - 1)]
    return [images[start:stop] for start, stop in pairwise(bounds)]


def _as_the_model_saw(images: list[ImageTokens]) -> Pictures:
    """Describe the pictures of a processor's output, which has lost their sizes and their frames' times."""
    each = [image for image in images for _ in range(max(image.frames, 1))]
    sizes = tuple(image.size or (np.nan, np.nan) for image in each)
    return Pictures(sizes, tuple(np.nan if image.frames else None for image in each))


def _flat_layout(images: list[ImageTokens], runs: list[Run], pictures: Pictures) -> Layout:
    """Make one sample's table in a space outside the LLM, of one run for each of its images."""
    run = join(runs)
    owners = np.repeat([n if image.whole else -1 for n, image in enumerate(images)], list(map(len, runs))).astype(int)
    real = np.flatnonzero(run.kind != "padding")
    run = run[real]
    return Layout(
        kind=run.kind,
        tile=run.tile,
        window=run.window,
        box=run.box,
        row=0 * real,
        column=real,
        unplaced=run.unplaced,
        **pictures.placing(images, owners[real]),
    )


def _moved(layout: Layout, offset: int) -> Layout:
    return replace(layout, column=layout.column + offset) if offset else layout


def _prompt_layout(
    family: Family, batch: Processed, row: int, images: list[ImageTokens], placeholders: list[int], pictures: Pictures
) -> Layout:
    """Make a row's table in the LLM. The images' tokens fill the placeholders in order.

    Whatever else lies within an image is its markers.
    """
    columns = np.flatnonzero(batch.inputs["attention_mask"][row])
    ids: Int[np.ndarray, " token"] = batch.inputs["input_ids"][row].numpy()[columns]
    kind = np.full(len(ids), "text", dtype="U9")
    number = np.full(len(ids), -1)
    tile = np.full(len(ids), -1)
    box = np.full((len(ids), 4), np.nan)
    slots = np.flatnonzero(np.isin(ids, placeholders))
    opening, closing = (_token_id(marker, batch) for marker in family.markers)
    runs = [image.in_prompt() for image in images]
    end = 0
    for n, (image, run) in enumerate(zip(images, runs, strict=True)):
        taken = slots[: len(run)]
        slots = slots[len(run) :]
        if image.whole and len(taken):
            # An image starts at the last opening since the one before, and may close within two tokens of its end.
            openings = end + np.flatnonzero(ids[end : taken[0]] == opening)
            start = max(openings, default=taken[0])
            end = taken[-1] + 1
            closings = np.flatnonzero(ids[end : end + 2] == closing)
            if len(closings):
                end += closings[0] + 1
            kind[start:end] = "marker"
            number[start:end] = n
        kind[taken] = run.kind
        tile[taken] = run.tile
        box[taken] = run.box
    return Layout(
        kind=kind,
        tile=tile,
        window=tile,
        box=box,
        row=np.full(len(ids), row),
        column=columns,
        unplaced=join(runs).unplaced,
        ids=ids,
        tokenizer=batch.tokenizer,
        **pictures.placing(images, number),
    )


def _token_id(marker: str | None, batch: Processed) -> int | None:
    """Return a marker's id. The marker is a token, or the attribute of the configuration that holds the id."""
    if marker is None:
        return None
    if hasattr(batch.config, marker):
        return getattr(batch.config, marker)
    if batch.tokenizer is None:
        return None
    number = batch.tokenizer.convert_tokens_to_ids(marker)
    return None if number == batch.tokenizer.unk_token_id else number
