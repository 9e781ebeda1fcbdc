"""How a store of an earlier version is recognised, and whether what it holds is still right.

Its digests see less than today's do, so a match is also confirmed by computing a batch again.
"""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterator
from itertools import chain
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy.observing.user_code import is_installed
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.output.identity import graph_and_data, long_answers, processor_settings, site_paths
from vlmscope.engine.output.results import provenance
from vlmscope.engine.sameness.digests import PLAIN, Digester, captured_by, globals_of
from vlmscope.fit import Probes
from vlmscope.graph import Edit, Read
from vlmscope.ops import Patch
from vlmscope.ops.custom import Custom
from vlmscope.ops.forms import of_each_row
from vlmscope.tokens.positions import Last
from vlmscope.values import Column, Value, walk

_LATER_FIELDS: dict[type, str] = {
    Probes: "pictures",
    Custom: "batched",
    Patch: "site",
    Edit: "neurons",
    Read: "neurons",
}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


FAULTS = {
    "answers": "an earlier release, which left out some spellings of its answers (xarray.open_zarr still reads it)",
    "prefill": "an earlier release, in which tokens.last lay before a prefill (xarray.open_zarr still reads it)",
    "words": "an earlier release, in which tokens.word found no generated word (xarray.open_zarr still reads it)",
}
_GIVEN_A_FAMILY = ("gemma4", "qwen3_5", "qwen3_5_moe")
"""Their sites had other paths while they were discovered."""


def differing(
    experiment: Experiment, expected: dict[str, str], attributes: dict[str, Any], has_user_code: bool
) -> list[str]:
    """Return the parts in which a store of version 1 or 2 is not this experiment's, or the keys of its `FAULTS`."""
    parts = [part for part in ("model", "graph", "data") if attributes["vlmscope"].get(part) != expected[part]]
    model = experiment.anatomy.model
    # Those versions also digested whatever a user's or a checkpoint's code imports. The store's own description of
    # the experiment has to stand in for such a digest.
    brings_code = type(model).__module__.startswith("transformers_modules")
    unknown = {"model"} if brings_code or model.config.model_type in _GIVEN_A_FAMILY else set()
    if has_user_code:
        unknown |= {"model", "graph"}
    now = provenance(experiment)
    described = {"model": ("fingerprint", "dtype", "model_edits"), "graph": ("graph", "generation")}
    for part in unknown.intersection(parts):
        if all(attributes.get(name) == now.get(name) for name in described[part]):
            parts.remove(part)
    if parts:
        return parts
    faults = {"answers": _lacks_spellings(experiment), "prefill": _is_after_prefill(experiment)}
    faults["words"] = any(action.selection.needs_text for action in experiment.compiled.actions)
    return [fault for fault, applies in faults.items() if applies]


def _lacks_spellings(experiment: Experiment) -> bool:
    """Say whether an earlier format scored fewer spellings of some answer.

    It dropped a word's longer spellings if that had one of one token, and had no "Fire Hydrant".
    """
    tokenizer = experiment.anatomy.tokenizer
    for action in long_answers(experiment):
        if not any(isinstance(part, str | Column) for part in walk(action.node.op)):
            continue  # Its answers are given as tokens.
        forms = action.selection.answers
        for answer in chain.from_iterable(of_each_row(forms)):
            lengths = [len(ids) for ids in answer]
            texts = {tokenizer.decode(ids).strip() for ids in answer}
            has_new_case = any(" " in text or (text.isupper() and len(text) > 1) for text in texts)
            has_both_spacings = len(texts) < len(answer)
            if max(lengths) > 1 and (min(lengths) == 1 or has_new_case or has_both_spacings):
                return True
    return False


def _is_after_prefill(experiment: Experiment) -> bool:
    if not (experiment.generation and experiment.feed.has_responses):
        return False
    return any(isinstance(part, Last) for part in walk(experiment.declared))


def identity_in_version_1(experiment: Experiment) -> dict[str, str]:
    return {"model": model_digest(experiment)} | graph_and_data(experiment, Version1())


def model_digest(experiment: Experiment) -> str:
    anatomy = experiment.anatomy
    model = experiment.anatomy.model
    adapted = (module for module in model.modules() if hasattr(module, "base_layer"))
    adapters = [(layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)) for layer in adapted]
    weights = [(anatomy.name, anatomy.revision) if one.is_meta else _checksum(one) for one in model.parameters()]
    # No store of that version was made by an edited model or with texts for classes, and so none may match.
    sites = site_paths(anatomy) + (["later"] if anatomy.edits.edits or anatomy.options.zero_shot else [])
    return Version1().digest([*processor_settings(anatomy), adapters, str(model.dtype), weights, sites])


class Version1(Digester):
    def digest(self, value: object) -> str:
        total = hashlib.sha256()
        for part in self._parts(value, ()):
            total.update(hashlib.sha256(part if isinstance(part, bytes) else part.encode(errors="replace")).digest())
        return total.hexdigest()[:32]

    def _parts(self, value: object, within: tuple[int, ...]) -> Iterator[str | bytes]:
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

    def inside(self, value: object) -> list[Any]:
        match value:
            case list() | tuple():
                return list(value)
            case set() | frozenset():
                return sorted(map(self.digest, value))
            case ModuleType():
                return [value.__name__]
            case Value() if type(value) in _LATER_FIELDS:
                return [
                    type(value),
                    *(v for name, v in value._field_values().items() if name != _LATER_FIELDS[type(value)]),
                ]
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
        outside = [*globals_of(function), *captured_by(function)]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, outside]


def _checksum(weight: torch.Tensor) -> Any:
    bits = weight.data.flatten().view(_BITS[weight.element_size()])
    return str(weight.dtype), sum(int(part.sum()) for part in bits.split(2**22)), bits[:: max(len(bits) // 257, 1)]
