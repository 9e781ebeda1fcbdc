"""ViT: the picture is squashed to the model's size, and CLS comes before the patches."""

from __future__ import annotations

from vlmscope.anatomy.family import Family, Processed, Tower
from vlmscope.anatomy.geometry import NOWHERE, ImageTokens, join, raster, special


def geometry(batch: Processed) -> list[list[ImageTokens]]:
    count, _, height, width = batch.inputs["pixel_values"].shape
    patch = batch.config.patch_size
    rows, columns = height // patch, width // patch
    reframed = any(getattr(batch.processor, step, False) for step in ("do_center_crop", "do_pad"))
    covered = NOWHERE if reframed else (0, 0, columns * patch / width, rows * patch / height)
    unplaced = "this processor crops or pads the picture." if reframed else None
    tokens = join([special("cls"), raster(rows, columns, covered)])
    return [[ImageTokens(tokens, size=(width, height), unplaced=unplaced)]] * count


FAMILY = Family(("vit",), geometry, vision=Tower("", "layers", "layernorm"))
