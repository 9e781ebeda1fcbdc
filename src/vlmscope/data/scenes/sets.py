"""Drawn street scenes, as samples."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from vlmscope.data.samples import Samples
from vlmscope.data.scenes.actors import Pen
from vlmscope.data.scenes.canvas import SIZE, Canvas
from vlmscope.data.scenes.categories import CATEGORIES, Category
from vlmscope.data.scenes.picture_rows import Row, collect
from vlmscope.data.scenes.street import TOWNS, WEATHER, street

DISTANCES = (5, 10, 20, 30, 40, 50)


def counterfactuals(
    category: str,
    per_class: int = 40,
    distances: Sequence[float] | float | None = None,
    seed: int = 0,
    *,
    maps: bool = False,
    folder: str | Path | None = None,
) -> Samples:
    """Draw counterfactual street scenes, which differ in one concept and are identical outside its objects.

    The categories are those of "Probing Visual Concepts in Lightweight Vision-Language Models for Automated Driving".
    What holds for drawings need not hold for photographs.

    Args:
        category: One of `CATEGORIES`, such as "presence-1".
        per_class: How many streets to draw at each distance. Each is drawn once for every class.
        distances: Of the objects, in metres. By default 5, 10, 20, 30, 40 and 50.
        seed: For the streets.
        maps: Whether to add the objects' `mask`, and `depth` in metres.
        folder: Where to keep the pictures as files, which a set of over 4 GB needs.

    Returns:
        Samples with `label`, `distance`, `weather` and `town`. One street's pictures share a `twin`, and the `split`
        goes by town. The `prompt` is the bare question, and `instruction` also lists the possible answers.
    """
    name = str(category).strip().lower()
    if name not in CATEGORIES:
        raise ValueError(f"There is no category {category!r}. They are {', '.join(CATEGORIES)}.")
    kind = CATEGORIES[name]
    if not hasattr(per_class, "__index__") or per_class < 1:
        raise ValueError(f"per_class must be a whole number of at least 1, not {per_class!r}.")
    given = [d for d in DISTANCES if d >= kind.nearest] if distances is None else np.ravel(distances).tolist()
    if not given or len(set(given)) < len(given) or not all(kind.nearest <= d <= DISTANCES[-1] for d in given):
        raise ValueError(
            f"The distances of {name} must be different numbers from {kind.nearest} m, where all of it is in view, "
            f"to {DISTANCES[-1]} m. These are {given}."
        )

    def rows() -> Iterator[Row]:
        for twin, (distance, number) in enumerate(product(given, range(per_class))):
            # A street depends on nothing else, so that a larger set holds every picture of a smaller one.
            rng = np.random.default_rng([seed, list(CATEGORIES).index(name), round(1000 * distance), number])
            town = list(TOWNS)[number % len(TOWNS)]
            weather = list(WEATHER)[rng.integers(len(WEATHER))]
            shared = {"distance": distance, "town": town, "weather": weather, "split": TOWNS[town].split, "twin": twin}
            empty, half = street(rng, TOWNS[town], WEATHER[weather])
            for row in _twins(kind, empty, half, distance, rng, maps):
                yield row | {"prompt": kind.question, "instruction": kind.instruction} | shared

    return collect(rows(), len(given) * per_class * len(kind.answers) * SIZE**2 * (4 + 5 * maps), folder)


def pedestrians(twins: int = 40, seed: int = 0, maps: bool = False) -> Samples:
    """Draw a quick set of streets with and without a pedestrian 5 to 12 m ahead, in one town and weather.

    Args:
        twins: How many streets. Each is drawn without the pedestrian and then with.
        seed: For the streets.
        maps: Whether to add the objects' `mask`, and `depth` in metres.

    Returns:
        Samples with `label` (no or yes), `twin`, `distance` and a bare question, and no split.
    """

    def rows() -> Iterator[Row]:
        kind = CATEGORIES["presence-1"]
        for twin, rng in enumerate(np.random.default_rng(seed).spawn(twins)):
            empty, half = street(rng, TOWNS["town-01"], WEATHER["clear"])
            distance = round(rng.uniform(5, 12), 1)
            for row in _twins(kind, empty, half, distance, rng, maps):
                yield {"image": None, "prompt": kind.question} | row | {"twin": twin, "distance": distance}

    return collect(rows())


def _twins(
    kind: Category, empty: Canvas, half: float, distance: float, rng: np.random.Generator, maps: bool
) -> Iterator[dict[str, Any]]:
    for label in sorted(kind.answers):
        canvas = empty.copy()
        kind.draw(Pen(canvas, 0, distance), copy.deepcopy(rng), label, half)
        row = {"image": canvas.picture(), "label": label}
        yield row | ({"mask": canvas.painted_since(empty), "depth": canvas.depth()} if maps else {})
