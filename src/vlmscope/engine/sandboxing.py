"""Fit a pass to NDIF's sandbox, which runs the interpreter in one process and the model in another.

Whatever the interpreter looks at there is a copy, which then takes the original's place in the model. So it must not
look at a KV cache that is still to be written, nor at a module. And a pass that is stopped early leaves a message
behind that the next pass takes for its own end.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch

from vlmscope.anatomy import Anatomy, Site


def whole_call(anatomy: Anatomy) -> str:
    """The name of a forward pass on the server's own wrapper of the whole model."""
    return "get_image_features" if anatomy.is_part else "_call"


def for_sandbox(plan: dict[str, Any], anatomy: Anatomy, later: list[Site]) -> dict[str, Any]:
    """`later` is the blocks after the pass's last site that can be skipped."""
    call = {"encode": "get_image_features", "__call__": whole_call(anatomy)}.get(plan["call"], plan["call"])
    visits = [visit | {"port": "mixing"} if visit["port"] == "pattern" else visit for visit in plan["visits"]]
    options = dict(plan["options"])
    if plan["generate"] and any((visit["space"], visit["port"]) == ("llm", "input") for visit in visits):
        options["use_cache"] = False
    if plan["call"] == "__call__":
        # This saves the logits of a pass that reads none. And given no tensor but text, the server would add positions.
        if "logits_to_keep" in inspect.signature(type(anatomy.model).forward).parameters:
            options.setdefault("logits_to_keep", torch.tensor([-1]))
        skip = {"port": "skip", "replay": False}
        visits += [skip | {"site": block.name, "path": block.path, "space": block.space} for block in later]
    eager = any(visit["port"] == "mixing" for visit in visits)
    return plan | {"call": call, "visits": visits, "options": options, "stops": False, "eager": eager}
