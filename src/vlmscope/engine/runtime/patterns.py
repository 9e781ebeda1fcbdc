"""Visit the scores and the pattern of one attention module, computing no more of them than its operations need."""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.engine.runtime.attention import (
    Mixed,
    Pattern,
    attentions_of,
    narrowed,
    normalised,
    pattern_of,
    remixed,
    require_a_key,
    scores_of,
    where_changed,
)
from vlmscope.engine.runtime.chunks import read_in_chunks
from vlmscope.engine.runtime.indexing import Taken, on_device, subset, take, take_keys
from vlmscope.engine.runtime.job import Attention, Deferred, Operation, Pieces, SiteVisit, State
from vlmscope.engine.runtime.operations import (
    Present,
    apply_operations,
    keep_chunk,
    needed_columns,
    of_prompt,
    present_columns,
    waits,
)
from vlmscope.ops.steps import steps_apart

_MOST_DEFERRED = 64
"""So many steps' attention is computed at once."""


def last_call(caller: Any, prefix: str, visit: SiteVisit, back: int = 1) -> Any:
    """Find a call or a variable in a function's source by its name. Earlier ones of that name are in other branches."""
    names = [name for name in caller.source.names if re.fullmatch(rf"{prefix}_\d+", name)]
    if len(names) < back:
        raise ValueError(
            f"{visit['site']} is found by the name {prefix!r} in the source of the model's attention, and this one has "
            "no such name. With attn_implementation='sdpa' and no patch of its forward, most sites need none."
        )
    return getattr(caller.source, names[-back])


def kernel_call(module: Any, visit: SiteVisit, state: State) -> Any:
    """Find the kernel's call in a module's source. Some towers have one for flash attention, and a later one."""
    key = (id(module), "kernel")
    if key not in state["modules"]:
        has_branch = visit["is_flash"] and any(name.startswith("is_flash_attention") for name in module.source.names)
        state["modules"][key] = last_call(module, "attention_interface", visit, 1 + has_branch)
    return state["modules"][key]


def read_deferred(state: State) -> None:
    for deferred in state["deferred"].values():
        _read_steps(deferred, state)
    state["deferred"].clear()


def visit_attention(call: Any, tracer: Any, visit: SiteVisit, state: State) -> None:
    """Visit each call of the kernel. A tower that packs its images may make one for each image or window."""
    visit_call = _visit_eager if visit["tap"] == "eager_attention" else visit_kernel
    done = visit_call(call, visit, 0, state)
    if not visit["in_llm"] and done < visit["length"]:
        for _ in tracer.iter[1:]:
            done = visit_call(call, visit, done, state)
            if done >= visit["length"]:
                break


def visit_whole_pattern(visit: SiteVisit, pattern: Pattern, start: int, state: State) -> Pattern | None:
    """Visit a pattern that the model itself has computed, and return what replaces it, if anything does."""
    visit, present, step = _localised(visit, pattern.shape, start, state)
    return _apply(visit, visit["operations"], pattern, present, step, state)


def _visit_eager(call: Any, visit: SiteVisit, start: int, state: State) -> int:
    """Visit the pattern where eager attention multiplies it by the values, which are plain tensors there."""
    mix = last_call(call, "torch_matmul", visit)
    (pattern, attended), kwargs = mix.inputs
    state["attended"] = _all_values(attended, visit, state), pattern.shape[1]
    edited = visit_whole_pattern(visit, pattern, start, state)
    if edited is not None:
        mix.inputs = (edited, attended), kwargs
    return start + len(pattern) * pattern.shape[2]


def visit_kernel(call: Any, visit: SiteVisit, start: int, state: State) -> int:
    """Visit one call of the kernel, and return how many of the batch's tokens have been queries by its end."""
    args, kwargs = call.inputs
    returned = call.output
    outputs = []
    if state["step"] and _defer(args, kwargs, returned, visit, state):
        return start
    windows = attentions_of(args, kwargs, returned)
    for attention in windows:
        outputs.append(_visit_window(attention, visit, start, state))
        start += len(attention["query"]) * attention["query"].shape[2]
    if any(output is not window["output"] for output, window in zip(outputs, windows, strict=True)):
        call.output = torch.cat(outputs, 1), returned[1]
    return start


