"""Ops that measure activations and attention."""

from __future__ import annotations

from typing import Any

from vlmscope.ops import kernels
from vlmscope.ops.base import Op, Place, are_probes, count_argument, direction_argument
from vlmscope.ops.direction import check_same_model
from vlmscope.ops.steps import Step
from vlmscope.values import Placeholder


class Mean(Op):
    """The mean over the selected tokens."""

    def steps(self, place: Place) -> list[Step]:
        return self.step(place, kernels.mean, takes=["token"], gives=[])


class Norm(Op):
    """The Euclidean length of each vector."""

    def steps(self, place: Place) -> list[Step]:
        return self.step(place, kernels.norm, gives=[])


class Dot(Op):
    """h . direction, at the length the direction has. A matrix gives one value per row, along `rank`."""

    direction: Any

    def __post_init__(self) -> None:
        self._set(direction=direction_argument(self.direction))

    def steps(self, place: Place) -> list[Step]:
        args = {"weight": self.direction, "bias": 0.0}
        return self.step(place, kernels.affine, args, gives=["rank"], along=["weight"])


class Score(Op):
    """What the probe of the site being read says, or the probe of `site` if one is named.

    That is the log-odds of the second class, one logit per class along `feature`, or the predicted value.
    """

    probes: Any
    site: Any = None

    def __post_init__(self) -> None:
        if not (are_probes(self.probes) or isinstance(self.probes, Placeholder)):
            raise TypeError("Score needs what vs.fit_probes returned. To read along one direction, use Dot.")

    def steps(self, place: Place) -> list[Step]:
        check_same_model("These probes", self.probes, place)
        weight, bias = self.probes.affine(self.site or place.site)
        labels = list(self.probes.classes) if weight.ndim == 2 else None
        return self.step(place, kernels.affine, {"weight": weight, "bias": bias}, along=["weight"], labels=labels)


class Spectrum(Op):
    """The k largest eigenvalue moduli of each attention matrix, along `rank`.

    The mean of the heads' spectra is not the spectrum of the mean head. For the second, put
    `Reduce("head query key -> query key", "mean")` first.
    """

    k: Any

    def __post_init__(self) -> None:
        self._set(k=count_argument(self.k, "k"))

    def steps(self, place: Place) -> list[Step]:
        _require_pattern(self, place)
        return self.step(place, kernels.spectrum, self.fields(), takes=["token", "feature"], gives=["rank"])


class SpectralGap(Op):
    """|lambda_1| - |lambda_2| of each attention matrix, where lambda_1 is 1 if the rows sum to 1.

    Under a causal mask this is 1 - max(A[i, i], i > 0): one token's attention to itself decides it.
    """

    def steps(self, place: Place) -> list[Step]:
        _require_pattern(self, place)
        return self.step(place, kernels.spectral_gap, takes=["token", "feature"], gives=[])


def _require_pattern(op: Op, place: Place) -> None:
    if place.site is not None and not place.site.endswith(".pattern"):
        raise ValueError(f"{op} needs attention probabilities: read a site that ends in .pattern.")
