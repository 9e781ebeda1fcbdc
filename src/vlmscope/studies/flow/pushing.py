"""Do a probe's weights change the answer? Add them to the tokens that they were fitted on, ever more strongly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from scipy.special import log_softmax
from torch import Tensor

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.fit.stats import Estimate, chance_range
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.model import Model
from vlmscope.studies.common import enough, random_directions
from vlmscope.studies.finding import EFFECT, Finding, control_lines, legend_below
from vlmscope.studies.flow.following import ConceptFlow
from vlmscope.studies.flow.scores import Classes
from vlmscope.studies.flow.wording import answer_log_probs, named

RELATIVE = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
RAW = (1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0)
PICTURES, SHOWN, CONTROLS, NEW_TOKENS = 6, 2, 6, 24
DESCRIBE, UNRELATED = "Describe the image briefly.", "What is the capital of France? Answer in one word."
_TOKENS = {"visual": tokens.visual, "last": tokens.last | tokens.generated}
_WHERE = {"visual": "the visual tokens", "last": "the last token", "both": "the visual and last tokens"}


@ops.op
def push(
    hidden: Float[Tensor, "token d"],
    own: Float[Tensor, " d"],
    random: Float[Tensor, "control d"],
    arm: tuple[int, float],
    relative: bool,
) -> Float[Tensor, "token d"]:
    """h + s * w, or if `relative`, h + s * |h| * w / |w|. An `arm` is a direction's number and the strength s."""
    vector = random[arm[0] - 1] if arm[0] else own
    return hidden + arm[1] * vector * (hidden.norm(dim=-1, keepdim=True) / vector.norm() if relative else 1)


def probe_steering(
    model: Model,
    flow: ConceptFlow,
    site: str | None = None,
    where: str | None = None,
    toward: Any = None,
    against: Any = None,
    *,
    relative: bool = True,
    strengths: Sequence[float] | None = None,
    pictures: int = PICTURES,
    controls: int = CONTROLS,
    describe: str = DESCRIBE,
    unrelated: str = UNRELATED,
    max_new_tokens: int = NEW_TOKENS,
) -> ProbeSteering:
    """Steer test pictures for which the model answers `against`, until it answers `toward`.

    `where` is "visual", "last" or "both", each with its own part of the weights; the last token is steered at every
    step. A strength is `relative` to each token's norm, or else multiplies the weights. The effect is not monotonic in
    it, so a grid is searched. By default the site is the first LLM block whose probe is nearly the best, the last
    token is steered only in the LLM's second half, and the classes are the model's commonest answer and the next.

    The controls are random directions of the same lengths. The damage is KL(unsteered || steered) of the first token
    for an `unrelated` prompt. Steering shows what the model can be made to do, not what it relies on.
    """
    if flow.answers is None:
        raise ValueError("An image encoder gives no answer to steer.")
    grid = sorted({0.0, *((RELATIVE if relative else RAW) if strengths is None else strengths)})
    if grid[0] < 0 or len(grid) < 2 or pictures < 1:
        raise ValueError("Give strengths above 0, and at least one picture. To steer back, swap toward and against.")
    site, where = _place(flow, site, where)
    decoding = "greedy" if (flow.answers.greedy[flow.rows(flow.subsets[0], "test")] >= 0).any() else "constrained"
    toward, against, data = _chosen(flow, getattr(flow.answers, decoding), toward, against, pictures)
    own = {part: flow.direction(site, part, toward, against) for part in (_TOKENS if where == "both" else [where])}
    random = {p: random_directions(enough(controls), own[p].vector, flow.seed + n) for n, p in enumerate(own)}
    arms = [(0, 0.0), *((number, strength) for number in range(controls + 1) for strength in grid[1:])]

    def steered(arms: list[tuple[int, float]]) -> Graph:
        arm = Sweep("arm", arms)
        return Graph(*(Edit(site, _TOKENS[part], push(own[part], random[part], arm, relative)) for part in own))

    def by_direction(values: np.ndarray) -> xr.DataArray:
        """From `[sample, arm]`. Every direction starts from the one unsteered run."""
        table = values[:, np.insert(np.arange(1, len(arms)).reshape(controls + 1, -1), 0, 0, axis=1)]
        return xr.DataArray(table, {"strength": grid}, ("sample", "direction", "strength"))

    # A model that answers in a sentence may change it while the odds of its first token stay as they were.
    words, shown = flow.answers.words, data[:SHOWN]
    replies = model.generate(steered(arms), data, max_new_tokens=max_new_tokens)["text"].values
    said = np.vectorize(lambda text: named(text, words))(replies)
    if decoding == "constrained":
        said = answer_log_probs(model, data, words, steered(arms)).values.argmax(-1)
    graph = steered(arms) + Graph(logits=Read("logits", tokens.last))
    log_p = log_softmax(model.run(graph, shown.assign(prompt=unrelated, history=None))["logits"].values, axis=-1)
    damage = (np.exp(log_p[:, :1]) * (log_p[:, :1] - log_p)).sum(-1)

    asked = shown.assign(prompt=describe, history=None)
    described = model.generate(steered(arms[: len(grid)]), asked, max_new_tokens=max_new_tokens)["text"].values
    rows = [(n, prompt) for n in range(len(shown)) for prompt in (shown.text("prompt", n), describe)]
    cells = np.stack([replies[: len(shown), : len(grid)], described], axis=1).reshape(len(rows), -1)
    texts = pd.DataFrame(cells, pd.MultiIndex.from_tuples(rows), grid)
    flips = by_direction(said == flow.classes.index(toward))
    return ProbeSteering(site, where, toward, against, relative, decoding, data, flips, by_direction(damage), texts)


