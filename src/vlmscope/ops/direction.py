"""A direction in activation space that remembers where it came from."""

from __future__ import annotations

import re
from typing import Any, ClassVar

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from vlmscope.storage import Saveable

QUANTISED = "quantised "
"""Begins the fingerprint of quantised weights."""


class Direction(Saveable):
    """A direction or a subspace in activation space, which remembers the model and the site that it was found in.

    It works at any site of that model and is refused on another; to try it there all the same, pass `.vector`.
    Directions can be added, negated and scaled.

    Args:
        vector: A vector `[d]`, or the rows `[rank, d]` that span a subspace.
        model: The model's name.
        site: Where it was found.
        fingerprint: A digest of the model's weights, as in a result's attributes.
    """

    vector: Float[Tensor, "*rank d"]
    model: str | None = None
    site: str | None = None
    fingerprint: str | None = None

    atomic: ClassVar[bool] = True

    def __post_init__(self) -> None:
        vector = as_tensor(by_name(self.vector, "direction", per_token=False), "direction")
        if vector.ndim not in (1, 2) or not vector.numel():
            raise ValueError(f"A direction is a vector [d] or a subspace [rank, d], not shape {list(vector.shape)}.")
        if not vector.any(dim=-1).all() and not (vector.ndim == 1 and getattr(self.vector, "requires_grad", False)):
            raise ValueError(
                f"The direction {'is zero' if vector.ndim == 1 else 'has a zero row'}, so it points nowhere. "
                "For a baseline, use a real direction with a dose or scale of 0."
            )
        self._set(vector=vector)

    def __mul__(self, scale: float) -> Direction:
        return Direction(self.vector * scale, self.model, self.site, self.fingerprint)

    __rmul__ = __mul__

    def __neg__(self) -> Direction:
        return self * -1

    def __add__(self, other: Direction) -> Direction:
        """Add two directions. The sum keeps their site only if both have that one."""
        if not isinstance(other, Direction):
            return NotImplemented
        check_same_model("The other direction", other, self)
        if other.vector.shape != self.vector.shape:
            raise ValueError(
                f"Directions of shapes {list(self.vector.shape)} and {list(other.vector.shape)} do not add."
            )
        site = self.site if self.site == other.site else None
        return Direction(
            self.vector + other.vector, self.model or other.model, site, self.fingerprint or other.fingerprint
        )

    def __radd__(self, other: int) -> Direction:
        """Add to the 0 that `sum` starts from."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: Direction) -> Direction:
        return self + -other

    def __truediv__(self, scale: float) -> Direction:
        return self * (1 / scale)

    def unit(self) -> Direction:
        """Normalise it.

        Returns:
            The same direction at length 1; of a subspace, each row at length 1.
        """
        vector = self.vector / self.vector.norm(dim=-1, keepdim=True)
        return Direction(vector, self.model, self.site, self.fingerprint)


def as_tensor(value: object, name: str) -> Float[Tensor, "..."]:
    """Return a finite copy on the CPU, in float32 or better, that later changes to the original cannot reach."""
    if not isinstance(value, Tensor):
        array = np.array(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"The {name} must be a tensor or an array of numbers, not {type(value).__name__}.")
        value = torch.from_numpy(array)
    tensor = value.detach().to("cpu", torch.promote_types(value.dtype, torch.float32), copy=True)
    if not tensor.isfinite().all():
        raise ValueError(f"The {name} holds NaN or infinity.")
    return tensor


def by_name(value: object, name: str, per_token: bool) -> Any:
    """Put a labelled array's axes where an op expects them: `[head, token, feature]` or `[rank, feature]`.

    Any other value, and an array whose dimensions xarray has merely numbered, is taken as it lies.
    """
    if not isinstance(value, xr.DataArray) or all(re.fullmatch(r"dim_\d+", str(dim)) for dim in value.dims):
        return value
    value = value.squeeze([dim for dim, size in value.sizes.items() if size == 1 and dim not in ("head", "feature")])
    is_vector = value.ndim == 1 and value.dims[0] not in ("sample", "site", "head", "token")
    if is_vector or not value.ndim:
        return value
    others = [dim for dim in value.dims if dim not in ("head", "token", "feature")]
    wrong = (
        others
        if per_token
        else [dim for dim in value.dims if dim in ("sample", "site", "head") and value.sizes[dim] > 1]
    )
    if wrong:
        raise ValueError(
            f"The {name} has a {wrong[0]!r} dimension, which the op would take for "
            f"{'tokens' if per_token else 'the vectors of a subspace'}. Pick one with .sel(), average over it, make it "
            "a vs.Sweep, or if that is what you mean, pass .values."
        )
    if "feature" not in value.dims:
        if per_token:
            raise ValueError(f"The {name} has the dimensions {value.dims}, and needs one named 'feature'.")
        return value
    if per_token and "head" in value.dims and "token" not in value.dims:
        value = value.expand_dims("token")
    return value.transpose("head", ..., "feature", missing_dims="ignore")


def is_same_model(*models: tuple[str | None, str | None]) -> bool:
    """Say whether two pairs of a name and a fingerprint mean one model.

    Weights decide, since one model can have many names and one name many. The name has to do where weights are on a
    server, or differ because they are quantised.
    """
    (name, weights), (other_name, other_weights) = models
    if weights and other_weights and (weights == other_weights or QUANTISED not in weights + other_weights):
        return weights == other_weights
    return not (name and other_name) or name == other_name


def check_same_model(what: str, fitted: Any, place: Any) -> None:
    if not is_same_model((fitted.model, fitted.fingerprint), (place.model, place.fingerprint)):
        weights = " with other weights" if fitted.model == place.model else ""
        raise ValueError(
            f"{what} came from another model: {fitted.model}, and this is {place.model}{weights}. "
            "Fit it on this model, or pass a direction's .vector to carry it over on purpose."
        )
