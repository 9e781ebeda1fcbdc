"""Do a probe's weights change the answer? Add them to the tokens that they were fitted on, ever more strongly."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.significance import CONTROLS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.directions import WHERE
from vlmscope.studies.causal.steering import STEERED, Steerer
from vlmscope.studies.probing.concept_flow import ConceptFlow

RELATIVE = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
RAW = (1.0, 4.0, 16.0, 64.0, 256.0, 1024.0, 4096.0)
PICTURES = 6
SHOWN = 2
NEW_TOKENS = 24
DESCRIBE = "Describe the image briefly."
UNRELATED = "What is the capital of France? Answer in one word."


def probe_steering(
    model: vs.Model,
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
    """Steer with a probe's weights until the model's answer changes, beside probes of shuffled labels.

    This is the steering of "Probing Visual Concepts in Lightweight Vision-Language Models for Automated Driving". The
    effect is not monotonic in the strength, so a grid is searched. The share of changed answers over the grid is tested
    against probes that are fitted in the same way to shuffled labels, at the same lengths. Steering shows what the
    model can be made to do, and not what it relies on.

    Args:
        model: The model to study.
        flow: What `concept_flow` returned.
        site: By default the first LLM block whose probe is nearly the best.
        where: The "visual" tokens, the "last" token at every step, or "both", each with its own part of the weights. By
            default the last token is steered only in the LLM's second half.
        toward: The class to steer toward, by default the one after `against`.
        against: The model's answer for the test pictures that are steered, by default its commonest.
        relative: Whether a strength is a share of each token's norm, or else a multiple of the weights.
        strengths: The grid.
        pictures: How many are steered.
        controls: The most such probes. The smallest p-value is 1 / (controls + 1).
        describe: A second prompt, whose texts are shown too.
        unrelated: A prompt whose first token measures the damage, as `KL(unsteered || steered)`.
        max_new_tokens: Of each text.

    Returns:
        The changed answers, the damage and the texts at each strength.
    """
    if flow.answers is None:
        raise ValueError("An image encoder gives no answer to steer.")
    if strengths is None:
        strengths = RELATIVE if relative else RAW
    grid = sorted({0.0, *strengths})
    if grid[0] < 0 or len(grid) < 2 or pictures < 1:
        raise ValueError("Give strengths above 0, and at least one picture. To steer back, swap toward and against.")
    site, where = _place(flow, site, where)
    model = tk.without_thinking(model, flow.data)
    decoding = "greedy" if (flow.answers.greedy[flow._rows(flow.subsets[0], "test")] >= 0).any() else "constrained"
    toward, against, data = _chosen(flow, getattr(flow.answers, decoding), toward, against, pictures)
    words = flow.answers.words
    shown = data[:SHOWN]
    flips: list[np.ndarray] = []
    steerer = probe_steerer(flow, site, where, toward, against, relative)

    def texts(numbers: Any, samples: vs.Samples) -> np.ndarray:
        return model.generate(steerer.graph(numbers, grid), samples, max_new_tokens=max_new_tokens)["text"].values

    def rates(numbers: Any, replies: Any = None) -> np.ndarray:
        # A model that answers in a sentence may change it while the odds of its first token stay as they were.
        if decoding == "greedy":
            replies = texts(numbers, data) if replies is None else replies
            answered = np.vectorize(lambda text: tk.named(text, words))(replies)
        else:
            answered = tk.answer_log_probs(model, data, words, steerer.graph(numbers, grid)).values.argmax(-1)
        flips.append(answered.reshape(len(data), len(numbers), -1) == flow.classes.index(toward))
        return flips[-1].mean((0, 2))

    replies = texts([0], data)
    p, random = tk.rank_test(rates([0], replies)[0], lambda numbers: rates([n + 1 for n in numbers]), controls)
    graph = steerer.graph(range(1 + len(random)), grid) + vs.Graph(damage=vs.Read("logits", tokens.last, ops.KL()))
    damage = model.run(graph, shown.assign(prompt=unrelated, history=None))["damage"].values
    coords = {"strength": grid}
    dims = ("sample", "direction", "strength")
    flipped = xr.DataArray(np.hstack(flips), coords, dims)
    damaged = xr.DataArray(damage.reshape(len(shown), -1, len(grid)), coords, dims)
    rows = [(n, prompt) for n in range(len(shown)) for prompt in (shown.text("prompt", n), describe)]
    cells = np.stack([replies[: len(shown)], texts([0], shown.assign(prompt=describe, history=None))], axis=1)
    table = pd.DataFrame(cells.reshape(len(rows), -1), pd.MultiIndex.from_tuples(rows), grid)
    return ProbeSteering(p, site, where, toward, against, relative, decoding, data, flipped, damaged, table)


def probe_steerer(
    flow: ConceptFlow, site: str, where: str, toward: Hashable, against: Hashable, relative: bool = True
) -> Steerer:
    """Steer by a flow's probe, with probes of shuffled labels at the same length as the controls."""
    vectors = {part: flow.direction(site, part, toward, against) for part in (STEERED if where == "both" else [where])}
    shuffled = cache(partial(flow._shuffled_at, site))

    def control(part: str, number: int) -> Any:
        return shuffled(number).direction(site, part, toward, against).unit().vector * vectors[part].vector.norm()

    return Steerer(site, vectors, control, "probes of shuffled labels", relative)


