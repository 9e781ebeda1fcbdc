"""Train a graph's learned arguments.

The graph is compiled once, and the rows are dealt into the same batches in every epoch. So whatever does not depend on
a learned argument runs once for each batch: its pictures, its donors, and the blocks and tokens before the first such
argument. Later epochs replay only the rest, for as many batches as the model's cache can hold.
"""

from __future__ import annotations

import gc
import math
from dataclasses import replace
from itertools import product
from typing import Any, TypedDict, cast

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope import ops
from vlmscope.data import Samples
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.compile.gradient_check import require_true_gradients
from vlmscope.engine.output.arrays import Output, gathered
from vlmscope.engine.plan.budget import Budget
from vlmscope.engine.plan.jobs import build_job
from vlmscope.engine.plan.resources import Resources
from vlmscope.engine.plan.schedule import Batch, Schedule
from vlmscope.engine.plan.strategy import Strategy
from vlmscope.engine.program.execution import Execution
from vlmscope.engine.program.lowering import Call, lower
from vlmscope.engine.remote import Remote
from vlmscope.engine.remote.connection import TooLargeError
from vlmscope.engine.running.batches import budget_after, kept_attached, run_alone, run_here
from vlmscope.engine.runtime.backward import GRADIENT
from vlmscope.engine.runtime.job import Job, Memo, Pass, Values
from vlmscope.graph import Grad, Graph, Read
from vlmscope.graph.sweep import Linked
from vlmscope.ops import Learn
from vlmscope.values import substitute, walk
from vlmscope.views import progress_bar

Arguments = dict[str, Float[Tensor, "..."]]
_VALIDATION_SHARE = 0.2
_ROWS_FOR_SCALE = 8


class Training:
    """What `model.fit` was asked for, checked. `graph` has the edits and the reads that the loss needs."""

    def __init__(
        self,
        graph: Graph,
        data: Samples,
        loss: str | Read,
        maximize: bool,
        epochs: int,
        batch_size: int,
        learning_rate: float,
        patience: int,
        seed: int,
    ) -> None:
        if not (isinstance(graph, Graph) and isinstance(data, Samples)):
            raise TypeError("fit takes a vs.Graph and then vs.Samples, which it divides into batches.")
        if not graph._learned:
            raise ValueError("The graph has nothing to train. Give an op a vs.Learn(...) as its argument.")
        read = graph.reads.get(loss) if isinstance(loss, str) else loss
        if not isinstance(read, Read) or isinstance(read, Grad):
            raise ValueError(f"loss is a vs.Read or one of the names {list(graph.reads)}, and not {loss!r}.")
        if min(epochs, batch_size, patience) < 1 or not 0 < learning_rate < math.inf:
            raise ValueError("epochs, batch_size and patience must be at least 1, and learning_rate above 0.")
        self.declared = graph
        self.data = data
        self.loss = loss if isinstance(loss, str) else "the loss"
        self.graph = Graph(*graph.edits, **graph._needed_by([graph.edits, read]) | {self.loss: read})
        idle = [learn for name, learn in graph._learned.items() if name not in self.graph._learned]
        if idle:
            raise ValueError(f"{idle[0]} is in a read that the loss does not use, so it cannot be trained.")
        self.sign = -1 if maximize else 1
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.patience = patience
        self.random = np.random.default_rng(seed)
        self.start = {
            name: learn._start(int(self.random.integers(2**62))) for name, learn in self.graph._learned.items()
        }
        # An op that would refuse the trained values must do so now. They will hardly be zero, which some ops refuse.
        self.fitted({name: value + (value == 0) for name, value in self.start.items()})
        self.train, self.validation = self._rows()

    def fitted(self, arguments: Arguments) -> Graph:
        return substitute(self.declared, lambda part: arguments[part.name] if isinstance(part, Learn) else part)

    def _rows(self) -> tuple[list[int], list[int]]:
        # Importing the fitters brings in scikit-learn, which would add a second to every first `vs.load`.
        from vlmscope.fit.splits import TIES, sides_of, tied_groups

        data = self.data
        sides = sides_of(data["split"]) if "split" in data else np.full(len(data), "train")
        if "train" not in sides:
            raise ValueError("The data's split has no training rows.")
        if "val" not in sides:
            ties = {name: data[name] for name in TIES if name in data} | data._film_ids()
            groups = tied_groups(ties, data.picture_ids())
            names = self.random.permutation(np.unique(groups[sides == "train"]))
            spared = np.isin(groups, names[: int(_VALIDATION_SHARE * len(names))])
            sides = np.where(spared & (sides == "train"), "val", sides)
        return np.flatnonzero(sides == "train").tolist(), np.flatnonzero(sides == "val").tolist()


