"""Fit a pass to NDIF's sandbox, which runs the interpreter in one process and the model in another.

Whatever the interpreter looks at there is a copy, which then takes the original's place in the model. So it must not
look at a KV cache that is still to be written, nor at a module. And a pass that is stopped early leaves a message
behind that the next pass takes for its own end.
"""

from __future__ import annotations

import inspect
from typing import Any, cast

import torch

from vlmscope.anatomy import Anatomy, Site
from vlmscope.engine.runtime.job import ENCODERS, Pass


def whole_call(anatomy: Anatomy) -> str:
    """Return the name of a forward pass on the server's own wrapper of the whole model."""
    return "_call" if anatomy.dual_encoder is None else "get_image_features"


def for_sandbox(plan: Pass, anatomy: Anatomy, later: list[Site]) -> Pass:
    """Return the pass as a sandbox can make it. `later` is the blocks after its last site that can be skipped."""
    call = (ENCODERS | {"__call__": whole_call(anatomy)}).get(plan["call"], plan["call"])
    visits = list(map(_inside_eager, plan["visits"]))
    options = dict(plan["options"])
    decoding = plan["decoding"]
    sites = [visit for visit in visits if visit["kind"] == "site"]
    if decoding:
        decoding = {**decoding, "visits": [(place, _inside_eager(visit)) for place, visit in decoding["visits"]]}
        if any(visit["site"] == "llm.embed" for visit in sites):
            options["use_cache"] = False
    if plan["call"] == "__call__":
        # This saves the logits of a pass that reads none. And given no tensor but text, the server would add positions.
        if "logits_to_keep" in inspect.signature(type(anatomy.model).forward).parameters:
            options = {"logits_to_keep": 1, "as_given": torch.zeros(1)} | options
        for block in later:
            visits.append({"kind": "skip", "site": block.name, "path": block.path, "in_llm": block.space == "llm"})
    needs_eager = any(visit["tap"] == "eager_attention" for visit in sites)
    changes: Any = {"call": call, "visits": visits, "options": options, "decoding": decoding}
    return cast(Pass, plan | changes | {"stops": False, "needs_eager": needs_eager})


def _inside_eager(visit: Any) -> Any:
    return {**visit, "tap": "eager_attention"} if visit["kind"] == "site" and visit["tap"] == "attention" else visit
