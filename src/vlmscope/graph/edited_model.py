"""The part of a graph that an edited model keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vlmscope.data import Samples
from vlmscope.graph.graph import Graph
from vlmscope.graph.selector import Selector
from vlmscope.ops import Baseline, Displace, Patch, Ref
from vlmscope.values import substitute, walk


def standing_edits(graph: Graph, earlier: int) -> Graph:
    """Its edits and the reads that they need, renamed apart from any graph's and from those of `earlier` edits."""
    if not isinstance(graph, Graph) or not graph.edits:
        raise ValueError("An edited model needs a vs.Graph with at least one edit.")
    kept = Graph(*graph.edits, **graph.needed_by(graph.edits))
    if kept.sweeps:
        raise ValueError(f"An edited model is one model, and this sweeps {kept.sweeps[0].name!r}. Use graph.points().")
    if kept.learned:
        raise ValueError("The graph has vs.Learn arguments. Train them first: model.edited(model.fit(graph, ...)).")
    for part in walk(kept):
        has_donors = isinstance(part, Patch | Displace) and any(
            isinstance(argument, Samples | Mapping) for argument in part.fields().values()
        )
        goes_by_read = isinstance(part, Selector) and any(isinstance(inner, Ref) for inner in walk(part))
        if has_donors or goes_by_read or isinstance(part, Baseline):
            raise ValueError(
                f"An edited model runs on any data in one pass, and {part} needs another run first. Record what it "
                "needs, and give that to the op, as in ops.Replace(means)."
            )
    names = {name: f"the model's {name} ({earlier})" for name in kept.reads}

    def renamed(part: Any) -> Any:
        return Ref(names[part.name]) if isinstance(part, Ref) and part.name in names else part

    kept = substitute(kept, renamed)
    return Graph(*kept.edits, **{names[name]: read for name, read in kept.named_reads})
