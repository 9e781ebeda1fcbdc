"""Which of an operation's tokens a pass holds, step by step through generation.

An edit sees the prompt's tokens together and each generated token alone. A cached run can see no more than that at
once, so an uncached one, which recomputes every token, does the same.

From one step to the next an operation mostly does the very same. So it is planned once, as a function of the
activation, which holds until the operation's pieces or keys change.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vlmscope.engine.runtime.answers import read_answers
from vlmscope.engine.runtime.apply import Recording, check_finite, edit, read, repeat_edit
from vlmscope.engine.runtime.indexing import counts, subset, take
from vlmscope.engine.runtime.job import Operation, Pieces, SiteVisit, State

Present = Int[np.ndarray, " token"]
"""The columns that an activation holds."""


def present_columns(visit: SiteVisit, tokens: int, state: State) -> tuple[Present, int]:
    """Return the columns that an activation of so many tokens holds, and the step. It must fit the token table."""
    step = state["step"] if visit["in_llm"] else 0
    end = visit["length"] + step
    if tokens not in (end, end - state["plan"]["start"]) and not (step and tokens == 1):
        raise ValueError(f"{visit['site']} has {tokens} tokens where the token table has {end}.")
    return np.arange(end - tokens, end), step


def needed_columns(operations: list[Operation], present: Present, step: int) -> Present:
    """Return the columns that the operations take, for a site whose activation is computed only for them."""
    wanted = np.concatenate([present[-1:], *(operation["pieces"]["columns"].ravel() for operation in operations)])
    return present if step else np.intersect1d(present, wanted)


def apply_operations(
    operations: list[Operation], activation: Tensor, present: Present, prompt: int, step: int, state: State
) -> Tensor | None:
    """Apply a site's operations in order, and return the edited copy if there was an edit.

    The input ends at the column `prompt`.
    """
    if step and len(present) == 1:
        return apply_at_step(operations, activation, prompt, state)
    edited = False
    offset = None
    for operation in operations:
        pieces = operation["pieces"]
        if operation["is_edit"]:
            for chosen in _step_by_step(pieces, present, prompt):
                activation = activation if edited else activation.clone(memory_format=torch.contiguous_format)
                edit(operation, chosen, activation, state)
                edited = True
        elif operation["is_gradient"]:
            if offset is None:
                offset = activation.new_zeros(()).expand_as(activation).requires_grad_()
                plain = activation.detach()
                activation = activation + offset
                edited = True
            located = of_prompt(pieces, present, prompt)
            state["tapped"].append({"operation": operation, "pieces": located, "activation": plain, "offset": offset})
        elif operation["answers"]:
            read_answers(operation, operation["answers"], of_prompt(pieces, present, prompt), activation, state)
        elif waits(operation):
            located = _newest(pieces, step, present, prompt) if step else of_prompt(pieces, present, prompt)
            state["waiting"].setdefault(id(operation["result_keys"]), (operation, []))
            keep_chunk(operation, take(activation, located, state), state)
        elif pieces["generated"] is not None:
            for chosen in _step_by_step(pieces, present, prompt, only_newest=step > 0):
                read(operation, chosen, activation, state)
        elif not step:
            read(operation, of_prompt(pieces, present, prompt), activation, state)
    return activation if edited else None


def apply_at_step(operations: list[Operation], activation: Tensor, prompt: int, state: State) -> Tensor | None:
    """Do as `apply_operations` does, for an activation that holds one generated token in each row."""
    current = activation
    for operation in operations:
        planned = state["planned"].get(id(operation))
        if planned is None or state["step"] > planned[0]:
            function = _step_function(operation, len(activation), prompt, state)
            # Holding on to the operation keeps its id taken.
            planned = _last_alike(operation["pieces"], prompt, state["step"]), function, operation
            state["planned"][id(operation)] = planned
        current = planned[1](current)
    return None if current is activation else current


def waits(operation: Operation) -> bool:
    """Say whether it is a read that takes generated tokens together, and so is made once the text is finished."""
    is_whole_read = not operation["is_edit"] and not operation["is_stepwise"]
    return is_whole_read and operation["pieces"]["generated"] is not None


def keep_chunk(operation: Operation, taken: Tensor, state: State) -> None:
    """Keep a waiting read's tokens. It goes by the list of keys, which an operation keeps when its rows change."""
    state["waiting"][id(operation["result_keys"])][1].append(taken)


