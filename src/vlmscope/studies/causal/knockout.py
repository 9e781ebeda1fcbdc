"""By which route, and in which blocks, does the picture reach the answer? Cut attention between groups of tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.counterfactuals import QUESTION, Pairs, about_rounding, require_question
from vlmscope.studies.toolkit.sites import block_of, pattern_sites

ROUTES = {
    "image to question": (tokens.visual, QUESTION),
    "image to last token": (tokens.visual, tokens.last),
    "question to last token": (QUESTION, tokens.last),
}
_FRAMES = tokens.during(0, math.inf)


@ops.op(batched=True)
def renormalise(pattern: Float[Tensor, "*batch key"]) -> Float[Tensor, "*batch key"]:
    return pattern / pattern.sum(-1, keepdim=True).clamp(min=1e-30)


def attention_knockout(
    model: vs.Model,
    data: vs.Samples,
    answer: ops.Op | vs.Read,
    counterfactual: vs.Samples | None = None,
    routes: Mapping[str, tuple[tokens.Selector, tokens.Selector]] | None = None,
    window: int | None = None,
    stride: int | None = None,
    seed: int = 0,
) -> AttentionKnockout:
    """Attention knockout: stop some tokens from attending to others, in a window of blocks (Geva et al., 2023).

    The other keys share what is freed, as if the scores had been masked. The picture's contribution is the answer less
    that for a counterfactual. Both get the same cut, and the result is the share of that difference which is lost. The
    control is how far the cut moves the counterfactual's answer alone. A small loss does not clear a route, since later
    blocks may read the same tokens again.

    Args:
        model: The model to study.
        data: The samples.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        counterfactual: One for each sample, by default with a grey picture.
        routes: By name, pairs of selectors (source, target), in which no head of the target may attend to the source.
            By default they join the image, the question and the last token. Clips also get the routes within a frame
            and across frames, which leave open any text that stands between the frames.
        window: How many LLM blocks are cut at once, by default a fifth of them.
        stride: The blocks between two windows' starts, by default half a window.
        seed: For the intervals.

    Returns:
        The share that is lost, for each route and window.
    """
    blocks = pattern_sites(model, "llm")
    if not blocks:
        raise ValueError("A knockout cuts an LLM's attention, and this model has no llm pattern sites.")
    window = max(len(blocks) // 5, 1) if window is None else window
    stride = max(window // 2, 1) if stride is None else stride
    if not (1 <= window <= len(blocks) and stride >= 1):
        raise ValueError(f"Give a window of 1 to {len(blocks)} blocks, and a stride above 0.")
    if not routes:
        require_question(data)
        routes = _default_routes(model, data)
    starts = sorted({*range(0, len(blocks) - window, stride), len(blocks) - window})
    windows = [blocks[start : start + window] for start in starts]

    pairs = Pairs(model, data, counterfactual or vs.scenes.blanked(data), answer, seed)
    cases = []
    rows = []
    zero = ops.Zero()
    for name, (source, target) in routes.items():
        cases += [[vs.Edit(span, target, zero, keys=source), vs.Edit(span, target, renormalise)] for span in windows]
        rows += [{"route": name, "first": block_of(span[0]), "last": block_of(span[-1])} for span in windows]
    ours = pairs.effects(cases, on_clean=True)
    theirs = pairs.effects(cases)
    moved = np.abs(theirs).sum(0) / np.abs(pairs.difference).sum()
    table = pd.DataFrame(rows).join(pairs.shares(theirs - ours)).assign(control=moved)
    # A loss is the difference of two effects.
    return AttentionKnockout(table, pairs, np.sqrt(2) * pairs.rounding(cases))


def _default_routes(model: vs.Model, data: vs.Samples) -> dict[str, tuple[tokens.Selector, tokens.Selector]]:
    if not all(map(data.clip, range(len(data)))):
        return ROUTES
    table = model.token_table("llm.0", data).query("frame >= 0")
    routes = {"within a frame": (tokens.same_frame, _FRAMES)}
    if table.groupby("sample")["frame"].nunique().min() > 1:
        routes["across frames"] = tokens.other_frames, _FRAMES
    if any(map(data._stills, range(len(data)))):
        return routes | {name.replace("image", "video and image"): route for name, route in ROUTES.items()}
    return routes | {name.replace("image", "video"): route for name, route in ROUTES.items()}


@dataclass(frozen=True, repr=False)
class AttentionKnockout(tk.Finding):
    """What cutting each route of attention costs the answer, from `attention_knockout`.

    Attributes:
        table: For each `route` and window, from its `first` block to its `last`: the share lost, and the `control`.
        rounding: The share that rounding alone can give, which is 0 in float32.
    """

    table: pd.DataFrame
    pairs: Pairs
    rounding: float

    title = "Attention knockout"
    grid = (1, 2)

    def statements(self) -> Iterator[str]:
        losses = []
        for worst in self.table.loc[self.table.groupby("route", sort=False)["value"].idxmax()].itertuples():
            loss = f"{worst.value:.0%} in blocks {worst.first} to {worst.last}"
            losses.append(f"{worst.route}, {loss if abs(worst.value) >= self.rounding else 'nothing'}")
        yield from self.pairs.caveats()
        yield f"Over {self.pairs}, the most of that which a cut removes is: {'; '.join(losses)}."
        yield from about_rounding(self.rounding)

    def draw(self, axes: list[Axes]) -> None:
        for (name, rows), colour in zip(self.table.groupby("route", sort=False), cycle(tk.PALETTE)):
            middle = (rows["first"] + rows["last"]) / 2
            tk.band(axes[0], middle, rows, colour, name)
            axes[1].plot(middle, rows["control"], "o--", color=colour)
        titles = ["The picture's contribution that is lost", "Control: the counterfactual's answer moves"]
        width = self.table["last"][0] - self.table["first"][0] + 1
        for ax, title in zip(axes, titles, strict=True):
            ax.axhline(0, color="black", linewidth=0.6)
            if self.rounding:
                ax.axhspan(-self.rounding, self.rounding, color=tk.CONTROL, alpha=0.2, linewidth=0, label="rounding")
            ax.set(title=title, xlabel=f"middle of a window of {width} LLM blocks", ylabel="share of the contribution")
        tk.legend_below(axes)
