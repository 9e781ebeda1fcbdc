"""Save a value as a folder of JSON plus safetensors. Loading runs no code from the files, nor any that they name."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
import xarray as xr
from PIL import Image

from vlmscope.values import TYPES, Value

FORMAT_VERSION = 2
"""Version 1 lacks the tags `list` and `labelled`, and reads as it is."""
_OWN_TYPES = ("vlmscope.fit", "vlmscope.graph", "vlmscope.tokens")
"""Importing these defines every kind of value of our own."""
INDEX = "vlmscope.json"


class Saveable(Value):
    def save(self, folder: str | Path) -> None:
        """Write to a folder, as JSON plus safetensors.

        Args:
            folder: An earlier save there is replaced only once the new one is complete.
        """
        tensors: dict[str, torch.Tensor] = {}
        tree = _encode(self, tensors)
        blob = safetensors.torch.save(tensors)
        digest = hashlib.sha256(blob).hexdigest()[:16]
        index = json.dumps({"version": FORMAT_VERSION, "tensors": digest, "value": tree}, indent=1)

        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for target, content in [(_tensor_file(folder, digest), blob), (folder / INDEX, index.encode())]:
            draft = target.with_suffix(".partial")
            draft.write_bytes(content)
            draft.replace(target)
        for stale in set(folder.glob(_tensor_file(folder, "[0-9a-f]" * 16).name)) - {_tensor_file(folder, digest)}:
            stale.unlink()

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read what `save` wrote. This runs no code from the files.

        Args:
            folder: The folder that was saved to.

        Returns:
            A value that equals the saved one.
        """
        for module in _OWN_TYPES:
            import_module(module)
        folder = Path(folder)
        if not (folder / INDEX).is_file():
            raise FileNotFoundError(f"{folder} holds no saved {cls.__name__}: it has no {INDEX}.")
        try:
            index = json.loads((folder / INDEX).read_bytes())
            if index["version"] not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"{folder} has format version {index['version']}, and this vlmscope reads up to version "
                    f"{FORMAT_VERSION}. Upgrade vlmscope."
                )
            blob = _tensor_file(folder, index["tensors"]).read_bytes()
            if hashlib.sha256(blob).hexdigest()[:16] != index["tensors"]:
                raise ValueError(f"{folder} is damaged: its tensors are not the ones that were saved.")
            value = _decode(index["value"], safetensors.torch.load(blob))
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{folder / INDEX} is damaged: {error!r}") from error
        if not isinstance(value, cls):
            raise ValueError(f"{folder} holds a {type(value).__name__}, not a {cls.__name__}.")
        return value


def _tensor_file(folder: Path, digest: str) -> Path:
    return folder / f"tensors-{digest}.safetensors"


def _encode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """JSON in which every object is a one-key tag, so that no user's data can be taken for anything else."""
    match value:
        case np.generic():
            return _encode(value.item(), tensors)
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case PurePath():
            return str(value)
        case tuple():
            return [_encode(item, tensors) for item in value]
        case list():
            return {"list": _encode(tuple(value), tensors)}
        case Mapping():
            return {"mapping": _encode(tuple(value.items()), tensors)}
        case torch.Tensor():
            tensors[str(len(tensors))] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor": str(len(tensors) - 1)}
        case np.ndarray():
            return {"array": _encode(torch.from_numpy(value.copy()), tensors)}
        case xr.DataArray():
            return {"labelled": _encode((value.dims, value.values), tensors)}
        case Image.Image():
            return {"image": _encode(np.asarray(value), tensors)}
        case Value():
            fields = {name: _encode(field, tensors) for name, field in value._saved_fields().items()}
            return {"value": [value._type_name(), fields]}
    raise TypeError(f"Cannot save {value!r}: only numbers, text, tensors and functions marked @vs.op can be saved.")


def _decode(tree: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match tree:
        case list():
            return tuple(_decode(item, tensors) for item in tree)
        case {"float": text}:
            return float(text)
        case {"list": items}:
            return list(_decode(items, tensors))
        case {"labelled": [dims, values]}:
            return xr.DataArray(_decode(values, tensors), dims=dims)
        case {"mapping": pairs}:
            return dict(_decode(pairs, tensors))
        case {"tensor": key}:
            return tensors[key]
        case {"array": tensor}:
            return _decode(tensor, tensors).numpy()
        case {"image": array}:
            return Image.fromarray(_decode(array, tensors))
        case {"value": [name, fields]}:
            if name not in TYPES:
                raise ValueError(f"The file holds a {name}, which is not defined. Import its module before loading.")
            return TYPES[name]._from_fields(**{key: _decode(field, tensors) for key, field in fields.items()})
    return tree
