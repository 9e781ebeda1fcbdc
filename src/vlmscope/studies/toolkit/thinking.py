"""A model that reasons before it answers does not give its answer as its first token."""

from __future__ import annotations

import re

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.graph import Graph, Read
from vlmscope.model import Model

_OPENINGS = ("<think>", "<|think|>", "[THINK]", "◁think▷", "<|channel>")
_CLOSINGS = re.compile(r"</think>|\[/THINK\]|◁/think▷|<channel\|>")


def without_thinking(model: Model, data: Samples) -> Model:
    """Turn a model's thinking off, so that its first token is its answer. One that thinks anyway is refused.

    Args:
        model: Any model.
        data: Its first sample is tried.

    Returns:
        The model with its chat template's `enable_thinking` off, or as it is if it has no such option.
    """
    if not model.can_generate or not isinstance(data, Samples) or "response" in data:
        return model
    template, tokenizer = str(getattr(model.processor, "chat_template", "")), model.processor.tokenizer
    if "enable_thinking" in template and "enable_thinking" not in model.chat_template_kwargs:
        model = model.templated(enable_thinking=False)
    if not any(mark in template or mark in tokenizer.added_tokens_encoder for mark in _OPENINGS):
        return model
    first = model.run(Graph(first=Read("logits", tokens.last, ops.TopK(1))), data[0], progress=False)["first"]
    ending = tokenizer.decode([*model.encode(data[0])["input_ids"][0, -16:].tolist(), first["index"].item()])
    if opened := [mark for mark in _OPENINGS if mark in _CLOSINGS.split(ending)[-1]]:
        raise ValueError(
            f"{model.name} begins its reply with {opened[0]}, so its first token is not its answer. Use the "
            "checkpoint's instruct version, or load it with the chat_template_kwargs that turn its thinking off."
        )
    return model
