"""Load a checkpoint and its processor."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.utils.hub import resolve_revision

_HUB_KEYWORDS = ("cache_dir", "local_files_only", "token")
TASKS = {
    "image-text-to-text": "AutoModelForImageTextToText",
    "image-classification": "AutoModelForImageClassification",
    "image-feature-extraction": "AutoModel",
    "zero-shot-image-classification": "AutoModelForZeroShotImageClassification",
}


def load_checkpoint(
    name: str | Path, dtype: Any, device: Any, processor_kwargs: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Any, Any, str | None]:
    """The model, its processor and its commit. What can be refused is refused before the weights are read."""
    name, config, source = _find(name, kwargs)
    auto = _model_class(config)
    processor = _load_processor(name, config, processor_kwargs, source)

    if "device_map" not in kwargs:
        device = torch.device(device or _default_device())
    elif device is not None:
        raise ValueError("Give device or device_map, not both.")
    if dtype is None:
        dtype = torch.float32 if (device.type == "cpu" if device else not torch.accelerator.is_available()) else "auto"
    # A head that the checkpoint lacks is initialised at random, which must not move the user's random state.
    with torch.random.fork_rng(devices=[]):
        model = auto.from_pretrained(name, **kwargs | source, dtype=dtype)
    return model.to(device) if device else model, processor, _commit(source)


def load_structure(
    name: str | Path, task: str, processor_kwargs: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Any, Any, str | None]:
    """As `load_checkpoint`, with no weights, and as the class that a server loads for `task`."""
    if unknown := kwargs.keys() - {*_HUB_KEYWORDS, "revision", "attn_implementation"}:
        raise ValueError(f"The server has loaded the model its own way, so {min(unknown)}= cannot apply.")
    name, config, source = _find(name, kwargs)
    attention = {"attn_implementation": kwargs["attn_implementation"]} if "attn_implementation" in kwargs else {}
    with torch.device("meta"):
        model = getattr(transformers, TASKS[task]).from_config(config, **attention).float()
    if model.can_generate():
        hub = {key: value for key, value in source.items() if key != "trust_remote_code"}
        with suppress(OSError):  # A checkpoint need not have the file.
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    return model.eval(), _load_processor(name, config, processor_kwargs, source), _commit(source)


def _find(name: str | Path, kwargs: dict[str, Any]) -> tuple[str, Any, dict[str, Any]]:
    """The checkpoint's name, its config, and the keywords that fetch its other files from the same commit."""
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
    return name, config, source


def _commit(source: dict[str, Any]) -> str | None:
    return getattr(source["revision"], "resolved", source["revision"])


def _default_device() -> torch.device:
    """Each process that a launcher starts takes its own accelerator."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or "LOCAL_RANK" not in os.environ:
        return found or torch.device("cpu")
    return torch.device(found.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


def _model_class(config: Any) -> Any:
    if type(config).__module__.startswith("transformers_modules"):
        offered = [auto for auto in ("AutoModelForImageTextToText", "AutoModelForCausalLM") if auto in config.auto_map]
        return getattr(transformers, [*offered, "AutoModel"][0])
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    if not _is_encoder(config):
        raise ValueError(f"A {config.model_type!r} model is neither a vision-language model nor an image encoder.")
    # An encoder is loaded as the class it was saved from, so that no head is dropped or made up.
    return getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)


def _is_encoder(config: Any) -> bool:
    kind = config.model_type
    takes_pixels = hasattr(getattr(config, "vision_config", config), "num_channels")
    return (
        takes_pixels
        and kind not in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and not hasattr(config, "auto_map")
    )


def _load_processor(name: str, config: Any, settings: dict[str, Any], source: dict[str, Any]) -> Any:
    auto = transformers.AutoImageProcessor if _is_encoder(config) else transformers.AutoProcessor
    processor = auto.from_pretrained(name, **source, **settings)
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
    # A processor's own `images_kwargs` would overrule the settings, as InternVL's and Gemma 3's do.
    if overruled := settings.keys() & getattr(processor, "images_kwargs", {}).keys():
        processor.images_kwargs = processor.images_kwargs | {key: settings[key] for key in overruled}
    return processor
