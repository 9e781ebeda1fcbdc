"""Ops that measure activations."""

from __future__ import annotations

from typing import Any

from vlmscope.ops import kernels
from vlmscope.ops.base import ANY_PADDING, Op, Place, are_probes, direction_argument
from vlmscope.ops.direction import check_same_model
from vlmscope.ops.rows import refuse_by_row
from vlmscope.ops.shapes import Reduce
from vlmscope.ops.steps import Step
from vlmscope.values import Placeholder


class Mean(Op):
    """Mean pooling over the selected tokens, from `[token, feature]` to `[feature]`."""

    def _steps(self, place: Place) -> list[Step]:
        return self._step(place, kernels.mean, takes=["token"], gives=[], padding=ANY_PADDING)


class Sum(Op):
    """The sum over some axes of one sample's values.

    Args:
        *axes: Their names, such as "token" and "feature". With none, everything is summed.
    """

    axes: tuple[str, ...]

    def __init__(self, *axes: str) -> None:
        if not all(isinstance(axis, str) for axis in axes):
            raise TypeError(f"Sum takes the names of axes, such as 'token' and 'feature', not {axes}.")
        self._set(axes=axes)

    def _steps(self, place: Place) -> list[Step]:
        if not self.axes:
            return Reduce("... ->", "sum")._steps(place)
        # Features go first, which leaves the least to mask where tokens are padded.
        ordered = sorted(self.axes, key=lambda axis: axis != "feature")
        return [self._step(place, kernels.total, takes=[axis], gives=[], padding=ANY_PADDING)[0] for axis in ordered]

    def __repr__(self) -> str:
        return f"Sum({', '.join(map(repr, self.axes))})"


class Norm(Op):
    """The Euclidean norm of each token's vector, from `[token, feature]` to `[token]`."""

    def _steps(self, place: Place) -> list[Step]:
        return self._step(place, kernels.norm, gives=[], padding=ANY_PADDING)


class Dot(Op):
    """The dot product of each token's vector with a direction, `h . direction`.

    Args:
        direction: `[d]`, at the length that it has. A matrix `[rank, d]` gives a value for each row, along `rank`.
    """

    direction: Any

    def __post_init__(self) -> None:
        self._set(direction=direction_argument(self.direction))

    def _steps(self, place: Place) -> list[Step]:
        args = {"weight": self.direction, "bias": 0.0}
        return self._step(place, kernels.affine, args, gives=["rank"], along=["weight"])


class Score(Op):
    """A linear probe's output for each token, `w . h + b`.

    That is the log-odds of the second class, a logit for each class along `feature`, or the predicted value.

    Args:
        probes: What `vs.fit_probes` returned.
        site: Whose probe to apply, if not that of the site being read.
    """

    probes: Any
    site: Any = None

    def __post_init__(self) -> None:
        if not (are_probes(self.probes) or isinstance(self.probes, Placeholder)):
            raise TypeError("Score needs what vs.fit_probes returned. To read along one direction, use Dot.")

    def _steps(self, place: Place) -> list[Step]:
        refuse_by_row(self.probes, "The probes")
        refuse_by_row(self.site, "The probe's site")
        check_same_model("These probes", self.probes, place)
        weight, bias = self.probes.affine(self.site or place.site)
        labels = list(self.probes.classes) if weight.ndim == 2 else None
        return self._step(place, kernels.affine, {"weight": weight, "bias": bias}, along=["weight"], labels=labels)
