"""Run a plan on nnsight. This is the only module that opens a trace.

The plan lists the sites in the order in which the model reaches them, so a pass walks that list once, and in
generation once more for each new token. At each site it cuts out every sample's selected tokens, applies the op, and
writes the result back or files it. Everything here is a plain function of plain data, so that a server can run it.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Float, Int
from nnsight import NNsight
from nnsight.intervention.interleaver import EarlyStopException, OutOfOrderError
from torch import Tensor

from vlmscope.ops.steps import apply_steps

Plan = dict[str, Any]
Activation = Float[Tensor, "row *head token feature"]


def traceable(model: Any) -> Any:
    return NNsight(model)


def run_job(model: Any, job: list[Plan]) -> Iterator[Plan]:
    """For each pass that is not a donor's: `values[key][sample, tile]`, and in generation each sample's new `ids`."""
    kept: Plan = {"values": {}, "tower": None}
    for plan in job:
        ids = plan["inputs"].get("input_ids")
        state = {"kept": kept, "values": {}, "pending": {}, "step": 0, "prompt": 0 if ids is None else ids.shape[1]}
        with torch.no_grad():
            (_generate if plan["generate"] else _forward)(model, plan, state)
        if plan["keep"]:
            kept["values"].update(state["values"])
        else:
            yield {"values": state["values"], "ids": state.get("new")}


def _forward(model: Any, plan: Plan, state: Plan) -> None:
    _instrument(model, plan)
    stop = EarlyStopException()
    with model.trace(**plan["inputs"]):
        _share_tower(model, plan, state)
        for visit in plan["visits"]:
            _visit(model, visit, plan, state)
        raise stop
    # This is `tracer.stop()`, less the traceback, whose frames would hold every activation until the next collection.
    stop.__traceback__ = stop.__context__ = stop.__intervention_tb__ = None


def _generate(model: Any, plan: Plan, state: Plan) -> None:
    _instrument(model, plan)
    settings = plan["generate"]
    with torch.random.fork_rng():
        torch.manual_seed(settings["seed"])
        with model.trace(fn="generate") as tracer:
            with tracer.invoke(**plan["inputs"], **settings["kwargs"]):
                _follow_generation(model, tracer, plan, state)
            with tracer.invoke():
                state["ids"] = tracer.result

    new = state["new"] = [_until_finished(ids, settings) for ids in state["ids"][:, state["prompt"] :].cpu()]
    for action, piece, chunks in state["pending"].values():
        # A sample that finishes early is fed its end token and padding while the others go on.
        end = state["prompt"] + len(new[piece["sample"]]) - 1
        _file(action, piece, _joined([tokens for limit, tokens in chunks if limit <= end]), state)


def _joined(chunks: list[Float[Tensor, "..."]]) -> Float[Tensor, "..."]:
    """Rows of attention grow as generation goes on. A sample with none of the tokens reads as NaN."""
    width = chunks[-1].shape[-1]
    tokens = torch.cat([torch.nn.functional.pad(chunk, (0, width - chunk.shape[-1])) for chunk in chunks], dim=-2)
    return tokens if tokens.shape[-2] else tokens.new_full((*tokens.shape[:-2], 1, max(width, 1)), torch.nan)


def _follow_generation(model: Any, tracer: Any, plan: Plan, state: Plan) -> None:
    _share_tower(model, plan, state)
    for visit in plan["visits"]:
        if visit["count"] is not None:
            _visit(model, visit, plan, state)
    for step in tracer.iter[:]:
        try:
            model.get(plan["generate"]["llm"]).inputs  # noqa: B018 - waits for this step's forward pass
        except OutOfOrderError:
            return  # That is how nnsight says that generation has ended.
        state["step"] = step
        for visit in plan["visits"]:
            if visit["count"] is None:
                _visit(model, visit, plan, state)


def _until_finished(ids: Int[Tensor, " token"], settings: Plan) -> Int[Tensor, " kept"]:
    """Through the end token; or, after another stopping rule, up to the padding."""
    ends = torch.isin(ids, torch.tensor(settings["ends"], dtype=ids.dtype)).nonzero()
    real = (ids != settings["pad"]).nonzero()
    return ids[: int(ends[0]) + 1 if len(ends) else int(real[-1]) + 1 if len(real) else 1]


def _instrument(model: Any, plan: Plan) -> None:
    """nnsight can look inside a module's forward only if it is asked before that forward starts."""
    for visit in plan["visits"]:
        if visit["port"] == "pattern":
            _attention_call(model.get(visit["path"]))


