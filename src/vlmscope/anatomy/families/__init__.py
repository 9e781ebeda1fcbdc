"""One file per token geometry. Each has a function from a loaded model to its `Family`, or to None for a variant
that it does not cover. Another package adds one as an entry point in `vlmscope.families`, named for the model type.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from transformers import PreTrainedModel

from vlmscope.anatomy.families import (
    blip2,
    encoders,
    gemma,
    gemma4,
    idefics2,
    idefics3,
    internvl,
    llava,
    llava_next,
    mistral3,
    mllama,
    ovis2,
    qwen,
    text,
)  # fmt: skip
from vlmscope.anatomy.family import Family

FAMILIES: dict[str, Callable[[Any], Family | None]] = {
    **dict.fromkeys(encoders.TYPES, encoders.family),
    **dict.fromkeys(text.TYPES, text.family),
    "blip-2": blip2.family,
    "gemma3": gemma.gemma3,
    "gemma4": gemma4.family,
    "idefics2": idefics2.family,
    "idefics3": idefics3.family,
    "internvl": internvl.family,
    "llava": llava.family,
    "llava_next": llava_next.family,
    "llava_onevision": llava_next.family,
    "mistral3": mistral3.family,
    "mllama": mllama.family,
    "ovis2": ovis2.family,
    "paligemma": gemma.paligemma,
    "qwen2_5_vl": qwen.family,
    "qwen2_vl": qwen.family,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "qwen3_vl": qwen.family,
    "smolvlm": idefics3.family,
}


def family_of(model: PreTrainedModel) -> Family | None:
    model_type = model.config.model_type
    for plugin in entry_points(group="vlmscope.families", name=model_type):
        return plugin.load()(model)
    # A checkpoint's own code may reuse a model type's name for another architecture.
    known = model_type in FAMILIES and not type(model).__module__.startswith("transformers_modules")
    return FAMILIES[model_type](model) if known else None
