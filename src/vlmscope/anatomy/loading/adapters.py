"""A checkpoint that is only a PEFT adapter, and names its base model."""

from __future__ import annotations

import copy
import importlib.util
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import find_adapter_config_file
from transformers.utils.hub import cached_file

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Adapter:
    name: str
    source: dict[str, Any]
    """The keywords that fetch its files."""
    base: str
    base_revision: str | None

    @property
    def has_processor(self) -> bool:
        """A fine-tune may have saved one of its own, with other settings or further tokens."""
        return any(_has_file(self.name, file, self.source) for file in _PROCESSOR_FILES)

    def added_to(self, model: PreTrainedModel) -> Any:
        import peft

        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            # PEFT only warns of weights that fit no module, and leaves that part of the adapter as it was initialised.
            warnings.filterwarnings("error", "Found missing adapter keys")
            try:
                adapted = peft.PeftModel.from_pretrained(model, self.name, **self.source)
            except UserWarning as warning:
                raise ValueError(f"The adapter {self.name} does not fit {self.base}. {str(warning)[:300]}") from None
        model.name_or_path = self.name
        return adapted


def find_adapter(name: str, source: dict[str, Any]) -> Adapter | None:
    """Return None if the checkpoint is a whole model, or cannot be found."""
    settings = None
    with suppress(OSError):
        file = find_adapter_config_file(name, **source)
        if file and not _has_file(name, "config.json", source):
            settings = json.loads(Path(file).read_bytes())
    if settings is None:
        return None
    if not importlib.util.find_spec("peft"):
        raise ValueError(f"{name} is a PEFT adapter. Install PEFT with: pip install peft")
    base = settings.get("base_model_name_or_path")
    if not base:
        raise ValueError(f"The adapter {name} names no base model. Load that, add the adapter, and use vs.wrap.")
    return Adapter(name, source, base, settings.get("revision"))


def _has_file(name: str, file: str, source: dict[str, Any]) -> bool:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **source) is not None


def twin_of(model: PreTrainedModel) -> Any:
    """Return a copy of the model's modules and config that shares all its tensors."""
    # Whatever is in the memo stands for its own copy.
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, shared)


def has_adapters(model: PreTrainedModel) -> bool:
    return any(map(_is_adapted, model.modules()))


def without_adapters(model: PreTrainedModel) -> Any:
    """Return a model that shares this one's own weights, and has none of its PEFT adapters."""
    layers = [module for module in model.modules() if _is_adapted(module)]
    if not layers:
        raise ValueError("This model has no PEFT adapter. If one was merged into it, load the base model beside it.")
    if any(getattr(layer, "merged", False) for layer in layers):
        raise ValueError("This model's adapter is merged into its weights. Unmerge it first.")
    for config in getattr(model, "peft_config", {}).values():
        setting = _setting_that_changes_base(config)
        if setting:
            raise ValueError(f"This adapter's {setting} has changed the model under it. Load the base model beside it.")

    twin = twin_of(model)
    # An adapter may lie within another, which is asked for its plain module before that one is replaced.
    plain = {path: _plain_module(module) for path, module in twin.named_modules() if _is_adapted(module)}
    for path in reversed(plain):
        twin.set_submodule(path, plain[path])
    for name in ("peft_config", "_hf_peft_config_loaded"):
        vars(twin).pop(name, None)
    return twin


def _setting_that_changes_base(config: PreTrainedConfig) -> str | None:
    """Name any setting by which an adapter changes the model's own weights, as PiSSA, OLoRA and LoftQ do."""
    starts = [True, "gaussian", "eva", "orthogonal"]
    usual: dict[str, list[Any]] = {"bias": ["none"], "layer_replication": [], "init_lora_weights": starts}
    for name, values in usual.items():
        value = getattr(config, name, None)
        if value and value not in values:
            return f"{name}={value!r}"
    return None


def _plain_module(adapted: Any) -> Any:
    return adapted.get_base_layer() if hasattr(adapted, "get_base_layer") else adapted.original_module


def _is_adapted(module: nn.Module) -> bool:
    """Say whether PEFT has wrapped a module in an adapter, or keeps it beside a trained copy."""
    wraps = "base_layer" in module._modules or "original_module" in module._modules
    return wraps and type(module).__module__.startswith("peft.")
