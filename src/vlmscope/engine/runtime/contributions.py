"""What each attention head adds to the residual stream."""

from __future__ import annotations

from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from vlmscope.ops.steps import without_autocast


def contributions(
    heads: Float[Tensor, "row token inner"], weight: Float[Tensor, "d inner"], count: int
) -> Float[Tensor, "row token head d"]:
    """Return W_O z for each head, without the bias, which belongs to no head."""
    by_head = rearrange(heads, "row token (head n) -> row token head n", head=count)
    matrices = rearrange(weight, "d (head n) -> head n d", head=count)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    with without_autocast(heads):
        return einsum(by_head.to(dtype), matrices.to(dtype), "row token head n, head n d -> row token head d")


def gain_of(model: Any, gain: tuple[str, str, float, float] | None, output: Float[Tensor, "row token d"]) -> Tensor:
    """Return what the block multiplies each number of its attention's output by."""
    if gain is None:
        return output.new_ones(1, dtype=torch.float32)
    kind, path, eps, offset = gain
    weight = model.get_parameter(path).float() + offset
    if kind == "norm":
        return weight * (output.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return weight.tanh() if kind == "gate" else weight
