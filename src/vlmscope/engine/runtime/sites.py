"""Visit a site: get its activation from the model, apply its operations, and put any edit back."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch
from einops import rearrange, reduce
from jaxtyping import Float
from torch import Tensor

from vlmscope.engine.runtime.attention import Pattern, normalised, probabilities, remixed, scores_of, where_changed
from vlmscope.engine.runtime.contributions import contributions, gain_of
from vlmscope.engine.runtime.decoding import Present, apply_operations
from vlmscope.engine.runtime.indexing import on_device, subset
from vlmscope.engine.runtime.job import Operation, SiteVisit, State, Visit
from vlmscope.engine.runtime.pixels import by_token, with_tokens
from vlmscope.engine.runtime.resume import joined
from vlmscope.ops.steps import beside

Hidden = Float[Tensor, "... d"]
_QKV = {"q": "query", "k": "key", "v": "value"}


def visit_site(model: Any, tracer: Any, visit: SiteVisit, state: State) -> None:
    module = model.get(visit["path"]) if visit["path"] else model
    if visit["tap"] == "input":
        edited = _visit_stream(visit, module.input, state)
        if edited is not None:
            module.input = edited
    elif visit["tap"] == "output":
        output = module.output
        hidden = output[0] if isinstance(output, tuple) else output
        if (edited := _visit_stream(visit, hidden, state)) is not None:
            edited = hidden.copy_(edited) if visit["in_place"] else edited
            module.output = output = (edited, *output[1:]) if isinstance(output, tuple) else edited
        if visit["keeps_output"]:
            state["plan"]["trunk"]["outputs"][visit["site"]] = output
    elif visit["tap"] == "pixels":
        assert visit["patches"] is not None
        pixels, size = module.input, module._module.kernel_size[-2:]
        edited = visit_hidden(visit, by_token(pixels, size, visit["patches"], visit["length"], state), state)
        if edited is not None:
            module.input = with_tokens(pixels, size, visit["patches"], edited, state)
    elif visit["tap"] == "mid":
        # The block holds on to the norm's input as its residual, so only an edit in place reaches both.
        hidden = module.input
        if (edited := visit_hidden(visit, hidden, state)) is not None:
            hidden.copy_(edited)
    elif visit["tap"] in _QKV:
        _visit_qkv(module, visit, state)
    elif visit["tap"] == "result":
        _visit_result(model, module, visit, state)
    elif visit["tap"] == "classes":
        visit_hidden(visit, _class_logits(module.output, visit["zero_shot"], state), state)
    elif visit["tap"] == "logits":
        logits, end = module.output.logits, visit["length"] + state["step"]
        present = np.arange(end - logits.shape[1], end) if visit["columns"] is None else visit["columns"]
        apply_operations(visit["operations"], logits, present, visit["length"], state["step"], state)
    elif visit["tap"] == "probabilities":
        edited = visit_llm_pattern(visit, visit["operations"], module.output, state)
        if edited is not None:
            module.output = edited
    else:
        _visit_attention(_last_call(module, "attention_interface"), tracer, visit, state)


def open_sources(model: Any, visits: list[Visit]) -> None:
    """nnsight can look inside a module's forward only if it is asked before that forward starts."""
    for visit in visits:
        if visit["kind"] == "site" and visit["tap"] in ("attention", "eager_attention", *_QKV):
            _last_call(model.get(visit["path"]), "attention_interface")


def visit_hidden(visit: SiteVisit, hidden: Hidden, state: State) -> Hidden | None:
    if not visit["operations"]:
        return None
    view = hidden.reshape(visit["rows"], -1, hidden.shape[-1])
    if visit["heads"]:
        view = rearrange(view, "row token (head d) -> row token head d", head=visit["heads"])
    present, step = _present(visit, view.shape[1], state)
    edited = apply_operations(visit["operations"], view, present, visit["length"], step, state)
    if edited is None:
        return None
    # The memory layout decides the order of later sums, so a dose of 0 is exact only if it stays the same.
    edited = edited.reshape(hidden.shape)
    return edited if hidden.is_contiguous() else torch.empty_like(hidden).copy_(edited)


