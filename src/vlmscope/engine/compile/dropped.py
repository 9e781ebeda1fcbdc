"""Refuse a `Drop` where tokens cannot be taken out, and whatever would use the tokens that are gone."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from vlmscope.anatomy import Anatomy, Site
from vlmscope.engine.compile.actions import Action, Point
from vlmscope.engine.compile.picking import Picker
from vlmscope.engine.compile.sharing import treats_tokens_alone
from vlmscope.ops import Scale, Zero
from vlmscope.ops.steps import ATTENDED


def blocks_after(site: Site, anatomy: Anatomy) -> list[Site]:
    """Return the LLM's later blocks, less those that attend only to the picture."""
    sites = list(anatomy.sites.values())
    later = sites[sites.index(site) + 1 :]
    return [one for one in later if one.is_block and one.space == "llm" and not one.needs_image]


def refuse_drop(action: Action, anatomy: Anatomy) -> None:
    site = action.site
    if not (action.is_edit and action.is_drop):
        raise ValueError("Drop is an edit by itself: vs.Edit(site, tokens, ops.Drop()).")
    if site.space != "llm" or site.name not in ("llm.embed", site.block):
        raise ValueError("tokens are dropped from the LLM's residual stream, at llm.embed or at a block such as llm.2.")
    if anatomy.sandboxed or anatomy.is_bridged:
        raise ValueError("Drop changes the blocks' attention mask, which a sandbox or a bridge hides. Use vs.load.")
    for block in blocks_after(site, anatomy):
        pattern = anatomy.sites.get(f"{block.name}.pattern")
        if pattern is None:
            raise ValueError(f"{block.name} mixes tokens by other means than attention, so none can be hidden from it.")
        attention = anatomy.model.get_submodule(pattern.path)
        kind = attention.config._attn_implementation
        # Flash attention closes up the gaps, which would move its window.
        if kind not in ("sdpa", "eager") and ("flash" not in kind or getattr(attention, "sliding_window", None)):
            raise ValueError(f"{kind} cannot hide tokens in {block.name}. Load with attn_implementation='sdpa'.")


class Use(NamedTuple):
    """An action that would go wrong if some of its tokens, or of its keys, had been dropped."""

    drop: Action
    action: Action
    part: Literal["tokens", "keys"]


def uses_after_drops(points: list[Point]) -> list[Use]:
    """Return one for each pair of selections. A Drop is among its own, since not every token can be dropped."""
    uses: dict[object, Use] = {}
    for point in points:
        for position, drop in enumerate(point):
            if not drop.is_drop:
                continue
            uses[drop.selection, None, "tokens"] = Use(drop, drop, "tokens")
            for later in (action for action in point[position:] if action.site != drop.site):
                if not (later.is_edit and (later.is_marker or treats_tokens_alone(later))):
                    uses[drop.selection, later.selection, "tokens"] = Use(drop, later, "tokens")
                if later.site.has_keys and not _leaves_keys_out(later):
                    uses[drop.selection, later.selection, "keys"] = Use(drop, later, "keys")
    return list(uses.values())


def _leaves_keys_out(action: Action) -> bool:
    """Say whether an action can pass over a dropped key, whose score, value and gradient mean nothing."""
    if action.is_edit:
        return isinstance(action.node.op, Scale | Zero)
    return action.site.kind == "pattern" and action.outcome is None and ATTENDED not in action.references


def refuse_use_of_dropped(use: Use, picker: Picker, decodes: bool) -> None:
    drop, action, part = use
    picks = picker.step_picks(drop.selection)
    if picks is None:
        return
    if action is drop:
        length = len(picker.prompt.layouts["llm"])
        if picks.tokens[-1] >= length - decodes:
            raise ValueError(
                f"{drop.label} drops the token that chooses the next one, or one that follows the prompt. Select its "
                "tokens & ~tokens.last & ~tokens.generated."
            )
        return
    is_stepwise = action.is_edit and not action.selection.is_relative
    pieces = [picker.step_picks(action.selection)] if is_stepwise else picker.pieces(action.selection)
    if any(np.isin(getattr(piece, part), picks.tokens).any() for piece in pieces if piece):
        raise ValueError(
            f"{action.label} takes {part} of sample {picker.row} that are dropped at {drop.site.name}. Select its "
            f"{part} & ~{drop.node.tokens}."
        )
