"""Idefics3 and SmolVLM: the picture is stretched over square tiles, row by row, and a thumbnail comes last."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from vlmscope.anatomy.families.text import decoder
from vlmscope.anatomy.family import POOLED, Family, Processed, Tower, Video, base_path
from vlmscope.anatomy.geometry import WHOLE, ImageTokens, cells, tiled

MARKER = "<fake_token_around_image>"
_UNMARKED = (
    "this model's tiles are placed by the row and column markers in the prompt, and they could not be read. "
    "Use the model's processor, and pass it to vs.wrap."
)


def family(model: PreTrainedModel) -> Family:
    tower = Tower(base_path(model, "vision_model"), ("encoder.layers",), "post_layernorm")
    projector = base_path(model, "connector")
    # SmolVLM's processor puts a clip's pixels in the place of the pictures'.
    video = Video(_frames, is_apart=False, joins_pictures=False) if model.config.model_type == "smolvlm" else None
    llm = decoder(model, "text_model")
    return Family(geometry, tower, projector, llm, markers=(MARKER, MARKER), features=POOLED, video=video)


def _frames(inputs: Mapping[str, Any], numbers: list[int]) -> dict[str, Any]:
    return {name: inputs[name][:, numbers] for name in ("pixel_values", "pixel_attention_mask") if name in inputs}


def geometry(batch: Processed) -> list[ImageTokens]:
    edge = batch.inputs["pixel_values"].shape[-1]
    patch = batch.config.vision_config.patch_size

    def image(boxes: list[Any], rows: int = 1, columns: int = 1) -> ImageTokens:
        vision, projector = (tiled(boxes, edge, patch * n) for n in (1, batch.config.scale_factor))
        return ImageTokens(vision, projector, size=(columns * edge, rows * edge))

    # The marker of an image's last tile gives its rows and columns.
    text = "" if batch.tokenizer is None else batch.text_around_images()
    matches = re.findall(rf"(?:<row_(\d+)_col_(\d+)>\s*)?{MARKER}\s*<global-img>", text)
    grids = [(int(rows), int(columns)) if rows else None for rows, columns in matches]
    if not grids:
        return batch.unplaced_tiles(image, _UNMARKED)
    single = image([WHOLE])
    return batch.with_frames_marked([image([*cells(*grid), WHOLE], *grid) if grid else single for grid in grids])
