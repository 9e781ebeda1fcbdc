"""Visits that the model makes itself as it decodes, with no trace.

A visit in a trace switches to another greenlet and back, and one inside attention slows every line of that module. In
a step of decoding that would cost a third of the host's time. So where the model runs none of the user's code, a
block's part is visited by a wrapper around its `forward`, and its attention through transformers' interface.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from vlmscope.engine.runtime.job import Direct, SiteVisit, State, Visit
from vlmscope.engine.runtime.patterns import visit_kernel
from vlmscope.engine.runtime.sites import visit_output, visit_stream

_KERNEL = "vlmscope"
_IN_A_BLOCK = r"llm\.(\d+|embed)\b"


def split_visits(visits: list[Visit], taps: tuple[str, ...], state: State) -> tuple[list[Direct], list[Visit]]:
    """Return the direct visits that can be made of those with some taps, and the visits that are left to a trace."""
    direct: list[Direct] = []
    traced: list[Visit] = []
    for visit in visits:
        if visit["kind"] != "site" or visit["tap"] not in taps or not re.match(_IN_A_BLOCK, visit["site"]):
            traced.append(visit)
            continue
        module = state["model"]._module.get_submodule(visit["path"])
        if visit["tap"] != "attention":
            direct.append({"visit": visit, "attributes": vars(module), "module": module, "config": None})
        elif module.config._attn_implementation == "sdpa":
            AttentionInterface.register(_KERNEL, _attend)
            config = copy.copy(module.config)
            config._attn_implementation_internal = _KERNEL
            direct.append({"visit": visit, "attributes": vars(module), "module": module, "config": config})
        else:
            traced.append(visit)
    return direct, traced


def with_direct(direct: list[Direct], call: Callable[[], Any], state: State) -> Any:
    """Make one call of the model with those visits in place. Any modules that a trace needs must be open already."""
    replaced: list[tuple[dict[str, Any], str, Any]] = []
    try:
        for one in direct:
            attributes = one["attributes"]
            config = one["config"]
            if config is None:
                replaced.append((attributes, "forward", attributes.get("forward")))
                wrapper = _before if one["visit"]["tap"] == "input" else _after
                attributes["forward"] = partial(wrapper, one["module"].forward, one["visit"], state)
            else:
                # The masks are made by the model's own configuration, which stays as it is.
                replaced += [(attributes, "config", attributes["config"]), (attributes, _KERNEL, None)]
                attributes[_KERNEL] = attributes["config"], one["visit"], state
                attributes["config"] = config
        output = call()
        for one in direct:
            if one["config"] is not None and one["attributes"]["config"] is one["config"]:
                raise ValueError(f"The model did not reach {one['visit']['site']} through its attention interface.")
        return output
    finally:
        for attributes, name, original in reversed(replaced):
            if original is None:
                del attributes[name]
            else:
                attributes[name] = original


def _before(forward: Any, visit: SiteVisit, state: State, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        edited = visit_stream(visit, args[0], state)
        return forward(args[0] if edited is None else edited, *args[1:], **kwargs)
    name = next(iter(kwargs))
    edited = visit_stream(visit, kwargs[name], state)
    return forward(**kwargs if edited is None else kwargs | {name: edited})


def _after(forward: Any, visit: SiteVisit, state: State, /, *args: Any, **kwargs: Any) -> Any:
    return visit_output(visit, forward(*args, **kwargs), state)


def _attend(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for the attention kernel."""
    attributes = vars(module)
    attributes["config"], visit, state = attributes[_KERNEL]
    output = ALL_ATTENTION_FUNCTIONS["sdpa"](module, *args, **kwargs)
    call = SimpleNamespace(inputs=((module, *args), kwargs), output=output)
    visit_kernel(call, visit, 0, state)
    return call.output
