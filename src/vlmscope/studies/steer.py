"""Can a direction change what the model says? Add it to the visual tokens during generation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.fit.stats import Estimate, chance_range
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.model import Model
from vlmscope.studies.common import enough, random_directions
from vlmscope.studies.finding import EFFECT, Finding, control_lines

STRENGTHS = (-4.0, -2.0, 0.0, 2.0, 4.0)
CONTROLS = 8
NEW_TOKENS = 16


def steering(
    model: Model,
    data: Samples,
    direction: ops.Direction,
    answer: ops.Op,
    strengths: Sequence[float] = STRENGTHS,
    controls: int = CONTROLS,
    max_new_tokens: int = NEW_TOKENS,
    seed: int = 0,
) -> Steering:
    """Add multiples of `direction` at its own site, and the same multiples of random directions of its length.

    `answer` reads the last token's logits, as `ops.LogitDiff` does. A direction that steers shows what the model can
    be made to do; whether it relies on that direction for real images is what `dose_response` asks.
    """
    strength = Sweep("strength", sorted({0.0, *strengths}))
    random = Sweep("control", random_directions(enough(controls), direction.vector, seed))

    def steered(vector: Any) -> Graph:
        edit = Edit(direction.site, tokens.visual, ops.Add(vector, strength))
        return Graph(edit, answer=Read("logits", tokens.last, answer))

    own = model.generate(steered(direction), data, max_new_tokens=max_new_tokens)
    return Steering(str(direction.site), own["text"], own["answer"], model.run(steered(random), data)["answer"])


@dataclass(frozen=True, repr=False)
class Steering(Finding):
    site: str
    text: xr.DataArray
    answer: xr.DataArray
    random: xr.DataArray

    title = "Steering along the direction"

    @property
    def slope(self) -> float:
        """Logits of the answer per unit of strength, by least squares."""
        return float(_slopes(self.answer))

    @property
    def chance(self) -> Estimate:
        return chance_range(_slopes(self.random))

    @property
    def is_specific(self) -> bool:
        return not self.chance.low <= self.slope <= self.chance.high

    @property
    def sentence(self) -> str:
        steered = self.answer.drop_sel(strength=0)
        flips = (steered > 0) != (self.answer.sel(strength=0) > 0)
        return (
            f"Each unit of strength at {self.site} moves the answer by {self.slope:+.2f} logits, which is "
            f"{'outside' if self.is_specific else 'within'} the range of random directions of the same length "
            f"({self.chance.low:+.2f} to {self.chance.high:+.2f}). The preferred answer flips for "
            f"{int(flips.any('strength').sum())} of {self.answer.sizes['sample']} pictures at some strength."
        )

    def summary(self) -> dict[str, Any]:
        arrays = {name: getattr(self, name).values for name in ("text", "answer", "random")}
        slopes = {"slope": self.slope, "random_slope": self.chance, "specific": self.is_specific}
        return {"site": self.site, "strengths": self.answer["strength"].values} | slopes | arrays

    def draw(self, axes: list[Axes]) -> None:
        (ax,), strengths = axes, self.answer["strength"].values
        control_lines(ax, strengths, self.random.mean("sample").values)
        ax.plot(strengths, self.answer.mean("sample").values, "o-", color=EFFECT, label="probe's direction")
        ax.axhline(0, color="black", linewidth=0.6)
        ax.set(xlabel="strength", xticks=strengths, ylabel="answer (logits), mean over pictures")
        ax.legend()


def _slopes(answer: xr.DataArray) -> np.ndarray:
    return np.polyfit(answer["strength"].values, answer.mean("sample").transpose("strength", ...).values, 1)[0]
