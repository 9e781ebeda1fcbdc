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
    kwargs = dict(kwargs)
    mask = rest[0] if rest else kwargs.pop("attention_mask", None)
    causal = kwargs.get("is_causal") if kwargs.get("is_causal") is not None else getattr(module, "is_causal", True)
    if mask is None and causal and query.shape[2] > 1 and module.config._attn_implementation == "sdpa":
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()[None, None]
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0, torch.finfo(query.dtype).min).to(query.dtype)
    mixed, pattern = eager(module, query, key, value, mask, *rest[1:], **kwargs)

    # Kernels disagree about a query that may see no key, which is padding.
    real = 1 if mask is None else (mask > torch.finfo(query.dtype).min / 2).any(-1).transpose(1, 2)[..., None]
    error = ((mixed - output).float().nan_to_num() * real).norm() / output.float().nan_to_num().norm()
    is_off = error > (1e-3 if torch.finfo(output.dtype).bits > 16 else 0.2)
    fault = (
        f"Attention probabilities recomputed for {type(module).__name__} do not give its output. "
        "Load the model with attn_implementation='eager'."
    )
    checks.append((error.nan_to_num().masked_fill(is_off, torch.nan), fault))
    return pattern


def remixed(output: Mixed, before: Pattern, after: Pattern, value: Float[Tensor, "row group key d"]) -> Mixed:
    """Untouched rows, and a dose of 0, stay exactly as the model's own kernel made them.

    The others are mixed anew. Adding only the change would leave a trace of what was knocked out in the rounding.
    """
    value = repeat(value, "row group k d -> row (group n) k d", n=after.shape[1] // value.shape[1])
    changed = rearrange((after != before).any(-1), "row head q -> row q head 1")
    return torch.where(changed, einsum(after, value, "row head q k, row head k d -> row q head d"), output)
