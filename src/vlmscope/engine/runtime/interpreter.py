"""Run a job on nnsight, here or on a server.

A pass lists its visits in the order in which the model reaches them, so the interpreter walks that list once, and in
generation a shorter one for each new token.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from vlmscope.engine.runtime.backward import differentiate
from vlmscope.engine.runtime.checks import raise_failed
from vlmscope.engine.runtime.decoding import STREAMS, generate
from vlmscope.engine.runtime.features import model_inputs
from vlmscope.engine.runtime.job import ENCODERS, Job, Memo, Pass, State, Values
from vlmscope.engine.runtime.tracing import trace_forward
from vlmscope.engine.runtime.values import share

Tick = Callable[[float], None]
"""Is told, after each token that is decoded, what share of its pass that was."""


def run_job(models: list[Any], job: Job, values: Values, memo: Memo, tick: Tick | None = None) -> Iterator[None]:
    """Run a job and fill `values`, which are whole once this ends. It yields after each entry of the job."""
    checks: list[tuple[Tensor, str]] = []
    for entry in job:
        if entry["kind"] == "share":
            share(entry, values, memo)
        elif entry["kind"] == "release":
            for key in entry["keys"]:
                values.pop(key, None)
        else:
            _run_pass(new_state(models[entry["model"]], entry, values, checks, tick))
        yield
    values.pop(STREAMS, None)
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


def new_state(
    model: Any, plan: Pass, values: Values, checks: list[tuple[Tensor, str]], tick: Tick | None = None
) -> State:
    return {
        "model": model,
        "plan": plan,
        "values": values,
        "checks": checks,
        "tick": tick or _ignore,
        "modules": {},
        "on_device": {},
        "masks": {},
        "step": 0,
        "lanes": None,
        "history": {},
        "planned": {},
        "waiting": {},
        "deferred": {},
        "attended": None,
        "tapped": [],
        "outcomes": {},
        "activation": None,
        "sources": {},
        "learned": {name: value.detach().requires_grad_() for name, value in plan["learned"].items()},
    }


def _ignore(share: float) -> None:
    pass


def _run_pass(state: State) -> None:
    model = state["model"]
    plan = state["plan"]
    try:
        with torch.set_grad_enabled(plan["differentiates"]):
            inputs = model_inputs(state) | plan["options"]
            if plan["decoding"]:
                generate(inputs, plan["decoding"], state)
            else:
                encoder = ENCODERS.get(plan["call"])
                call = getattr(model._module.base_model, encoder) if encoder else plan["call"]
                trace_forward(call, inputs, state)
    finally:
        # These hold the state itself, and the cycle would keep its tensors until the next collection.
        state["planned"].clear()
    if plan["differentiates"]:
        differentiate(state)
    state["on_device"].clear()
    if plan["releases"]:
        plan["trunk"].update({"checkpoints": {}, "outputs": {}, "kv_cache": {}})
