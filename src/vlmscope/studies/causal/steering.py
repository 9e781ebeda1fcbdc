"""Can a direction change what the model says? Add it at several strengths, beside random directions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.directions import WHERE

STRENGTHS = (-4.0, -2.0, 0.0, 2.0, 4.0)
NEW_TOKENS = 16
STEERED = {"visual": tokens.visual, "last": tokens.last | tokens.generated}
_TOKENS_FOR_CONTROLS = 64
_LEAST_MOVE = 0.05
"""In logits, between the two end strengths. Less than this steers nothing, however little the controls do."""


@ops.op(batched=True)
def push(hidden: Float[Tensor, "*batch d"], vector: Float[Tensor, " d"], strength: float) -> Float[Tensor, "*batch d"]:
    """h + strength * |h| * vector / |vector|."""
    return hidden + strength * hidden.norm(dim=-1, keepdim=True) * vector / vector.norm()


@dataclass(frozen=True)
class Steerer:
    """Direction 0 is the concept's. The others are as long, and are drawn from the `residuals`' covariance."""

    site: str
    directions: Mapping[str, vs.Direction]
    residuals: Mapping[str, Any]
    """Both by a key of `STEERED`."""
    seed: int
    relative: bool = False

    def op(self, part: str, number: int, strength: float) -> ops.Op:
        vector: Any = self.directions[part]
        if number:
            vector = tk.control_directions(self.residuals[part], number, self.seed)[-1] * vector.vector.norm()
        return push(vector, strength) if self.relative else ops.Add(vector, strength)

    def graph(self, numbers: Sequence[int], strengths: Sequence[float]) -> vs.Graph:
        """With the sweep `arm`, in which the strength varies fastest."""
        arms = [{part: self.op(part, n, s) for part in self.directions} for n in numbers for s in strengths]
        arm = vs.Sweep("arm", arms)
        return vs.Graph(*(vs.Edit(self.site, STEERED[part], arm[part]) for part in self.directions))

    def test(
        self, model: vs.Model, data: vs.Samples, answer: ops.Op, strengths: Sequence[float], controls: int, length: int
    ) -> Steering:
        if len(grid := sorted({0.0, *strengths})) < 2:
            raise ValueError("Give at least one strength that is not 0.")

        def answers(numbers: Sequence[int], at: Sequence[float]) -> Float[np.ndarray, "sample direction strength"]:
            graph = self.graph(numbers, at) + vs.Graph(answer=tk.answer_read(answer))
            return model.run(graph, data)["answer"].values.reshape(len(data), len(numbers), len(at))

        texts = model.generate(self.graph([0], grid), data, max_new_tokens=length)["text"].values
        steered = answers([0], grid)[:, 0]
        text, logits = (xr.DataArray(values, {"strength": grid}, ("sample", "strength")) for values in (texts, steered))
        p, slope, random = judge_steering(steered, grid, answers, controls)
        return Steering(p, self.site, next(iter(self.directions)), slope, tuple(random.tolist()), text, logits)


def steering(
    model: vs.Model,
    data: vs.Samples,
    direction: vs.Direction,
    answer: ops.Op,
    strengths: Sequence[float] = STRENGTHS,
    controls: int = tk.CONTROLS,
    max_new_tokens: int = NEW_TOKENS,
    seed: int = 0,
) -> Steering:
    """Activation steering: add a direction to the visual tokens, beside random directions (Turner et al., 2023).

    The answer's slope in the strength is tested against random directions of the same length, from the covariance of
    those tokens. A direction that steers shows what the model can be made to do; whether it relies on that direction
    for real pictures is what `dose_response` asks.

    Args:
        model: The model to study.
        data: The samples to steer.
        direction: It is added at its own site, at the length that it has.
        answer: An op on the last token's logits, such as `ops.LogitDiff`.
        strengths: The multiples of the direction. 0 is always among them.
        controls: The most random directions. The smallest p-value is 1 / (controls + 1).
        max_new_tokens: Of the text that is generated at each strength.
        seed: For the controls.

    Returns:
        The answer and the text at each strength.
    """
    data = model.sample_frames(data)
    site, model = str(direction.site), tk.without_thinking(model, data)
    seen = model.run(vs.Graph(seen=vs.Read(site, tokens.some(_TOKENS_FOR_CONTROLS, seed))), data)["seen"]
    residuals = (seen - seen.mean(["sample", "token"])).fillna(0).values.reshape(-1, seen.sizes["feature"])
    steerer = Steerer(site, {"visual": direction}, {"visual": residuals}, seed)
    return steerer.test(model, data, answer, strengths, controls, max_new_tokens)


def judge_steering(steered: np.ndarray, grid: list[float], answers: Callable[..., Any], most: int) -> tuple[Any, ...]:
    """p, and the slopes between the two end strengths: the direction's and the controls'. Either sign counts."""
    move, span, slopes = float(np.mean(steered[:, -1] - steered[:, 0])), grid[-1] - grid[0], list[float]()

    def sizes(numbers: range) -> np.ndarray:
        slopes.extend(np.diff(answers([n + 1 for n in numbers], [grid[0], grid[-1]])).mean((0, 2)) / span)
        return np.abs(slopes[numbers.start :])

    p, _ = tk.rank_test(abs(move) / span, sizes, most, is_settled=abs(move) < _LEAST_MOVE)
    return 1.0 if abs(move) < _LEAST_MOVE else p, move / span, np.array(slopes)


@dataclass(frozen=True, repr=False)
class Steering(tk.Test):
    """How a direction moves the answer, from `steering`.

    Attributes:
        slope: Logits of the answer for each unit of strength.
        random: The controls' slopes.
        text: The generated texts, `[sample, strength]`.
        answer: The answers, likewise.
    """

    site: str
    where: str
    slope: float
    random: tuple[float, ...]
    text: xr.DataArray
    answer: xr.DataArray

    title = "Steering along the direction"

    @property
    def table(self) -> pd.DataFrame:
        return xr.Dataset({"answer": self.answer, "text": self.text}).to_dataframe()

    @property
    def sentence(self) -> str:
        flips = ((self.answer > 0) != (self.answer.sel(strength=0) > 0)).any("strength")
        return (
            f"Each unit of strength on {WHERE[self.where]} at {self.site} moves the answer by {self.slope:+.2f} "
            f"logits, and {len(self.random)} random directions of that length by {min(self.random):+.2f} to "
            f"{max(self.random):+.2f}; so it {self.judged('beats them', 'is not shown to beat them')}. The "
            f"preferred answer flips for {int(flips.sum())} of {len(flips)} samples at some strength."
        )

    def draw(self, axes: list[Axes]) -> None:
        (ax,), strengths = axes, self.answer["strength"].values
        moved = (self.answer - self.answer.sel(strength=0)).mean("sample")
        tk.control_lines(ax, strengths[[0, -1]], np.outer(self.random, strengths[[0, -1]]), "directions' slopes")
        ax.plot(strengths, moved, "o-", color=tk.EFFECT, label="the concept's direction")
        ax.set(xlabel="strength", xticks=strengths, ylabel="mean change in the answer (logits)")
        tk.legend_below(axes)
