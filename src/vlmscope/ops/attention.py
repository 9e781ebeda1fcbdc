"""Ops on attention probabilities. Each sees one sample's matrices, `[head, query, key]`.

A measure of the mean head is not the mean of the heads' measures. For the first, put `MeanHead()` before it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vlmscope.ops import kernels, mixing
from vlmscope.ops.base import ANY_PADDING, VALUES, Op, Place, Ref, count_argument, number_argument
from vlmscope.ops.steps import Step


class _OnMatrices(Op):
    def matrix_step(self, place: Place, fn: Callable[..., Any], gives: list[str], **details: Any) -> list[Step]:
        if place.site is not None and not place.site.endswith(".pattern"):
            raise ValueError(f"{self} needs attention probabilities: use a site that ends in .pattern.")
        args = details.pop("args", self.fields())
        # These functions branch on their values, so they cannot be mapped over pieces.
        details["batching"] = "none" if isinstance(args.get("dose"), Ref) else "leading"
        return self.step(place, fn, args, takes=details.pop("takes", ["token", "feature"]), gives=gives, **details)


class _Largest(_OnMatrices):
    k: Any

    def __post_init__(self) -> None:
        self._set(k=count_argument(self.k, "k"))


class _Dosed(_OnMatrices):
    dose: Any = 1.0

    def __post_init__(self) -> None:
        self._set(dose=number_argument(self.dose, "dose"))


class MeanHead(Op):
    """The mean over the heads."""

    def steps(self, place: Place) -> list[Step]:
        return self.step(place, kernels.mean, takes=["head"], gives=[], padding=ANY_PADDING)


class Spectrum(_Largest):
    """The k largest eigenvalue moduli of each attention matrix, along `rank`."""

    def steps(self, place: Place) -> list[Step]:
        return self.matrix_step(place, mixing.spectrum, ["rank"])


class SpectralGap(_OnMatrices):
    """|lambda_1| - |lambda_2| of each attention matrix, where lambda_1 is 1 if the rows sum to 1.

    Under a causal mask this is 1 - max(A[i, i], i > 0): one token's attention to itself decides it.
    """

    def steps(self, place: Place) -> list[Step]:
        return self.matrix_step(place, mixing.spectral_gap, [])


class SingularValues(_Largest):
    """The k largest, along `rank`. Unlike the eigenvalues of causal attention, they depend on the whole matrix."""

    def steps(self, place: Place) -> list[Step]:
        return self.matrix_step(place, mixing.singular_values, ["rank"])


class EffectiveRank(_OnMatrices):
    """The exponential of the entropy of the singular values' shares: 1 for uniform attention, n for the identity."""

    def steps(self, place: Place) -> list[Step]:
        return self.matrix_step(place, mixing.effective_rank, [])


class Entropy(_OnMatrices):
    """Of each query's attention, in nats."""

    def steps(self, place: Place) -> list[Step]:
        return self.matrix_step(place, mixing.entropy, [], takes=["feature"], padding=ANY_PADDING)


class Stationary(_OnMatrices):
    """pi with pi A = pi, along `token`: where repeated attention ends up. Under a causal mask, on the first token."""

    def steps(self, place: Place) -> list[Step]:
        return self.matrix_step(place, mixing.stationary, ["token"])


class Alignment(_OnMatrices):
    """How far each head's output O = A V lies along the principal eigenvector, which is always all ones.

    Each of three cosines is given for O and, as its null, for the values V before attention, along `feature`:

    row norms    of the rows' lengths with the ones vector, which is high for almost any positive numbers
    mean share   of X with its mean row, which is |u u^T X| / |X| for unit u
    principal    of X with 1 pi^T X. The eigenvectors are not orthogonal, so this is the true projection.
    """

    def steps(self, place: Place) -> list[Step]:
        return self.matrix_step(place, mixing.alignment, ["feature"], args={"values": VALUES}, labels=mixing.ALIGNMENTS)


class KeepPrincipal(_Dosed):
    """A + dose * (1 pi^T - A). At dose 1 only the output's principal component is left, alike for all tokens."""

    def steps(self, place: Place) -> list[Step]:
        return self.matrix_step(place, mixing.keep_principal, ["token", "feature"], amounts=["dose"])


class RemovePrincipal(_Dosed):
    """A - dose * 1 pi^T. Under a causal mask, that takes the first token's value from every output."""

    def steps(self, place: Place) -> list[Step]:
        return self.matrix_step(place, mixing.remove_principal, ["token", "feature"], amounts=["dose"])
