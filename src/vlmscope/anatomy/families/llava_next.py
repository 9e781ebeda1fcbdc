"""LLaVA-NeXT and OneVision: a thumbnail, then the tiles of a letterboxed canvas.

The LLM gets the tiles stitched into one raster, without the letterbox, and with a newline token after each row.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.models.llava_next.modeling_llava_next import unpad_image

from vlmscope.anatomy.families import encoders, llava
from vlmscope.anatomy.family import Family, Processed, Size, Video
from vlmscope.anatomy.geometry import WHOLE, Box, ImageTokens, Run, cells, centred, join, raster, special, tiled


def family(model: PreTrainedModel) -> Family | None:
    parts = llava.family(model)
    video = Video(_frames) if model.config.model_type == "llava_onevision" else None
    return parts and replace(parts, geometry=geometry, video=video)


def geometry(batch: Processed) -> list[ImageTokens]:
    images = _images(batch) if "pixel_values" in batch.inputs else []
    clips = batch.inputs.get("pixel_values_videos", ())
    return batch.in_prompt_order(images, [frame for clip in clips for frame in _clip(batch.config, len(clip))])


def _images(batch: Processed) -> list[ImageTokens]:
    sizes = [(width, height) for height, width in batch.inputs["image_sizes"].tolist()]
    # OneVision tiles a picture only if it is alone in its sample.
    alone = [count == 1 for count in batch.inputs.get("batch_num_images", [1] * len(sizes)) for _ in range(count)]
    return [(_tiled if tile else _squared)(batch.config, size) for size, tile in zip(sizes, alone, strict=True)]


def _clip(config: PreTrainedConfig, count: int) -> list[ImageTokens]:
    """Place a clip's tokens. OneVision squashes each frame, halves its raster's side, and ends with one newline."""
    vision, (projected,) = _tiles(config, [WHOLE])
    edge = config.vision_config.image_size
    side = math.ceil(edge // config.vision_config.patch_size / 2)
    pooled = raster(side, side, (0, 0, *projected.box[-1, 2:]))
    frame = ImageTokens(vision, projected, pooled, (edge, edge), frames=1)
    return [*[frame] * (count - 1), replace(frame, llm=join([pooled, special("newline", tile=-1)]))]


def _frames(inputs: Mapping[str, Any], numbers: list[int]) -> dict[str, Any]:
    return {"pixel_values_videos": inputs["pixel_values_videos"][:, numbers]}


def _tiles(config: PreTrainedConfig, boxes: list[Box]) -> tuple[Run, list[Run]]:
    """Return the tower's tokens, and each tile's projected ones."""
    tower = config.vision_config
    vision = tiled(boxes, tower.image_size, tower.patch_size, encoders.special_tokens(tower))
    return vision, [encoders.features(vision[vision.tile == tile], config) for tile in range(len(boxes))]


def _squared(config: PreTrainedConfig, size: Size) -> ImageTokens:
    vision, (projected,) = _tiles(config, [encoders.squared(size)])
    return ImageTokens(vision, projected, join([projected, special("newline", tile=-1)]), size)


def _tiled(config: PreTrainedConfig, size: Size) -> ImageTokens:
    down, across = select_best_resolution(size[::-1], config.image_grid_pinpoints)
    fitted = get_patch_output_size(np.empty((0, *size[::-1])), (down, across), "channels_first")
    edge = config.vision_config.image_size
    side = config.vision_config.image_size // config.vision_config.patch_size
    canvas = centred((fitted[1], fitted[0]), (across, down))
    vision, (thumbnail, *tiles) = _tiles(config, [WHOLE, *cells(down // edge, across // edge, canvas)])

    projected = join(tiles)
    stitched = rearrange(torch.arange(len(projected)), "(r c y x) -> 1 (r y) (c x)", r=down // edge, y=side, x=side)
    kept = unpad_image(stitched, size[::-1])[0].numpy()
    grid = projected[kept.ravel()]
    rows, columns = kept.shape
    budget = int(getattr(config, "vision_aspect_ratio", "0").removeprefix("anyres_max_"))
    ratio = math.sqrt(rows * columns / (budget * side**2)) if budget else 1
    if ratio > 1.1:
        # Over its budget OneVision resamples the raster, so its tokens no longer belong to one tile.
        top, left = (np.array(stitched.shape[1:]) - kept.shape) // 2
        height, width = stitched.shape[1:]
        span = cells(height, width, canvas).reshape(height, width, 4)[top : top + rows, left : left + columns]
        rows, columns = int(rows // ratio), int(columns // ratio)
        grid = raster(rows, columns, (*span[0, 0, :2], *span[-1, -1, 2:]), tile=-1)
    lines = [
        run for row in range(rows) for run in (grid[row * columns : (row + 1) * columns], special("newline", tile=-1))
    ]
    return ImageTokens(vision, join([thumbnail, projected]), join([thumbnail, *lines]), size)
