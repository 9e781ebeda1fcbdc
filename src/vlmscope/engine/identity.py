"""Digests of an experiment's model, graph and data. A store goes on only with the three that it began with."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from vlmscope.anatomy import Anatomy
from vlmscope.data.maps import listed, open_map
from vlmscope.engine.digests import checksum, digest
from vlmscope.engine.experiment import Experiment
from vlmscope.tokens import mask
from vlmscope.values import walk

# The last two are what a tokenizer was last asked to do.
_INCIDENTAL = ("_name_or_path", "transformers_version", "padding", "truncation")


def identity(experiment: Experiment) -> dict[str, str]:
    selectors = [(selection.tokens, selection.keys) for selection in experiment.survey.extents]
    columns = sorted({part.column for part in walk(selectors) if isinstance(part, mask)})
    data: Any = experiment.feed.samples or experiment.feed.batch([]).inputs
    masks = [digest(open_map(one, data.root)) for name in columns for cell in data.cells(name) for one in listed(cell)]
    settings = experiment.generation and experiment.generation.settings() | {"tokenizer": None}
    return {
        "model": digest(_model(experiment.anatomy)),
        "graph": digest([experiment.graph, settings]),
        "data": digest([data, masks]),
    }


def _model(anatomy: Anatomy) -> list[Any]:
    model, processor = anatomy.model, anatomy.processor
    parts: list[Any] = [processor, getattr(processor, "image_processor", None), model.config]
    parts.append(getattr(model, "generation_config", None))
    settings = [_essential(part.to_dict()) for part in parts if hasattr(part, "to_dict")]
    texts = [getattr(processor, name, None) for name in ("chat_template", "images_kwargs")]
    adapted = (module for module in model.modules() if hasattr(module, "base_layer"))
    adapters = [(layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)) for layer in adapted]
    weights = [
        (anatomy.name, anatomy.revision) if weight.is_meta else checksum(weight) for weight in model.parameters()
    ]
    sites = [site.path for site in anatomy.sites.values()]
    return [settings, texts, _tokenizer(anatomy.tokenizer), adapters, str(model.dtype), weights, sites]


def _tokenizer(tokenizer: Any) -> str | None:
    if tokenizer is None:
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"vocabulary": tokenizer.get_vocab()}
    kept = {name: part for name, part in rules.items() if name not in _INCIDENTAL}
    return json.dumps([kept, tokenizer.special_tokens_map], sort_keys=True, default=str)


def _essential(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    return {str(key): _essential(settings[key]) for key in sorted(settings, key=str) if key not in _INCIDENTAL}
