"""Two passes that differ only in their pixels. What differs between them depends on the picture."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import PreTrainedModel

from vlmscope.anatomy.discovery.towers import PATHS_HELP
from vlmscope.anatomy.family import Family
from vlmscope.anatomy.observing.observe import Point, Seen, observe, point_of
from vlmscope.anatomy.structure.site import Site


@dataclass(frozen=True)
class Pair:
    """What the two passes have shown at some points."""

    first: Seen
    second: Seen

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        inputs: Iterable[Mapping[str, Any]],
        points: list[Point],
        until: Point | None = None,
    ) -> Pair:
        return cls(*(observe(model, batch, points, until=until) for batch in inputs))

    def activation(self, site: Site) -> Float[Tensor, "... d"]:
        """Return a site's activation in the first pass. A site is its module's first call."""
        return self.first[point_of(site)][0]

    def runs_once(self, site: Site) -> bool:
        calls = self.first.get(point_of(site), [])
        return len(calls) == 1 and calls[0] is not None and calls[0].ndim > 1

    def sees_pixels_again(self, site: Site) -> bool:
        """Say whether the site's module never runs, or is given the picture in a call after its first."""
        point = point_of(site)
        if point not in self.first:
            return True
        later_calls = zip(self.first[point][1:], self.second[point][1:], strict=True)
        return not all(are_equal(*call) for call in later_calls)

    def moved(self, site: Site) -> Bool[np.ndarray, " token"]:
        """Say which of a site's tokens depend on the pixels."""
        first = self.activation(site)
        second = self.second[point_of(site)][0]
        if first.shape != second.shape:
            raise ValueError(
                f"How many tokens {site.name} has depends on the pixels, so there is no fixed token table."
            )
        return (first != second).any(-1).flatten().numpy()

    def difference(self, point: Point) -> Float[Tensor, "..."] | None:
        """Return the first pass's tensor less the second's, or None if those cannot be compared."""
        first = self.first[point][0]
        second = self.second.get(point, [None])[0]
        if first is None or second is None or second.shape != first.shape:
            return None
        return first.float() - second


def are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and torch.equal(first, second)


def entries(sites: Mapping[str, Site]) -> list[Site]:
    """Return the first site of each space that a picture goes through."""
    return [sites[name] for name in ("vision.embed", "projector", "llm.embed") if name in sites]


def refutation(model: PreTrainedModel, family: Family, fault: str) -> ValueError:
    """Return the error for a pass that contradicts the towers which were guessed or given."""
    towers = {"vision": family.vision, "llm": family.llm}
    paths = {name: tower.blocks[0] for name, tower in towers.items() if tower}
    model_type = model.config.model_type
    return ValueError(f"A forward pass refutes {paths} for this {model_type!r} model: {fault}. {PATHS_HELP}")
