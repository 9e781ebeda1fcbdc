"""Language models with no vision tower, which are the backbones of the vision-language ones."""

from __future__ import annotations

from transformers import PreTrainedModel

from vlmscope.anatomy.family import Family, Tower, base_path

TYPES = ("gemma", "gemma2", "gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
# Other decoders may pass more between their blocks: recurrent state, shared keys, per-layer inputs.
_STACKABLE = (
    *("gemma", "gemma2", "gemma3_text", "llama", "mistral", "qwen2", "qwen3"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"),
)


def family(model: PreTrainedModel) -> Family:
    is_causal = not getattr(model.config, "use_bidirectional_attention", False)
    return Family(lambda _: [], None, llm=decoder(model, ""), causal=is_causal)


def decoder(model: PreTrainedModel, path: str = "language_model") -> Tower:
    """Describe an LLM that is laid out as Llama is.

    Args:
        model: The loaded model.
        path: From its base model to the LLM.

    Returns:
        The tower.
    """
    stackable = model.config.get_text_config().model_type in _STACKABLE
    return Tower(base_path(model, path), ("layers",), "norm", stackable=stackable)
