"""Load a checkpoint and its processor."""

from __future__ import annotations

import copy
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.utils.hub import resolve_revision

from vlmscope.anatomy.families import text
from vlmscope.anatomy.loading.adapters import find_adapter
from vlmscope.anatomy.loading.older_code import needs_updating, restore_buffers, updated_class
from vlmscope.anatomy.loading.remote_code import KNOWN, native_version
from vlmscope.anatomy.observing.memory import OUT_OF_MEMORY, ROOM_FOR_WEIGHTS, accelerators, memory_of
from vlmscope.anatomy.observing.observe import REPACKS, repacking_modules

_HUB_KEYWORDS = ("cache_dir", "local_files_only", "token")
TASKS = {
    "image-text-to-text": "AutoModelForImageTextToText",
    "text-generation": "AutoModelForCausalLM",
    "image-classification": "AutoModelForImageClassification",
    "image-feature-extraction": "AutoModel",
    "zero-shot-image-classification": "AutoModelForZeroShotImageClassification",
}


def load_checkpoint(
    name: str | Path,
    dtype: Any,
    device: Any,
    quantization: str | None,
    processor_kwargs: dict[str, Any],
    kwargs: dict[str, Any],
) -> tuple[Any, Any, str | None]:
    """Return the model, its processor and its commit. What can be refused is refused before the weights are read."""
    if "device_map" in kwargs and device is not None:
        raise ValueError("Give device or device_map, not both.")
    devices = (accelerators() or [torch.device("cpu")]) if "device_map" in kwargs else [_checked_device(device)]
    where = {key: kwargs[key] for key in (*_HUB_KEYWORDS, "revision", "subfolder") if key in kwargs}
    adapter = find_adapter(_expanded(name), where)
    if adapter:
        of_base = {key: value for key, value in kwargs.items() if key != "subfolder"}
        of_base["revision"] = adapter.base_revision
        model, processor, commit = load_checkpoint(adapter.base, dtype, device, quantization, processor_kwargs, of_base)
        if adapter.has_processor:
            trusted = {"trust_remote_code": kwargs.get("trust_remote_code", False)}
            processor = _load_processor(adapter.name, model.config, processor_kwargs, where | trusted)
        return adapter.added_to(model), processor, commit

    name, config, source = _find(name, kwargs)
    auto = _model_class(config)
    processor = _load_processor(name, config, processor_kwargs, source)

    with _blaming_remote_code(name, config):
        auto = updated_class(name, config, source) if needs_updating(config) else auto
        dtype = _default_dtype(auto, config, devices, source) if dtype is None else _checked_dtype(dtype)
    if quantization:
        kwargs = kwargs | {"quantization_config": _quantization(quantization, dtype, config, kwargs)}
    # The weights go straight to the device, so the host needs no room for them.
    needs_map = devices[0].type != "cpu" or "quantization_config" in kwargs
    placement = {"device_map": {"": devices[0]}} if needs_map else {}
    # A head that the checkpoint lacks is initialised at random, which must not move the user's random state.
    with torch.random.fork_rng(devices=[]), _blaming_remote_code(name, config):
        # transformers may swap in kernels from the Hub by itself, and some of those have no backward.
        model = auto.from_pretrained(name, **{"use_kernels": False} | placement | kwargs | source, dtype=dtype)
        if needs_updating(config):
            restore_buffers(model)
    for module in repacking_modules(model):
        setattr(module, REPACKS, False)
    return model, processor, _commit(source)


def _expanded(name: str | Path) -> str:
    return str(Path(name).expanduser()) if str(name).startswith("~") else str(name)


def task_of(name: str | Path, kwargs: dict[str, Any]) -> str:
    """Return the key in `TASKS` under which a server would hold that checkpoint whole."""
    config = _find(name, kwargs)[1]
    if _is_language_model(config):
        return "text-generation"
    if not _is_encoder(config):
        return "image-text-to-text"
    if config.model_type in modeling_auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return "zero-shot-image-classification"
    classifies = any(architecture.endswith("ForImageClassification") for architecture in config.architectures or ())
    return "image-classification" if classifies else "image-feature-extraction"


