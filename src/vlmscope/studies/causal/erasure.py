"""What does erase the property? The probe's direction, beside erasers that are made for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes

import vlmscope as vs
from vlmscope import ops
from vlmscope.studies import toolkit as tk
from vlmscope.studies.probing.token_probes import NAMES, DenseProfile
from vlmscope.studies.toolkit.sites import part_of

_METHODS = {"mean": "covariance with the target", "leace": "LEACE", "iterated": "iterated projection"}


def erasure(profile: DenseProfile, site: str | None = None) -> Erasure:
    """Compare ways of erasing a per-pixel property, by the score of a probe that is refitted afterwards.

    They are removing the probe's direction, removing the covariance with the target, LEACE (Belrose et al., 2023) and
    iterative nullspace projection (INLP; Ravfogel et al., 2020). The control removes as many random directions as INLP
    needs. A failing probe does not show that the next block can no longer read the property.

    Args:
        profile: What `dense_profile` returned.
        site: Where to erase, by default at the best site.

    Returns:
        Each eraser's rank, and the refitted probe's test score.
    """
    site = site or profile.best()
    probes = profile.probes
    acts = profile.at(site)
    given = (profile.labels[part_of(site)], profile.data["split"], profile.data["group"])
    erasers = {method: vs.fit_eraser(acts, *given, method=method, seed=profile.seed) for method in _METHODS}
    direction = probes.direction(site)
    center = probes.center(site)
    edits: dict[str, tuple[int, Any]] = {
        "probe's direction": (max(len(probes.classes) - 1, 1), ops.ProjectOut(direction, center=center)),
        **{_METHODS[method]: (eraser.rank, eraser) for method, eraser in erasers.items()},
    }
    rank = erasers["iterated"].rank
    if rank:
        random = torch.randn(rank, len(center), generator=torch.Generator().manual_seed(profile.seed))
        edits["random directions"] = rank, ops.ProjectOut(random, center=center)

    hidden = torch.from_numpy(acts.values)
    rows = [("nothing", 0, *profile._score("linear", site))]
    rows += [(name, n, *profile._fit(acts.copy(data=edit(hidden).numpy()))) for name, (n, edit) in edits.items()]
    table = pd.DataFrame(rows, columns=["removed", "rank", "value", "low", "high"]).set_index("removed")
    return Erasure(site, table, profile.metric, profile.curve("linear")["null"][site], len(center), erasers)


@dataclass(frozen=True, repr=False)
class Erasure(tk.Finding):
    """What a refitted probe reads after each eraser, from `erasure`.

    Attributes:
        table: By what was `removed`: its `rank`, and a refitted probe's test score.
        chance: The score of a probe fitted to shuffled labels.
        erasers: By method, for `ops.Erase`.
    """

    site: str
    table: pd.DataFrame
    metric: str
    chance: float
    width: int
    erasers: dict[str, vs.Eraser]

    title = "What erases the property"

    @property
    def sentence(self) -> str:
        value = self.table["value"]
        rank = self.table["rank"]
        iterated = _METHODS["iterated"]
        return (
            f"At {self.site}, a probe's {NAMES[self.metric]} is {value['nothing']:.3f}, and with shuffled labels "
            f"{self.chance:.3f}. Refitted, it scores {value.iloc[1]:.3f} without the probe's direction and "
            f"{value['LEACE']:.3f} after LEACE, of rank {rank['LEACE']}. Iterated projection removes {rank[iterated]} "
            f"of {self.width} dimensions before the next probe is at chance, and leaves {value[iterated]:.3f}."
        )

    def draw(self, axes: list[Axes]) -> None:
        (ax,) = axes
        table = self.table[::-1]
        y = np.arange(len(table))
        is_control = table.index.isin(["nothing", "random directions"])
        colours = np.where(is_control, tk.CONTROL, tk.EFFECT)
        ax.hlines(y, table["low"], table["high"], colours.tolist())
        ax.scatter(table["value"], y, c=colours, s=30, zorder=3)
        ax.axvline(self.chance, linestyle=":", color="black", label="shuffled labels")
        ax.set_yticks(y, [f"{name} (rank {rank})" if rank else name for name, rank in table["rank"].items()])
        ax.set(title=f"Removed at {self.site}", xlabel=f"test {NAMES[self.metric]} of a refitted probe")
        ax.legend(loc="upper center")
