"""What an experiment will do and what it will cost, in words."""

from __future__ import annotations

from collections import Counter
from itertools import groupby, pairwise

from vlmscope.engine.experiment import Experiment
from vlmscope.engine.schedule import Schedule, Task
from vlmscope.engine.sizes import in_words


class Explanation(str):
    """Text that a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(experiment: Experiment) -> Explanation:
    samples, towers = len(experiment.feed), experiment.anatomy.towers
    schedule = Schedule(experiment, list(range(samples)), experiment.batch_size, experiment.tokens)
    tasks = [task for lot in schedule for task in lot.work if isinstance(task, Task)]
    tokens = (f"{max(counts[space] for counts in experiment.survey.tokens):,} {space} tokens" for space in towers)
    planned, plain = _planned_blocks(experiment, tasks), _plain_blocks(experiment)
    sections = {
        "Model": [experiment.anatomy.name],
        "Data": [
            f"{_counted(samples, 'sample')} in batches of up to {max(map(len, schedule.batches))}, "
            f"each with up to {' and '.join(tokens)}"
        ],
        "Points": _points(experiment),
        "Shared": _shared(experiment, tasks) or ["nothing"],
        "Cost": [" and ".join(f"{planned[space]:,} {space}" for space in towers) + " block evaluations"],
        "Saved": [" and ".join(f"{plain[space] - planned[space]:,} of {plain[space]:,} {space}" for space in towers)],
        "Result": _result(experiment),
    }
    lines = (f"{title * (not n):9}{line}" for title, own in sections.items() for n, line in enumerate(own))
    return Explanation("\n".join(lines))


def _counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def _points(experiment: Experiment) -> list[str]:
    sweeps = " x ".join(f"{len(sweep.values)} {sweep.name}" for sweep in experiment.graph.sweeps)
    lines = [f"{len(experiment.points)}" + (f" ({sweeps}); the first does this:" if sweeps else "")]
    in_order = sorted(experiment.points[0], key=lambda action: action.number)
    for _, group in groupby(in_order, key=lambda action: action.number):
        first, *others = group
        sites = first.site.name + (f" to {others[-1].site.name} ({len(others) + 1} sites)" if others else "")
        verb = "edit" if first.read is None else f"read {first.read!r} at"
        lines.append(f"{verb} {sites}, {first.node.tokens}" + (f": {first.node.op}" if first.node.op else ""))
    return lines


def _shared(experiment: Experiment, tasks: list[Task]) -> list[str]:
    samples, lines = len(experiment.feed), []
    if encoded := sum(len(task.samples) for task in tasks if task.stage.images_only):
        lines.append(f"{_counted(encoded, 'image encoding')} for {_counted(samples * len(experiment.feeds), 'prompt')}")
    for feed, _ in experiment.donors:
        last = [task for task, then in pairwise(tasks) if task.feed is feed and then.feed is not feed]
        lines.append(
            f"{_counted(sum(len(task.samples) for task in last), 'donor run')} for {_counted(samples, 'sample')}"
        )
    outlines = [outline for task in tasks if task.feed is experiment.feed for outline in task.stage.outlines]
    lanes = [lane for outline in outlines for lane in outline.lanes]
    if forks := [name for name in experiment.anatomy.sites if name in {lane.fork.name for lane in lanes if lane.fork}]:
        listed = forks if len(forks) < 7 else [*forks[:2], "...", forks[-1]]
        lines.append(f"the unedited part runs once, and points resume at {', '.join(listed)}")
    if tails := [lane.tail for lane in lanes if lane.tail]:
        lines.append(
            f"the KV cache is reused, so points run as few as {min(tails):,} of {experiment.planner.length:,} tokens"
        )
    if (most := max((len(outline.lanes) for outline in outlines), default=0)) > 1:
        lines.append(f"up to {most} points are stacked in one pass")
    return lines + ([f"({experiment.shortcuts.caveat})"] if experiment.shortcuts.caveat else [])


def _planned_blocks(experiment: Experiment, tasks: list[Task]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for task in tasks:
        for outline in task.stage.outlines:
            for lane in outline.lanes:
                blocks = experiment.planner.blocks_run(lane.fork, outline.until)
                counts.update([b.space for b in blocks if b.space == "llm" or task.stage.encodes] * len(task.samples))
    return counts


def _plain_blocks(experiment: Experiment) -> Counter[str]:
    """With one whole forward pass for each point and each donor."""
    counts: Counter[str] = Counter()
    passes = [1] * len(experiment.donors) + [len(experiment.points)]
    for subjects in experiment.survey.subjects:
        for subject, times in zip(subjects, passes, strict=True):
            counts.update({"llm": times, "vision": times * bool(subject.pictures)})
    blocks = Counter(block.space for block in experiment.planner.blocks)
    return Counter({space: count * blocks[space] for space, count in counts.items()})


def _result(experiment: Experiment) -> list[str]:
    lines = [in_words(experiment.result_bytes) + " and more" * (None in experiment.sizes.values())]
    for name, sizes in experiment.sizes.items():
        dims = {"sample": len(experiment.feed)} | (sizes or {})
        shape = " x ".join(f"{size:,} {dim}" for dim, size in dims.items())
        lines.append(f"{name!r}: {shape}" + " x what its op returns" * (sizes is None))
    return lines
