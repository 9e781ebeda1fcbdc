"""Checks that gather on the device, so that the host waits for them once."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def raise_failed(checks: list[tuple[Tensor, str]]) -> None:
    """Raise the first whose number is not finite. Every copy to the host that was begun earlier is whole afterwards."""
    passed: dict[int, bool] = {}
    for device in {number.device for number, _ in checks}:
        there = [place for place, (number, _) in enumerate(checks) if number.device == device]
        numbers = torch.stack([checks[place][0] for place in there]).tolist()
        passed.update(zip(there, map(math.isfinite, numbers), strict=True))
    failed = [message for place, (_, message) in enumerate(checks) if not passed[place]]
    checks.clear()
    if failed:
        raise ValueError(failed[0])


def total(tensor: Tensor) -> Tensor:
    """Return a number that is finite if all of the tensor's are."""
    return tensor.detach().sum(dtype=torch.float32)


def overflow_advice(dtype: torch.dtype) -> str:
    if dtype == torch.float16:
        return "The model overflows in float16, which ends at 65,504. Load it in bfloat16 or float32, or edit less."
    return "An edit may be too large, or a weight may not be finite."
