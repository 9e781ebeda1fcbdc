"""Digests of a model, a graph and data, by content. A store goes on only with the three that it began with."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmscope.anatomy import Anatomy
from vlmscope.data import Samples
from vlmscope.data.images import image_digest
from vlmscope.data.maps import listed, open_map
from vlmscope.engine.experiment import Experiment
from vlmscope.tokens import mask
from vlmscope.values import Value, walk

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INCIDENTAL = ("_name_or_path", "transformers_version")


def identity(experiment: Experiment) -> dict[str, str]:
    graph, feed = experiment.graph, experiment.feed
    masks = {part.column for part in walk(graph) if isinstance(part, mask)}
    data: Any = feed.samples or feed.batch([]).inputs
    settings = experiment.generation and {k: v for k, v in experiment.generation.settings().items() if k != "tokenizer"}
    return {
        "model": digest(_model(experiment.anatomy)),
        "graph": digest([graph, settings]),
        "data": digest([data, [_masks(data, column) for column in sorted(masks)]]),
    }


def digest(value: Any) -> str:
    total = hashlib.sha256()
    for part in _parts(value, ()):
        total.update(hashlib.sha256(part if isinstance(part, bytes) else part.encode(errors="replace")).digest())
    return total.hexdigest()[:32]


def _model(anatomy: Anatomy) -> list[Any]:
    model, processor = anatomy.model, anatomy.processor
    parts: list[Any] = [
        processor,
        getattr(processor, "image_processor", None),
        model.config,
        getattr(model, "generation_config", None),
    ]
    settings = [_essential(part.to_dict()) for part in parts if hasattr(part, "to_dict")]
    texts = [getattr(processor, name, None) for name in ("chat_template", "images_kwargs")]
    adapters = [
        (m.disable_adapters, m.active_adapters, getattr(m, "scaling", None))
        for m in model.modules()
        if hasattr(m, "base_layer")
    ]
    weights = [_checksum(weight, anatomy) for weight in model.parameters()]
    return [settings, texts, adapters, weights, [site.path for site in anatomy.sites.values()]]


def _essential(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    return {str(key): _essential(settings[key]) for key in sorted(settings, key=str) if key not in _INCIDENTAL}


def _checksum(weight: torch.Tensor, anatomy: Anatomy) -> Any:
    """The sum of the bit patterns is exact on any device, and moves with any one number. A sample tells their order."""
    if weight.is_meta:
        return anatomy.name, anatomy.revision, str(weight.dtype)
    bits = weight.data.flatten().view(_BITS[weight.element_size()])
    return str(weight.dtype), sum(int(part.sum()) for part in bits.split(2**22)), bits[:: max(len(bits) // 257, 1)]


def _parts(value: Any, within: tuple[int, ...]) -> Iterator[str | bytes]:
    if id(value) in within:
        return
    yield type(value).__qualname__ if isinstance(value, Value) else ""
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype} {list(value.shape)}"
        yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.dtype} {value.shape}"
        yield value.tobytes()
    elif (inside := _inside(value)) is None:
        yield repr(str(value) if isinstance(value, PurePath) else value)
    else:
        yield str(len(inside))
        for part in inside:
            yield from _parts(part, (*within, id(value)))


def _inside(value: Any) -> list[Any] | None:
    """What decides a value's effect. None if its repr says all."""
    match value:
        case Samples():
            pictures = [list(map(_picture, value.pictures(row))) for row in range(len(value))]
            return [pictures, {name: cells for name, cells in value.columns.items() if name != "image"}]
        case Value():
            return list(value.fields().values())
        case Mapping():
            return list(value.items())
        case list() | tuple() | np.ndarray():
            return list(value)
        case set() | frozenset():
            return sorted(map(digest, value))
        case Image.Image():
            return [np.asarray(value)]
        case FunctionType():
            return _function(inspect.unwrap(value))
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case torch.nn.Module():
            return [type(value).forward, repr(value), value.state_dict()]
        case ModuleType() | type():
            return [value.__name__]
    return (
        [type(value).__qualname__, vars(value)]
        if type(value).__repr__ is object.__repr__ or hasattr(value, "__dataclass_fields__")
        else None
    )


def _picture(picture: Any) -> str:
    if not isinstance(picture, str | Path):
        return image_digest(picture)
    with Path(picture).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _masks(data: Samples, column: str) -> list[str]:
    return [digest(open_map(one, data.root)) for cell in data.cells(column) for one in listed(cell)]


def _function(function: Any) -> list[Any]:
    """A user's op may be edited under its name, or take its numbers from a variable outside it."""
    if function.__module__.partition(".")[0] in ("vlmscope", "torch", "einops", "numpy"):
        return [function.__qualname__]
    outside = [function.__globals__[name] for name in _names(function.__code__) if name in function.__globals__]
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, outside, captured]


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]
