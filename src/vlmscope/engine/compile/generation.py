"""The settings of `generate`, and what its token ids say."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import StoppingCriteriaList, StopStringCriteria

from vlmscope.anatomy import Anatomy

DEFAULTS = {"max_new_tokens": 32, "do_sample": False, "num_beams": 1}
_PLAIN_CACHE = {"use_cache": True, "cache_implementation": "dynamic"}
_NEUTRAL = {
    "repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "min_new_tokens": 0,
    "min_length": 0, "bad_words_ids": None, "suppress_tokens": None, "begin_suppress_tokens": None,
    "sequence_bias": None, "forced_bos_token_id": None, "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None, "penalty_alpha": None,
}  # fmt: skip
"""The values at which a checkpoint's own settings leave the largest logit as the choice."""
_OF_PROMPT = ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty")
"""The logits processors that look at the prompt, and cannot be kept from its padding."""
_OF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p", *_NEUTRAL)
_DRAFTS = "it drafts several tokens at once, and an edit must be made at each before the next is chosen"
_OWN_CACHE = "edits are placed by the whole prompt, so it must run whole, into a new cache"
_OTHER_LOOP = "it needs a decoding loop of its own, which would not make the edits"
FIXED = {
    "assistant_model": (None, _DRAFTS),
    "prompt_lookup_num_tokens": (None, _DRAFTS),
    "prefill_chunk_size": (None, _OWN_CACHE),
    "past_key_values": (None, _OWN_CACHE),
    "cache": (None, _OWN_CACHE),
    "token_healing": (False, "it changes the prompt's tokens after they have been selected"),
    "guidance_scale": (1, "its second run would have none of the edits. ops.Contrast does the same with a vs.Run"),
    "custom_generate": (None, _OTHER_LOOP),
    "num_beam_groups": (1, _OTHER_LOOP),
    "constraints": (None, _OTHER_LOOP),
    "force_words_ids": (None, _OTHER_LOOP),
    "penalty_alpha": (0, _OTHER_LOOP),
    "dola_layers": (None, "its loop would not make the edits. ops.Contrast with a Ref to ops.Lens does the same"),
}
"""Settings that can have only one value, each with the reason."""
SEVERAL_TEXTS = ("num_beams", "num_return_sequences")
_OF_THE_LOOP = {*SEVERAL_TEXTS, "length_penalty", "early_stopping", "streamer", "stop_strings", "tokenizer"}
"""What the interpreter's loop sees to itself, and transformers' `generate` is not told."""
# A user's function may go by the row's number.
_CALLBACKS = {"logits_processor", "prefix_allowed_tokens_fn", "stopping_criteria", "streamer"}


