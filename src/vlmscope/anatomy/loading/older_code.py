"""Supply what Ovis2.5's published code expects. It was written for transformers 4, and imports flash-attn."""

from __future__ import annotations

import copy
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any
from unittest import mock

import accelerate
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES


def needs_updating(config: PreTrainedConfig) -> bool:
    """Say whether this is Ovis2.5's own code. transformers' port has the same type, and another configuration."""
    return config.model_type == "ovis2_5" and hasattr(config, "llm_config")


def updated_class(name: str, config: PreTrainedConfig, source: dict[str, Any]) -> Any:
    """Return a subclass of the checkpoint's model that today's transformers can load."""
    hub = {key: value for key, value in source.items() if key != "trust_remote_code"}
    # The code registers its model type as it is imported, and newer transformers have one of that name themselves.
    register = AutoConfig.register

    def register_unless_known(model_type: str, config_class: Any, **_: Any) -> None:
        if model_type not in CONFIG_MAPPING_NAMES:
            register(model_type, config_class, exist_ok=True)

    with _flash_attention_or_stand_in(), mock.patch.object(AutoConfig, "register", register_unless_known):
        published: Any = get_class_from_dynamic_module(config.auto_map["AutoModelForCausalLM"], name, **hub)

    class Updated(published):
        def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
            if not isinstance(config, published.config_class):
                # From a folder, transformers imports the configuration's file once alone and once with the model's.
                config = published.config_class(**config.to_dict(), name_or_path=config.name_or_path)
            # transformers 5 has dropped this attribute, and gathers what it needs of a model in post_init.
            with mock.patch.object(PreTrainedModel, "is_parallelizable", False, create=True):
                super().__init__(config, *args, **kwargs)
            inner = [module for module in self.modules() if isinstance(module, PreTrainedModel)]
            for model in reversed(inner):
                if not type(model).__module__.startswith("transformers."):
                    # Its own initialisation names a class that does not exist.
                    type(model)._init_weights = PreTrainedModel._init_weights
                if not hasattr(model, "all_tied_weights_keys"):
                    model.post_init()

        tie_weights = PreTrainedModel.tie_weights

    Updated.__name__ = Updated.__qualname__ = published.__name__
    Updated.__module__ = published.__module__
    return Updated


def restore_buffers(model: PreTrainedModel) -> None:
    """Compute the buffers that no checkpoint holds, such as the rotary frequencies.

    transformers 5 leaves them as empty memory unless the model's own initialisation fills them.
    """
    with accelerate.init_empty_weights(include_buffers=False):
        fresh = type(model)(copy.deepcopy(model.config))
    for path, module in fresh.named_modules():
        for name in module._non_persistent_buffers_set:
            loaded = model.get_submodule(path)
            setattr(loaded, name, getattr(module, name).to(getattr(loaded, name).device))


@contextmanager
def _flash_attention_or_stand_in() -> Iterator[None]:
    """Let the code import its two functions of flash-attn, whether or not that is installed."""
    if importlib.util.find_spec("flash_attn"):
        yield
        return
    members: dict[str, dict[str, Any]] = {
        "flash_attn": {"flash_attn_varlen_func": attend_within_windows},
        "flash_attn.layers": {},
        "flash_attn.layers.rotary": {"apply_rotary_emb": rotate},
    }
    for name, functions in members.items():
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(sys.modules[name]).update(functions)
    try:
        yield
    finally:
        for name in members:
            del sys.modules[name]


def attend_within_windows(
    queries: Float[Tensor, "token head d"],
    keys: Float[Tensor, "token head d"],
    values: Float[Tensor, "token head d"],
    query_bounds: Int[Tensor, " bound"],
    key_bounds: Int[Tensor, " bound"],
    longest_query: int,
    longest_key: int,
) -> Float[Tensor, "token head d"]:
    """Attend within each window of a packed sequence, with the arguments of `flash_attn_varlen_func`."""
    lengths = query_bounds.diff().tolist()
    by_head = [rearrange(tensor, "token head d -> 1 head token d") for tensor in (queries, keys, values)]
    windows = [
        torch.nn.functional.scaled_dot_product_attention(query, key, value)
        for query, key, value in zip(*(tensor.split(lengths, dim=2) for tensor in by_head), strict=True)
    ]
    return rearrange(torch.cat(windows, dim=2), "1 head token d -> token head d")


def rotate(
    hidden: Float[Tensor, "row token head d"], cos: Float[Tensor, "token half"], sin: Float[Tensor, "token half"]
) -> Float[Tensor, "row token head d"]:
    """Rotary position embedding, which pairs each feature of the first half with its fellow in the second."""
    first, second = hidden.chunk(2, dim=-1)
    cos = cos[:, None]
    sin = sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
