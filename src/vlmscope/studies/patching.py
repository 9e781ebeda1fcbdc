"""Do later blocks keep a change or overwrite it? Patch one direction, and read every later site."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes

from vlmscope import ops, tokens
from vlmscope.data import Samples
from vlmscope.fit import Probes
from vlmscope.fit.stats import Bootstrap, Estimate, Weights
from vlmscope.graph import Edit, Graph, Read, Sweep
from vlmscope.model import Model
from vlmscope.studies.common import blocks_after, held_out, linked_groups, positives
from vlmscope.studies.finding import CONTROL, EFFECT, FEWEST_GROUPS, SECOND, THIRD, Finding, band, label_sites

Pooled = Float[np.ndarray, "sample d"]


class NothingToPatchError(ValueError):
    pass


def patch_decay(
    model: Model,
    data: Samples,
    probes: Probes,
    site: str,
    label: str = "label",
    groups: str | None = None,
    seed: int = 0,
) -> PatchDecay:
    """Swap the probe's component of each visual token between held-out samples of opposite classes.

    Retention at a later block is mean|patched - base| / mean|donor - base|, as that block's probe reads them. It falls
    even if no block touches the change, because the probes point different ways. So the null is passive carry: that
    probe applied to the change as it was made. Only a gap between the two is evidence of what the blocks do.

    The rows and `groups` are chosen as in `dose_response`.
    """
    sites = [site, *(block for block in blocks_after(model, site) if block in probes.sites)]
    if len(sites) == 1:
        raise NothingToPatchError(f"No later block has a probe that could read a change made at {site}.")
    data = held_out(data, probes)
    members = linked_groups(data, label, groups)
    pairs = _pairs(model, data, site, positives(data, label, probes), members)
    recipients, donors = data[pairs.ravel()], data[pairs[:, ::-1].ravel()]
    u = probes.direction(site).unit()
    graph = Graph(
        Edit(site, tokens.visual, ops.Patch(donors, u, dose=Sweep("dose", [0, 1]))),
        pooled=Read(sites, tokens.visual, ops.Mean()),
    )
    base, patched = model.run(graph, recipients)["pooled"].transpose("dose", "site", ...).values.astype(float)

    # Each donor is a recipient too, so its own unpatched run is already there.
    change, full = patched - base, base[:, np.arange(len(recipients)) ^ 1] - base
    bootstrap = Bootstrap(members[pairs[:, 0]].repeat(2), seed)
    rows = [
        _retention(change[0], change[n], full[n], probes.affine(s)[0], u.vector, bootstrap) for n, s in enumerate(sites)
    ]
    observed, passive, excess, signed, along = map(list, zip(*rows, strict=True))
    return PatchDecay(sites, observed, passive, excess, signed, along, len(pairs), bootstrap.groups)


def _retention(
    made: Pooled,
    change: Pooled,
    full: Pooled,
    probe: Float[torch.Tensor, " d"],
    u: Float[torch.Tensor, " d"],
    bootstrap: Bootstrap,
) -> tuple[Estimate, ...]:
    """At one site, in the order of `PatchDecay`'s fields."""
    moved, carried, whole = (delta @ probe.numpy() for delta in (change, made, full))
    now, then = change @ u.numpy(), made @ u.numpy()

    def ratio(top: np.ndarray, bottom: np.ndarray) -> Estimate:
        def statistic(weights: Weights) -> Float[np.ndarray, " draw"]:
            return (weights @ top) / (weights @ bottom)

        return bootstrap.estimate(statistic)

    return (
        ratio(abs(moved), abs(whole)),
        ratio(abs(carried), abs(whole)),
        ratio(abs(moved) - abs(carried), abs(whole)),
        ratio(moved * whole, whole**2),
        ratio(now * then, then**2),
    )


def visual_shapes(model: Model, data: Samples, site: str) -> list[bytes]:
    """Equal for samples whose visual tokens lie alike."""
    table = model.token_table(site, data).query("kind == 'visual'")
    boxes = (
        table[["x0", "y0", "x1", "y1"]]
        / table.groupby(["sample", "image"])[["x1", "y1", "x1", "y1"]].transform("max").values
    )
    return [own.round(3).to_numpy().tobytes() for _, own in boxes.groupby(table["sample"])]


def _pairs(
    model: Model, data: Samples, site: str, positive: np.ndarray, groups: np.ndarray
) -> Int[np.ndarray, "pair 2"]:
    """A sample of each class whose visual tokens lie alike; twins where there are any."""
    shape = visual_shapes(model, data, site)
    candidates = [(a, b) for a in np.flatnonzero(positive) for b in np.flatnonzero(~positive) if shape[a] == shape[b]]
    pairs: list[tuple[Any, Any]] = []
    taken: set[Any] = set()
    for pair in sorted(candidates, key=lambda pair: groups[pair[0]] != groups[pair[1]]):
        if taken.isdisjoint(pair):
            pairs.append(pair)
            taken.update(pair)
    if not pairs:
        raise NothingToPatchError(
            "No two samples of opposite classes are tiled alike, so their tokens cannot be swapped."
        )
    return np.array(pairs)


@dataclass(frozen=True, repr=False)
class PatchDecay(Finding):
    sites: list[str]
    """The patched site, then each later block."""
    observed: list[Estimate]
    passive: list[Estimate]
    excess: list[Estimate]
    """Observed less passive retention."""
    signed: list[Estimate]
    """The slope of patched - base on donor - base."""
    along_direction: list[Estimate]
    """The share of the change that is still there along the patched direction itself."""
    pairs: int
    groups: int

    title = "Patching the direction, and what later blocks keep"

    @property
    def half_life(self) -> int | None:
        """After how many blocks less than half of the change is left along its direction; None if never."""
        return next((blocks for blocks, share in enumerate(self.along_direction) if share.value < 0.5), None)

    @property
    def sentence(self) -> str:
        excess = self.excess[-1]
        if self.groups < FEWEST_GROUPS:
            judged = f"{self.groups} independent pairs are too few to judge the difference"
        elif excess.excludes_zero:
            action = "pass it on to that probe" if excess.value > 0 else "overwrite it"
            judged = f"the difference, {excess:+.2f}, shows that the blocks actively {action}"
        else:
            judged = f"the difference, {excess:+.2f}, is no evidence that the blocks act on it"
        life = (
            "never falls below half" if self.half_life is None else f"falls below half at {self.sites[self.half_life]}"
        )
        return (
            f"Of a swap made at {self.sites[0]}, the probe at {self.sites[-1]} retains {self.observed[-1].value:.2f}, "
            f"where carrying the change untouched would give {self.passive[-1].value:.2f}; {judged}. "
            f"Along its own direction the change {life}."
        )

    def summary(self) -> dict[str, Any]:
        return vars(self) | {"half_life": self.half_life}

    @property
    def panels(self) -> int:
        return 2

    def draw(self, axes: list[Axes]) -> None:
        x = np.arange(len(self.sites))
        band(axes[0], x, self.passive, CONTROL, "passive carry (null)")
        band(axes[0], x, self.observed, EFFECT, "observed")
        axes[0].set(title="Read by each site's probe", ylabel="retention")
        band(axes[1], x, self.along_direction, THIRD, "share left along the patched direction")
        band(axes[1], x, self.signed, SECOND, "signed retention")
        axes[1].set(title="With its sign")
        for ax in axes:
            ax.axhline(0, color="black", linewidth=0.6)
            label_sites(ax, self.sites, most=11)
            ax.legend()
