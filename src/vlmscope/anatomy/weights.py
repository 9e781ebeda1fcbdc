"""What a linear layer or a norm computes, as plain float32 tensors.

A layer may be quantised, offloaded or under an adapter, and a norm may add 1 to its weight. So whatever is not a plain
`nn.Linear` is asked: it is called on a few vectors, and the result is tried on another.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vlmscope.anatomy import tolerances
from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.observing.observe import evaluating, input_device
from vlmscope.anatomy.observing.precision import in_float32

_LARGE = 2.0**10
"""An input beside which a norm's epsilon is small."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with `is_centred` a layer norm: `gain * x / deviation + bias`."""

    gain: Float[Tensor, " d"]
    bias: Float[Tensor, " d"]
    eps: float
    is_centred: bool

    def centred(self, hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        return hidden - hidden.mean(-1, keepdim=True) if self.is_centred else hidden

    def deviation(self, hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... 1"]:
        return (self.centred(hidden).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def normalised(self, hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        return self.centred(hidden) / self.deviation(hidden)


def norm_at(anatomy: Anatomy, path: str, width: int) -> Norm:
    module = anatomy.model.get_submodule(path)
    device = _device_of(anatomy, module)
    signs = 1 - 2 * (torch.arange(width, device=device) % 2.0)
    trial = 1 + torch.randn(width, generator=torch.Generator().manual_seed(0)).to(device)
    inputs = torch.stack([0 * signs, _LARGE * signs, _LARGE * signs.abs(), trial])
    with torch.no_grad(), in_float32(anatomy.model):
        bias, of_signs, of_ones, of_trial = module(inputs[None])[0].float().to(device)

    eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", 0.0)
    gain = (of_signs - bias) * signs * (1 + eps / _LARGE**2) ** 0.5
    norm = Norm(gain, bias, eps, is_centred=bool((of_ones - bias).norm() < (of_signs - bias).norm() / 2))
    if not (gain * norm.normalised(trial) + bias - of_trial).norm() <= tolerances.FLOAT32 * of_trial.norm():
        raise ValueError(f"{path} is neither an RMS norm nor a layer norm, so what passes through it cannot be split.")
    return norm


def linear_at(anatomy: Anatomy, path: str) -> tuple[Float[Tensor, "out in"], Float[Tensor, " out"]]:
    """Return a layer's weight and bias. A plain layer's weight is its own, in its own dtype."""
    module = anatomy.model.get_submodule(path)
    if anatomy.is_plain_linear(module):
        weight = module.weight.detach()
        return weight, weight.new_zeros(len(weight)) if module.bias is None else module.bias.detach()

    # Gemma 4 wraps each projection in a module that clips it.
    width = getattr(module, "linear", module).in_features
    units = torch.eye(width + 1, width, dtype=anatomy.model.dtype, device=_device_of(anatomy, module))
    with torch.no_grad(), evaluating(module):
        outputs = module(units[None])[0].float()
    # The last of the inputs is zero.
    return (outputs[:-1] - outputs[-1]).T, outputs[-1]


def _device_of(anatomy: Anatomy, module: nn.Module) -> torch.device:
    return next((weight.device for weight in module.parameters() if not weight.is_meta), input_device(anatomy.model))