def load_structure(
    name: str | Path, task: str, processor_kwargs: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Any, Any, str | None]:
    """Do as `load_checkpoint` does, with no weights, and with the class that a server loads for `task`."""
    unknown = kwargs.keys() - {*_HUB_KEYWORDS, "revision", "attn_implementation"}
    if unknown:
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
    """Return the checkpoint's name, its config, and the keywords that fetch its other files from the same commit."""
    name = _expanded(name)
    hub = {key: kwargs[key] for key in _HUB_KEYWORDS if key in kwargs}
    revision = resolve_revision(name, kwargs.get("revision"), **hub)
    # Left unset, transformers would ask at the terminal whether to run a checkpoint's code.
    source = hub | {"revision": revision, "trust_remote_code": kwargs.get("trust_remote_code", False)}
    if "subfolder" in kwargs:
        source["subfolder"] = kwargs["subfolder"]
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        kind = transformers.PreTrainedConfig.get_config_dict(name, **hub, revision=revision)[0].get("model_type", "")
        raise ValueError(
            f"{name} brings its own code, which runs only with trust_remote_code=True.{native_version(name, kind)}"
        ) from None
    except OSError as error:
        raise ValueError(
            f"Cannot find the model {name!r}: it is neither a folder with a config.json nor a model that the Hugging "
            f"Face Hub serves to you. transformers says: {str(error).splitlines()[0]}"
        ) from None
    if needs_updating(config) and not source["trust_remote_code"]:
        # transformers would take it for its own port, and build that with default sizes.
        raise ValueError(f"{name} brings its own code, which runs only with trust_remote_code=True.")
    return name, config, source


@contextmanager
def _blaming_remote_code(name: str, config: PreTrainedConfig) -> Iterator[None]:
    """Turn a failure of a checkpoint's own code into an error that says so."""
    try:
        yield
    except (AttributeError, ImportError, TypeError, RuntimeError) as error:
        if not type(config).__module__.startswith("transformers_modules") or OUT_OF_MEMORY.search(str(error)):
            raise
        raise ValueError(
            f"The code that {name} brings does not load with transformers {transformers.__version__}: "
            f"{str(error).rstrip('.')}.{native_version(name, config.model_type)}"
        ) from error


def _commit(source: dict[str, Any]) -> str | None:
    return getattr(source["revision"], "resolved", source["revision"])


def _checked_device(given: Any) -> torch.device:
    """Return the device that was asked for, or by default the accelerator."""
    present = accelerators()
    if given is None:
        if not present:
            return torch.device("cpu")
        # Each process that a launcher starts takes its own.
        if "LOCAL_RANK" in os.environ:
            return present[int(os.environ["LOCAL_RANK"]) % len(present)]
        return present[torch.accelerator.current_device_index()] if len(present) > 1 else present[0]
    with suppress(RuntimeError):
        device = torch.device(given)
        if device.type == "cpu" or torch.device(device.type, device.index or 0) in present:
            return device
    raise ValueError(f"This machine has no device {given!r}. It has {', '.join(['cpu', *map(str, present)])}.")


def _checked_dtype(given: object) -> Any:
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if not (dtype == "auto" or isinstance(dtype, dict) or getattr(dtype, "is_floating_point", None) is True):
        raise ValueError(f"The dtype is float32, bfloat16, float16 or auto, not {given!r}. For 4 or 8 bits, quantize.")
    return dtype


def _default_dtype(auto: Any, config: PreTrainedConfig, devices: list[torch.device], source: dict[str, Any]) -> Any:
    """Choose a dtype by all the memory and not by what is free, so that it is the same every time."""
    dtype = torch.float32 if devices[0].type == "cpu" else config.dtype or "auto"
    if dtype != torch.float32:
        return dtype
    build = auto
    if hasattr(auto, "from_config"):
        build = partial(auto.from_config, trust_remote_code=source["trust_remote_code"])
    with torch.device("meta"):
        size = 4 * build(copy.deepcopy(config)).num_parameters()
    if size <= ROOM_FOR_WEIGHTS * sum(memory_of(device).total for device in devices):
        return dtype
    warnings.warn(f"In float32 the model would take {size / 1e9:.0f} GB, so it is loaded in bfloat16.", stacklevel=4)
    return torch.bfloat16


