"""Digests of a model as it is now: of its weights and attributes, and of what a small rerun of it gives."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from vlmscope.anatomy import Anatomy
from vlmscope.anatomy.observing.observe import input_device
from vlmscope.anatomy.observing.precision import autocast_dtype
from vlmscope.engine.sameness.digests import Digester, UnknowableError, digest
from vlmscope.ops.steps import rounds_float32

_NOT_OF_A_PASS = frozenset({"generation_config", "peft_config", "_hf_peft_config_loaded", "use_cache"})
"""Attributes in which a fine-tune may differ from its base model, and which change no activation by themselves."""


class ModelState:
    """The model's part of the cache's keys. Each is made when it is first needed, and is None if none can vouch."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy

    @cached_property
    def vision(self) -> str | None:
        """Of all that image features depend on."""
        anatomy = self._anatomy
        model = anatomy.model
        processor = anatomy.processor
        unused = ["tokenizer"] if anatomy.options.has_clips else ["tokenizer", "video_processor"]
        settings = {name: part for name, part in vars(processor).items() if name not in unused}
        modes = [precision_of(anatomy), input_device(model), torch.is_inference_mode_enabled()]
        left_out = anatomy.llm_parts
        return self._digest("vision", [model, type(processor), settings, modes], left_out)

    @cached_property
    def whole(self) -> str | None:
        """Of all that comes before the logits."""
        if self.vision is None or not self._anatomy.family.llm:
            return self.vision
        llm, *head = self._anatomy.llm_parts
        return self._digest("llm", [self.vision, llm], left_out=head)

    def _digest(self, tower: str, parts: list[Any], left_out: list[Any]) -> str | None:
        rerun = self._anatomy.options.rerun
        if rerun is None or rerun.brief is None or rerun.brief.user_code[tower]:
            return None
        if tower == "llm" and tower not in rerun.towers:
            return None
        digester = Digester(left_out, ignored=_NOT_OF_A_PASS)
        try:
            stamp = digester.digest([parts, rerun.brief.tensors[tower]])
        except UnknowableError:
            return None
        return None if digester.met_absent_weights else stamp


def behaviour_of(anatomy: Anatomy) -> str | None:
    """Digest the numbers that the model's brief rerun gives, or return None if it cannot be rerun."""
    brief = anatomy.options.brief
    return digest(brief.tensors) if brief else None


def precision_of(anatomy: Anatomy) -> str:
    """Name the settings outside the model that change how it rounds. A server has its own."""
    if anatomy.hosting:
        return ""
    dtype = autocast_dtype(anatomy.model)
    settings = [f"autocast to {dtype}"] if dtype else []
    if rounds_float32():
        settings.append("TF32")
    return " and ".join(settings)
