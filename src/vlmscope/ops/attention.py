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
    def _matrix_step(self, place: Place, fn: Callable[..., Any], gives: list[str], **details: Any) -> list[Step]:
        if place.site is not None and not place.site.endswith(".pattern"):
            raise ValueError(f"{self} needs attention probabilities: use a site that ends in .pattern.")
        args = details.pop("args", self._field_values())
        # These functions branch on their values, so they cannot be mapped over pieces.
        details["batching"] = "none" if isinstance(args.get("dose"), Ref) else "leading"
        return self._step(place, fn, args, takes=details.pop("takes", ["token", "feature"]), gives=gives, **details)


class _Largest(_OnMatrices):
    k: Any

    def __post_init__(self) -> None:
        self._set(k=count_argument(self.k, "k"))


class _Dosed(_OnMatrices):
    dose: Any = 1.0

    def __post_init__(self) -> None:
        self._set(dose=number_argument(self.dose, "dose"))


class MeanHead(Op):
    """The mean over the attention heads, from `[head, token, feature]` to `[token, feature]`."""

    def _steps(self, place: Place) -> list[Step]:
        return self._step(place, kernels.mean, takes=["head"], gives=[], padding=ANY_PADDING)


class Spectrum(_Largest):
    """The largest eigenvalue moduli of each attention matrix, along `rank`.

    Args:
        k: How many.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._matrix_step(place, mixing.spectrum, ["rank"])


class SpectralGap(_OnMatrices):
    """The spectral gap of each attention matrix, `|lambda_1| - |lambda_2|`, where `lambda_1` is 1 if the rows sum to 1.

    Under a causal mask this is `1 - max(A[i, i], i > 0)`, so one token's attention to itself decides it.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._matrix_step(place, mixing.spectral_gap, [])


class SingularValues(_Largest):
    """The largest singular values of each attention matrix, along `rank`.

    Unlike the eigenvalues of causal attention, they depend on the whole matrix.

    Args:
        k: How many.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._matrix_step(place, mixing.singular_values, ["rank"])


class EffectiveRank(_OnMatrices):
    """The effective rank of each attention matrix (Roy and Vetterli, 2007).

    It is the exponential of the entropy of the singular values' shares: 1 for uniform attention, and n for the
    identity.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._matrix_step(place, mixing.effective_rank, [])


class Entropy(_OnMatrices):
    """The Shannon entropy of each query's attention distribution, `-sum(A log A)`, in nats."""

    def _steps(self, place: Place) -> list[Step]:
        return self._matrix_step(place, mixing.entropy, [], takes=["feature"], padding=ANY_PADDING)


class Stationary(_OnMatrices):
    """The stationary distribution of attention as a Markov chain, `pi` with `pi A = pi`, along `token`.

    Of several, it is the one that a uniform start leads to. Under a causal mask it lies on the first token.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._matrix_step(place, mixing.stationary, ["token"])


class Alignment(_OnMatrices):
    """The cosine of each head's output `O = A V` with its principal component, by three definitions.

    The principal eigenvector is always all ones. "row norms" is the cosine of the rows' lengths with that vector, which
    is high for almost any positive numbers. "mean share" is that of the output with its mean row. "principal" is that
    with `1 pi^T O`, which is the true projection, since the eigenvectors are not orthogonal.

    Each is given for the output and, as its null, for the values before attention, along `feature`.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._matrix_step(
            place, mixing.alignment, ["feature"], args={"values": VALUES}, labels=mixing.ALIGNMENTS
        )


class KeepPrincipal(_Dosed):
    """Keep only the principal component of attention: `A + dose * (1 pi^T - A)`.

    At a dose of 1, all tokens get the same output.

    Args:
        dose: How much of the edit to make, from 0 for none to 1 for all.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._matrix_step(place, mixing.keep_principal, ["token", "feature"], amounts=["dose"])


class RemovePrincipal(_Dosed):
    """Remove the principal component of attention: `A - dose * 1 pi^T`.

    Under a causal mask, that takes the first token's value from every output.

    Args:
        dose: How much of the edit to make, from 0 for none to 1 for all.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._matrix_step(place, mixing.remove_principal, ["token", "feature"], amounts=["dose"])