def _place(flow: ConceptFlow, site: str | None, where: str | None) -> tuple[str, str]:
    """Early on, the last token has not read the picture yet; late, it no longer does."""
    if where not in (None, *_WHERE):
        raise ValueError(f"where is 'visual', 'last' or 'both', not {where!r}.")
    blocks = [name for name in flow.features.llm if name != "llm.norm"][:-1]
    early, late = blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]
    if site is None:
        scores = flow.at(flow.subsets[0]).scores.query("pooling == 'average'").set_index("site")["validation"]
        if scores.empty:
            raise ValueError("Steering takes the probes of pooling='average', which this flow was not run with.")
        scores = scores[{None: blocks, "visual": early or blocks}.get(where, late)]
        site = str((scores >= scores.max() - 0.05).idxmax())
    if site not in flow.features.sites:
        raise ValueError(f"No probe was fitted at {site}.")
    if site not in flow.features.visual or (site in flow.features.llm and site not in blocks):
        return site, where or "last"
    return site, where or ("both" if site in late else "visual")


def _chosen(flow: ConceptFlow, answers: Classes, toward: Any, against: Any, pictures: int) -> tuple[Any, Any, Samples]:
    """Pictures for which `against` is also the right answer come first."""
    classes, test = flow.classes, flow.rows(flow.subsets[0], "test")
    if unknown := [label for label in (toward, against) if label is not None and label not in classes]:
        raise ValueError(f"{unknown[0]!r} is not one of the classes, {list(classes)}.")
    said = answers[test]
    if against is None:
        counts = np.bincount(said[said >= 0], minlength=len(classes))
        against = classes[np.where([label == toward for label in classes], -1, counts).argmax()]
    start = classes.index(against)
    if toward is None:
        toward = classes[start + 1 if start + 1 < len(classes) else start - 1]
    if not len(rows := test[said == start]):
        raise ValueError(f"The model answers {against!r} for no test picture, so there is none to steer from there.")
    return toward, against, flow.data[rows[np.argsort(flow.truth[rows] != start, kind="stable")][:pictures]]


@dataclass(frozen=True, repr=False)
class ProbeSteering(Finding):
    site: str
    where: str
    toward: Any
    against: Any
    relative: bool
    decoding: str
    """Greedy, unless the model's texts name no answer for any test picture."""
    data: Samples
    flips: xr.DataArray
    """`[sample, direction, strength]`: whether the answer is `toward`. Direction 0 is the probe's."""
    damage: xr.DataArray
    """The same way, in nats, for the first few pictures."""
    texts: pd.DataFrame
    """A row for each of those pictures and two prompts, and a column per strength."""

    title = "Steering with the probe's weights"

    @property
    def smallest(self) -> pd.Series:
        """For each picture, the least strength on the grid that changes the answer, or NaN."""
        own = pd.DataFrame(self.flips.values[:, 0], columns=self.texts.columns)
        return own.idxmax(axis=1).where(own.any(axis=1))

    @property
    def rates(self) -> xr.DataArray:
        """Each direction's share of flips, over the pictures and the whole grid."""
        return self.flips[..., 1:].mean(["sample", "strength"])

    @property
    def chance(self) -> Estimate:
        return chance_range(self.rates.values[1:])

    @property
    def is_specific(self) -> bool:
        return bool(self.rates[0] > self.chance.high and self.smallest.notna().mean() >= 0.5)

    @property
    def sentence(self) -> str:
        start = f"Steering {_WHERE[self.where]} at {self.site} from {self.against} toward {self.toward} changes"
        if (flipped := self.smallest.dropna()).empty:
            return f"{start} the answer for none of {len(self.data)} pictures, at any strength tried."
        strength = flipped.quantile(0.5, interpolation="higher")
        rate, damage = (values.sel(strength=strength).mean("sample").values for values in (self.flips, self.damage))
        return (
            f"{start} the answer for {len(flipped)} of {len(self.data)} pictures, typically from a "
            f"{'relative' if self.relative else 'raw'} strength of {strength:g}. There it flips {rate[0]:.0%} and "
            f"random directions {rate[1:].mean():.0%}; an unrelated answer moves by {damage[0]:.2g} nats, against "
            f"{damage[1:].mean():.2g}. Over the grid, its flip rate of {self.rates[0]:.0%} is "
            f"{'clearly' if self.is_specific else 'not clearly'} above the range of random directions "
            f"(up to {min(self.chance.high, 1):.0%})."
        )

    def summary(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in ("site", "where", "toward", "against", "relative", "decoding")}
        arrays = {name: getattr(self, name).values for name in ("flips", "damage", "smallest")}
        texts = [{"picture": n, "prompt": prompt, "texts": list(row)} for (n, prompt), row in self.texts.iterrows()]
        judged = {"random_rate": self.chance, "specific": self.is_specific, "texts": texts}
        return facts | {"strengths": list(self.texts)} | arrays | judged

    @property
    def panels(self) -> int:
        return 2

    def draw(self, axes: list[Axes]) -> None:
        x = np.arange(len(self.texts.columns))
        for ax, values in zip(axes, (self.flips, self.damage), strict=True):
            control_lines(ax, x, values.mean("sample").values[1:])
            ax.plot(x, values.mean("sample").values[0], "o-", color=EFFECT, label="probe's weights")
            ax.set_xticks(x, [f"{strength:g}" for strength in self.texts])
            ax.set_xlabel("strength, relative to the norm" if self.relative else "strength")
        axes[0].set(title=f"Answers turned to {self.toward}", ylabel="share of pictures", ylim=(-0.04, 1.04))
        axes[1].set(title="Damage to an unrelated answer", ylabel="KL divergence (nats)")
        legend_below(axes)

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.texts.T.to_html()
