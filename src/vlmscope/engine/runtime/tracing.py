"""Call the model inside an nnsight trace, and make some visits as it reaches them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from nnsight.intervention.interleaver import EarlyStopException, OutOfOrderError

from vlmscope.engine.runtime.direct import is_pending, split_visits, with_direct
from vlmscope.engine.runtime.dropping import visit_drop
from vlmscope.engine.runtime.features import file_features
from vlmscope.engine.runtime.job import Decoding, State, Visit
from vlmscope.engine.runtime.resume import visit_block
from vlmscope.engine.runtime.sites import module_of, open_modules, visit_site


def trace_forward(call: Any, inputs: dict[str, Any], state: State) -> Any:
    """Make one forward pass with its visits. Return the call's output, if the pass asks for that."""
    visits = state["plan"]["visits"]
    direct, traced = split_visits(visits, False, state)
    # A pass that stops early must first wait for a visit that the trace does not make.
    last = visits[-1] if visits else None
    awaited = last["path"] if last and last["kind"] == "site" and last["by_interface"] else None
    return with_direct(direct, partial(_trace_visits, call, inputs, traced, awaited, state), state)


def _trace_visits(call: Any, inputs: dict[str, Any], visits: list[Visit], awaited: str | None, state: State) -> Any:
    plan = state["plan"]
    stop = EarlyStopException()
    returned = [None]
    with state["model"].trace(**inputs, fn=call) as tracer:
        open_modules(visits, state)
        last_attention = module_of(awaited, state) if awaited else None
        for visit in visits:
            _visit(tracer, visit, state)
        if plan["stops"]:
            if last_attention is not None:
                _wait_for_kernel(last_attention, tracer)
            raise stop
        if plan["returns"]:
            returned.append(tracer.result)
    # This is `tracer.stop()`, less the traceback, whose frames would hold every activation until the next collection.
    stop.__traceback__ = stop.__context__ = stop.__intervention_tb__ = None
    return returned.pop()


def _wait_for_kernel(attention: Any, tracer: Any) -> None:
    """Wait until an attention module has made its direct visits, which may take several calls of its tower."""
    attention.output  # noqa: B018 - waits for the call
    if is_pending(attention._module):
        for _ in tracer.iter[1:]:
            attention.output  # noqa: B018
            if not is_pending(attention._module):
                break


def trace_generate(inputs: dict[str, Any], decoding: Decoding, state: State) -> Any:
    """Follow transformers' `generate` through the prompt, and through any steps that it takes itself."""
    returned = []
    with state["model"].trace(fn=state["plan"]["call"]) as tracer:
        with tracer.invoke(**inputs):
            _follow_llm(tracer, decoding, state)
        with tracer.invoke():
            _follow_image(tracer, decoding, state)
        with tracer.invoke():
            returned.append(tracer.result)
    return returned[0]


def trace_step(call: Any, inputs: dict[str, Any], visits: list[Visit], state: State) -> Any:
    """Make one step of decoding, and return the model's output."""
    if not visits:
        return call(**inputs)
    returned = []
    with state["model"].trace(**inputs, fn=call) as tracer:
        for visit in visits:
            _visit(tracer, visit, state)
        returned.append(tracer.result)
    return returned.pop()


def trace_uncached_step(call: Any, inputs: dict[str, Any], visits: list[Visit], state: State) -> Any:
    """Make one step of decoding with no KV cache, in which the model may encode the image again."""
    decoding = state["plan"]["decoding"]
    assert decoding is not None
    returned = []
    with state["model"].trace(fn=call) as tracer:
        with tracer.invoke(**inputs):
            for visit in visits:
                _visit(tracer, visit, state)
            returned.append(tracer.result)
        with tracer.invoke():
            _follow_image(tracer, decoding, state)
    return returned.pop()


def _visit(tracer: Any, visit: Visit, state: State) -> None:
    if visit["kind"] == "site":
        visit_site(tracer, visit, state)
    elif visit["kind"] == "features":
        file_features(visit, tracer.result, state)
    elif visit["kind"] == "drop":
        visit_drop(module_of(visit["path"], state), visit, state)
    else:
        visit_block(module_of(visit["path"], state), visit, state)


def _follow_llm(tracer: Any, decoding: Decoding, state: State) -> None:
    """Make the LLM's visits on the prompt, and at each step that transformers' own loop takes."""
    visits = [visit for visit in state["plan"]["visits"] if visit["in_llm"]]
    later = [visit for _, visit in decoding["visits"]] if decoding["loop"] is None else []
    if not visits:
        return
    open_modules(visits, state)
    for step in tracer.iter[:]:
        state["step"] = step
        state["masks"].clear()
        for number, visit in enumerate(later if step else visits):
            try:
                _visit(tracer, visit, state)
            except OutOfOrderError:
                # Generation is over when a step's first visit does not come.
                if step and not number:
                    return
                raise
        if not later:
            return


def _follow_image(tracer: Any, decoding: Decoding, state: State) -> None:
    """Make the vision tower's visits. Most models encode the image once, but with no cache some do at every step."""
    visits = [visit for visit in state["plan"]["visits"] if not visit["in_llm"]]
    if not visits or decoding["vision"] is None:
        return
    open_modules(visits, state)
    for _ in _calls(module_of(decoding["vision"], state), tracer, is_required=not state["step"]):
        for visit in visits:
            _visit(tracer, visit, state)


def _calls(module: Any, tracer: Any, is_required: bool) -> Iterator[int]:
    """Count a module's calls as each begins, until the trace ends."""
    for number in tracer.iter[:]:
        try:
            module.inputs  # noqa: B018 - waits for the call
        except OutOfOrderError:
            if number == 0 and is_required:
                raise
            return
        yield number