def fit(training: Training, call: Call, resources: Resources) -> Graph:
    if call.anatomy.sandboxed:
        raise ValueError("This server's sandbox hands out copies, through which no gradient flows. Fit locally.")
    rows = sorted(training.train + training.validation)
    size = training.batch_size
    cache = resources.cache
    experiment = Execution(lower(replace(call, rows=rows, loss=training.loss)), resources).experiment()
    require_true_gradients(experiment)
    steps = _split_into_batches(training.random.permutation(np.searchsorted(rows, training.train)).tolist(), size)
    # With too few groups of rows to spare any, the training rows say which epoch is best.
    checks = _split_into_batches(np.searchsorted(rows, training.validation).tolist(), size) or steps

    arguments = {name: value.clone() for name, value in training.start.items()}
    scales = _scales(training, experiment, call, resources)
    optimiser = torch.optim.Adam(
        [{"params": [value], "lr": training.learning_rate * scales[name]} for name, value in arguments.items()],
        eps=1e-12,
    )
    losses = _Losses(Strategy(experiment, resources))
    history: list[tuple[float, float]] = []
    best = arguments
    cache._begin_call()
    try:
        with progress_bar("Fitting", training.epochs * len(steps), call.progress) as bar, kept_attached(resources):
            for epoch in range(training.epochs):
                total = 0.0
                for step in training.random.permutation(len(steps)):
                    loss, gradients = losses.of(steps[step], arguments, differentiates=True)
                    for name, value in arguments.items():
                        value.grad = training.sign * gradients[name] / len(steps[step])
                    optimiser.step()
                    total += loss
                    bar.update()
                validated = sum(losses.of(batch, arguments, differentiates=False)[0] for batch in checks)
                history.append((total / len(training.train), validated / sum(map(len, checks))))
                bar.set_postfix_str(f"epoch {epoch + 1}, validation loss {history[-1][1]:.3g}", refresh=False)
                since_best = epoch - int(np.argmin([training.sign * loss for _, loss in history]))
                best = best if since_best else {name: value.clone() for name, value in arguments.items()}
                if since_best >= training.patience:
                    break
    finally:
        cache._forget("replay")
    fitted = training.fitted(best)
    table = pd.DataFrame(history, pd.RangeIndex(1, len(history) + 1, name="epoch"), ["train", "validation"])
    fitted._set(training=table if training.validation else table.assign(validation=np.nan), fitted_arguments=best)
    return fitted


def joined_fits(graph: Graph, points: list[Graph | None]) -> Graph:
    """Return a swept graph in which each point has the values that were fitted for it. None has learned nothing."""
    sweeps = graph.sweeps
    shape = [len(sweep.values) for sweep in sweeps]

    def by_point(learn: Learn, chosen: tuple[int, ...] = ()) -> Any:
        if len(chosen) < len(sweeps):
            sweep = sweeps[len(chosen)]
            return Linked(sweep, tuple(by_point(learn, (*chosen, number)) for number in range(len(sweep.values))))
        point = points[int(np.ravel_multi_index(chosen, shape))]
        return vars(point)["fitted_arguments"].get(learn.name) if point else None

    if any(isinstance(part, Learn) for part in walk(sweeps)):
        raise ValueError("A vs.Learn among a sweep's values cannot be fitted in place. Fit each of graph.points().")
    fitted = substitute(graph, lambda part: by_point(part) if isinstance(part, Learn) else part)
    labels = product(*(sweep.labels for sweep in sweeps))
    tables = {label: point.training for label, point in zip(labels, points, strict=True) if point}
    fitted._set(training=pd.concat(tables, names=[sweep.name for sweep in sweeps]))
    return fitted


def _split_into_batches(rows: list[int], size: int) -> list[list[int]]:
    """Split the rows evenly, since a last batch of one row would get as large a step as any."""
    return [sorted(part.tolist()) for part in np.array_split(rows, math.ceil(len(rows) / size))] if rows else []


