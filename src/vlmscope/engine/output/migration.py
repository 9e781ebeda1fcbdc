"""The digests that a store of version 1 holds, by which it is recognised before it is brought up to date.

They see less than today's do, so a match is also confirmed by computing a batch again.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.digests import PLAIN, Digester, instructions, is_installed
from vlmscope.engine.output.identity import graph_and_data, processor_settings, site_paths
from vlmscope.fit import Probes
from vlmscope.graph import Edit, Read
from vlmscope.ops import Patch
from vlmscope.ops.custom import Custom
from vlmscope.values import Value

_LATER_FIELDS: dict[type, str] = {
    Probes: "pictures",
    Custom: "batched",
    Patch: "site",
    Edit: "neurons",
    Read: "neurons",
}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def identity_in_version_1(experiment: Experiment) -> dict[str, str]:
    return {"model": model_digest(experiment)} | graph_and_data(experiment, Version1())


def model_digest(experiment: Experiment) -> str:
    anatomy, model = experiment.anatomy, experiment.anatomy.model
    adapted = (module for module in model.modules() if hasattr(module, "base_layer"))
    adapters = [(layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)) for layer in adapted]
    weights = [(anatomy.name, anatomy.revision) if one.is_meta else _checksum(one) for one in model.parameters()]
    # No store of that version was made by an edited model or with texts for classes, and so none may match.
    sites = site_paths(anatomy) + (["later"] if anatomy.edits.edits or anatomy.zero_shot else [])
    return Version1().digest([*processor_settings(anatomy), adapters, str(model.dtype), weights, sites])


class Version1(Digester):
    def digest(self, value: Any) -> str:
        total = hashlib.sha256()
        for part in self._parts(value, ()):
            total.update(hashlib.sha256(part if isinstance(part, bytes) else part.encode(errors="replace")).digest())
        return total.hexdigest()[:32]

    def _parts(self, value: Any, within: tuple[int, ...]) -> Iterator[str | bytes]:
        if isinstance(value, (*PLAIN, PurePath)):
            yield repr(str(value) if isinstance(value, PurePath) else value)
        elif isinstance(value, torch.Tensor):
            yield f"{value.dtype} {list(value.shape)}"
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            yield flat.view(torch.uint8).numpy().tobytes()
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{value.dtype} {value.shape}"
            yield value.tobytes()
        elif id(value) not in within:
            inside = self.inside(value)
            yield str(len(inside))
            for part in inside:
                yield from self._parts(part, (*within, id(value)))

    def inside(self, value: Any) -> list[Any]:
        match value:
            case list() | tuple():
                return list(value)
            case set() | frozenset():
                return sorted(map(self.digest, value))
            case ModuleType():
                return [value.__name__]
            case Value() if type(value) in _LATER_FIELDS:
                return [type(value), *(v for name, v in value.fields().items() if name != _LATER_FIELDS[type(value)])]
        return super().inside(value)

    def _module(self, module: torch.nn.Module) -> list[Any]:
        attributes = {name: part for name, part in vars(module).items() if name[0] != "_"}
        attributes = {name: part for name, part in attributes.items() if name not in ("forward", "training")}
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        return [
            type(module),
            attributes,
            [_checksum(one) for one in tensors if not one.is_meta],
            list(module.children()),
        ]

    def _class(self, kind: type) -> list[Any]:
        members = (pair for base in kind.__mro__ if not is_installed(base.__module__) for pair in vars(base).items())
        written = {
            name: getattr(member, "__func__", getattr(member, "fget", member))
            for name, member in members
            if name == "__call__" or not (name.startswith(("__", "_abc")) or inspect.ismemberdescriptor(member))
        }
        return [kind.__qualname__, written]

    def _function(self, function: Any) -> list[Any]:
        function = inspect.unwrap(function)
        if not isinstance(function, FunctionType):
            return [function]
        if is_installed(function.__module__):
            return [function.__qualname__]
        steps = list(instructions(function.__code__))
        names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__]
        outside = [*map(function.__globals__.get, names), *(cell.cell_contents for cell in function.__closure__ or ())]
        attributes = [step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        for module in outside:
            if isinstance(module, ModuleType) and not is_installed(module.__name__):
                named = [getattr(module, name) for name in attributes if hasattr(module, name)]
                outside += [part for part in named if all(part is not known for known in outside)]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, outside]


def _checksum(weight: torch.Tensor) -> Any:
    bits = weight.data.flatten().view(_BITS[weight.element_size()])
    return str(weight.dtype), sum(int(part.sum()) for part in bits.split(2**22)), bits[:: max(len(bits) // 257, 1)]
