"""Attention probabilities, recomputed beside the model's own kernel so that no setting of the model has to change.

They are computed in float32, as fused kernels do inside, and only for the queries and heads that are asked for.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from vlmscope.engine.runtime.checks import overflow_advice, total
from vlmscope.engine.runtime.indexing import on_device
from vlmscope.engine.runtime.job import Attention, State
from vlmscope.ops.steps import rounds_float32, without_autocast

Pattern = Float[Tensor, "row head query key"]
Mixed = Float[Tensor, "row query head d"]
_QKV = ("query", "key", "value")


def attentions_of(args: tuple[Any, ...], kwargs: dict[str, Any], returned: tuple[Mixed, Any]) -> list[Attention]:
    """Describe one call of a kernel, with one entry for each window that flash attention has taken together."""
    module, query, key, value, *rest = args
    output, weights = returned
    kind = module.config._attn_implementation
    queries = query.shape[2]
    keys = key.shape[2]
    mask = rest[0] if rest else kwargs.get("attention_mask")
    is_flash = "flash" in kind
    real = None
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    if is_flash and mask is not None:
        # Its mask marks only the padding, and a static cache has room for more keys than that.
        keys = mask.shape[1]
        real = mask[:, -queries:].bool()
        mask = torch.nn.functional.pad(mask.bool(), (0, key.shape[2] - keys))[:, None, None]
    whole: Attention = {
        "name": type(module).__name__,
        "query": query,
        "key": key,
        "value": value,
        "output": output,
        "weights": weights if kind == "eager" else None,
        "scaling": kwargs.get("scaling") or query.shape[-1] ** -0.5,
        "cap": kwargs.get("softcap"),
        "mask": mask if mask is None else mask[..., : key.shape[2]],
        "real": real,
        "places": np.arange(queries) + (keys - queries if is_flash else 0),
        "is_causal": bool(is_causal and (is_flash or (kind == "sdpa" and mask is None and queries > 1))),
        "window": kwargs.get("sliding_window") if is_flash else None,
    }
    if not is_flash or mask is not None or kwargs.get("cu_seq_lens_q") is None:
        return [whole]
    windows: list[Attention] = []
    for start, stop in pairwise(kwargs["cu_seq_lens_q"].tolist()):
        inputs: Any = {name: tensor[:, :, start:stop] for name, tensor in zip(_QKV, args[1:4], strict=True)}
        windows.append(whole | inputs | {"output": output[:, start:stop], "places": np.arange(stop - start)})
    return windows


def narrowed(
    attention: Attention, rows: np.ndarray | None, heads: np.ndarray | None, queries: np.ndarray | None, state: State
) -> Attention:
    """Return the attention with only those rows, heads and queries. None stands for all."""
    count = attention["query"].shape[1]
    groups = None if heads is None else heads // (count // attention["key"].shape[1])
    picks = {
        "query": (rows, heads, queries),
        "key": (rows, groups),
        "value": (rows, groups),
        "output": (rows, queries, heads),
        "weights": (rows, heads, queries),
        "mask": (rows, heads, queries),
        "real": (rows, queries),
    }
    fields: Any = dict(attention)
    for name, indices in picks.items():
        if fields[name] is None:
            continue
        # The queries go first, since nothing else is as large with all of them.
        for axis, index in reversed(list(enumerate(indices))):
            if index is None or (fields[name].shape[axis] == 1 and name == "mask"):
                continue
            if len(index) and (np.diff(index) == 1).all():  # A copy for every chunk would fragment the host's heap.
                fields[name] = fields[name].narrow(axis, int(index[0]), len(index))
            else:
                fields[name] = fields[name].index_select(axis, on_device(index, fields[name].device, state))
    fields["places"] = fields["places"] if queries is None else fields["places"][queries]
    return fields


def scores_of(attention: Attention) -> Pattern:
    """Return q . k, scaled and perhaps capped, before the mask."""
    # Under autocast, the kernel has rounded its inputs to the dtype of its output.
    query, key = (tensor.to(attention["output"].dtype) for tensor in (attention["query"], attention["key"]))
    grouped = rearrange(_widened(query) * attention["scaling"], "row (g n) q d -> row g n q d", g=key.shape[1])
    with without_autocast(query):
        scores = einsum(grouped, _widened(key), "row g n q d, row g k d -> row g n q k").flatten(1, 2)
    return attention["cap"] * (scores / attention["cap"]).tanh() if attention["cap"] else scores


def normalised(scores: Pattern, attention: Attention, state: State) -> Pattern:
    """Apply the mask and the softmax. A masked key stays so, however low the other scores are."""
    mask = attention["mask"]
    if mask is not None and mask.is_floating_point():
        scores = scores + mask
    allowed = _allowed(attention, state)
    if allowed is not None:
        scores = scores.where(allowed, torch.finfo(scores.dtype).min)
    return scores.softmax(-1)


def require_a_key(scores: Pattern, attention: Attention, state: State) -> None:
    """Refuse scores that are minus infinity at all of a query's keys, as it would then attend to the masked ones."""
    is_ruled_out = scores.detach().isneginf()
    allowed = _allowed(attention, state)
    is_blind = is_ruled_out.all(-1) if allowed is None else (is_ruled_out | ~allowed).all(-1) & allowed.any(-1)
    fault = f"An edit of the scores of {attention['name']} leaves some query no key. Select fewer keys."
    state["checks"].append((torch.where(is_blind.any(), torch.nan, 0.0), fault))