def _scales(training: Training, experiment: Experiment, call: Call, resources: Resources) -> dict[str, float]:
    """Return a unit for each learned argument, since Adam's steps have a size whatever the gradient."""
    scales = {name: float(value.square().mean().sqrt()) or 1.0 for name, value in training.start.items()}
    beside: dict[str, Action] = {}
    for action in experiment.tracked:
        for step in action.steps:
            for argument, learned in step["learned"].items():
                if argument in step["amounts"]:
                    scales[learned["name"]] = max(scales[learned["name"]], 1.0)
                elif argument in step["per_token"]:
                    beside.setdefault(learned["name"], action)
    if not beside:
        return scales
    norms = {}
    for name, action in beside.items():
        selection = action.selection
        # Tokens that another run chooses, or that only an answer has, give way to all of the site's.
        is_of_answer = selection.takes_generated and selection not in experiment.preflight.extents
        is_plain = not (selection.values or is_of_answer)
        where = {"tokens": action.node.tokens, "keys": action.node.keys} if is_plain else {}
        norms[name] = Read(action.site.name, op=ops.Norm() >> ops.Mean(), **where)
    unedited = replace(call, graph=Graph(**norms), rows=training.train[:_ROWS_FOR_SCALE], progress=False)
    for name, read in Execution(lower(unedited), resources).results(None).items():
        scales[name] = float(read.mean()) / math.sqrt(beside[name].site.width or 1) or 1.0
    return scales


class _Replay(TypedDict):
    batch: Batch
    job: Job
    """From the first pass that has a learned argument."""
    values: Values
    """What the passes before it have left."""


class _Losses:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._resources = strategy.resources
        self._is_remote = isinstance(strategy.resources.traces[0], Remote)
        self._budget = strategy.budget

    def of(self, rows: list[int], arguments: Arguments, differentiates: bool) -> tuple[float, Arguments]:
        """Return the sum of the rows' losses, and its gradients."""
        batches = self._attempt(rows, arguments, differentiates)
        while isinstance(batches, Budget):
            self._budget = batches
            gc.collect()
            batches = self._attempt(rows, arguments, differentiates)
        self._strategy.remember(self._budget)
        experiment = self._strategy.experiment
        fields = gathered(experiment, [experiment.scope.places[row] for row in rows], batches)
        loss = float(fields[cast(str, experiment.scope.loss)]["value"].data.sum())
        if not differentiates:
            return loss, {}
        gradients = {}
        for name in arguments:
            terms = [part["source"] for output in batches for part in output.values.get(GRADIENT + name, ())]
            terms = [gradient for gradient in terms if gradient is not None]
            if not terms:
                learn = experiment.declared._learned[name]
                raise ValueError(f"The loss does not depend on {learn} in a way that autograd can follow.")
            gradients[name] = torch.stack(terms).sum(0)
            if not (gradients[name].isfinite().all() and math.isfinite(loss)):
                raise ValueError(
                    "The loss or its gradient is NaN or infinite. Lower the learning rate, or avoid float16."
                )
        return loss, gradients

    def _attempt(self, rows: list[int], arguments: Arguments, differentiates: bool) -> list[Output] | Budget:
        """Return the values of each batch that the rows take, or if memory runs out, the budget to go on with."""
        batches: list[Output] = []
        for batch_rows in Schedule(self._strategy, rows, self._budget).batches:
            schedule = Schedule(self._strategy, batch_rows, self._budget)
            try:
                batches.append(self._run(schedule, arguments, differentiates))
            except (RuntimeError, MemoryError, TooLargeError) as error:
                return budget_after(error, schedule, next(iter(schedule)))
        return batches

    def _run(self, schedule: Schedule, arguments: Arguments, differentiates: bool) -> Output:
        strategy = self._strategy
        key = repr(schedule.batches)
        replay = strategy.cache._get("replay", key)
        if replay is None:
            (batch,) = schedule
            replay = self._prepared(schedule, batch)
            if strategy.uses_cache:
                strategy.cache._put("replay", key, replay)
        changes = {"learned": arguments, "differentiates": differentiates, "releases": False}
        job = [cast(Pass, entry | changes) if _learns(entry) else entry for entry in replay["job"]]
        keys = strategy.keys | {GRADIENT + name for name in arguments}
        if self._is_remote:
            values = run_alone(self._resources, job, keys)
        else:
            values = {name: list(parts) for name, parts in replay["values"].items()}
            for _ in run_here(self._resources, job, values, {}):
                pass
        return Output(strategy.experiment, replay["batch"], {key: values[key] for key in keys if key in values})

    def _prepared(self, schedule: Schedule, batch: Batch) -> _Replay:
        job = build_job(self._strategy, batch)
        # The batch's own work would keep its trunks alive, beyond what the cache counts.
        bare = Batch(batch.samples, batch.rows, batch.mains)
        if self._is_remote:  # A server keeps nothing between jobs.
            return {"batch": bare, "job": job, "values": {}}
        first = list(map(_learns, job)).index(True)
        values: Values = {}
        memo: Memo = {}
        for _ in run_here(self._resources, job[:first], values, memo):
            pass
        schedule.remember(batch, memo)
        return {"batch": bare, "job": job[first:], "values": values}


def _learns(entry: Any) -> bool:
    return entry["kind"] == "pass" and entry["learns"]
