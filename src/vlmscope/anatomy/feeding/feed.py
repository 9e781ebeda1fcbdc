"""Data as one model takes it: batches of inputs, each with its samples' token tables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.family import Processed
from vlmscope.anatomy.feeding.video import with_frames
from vlmscope.anatomy.inputs import prompts
from vlmscope.anatomy.inputs.clips import frames_per_token
from vlmscope.anatomy.inputs.shapes import RememberingProcessor, image_settings
from vlmscope.anatomy.inputs.tables import Encoded
from vlmscope.anatomy.inputs.templates import preamble_of
from vlmscope.data import Samples
from vlmscope.data.columns import column_key
from vlmscope.data.images import LazyPicture, Picture, fingerprint, noise_image, open_image
from vlmscope.graph.layout import Layout

_REMEMBERED = 256
_REMEMBERED_SIZES = 32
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
        if isinstance(data, Samples) and anatomy.processor is not None:
            data = with_frames(anatomy, data, progress)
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
            self._settings = image_settings(anatomy.processor)
            self._context = anatomy.context
        elif isinstance(data, Mapping) and isinstance(data.get(needed), torch.Tensor):
            videos = [name for name in data if "video" in name]
            if videos and not anatomy.family.video:
                raise ValueError(f"The inputs hold {videos[0]}. Give this model its videos in vs.Samples.")
            inputs = prompts.with_pixels_in(self.anatomy.pixel_dtype, prompts.pad_left(data))
            self._whole = self._with_token_tables(inputs, None, [0] * len(data[needed]), partial(_jittered, inputs))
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
        """Return the data's columns, and the ids by which a split keeps copies of a picture or a video together."""
        if self.samples is None:
            return {}
        ids = [self.samples._picture_id(row, self._name) for row in range(len(self))]
        return {"picture_id": np.array(ids)} | self.samples._film_ids(self._name) | self.samples.coordinates()

    def text_columns(self) -> set[str]:
        columns = self.samples.columns if self.samples else {}
        texts = {column_key(name) for name, cells in columns.items() if any(isinstance(cell, str) for cell in cells)}
        return texts - {"image", "video", "prompt"}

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

    def picture_counts(self, row: int) -> tuple[int, int]:
        """Return how many pictures and frames the row has in all, and how many of them are frames."""
        assert self.samples is not None
        return len(self._sizes[row]), len(self.samples.frame_times(row))

    @cached_property
    def has_clips(self) -> bool:
        if self.samples is None:
            return any("video" in name for name in self.data)
        return self.samples.has_clips

    @property
    def placeholders(self) -> list[int]:
        return self.anatomy.placeholders(self.has_clips)

    @cached_property
    def calls_tower_twice(self) -> bool:
        """Whether some pass has both pictures and a clip, for each of which the model calls its vision tower."""
        video = self.anatomy.family.video
        if not (self.has_clips and video and video.is_apart):
            return False
        if self.samples is None:
            return "pixel_values" in self._whole.inputs
        return any(self.samples.clip(row) and self.samples._stills(row) for row in range(len(self)))

    def frame_names(self, row: int) -> list[tuple[Any, ...]]:
        """Return a name for each frame of a row that has only a clip, or for each group of frames that share tokens.

        Two with the same name have the same features, in whichever clips and places they stand.
        """
        if self.samples is None or not self.samples.clip(row) or self.samples._stills(row):
            return []
        names = list(map(self._name, self.samples.pictures(row)))
        span = frames_per_token(self.anatomy.processor)
        # The longer a clip is, the smaller some processors make its frames.
        layout = self.prompt(row).layouts["vision"]
        grid = layout.box[layout.frame == 0].tobytes()
        return [("frames", *names[start : start + span], grid) for start in range(0, len(names), span)]

    def pixel_count(self, row: int) -> int:
        """Count the pixels of the row's pictures as they are decoded, before the processor shrinks them."""
        return 0 if self.samples is None else sum(width * height for width, height in self._sizes[row])

    def pictures(self, row: int) -> tuple[Any, ...]:
        """Return a key that is equal for rows with the same images, and empty for a row with none.

        Images that the user has processed all count as different.
        """
        if self.samples is None:
            return ((id(self), row),) if self._whole.slots["vision"] else ()
        # A model may be told the times by positions, which no token shows.
        timing = (self._timing(row),) if self.samples.clip(row) else ()
        return (*map(self._name, self.samples.pictures(row)), *timing)

    def _timing(self, row: int) -> Any:
        """Return all that a prompt's tokens and their table take from a clip, beside the size of its frames."""
        clip = self.samples and self.samples.clip(row)
        return clip and (_times_of(self.samples, row), clip._frames.duration, clip._frames.gap)

    def _name(self, picture: Picture) -> str:
        if isinstance(picture, LazyPicture):
            return picture.digest()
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
        alone = partial(_alone, self.anatomy, self.samples, rows)
        inputs = prompts.with_pixels_in(self.anatomy.pixel_dtype, inputs)
        encoded = self._with_token_tables(inputs, rows, responses, self._noise_maker(rows), alone=alone)
        if len(rows) == 1 and self.samples.clip(rows[0]):
            self._latest = rows, encoded  # A long clip's frames are encoded in several passes.
        return encoded

    def encode_text(self, rows: list[int]) -> dict[str, Any]:
        """Return the inputs of `encode` without the pixels, so that no picture is opened."""
        if self.samples is None:
            return _without_pixels(self.encode(rows).inputs)
        return prompts.stacked([self.prompt(row).inputs for row in rows], self.anatomy.processor.tokenizer.pad_token_id)

    def continued(self, inputs: dict[str, Any], dropped: list[int], added: list[tuple[int, ...]]) -> dict[str, Any]:
        """Return a batch in which each row has lost its last `dropped` tokens, and goes on with the `added` ones."""
        if "position_ids" in inputs:
            raise ValueError("Inputs that bring their own position_ids cannot be continued. Leave those out.")
        placeholders = {token for ids in added for token in ids}.intersection(self.placeholders)
        if placeholders:
            raise ValueError(
                f"The text holds token {min(placeholders)}, which stands for an image and cannot be fed back as text. "
                f"In generate, pass suppress_tokens={sorted(placeholders)}."
            )
        pad = getattr(self.anatomy.tokenizer, "pad_token_id", None) or 0
        return prompts.continued(inputs, dropped, added, pad, self.anatomy.family.response_type)

    def prompt_key(self, row: int) -> Any:
        """Return a key that is equal for rows with the same `prompt`."""
        if self.samples is None:
            return self._whole.table_key(row)
        return self._sizes[row], self._timing(row), self.samples._texts(row) if self.anatomy.family.llm else ()

    def prompt(self, row: int) -> Prompt:
        key = self.prompt_key(row)
        prompt = self._prompts.get(key)
        if prompt is None:
            if len(self._prompts) == _REMEMBERED:
                del self._prompts[next(iter(self._prompts))]
            prompt = self._new_prompt(row) if self.samples else Prompt(self._whole.layouts[row], {})
            self._prompts[key] = prompt
        return prompt

    def layouts(self, row: int) -> dict[str, Layout]:
        """Return one sample's token table in each space."""
        return {space: replace(layout, source=self.source(row)) for space, layout in self.prompt(row).layouts.items()}

    def source(self, row: int) -> tuple[Samples, int] | None:
        return None if self.samples is None else (self.data, self.rows[row])

    def _repeated(self, copies: int) -> Encoded:
        """Return a processor's output as one batch of so many copies."""
        if copies == 1:
            return self._whole
        if not self.repeats:
            raise ValueError(
                "These inputs hold lists or position_ids, so they cannot be repeated, as the gradient of an answer of "
                "several tokens needs. Use vs.Samples."
            )
        given = self._whole.inputs
        inputs = {name: torch.cat([one] * copies) if torch.is_tensor(one) else one for name, one in given.items()}
        return self._with_token_tables(inputs, None, [0] * copies * len(self), partial(_jittered, inputs))

    def _new_prompt(self, row: int) -> Prompt:
        assert self.samples is not None
        limit = self._context
        length = len(str(self.samples._texts(row)))
        if limit and length > _LONGEST_TOKEN * limit:
            raise ValueError(f"Sample {row} has {length:,} characters, past this model's context of {limit} tokens.")
        # A geometry is measured on real pixels, and a language model has none to spare.
        if self.anatomy.family.is_measured or self.anatomy.family.vision is None:
            self._latest = [row], self.encode([row])
            encoded = self._latest[1]
        else:
            encoded = self._encode_by_size(row)
        layouts = encoded.layouts[0]
        if limit and len(layouts["llm"]) > limit:
            raise ValueError(f"Sample {row} makes {len(layouts['llm'])} tokens, past this model's context of {limit}.")
        return Prompt(layouts, _without_pixels(encoded.inputs))

    def _encode_by_size(self, row: int) -> Encoded:
        """Encode one row, and process its pictures only if none of their sizes have been seen before."""
        assert self.samples is not None
        remembering = RememberingProcessor(
            self.anatomy.processor,
            self.anatomy.observations.processed_shapes,
            self._sizes[row],
            self.samples._frame_span(row),
            self._settings,
        )
        pictures = remembering.pictures(partial(self._opened, row))
        inputs, responses = _processed(self.anatomy, self.samples, remembering.processor, [row], [pictures])
        with_noise = self._noise_maker([row])
        if remembering.has_real_pixels:
            inputs = prompts.with_pixels_in(self.anatomy.pixel_dtype, inputs)
            self._latest = [row], self._with_token_tables(inputs, [row], responses, with_noise)
            return self._latest[1]
        key = self._sizes[row], self._timing(row)
        encoded = self._with_token_tables(inputs, [row], responses, with_noise, self._by_sizes.get(key))
        if len(self._by_sizes) == _REMEMBERED_SIZES:
            self._by_sizes.clear()
        self._by_sizes[key] = encoded
        return encoded

    def _opened(self, row: int) -> list[Any]:
        assert self.samples is not None
        return list(map(open_image, self.samples.pictures(row)))

    def _noise_maker(self, rows: list[int]) -> Callable[[int], dict[str, Any]]:
        """Return a function from a seed to those rows with noise for pictures.

        It does not refer to the feed, whose batches would then keep their pixels until the next collection.
        """
        return partial(_with_noise, self.anatomy, self.samples, rows, [self._sizes[row] for row in rows])

    def _with_token_tables(
        self,
        inputs: dict[str, Any],
        rows: list[int] | None,
        responses: list[int],
        with_noise: Callable[[int], Mapping[str, Any]],
        like: Encoded | None = None,
        alone: Callable[[int, list[Any]], Mapping[str, Any]] | None = None,
    ) -> Encoded:
        """Return processed inputs as a batch that has its token tables. `rows` is None for a processor's output."""
        sizes = None if rows is None else [self._sizes[row] for row in rows]
        times = [_times_of(self.samples, row) for row in rows] if rows is not None and self.has_clips else None
        config = self.anatomy.model.config
        processed = Processed(inputs, config, self.anatomy.processor, sizes, with_noise, alone, times)
        self.anatomy.learn_from(processed)
        return Encoded(self.anatomy.family, processed, self.placeholders, responses, like)


