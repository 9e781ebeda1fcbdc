"""Language models with no vision tower, which are the backbones of the vision-language ones."""

from __future__ import annotations

from typing import Any

from vlmscope.anatomy.family import Family, decoder

TYPES = ("gemma", "gemma2", "gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")


def family(model: Any) -> Family:
    is_causal = not getattr(model.config, "use_bidirectional_attention", False)
    return Family(lambda _: [], None, llm=decoder(model, ""), causal=is_causal)
