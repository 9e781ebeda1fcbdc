"""Apply a site's actions to one activation: cut out each sample's tokens, run the op, and write back or file."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.ops.steps import ATTENDED, apply_steps

Plan = dict[str, Any]
Activation = Float[Tensor, "row *head token feature"]


def act(
    visit: Plan, tensor: Activation, present: Int[Tensor, " token"], prompt: int, end: int, state: Plan
) -> Activation | None:
    """Returns the edited copy, if there was an edit.

    `present` is the columns that the tensor holds. The input ends at column `prompt`, and this step at `end`.
    """
    edited = False
    for action in visit["actions"]:
        for piece in action["pieces"]:
            for columns, limit in _chunks(piece["columns"], present, prompt, end, action["key"] is not None):
                tokens = torch.searchsorted(present, columns)
                keys = None if piece["keys"] is None else piece["keys"][piece["keys"] < limit]
                index = _index(piece["row"], action["heads"] or range(visit["heads"] or 0), tokens, keys)
                _require_finite(action, piece, visit, _copied(tensor, index))
                if action["key"] is not None and piece["columns"][-1] < prompt:
                    _file(action, piece, _copied(tensor, index), state)
                elif action["key"] is not None:
                    waiting = state["pending"].setdefault((action["key"], piece["row"]), (action, piece, []))
                    waiting[2].append((limit, _copied(tensor, index)))
                elif len(tokens) and (keys is None or len(keys)):
                    tensor, edited = tensor if edited else tensor.clone(), True
                    tensor[index] = _edit(action, piece, _copied(tensor, index), state)
    return tensor if edited else None


def file_generated(state: Plan) -> None:
    """Finish the reads that had to wait for generation to end."""
    for action, piece, chunks in state["pending"].values():
        # A sample that finishes early is fed its end token and padding while the others go on.
        end = state["prompt"] + len(state["new"][piece["row"]]) - 1
        _file(action, piece, _joined([tokens for limit, tokens in chunks if limit <= end]), state)


def _joined(chunks: list[Float[Tensor, "..."]]) -> Float[Tensor, "..."]:
    """Rows of attention grow as generation goes on. A sample with none of the tokens reads as NaN."""
    width = chunks[-1].shape[-1]
    tokens = torch.cat([torch.nn.functional.pad(chunk, (0, width - chunk.shape[-1])) for chunk in chunks], dim=-2)
    return tokens if tokens.shape[-2] else tokens.new_full((*tokens.shape[:-2], 1, max(width, 1)), torch.nan)


def _chunks(
    columns: Int[Tensor, " token"], present: Int[Tensor, " held"], prompt: int, end: int, only_new: bool
) -> list[tuple[Int[Tensor, " some"], int]]:
    """The input's tokens together and each generated one alone, with the column that their keys end at.

    A cached run can see no more than that at once, so an uncached one, which recomputes every token, does the same.
    """
    if end == prompt and columns[-1] < prompt:
        return [(columns, prompt)]
    here = columns[(columns >= present[0]) & (columns <= present[-1])]
    later = [(column[None], int(column) + 1) for column in here[here >= prompt]]
    if only_new and end > prompt:
        return [chunk for chunk in later if chunk[1] == end]
    return [(here[here < prompt], prompt), *later]


def _index(row: int, heads: Any, tokens: Int[Tensor, " token"], keys: Int[Tensor, " key"] | None) -> tuple[Any, ...]:
    if not heads:
        return row, tokens
    by_head = torch.tensor(list(heads))[:, None]
    return (row, by_head, tokens) if keys is None else (row, by_head[..., None], tokens[:, None], keys)


def _copied(tensor: Activation, index: tuple[Any, ...]) -> Float[Tensor, "..."]:
    """`tensor[index]`. Whole rows are copied several times faster than single elements."""
    return tensor[index[0]].index_select(0, index[1].to(tensor.device)) if len(index) == 2 else tensor[index]


def _require_finite(action: Plan, piece: Plan, visit: Plan, tokens: Float[Tensor, "..."]) -> None:
    """NaN in a result means padding, so an overflow must not get there. A logit of minus infinity rules a token out."""
    if not (tokens < torch.inf if visit["port"] == "logits" else tokens.isfinite()).all():
        raise ValueError(f"{action['label']} met NaN or infinity. {overflow_advice(tokens.dtype)}")


def overflow_advice(dtype: torch.dtype) -> str:
    if dtype == torch.float16:
        return "The model overflows in float16, which ends at 65,504. Load it in bfloat16 or float32, or edit less."
    return "An earlier edit may be too large, or a weight may not be finite."


def _edit(action: Plan, piece: Plan, tokens: Float[Tensor, "..."], state: Plan) -> Float[Tensor, "..."]:
    value = _apply(action, piece, tokens, state)["value"]
    if value.shape != tokens.shape:
        raise ValueError(f"{action['label']} must keep the shape {list(tokens.shape)}, and gave {list(value.shape)}.")
    value = value.to(tokens)
    if not value.isfinite().all():
        raise ValueError(f"{action['label']} gave NaN or infinity in {tokens.dtype}.")
    return value


def _file(action: Plan, piece: Plan, tokens: Float[Tensor, "..."], state: Plan) -> None:
    result = _apply(action, piece, tokens, state)
    single = action["single"] and "token" in result["axes"]
    for name in ("value", "index"):
        if result[name] is not None:
            array = result[name].squeeze(result["axes"].index("token")) if single else result[name]
            result[name] = array.detach().to("cpu", copy=True)
    result["axes"] = [axis for axis in result["axes"] if axis != "token" or not single]
    per_token = "token" in result["axes"] and result["value"].shape[result["axes"].index("token")] == tokens.shape[-2]
    result["position"] = piece["positions"][: tokens.shape[-2]] if per_token else None
    state["values"].setdefault(action["key"], {}).setdefault(piece["sample"], {})[piece["tile"]] = result


def _apply(action: Plan, piece: Plan, tokens: Float[Tensor, "..."], state: Plan) -> Plan:
    try:
        known = {
            key: _attended(action, piece, state) if key == ATTENDED else _recall(key, piece, state)
            for key in {ref["key"] for step in action["steps"] for ref in step["refs"].values()}
        }
        return apply_steps(action["steps"], tokens, action["axes"], known)
    except Exception as error:
        error.add_note(f"{action['label']} was given {dict(zip(action['axes'], tokens.shape, strict=True))}.")
        raise


def _attended(action: Plan, piece: Plan, state: Plan) -> Float[Tensor, "head key d"]:
    groups, heads = state["attended"]
    shared = torch.tensor(action["heads"] or list(range(heads))) // (heads // groups.shape[1])
    return groups[piece["row"], shared[:, None], piece["keys"]]


def _recall(key: str, piece: Plan, state: Plan) -> Float[Tensor, "..."]:
    """The same sample's value of an earlier read; between two vision patterns, the same tile's."""
    tiles, read = state["values"].get(key, {}).get(piece["sample"]), key.rpartition("#")[0]
    if not tiles:
        raise ValueError(f"The read {read} has no value yet. A Ref cannot use a read of generated tokens.")
    if len(tiles) > 1 and (piece["keys"] is None or piece["tile"] not in tiles):
        raise ValueError(f"The read {read} has one value per tile, so a Ref to it is ambiguous. Select one tile.")
    return (tiles[piece["tile"]] if len(tiles) > 1 else next(iter(tiles.values())))["value"].clone()
