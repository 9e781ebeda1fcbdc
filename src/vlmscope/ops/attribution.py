"""Ops for a `vs.Grad`, which turn a gradient into each number's share of an effect."""

from __future__ import annotations

from typing import Any

from vlmscope.ops import kernels
from vlmscope.ops.base import ANY_PADDING, Op, Place, Ref
from vlmscope.ops.edits import donor_argument, recorded
from vlmscope.ops.steps import ACTIVATION, Step


class TimesActivation(Op):
    """Gradient times activation, `g * h`, as the op of a `vs.Grad` (Shrikumar et al., 2016).

    Its sum is a first-order estimate of what `Zero` there would lose.
    """

    def _steps(self, place: Place) -> list[Step]:
        args = {"hidden": _activation(self, place)}
        return self._step(place, kernels.times_activation, args, padding=ANY_PADDING)


class Attribution(Op):
    """Attribution patching, `g * (donor - h)`, as the op of a `vs.Grad` (Syed et al., 2023).

    Its sum is a first-order estimate of what `Patch(donors)` would change. That can be far off where the difference is
    large, so confirm what matters with the edit itself.

    Args:
        donors: `Samples` or a `vs.Run`, as in `Patch`, or activations such as their means.
    """

    donors: Any

    def __post_init__(self) -> None:
        self._set(donors=donor_argument(self.donors))

    def _steps(self, place: Place) -> list[Step]:
        args = {"hidden": _activation(self, place), "donor": recorded(self.donors, place)}
        details: Any = {"padding": ANY_PADDING} if isinstance(args["donor"], Ref) else {}
        return self._step(place, kernels.attribution, args, per_token=["donor"], **details)


def _activation(op: Op, place: Place) -> Ref:
    if place.record is None:
        raise ValueError(f"{type(op).__name__} needs the activation beside its gradient, which only a vs.Grad has.")
    return Ref(ACTIVATION)
