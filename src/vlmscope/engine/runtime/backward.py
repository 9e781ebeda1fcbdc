"""After a pass, take the gradients of its outcomes at the tapped sites and at the learned arguments.

Autograd computes only what leads to those, so no weight gets a gradient and no earlier block is revisited.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from vlmscope.engine.runtime.apply import read
from vlmscope.engine.runtime.job import State, Tapped

GRADIENT = "gradient of "
"""Begins the key under which a learned argument's gradient is filed."""


def differentiate(state: State) -> None:
    for left, (number, outcomes) in reversed(list(enumerate(state["outcomes"].items()))):
        taps = [tap for tap in state["tapped"] if tap["operation"]["backward"] == number]
        inputs = [*(tap["offset"] for tap in taps), *state["learned"].values()]
        outcomes = [outcome for outcome in outcomes if outcome.requires_grad]
        gradients: list[Tensor | None] = [None] * len(inputs)
        if outcomes:
            gradients = [*torch.autograd.grad(outcomes, inputs, retain_graph=left > 0, allow_unused=True)]
        with torch.no_grad():
            for tap in taps:
                _read_gradient(tap, gradients.pop(0), state)
        for name, gradient in zip(state["learned"], gradients, strict=True):
            state["values"].setdefault(GRADIENT + name, []).append(
                {"source": gradient, "pieces": np.arange(0), "samples": np.arange(0)}
            )
    state["tapped"], state["outcomes"], state["activation"] = [], {}, None


def _read_gradient(tap: Tapped, gradient: Tensor | None, state: State) -> None:
    if gradient is None and not tap["operation"]["is_idle"]:
        raise ValueError(
            f"{tap['operation']['label']} has no gradient. Its outcome does not depend on that site, or only through "
            "something that autograd cannot follow, such as an op that detaches or leaves torch."
        )
    state["activation"] = tap["activation"]
    read(tap["operation"], tap["pieces"], tap["offset"].detach() if gradient is None else gradient, state)