class Generation:
    """With `is_foreign`, someone else calls transformers' `generate`, whose own loop then runs."""

    def __init__(self, anatomy: Anatomy, seed: int | None, kwargs: dict[str, Any], is_foreign: bool = False) -> None:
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
        self.has_own_loop = not (is_foreign or anatomy.sandboxed)
        _refuse_settings(given, self.has_own_loop)
        self.beams: int = given.get("num_beams", 1)
        self.draws: int = given.get("num_return_sequences") or 1

        # Some models' generate hands over to an inner language model, whose settings then apply.
        owners = [anatomy.model.get_submodule(anatomy.sites["logits"].path), *anatomy.model.modules()]
        defaults = next(owner.generation_config for owner in owners if getattr(owner, "generation_config", None))
        self.tokenizer = anatomy.tokenizer
        if getattr(defaults, "stop_strings", None):
            given.setdefault("stop_strings", defaults.stop_strings)
        for name, (fixed, _) in FIXED.items():
            if getattr(defaults, name, None) not in (None, fixed):
                given[name] = fixed
        ends = given.get("eos_token_id", defaults.eos_token_id)
        pads = [given.get("pad_token_id"), defaults.pad_token_id, getattr(self.tokenizer, "pad_token_id", None)]
        self.ends: list[int] = [] if ends is None else np.atleast_1d(ends).tolist()
        self.pad: int = next(token for token in [*pads, *self.ends, 0] if token is not None)
        shipped = {name: getattr(defaults, name, None) for name in _OF_SAMPLING}
        shipped = {name: value for name, value in shipped.items() if value is not None}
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
        self.has_penalty = (self.inherited | given).get("repetition_penalty") not in (None, 1)
        stops = given.keys() & {"stop_strings", "stopping_criteria"}
        sees_padding = any(
            (self.inherited | given).get(name) not in (None, _NEUTRAL.get(name, 0)) for name in _OF_PROMPT
        )
        sees_padding |= not self.has_own_loop and bool(self.has_penalty or stops)
        self.needs_solitude = sees_padding and self.pad in self.ends
        """Whether padding that is also an end token would be taken for one."""
        self.stacks = not self.needs_solitude and not given.keys() & _CALLBACKS
        """Whether sweep points can be further rows of one call."""
        self.reaches_model = bool(given.keys() - vars(defaults).keys() - _CALLBACKS - {"tokenizer"})
        """Whether some keyword is no setting of generation, and so goes to the model's forward pass."""
        settings = {
            name: given.get(name, getattr(defaults, name, None)) for name in ("use_cache", "cache_implementation")
        }
        is_plain = settings["use_cache"] is not False and settings["cache_implementation"] is None
        self.plain_cache = is_plain or self.beams > 1
        self.beam_rules = {
            name: next(value for value in (given.get(name), getattr(defaults, name, None), usual) if value is not None)
            for name, usual in [("length_penalty", 1.0), ("early_stopping", False)]
        }
        self.follows = False
        """Whether these are the settings of a donor, which is fed another run's tokens."""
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

    def following(self) -> Generation:
        """Return the settings of a donor, which chooses nothing and always keeps a KV cache."""
        twin = copy.copy(self)
        twin.kwargs = DEFAULTS | _PLAIN_CACHE | {"max_new_tokens": self.steps + 1, "pad_token_id": self.pad}
        twin.follows = twin.plain_cache = True
        twin.reaches_model = False
        vars(twin).pop("options", None)
        return twin

    @cached_property
    def options(self) -> dict[str, Any]:
        """The keywords of transformers' `generate`."""
        if not self.has_own_loop:
            return without_compiling(self.kwargs)
        options = {name: value for name, value in self.kwargs.items() if name not in _OF_THE_LOOP}
        options |= dict.fromkeys(SEVERAL_TEXTS, 1) | {"stop_strings": None}
        strings = self.kwargs.get("stop_strings")
        if strings:
            # Given a loop, generate forgets the tokenizer that it would make this with.
            criterion = StopStringCriteria(self.kwargs["tokenizer"], strings)
            options["stopping_criteria"] = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), criterion])
        return options | _PLAIN_CACHE if self.beams > 1 else options

    def seed_for(self, row: int, draw: int = 0) -> int:
        """Return the seed of one of a sample's texts.

        It is the same at every sweep point, so that only the edit differs.
        """
        return int(np.random.SeedSequence([self.seed, row, draw]).generate_state(1)[0])

    def settings(self) -> dict[str, Any]:
        return self.kwargs | ({"seed": self.seed} if self.samples else {}) | self._marks

    def text(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(list(ids), skip_special_tokens=True).strip()


def _refuse_settings(given: dict[str, Any], has_own_loop: bool) -> None:
    for name in ("max_new_tokens", *SEVERAL_TEXTS):
        count = 1 if given.get(name) is None else given[name]
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
            advice = " For none, use run." if name == "max_new_tokens" else ""
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}.{advice}")
        if name in SEVERAL_TEXTS and count > 1 and not has_own_loop:
            raise ValueError(
                "Here transformers' own loop decodes, and edits can follow it for only one sequence per sample, so it "
                f"takes no {name}. Use the generate of a local vlmscope model."
            )
    for end in ("min", "max"):
        if given.get(f"{end}_length"):
            raise ValueError(f"{end}_length counts a batch's padding, which would vary it. Use {end}_new_tokens.")
    for name, (fixed, reason) in FIXED.items():
        if given.get(name) not in (None, fixed):
            raise ValueError(f"generate takes no {name}, since {reason}.")

    beams, draws = (given.get(name) or 1 for name in SEVERAL_TEXTS)
    if draws > beams and (beams > 1 or not given.get("do_sample")):
        raise ValueError(f"For num_return_sequences={draws}, pass do_sample=True or at least num_beams={draws}.")
    if beams > 1 and given.get("streamer"):
        raise ValueError("Beam search has no text to give a streamer until it ends.")


def without_compiling(settings: dict[str, Any]) -> dict[str, Any]:
    """Keep `generate` from compiling the model, as it does with a static cache. Dynamo cannot follow a trace."""
    config = settings.get("generation_config")
    if config is None:
        return settings | {"disable_compile": True}
    config = copy.deepcopy(config)
    config.disable_compile = True
    return settings | {"generation_config": config}
