"""Qwen2-VL to Qwen3.5: images packed end to end, with the patches that merge into one token adjacent.

Qwen2.5-VL also sorts those groups into attention windows. Qwen3-VL also feeds some vision blocks to the LLM directly.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from transformers.vision_utils import get_vision_window_index

from vlmscope.anatomy.family import POOLED, Family, Processed, Tower, base_path, decoder
from vlmscope.anatomy.geometry import ImageTokens, raster


def family(model: Any) -> Family:
    config, path = model.config.vision_config, base_path(model, "visual")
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
    )


def qwen3_5(model: Any) -> Family:
    """Most of its LLM's blocks have linear attention, which keeps a state and no keys. The others gate their heads."""
    llm = replace(decoder(model), stackable=True, reuses_keys=False)
    return replace(family(model), llm=llm, plain_blocks=False)


def geometry(batch: Processed) -> list[ImageTokens]:
    return [_image(batch.config.vision_config, *grid[1:]) for grid in batch.inputs["image_grid_thw"].tolist()]


def _image(config: Any, rows: int, columns: int) -> ImageTokens:
    merge, size = config.spatial_merge_size, (columns * config.patch_size, rows * config.patch_size)
    groups = rearrange(np.arange(rows * columns), "(r y c x) -> (r c) (y x)", r=rows // merge, y=merge, x=merge)
    grid, merged = raster(rows, columns), raster(rows // merge, columns // merge)
    if not hasattr(config, "fullatt_block_indexes"):
        return ImageTokens(grid[groups.ravel()], merged, size=size)

    # The merger's output is still in window order; the model undoes that only afterwards.
    shape = torch.tensor([[1, rows, columns]])
    order, bounds = (t.numpy() for t in get_vision_window_index(shape, merge, config.window_size, config.patch_size))
    vision = replace(grid[groups[order].ravel()], window=np.arange(len(bounds) - 1).repeat(np.diff(bounds)))
    embedded = np.arange(rows * columns).reshape(groups.shape)[order].ravel()
    return ImageTokens(vision, merged[order], merged, size, patches=np.argsort(embedded))
