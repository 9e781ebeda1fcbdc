"""Encode a prompt without processing its pictures or its clip. Its tokens depend only on their sizes and times."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

_MOST_REMEMBERED = 4096
_MOST_BYTES = 2**17
_METADATA = "video_metadata"
Sizes = tuple[tuple[int, int], ...]


class RememberingProcessor:
    """A processor that, for sizes which it has seen, gives the same output with made-up pixels.

    `whole` is the real processor, and `remembered` is where its outputs are kept between calls. `sizes` are those of
    one sample's pictures, of which `frames` are a clip's.
    """

    def __init__(self, whole: Any, remembered: dict[Any, Any], sizes: Sizes, frames: slice, settings: str) -> None:
        self._sizes = sizes
        by_part = {"image_processor": sizes[: frames.start] + sizes[frames.stop :], "video_processor": sizes[frames]}
        parts = {
            name: _RememberingPart(getattr(whole, name, whole), remembered, (settings, name, own))
            for name, own in by_part.items()
            if own
        }
        self.has_real_pixels = not parts or any(part.known is None for part in parts.values())
        if self.has_real_pixels:
            # The batch may then be run, so none of its pixels may be made up.
            for part in parts.values():
                part.known = None
        self.processor: Any = parts.get("image_processor", whole)
        if hasattr(whole, "image_processor"):
            self.processor = copy.copy(whole)
            vars(self.processor).update(parts)

    def pictures(self, opened: Callable[[], list[Image.Image]]) -> list[Image.Image]:
        if self.has_real_pixels:
            return opened()
        blank = {size: Image.new("RGB", size, None) for size in set(self._sizes)}
        return [blank[size] for size in self._sizes]


class _RememberingPart:
    """A stand-in for the image processor or the video processor."""

    def __init__(self, original: Any, remembered: dict[Any, Any], key: tuple[str, str, Sizes]) -> None:
        self._original = original
        self._remembered = remembered
        self._key = key
        self.known = remembered.get(key)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.known is not None:
            output = type(self.known)(dict(self.known))
            if _METADATA in output:
                output[_METADATA] = kwargs[_METADATA]  # Another clip has other times.
            return output
        output = self._original(*args, **kwargs)
        lean = {name: _without_pixels(name, value) for name, value in output.items()}
        size = sum(value.untyped_storage().nbytes() for value in lean.values() if torch.is_tensor(value))
        if size < _MOST_BYTES * len(self._key[2]):
            if len(self._remembered) >= _MOST_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            self._remembered[self._key] = type(output)(lean)
        return output


def image_settings(processor: Any) -> str:
    """Return a text of all the settings that decide what is made of a picture or a clip."""
    settings = {
        name: value for name, value in vars(processor).items() if isinstance(value, int | float | dict | list | tuple)
    }
    parts = [getattr(processor, "image_processor", processor), getattr(processor, "video_processor", None)]
    return repr([*((type(part), sorted(vars(part).items())) for part in parts if part), sorted(settings.items())])


def _without_pixels(name: str, value: object) -> Any:
    """Replace pixels by ones, as a model takes zeros for padding. Neither those nor a full mask take any memory."""
    if not (torch.is_tensor(value) and "pixel" in name):
        return value
    return value.new_ones(()).expand(value.shape) if value.is_floating_point() or value.all() else value
