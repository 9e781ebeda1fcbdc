"""Run a plan on nnsight, here or on a server.

The plan lists the sites in the order in which the model reaches them, so a pass walks that list once, and in
generation once more for each new token. At each site it takes the activation, has `act` apply the site's actions, and
puts any edit back. Everything here is a plain function of plain data, so that a server can run it.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from nnsight.intervention.interleaver import EarlyStopException, OutOfOrderError
from torch import Tensor

from vlmscope.engine.acting import Plan, act, file_generated, overflow_advice
from vlmscope.engine.attention import Pattern, probabilities, remixed
from vlmscope.engine.resuming import file_features, fitted, joined, model_inputs, recording, share


def run_job(model: Any, job: list[Plan], values: Plan, memo: Plan) -> Iterator[None]:
    """Fills `values[key][sample][tile]`, and yields after each entry. `memo` is what one job leaves for the next."""
    trunk: Plan = {}
    for plan in job:
        if "share" in plan:
            share(plan["share"], plan["fresh"], values, memo)
        elif "forget" in plan:
            for subject in plan["forget"]:
                del memo[subject]
        else:
            if any(visit.get("keep") for visit in plan["visits"]):
                trunk = {"forks": {}, "outputs": {}, "keys": {}}
            _run_pass(model, plan, values, trunk)
        yield


def serve(model: Any, job: list[Plan], keys: Any) -> Plan:
    """A whole job on a server, of whose values only `keys` go back."""
    values: Plan = {}
    for _ in run_job(model, job, values, {}):
        pass
    return {key: values[key] for key in keys}


def _run_pass(model: Any, plan: Plan, values: Plan, trunk: Plan) -> None:
    inputs = model_inputs(plan, values)
    prompt = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
    state = {"values": values, "trunk": trunk, "pending": {}, "step": 0, "prompt": prompt, "start": plan["start"]}
    with torch.no_grad():
        (_generate if plan["generate"] else _forward)(model, plan, inputs | plan["options"], state)


def _forward(model: Any, plan: Plan, inputs: Plan, state: Plan) -> None:
    stop = EarlyStopException()
    call = model._module.base_model.get_image_features if plan["call"] == "encode" else plan["call"]
    with model.trace(**inputs, fn=call) as tracer:
        _open_sources(model, plan["visits"])
        for visit in plan["visits"]:
            if visit["port"] == "features":
                file_features(visit, tracer.result, plan, state)
            else:
                _visit(model, tracer, visit, state)
        if plan["stops"]:
            raise stop
    # This is `tracer.stop()`, less the traceback, whose frames would hold every activation until the next collection.
    stop.__traceback__ = stop.__context__ = stop.__intervention_tb__ = None


def _generate(model: Any, plan: Plan, inputs: Plan, state: Plan) -> None:
    settings = plan["generate"]
    if settings["checked"]:
        check = partial(_require_finite_scores, settings["dtype"])
        inputs = inputs | {"logits_processor": [check, *inputs.get("logits_processor", ())]}
    with torch.random.fork_rng():
        torch.manual_seed(settings["seed"])
        with model.trace(fn="generate") as tracer:
            with tracer.invoke(**inputs):
                _follow_llm(model, tracer, plan, state)
            with tracer.invoke():
                _follow_image(model, tracer, plan, state)
            with tracer.invoke():
                state["ids"] = tracer.result

    ids, prompt = state["ids"].cpu(), inputs["input_ids"]
    # A generate that works from embeddings returns the new tokens alone.
    ids = ids[:, state["prompt"] :] if torch.equal(ids[:, : state["prompt"]], prompt) else ids
    state["new"] = [_until_finished(row, settings) for row in ids]
    for (key, sample), new in zip(product(settings["keys"], plan["samples"]), state["new"], strict=True):
        state["values"].setdefault(key, {})[sample] = new
    file_generated(state)


def _require_finite_scores(
    dtype: torch.dtype, ids: Int[Tensor, "row token"], scores: Float[Tensor, "row vocab"]
) -> Float[Tensor, "row vocab"]:
    """Greedy decoding would take NaN for the largest logit, and go on."""
    if not (scores < torch.inf).all():
        raise ValueError(f"Generation met NaN or infinity in the logits. {overflow_advice(dtype)}")
    return scores


def _follow_llm(model: Any, tracer: Any, plan: Plan, state: Plan) -> None:
    visits = [visit for visit in plan["visits"] if visit["space"] == "llm"]
    _open_sources(model, visits)
    for step in tracer.iter[:] if visits else ():
        state["step"] = step
        for number, visit in enumerate(visits):
            try:
                _visit(model, tracer, visit, state)
            except OutOfOrderError:
                # Generation is over when a step's first visit does not come.
                if step and not number:
                    return
                raise
        if not (visits := [visit for visit in visits if visit["port"] != "enter"]):
            return


def _follow_image(model: Any, tracer: Any, plan: Plan, state: Plan) -> None:
    """Most models encode the image once, but without the cache some do so at every step."""
    if visits := [visit for visit in plan["visits"] if visit["space"] != "llm"]:
        _open_sources(model, visits)
        for _ in _passes(model.get(plan["generate"]["vision"]), tracer):
            for visit in visits:
                _visit(model, tracer, visit, state)


def _passes(module: Any, tracer: Any) -> Iterator[int]:
    """Counts a module's calls as each begins, until generation ends."""
    for number in tracer.iter[:]:
        try:
            module.inputs  # noqa: B018 - waits for the call
        except OutOfOrderError:
            if number == 0:
                raise
            return
        yield number


