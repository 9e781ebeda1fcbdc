"""Spell out what each `Baseline` of a graph reads."""

from __future__ import annotations

from typing import Any

from vlmscope.graph.graph import Graph
from vlmscope.graph.nodes import Read
from vlmscope.ops import Baseline, Ref
from vlmscope.ops.steps import BUILT_IN
from vlmscope.values import substitute, walk


def with_baselines(graph: Graph) -> Graph:
    """With each Baseline holding its read itself. In the unedited run, a Ref is a Baseline too."""
    return _with_baselines(graph, graph.reads)


def _with_baselines(node: Any, reads: dict[str, Read], within: tuple[str, ...] = (), is_baseline: bool = False) -> Any:
    def spelt_out(part: Any) -> Any:
        is_ref = is_baseline and isinstance(part, Ref) and part.name not in BUILT_IN
        source = part.name if is_ref else part.read if isinstance(part, Baseline) else None
        if source is None:
            return part
        if isinstance(source, Read):
            inner = _with_baselines(source, reads, within, is_baseline=True)
            return part if inner is source else Baseline(inner)
        if not isinstance(source, str) or source not in reads:
            raise ValueError(f"Baseline({source!r}) names no read. The graph's reads are {list(reads)}.")
        if source in within:
            raise ValueError(f"The read {source!r} uses its own Baseline. For its tokens as they are, use Baseline().")
        return Baseline(_with_baselines(reads[source], reads, (*within, source), is_baseline=True))

    return substitute(node, spelt_out) if any(isinstance(part, Baseline | Ref) for part in walk(node)) else node
