"""Visit a site: get its activation from the model, apply its operations, and put any edit back."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange, reduce
from jaxtyping import Float
from torch import Tensor

from vlmscope.engine.runtime.attention import where_changed
from vlmscope.engine.runtime.contributions import contributions, gain_of
from vlmscope.engine.runtime.indexing import on_device
from vlmscope.engine.runtime.job import SiteVisit, State, Visit
from vlmscope.engine.runtime.logits import logits_of
from vlmscope.engine.runtime.operations import (
    apply_at_step,
    apply_operations,
    edit_among,
    needed_columns,
    present_columns,
)
from vlmscope.engine.runtime.patterns import kernel_call, last_call, visit_attention, visit_whole_pattern
from vlmscope.engine.runtime.pixels import by_token, with_tokens
from vlmscope.engine.runtime.resume import joined
from vlmscope.engine.runtime.routing import visit_experts, visit_router
from vlmscope.ops.steps import beside, without_autocast

Hidden = Float[Tensor, "... d"]
_QKV = {"q": "query", "k": "key", "v": "value"}


def module_of(path: str, state: State) -> Any:
    model = state["model"]
    key = (id(model), path)
    if key not in state["modules"]:
        state["modules"][key] = model.get(path) if path else model
    return state["modules"][key]


def visit_site(tracer: Any, visit: SiteVisit, state: State) -> None:
    model = state["model"]
    module = module_of(visit["path"], state)
    if visit["tap"] == "input":
        edited = visit_stream(visit, module.input, state)
        if edited is not None:
            module.input = edited
    elif visit["tap"] == "output":
        output = module.output
        edited = visit_output(visit, output, state)
        if edited is not output:
            module.output = edited
    elif visit["tap"] == "pixels":
        assert visit["patches"] is not None
        pixels = module.input
        size = module._module.kernel_size[-2:]
        edited = visit_hidden(visit, by_token(pixels, size, visit["patches"], visit["length"], state), state)
        if edited is not None:
            module.input = with_tokens(pixels, size, visit["patches"], edited, state)
    elif visit["tap"] == "mid":
        # The block holds on to the norm's input as its residual, so only an edit in place reaches both.
        hidden = module.input
        edited = visit_hidden(visit, hidden, state)
        if edited is not None:
            hidden.copy_(edited)
    elif visit["tap"] in _QKV:
        _visit_qkv(module, visit, state)
    elif visit["tap"] == "result":
        _visit_result(model, module, visit, state)
    elif visit["tap"] == "router":
        visit_router(module, visit, partial(visit_hidden, visit, state=state), state)
    elif visit["tap"] == "experts":
        visit_experts(module, visit, partial(visit_hidden, visit, state=state))
    elif visit["tap"] == "classes":
        texts = visit["zero_shot"]
        logits = _zero_shot_logits(module.output, texts, state) if texts else logits_of(model, module, visit["head"])
        visit_hidden(visit, logits, state)
    elif visit["tap"] == "logits":
        _visit_logits(module, visit, state)
    elif visit["tap"] == "probabilities":
        edited = visit_whole_pattern(visit, module.output, 0, state)
        if edited is not None:
            module.output = edited
    else:
        visit_attention(kernel_call(module, visit, state), tracer, visit, state)


def visit_output(visit: SiteVisit, output: Any, state: State) -> Any:
    """Return a module's output, or a new one if the visit edits it."""
    hidden = output[0] if isinstance(output, tuple) else output
    edited = visit_stream(visit, hidden, state)
    if edited is not None:
        edited = hidden.copy_(edited) if visit["in_place"] else edited
        output = (edited, *output[1:]) if isinstance(output, tuple) else edited
    if visit["keeps_output"]:
        state["plan"]["trunk"]["outputs"][visit["site"]] = output
    return output


def open_modules(visits: list[Visit], state: State) -> None:
    """Prepare the visits' modules, as nnsight can look at one or into its forward only if asked before it starts."""
    for visit in visits:
        if visit["kind"] == "features":
            continue
        module = module_of(visit["path"], state)
        if visit["kind"] == "site" and visit["tap"] in ("attention", "eager_attention", *_QKV):
            kernel_call(module, visit, state)
        elif visit["kind"] == "site" and visit["head"]:
            module_of(visit["head"]["path"], state)


def _visit_logits(module: Any, visit: SiteVisit, state: State) -> None:
    logits = logits_of(state["model"], module, visit["head"])
    end = visit["length"] + state["step"]
    present = np.arange(end - logits.shape[1], end) if visit["columns"] is None else visit["columns"]
    operations = visit["operations"]
    if visit["columns"] is None and not state["step"]:
        # Whoever calls the model may want the logits of only its last tokens.
        operations = [edit_among(present, one) if one["is_edit"] else one for one in operations]
    edited = apply_operations(operations, logits, present, visit["length"], state["step"], state)
    plan = state["plan"]
    if edited is not None and (plan["decoding"] or not plan["stops"]):
        output = module.output
        if output.logits.element_size() < logits.element_size():
            # Where an edit changes nothing, the model chooses by its own rounding, as it would have.
            edited = where_changed((edited != logits).any(-1, keepdim=True), edited, output.logits.to(edited))
        output.logits = edited
        module.output = output


