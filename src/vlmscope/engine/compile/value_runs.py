"""Split off the runs that selectors go by. Tokens are chosen before a pass is planned, so such a run comes first."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from vlmscope.anatomy import Feed
from vlmscope.engine.compile.foresight import Foresight
from vlmscope.engine.compile.selection import Pending
from vlmscope.graph import Grad, Graph, Read, Sweep
from vlmscope.graph.sweep import Linked, Unedited, alternatives, choices, chosen
from vlmscope.ops import Baseline, Ref, Run
from vlmscope.tokens.by_value import ByValue
from vlmscope.tokens.thoughts import Stage
from vlmscope.values import substitute, walk

VALUES = "the values that tokens are chosen by"
"""The name of such a run's read."""


@dataclass(frozen=True, eq=False)
class ValueRun:
    feed: Feed
    layers: tuple[Graph, ...]
    """The edits that the model makes in it, before those of the graph."""
    graph: Graph
    sweeps: list[Sweep]
    is_ref: bool
    """Whether it stands for a read in the run that uses it, which must then come first there."""
    reads_text: bool
    """Whether its read takes generated tokens."""
    pending: Pending


class ValueRuns:
    """All those of one call, by number."""

    def __init__(self) -> None:
        self.runs: list[ValueRun] = []

    def split(self, graph: Graph, feed: Feed, layers: tuple[Graph, ...], foresight: Foresight) -> Graph:
        """Return the graph with a `Pending` in place of each selector's Ref or Baseline, which must be spelt out."""
        order = list(feed.anatomy.sites)

        def places(node: Any) -> list[int]:
            return [order.index(name) for name in feed.anatomy.expand(list(alternatives(node.site)))]

        # Baselines come first, and then Refs in the model's order, since a later one may depend on an earlier.
        while sources := _sources(graph):
            source = min(sources, key=lambda one: (isinstance(one, Ref), max(places(_read_of(one, graph)))))
            read = _read_of(source, graph)
            is_ref = isinstance(source, Ref)
            if source in _sources([read, graph._needed_by(read)]):
                raise ValueError(f"{source} chooses the tokens of its own read.")
            if is_ref and isinstance(read, Grad):
                raise ValueError(f"{source} is a gradient, which exists only after the pass. Use vs.Baseline.")
            edits = [edit for edit in graph.edits if is_ref and min(places(edit)) <= max(places(read))]
            edits = [edit for edit in edits if source not in _sources(edit)]
            first = Graph(*edits, **graph._needed_by([read, edits]), **{VALUES: read})
            if first._learned:
                raise ValueError(
                    f"Tokens are chosen once, and {source} would change as the graph learns. Use vs.Baseline."
                )
            sweeps = self.sweeps_of(first)
            if edits:
                # At vs.UNEDITED those edits are not made, whichever sweep has that value.
                names = [sweep.name for sweep in sweeps]
                sweeps += [one for one in self.sweeps_of(graph) if _has_unedited(one) and one.name not in names]
            reads_text = foresight.generates and _reads_text([read, graph._needed_by(read)], sweeps, feed, foresight)
            waits = reads_text or (foresight.generates and _may_go_by_text(first, layers))
            pending = Pending(len(self.runs), tuple(sweep.name for sweep in sweeps), _shown(source), waits)
            pending = self._added(ValueRun(feed, layers, first, sweeps, is_ref, reads_text, pending))
            graph = substitute(graph, partial(_filled, source, pending), in_scope=True)
        return graph

    def sweeps_of(self, nodes: Any) -> list[Sweep]:
        """Return the sweeps that some nodes depend on, in order of first use, those of their pending values too."""
        by_name: dict[str, Sweep] = {}
        for part in walk(nodes):
            used = [part] if isinstance(part, Sweep) else []
            if isinstance(part, Pending):
                used = list(self.runs[part.run].sweeps)
            for sweep in used:
                by_name.setdefault(sweep.name, sweep)
        return list(by_name.values())

    def _added(self, new: ValueRun) -> Pending:
        # An edited model asks for the same values in every run on the same samples.
        for run in self.runs:
            is_same = (run.layers, run.graph, run.sweeps, run.is_ref) == (new.layers, new.graph, new.sweeps, new.is_ref)
            if run.feed is new.feed and is_same:
                return run.pending
        self.runs.append(new)
        return new.pending


def at_point(node: Any, choice: dict[str, int]) -> Any:
    """Return the node with each sweep, and each pending value, as it is at one point."""

    def placed(part: object) -> Any:
        if not isinstance(part, Pending) or part.point or not part.sweeps:
            return part
        return part._from_fields(**part._field_values() | {"point": tuple(choice[name] for name in part.sweeps)})

    return substitute(chosen(node, choice), placed)


def _may_go_by_text(first: Graph, layers: tuple[Graph, ...]) -> bool:
    """Say whether some edit of the run may choose its tokens by values that are read in the generated text."""
    others = [part for part in walk([first, layers]) if isinstance(part, Run)]
    edits_of_others = [model.anatomy.edits for run in others for model in alternatives(run.model) if model]
    if any(isinstance(part, ByValue | Stage) for part in walk([layers, others, edits_of_others])):
        return True
    if any(isinstance(part, Stage) for part in walk(first)):
        return True
    return any(isinstance(part, Pending) and part.waits for part in walk(first))


def _reads_text(reads: Any, sweeps: list[Sweep], feed: Feed, foresight: Foresight) -> bool:
    for read in (part for part in walk(reads, in_scope=True) if isinstance(part, Read)):
        sites = feed.anatomy.expand(list(alternatives(read.site)))
        if all(feed.anatomy.sites[name].space != "llm" for name in sites):
            continue
        names = {part.name for part in walk(read.tokens) if isinstance(part, Sweep)}
        for choice, is_unedited in choices([sweep for sweep in sweeps if sweep.name in names]):
            if not is_unedited and foresight.takes_generated(chosen(read.tokens, choice), finds_words=True):
                return True
    return False


def _has_unedited(sweep: Sweep) -> bool:
    return any(isinstance(value, Unedited) for value in sweep.values)


def _sources(nodes: Any) -> list[Ref | Baseline]:
    selectors = (part for part in walk(nodes, in_scope=True) if isinstance(part, ByValue))
    return [one for selector in selectors for one in alternatives(selector.values) if isinstance(one, Ref | Baseline)]


def _shown(source: Ref | Baseline) -> str:
    if isinstance(source, Ref):
        return repr(source)
    return f"Baseline of {source.read.site}" if isinstance(source.read.site, str) else "Baseline"


def _read_of(source: Ref | Baseline, graph: Graph) -> Read:
    name = source.name if isinstance(source, Ref) else source.read
    if not isinstance(name, Read) and name not in graph.reads:
        raise ValueError(f"{source} names no read. The graph's reads are {list(graph.reads)}.")
    return name if isinstance(name, Read) else graph.reads[name]


def _filled(source: Ref | Baseline, pending: Pending, part: object) -> Any:
    if not (isinstance(part, ByValue) and source in alternatives(part.values)):
        return part
    return part._from_fields(**part._field_values() | {"values": _replaced(part.values, source, pending)})


def _replaced(values: Any, source: Ref | Baseline, pending: Pending) -> Any:
    """Put `pending` in the place of `source`. A sweep itself stays as it is, since another node may use it too."""
    if not isinstance(values, Sweep | Linked):
        return pending if values == source else values
    sweep = values if isinstance(values, Sweep) else values.sweep
    return Linked(sweep, tuple(_replaced(value, source, pending) for value in values.values))
