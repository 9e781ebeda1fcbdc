"""A graph compiled for one job: the actions of each of its points, and of the donors' runs that go before them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

import numpy as np

from vlmscope.anatomy import Anatomy, Feed
from vlmscope.engine.compile.actions import Action, Point
from vlmscope.engine.compile.compiler import Compiler, Origin, named_nodes
from vlmscope.engine.compile.context import Context
from vlmscope.engine.compile.draws import Draw
from vlmscope.engine.compile.linking import Linker
from vlmscope.engine.compile.refusals import refuse_idle_edits
from vlmscope.engine.compile.selection import Pending
from vlmscope.engine.compile.value_runs import at_point
from vlmscope.graph import Graph, Sweep
from vlmscope.graph.baselines import UNNAMED
from vlmscope.graph.edited_model import edits_alone
from vlmscope.graph.nodes import Node
from vlmscope.graph.sweep import choices


@dataclass(frozen=True, eq=False)
class Donor:
    """A run whose reads stay on the device, for the ops of a later run of the same job."""

    feed: Feed
    recipient: Feed
    """Whose columns its reads go by."""
    actions: Point
    edits: int
    """How many edits it makes."""


@dataclass(frozen=True, eq=False)
class Compiled:
    context: Context
    feed: Feed
    graph: Graph
    """As `Context.prepared` returns it."""
    sweeps: list[Sweep]
    points: list[Point]
    donors: list[Donor]
    """In the order in which they run."""

    @property
    def anatomy(self) -> Anatomy:
        return self.feed.anatomy

    @cached_property
    def actions(self) -> list[Action]:
        """The distinct ones of all points and donors."""
        runs = [*(donor.actions for donor in self.donors), *self.points]
        return list(dict.fromkeys(action for actions in runs for action in actions))

    @cached_property
    def by_key(self) -> dict[str, Action]:
        return {action.key: action for action in self.actions}

    @cached_property
    def single_reads(self) -> set[str]:
        """The reads that take one token at every point, and so need no token axis."""
        reads = {(action.read, action.selection) for action in self.actions if action.read and not action.is_donor}
        several = {name for name, selection in reads if not (selection.tokens._single or selection.space == "pooled")}
        return {name for name, _ in reads} - several

    def point_numbers(self, fixed: Mapping[str, int]) -> list[int]:
        """Return those of the points at which some sweeps have given values."""
        if not fixed.keys() & {sweep.name for sweep in self.sweeps}:
            return list(range(len(self.points)))
        ranges = [[fixed[one.name]] if one.name in fixed else range(len(one.values)) for one in self.sweeps]
        numbers = np.arange(len(self.points)).reshape([len(sweep.values) for sweep in self.sweeps])
        return numbers[np.ix_(*ranges)].ravel().tolist()

    def needed_for(self, actions: list[Action]) -> set[Action]:
        """Return those actions, with all that they refer to and the edits of the donors that they use."""
        needed: set[Action] = set()
        coming = list(actions)
        edits_before: dict[Action, Point] = {}
        for donor in self.donors:
            edits = [action for action in donor.actions if action.is_edit]
            edits_before |= {action: edits for action in donor.actions if action.is_donor}
        while coming:
            action = coming.pop()
            if action in needed:
                continue
            needed.add(action)
            coming += [self.by_key[key] for key in (*action.references, action.outcome) if key in self.by_key]
            coming += edits_before.get(action, [])
        return needed


def pending_in(actions: list[Action] | set[Action]) -> list[Pending]:
    selections = {action.selection for action in actions}
    pendings = {one for selection in selections for one in selection.values if isinstance(one, Pending)}
    return sorted(pendings, key=lambda pending: (pending.run, pending.point))


def compile_graph(
    context: Context, feed: Feed, layers: tuple[Graph, ...], graph: Graph, sweeps: list[Sweep], only_first: bool = False
) -> Compiled:
    """Compile a prepared graph at every point of the sweeps, or `only_first` one."""
    others: list[Compiler] = []
    compiler = Compiler(context, others, feed, layers)
    standing = compiler.standing_actions()
    unlinked = _points(compiler, compiler.actions, _with_steps_apart(graph, context, feed), sweeps, only_first)

    # A donor's own edits may ask for further donors, so this list grows.
    standing_of = {donor: donor.standing_actions() for donor in others}
    requests = {action.key: action for donor in others for action in donor.requests.values()}

    linker = Linker(context, requests)
    points = []
    for number, actions in enumerate(unlinked):
        before = standing if context.horizon.generates else _up_to_last_read(standing, actions, compiler)
        actions = compiler.in_order([*before, *actions])
        points.append(linker.linked_point(actions) if context.shares else linker.linked(actions, f"point {number}"))

    donors = _donors(context, standing_of, requests, points)
    # The compilers hold this list, and the cycle would keep their feeds' pixels until the next collection.
    others.clear()
    return Compiled(context, feed, graph, [] if only_first else sweeps, points, donors)


def bare_actions(context: Context, graph: Graph) -> list[Action]:
    """Return the distinct actions of a call's graph and of its model's edits, with their selections and no ops."""
    layers = context.feed.anatomy.options.edit_layers
    compiler = Compiler(context, [], context.feed, layers)
    standing = compiler.standing_actions(with_ops=False)
    graph = context.prepared(graph, context.feed, layers)
    points = _points(compiler, compiler.bare_actions, graph, context.value_runs.sweeps_of(graph), only_first=False)
    return list(dict.fromkeys(action for point in [standing, *points] for action in point))


def _points(
    compiler: Compiler,
    actions_of: Callable[[Origin, Node], list[Action]],
    graph: Graph,
    sweeps: list[Sweep],
    only_first: bool,
) -> list[Point]:
    nodes = named_nodes(graph)
    used = [sorted(sweep.name for sweep in compiler.context.value_runs.sweeps_of(node)) for _, node in nodes]
    for_edits = graph._needed_by(graph.edits)
    variants: dict[tuple[int, ...], list[Action]] = {}
    points = []
    for choice, is_unedited in choices(sweeps):
        actions = []
        for number, ((name, node), names) in enumerate(zip(nodes, used, strict=True), start=compiler.nodes):
            if name is None and is_unedited and not isinstance(node.op, Draw):
                continue
            # A node is compiled once for each choice of the sweeps that it uses itself.
            variant = (number, *(choice[sweep] for sweep in names))
            if variant not in variants:
                origin = Origin(variant, name, len(compiler.layers), is_step=name is None or name in for_edits)
                variants[variant] = actions_of(origin, at_point(node, choice))
            actions += variants[variant]
        refuse_idle_edits([action for action in actions if action.is_edit], compiler.anatomy)
        points.append(actions)
        if only_first:
            break
    return points


def _with_steps_apart(graph: Graph, context: Context, feed: Feed) -> Graph:
    """Make a read twice where an edit sees it step by step in generation, and the result has it whole."""
    if not context.horizon.generates:
        return graph
    for read in graph._needed_by(graph.edits).values():
        is_swept = bool(context.value_runs.sweeps_of(read.tokens))
        if is_swept or context.foresight(feed).takes_generated(read.tokens, finds_words=True):
            stepwise = edits_alone(graph, "{} at each step")
            # A read that only a Ref holds is among no results.
            returned = {name: read for name, read in graph.named_reads if not name.startswith(UNNAMED)}
            wanted = returned | graph._needed_by(list(returned.values()))
            whole = {name: read for name, read in graph.named_reads if name in wanted}
            return Graph(*stepwise.edits, **whole, **stepwise.reads)
    return graph


def _up_to_last_read(standing: Point, actions: Point, compiler: Compiler) -> Point:
    end = max((compiler.order[action.site.name] for action in actions if action.read), default=-1)
    return [action for action in standing if compiler.order[action.site.name] <= end]


def _donors(
    context: Context, standing_of: dict[Compiler, Point], requests: dict[str, Action], points: list[Point]
) -> list[Donor]:
    """Return the runs that the points need, each before those that need it."""
    runs = {}
    for compiler, standing in standing_of.items():
        reads = list(compiler.requests.values())
        edits = Linker(context, requests).linked(compiler.in_order(_up_to_last_read(standing, reads, compiler)))
        runs[compiler] = compiler.in_order([*edits, *reads])

    maker = {action.key: compiler for compiler in runs for action in compiler.requests.values()}
    needs = {
        compiler: {maker[key] for action in actions for key in action.references if key in maker} - {compiler}
        for compiler, actions in runs.items()
    }
    try:
        ordered = list(TopologicalSorter(needs).static_order())
    except CycleError:
        raise ValueError("Two runs of this graph each need a read of the other. Record one of them first.") from None

    # An edited model's edit after the last read is not made, and so needs no donor.
    used = {key for point in points for action in point for key in action.references}
    donors: list[Donor] = []
    for compiler in reversed(ordered):
        actions = runs[compiler]
        if any(action.key in used for action in actions):
            used.update(key for action in actions for key in action.references)
            count = sum(len(layer.edits) for layer in compiler.layers)
            donors.insert(0, Donor(compiler.feed, compiler.recipient, actions, count))
    return donors
