"""Selectors that go by a read's values. That read runs first, since tokens are chosen before a pass is planned."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from vlmscope.anatomy import Anatomy
from vlmscope.graph import Grad, Graph, Read, Sweep
from vlmscope.graph.baselines import with_baselines
from vlmscope.graph.selector import All, Both, Either, Not
from vlmscope.graph.sweep import Linked, Unedited, alternatives
from vlmscope.ops import Baseline, Ref
from vlmscope.tokens import after, generated
from vlmscope.tokens.by_value import ByValue, TokenValues
from vlmscope.values import substitute, walk

_NAME = "the values that tokens are chosen by"


def with_token_values(
    graph: Graph, anatomy: Anatomy, generating: bool, run: Callable[[Graph], dict[str, xr.DataArray]]
) -> Graph:
    """With numbers in place of each selector's Ref or Baseline."""
    order = list(anatomy.sites)

    def places(node: Any) -> list[int]:
        return [order.index(name) for name in anatomy.expand(list(alternatives(node.site)))]

    graph = with_baselines(graph) if _sources(graph) else graph
    while sources := _sources(graph):
        source = min(sources, key=lambda one: (isinstance(one, Ref), max(places(_read_of(one, graph)))))
        read, is_ref = _read_of(source, graph), isinstance(source, Ref)
        if source in _sources([read, graph.needed_by(read)]):
            raise ValueError(f"{source} chooses the tokens of its own read.")
        if is_ref and isinstance(read, Grad):
            raise ValueError(f"{source} is a gradient, which exists only after the pass. Use vs.Baseline.")
        edits = [edit for edit in graph.edits if is_ref and min(places(edit)) <= max(places(read))]
        edits = [edit for edit in edits if source not in _sources(edit)]
        first = Graph(*edits, **graph.needed_by([read, edits]), **{_NAME: read})
        if first.learned:
            raise ValueError(f"Tokens are chosen once, and {source} would change as the graph learns. Use vs.Baseline.")
        left_out = [sweep for sweep in graph.sweeps if sweep not in first.sweeps]
        if edits and source in _sources(graph.reads) and any(isinstance(part, Unedited) for part in walk(left_out)):
            raise ValueError(f"A read's tokens are chosen by {source}, which differs at vs.UNEDITED. Use vs.Baseline.")
        values = run(first)[_NAME]
        if generating and "token_id" in values.coords and _takes_generated(read.tokens):
            raise ValueError(
                f"Tokens are chosen before any is generated, by a read at {read.site} that takes generated tokens too. "
                "Give it its tokens & ~tokens.generated."
            )
        graph = substitute(graph, partial(_filled, source, _by_point(values, first.sweeps, is_ref)))
    return graph


def _sources(nodes: Any) -> list[Ref | Baseline]:
    selectors = (part for part in walk(nodes) if isinstance(part, ByValue))
    return [one for selector in selectors for one in alternatives(selector.values) if isinstance(one, Ref | Baseline)]


def _takes_generated(tokens: Any) -> bool:
    match tokens:
        case Both(a, b):
            return _takes_generated(a) and _takes_generated(b)
        case Either(a, b):
            return _takes_generated(a) or _takes_generated(b)
        case Not(a):
            return not _takes_generated(a)
        case Sweep() | Linked():
            return any(map(_takes_generated, alternatives(tokens)))
    return isinstance(tokens, All | after) or tokens == generated


def _read_of(source: Ref | Baseline, graph: Graph) -> Read:
    name = source.name if isinstance(source, Ref) else source.read
    if not isinstance(name, Read) and name not in graph.reads:
        raise ValueError(f"{source} names no read. The graph's reads are {list(graph.reads)}.")
    return name if isinstance(name, Read) else graph.reads[name]


def _by_point(values: xr.DataArray, sweeps: list[Sweep], is_ref: bool) -> Any:
    if not sweeps:
        return TokenValues.of(values, is_ref)
    sweep, *others = sweeps
    parts = (values.isel({sweep.name: number}) for number in np.arange(len(sweep.values)))
    return Linked(sweep, tuple(_by_point(part, others, is_ref) for part in parts))


def _filled(source: Ref | Baseline, values: Any, part: Any) -> Any:
    if not (isinstance(part, ByValue) and source in alternatives(part.values)):
        return part
    if part.values != source:
        raise ValueError("Sweep the selector, and not the Ref or Baseline that it goes by.")
    return part.from_fields(**part.fields() | {"values": values})