def edit_among(columns: Present, operation: Operation) -> Operation:
    """Return the edit without those of the prompt's tokens that lie before some columns."""
    pieces = operation["pieces"]
    is_kept = pieces["columns"] >= columns[0]
    kept = np.take_along_axis(np.where(is_kept, pieces["columns"], -1), np.argsort(~is_kept, 1, kind="stable"), 1)
    return {**operation, "pieces": subset({**pieces, "columns": kept}, np.arange(len(kept)))}


def _last_alike(pieces: Pieces, prompt: int, step: int) -> float:
    """Return the last step at which the same pieces have a token, and the same of their keys exist."""
    ends = [np.inf]
    generated = pieces["generated"]
    if generated is not None:
        differs = (generated[:, step:] != generated[:, step - 1 : step]).any(0)
        ends += (step + np.flatnonzero(differs)[:1]).tolist()
    keys = pieces["keys"]
    if keys is not None and keys.max() >= prompt + step:
        ends.append(keys[keys >= prompt + step].min() - prompt)
    return min(ends)


def _step_function(operation: Operation, rows: int, prompt: int, state: State) -> Callable[[Tensor], Tensor]:
    """Plan what an operation makes of the activation at this step."""
    pieces = operation["pieces"]
    step = state["step"]
    present = np.array([prompt + step - 1])
    if waits(operation):
        newest = _newest(pieces, step, present, prompt)
        return partial(_keep_step, operation, None if _are_whole_rows(newest, rows) else newest, state)
    located = next(iter(_step_by_step(pieces, present, prompt)), None)
    if located is None:
        return _unchanged
    if not operation["is_edit"]:
        return partial(_read_step, operation, located, state)
    is_repeatable = not any(step["refs"] or step["custom"] for step in operation["steps"])
    recording: Recording | None = [] if is_repeatable else None
    return partial(_edit_step, operation, located, recording, _are_whole_rows(located, rows), state)


def _are_whole_rows(pieces: Pieces, rows: int) -> bool:
    has_parts = pieces["heads"] is not None or pieces["neurons"] is not None
    return not has_parts and np.array_equal(pieces["row"], np.arange(rows))


def _unchanged(activation: Tensor) -> Tensor:
    return activation


def _keep_step(operation: Operation, pieces: Pieces | None, state: State, activation: Tensor) -> Tensor:
    keep_chunk(operation, activation.clone() if pieces is None else take(activation, pieces, state), state)
    return activation


def _read_step(operation: Operation, pieces: Pieces, state: State, activation: Tensor) -> Tensor:
    read(operation, _at_present_step(pieces, state), activation, state)
    return activation


def _edit_step(
    operation: Operation, pieces: Pieces, recording: Recording | None, is_whole: bool, state: State, activation: Tensor
) -> Tensor:
    """Edit one step. The first checks the op and records its calls, and any later overflow shows in the logits."""
    if recording:
        return repeat_edit(recording, is_whole, activation, state)
    edited = activation.clone(memory_format=torch.contiguous_format)
    edit(operation, _at_present_step(pieces, state), edited, state, recording)
    return edited


def _at_present_step(pieces: Pieces, state: State) -> Pieces:
    return {**pieces, "step": np.full(len(pieces["row"]), state["step"])}


def _newest(pieces: Pieces, step: int, present: Present, prompt: int) -> Pieces:
    """Return every piece with the step's token, whether or not it takes that one."""
    everyone = np.arange(len(pieces["row"]))
    return _generated(pieces, everyone, np.full(len(everyone), step - 1), present, prompt)


