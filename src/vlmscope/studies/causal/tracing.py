"""Where does the difference between two pictures travel? Restore one part at a time, exactly and by gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal import counterfactuals
from vlmscope.studies.causal.attribution import estimated
from vlmscope.studies.causal.counterfactuals import (
    QUESTION,
    Pairs,
    about_rounding,
    agreement,
    beyond,
    require_question,
)
from vlmscope.studies.causal.regions import by_stretch, cells, draw_cells, stretches_of
from vlmscope.studies.toolkit.sites import spaced
from vlmscope.studies.toolkit.splits import picture_digests

_MOST_SITES = 10


def causal_tracing(
    model: vs.Model,
    clean: vs.Samples,
    counterfactual: vs.Samples,
    answer: ops.Op | vs.Read,
    sites: Any = None,
    groups: Mapping[str, tokens.Selector] | None = None,
    regions: tuple[int, int] | None = None,
    seed: int = 0,
) -> CausalTrace:
    """Causal tracing: restore one group of tokens at one site from the clean run, for each in turn (Meng et al., 2022).

    Recovery is `(patched - counterfactual) / (clean - counterfactual)` of the answer. Attribution patching estimates
    the same from one gradient. With several pairs of one shape, the control patches from another pair's counterfactual.
    Recovery shows where the difference is enough, and not that the model needs it there.

    Args:
        model: The model to study.
        clean: The samples that have the property.
        counterfactual: For each of them, a sample without it whose tokens line up, such as a twin or
            `vs.scenes.blanked(clean)`.
        answer: One number for each sample: an op on the last token's logits, such as `ops.LogitDiff("Yes", "No")`, or a
            `vs.Read`.
        sites: By default ten evenly spaced blocks.
        groups: Selectors by name, by default the image, the question and the last token. Where all clips have equally
            many frames, each frame is a group, or each of up to 16 runs of them.
        regions: In place of `groups`, the rows and columns of a grid over the picture, or over each of those frames.
        seed: For the intervals.

    Returns:
        The recovery for each site and group.
    """
    if groups and regions:
        raise ValueError("Give either groups or regions.")
    speaks = model.can_generate
    clean = model.sample_frames(clean)
    counterfactual = model.sample_frames(counterfactual)
    groups = dict(groups or (cells(model, clean, regions) if regions else _default_groups(model, clean)))
    sites = model.sites(sites) if sites else spaced(model.sites("llm.*" if speaks else "vision.*")[:-1], _MOST_SITES)
    if groups.get("question") is QUESTION:
        require_question(clean)
    pairs = Pairs(model, clean, counterfactual, answer, seed)
    donors = {"patched": clean} | _unrelated(clean, counterfactual)
    cell = pd.MultiIndex.from_product([sites, groups])
    tables = {}
    for name, data in donors.items():
        patch = ops.Patch(data)
        cases = [[vs.Edit(site, groups[group], patch)] for site, group in cell]
        tables[name] = pairs.shares(pairs.effects(cases)).set_axis(cell)
    if model.has_gradients:
        tables["attributed"] = estimated(pairs, sites, groups).groupby(["site", "tokens"])[["value"]].sum().loc[cell]
    return CausalTrace(pd.concat(tables, names=["method", "site", "tokens"]), pairs, regions, pairs.rounding(cases))


def _default_groups(model: vs.Model, data: vs.Samples) -> dict[str, tokens.Selector]:
    text: dict[str, tokens.Selector] = {"question": QUESTION, "last token": tokens.last} if model.can_generate else {}
    stretches = stretches_of(model, data)
    if not stretches:
        return {"video" if data.has_clips else "image": tokens.visual} | text
    groups = by_stretch(stretches)
    if all(map(data._stills, range(len(data)))):
        groups["image"] = tokens.visual & ~tokens.frame(range(stretches[-1].stop))
    return groups | text


def _unrelated(clean: vs.Samples, others: vs.Samples) -> dict[str, vs.Samples]:
    """Find for each pair another's counterfactual that is no clean picture and not its own, if all have one."""
    theirs = picture_digests(others)
    cleans = set(picture_digests(clean))
    # Some models are told the frames' times in words, so those decide the tokens too.
    shapes = [(sizes, others._texts(row), others.frame_times(row)) for row, sizes in enumerate(others.image_sizes())]
    rows = []
    for row in range(len(others)):
        following = np.roll(range(len(others)), -row)
        rows += [n for n in following if shapes[n] == shapes[row] and theirs[n] not in {theirs[row], *cleans}][:1]
    return {"control": others[rows]} if len(rows) == len(others) else {}