def _defer(args: Any, kwargs: dict[str, Any], returned: Any, visit: SiteVisit, state: State) -> bool:
    """Put off a step's pattern, if it is only read and the keys of later steps will include this one's."""
    query, key = args[1:3]
    has_all_keys = visit["in_llm"] and query.shape[2] == 1 and key.shape[2] == visit["length"] + state["step"]
    can_wait = has_all_keys and not visit["on_scores"] and all(map(waits, visit["operations"]))
    # Another stream's pass goes through the same module, so this goes by the visit.
    deferred = state["deferred"].get(id(visit))
    if deferred and not (can_wait and len(deferred["queries"]) < _MOST_DEFERRED):
        _read_steps(state["deferred"].pop(id(visit)), state)
        deferred = None
    if not can_wait:
        return False
    if deferred is None:
        deferred = {"visit": visit, "queries": [], "returned": [], "call": (args, kwargs, returned)}
        state["deferred"][id(visit)] = deferred
    deferred["queries"].append(query)
    deferred["returned"].append(returned)
    deferred["call"] = args, kwargs, returned
    return True


def _read_steps(deferred: Deferred, state: State) -> None:
    """Compute the patterns of the steps that were put off.

    The last step's keys and mask serve the earlier steps too, with the keys that came after them hidden.
    """
    (attention,) = attentions_of(*deferred["call"])
    steps = len(deferred["queries"])
    keys = attention["key"].shape[2]
    attention["query"] = torch.cat(deferred["queries"], 2)
    attention["output"] = torch.cat([output for output, _ in deferred["returned"]], 1)
    if attention["weights"] is not None:
        rows = [torch.nn.functional.pad(row, (0, keys - row.shape[3])) for _, row in deferred["returned"]]
        attention["weights"] = torch.cat(rows, 2)
    attention["places"] = np.arange(keys - steps, keys)
    attention["is_causal"] = True
    pattern = pattern_of(attention, None, state)
    for operation in deferred["visit"]["operations"]:
        pieces = operation["pieces"]
        assert pieces["keys"] is not None
        everyone = np.arange(len(pieces["row"]))
        located: Pieces = {**pieces, "row": pieces["decoding_row"]}
        located["columns"] = np.tile(np.arange(steps), (len(everyone), 1))
        located["keys"] = np.where(pieces["keys"] < keys, pieces["keys"], -1)
        keep_chunk(operation, take(pattern, subset(located, everyone), state), state)


def _visit_window(attention: Attention, visit: SiteVisit, start: int, state: State) -> Mixed:
    """Visit the attention of one call or window, and return the kernel's output with any edit."""
    rows, heads, queries = attention["query"].shape[:3]
    keys = attention["key"].shape[2]
    output = attention["output"]
    visit, present, step = _localised(visit, (rows, heads, queries, keys), start, state)
    operations = [*visit["on_scores"], *visit["operations"]]
    if not operations:
        return output
    used = np.arange(rows)
    if not visit["in_llm"]:
        used = np.unique(np.concatenate([one["pieces"]["row"] for one in operations]))
        visit = _with_pieces(visit, partial(_among_rows, used))
        attention = narrowed(attention, used, None, None, state)
    state["attended"] = _all_values(attention["value"], visit, state), heads
    parts = [needed_columns(operations, present, step)]
    probabilities = len(used) * heads * len(parts[0]) * keys
    count = math.ceil(probabilities / state["plan"]["chunk"])

    if count > 1 and not step and all(map(_is_plain_read, operations)):
        for is_scores, listed in [(True, visit["on_scores"]), (False, visit["operations"])]:
            for operation in listed:
                pieces = of_prompt(operation["pieces"], present, visit["length"])
                read_in_chunks(operation, pieces, keys, partial(_take_piece, attention, is_scores, state), state)
        return output
    if count > 1 and not step and all(map(_edits_each_query, operations)):
        parts = np.array_split(parts[0], min(count, len(parts[0])))
    for part in parts:
        own_visit = _with_pieces(visit, partial(_among_columns, part)) if len(parts) > 1 else visit
        some = narrowed(attention, None, None, part - present[0], state)
        mixed = _visit_queries(some, own_visit, part, step, state)
        if mixed is not None:
            slots = on_device((used[:, None] * queries + part - present[0]).ravel(), output.device, state)
            output = output.flatten(0, 1).index_copy(0, slots, mixed.flatten(0, 1)).view_as(output)
    return output