def visit_hidden(visit: SiteVisit, hidden: Hidden, state: State) -> Hidden | None:
    """Apply a visit's operations to an activation of any shape, and return the edited copy if there is one."""
    if not (visit["operations"] or visit["is_source"]):
        return None
    is_plain_step = state["step"] and hidden.shape[:-1] == (visit["rows"], 1) and visit["in_llm"]
    if is_plain_step and not (visit["heads"] or visit["is_source"]):
        return apply_at_step(visit["operations"], hidden, visit["length"], state)
    view = hidden.reshape(visit["rows"], -1, hidden.shape[-1])
    if visit["heads"]:
        view = rearrange(view, "row token (head d) -> row token head d", head=visit["heads"])
    present, step = present_columns(visit, view.shape[1], state)
    edited = apply_operations(visit["operations"], view, present, visit["length"], step, state)
    if visit["is_source"]:
        state["sources"][visit["site"]] = (view if edited is None else edited).clone()
    if edited is None:
        return None
    # The memory layout decides the order of later sums, so a dose of 0 is exact only if it stays the same.
    edited = edited.reshape(hidden.shape)
    return edited if hidden.is_contiguous() else torch.empty_like(hidden).copy_(edited)


def _visit_qkv(module: Any, visit: SiteVisit, state: State) -> None:
    """Visit the queries, keys or values in the module's source."""
    if not visit["is_packed"]:
        visit_kernel_input(kernel_call(module, visit, state), visit, state)
        return
    # The kernel is called for each image, on parts of these variables.
    variable = last_call(module, f"{_QKV[visit['tap']]}_states", visit)
    edited = _visit_by_head(visit, variable.output, state)
    if edited is not None:
        variable.output = edited


def visit_kernel_input(call: Any, visit: SiteVisit, state: State) -> None:
    """Visit the queries, keys or values that a call of the attention kernel is given.

    A KV cache keeps the keys and values unedited, so at each step they are all edited again.
    """
    place = 1 + list(_QKV).index(visit["tap"])
    args, kwargs = call.inputs
    edited = _visit_by_head(visit, args[place], state)
    if edited is not None:
        call.inputs = (*args[:place], edited, *args[place + 1 :]), kwargs


def _visit_by_head(visit: SiteVisit, states: Float[Tensor, "row head token d"], state: State) -> Tensor | None:
    """Visit queries, keys or values in the kernel's layout, and return the edited copy if there is one."""
    if states.ndim != 4 or states.shape[1] != visit["heads"]:
        raise ValueError(f"{visit['site']} should have {visit['heads']} heads, and has the shape {list(states.shape)}.")
    is_cached = visit["in_llm"] and visit["tap"] != "q"
    end = visit["length"] + state["step"]
    if is_cached and states.shape[2] > end:
        # A static cache has room for the tokens to come.
        filled = _visit_by_head(visit, states[:, :, :end], state)
        return None if filled is None else torch.cat([filled, states[:, :, end:]], 2)
    hidden = rearrange(states, "row head token d -> row token (head d)")
    # A sliding window's cache has dropped the oldest tokens.
    dropped = max(end - hidden.shape[1], 0) if is_cached else 0
    if dropped:
        hidden = torch.nn.functional.pad(hidden, (0, 0, dropped, 0))
    edited = visit_hidden(visit, hidden, state)
    if edited is None:
        return None
    by_head = rearrange(edited[:, dropped:], "row token (head d) -> row head token d", head=states.shape[1])
    return torch.empty_like(states).copy_(by_head)


def _visit_result(model: Any, projection: Any, visit: SiteVisit, state: State) -> None:
    """Visit the heads' contributions. Those are as large as all heads together, so only selected tokens get them."""
    heads = projection.input
    whole = projection.output
    heads, output = (tensor.reshape(visit["rows"], -1, tensor.shape[-1]) for tensor in (heads, whole))
    present, step = present_columns(visit, output.shape[1], state)
    kept = needed_columns(visit["operations"], present, step)
    index = on_device(kept - present[0], output.device, state)
    with without_autocast(output):
        gain = gain_of(model._module, visit["gain"], output.index_select(1, index))
        parts = contributions(heads.index_select(1, index), projection._module.weight, visit["heads"] or 1)
    parts = parts * gain.unsqueeze(-2)
    edited = apply_operations(visit["operations"], parts.contiguous(), kept, visit["length"], step, state)
    if edited is not None:
        change = reduce(edited - parts, "row token head d -> row token d", "sum") / gain.where(gain != 0, torch.inf)
        projection.output = output.index_add(1, index, change.to(output)).reshape(whole.shape)


def _zero_shot_logits(output: Any, zero_shot: dict[str, Tensor], state: State) -> Float[Tensor, "row label"]:
    pooled = output.pooler_output.float()
    head = {name: beside(tensor, pooled, state["on_device"]) for name, tensor in zero_shot.items()}
    with without_autocast(pooled):
        embedded = pooled @ head["projection"].T if "projection" in head else pooled
        return torch.nn.functional.normalize(embedded, dim=-1) @ head["texts"].T + head["bias"]


def visit_stream(visit: SiteVisit, hidden: Hidden, state: State) -> Hidden | None:
    """Visit an activation at which branches may join or a checkpoint be kept. Return what replaces it, if anything."""
    current = joined(visit, hidden, state) if visit["joining"] else hidden
    edited = visit_hidden(visit, current, state)
    current = current if edited is None else edited
    if visit["keeps"]:
        state["plan"]["trunk"]["checkpoints"][visit["site"]] = current.clone()
    return None if current is hidden else current
