"""Refuse a `Drop` where tokens cannot be taken out, and whatever would use the tokens that are gone."""

from __future__ import annotations

import numpy as np

from vlmscope.anatomy import Anatomy, Site
from vlmscope.engine.compile.actions import Action, Point
from vlmscope.engine.compile.picking import Picker
from vlmscope.engine.compile.sharing import treats_tokens_alone


def blocks_after(site: Site, anatomy: Anatomy) -> list[Site]:
    """Return the LLM's later blocks, less those that attend only to the picture."""
    sites = list(anatomy.sites.values())
    later = sites[sites.index(site) + 1 :]
    return [one for one in later if one.name == one.block and one.space == "llm" and not one.needs_image]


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


def uses_after_drops(points: list[Point]) -> list[tuple[Action, Action]]:
    """Return each Drop with each action that would go wrong on a dropped token, once for each pair of selections."""
    pairs = {}
    for point in points:
        for position, drop in enumerate(point):
            for later in point[position:] if drop.is_drop else ():
                is_harmless = later.is_edit and (later.is_marker or treats_tokens_alone(later))
                if later is drop or (later.site != drop.site and not is_harmless):
                    pairs[drop.selection, later.selection, later is drop] = drop, later
    return list(pairs.values())


def refuse_use_of_dropped(drop: Action, later: Action, picker: Picker, decodes: bool) -> None:
    picks = picker.step_picks(drop.selection)
    if picks is None:
        return
    if later is drop:
        length = len(picker.prompt.layouts["llm"])
        if picks.tokens[-1] >= length - decodes:
            raise ValueError(
                f"{drop.label} drops the token that chooses the next one, or one that follows the prompt. Select its "
                "tokens & ~tokens.last & ~tokens.generated."
            )
    elif np.isin(picker.tokens(later.selection), picks.tokens).any():
        raise ValueError(
            f"{later.label} takes tokens of sample {picker.row} that are dropped at {drop.site.name}. Select its "
            f"tokens & ~{drop.node.tokens}."
        )
