"""ViT, DINOv2, CLIP and SigLIP, alone or as a VLM's tower: special tokens, then the patches row by row."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from vlmscope.anatomy.family import Family, Processed, Size, Tower, base_path
from vlmscope.anatomy.geometry import WHOLE, Box, ImageTokens, Run, centred, inside, join, patches, special

TYPES = {
    "vit": Tower("", ("layers",), "layernorm", pools_cls=True),
    "dinov2": Tower("", ("encoder.layer",), "layernorm"),
    "dinov2_with_registers": Tower("", ("encoder.layer",), "layernorm"),
    "clip_vision_model": Tower("", ("encoder.layers",), "post_layernorm", norm_takes_cls=True, pools_cls=True),
    "siglip_vision_model": Tower("", ("encoder.layers",), "post_layernorm"),
}
DUAL_ENCODERS = ("clip", "siglip")
"""The model types that have one of those as their `vision_model`, beside a text encoder."""


def family(model: PreTrainedModel) -> Family:
    tower = TYPES[model.config.model_type]
    path = next(name for name, _ in model.named_modules() if name.endswith(tower.blocks[0]))
    return Family(geometry, replace(tower, path=path.removesuffix(tower.blocks[0]).rstrip("."), stackable=True))


def geometry(batch: Processed) -> list[ImageTokens]:
    """Place each picture's tokens. Pictures of one size get the very same object, so their tables are made once."""
    sizes: list[Size | None] = [None] * len(batch.inputs["pixel_values"])
    if batch.sizes:
        sizes = [size for of_row in batch.sizes for size in of_row]
    examples = {size: image for image, size in enumerate(sizes)}
    by_size = {size: seen_whole(batch, batch.config, image) for size, image in examples.items()}
    return [by_size[size] for size in sizes]


def tower_of(model: PreTrainedModel) -> Tower | None:
    """Describe a VLM's `vision_tower`, if it is one of these encoders."""
    tower = TYPES.get(model.config.vision_config.model_type)
    return tower and replace(tower, path=base_path(model, "vision_tower"), used=blocks_used(model.config))


def blocks_used(config: PreTrainedConfig) -> int | None:
    """Count the blocks before `vision_feature_layer`, which indexes the hidden states from block 0's input on."""
    layers = getattr(config, "vision_feature_layer", None)
    if layers is None:
        return None
    states = config.vision_config.num_hidden_layers + 1
    return max(layer % states for layer in ([layers] if isinstance(layers, int) else layers))


def special_tokens(config: PreTrainedConfig) -> list[str]:
    cls = ["cls"] if config.model_type != "siglip_vision_model" else []
    return cls + ["register"] * getattr(config, "num_register_tokens", 0)


def features(run: Run, config: PreTrainedConfig) -> Run:
    """Return one tile's tokens as the projector gets them. The default strategy drops the first, whatever it is."""
    return run[1:] if getattr(config, "vision_feature_select_strategy", "full") == "default" else run


def seen_whole(batch: Processed, config: PreTrainedConfig, image: int) -> ImageTokens:
    """Make the vision tokens of a picture that is resized, and perhaps squared or cropped, to one input.

    Args:
        batch: The processed batch.
        config: The vision tower's configuration.
        image: The picture's number in the batch.

    Returns:
        Its special tokens and then its patches.
    """
    height, width = batch.inputs["pixel_values"].shape[-2:]
    frame = covered(batch.image_processor, batch.size(image), (width, height))
    grid = patches(width, height, config.patch_size, WHOLE if frame is None else frame)
    tokens = ImageTokens(join([*map(special, special_tokens(config)), grid]), size=(width, height))
    return tokens.without_boxes("this processor pads or resizes in a way not known here.") if frame is None else tokens


def squared(size: Size) -> Box:
    return centred(size, (max(size), max(size)))


def covered(processor: Any, size: Size | None, canvas: Size) -> Box | None:
    """Find the part of an original that is left after a processor has squared, resized and cropped it.

    Args:
        processor: An image processor or a video processor.
        size: The original's width and height, if known.
        canvas: The width and height of the model's input.

    Returns:
        That part in fractions of the original, or None if the processor's way is not known.
    """
    if size is None:
        return WHOLE
    outer: Box = WHOLE
    if getattr(processor, "do_pad", False):
        if not hasattr(processor, "pad_to_square"):
            return None
        outer = squared(size)
        size = (max(size), max(size))
    if not getattr(processor, "do_center_crop", False):
        return outer
    if processor.do_resize:
        target = {name: pixels for name, pixels in dict(processor.size).items() if pixels}
        if target.keys() == {"height", "width"}:
            size = (target["width"], target["height"])
        elif target.keys() == {"shortest_edge"} and not hasattr(processor, "crop_pct"):
            size = (target["shortest_edge"] * size[0] // min(size), target["shortest_edge"] * size[1] // min(size))
        else:
            return None
    return inside(outer, centred(size, canvas))
