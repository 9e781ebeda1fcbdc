"""What an experiment will do and what it will cost, in words."""

from __future__ import annotations

from collections import Counter
from itertools import groupby

from vlmscope.engine.actions import Action
from vlmscope.engine.experiment import Experiment
from vlmscope.engine.plan import shares_tower


class Explanation(str):
    """Text that a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(experiment: Experiment) -> Explanation:
    points, samples = experiment.points, len(experiment.feed)
    sweeps = " x ".join(f"{len(sweep.values)} {sweep.name}" for sweep in experiment.graph.sweeps)
    tokens = {space: [counts[space] for counts in experiment.survey.tokens] for space in experiment.anatomy.towers}
    lines = [
        f"Model    {experiment.anatomy.name}",
        f"Data     {samples} samples in batches of up to {max(map(len, experiment.batches))}, each with up to "
        + " and ".join(f"{max(counts):,} {space} tokens" for space, counts in tokens.items()),
        f"Points   {len(points)}" + (f" ({sweeps}); the first does this:" if sweeps else ""),
    ]
    for _, group in groupby(sorted(points[0], key=lambda action: action.number), key=lambda action: action.number):
        first, *others = group
        sites = first.site.name + (f" to {others[-1].site.name} ({len(others) + 1} sites)" if others else "")
        verb = "edit" if first.read is None else f"read {first.read!r} at"
        lines.append(f"  {verb} {sites}, {first.node.tokens}" + (f": {first.node.op}" if first.node.op else ""))

    cost: Counter[str] = Counter()
    sharing = sum(shares_tower(experiment.anatomy, actions) for actions in points)
    for actions in [*points, *(reads for _, reads in experiment.donors)]:
        cost.update(_blocks_run(experiment, actions))
    if sharing > 1:
        cost["vision"] -= (sharing - 1) * _blocks(experiment).count("vision")
        lines.append(f"Shared   the vision tower runs once for {sharing} points")
    if experiment.donors:
        lines.append(f"Donors   {len(experiment.donors)} more pass per sample")
    lines.append(
        "Cost     " + " and ".join(f"{cost[space] * samples:,} {space}" for space in tokens) + " block evaluations"
    )
    return Explanation("\n".join(lines))


def _blocks(experiment: Experiment, until: str | None = None) -> list[str]:
    """The tower of each block that starts at or before a site."""
    names = list(experiment.anatomy.sites)
    reached = names[: names.index(until) + 1] if until else names
    blocks = dict.fromkeys(tuple(name.split(".")[:2]) for name in reached)
    return [block[0] for block in blocks if block[-1].isdigit()]


def _blocks_run(experiment: Experiment, actions: list[Action]) -> list[str]:
    """A pass stops after its last site."""
    return _blocks(experiment, actions[-1].site.name) if actions else []
