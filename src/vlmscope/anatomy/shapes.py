"""Encode a prompt without processing its pictures. Its tokens depend only on their sizes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image

if TYPE_CHECKING:
    from vlmscope.anatomy.anatomy import Anatomy

_MOST_REMEMBERED, _MOST_BYTES = 4096, 2**17
Sizes = tuple[tuple[int, int], ...]


class RememberingImageProcessor:
    """Stands in for the image processor. For sizes that it has seen, it gives the same output with made-up pixels."""

    def __init__(self, anatomy: Anatomy, sizes: Sizes, settings: str) -> None:
        self._original = getattr(anatomy.processor, "image_processor", anatomy.processor)
        self._remembered, self._key = anatomy.processed_shapes, (settings, sizes)
        self._known = self._remembered.get(self._key)
        self.has_real_pixels = self._known is None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._known is not None:
            return type(self._known)(dict(self._known))
        output = self._original(*args, **kwargs)
        lean = {name: _without_pixels(name, value) for name, value in output.items()}
        if sum(value.untyped_storage().nbytes() for value in lean.values() if torch.is_tensor(value)) < _MOST_BYTES:
            if len(self._remembered) >= _MOST_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            self._remembered[self._key] = type(output)(lean)
        return output

    def within(self, processor: Any) -> Any:
        """A copy of the whole processor that uses this one."""
        if processor is self._original:
            return self
        processor = copy.copy(processor)
        processor.image_processor = self
        return processor

    def pictures(self, opened: Callable[[], list[Image.Image]]) -> list[Image.Image]:
        return opened() if self.has_real_pixels else [Image.new("RGB", size, None) for size in self._key[1]]


def image_settings(processor: Any) -> str:
    """All that decides what is made of a picture."""
    settings = {
        name: value for name, value in vars(processor).items() if isinstance(value, int | float | dict | list | tuple)
    }
    images = getattr(processor, "image_processor", processor)
    return repr([type(images), sorted(vars(images).items()), sorted(settings.items())])


def _without_pixels(name: str, value: Any) -> Any:
    """Pixels become ones, since a model takes zeros for padding. Neither they nor a full mask take any memory."""
    if not (torch.is_tensor(value) and "pixel" in name):
        return value
    return value.new_ones(()).expand(value.shape) if value.is_floating_point() or value.all() else value
