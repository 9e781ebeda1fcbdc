"""What a model family declares: its module paths, and a function from processed inputs to tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from vlmscope.anatomy.geometry import WHOLE, ImageTokens

Size = tuple[int, int]
POOLED = ("pooler_output",)


@dataclass(frozen=True)
class Tower:
    """A stack of blocks. `path` is relative to the model, and the other paths to the tower."""

    path: str
    """Of the tower's module."""
    blocks: tuple[str, ...]
    """The lists of blocks, in the order in which they run."""
    norm: str | None = None
    """The norm after the last block."""
    norm_takes_cls: bool = False
    """Whether the final norm is applied to the CLS token alone."""
    used: int | None = None
    """How many blocks lie before the point where features are taken. The rest, and the norm, are then unused."""
    global_blocks: tuple[int, ...] = ()
    """The blocks that attend over a whole image, rather than within one of its windows."""
    stackable: bool = False
    """Whether each block takes just `[row, token, d]` from the one before, with a mask, positions and a KV cache."""
    reuses_keys: bool = True
    """Whether keys and values are all that later tokens need of earlier ones. A recurrent state is more."""
    skippable: int | None = None
    """How many of the first blocks hand nothing but their output to later ones, if not all."""
    joined_blocks: int = 0
    """After how many of the first blocks the model itself adds to the stream, beside any of `Family.routes`."""
    pools_cls: bool = False
    """Whether an encoder's pooled output is known to come of its CLS token alone."""


