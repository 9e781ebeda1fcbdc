"""Data as one model takes it: batches of inputs, each with its samples' token tables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy import prompts
from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.family import Processed
from vlmscope.anatomy.tables import Batch, build_batch
from vlmscope.data import Samples
from vlmscope.data.columns import column_key
from vlmscope.data.images import Picture, fingerprint, noise_image, open_image, picture_id
from vlmscope.graph.layout import Layout

_REMEMBERED = 256
_LONGEST_TOKEN = 32
"""In characters, on average. A text that is longer still is not worth tokenising."""


class Feed:
    """`Samples`, which can be batched in any way, or a processor's output, which is one batch."""

    def __init__(self, anatomy: Anatomy, data: Any) -> None:
        self.anatomy = anatomy
        self.samples = data if isinstance(data, Samples) else None
        self._seen: dict[Any, dict[str, Layout]] = {}
        self._latest: tuple[list[int], Batch] | None = None
        self._digests: dict[int, str] = {}
        needed = "input_ids" if anatomy.family.llm else "pixel_values"
        if self.samples is not None:
            if anatomy.processor is None:
                raise ValueError("Samples need a processor. Pass processor= to vs.wrap, or run on processed inputs.")
            self._sizes = self.samples.image_sizes()
        elif isinstance(data, Mapping) and isinstance(data.get(needed), torch.Tensor):
            if videos := [name for name in data if "video" in name]:
                raise ValueError(f"The inputs hold {videos[0]}, and vlmscope takes still images only.")
            inputs = self._cast(prompts.pad_left(data))
            self._whole = self._tabled(inputs, None, [0] * len(data[needed]), partial(_jittered, inputs))
        else:
            raise TypeError(
                f"Data is vs.Samples, or what a processor returned with return_tensors='pt' (it needs {needed}), "
                f"not {type(data).__name__}. Read a table or chats with vs.Samples.read."
            )

    def __len__(self) -> int:
        return len(self._whole.layouts if self.samples is None else self.samples)

    def coordinates(self) -> dict[str, np.ndarray]:
        """The data's columns, and a `picture_id` by which a split keeps copies of a picture together."""
        if self.samples is None:
            return {}
        ids = [picture_id(self.pictures(row)) for row in range(len(self))]
        return {"picture_id": np.array(ids)} | self.samples.coordinates()

    def text_columns(self) -> set[str]:
        columns = self.samples.columns if self.samples else {}
        texts = {column_key(name) for name, cells in columns.items() if any(isinstance(cell, str) for cell in cells)}
        return texts - {"image", "prompt"}

    @property
    def repeats(self) -> bool:
        """Whether a batch can be repeated by repeating each of its tensors along the first axis."""
        given = {} if self.samples else self._whole.inputs
        return "position_ids" not in given and not any(isinstance(value, list | tuple) for value in given.values())

    def image_count(self, row: int) -> int:
        return len(self._sizes[row])

    def pictures(self, row: int) -> tuple[Any, ...]:
        """Equal for rows with the same images, and empty for a row with none. Processed images all differ."""
        if self.samples is None:
            return ((id(self), row),) * bool(self._whole.slots["vision"])
        return tuple(map(self._name, self.samples.pictures(row)))

    def _name(self, picture: Picture) -> str:
        if id(picture) not in self._digests:
            self._digests[id(picture)] = fingerprint(picture)
        return self._digests[id(picture)]

    def batch(self, rows: list[int]) -> Batch:
        if self.samples is None:
            return self._whole
        if self._latest and self._latest[0] == rows:
            return self._latest[1]
        inputs, responses = self._encode(rows, None)
        batch = self._tabled(inputs, [self._sizes[row] for row in rows], responses, lambda n: self._encode(rows, n)[0])
        return replace(batch, layouts=[self._of_row(own, row) for own, row in zip(batch.layouts, rows, strict=True)])

    def layouts(self, row: int) -> dict[str, Layout]:
        """One sample's tables. They depend on its text and its images' sizes alone, so most need no processing."""
        if self.samples is None:
            return self._whole.layouts[row]
        key = (self._sizes[row], self.samples.texts(row))
        if key not in self._seen:
            if len(self._seen) == _REMEMBERED:
                del self._seen[next(iter(self._seen))]
            limit = self.anatomy.context
            if limit and (length := len(str(key[1]))) > _LONGEST_TOKEN * limit:
                raise ValueError(
                    f"Sample {row} has {length:,} characters, past this model's context of {limit} tokens."
                )
            self._latest = [row], self.batch([row])
            if limit and (length := len(self._latest[1].layouts[0].get("llm", ()))) > limit:
                raise ValueError(f"Sample {row} makes {length} tokens, past this model's context of {limit}.")
            self._seen[key] = self._latest[1].layouts[0]
        return self._of_row(self._seen[key], row)

    def _encode(self, rows: list[int], noise: int | None) -> tuple[dict[str, Any], list[int]]:
        """With a seed in `noise`, pictures of noise stand in for the real ones."""
        assert self.samples is not None
        family, processor = self.anatomy.family, self.anatomy.processor
        if noise is None:
            images = [list(map(open_image, self.samples.pictures(row))) for row in rows]
        else:
            images = [[noise_image(size, noise) for size in self._sizes[row]] for row in rows]
        if family.llm is None:
            return self._cast(prompts.encode_images(processor, rows, images)), []
        options = family.placeholder, family.response_type
        inputs, responses = prompts.encode_chats(processor, self.samples, rows, images, *options)
        return self._cast(inputs), responses

    def _cast(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs | {name: value.to(self.anatomy.model.dtype) for name, value in _pixels(inputs).items()}

    def _of_row(self, layouts: dict[str, Layout], row: int) -> dict[str, Layout]:
        assert self.samples is not None
        return {space: replace(layout, source=(self.samples, row)) for space, layout in layouts.items()}

    def _tabled(self, inputs: dict[str, Any], sizes: Any, responses: list[int], with_noise: Any) -> Batch:
        processed = Processed(inputs, self.anatomy.model.config, self.anatomy.processor, sizes, with_noise)
        self.anatomy.confirm(processed)
        return build_batch(self.anatomy.family, processed, self.anatomy.placeholders, responses)


def _pixels(inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    return {
        name: value
        for name, value in tensors.items()
        if value.is_floating_point() and value.ndim > 1 and "mask" not in name
    }


def _jittered(inputs: dict[str, Any], seed: int) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(seed)
    noisy = {
        name: value + torch.randn(value.shape, generator=generator).to(value) for name, value in _pixels(inputs).items()
    }
    return inputs | noisy
