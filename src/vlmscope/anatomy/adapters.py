"""A checkpoint that is only a PEFT adapter, and names its base model."""

from __future__ import annotations

import importlib.util
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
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

    def added_to(self, model: Any) -> Any:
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
    if not (base := settings.get("base_model_name_or_path")):
        raise ValueError(f"The adapter {name} names no base model. Load that, add the adapter, and use vs.wrap.")
    return Adapter(name, source, base, settings.get("revision"))


def _has_file(name: str, file: str, source: dict[str, Any]) -> bool:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **source) is not None
