"""BLIP-2 with OPT: a squashed picture, then a Q-Former whose queries stand for no one place."""

from __future__ import annotations

from dataclasses import replace

from transformers import PreTrainedModel

from vlmscope.anatomy.families import encoders
from vlmscope.anatomy.family import Family, Processed, Tower
from vlmscope.anatomy.geometry import ImageTokens, special

_QUERIES = (
    "from the projector on, BLIP-2's tokens are queries, each of which sees the whole picture. "
    "Select regions at a vision site."
)


def family(model: PreTrainedModel) -> Family | None:
    if model.config.text_config.model_type != "opt" or not hasattr(model, "language_model"):
        return None
    return Family(
        geometry,
        Tower("vision_model", ("encoder.layers",), "post_layernorm"),
        "language_projection",
        Tower("language_model.model.decoder", ("layers",), "final_layer_norm", stackable=True),
        head="language_model",  # BLIP-2's generate goes straight to it.
        placeholder="",
    )


def geometry(batch: Processed) -> list[ImageTokens]:
    queries = special("visual", batch.config.num_query_tokens).without_boxes(_QUERIES)
    images = range(len(batch.inputs["pixel_values"]))
    return [replace(encoders.seen_whole(batch, batch.config.vision_config, n), projector=queries) for n in images]
