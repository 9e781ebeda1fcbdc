"""Spell out what each `Baseline` of a graph reads, and name the reads that its `Ref`s hold."""

from __future__ import annotations

from typing import Any

from vlmscope.graph.graph import Graph
from vlmscope.graph.nodes import Grad, Read
from vlmscope.graph.sweep import Linked, Sweep, Unedited, alternatives
from vlmscope.ops import Baseline, Ref
from vlmscope.ops.steps import BUILT_IN
from vlmscope.values import substitute, walk

UNNAMED = "Ref "
"""Begins the name of a read that only a Ref holds."""


def with_baselines(graph: Graph) -> Graph:
    """Return the graph with each Baseline holding its read itself, so that it needs no name.

    In the unedited run, a Ref is a Baseline too, and so is the outcome of a gradient.
    """
    graph = _with_named_refs(graph)
    return _with_baselines(graph, graph.reads)


def _with_named_refs(graph: Graph) -> Graph:
    names: dict[Read, str] = {}
    reads: dict[str, Read] = {}

    def named(part: Any) -> Any:
        if not (isinstance(part, Ref) and isinstance(part.name, Read)):
            return part
        if part.name not in names:
            # Reads at one site are made in the graph's order, so those that this one refers to come first.
            read = substitute(part.name, named, in_scope=True)
            names[part.name] = f"{UNNAMED}{len(graph.named_reads) + len(reads)}"
            reads[names[part.name]] = read
        return Ref(names[part.name])

    if not any(isinstance(part, Ref) and isinstance(part.name, Read) for part in walk(graph, in_scope=True)):
        return graph
    graph = substitute(graph, named, in_scope=True)
    return Graph(*graph.edits, **reads, **graph.reads)


def _with_baselines(node: Any, reads: dict[str, Read], within: tuple[str, ...] = (), is_baseline: bool = False) -> Any:
    def spelt_out(part: Any) -> Any:
        if is_baseline and isinstance(part, Grad) and any(isinstance(name, str) for name in alternatives(part.of)):
            return part._from_fields(**part._field_values() | {"of": _as_baselines(part.of)})
        is_ref = is_baseline and isinstance(part, Ref) and part.name not in BUILT_IN
        source = part.name if is_ref else part.read if isinstance(part, Baseline) else None
        if source is None:
            return part
        if isinstance(source, Sweep | Linked):
            return _as_baselines(source)
        if isinstance(source, Read):
            inner = _with_baselines(source, reads, within, is_baseline=True)
            return part if inner is source else Baseline(inner)
        if not isinstance(source, str) or source not in reads:
            raise ValueError(f"Baseline({source!r}) names no read. The graph's reads are {list(reads)}.")
        if source in within:
            raise ValueError(f"The read {source!r} uses its own Baseline. For its tokens as they are, use Baseline().")
        return Baseline(_with_baselines(reads[source], reads, (*within, source), is_baseline=True))

    if not any(isinstance(part, Baseline | Ref | Grad) for part in walk(node, in_scope=True)):
        return node
    return substitute(node, spelt_out, in_scope=True)


def _as_baselines(reads: Any) -> Any:
    """Turn a read's name, or a sweep of names, into Baselines."""
    if not isinstance(reads, Sweep | Linked):
        return reads if isinstance(reads, Unedited) else Baseline(reads)
    sweep = reads if isinstance(reads, Sweep) else reads.sweep
    return Linked(sweep, tuple(map(_as_baselines, reads.values)))
