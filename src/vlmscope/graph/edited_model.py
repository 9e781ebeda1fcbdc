"""The part of a graph that an edited model or a `Run` keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vlmscope.data import Samples
from vlmscope.graph.baselines import with_baselines
from vlmscope.graph.graph import Graph
from vlmscope.ops import Ref
from vlmscope.values import substitute, walk


def standing_edits(graph: Graph, earlier: int) -> Graph:
    """Return the edits that an edited model keeps, after the `earlier` ones that it has already."""
    if not isinstance(graph, Graph) or not graph.edits:
        raise ValueError("An edited model needs a vs.Graph with at least one edit.")
    kept = edits_alone(graph, f"the model's {{}} ({earlier})")
    if kept.sweeps:
        raise ValueError(f"An edited model is one model, and this sweeps {kept.sweeps[0].name!r}. Use graph.points().")
    if kept._learned:
        raise ValueError("The graph has vs.Learn arguments. Train them first: model.edited(model.fit(graph, ...)).")
    for part in walk(kept):
        if _rows_of(part) > 1:
            raise ValueError(
                f"An edited model runs on any data, so it cannot pair {_rows_of(part)} donors with its rows. Give one "
                "donor for all rows, or record what the edit needs, as in ops.Replace(means)."
            )
    return kept


def edits_alone(graph: Graph, new_name: str = "{}") -> Graph:
    """Return the edits and the reads that they refer to. Those are renamed, so that they clash with no other's."""
    graph = with_baselines(graph)
    reads = graph._needed_by(graph.edits)
    names = {name: new_name.format(name) for name in reads if new_name.format(name) != name}

    def renamed(part: Any) -> Any:
        return Ref(names[part.name]) if isinstance(part, Ref) and part.name in names else part

    kept = substitute(Graph(*graph.edits, **reads), renamed, in_scope=True)
    return Graph(*kept.edits, **{names.get(name, name): read for name, read in kept.named_reads})


def _rows_of(part: Any) -> int:
    """Count the rows of donors, or of a processor's output. Anything else has none."""
    if isinstance(part, Mapping):
        return len(part.get("input_ids", part.get("pixel_values", ())))
    return len(part) if isinstance(part, Samples) else 0
