"""Apply a site's operations to one activation: take the pieces, run the op on them together, and write back or file."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vlmscope.engine.runtime.checks import overflow_advice, raise_failed, total
from vlmscope.engine.runtime.indexing import Taken, counts, on_device, put, subset, take, take_attended
from vlmscope.engine.runtime.job import Operation, Pieces, Reading, State
from vlmscope.engine.runtime.logits import unembed
from vlmscope.engine.runtime.values import Located, file, locate, note, recall, shapes_of
from vlmscope.ops.steps import (
    ACTIVATION,
    ATTENDED,
    BUILT_IN,
    SOURCE,
    TARGETS,
    Applied,
    Calls,
    Step,
    apply_steps,
    beside,
    repeat_calls,
)

References = dict[tuple[int, str], Located]
"""For a step's number and an argument's name."""


Recording = list[tuple[Pieces, Calls]]
"""An edit as it was made: each bucket of pieces, with the calls that it took."""


def edit(
    operation: Operation, pieces: Pieces, activation: Tensor, state: State, recording: Recording | None = None
) -> None:
    """Make an edit in place, and add its calls to the `recording` if there is one."""
    for bucket, references in _buckets(operation, pieces, state):
        taken = take(activation, bucket, state)
        calls: Calls = []
        value = apply_operation(operation, bucket, references, taken, state, calls)["value"]
        if value.shape != taken.shape:
            raise ValueError(
                f"{operation['label']} must keep the shape {list(taken.shape[1:])}, and gave {list(value.shape[1:])}."
            )
        value = value.to(taken)
        fault = f"{operation['label']} gave NaN or infinity in {taken.dtype}. {overflow_advice(taken.dtype)}"
        state["checks"].append((_finite_if_sound(operation, value), fault))
        put(activation, bucket, value, state)
        if recording is not None:
            recording.append((bucket, calls))


def repeat_edit(recording: Recording, is_whole: bool, activation: Tensor, state: State) -> Tensor:
    """Return an edited copy. With `is_whole`, the pieces together are the activation's rows in order."""
    if is_whole and len(recording) == 1:
        return repeat_calls(recording[0][1], activation)
    edited = activation.clone(memory_format=torch.contiguous_format)
    for bucket, calls in recording:
        put(edited, bucket, repeat_calls(calls, take(edited, bucket, state)), state)
    return edited


def read(operation: Operation, pieces: Pieces, activation: Tensor, state: State, checked: bool = True) -> None:
    """Apply a read's op to its pieces, and file what it gives."""
    for bucket, references in _buckets(operation, pieces, state):
        taken = take(activation, bucket, state)
        if checked:
            check_finite(operation, taken, state)
        if operation["steps"] or operation["returned"]:
            applied = apply_operation(operation, bucket, references, taken, state)
        else:
            applied = {"value": taken, "index": None, "axes": operation["axes"]}  # A donor needs no float32.
        file_read(operation, bucket, applied, state)


def apply_in_buckets(operation: Operation, pieces: Pieces, activation: Tensor, state: State) -> Taken:
    """Return what an op that keeps the shape makes of pieces of one size, in their order."""
    numbered: Pieces = {**pieces, "positions": np.arange(len(pieces["row"]))[:, None]}
    parts = []
    order = []
    for bucket, references in _buckets(operation, numbered, state):
        parts.append(apply_operation(operation, bucket, references, take(activation, bucket, state), state)["value"])
        order.append(bucket["positions"][:, 0])
    return torch.cat(parts).index_select(0, on_device(np.argsort(np.concatenate(order)), activation.device, state))


def file_read(operation: Operation, pieces: Pieces, applied: Applied, state: State) -> None:
    if operation["backward"] is not None and not operation["is_gradient"]:
        _note_outcome(operation, operation["backward"], pieces, applied["value"], state)
    reading = _reading(operation, pieces, applied)
    if state["step"] and operation["is_stepwise"] and pieces["step"].any():
        note(operation["result_keys"], reading, pieces, state)
    else:
        file(state["values"], operation["result_keys"], reading, pieces["member"], pieces["sample"])


def references_of(operation: Operation, pieces: Pieces, state: State) -> References:
    return {
        (number, name): locate(ref["keys"], pieces, state)
        for number, step in enumerate(operation["steps"])
        for name, ref in step["refs"].items()
        if ref["keys"][0] not in BUILT_IN
    }


def _note_outcome(operation: Operation, backward: int, pieces: Pieces, value: Tensor, state: State) -> None:
    """Keep the sum of a read for a backward pass. As samples do not mix, its gradient is each one's own."""
    if value[0].numel() != 1:
        raise ValueError(
            f"{operation['label']} must give one number for each sample to be differentiated, and gives "
            f"{value[0].numel()}. Reduce it, as >> ops.Sum() does."
        )
    # A read that an edit refers to is also made in the sample's other sequences, and at an answer's tokens.
    is_result = (pieces["sample"] == pieces["main"]) & (pieces["step"] == 0)
    if not is_result.all():
        value = value.index_select(0, on_device(np.flatnonzero(is_result), value.device, state))
    state["outcomes"].setdefault(backward, []).append(value.sum())


