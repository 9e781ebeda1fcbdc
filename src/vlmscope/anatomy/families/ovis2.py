"""Ovis2: a thumbnail, then the stretched picture's tiles row by row. The visual embedding table is the projector."""

from __future__ import annotations

import re
from typing import Any

from transformers import PreTrainedModel

from vlmscope.anatomy.families.text import decoder
from vlmscope.anatomy.family import POOLED, Family, Processed, Tower, base_path
from vlmscope.anatomy.geometry import WHOLE, ImageTokens, cells, tiled


def family(model: PreTrainedModel) -> Family:
    tower = Tower(base_path(model, "vision_tower"), ("transformer.encoder.layers",), "transformer.rms_norm")
    # The table is called a second time for the indicator tokens; a site is a module's first call.
    projector = base_path(model, "visual_embeddings_table")
    return Family(geometry, tower, projector, decoder(model), markers=("<IMG_START>", "<IMG_END>"), features=POOLED)


def geometry(batch: Processed) -> list[ImageTokens]:
    config = batch.config.vision_config
    edge = batch.inputs["pixel_values"].shape[-1]

    def image(boxes: list[Any], rows: int = 1, columns: int = 1) -> ImageTokens:
        vision, projector = (tiled(boxes, edge, config.patch_size * n) for n in (1, config.hidden_stride))
        return ImageTokens(vision, projector, size=(columns * edge, rows * edge))

    if batch.tokenizer is None:
        return batch.unplaced_tiles(
            image, "Ovis2's tiles are placed by markers in the prompt. Pass processor= to vs.wrap."
        )
    images = []
    for markers in re.findall("<IMG_START>(.*?)<IMG_END>", batch.text_around_images()):
        rows = markers.count("<IMG_ROW>") + 1
        columns = markers.count("<IMG_COL>") // rows + 1
        images.append(image([WHOLE, *cells(rows, columns)] if rows * columns > 1 else [WHOLE], rows, columns))
    return images
