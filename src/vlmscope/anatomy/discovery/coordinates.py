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
import xxhash
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from vlmscope.anatomy import tolerances
from vlmscope.anatomy.family import Size
from vlmscope.anatomy.inputs.prompts import pixels_of, without_text

Process = Callable[[list[Image.Image]], Mapping[str, Any]]
"""From a sample's pictures to the model's inputs."""
_DARK, _LIGHT = 24, 232
"""Resampling overshoots, and must not be clipped."""
_CHART_CYCLES = 4
_CHART_VALUES = 8192


class Places(NamedTuple):
    """Where each value of the inputs `names` comes from, with those flattened and joined."""

    names: list[str]
    image: Int[Tensor, " value"]
    """-1 for padding."""
    xy: Float[Tensor, "2 value"]
    """In fractions of that picture."""


class Chart(NamedTuple):
    """What the processor makes of a test chart that fills each picture.

    Two sizes of picture have the same geometry if their charts agree. Equal shapes are not enough, since a crop or a
    letterbox gives one shape to pictures that it cuts differently.
    """

    shapes: str
    """Those of the pixels, and the values of the other inputs that describe the pictures."""
    values: Float[Tensor, " value"]
    """Some of the pixels, spread over them all."""

    def matches(self, other: Chart) -> bool:
        return bool((self.values - other.values).abs().mean() <= tolerances.CHART * other.values.std())


def chart_of(process: Process, sizes: Sequence[Size]) -> Chart:
    pictures = []
    for number, (width, height) in enumerate(sizes):
        x = (np.arange(width, dtype=np.float32) + 0.5)[None] / width
        y = (np.arange(height, dtype=np.float32) + 0.5)[:, None] / height
        # The waves show a small shift, and the ramp tells one wave and one picture from the next.
        levels = [(1 + np.sin(2 * np.pi * _CHART_CYCLES * place)) / 2 for place in (x, y)]
        levels.append(((x + y) / 2 + number) / len(sizes))
        channels = [np.round(_DARK + (_LIGHT - _DARK) * level).astype(np.uint8) for level in levels]
        pictures.append(Image.fromarray(np.stack(np.broadcast_arrays(*channels), axis=-1)))
    inputs = without_text(dict(process(pictures)))
    pixels = pixels_of(inputs)
    others = {name: np.asarray(value).tobytes() for name, value in inputs.items() if name not in pixels}
    shapes = repr(
        [{name: value.shape for name, value in pixels.items()}, xxhash.xxh3_128_hexdigest(repr(others).encode())]
    )
    values = torch.cat([torch.zeros(1), *(value.flatten().float() for value in pixels.values())])
    places = torch.randint(len(values), (_CHART_VALUES,), generator=torch.Generator().manual_seed(0))
    return Chart(shapes, values[places])


def input_places(process: Process, sizes: Sequence[Size]) -> Places:
    def painted(level: Callable[[int, np.ndarray], Any], axis: int = 0) -> Mapping[str, Any]:
        """Process grey pictures.

        `level` gives a grey from 0 to 1, for a picture's number and the places along `axis`.
        """
        pictures = []
        for number, size in enumerate(sizes):
            places = (np.arange(size[axis]) + 0.5) / size[axis]
            line = np.round(_DARK + (_LIGHT - _DARK) * (level(number, places) + 0 * places)).astype(np.uint8)
            strip = Image.fromarray(line[:, None] if axis else line[None])
            pictures.append(strip.resize(size, Image.Resampling.NEAREST).convert("RGB"))
        return process(pictures)

    dark = painted(lambda *_: 0)
    light = painted(lambda *_: 1)
    floats = [name for name, value in dark.items() if isinstance(value, Tensor) and value.is_floating_point()]
    names = [name for name in floats if not torch.equal(dark[name], light[name])]
    if not names:
        raise ValueError("its processor gives no tensor of pixels")

    def flat(inputs: Mapping[str, Any]) -> Float[Tensor, " value"]:
        if any(inputs[name].shape != dark[name].shape for name in names):
            raise ValueError("how its processor cuts a picture depends on what that shows")
        return torch.cat([inputs[name].flatten().float() for name in names])

    zero = flat(dark)
    span = flat(light) - zero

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
