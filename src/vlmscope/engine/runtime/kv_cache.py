"""Work on transformers' KV cache between steps: join two, and let one grow without being copied."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.cache_utils import DynamicLayer

Cached = Float[Tensor, "row group token d"]
_WORTH_A_BUFFER = 2**16
"""A block with fewer numbers among its keys is quicker to copy than to write into."""
_ROOM = 512
"""The most tokens that are allocated ahead. A text seldom reaches a generous `max_new_tokens`."""


def cache_name(kwargs: dict[str, Any]) -> str:
    """Return the keyword of the KV cache, which depends on the version of transformers."""
    return "cache" if "cache" in kwargs else "past_key_values"


def is_plain(cache: Any) -> bool:
    """Say whether every block keeps all its keys and values, and nothing else."""
    layers = getattr(cache, "layers", ())
    is_offloaded = getattr(cache, "offloading", False)
    return bool(layers) and not is_offloaded and all(type(one) is DynamicLayer and one.is_initialized for one in layers)


def put_before(earlier: Any, cache: Any) -> None:
    """Put the rows of one plain cache in front of another's, with the shorter ones padded on the left."""
    for first, layer in zip(earlier.layers, cache.layers, strict=True):
        layer.keys = left_padded([first.keys, layer.keys], rows=0, tokens=-2)
        layer.values = left_padded([first.values, layer.values], rows=0, tokens=-2)
        first.keys = first.values = None


def left_padded(tensors: list[Tensor], rows: int, tokens: int) -> Tensor:
    """Join tensors along the axis `rows`, with zeros before the shorter ones along the negative axis `tokens`."""
    length = max(tensor.shape[tokens] for tensor in tensors)
    padded = []
    for tensor in tensors:
        padding = (0, 0) * (-tokens - 1) + (length - tensor.shape[tokens], 0)
        padded.append(torch.nn.functional.pad(tensor, padding) if any(padding) else tensor)
    return torch.cat(padded, rows)


def write_in_place(cache: Any, steps: int) -> None:
    """Make the cache write each new token into room that it has, where it would copy all the earlier ones."""
    if getattr(cache, "offloading", False):
        return
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.is_initialized and layer.keys.numel() >= _WORTH_A_BUFFER:
            # A cycle would hold the device's memory until the next collection.
            layer.update = partial(_append, weakref.proxy(layer), {}, layer.keys.shape[-2] + steps)


def _append(
    layer: Any, room: dict[str, Tensor], longest: int, keys: Cached, values: Cached, *_: Any, **__: Any
) -> tuple[Cached, Cached]:
    length = layer.keys.shape[-2]
    count = keys.shape[-2]
    # The layer's keys are another tensor once rows have been dropped.
    if room.get("filled") is not layer.keys or length + count > room["keys"].shape[-2]:
        size = max(min(longest, length + _ROOM), length + count)
        room["keys"] = _with_room(layer.keys, size)
        room["values"] = _with_room(layer.values, size)
    room["keys"].narrow(-2, length, count).copy_(keys)
    room["values"].narrow(-2, length, count).copy_(values)
    layer.keys = room["filled"] = room["keys"].narrow(-2, 0, length + count)
    layer.values = room["values"].narrow(-2, 0, length + count)
    return layer.keys, layer.values


def _with_room(cached: Cached, size: int) -> Float[Tensor, "row group size d"]:
    room = cached.new_empty(*cached.shape[:-2], size, cached.shape[-1])
    room.narrow(-2, 0, cached.shape[-2]).copy_(cached)
    return room
