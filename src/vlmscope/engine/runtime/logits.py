"""Logits in float32 from a model that computes in 16 bits.

Near 20, bfloat16 moves in steps of 1/8, which is more than most heads add to an answer. So the head is applied once
more to the same input. The model goes on with its own logits, and so generates what it would have.
"""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.engine.runtime.job import Head, Unembedding
from vlmscope.ops.steps import without_autocast

_WEIGHTS_AT_ONCE = 2**26
"""So many of the head's weights are held in float32 at a time."""


def logits_of(model: Any, module: Any, head: Head | None) -> Float[Tensor, "... vocab"]:
    """Return the logits in the module's output, without their rounding if `head` says how they were made."""
    if head is None:
        return module.output.logits
    linear = model.get(head["path"])
    hidden = linear.input
    is_rounded = linear.output.element_size() < 4
    logits = module.output.logits
    if not is_rounded or hidden.shape[:-1] != logits.shape[:-1] or linear._module.out_features != logits.shape[-1]:
        return logits
    spacing = torch.finfo(torch.bfloat16).eps
    rounded = logits.float()
    with torch.no_grad(), without_autocast(hidden):
        exact = _scaled(_linear_in_float32(hidden, linear._module).to(rounded.device), head)
        # Where the model has done more to a logit than is known here, such as ruling it out, its own value stands.
        correction = exact - rounded
        correction = correction.where(correction.abs() <= spacing * (4 * exact.abs() + 4), 0)
    return rounded + correction


def unembed(model: Any, parts: Unembedding | None, hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... vocab"]:
    """Decode a residual stream as if it were the last block's. A trace does not see the calls of these modules."""
    assert parts is not None
    head = parts["head"]
    linear = model.get(head["path"])
    normed = hidden.to(parts["dtype"])
    if parts["norm"]:
        normed = model.get(parts["norm"])(normed)
    logits = _linear_in_float32(normed, linear._module) if head["is_plain"] else linear(normed)
    return _scaled(logits.to(hidden), head)


def _scaled(logits: Float[Tensor, "... vocab"], head: Head) -> Float[Tensor, "... vocab"]:
    logits = logits if head["scale"] == 1 else logits * head["scale"]
    return head["cap"] * (logits / head["cap"]).tanh() if head["cap"] else logits


def _linear_in_float32(hidden: Float[Tensor, "... d"], linear: Any) -> Float[Tensor, "... vocab"]:
    rows_at_once = max(_WEIGHTS_AT_ONCE // linear.in_features, 1)
    hidden = hidden.to(linear.weight.device, torch.float32)
    parts = [torch.nn.functional.linear(hidden, rows.float()) for rows in linear.weight.split(rows_at_once)]
    logits = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    return logits if linear.bias is None else logits + linear.bias.float()
