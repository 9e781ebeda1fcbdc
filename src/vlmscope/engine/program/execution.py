"""Carry out a program: each run in turn, with what the earlier ones have given the host.

A run is made by a *producer*, which yields the fields of some samples at a time. The plain one runs the experiment's
batches. Where each sweep point has a text of its own, the experiment runs in parts, one for each such text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xarray as xr

from vlmscope.anatomy.observing.precision import in_float32
from vlmscope.engine.compile.compiled import pending_in
from vlmscope.engine.compile.experiment import Experiment, Scope, horizon_of, require_room, spare_memory
from vlmscope.engine.compile.gradient_check import require_true_gradients
from vlmscope.engine.compile.picking import Found, Known
from vlmscope.engine.compile.value_runs import VALUES
from vlmscope.engine.output.arrays import Fields, Output, gathered
from vlmscope.engine.output.sinks import sink_for
from vlmscope.engine.output.tensors import Tensors
from vlmscope.engine.plan.resources import Resources
from vlmscope.engine.plan.strategy import Strategy
from vlmscope.engine.program.empty_rows import Written, empty_rows, rows_that_lack_text
from vlmscope.engine.program.lowering import Program, Run
from vlmscope.engine.program.token_values import from_fields, token_values
from vlmscope.engine.running.batches import outputs_of
from vlmscope.engine.running.progress import Meter
from vlmscope.graph import Graph
from vlmscope.graph.sweep import choices
from vlmscope.ops.forms import Ids
from vlmscope.views import progress_bar

Producer = Callable[[list[int], Resources, Meter], Iterator[tuple[list[int], Fields]]]
_MOST_TOGETHER = {"given": 64, "in rounds": 16}
"""So many samples have all their parts run before any goes into the sink."""
_BYTES_TOGETHER = 2**28


class Execution:
    """With a `folder`, every run has a store there."""

    def __init__(self, program: Program, resources: Resources, folder: Path | None = None) -> None:
        self._program = program
        self._call = program.call
        self._resources = resources
        self._folder = folder
        self._bar: Any = None
        self._found: Found = {}
        """What the runs that need no generated text have read."""
        self._surveys: dict[Run, Experiment] = {}
        """Of the runs that read values in the generated text, as far as they can be checked without it."""

    def experiment(self) -> Experiment:
        """Make the runs that the last one's checks depend on, and return that one's experiment."""
        self._resources.cache._begin_call()
        with self._progress([run for run in self._program.runs[:-1] if run.continuation == "none"]):
            return self._prepared()

    def results(self, store: str | Path | None) -> dict[str, xr.DataArray]:
        self._resources.cache._begin_call()
        with self._progress(self._program.runs):
            experiment = self._prepared()
            last = self._program.runs[-1]
            if not (experiment.reads or experiment.generation):
                return {}
            if self._call.in_memory:
                require_room(experiment.result_bytes, spare_memory())
            require_true_gradients(experiment)
            if last.continuation != "given":
                return self._filled(experiment, self._producer(last, experiment), store, self._folder)

            texts = self._texts(experiment, store)
            lacking = rows_that_lack_text(experiment, texts, self._call.skip_empty)
            if lacking and not experiment.splits:
                raise ValueError(f"{next(iter(lacking.values()))} To leave such rows out, use vs.Samples.")
            if lacking:
                places = [place for place in experiment.scope.places if last.compiled.feed.rows[place] not in lacking]
                experiment = experiment.varied(places=places, left_out=experiment.left_out | lacking)
            return self._filled(experiment, partial(_with_given_text, experiment, texts), store, self._folder)

    def tensors(self) -> Tensors:
        """Make a program that generates nothing, and leave its reads on the model's device."""
        self._resources.cache._begin_call()
        with self._progress(self._program.runs):
            experiment = self._prepared()
            require_true_gradients(experiment)
            outputs = _all_outputs(experiment, self._resources, Meter.of_run(self._bar, len(experiment)))
        return Tensors(experiment, outputs)

    def decoding(self, experiment: Experiment) -> Experiment:
        """Return the experiment that only makes the edits and decodes, with token ids as its text."""
        assert experiment.generation is not None
        decoded = [sweep.name for sweep in self._program.decoded_sweeps]
        fixed = {sweep.name: 0 for sweep in experiment.sweeps if sweep.name not in decoded}
        decoding = experiment.varied(reads=(), fixed=fixed, generation=experiment.generation.as_ids())
        graph = self._call.graph
        decoding.declared = Graph(*graph.edits, **graph._needed_by(graph.edits))
        return decoding

    @contextmanager
    def _progress(self, runs: list[Run]) -> Iterator[None]:
        delay = 0 if self._call.anatomy.hosting else 1
        with progress_bar("Running", Meter.total_for(len(runs)), self._call.progress and bool(runs), delay) as bar:
            self._bar = bar
            yield

    def _prepared(self) -> Experiment:
        *earlier, last = self._program.runs
        for run in (run for run in earlier if run.value_run and run.continuation == "none"):
            assert run.value_run is not None
            experiment = self._checked(run)
            require_true_gradients(experiment)
            read = self._filled(experiment, partial(_in_batches, experiment), None, self._folder)[VALUES]
            self._found = {**self._found, **token_values(run.value_run, experiment, experiment.scope.places, read)}

        experiment = self._checked(last)
        late = [run for run in earlier if run.continuation == "given"]
        for run in dict.fromkeys([*late, *last.value_runs_in_step]):
            scope = replace(experiment.scope, reads=(VALUES,), is_strict=False)
            self._surveys[run] = Experiment(run.compiled, scope, run.compiled.graph, self._resources.encoders)
            require_true_gradients(self._surveys[run])
        return experiment

    def _checked(self, run: Run) -> Experiment:
        """Return the run's experiment, on the rows in which its selectors pick something if it may leave any out."""
        call = self._call
        compiled = run.compiled
        is_last = run.gives == "results"
        left_out = dict(self._program.left_out) if is_last else {}
        if call.skip_empty:
            actions = dict.fromkeys(action for point in compiled.points for action in point)
            unchecked = [action for action in actions if pending_in([action]) or not is_last]
            known = Known(horizon_of(compiled, is_strict=False), found=self._found)
            left_out |= empty_rows(compiled.feed, unchecked, known, call.progress)
        if left_out and compiled.feed.samples is None:
            raise ValueError(f"{next(iter(left_out.values()))} To leave such rows out, use vs.Samples.")
        scope = Scope(
            places=[place for place, row in enumerate(compiled.feed.rows) if row not in left_out],
            reads=tuple(call.graph.reads) if is_last else (VALUES,),
            generation=call.generation if is_last else None,
            found=self._found,
            left_out=dict(sorted(left_out.items())),
            is_strict=call.is_strict and is_last,
            loss=call.loss if is_last else None,
            on_device=call.on_device and is_last,
        )
        # A store goes by the graph, and an earlier run's is not the user's own.
        declared = call.graph if is_last else Graph(*call.graph.edits, **call.graph.reads | compiled.graph.reads)
        return Experiment(compiled, scope, declared, self._resources.encoders, call.progress)

    def _producer(self, run: Run, experiment: Experiment) -> Producer:
        return partial(self._in_rounds, run, experiment) if run.in_rounds else partial(_in_batches, experiment)

    def _filled(
        self, experiment: Experiment, produce: Producer, store: str | Path | None, folder: Path | None
    ) -> dict[str, xr.DataArray]:
        sink = sink_for(experiment, store, folder, partial(self._recomputed, produce))
        meter = Meter.of_run(self._bar, len(experiment))
        with closing(sink.shares()) as shares:
            for share in shares:
                for samples, fields in produce(sink.unfinished(share), self._resources, meter):
                    sink.put(samples, fields)
        meter.finish()
        return sink.finish()

    def _recomputed(self, produce: Producer, samples: list[int], widens: bool) -> tuple[list[int], Fields]:
        """Compute the first batch of some samples again, for a store that checks what it holds."""
        if not widens:
            return _first(produce(samples, self._resources, Meter()))
        # What the cache holds was computed in the model's own dtype.
        with in_float32(self._call.anatomy.model):
            return _first(produce(samples, self._resources.uncached(len(samples)), Meter()))

    def _texts(self, experiment: Experiment, store: str | Path | None) -> list[Written]:
        """Decode, and read in each text the values that selectors go by."""
        (run,) = (run for run in self._program.runs if run.gives == "tokens")
        decoding = self.decoding(experiment)
        # A store's samples are settled by the text, so the text needs a store of its own to resume from.
        folder = self._folder if store is None else Path(store).expanduser().with_name(f"{Path(store).name}.tokens")
        ids = self._filled(decoding, self._producer(run, decoding), None, folder)["text"]

        places = experiment.scope.places
        late = [run for run in self._program.runs if run.value_run and run.continuation == "given"]
        parts = [fixed for fixed, _ in choices(decoding.sweeps)]
        meters = {run: Meter.of_run(self._bar, len(places) * len(parts)) for run in late}
        texts = []
        for fixed in parts:
            cells = ids.isel(fixed).values.tolist()
            replies = {place: tuple(map(int, cell.split())) for place, cell in zip(places, cells, strict=True)}
            texts.append(Written(fixed, replies, self._values_in_text(meters, fixed, replies, self._resources)))
        return texts

    def _values_in_text(
        self, meters: dict[Run, Meter], fixed: dict[str, int], replies: dict[int, Ids], resources: Resources
    ) -> Found:
        """Make the runs that `meters` has, in order, with the replies given."""
        found = self._found
        places = sorted(replies)
        for run, meter in meters.items():
            assert run.value_run is not None
            whole = self._surveys[run]
            part = whole.part(places=places, fixed=fixed, generation=None, replies=replies, found=found)
            fields = gathered(whole, places, _all_outputs(part, resources, meter))[VALUES]
            if fields:
                found = {**found, **token_values(run.value_run, whole, places, from_fields(fields))}
        return found

    def _in_rounds(
        self, run: Run, experiment: Experiment, samples: list[int], resources: Resources, meter: Meter
    ) -> Iterator[tuple[list[int], Fields]]:
        parts = [fixed for fixed, _ in choices(experiment.sweeps)]
        for together in _groups(experiment, samples, resources.batch_size or _MOST_TOGETHER["in rounds"]):
            places = [experiment.scope.places[sample] for sample in together]
            outputs = []
            for fixed in parts:
                of_part = meter.part(len(together) / len(parts), work=1)
                outputs += self._decode_until_stable(
                    run, experiment, places, {**experiment.scope.fixed, **fixed}, resources, of_part
                )
            yield together, gathered(experiment, places, outputs)

    def _decode_until_stable(
        self,
        run: Run,
        experiment: Experiment,
        places: list[int],
        fixed: dict[str, int],
        resources: Resources,
        meter: Meter,
    ) -> list[Output]:
        """Decode until the other runs have been fed the very tokens that come out.

        They are fed a guess, which is the last round's text. A token depends only on those before it, so a round is
        right up to and including the first token at which it leaves the guess, and every round settles one more.
        """
        generation = experiment.generation
        assert generation is not None
        length = generation.steps + 1
        guesses = dict.fromkeys(places, (generation.pad,) * length)
        # Rounding may undo a token that was settled, so there are rounds to spare.
        for _ in range(2 * length + 1):
            # An op that draws random numbers must draw the same ones in every round.
            with torch.random.fork_rng():
                torch.manual_seed(generation.seed_for(places[0]))
                meters = dict.fromkeys(run.value_runs_in_step, Meter())
                found = self._values_in_text(meters, fixed, guesses, resources)
                part = experiment.part(places=places, fixed=fixed, replies=guesses, found=found)
                outputs = _all_outputs(part, resources, Meter())
            replies = {place: ids for output in outputs for (place, _), ids in output.replies.items()}
            if all(ids[:-1] == guesses[place][: len(ids) - 1] for place, ids in replies.items()):
                meter.finish()
                return outputs
            guesses = {place: ids + (generation.pad,) * (length - len(ids)) for place, ids in replies.items()}
            meter.advance(1 / length)
        raise ValueError(
            "The generated text does not settle, since an edit at one token depends on later ones, or differs from one "
            "pass to the next. Let the reads that edits use treat each token alone."
        )


