"""Why did the model say that? Each word's dependence on the picture, its place there, and its heads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.display.default_maps import answered
from vlmscope.display.figures import printable
from vlmscope.graph.components import name_of as component_name
from vlmscope.studies import toolkit as tk
from vlmscope.studies.explaining import routes
from vlmscope.studies.explaining.reply import CORNERS, Reply, summed
from vlmscope.studies.explaining.saliency import Mapper, Maps, factors_of
from vlmscope.studies.toolkit.sites import block_of

DEFAULT_MAP = "attention * occlusion"
"""It scored best of the maps that need no backward pass for each word."""
LEAST_DEPENDENCE = float(np.log(2))
"""A word depends on the picture if that makes it at least twice as likely."""
LEAST_GAIN = 0.25
"""Or if that adds so much to its probability. A "Yes" at 55% with a grey picture cannot double."""
LEAST_COST = 0.1
"""In nats, which is a tenth of a word's probability. Less counts as no effect."""
MARGIN = 2
"""A region must cost so many times as much as any other of its size."""
_MOST_WITH_HEADS = 8
_MAPS_IN_A_ROW = 4
# Few photographs have magenta in them.
_GLOW = LinearSegmentedColormap.from_list("glow", ["#FF00D000", "#FF00D0A0"])


def why(
    model: vs.Model, data: vs.Samples, answer: str | None = None, method: str = DEFAULT_MAP, **generate_kwargs: Any
) -> Why:
    """Explain one reply word by word: how much each depends on the picture, on which part, and through which heads.

    A word's dependence is its log-probability with the picture less that with a grey one, after the same earlier words.
    A map then proposes a region, whose tokens are replaced by the grey picture's. The region is confirmed if that costs
    the word at least 0.1 nats, and twice as much as with any other region of its size that does not overlap it. Each
    block's attention is patched from the grey picture, and so are the three heads that attribution patching ranks
    highest. All of this describes one reply, and none of it says whether the reply is true.

    Args:
        model: A vision-language model.
        data: One sample, with a picture or a clip and a prompt.
        answer: The reply to explain. By default the sample's `response`, or else the model's own.
        method: The map that proposes the regions, as in `saliency_map`.
        **generate_kwargs: For the model's own reply, as in `Model.generate`.

    Returns:
        The explanation. `vlmscope.report.write_why` makes a page of it.
    """
    if not isinstance(data, vs.Samples) or len(data) != 1:
        raise ValueError("why explains one reply. Give it one row of vs.Samples, such as data[0].")
    if not (model.can_generate and data.has_picture(0)):
        raise ValueError("why needs a model that answers in words, and a sample with a picture or a clip.")
    factors_of(method)
    data = model.sample_frames(data if answer is None else data.assign(response=answer))
    is_own = "response" not in data
    reply = Reply(model, answered(tk.without_thinking(model, data), data, **generate_kwargs))

    targets = [word.target for word in reply.words]
    table = pd.DataFrame({"text": [word.text for word in reply.words]}).rename_axis("word")
    table["log_prob"] = summed(reply.with_picture, targets)
    table["grey_log_prob"] = summed(reply.with_grey, targets)
    table["dependence"] = table["log_prob"] - table["grey_log_prob"]
    is_dependent = _is_far_likelier(table["log_prob"], table["grey_log_prob"])

    skipped = {}
    maps = None
    try:
        maps = Mapper(reply, targets)(method)
        table = table.join(_tested_regions(reply, maps, is_dependent))
    except ValueError as error:
        skipped["regions"] = str(error)
        maps = None
        table = table.assign(is_confirmed=False)

    # Every further word takes a backward pass.
    followed = table["dependence"][is_dependent].nlargest(_MOST_WITH_HEADS).index
    blocks = pd.DataFrame()
    heads = pd.DataFrame(columns=["word", "site", "unit", "estimate", "cost"])
    if len(followed):
        blocks = routes.block_costs(reply, [targets[word] for word in followed]).set_axis(followed)
        try:
            heads = routes.head_costs(reply, [targets[word] for word in followed])
            heads.insert(0, "word", followed[heads.pop("target")])
        except ValueError as error:
            skipped["heads"] = str(error)

    origin = model.run(vs.Graph(first=vs.Read("llm.embed", tokens.last, ops.Norm())), reply.sample)["first"].attrs
    origin = {name: value for name, value in origin.items() if name != "graph"}
    return Why(table, blocks, heads, maps, reply.visual, reply.sample, is_own, method, skipped, origin)


