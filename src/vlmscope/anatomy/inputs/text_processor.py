"""A language model's tokenizer, in the form of the processor that a vision-language model has."""

from __future__ import annotations

import copy
from typing import Any

from transformers import PreTrainedTokenizerBase


class TextProcessor:
    """As much of a transformers processor as vlmscope uses."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if tokenizer.pad_token is None:
            # Padding is masked, so any token serves. The user's own tokenizer stays as it is.
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.pad_token = tokenizer.eos_token
        self.tokenizer = tokenizer
        self.chat_template = tokenizer.chat_template

    def __call__(self, text: str | list[str], images: None = None, **options: Any) -> Any:
        return self.tokenizer(text, return_token_type_ids=False, **options)

    def apply_chat_template(self, chat: list[dict[str, Any]], tokenize: bool = False, **options: Any) -> Any:
        """Lay out a chat. A language model's template takes each turn as one text."""
        turns = [turn | {"content": _as_text(turn["content"])} for turn in chat]
        template = self.chat_template["default"] if isinstance(self.chat_template, dict) else self.chat_template
        return self.tokenizer.apply_chat_template(turns, chat_template=template, tokenize=tokenize, **options)

    def to_dict(self) -> dict[str, Any]:
        return {}


def _as_text(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
