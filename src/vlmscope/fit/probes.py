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
    """What `fit_probes` returns. A good score shows that the target is readable, not that the model uses it."""

    task: str
    classes: tuple[Any, ...]
    """Sorted; a binary probe points toward the second. Empty for regression."""
    fits: dict[str, dict[str, Any]]
    """For each site: `weight` and `bias` in activation space, the training mean `center`, and the L2 `penalty`; or from
    AdamW, each repeat's learning `rates` and test `accuracies`."""
    results: dict[str, tuple[tuple[Any, ...], ...]]
    """The rows of the score tables, for `test` and `val`."""
    split: tuple[str, ...]
    model: str | None
    fingerprint: str | None
    pictures: tuple[str, ...] = ()
    """Each sample's `picture_id`, by which a study tells what the probes were fitted on."""

    atomic: ClassVar[bool] = True

    @property
    def sites(self) -> list[str]:
        return list(self.fits)

    @property
    def scores(self) -> pd.DataFrame:
        """Test scores with their 95% interval, and in `null` the mean score of probes fitted to shuffled labels."""
        return pd.DataFrame(list(self.results["test"]), columns=COLUMNS)

    @property
    def validation(self) -> pd.DataFrame:
        """The same on the validation samples. Choose a site by these, and report its test score."""
        return pd.DataFrame(list(self.results["val"]), columns=COLUMNS)

    def direction(self, site: str | None = None, toward: Any = None, against: Any = None) -> Direction:
        """The probe's weights in activation space, w / sigma.

        A multi-class probe gives the subspace of its classes, unless `toward` names one and perhaps `against` another.
        """
        site = self._site(site)
        weight = self.fits[site]["weight"]
        if toward is not None or against is not None:
            if unknown := [label for label in (toward, against) if label is not None and label not in self.classes]:
                raise ValueError(f"{unknown[0]!r} is not one of these probes' classes, {list(self.classes)}.")
            rows = dict(zip(self.classes, weight if weight.ndim == 2 else [-weight / 2, weight / 2], strict=True))
            weight = rows.get(toward, 0) - rows.get(against, 0)
        return Direction(weight, self.model, site, self.fingerprint)

    def center(self, site: str | None = None) -> Float[Tensor, " d"]:
        """The mean training activation, for `ProjectOut(center=...)`."""
        return self.fits[self._site(site)]["center"].clone()

    def affine(self, site: str | None = None) -> tuple[Float[Tensor, "*classes d"], Float[Tensor, "*classes"]]:
        """The weight and bias that `ops.Score` applies."""
        fit = self.fits[self._site(site)]
        return fit["weight"].clone(), fit["bias"].clone()

    def __or__(self, other: Probes) -> Probes:
        """The probes of both, which were fitted to one target at different sites."""
        if any(getattr(self, name) != getattr(other, name) for name in ("task", "classes", "split", "fingerprint")):
            raise ValueError("Probes can be joined only if they have the same model, classes and split.")
        if shared := self.fits.keys() & other.fits.keys():
            raise ValueError(f"Both have a probe at {min(shared)}.")
        results = {part: rows + other.results[part] for part, rows in self.results.items()}
        return self.from_fields(**self.fields() | {"fits": self.fits | other.fits, "results": results})

    def _site(self, site: str | None) -> str:
        if site is None and len(self.fits) == 1:
            return self.sites[0]
        if site not in self.fits:
            fault = "Name the probe's site" if site is None else f"No probe was fitted at {site}"
            raise ValueError(f"{fault}. There are probes at {', '.join(self.sites)}.")
        return site

    def _repr_html_(self) -> str:
        scores = self.scores[self.scores["metric"] == self.scores["metric"][0]]
        classes = f" of {', '.join(map(str, self.classes))}" * bool(self.classes)
        note = "Test scores with their 95% intervals. The null is for shuffled labels."
        return table_view(f"{self.task.capitalize()} probes{classes}", scores, note)

    def __repr__(self) -> str:
        sites = self.sites if len(self.sites) < 4 else [self.sites[0], "...", self.sites[-1]]
        return f"Probes({self.task}, at {', '.join(sites)})"
