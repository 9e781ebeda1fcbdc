"""Check the actions against every sample's token table before the model runs, and note what the planner needs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from vlmscope.anatomy import Feed
from vlmscope.engine.actions import Action, Selection, blamed_on
from vlmscope.engine.picks import Picker
from vlmscope.engine.reach import why_unheard
from vlmscope.graph.selector import Selector

Donors = list[tuple[Feed, list[Action]]]


@dataclass(frozen=True)
class Subject:
    """Names for what a row's work depends on. Rows that have a name in common have that work in common."""

    pictures: str
    """Its images alone, or "" if it has none."""
    vision: str
    """Its images, and the tokens that are selected in them, and the donors that are patched into them."""
    whole: str
    """For a donor, all that its reads depend on."""


@dataclass
class Survey:
    tokens: list[dict[str, int]] = field(default_factory=list)
    """For each sample, how many tokens it has in each space."""
    subjects: list[list[Subject]] = field(default_factory=list)
    """For each sample, those of its donors and then its own."""
    extents: dict[Selection, tuple[int, int, int]] = field(default_factory=dict)
    """The most tiles, tokens and keys that a selection has in any sample."""
    tails: dict[Selector, int] = field(default_factory=dict)
    """The most tokens of a prompt that follow the first one selected, itself included."""

    @property
    def tiled(self) -> bool:
        """Whether a vision pattern is selected beyond any sample's first attention matrix."""
        return any(tiles > 1 for tiles, _, _ in self.extents.values())


def survey(points: list[list[Action]], feed: Feed, donors: Donors, steps: int | None) -> Survey:
    """`steps` is how many generated tokens can be fed back, and None outside generation."""
    for donor, _ in donors:
        if len(donor) != len(feed):
            raise ValueError(
                f"The donors do not line up: they pair by row, and there are {len(donor)} for {len(feed)} samples."
            )
    distinct = {action.selection: action for actions in points for action in actions}
    in_vision = [selection for selection in distinct if selection.site.space != "llm"]
    unheard = {action.number: "" for actions in points for action in actions if action.read is None}
    steps_in_vision = (step for actions in points for a in actions if a.site.space != "llm" for step in a.steps)
    found, is_custom = Survey(), any(step["custom"] for step in steps_in_vision)
    for row in range(len(feed)):
        layouts = feed.layouts(row)
        picker = Picker(layouts, row, steps or 0)
        for selection, action in distinct.items():
            with blamed_on(action.label):
                _measure(found, selection, picker, len(layouts.get("llm", ())))
        subjects, patched_in = [], []
        for donor, reads in donors:
            theirs, selections = Picker.of_donor(donor.layouts(row), feed.samples, row), [r.selection for r in reads]
            for selection in selections:
                with blamed_on(f"The patch at {selection.site.name}"):
                    picker.check_donor(theirs, selection)
            subjects.append(_subject(donor, theirs, selections, []))
            patched_in += [subjects[-1].vision] * any(selection.site.space != "llm" for selection in selections)
        for actions in points:
            for position, edit in enumerate(actions):
                if edit.number in unheard:
                    later = [action for action in actions[position:] if action.read]
                    if cause := why_unheard(edit, later, picker, feed.anatomy, steps is not None):
                        unheard[edit.number] = f"{edit.node} cannot change any result: {cause}."
                    else:
                        del unheard[edit.number]
        _require_a_question(feed, picker, distinct, generating=steps is not None)
        patched_in += [f"row {row}"] * is_custom  # A user's op may draw random numbers, so each row gets its own call.
        found.tokens.append({space: len(layout) for space, layout in layouts.items()})
        found.subjects.append([*subjects, _subject(feed, picker, in_vision, patched_in)])

    # One site, sweep point or sample where an edit matters is enough: a sweep may well include one where it does not.
    for message in unheard.values():
        raise ValueError(message)
    return found


def _require_a_question(feed: Feed, picker: Picker, selections: Iterable[Selection], generating: bool) -> None:
    """For data that was read from a file with none. What comes before the question does not need one."""
    data = feed.samples
    if data is None or data.root is None or "llm" not in picker.layouts:
        return
    if "prompt" in data.columns and data.columns["prompt"][picker.row] is not None:
        return
    ends = [picker.positions("llm", selection.tokens)[-1] for selection in selections if selection.site.space == "llm"]
    if generating or any(picker.layouts["llm"].kind[end] in ("text", "response") for end in ends):
        raise ValueError(
            f"Sample {picker.row} has no question for the model to answer. The columns are {list(data.columns)}. Pass "
            'prompt="..." or prompt=vs.Column(NAME) to Samples.read, or prompt="" to show the picture alone.'
        )


def _measure(found: Survey, selection: Selection, picker: Picker, prompt: int) -> None:
    for tile, tokens, keys in picker.pieces(selection):
        most = found.extents.get(selection, (0, 0, 0))
        count = 0 if keys is None else len(keys)
        found.extents[selection] = max(most[0], tile + 1), max(most[1], len(tokens)), max(most[2], count)
        if selection.site.space == "llm":
            found.tails[selection.tokens] = max(found.tails.get(selection.tokens, 1), prompt - int(tokens[0]))


def _subject(feed: Feed, picker: Picker, selections: list[Selection], donors: list[str]) -> Subject:
    def picks(llm: bool) -> list[bytes]:
        chosen = ((s.site.space, part) for s in selections for part in (s.tokens, s.keys) if part is not None)
        return [picker.positions(*pair).tobytes() for pair in dict.fromkeys(chosen) if (pair[0] == "llm") == llm]

    pictures = feed.pictures(picker.row)
    vision = _name([pictures, donors, picks(llm=False)])
    if not (in_prompt := picks(llm=True)):
        return Subject(_name(pictures) if pictures else "", vision, vision)
    texts = feed.samples.texts(picker.row) if feed.samples else picker.row
    return Subject(_name(pictures) if pictures else "", vision, _name([vision, texts, in_prompt]))


def _name(parts: Iterable[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
