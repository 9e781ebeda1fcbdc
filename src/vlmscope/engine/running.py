"""Run an experiment batch by batch, with the next batch prepared meanwhile, and in smaller ones if memory runs out."""

from __future__ import annotations

import gc
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from threadpoolctl import ThreadpoolController

from vlmscope.anatomy.memory import OUT_OF_MEMORY
from vlmscope.anatomy.precision import in_float32
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.gradient_check import require_true_gradients
from vlmscope.engine.output.arrays import Fields, batch_fields
from vlmscope.engine.output.sinks import Sink, sink_for
from vlmscope.engine.plan.budget import Budget
from vlmscope.engine.plan.cache import Cache
from vlmscope.engine.plan.jobs import build_job
from vlmscope.engine.plan.schedule import Batch, Schedule
from vlmscope.engine.plan.strategy import Strategy
from vlmscope.engine.remote import Remote
from vlmscope.engine.remote.connection import TooLargeError
from vlmscope.engine.runtime import interpreter
from vlmscope.engine.runtime.job import Job, Memo, Values
from vlmscope.engine.scoring import scored_fields
from vlmscope.engine.tracing import attached
from vlmscope.views import progress_bar

_TICKS = 1000
"""Of the progress bar, for each sample."""
_SCORED_TOGETHER = 64
"""So many rows have their answers of several tokens scored before any is put into the sink."""


def run(
    strategy: Strategy, traced: Any, store: str | Path | None, folder: Path | None, progress: bool
) -> dict[str, xr.DataArray]:
    experiment, budget = strategy.experiment, strategy.budget
    require_true_gradients(experiment)
    sink = sink_for(experiment, store, folder, partial(_first_batch, strategy, traced))
    strategy.cache.begin_call()
    with closing(sink.shares()) as shares:
        for rows in shares:
            with progress_bar("Running", len(rows) * _TICKS, progress, 0 if isinstance(traced, Remote) else 1) as bar:
                while left := sink.unfinished(rows):
                    bar.update((len(rows) - len(left)) * _TICKS - bar.n)
                    left = experiment.by_picture(left)[:_SCORED_TOGETHER] if experiment.scored else left
                    scores = _scores(strategy, traced, left)
                    if len(scores) == len(experiment.reads) > 0 and not experiment.generation:
                        sink.put(left, scores)
                        continue
                    put = partial(_put, sink, scores, left)
                    if smaller := _attempt(Schedule(strategy, left, budget), traced, put, bar):
                        budget = smaller
                        gc.collect()
    strategy.remember(budget)
    return sink.finish()


def run_alone(job: Job, traced: Any, keys: set[str]) -> Values:
    """A job that neither takes from the one before nor leaves anything to the next."""
    if isinstance(traced, Remote):
        return traced.run_job(job, keys, lambda _: None)
    with attached(traced):
        return interpreter.serve(traced, job, keys)


def _first_batch(strategy: Strategy, traced: Any, rows: list[int], widens: bool) -> tuple[list[int], Fields]:
    experiment = strategy.experiment
    if widens:
        # What the cache holds was computed in the model's own dtype.
        no_cache = Cache()
        no_cache.limit = 0
        widened = Strategy(experiment, len(rows), no_cache)
        with in_float32(experiment.anatomy.model):
            return _first_batch(widened, traced, rows, widens=False)
    batch = next(iter(Schedule(strategy, rows, strategy.budget)))
    values = run_alone(build_job(strategy, batch), traced, strategy.keys)
    return batch.rows, batch_fields(experiment, values, batch) | _scores(strategy, traced, batch.rows)


def _scores(strategy: Strategy, traced: Any, rows: list[int]) -> Fields:
    def run_again(again: Experiment) -> dict[str, xr.DataArray]:
        size = strategy.budget.rows if strategy.budget.is_fixed else None
        return run(Strategy(again, size, strategy.cache), traced, None, None, progress=False)

    return scored_fields(strategy.experiment, rows, run_again) if strategy.experiment.scored else {}


def _put(sink: Sink, scores: Fields, scored_rows: list[int], rows: list[int], fields: Fields) -> None:
    of_batch = {
        name: {"value": read["value"][[scored_rows.index(row) for row in rows]]} for name, read in scores.items()
    }
    sink.put(rows, fields | of_batch)


def _attempt(schedule: Schedule, traced: Any, put: Callable[[list[int], Fields], None], bar: Any) -> Budget | None:
    """If memory runs out, the budget to go on with."""
    memo: Memo = {}
    with closing(_ahead(schedule)) as jobs, attached(traced):
        for batch, job in jobs:
            try:
                values = _run_batch(schedule, batch, job, traced, memo, bar)
            except (RuntimeError, MemoryError, TooLargeError) as error:
                return budget_after(error, schedule, batch)
            put(batch.rows, batch_fields(schedule.experiment, values, batch))
    return None


def budget_after(error: Exception, schedule: Schedule, batch: Batch) -> Budget:
    """The budget to try next, if the error is a lack of memory and there is one. Otherwise the error is raised."""
    is_known = isinstance(error, torch.OutOfMemoryError | MemoryError | TooLargeError)
    if not (is_known or OUT_OF_MEMORY.search(str(error))):
        raise error
    if schedule.strategy.give_up_cache():
        return schedule.budget
    if smaller := _halved(schedule, batch):
        return smaller
    error.add_note("The pass cannot be made smaller. Use fewer images, tiles or tokens, or 16 bits.")
    raise error


def _run_batch(schedule: Schedule, batch: Batch, job: Job, traced: Any, memo: Memo, bar: Any) -> Values:
    ticks, begun = len(batch.rows) * _TICKS, bar.n
    if isinstance(traced, Remote):
        values = traced.run_job(job, schedule.strategy.keys, bar.set_postfix_str)
        bar.update(ticks)
        return values
    values = {}
    for done, _ in enumerate(interpreter.run_job(traced, job, values, memo), start=1):
        bar.update(begun + ticks * done // len(job) - bar.n)
    schedule.remember(batch, memo)
    for sample_key in batch.forget:
        del memo[sample_key]
    return values


def _halved(schedule: Schedule, batch: Batch) -> Budget | None:
    """Fewer sweep points to a pass while there are several, and then fewer samples."""
    budget, rows = schedule.budget, len(batch.rows)
    stacked = [plan.tokens * task.rows for task in batch.tasks for plan in task.passes if len(plan.branches) > 1]
    if stacked:
        return replace(budget, tokens=min(int(max(stacked)), budget.tokens) // 2)
    splits = rows > 1 and schedule.experiment.splits
    tokens = min(max((task.tokens for task in batch.tasks), default=budget.tokens), budget.tokens)
    return replace(budget, rows=rows // 2, tokens=max(tokens // 2, 1)) if splits else None


def _ahead(schedule: Schedule) -> Generator[tuple[Batch, Job]]:
    """Each batch with its job. Another thread decodes and processes the images of the one after."""
    jobs = ((batch, build_job(schedule.strategy, batch)) for batch in schedule)
    job = next(jobs, None)
    with ThreadPoolExecutor(1, initializer=_one_core if schedule.strategy.on_cpu else None) as pool:
        while job:
            coming = pool.submit(next, jobs, None)
            yield job
            job = coming.result()


def _one_core() -> None:
    """For the calling thread alone. A second team of OpenMP threads would make the model's team sleep between ops."""
    torch.get_num_threads()  # torch sets a thread's number on first use, which must not come later.
    _openmp().limit(limits=1)


@cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")
