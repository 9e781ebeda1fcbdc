"""Where in which picture did each value of a model's input come from? Send ramps through its processor, and see.

The ramps are grey, so the order of the channels does not matter, and a dark and a light picture show each value's
normalisation. A ramp has only 8 bits, so a sine and a cosine refine it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from vlmscope.anatomy.family import Size

Process = Callable[[list[Image.Image]], Mapping[str, Any]]
"""From a sample's pictures to the model's inputs."""
_DARK, _LIGHT = 24, 232
"""Resampling overshoots, and must not be clipped."""


class Places(NamedTuple):
    """Of all the values of the inputs `names`, flattened and joined."""

    names: list[str]
    image: Int[Tensor, " value"]
    """-1 for padding."""
    xy: Float[Tensor, "2 value"]
    """In fractions of that picture."""


def input_places(process: Process, sizes: Sequence[Size]) -> Places:
    def painted(level: Callable[[int, np.ndarray], Any], axis: int = 0) -> Mapping[str, Any]:
        """`level` gives a grey from 0 to 1, for a picture's number and the places along one of its axes."""
        pictures = []
        for number, size in enumerate(sizes):
            places = (np.arange(size[axis]) + 0.5) / size[axis]
            line = np.round(_DARK + (_LIGHT - _DARK) * (level(number, places) + 0 * places)).astype(np.uint8)
            strip = Image.fromarray(line[:, None] if axis else line[None])
            pictures.append(strip.resize(size, Image.Resampling.NEAREST).convert("RGB"))
        return process(pictures)

    dark, light = painted(lambda *_: 0), painted(lambda *_: 1)
    floats = [name for name, value in dark.items() if isinstance(value, Tensor) and value.is_floating_point()]
    if not (names := [name for name in floats if not torch.equal(dark[name], light[name])]):
        raise ValueError("its processor gives no tensor of pixels")

    def flat(inputs: Mapping[str, Any]) -> Float[Tensor, " value"]:
        if any(inputs[name].shape != dark[name].shape for name in names):
            raise ValueError("how its processor cuts a picture depends on what that shows")
        return torch.cat([inputs[name].flatten().float() for name in names])

    span = flat(light) - (zero := flat(dark))

    def levels(level: Callable[[int, np.ndarray], Any], axis: int = 0) -> Float[Tensor, " value"]:
        return (flat(painted(level, axis)) - zero) / span

    def along(axis: int) -> Float[Tensor, " value"]:
        cycles = min(max(min(size[axis] for size in sizes) // 32, 1), 16)
        waves = (lambda _, x, wave=wave: (1 + wave(2 * np.pi * cycles * x)) / 2 for wave in (np.sin, np.cos))
        phase = torch.atan2(*(2 * levels(wave, axis) - 1 for wave in waves)) / (2 * math.pi)
        return ((levels(lambda _, x: x, axis) * cycles - phase).round() + phase) / cycles

    last = len(sizes) - 1
    image = (levels(lambda number, _: number / last) * last).round() if last else torch.zeros_like(span)
    # Padding does not follow the picture, and its rim follows it faintly.
    is_real = span.abs() > 0.5 * span[span != 0].abs().median()
    return Places(names, image.where(is_real, -1).long(), torch.stack([along(0), along(1)]))
