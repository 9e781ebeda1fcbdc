"""Does a concept ride on the principal component of attention, or on the rest? Keep it or remove it, and refit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens
from vlmscope.fit.splits import task_of
from vlmscope.ops.mixing import principal
from vlmscope.studies import toolkit as tk
from vlmscope.studies.causal.ablation import checked_doses
from vlmscope.studies.toolkit.sites import part_of

EDITS = {"keep": ops.KeepPrincipal, "remove": ops.RemovePrincipal}


@ops.op
def scrambled(
    pattern: Float[Tensor, "head query key"], values: Float[Tensor, "head key d"], edit: str, dose: float, seed: int
) -> Float[Tensor, "head query key"]:
    """Change each head's output by as much as `edit` would, at random, and only through keys that a query sees."""
    noise = torch.randn(pattern.shape, generator=torch.Generator().manual_seed(seed)).to(pattern) * (pattern > 0)
    changes = dose * (principal(pattern) - pattern * (edit == "keep")), noise
    wanted, made = ((change @ values).norm(dim=(-2, -1), keepdim=True) for change in changes)
    return pattern + noise * (wanted / made).nan_to_num()


def principal_ablation(
    model: vs.Model,
    data: vs.Samples,
    label: str = "label",
    sites: str | Sequence[str] | None = None,
    doses: Sequence[float] = (0.5, 1.0),
    seed: int = 0,
) -> PrincipalAblation:
    """Test whether a concept rides on attention's principal component: keep or remove that, and refit a probe.

    This puts the claim of "Why Representation Engineering Works" to an intervention. An LLM is probed at its last
    block's last token, which learns of the picture only through attention, and a vision tower at its mean visual token.
    Each edit's control changes every head's output by as much, at random. Under a causal mask the principal component
    is the first token's value, so keeping it alone must lose the picture.

    Args:
        model: The model to study.
        data: The samples. Their `split`, `twin` and `group` columns are followed.
        label: The column of classes or amounts.
        sites: The pattern sites, which are all edited at once. By default, those of the last tower.
        doses: From 0, unedited, to 1.
        seed: For whatever is drawn at random: splits, controls and intervals.

    Returns:
        A refitted probe's test score after each edit.
    """
    data = model.sample_frames(data)
    sites = model.sites(sites or ("llm.*.pattern" if model.can_generate else "vision.*.pattern"))
    tower = part_of(sites[-1])
    doses = checked_doses(doses)
    groups = tk.linked_groups(data, label)
    kind = task_of(data[label], label)
    split = tk.split_of(data, data[label], groups, seed, kind)

    arms: dict[tuple[str, bool, float], ops.Op] = {("none", False, 0.0): ops.KeepPrincipal(0)}
    for name, edit in EDITS.items():
        arms |= {(name, False, dose): edit(dose) for dose in doses[1:]}
        arms |= {(name, True, dose): scrambled(ops.VALUES, name, dose, seed) for dose in doses[1:]}
    last = model.sites(f"{tower}.*", used=True)[-1]
    read = vs.Read(last, tokens.last) if tower == "llm" else vs.Read(last, tokens.visual, ops.Mean())
    sweep = vs.Edit(sites, tokens.all, vs.Sweep("arm", list(arms.values())))
    acts = model.run(vs.Graph(sweep, acts=read), data)["acts"]
    rows = []
    for number, (name, is_control, dose) in enumerate(arms):
        probes = vs.fit_probes(acts.isel(arm=number), label, split, groups, seed=seed)
        metric = "r2" if probes.task == "regression" else "accuracy"
        scores = probes.scores.set_index("metric").loc[metric, ["value", "low", "high", "null"]]
        # The unedited run is where all four curves start.
        curves = [(name, is_control)] if dose else product(EDITS, (False, True))
        rows += [(*curve, dose, *scores) for curve in curves]
    table = pd.DataFrame(rows, columns=["edit", "control", "dose", "value", "low", "high", "null"])
    return PrincipalAblation(table, sites, last, metric)


@dataclass(frozen=True, repr=False)
class PrincipalAblation(tk.Finding):
    """What a probe reads with and without attention's principal component, from `principal_ablation`.

    Attributes:
        table: `edit, control, dose`, and a refitted probe's test score.
        probed: The site of that probe.
    """

    table: pd.DataFrame
    sites: list[str]
    probed: str
    metric: str

    title = "Keeping or removing the principal component of attention"
    grid = (1, 2)

    def at(self, edit: str, dose: float = 1.0, control: bool = False) -> tk.Estimate:
        """Look up one score.

        Args:
            edit: "keep" or "remove".
            dose: One of those that ran.
            control: Whether to take the random change in place of the edit.

        Returns:
            The score, with its interval.
        """
        return tk.Estimate.of(self.table.set_index(["edit", "control", "dose"]).loc[edit, control, dose])

    @property
    def sentence(self) -> str:
        return (
            f"Unedited, a probe at {self.probed} has a test {self.metric} of {self.at('keep', 0):.2f}. With only the "
            f"principal component left in {len(self.sites)} blocks it has {self.at('keep'):.2f}, and without it "
            f"{self.at('remove'):.2f}. Random changes as large leave {self.at('keep', control=True).value:.2f} "
            f"and {self.at('remove', control=True).value:.2f}."
        )

    def draw(self, axes: list[Axes]) -> None:
        for ax, edit, title in zip(axes, EDITS, ("Keeping only the principal component", "Removing it"), strict=True):
            for is_control, colour, label in (True, tk.CONTROL, "a random change as large"), (False, tk.EFFECT, "edit"):
                rows = self.table[(self.table["edit"] == edit) & (self.table["control"] == is_control)]
                tk.band(ax, rows["dose"], rows, colour, label)
            ax.plot(rows["dose"], rows["null"], ":", color="black", label="shuffled labels")
            ax.set(title=title, xlabel="dose", ylabel=f"test {self.metric} at {self.probed}")
            if ax is axes[0]:
                ax.legend()
            else:
                ax.sharey(axes[0])
