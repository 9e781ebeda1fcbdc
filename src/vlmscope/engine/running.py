"""Run an experiment batch by batch, with the next batch prepared meanwhile, and in smaller ones if memory runs out."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from tqdm import TqdmWarning

from vlmscope.engine import interpreter
from vlmscope.engine.experiment import Experiment, Fields
from vlmscope.engine.plan import Pass, plan_job
from vlmscope.engine.remote import Remote
from vlmscope.engine.remote.connection import TooLargeError
from vlmscope.engine.schedule import Lot, Schedule
from vlmscope.engine.sinks import Sink, sink_for

with warnings.catch_warnings(category=TqdmWarning, action="ignore"):  # A notebook without widgets gets a text bar.
    from tqdm.auto import tqdm

_BAR = "{percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left{postfix}"
_TICKS = 1000
"""Of the progress bar, for each sample."""


def run(
    experiment: Experiment, traced: Any, store: str | Path | None, folder: Path | None, progress: bool
) -> dict[str, xr.DataArray]:
    sink = sink_for(experiment, store, folder, partial(_first_batch, experiment, traced))
    size, tokens = experiment.batch_size, experiment.tokens
    with closing(sink.shares()) as shares:
        for rows in shares:
            options = {
                "disable": not progress,
                "delay": 0 if isinstance(traced, Remote) else 1,
                "leave": False,
                "smoothing": 0,
                "bar_format": _BAR,
            }
            with tqdm(total=len(rows) * _TICKS, **options) as bar:
                while left := sink.unfinished(rows):
                    bar.update((len(rows) - len(left)) * _TICKS - bar.n)
                    if smaller := _attempt(Schedule(experiment, left, size, tokens), traced, sink, bar):
                        size, tokens = smaller
                        gc.collect()
    return sink.finish()


def _first_batch(experiment: Experiment, traced: Any, rows: list[int]) -> tuple[list[int], Fields]:
    lot = next(iter(Schedule(experiment, rows, experiment.batch_size, experiment.tokens)))
    job, keys = plan_job(experiment, lot), experiment.keys
    values = (
        traced.run_job(job, keys, lambda _: None)
        if isinstance(traced, Remote)
        else interpreter.serve(traced, job, keys)
    )
    return lot.rows, experiment.fields(values, len(lot.rows))


def _attempt(schedule: Schedule, traced: Any, sink: Sink, bar: Any) -> tuple[int, int] | None:
    """If memory runs out, the batch size and the tokens per pass to go on with."""
    memo: dict[str, Any] = {}
    with closing(_ahead(schedule)) as jobs:
        for lot, job in jobs:
            values: dict[str, Any] = {}
            ticks, begun = len(lot.rows) * _TICKS, bar.n
            try:
                if isinstance(traced, Remote):
                    values = traced.run_job(job, schedule.experiment.keys, bar.set_postfix_str)
                    bar.update(ticks)
                else:
                    for done, _ in enumerate(interpreter.run_job(traced, job, values, memo), start=1):
                        bar.update(begun + ticks * done // len(job) - bar.n)
            except (RuntimeError, MemoryError, TooLargeError) as error:
                # A CPU's allocator raises a plain RuntimeError.
                exhausted = isinstance(
                    error, torch.OutOfMemoryError | MemoryError | TooLargeError
                ) or "allocate memory" in str(error)
                if exhausted and (smaller := _halved(schedule, lot)):
                    return smaller
                if exhausted:
                    error.add_note("The pass cannot be made smaller. Use fewer images, tiles or tokens, or 16 bits.")
                raise
            sink.put(lot.rows, schedule.experiment.fields(values, len(lot.rows)))
    return None


def _halved(schedule: Schedule, lot: Lot) -> tuple[int, int] | None:
    """Fewer sweep points to a pass while there are several, and then fewer samples."""
    if stacked := [outline.tokens for outline in lot.outlines if len(outline.lanes) > 1]:
        return schedule.size, int(max(stacked) * len(lot.rows) / 2)
    splits = len(lot.rows) > 1 and schedule.experiment.splits
    return (len(lot.rows) // 2, schedule.tokens // 2) if splits else None


def _ahead(schedule: Schedule) -> Generator[tuple[Lot, list[Pass]]]:
    """Each batch with its job. Another thread decodes and processes the images of the one after."""
    jobs = ((lot, plan_job(schedule.experiment, lot)) for lot in schedule)
    job = next(jobs, None)
    with ThreadPoolExecutor(1) as pool:
        while job:
            coming = pool.submit(next, jobs, None)
            yield job
            job = coming.result()
