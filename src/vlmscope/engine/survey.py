"""Check the actions against every sample's token table, before the model runs."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from vlmscope.anatomy import Feed
from vlmscope.engine.actions import Action, blamed_on
from vlmscope.engine.picks import Picker


@dataclass
class Survey:
    tokens: list[dict[str, int]] = field(default_factory=list)
    """For each sample, how many tokens it has in each space."""
    tiled: bool = False
    """Whether a vision pattern is selected beyond any sample's first attention matrix."""


def survey(
    points: list[list[Action]],
    feed: Feed,
    donors: list[tuple[Feed, list[Action]]],
    order: dict[str, int],
    steps: int | None,
) -> Survey:
    """`steps` is how many generated tokens can be fed back, and None outside generation."""
    for donor, _ in donors:
        if len(donor) != len(feed):
            raise ValueError(
                f"The donors do not line up: they pair by row, and there are {len(donor)} for {len(feed)} samples."
            )
    distinct = {action.selection: action for actions in points for action in actions}
    unheard = {action.number: action for actions in points for action in actions if action.read is None}
    found = Survey()
    for row in range(len(feed)):
        layouts = feed.layouts(row)
        picker = Picker(layouts, row, steps or 0)
        for action in distinct.values():
            with blamed_on(action.label):
                found.tiled |= any(tile for tile, _, _ in picker.pieces(action.selection))
        for donor, reads in donors:
            theirs = picker.donor(donor.layouts(row))
            for read in reads:
                with blamed_on(f"The patch at {read.site.name}"):
                    picker.check_donor(theirs, read.selection)
        for actions in points:
            for edit in actions:
                if edit.number in unheard and _is_heard(edit, actions, picker, order, steps is not None):
                    del unheard[edit.number]
        found.tokens.append({space: len(layout) for space, layout in layouts.items()})

    for edit in unheard.values():
        if edit.site.final:
            cause = "no attention follows that site, so a change stays in its own tokens, and none of those is read"
        else:
            cause = "nothing is read at that site or after it"
        raise ValueError(f"{edit.node} cannot change any result: {cause}. Edit an earlier site, or add a later read.")
    return found


def _is_heard(edit: Action, actions: list[Action], picker: Picker, order: dict[str, int], generating: bool) -> bool:
    """Whether an edit can reach a read or the generated text."""
    later = [action for action in actions if action.read and order[action.site.name] >= order[edit.site.name]]
    if not edit.site.final:
        return generating or bool(later)
    edited = picker.positions(edit.site.space, edit.selection.tokens)
    if generating and edited[-1] >= np.sum(picker.layouts["llm"].kind != "generated") - 1:
        return True
    return any(np.isin(picker.positions(read.site.space, read.selection.tokens), edited).any() for read in later)