@dataclass(frozen=True, repr=False)
class CausalTrace(tk.Finding):
    """Where a difference between two inputs travels, from `causal_tracing`.

    Attributes:
        table: The recovery by `method`, `site` and `tokens`. The methods are `patched`, and perhaps `control` and
            `attributed`.
        rounding: The share that rounding alone can give a patch, which is 0 in float32.
    """

    table: pd.DataFrame
    pairs: Pairs
    regions: tuple[int, int] | None
    rounding: float

    title = "Causal tracing"

    @property
    def recovery(self) -> dict[str, pd.DataFrame]:
        """For each method, a row for each site and a column for each group of tokens."""
        by_method = self.table["value"].groupby("method", sort=False)
        return {name: rows[name].unstack(sort=False) for name, rows in by_method}

    @property
    def agreement(self) -> dict[str, float]:
        """Between attribution and patching, over the cells: correlations, and the slope of the one on the other."""
        return agreement(self.recovery["patched"], self.recovery["attributed"]) if "attributed" in self.recovery else {}

    def statements(self) -> Iterator[str]:
        patched = self.recovery["patched"]
        control = self.recovery.get("control")
        largest = beyond(patched.max(), self.rounding).dropna().nlargest(3)
        places = "; ".join(f"{name}, {most:.0%} at {patched[name].idxmax()}" for name, most in largest.items())
        yield from self.pairs.caveats()
        yield f"Over {self.pairs}, {f'the most is recovered by: {places}' if places else 'nothing is recovered'}."
        yield from about_rounding(self.rounding)
        if control is None:
            yield "A control takes several pairs of one size and prompt, with different counterfactuals."
        else:
            yield f"Patching from an unrelated picture recovers at most {control.max(axis=None):.0%}."
        if self.agreement:
            sentence = "Attribution agrees with r = {pearson:.2f} (by rank {spearman:.2f}) and slope {slope:.2f}."
            yield sentence.format_map(self.agreement)

    @property
    def panels(self) -> int:
        return len(self.recovery) + bool(self.agreement)

    @property
    def size(self) -> tuple[float, float]:
        return 1.5 + 2.6 * self.panels, max(3, 1.2 + 0.17 * self.recovery["patched"].shape[1])

    def draw(self, axes: list[Axes]) -> None:
        titles = {"patched": "Patching", "control": "From an unrelated picture", "attributed": "Attribution patching"}
        for ax, (name, values) in zip(axes, self.recovery.items(), strict=False):
            reported = values if name == "attributed" else beyond(values, self.rounding).fillna(0)
            shown = ax.imshow(reported.T, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
            tk.label_sites(ax, list(values.index), most=10)
            ax.set_yticks(range(values.shape[1]), values.columns if ax is axes[0] else [])
            ax.set_title(titles[name])
        axes[0].figure.colorbar(shown, ax=axes[: len(self.recovery)], label="share recovered", pad=0.02)
        if self.agreement:
            counterfactuals.draw_agreement(axes[-1], self.recovery["patched"], self.recovery["attributed"])

    def plot_regions(self, site: str | None = None, ax: Any = None) -> Figure:
        """Draw the regions' mean recovery over up to 24 clean pictures, or over the first clip's frames.

        Args:
            site: Whose recovery, by default the first site's.
            ax: A matplotlib axes for each picture to draw, or for each frame. By default, those of a new figure.

        Returns:
            The figure.
        """
        patched = beyond(self.recovery["patched"], self.rounding).fillna(0)
        values = patched.loc[site or patched.index[0]]
        title = f"Share recovered at {values.name}"
        return draw_cells(self.pairs.model, self.pairs.clean, self.regions, values, title, ax)