def finish_reads(lengths: Int[np.ndarray, " row"], prompt: int, state: State) -> None:
    """Run the reads that had to wait for generation to end, which gave each row `lengths` new tokens."""
    for operation, chunks in state["waiting"].values():
        pieces = operation["pieces"]
        steps = np.arange(sum(chunk.shape[-2] for chunk in chunks[1:]))
        assert pieces["generated"] is not None
        # A row that finishes early is fed its end token and padding while the others go on.
        fed = pieces["generated"][:, steps] & (steps < lengths[pieces["decoding_row"], None] - 1)
        chosen = np.hstack([pieces["columns"][:, : chunks[0].shape[-2]] >= 0, fed])
        # A piece with none of the tokens reads a last one, of NaN.
        chosen = np.hstack([chosen, ~chosen.any(1, keepdims=True)])
        columns = np.argsort(~chosen, axis=1, kind="stable")
        everyone = np.arange(len(chosen))
        gathered: Pieces = {**pieces, "row": everyone, "generated": None}
        gathered["columns"] = np.where(np.take_along_axis(chosen, columns, 1), columns, -1)

        # Rows of attention grow as generation goes on.
        width = chunks[-1].shape[-1]
        for number, chunk in enumerate(chunks):
            if chunk.shape[-1] != width:
                chunks[number] = torch.nn.functional.pad(chunk, (0, width - chunk.shape[-1]))
        activation = torch.cat([*chunks, torch.full_like(chunks[-1][..., :1, :], torch.nan)], dim=-2)
        chunks.clear()
        check_finite(operation, activation[..., :-1, :], state)
        gathered["heads"] = _renumbered(pieces["heads"])
        gathered["neurons"] = _renumbered(pieces["neurons"])
        keys = pieces["keys"]
        if keys is not None:
            seen = counts(_before(keys, prompt + (fed * (steps + 1)).max(1, initial=0)[:, None])).clip(1)
            gathered["keys"] = np.where(np.arange(width) < seen[:, None], np.arange(width), -1)
        elif pieces["heads"] is not None:
            activation = activation.transpose(1, 2)
        read(operation, subset(gathered, everyone), activation, state, checked=False)
    state["waiting"].clear()


def _renumbered(units: Int[np.ndarray, "piece unit"] | None) -> Int[np.ndarray, "piece unit"] | None:
    """Return the places of heads or neurons among those that have been taken out already."""
    return None if units is None else np.where(units >= 0, np.arange(units.shape[1]), -1)


def _step_by_step(pieces: Pieces, present: Present, prompt: int, only_newest: bool = False) -> list[Pieces]:
    """Split the pieces into the prompt's tokens together and each generated token alone, leaving out empty ones."""
    groups = [of_prompt(pieces, present, prompt)] if present[0] < prompt and not only_newest else []
    if pieces["generated"] is not None and present[-1] >= prompt:
        steps = present[present >= (present[-1] if only_newest else prompt)] - prompt
        chosen, which = np.nonzero(pieces["generated"][:, steps])
        groups.append(_generated(pieces, chosen, steps[which], present, prompt))
    filled = []
    for group in groups:
        has_tokens = group["columns"][:, 0] >= 0
        if group["keys"] is not None:
            has_tokens &= group["keys"][:, 0] >= 0
        if has_tokens.any():
            filled.append(group if has_tokens.all() else subset(group, has_tokens))
    return filled


def of_prompt(pieces: Pieces, present: Present, prompt: int) -> Pieces:
    """Return the pieces' tokens and keys in the prompt, with their columns counted among those present."""
    columns = pieces["columns"]
    keys = pieces["keys"]
    is_range = present[-1] - present[0] == len(present) - 1
    local = columns - present[0] if is_range else np.searchsorted(present, columns)
    located: Pieces = {**pieces, "columns": np.where(columns >= 0, local, -1)}
    if keys is None or keys.max() < prompt:
        return located
    located["keys"] = _before(keys, prompt)
    return subset(located, np.arange(len(keys)))


def _generated(pieces: Pieces, chosen: np.ndarray, steps: np.ndarray, present: Present, prompt: int) -> Pieces:
    """Return a piece of one token for each of the `chosen` pieces and its step."""
    located: Pieces = {**subset(pieces, chosen), "columns": (prompt + steps - present[0])[:, None]}
    located["row"] = located["decoding_row"]
    located["step"] = steps + 1
    if located["keys"] is None:
        return located
    located["keys"] = _before(located["keys"], prompt + steps[:, None] + 1)
    return subset(located, np.arange(len(chosen)))


def _before(keys: Int[np.ndarray, "piece key"], end: int | np.ndarray) -> Int[np.ndarray, "piece key"]:
    return np.where(keys < end, keys, -1)
