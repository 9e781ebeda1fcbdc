"""Data as one model takes it: batches of inputs, each with its samples' token tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy import prompts
from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.family import Processed
from vlmscope.anatomy.shapes import RememberingImageProcessor, image_settings
from vlmscope.anatomy.tables import Encoded
from vlmscope.anatomy.templates import preamble_of
from vlmscope.data import Samples
from vlmscope.data.columns import column_key
from vlmscope.data.images import Picture, fingerprint, noise_image, open_image, picture_id
from vlmscope.graph.layout import Layout

_REMEMBERED, _REMEMBERED_SIZES = 256, 32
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
    """`Samples`, which can be batched in any way, or a processor's output, which is one batch.

    It can hold just some `rows` of the data, even repeatedly.
    """

    def __init__(self, anatomy: Anatomy, data: Any, progress: bool = False, rows: list[int] | None = None) -> None:
        self.anatomy = anatomy
        self.data = data
        self.samples = data if isinstance(data, Samples) else None
        if rows is not None and self.samples is None:
            raise ValueError(
                "A processor's output is one batch, whose rows cannot be repeated or left out, as one donor for all "
                "rows and skip_empty need. Use vs.Samples."
            )
        if rows is not None:
            self.samples = data[rows]
        self._prompts: dict[Any, Prompt] = {}
        self._latest: tuple[list[int], Encoded] | None = None
        self._by_sizes: dict[Any, Encoded] = {}
        self._digests: dict[int, str] = {}
        needed = "input_ids" if anatomy.family.llm else "pixel_values"
        if self.samples is not None:
            if anatomy.processor is None:
                raise ValueError("Samples need a processor. Pass processor= to vs.wrap, or run on processed inputs.")
            self._sizes = self.samples.image_sizes(progress)
            if anatomy.family.vision is None and any(self._sizes):
                raise ValueError(
                    f"{anatomy.name} is a language model, and would not see the samples' pictures. To give it their "
                    "text alone, use data.assign(image=None)."
                )
            self._settings, self._context = image_settings(anatomy.processor), anatomy.context
        elif isinstance(data, Mapping) and isinstance(data.get(needed), torch.Tensor):
            if videos := [name for name in data if "video" in name]:
                raise ValueError(f"The inputs hold {videos[0]}, and vlmscope takes still images only.")
            inputs = prompts.with_pixels_in(self.anatomy.pixel_dtype, prompts.pad_left(data))
            self._whole = self._tabled(inputs, None, [0] * len(data[needed]), partial(_jittered, inputs))
        else:
            raise TypeError(
                f"Data is vs.Samples, or what a processor returned with return_tensors='pt' (it needs {needed}), "
                f"not {type(data).__name__}. Read a table or chats with vs.Samples.read."
            )
        self.rows = list(range(len(self))) if rows is None else rows
        """The number that each row has in the data."""

    def __len__(self) -> int:
        return len(self._whole if self.samples is None else self.samples)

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

    @cached_property
    def preamble(self) -> str:
        """The text that the chat template puts before a question."""
        return preamble_of(self.anatomy.processor)

    @property
    def has_responses(self) -> bool:
        return self.samples is not None and any(self.samples.columns.get("response", ()))

    def image_count(self, row: int) -> int:
        return len(self._sizes[row])

    def pixel_count(self, row: int) -> int:
        """Of the row's pictures as they are decoded, before the processor shrinks them."""
        return 0 if self.samples is None else sum(width * height for width, height in self._sizes[row])

    def pictures(self, row: int) -> tuple[Any, ...]:
        """Equal for rows with the same images, and empty for a row with none. Processed images all differ."""
        if self.samples is None:
            return ((id(self), row),) if self._whole.slots["vision"] else ()
        return tuple(map(self._name, self.samples.pictures(row)))

    def _name(self, picture: Picture) -> str:
        if id(picture) not in self._digests:
            self._digests[id(picture)] = fingerprint(picture)
        return self._digests[id(picture)]

    def encode(self, rows: list[int]) -> Encoded:
        """Return the rows as one left-padded batch, with their pictures processed.

        A processor's output comes whole, as many times over as it takes to make that many rows.
        """
        if self.samples is None:
            return self._repeated(max(len(rows) // len(self), 1))
        if self._latest and self._latest[0] == rows:
            return self._latest[1]
        images = [self._opened(row) for row in rows]
        inputs, responses = _processed(self.anatomy, self.samples, self.anatomy.processor, rows, images)
        sizes = [self._sizes[row] for row in rows]
        alone = partial(_alone, self.anatomy, self.samples, rows)
        return self._tabled(
            prompts.with_pixels_in(self.anatomy.pixel_dtype, inputs),
            sizes,
            responses,
            self._noise_maker(rows),
            alone=alone,
        )

    def encode_text(self, rows: list[int]) -> dict[str, Any]:
        """The same inputs without the pixels, for which no picture is opened."""
        if self.samples is None:
            return _without_pixels(self.encode(rows).inputs)
        return prompts.stacked([self.prompt(row).inputs for row in rows], self.anatomy.processor.tokenizer.pad_token_id)

    def continued(self, inputs: dict[str, Any], dropped: list[int], added: list[tuple[int, ...]]) -> dict[str, Any]:
        """Return a batch in which each row has lost its last `dropped` tokens, and goes on with the `added` ones."""
        if "position_ids" in inputs:
            raise ValueError("Inputs that bring their own position_ids cannot be continued. Leave those out.")
        placeholders = {token for ids in added for token in ids}.intersection(self.anatomy.placeholders)
        if placeholders:
            raise ValueError(
                f"The text holds token {min(placeholders)}, which stands for an image and cannot be fed back as text. "
                f"In generate, pass suppress_tokens={sorted(placeholders)}."
            )
        pad = getattr(self.anatomy.tokenizer, "pad_token_id", None) or 0
        return prompts.continued(inputs, dropped, added, pad, self.anatomy.family.response_type)

    def prompt_key(self, row: int) -> Any:
        """Equal for rows with the same `prompt`."""
        if self.samples is None:
            return self._whole.table_key(row)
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
        return {space: replace(layout, source=self.source(row)) for space, layout in self.prompt(row).layouts.items()}

    def source(self, row: int) -> tuple[Samples, int] | None:
        return None if self.samples is None else (self.data, self.rows[row])

    def _repeated(self, copies: int) -> Encoded:
        if copies == 1:
            return self._whole
        if not self.repeats:
            raise ValueError(
                "These inputs hold lists or position_ids, so they cannot be repeated, as the gradient of an answer of "
                "several tokens needs. Use vs.Samples."
            )
        given = self._whole.inputs
        inputs = {name: torch.cat([one] * copies) if torch.is_tensor(one) else one for name, one in given.items()}
        return self._tabled(inputs, None, [0] * copies * len(self), partial(_jittered, inputs))

    def _new_prompt(self, row: int) -> Prompt:
        assert self.samples is not None
        limit = self._context
        if limit and (length := len(str(self.samples.texts(row)))) > _LONGEST_TOKEN * limit:
            raise ValueError(f"Sample {row} has {length:,} characters, past this model's context of {limit} tokens.")
        # A discovered model's sites are confirmed on real pixels, and a language model has none to spare.
        if self.anatomy.discovered or self.anatomy.family.vision is None:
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
        inputs, responses = _processed(
            self.anatomy, self.samples, images.within(self.anatomy.processor), [row], [pictures]
        )
        sizes, with_noise = self._sizes[row], self._noise_maker([row])
        if images.has_real_pixels:
            self._latest = (
                [row],
                self._tabled(prompts.with_pixels_in(self.anatomy.pixel_dtype, inputs), [sizes], responses, with_noise),
            )
            return self._latest[1]
        encoded = self._tabled(inputs, [sizes], responses, with_noise, self._by_sizes.get(sizes))
        if len(self._by_sizes) == _REMEMBERED_SIZES:
            self._by_sizes.clear()
        self._by_sizes[sizes] = encoded
        return encoded

    def _opened(self, row: int) -> list[Any]:
        assert self.samples is not None
        return list(map(open_image, self.samples.pictures(row)))

    def _noise_maker(self, rows: list[int]) -> Callable[[int], dict[str, Any]]:
        """It does not refer to the feed, whose batches would then keep their pixels until the next collection."""
        return partial(_with_noise, self.anatomy, self.samples, rows, [self._sizes[row] for row in rows])

    def _tabled(
        self,
        inputs: dict[str, Any],
        sizes: Any,
        responses: list[int],
        with_noise: Any,
        like: Encoded | None = None,
        alone: Any = None,
    ) -> Encoded:
        processed = Processed(inputs, self.anatomy.model.config, self.anatomy.processor, sizes, with_noise, alone)
        self.anatomy.confirm(processed)
        return Encoded(self.anatomy.family, processed, self.anatomy.placeholders, responses, like)


def _processed(
    anatomy: Anatomy, samples: Any, processor: Any, rows: list[int], images: list[list[Any]]
) -> tuple[dict[str, Any], list[int]]:
    """The inputs, and the length of each row's response."""
    family = anatomy.family
    if family.llm is None:
        return prompts.encode_images(processor, rows, images), []
    return prompts.encode_chats(processor, samples, rows, images, family.placeholder, family.response_type)


def _with_noise(anatomy: Anatomy, samples: Any, rows: list[int], sizes: list[Any], seed: int) -> dict[str, Any]:
    images = [[noise_image(size, seed) for size in row] for row in sizes]
    return prompts.with_pixels_in(anatomy.pixel_dtype, _processed(anatomy, samples, anatomy.processor, rows, images)[0])


def _alone(anatomy: Anatomy, samples: Any, rows: list[int], place: int, pictures: list[Any]) -> dict[str, Any]:
    return _processed(anatomy, samples, anatomy.processor, [rows[place]], [pictures])[0]


def _without_pixels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in inputs.items() if "pixel" not in name and name not in prompts.pixels_of(inputs)
    }


def _jittered(inputs: dict[str, Any], seed: int) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(seed)
    noisy = {
        name: value + torch.randn(value.shape, generator=generator).to(value)
        for name, value in prompts.pixels_of(inputs).items()
    }
    return inputs | noisy
