"""Run prompts that have a common start as one row, in which each token attends only to its own prompt's.

The model embeds the padded batch as ever. Its tokens are packed before the first block, and every block gets a mask
and positions that are gathered from its own.
"""

from __future__ import annotations

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Shaped
from torch import Tensor

from vlmscope.engine.runtime.indexing import on_device
from vlmscope.engine.runtime.job import Packing, State


def packed(hidden: Float[Tensor, "row column d"], packing: Packing, state: State) -> Float[Tensor, "pack length d"]:
    rows, columns = packing["slots"].shape
    by_branch = rearrange(hidden, "(branch row) column d -> branch (row column) d", row=rows)
    sources = on_device((packing["rows"] * columns + packing["columns"]).ravel(), hidden.device, state)
    taken = by_branch.index_select(1, sources)
    return rearrange(taken, "branch (pack length) d -> (branch pack) length d", pack=len(packing["rows"]))


def packed_positions(positions: Shaped[Tensor, "... row column d"], packing: Packing, state: State) -> Tensor:
    rows = packing["rows"] if positions.shape[-3] > 1 else 0 * packing["rows"]
    sources = on_device((rows * positions.shape[-2] + packing["columns"]).ravel(), positions.device, state)
    return positions.flatten(-3, -2).index_select(-2, sources).unflatten(-2, rows.shape)


def packed_mask(
    mask: Tensor | None, packing: Packing, start: int, device: torch.device, state: State
) -> Shaped[Tensor, "pack 1 query key"]:
    """Make the mask of the queries from `start` on. A key is visible on the query's own prompt, if `mask` allows."""
    slots, rows, columns, padding = (
        on_device(array, device, state)
        for array in (packing["slots"], packing["rows"], packing["columns"], packing["padding"])
    )
    query_rows = rows[:, start:, None]
    query_columns = columns[:, start:, None]
    # Where each key would stand in the query's own row of the padded batch.
    key_columns = padding[query_rows] + (columns - padding[rows])[:, None]
    is_earlier = key_columns <= query_columns
    key_columns = key_columns.clamp(max=slots.shape[1] - 1)
    numbers = torch.arange(rows.numel(), device=device).view(len(rows), 1, -1)
    visible = is_earlier & (slots[query_rows, key_columns] == numbers)
    if mask is None:
        return visible[:, None]
    allowed = mask.to(device)[query_rows.clamp(max=len(mask) - 1), 0, query_columns, key_columns]
    return allowed.where(visible, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)[:, None]


def unpacked_keys(
    keys: Float[Tensor, "pack group length d"], packing: Packing, state: State
) -> Float[Tensor, "row group column d"]:
    """Lay packed keys out by prompt, for the model's own KV cache, from which each prompt is continued apart."""
    by_branch = rearrange(keys, "(branch pack) g length d -> branch g (pack length) d", pack=len(packing["rows"]))
    taken = by_branch.index_select(2, on_device(packing["slots"].ravel(), keys.device, state))
    return rearrange(taken, "branch g (row column) d -> (branch row) g column d", row=len(packing["slots"]))


def last_tokens(hidden: Float[Tensor, "pack tail d"], packing: Packing, state: State) -> Float[Tensor, "row 1 d"]:
    packs, length = packing["rows"].shape
    tail = hidden.shape[1]
    pack, column = np.divmod(packing["slots"][:, -1], length)
    by_branch = rearrange(hidden, "(branch pack) tail d -> branch (pack tail) d", pack=packs)
    taken = by_branch.index_select(1, on_device(pack * tail + column - (length - tail), hidden.device, state))
    return rearrange(taken, "branch row d -> (branch row) 1 d")