def _share_tower(model: Any, plan: Plan, state: Plan) -> None:
    if plan["tower"]:
        # Models write into the tower's output object, so each pass gets its own.
        tower = model.get(plan["tower"]["path"])
        if plan["tower"]["use"] == "keep":
            state["kept"]["tower"] = copy.copy(tower.output)
        else:
            tower.skip(copy.copy(state["kept"]["tower"]))


def _visit(model: Any, visit: Plan, plan: Plan, state: Plan) -> None:
    module = model.get(visit["path"]) if visit["path"] else model
    if visit["port"] == "logits":
        _act(visit, module.output.logits, state, plan["inputs"].get("logits_to_keep"))
    elif visit["port"] == "pattern":
        _visit_pattern(_attention_call(module), visit, state)
    elif visit["port"] == "output":
        output = module.output
        edited = _visit_hidden(visit, output[0] if isinstance(output, tuple) else output, state)
        if edited is not None:
            module.output = (edited, *output[1:]) if isinstance(output, tuple) else edited
    else:
        edited = _visit_hidden(visit, module.input, state)
        if edited is not None:
            module.input = edited


def _visit_hidden(visit: Plan, hidden: Float[Tensor, "... d"], state: Plan) -> Float[Tensor, "... d"] | None:
    view = hidden if visit["count"] is None else rearrange(hidden, "... d -> 1 (...) d")
    if not visit["heads"]:
        edited = _act(visit, view, state)
    else:
        edited = _act(visit, rearrange(view, "row t (head d) -> row head t d", head=visit["heads"]), state)
        edited = None if edited is None else rearrange(edited, "row head t d -> row t (head d)")
    return None if edited is None else edited.reshape(hidden.shape)


def _attention_call(attention: Any) -> Any:
    """The call to `attention_interface`. Earlier entries of that name are assignments to it."""
    return [call for call in attention.source if call.name.startswith("attention_interface")][-1]