def _in_batches(
    experiment: Experiment, samples: list[int], resources: Resources, meter: Meter
) -> Iterator[tuple[list[int], Fields]]:
    with closing(outputs_of(Strategy(experiment, resources), samples, meter)) as outputs:
        for output in outputs:
            yield output.batch.samples, gathered(experiment, output.places, [output])


def _with_given_text(
    experiment: Experiment, texts: list[Written], samples: list[int], resources: Resources, meter: Meter
) -> Iterator[tuple[list[int], Fields]]:
    fitting = _BYTES_TOGETHER * len(experiment) // max(experiment.result_bytes, 1)
    for together in _groups(experiment, samples, max(min(fitting, _MOST_TOGETHER["given"]), 1)):
        places = [experiment.scope.places[sample] for sample in together]
        outputs = _outputs_on_texts(experiment, texts, places, resources, meter)
        fields = gathered(experiment, places, outputs)
        # Where all these texts are too short for a read, its NaN take their axes from a longer one.
        helpers = [] if all(fields.values()) else _longest_first(experiment, texts, places)
        for other in helpers:
            outputs += _outputs_on_texts(experiment, texts, [other], resources, Meter())
            places.append(other)
            fields = gathered(experiment, places, outputs)
            if all(fields.values()):
                break
        own = slice(len(together))
        yield together, {name: {field: one[own] for field, one in arrays.items()} for name, arrays in fields.items()}


