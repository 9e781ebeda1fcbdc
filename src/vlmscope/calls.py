"""Get the models of one call ready: each with the sites that the call names, its small rerun and its shortcuts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from vlmscope import engine
from vlmscope.anatomy import Anatomy
from vlmscope.anatomy.added_sites.modules import can_have, with_sites
from vlmscope.anatomy.checks.idle_sites import with_idle_sites_marked
from vlmscope.anatomy.checks.rerun import Rerun
from vlmscope.anatomy.feeding.video import video_processor_of
from vlmscope.anatomy.observing.observe import evaluating, frozen
from vlmscope.anatomy.observing.reruns import Small
from vlmscope.data import Samples
from vlmscope.graph import Edit, Grad, Graph
from vlmscope.graph.nodes import Node
from vlmscope.graph.sweep import alternatives
from vlmscope.ops import Learn, LogitDiff, LogProbs, Patch, Run
from vlmscope.tokens.by_value import TokenValues
from vlmscope.trials import WORTH_A_TRIAL, with_earned_shortcuts
from vlmscope.values import walk


@dataclass(frozen=True)
class Subject:
    """A model as it is now."""

    anatomy: Anatomy
    traced: Any
    small: Small
    """What its processor has just made of a small picture."""

    def with_rerun(self, data: Any, generates: bool, has_clips: bool = False) -> Anatomy:
        """Return a copy of the anatomy for one call, with the rerun that shows what code the model runs in it."""
        clip = engine.follow_video_processor(self.anatomy) if has_clips and video_processor_of(self.anatomy) else None
        return self.anatomy.with_options(rerun=Rerun(self.anatomy, self.small, data, generates, clip))


@contextmanager
def prepared(
    call: engine.Call, own: Subject, others: Mapping[int, Subject], cache: engine.Cache, batch_size: int | None
) -> Iterator[tuple[engine.Call, engine.Resources]]:
    """Hold the call's own model and those of its `Run`s ready. `others` has each by the id of its `Model`."""
    subjects = [own, *others.values()]
    parts = list(walk([call.graph, *(subject.anatomy.edits for subject in subjects)]))
    differentiates = any(isinstance(part, Grad | Learn) for part in parts)
    with ExitStack() as stack:
        for subject in subjects:
            stack.enter_context(running(subject.anatomy, differentiates))
        anatomies = [_anatomy_for(subject, call, parts, is_recipient=subject is own) for subject in subjects]
        models = [(anatomy, subject.traced) for anatomy, subject in zip(anatomies, subjects, strict=True)]
        call = replace(call, anatomy=anatomies[0], others=dict(zip(others, anatomies[1:], strict=True)))
        yield call, engine.Resources(models, cache, batch_size)


@contextmanager
def running(anatomy: Anatomy, differentiates: bool = False) -> Iterator[None]:
    """Put the model in the state that a call needs. The interpreter turns autograd on for the passes that need it."""
    with ExitStack() as stack:
        if differentiates:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(frozen(anatomy.model))
        with evaluating(anatomy.model), torch.no_grad():
            yield


def sites_named(graph: Graph) -> list[Any]:
    return _sites_among(list(walk(graph)))


def models_named(graphs: list[Graph]) -> list[Any]:
    """Return the models that some graphs' `Run`s name, and those that the edits of those models name in turn."""
    models: dict[int, Any] = {}
    coming = list(graphs)
    while coming:
        runs = (part for part in walk(coming.pop()) if isinstance(part, Run))
        for model in (model for run in runs for model in alternatives(run.model)):
            if model is not None and id(model) not in models:
                models[id(model)] = model
                coming.append(model.anatomy.edits)
    return list(models.values())


def _anatomy_for(subject: Subject, call: engine.Call, parts: list[Any], is_recipient: bool) -> Anatomy:
    """Return a model's anatomy for this call. `parts` is everything inside the call's graph and its models' edits."""
    data = call.data
    generates = is_recipient and call.generation is not None
    specs = _sites_among(parts)
    if not is_recipient:
        # Another model may lack a site of the recipient's, and is refused only if it is asked for that one.
        specs = [spec for spec in specs if can_have(subject.anatomy, spec)]
    anatomy = with_sites(subject.anatomy, specs, data)
    changed = alternatives([part.site for part in parts if isinstance(part, Edit | Grad)])
    anatomy = with_idle_sites_marked(anatomy, [spec for spec in changed if is_recipient or spec in specs], data)
    has_clips = any(isinstance(part, Samples) and part.has_clips for part in [data, *parts])
    anatomy = replace(subject, anatomy=anatomy).with_rerun(data, generates, has_clips)
    if generates and isinstance(data, Samples) and any(data.columns.get("response", ())):
        anatomy = anatomy.with_options(edit_layers=tuple(map(engine.after_prefill, anatomy.options.edit_layers)))
    # The trial is on pictures, and says nothing of a clip.
    if anatomy.family.needs_trial and isinstance(data, Samples) and call.planned and not has_clips:
        anatomy = with_earned_shortcuts(anatomy, subject.traced, generates, _passes(call, parts))
    return anatomy


def _passes(call: engine.Call, parts: list[Any]) -> int:
    """Return how many plain passes the call is worth, which decides whether a trial of shortcuts pays."""
    passes = len(call.data) * math.prod(len(sweep.values) for sweep in call.graph.sweeps)
    has_gradient = any(isinstance(part, Grad | Learn) for part in parts)
    has_answer = any(isinstance(part, LogitDiff | LogProbs) for part in parts)
    # The gradient of an answer of several tokens needs all its spellings in one pass, and so a trial of batching.
    return max(passes, WORTH_A_TRIAL) if has_gradient and has_answer else passes


def _sites_among(parts: list[Any]) -> list[Any]:
    return list(alternatives([part.site for part in parts if isinstance(part, Node | Patch | TokenValues)]))
