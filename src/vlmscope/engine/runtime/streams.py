"""Streams: runs that have been through their prompts, and are fed one token for each lane at every step.

The recipient's stream chooses the tokens. A donor's has a row for each lane whose edits need it, all copied from one
pass over its prompts. Where the model allows it, several streams are joined into one, and so share each step's pass.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.engine.runtime.direct import split_visits, with_direct
from vlmscope.engine.runtime.indexing import on_device
from vlmscope.engine.runtime.job import Decoding, Direct, Loop, Pass, State, Stream, Visit
from vlmscope.engine.runtime.kv_cache import cache_name, is_plain, left_padded, put_before, write_in_place
from vlmscope.engine.runtime.lanes import keeps_history, lanes_that_refer, visits_of
from vlmscope.engine.runtime.patterns import read_deferred
from vlmscope.engine.runtime.sites import open_modules
from vlmscope.engine.runtime.tracing import trace_generate, trace_step, trace_uncached_step
from vlmscope.ops.steps import copied_to

_PER_TOKEN = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")


def open_stream(inputs: dict[str, Any], decoding: Decoding, state: State) -> Stream:
    """Run the prompts, with the pass's visits."""
    opened: list[Stream] = []
    plan = state["plan"]
    direct, traced = split_visits(plan["visits"], False, state)
    state["plan"] = {**plan, "visits": traced}
    inputs = inputs | {"custom_generate": partial(_prefill, opened, state)}
    with_direct(direct, partial(trace_generate, inputs, decoding, state), state)
    return opened.pop()


