"""LLaVA: one input per picture, usually its centre, with each patch projected alone."""

from __future__ import annotations

from dataclasses import replace

from transformers import PreTrainedModel

from vlmscope.anatomy.families import encoders
from vlmscope.anatomy.families.text import decoder
from vlmscope.anatomy.family import POOLED, Family, Processed, base_path
from vlmscope.anatomy.geometry import ImageTokens


def family(model: PreTrainedModel) -> Family | None:
    tower = encoders.tower_of(model)
    projector = base_path(model, "multi_modal_projector")
    return Family(geometry, tower, projector, decoder(model), features=POOLED) if tower else None


def geometry(batch: Processed) -> list[ImageTokens]:
    count = len(batch.inputs["pixel_values"])
    config = batch.config
    images = [encoders.seen_whole(batch, config.vision_config, image) for image in range(count)]
    return [replace(image, projector=encoders.features(image.vision, config)) for image in images]