def _is_far_likelier(log_prob: pd.Series, other: pd.Series) -> pd.Series:
    return (log_prob - other >= LEAST_DEPENDENCE) | (np.exp(log_prob) - np.exp(other) >= LEAST_GAIN)


def _tested_regions(reply: Reply, maps: Maps, is_dependent: pd.Series) -> pd.DataFrame:
    """Take the region that has most of each word's map, and set its cost beside those of regions clear of it."""
    regions, masks = reply.regions
    rows = []
    for values, costs in zip(maps, summed(reply.region_costs, [word.target for word in reply.words]), strict=True):
        chosen = np.argmax(masks @ values / masks.sum(1))
        others = costs[~(masks & masks[chosen]).any(1)]
        peak = np.where(masks[chosen], values, -np.inf).argmax()
        rows.append(
            {
                "image": int(regions["image"][chosen]),
                "peak": reply.visual.loc[peak, CORNERS].tolist(),
                "region": regions.loc[chosen, CORNERS].tolist(),
                "cost": costs[chosen],
                "controls": len(others),
                "control_median": np.median(others) if len(others) else np.nan,
                "control_max": others.max() if len(others) else np.nan,
            }
        )
    table = pd.DataFrame(rows)
    stands_out = (table["cost"] >= LEAST_COST) & (table["cost"] >= MARGIN * table["control_max"])
    return table.assign(is_confirmed=stands_out & is_dependent)


def percent(log_prob: float) -> str:
    probability = np.exp(log_prob)
    if probability > 0.995:
        return "over 99%"
    return "under 0.01%" if probability < 1e-4 else f"{100 * probability:.2g}%"


def _quoted(texts: Any) -> str:
    return ", ".join(f"“{text.strip()}”" for text in texts)