def in_step(donors: list[Stream], recipient: Stream, copies: int) -> list[Stream]:
    """Return the streams in the order in which each step runs them.

    Each of the recipient's rows gets so many `copies` as lanes. The donors' own streams stay as they are, for the
    recipient's other passes.
    """
    lanes = np.arange(len(recipient["lanes"]) * copies)
    samples = _samples_of(recipient)[lanes // copies]
    streams = [_with_rows(recipient, lanes // copies, lanes)]
    for donor in reversed(donors):
        row_of = {sample: row for row, sample in enumerate(_samples_of(donor).tolist())}
        needed = np.array([lane for lane in lanes_that_refer(streams, donor) if samples[lane] in row_of], int)
        if len(needed):
            rows = np.array([row_of[sample] for sample in samples[needed].tolist()])
            streams.insert(0, _with_rows(_copied(donor), rows, needed))

    joined = streams[:1]
    for stream in streams[1:]:
        if _can_join(joined[-1], stream):
            joined[-1] = _joined(joined[-1], stream)
        else:
            joined.append(stream)
    for stream in joined:
        stream["visits"] = visits_of(stream)
    return joined


def preallocate(streams: list[Stream], steps: int) -> None:
    for stream in streams:
        write_in_place(_cache_of(stream), steps)


def keep_lanes(
    streams: list[Stream], lanes: Int[np.ndarray, " lane"], parents: Int[np.ndarray, " lane"], state: State
) -> None:
    """Go on with only those lanes, in ascending order, each from where its parent has got to."""
    state["history"] = {
        lane: dict(state["history"][parent])
        for lane, parent in zip(lanes.tolist(), parents.tolist(), strict=True)
        if parent in state["history"]
    }
    for stream in streams:
        kept = np.flatnonzero(np.isin(stream["lanes"], lanes))
        is_smaller = len(kept) < len(stream["lanes"])
        if is_smaller:
            read_deferred(state)
        # A run's rows are in the order of their lanes, and a parent is a lane of the same row of the recipient.
        own = stream["lanes"][kept]
        rows = kept + parents[np.searchsorted(lanes, own)] - own
        stream.update(_with_rows(stream, rows, own))
        if is_smaller:
            stream["visits"] = visits_of(stream)
            stream["split"] = None
            state["planned"].clear()
    streams[:] = [stream for stream in streams if len(stream["lanes"])]


def advance(streams: list[Stream], tokens: Int[Tensor, " lane"], step: int, state: State) -> Float[Tensor, "row vocab"]:
    """Feed every stream the lanes' tokens, and return the recipient's logits."""
    state["step"] = step
    if state["history"] and not any(map(keeps_history, streams)):
        state["history"] = {}
    for stream in streams:
        state["model"] = stream["model"]
        state["plan"] = stream["plans"][-1]
        state["lanes"] = stream["lanes"]
        state["masks"].clear()
        direct, traced = stream["split"] or _split(stream, state)
        fed = copied_to(tokens, stream["ids"].device)
        fed = fed.index_select(0, on_device(stream["lanes"], fed.device, state))
        stream["ids"] = torch.cat([stream["ids"], fed[:, None]], dim=1)

        trace = trace_step if stream["is_cached"] else trace_uncached_step
        output = with_direct(direct, partial(trace, stream["owner"], _step_inputs(stream), traced, state), state)
        update = stream["owner"]._update_model_kwargs_for_generation
        stream["kwargs"] = update(output, stream["kwargs"], is_encoder_decoder=False)
    first = int(np.searchsorted(stream["runs"], len(stream["plans"]) - 1))
    return output.logits[first:, -1]


def _split(stream: Stream, state: State) -> tuple[list[Direct], list[Visit]]:
    direct, traced = split_visits(stream["visits"], _loop_of(state["plan"])["is_plain"], state)
    stream["split"] = direct, traced
    open_modules(traced, state)
    return direct, traced


def _prefill(
    opened: list[Stream],
    state: State,
    model: Any,
    input_ids: Int[Tensor, "row token"],
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Int[Tensor, "row token"]:
    """Stand in for transformers' loop. `model` may be a language model inside the one that was asked to generate."""
    loop = _loop_of(state["plan"])
    mode = generation_config.get_generation_mode().value
    if mode not in ("greedy_search", "sample"):
        raise ValueError(f"These settings ask for {mode}. generate has greedy decoding, sampling and beam search.")
    if model.config.is_encoder_decoder:
        raise ValueError("This model writes its text with a decoder apart, which has no sites. Use model.run.")
    inputs = model.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **model_kwargs)
    output = model(**inputs, return_dict=True)
    kwargs = model._update_model_kwargs_for_generation(output, model_kwargs, is_encoder_decoder=False)

    mask = kwargs.get("attention_mask")
    rows = np.arange(len(input_ids))
    stream: Stream = {
        "model": state["model"],
        "owner": model,
        "plans": [state["plan"]],
        "runs": 0 * rows,
        "origins": rows,
        "lanes": rows,
        "ids": input_ids,
        "kwargs": kwargs,
        "is_cached": bool(kwargs["use_cache"]),
        "is_plain": False,
        "visits": [],
        "split": None,
        "shown": _without_padding(input_ids, mask) if loop["hides_padding"] else input_ids,
        "logits": output.logits[:, -1].clone(),
        "processors": logits_processor,
        "criteria": stopping_criteria,
    }
    stream["is_plain"] = loop["is_plain"] and _takes_only_tokens(stream)
    if stream["is_plain"] and not loop["is_padded"]:
        kwargs["attention_mask"] = None
    opened.append(stream)
    return input_ids


def _takes_only_tokens(stream: Stream) -> bool:
    """Say whether a step depends on nothing but its tokens, their positions, the padding and a plain KV cache."""
    if not (stream["is_cached"] and is_plain(_cache_of(stream)) and stream["ids"].shape[1]):
        return False
    names = {name for name, value in _step_inputs(stream).items() if isinstance(value, Tensor | dict | list | tuple)}
    return "position_ids" in names and names <= {"input_ids", "logits_to_keep", *_PER_TOKEN}


def _without_padding(ids: Int[Tensor, "row token"], mask: Tensor | None) -> Int[Tensor, "row token"]:
    """Put each row's first token in the place of its padding, so that a repetition penalty sees only its own."""
    if mask is None or not ids.shape[1]:
        return ids
    is_real = mask[:, : ids.shape[1]].bool()
    return ids.where(is_real, ids.gather(1, is_real.long().argmax(1, keepdim=True)))


def _step_inputs(stream: Stream) -> dict[str, Any]:
    length = 1 if stream["is_cached"] else None
    owner = stream["owner"]
    inputs = owner.prepare_inputs_for_generation(stream["ids"], next_sequence_length=length, **stream["kwargs"])
    mask = inputs.get("attention_mask")
    if stream["is_plain"] and mask is not None and owner.config.get_text_config()._attn_implementation == "sdpa":
        # Given only the padding, the model would wait for the device to learn whether there is any.
        inputs["attention_mask"] = mask.bool()[:, None, None]
    return {**inputs, "return_dict": True}


def _loop_of(plan: Pass) -> Loop:
    assert plan["decoding"] is not None and plan["decoding"]["loop"] is not None
    return plan["decoding"]["loop"]


def _cache_of(stream: Stream) -> Any:
    return stream["kwargs"].get(cache_name(stream["kwargs"]))


def _samples_of(stream: Stream) -> Int[np.ndarray, " row"]:
    """Return the batch's sequence that each row of a new stream is."""
    samples = np.array(stream["plans"][0]["samples"])
    return samples[stream["origins"] % len(samples)]


def _copied(stream: Stream) -> Stream:
    kwargs = stream["kwargs"] | {cache_name(stream["kwargs"]): copy.deepcopy(_cache_of(stream))}
    return {**stream, "kwargs": kwargs}


def _with_rows(stream: Stream, rows: Int[np.ndarray, " row"], lanes: Int[np.ndarray, " row"]) -> Stream:
    """Return the stream with those rows as those lanes. Its cache is changed in place."""
    count = len(stream["lanes"])
    changed: Stream = {**stream, "runs": stream["runs"][rows], "origins": stream["origins"][rows], "lanes": lanes}
    if not len(rows) or np.array_equal(rows, np.arange(count)):
        return changed
    cache = _cache_of(stream)
    if not (stream["is_cached"] and hasattr(cache, "reorder_cache")):
        raise ValueError("Beams and donors that follow the text need a KV cache, and this model keeps none.")
    index = copied_to(torch.from_numpy(rows), stream["ids"].device)
    cache.reorder_cache(index)
    changed["ids"] = stream["ids"].index_select(0, index)
    changed["kwargs"] = dict(stream["kwargs"])
    for name, value in stream["kwargs"].items():
        # Positions may have an axis for time, height and width in front.
        axis = -2 if name == "position_ids" else 0
        if isinstance(value, Tensor) and value.ndim > 1 and value.shape[axis] == count:
            changed["kwargs"][name] = value.index_select(axis, copied_to(index, value.device))
    return changed


def _can_join(first: Stream, second: Stream) -> bool:
    if not (first["is_plain"] and second["is_plain"] and first["owner"] is second["owner"]):
        return False
    are_alike = first["kwargs"]["position_ids"].shape[:-2] == second["kwargs"]["position_ids"].shape[:-2]
    return are_alike and all(_loop_of(plan)["joins"] for plan in first["plans"] + second["plans"])


def _joined(first: Stream, second: Stream) -> Stream:
    both = [first, second]
    kwargs = dict(second["kwargs"])
    put_before(_cache_of(first), _cache_of(second))
    is_padded = first["ids"].shape[1] != second["ids"].shape[1]
    for name in _PER_TOKEN:
        given: list[Any] = [stream["kwargs"].get(name) for stream in both]
        if all(value is None for value in given) and not (name == "attention_mask" and is_padded):
            continue
        for number, stream in enumerate(both):
            # These already have an entry for the token to come.
            rows = len(stream["ids"])
            length = stream["ids"].shape[1] + 1
            if given[number] is None:
                given[number] = stream["ids"].new_full((rows, length), name == "attention_mask")
            given[number] = given[number].expand(*given[number].shape[:-2], rows, -1)
        kwargs[name] = left_padded(given, rows=-2, tokens=-1)
    return {
        **second,
        "plans": first["plans"] + second["plans"],
        "runs": np.concatenate([first["runs"], second["runs"] + len(first["plans"])]),
        "origins": np.concatenate([first["origins"], second["origins"]]),
        "lanes": np.concatenate([first["lanes"], second["lanes"]]),
        "ids": left_padded([first["ids"], second["ids"]], rows=0, tokens=-1),
        "kwargs": kwargs,
    }
