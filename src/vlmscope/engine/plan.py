"""Plan one batch as dicts, lists, tensors and plain functions, which is what survives the trip to a server.

A job is a list of passes. A pass is:

    inputs     the model's keyword arguments
    visits     one per site, in the model's order: its module `path` and `port`, and its `actions`
    keep       whether what it reads stays for the passes after it, as a donor's activations do
    tower      None, or the vision tower's `path`, and whether to `keep` its output or `reuse` the kept one
    generate   None, or the settings of generation and the path of each tower's first block

An action has the op's `steps`, a `key` if it is a read, and `pieces`: for each sample, the `row` and `columns` of its
tokens in the activation.
"""

from __future__ import annotations

import inspect
from itertools import groupby
from typing import Any

import numpy as np
import torch

from vlmscope.anatomy import Anatomy, Batch, Site
from vlmscope.anatomy.sites import eager_attention
from vlmscope.engine.actions import Action, Selection
from vlmscope.engine.picks import Picker

Pass = dict[str, Any]


def plan_passes(
    anatomy: Anatomy,
    points: list[list[Action]],
    batch: Batch,
    pickers: list[Picker],
    generate: dict[str, Any] | None = None,
    keep: bool = False,
) -> list[Pass]:
    """One pass per point. Points that leave the vision tower alone share one run of it."""
    selections = {action.selection for actions in points for action in actions}
    pieces = {selection: _pieces(selection, pickers) for selection in selections}
    inputs, counts = batch.inputs, batch.slots
    sharing = [n for n, actions in enumerate(points) if counts["vision"] and shares_tower(anatomy, actions)]

    firsts = {tower: anatomy.sites[f"{tower}.embed"].path for tower in anatomy.towers}

    passes = []
    for number, actions in enumerate(points):
        visits = [
            _visit(anatomy, site, [_action(action, pieces[action.selection]) for action in group], counts[site.space])
            for site, group in groupby(actions, key=lambda action: action.site)
        ]
        tower = None
        if len(sharing) > 1 and number in sharing:
            tower = {"path": anatomy.family.vision.path, "use": "keep" if number == sharing[0] else "reuse"}
        passes.append(
            {"inputs": inputs | _options(anatomy, visits, inputs, generate), "visits": visits, "keep": keep}
            | {"tower": tower, "generate": generate and generate | firsts}
        )
    return passes


def shares_tower(anatomy: Anatomy, actions: list[Action]) -> bool:
    """Only a family can vouch that the tower's output is all that the rest of the model gets from it."""
    tower = anatomy.family.vision.path
    return bool(anatomy.family.llm and tower) and not any(a.site.path.startswith(f"{tower}.") for a in actions)


def _pieces(selection: Selection, pickers: list[Picker]) -> list[dict[str, Any]]:
    pieces = []
    for sample, picker in enumerate(pickers):
        layout = picker.layouts[selection.site.space]
        for tile, tokens, keys in picker.pieces(selection):
            pieces.append(
                {"sample": sample, "tile": tile, "row": int(layout.row[tokens[0]])}
                | {"columns": torch.from_numpy(layout.column[tokens]), "positions": torch.from_numpy(tokens)}
                | {"keys": None if keys is None else torch.from_numpy(layout.column[keys])}
            )
    return pieces


def _action(action: Action, pieces: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "label": action.label,
        "key": action.key,
        "steps": action.steps,
        "axes": action.site.axes,
        "heads": action.selection.heads and list(action.selection.heads),
        "single": action.single,
        "pieces": pieces,
    }


def _visit(anatomy: Anatomy, site: Site, actions: list[dict[str, Any]], count: int) -> dict[str, Any]:
    visit = {"site": site.name, "path": site.path, "port": site.port, "heads": site.heads, "actions": actions}
    visit |= {"count": None if site.space == "llm" else count, "columns": None}
    if site.port == "pattern":
        module = anatomy.model.get_submodule(site.path)
        if (kind := module.config._attn_implementation) not in ("sdpa", "eager"):
            raise ValueError(f"{site.name} needs attn_implementation='sdpa' or 'eager', and this model uses {kind!r}.")
        visit["eager"] = eager_attention(module)
    return visit


def _options(anatomy: Anatomy, visits: list[dict[str, Any]], inputs: dict[str, Any], generate: Any) -> dict[str, Any]:
    """What a forward pass can leave out: the KV cache, and the logits that nothing reads."""
    if "llm" not in anatomy.towers:
        return {}
    logits: dict[str, Any] = next((visit for visit in visits if visit["port"] == "logits"), {"actions": []})
    columns = np.unique(
        [c for action in logits["actions"] for piece in action["pieces"] for c in piece["columns"].tolist()]
    )
    if generate:
        if len(columns) and columns[0] < inputs["input_ids"].shape[1] - 1:
            raise ValueError(
                "generate has logits only for tokens.last and tokens.generated. For others, use model.run."
            )
        return {}
    accepted = inspect.signature(type(anatomy.model).forward).parameters
    options: dict[str, Any] = {"use_cache": False} if "use_cache" in accepted else {}
    if len(columns) and "logits_to_keep" in accepted:
        options["logits_to_keep"] = logits["columns"] = torch.from_numpy(columns)
    return options
