"""The settings of `generate`, and what its token ids say."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy import Anatomy

DEFAULTS = {"max_new_tokens": 32, "do_sample": False, "num_beams": 1}
_NEUTRAL = {
    "repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_new_tokens": 0,
    "min_length": 0, "bad_words_ids": None, "suppress_tokens": None, "begin_suppress_tokens": None,
    "sequence_bias": None, "forced_bos_token_id": None, "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None, "penalty_alpha": None,
}  # fmt: skip
"""The values at which a checkpoint's own settings leave the largest logit as the choice."""
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", *_NEUTRAL)
# With any other value, a forward pass is no longer one step of one sequence per sample.
FIXED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "assistant_model": None,
    "prompt_lookup_num_tokens": None,
    "prefill_chunk_size": None,
    "past_key_values": None,
    "cache": None,
    "custom_generate": None,
}
# A user's function may go by the row's number.
_CALLBACKS = {"logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria", "streamer"}


class Generation:
    def __init__(self, anatomy: Anatomy, seed: int | None, kwargs: dict[str, Any]) -> None:
        if "logits" not in anatomy.sites or not anatomy.family.llm:
            raise ValueError(f"{anatomy.name} has no language head, so it cannot generate. Use model.run.")
        kwargs = dict(kwargs)
        config = kwargs.pop("generation_config", None)
        given = (config.to_diff_dict() if config else {}) | kwargs
        given.pop("transformers_version", None)
        given = {name: value for name, value in given.items() if value is not None or name not in DEFAULTS}
        if isinstance(given.get("sequence_bias"), dict):
            # Its other form can be written as JSON, as a result's settings are.
            given["sequence_bias"] = [[list(ids), bias] for ids, bias in given["sequence_bias"].items()]
        count = given.get("max_new_tokens", 1)
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"max_new_tokens must be a whole number of at least 1, not {count!r}. For none, use run.")
        for end in ("min", "max"):
            if given.get(f"{end}_length"):
                raise ValueError(f"{end}_length counts a batch's padding, which would vary it. Use {end}_new_tokens.")
        for name, fixed in FIXED.items():
            if given.get(name) not in (None, fixed):
                raise ValueError(f"generate follows one sequence per sample, a token at a time, so it takes no {name}.")

        # Some models' generate hands over to an inner language model, whose settings then apply.
        owners = [anatomy.model.get_submodule(anatomy.sites["logits"].path), *anatomy.model.modules()]
        defaults = next(owner.generation_config for owner in owners if getattr(owner, "generation_config", None))
        self.tokenizer = anatomy.tokenizer
        ends = given.get("eos_token_id", defaults.eos_token_id)
        pads = [given.get("pad_token_id"), defaults.pad_token_id, getattr(self.tokenizer, "pad_token_id", None)]
        self.ends: list[int] = [] if ends is None else np.atleast_1d(ends).tolist()
        self.pad: int = next(token for token in [*pads, *self.ends, 0] if token is not None)
        shipped = {name: value for name in _OF_SAMPLING if (value := getattr(defaults, name, None)) is not None}
        overruled = {name: value for name, value in _NEUTRAL.items() if shipped.get(name, value) != value}
        self.inherited = shipped if given.get("do_sample") else {}
        """The checkpoint's own settings that apply where the user gives none."""
        self.kwargs: dict[str, Any] = DEFAULTS | ({} if self.inherited else overruled) | given
        self.kwargs |= {"pad_token_id": self.pad, "return_dict_in_generate": False}
        if "stop_strings" in given:
            # Another thread prepares the next batch with the original.
            self.kwargs["tokenizer"] = copy.deepcopy(self.tokenizer)
        self.samples = bool(self.kwargs["do_sample"])
        if self.samples and anatomy.sandboxed:
            raise ValueError("This server's sandbox cannot be given a seed, so it can decode only greedily.")
        penalty = (self.inherited | given).get("repetition_penalty") not in (None, 1)
        stops = given.keys() & {"stop_strings", "stopping_criteria"}
        self.needs_solitude = self.samples or bool((penalty or stops) and self.pad in self.ends)
        """Rows of a batch share one random stream; and padding that is also an end token would be taken for one."""
        self.stacks = not self.needs_solitude and not given.keys() & _CALLBACKS
        """Whether sweep points can be further rows of one call."""
        self.reaches_model = bool(given.keys() - vars(defaults).keys() - _CALLBACKS - {"tokenizer"})
        """Whether some keyword is no setting of generation, and so goes to the model's forward pass."""
        settings = {
            name: given.get(name, getattr(defaults, name, None)) for name in ("use_cache", "cache_implementation")
        }
        self.plain_cache = settings["use_cache"] is not False and settings["cache_implementation"] is None
        self._marks: dict[str, str] = {}
        self.steps: int = self.kwargs["max_new_tokens"] - 1
        self.is_repeatable = seed is not None or not self.samples
        self.seed = (seed or 0) if self.is_repeatable else int(torch.randint(2**62, (), device="cpu"))

    def as_ids(self) -> Generation:
        """Return the same settings, with texts that are token ids, from which a later run can be fed the tokens."""
        twin = copy.copy(self)
        twin.tokenizer = None
        twin._marks = {"text": "token ids"}
        return twin

    def seed_for(self, rows: Sequence[int]) -> int:
        """Every sweep point of a sample draws the same random numbers, so that only the edit differs."""
        return int(np.random.SeedSequence([self.seed, rows[0]]).generate_state(1)[0])

    def settings(self) -> dict[str, Any]:
        return self.kwargs | ({"seed": self.seed} if self.samples else {}) | self._marks

    def text(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(list(ids), skip_special_tokens=True).strip()


def without_compiling(settings: dict[str, Any]) -> dict[str, Any]:
    """With a static cache on a GPU, `generate` compiles the model, and Dynamo cannot follow a trace's interventions."""
    if (config := settings.get("generation_config")) is None:
        return settings | {"disable_compile": True}
    config = copy.deepcopy(config)
    config.disable_compile = True
    return settings | {"generation_config": config}
