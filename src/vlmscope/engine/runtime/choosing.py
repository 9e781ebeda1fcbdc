"""What every way of choosing tokens needs: each lane's scores, their soundness, and random numbers of its own."""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from vlmscope.engine.runtime.checks import overflow_advice, raise_failed
from vlmscope.engine.runtime.indexing import on_device
from vlmscope.engine.runtime.job import Decoding, Noise, State


def scores_of(
    logits: Float[Tensor, "held vocab"], held: Int[np.ndarray, " held"], ids: Int[Tensor, "lane token"], state: State
) -> tuple[Float[Tensor, "lane vocab"], Bool[Tensor, " lane"]]:
    """Return the logits in float32, with zeros for the lanes that are gone, and which are finite."""
    scores = logits.to(ids.device, torch.float32)
    if len(held) < len(ids):
        scores = scores.new_zeros(len(ids), scores.shape[1]).index_copy_(0, on_device(held, ids.device, state), scores)
    return scores, scores.amax(-1).isfinite()


def soundness(
    is_finite: Bool[Tensor, " lane"], best: Float[Tensor, " lane"], is_done: Bool[Tensor, " lane"]
) -> Bool[Tensor, " 2"]:
    """Return whether every unfinished lane had finite logits, and whether the processors have left each a token."""
    return (torch.stack([is_finite, best > -torch.inf]) | is_done).all(-1)


def raise_if_stuck(flags: np.ndarray, decoding: Decoding, state: State) -> None:
    """Taking the largest of NaN would give some token, and go on."""
    is_finite, has_token = flags
    if is_finite and has_token:
        return
    raise_failed(state["checks"])  # An edit's own check names the cause.
    if not is_finite:
        raise ValueError(f"Generation met NaN or infinity in the logits. {overflow_advice(decoding['dtype'])}")
    raise ValueError(
        "Every token is ruled out at some step. A Contrast's cutoff may have left only tokens that a setting such as "
        "min_new_tokens or suppress_tokens forbids."
    )


def new_noise(seeds: list[int], size: int, device: torch.device) -> Noise:
    """Make the generators for sampling. Rows with one seed get the same numbers, which are drawn once."""
    distinct, sources = np.unique(seeds, return_inverse=True)
    generators = [torch.Generator(device).manual_seed(seed) for seed in distinct.tolist()]
    values = torch.empty(len(distinct), size, dtype=torch.float32, device=device)
    return {"generators": generators, "values": values, "sources": sources}


def redrawn(noise: Noise, state: State) -> Float[Tensor, "row size"]:
    """Return each row's next exponential noise."""
    values = noise["values"]
    for row, generator in zip(values, noise["generators"], strict=True):
        row.exponential_(generator=generator)
    return values.index_select(0, on_device(noise["sources"], values.device, state))