def visit_llm_pattern(visit: SiteVisit, operations: list[Operation], pattern: Pattern, state: State) -> Pattern | None:
    present, step = _present(visit, pattern.shape[2], state)
    # A sliding window's cache has dropped the oldest keys, which get no attention.
    if dropped := max(visit["length"] + step - pattern.shape[3], 0):
        pattern = torch.nn.functional.pad(pattern, (dropped, 0))
    edited = apply_operations(operations, pattern, present, visit["length"], step, state)
    return None if edited is None else edited[..., dropped:]


def _visit_qkv(module: Any, visit: SiteVisit, state: State) -> None:
    """A KV cache keeps the keys and values unedited, so at each step they are all edited again."""
    variables = [name for name in module.source.names if re.fullmatch(rf"{_QKV[visit['tap']]}_states_\d+", name)]
    # A tower that packs its images calls the kernel for each, on parts of these variables.
    if any(name.startswith("torch_split") for name in module.source.names):
        variable = getattr(module.source, variables[-1])
        if (edited := _visit_by_head(visit, variable.output, state)) is not None:
            variable.output = edited
        return
    call, place = _last_call(module, "attention_interface"), 1 + list(_QKV).index(visit["tap"])
    args, kwargs = call.inputs
    if (edited := _visit_by_head(visit, args[place], state)) is not None:
        call.inputs = (*args[:place], edited, *args[place + 1 :]), kwargs


def _visit_by_head(visit: SiteVisit, states: Float[Tensor, "row head token d"], state: State) -> Tensor | None:
    hidden = rearrange(states, "row head token d -> row token (head d)")
    # A sliding window's cache has dropped the oldest tokens.
    is_cached = visit["in_llm"] and visit["tap"] != "q"
    if dropped := max(visit["length"] + state["step"] - hidden.shape[1], 0) if is_cached else 0:
        hidden = torch.nn.functional.pad(hidden, (0, 0, dropped, 0))
    if (edited := visit_hidden(visit, hidden, state)) is None:
        return None
    by_head = rearrange(edited[:, dropped:], "row token (head d) -> row head token d", head=states.shape[1])
    return torch.empty_like(states).copy_(by_head)


def _visit_result(model: Any, projection: Any, visit: SiteVisit, state: State) -> None:
    """The contributions are as large as all heads' outputs together, so they exist only for the selected tokens."""
    heads, whole = projection.input, projection.output
    heads, output = (tensor.reshape(visit["rows"], -1, tensor.shape[-1]) for tensor in (heads, whole))
    present, step = _present(visit, output.shape[1], state)
    wanted = np.concatenate([present[-1:], *(one["pieces"]["columns"].ravel() for one in visit["operations"])])
    kept = present if step else np.intersect1d(present, wanted)
    index = on_device(kept - present[0], output.device, state)
    gain = gain_of(model._module, visit["gain"], output.index_select(1, index))
    parts = contributions(heads.index_select(1, index), projection._module.weight, visit["heads"] or 1)
    parts = parts * gain.unsqueeze(-2)
    edited = apply_operations(visit["operations"], parts.contiguous(), kept, visit["length"], step, state)
    if edited is not None:
        change = reduce(edited - parts, "row token head d -> row token d", "sum") / gain.where(gain != 0, torch.inf)
        projection.output = output.index_add(1, index, change.to(output)).reshape(whole.shape)


def _class_logits(output: Any, zero_shot: dict[str, Tensor], state: State) -> Float[Tensor, "row label"]:
    if not zero_shot:
        return output.logits
    pooled = output.pooler_output.float()
    head = {name: beside(tensor, pooled, state["on_device"]) for name, tensor in zero_shot.items()}
    embedded = pooled @ head["projection"].T if "projection" in head else pooled
    return torch.nn.functional.normalize(embedded, dim=-1) @ head["texts"].T + head["bias"]


def _visit_stream(visit: SiteVisit, hidden: Hidden, state: State) -> Hidden | None:
    """Returns what replaces the activation, if anything does."""
    current = joined(visit, hidden, state) if visit["joining"] else hidden
    edited = visit_hidden(visit, current, state)
    current = current if edited is None else edited
    if visit["keeps"]:
        state["plan"]["trunk"]["checkpoints"][visit["site"]] = current.clone()
    return None if current is hidden else current