def check_finite(operation: Operation, taken: Taken, state: State) -> None:
    """Have the job fail if the values hold NaN or infinity, since NaN in a result means padding."""
    fault = f"{operation['label']} met NaN or infinity. {overflow_advice(taken.dtype)}"
    state["checks"].append((_finite_if_sound(operation, taken), fault))


def _finite_if_sound(operation: Operation, values: Taken) -> Tensor:
    """Return a number that is finite if the values are sound. Minus infinity may rule out some logits or scores."""
    if operation["holds"] == "logits":
        return total(values.detach().amax(-1))
    if operation["holds"] == "scores":
        return values.detach().amax().float().clamp(min=0)
    return total(values)


def _buckets(operation: Operation, pieces: Pieces, state: State) -> list[tuple[Pieces, References]]:
    """Group the pieces that can run together: all, unless a step cannot do with padding or takes one at a time."""
    steps = operation["steps"]
    size = len(pieces["row"])
    references = references_of(operation, pieces, state)
    if any(step["batching"] == "none" for step in steps):
        labels = np.arange(size)[:, None]
    else:
        groups = [rows["groups"][pieces["sample"], None] for step in steps for rows in step["by_row"].values()]
        units = [counts(table)[:, None] for table in (pieces["heads"], pieces["neurons"]) if table is not None]
        labels = np.hstack([_unpadded_sizes(steps, pieces, references), *groups, *units])
    if (labels == labels[:1]).all():
        return [(pieces, references)] if size else []
    bucket = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    groups = np.split(np.argsort(bucket, kind="stable"), np.bincount(bucket).cumsum()[:-1])
    return [
        (subset(pieces, chosen), {name: [located[at] for at in chosen] for name, located in references.items()})
        for chosen in groups
    ]


def _unpadded_sizes(steps: list[Step], pieces: Pieces, references: References) -> Int[np.ndarray, "piece size"]:
    """Return for each piece the sizes that must be equal within a bucket."""
    keys = pieces["keys"]
    sizes = {"token": counts(pieces["columns"])} | ({} if keys is None else {"key": counts(keys)})
    exact = {axis for axis in sizes if any(axis not in step["padding"] for step in steps)}
    labels = [np.zeros((len(pieces["row"]), 1), int)]
    for (number, name), located in references.items():
        shapes = shapes_of(located)
        step = steps[number]
        # A value for each token can be padded as the tokens are, if it has as many.
        if name in step["per_token"] and shapes.shape[1] > 1:
            ragged = {"token": -2, "key": -1}
        elif name in step["amounts"] and shapes.shape[1] > 0:
            ragged = {"token": -1}
        else:
            ragged = {"key": -1} if name in step["per_token"] + step["along"] and shapes.shape[1] > 0 else {}
        for axis in ragged.keys() & sizes.keys():
            if (shapes[:, ragged[axis]] == sizes[axis]).all():
                shapes[:, ragged[axis]] = 0
            else:
                exact.add(axis)
        labels.append(shapes)
    return np.hstack([*labels, *(sizes[axis][:, None] for axis in sorted(exact))])


def apply_operation(
    operation: Operation,
    pieces: Pieces,
    references: References,
    taken: Taken,
    state: State,
    calls: Calls | None = None,
) -> Applied:
    """Run an operation's steps on one bucket of pieces, which have been `taken` out of the activation."""
    is_real = pieces["columns"] >= 0
    try:
        by_piece = [
            _arguments(operation, number, pieces, references, taken, state) for number in range(len(operation["steps"]))
        ]
        counted = None if is_real.all() else on_device(is_real, taken.device, state)
        steps = [_with_shared_values(step, pieces["sample"][0], state) for step in operation["steps"]]
        by_head = [argument for argument, located in references.items() if _is_by_head_alone(located[0][0])]
        apply = partial(
            apply_steps, steps, axes=operation["axes"], counted=counted, moved=state["on_device"], by_head=by_head
        )
        if operation["must_repeat"]:
            # A user's op may write to what it is given.
            copies = [{name: one.clone() for name, one in arguments.items()} for arguments in by_piece]
            earlier = apply(taken.clone(), by_piece=copies)["value"]
        applied = apply(taken, by_piece=by_piece, calls=calls)
        if operation["must_repeat"]:
            _check_same(operation, earlier, applied["value"], state)
        return applied
    except Exception as error:
        if not isinstance(error, torch.OutOfMemoryError):
            raise_failed(state["checks"])  # An earlier overflow may be the cause.
        error.add_note(f"{operation['label']} was given {dict(zip(operation['axes'], taken.shape[1:], strict=True))}.")
        raise


def _is_by_head_alone(reading: Reading) -> bool:
    return reading["axes"][:1] == ["head"] and "token" not in reading["axes"]


