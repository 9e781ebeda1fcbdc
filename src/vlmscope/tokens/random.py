"""Selectors that draw tokens at random for each row, as controls."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Float

from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Called, Picked, as_selector
from vlmscope.tokens.positions import visual


class some(Called):
    """Select visual tokens at random, anew for each row of the data. A tower's sites all get the same.

    Args:
        count: The most tokens to select.
        seed: For the draw.
    """

    count: Any
    seed: Any = 0

    _by_row = True

    def __post_init__(self) -> None:
        self._check(
            lambda count, seed: all(hasattr(n, "__index__") for n in (count, seed)) and count > 0 and seed >= 0,
            "give a whole number of at least 1, and a seed",
        )

    def pick(self, layout: Layout) -> Picked:
        rng = _generator(self.seed, layout)
        return np.isin(np.arange(len(layout)), rng.permutation(np.flatnonzero(visual.pick(layout)))[: self.count])


class matched(Called):
    """Select a random control for another selection: exactly as many tokens, none of which overlaps it in the picture.

    Visual tokens form one region around a random centre, with as many from the tiles and from the thumbnail as the
    selection has, where there is room. Other tokens are drawn from those of their kind. With too few tokens apart from
    the selection, it selects nothing.

    Args:
        other: The selector to match.
        seed: For the draw, which differs from row to row.
    """

    other: Any
    seed: Any = 0

    _by_row = True

    def __post_init__(self) -> None:
        self._set(other=as_selector(self.other))
        self._check(lambda _, seed: hasattr(seed, "__index__") and seed >= 0, "give a whole number as the seed")

    def pick(self, layout: Layout) -> Picked:
        target = self.other.pick(layout)
        rng = _generator(self.seed, layout)
        picked = np.zeros(len(layout), dtype=bool)
        is_placed = ~np.isnan(layout.box[:, 0])
        for image in np.unique(layout.image[target & is_placed]):
            in_image = is_placed & (layout.image == image)
            picked[in_image] = _region_apart(layout.box[in_image], target[in_image], rng)
        for kind in np.unique(layout.kind[target & ~is_placed]):
            alike = (layout.kind == kind) & ~is_placed
            picked[rng.permutation(np.flatnonzero(alike & ~target))[: np.sum(alike & target)]] = True
        return picked & (picked.sum() == target.sum())


def _generator(seed: int, layout: Layout) -> np.random.Generator:
    return np.random.default_rng([seed, layout.number])


def _region_apart(boxes: Float[np.ndarray, "token 4"], target: Picked, rng: np.random.Generator) -> Picked:
    low, high = np.maximum(boxes[:, None, :2], boxes[target, :2]), np.minimum(boxes[:, None, 2:], boxes[target, 2:])
    free = np.flatnonzero(~(high - low > 1e-9).all(-1).any(-1))
    picked = np.zeros(len(boxes), dtype=bool)
    if not len(free):
        return picked
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(-1)
    nearest = free[np.argsort(np.linalg.norm(centres[free] - centres[rng.choice(free)], axis=-1), kind="stable")]
    scales = np.round(np.log2(areas / areas.max()))
    for scale, count in zip(*np.unique(scales[target], return_counts=True), strict=True):
        picked[nearest[scales[nearest] == scale][:count]] = True
    picked[nearest[~picked[nearest]][: target.sum() - picked.sum()]] = True
    return picked
