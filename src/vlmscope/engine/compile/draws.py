"""Several texts for one sample, as a sweep whose points differ only in which text they take."""

from __future__ import annotations

from typing import Any

from vlmscope import tokens
from vlmscope.graph import Edit, Graph, Sweep
from vlmscope.ops import kernels
from vlmscope.ops.base import Op, Place
from vlmscope.ops.steps import Step

DIMENSION = "draw"


class Draw(Op):
    """It counts as an edit, since the text depends on it, and it is never applied."""

    number: Any
    """Of the random stream, or of the text among the best that beam search finds."""

    def _steps(self, place: Place) -> list[Step]:
        return self._step(place, kernels.scale, {"factor": 1.0})


def with_draws(graph: Graph, count: int) -> Graph:
    if count == 1:
        return graph
    if any(sweep.name == DIMENSION for sweep in graph.sweeps):
        raise ValueError(f"num_return_sequences makes the dimension {DIMENSION!r}. Give your sweep another name.")
    return graph + Graph(Edit("logits", tokens.at(-1), Draw(Sweep(DIMENSION, range(count)))))
