"""Take all of an operation's pieces out of an activation at once, and put them back.

An activation is `[row, token, feature]`, `[row, token, head, feature]` at a head site, or `[row, head, query, key]` at
a pattern. Indices are worked out on the host, and each goes to the device once in a pass.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from einops import repeat
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from vlmscope.engine.runtime.job import Pieces, State
from vlmscope.ops.steps import copied_to

Taken = Float[Tensor, "piece *head token feature"]


def on_device(array: np.ndarray, device: torch.device, state: State) -> Tensor:
    key = (device, array.dtype.char, array.shape, array.tobytes())
    if key not in state["on_device"]:
        state["on_device"][key] = copied_to(torch.from_numpy(np.array(array)), device)
    return state["on_device"][key]


def counts(indices: Int[np.ndarray, "piece n"]) -> Int[np.ndarray, " piece"]:
    return (indices >= 0).sum(-1)


def subset(pieces: Pieces, chosen: np.ndarray) -> Pieces:
    """Return those pieces, with no more padding than they need."""
    fields: Any = {name: array if array is None else array[chosen] for name, array in pieces.items()}  # type: ignore[index]
    for name in ("columns", "keys", "heads", "neurons"):
        if fields[name] is not None:
            fields[name] = fields[name][:, : counts(fields[name]).max(initial=1)]
    return fields


def take(activation: Tensor, pieces: Pieces, state: State) -> Taken:
    """Copy the pieces out of an activation. A padding token repeats a real one, and a padding key is 0."""
    taken = _vectors(activation, _slots(activation, pieces), state)
    if pieces["neurons"] is not None:
        return taken.gather(-1, _for_each_token(pieces["neurons"], taken, state))
    return take_keys(taken, pieces["keys"], state)


def take_keys(taken: Taken, keys: Int[np.ndarray, "piece key"] | None, state: State) -> Taken:
    if keys is None or _are_all(keys, taken):
        return taken
    taken = taken.gather(-1, _for_each_query(keys.clip(0), taken, state))
    return taken if keys.min() >= 0 else taken.where(_for_each_query(keys >= 0, taken, state), 0)


def put(activation: Tensor, pieces: Pieces, values: Taken, state: State) -> None:
    """Write values to the pieces' places in a contiguous activation."""
    slots = _slots(activation, pieces)
    if pieces["neurons"] is not None:
        neurons = _for_each_token(pieces["neurons"], values, state)
        values = _vectors(activation, slots, state).scatter(-1, neurons, values)
    keys = pieces["keys"]
    if keys is not None and not _are_all(keys, activation):
        # Padding keys write to an extra column.
        whole = torch.nn.functional.pad(_vectors(activation, slots, state), (0, 1))
        targets = np.where(keys >= 0, keys, activation.shape[-1])
        values = whole.scatter(-1, _for_each_query(targets, whole, state), values)[..., :-1]
    values = values.flatten(0, -2)
    is_real = pieces["columns"] >= 0
    if not is_real.all():
        real = np.flatnonzero(np.broadcast_to(is_real if slots.ndim == 2 else is_real[:, None], slots.shape))
        slots = slots.ravel()[real]
        values = values.index_select(0, on_device(real, values.device, state))
    activation.flatten(0, -2).index_copy_(0, on_device(slots.ravel(), values.device, state), values)


def take_attended(pieces: Pieces, state: State) -> Float[Tensor, "piece head key d"]:
    """Return the values that each piece's keys offer to its heads."""
    assert state["attended"] is not None and pieces["heads"] is not None and pieces["keys"] is not None
    values, heads = state["attended"]
    _, groups, keys, _ = values.shape
    group = pieces["row"][:, None] * groups + pieces["heads"] // (heads // groups)
    return _vectors(values, group[:, :, None] * keys + pieces["keys"][:, None].clip(0), state)


def collect(
    sources: list[Tensor], which: Int[np.ndarray, " n"], rows: Int[np.ndarray, " n"], device: torch.device, state: State
) -> Shaped[Tensor, "n ..."]:
    """Return `sources[which[i]][rows[i]]` for each i, with one copy from each source."""
    parts = [
        source.index_select(0, on_device(rows[which == number], source.device, state))
        for number, source in enumerate(sources)
    ]
    parts = [copied_to(part, device) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts).index_select(0, on_device(np.argsort(np.argsort(which, kind="stable")), device, state))


def _slots(activation: Tensor, pieces: Pieces) -> Int[np.ndarray, "piece *head token"]:
    """Return the numbers of the pieces' vectors among all of the activation's."""
    row = pieces["row"][:, None]
    columns = pieces["columns"]
    heads = pieces["heads"]
    columns = np.where(columns >= 0, columns, columns[:, :1].clip(0))
    if heads is None:
        return row * activation.shape[1] + columns
    heads = heads.clip(0)
    if pieces["keys"] is None:
        return (row * activation.shape[1] + columns)[:, None] * activation.shape[2] + heads[:, :, None]
    return (row * activation.shape[1] + heads)[:, :, None] * activation.shape[2] + columns[:, None]


def _vectors(activation: Tensor, slots: Int[np.ndarray, "..."], state: State) -> Float[Tensor, "... d"]:
    vectors = activation.flatten(0, -2)
    return vectors.index_select(0, on_device(slots.ravel(), activation.device, state)).unflatten(0, slots.shape)


def _are_all(keys: Int[np.ndarray, "piece key"], pattern: Tensor) -> bool:
    return keys.shape[1] == pattern.shape[-1] and bool((keys == np.arange(keys.shape[1])).all())


def _for_each_token(neurons: np.ndarray, like: Taken, state: State) -> Int[Tensor, "piece token neuron"]:
    by_piece = on_device(neurons.clip(0), like.device, state)
    return repeat(by_piece, "piece neuron -> piece token neuron", token=like.shape[1])


def _for_each_query(by_key: np.ndarray, like: Taken, state: State) -> Shaped[Tensor, "piece head query key"]:
    by_piece = on_device(by_key, like.device, state)
    return by_piece[:, None, None].expand(-1, like.shape[1], like.shape[2], -1)