def _check_same(operation: Operation, first: Tensor, second: Tensor, state: State) -> None:
    is_same = torch.isclose(first.detach(), second.detach(), rtol=1e-4, atol=1e-6, equal_nan=True).all()
    fault = (
        f"{operation['label']} gives other numbers each time, so a pass over the finished text would not be the one "
        "that wrote it. Give the op its random numbers as an argument, or a generator that it seeds itself."
    )
    state["checks"].append((torch.where(is_same, 0.0, torch.nan), fault))


def _with_shared_values(step: Step, sample: int, state: State) -> Step:
    """Return the step with its learned arguments, and the by-row ones that a bucket's samples have in common."""
    shared = {name: rows for name, rows in step["by_row"].items() if rows["places"] is None}
    values = {name: rows["values"][rows["groups"][sample]] for name, rows in shared.items()}
    for name, learned in step["learned"].items():
        value = state["learned"][learned["name"]]
        values[name] = learned["prepare"](value) if learned["prepare"] else value
    if step["vocabulary"]:
        values["unembed"] = partial(unembed, state["model"], state["plan"]["unembedding"])
    return {**step, "args": step["args"] | values} if values else step


def _arguments(
    operation: Operation, number: int, pieces: Pieces, references: References, taken: Taken, state: State
) -> dict[str, Tensor]:
    """Return those arguments of step `number` that have a value for each piece."""
    step = operation["steps"][number]
    arguments = {}
    for name, table in step["varying"].items():
        members = on_device(pieces["member"], taken.device, state)
        arguments[name] = beside(table, taken, state["on_device"]).index_select(0, members)
    for name, rows in step["by_row"].items():
        if rows["places"] is not None:
            table = beside(rows["values"][rows["groups"][pieces["sample"][0]]], taken, state["on_device"])
            arguments[name] = table.index_select(0, on_device(rows["places"][pieces["sample"]], taken.device, state))
    for name, ref in step["refs"].items():
        if ref["keys"][0] == TARGETS and pieces["targets"] is not None:
            arguments[name] = on_device(pieces["targets"][:, : taken.shape[1]].clip(0), taken.device, state)
            continue
        if ref["keys"][0] == ACTIVATION and state["activation"] is not None:
            value = take(state["activation"], pieces, state)
        elif ref["keys"][0] == SOURCE and operation["source"]:
            value = take(state["sources"][operation["source"]], pieces, state)
        elif ref["keys"][0] == ATTENDED:
            value = take_attended(pieces, state)
        else:
            value = recall(references[number, name], taken.device, state)
        arguments[name] = beside(value, taken, {})
        if ref["prepare"]:
            arguments[name] = ref["prepare"](arguments[name])
            fault = f"{operation['label']}: the direction is zero or holds NaN or infinity, so it spans nothing."
            state["checks"].append((total(arguments[name]), fault))
    return arguments


def _reading(operation: Operation, pieces: Pieces, applied: Applied) -> Reading:
    """Record what a read's op gave, with each piece's own shape and positions."""
    value = applied["value"]
    index = applied["index"]
    axes = applied["axes"]
    shapes = np.tile(np.array(value.shape[1:], int), (len(value), 1))
    tokens = counts(pieces["columns"])
    per_token = "token" in axes and value.shape[1 + axes.index("token")] == pieces["columns"].shape[1]
    if per_token:
        shapes[:, axes.index("token")] = tokens
    keys = pieces["keys"]
    key_positions = None
    if keys is not None and "feature" in axes and value.shape[1 + axes.index("feature")] == keys.shape[1]:
        shapes[:, axes.index("feature")] = counts(keys)
        makers = [step for step in operation["steps"] if step["takes"] is None or "feature" in step["takes"]]
        if pieces["key_positions"] is not None and not any(step["labels"] for step in makers):
            key_positions = np.where(keys >= 0, pieces["key_positions"][:, : keys.shape[1]], -1)

    if operation["single"] and "token" in axes and value.shape[1 + axes.index("token")] == 1:
        at = axes.index("token")
        axes = [axis for axis in axes if axis != "token"]
        per_token = False
        value = value.squeeze(1 + at)
        index = None if index is None else index.squeeze(1 + at)
        shapes = np.delete(shapes, at, axis=1)
    positions = np.where(pieces["columns"] >= 0, pieces["positions"][:, : pieces["columns"].shape[1]], -1)
    # A user's op may return a tensor that it goes on to change.
    value = value.clone() if any(step["custom"] for step in operation["steps"]) else value
    return {
        "value": _to_host(value) if operation["returned"] else None,
        "index": _to_host(index) if operation["returned"] else None,
        "on_device": value if operation["referenced"] else None,
        "axes": axes,
        "shapes": shapes,
        "tiles": pieces["tile"],
        "steps": pieces["step"],
        "positions": positions if per_token else None,
        "key_positions": key_positions,
    }


def _to_host(tensor: Any) -> Tensor | None:
    """Begin a copy to the host, which is whole once the job's checks have come back."""
    if tensor is None:
        return None
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).detach().to("cpu", non_blocking=not tensor.is_mps)
