"""Load a checkpoint and its processor."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.hub import resolve_revision

from vlmscope.anatomy.families import family_of

_HUB_KEYWORDS = ("cache_dir", "local_files_only", "token")


def load_checkpoint(
    name: str | Path, dtype: Any, device: Any, processor_kwargs: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Any, Any, str | None]:
    """The model, its processor and its commit. What can be refused is refused before the weights are read."""
    name = str(Path(name).expanduser()) if str(name).startswith("~") else str(name)
    hub = {key: kwargs[key] for key in _HUB_KEYWORDS if key in kwargs}
    revision = resolve_revision(name, kwargs.get("revision"), **hub)
    # Left unset, transformers would ask at the terminal whether to run a checkpoint's code.
    source = hub | {"revision": revision, "trust_remote_code": kwargs.get("trust_remote_code", False)}
    source |= {"subfolder": kwargs["subfolder"]} if "subfolder" in kwargs else {}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
    except OSError as error:
        raise ValueError(
            f"Cannot find the model {name!r}: it is neither a folder with a config.json nor a model that the Hugging "
            f"Face Hub serves to you. transformers says: {str(error).splitlines()[0]}"
        ) from None
    family = family_of(config.model_type)
    processor = load_processor(name, processor_kwargs, source)

    if "device_map" not in kwargs:
        device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    elif device is not None:
        raise ValueError("Give device or device_map, not both.")
    if dtype is None:
        dtype = torch.float32 if (device.type == "cpu" if device else not torch.accelerator.is_available()) else "auto"
    # An encoder is loaded as the class it was saved from, so that no head is dropped or made up.
    saved_as = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    auto = transformers.AutoModelForImageTextToText if family.llm else saved_as
    # A head that the checkpoint lacks is initialised at random, which must not move the user's random state.
    with torch.random.fork_rng(devices=[]):
        model = auto.from_pretrained(name, **kwargs | source, dtype=dtype)
    return model.to(device) if device else model, processor, getattr(revision, "resolved", revision)


def load_processor(name: str, settings: dict[str, Any], source: dict[str, Any]) -> Any:
    processor = transformers.AutoProcessor.from_pretrained(name, **source, **settings)
    # transformers ignores a setting that it does not know, and the study would then run on other pixels.
    parts = [processor, *(getattr(processor, part, None) for part in ("image_processor", "tokenizer"))]
    images = parts[1] or processor
    declared = getattr(getattr(images, "valid_kwargs", None), "__annotations__", {})
    for key in settings:
        if key not in (*declared, "backend", "use_fast") and not any(
            hasattr(part, key) for part in parts if part is not None
        ):
            raise ValueError(
                f"The processor has no setting {key!r}. Its image settings are {', '.join(images.to_dict())}."
            )
    return processor