def _outputs_on_texts(
    experiment: Experiment, texts: list[Written], places: list[int], resources: Resources, meter: Meter
) -> list[Output]:
    outputs = []
    for text in texts:
        part = experiment.part(places=places, fixed=text.fixed, generation=None, replies=text.replies, found=text.found)
        outputs += _all_outputs(part, resources, meter.part(len(part) / len(texts), work=len(part)))
    return outputs


def _longest_first(experiment: Experiment, texts: list[Written], left_out: list[int]) -> list[int]:
    places = [place for place in experiment.scope.places if place not in left_out]
    return sorted(places, key=lambda place: -max(len(text.replies[place]) for text in texts))


def _all_outputs(part: Experiment, resources: Resources, meter: Meter) -> list[Output]:
    return list(outputs_of(Strategy(part, resources), list(range(len(part))), meter))


def _groups(experiment: Experiment, samples: list[int], size: int) -> list[list[int]]:
    """Split the samples into groups in which those with the same pictures are together, each in its own order."""
    size = size if experiment.splits else len(experiment)
    ordered = experiment.by_picture(samples)
    return [sorted(ordered[start : start + size]) for start in range(0, len(ordered), size)]


def _first(produced: Iterator[tuple[list[int], Fields]]) -> tuple[list[int], Fields]:
    with closing(produced):  # type: ignore[type-var]
        return next(produced)
