"""What an experiment will do and what it will cost, in words."""

from __future__ import annotations

from collections import Counter
from itertools import groupby

import numpy as np

from vlmscope.engine.compile.compiled import Compiled, Donor
from vlmscope.engine.compile.draws import Draw
from vlmscope.engine.compile.dropped import blocks_after
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.reads import in_words
from vlmscope.engine.compile.value_runs import VALUES
from vlmscope.engine.plan.resources import Resources
from vlmscope.engine.plan.schedule import Batch, Schedule, Task
from vlmscope.engine.plan.strategy import Strategy
from vlmscope.engine.program.execution import Execution
from vlmscope.engine.program.lowering import Program, Run

_MOST_DONORS_LISTED = 6


class Explanation(str):
    """Text that a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


def explain(program: Program, resources: Resources) -> Explanation:
    execution = Execution(program, resources)
    experiment = execution.experiment()
    # What follows decoding depends on the text, so the costs are those of the prompts that are decoded from.
    is_replayed = program.runs[-1].continuation == "given"
    strategy = Strategy(execution.decoding(experiment) if is_replayed else experiment, resources)
    samples = len(experiment)
    towers = experiment.anatomy.towers
    batches = list(Schedule(strategy, list(range(samples)), strategy.budget))
    tasks = [task for batch in batches for task in batch.tasks]
    shapes = [sample.shape for sample in strategy.recipient.tables.samples.values()]
    tokens = (f"{max(shape.tokens[space] for shape in shapes):,} {space} tokens" for space in towers)
    planned = _planned_blocks(tasks)
    plain = _plain_blocks(strategy)
    cost = " and ".join(f"{planned[space]:,} {space}" for space in towers) + " block evaluations"
    if experiment.generation:
        cost += f" for the prompts, and then up to {_counted(experiment.generation.steps, 'step')} of decoding"
    elif experiment.tracked:
        cost += ", and those from the first gradient's site on again, backwards"
    left_out = len(experiment.left_out)
    sections = {
        "Model": [experiment.anatomy.name],
        "Data": [
            f"{_counted(samples, 'sample')} in batches of up to {max(len(batch.samples) for batch in batches)}, "
            f"each with up to {' and '.join(tokens)}"
        ],
        "Points": _points(experiment),
        "Program": _program(program),
        "Shared": _shared(strategy, tasks) or ["nothing"],
        "Left out": [f"{_counted(left_out, 'row')} with an empty selection"] if left_out else [],
        "Cached": _cached(strategy, batches),
        "Cost": [cost],
        "Saved": [" and ".join(f"{plain[space] - planned[space]:,} of {plain[space]:,} {space}" for space in towers)],
        "Dropped": _dropped(strategy),
        "Result": _result(experiment),
    }
    lines = (f"{'' if n else title:9}{line}" for title, texts in sections.items() for n, line in enumerate(texts))
    return Explanation("\n".join(lines))


def _program(program: Program) -> list[str]:
    lines = []
    for number, run in enumerate(program.runs, start=1):
        lines.append(f"{number}. {_purpose(run, program)}")
        compiled = run.compiled
        edits = [action for point in compiled.points for action in point if action.is_edit]
        needed = compiled.needed_for(edits) if run.gives == "tokens" else set(compiled.actions)
        donors = [donor for donor in compiled.donors if needed.intersection(donor.actions)]
        texts = [_donor(donor, compiled) for donor in donors]
        texts += [_purpose(one, program) for one in run.value_runs_in_step]
        if len(texts) > _MOST_DONORS_LISTED:
            texts[_MOST_DONORS_LISTED - 1 :] = [f"{len(texts) - _MOST_DONORS_LISTED + 1} more runs"]
        lines += [f"   {'in step with it' if run.in_step else 'before it, in the same job'}: {text}" for text in texts]
        if run.in_rounds:
            lines.append("   its edits go by the text, so it decodes again until that settles")
        if any(action.selection.role == "answer" for action in needed):
            lines.append("   each sample runs with the starts of its answers of several tokens after it")
    return lines


def _purpose(run: Run, program: Program) -> str:
    generation = program.call.generation
    if run.value_run:
        action = next(action for action in run.compiled.points[0] if action.read == VALUES)
        reading = f"read {action.site.name}, {action.node.tokens} to choose tokens by"
    else:
        names = list(program.call.graph.reads) if run.gives == "results" else []
        reading = f"read {', '.join(map(repr, names))}" if names else ""
    if run.continuation == "decoded" and generation:
        return f"decode up to {_counted(generation.steps + 1, 'token')}" + (f", and {reading}" if reading else "")
    return f"with the generated tokens given, {reading}" if run.continuation == "given" else reading


def _donor(donor: Donor, compiled: Compiled) -> str:
    subject = "the samples" if donor.feed.data is compiled.feed.data else "the donors"
    edits = f"under {_counted(donor.edits, 'edit')}" if donor.edits else "unedited"
    model = "" if donor.feed.anatomy is compiled.anatomy else f", on {donor.feed.anatomy.name}"
    return f"{subject}, {edits}{model}"


def _counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' if number != 1 else ''}"


def _points(experiment: Experiment) -> list[str]:
    sweeps = " x ".join(f"{len(sweep.values)} {sweep.name}" for sweep in experiment.sweeps)
    lines = [f"{len(experiment.points)}" + (f" ({sweeps}); the first does this:" if sweeps else "")]
    written = [action for action in experiment.points[0] if not isinstance(action.node.op, Draw)]
    in_order = sorted(written, key=lambda action: action.number)
    for _, group in groupby(in_order, key=lambda action: action.number):
        first, *others = group
        sites = first.site.name + (f" to {others[-1].site.name} ({len(others) + 1} sites)" if others else "")
        verb = "edit" if first.read is None else f"{'take the gradient' if first.outcome else 'read'} {first.read!r} at"
        lines.append(f"{verb} {sites}, {first.node.tokens}" + (f": {first.node.op}" if first.node.op else ""))
    return lines


def _shared(strategy: Strategy, tasks: list[Task]) -> list[str]:
    experiment = strategy.experiment
    lines = []
    samples = len(experiment)
    recipient = strategy.recipient
    encoded = sum(len(task.samples) for task in tasks if task.stage.images_only and not task.frames)
    if encoded:
        prompts = sum(len(run.tables.samples) for run in strategy.runs)
        lines.append(f"{_counted(encoded, 'image encoding')} for {_counted(prompts, 'prompt')}")
    shown = sum(len(sample.frames) for run in strategy.runs for sample in run.tables.samples.values())
    if shown:
        alone = sum(len(task.frames or ()) for task in tasks)
        if alone:
            lines.append(f"{_counted(alone, 'frame encoding')} for the {shown:,} in the clips")
    for donor in strategy.runs[:-1]:
        ends = {stages[-1] for stages in donor.stages.values()}
        runs = sum(len(task.samples) for task in tasks if task.run is donor and task.stage in ends)
        lines.append(f"{_counted(runs, 'donor run')} for {_counted(samples, 'sample')}")
    packings = [task.packing for task in tasks if task.packing]
    if packings:
        apart, together = (sum(packing[name].size for packing in packings) for name in ("slots", "rows"))
        lines.append(f"prompts share their common start, which leaves {together:,} of {apart:,} tokens")
    passes = [plan for task in tasks if task.run is recipient for plan in task.passes]
    branches = [branch for plan in passes for branch in plan.branches]
    used = {branch.fork.name for branch in branches if branch.fork}
    forks = [name for name in experiment.anatomy.sites if name in used]
    if forks:
        listed = forks if len(forks) < 7 else [*forks[:2], "...", forks[-1]]
        lines.append(f"the unedited part runs once, and points resume at {', '.join(listed)}")
    tails = [branch.tail for branch in branches if branch.tail]
    if tails:
        length = recipient.planner.length
        lines.append(f"the KV cache is reused, so points run as few as {min(tails):,} of {length:,} tokens")
    most = max((len(plan.branches) for plan in passes), default=0)
    if most > 1:
        lines.append(f"up to {most} points are stacked in one pass")
    return lines + ([f"({recipient.shortcuts.caveat})"] if recipient.shortcuts.caveat else [])


def _cached(strategy: Strategy, batches: list[Batch]) -> list[str]:
    """Say what this run would take from earlier calls."""
    shares = [entry for batch in batches for entry in batch.work if not isinstance(entry, Task)]
    trunks = [task.trunk for batch in batches for task in batch.tasks]
    held = {site for trunk in trunks for site in trunk["checkpoints"]}
    lines = []
    pictures = len({key for share in shares if share["kind"] == "share" for key in share["cached"]})
    if pictures:
        lines.append(f"the features of {_counted(pictures, 'picture')}")
    if held:
        sites = ", ".join(name for name in strategy.experiment.anatomy.sites if name in held)
        prefix = ", and the KV prefix" if any(trunk["kv_cache"] for trunk in trunks) else ""
        lines.append(f"checkpoints at {sites}{prefix}")
    cache = strategy.cache
    state = f"the cache holds {in_words(cache.size)} of {in_words(cache.limit)}" if cache.limit else "the cache is off"
    return [*(lines or ["nothing of this run"]), f"({state})"]


def _planned_blocks(tasks: list[Task]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for task in tasks:
        rows = len(task.packing["rows"]) if task.packing else len(task.samples)
        for plan in task.passes:
            for branch in plan.branches:
                blocks = task.run.planner.blocks_run(branch.fork, plan.until)
                counts.update([b.space for b in blocks if b.space == "llm" or task.stage.from_pixels] * rows)
    return counts


def _plain_blocks(strategy: Strategy) -> Counter[str]:
    """Count the blocks that would run with one whole pass for each sequence of each point and each donor."""
    counts: Counter[str] = Counter()
    for run in strategy.runs:
        times = len(strategy.experiment.points) if run is strategy.recipient else 1
        sequences = {"llm": len(run.tables.samples)}
        sequences["vision"] = sum(bool(sample.pictures) for sample in run.tables.samples.values())
        for block in run.planner.blocks:
            counts[block.space] += times * sequences[block.space]
    return counts


def _dropped(strategy: Strategy) -> list[str]:
    """Say what share of the LLM's work on the prompts the `Drop`s take away, at the least and the most."""
    experiment = strategy.experiment
    run = strategy.recipient
    drops = [
        [one for one in point if one.is_drop and one.selection in run.tables.labels] for point in experiment.points
    ]
    if not any(drops):
        return []
    blocks = [block for block in run.planner.blocks if block.space == "llm"]
    saved = np.zeros(len(drops))
    whole = 0
    for place in experiment.scope.places:
        picker = run.sequences.sample_picker(place)
        length = len(picker.prompt.layouts["llm"])
        whole += length * len(blocks)
        for number, of_point in enumerate(drops):
            blocks_saved = np.zeros(length)
            for drop in reversed(of_point):
                blocks_saved[picker.tokens(drop.selection)] = len(blocks_after(drop.site, run.anatomy))
            saved[number] += blocks_saved.sum()
    shares = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (saved.min() / whole, saved.max() / whole)))
    return [f"removing the tokens saves {shares} of the LLM's work on a prompt, counted in tokens times blocks"]


def _result(experiment: Experiment) -> list[str]:
    more = " and more" if any(read.sizes is None for read in experiment.reads) else ""
    lines = [in_words(experiment.result_bytes) + more]
    for read in experiment.reads:
        dims = {"sample": len(experiment)} | (read.sizes or {})
        shape = " x ".join(f"{size:,} {dim}" for dim, size in dims.items())
        lines.append(f"{read.name!r}: {shape}" + (" x what the run finds" if read.sizes is None else ""))
    return lines
