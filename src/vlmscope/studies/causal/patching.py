"""Do later blocks keep a change? Patch one direction, and read every later site."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.significance import CONTROLS, FIRST_CONTROLS
from vlmscope.fit.stats import FEWEST_GROUPS
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.output import TOKENS_READ, Output
from vlmscope.studies.probing.token_probes import DenseProfile
from vlmscope.studies.toolkit.sites import blocks_after
from vlmscope.tokens import Selector

Change = Float[np.ndarray, "pair token"]
Directions = dict[str, vs.Direction]
_TWO_SIDED_CONTROLS = 2 * CONTROLS + 1
MARGIN = 1.25
"""By this factor a change must outgrow its controls, or they it. An untrained block treats directions a little
differently too."""


@ops.op(batched=True)
def squared_distance(hidden: Float[Tensor, "*batch d"], other: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch 1"]:
    return (hidden - other).square().sum(-1, keepdim=True)


def patch_decay(
    model: vs.Model,
    data: vs.Samples,
    probes: vs.Probes,
    site: str,
    label: str = "label",
    groups: str | None = None,
    seed: int = 0,
) -> Retention:
    """Patch a concept's direction between samples of opposite classes, and measure what later blocks keep of it.

    This is `retention` for probes on the mean visual token, and has the same measures and the same test.

    Args:
        model: The model to study.
        data: Only its held-out rows run, as in `dose_response`.
        probes: Binary probes at `site` and at later blocks.
        site: Where the direction is patched.
        label: The column that holds each sample's class.
        groups: A further column whose rows are not independent, as in `vs.fit_probes`.
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        The retention at each later site, beside passive carry.
    """
    data = model.sample_frames(data)
    data = tk.held_out(data, probes, label)
    design = tk.design_of(data, label, groups, seed)
    pooled = model.run(vs.Graph(pooled=vs.Read(site, tokens.visual, ops.Mean())), data)["pooled"].values
    patcher = Patcher.between_classes(model, data, design, site, tokens.visual)
    return patcher.pooled(probes, probes.direction(site), design.residuals(pooled))


def retention(
    profile: DenseProfile, sites: list[str] | str | None = None, pairs: int = 8, answer: ops.Op | None = None
) -> Retention:
    """Patch a dense probe's direction between pictures, and measure what later sites keep of it.

    Each visual token becomes `h + ((donor - h) . u) u`, as in "What a Vision Transformer Knows About Space". Retention
    at a later site is `mean|patched - base| / mean|donor - base|`, as that site's probe reads them. It falls even if no
    block touches the change, so it is shown beside passive carry. Any block that rescales or rotates parts those two,
    so their gap is no evidence of overwriting. The test, at the best site, is of the change's size at the end of its
    tower, against changes as large along random directions.

    Args:
        profile: What `dense_profile` returned.
        sites: Where to patch, by default at every probed site but the last.
        pairs: How many pairs of test pictures.
        answer: What counts as a VLM's output, such as `ops.LogitDiff("Yes", "No")`. By default it is the next token's
            distribution, and for an encoder the final CLS token.

    Returns:
        The retention for each patched site and each later one.
    """
    model = tk.without_thinking(profile.model, profile.data) if answer else profile.model
    rows = profile._independent_tests()
    # With deepstack, the projector is not all of the image, and cannot be swapped whole.
    sites = [site for site in profile._editable(sites) if site != "projector" or "deepstack.0" not in model.sites()]
    firsts = [part[0] for part in profile.parts.values()]
    recipients, donors = rows[tk.paired(model, profile.data[rows], firsts)[:pairs]].T
    patcher = Patcher(model, profile.data[recipients], profile.data[donors], recipients, tokens.visual, profile.seed)
    directions = {site: profile.probes.direction(site) for site in sites}
    best = profile.best(sites)
    table = patcher.table(directions, profile.parts, profile.probes, tokens.some(TOKENS_READ, profile.seed), answer)
    last = model.sites([best, *blocks_after(model, best)], used=True)[-1]
    return patcher.judged(table, directions[best], last, profile._residuals(best))


@dataclass(frozen=True)
class Patcher:
    """Patches the tokens `where` of each recipient from its donor."""

    model: vs.Model
    recipients: vs.Samples
    donors: vs.Samples
    groups: np.ndarray
    where: Any
    seed: int

    @classmethod
    def between_classes(
        cls, model: vs.Model, data: vs.Samples, design: tk.Design, site: str, where: Selector, most: int | None = None
    ) -> Patcher:
        pairs = tk.paired(model, data, [site], design)[:most]
        pairs[::2] = pairs[::2, ::-1].copy()  # The classes take turns at receiving.
        return cls(model, data[pairs[:, 0]], data[pairs[:, 1]], design.groups[pairs[:, 0]], where, design.seed)

    def pooled(self, probes: vs.Probes, u: vs.Direction, residuals: Float[np.ndarray, "sample d"]) -> Retention:
        """Measure and judge the retention of a patch, with probes on the mean of the patched tokens."""
        site = str(u.site)
        later = [block for block in blocks_after(self.model, site) if block in probes.sites]
        if not later:
            raise ValueError(f"No later block has a probe that could read a change made at {site}.")
        return self.judged(self.table({site: u}, {"stream": [site, *later]}, probes), u, later[-1], residuals)

    def table(
        self, sources: Directions, parts: dict[str, list[str]], probes: vs.Probes, each: Any = None, answer: Any = None
    ) -> pd.DataFrame:
        """Measure each patch at every site, along that part's probes and the patched directions, all in one run.

        The tokens in `each` are read one by one. By default the mean of the patched tokens is read.
        """
        output = Output(self.model, self.recipients, answer)
        reads = {}
        axes = {}
        for part, sites in parts.items():
            vectors = {site: probes.affine(site)[0] for site in sites}
            vectors |= {f"patch at {site}": sources[site].vector for site in sites if site in sources}
            axes[part] = list(vectors)
            dot = ops.Dot(torch.stack(list(vectors.values())))
            reads[part] = vs.Read(sites, self.where, ops.Mean() >> dot) if each is None else vs.Read(sites, each, dot)
        graph = vs.Graph(**reads, output=output.read)
        arms = {(site, "direction"): ops.Patch(self.donors, u) for site, u in sources.items()}
        arms |= {(site, "whole"): ops.Patch(self.donors) for site in sources}
        # In 16 bits each run rounds differently, so a patch has a baseline in its own.
        idle = {(site, "nothing"): ops.Scale(1) for site in sources if self.model.rounding}
        where, patch = vs.Sweep("arm", [(site, op) for (site, _), op in (arms | idle).items()])
        edit = vs.Edit(where, self.where, patch)
        base = self.model.run(graph, self.recipients)
        target = self.model.run(graph, self.donors)
        patched = self.model.run(vs.Graph(edit) + graph, self.recipients)
        rows = []
        bootstrap = tk.Bootstrap(self.groups, self.seed)
        part_of = {s: part for part in parts for s in parts[part]}

        def changes_in(arm: tuple[str, str]) -> dict[str, Any]:
            order = [*arms, *idle]
            before = (
                {name: patched[name].isel(arm=order.index((arm[0], "nothing"))) for name in patched} if idle else base
            )
            return {name: patched[name].isel(arm=order.index(arm)) - before[name].values for name in patched}

        def along(changes: Any, site: str, axis: str) -> Change:
            """Padding counts as no change."""
            part = part_of[site]
            change = changes[part].sel(site=site).isel(rank=axes[part].index(axis))
            return np.nan_to_num(change.values.astype(float)).reshape(len(self.groups), -1)

        def measures(moved: Change, whole: Change) -> dict[str, tuple[Change, Change]]:
            """Return the numerator and the denominator of each measure of retention."""
            return {"observed": (abs(moved), abs(whole)), "signed": (moved * whole, whole**2)}

        swapped = {name: target[name] - base[name].values for name in base}
        for source, kind in arms:
            edited = changes_in((source, kind))
            ratios = {}
            for site in list(part_of)[list(part_of).index(source) :]:
                moved = along(edited, site, site)
                whole = along(swapped, site, site)
                ratios[site] = measures(moved, whole)
                if part_of[site] == part_of[source]:
                    carried = along(edited, source, site)
                    then, now = (along(edited, at, f"patch at {source}") for at in (source, site))
                    ratios[site] |= {"passive": (abs(carried), abs(whole)), "along": (now * then, then**2)}
                    ratios[site] |= {"excess": (abs(moved) - abs(carried), abs(whole))}
            changes = (output.vectors(run["output"].values, 1) for run in (edited, swapped))
            for site, named in (ratios | {"output": measures(*changes)}).items():
                rows += [(kind, source, site, n, *bootstrap.ratio(a.sum(1), b.sum(1))) for n, (a, b) in named.items()]
        return pd.DataFrame(rows, columns=["patch", "source", "site", "measure", "value", "low", "high"])

    def judged(self, table: pd.DataFrame, u: vs.Direction, last: str, residuals: Any) -> Retention:
        def sizes(along: Float[np.ndarray, "direction d"]) -> Float[np.ndarray, " direction"]:
            edit = vs.Edit(u.site, self.where, vs.Sweep("arm", [ops.Displace(u, r, self.donors) for r in along]))
            size = vs.Read(last, tokens.all, squared_distance(vs.Baseline()) >> ops.Sum())
            return np.sqrt(self.model.run(vs.Graph(edit, size=size), self.recipients)["size"].sum("sample").values)

        independent = len(set(self.groups))
        p, gain, random = judge_carry(sizes, u, residuals, self.seed, independent < FEWEST_GROUPS)
        return Retention(p, table, str(u.site), last, len(self.groups), gain, tuple(random.tolist()), independent)


def judge_carry(
    sizes: Callable[[Any], np.ndarray], u: Any, residuals: Any, seed: int, too_few: bool = False
) -> tuple[Any, ...]:
    """Return p, and the size that a change along `u` and each control's come to have, over the controls' median.

    A size is the same under any rotation, and a rescaling is the same for all directions, so neither can pass.
    """
    drawn = tk.control_directions(residuals, _TWO_SIDED_CONTROLS, seed)
    effect, *first = np.log(sizes([u, *drawn[:FIRST_CONTROLS]]) + 1e-30)
    sign = 1 if effect > np.median(first) else -1

    def controls(numbers: range) -> np.ndarray:
        return sign * (np.log(sizes(drawn[numbers.start : numbers.stop]) + 1e-30) if numbers.start else np.array(first))

    p, random = tk.rank_test(
        sign * effect - np.log(MARGIN), controls, _TWO_SIDED_CONTROLS, comparisons=2, is_settled=too_few
    )
    middle = np.median(sign * random)
    return 1.0 if too_few else p, float(np.exp(effect - middle)), np.exp(sign * random - middle)


@dataclass(frozen=True, repr=False)
class Retention(tk.Test):
    """What later sites keep of a patched direction, from `retention` or `patch_decay`.

    The measure `observed` is `mean|patched - base| / mean|donor - base|`. `passive` is the same had the change been
    carried untouched, and `excess` their difference. `signed` is the slope of `patched - base` on `donor - base`.
    `along` is the share of the change that is left along the patched direction itself. `passive`, `excess` and `along`
    exist only within one tower.

    Attributes:
        table: `patch, source, site, measure, value, low, high`. The last site is the model's `output`.
        source: The patched site that the test and the curves are about.
        last: The site at which the change's size is tested.
        gain: The change's size there, over the controls' median.
        random: The same for each control.
        groups: How many of the pairs are independent.
    """

    table: pd.DataFrame
    source: str
    last: str
    pairs: int
    gain: float
    random: tuple[float, ...]
    groups: int

    title = "Patching the direction, and what later blocks keep"

    def matrix(self, measure: str = "observed", patch: str = "direction", column: str = "value") -> pd.DataFrame:
        """Lay one measure out by pair of sites.

        Args:
            measure: "observed", "passive", "excess", "signed" or "along".
            patch: "direction", or "whole" for patching the whole activation.
            column: "value", or "low" or "high" for an end of its interval.

        Returns:
            A row for each patched site, and a column for each site that is read.
        """
        rows = self.table[(self.table["patch"] == patch) & (self.table["measure"] == measure)]
        wide = rows.pivot(index="source", columns="site", values=column)
        return wide.reindex(index=self.table["source"].unique(), columns=self.table["site"].unique())

    def half_lives(self, measure: str = "along", patch: str = "direction") -> pd.DataFrame:
        """Count the blocks until a measure falls to a half.

        Args:
            measure: "observed", "passive", "excess", "signed" or "along".
            patch: "direction", or "whole" for patching the whole activation.

        Returns:
            For each patched site, the half-life of the `value` and of its interval's ends, which is infinity if it
            never gets there.
        """
        in_tower = self.matrix("along", patch).notna()
        curves = {end: self.matrix(measure, patch, end).where(in_tower) for end in ("value", "low", "high")}
        return pd.DataFrame({end: curve.apply(_half_life, axis=1) for end, curve in curves.items()})

    @property
    def sentence(self) -> str:
        life = self.half_lives()["value"][self.source]
        observed, passive = (self.matrix(measure).loc[self.source] for measure in ("observed", "passive"))
        end = passive.last_valid_index()
        fate = "never falls to a half" if np.isinf(life) else f"is halved after {life:.1f} blocks"
        claim = f"the blocks {'amplify' if self.gain > 1 else 'suppress'} this direction"
        judged = self.judged(claim, "the blocks are not shown to treat this direction specially")
        conclusion = f"A claim takes a factor of {MARGIN} beyond them, so {judged}."
        if self.groups < FEWEST_GROUPS:
            conclusion = f"A test takes {FEWEST_GROUPS} independent pairs, and there are {self.groups}."
        return (
            f"In {self.pairs} pair{'s' if self.pairs > 1 else ''}, a change made at {self.source} {fate} along its own "
            f"direction. The probe at {end} sees {observed[end]:.2f} of the pairs' difference swapped, "
            f"and would see {passive[end]:.2f} of an untouched change. At {self.last} the change is "
            f"{self.gain:.2f} times the size of the median random one, of which {len(self.random)} range from "
            f"{min(self.random):.2f} to {max(self.random):.2f}. {conclusion}"
        )

    @property
    def grid(self) -> tuple[int, int]:
        return 1 + (self.table["source"].nunique() > 1), 3

    def draw(self, axes: list[Axes]) -> None:
        self._decay(axes[0], "direction", observed=(tk.EFFECT, "direction"), passive=(tk.CONTROL, "passive carry"))
        self._decay(axes[0], "whole", observed=(tk.SECOND, "whole activation"))
        self._decay(axes[1], "direction", along=(tk.THIRD, "left along the direction"), signed=(tk.EFFECT, "direction"))
        axes[0].set(title=f"A patch at {self.source}", ylabel="retention")
        axes[1].set(title="With its sign", ylabel="signed retention")
        axes[2].plot(np.linspace(0.6, 1.4, len(self.random)), self.random, "o", color=tk.CONTROL)
        axes[2].plot(0, self.gain, "o", color=tk.EFFECT, markersize=6)
        axes[2].set_xticks([0, 1], ["direction", "random directions"])
        axes[2].set(title=f"Size at {self.last}", ylabel="over the random median", xlim=(-0.5, 1.7))
        axes[2].set_ylim(0, 1.1 * max(self.gain, *self.random))
        if axes[3:]:
            for ax, measure in zip(axes[3:], ("observed", "passive"), strict=False):
                matrix = self.matrix(measure).drop(columns="output")
                image = ax.imshow(matrix, aspect="auto", vmin=0, vmax=1)
                # The lower left of a triangular matrix is empty.
                ax.figure.colorbar(image, cax=ax.inset_axes((0.04, 0.05, 0.04, 0.45))).ax.tick_params(labelsize=7)
                tk.label_sites(ax, list(matrix.columns), 7, "read at")
                tk.label_sites(ax, list(matrix.index), 7, "patched at", axis="y")
                ax.set_title(f"{measure.capitalize()} retention")
            for patch, colour, label in ("direction", tk.EFFECT, "direction"), ("whole", tk.SECOND, "whole activation"):
                ends = [self.matrix("signed", patch, end)["output"] for end in ("value", "low", "high")]
                tk.band(axes[5], range(len(matrix)), np.transpose(ends), colour, label)
            tk.label_sites(axes[5], list(matrix.index), 7, "patched at")
            axes[5].set(title="The model's output", ylabel="share of the way to the donor's")
        tk.legend_below(axes)

    def _decay(self, ax: Axes, patch: str, **curves: tuple[str, str]) -> None:
        sites = list(self.matrix().loc[self.source].drop("output").dropna().index)
        for measure, style in curves.items():
            ends = [self.matrix(measure, patch, end).loc[self.source, sites] for end in ("value", "low", "high")]
            tk.band(ax, range(len(sites)), np.transpose(ends), *style)
        ax.axhline(0, color="black", linewidth=0.6)
        tk.label_sites(ax, sites, 7, "read at")


def _half_life(curve: pd.Series) -> float:
    """Interpolated between the two sites on either side of a half."""
    values = curve.dropna().to_numpy()
    below = np.flatnonzero(values <= 0.5)
    if not len(below):
        return np.inf if len(values) else np.nan
    after = below[0]
    return float(after - (0.5 - values[after]) / (values[after - 1] - values[after])) if after else 0.0
