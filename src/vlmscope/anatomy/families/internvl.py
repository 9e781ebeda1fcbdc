"""InternVL: the picture is stretched over tiles, row by row, each with a CLS token. A thumbnail comes last."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from transformers import PreTrainedModel
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from vlmscope.anatomy.families import encoders
from vlmscope.anatomy.families.text import decoder
from vlmscope.anatomy.family import POOLED, Family, Processed, Tower, Video, base_path
from vlmscope.anatomy.geometry import WHOLE, ImageTokens, cells, tiled

_NO_SIZE = "InternVL's tiling follows from the picture's size, which a processor's output lacks. Use vs.Samples."


def family(model: PreTrainedModel) -> Family:
    # Alone among the choices, layer -1 is taken after the final norm.
    used = None if model.config.vision_feature_layer == -1 else encoders.blocks_used(model.config)
    tower = Tower(base_path(model, "vision_tower"), ("encoder.layer",), "layernorm", used=used)
    projector = base_path(model, "multi_modal_projector")
    video = Video(_frames, is_apart=False)
    return Family(geometry, tower, projector, decoder(model), markers=("<img>", "</img>"), features=POOLED, video=video)


def _frames(inputs: Mapping[str, Any], numbers: list[int]) -> dict[str, Any]:
    return {"pixel_values": inputs["pixel_values"][numbers]}


def geometry(batch: Processed) -> list[ImageTokens]:
    edge = batch.inputs["pixel_values"].shape[-1]
    patch = batch.config.vision_config.patch_size[0]
    merged = round(patch / batch.config.downsample_ratio)
    placeholders = (batch.inputs["input_ids"] == batch.config.image_token_id).tolist()
    counts = [len(list(run)) // (edge // merged) ** 2 for row in placeholders for image, run in groupby(row) if image]

    images = []
    for number, count in enumerate(counts):
        boxes = [WHOLE] * count
        size = batch.size(number)
        if count > 1 and size:
            limits = batch.setting("min_patches"), batch.setting("max_patches")
            columns, rows = get_optimal_tiled_canvas(size[::-1], (edge, edge), *limits)
            boxes = [*cells(rows, columns), WHOLE]
        image = ImageTokens(tiled(boxes, edge, patch, ["cls"]), tiled(boxes, edge, merged), size=(edge, edge))
        images.append(image if count == 1 or size else image.without_boxes(_NO_SIZE))
    return batch.with_frames_marked(images)
