"""A digest of any value by its content, which is the same in every process. Of a user's op, that includes its code."""

from __future__ import annotations

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmscope.data import Samples
from vlmscope.data.images import image_digest
from vlmscope.values import Value

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)


def digest(value: Any) -> str:
    total = hashlib.sha256()
    for part in _parts(value, ()):
        total.update(hashlib.sha256(part if isinstance(part, bytes) else part.encode(errors="replace")).digest())
    return total.hexdigest()[:32]


def checksum(weight: torch.Tensor) -> Any:
    """The sum of the bit patterns is exact on any device, and moves with any one number. A sample tells their order."""
    bits = weight.data.flatten().view(_BITS[weight.element_size()])
    return str(weight.dtype), sum(int(part.sum()) for part in bits.split(2**22)), bits[:: max(len(bits) // 257, 1)]


def _parts(value: Any, within: tuple[int, ...]) -> Iterator[str | bytes]:
    if isinstance(value, (*_PLAIN, PurePath)):
        yield repr(str(value) if isinstance(value, PurePath) else value)
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype} {list(value.shape)}"
        yield (
            value.detach()
            .cpu()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
            .numpy()
            .tobytes()
        )
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype} {value.shape}"
        yield value.tobytes()
    elif id(value) not in within:
        inside = _inside(value)
        yield str(len(inside))
        for part in inside:
            yield from _parts(part, (*within, id(value)))


def _inside(value: Any) -> list[Any]:
    """What decides a value's effect."""
    match value:
        case Samples():
            pictures = [list(map(_picture, value.pictures(row))) for row in range(len(value))]
            return [pictures, {name: cells for name, cells in value.columns.items() if name != "image"}]
        case Value():
            return [type(value), *value.fields().values()]
        case Mapping():
            return list(value.items())
        case list() | tuple():
            return list(value)
        case np.ndarray():
            return [value.tolist()]
        case set() | frozenset():
            return sorted(map(digest, value))
        case Image.Image():
            return [np.asarray(value)]
        case FunctionType():
            return _function(value)
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case MethodType():
            return [value.__func__, value.__self__]
        case ModuleType():
            return [value.__name__]
        case type():
            return _class(value)
        case torch.nn.Module():
            # nnsight keeps its own state in `forward` and in private attributes.
            own = {
                name: part
                for name, part in vars(value).items()
                if name[0] != "_" and name not in ("forward", "training")
            }
            tensors = [*value.parameters(recurse=False), *value.buffers(recurse=False)]
            return [
                type(value),
                own,
                [checksum(tensor) for tensor in tensors if not tensor.is_meta],
                list(value.children()),
            ]
    if hasattr(value, "hf_model"):
        return [value.hf_model]
    return _state(value)


def _state(value: Any) -> list[Any]:
    """As pickle would see it."""
    if isinstance(value, np.ufunc) or (inspect.isroutine(value) and _is_installed(getattr(value, "__module__", None))):
        return [value.__name__]
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:
        raise ValueError(
            f"The graph uses a {type(value).__name__}, and a store could not tell whether that has changed. "
            "Give your op numbers, tensors or other values that can be pickled."
        ) from None
    return [reduced] if isinstance(reduced, str) else [list(p) if isinstance(p, Iterator) else p for p in reduced]


def _picture(picture: Any) -> str:
    if not isinstance(picture, str | Path):
        return image_digest(picture)
    with Path(picture).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_installed(module: str | None) -> bool:
    """Whether it is a library's, whose code does not change under its name as a researcher's does."""
    top = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    return top == "vlmscope" or top in sys.stdlib_module_names or "-packages" in file


def _class(kind: type) -> list[Any]:
    members = (member for base in kind.__mro__ if not _is_installed(base.__module__) for member in vars(base).items())
    own = {
        name: getattr(member, "__func__", getattr(member, "fget", member))
        for name, member in members
        if name == "__call__" or not (name.startswith(("__", "_abc")) or inspect.ismemberdescriptor(member))
    }
    return [kind.__qualname__, own]


def _function(function: Any) -> list[Any]:
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return [function]
    if _is_installed(function.__module__):
        return [function.__qualname__]
    steps = list(_instructions(function.__code__))
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__]
    outside = [*map(function.__globals__.get, names), *(cell.cell_contents for cell in function.__closure__ or ())]
    attributes = [step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    for module in outside:  # It grows, as one module leads to another.
        if isinstance(module, ModuleType) and not _is_installed(module.__name__):
            found = [getattr(module, name) for name in attributes if hasattr(module, name)]
            outside += [part for part in found if all(part is not known for known in outside)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, outside]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
