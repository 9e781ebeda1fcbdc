"""Run an experiment batch by batch, with the next batch prepared meanwhile, and in smaller ones if memory runs out."""

from __future__ import annotations

import gc
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

from vlmscope.anatomy.observing.memory import OUT_OF_MEMORY
from vlmscope.engine.output.arrays import Output
from vlmscope.engine.plan.budget import Budget
from vlmscope.engine.plan.jobs import build_job
from vlmscope.engine.plan.resources import Resources
from vlmscope.engine.plan.schedule import Batch, Schedule
from vlmscope.engine.plan.strategy import Strategy
from vlmscope.engine.remote import Remote
from vlmscope.engine.remote.connection import TooLargeError
from vlmscope.engine.running.heap import HEAP
from vlmscope.engine.running.progress import Meter
from vlmscope.engine.running.tracing import attached
from vlmscope.engine.runtime import interpreter
from vlmscope.engine.runtime.job import Job, Memo, Pass, Release, Share, Values

_STEPS_PER_PASS = 4


def outputs_of(strategy: Strategy, samples: list[int], meter: Meter) -> Generator[Output]:
    """Yield each batch's output. The `meter` advances by one for each sample."""
    scope = strategy.experiment.scope
    points = strategy.experiment.points
    assert scope.replies or not any(action.selection.needs_text for point in points[:1] for action in point)
    budget = strategy.budget
    left = samples
    while left:
        schedule = Schedule(strategy, left, budget)
        finished: set[int] = set()
        memo: Memo = {}
        with closing(_ahead(schedule)) as jobs, kept_attached(strategy.resources):
            for batch, job in jobs:
                try:
                    values = _run_batch(schedule, batch, job, memo, meter)
                except (RuntimeError, MemoryError, TooLargeError) as error:
                    budget = budget_after(error, schedule, batch)
                    break
                finished.update(batch.samples)
                yield Output(strategy.experiment, batch, values)
        left = [sample for sample in left if sample not in finished]
        if left:
            gc.collect()
    strategy.remember(budget)


def kept_attached(resources: Resources) -> AbstractContextManager[None]:
    """Keep a lone model traced from one job to the next. Several may have modules in common, and take turns."""
    return attached(resources.traces[0]) if len(resources.traces) == 1 else nullcontext()


def run_here(
    resources: Resources, job: Job, values: Values, memo: Memo, tick: interpreter.Tick | None = None
) -> Iterator[None]:
    """Run a job on local models. It yields after each entry."""
    entries = interpreter.run_job(resources.traces, job, values, memo, tick)
    for entry in job:
        with ExitStack() as stack:
            if entry["kind"] == "pass":
                # A pass that decodes also takes the steps of its donors, which may be other models.
                # A pass that decodes also takes the steps of its donors, on their own models.
                traces = resources.traces if entry["decoding"] else [resources.traces[entry["model"]]]
                for traced in traces:
                    stack.enter_context(attached(traced))
            next(entries)
        if entry["kind"] == "pass":
            HEAP.trim_if_grown()
        yield
    # The interpreter ends by raising any check that has failed.
    next(entries, None)


def run_alone(resources: Resources, job: Job, keys: set[str]) -> Values:
    """Run a job that neither takes from the one before nor leaves anything to the next."""
    traced = resources.traces[0]
    if isinstance(traced, Remote):
        return traced.run_job(job, keys, lambda _: None)
    values: Values = {}
    with kept_attached(resources):
        for _ in run_here(resources, job, values, {}):
            pass
    return {key: values[key] for key in keys if key in values}


def budget_after(error: Exception, schedule: Schedule, batch: Batch) -> Budget:
    """Return the budget to try after a lack of memory. Raise the error if it is another, or if nothing can shrink."""
    is_known = isinstance(error, torch.OutOfMemoryError | MemoryError | TooLargeError)
    if not (is_known or OUT_OF_MEMORY.search(str(error))):
        raise error
    if schedule.strategy.give_up_cache():
        return schedule.budget
    smaller = _halved(schedule, batch)
    if smaller:
        return smaller
    error.add_note("The pass cannot be made smaller. Use fewer images, tiles or tokens, or 16 bits.")
    raise error


def _run_batch(schedule: Schedule, batch: Batch, job: Job, memo: Memo, meter: Meter) -> Values:
    strategy = schedule.strategy
    traced = strategy.resources.traces[0]
    if isinstance(traced, Remote):
        values = traced.run_job(job, strategy.keys, meter.note)
        meter.advance(len(batch.samples))
        return values
    values = {}
    # A pass that decodes takes about as long as so many others, and moves the bar with each token.
    weights = [1 + _steps_of(entry) / _STEPS_PER_PASS for entry in job]
    parts = [meter.part(len(batch.samples) * weight / sum(weights), work=1) for weight in weights]
    for _ in run_here(strategy.resources, job, values, memo, lambda share: parts[0].advance(share)):
        parts.pop(0).finish()
    schedule.remember(batch, memo)
    for sample_key in batch.forget:
        del memo[sample_key]
    return {key: values[key] for key in strategy.keys if key in values}


def _steps_of(entry: Pass | Share | Release) -> int:
    loop = entry["decoding"]["loop"] if entry["kind"] == "pass" and entry["decoding"] else None
    return loop["steps"] if loop and not loop["follows"] else 0


def _halved(schedule: Schedule, batch: Batch) -> Budget | None:
    """Fewer sweep points to a pass while there are several, and then fewer samples or sequences."""
    budget = schedule.budget
    samples = len(batch.samples)
    stacked = [plan.tokens * task.rows for task in batch.tasks for plan in task.passes if len(plan.branches) > 1]
    if stacked:
        return replace(budget, tokens=min(int(max(stacked)), budget.tokens) // 2, stretch=min(budget.stretch, 1))
    has_sequences = any(len(task.samples) > 1 and not task.run.is_tracked for task in batch.tasks)
    if not (schedule.experiment.splits and (samples > 1 or (has_sequences and budget.tokens > 1))):
        return None
    tokens = min(max((task.tokens for task in batch.tasks), default=budget.tokens), budget.tokens)
    return replace(budget, samples=max(samples // 2, 1), tokens=max(tokens // 2, 1))


def _ahead(schedule: Schedule) -> Generator[tuple[Batch, Job]]:
    """Yield each batch with its job, while another thread decodes and processes the images of the one after."""
    jobs = ((batch, build_job(schedule.strategy, batch)) for batch in schedule)
    job = next(jobs, None)
    with ThreadPoolExecutor(1, initializer=_one_core if schedule.strategy.on_cpu else None) as pool:
        while job:
            coming = pool.submit(next, jobs, None)
            yield job
            job = coming.result()


def _one_core() -> None:
    """Limit the calling thread to one core.

    A second team of OpenMP threads would make the model's sleep between ops.
    """
    torch.get_num_threads()  # torch sets a thread's number on first use, which must not come later.
    _openmp().limit(limits=1)


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")
