"""Gemma 4: a picture keeps its shape, and its patches are padded to a fixed count. Squares of them are pooled.

Its LLM may give each block an input of its own, and may have its later blocks use the keys of earlier ones.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from vlmscope.anatomy.families.text import decoder
from vlmscope.anatomy.family import POOLED, Family, Processed, Tower, Video, base_path
from vlmscope.anatomy.geometry import ImageTokens, join, raster, special


def family(model: PreTrainedModel) -> Family | None:
    if model.base_model.vision_tower is None:
        return None
    text = model.config.get_text_config()
    attentions = [block.self_attn for block in model.base_model.language_model.layers]
    shares_keys = any(attention.is_kv_shared_layer for attention in attentions)
    lenders = [number for number, attention in enumerate(attentions) if attention.store_full_length_kv]
    llm = replace(
        decoder(model),
        stackable=True,
        reuses_keys=not (shares_keys or text.hidden_size_per_layer_input),
        skippable=lenders[0] if shares_keys else None,
    )
    return Family(
        geometry,
        Tower(base_path(model, "vision_tower"), ("encoder.layers",)),
        base_path(model, "embed_vision"),
        llm,
        markers=("boi_token_id", "eoi_token_id"),
        causal=not text.use_bidirectional_attention,
        features=POOLED,
        plain_blocks=False,
        rereads_embeddings=bool(text.hidden_size_per_layer_input),
        video=Video(_frames),
    )


def geometry(batch: Processed) -> list[ImageTokens]:
    config = batch.config.vision_config
    images = [_image(config, positions) for positions in batch.inputs.get("image_position_ids", ())]
    of_frames = batch.inputs["video_position_ids"].flatten(0, -3) if "video_position_ids" in batch.inputs else ()
    return batch.in_prompt_order(images, [replace(_image(config, positions), frames=1) for positions in of_frames])


def _image(config: PreTrainedConfig, positions: Int[Tensor, "patch 2"]) -> ImageTokens:
    # Each patch has its column and its row, and padding has -1.
    columns, rows = (positions.amax(0) + 1).tolist()
    vision = join([raster(rows, columns), special("padding", len(positions) - rows * columns)])
    pooled = raster(rows // config.pooling_kernel_size, columns // config.pooling_kernel_size)
    return ImageTokens(vision, pooled, size=(columns * config.patch_size, rows * config.patch_size))


def _frames(inputs: Mapping[str, Any], numbers: list[int]) -> dict[str, Any]:
    taken = {name: inputs[name][..., numbers, :, :] for name in ("pixel_values_videos", "video_position_ids")}
    return taken | {"num_frames_per_video": torch.tensor([len(numbers)])}