def _place(flow: ConceptFlow, site: str | None, where: str | None) -> tuple[str, str]:
    """Early on, the last token has not read the picture yet; late, it no longer does."""
    if where not in (None, *WHERE):
        raise ValueError(f"where is 'visual', 'last' or 'both', not {where!r}.")
    blocks = [name for name in flow.features.llm if name != "llm.norm"][:-1]
    early = blocks[: len(blocks) // 2]
    late = blocks[len(blocks) // 2 :]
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


def _chosen(
    flow: ConceptFlow, answers: np.ndarray, toward: Hashable, against: Hashable, pictures: int
) -> tuple[Any, Any, vs.Samples]:
    """Choose the two classes and the pictures to steer. Those for which `against` is also right come first."""
    classes = flow.classes
    test = flow._rows(flow.subsets[0], "test")
    unknown = [label for label in (toward, against) if label is not None and label not in classes]
    if unknown:
        raise ValueError(f"{unknown[0]!r} is not one of the classes, {list(classes)}.")
    answered = answers[test]
    if against is None:
        counts = np.bincount(answered[answered >= 0], minlength=len(classes))
        against = classes[np.where([label == toward for label in classes], -1, counts).argmax()]
    start = classes.index(against)
    if toward is None:
        toward = classes[start + 1 if start + 1 < len(classes) else start - 1]
    rows = test[answered == start]
    if not len(rows):
        raise ValueError(f"The model answers {against!r} for no test picture, so there is none to steer from there.")
    return toward, against, flow.data[rows[np.argsort(flow.design.truth[rows] != start, kind="stable")][:pictures]]


@dataclass(frozen=True, repr=False)
class ProbeSteering(tk.Test):
    """Which strengths of a probe's weights change the answer, from `probe_steering`.

    Attributes:
        decoding: "greedy", unless the model's texts name no answer for any test picture.
        flips: Whether the answer is `toward`, `[sample, direction, strength]`. Direction 0 is the probe's.
        damage: Likewise, in nats, for the first few pictures.
        texts: A row for each of those pictures and two prompts, and a column for each strength.
    """

    site: str
    where: str
    toward: Any
    against: Any
    relative: bool
    decoding: str
    data: vs.Samples
    flips: xr.DataArray
    damage: xr.DataArray
    texts: pd.DataFrame

    title = "Steering with the probe's weights"
    grid = (1, 2)

    @property
    def smallest(self) -> pd.Series:
        """For each picture, the least strength on the grid that changes the answer, or NaN."""
        flipped = pd.DataFrame(self.flips.values[:, 0], columns=self.texts.columns)
        return flipped.idxmax(axis=1).where(flipped.any(axis=1))

    @property
    def table(self) -> pd.DataFrame:
        return xr.Dataset({"flips": self.flips.mean("sample"), "damage": self.damage.mean("sample")}).to_dataframe()

    @property
    def sentence(self) -> str:
        start = f"Steering {WHERE[self.where]} at {self.site} from {self.against} toward {self.toward} changes"
        flipped = self.smallest.dropna()
        if flipped.empty:
            return f"{start} the answer for none of {len(self.data)} pictures, at any strength tried."
        strength = flipped.quantile(0.5, interpolation="higher")
        rate, damage = (values.sel(strength=strength).mean("sample").values for values in (self.flips, self.damage))
        return (
            f"{start} the answer for {len(flipped)} of {len(self.data)} pictures, typically from a "
            f"{'relative' if self.relative else 'raw'} strength of {strength:g}. There it flips {rate[0]:.0%} and "
            f"probes of shuffled labels {rate[1:].mean():.0%}; an unrelated answer moves by {damage[0]:.2g} nats, "
            f"against {damage[1:].mean():.2g}. Over the grid its flips "
            f"{self.judged('exceed', 'are not shown to exceed')} those of {len(rate) - 1} such probes."
        )

    def draw(self, axes: list[Axes]) -> None:
        x = np.arange(len(self.texts.columns))
        for ax, values in zip(axes, (self.flips, self.damage), strict=True):
            tk.control_lines(ax, x, values.mean("sample").values[1:])
            ax.plot(x, values.mean("sample").values[0], "o-", color=tk.EFFECT, label="probe's weights")
            ax.set_xticks(x, [f"{strength:g}" for strength in self.texts])
            ax.set_xlabel("strength, relative to the norm" if self.relative else "strength")
        axes[0].set(title=f"Answers turned to {self.toward}", ylabel="share of pictures", ylim=(-0.04, 1.04))
        axes[1].set(title="Damage to an unrelated answer", ylabel="KL divergence (nats)")
        tk.legend_below(axes)

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.texts.T.to_html()
