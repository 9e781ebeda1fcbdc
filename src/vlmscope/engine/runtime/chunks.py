"""Read an attention pattern that is too large to hold, a few heads or queries at a time.

An op's first steps often treat each head or each query alone. Those run on each chunk as it is computed, and the later
steps on what they leave.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from vlmscope.engine.runtime.apply import References, apply_operation, check_finite, file_read, references_of
from vlmscope.engine.runtime.indexing import Taken, subset
from vlmscope.engine.runtime.job import Operation, Pieces, State
from vlmscope.ops.steps import Applied, steps_apart

_FIELDS = {"head": "heads", "token": "columns"}


def read_in_chunks(
    operation: Operation, pieces: Pieces, keys: int, take: Callable[[Pieces], Taken], state: State
) -> None:
    """Make a read one piece at a time. `take` computes a piece, whose queries each have so many `keys`."""
    for number in range(len(pieces["row"])):
        piece = subset(pieces, np.array([number]))
        references = references_of(operation, piece, state)
        file_read(operation, piece, _evaluated(operation, piece, references, keys, take, state), state)


def _evaluated(
    operation: Operation, piece: Any, references: References, keys: int, take: Callable[[Pieces], Taken], state: State
) -> Applied:
    """Apply the op to one piece. If that is too large, split it along the axis that most steps treat apart."""
    sizes = {axis: piece[field].shape[1] for axis, field in _FIELDS.items()}
    steps = operation["steps"]
    size = keys * sizes["head"] * sizes["token"]
    most = state["plan"]["chunk"]
    if size <= most or size == keys:
        taken = take(piece)
        check_finite(operation, taken, state)
        return apply_operation(operation, piece, references, taken, state)

    early, axis = max((steps_apart(steps, operation["axes"], axis), axis) for axis in sizes if sizes[axis] > 1)
    width = max(most * sizes[axis] // size, 1)
    whole: dict[str, Any] = {}
    for start in range(0, sizes[axis], width):
        chunk = piece | {_FIELDS[axis]: piece[_FIELDS[axis]][:, start : start + width]}
        part: Any = _evaluated({**operation, "steps": steps[:early]}, chunk, references, keys, take, state)
        for name in ("value", "index"):
            whole[name] = _filled(whole.get(name), part[name], 1 + part["axes"].index(axis), start, sizes[axis])
    if early == len(steps):
        return {"value": whole["value"], "index": whole["index"], "axes": part["axes"]}
    later = {(number - early, name): located for (number, name), located in references.items()}
    rest: Operation = {**operation, "steps": steps[early:], "axes": part["axes"]}
    return apply_operation(rest, piece, later, whole["value"], state)


def _filled(whole: Tensor | None, part: Tensor | None, dim: int, start: int, size: int) -> Tensor | None:
    """Write a part into the whole, since joining the parts at the end would hold them twice."""
    if part is None:
        return None
    whole = part.new_empty(*part.shape[:dim], size, *part.shape[dim + 1 :]) if whole is None else whole
    whole.narrow(dim, start, part.shape[dim]).copy_(part)
    return whole
