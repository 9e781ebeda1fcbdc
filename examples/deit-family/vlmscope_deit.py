"""DeiT: a ViT with a distillation token after CLS."""

from dataclasses import replace
from typing import Any

from vlmscope.anatomy import Family, Processed, Tower
from vlmscope.anatomy.families.encoders import seen_whole
from vlmscope.anatomy.family import base_path
from vlmscope.anatomy.geometry import ImageTokens, join, special


def family(model: Any) -> Family:
    return Family(geometry, Tower(base_path(model), blocks=("layers",), norm="layernorm"))


def geometry(batch: Processed) -> list[ImageTokens]:
    images = [seen_whole(batch, batch.config, number) for number in range(len(batch.inputs["pixel_values"]))]
    return [replace(vit, vision=join([vit.vision[:1], special("register"), vit.vision[1:]])) for vit in images]