def pattern_of(attention: Attention, scores: Pattern | None, state: State) -> Pattern:
    """Return the probabilities. Eager attention gives its own, and any others are checked against its output."""
    weights = attention["weights"]
    output = attention["output"]
    if weights is not None and scores is None:
        return _widened(weights)
    pattern = normalised(scores_of(attention) if scores is None else scores, attention, state)
    with torch.no_grad():
        recomputed = _mixed(pattern, attention["value"])
        expected = _widened(output)
        # Kernels disagree about padding, and about a query that may see no key.
        allowed = _allowed(attention, state)
        real = attention["real"]
        has_key = None if allowed is None else allowed.any(-1).mT
        is_real = None if real is None else real[..., None]
        for is_compared in (has_key, is_real):
            if is_compared is not None:
                recomputed = recomputed.where(is_compared[..., None], 0)
                expected = expected.where(is_compared[..., None], 0)
        error = (recomputed - expected).norm() / expected.norm().clamp(min=1e-20)
    if torch.finfo(output.dtype).bits > 16:
        tolerance = 0.05 if rounds_float32() else 1e-3
    else:
        # Eager attention in 16 bits rounds its scores, which fused kernels do not.
        tolerance = 0.05 if weights is None else 0.3
    name = attention["name"]
    state["checks"] += [
        (total(expected), f"{name} gave NaN or infinity. {overflow_advice(output.dtype)}"),
        (
            error.where(error <= tolerance, torch.nan),
            f"The scores recomputed for {name} do not give its output. For its pattern, load the model with "
            "attn_implementation='eager'.",
        ),
    ]
    return pattern if weights is None else _widened(weights)


def remixed(attention: Attention, before: Pattern, after: Pattern) -> Mixed:
    """Return the kernel's output for an edited pattern.

    Untouched rows, and a dose of 0, stay exactly as the model's own kernel made them. The others are mixed anew, since
    adding only the change would leave a trace of what was knocked out in the rounding.
    """
    changed = rearrange((after != before).any(-1), "row head q -> row q head 1")
    output = attention["output"]
    return where_changed(changed, _mixed(after, attention["value"]).to(output), output)


def where_changed(is_changed: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Return the values of `old` wherever an edit changed nothing, with the gradient of `new` everywhere."""
    return torch.where(is_changed, new, old.detach() + (new - new.detach()) if new.requires_grad else old)


def _mixed(pattern: Pattern, value: Float[Tensor, "row group key d"]) -> Mixed:
    grouped = rearrange(pattern, "row (g n) q k -> row g n q k", g=value.shape[1])
    with without_autocast(pattern):
        return einsum(grouped, value.to(pattern), "row g n q k, row g k d -> row q g n d").flatten(2, 3)


def _allowed(attention: Attention, state: State) -> Tensor | None:
    """Say which keys each query may see, `[row, head, query, key]` or broadcast to that. None stands for all."""
    mask = attention["mask"]
    key = attention["key"]
    allowed = mask > torch.finfo(mask.dtype).min / 2 if mask is not None and mask.is_floating_point() else mask
    if attention["is_causal"] or attention["window"]:
        places = on_device(attention["places"], key.device, state)[None, None, :, None]
        keys = on_device(np.arange(key.shape[2]), key.device, state)
        reach = attention["window"] or key.shape[2]
        near = (keys > places - reach) & (keys < places + (1 if attention["is_causal"] else reach))
        allowed = near if allowed is None else allowed & near
    return allowed


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
