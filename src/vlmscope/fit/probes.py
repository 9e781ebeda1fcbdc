"""Fitted linear probes, one for each site."""

from __future__ import annotations

from typing import Any, ClassVar

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from vlmscope.ops import Direction
from vlmscope.storage import Saveable
from vlmscope.views import table_view

COLUMNS = ["site", "metric", "value", "low", "high", "null"]


class Probes(Saveable):
    """Linear probes for one target, one at each site. `vs.fit_probes` makes them, and `a | b` joins two sets.

    A good score shows that the target is readable, and not that the model uses it.

    Attributes:
        task: "binary", "multiclass" or "regression".
        classes: In sorted order; a binary probe points toward the second. Empty for regression.
        fits: For each site: `weight` and `bias` in activation space, the training mean `center`, and the L2 `penalty`;
            or from AdamW, each repeat's learning `rates` and test `accuracies`.
        split: Each sample's side of the split.
        pictures: Each sample's `picture_id`, by which a study tells what the probes were fitted on.
    """

    task: str
    classes: tuple[Any, ...]
    fits: dict[str, dict[str, Any]]
    results: dict[str, tuple[tuple[Any, ...], ...]]
    split: tuple[str, ...]
    model: str | None
    fingerprint: str | None
    pictures: tuple[str, ...] = ()

    atomic: ClassVar[bool] = True

    @property
    def sites(self) -> list[str]:
        """The sites that have a probe."""
        return list(self.fits)

    @property
    def scores(self) -> pd.DataFrame:
        """The test scores by `site` and `metric`: the `value`, its 95% interval, and the `null` of shuffled labels."""
        return pd.DataFrame(list(self.results["test"]), columns=COLUMNS)

    @property
    def validation(self) -> pd.DataFrame:
        """The same on the validation samples. Choose a site by these, and report its test score."""
        return pd.DataFrame(list(self.results["val"]), columns=COLUMNS)

    def direction(self, site: str | None = None, toward: Any = None, against: Any = None) -> Direction:
        """Get a probe's weights in activation space, `w / sigma`.

        Args:
            site: The probe's site, which may be left out if there is only one.
            toward: A class to point toward.
            against: A class to point away from.

        Returns:
            A direction `[d]`; or for several classes, with none named, their subspace `[class, d]`.
        """
        site = self._site(site)
        weight = self.fits[site]["weight"]
        if toward is not None or against is not None:
            unknown = [label for label in (toward, against) if label is not None and label not in self.classes]
            if unknown:
                raise ValueError(f"{unknown[0]!r} is not one of these probes' classes, {list(self.classes)}.")
            rows = dict(zip(self.classes, weight if weight.ndim == 2 else [-weight / 2, weight / 2], strict=True))
            weight = rows.get(toward, 0) - rows.get(against, 0)
        return Direction(weight, self.model, site, self.fingerprint)

    def center(self, site: str | None = None) -> Float[Tensor, " d"]:
        """Get the mean training activation, for `ops.ProjectOut`.

        Args:
            site: The probe's site, which may be left out if there is only one.

        Returns:
            A vector `[d]`.
        """
        return self.fits[self._site(site)]["center"].clone()

    def affine(self, site: str | None = None) -> tuple[Float[Tensor, "*classes d"], Float[Tensor, "*classes"]]:
        """Get the weight and the bias that `ops.Score` applies.

        Args:
            site: The probe's site, which may be left out if there is only one.

        Returns:
            The weight `[d]` and a scalar, or for several classes `[class, d]` and `[class]`.
        """
        fit = self.fits[self._site(site)]
        return fit["weight"].clone(), fit["bias"].clone()

    def __or__(self, other: Probes) -> Probes:
        """Return the probes of both, which were fitted to one target at different sites."""
        if any(getattr(self, name) != getattr(other, name) for name in ("task", "classes", "split", "fingerprint")):
            raise ValueError("Probes can be joined only if they have the same model, classes and split.")
        shared = self.fits.keys() & other.fits.keys()
        if shared:
            raise ValueError(f"Both have a probe at {min(shared)}.")
        results = {part: rows + other.results[part] for part, rows in self.results.items()}
        return self._from_fields(**self._field_values() | {"fits": self.fits | other.fits, "results": results})

    def _site(self, site: str | None) -> str:
        if site is None and len(self.fits) == 1:
            return self.sites[0]
        if site not in self.fits:
            fault = "Name the probe's site" if site is None else f"No probe was fitted at {site}"
            raise ValueError(f"{fault}. There are probes at {', '.join(self.sites)}.")
        return site

    def _repr_html_(self) -> str:
        scores = self.scores[self.scores["metric"] == self.scores["metric"][0]]
        classes = f" of {', '.join(map(str, self.classes))}" if self.classes else ""
        note = "Test scores with their 95% intervals. The null is for shuffled labels."
        return table_view(f"{self.task.capitalize()} probes{classes}", scores, note)

    def __repr__(self) -> str:
        sites = self.sites if len(self.sites) < 4 else [self.sites[0], "...", self.sites[-1]]
        return f"Probes({self.task}, at {', '.join(sites)})"