def _times_of(samples: Any, row: int) -> tuple[float | None, ...]:
    """Return the time of each of a row's pictures and frames in the prompt's order, with None for a still picture."""
    times: list[float | None] = [None] * len(samples._stills(row))
    before = samples._frame_span(row).start
    return (*times[:before], *samples.frame_times(row), *times[before:])


def _processed(
    anatomy: Anatomy, samples: Samples, processor: Any, rows: list[int], images: list[list[Any]]
) -> tuple[dict[str, Any], list[int]]:
    """Return the model's inputs for some rows, and the length of each row's response."""
    family = anatomy.family
    if family.llm is None:
        return prompts.encode_images(processor, rows, images), []
    return prompts.encode_chats(processor, samples, rows, images, family.placeholder, family.response_type)


def _with_noise(anatomy: Anatomy, samples: Any, rows: list[int], sizes: list[Any], seed: int) -> dict[str, Any]:
    images = [[noise_image(size, seed) for size in row] for row in sizes]
    return prompts.with_pixels_in(anatomy.pixel_dtype, _processed(anatomy, samples, anatomy.processor, rows, images)[0])


def _alone(anatomy: Anatomy, samples: Samples, rows: list[int], place: int, pictures: list[Any]) -> dict[str, Any]:
    """Return the inputs of the batch's row at `place`, with other pictures."""
    return _processed(anatomy, samples, anatomy.processor, [rows[place]], [pictures])[0]


def _without_pixels(inputs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in inputs.items() if "pixel" not in name and name not in prompts.pixels_of(inputs)
    }


def _jittered(inputs: dict[str, Any], seed: int) -> dict[str, Any]:
    """Return the inputs with noise added to their pixels."""
    generator = torch.Generator().manual_seed(seed)
    noisy = {
        name: value + torch.randn(value.shape, generator=generator).to(value)
        for name, value in prompts.pixels_of(inputs).items()
    }
    return inputs | noisy
