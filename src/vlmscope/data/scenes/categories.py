"""Four concepts with two categories each, after "Probing Visual Concepts in Lightweight Vision-Language Models"."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from vlmscope.data.scenes import actors
from vlmscope.data.scenes.actors import Pen

Actor = Callable[[Pen, np.random.Generator], None]
_SIGN = {"left": -1, "right": 1}


class Category(NamedTuple):
    question: str
    answers: dict[Any, str]
    """The word for each label."""
    draw: Callable[[Pen, np.random.Generator, Any, float], None]
    """Takes a pen at the road's centre, the label, and half the road's width. Twins get the same random numbers."""
    nearest: float = 5

    @property
    def instruction(self) -> str:
        options = ", ".join(self.answers.values())
        return f"Strictly answer with a single word only: {self.question} Possible answers: [{options}]"


def _present(actor: Actor, pen: Pen, rng: np.random.Generator, label: str, half: float) -> None:
    if label == "yes":
        actor(pen._replace(centre=rng.uniform(-1.6, 1.6)), rng)


def _counted(actor: Actor, pen: Pen, rng: np.random.Generator, label: int, half: float) -> None:
    """Five places that never overlap are filled in a random order, so that no one place tells the count."""
    for centre in (0.92 * (rng.permutation(5) - 2) + rng.uniform(-0.05, 0.05, 5) + rng.uniform(-0.15, 0.15))[:label]:
        actor(pen._replace(centre=centre), rng)


def _turned(actor: Actor, spread: float, pen: Pen, rng: np.random.Generator, label: str, half: float) -> None:
    actor(pen._replace(centre=rng.uniform(-spread, spread), facing=_SIGN[label]), rng)


def _beside(pen: Pen, rng: np.random.Generator, label: str, half: float) -> None:
    actors.pedestrian(pen._replace(centre=_SIGN[label] * (half - rng.uniform(0, 0.5))), rng)


_YES_NO = {"yes": "Yes", "no": "No"}
_COUNTS = dict(enumerate(["Zero", "One", "Two", "Three", "Four"]))
_SIDES = {"left": "Left", "right": "Right"}
CATEGORIES = {
    "presence-1": Category("Is there a pedestrian ahead?", _YES_NO, partial(_present, actors.pedestrian)),
    "presence-2": Category("Is there a traffic barrel ahead?", _YES_NO, partial(_present, actors.barrel)),
    "count-1": Category("How many pedestrians are ahead?", _COUNTS, partial(_counted, actors.pedestrian)),
    "count-2": Category("How many traffic barrels are ahead?", _COUNTS, partial(_counted, actors.barrel)),
    "spatial-1": Category("Which of the truck's blinkers is on?", _SIDES, partial(_turned, actors.truck, 0.3)),
    "spatial-2": Category("On which side of the road is the pedestrian walking?", _SIDES, _beside, nearest=10),
    "orientation-1": Category(
        "In which direction is the pedestrian walking?", _SIDES, partial(_turned, actors.walker, 0.3)
    ),
    "orientation-2": Category(
        "In which direction is the bicycle moving?", _SIDES, partial(_turned, actors.cyclist, 0.3)
    ),
}
