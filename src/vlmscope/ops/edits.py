"""Ops that change activations and keep their shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from vlmscope.ops import kernels
from vlmscope.ops.base import (
    ANY_PADDING,
    Op,
    Place,
    Ref,
    Run,
    activation_argument,
    are_probes,
    direction_argument,
    is_trainable,
    number_argument,
    of_site,
)
from vlmscope.ops.direction import Direction, as_tensor, check_same_model
from vlmscope.ops.rows import ByRow, for_each_row, refuse_by_row
from vlmscope.ops.steps import Step
from vlmscope.values import Placeholder, Value

_BASIS = {"basis": (kernels.orthonormal, kernels.orthonormal_pieces)}


class Add(Op):
    """Activation steering: add a vector, `h + scale * vector` (Turner et al., 2023).

    A vector that steers shows what the model can be made to do, and not what it relies on.

    Args:
        vector: `[d]`, at the length that it has. A labelled array may differ by `sample`, `site`, `head` or `token`.
        scale: Its factor: a number, or a `Ref` with one for each token.

    Example:
        >>> ops.Add(torch.tensor([1.0, 0.0]), scale=2)(torch.ones(1, 2))
        tensor([[3., 1.]])
    """

    vector: Any
    scale: Any = 1.0

    def __post_init__(self) -> None:
        self._set(vector=_vector(self.vector), scale=number_argument(self.scale, "scale"))
        cells = self.vector.values if isinstance(self.vector, ByRow) else [self.vector]
        if any(getattr(getattr(cell, "vector", cell), "ndim", 1) == 2 and not _is_by_token(cell) for cell in cells):
            raise ValueError(
                "Add needs one vector, and this is a subspace. For a multi-class probe, name two classes: "
                "probes.direction(site, toward=..., against=...)."
            )

    def _steps(self, place: Place) -> list[Step]:
        args = {"vector": _unlabelled(self.vector), "scale": self.scale}
        return self._step(place, kernels.add, args, along=["vector"], per_token=["vector"], amounts=["scale"])


class Scale(Op):
    """Multiply activations, attention scores or attention probabilities: `factor * h`.

    An attention pattern is not renormalised afterwards.

    Args:
        factor: A number, or a `Ref` with one for each token.
    """

    factor: Any

    def __post_init__(self) -> None:
        self._set(factor=number_argument(self.factor, "factor"))

    def _steps(self, place: Place) -> list[Step]:
        return self._step(place, kernels.scale, self._field_values(), amounts=["factor"], padding=ANY_PADDING)


class ProjectOut(Op):
    """Directional ablation: remove a direction or subspace, `h - dose * ((h - center) . u) u` for unit `u`.

    A probe along `u` must read a constant afterwards, so that proves nothing about the model: refit the probe,
    or read downstream. The name is that of Arditi et al. (2024).

    Args:
        direction: A vector `[d]`, or a subspace `[rank, d]`, which need not be orthonormal. `Probes` stand for the
            direction of whichever site is edited.
        dose: How much of the edit to make, from 0 for none to 1 for all.
        center: `[d]`, or `Probes` for their training mean. With none, the coordinate along `u` goes to zero, which may
            be far from any real activation.

    Example:
        >>> ops.ProjectOut(torch.tensor([2.0, 0.0]), dose=0.5)(torch.tensor([[4.0, 3.0]]))
        tensor([[2., 3.]])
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

    def _steps(self, place: Place) -> list[Step]:
        return self._step(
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
    """Activation patching: replace activations, or their component along a direction, with those of another run.

    That is `h + dose * (donor - h)`, or with a direction `h + dose * ((donor - h) . u) u` (Vig et al., 2020; Geiger et
    al., 2021). An effect shows that the patched part is enough to carry a difference, and not that the model needs it.

    Args:
        donors: `Samples` with one row for each sample, or one row for all. They run unedited, and the selector must
            pick matching tokens in them. Or a `vs.Run`, or the donors' activations themselves, `[token, d]`.
        direction: As in `ProjectOut`.
        dose: How much of the edit to make, from 0 for none to 1 for all.
        site: Where the donors are read, if not at the edited site.

    Example:
        >>> swap = vs.Edit("llm.0", tokens.visual, ops.Patch(data[::-1]))
        >>> model.run(vs.Graph(swap, damage=vs.Read("logits", tokens.last, ops.KL())), data)["damage"].shape
        (2,)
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

    def _steps(self, place: Place) -> list[Step]:
        donor = recorded(self.donors, place, self.site)
        details: Any = {"padding": ANY_PADDING} if self.direction is None and isinstance(donor, Ref) else {}
        return self._step(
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
    """The matched control for removing or patching a direction: `h + dose * ((toward - h) . u) r`.

    Each token moves exactly as far as under `ProjectOut` or `Patch`, but along another direction.

    Args:
        direction: The direction whose removal or patching is matched, `[d]`. At length 1 it is `u`.
        along: The direction to move along, `[d]`. At length 1 it is `r`.
        toward: The `center` of the `ProjectOut`, or the `donors` of the `Patch`.
        dose: How much of the edit to make, from 0 for none to 1 for all.
    """

    direction: Any
    along: Any
    toward: Any = 0.0
    dose: Any = 1.0

    def __post_init__(self) -> None:
        self._set(direction=direction_argument(self.direction), along=direction_argument(self.along))
        self._set(toward=donor_argument(self.toward), dose=number_argument(self.dose, "dose"))

    def _steps(self, place: Place) -> list[Step]:
        return self._step(
            place,
            kernels.displace,
            {"toward": recorded(self.toward, place), "basis": self.direction, "along": self.along, "dose": self.dose},
            prepare=dict.fromkeys(["basis", "along"], (kernels.unit, kernels.unit_pieces)),
            along=["basis", "along"],
            per_token=["toward"],
            amounts=["dose"],
        )


class Erase(Op):
    """Concept erasure: apply a fitted eraser, such as LEACE's (Belrose et al., 2023).

    Args:
        eraser: What `vs.fit_eraser` returned, or any function from `[..., d]` to `[..., d]`. One with `proj_left`,
            `proj_right` and `bias`, as those of `concept-erasure` have, follows the activations' device and can be
            saved.
    """

    eraser: Any

    def __post_init__(self) -> None:
        parts = None if isinstance(self.eraser, Value) else _eraser_parts(self.eraser)
        if parts:
            self._set(eraser=parts)
        elif not (callable(self.eraser) or isinstance(self.eraser, dict | Placeholder)):
            raise TypeError("Erase needs a fitted eraser that can be called. To remove a direction, use ProjectOut.")

    def _steps(self, place: Place) -> list[Step]:
        refuse_by_row(self.eraser, "The eraser")
        if isinstance(self.eraser, Op):
            return self.eraser._steps(place)
        if hasattr(self.eraser, "fingerprint"):
            check_same_model("The eraser", self.eraser, place)
        parts = self.eraser if isinstance(self.eraser, dict) else _eraser_parts(self.eraser)
        if parts:
            return self._step(place, kernels.erase, parts, along=["read", "center"])
        return self._step(place, self.eraser, takes=None, gives=None, batching="none", custom=True)


class Replace(Op):
    """Overwrite activations with given values, as mean ablation does with their mean.

    Args:
        value: A number, one vector `[d]`, or one for each selected token. A labelled array lines up by its dimensions'
            names: `sample`, `site`, `head`, `token` and `feature`. As a score or a logit, `-inf` rules a token out.
    """

    value: Any

    def __post_init__(self) -> None:
        self._set(value=_score_argument(self.value, "value"))

    def _steps(self, place: Place) -> list[Step]:
        return self._step(place, kernels.replace, self._field_values(), per_token=["value"], overwrites=True)


class Zero(Op):
    """Zero ablation: overwrite with zeros.

    An attention pattern is not renormalised afterwards. Zeros may lie far from any real activation, so compare with
    mean ablation.
    """

    def _steps(self, place: Place) -> list[Step]:
        return self._step(place, kernels.replace, {"value": 0.0}, padding=ANY_PADDING, overwrites=True)


class Drop(Op):
    """Token pruning: the LLM's later blocks run as if the selected tokens were gone (Chen et al., 2024).

    The other tokens keep their positions. What they have taken from the dropped ones in earlier blocks stays, so a
    drop that does no harm shows that those tokens are no longer needed, and not that they never were.

    Example:
        >>> prune = vs.Edit(vs.Sweep("after", ["llm.2", "llm.24"]), tokens.visual, ops.Drop())
        >>> model.run(vs.Graph(prune, damage=vs.Read("logits", tokens.last, ops.KL())), data)["damage"].shape
        (2, 2)
    """

    def _steps(self, place: Place) -> list[Step]:
        if place.site is None:
            raise ValueError("Drop changes what later blocks see, so it works only in a graph.")
        return self._step(place, kernels.scale, {"factor": 1.0})


@for_each_row
def _score_argument(value: object, name: str) -> Any:
    """Return an activation's argument in which minus infinity may stand, if it is a plain number or tensor."""
    if isinstance(value, float | Tensor | np.ndarray) and not is_trainable(value):
        is_ruled_out = torch.as_tensor(value).cpu() == -torch.inf
        if is_ruled_out.any():
            finite = as_tensor(torch.as_tensor(value).cpu().masked_fill(is_ruled_out, 0), name)
            return finite.masked_fill(is_ruled_out, -torch.inf)
    return activation_argument(value, name)


@for_each_row
def _vector(value: object) -> Any:
    """Check one vector, or one for each head or token. The last keeps its labels, which tell it from a subspace."""
    if _is_by_token(value):
        return xr.DataArray(activation_argument(value, "vector").numpy(), dims=("token", "feature"))
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 1 and (value == -torch.inf).any():
        return _score_argument(value, "vector")
    by_head = "head" in getattr(value, "dims", ()) or getattr(value, "ndim", 0) == 3
    return activation_argument(value, "vector") if by_head else direction_argument(value)


def _is_by_token(value: Any) -> bool:
    return set(getattr(value, "dims", ())) == {"token", "feature"} and value.sizes["token"] > 1


@for_each_row
def _unlabelled(vector: Any) -> Any:
    return as_tensor(vector, "vector") if _is_by_token(vector) else vector


def donor_argument(donors: Any) -> Any:
    return donors if _is_data(donors) else activation_argument(donors, "donor")


def recorded(donors: Any, place: Place, site: Any = None) -> Any:
    """Return the donors' activations, or a Ref to them if the donors are data."""
    refuse_by_row(site, "The donors' site")
    if not _is_data(donors):
        if site is not None:
            raise ValueError("site= says where donors are read, and this Patch is given activations, not data.")
        return donors
    if place.record is None:
        raise ValueError("On a bare tensor, Patch needs the donor's activations as a tensor, not its data.")
    return place.record(donors, site)


def _is_data(donors: Any) -> bool:
    is_table = isinstance(donors, Value | Mapping) and not isinstance(donors, Placeholder | Direction)
    return is_table or isinstance(donors, Run)


def _direction(value: object) -> Any:
    return value if are_probes(value) else direction_argument(value)


def _eraser_parts(eraser: Any) -> dict[str, Any] | None:
    names = {"write": "proj_left", "read": "proj_right", "center": "bias"}
    if not all(hasattr(eraser, part) for part in names.values()):
        return None
    parts = {name: getattr(eraser, part) for name, part in names.items()}
    return {name: None if tensor is None else as_tensor(tensor, "eraser") for name, tensor in parts.items()}