@dataclass(frozen=True)
class Processed:
    """One batch after the processor."""

    inputs: Mapping[str, Any]
    """What the processor returned."""
    config: Any
    """The model's configuration."""
    processor: Any
    sizes: list[tuple[Size, ...]] | None
    """The original (width, height) of each sample's pictures and frames, unless the user ran the processor."""
    with_noise: Callable[[int], Mapping[str, Any]]
    """The same batch with other pixels, from a seed."""
    alone: Callable[[int, list[Any]], Mapping[str, Any]] | None = None
    """One of its rows with other pictures, unless the user ran the processor."""
    times: list[tuple[float | None, ...]] | None = None
    """Beside each of the `sizes`, the frame's time, or None for a still picture."""

    @property
    def image_processor(self) -> Any:
        """The part of the processor that handles pictures."""
        return getattr(self.processor, "image_processor", self.processor)

    @property
    def tokenizer(self) -> Any:
        """The processor's tokenizer, or None for an encoder."""
        return getattr(self.processor, "tokenizer", None)

    def setting(self, name: str) -> Any:
        """Look up an image setting as the processor applies it, whose `images_kwargs` overrule its parts'.

        Args:
            name: Such as "max_patches".

        Returns:
            Its value, or None.
        """
        return getattr(self.processor, "images_kwargs", {}).get(name, getattr(self.image_processor, name, None))

    def size(self, image: int) -> Size | None:
        """Look up an original picture's size.

        Args:
            image: Its number among the batch's pictures and frames, counted across the samples.

        Returns:
            Its width and height, or None if the user ran the processor.
        """
        return [size for sizes in self.sizes for size in sizes][image] if self.sizes else None

    def with_frames_marked(self, images: list[ImageTokens]) -> list[ImageTokens]:
        """Say which of the batch's images are frames, for a model that takes those as it takes pictures.

        Args:
            images: The tokens of each, in the prompts' order.

        Returns:
            The same, with `frames` set.
        """
        times = [time for of_sample in self.times or () for time in of_sample]
        if len(times) != len(images):
            return images
        return [image if time is None else replace(image, frames=1) for image, time in zip(images, times, strict=True)]

    def in_prompt_order(self, images: list[ImageTokens], frames: list[ImageTokens]) -> list[ImageTokens]:
        """Merge the batch's pictures and frames, for a model that takes them apart.

        Args:
            images: The tokens of each picture, in order.
            frames: Those of each frame or group of frames, in order.

        Returns:
            Both, in the order of their placeholders.
        """
        if not (images and frames):
            return images or frames
        ids = self.inputs["input_ids"].flatten().numpy()
        starts = []
        for token, group in [(self.config.image_token_id, images), (self.config.video_token_id, frames)]:
            lengths = [len(one.in_prompt()) for one in group]
            starts += np.flatnonzero(ids == token)[np.cumsum([0, *lengths[:-1]])].tolist()
        both = [*images, *frames]
        return [both[number] for number in np.argsort(starts)]

    def text_around_images(self) -> str:
        """Decode all the prompts, without their placeholders.

        Returns:
            One text, in which a family can find the marks that its processor puts around tiles.
        """
        ids = self.inputs["input_ids"]
        return self.tokenizer.decode(ids[ids != self.config.image_token_id])

    def unplaced_tiles(self, image: Callable[[list[Any]], ImageTokens], reason: str) -> list[ImageTokens]:
        """Take each sample's tiles as one unit, for when only their number is known.

        Args:
            image: It makes one image's tokens from its tiles' boxes.
            reason: What the user is told who selects a region.

        Returns:
            The tokens of each sample that has a picture, with no boxes.
        """
        placeholders = (self.inputs["input_ids"] == self.config.image_token_id).sum(-1).tolist()
        counts = [count // len(image([WHOLE]).in_prompt()) for count in placeholders if count]
        return [
            image([WHOLE]) if count == 1 else replace(image([WHOLE] * count).without_boxes(reason), whole=False)
            for count in counts
        ]


@dataclass(frozen=True)
class Video:
    """How a family takes a clip. Its vision tower sees each frame alone, or each group of frames that share tokens."""

    frames: Callable[[Mapping[str, Any], list[int]], dict[str, Any]]
    """From the inputs of one clip, to the encoder's inputs for only those of its frames or groups."""
    is_apart: bool = True
    """Whether a clip has placeholders, inputs and a call of the tower of its own. Otherwise it has a picture's."""
    joins_pictures: bool = True
    """Whether one prompt can hold both."""


@dataclass(frozen=True)
class Family:
    """All that vlmscope must be told of a model type: where its towers are, and which pixels its tokens stand for."""

    geometry: Callable[[Processed], list[ImageTokens]]
    """The tokens of each image and frame of a batch that has any, in the prompts' order."""
    vision: Tower | None
    """None for a language model."""
    projector: str | None = None
    """The path of the module that makes the LLM's visual tokens."""
    llm: Tower | None = None
    """None for an image encoder."""
    head: str = ""
    """The module whose output has the `logits`."""
    routes: Mapping[int, str] = field(default_factory=dict)
    """For a vision block, a second projector that carries its output into the LLM. These are `deepstack` sites."""
    markers: tuple[str | None, str | None] = (None, None)
    """What opens and closes an image in the prompt: tokens, or attributes of the config that hold their ids."""
    placeholder: str | None = None
    """What stands for an image in a prompt that has no chat template, if not the processor's `image_token`."""
    causal: bool = True
    """Whether every token of the LLM is known to attend only to earlier ones."""
    response_type: int = 0
    """The `token_type_ids` of a response."""
    features: tuple[str, ...] = ()
    """The fields of `get_image_features` that hold a vector per placeholder, if the model takes them back as
    `mm_encoder_outputs`. Then images are encoded apart from their prompts."""
    first_position: int = 0
    """The position that the LLM gives its first token."""
    plain_blocks: bool = True
    """False if a block gates its heads or has an input of its own, so that its parts alone do not give its output."""
    rereads_embeddings: bool = False
    """Whether the LLM's blocks get inputs of their own, which are made from the embeddings before `llm.embed`."""
    video: Video | None = None
    """None if it takes no video."""
    placeholder_ids: tuple[int, ...] | None = None
    """The token ids that the visual tokens replace, if the configuration does not name them."""
    has_lens: bool = True
    """Whether the final norm and the head alone make the logits of the last block's output."""
    has_hidden_route: bool = False
    """Whether the picture also reaches the LLM by a way that passes no site after the vision tower."""
    has_usual_wiring: bool = True
    """Whether the modules between the sites are known to do what their names suggest. Then a fused projection has its
    queries first, nothing happens between two blocks, `use_cache` reaches the LLM, and TransformerLens's names hold."""
    is_measured: bool = False
    """Whether `geometry` runs the model. It then needs weights and real pixels, and holds only for the present code."""
    needs_trial: bool = False
    """Whether each shortcut that these fields allow must first be confirmed on the model itself."""


def base_path(model: PreTrainedModel, path: str = "") -> str:
    """Find a module under the base model, whose own path depends on what head the model has.

    Args:
        model: The loaded model.
        path: From the base model to the module.

    Returns:
        The path from the model.
    """
    base = next(name for name, module in model.named_modules() if module is model.base_model)
    return join_path(base, path)


def join_path(*parts: str | None) -> str:
    return ".".join(part for part in parts if part)