def _quantization(kind: str, dtype: Any, config: PreTrainedConfig, kwargs: dict[str, Any]) -> Any:
    if kind not in ("nf4", "int8"):
        raise ValueError(f"quantization is 'nf4' or 'int8', not {kind!r}. For another, pass a quantization_config.")
    if "quantization_config" in kwargs or hasattr(config, "quantization_config"):
        raise ValueError("This model is quantised already, by its checkpoint or by quantization_config.")
    if not importlib.util.find_spec("bitsandbytes"):
        raise ValueError("Quantisation needs bitsandbytes. Install it with: pip install bitsandbytes")
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    compute = dtype if isinstance(dtype, torch.dtype) else config.dtype or torch.bfloat16
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=compute)


def _model_class(config: PreTrainedConfig) -> Any:
    if type(config).__module__.startswith("transformers_modules"):
        offered = [auto for auto in ("AutoModelForImageTextToText", "AutoModelForCausalLM") if auto in config.auto_map]
        return getattr(transformers, offered[0] if offered else "AutoModel")
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    if _is_language_model(config):
        return transformers.AutoModelForCausalLM
    if not _is_encoder(config):
        raise ValueError(
            f"A {config.model_type!r} model is neither a vision-language model, nor an image encoder, nor a language "
            f"model of the types {', '.join(text.TYPES)}."
        )
    # An encoder is loaded as the class it was saved from, so that no head is dropped or made up.
    return getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)


def _is_language_model(config: PreTrainedConfig) -> bool:
    return config.model_type in text.TYPES and type(config).__module__.startswith("transformers.")


def _is_encoder(config: PreTrainedConfig) -> bool:
    kind = config.model_type
    takes_pixels = hasattr(getattr(config, "vision_config", config), "num_channels")
    return (
        takes_pixels
        and kind not in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and not hasattr(config, "auto_map")
    )


def _load_processor(name: str, config: PreTrainedConfig, settings: dict[str, Any], source: dict[str, Any]) -> Any:
    if _is_language_model(config):
        if settings:
            raise ValueError(f"{name} is a language model, and has no processor that could take {min(settings)!r}.")
        return transformers.AutoTokenizer.from_pretrained(name, **source)
    if config.model_type in KNOWN and not type(config).__module__.startswith("transformers."):
        if settings:
            raise ValueError(
                f"{name} has no processor that could take {min(settings)!r}. Give encode= a function of your own."
            )
        return transformers.AutoTokenizer.from_pretrained(name, **source)
    auto = transformers.AutoImageProcessor if _is_encoder(config) else transformers.AutoProcessor
    processor = auto.from_pretrained(name, **source, **settings)
    # transformers ignores a setting that it does not know, and the study would then run on other pixels.
    parts = [processor, *(getattr(processor, part, None) for part in ("image_processor", "tokenizer"))]
    parts = [part for part in parts if part is not None]
    images = getattr(processor, "image_processor", None) or processor
    declared = getattr(getattr(images, "valid_kwargs", None), "__annotations__", {})
    for key in settings:
        is_known = key in (*declared, "backend", "use_fast") or any(hasattr(part, key) for part in parts)
        if not is_known:
            raise ValueError(
                f"The processor has no setting {key!r}. Its image settings are {', '.join(images.to_dict())}."
            )
    # A processor's own `images_kwargs` would overrule the settings, as InternVL's and Gemma 3's do.
    overruled = settings.keys() & getattr(processor, "images_kwargs", {}).keys()
    if overruled:
        processor.images_kwargs = processor.images_kwargs | {key: settings[key] for key in overruled}
    return processor
