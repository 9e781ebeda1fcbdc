"""The input of the patch embedding, as one vector of pixels for each vision token."""

from __future__ import annotations

import numpy as np
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.engine.runtime.indexing import on_device
from vlmscope.engine.runtime.job import State

Pixels = Float[Tensor, "tile ... height width"]
Slots = Int[np.ndarray, " patch"]


def by_token(
    pixels: Pixels, size: tuple[int, int], slots: Slots, tokens: int, state: State
) -> Float[Tensor, "token d"]:
    """Return each token's pixels. One that is made of no patch, as CLS is, gets zeros."""
    patches = _patches(pixels, size).flatten(0, 2).flatten(1)
    if len(patches) != len(slots):
        raise ValueError(f"The pixels make {len(patches)} patches where the token table has {len(slots)}.")
    used, targets = _routes(slots, pixels, state)
    return patches.new_zeros(tokens, patches.shape[1]).index_copy(0, targets, patches.index_select(0, used))


def with_tokens(
    pixels: Pixels, size: tuple[int, int], slots: Slots, edited: Float[Tensor, "token d"], state: State
) -> Pixels:
    used, targets = _routes(slots, pixels, state)
    pixels = pixels.clone()
    view = _patches(pixels, size)
    patches = view.flatten(0, 2).flatten(1).index_copy(0, used, edited.index_select(0, targets))
    view.copy_(patches.view(view.shape))
    return pixels


def _patches(pixels: Pixels, size: tuple[int, int]) -> Float[Tensor, "tile row column ... y x"]:
    """Return a view of the pixels by patch. Those left over at the right and bottom belong to none."""
    height, width = (length - length % edge for length, edge in zip(pixels.shape[-2:], size, strict=True))
    pattern = "tile ... (row y) (column x) -> tile row column ... y x"
    return rearrange(pixels[..., :height, :width], pattern, y=size[0], x=size[1])


def _routes(slots: Slots, pixels: Pixels, state: State) -> tuple[Tensor, Tensor]:
    used = np.flatnonzero(slots >= 0)
    return on_device(used, pixels.device, state), on_device(slots[used], pixels.device, state)
