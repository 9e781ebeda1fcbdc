"""How one pass takes over from another. Like the interpreter, these are plain functions that a server can run.

A trunk keeps the activations at its forks, and at a `record` visit a block's keys and values. A later pass lets the
model run as ever, but each block before its first fork has a `skip` visit. At a fork, a copy of the trunk's rows joins
the activation for each lane that begins there, and every block after that has an `enter` visit, which fits its other
arguments to those rows.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

Plan = dict[str, Any]
Cached = Float[Tensor, "row group token d"]


def joined(visit: Plan, hidden: Float[Tensor, "... d"], state: Plan) -> Float[Tensor, "... d"]:
    fork = state["trunk"]["forks"][visit["site"]]
    rows = [fork[:, state["start"] :] if state["start"] else fork] * visit["joining"]
    return torch.cat(rows if visit["first"] else [hidden, *rows])


def recording(visit: Plan, inputs: Any, state: Plan) -> Any:
    """A block's arguments, with a cache that only takes note."""
    args, kwargs = inputs
    noting = SimpleNamespace(update=partial(_note, state["trunk"]["keys"], visit["site"]))
    return args, kwargs | {_cache_name(kwargs): noting}


def fitted(visit: Plan, inputs: Any, state: Plan) -> Any:
    """A block's arguments, for the rows of all the lanes so far and the tokens from `start` on."""
    (hidden, *masks), kwargs = inputs[0], dict(inputs[1])
    start, mask = state["start"], kwargs.get("attention_mask")
    if start:
        hidden = hidden[:, start - state["prompt"] :]
        keys, values = (kept[:, :, :start] for kept in state["trunk"]["keys"][visit["site"]])
        name = _cache_name(kwargs)
        kwargs[name] = SimpleNamespace(update=partial(_prefixed, keys, values, kwargs[name]))
        if mask is None:
            # With no mask, the kernel would take the first query for the first token.
            mask = torch.ones(1, 1, state["prompt"], state["prompt"], dtype=torch.bool, device=hidden.device).tril()
    if mask is not None:
        kwargs["attention_mask"] = _repeated(mask[..., start:, :], len(hidden), -4)
    if kwargs.get("position_ids") is not None:
        kwargs["position_ids"] = _repeated(kwargs["position_ids"][..., start:], len(hidden), -2)
    if kwargs.get("position_embeddings") is not None:
        angles = kwargs["position_embeddings"]
        kwargs["position_embeddings"] = tuple(_repeated(part[..., start:, :], len(hidden), -3) for part in angles)
    # An encoder's blocks get their mask by position.
    return (hidden, *(None if mask is None else _repeated(mask, len(hidden), -4) for mask in masks)), kwargs


def _cache_name(kwargs: Plan) -> str:
    """It depends on the version of transformers."""
    return "cache" if "cache" in kwargs else "past_key_values"


def _note(kept: Plan, site: str, keys: Cached, values: Cached, *_: Any, **__: Any) -> tuple[Cached, Cached]:
    kept[site] = keys, values
    return keys, values


def _prefixed(
    earlier_keys: Cached, earlier_values: Cached, cache: Any, keys: Cached, values: Cached, *args: Any, **kwargs: Any
) -> tuple[Cached, Cached]:
    """In generation, the model's own `cache` gets them all, for the steps to come."""
    keys, values = _after(earlier_keys, keys), _after(earlier_values, values)
    return (keys, values) if cache is None else cache.update(keys, values, *args, **kwargs)


def _after(earlier: Cached, later: Cached) -> Cached:
    by_lane = later.unflatten(0, (-1, len(earlier)))
    return torch.cat([earlier.expand(len(by_lane), *earlier.shape), by_lane], dim=-2).flatten(0, 1)


def _repeated(tensor: Shaped[Tensor, "..."], rows: int, dim: int) -> Shaped[Tensor, "..."]:
    return tensor if tensor.shape[dim] in (1, rows) else torch.cat([tensor] * (rows // tensor.shape[dim]), dim)


def file_features(visit: Plan, output: Any, plan: Plan, state: Plan) -> None:
    """Split the encoder's output by sample. It waits on the host, since a sweep can make many."""
    tower = ("last_hidden_state", "hidden_states", "attentions")
    rest = {name: value for name, value in output.items() if name not in (*plan["fields"], *tower)}
    parts = {name: _split(output[name], visit["counts"]) for name in plan["fields"]}
    for action in visit["actions"]:
        for number, sample in enumerate(plan["samples"]):
            own = {name: part[number] for name, part in parts.items()}
            state["values"].setdefault(action["key"], {})[sample] = {"type": type(output), "rest": rest, "own": own}


def _split(value: Any, counts: list[int]) -> list[Any]:
    """Each sample's share, in the form of the whole: a tensor, a tuple of them, or a list of those for deepstack."""
    if isinstance(value, Tensor):
        pieces = value.reshape(-1, value.shape[-1]).split(counts)
        return [piece.to("cpu", copy=True).reshape(-1, *value.shape[1:]) for piece in pieces]
    if isinstance(value[0], Tensor):
        return [(piece,) for piece in _split(torch.cat([image.flatten(0, -2) for image in value]), counts)]
    return [list(layers) for layers in zip(*(_split(layer, counts) for layer in value), strict=True)]


def _gathered(shares: list[Any]) -> Any:
    if isinstance(shares[0], Tensor):
        return torch.cat(shares)
    return type(shares[0])(_gathered(list(parts)) for parts in zip(*shares, strict=True))


def model_inputs(plan: Plan, values: Plan) -> Plan:
    """Whatever an input's first axis counts, whether rows, images or patches, it repeats along that."""
    inputs = dict(plan["inputs"])
    if plan["copies"] > 1:
        inputs |= {
            name: torch.cat([value] * plan["copies"]) for name, value in inputs.items() if isinstance(value, Tensor)
        }
    if plan["features"]:
        found = [values[key][sample] for key in plan["features"] for sample in plan["samples"]]
        fields = {name: _gathered([one["own"][name] for one in found]) for name in plan["fields"]}
        inputs["mm_encoder_outputs"] = {"image": found[0]["type"](**found[0]["rest"], **fields)}
    return inputs


def share(subjects: Plan, fresh: list[int], values: Plan, memo: Plan) -> None:
    """Hand what the `fresh` samples have just got, or earlier ones left, to every sample with the same subject."""
    for key, by_sample in subjects.items():
        for sample in fresh:
            memo.setdefault(by_sample[sample], {})[key] = values[key][sample]
        values[key] = {sample: memo[subject][key] for sample, subject in by_sample.items()}
