"""Mllama: tiles of a canvas that is padded at the right and bottom. The LLM sees them only by cross-attention.

Unused tiles and the slots that round each tile up to a multiple of 8 are attended to like any token, so they are
`filler`, not padding.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.mllama.image_processing_mllama import get_image_size_fit_to_canvas

from vlmscope.anatomy.families.text import decoder
from vlmscope.anatomy.family import Family, Processed, Size, Tower, base_path
from vlmscope.anatomy.geometry import WHOLE, ImageTokens, Run, cells, join, patches, special

_NOT_IN_LLM = (
    "Mllama's LLM has no visual tokens: it reads the image by cross-attention. "
    "Select them at projector or a vision site."
)
_NO_SIZE = "how much of Mllama's canvas the picture fills is not in a processor's output. Use vs.Samples."


def family(model: PreTrainedModel) -> Family:
    config = model.config.vision_config
    blocks = tuple(range(config.num_hidden_layers + config.num_global_layers))
    stacks = ("transformer.layers", "global_transformer.layers")
    tower = Tower(base_path(model, "vision_model"), stacks, global_blocks=blocks)
    return Family(geometry, tower, base_path(model, "multi_modal_projector"), decoder(model))


def geometry(batch: Processed) -> list[ImageTokens]:
    config = batch.config.vision_config
    images: list[ImageTokens] = []
    for ratio in batch.inputs["aspect_ratio_ids"].flatten().tolist():
        if ratio:
            rows, columns = config.supported_aspect_ratios[ratio - 1]
            images.append(_image(config, rows, columns, batch.size(len(images))))
        else:
            # A sample with fewer images than the batch's most is filled up with blank ones, after its own.
            last = images[-1]
            blank = _image(config, 1, 1, None)
            assert last.projector is not None and blank.projector is not None
            vision = join([last.vision, special("padding", len(blank.vision))])
            images[-1] = replace(
                last, vision=vision, projector=join([last.projector, special("padding", len(blank.projector))])
            )
    count = (config.image_size // config.patch_size) ** 2
    is_patch = np.isin(np.arange(count + 1 + -(count + 1) % 8), range(1, count + 1))
    return [replace(image, patches=np.flatnonzero(np.resize(is_patch, len(image.vision)))) for image in images]


def _image(config: PreTrainedConfig, rows: int, columns: int, size: Size | None) -> ImageTokens:
    edge = config.image_size
    canvas = WHOLE
    if size:
        height, width = get_image_size_fit_to_canvas(size[1], size[0], rows * edge, columns * edge, edge)
        canvas = (0, 0, columns * edge / width, rows * edge / height)
    tiles: list[Run] = [
        join([special("cls", tile=tile), patches(edge, edge, config.patch_size, box, tile)])
        for tile, box in enumerate(cells(rows, columns, canvas))
    ]
    tiles += [special("filler", len(tiles[0]), tile) for tile in range(len(tiles), config.max_num_tiles)]
    vision = join(
        run for tile, patches in enumerate(tiles) for run in (patches, special("filler", -len(patches) % 8, tile))
    )
    image = ImageTokens(vision, join(tiles), size=(columns * edge, rows * edge))
    image = image if size else image.without_boxes(_NO_SIZE)
    return replace(image, llm=special("marker", tile=-1).without_boxes(_NOT_IN_LLM))
