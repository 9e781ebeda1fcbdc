"""Idefics2: pictures padded to the batch's largest, or four quadrants and the whole. A perceiver pools each."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from transformers import PreTrainedModel

from vlmscope.anatomy.families import idefics3
from vlmscope.anatomy.family import Family, Processed, Size
from vlmscope.anatomy.geometry import WHOLE, Box, ImageTokens, Run, join, patches, special

_LATENTS = (
    "from the projector on, Idefics2's tokens are a perceiver's latents, each of which sees a whole tile. "
    "Select regions at a vision site."
)


def family(model: PreTrainedModel) -> Family:
    return replace(idefics3.family(model), geometry=geometry)


def geometry(batch: Processed) -> list[ImageTokens]:
    pixels = batch.inputs["pixel_values"].flatten(0, 1)
    config = batch.config
    masks = batch.inputs.get("pixel_attention_mask", torch.ones_like(batch.inputs["pixel_values"][:, :, 0]))
    # The model takes an input of zeros for padding and drops it before the tower.
    masks = masks.flatten(0, 1)[pixels.flatten(1).any(-1)].numpy() > 0
    split = batch.setting("do_image_splitting") and len(masks) % 5 == 0

    images = []
    for number, tiles in enumerate(np.split(masks, len(masks) // (5 if split else 1))):
        seen = (int(tiles[-1, 0].sum()), int(tiles[-1, :, 0].sum()))
        boxes = [*_quadrants(batch.size(number) or seen), WHOLE] if split else [WHOLE]
        vision = join(
            _padded(tiles[tile], config.vision_config.patch_size, box, tile) for tile, box in enumerate(boxes)
        )
        latents = join(
            special("visual", config.perceiver_config.resampler_n_latents, tile) for tile in range(len(tiles))
        )
        images.append(ImageTokens(vision, latents.without_boxes(_LATENTS), size=seen))
    return images


def _quadrants(size: Size) -> list[Box]:
    x, y = (side // 2 / side for side in size)
    return [(0, 0, x, y), (x, 0, 1, y), (0, y, x, 1), (x, y, 1, 1)]


def _padded(mask: np.ndarray, patch: int, box: Box, tile: int) -> Run:
    """Make the tokens of a padded tile, in which a patch counts only if all its pixels are real."""
    width, height = int(mask[0].sum()), int(mask[:, 0].sum())
    real = patches(width, height, patch, box, tile)
    slots = np.full((mask.shape[0] // patch, mask.shape[1] // patch), len(real))
    slots[: height // patch, : width // patch] = np.arange(len(real)).reshape(height // patch, width // patch)
    return join([real, special("padding", tile=tile)])[slots.ravel()]
