"""Run a block as if some tokens were gone.

No query may attend to them. Where the block takes nothing but tokens, their positions and a mask, it is given only the
others, and its output is put back among the whole sequence. So every site keeps its token table.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from vlmscope.engine.runtime.indexing import on_device
from vlmscope.engine.runtime.job import DropVisit, State
from vlmscope.engine.runtime.kv_cache import Cached, cache_name

Kept = Int[Tensor, "row kept"]
_WORTH_SHORTENING = 0.9
"""The share of the tokens that may be left."""


def visit_drop(module: Any, visit: DropVisit, state: State) -> None:
    args, kwargs = module.inputs
    if "attention_mask" not in kwargs or not args:
        raise ValueError(f"Tokens cannot be dropped, since {visit['site']} is given no attention_mask by name.")
    hidden = args[0]
    gone = visit["gone"][: len(hidden)]
    count = int((~gone).sum(1).max())
    if state["step"] or not visit["shortens"] or count > _WORTH_SHORTENING * gone.shape[1]:
        mask = _remembered(_masked, kwargs["attention_mask"], gone, hidden, visit, state)
        module.inputs = args, kwargs | {"attention_mask": mask}
        return

    # A row that keeps fewer tokens begins with some that are gone, as with padding.
    kept = on_device(np.argsort(~gone, axis=1, kind="stable")[:, -count:], hidden.device, state)
    short = dict(kwargs)
    short["attention_mask"] = _remembered(_short_mask, kwargs["attention_mask"], gone, hidden, visit, state)
    if kwargs.get("position_ids") is not None:
        short["position_ids"] = _at(kwargs["position_ids"][..., None], kept)[..., 0]
    angles = kwargs.get("position_embeddings")
    if isinstance(angles, tuple):
        short["position_embeddings"] = tuple(_at(part, kept) for part in angles)
    elif angles is not None:
        short["position_embeddings"] = _at(angles, kept)
    cache = kwargs.get(cache_name(kwargs))
    if cache is not None:
        short[cache_name(kwargs)] = SimpleNamespace(update=partial(_update, cache, kept, gone.shape[1]))
    module.inputs = (_at(hidden, kept), *args[1:]), short
    output = module.output
    whole = _among(hidden, output[0] if isinstance(output, tuple) else output, kept)
    module.output = (whole, *output[1:]) if isinstance(output, tuple) else whole


def _remembered(make: Any, mask: Any, gone: np.ndarray, hidden: Tensor, visit: DropVisit, state: State) -> Any:
    """Make a mask once for all the blocks that get the same one. Holding on to the original keeps its id taken."""
    key = (make, id(mask), gone.tobytes(), hidden.device)
    if key not in state["masks"]:
        state["masks"][key] = mask, make(mask, gone, hidden, visit, state)
    return state["masks"][key][1]


def _masked(
    mask: Tensor | None, gone: Bool[np.ndarray, "row prompt"], hidden: Tensor, visit: DropVisit, state: State
) -> Tensor:
    queries = hidden.shape[1]
    keys = gone.shape[1] + state["step"]
    given = keys if mask is None else mask.shape[-1]
    # A static cache has room for more keys than there are, and a sliding window's has dropped the oldest.
    is_gone = on_device(gone, hidden.device, state)
    is_gone = torch.nn.functional.pad(is_gone, (0, max(given, keys) - gone.shape[1]))[:, -given:]
    if visit["is_flash"]:
        return ~is_gone if mask is None else mask.to(hidden.device).bool() & ~is_gone
    if mask is None:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=hidden.device)
        mask = mask.tril(keys - queries) if visit["is_causal"] else mask
    lowest = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    return torch.where(is_gone[:, None, None], lowest, mask.to(hidden.device))


def _short_mask(
    mask: Tensor | None, gone: Bool[np.ndarray, "row prompt"], hidden: Tensor, visit: DropVisit, state: State
) -> Tensor | None:
    counts = (~gone).sum(1)
    if mask is None and counts.min() == counts.max():
        return None
    kept = on_device(np.argsort(~gone, axis=1, kind="stable")[:, -counts.max() :], hidden.device, state)
    whole = _masked(mask, gone, hidden, visit, state)
    return whole.take_along_dim(kept[:, None, :, None], 2).take_along_dim(kept[:, None, None, :], 3)


def _at(tensor: Shaped[Tensor, "... rows token d"], kept: Kept) -> Shaped[Tensor, "... row kept d"]:
    index = kept.to(tensor.device)[..., None]
    return tensor.take_along_dim(index.view(*[1] * (tensor.ndim - 3), *index.shape), -2)


def _among(whole: Float[Tensor, "row token d"], short: Float[Tensor, "row kept d"], kept: Kept) -> Tensor:
    index = kept.to(short.device)[..., None].expand_as(short)
    return whole.to(short).scatter(1, index, short)


def _update(
    cache: Any, kept: Kept, length: int, keys: Cached, values: Cached, *args: Any, **kwargs: Any
) -> tuple[Cached, Cached]:
    """Stand in for a KV cache's `update`. The cache gets each token in its own place, and zeros for the others."""
    whole = []
    for short in (keys, values):
        index = kept.to(short.device)[:, None, :, None].expand_as(short)
        whole.append(short.new_zeros(*short.shape[:2], length, short.shape[3]).scatter(2, index, short))
    cache.update(*whole, *args, **kwargs)
    return keys, values
