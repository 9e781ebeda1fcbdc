"""A graph's edits as functions of whole activations, for a forward pass that someone else runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope import ops, tokens
from vlmscope.anatomy import Anatomy, Site
from vlmscope.engine import interpreter
from vlmscope.engine.acting import Plan
from vlmscope.engine.experiment import Experiment
from vlmscope.engine.plan import plan_job
from vlmscope.engine.remote import Remote
from vlmscope.engine.schedule import Schedule
from vlmscope.graph import Graph, Read
from vlmscope.values import walk

_END = "the end of the model"
Hook = Callable[[Float[Tensor, "..."]], Float[Tensor, "..."] | None]


def as_hooks(anatomy: Anatomy, traced: Any, graph: Graph, data: Any) -> list[tuple[Site, Hook]]:
    """Each site in order, with its function, for the samples as one batch. Donors run now."""
    if graph.sweeps:
        raise ValueError(
            f"Hooks are one experiment, and this sweeps {graph.sweeps[0].name!r}. Loop over graph.points()."
        )
    if not graph.edits:
        raise ValueError("The graph has no edits to make hooks of.")
    needed = {part.name for part in walk(graph) if isinstance(part, ops.Ref)}
    # The caller may read anything, so an edit is idle only if it reaches no token at the model's end.
    end = Read([site for site in anatomy.sites.values() if site.space == anatomy.towers[-1]][-1].name, tokens.all)
    reads = {name: read for name, read in graph.reads.items() if name in needed} | {_END: end}
    experiment = Experiment(anatomy, Graph(*graph.edits, **reads), data, None, planned=False)
    rows = list(range(len(experiment.feed)))
    lot, *others = Schedule(experiment, rows, len(rows), experiment.tokens)
    if others:
        raise ValueError("Hooks are for one batch, whose samples must have equally many images.")
    *donors, plan, _ = plan_job(experiment, lot)

    keys = [read.key for _, own in experiment.donors for read in own]
    remote = isinstance(traced, Remote)
    values = (
        traced.run_job(donors, keys, lambda _: None) if remote and keys else interpreter.serve(traced, donors, keys)
    )
    prompt = plan["inputs"]["input_ids"].shape[1] if anatomy.family.llm else 0
    state = {"values": values, "pending": {}, "step": 0, "prompt": prompt, "start": 0}
    hooks: list[tuple[Site, Hook]] = []
    for visit in plan["visits"]:
        if actions := [action for action in visit["actions"] if not (action["key"] or "").startswith(_END)]:
            hooks.append((anatomy.sites[visit["site"]], partial(_apply, visit | {"actions": actions}, state)))
    return hooks


def _apply(visit: Plan, state: Plan, tensor: Float[Tensor, "..."]) -> Float[Tensor, "..."] | None:
    if visit["space"] == "llm" and len(tensor) != visit["rows"]:
        raise ValueError(f"These hooks are for a batch of {visit['rows']} samples, and were given {len(tensor)}.")
    if visit["space"] == "llm" and tensor.shape[-2 if visit["port"] == "probabilities" else 1] == 1 < state["prompt"]:
        raise ValueError("Hooks serve a forward pass over the whole prompt. To steer generation, use model.generate.")
    if visit["port"] != "probabilities":
        by_head = visit["heads"] and tensor.ndim == 4
        edited = interpreter.visit_hidden(visit, tensor.flatten(-2) if by_head else tensor, state)
        return None if edited is None else torch.reshape(edited, tensor.shape)
    return interpreter.act_on_prompts(visit, tensor, state)
