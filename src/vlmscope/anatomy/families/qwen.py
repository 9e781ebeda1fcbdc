"""Qwen2-VL to Qwen3.5: images packed end to end, with the patches that merge into one token adjacent.

Qwen2.5-VL also sorts those groups into attention windows. Qwen3-VL also feeds some vision blocks to the LLM directly.
A video's patches span two frames, and each such pair goes through the tower as an image does.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.vision_utils import get_vision_window_index

from vlmscope.anatomy.families.text import decoder
from vlmscope.anatomy.family import POOLED, Family, Processed, Tower, Video, base_path
from vlmscope.anatomy.geometry import ImageTokens, raster


def family(model: PreTrainedModel) -> Family:
    config = model.config.vision_config
    path = base_path(model, "visual")
    norm = "merger.ln_q" if hasattr(model.base_model.visual.merger, "ln_q") else "merger.norm"
    deepstack = config.deepstack_visual_indexes if hasattr(model.base_model.visual, "deepstack_merger_list") else ()
    return Family(
        geometry,
        Tower(path, ("blocks",), norm, global_blocks=tuple(getattr(config, "fullatt_block_indexes", ()))),
        f"{path}.merger",
        decoder(model),
        routes={block: f"{path}.deepstack_merger_list.{number}" for number, block in enumerate(deepstack)},
        markers=("vision_start_token_id", "vision_end_token_id"),
        features=(*POOLED, "deepstack_features") if deepstack else POOLED,
        video=Video(_frames),
    )


def qwen3_5(model: PreTrainedModel) -> Family:
    """Describe Qwen3.5, most of whose blocks have linear attention, with a state and no keys. The others gate heads."""
    llm = replace(decoder(model), stackable=True, reuses_keys=False)
    return replace(family(model), llm=llm, plain_blocks=False)


def geometry(batch: Processed) -> list[ImageTokens]:
    config = batch.config.vision_config
    images = [_image(config, rows, columns) for _, rows, columns in _grids(batch, "image")]
    frames = []
    for pairs, rows, columns in _grids(batch, "video"):
        frames += [replace(_image(config, rows, columns), frames=config.temporal_patch_size)] * pairs
    return batch.in_prompt_order(images, frames)


def _grids(batch: Processed, kind: str) -> list[list[int]]:
    grids = batch.inputs.get(f"{kind}_grid_thw")
    return [] if grids is None else grids.tolist()


def _frames(inputs: Mapping[str, Any], numbers: list[int]) -> dict[str, Any]:
    ((pairs, rows, columns),) = inputs["video_grid_thw"].tolist()
    patches = inputs["pixel_values_videos"].unflatten(0, (pairs, -1))[numbers].flatten(0, 1)
    return {"pixel_values_videos": patches, "video_grid_thw": torch.tensor([[len(numbers), rows, columns]])}


def _image(config: PreTrainedConfig, rows: int, columns: int) -> ImageTokens:
    merge = config.spatial_merge_size
    size = (columns * config.patch_size, rows * config.patch_size)
    groups = rearrange(np.arange(rows * columns), "(r y c x) -> (r c) (y x)", r=rows // merge, y=merge, x=merge)
    grid = raster(rows, columns)
    merged = raster(rows // merge, columns // merge)
    if not hasattr(config, "fullatt_block_indexes"):
        return ImageTokens(grid[groups.ravel()], merged, size=size)

    # The merger's output is still in window order; the model undoes that only afterwards.
    shape = torch.tensor([[1, rows, columns]])
    order, bounds = (t.numpy() for t in get_vision_window_index(shape, merge, config.window_size, config.patch_size))
    vision = replace(grid[groups[order].ravel()], window=np.arange(len(bounds) - 1).repeat(np.diff(bounds)))
    embedded = np.arange(rows * columns).reshape(groups.shape)[order].ravel()
    return ImageTokens(vision, merged[order], merged, size, patches=np.argsort(embedded))