def _until_finished(ids: Int[Tensor, " token"], settings: Plan) -> Int[Tensor, " kept"]:
    """Through the end token; or, after another stopping rule, up to the padding."""
    ends = torch.isin(ids, torch.tensor(settings["ends"], dtype=ids.dtype)).nonzero()
    real = (ids != settings["pad"]).nonzero()
    return ids[: int(ends[0]) + 1 if len(ends) else int(real[-1]) + 1 if len(real) else 1]


def _visit(model: Any, tracer: Any, visit: Plan, state: Plan) -> None:
    module = model.get(visit["path"]) if visit["path"] else model
    if visit["port"] == "skip":
        # Where no other route reads a block's output, anything of its shape will do until the fork.
        module.skip(state["trunk"]["outputs"][visit["site"]] if visit["replay"] else module.input)
    elif visit["port"] == "compact":
        # Patch embeddings come transposed, and every residual sum and norm would inherit that slow layout.
        module.input = module.input.contiguous()
    elif visit["port"] in ("enter", "record"):
        module.inputs = (fitted if visit["port"] == "enter" else recording)(visit, module.inputs, state)
    elif visit["port"] == "logits":
        logits, end = module.output.logits, state["prompt"] + state["step"]
        present = torch.arange(end - logits.shape[1], end) if visit["columns"] is None else visit["columns"]
        act(visit, logits, present, state["prompt"], end, state)
    elif visit["port"] in ("pattern", "mixing"):
        _visit_attention(_last_call(module, "attention_interface"), tracer, visit, state)
    elif visit["port"] == "probabilities":
        edited = act_on_prompts(visit, module.output, state)
        if edited is not None:
            module.output = edited
    elif visit["port"] == "output":
        output = module.output
        edited = _visit_stream(visit, output[0] if isinstance(output, tuple) else output, state)
        if edited is not None:
            module.output = output = (edited, *output[1:]) if isinstance(output, tuple) else edited
        if visit["replay"]:
            state["trunk"]["outputs"][visit["site"]] = output
    else:
        edited = _visit_stream(visit, module.input, state)
        if edited is not None:
            module.input = edited


def _visit_stream(visit: Plan, hidden: Float[Tensor, "... d"], state: Plan) -> Float[Tensor, "... d"] | None:
    """Returns what replaces the activation, if anything does."""
    if visit["keep"]:
        state["trunk"]["forks"][visit["site"]] = hidden.clone()
    if not visit["joining"]:
        return visit_hidden(visit, hidden, state)
    hidden = joined(visit, hidden, state)
    edited = visit_hidden(visit, hidden, state)
    return hidden if edited is None else edited


