"""Ops that change activations and keep their shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vlmscope.ops import kernels
from vlmscope.ops.base import (
    ANY_PADDING,
    Op,
    Place,
    Ref,
    activation_argument,
    are_probes,
    direction_argument,
    number_argument,
    of_site,
)
from vlmscope.ops.direction import Direction, as_tensor, check_same_model
from vlmscope.ops.rows import for_each_row, refuse_by_row
from vlmscope.ops.steps import Step
from vlmscope.values import Placeholder, Value

_BASIS = {"basis": (kernels.orthonormal, kernels.orthonormal_pieces)}


class Add(Op):
    """Steer: h + scale * vector. The vector is used at the length it has, and may differ by `head`."""

    vector: Any
    scale: Any = 1.0

    def __post_init__(self) -> None:
        self._set(vector=_vector(self.vector), scale=number_argument(self.scale, "scale"))
        if getattr(getattr(self.vector, "vector", self.vector), "ndim", 1) == 2:
            raise ValueError(
                "Add needs one vector, and this is a subspace. For a multi-class probe, name two classes: "
                "probes.direction(site, toward=..., against=...)."
            )

    def steps(self, place: Place) -> list[Step]:
        return self.step(place, kernels.add, self.fields(), along=["vector"], per_token=["vector"], amounts=["scale"])


class ProjectOut(Op):
    """Remove `dose` of a direction or subspace: h - dose * ((h - center) . u) u, for unit u.

    With no `center` the coordinate along u goes to zero, which may be far from any real activation; the data's mean
    moves it to its average instead. A probe along u reads a constant afterwards by algebra, so that proves nothing
    about the model: refit the probe, or read downstream. Probes, given as `direction` or `center`, stand for those of
    the site that is edited.
    """

    direction: Any
    dose: Any = 1.0
    center: Any = None

    def __post_init__(self) -> None:
        center = (
            self.center
            if self.center is None or are_probes(self.center)
            else activation_argument(self.center, "center")
        )
        self._set(direction=_direction(self.direction), dose=number_argument(self.dose, "dose"), center=center)

    def steps(self, place: Place) -> list[Step]:
        return self.step(
            place,
            kernels.project_out,
            {
                "basis": of_site(self.direction, place),
                "center": of_site(self.center, place, "center"),
                "dose": self.dose,
            },
            prepare=_BASIS,
            along=["basis", "center"],
            per_token=["center"],
            amounts=["dose"],
        )


class Patch(Op):
    """Activation patching: h + dose * ((donor - h) . u) u, or all of `donor - h` with no direction.

    `donors` is data with one row for each sample, or one row for all. The donors run unedited, and the selector must
    pick matching tokens in them. They are read at the site that is edited, or else at `site`. On a bare tensor,
    `donors` is the donor's activations. `direction` may be probes, as in `ProjectOut`.
    """

    donors: Any
    direction: Any = None
    dose: Any = 1.0
    site: Any = None

    def __post_init__(self) -> None:
        self._set(
            donors=donor_argument(self.donors),
            direction=None if self.direction is None else _direction(self.direction),
            dose=number_argument(self.dose, "dose"),
        )

    def steps(self, place: Place) -> list[Step]:
        donor = recorded(self.donors, place, self.site)
        details: Any = {"padding": ANY_PADDING} if self.direction is None and isinstance(donor, Ref) else {}
        return self.step(
            place,
            kernels.patch,
            {"donor": donor, "basis": of_site(self.direction, place), "dose": self.dose},
            prepare=_BASIS,
            along=["basis", "donor"],
            per_token=["donor"],
            amounts=["dose"],
            overwrites=self.direction is None,
            **details,
        )


class Displace(Op):
    """The control for removing or patching a direction: h + dose * ((toward - h) . u) r, for unit u and r.

    Each token moves exactly as far as under `ProjectOut(direction, dose, center=toward)`, or if `toward` is data, as
    under `Patch(toward, direction, dose)`; but it moves along r, which is `along`.
    """

    direction: Any
    along: Any
    toward: Any = 0.0
    dose: Any = 1.0

    def __post_init__(self) -> None:
        self._set(direction=direction_argument(self.direction), along=direction_argument(self.along))
        self._set(toward=donor_argument(self.toward), dose=number_argument(self.dose, "dose"))

    def steps(self, place: Place) -> list[Step]:
        return self.step(
            place,
            kernels.displace,
            {"toward": recorded(self.toward, place), "basis": self.direction, "along": self.along, "dose": self.dose},
            prepare=dict.fromkeys(["basis", "along"], (kernels.unit, kernels.unit_pieces)),
            along=["basis", "along"],
            per_token=["toward"],
            amounts=["dose"],
        )


class Erase(Op):
    """Apply a fitted eraser: any function from `[..., d]` to `[..., d]`.

    One with `proj_left`, `proj_right` and `bias`, as LEACE erasers have, is kept as those tensors, so it follows the
    activations' device and can be saved: h - (h - bias) proj_right^T proj_left^T.
    """

    eraser: Any

    def __post_init__(self) -> None:
        if not isinstance(self.eraser, Value) and (parts := _eraser_parts(self.eraser)):
            self._set(eraser=parts)
        elif not (callable(self.eraser) or isinstance(self.eraser, dict | Placeholder)):
            raise TypeError("Erase needs a fitted eraser that can be called. To remove a direction, use ProjectOut.")

    def steps(self, place: Place) -> list[Step]:
        refuse_by_row(self.eraser, "The eraser")
        if isinstance(self.eraser, Op):
            return self.eraser.steps(place)
        if hasattr(self.eraser, "fingerprint"):
            check_same_model("The eraser", self.eraser, place)
        if parts := self.eraser if isinstance(self.eraser, dict) else _eraser_parts(self.eraser):
            return self.step(place, kernels.erase, parts, along=["read", "center"])
        return self.step(place, self.eraser, takes=None, gives=None, batching="none", custom=True)


class Replace(Op):
    """Overwrite with a number, one vector `[d]`, or one vector for each selected token.

    A labelled array lines up by its dimensions' names, `sample`, `site`, `head`, `token` and `feature`.
    """

    value: Any

    def __post_init__(self) -> None:
        self._set(value=activation_argument(self.value, "value"))

    def steps(self, place: Place) -> list[Step]:
        return self.step(place, kernels.replace, self.fields(), per_token=["value"], overwrites=True)


class Zero(Op):
    """Overwrite with zeros. An attention pattern is not renormalised afterwards."""

    def steps(self, place: Place) -> list[Step]:
        return self.step(place, kernels.replace, {"value": 0.0}, padding=ANY_PADDING, overwrites=True)


@for_each_row
def _vector(value: Any) -> Any:
    """One vector, or one for each head."""
    by_head = "head" in getattr(value, "dims", ()) or getattr(value, "ndim", 0) == 3
    return activation_argument(value, "vector") if by_head else direction_argument(value)


def donor_argument(donors: Any) -> Any:
    return donors if _is_data(donors) else activation_argument(donors, "donor")


def recorded(donors: Any, place: Place, site: Any = None) -> Any:
    """The donors' activations, or a Ref to them if they are data."""
    refuse_by_row(site, "The donors' site")
    if not _is_data(donors):
        if site is not None:
            raise ValueError("site= says where donors are read, and this Patch is given activations, not data.")
        return donors
    if place.record is None:
        raise ValueError("On a bare tensor, Patch needs the donor's activations as a tensor, not its data.")
    return place.record(donors, site)


def _is_data(donors: Any) -> bool:
    return isinstance(donors, Value | Mapping) and not isinstance(donors, Placeholder | Direction)


def _direction(value: Any) -> Any:
    return value if are_probes(value) else direction_argument(value)


def _eraser_parts(eraser: Any) -> dict[str, Any] | None:
    names = {"write": "proj_left", "read": "proj_right", "center": "bias"}
    if not all(hasattr(eraser, part) for part in names.values()):
        return None
    found = {name: getattr(eraser, part) for name, part in names.items()}
    return {name: None if tensor is None else as_tensor(tensor, "eraser") for name, tensor in found.items()}