@dataclass(frozen=True, repr=False)
class Why(tk.Finding):
    """One reply explained word by word, from `why`. All effects are in nats.

    Attributes:
        table: A row for each `word`: its `text`, its `log_prob` and `grey_log_prob`, and their difference, the
            `dependence`. Where the model has places, also the proposed `region` and the map's `peak` in it, as corners
            in the pixels of the picture or frame `image`. `cost` is that of removing the region, beside the median and
            the largest of so many `controls`. Unless `is_confirmed`, the region and the peak explain nothing.
        blocks: For up to eight words that depend most, the cost of patching each block's attention.
        heads: For those words, the three heads with the largest `estimate`, and the real `cost` of patching each.
        maps: Each word's map, `[word, token]`, or None.
        visual: The token table of those tokens.
        sample: The sample, with the reply as its `response`.
        is_own: Whether the model wrote the reply.
        skipped: Why the `regions` or the `heads` are absent.
        origin: The model and the settings, as in a result's attributes.
    """

    table: pd.DataFrame
    blocks: pd.DataFrame
    heads: pd.DataFrame
    maps: Float[np.ndarray, "word token"] | None
    visual: pd.DataFrame
    sample: vs.Samples
    is_own: bool
    method: str
    skipped: dict[str, str]
    origin: dict[str, Any]

    title = "Why this reply?"

    @property
    def dependent(self) -> list[int]:
        """The words that the picture makes twice as likely, or likelier by 25 points, by their numbers."""
        return self.table.index[_is_far_likelier(self.table["log_prob"], self.table["grey_log_prob"])].tolist()

    @property
    def opposed(self) -> list[int]:
        """The words that a grey picture favours as much."""
        return self.table.index[_is_far_likelier(self.table["grey_log_prob"], self.table["log_prob"])].tolist()

    def statements(self) -> Iterator[str]:
        texts = self.table["text"]
        if self.dependent:
            strongest = self.table.loc[self.dependent].sort_values("dependence", ascending=False)["text"]
            further = f" and {len(strongest) - 3} more" if len(strongest) > 3 else ""
            yield f"The picture makes {_quoted(strongest[:3])}{further} much likelier than a grey one does."
        else:
            yield "The picture makes no word of this reply much likelier than a grey one does."
        if self.opposed:
            yield f"It speaks against {_quoted(texts[self.opposed])}."
        if self.dependent and self.maps is not None:
            placed = texts[self.table["is_confirmed"]]
            each = "each of " if len(placed) > 1 else ""
            yield f"A region stands out for {each}{_quoted(placed)}." if len(placed) else "No one region stands out."
        if self.dependent and "regions" in self.skipped:
            yield f"No region was tested. {self.skipped['regions']}"

    def explanation(self, word: int) -> list[str]:
        """Say what the numbers show for one word.

        Args:
            word: Its number in the table.

        Returns:
            A paragraph on its dependence, and where those were tested, on its region and on its blocks and heads.
        """
        row = self.table.loc[word]
        likelihoods = (
            f"After the words before it, {_quoted([row['text']])} has a probability of {percent(row['log_prob'])} "
            f"with the picture and {percent(row['grey_log_prob'])} with a grey one, a dependence of "
            f"{row['dependence']:+.1f} nats."
        )
        if word in self.opposed:
            return [f"{likelihoods} The picture speaks against it."]
        if word not in self.dependent:
            return [f"{likelihoods} The model was about as likely to say it anyway."]
        return [likelihoods, *self._about_region(row), *self._about_routes(word)]

    def _about_region(self, row: pd.Series) -> Iterator[str]:
        if self.maps is None:
            return
        if not row["controls"]:
            yield "The picture has too few tokens to set one region beside another."
            return
        others = (
            f"For the {row['controls']} regions of its size that are clear of it, the median is "
            f"{row['control_median']:.2f} and the largest {row['control_max']:.2f}."
        )
        if row["is_confirmed"]:
            share = row["cost"] / row["dependence"]
            size = f"{share:.0%} of the dependence" if share <= 1 else "more than removing the whole picture does"
            yield f"Removing the outlined region costs it {row['cost']:.2f} nats, which is {size}. {others}"
        else:
            yield f"No map is shown, as its region fails the test. Removing that costs {row['cost']:.2f} nats. {others}"

    def _about_routes(self, word: int) -> Iterator[str]:
        if word not in self.blocks.index:
            return
        blocks = self.blocks.loc[word]
        costliest = f"{blocks.idxmax().removesuffix('.attn')} costs most, {blocks.max():.2f} nats"
        verdict = costliest if blocks.max() >= LEAST_COST else f"none costs {LEAST_COST} nats"
        of_blocks = f"With one block's attention patched from the grey picture, {verdict}."
        heads = self.heads[self.heads["word"] == word]
        needed = heads[heads["cost"] >= LEAST_COST]
        costs = [f"{component_name(row.site, row.unit)} costs {row.cost:.2f}" for row in needed.itertuples()]
        if heads.empty:
            yield of_blocks
        else:
            found = "; ".join(costs) or f"none costs {LEAST_COST}"
            yield f"{of_blocks} Of the {len(heads)} heads that a gradient ranks highest, {found}."

    def summary(self) -> dict[str, Any]:
        words = self.table.reindex(columns=list(dict.fromkeys([*self.table, "peak"]))).to_dict("records")
        for number, word in enumerate(words):
            word |= {"text": word["text"].strip(), "sentences": self.explanation(number)}
            word["blocks"] = self.blocks.loc[number].to_dict() if number in self.blocks.index else {}
            word["heads"] = self.heads[self.heads["word"] == number].drop(columns="word").to_dict("records")
        texts = {"prompt": self.sample.text("prompt", 0), "reply": self.sample.text("response", 0)}
        settings = {"is_own": self.is_own, "method": self.method, "skipped": self.skipped}
        return self.origin | texts | settings | {"sentence": self.sentence, "words": words}

    @property
    def _mapped(self) -> list[int]:
        confirmed = self.table[self.table["is_confirmed"]]
        return sorted(confirmed["dependence"].nlargest(_MAPS_IN_A_ROW - 1).index)

    @property
    def panels(self) -> int:
        return 1 + len(self._mapped)

    @property
    def size(self) -> tuple[float, float]:
        return max(3 * self.panels, 5), max(2.8, 0.6 + 0.18 * len(self.table))

    def draw(self, axes: list[Axes]) -> None:
        bars = axes[0]
        dependence = self.table["dependence"]
        colours = pd.Series(tk.CONTROL, self.table.index)
        colours[self.dependent] = tk.EFFECT
        colours[self.opposed] = tk.SECOND
        bars.barh(self.table.index, dependence, color=colours)
        bars.axvline(0, color="black", linewidth=0.6)
        bars.set_yticks(self.table.index, [printable(text.strip()) for text in self.table["text"]])
        bars.set(xlabel="dependence on the picture (nats)", ylim=(len(self.table) - 0.4, -0.6))
        for ax, word in zip(axes[1:], self._mapped, strict=True):
            self.plot_map(word, ax)

    def plot_map(self, word: int, ax: Axes | None = None) -> Figure:
        """Draw a word's map with its region outlined. One that has failed its test is refused.

        Args:
            word: Its number in the table.
            ax: One matplotlib axes. By default, that of a new figure.

        Returns:
            The figure.
        """
        row = self.table.loc[word]
        if self.maps is None or not row["is_confirmed"]:
            raise ValueError(f"No region is confirmed for {_quoted([row['text']])}, so its map explains nothing.")
        is_shown = (self.visual["image"] == row["image"]).to_numpy()
        shown = self.visual[is_shown].assign(frame=-1)
        values = self.maps[word].clip(0)
        picture = self.sample.pictures(0)[row["image"]]
        time = self.visual["t0"][is_shown].iloc[0]
        which = "" if is_shown.all() else f", picture {row['image']}"
        if time >= 0:
            which = f", at {time:.3g} s"

        with tk.canvas(ax, (1, 1), (4.2, 3.4)) as (ax,):
            style = {"cmap": _GLOW, "vmin": 0, "vmax": values.max(), "alpha": 1.0, "colorbar": False}
            vs.overlay(picture, shown, values[is_shown], ax=ax, **style)
            # The map is clear where it is low, so the photograph can keep its colours.
            ax.images[0].set_data(tk.open_image(picture))
            x0, y0, x1, y1 = np.subtract(row["region"], 0.5)
            for colour, width in [("black", 3.2), ("white", 1.6)]:
                ax.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, ec=colour, lw=width, clip_on=False))
            ax.set_title(printable(row["text"].strip()) + which)
        return ax.figure

    def plot_blocks(self, word: int, ax: Axes | None = None) -> Figure:
        """Draw what a word loses when each block's attention gets its output from the grey picture.

        Args:
            word: Its number in the table, which must be a row of `blocks`.
            ax: One matplotlib axes. By default, that of a new figure.

        Returns:
            The figure.
        """
        costs = self.blocks.loc[word]
        with tk.canvas(ax, (1, 1), (4.2, 1.5)) as (ax,):
            ax.bar(list(map(block_of, costs.index)), costs, color=np.where(costs < 0, tk.SECOND, tk.EFFECT))
            ax.axhline(0, color="black", linewidth=0.6)
            # A scale that spanned only effects which count as none would make them look large.
            low, high = ax.get_ylim()
            ax.set(xlabel="LLM block", ylabel="cost (nats)", ylim=(low, max(high, 3 * LEAST_COST)))
            ax.locator_params(axis="x", integer=True)
        return ax.figure