def _visit_queries(attention: Attention, visit: SiteVisit, present: Present, step: int, state: State) -> Mixed | None:
    """Visit the scores and the pattern of some queries, and return their new output if either was edited."""
    scores = scores_of(attention) if visit["on_scores"] else None
    pattern = pattern_of(attention, scores, state)
    edited = pattern
    changed = None if scores is None else _apply(visit, visit["on_scores"], scores, present, step, state)
    if scores is not None and changed is not None:
        is_changed = (changed != scores).any(-1, keepdim=True)
        require_a_key(changed, attention, state)
        edited = where_changed(is_changed, normalised(changed, attention, state), pattern)
    later = _apply(visit, visit["operations"], edited, present, step, state)
    if later is not None:
        edited = later
    return None if edited is pattern else remixed(attention, pattern, edited)


def _apply(
    visit: SiteVisit, operations: list[Operation], matrices: Pattern, present: Present, step: int, state: State
) -> Pattern | None:
    # A sliding window's cache has dropped the oldest keys, which get no attention.
    dropped = max(visit["length"] + step - matrices.shape[3], 0)
    if dropped:
        matrices = torch.nn.functional.pad(matrices, (dropped, 0))
    edited = apply_operations(operations, matrices, present, visit["length"], step, state)
    return None if edited is None else edited[..., dropped:]


def _all_values(
    values: Float[Tensor, "row group key d"], visit: SiteVisit, state: State
) -> Float[Tensor, "row group all d"]:
    """Put zeros in the place of those that a sliding window's cache has dropped."""
    dropped = visit["length"] + state["step"] - values.shape[2] if visit["in_llm"] else 0
    return torch.nn.functional.pad(values, (0, 0, dropped, 0)) if dropped > 0 else values


def _take_piece(attention: Attention, is_scores: bool, state: State, piece: Any) -> Taken:
    some = narrowed(attention, piece["row"], piece["heads"][0], piece["columns"][0], state)
    scores = scores_of(some) if is_scores else None
    pattern = pattern_of(some, scores, state)
    return take_keys(pattern if scores is None else scores, piece["keys"], state)


def _is_plain_read(operation: Operation) -> bool:
    is_tracked = operation["is_gradient"] or operation["backward"] is not None
    return not operation["is_edit"] and operation["pieces"]["generated"] is None and not is_tracked


def _edits_each_query(operation: Operation) -> bool:
    steps = operation["steps"]
    return operation["is_edit"] and steps_apart(steps, operation["axes"], "token") == len(steps)


def _localised(visit: SiteVisit, shape: Any, start: int, state: State) -> tuple[SiteVisit, Present, int]:
    """Return the visit as it applies to one call's matrices, the columns of their queries, and the step."""
    if visit["in_llm"]:
        return visit, *present_columns(visit, shape[2], state)
    within = _with_pieces(visit, partial(_within_call, visit["site"], shape, start))
    return {**within, "length": shape[2]}, np.arange(shape[2]), 0


def _with_pieces(visit: SiteVisit, change: Any) -> SiteVisit:
    """Change the pieces of each of a visit's operations, and drop any that is left with none."""
    lists: Any = {}
    for name, operations in [("on_scores", visit["on_scores"]), ("operations", visit["operations"])]:
        changed = ({**operation, "pieces": change(operation["pieces"])} for operation in operations)
        lists[name] = [operation for operation in changed if len(operation["pieces"]["row"])]
    return visit | lists


def _among_rows(rows: np.ndarray, pieces: Pieces) -> Pieces:
    return {**pieces, "row": np.searchsorted(rows, pieces["row"])}


def _among_columns(columns: Present, pieces: Pieces) -> Pieces:
    is_kept = np.isin(pieces["columns"], columns)
    kept = np.take_along_axis(np.where(is_kept, pieces["columns"], -1), np.argsort(~is_kept, 1, kind="stable"), 1)
    return subset({**pieces, "columns": kept}, np.flatnonzero(is_kept.any(1)))


def _within_call(site: str, shape: Any, start: int, pieces: Pieces) -> Pieces:
    """Readdress the pieces that fall in this call, from slots of the whole batch to a row and its columns."""
    side = shape[2]
    rows = (pieces["columns"][:, 0] - start) // side
    inside = (rows >= 0) & (rows < shape[0])
    pieces = subset(pieces, inside)
    assert pieces["keys"] is not None
    origin = start + rows[inside, None] * side
    columns, keys = (np.where(slots >= 0, slots - origin, -1) for slots in (pieces["columns"], pieces["keys"]))
    if len(keys) and (max(columns.max(), keys.max()) >= side or keys[:, 0].min() < 0 or shape[3] != side):
        raise ValueError(f"{site} attends within windows that the token table does not have.")
    return {**pieces, "row": rows[inside], "columns": columns, "keys": keys}
