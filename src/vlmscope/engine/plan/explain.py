"""What an experiment will do and what it will cost, in words."""

from __future__ import annotations

from collections import Counter
from itertools import groupby

from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.reads import in_words
from vlmscope.engine.plan.schedule import Batch, Schedule, Task
from vlmscope.engine.plan.strategy import Strategy


class Explanation(str):
    """Text that a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(strategy: Strategy) -> Explanation:
    experiment = strategy.experiment
    samples, towers = len(experiment.feed), experiment.anatomy.towers
    batches = list(Schedule(strategy, list(range(samples)), strategy.budget))
    tasks = [task for batch in batches for task in batch.tasks]
    shapes = [row[-1].shape for row in experiment.preflight.samples]
    tokens = (f"{max(shape.tokens[space] for shape in shapes):,} {space} tokens" for space in towers)
    planned, plain = _planned_blocks(strategy, tasks), _plain_blocks(strategy)
    backward = ", and those from the first gradient's site on again, backwards" if experiment.tracked else ""
    left_out = len(experiment.left_out)
    sections = {
        "Model": [experiment.anatomy.name],
        "Data": [
            f"{_counted(samples, 'sample')} in batches of up to {max(len(batch.rows) for batch in batches)}, "
            f"each with up to {' and '.join(tokens)}"
        ],
        "Points": _points(experiment),
        "Shared": _shared(strategy, tasks) or ["nothing"],
        "Scored": [
            f"{read.name!r} has answers of several tokens, whose passes are not counted" for read in experiment.scored
        ],
        "Left out": [f"{_counted(left_out, 'row')} with an empty selection"] if left_out else [],
        "Cached": _cached(strategy, batches),
        "Cost": [" and ".join(f"{planned[space]:,} {space}" for space in towers) + " block evaluations" + backward],
        "Saved": [" and ".join(f"{plain[space] - planned[space]:,} of {plain[space]:,} {space}" for space in towers)],
        "Result": _result(experiment),
    }
    if experiment.scored:
        del sections["Saved"]
    lines = (f"{'' if n else title:9}{line}" for title, texts in sections.items() for n, line in enumerate(texts))
    return Explanation("\n".join(lines))


def _counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' if number != 1 else ''}"


def _points(experiment: Experiment) -> list[str]:
    sweeps = " x ".join(f"{len(sweep.values)} {sweep.name}" for sweep in experiment.graph.sweeps)
    lines = [f"{len(experiment.points)}" + (f" ({sweeps}); the first does this:" if sweeps else "")]
    in_order = sorted(experiment.points[0], key=lambda action: action.number)
    for _, group in groupby(in_order, key=lambda action: action.number):
        first, *others = group
        sites = first.site.name + (f" to {others[-1].site.name} ({len(others) + 1} sites)" if others else "")
        verb = "edit" if first.read is None else f"{'take the gradient' if first.outcome else 'read'} {first.read!r} at"
        lines.append(f"{verb} {sites}, {first.node.tokens}" + (f": {first.node.op}" if first.node.op else ""))
    return lines


def _shared(strategy: Strategy, tasks: list[Task]) -> list[str]:
    experiment, lines = strategy.experiment, []
    samples = len(experiment.feed)
    if encoded := sum(len(task.samples) for task in tasks if task.stage.images_only):
        lines.append(f"{_counted(encoded, 'image encoding')} for {_counted(samples * len(experiment.feeds), 'prompt')}")
    for source, (feed, _) in enumerate(experiment.donors):
        ends = {strategy.stages(source, bool(row[source].pictures))[-1] for row in experiment.preflight.samples}
        runs = sum(len(task.samples) for task in tasks if task.feed is feed and task.stage in ends)
        lines.append(f"{_counted(runs, 'donor run')} for {_counted(samples, 'sample')}")
    if packings := [task.packing for task in tasks if task.packing]:
        apart, together = (sum(packing[name].size for packing in packings) for name in ("slots", "rows"))
        lines.append(f"prompts share their common start, which leaves {together:,} of {apart:,} tokens")
    passes = [plan for task in tasks if task.feed is experiment.feed for plan in task.passes]
    branches = [branch for plan in passes for branch in plan.branches]
    used = {branch.fork.name for branch in branches if branch.fork}
    if forks := [name for name in experiment.anatomy.sites if name in used]:
        listed = forks if len(forks) < 7 else [*forks[:2], "...", forks[-1]]
        lines.append(f"the unedited part runs once, and points resume at {', '.join(listed)}")
    if tails := [branch.tail for branch in branches if branch.tail]:
        length = strategy.planner.length
        lines.append(f"the KV cache is reused, so points run as few as {min(tails):,} of {length:,} tokens")
    if (most := max((len(plan.branches) for plan in passes), default=0)) > 1:
        lines.append(f"up to {most} points are stacked in one pass")
    return lines + ([f"({strategy.shortcuts.caveat})"] if strategy.shortcuts.caveat else [])


def _cached(strategy: Strategy, batches: list[Batch]) -> list[str]:
    """What this run would take from earlier calls."""
    shares = [entry for batch in batches for entry in batch.work if not isinstance(entry, Task)]
    trunks = [task.trunk for batch in batches for task in batch.tasks]
    held, lines = {site for trunk in trunks for site in trunk["checkpoints"]}, []
    if pictures := len({key for share in shares if share["kind"] == "share" for key in share["cached"]}):
        lines.append(f"the features of {_counted(pictures, 'picture')}")
    if held:
        sites = ", ".join(name for name in strategy.experiment.anatomy.sites if name in held)
        prefix = ", and the KV prefix" if any(trunk["keys"] for trunk in trunks) else ""
        lines.append(f"checkpoints at {sites}{prefix}")
    cache = strategy.cache
    state = f"the cache holds {in_words(cache.size)} of {in_words(cache.limit)}" if cache.limit else "the cache is off"
    return [*(lines or ["nothing of this run"]), f"({state})"]


def _planned_blocks(strategy: Strategy, tasks: list[Task]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for task in tasks:
        rows = len(task.packing["rows"]) if task.packing else len(task.samples)
        for plan in task.passes:
            for branch in plan.branches:
                blocks = strategy.planner.blocks_run(branch.fork, plan.until)
                counts.update([b.space for b in blocks if b.space == "llm" or task.stage.from_pixels] * rows)
    return counts


def _plain_blocks(strategy: Strategy) -> Counter[str]:
    """With one whole forward pass for each point and each donor."""
    experiment, counts = strategy.experiment, Counter[str]()
    passes = [1] * len(experiment.donors) + [len(experiment.points)]
    for samples in experiment.preflight.samples:
        for sample, times in zip(samples, passes, strict=True):
            counts.update({"llm": times, "vision": times * bool(sample.pictures)})
    blocks = Counter(block.space for block in strategy.planner.blocks)
    return Counter({space: count * blocks[space] for space, count in counts.items()})


def _result(experiment: Experiment) -> list[str]:
    more = " and more" if any(read.sizes is None for read in experiment.reads) else ""
    lines = [in_words(experiment.result_bytes) + more]
    for read in experiment.reads:
        dims = {"sample": len(experiment.feed)} | (read.sizes or {})
        shape = " x ".join(f"{size:,} {dim}" for dim, size in dims.items())
        lines.append(f"{read.name!r}: {shape}" + (" x what its op returns" if read.sizes is None else ""))
    return lines
