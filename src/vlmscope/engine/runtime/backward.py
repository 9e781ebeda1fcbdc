"""After a pass, take the gradients of its outcomes at the tapped sites and at the learned arguments.

Autograd computes only what leads to those, so no weight gets a gradient and no earlier block is revisited.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from vlmscope.engine.runtime.apply import read
from vlmscope.engine.runtime.indexing import put, subset, take
from vlmscope.engine.runtime.job import State, Tapped

GRADIENT = "gradient of "
"""Begins the key under which a learned argument's gradient is filed."""
Terms = dict[tuple[str, int, int], list[Tensor]]
"""Gradients that wait to be added up, by the read's key, the main sequence and the tile."""


def differentiate(state: State) -> None:
    for left, (number, outcomes) in reversed(list(enumerate(state["outcomes"].items()))):
        taps = [tap for tap in state["tapped"] if tap["operation"]["backward"] == number]
        inputs = [*(tap["offset"] for tap in taps), *state["learned"].values()]
        outcomes = [outcome for outcome in outcomes if outcome.requires_grad]
        gradients: list[Tensor | None] = [None] * len(inputs)
        if outcomes:
            gradients = [*torch.autograd.grad(outcomes, inputs, retain_graph=left > 0, allow_unused=True)]
        with torch.no_grad():
            terms: Terms = {}
            for tap in taps:
                _read_gradient(tap, gradients.pop(0), terms, state)
        for name, gradient in zip(state["learned"], gradients, strict=True):
            state["values"].setdefault(GRADIENT + name, []).append(
                {"source": gradient, "pieces": np.arange(0), "samples": np.arange(0)}
            )
    state["tapped"] = []
    state["outcomes"] = {}
    state["activation"] = None


def _read_gradient(tap: Tapped, gradient: Tensor | None, terms: Terms, state: State) -> None:
    if gradient is None and not tap["operation"]["is_idle"]:
        raise ValueError(
            f"{tap['operation']['label']} has no gradient. Its outcome does not depend on that site, or only through "
            "something that autograd cannot follow, such as an op that detaches or leaves torch."
        )
    state["activation"] = tap["activation"]
    gradient = tap["offset"].detach() if gradient is None else gradient
    pieces = tap["pieces"]
    is_main = pieces["sample"] == pieces["main"]
    if terms or not is_main.all():
        gradient = _summed_over_sequences(tap, gradient, terms, state)
        pieces = subset(pieces, is_main)
    read(tap["operation"], pieces, gradient, state)


def _summed_over_sequences(tap: Tapped, gradient: Tensor, terms: Terms, state: State) -> Tensor:
    """Add to each main sequence's gradient those of the same tokens in its sample's other sequences.

    A tower may visit its images one by one, so the terms wait for the tap of the main sequence, which comes last.
    """
    pieces = tap["pieces"]
    keys = tap["operation"]["result_keys"]
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    summed = gradient.to(dtype, memory_format=torch.contiguous_format, copy=True).contiguous()
    for number in range(len(pieces["row"])):
        piece = subset(pieces, np.array([number]))
        owner = (keys[pieces["member"][number]], int(pieces["main"][number]), int(pieces["tile"][number]))
        if pieces["sample"][number] != pieces["main"][number]:
            terms.setdefault(owner, []).append(take(summed, piece, state))
        elif owner in terms:
            total = take(summed, piece, state)
            # Another sequence has the first of the main one's tokens, and of its keys.
            for term in terms.pop(owner):
                total[..., : term.shape[-2], : term.shape[-1]] += term
            put(summed, piece, total, state)
    return summed
