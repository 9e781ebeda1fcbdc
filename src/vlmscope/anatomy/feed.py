"""Data as one model takes it: batches of inputs, each with its samples' token tables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy import prompts
from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.family import Processed
from vlmscope.anatomy.shapes import RememberingImageProcessor, image_settings
from vlmscope.anatomy.tables import Encoded, with_token_tables
from vlmscope.data import Samples
from vlmscope.data.columns import column_key
from vlmscope.data.images import Picture, fingerprint, noise_image, open_image, picture_id
from vlmscope.graph.layout import Layout

_REMEMBERED = 256
_LONGEST_TOKEN = 32
"""In characters, on average. A text that is longer still is not worth tokenising."""


@dataclass(frozen=True)
class Prompt:
    """What the rows with one text and pictures of the same sizes have in common."""

    layouts: dict[str, Layout]
    """The token table in each space."""
    inputs: dict[str, Any]
    """As a batch of one, without pixels."""
    picked: dict[Any, Any] = field(default_factory=dict)
    """What selectors have made of the tables."""


class Feed:
    """`Samples`, which can be batched in any way, or a processor's output, which is one batch."""

    def __init__(self, anatomy: Anatomy, data: Any, progress: bool = False) -> None:
        self.anatomy = anatomy
        self.samples = data if isinstance(data, Samples) else None
        self._prompts: dict[Any, Prompt] = {}
        self._latest: tuple[list[int], Encoded] | None = None
        self._digests: dict[int, str] = {}
        needed = "input_ids" if anatomy.family.llm else "pixel_values"
        if self.samples is not None:
            if anatomy.processor is None:
                raise ValueError("Samples need a processor. Pass processor= to vs.wrap, or run on processed inputs.")
            self._sizes = self.samples.image_sizes(progress)
            self._settings, self._context = image_settings(anatomy.processor), anatomy.context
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

    def encode(self, rows: list[int]) -> Encoded:
        """The rows as one left-padded batch, with their pictures processed."""
        if self.samples is None:
            return self._whole
        if self._latest and self._latest[0] == rows:
            return self._latest[1]
        images = [self._opened(row) for row in rows]
        inputs, responses = self._processed(self.anatomy.processor, rows, images)
        sizes = [self._sizes[row] for row in rows]
        encoded = self._tabled(self._cast(inputs), sizes, responses, partial(self._with_noise, rows))
        return replace(encoded, layouts=list(map(self._of_row, encoded.layouts, rows)))

    def encode_text(self, rows: list[int]) -> dict[str, Any]:
        """The same inputs without the pixels, for which no picture is opened."""
        if self.samples is None:
            return _without_pixels(self._whole.inputs)
        return prompts.stacked([self.prompt(row).inputs for row in rows], self.anatomy.processor.tokenizer.pad_token_id)

    def prompt_key(self, row: int) -> Any:
        """Equal for rows with the same `prompt`."""
        if self.samples is None:
            return row
        return self._sizes[row], self.samples.texts(row) if self.anatomy.family.llm else ()

    def prompt(self, row: int) -> Prompt:
        if (prompt := self._prompts.get(key := self.prompt_key(row))) is None:
            if len(self._prompts) == _REMEMBERED:
                del self._prompts[next(iter(self._prompts))]
            prompt = self._prompts[key] = (
                self._new_prompt(row) if self.samples else Prompt(self._whole.layouts[row], {})
            )
        return prompt

    def layouts(self, row: int) -> dict[str, Layout]:
        """One sample's token tables."""
        return self._of_row(self.prompt(row).layouts, row)

    def _new_prompt(self, row: int) -> Prompt:
        assert self.samples is not None
        limit = self._context
        if limit and (length := len(str(self.samples.texts(row)))) > _LONGEST_TOKEN * limit:
            raise ValueError(f"Sample {row} has {length:,} characters, past this model's context of {limit} tokens.")
        if self.anatomy.discovered:  # Its sites are confirmed on real pixels.
            self._latest = [row], self.encode([row])
            encoded = self._latest[1]
        else:
            encoded = self._encode_by_size(row)
        if limit and (length := len(encoded.layouts[0]["llm"])) > limit:
            raise ValueError(f"Sample {row} makes {length} tokens, past this model's context of {limit}.")
        return Prompt(encoded.layouts[0], _without_pixels(encoded.inputs))

    def _encode_by_size(self, row: int) -> Encoded:
        images = RememberingImageProcessor(self.anatomy, self._sizes[row], self._settings)
        pictures = images.pictures(partial(self._opened, row))
        inputs, responses = self._processed(images.within(self.anatomy.processor), [row], [pictures])
        encoded = self._tabled(inputs, [self._sizes[row]], responses, partial(self._with_noise, [row]))
        if images.has_real_pixels:
            self._latest = [row], Encoded(self._cast(inputs), [self._of_row(encoded.layouts[0], row)], encoded.slots)
        return encoded

    def _opened(self, row: int) -> list[Any]:
        assert self.samples is not None
        return list(map(open_image, self.samples.pictures(row)))

    def _with_noise(self, rows: list[int], seed: int) -> dict[str, Any]:
        images = [[noise_image(size, seed) for size in self._sizes[row]] for row in rows]
        return self._cast(self._processed(self.anatomy.processor, rows, images)[0])

    def _processed(self, processor: Any, rows: list[int], images: list[list[Any]]) -> tuple[dict[str, Any], list[int]]:
        """The inputs, and the length of each row's response."""
        assert self.samples is not None
        family = self.anatomy.family
        if family.llm is None:
            return prompts.encode_images(processor, rows, images), []
        return prompts.encode_chats(processor, self.samples, rows, images, family.placeholder, family.response_type)

    def _cast(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs | {name: value.to(self.anatomy.model.dtype) for name, value in _pixels(inputs).items()}

    def _of_row(self, layouts: dict[str, Layout], row: int) -> dict[str, Layout]:
        source = None if self.samples is None else (self.samples, row)
        return {space: replace(layout, source=source) for space, layout in layouts.items()}

    def _tabled(self, inputs: dict[str, Any], sizes: Any, responses: list[int], with_noise: Any) -> Encoded:
        processed = Processed(inputs, self.anatomy.model.config, self.anatomy.processor, sizes, with_noise)
        self.anatomy.confirm(processed)
        return with_token_tables(self.anatomy.family, processed, self.anatomy.placeholders, responses)


def _without_pixels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if "pixel" not in name}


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
