"""A reasoning model writes a thought before its answer. What it predicts inside that thought is not its answer."""

from __future__ import annotations

from typing import Any

from transformers import ProcessorMixin

from vlmscope.tokens.thoughts import CLOSINGS, OPENINGS

OPTION = "enable_thinking"
RECENT_CHARACTERS = 40
"""A template opens a thought within so many of the prompt's end. An earlier mark is part of the user's question."""


def can_think(processor: ProcessorMixin) -> bool:
    """Say whether the chat template or the vocabulary has a mark that opens a thought."""
    template = str(getattr(processor, "chat_template", ""))
    added_tokens = getattr(getattr(processor, "tokenizer", None), "added_tokens_encoder", {})
    return any(mark in template or mark in added_tokens for mark in OPENINGS)


def open_thought(text: str) -> str | None:
    """Return the mark of a thought that the text opens and does not close."""
    after_last_thought = CLOSINGS.split(text)[-1]
    return next((mark for mark in OPENINGS if mark in after_last_thought), None)


def options_against_thinking(processor: ProcessorMixin) -> dict[str, Any]:
    """Return the chat template's option that turns thinking off, if it has one and thinks by default."""
    if OPTION not in str(getattr(processor, "chat_template", "")) or not can_think(processor):
        return {}
    chat = [{"role": "user", "content": [{"type": "text", "text": "?"}]}]
    by_default = processor.apply_chat_template(chat, add_generation_prompt=True)
    turned_off = processor.apply_chat_template(chat, add_generation_prompt=True, **{OPTION: False})
    return {} if by_default == turned_off else {OPTION: False}


def thinking_error(model_name: str, mark: str) -> ValueError:
    return ValueError(
        f"{model_name} begins its reply with {mark}, so its first token is not its answer. Use "
        "the checkpoint's instruct version, or put a finished thought in the data's response. To read inside the "
        f"thought or after it, use model.templated({OPTION}=True), with tokens.thought or tokens.answer."
    )
