"""Can a direction change what the model says? Add it at several strengths, beside random directions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from scipy import linalg
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.significance import CONTROLS, matched_halves
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.directions import WHERE
from vlmscope.studies.toolkit.answers import answer_read

Residuals = Float[np.ndarray, "token d"]
Rows = Int[np.ndarray, " row"]
Answers = Float[np.ndarray, "row direction strength"]
STRENGTHS = (-4.0, -2.0, 0.0, 2.0, 4.0)
NEW_TOKENS = 16
STEERED = {"visual": tokens.visual, "last": tokens.last | tokens.generated}
_TOKENS_FOR_CONTROLS = 64
_FEWEST_TO_HALVE = 4
_NEGLIGIBLE_MOVE = 0.4
"""In logits. It changes a probability by a tenth at most."""
_LEAST_MOVE = 0.05
"""In logits, between the two end strengths. Less than this steers nothing, however little the controls do."""


@ops.op(batched=True)
def push(hidden: Float[Tensor, "*batch d"], vector: Float[Tensor, " d"], strength: float) -> Float[Tensor, "*batch d"]:
    """Return h + strength * |h| * vector / |vector|."""
    return hidden + strength * hidden.norm(dim=-1, keepdim=True) * vector / vector.norm()


def steering_op(vector: Any, strength: Any, relative: bool = False) -> ops.Op:
    """Return the op that every study steers with. A strength multiplies the vector, or if `relative` the norm."""
    return push(vector, strength) if relative else ops.Add(vector, strength)


@dataclass(frozen=True)
class Steerer:
    """Direction 0 is the concept's, and the others are its controls."""

    site: str
    directions: Mapping[str, vs.Direction]
    """By a key of `STEERED`."""
    control: Callable[[str, int], Float[Tensor, " d"]]
    """From such a key and a control's number, from 0, to its vector."""
    control_name: str
    relative: bool = False
    kinds: int = 1
    """Of how many kinds the controls are, in turn. The direction must beat each kind."""

    @classmethod
    def against_random(
        cls, site: str, where: str, direction: vs.Direction, residuals: Residuals, seed: int, relative: bool
    ) -> Steerer:
        """Set a direction beside random ones that are as likely to have an effect.

        A difference of means lies where the tokens vary most, and a probe where they vary little. So half of the
        controls are drawn from their covariance, and half have the direction's own sizes along their principal axes.
        """
        vector = direction.vector.cpu().double().numpy()
        axes = linalg.orth(residuals.T.astype(float)).T
        along = axes @ vector
        rest = np.linalg.norm(vector - along @ axes)

        @cache
        def control(_: str, number: int) -> Float[Tensor, " d"]:
            if number % 2 == 0:
                return tk.control_directions(residuals, number // 2 + 1, seed)[-1] * float(np.linalg.norm(vector))
            rng = np.random.default_rng([seed, number])
            noise = rng.standard_normal(len(vector))
            beyond = noise - (axes @ noise) @ axes
            flipped = (rng.choice([-1, 1], len(axes)) * along) @ axes
            return torch.from_numpy(flipped + rest * beyond / max(np.linalg.norm(beyond), 1e-9)).float()

        return cls(site, {where: direction}, control, "random directions of that length", relative, kinds=2)

    def op(self, part: str, number: int, strength: float) -> ops.Op:
        vector: Any = self.control(part, number - 1) if number else self.directions[part]
        return steering_op(vector, strength, self.relative)

    def graph(self, numbers: Sequence[int], strengths: Sequence[float]) -> vs.Graph:
        """Return the edits of those directions and strengths, as the sweep `arm`, in which strength varies fastest."""
        arms = [{part: self.op(part, n, s) for part in self.directions} for n in numbers for s in strengths]
        arm = vs.Sweep("arm", arms)
        return vs.Graph(*(vs.Edit(self.site, STEERED[part], arm[part]) for part in self.directions))

    def test(
        self, model: vs.Model, data: vs.Samples, answer: ops.Op, strengths: Sequence[float], controls: int, length: int
    ) -> Steering:
        grid = sorted({0.0, *strengths})
        if len(grid) < 2:
            raise ValueError("Give at least one strength that is not 0.")

        read = vs.Graph(answer=answer_read(answer))

        def answers(rows: Rows, numbers: Sequence[int], at: Sequence[float]) -> Answers:
            values = model.run(self.graph(numbers, at) + read, data[rows])["answer"].values
            return values.reshape(len(rows), len(numbers), len(at))

        if isinstance(answer, vs.Read):
            # Its tokens might take in generated ones, which the controls' runs do not have.
            generated = model.generate(self.graph([0], grid), data, max_new_tokens=length)
            steered = answers(np.arange(len(data)), [0], grid)[:, 0]
        else:
            generated = model.generate(self.graph([0], grid) + read, data, max_new_tokens=length)
            steered = generated["answer"].values.reshape(len(data), len(grid))
        texts = generated["text"].values
        text, logits = (xr.DataArray(values, {"strength": grid}, ("sample", "strength")) for values in (texts, steered))
        p, slope, random = judge_steering(steered, grid, answers, controls, self.kinds)
        return Steering(
            p, self.site, next(iter(self.directions)), slope, tuple(random.tolist()), text, logits, self.control_name
        )


def steering(
    model: vs.Model,
    data: vs.Samples,
    direction: vs.Direction,
    answer: ops.Op,
    strengths: Sequence[float] = STRENGTHS,
    controls: int | Sequence[Any] = CONTROLS,
    max_new_tokens: int = NEW_TOKENS,
    seed: int = 0,
    where: str = "visual",
    relative: bool = False,
) -> Steering:
    """Activation steering: add a direction to some tokens, beside control directions (Turner et al., 2023).

    The answer's slope in the strength is ranked among the controls'. The best controls are what the direction's own
    estimator gives by chance. Random ones ask more: that the direction is more potent than others of its length. A
    direction that steers shows what the model can be made to do; whether it relies on that direction for real pictures
    is what `dose_response` asks.

    Args:
        model: The model to study.
        data: The samples to steer.
        direction: It is added at its own site, at the length that it has.
        answer: An op on the last token's logits, such as `ops.LogitDiff`.
        strengths: The multiples of the direction. 0 is always among them.
        controls: The control directions, at their own lengths, such as `toolkit.Design.errors` gives for a difference
            of means. Or the most random directions of each of two kinds: from the tokens' covariance, and the
            direction itself with random signs along their principal axes. A test takes 19.
        max_new_tokens: Of the text that is generated at each strength.
        seed: For the controls.
        where: The "visual" tokens, or the "last" token at every step.
        relative: Whether a strength is a share of each token's norm, whatever the length of the direction or a control.

    Returns:
        The answer and the text at each strength.
    """
    if where not in STEERED:
        raise ValueError(f"where is 'visual' or 'last', not {where!r}.")
    data = model.sample_frames(data)
    model = tk.without_thinking(model, data)
    site = str(direction.site)
    if isinstance(controls, int | np.integer):
        sampled = tokens.some(_TOKENS_FOR_CONTROLS, seed) if where == "visual" else tokens.last
        seen = model.run(vs.Graph(seen=vs.Read(site, sampled)), data)["seen"]
        rows = seen.values.reshape(-1, seen.sizes["feature"])
        residuals = np.nan_to_num(rows - np.nanmean(rows, 0))
        steerer = Steerer.against_random(site, where, direction, residuals, seed, relative)
        return steerer.test(model, data, answer, strengths, int(controls), max_new_tokens)
    steerer = Steerer(site, {where: direction}, lambda _, number: controls[number], "controls", relative)
    return steerer.test(model, data, answer, strengths, len(controls), max_new_tokens)


def judge_steering(
    steered: Float[np.ndarray, "sample strength"],
    grid: list[float],
    answers: Callable[[Rows, Sequence[int], Sequence[float]], Answers],
    most: int,
    kinds: int = 1,
) -> tuple[float, float, Float[np.ndarray, " control"]]:
    """Return p, and the slopes between the end strengths: the direction's and the controls'. Either sign counts."""
    move = float(np.mean(steered[:, -1] - steered[:, 0]))
    span = grid[-1] - grid[0]
    samples = np.arange(len(steered))
    # How far an answer can move depends on where it starts, so each half gets low and high ones.
    turns = matched_halves(samples, steered[:, grid.index(0)]) if len(samples) >= _FEWEST_TO_HALVE else [samples]
    slopes: list[float] = []

    def sizes(numbers: range) -> Float[np.ndarray, " control"]:
        directions = 1 + kinds * np.array(numbers)[:, None] + np.arange(kinds)
        moves = np.zeros(directions.shape)
        for turn, rows in enumerate(turns):
            is_own = np.array(numbers) % len(turns) == turn
            if is_own.any():
                ends = answers(rows, directions[is_own].ravel().tolist(), [grid[0], grid[-1]])
                moves[is_own] = np.diff(ends).mean((0, 2)).reshape(-1, kinds)
        slopes.extend(moves.ravel() / span)
        return np.abs(moves).max(1) / span

    p, _ = tk.rank_test(abs(move) / span, sizes, most, is_settled=abs(move) < _LEAST_MOVE)
    return 1.0 if abs(move) < _LEAST_MOVE else p, move / span, np.array(slopes)


@dataclass(frozen=True, repr=False)
class Steering(tk.Test):
    """How a direction moves the answer, from `steering`.

    Attributes:
        slope: Logits of the answer for each unit of strength.
        random: The controls' slopes. From four samples on, each is over half of them.
        text: The generated texts, `[sample, strength]`.
        answer: The answers, likewise.
    """

    site: str
    where: str
    slope: float
    random: tuple[float, ...]
    text: xr.DataArray
    answer: xr.DataArray
    control_name: str

    title = "Steering along the direction"

    @property
    def table(self) -> pd.DataFrame:
        return xr.Dataset({"answer": self.answer, "text": self.text}).to_dataframe()

    @property
    def is_negligible(self) -> bool:
        """Whether all strengths together move the answer by under 0.4 logits, even with the largest control added."""
        span = float(np.ptp(self.answer["strength"].values))
        moved = np.ptp(self.answer.values, axis=1).mean()
        return bool(moved + span * np.abs(self.random).max() < _NEGLIGIBLE_MOVE)

    @property
    def sentence(self) -> str:
        flips = ((self.answer > 0) != (self.answer.sel(strength=0) > 0)).any("strength")
        return (
            f"Each unit of strength on {WHERE[self.where]} at {self.site} moves the answer by {self.slope:+.2f} "
            f"logits, and {len(self.random)} {self.control_name} by {min(self.random):+.2f} to "
            f"{max(self.random):+.2f}; so it {self.judged('beats them', 'is not shown to beat them')}. The "
            f"preferred answer flips for {int(flips.sum())} of {len(flips)} samples at some strength."
        )

    def draw(self, axes: list[Axes]) -> None:
        (ax,) = axes
        strengths = self.answer["strength"].values
        moved = (self.answer - self.answer.sel(strength=0)).mean("sample")
        tk.control_lines(ax, strengths[[0, -1]], np.outer(self.random, strengths[[0, -1]]), "controls' slopes")
        ax.plot(strengths, moved, "o-", color=tk.EFFECT, label="the concept's direction")
        ax.set(xlabel="strength", xticks=strengths, ylabel="mean change in the answer (logits)")
        tk.legend_below(axes)
