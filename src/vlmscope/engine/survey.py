"""Check the actions against every sample's token table, before the model runs."""

from __future__ import annotations

from dataclasses import dataclass, field

from vlmscope.anatomy import Feed
from vlmscope.engine.actions import Action, blamed_on
from vlmscope.engine.picks import Picker
from vlmscope.engine.reach import why_unheard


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
    steps: int | None,
) -> Survey:
    """`steps` is how many generated tokens can be fed back, and None outside generation."""
    for donor, _ in donors:
        if len(donor) != len(feed):
            raise ValueError(
                f"The donors do not line up: they pair by row, and there are {len(donor)} for {len(feed)} samples."
            )
    distinct = {action.selection: action for actions in points for action in actions}
    unheard = {action.number: "" for actions in points for action in actions if action.read is None}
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
            for position, edit in enumerate(actions):
                if edit.number in unheard:
                    later = [action for action in actions[position:] if action.read]
                    if cause := why_unheard(edit, later, picker, feed.anatomy, steps is not None):
                        unheard[edit.number] = f"{edit.node} cannot change any result: {cause}."
                    else:
                        del unheard[edit.number]
        found.tokens.append({space: len(layout) for space, layout in layouts.items()})

    # One site, sweep point or sample where an edit matters is enough: a sweep may well include one where it does not.
    for message in unheard.values():
        raise ValueError(message)
    return found
