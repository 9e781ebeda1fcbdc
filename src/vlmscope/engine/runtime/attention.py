"""Attention probabilities, recomputed beside the model's own kernel so that no setting of the model has to change."""

from __future__ import annotations

from typing import Any

import torch
from einops import einsum, rearrange, repeat
from jaxtyping import Float
from torch import Tensor

Pattern = Float[Tensor, "row head query key"]
Mixed = Float[Tensor, "row query head d"]


def probabilities(
    eager: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Mixed, checks: list[tuple[Tensor, str]]
) -> Pattern:
    """From the arguments and the output of one call to an attention kernel, by the model's own `eager` function."""
    module, query, key, value, *rest = args
    mask = _additive_mask(args, kwargs)
    others = {name: value for name, value in kwargs.items() if name != "attention_mask"}
    mixed, pattern = eager(module, query, key, value, mask, *rest[1:], **others)

    # Kernels disagree about a query that may see no key, which is padding.
    real = 1 if mask is None else (mask > torch.finfo(query.dtype).min / 2).any(-1).transpose(1, 2)[..., None]
    error = ((mixed - output).float().nan_to_num() * real).norm() / output.float().nan_to_num().norm()
    is_off = error > _tolerance(output)
    fault = (
        f"Attention probabilities recomputed for {type(module).__name__} do not give its output. "
        "Load the model with attn_implementation='eager'."
    )
    checks.append((error.detach().nan_to_num().masked_fill(is_off, torch.nan), fault))
    return pattern


def scores_of(
    args: tuple[Any, ...], kwargs: dict[str, Any], pattern: Pattern, checks: list[tuple[Tensor, str]]
) -> Pattern:
    """q . k, scaled and perhaps capped, before the mask. They are checked against the model's own `pattern`."""
    module, query, key = args[:3]
    grouped = rearrange(query.float(), "row (group n) q d -> row group n q d", group=key.shape[1])
    scores = einsum(grouped, key.float(), "row group n q d, row group k d -> row group n q k").flatten(1, 2)
    scores = scores * (kwargs.get("scaling") or query.shape[-1] ** -0.5)
    if cap := kwargs.get("softcap"):
        scores = cap * (scores / cap).tanh()
    error = (normalised(scores, args, kwargs) - pattern).nan_to_num().norm() / pattern.float().nan_to_num().norm()
    fault = f"The scores recomputed for {type(module).__name__} do not give its attention pattern."
    checks.append((error.detach().masked_fill(error > _tolerance(pattern), torch.nan), fault))
    return scores


def normalised(scores: Pattern, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Pattern:
    """The mask and the softmax. A masked key stays so, however low the other scores are."""
    if (mask := _additive_mask(args, kwargs)) is not None:
        mask = mask[..., : scores.shape[-1]]
        scores = torch.where(mask > torch.finfo(mask.dtype).min / 2, scores + mask, torch.finfo(scores.dtype).min)
    return scores.softmax(-1)


def remixed(output: Mixed, before: Pattern, after: Pattern, value: Float[Tensor, "row group key d"]) -> Mixed:
    """Untouched rows, and a dose of 0, stay exactly as the model's own kernel made them.

    The others are mixed anew. Adding only the change would leave a trace of what was knocked out in the rounding.
    """
    value = repeat(value, "row group k d -> row (group n) k d", n=after.shape[1] // value.shape[1])
    changed = rearrange((after != before).any(-1), "row head q -> row q head 1")
    return where_changed(changed, einsum(after, value, "row head q k, row head k d -> row q head d"), output)


def where_changed(is_changed: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """The values of `old` wherever an edit changed nothing, with the gradient of `new` everywhere."""
    return torch.where(is_changed, new, old.detach() + (new - new.detach()) if new.requires_grad else old)


def _additive_mask(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    module, query, key, _, *rest = args
    mask = rest[0] if rest else kwargs.get("attention_mask")
    causal = kwargs.get("is_causal") if kwargs.get("is_causal") is not None else getattr(module, "is_causal", True)
    if mask is None and causal and query.shape[2] > 1 and module.config._attn_implementation == "sdpa":
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()[None, None]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, torch.finfo(query.dtype).min).to(query.dtype)
    return mask


def _tolerance(like: Tensor) -> float:
    return 1e-3 if torch.finfo(like.dtype).bits > 16 else 0.2