def _present(visit: SiteVisit, tokens: int, state: State) -> tuple[Present, int]:
    """The columns that an activation of so many tokens holds, and the step, once it is seen to fit the token table."""
    step = state["step"] if visit["in_llm"] else 0
    end = visit["length"] + step
    if tokens not in (end, end - state["plan"]["start"]) and not (step and tokens == 1):
        raise ValueError(f"{visit['site']} has {tokens} tokens where the token table has {end}.")
    return np.arange(end - tokens, end), step


def _last_call(caller: Any, function: str) -> Any:
    """Earlier entries of that name are assignments, or flash attention's branch."""
    source = caller.source
    return getattr(source, [name for name in source.names if name.startswith(function)][-1])


def _visit_attention(call: Any, tracer: Any, visit: SiteVisit, state: State) -> None:
    """A tower that packs its images calls the kernel once for each image or window."""
    done = _visit_kernel(call, visit, 0, state)
    if not visit["in_llm"] and done < visit["length"]:
        for _ in tracer.iter[1:]:
            done = _visit_kernel(call, visit, done, state)
            if done >= visit["length"]:
                break


def _visit_kernel(call: Any, visit: SiteVisit, start: int, state: State) -> int:
    """Returns how many of the batch's tokens have been queries by the end of this call."""
    if visit["tap"] == "eager_attention":
        # Eager attention ends in the product of the probabilities and the values, which are plain tensors.
        mix = _last_call(call, "torch_matmul")
        (pattern, attended), kwargs = mix.inputs
    else:
        args, kwargs = call.inputs
        output, weights = call.output
        pattern, attended = probabilities(visit["eager"], args, kwargs, output, state["checks"]), args[3]
    state["attended"] = attended, pattern.shape[1]
    edited = None
    if visit["on_scores"]:
        scores = scores_of(args, kwargs, pattern, state["checks"])
        if (changed := _visit_matrices(visit, visit["on_scores"], scores, start, state)) is not None:
            is_changed = (changed != scores).any(-1, keepdim=True)
            edited = where_changed(is_changed, normalised(changed, args, kwargs).to(pattern), pattern)
    later = _visit_matrices(visit, visit["operations"], pattern if edited is None else edited, start, state)
    edited = edited if later is None else later
    if edited is not None and visit["tap"] == "eager_attention":
        mix.inputs = (edited, attended), kwargs
    elif edited is not None:
        call.output = remixed(output, pattern, edited, attended), weights
    return start + len(pattern) * pattern.shape[2]


def _visit_matrices(
    visit: SiteVisit, operations: list[Operation], matrices: Pattern, start: int, state: State
) -> Pattern | None:
    if visit["in_llm"]:
        return visit_llm_pattern(visit, operations, matrices, state)
    side = matrices.shape[2]
    operations = [_within_call(operation, visit, matrices, start) for operation in operations]
    operations = [operation for operation in operations if len(operation["pieces"]["row"])]
    return apply_operations(operations, matrices, np.arange(side), side, 0, state)


def _within_call(operation: Operation, visit: SiteVisit, pattern: Pattern, start: int) -> Operation:
    """Readdress the pieces that fall in this call, from slots of the whole batch to a row and its columns."""
    side = pattern.shape[2]
    rows = (operation["pieces"]["columns"][:, 0] - start) // side
    inside = (rows >= 0) & (rows < len(pattern))
    pieces = subset(operation["pieces"], inside)
    pieces["row"] = rows[inside]
    assert pieces["keys"] is not None
    origin = start + pieces["row"][:, None] * side
    columns, keys = (np.where(slots >= 0, slots - origin, -1) for slots in (pieces["columns"], pieces["keys"]))
    if len(keys) and (max(columns.max(), keys.max()) >= side or keys[:, 0].min() < 0 or pattern.shape[3] != side):
        raise ValueError(f"{visit['site']} attends within windows that the token table does not have.")
    return {**operation, "pieces": {**pieces, "columns": columns, "keys": keys}}
