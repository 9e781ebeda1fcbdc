"""How one pass takes over from another.

A trunk keeps checkpoints of the residual stream, and perhaps each block's keys and values. A later pass lets the model
run as ever, but skips each block before its first fork. At a fork, a copy of the checkpoint joins the activation for
each branch that begins there, and every block after that is entered with its other arguments fitted to those rows.
"""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Shaped
from torch import Tensor

from vlmscope.engine.runtime.job import BlockVisit, SiteVisit, State
from vlmscope.engine.runtime.kv_cache import Cached, cache_name
from vlmscope.engine.runtime.packing import last_tokens, packed, packed_mask, packed_positions, unpacked_keys


def visit_block(module: Any, visit: BlockVisit, state: State) -> None:
    plan = state["plan"]
    if visit["kind"] == "replay":
        module.skip(plan["trunk"]["outputs"][visit["site"]])
    elif visit["kind"] == "skip":
        if plan["decoding"] and visit["in_llm"] and visit["site"] in plan["trunk"]["kv_cache"]:
            _fill_cache(module.inputs[1], visit["site"], state)
        # No other route reads this block's output, so anything of its shape will do until the fork.
        module.skip(module.input)
    elif visit["kind"] == "enter":
        module.inputs = _fitted(module.inputs, visit["site"], state)
    elif visit["kind"] == "compact":
        # Patch embeddings come transposed, and every residual sum and norm would inherit that slow layout.
        module.input = module.input.contiguous()
    elif plan["packing"] and visit["kind"] == "pack":
        module.input = packed(module.input, plan["packing"], state)
    elif plan["packing"] and visit["kind"] == "unpack":
        module.output = last_tokens(module.output, plan["packing"], state)


def joined(visit: SiteVisit, hidden: Float[Tensor, "... d"], state: State) -> Float[Tensor, "... d"]:
    """Return the activation with a copy of the checkpoint for each branch that begins here."""
    checkpoint = state["plan"]["trunk"]["checkpoints"][visit["site"]]
    start = state["plan"]["start"]
    rows = [checkpoint[:, start:] if start else checkpoint] * visit["joining"]
    return torch.cat(rows if visit["starts_from_checkpoint"] else [hidden, *rows])


def _fitted(inputs: Any, site: str, state: State) -> Any:
    """Return a block's arguments for the rows of all the branches so far, and for the tokens from `start` on."""
    hidden, *others = inputs[0]
    kwargs = dict(inputs[1])
    plan = state["plan"]
    if plan["start"]:
        hidden = hidden[:, plan["start"] - plan["length"] :]
    cache = cache_name(kwargs)
    if plan["start"] or plan["records"] or (plan["packing"] and plan["decoding"]):
        kwargs[cache] = SimpleNamespace(update=partial(_update, site, kwargs.get(cache), state))

    for name in ("attention_mask", "position_ids", "position_embeddings"):
        given = kwargs.get(name)
        # With no mask, the kernel would take the first query for the first token.
        if given is not None or (name == "attention_mask" and (plan["start"] or plan["packing"])):
            # Most blocks get the same ones. Holding on to the original keeps its id taken.
            key = (name, id(given), len(hidden), hidden.device)
            if key not in state["on_device"]:
                state["on_device"][key] = given, _fitted_argument(name, given, hidden, state)
            kwargs[name] = state["on_device"][key][1]
    # An encoder's blocks get their mask by position, and Gemma 4's an input of their own.
    return (hidden, *(None if other is None else _repeated(other, len(hidden), 0) for other in others)), kwargs


def _fitted_argument(name: str, given: Any, hidden: Float[Tensor, "row token d"], state: State) -> Any:
    plan = state["plan"]
    if name == "position_embeddings" and isinstance(given, Tensor):
        return _fitted_positions(given, len(hidden), state)
    if name == "position_embeddings":
        return tuple(_fitted_positions(angles, len(hidden), state) for angles in given)
    if given is not None and given.ndim == 2 and name == "attention_mask":
        return _repeated(given, len(hidden), 0)  # A recurrent block's marks only the padding.
    if name == "position_ids":
        return _fitted_positions(given[..., None], len(hidden), state)[..., 0]
    if plan["packing"]:
        mask = packed_mask(given, plan["packing"], plan["start"], hidden.device, state)
    elif given is None:
        mask = torch.ones(1, 1, hidden.shape[1], plan["length"], dtype=torch.bool, device=hidden.device)
        mask = mask.tril(plan["start"])
    else:
        mask = given[..., plan["start"] :, :]
    return _repeated(mask, len(hidden), -4)


def _fitted_positions(positions: Shaped[Tensor, "... row token d"], rows: int, state: State) -> Tensor:
    plan = state["plan"]
    positions = packed_positions(positions, plan["packing"], state) if plan["packing"] else positions
    return _repeated(positions[..., plan["start"] :, :], rows, -3)


def _update(
    site: str, cache: Any, state: State, keys: Cached, values: Cached, *args: Any, **kwargs: Any
) -> tuple[Cached, Cached]:
    """Stand in for a KV cache's `update`. In generation, the model's own `cache` gets all the keys."""
    plan = state["plan"]
    if plan["records"]:
        plan["trunk"]["kv_cache"][site] = keys, values, args
        return keys, values
    start = plan["start"]
    if start:
        earlier_keys, earlier_values, _ = plan["trunk"]["kv_cache"][site]
        keys = _after(earlier_keys[:, :, :start], keys)
        values = _after(earlier_values[:, :, :start], values)
    if cache is not None:
        cache.update(_unpacked(keys, state), _unpacked(values, state), *args, **kwargs)
    return keys, values


def _fill_cache(kwargs: dict[str, Any], site: str, state: State) -> None:
    """Give the model's cache the keys of a block that is skipped, as the tokens to come attend to the prompt there."""
    plan = state["plan"]
    keys, values, args = plan["trunk"]["kv_cache"][site]
    copies = (torch.cat([_unpacked(kept, state)] * plan["copies"]) for kept in (keys, values))
    kwargs[cache_name(kwargs)].update(*copies, *args)


def _unpacked(keys: Cached, state: State) -> Cached:
    packing = state["plan"]["packing"]
    return unpacked_keys(keys, packing, state) if packing else keys


def _after(earlier: Cached, later: Cached) -> Cached:
    by_branch = rearrange(later, "(branch row) group token d -> branch row group token d", row=len(earlier))
    prefix = repeat(earlier, "row group token d -> branch row group token d", branch=len(by_branch))
    return rearrange(torch.cat([prefix, by_branch], dim=-2), "branch row group token d -> (branch row) group token d")


def _repeated(tensor: Shaped[Tensor, "..."], rows: int, dim: int) -> Shaped[Tensor, "..."]:
    return tensor if tensor.shape[dim] in (1, rows) else torch.cat([tensor] * (rows // tensor.shape[dim]), dim)
