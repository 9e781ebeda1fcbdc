"""Turn a call into its program. Every graph is compiled here, once, and the model does not run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vlmscope.anatomy import Anatomy, Feed
from vlmscope.engine.compile.actions import Action
from vlmscope.engine.compile.compiled import Compiled, compile_graph, pending_in
from vlmscope.engine.compile.compiler import Compiler
from vlmscope.engine.compile.context import Context
from vlmscope.engine.compile.draws import with_draws
from vlmscope.engine.compile.experiment import Experiment, Scope, require_room, spare_memory
from vlmscope.engine.compile.generation import Generation
from vlmscope.engine.compile.picking import Horizon, Known, Picker
from vlmscope.engine.compile.pointless import reads_first_answer
from vlmscope.engine.compile.preflight import is_read_at_steps
from vlmscope.engine.compile.value_runs import ValueRun
from vlmscope.engine.program.empty_rows import rows_without_tokens
from vlmscope.graph import Graph, Sweep
from vlmscope.ops.steps import ATTENDED, SOURCE

_MOST_POINTS = 1_000_000
_QUICK_POINTS = 256


@dataclass(frozen=True)
class Call:
    """What the user has asked for."""

    anatomy: Anatomy
    graph: Graph
    data: Any
    generation: Generation | None = None
    others: Mapping[int, Anatomy] = field(default_factory=dict)
    """The models that the graph's `Run`s name, by their id."""
    planned: bool = True
    """Whether sweep points and rows may share work."""
    skip_empty: bool = False
    is_strict: bool = True
    """Whether every edit must reach a read."""
    in_memory: bool = False
    """Whether the results must fit there."""
    progress: bool = False
    rows: list[int] | None = None
    """Of the data, if not all."""
    loss: str | None = None
    """The read that the graph's learned arguments are trained on."""
    on_device: bool = False
    """Whether the reads stay on the model's device."""


@dataclass(frozen=True, eq=False)
class Run:
    compiled: Compiled
    gives: Literal["values", "tokens", "results"]
    continuation: Literal["none", "decoded", "given"]
    value_run: ValueRun | None = None
    """What it was made from, if it gives values."""
    in_step: bool = False
    """Whether its edits need other runs at the tokens that it decodes, or go by those tokens themselves."""
    in_rounds: bool = False
    """Whether that takes the host, or a loop that is not ours, so that it decodes again until its text settles."""
    value_runs_in_step: tuple[Run, ...] = ()


@dataclass(frozen=True)
class Program:
    call: Call
    runs: list[Run]
    """In order. The last gives the results."""
    left_out: dict[int, str]
    """The rows in which a selector picks nothing, as far as that is known before anything runs."""

    @property
    def decoded_sweeps(self) -> list[Sweep]:
        """Those that the generated text depends on."""
        compiled = self.runs[-1].compiled
        graph = compiled.graph
        used = compiled.context.value_runs.sweeps_of([graph.edits, graph._needed_by(graph.edits)])
        names = {sweep.name for sweep in used}
        return [sweep for sweep in compiled.sweeps if sweep.name in names]

    @property
    def could_answer_in_thought(self) -> bool:
        """Whether an answer is read just after a prompt, where a model that can think might begin a thought instead."""
        compiled = self.runs[-1].compiled
        feed = compiled.feed
        if not feed.anatomy.hides_thoughts or feed.samples is None or feed.has_responses:
            return False
        picker = Picker(feed, 0, Known(compiled.context.horizon))
        points = [point for run in self.runs if run.compiled.feed is feed for point in run.compiled.points]
        answers = {action.selection for point in points for action in point if reads_first_answer(action)}
        return any(map(picker.predicts_reply, answers))


