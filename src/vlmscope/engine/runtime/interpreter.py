"""Run a job on nnsight, here or on a server.

A pass lists its visits in the order in which the model reaches them, so the interpreter walks that list once, and in
generation a shorter one for each new token.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from nnsight.intervention.interleaver import EarlyStopException, OutOfOrderError
from torch import Tensor

from vlmscope.engine.runtime.backward import differentiate
from vlmscope.engine.runtime.checks import overflow_advice, raise_failed
from vlmscope.engine.runtime.decoding import finish_reads
from vlmscope.engine.runtime.features import file_features, model_inputs
from vlmscope.engine.runtime.job import Decoding, Job, Memo, Pass, State, Values, Visit
from vlmscope.engine.runtime.resume import visit_block
from vlmscope.engine.runtime.sites import open_sources, visit_site
from vlmscope.engine.runtime.values import file, share


def run_job(models: list[Any], job: Job, values: Values, memo: Memo) -> Iterator[None]:
    """Fills `values`, which are whole once this ends. It yields after each entry of the job."""
    checks: list[tuple[Tensor, str]] = []
    for entry in job:
        if entry["kind"] == "share":
            share(entry, values, memo)
        elif entry["kind"] == "drop":
            for key in entry["keys"]:
                values.pop(key, None)
        else:
            _run_pass(models[entry["model"]], new_state(entry, values, checks))
        yield
    raise_failed(checks)


def serve(model: Any, job: Job, keys: Collection[str]) -> Values:
    """Run a whole job on a server, which returns only the values of `keys`."""
    values: Values = {}
    for _ in run_job([model], job, values, {}):
        pass
    for part in (part for key in keys for part in values.get(key, ())):
        if isinstance(part["source"], dict) and part["source"]["value"] is not None:
            part["source"]["on_device"] = None
    return {key: values[key] for key in keys if key in values}


def new_state(plan: Pass, values: Values, checks: list[tuple[Tensor, str]]) -> State:
    return {
        "plan": plan,
        "values": values,
        "checks": checks,
        "on_device": {},
        "step": 0,
        "waiting": {},
        "attended": None,
        "tapped": [],
        "outcomes": {},
        "activation": None,
        "sources": {},
        "learned": {name: value.detach().requires_grad_() for name, value in plan["learned"].items()},
    }


def _run_pass(model: Any, state: State) -> None:
    plan = state["plan"]
    with torch.set_grad_enabled(plan["differentiates"]):
        inputs = model_inputs(state) | plan["options"]
        if plan["decoding"]:
            _generate(model, inputs, plan["decoding"], state)
        else:
            call = model._module.base_model.get_image_features if plan["call"] == "encode" else plan["call"]
            trace_forward(model, call, inputs, state)
    if plan["differentiates"]:
        differentiate(state)
    state["on_device"].clear()
    if plan["releases"]:
        plan["trunk"].update({"checkpoints": {}, "outputs": {}, "keys": {}})


def _visit(model: Any, tracer: Any, visit: Visit, state: State) -> None:
    if visit["kind"] == "features":
        file_features(visit, tracer.result, state)
    elif visit["kind"] == "site":
        visit_site(model, tracer, visit, state)
    else:
        visit_block(model.get(visit["path"]), visit, state)


def trace_forward(model: Any, call: Any, inputs: dict[str, Any], state: State) -> Any:
    """Returns the call's output, if the pass asks for that."""
    plan, stop, returned = state["plan"], EarlyStopException(), [None]
    with model.trace(**inputs, fn=call) as tracer:
        open_sources(model, plan["visits"])
        for visit in plan["visits"]:
            _visit(model, tracer, visit, state)
        if plan["stops"]:
            raise stop
        if plan["returns"]:
            returned.append(tracer.result)
    # This is `tracer.stop()`, less the traceback, whose frames would hold every activation until the next collection.
    stop.__traceback__ = stop.__context__ = stop.__intervention_tb__ = None
    return returned.pop()


def trace_generate(model: Any, inputs: dict[str, Any], decoding: Decoding, state: State) -> Any:
    returned = []
    with model.trace(fn=state["plan"]["call"]) as tracer:
        with tracer.invoke(**inputs):
            _follow_llm(model, tracer, decoding, state)
        with tracer.invoke():
            _follow_image(model, tracer, decoding, state)
        with tracer.invoke():
            returned.append(tracer.result)
    return returned[0]


def _generate(model: Any, inputs: dict[str, Any], decoding: Decoding, state: State) -> None:
    if decoding["checked"]:
        check = partial(_check_logits, decoding["dtype"], state["checks"])
        inputs = inputs | {"logits_processor": [check, *(inputs.get("logits_processor") or ())]}
    with torch.random.fork_rng():
        torch.manual_seed(decoding["seed"])
        ids, prompts = trace_generate(model, inputs, decoding, state).cpu().numpy(), inputs["input_ids"].numpy()
    # A generate that works from embeddings returns the new tokens alone.
    ids = ids[:, prompts.shape[1] :] if np.array_equal(ids[:, : prompts.shape[1]], prompts) else ids
    new = [_until_finished(row, decoding) for row in ids]
    branches, places = np.divmod(np.arange(len(new)), len(state["plan"]["samples"]))
    file(state["values"], decoding["keys"], new, branches, np.array(state["plan"]["samples"])[places])
    finish_reads(np.array(list(map(len, new))), prompts.shape[1], state)


def _check_logits(
    dtype: torch.dtype, checks: list[tuple[Tensor, str]], ids: Tensor, logits: Float[Tensor, "row vocab"]
) -> Float[Tensor, "row vocab"]:
    """Greedy decoding would take NaN for the largest logit, and go on. Generation waits at each step anyway."""
    checks.append((logits.amax().float(), f"Generation met NaN or infinity in the logits. {overflow_advice(dtype)}"))
    raise_failed(checks)
    return logits


def _follow_llm(model: Any, tracer: Any, decoding: Decoding, state: State) -> None:
    visits = [visit for visit in state["plan"]["visits"] if visit["in_llm"]]
    open_sources(model, visits)
    for step in tracer.iter[:] if visits else ():
        state["step"] = step
        for number, visit in enumerate(decoding["visits"] if step else visits):
            try:
                _visit(model, tracer, visit, state)
            except OutOfOrderError:
                # Generation is over when a step's first visit does not come.
                if step and not number:
                    return
                raise
        if not decoding["visits"]:
            return


def _follow_image(model: Any, tracer: Any, decoding: Decoding, state: State) -> None:
    """Most models encode the image once, but without the cache some do so at every step."""
    if visits := [visit for visit in state["plan"]["visits"] if not visit["in_llm"]]:
        open_sources(model, visits)
        for _ in _calls(model.get(decoding["vision"]), tracer):
            for visit in visits:
                _visit(model, tracer, visit, state)


def _calls(module: Any, tracer: Any) -> Iterator[int]:
    """Counts a module's calls as each begins, until generation ends."""
    for number in tracer.iter[:]:
        try:
            module.inputs  # noqa: B018 - waits for the call
        except OutOfOrderError:
            if number == 0:
                raise
            return
        yield number


def _until_finished(ids: Int[np.ndarray, " token"], decoding: Decoding) -> list[int]:
    """Through the end token; or, after another stopping rule, up to the padding."""
    ends, real = np.flatnonzero(np.isin(ids, decoding["ends"])), np.flatnonzero(ids != decoding["pad"])
    return ids[: ends[0] + 1 if len(ends) else real[-1] + 1 if len(real) else 1].tolist()
