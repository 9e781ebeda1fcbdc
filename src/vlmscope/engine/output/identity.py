"""Digests of an experiment's model, graph and data. A store goes on only with those that it began with."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from vlmscope.anatomy import Anatomy
from vlmscope.anatomy.loading.remote_code import FunctionProcessor
from vlmscope.anatomy.structure.sites import is_basic
from vlmscope.data.maps import listed, open_map
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.sameness.digests import Digester
from vlmscope.engine.sameness.model_state import behaviour_of, precision_of
from vlmscope.ops.rows import ByRow
from vlmscope.tokens import mask
from vlmscope.values import walk

# The last two are what a tokenizer was last asked to do.
_INCIDENTAL = ("_name_or_path", "transformers_version", "padding", "truncation")


def identity(experiment: Experiment, digester: Digester) -> dict[str, str]:
    anatomy = experiment.anatomy
    everywhere = torch.nn.modules.module
    elsewhere = any(weight.is_meta for weight in anatomy.model.parameters())
    model = [
        anatomy.model,
        [*everywhere._global_forward_pre_hooks.values(), *everywhere._global_forward_hooks.values()],
        (anatomy.name, anatomy.revision) if elsewhere else None,
        processor_settings(anatomy),
        site_paths(anatomy),
        [anatomy.edits, anatomy.options.zero_shot],
    ]
    others = experiment.compiled.context.others.values()
    model += [[other.edits, processor_settings(other), site_paths(other)] for other in others]
    scored = [action.selection.answers for action in long_answers(experiment)]
    spellings = [forms.values if isinstance(forms, ByRow) else forms for forms in scored]
    settings = {"precision": precision_of(anatomy), "spellings": digester.digest(spellings)}
    settings["patches"] = _patches([anatomy, *others], digester)
    return {"model": digester.digest(model)} | graph_and_data(experiment, digester) | settings


def _patches(anatomies: list[Anatomy], digester: Digester) -> str:
    """Digest the user's functions that the small reruns have met. Their numbers alone may not show a change."""
    briefs = [anatomy.options.rerun.brief for anatomy in anatomies if anatomy.options.rerun]
    patches = [patch for brief in briefs if brief for patch in brief.patches.values()]
    return digester.digest(patches) if patches else ""


def long_answers(experiment: Experiment) -> list[Action]:
    """Return an action for each op that scores an answer of several tokens."""
    actions = (action for action in experiment.compiled.actions if action.selection.role == "answer")
    return list({action.selection: action for action in actions}.values())


def stored_behaviour(experiment: Experiment, has_user_code: bool) -> str | None:
    """Return what shows that the same code runs as when a store was begun, or None if only its own samples can."""
    anatomy = experiment.anatomy
    if has_user_code or experiment.compiled.context.others:
        return None
    if anatomy.hosting:
        return "the server's"
    brief = anatomy.options.brief
    return behaviour_of(anatomy) if brief and not any(brief.user_code.values()) else None


def site_paths(anatomy: Anatomy) -> list[str]:
    """Enough to tell where all sites lie, whatever kinds of site a release or a package adds."""
    return [site.path for site in anatomy.sites.values() if is_basic(site)]


def graph_and_data(experiment: Experiment, digester: Digester) -> dict[str, str]:
    selections = {action.selection for point in experiment.compiled.points for action in point}
    selectors = [(selection.tokens, selection.keys) for selection in selections]
    columns = sorted({part.column for part in walk(selectors) if isinstance(part, mask)})
    data: Any = experiment.feed.samples or experiment.feed.encode([]).inputs
    files = (one for name in columns for cell in data.cells(name) for one in listed(cell))
    masks = [digester.digest(open_map(one, data.root)) for one in files]
    settings = experiment.generation and experiment.generation.settings() | {"tokenizer": None}
    rows = [experiment.feed.rows] if experiment.left_out else []
    return {"graph": digester.digest([experiment.declared, settings]), "data": digester.digest([data, masks, *rows])}


def processor_settings(anatomy: Anatomy) -> list[Any]:
    """Return the settings of the processor and the model, the processor's templates, and the tokenizer's rules."""
    model = anatomy.model
    processor = anatomy.processor
    parts: list[Any] = [processor, getattr(processor, "image_processor", None), model.config]
    parts.append(getattr(model, "generation_config", None))
    if anatomy.options.has_clips:
        parts.append(processor.video_processor)
    settings = [_essential(part.to_dict()) for part in parts if hasattr(part, "to_dict")]
    texts = [getattr(processor, name, None) for name in ("chat_template", "images_kwargs")]
    if isinstance(processor, FunctionProcessor) and not anatomy.own_generate:
        texts.append(processor.encode)
    return [settings, texts, _tokenizer(anatomy.tokenizer)]


def _tokenizer(tokenizer: PreTrainedTokenizerBase) -> str | None:
    if tokenizer is None:
        return None
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else json.dumps({"vocabulary": tokenizer.get_vocab()})
    return _canonical(rules, json.dumps(tokenizer.special_tokens_map, default=str))


@lru_cache(maxsize=4)
def _canonical(rules: str, special_tokens: str) -> str:
    """Join two JSON texts in sorted order. A large vocabulary takes a second, which a study would pay in every run."""
    kept = {name: part for name, part in json.loads(rules).items() if name not in _INCIDENTAL}
    return json.dumps([kept, json.loads(special_tokens)], sort_keys=True)


def _essential(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    return {str(key): _essential(settings[key]) for key in sorted(settings, key=str) if key not in _INCIDENTAL}
