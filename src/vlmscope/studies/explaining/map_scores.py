"""How good is a map? Remove its top tokens, put them back into a grey picture, and see where its peak lies."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import vlmscope as vs
from vlmscope import tokens
from vlmscope.display.default_maps import answered
from vlmscope.studies import toolkit as tk
from vlmscope.studies.explaining.reply import Reply
from vlmscope.studies.explaining.saliency import METHODS, Mapper, factors_of
from vlmscope.views import counted

RANDOM = "random"
_RANDOM_ORDERS = 2
_CURVES = ("deletion", "insertion")


def score_maps(
    model: vs.Model,
    data: vs.Samples,
    maps: Sequence[str] | Mapping[str, xr.DataArray | str] = tuple(METHODS),
    words: tokens.Selector = tokens.response,
    objects: tokens.Selector | None = None,
    shares: Sequence[float] = (0.125, 0.25, 0.5),
    seed: int = 0,
    **generate_kwargs: Any,
) -> MapScores:
    """Score maps by deletion and insertion (Petsiuk et al., 2018), and by the pointing game (Zhang et al., 2016).

    Deletion gives the LLM a grey picture's tokens in place of a map's top ones, and measures how far the words' log-
    probability falls. Insertion keeps only the top ones, and measures how far it stays above the grey picture's. Each
    score is the area under its curve in nats, and higher is better. These ask what the model needs, whereas the
    pointing game asks whether the peak lies on the object. Occlusion is made by such removals itself, which favours it.

    Args:
        model: A vision-language model.
        data: The samples. With no `response`, the model replies.
        maps: Methods as in `saliency_map`. Or a dict of any maps by name, each a method or a result on this data with
            one value for each visual token of the LLM, `[sample, token]`, or for each as a key of a pattern.
        words: A selector among the reply's tokens, such as `tokens.word(vs.Column("thing"))`.
        objects: For the pointing game, a selector of the object's tokens, such as `tokens.box(vs.Column("bbox"))`.
        shares: The shares of the visual tokens at which the curves are measured, beside none and all.
        seed: For whatever is drawn at random: the control's order, ties and intervals.
        **generate_kwargs: For the reply, as in `Model.generate`.

    Returns:
        Each map's scores and curves, beside those of a random order.
    """
    named = dict(maps) if isinstance(maps, Mapping) else {name: name for name in np.ravel(maps).tolist()}
    if not named or RANDOM in named or not all(0 < share < 1 for share in shares):
        raise ValueError(f"Give at least one map, none of them named {RANDOM!r}, and shares between 0 and 1.")
    data = answered(model, model.sample_frames(data), **generate_kwargs)
    for name, given in named.items():
        if isinstance(given, str):
            factors_of(given)
        else:
            _require_of_data(name, given, data)

    generator = np.random.default_rng(seed)
    shares = sorted(set(shares))
    by_sample = [
        _scored(Reply(model, data[row]), row, named, words, objects, shares, generator)
        for row in counted("Scoring", range(len(data)))
    ]
    curves, hits = map(np.array, zip(*by_sample, strict=True))

    # The scores stay in nats, since a share of a dependence that is small on average would be mostly noise.
    bootstrap = tk.Bootstrap(tk.linked_groups(data), seed)
    steps = [0, *shares, 1]
    areas = np.trapezoid(curves, steps)
    gains = areas.mean(-1) - areas[:, -1:].mean(-1)
    table = pd.DataFrame([bootstrap.mean(gain) for gain in gains.T], [*named, RANDOM])
    table[list(_CURVES)] = areas.mean(0)
    table["pointing"] = hits.mean(0)
    coordinates = {"map": list(table.index), "curve": list(_CURVES), "share": steps}
    mean_curves = xr.DataArray(curves.mean(0), coordinates)
    return MapScores(table.rename_axis("map"), mean_curves, len(data), float(curves[:, 0, 0, -1].mean()))


def _require_of_data(name: str, given: object, data: vs.Samples) -> None:
    if not isinstance(given, xr.DataArray) or given.ndim != 2 or given.sizes.get("sample") != len(data):
        raise ValueError(f"The map {name!r} must be a result with a row of values for each of the {len(data)} samples.")
    if "picture_id" in given.coords and given["picture_id"].values.tolist() != list(data.picture_ids()):
        raise ValueError(f"The map {name!r} is of other pictures than this data's, or has them in another order.")


def _own_values(name: str, given: xr.DataArray, reply: Reply) -> Float[np.ndarray, " visual"]:
    positions = given.coords.get("key_position", given.coords.get("position"))
    site = str(np.ravel(given.coords.get("read_site", given.coords.get("site", "llm")))[0])
    if positions is not None and positions.ndim and site.startswith("llm"):
        by_position = pd.Series(given.values, positions.values).drop(-1, errors="ignore")
        values = by_position.reindex(reply.visual["position"]).to_numpy(float)
        if not np.isnan(values).any():
            return values
    raise ValueError(f"The map {name!r} needs a value for every visual token of the LLM, with the tokens' positions.")


def _scored(
    reply: Reply,
    row: int,
    maps: Mapping[str, Any],
    words: tokens.Selector,
    objects: tokens.Selector | None,
    shares: Sequence[float],
    generator: np.random.Generator,
) -> tuple[Float[np.ndarray, "map curve step"], Float[np.ndarray, " map"]]:
    """Return one sample's curves in nats, and whether each map's peak lies on the object. The last map is random."""
    target = reply.target_of(words)
    count = len(reply.visual)
    mapper = Mapper(reply, [target])
    values = [
        mapper(given)[0] if isinstance(given, str) else _own_values(name, given.isel(sample=row), reply)
        for name, given in maps.items()
    ]
    values += [np.zeros(count)] * _RANDOM_ORDERS
    # Ties are broken at random, since the tokens' own order would favour the top of the picture.
    ranks = np.array([np.argsort(np.lexsort((generator.random(count), -one))) for one in values])

    sizes = np.clip(np.round(np.multiply(shares, count)), 1, count)
    is_top = ranks[:, None, :] < sizes[:, None]
    masks = np.stack([is_top, ~is_top], axis=1)
    costs = reply.costs(masks.reshape(-1, count))[:, target].sum(-1).reshape(masks.shape[:-1])
    dependence = (reply.with_picture - reply.with_grey)[target].sum()
    costs[:, 1] = dependence - costs[:, 1]
    curves = np.pad(costs, [(0, 0), (0, 0), (1, 1)], constant_values=[(0, 0), (0, 0), (0, dependence)])
    curves = np.vstack([curves[: len(maps)], curves[len(maps) :].mean(0, keepdims=True)])

    if objects is None:
        return curves, np.full(len(curves), np.nan)
    is_object = reply.visual["position"].isin(reply.positions(objects)).to_numpy()
    return curves, np.append(is_object[ranks[: len(maps)].argmin(1)], is_object.mean())


@dataclass(frozen=True, repr=False)
class MapScores(tk.Finding):
    """How well some maps do, from `score_maps`.

    Attributes:
        table: By `map`: the areas under its `deletion` and `insertion` curves, and as `value` how far their mean is
            above that of a `random` order, with its interval from five samples on. `pointing` is how often the peak
            lies on the object, and for `random` how often it would by chance.
        curves: The nats that are lost or kept, `[map, curve, share]`.
        samples: How many were scored.
        dependence: How many nats the words lose on average with a grey picture, which is where the curves end.
    """

    table: pd.DataFrame
    curves: xr.DataArray
    samples: int
    dependence: float

    title = "How well do the maps do?"
    panels = 2
    size = (9, 3.8)

    def statements(self) -> Iterator[str]:
        maps = self.table.drop(RANDOM)
        best = maps["value"].idxmax()
        which = f"The best map by deletion and insertion is {best}, which" if len(maps) > 1 else f"The map {best}"
        gain = tk.Estimate.of(maps.loc[best])
        samples = f"{self.samples} sample{'s' * (self.samples > 1)}"
        yield f"Over {samples}, the words depend on the picture by {self.dependence:.1f} nats."
        yield f"{which} differs from a random order by {gain:+.2f} nats."
        doubtful = maps.index[maps["low"] <= 0]
        if len(doubtful):
            yield f"These are not shown to beat a random order: {', '.join(doubtful)}."
        if maps["pointing"].notna().all():
            best = maps["pointing"].idxmax()
            hits, chance = self.table["pointing"][[best, RANDOM]]
            yield f"The peak of {best} lies on the object in {hits:.0%}, and chance is {chance:.0%}."

    def draw(self, axes: list[Axes]) -> None:
        colours = tk.PALETTE if len(self.table) <= len(tk.PALETTE) + 1 else colormaps["tab20"](range(20))
        for ax, curve, fate in zip(axes, _CURVES, ("lost", "kept"), strict=True):
            for number, name in enumerate(self.table.index):
                colour, style = ("black", "--") if name == RANDOM else (colours[number % len(colours)], "o-")
                ax.plot(self.curves["share"], self.curves.sel(map=name, curve=curve), style, color=colour, label=name)
            ax.set(title=curve.capitalize(), xlabel="top tokens", ylabel=f"log-probability {fate} (nats)")
            ax.xaxis.set_major_formatter(PercentFormatter(1))
        tk.legend_below(axes, 4)
