"""PaliGemma and Gemma 3: a squashed picture through SigLIP. Gemma 3 pools the patches, and can add crops."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from vlmscope.anatomy.families import llava
from vlmscope.anatomy.family import Family, Processed, Size
from vlmscope.anatomy.geometry import WHOLE, Box, ImageTokens, tiled

_CROPS = "pan and scan's crops follow from the picture's size, which a processor's output lacks. Use vs.Samples."


def paligemma(model: PreTrainedModel) -> Family | None:
    parts = llava.family(model)
    # Image and prompt attend both ways, and a response is told apart by its token type.
    return parts and replace(parts, causal=False, response_type=1, first_position=1)


def gemma3(model: PreTrainedModel) -> Family | None:
    parts = llava.family(model)
    return parts and replace(parts, geometry=geometry, causal=False, markers=("boi_token_id", "eoi_token_id"))


def geometry(batch: Processed) -> list[ImageTokens]:
    count, _, _, edge = batch.inputs["pixel_values"].shape
    patch = batch.config.vision_config.patch_size
    pooled = patch * (edge // patch // math.isqrt(batch.config.mm_tokens_per_image))

    def image(boxes: list[Box]) -> ImageTokens:
        return ImageTokens(tiled(boxes, edge, patch), tiled(boxes, edge, pooled), size=(edge, edge))

    if not batch.setting("do_pan_and_scan"):
        return [image([WHOLE])] * count
    if batch.sizes is None:
        return batch.unplaced_tiles(image, _CROPS)
    return [image([WHOLE, *_crops(batch, size)]) for sizes in batch.sizes for size in sizes]


def _crops(batch: Processed, size: Size) -> list[Box]:
    """Find where the crops lie, by having the processor crop a picture of its own coordinates."""
    width, height = size
    coordinates = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    limits = [
        batch.setting(f"pan_and_scan_{name}") for name in ("min_crop_size", "max_num_crops", "min_ratio_to_activate")
    ]
    crops = batch.image_processor.pan_and_scan_batched(coordinates, *limits)
    corners = [torch.cat([crop[:, 0, 0], crop[:, -1, -1] + 1]).tolist() for crop in crops]
    return [(x0 / width, y0 / height, x1 / width, y1 / height) for x0, y0, x1, y1 in corners]