def _visit_pattern(call: Any, visit: Plan, state: Plan) -> None:
    """Get the probabilities from the model's own eager attention, on the side, so that no setting has to change."""
    (module, query, key, value, *rest), kwargs = call.inputs
    kwargs = dict(kwargs)
    mask = rest[0] if rest else kwargs.pop("attention_mask", None)
    causal = kwargs.get("is_causal") if kwargs.get("is_causal") is not None else getattr(module, "is_causal", True)
    if mask is None and causal and query.shape[2] > 1 and module.config._attn_implementation == "sdpa":
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()[None, None]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, torch.finfo(query.dtype).min).to(query.dtype)
    _, pattern = visit["eager"](module, query, key, value, mask, *rest[1:], **kwargs)

    flat = pattern if visit["count"] is None else rearrange(pattern, "row head q k -> 1 head (row q) k")
    edited = _act(visit, flat, state)
    if edited is not None:
        if visit["count"] is not None:
            edited = rearrange(edited, "1 head (row q) k -> row head q k", row=len(pattern))
        # Adding the difference keeps untouched rows, and a dose of 0, exactly as the model's own kernel made them.
        value = repeat(value, "row group k d -> row (group n) k d", n=pattern.shape[1] // value.shape[1])
        output, weights = call.output
        call.output = output + einsum(edited - pattern, value, "row head q k, row head k d -> row q head d"), weights


def _act(
    visit: Plan, tensor: Activation, state: Plan, present: Int[Tensor, " token"] | None = None
) -> Activation | None:
    """Apply a site's actions. Returns the edited copy, if there was an edit. `present` is the columns that it holds."""
    prompt, end = _extent(visit, tensor, state)
    present = torch.arange(end - tensor.shape[-2], end) if present is None else present.cpu()
    edited = False
    for action in visit["actions"]:
        for piece in action["pieces"]:
            for columns, limit in _chunks(piece["columns"], present, prompt, end, action["key"] is not None):
                tokens = torch.searchsorted(present, columns)
                keys = None if piece["keys"] is None else piece["keys"][piece["keys"] < limit] % tensor.shape[-1]
                index = _index(piece["row"], action["heads"] or range(visit["heads"] or 0), tokens, keys)
                if action["key"] is not None and piece["columns"][-1] < prompt:
                    _file(action, piece, tensor[index], state)
                elif action["key"] is not None:
                    waiting = state["pending"].setdefault((action["key"], piece["sample"]), (action, piece, []))
                    waiting[2].append((limit, tensor[index]))
                elif len(tokens) and (keys is None or len(keys)):
                    tensor, edited = tensor if edited else tensor.clone(), True
                    tensor[index] = _edit(action, piece, tensor[index], state)
    return tensor if edited else None


def _extent(visit: Plan, tensor: Activation, state: Plan) -> tuple[int, int]:
    """Where the input ends and where this step ends, once the tensor is seen to fit the token table."""
    prompt = state["prompt"] if visit["count"] is None else visit["count"]
    end = prompt + (state["step"] if visit["count"] is None else 0)
    fits = visit["port"] == "logits" or tensor.shape[-2] == end or (end > prompt and tensor.shape[-2] == 1)
    if not fits or (visit["port"] == "pattern" and visit["count"] is None and tensor.shape[-1] < end):
        raise ValueError(f"{visit['site']} has shape {list(tensor.shape)} where the token table has {end} tokens.")
    return prompt, end


def _chunks(
    columns: Int[Tensor, " token"], present: Int[Tensor, " held"], prompt: int, end: int, only_new: bool
) -> list[tuple[Int[Tensor, " some"], int]]:
    """The input's tokens together and each generated one alone, with the column that their keys end at.

    A cached run can see no more than that at once, so an uncached one, which recomputes every token, does the same.
    """
    here = columns[torch.isin(columns, present)]
    later = [(column[None], int(column) + 1) for column in here[here >= prompt]]
    if only_new and end > prompt:
        return [chunk for chunk in later if chunk[1] == end]
    return [(here[here < prompt], prompt), *later]


def _index(row: int, heads: Any, tokens: Int[Tensor, " token"], keys: Int[Tensor, " key"] | None) -> tuple[Any, ...]:
    if not heads:
        return row, tokens
    by_head = torch.tensor(list(heads))[:, None]
    return (row, by_head, tokens) if keys is None else (row, by_head[..., None], tokens[:, None], keys)


def _edit(action: Plan, piece: Plan, tokens: Float[Tensor, "..."], state: Plan) -> Float[Tensor, "..."]:
    value = _apply(action, piece, tokens, state)["value"]
    if value.shape != tokens.shape:
        raise ValueError(f"{action['label']} must keep the shape {list(tokens.shape)}, and gave {list(value.shape)}.")
    value = value.to(tokens)
    if not value.isfinite().all():
        raise ValueError(f"{action['label']} gave NaN or infinity in {tokens.dtype}.")
    return value


def _file(action: Plan, piece: Plan, tokens: Float[Tensor, "..."], state: Plan) -> None:
    result = _apply(action, piece, tokens, state)
    single = action["single"] and "token" in result["axes"]
    for name in ("value", "index"):
        if result[name] is not None:
            array = result[name].squeeze(result["axes"].index("token")) if single else result[name]
            result[name] = array.detach().to("cpu", copy=True)
    result["axes"] = [axis for axis in result["axes"] if axis != "token" or not single]
    per_token = "token" in result["axes"] and result["value"].shape[result["axes"].index("token")] == tokens.shape[-2]
    result["position"] = piece["positions"][: tokens.shape[-2]] if per_token else None
    state["values"].setdefault(action["key"], {})[piece["sample"], piece["tile"]] = result


def _apply(action: Plan, piece: Plan, tokens: Float[Tensor, "..."], state: Plan) -> Plan:
    try:
        known = {
            ref["key"]: _recall(ref["key"], piece, state) for step in action["steps"] for ref in step["refs"].values()
        }
        return apply_steps(action["steps"], tokens, action["axes"], known)
    except Exception as error:
        error.add_note(f"{action['label']} was given {dict(zip(action['axes'], tokens.shape, strict=True))}.")
        raise


def _recall(key: str, piece: Plan, state: Plan) -> Float[Tensor, "..."]:
    """The same sample's value of an earlier read; between two vision patterns, the same tile's."""
    found = state["values"].get(key) or state["kept"]["values"].get(key) or {}
    tiles = {tile: result for (sample, tile), result in found.items() if sample == piece["sample"]}
    if not tiles:
        raise ValueError(f"The read {key} has no value yet. A Ref cannot use a read of generated tokens.")
    if len(tiles) > 1 and (piece["keys"] is None or piece["tile"] not in tiles):
        raise ValueError(f"The read {key} has one value per tile, so a Ref to it is ambiguous. Select one tile.")
    return (tiles[piece["tile"]] if len(tiles) > 1 else next(iter(tiles.values())))["value"].clone()
