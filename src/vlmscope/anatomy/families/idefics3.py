"""Idefics3 and SmolVLM: the picture is stretched over square tiles, row by row, and a thumbnail comes last."""

from __future__ import annotations

import re

import numpy as np

from vlmscope.anatomy.family import Family, Processed, Tower
from vlmscope.anatomy.geometry import NOWHERE, WHOLE, ImageTokens, cells, join, raster

MARKER = "<fake_token_around_image>"
_UNMARKED = (
    "this model's tiles are placed by the row and column markers in the prompt, and they could not be read. "
    "Use the model's processor, and pass it to vs.wrap."
)


def geometry(batch: Processed) -> list[list[ImageTokens]]:
    if "pixel_values" not in batch.inputs:
        return [[] for _ in batch.inputs["input_ids"]]
    pixels = batch.inputs["pixel_values"]
    edge = pixels.shape[-1]
    side = edge // batch.config.vision_config.patch_size
    merged = side // batch.config.scale_factor

    def image(boxes: list, rows: int = 1, columns: int = 1, unplaced: str | None = None) -> ImageTokens:
        vision, projector = (join(raster(n, n, box, tile) for tile, box in enumerate(boxes)) for n in (side, merged))
        return ImageTokens(vision, projector, (columns * edge, rows * edge), unplaced, whole=not unplaced)

    samples = []
    # The model takes a tile of zeros for padding and drops it before the tower.
    for ids, tiles in zip(batch.inputs["input_ids"].numpy(), pixels.flatten(2).any(-1).sum(-1).tolist(), strict=True):
        grids = _grids(ids, batch)
        images = [image([*cells(*grid), WHOLE], *grid) if grid else image([WHOLE]) for grid in grids]
        if sum(len(found.vision) for found in images) != tiles * side**2:
            images = [image([WHOLE])] if tiles == 1 else [image([NOWHERE] * tiles, unplaced=_UNMARKED)]
        samples.append(images)
    return samples


def _grids(ids: np.ndarray, batch: Processed) -> list[tuple[int, int] | None]:
    """Each image's rows and columns, which the marker of its last tile gives; None for a thumbnail alone."""
    if batch.processor is None:
        return []
    text = batch.processor.tokenizer.decode(ids[ids != batch.config.image_token_id])
    found = re.findall(rf"(?:<row_(\d+)_col_(\d+)>\s*)?{MARKER}\s*<global-img>", text)
    return [(int(rows), int(columns)) if rows else None for rows, columns in found]


FAMILY = Family(
    ("idefics3", "smolvlm"),
    geometry,
    vision=Tower("vision_model", "encoder.layers", "post_layernorm"),
    projector="connector",
    llm=Tower("text_model", "layers", "norm"),
    markers=(MARKER, MARKER),
)
