"""Which of an operation's tokens a pass holds, step by step through generation.

An edit sees the prompt's tokens together and each generated token alone. A cached run can see no more than that at
once, so an uncached one, which recomputes every token, does the same.
"""

from __future__ import annotations

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from vlmscope.engine.runtime.answers import read_answers
from vlmscope.engine.runtime.apply import check_finite, edit, read
from vlmscope.engine.runtime.indexing import counts, subset, take
from vlmscope.engine.runtime.job import Operation, Pieces, SiteVisit, State

Present = Int[np.ndarray, " token"]
"""The columns that an activation holds."""


def present_columns(visit: SiteVisit, tokens: int, state: State) -> tuple[Present, int]:
    """The columns that an activation of so many tokens holds, and the step, once it is seen to fit the token table."""
    step = state["step"] if visit["in_llm"] else 0
    end = visit["length"] + step
    if tokens not in (end, end - state["plan"]["start"]) and not (step and tokens == 1):
        raise ValueError(f"{visit['site']} has {tokens} tokens where the token table has {end}.")
    return np.arange(end - tokens, end), step


def needed_columns(operations: list[Operation], present: Present, step: int) -> Present:
    """Those that the operations take, for a site whose activation is computed only for them."""
    wanted = np.concatenate([present[-1:], *(operation["pieces"]["columns"].ravel() for operation in operations)])
    return present if step else np.intersect1d(present, wanted)


def apply_operations(
    operations: list[Operation], activation: Tensor, present: Present, prompt: int, step: int, state: State
) -> Tensor | None:
    """Returns the edited copy, if there was an edit. The input ends at the column `prompt`."""
    edited, offset = False, None
    for operation in operations:
        pieces = operation["pieces"]
        if operation["keys"] is None:
            for chosen in _step_by_step(pieces, present, prompt):
                activation = activation if edited else activation.clone(memory_format=torch.contiguous_format)
                edit(operation, chosen, activation, state)
                edited = True
        elif operation["is_gradient"]:
            if offset is None:
                offset, plain = activation.new_zeros(()).expand_as(activation).requires_grad_(), activation.detach()
                activation, edited = activation + offset, True
            located = of_prompt(pieces, present, prompt)
            state["tapped"].append({"operation": operation, "pieces": located, "activation": plain, "offset": offset})
        elif operation["answers"]:
            read_answers(operation, operation["answers"], of_prompt(pieces, present, prompt), activation, state)
        elif pieces["generated"] is not None and operation["is_stepwise"]:
            for chosen in _step_by_step(pieces, present, prompt):
                read(operation, chosen, activation, state)
        elif pieces["generated"] is not None:
            everyone = np.arange(len(pieces["row"]))
            newest = _generated(pieces, everyone, 0 * everyone + step - 1, present, prompt) if step else None
            taken = take(activation, newest or of_prompt(pieces, present, prompt), state)
            check_finite(operation, taken, state)
            state["waiting"].setdefault(id(operation), (operation, []))[1].append(taken)
        elif not step:
            read(operation, of_prompt(pieces, present, prompt), activation, state)
    return activation if edited else None


def finish_reads(lengths: Int[np.ndarray, " row"], prompt: int, state: State) -> None:
    """Run the reads that had to wait for generation to end, which gave each row `lengths` new tokens."""
    for operation, chunks in state["waiting"].values():
        pieces, steps = operation["pieces"], np.arange(len(chunks) - 1)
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
        chunks = [torch.nn.functional.pad(chunk, (0, width - chunk.shape[-1])) for chunk in chunks]
        activation = torch.cat([*chunks, torch.full_like(chunks[-1][..., :1, :], torch.nan)], dim=-2)
        gathered["heads"] = _renumbered(pieces["heads"])
        gathered["neurons"] = _renumbered(pieces["neurons"])
        if (keys := pieces["keys"]) is not None:
            seen = counts(_before(keys, prompt + (fed * (steps + 1)).max(1, initial=0)[:, None])).clip(1)
            gathered["keys"] = np.where(np.arange(width) < seen[:, None], np.arange(width), -1)
        elif pieces["heads"] is not None:
            activation = activation.transpose(1, 2)
        read(operation, subset(gathered, everyone), activation, state, checked=False)
        # This always passes, and makes the host wait for the copies that were just begun.
        state["checks"].append((activation.new_zeros((), dtype=torch.float32), ""))


def _renumbered(units: Int[np.ndarray, "piece unit"] | None) -> Int[np.ndarray, "piece unit"] | None:
    """Return the places of heads or neurons among those that have been taken out already."""
    return None if units is None else np.where(units >= 0, np.arange(units.shape[1]), -1)


def _step_by_step(pieces: Pieces, present: Present, prompt: int) -> list[Pieces]:
    groups = [of_prompt(pieces, present, prompt)] if present[0] < prompt else []
    if pieces["generated"] is not None and present[-1] >= prompt:
        steps = present[present >= prompt] - prompt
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
    """With their columns counted among those present."""
    columns, keys = pieces["columns"], pieces["keys"]
    is_range = present[-1] - present[0] == len(present) - 1
    local = columns - present[0] if is_range else np.searchsorted(present, columns)
    located: Pieces = {**pieces, "columns": np.where(columns >= 0, local, -1)}
    if keys is None or keys.max() < prompt:
        return located
    located["keys"] = _before(keys, prompt)
    return subset(located, np.arange(len(keys)))


def _generated(pieces: Pieces, chosen: np.ndarray, steps: np.ndarray, present: Present, prompt: int) -> Pieces:
    """A piece of one token for each of the `chosen` pieces and its step."""
    located: Pieces = {**subset(pieces, chosen), "columns": (prompt + steps - present[0])[:, None]}
    located["row"] = located["decoding_row"]
    located["step"] = steps + 1
    if located["keys"] is None:
        return located
    located["keys"] = _before(located["keys"], prompt + steps[:, None] + 1)
    return subset(located, np.arange(len(chosen)))


def _before(keys: Int[np.ndarray, "piece key"], end: int | np.ndarray) -> Int[np.ndarray, "piece key"]:
    return np.where(keys < end, keys, -1)