def visit_hidden(visit: Plan, hidden: Float[Tensor, "... d"], state: Plan) -> Float[Tensor, "... d"] | None:
    view = hidden.reshape(visit["rows"], -1, hidden.shape[-1])
    extent = _extent(visit, view.shape[1], state)
    if not visit["heads"]:
        edited = act(visit, view, *extent, state)
    else:
        edited = act(visit, rearrange(view, "row t (head d) -> row head t d", head=visit["heads"]), *extent, state)
        edited = None if edited is None else rearrange(edited, "row head t d -> row t (head d)")
    if edited is None:
        return None
    # The memory layout decides the order of later sums, so a dose of 0 is exact only if it stays the same.
    return (
        edited.reshape(hidden.shape) if hidden.is_contiguous() else hidden.clone().copy_(edited.reshape(hidden.shape))
    )


def _extent(visit: Plan, tokens: int, state: Plan) -> tuple[Int[Tensor, " token"], int, int]:
    """The columns present, and where the input and this step end, once the tensor is seen to fit the token table."""
    prompt = state["prompt"] if visit["count"] is None else visit["count"]
    end = prompt + (state["step"] if visit["count"] is None else 0)
    if tokens not in (end, end - state["start"]) and not (end > prompt and tokens == 1):
        raise ValueError(f"{visit['site']} has {tokens} tokens where the token table has {end}.")
    return torch.arange(end - tokens, end), prompt, end


def _open_sources(model: Any, visits: list[Plan]) -> None:
    """nnsight can look inside a module's forward only if it is asked before that forward starts."""
    for visit in visits:
        if visit["port"] in ("pattern", "mixing"):
            _last_call(model.get(visit["path"]), "attention_interface")


def _last_call(caller: Any, function: str) -> Any:
    """Earlier entries of that name are assignments, or flash attention's branch."""
    source = caller.source
    return getattr(source, [name for name in source.names if name.startswith(function)][-1])


def _visit_attention(call: Any, tracer: Any, visit: Plan, state: Plan) -> None:
    """A tower that packs its images calls the kernel once for each image or window."""
    done = _visit_kernel(call, visit, 0, state)
    if visit["count"] is not None and done < visit["count"]:
        for _ in tracer.iter[1:]:
            done = _visit_kernel(call, visit, done, state)
            if done >= visit["count"]:
                break


def _visit_kernel(call: Any, visit: Plan, start: int, state: Plan) -> int:
    """Returns how many of the batch's tokens have been queries by the end of this call."""
    if visit["port"] == "mixing":
        # Eager attention ends in the product of the probabilities and the values, which are plain tensors.
        mix = _last_call(call, "torch_matmul")
        (pattern, attended), kwargs = mix.inputs
    else:
        args, kwargs = call.inputs
        output, weights = call.output
        pattern, attended = probabilities(visit["eager"], args, kwargs, output), args[3]
    state["attended"] = attended, visit["heads"]
    edited = (
        act_on_prompts(visit, pattern, state)
        if visit["count"] is None
        else _act_on_images(visit, pattern, start, state)
    )
    if edited is not None and visit["port"] == "mixing":
        mix.inputs = (edited, attended), kwargs
    elif edited is not None:
        call.output = remixed(output, pattern, edited, attended), weights
    return start + len(pattern) * pattern.shape[2]


def act_on_prompts(visit: Plan, pattern: Pattern, state: Plan) -> Pattern | None:
    present, prompt, end = _extent(visit, pattern.shape[2], state)
    # A sliding window's cache has dropped the oldest keys, which get no attention.
    dropped = max(end - pattern.shape[3], 0)
    edited = act(visit, torch.nn.functional.pad(pattern, (dropped, 0)), present, prompt, end, state)
    return None if edited is None else edited[..., dropped:]


def _act_on_images(visit: Plan, pattern: Pattern, start: int, state: Plan) -> Pattern | None:
    """Readdress the pieces that fall in this call, from slots of the whole batch to a row and its columns."""
    side, actions = pattern.shape[2], []
    for action in visit["actions"]:
        pieces = []
        for piece in action["pieces"]:
            row = (int(piece["columns"][0]) - start) // side
            if 0 <= row < len(pattern):
                columns, keys = piece["columns"] - start - row * side, piece["keys"] - start - row * side
                if max(columns[-1], keys[-1]) >= side or keys[0] < 0 or pattern.shape[3] != side:
                    raise ValueError(f"{visit['site']} attends within windows that the token table does not have.")
                pieces.append(piece | {"row": row, "columns": columns, "keys": keys})
        actions.append(action | {"pieces": pieces})
    return act(visit | {"actions": actions}, pattern, torch.arange(side), side, side, state)