def lower(call: Call) -> Program:
    _refuse_wrong_call(call)
    context = _context(call, call.rows)
    left_out = rows_without_tokens(context, call.graph, call.progress) if call.skip_empty else {}
    if left_out:
        context = _context(call, [row for row in context.feed.rows if row not in left_out])

    feed = context.feed
    layers = call.anatomy.options.edit_layers
    graph = context.prepared(call.graph, feed, layers)
    sweeps = context.value_runs.sweeps_of(graph)
    if call.generation:
        graph = with_draws(graph, call.generation.draws)
        sweeps += [sweep for sweep in context.value_runs.sweeps_of(graph.edits[-1:]) if sweep not in sweeps]
    count = math.prod(len(sweep.values) for sweep in sweeps)
    if call.in_memory and count > _QUICK_POINTS:
        first_point = compile_graph(context, feed, layers, graph, sweeps, only_first=True)
        require_room(count * _least_bytes(call, first_point), spare_memory())
    compiled = compile_graph(context, feed, layers, graph, sweeps)

    value_runs = _value_runs(context, compiled.actions, {})
    before = [run for run in value_runs.values() if run.continuation == "none"]
    after = [run for run in value_runs.values() if run.continuation == "given"]
    if call.generation is None:
        return Program(call, [*before, Run(compiled, "results", "none")], left_out)

    edits = [action for point in compiled.points for action in point if action.is_edit]
    for_edits = compiled.needed_for(edits)
    needed = _value_runs(context, list(for_edits), {}, value_runs).values()
    in_step = tuple(run for run in needed if run in after)
    has_streams = any(map(is_read_at_steps, for_edits))
    goes_by_text = bool(in_step) or any(action.selection.waits for action in for_edits)
    in_rounds = goes_by_text or (has_streams and not call.generation.has_own_loop)
    if in_rounds and call.generation.beams > 1:
        raise ValueError(
            "An edit goes by the generated text, and in beam search a sample has no one text until the end. Choose "
            "its tokens by position, or use num_beams=1."
        )
    decoding = Run(compiled, "tokens", "decoded", None, has_streams or goes_by_text, in_rounds, in_step)

    reads = {action for point in compiled.points for action in point if action.read in call.graph.reads}
    # Which beam's tokens make the text is known only at its end.
    has_beams = call.generation.beams > 1 and any(read.selection.takes_generated for read in reads)
    if not (reads and (in_rounds or has_beams or any(_needs_whole_text(read, compiled) for read in reads))):
        return Program(call, [*before, replace(decoding, gives="results")], left_out)
    if call.generation.reaches_model:
        raise ValueError(
            "The graph's reads take a forward pass over the generated text, which would not get the keywords that "
            "generate hands on to the model. Leave those out."
        )
    return Program(call, [*before, decoding, *after, Run(compiled, "results", "given")], left_out)


def standing_actions(feed: Feed) -> list[Action]:
    """Compile the edits of a feed's own model, in the order in which they are made."""
    context = Context(feed, Horizon(), {}, shares=True, progress=False)
    compiler = Compiler(context, [], feed, feed.anatomy.options.edit_layers)
    return [action for action in compiler.in_order(compiler.standing_actions()) if action.is_edit]


def _refuse_wrong_call(call: Call) -> None:
    graph = call.graph
    if graph._learned and call.loss is None:
        raise ValueError("The graph has vs.Learn arguments, which have no value yet. Train them with model.fit.")
    if call.generation and "text" in graph.reads:
        raise ValueError("generate returns its own 'text'. Give that read another name.")
    count = math.prod(len(sweep.values) for sweep in graph.sweeps)
    if count > _MOST_POINTS:
        raise ValueError(
            f"The sweeps make {count:,} points, and the limit is {_MOST_POINTS:,}. Every combination of their "
            "values is a point, so use fewer values, or one sweep of tuples for those that move together."
        )


def _context(call: Call, rows: list[int] | None) -> Context:
    feed = Feed(call.anatomy, call.data, call.progress, rows)
    horizon = Horizon(generates=True, steps=call.generation.steps) if call.generation else Horizon()
    return Context(feed, horizon, call.others, call.planned, call.progress)


def _value_runs(
    context: Context, actions: list[Action], ordered: dict[int, Run], made: Mapping[int, Run] | None = None
) -> dict[int, Run]:
    """Add the runs that the actions' selectors go by to `ordered`, each after those that its own selectors go by."""
    for number in dict.fromkeys(pending.run for pending in pending_in(actions)):
        if number in ordered:
            continue
        source = context.value_runs.runs[number]
        if made is None:
            compiled = compile_graph(context, source.feed, source.layers, source.graph, source.sweeps)
            run = Run(compiled, "values", "given" if source.pending.waits else "none", source)
        else:
            run = made[number]
        _value_runs(context, run.compiled.actions, ordered, made)
        ordered[number] = run
    return ordered


def _needs_whole_text(read: Action, compiled: Compiled) -> bool:
    """Say whether a read cannot be made while the text is decoded, one token after another."""
    selection = read.selection
    if read.outcome is not None or selection.role == "answer" or selection.predicts or selection.waits:
        return True
    if read.site.kind == "logits" and compiled.context.foresight(compiled.feed).takes_earlier(selection.tokens):
        return True  # Decoding computes the logits of one token at a time.
    sources = [compiled.by_key[key] for key in read.references if key in compiled.by_key]
    if any(source.selection.takes_generated or source.selection.requires for source in sources):
        return True
    return selection.takes_generated and bool({ATTENDED, SOURCE}.intersection(read.references))


def _least_bytes(call: Call, first_point: Compiled) -> int:
    """Return what one point's results take if every row is like the first, before a large grid is compiled."""
    if pending_in(first_point.actions):
        return 0
    scope = Scope([0], tuple(call.graph.reads), generation=call.generation)
    return len(first_point.feed) * Experiment(first_point, scope, call.graph, {}).result_bytes
