"""Mistral 3: Pixtral's images packed end to end, each row by row, and merged inside the projector."""

from __future__ import annotations

import numpy as np
from transformers import PreTrainedModel

from vlmscope.anatomy.families import encoders
from vlmscope.anatomy.families.text import decoder
from vlmscope.anatomy.family import POOLED, Family, Processed, Tower, base_path
from vlmscope.anatomy.geometry import ImageTokens, patches


def family(model: PreTrainedModel) -> Family:
    tower = Tower(base_path(model, "vision_tower"), ("transformer.layers",), used=encoders.blocks_used(model.config))
    projector = base_path(model, "multi_modal_projector")
    return Family(geometry, tower, projector, decoder(model), markers=(None, "[IMG_END]"), features=POOLED)


def geometry(batch: Processed) -> list[ImageTokens]:
    patch = batch.config.vision_config.patch_size
    merge = batch.config.spatial_merge_size
    images = []
    for height, width in batch.inputs["image_sizes"].tolist():
        # The pictures are padded to the batch's largest, and their patches cropped again once they are embedded.
        canvas = np.array(batch.inputs["pixel_values"].shape[-2:])
        rows = height // patch
        columns = width // patch
        tokens = np.full(canvas // patch, -1)
        tokens[:rows, :columns] = np.arange(rows * columns).reshape(rows, columns)
        runs = patches(width, height, patch), patches(width, height, patch * merge)
        images.append(ImageTokens(*runs, size=(width, height), patches=tokens.ravel()))
    return images
