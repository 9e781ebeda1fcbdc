"""Mistral 3: Pixtral's images packed end to end, each row by row, and merged inside the projector."""

from __future__ import annotations

from typing import Any

from vlmscope.anatomy.families import encoders
from vlmscope.anatomy.family import POOLED, Family, Processed, Tower, base_path, decoder
from vlmscope.anatomy.geometry import ImageTokens, patches


def family(model: Any) -> Family:
    tower = Tower(base_path(model, "vision_tower"), ("transformer.layers",), used=encoders.blocks_used(model.config))
    projector = base_path(model, "multi_modal_projector")
    return Family(geometry, tower, projector, decoder(model), markers=(None, "[IMG_END]"), features=POOLED)


def geometry(batch: Processed) -> list[ImageTokens]:
    patch, merge = batch.config.vision_config.patch_size, batch.config.spatial_merge_size
    return [
        ImageTokens(patches(width, height, patch), patches(width, height, patch * merge), size=(width, height))
        for height, width in batch.inputs["image_sizes"].tolist()
    ]
