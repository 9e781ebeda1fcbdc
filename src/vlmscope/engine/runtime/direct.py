"""Visits that the model makes itself, with no trace.

transformers has a supported way into attention: a module looks its kernel up in `AttentionInterface`, by the name in
its configuration. So for the length of a call, a module whose queries, keys, values, scores or pattern are wanted gets
a configuration that names our stand-in. That depends on nothing inside the module's `forward`. Where it cannot serve,
`patterns.py` finds the kernel's call in the module's source.

A visit in a trace also switches to another greenlet and back, which in a step of decoding would cost a third of the
host's time. So there, if the model runs none of the user's code, a block's parts are visited by wrappers around their
`forward`.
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
from vlmscope.engine.runtime.sites import visit_kernel_input, visit_output, visit_stream

_KERNEL = "vlmscope"
_IN_A_BLOCK = r"llm\.(\d+|embed)\b"


def split_visits(visits: list[Visit], wraps: bool, state: State) -> tuple[list[Direct], list[Visit]]:
    """Return the direct visits, and those that are left to a trace. With `wraps`, the LLM's modules are wrapped too."""
    direct: list[Direct] = []
    traced: list[Visit] = []
    at_kernels: dict[str, Direct] = {}
    # In generation the vision tower may run again at any step, which only a trace follows.
    follows_vision = state["plan"]["decoding"] is not None
    for visit in visits:
        if visit["kind"] != "site" or (follows_vision and not visit["in_llm"]):
            traced.append(visit)
        elif visit["by_interface"]:
            if visit["path"] not in at_kernels:
                module = _module_of(visit, state)
                at_kernels[visit["path"]] = {"visits": [], "module": module, "config": _naming_stand_in(module.config)}
            at_kernels[visit["path"]]["visits"].append(visit)
        elif wraps and visit["tap"] in ("input", "output") and re.match(_IN_A_BLOCK, visit["site"]):
            direct.append({"visits": [visit], "module": _module_of(visit, state), "config": None})
        else:
            traced.append(visit)
    return [*direct, *at_kernels.values()], traced


def with_direct(direct: list[Direct], call: Callable[[], Any], state: State) -> Any:
    """Make one call of the model with those visits in place. Any modules that a trace needs must be open already."""
    replaced: list[tuple[dict[str, Any], str, Any]] = []
    try:
        for one in direct:
            attributes = vars(one["module"])
            if one["config"] is None:
                (visit,) = one["visits"]
                replaced.append((attributes, "forward", attributes.get("forward")))
                wrapper = _before if visit["tap"] == "input" else _after
                attributes["forward"] = partial(wrapper, one["module"].forward, visit, state)
            else:
                # The masks are made by the model's own configuration, which stays as it is.
                replaced += [(attributes, "config", attributes["config"]), (attributes, _KERNEL, None)]
                attributes[_KERNEL] = SimpleNamespace(direct=one, config=attributes["config"], state=state, done=0)
                attributes["config"] = one["config"]
        output = call()
        for one in direct:
            if one["config"] is not None and is_pending(one["module"]):
                raise ValueError(f"The model did not reach {one['visits'][0]['site']} through its attention interface.")
        return output
    finally:
        for attributes, name, original in reversed(replaced):
            if original is None:
                del attributes[name]
            else:
                attributes[name] = original


def is_pending(attention: Any) -> bool:
    """Say whether an attention module has direct visits that are still to be made."""
    return attention.config._attn_implementation == _KERNEL


def _module_of(visit: SiteVisit, state: State) -> Any:
    return state["model"]._module.get_submodule(visit["path"])


def _naming_stand_in(config: Any) -> Any:
    AttentionInterface.register(_KERNEL, _attend)
    config = copy.copy(config)
    # The public setter would also reach the configuration's parts, which the copy shares with the original.
    config._attn_implementation_internal = _KERNEL
    return config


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
    """Stand in for the attention kernel: visit its inputs, call it, and visit its scores and pattern."""
    attributes = vars(module)
    standing = attributes[_KERNEL]
    attributes["config"] = standing.config
    visits = standing.direct["visits"]
    call = SimpleNamespace(inputs=((module, *args), kwargs), output=None)
    for visit in visits:
        if visit["tap"] != "attention":
            visit_kernel_input(call, visit, standing.state)
    call.output = ALL_ATTENTION_FUNCTIONS["sdpa"](*call.inputs[0], **call.inputs[1])

    last = visits[-1]
    if last["tap"] == "attention":
        standing.done = visit_kernel(call, last, standing.done, standing.state)
        # A tower may call the kernel once for each image or window, and is itself called again for a clip.
        if not last["in_llm"] and standing.done < last["length"]:
            attributes["config"] = standing.direct["config"]
    return call.output
