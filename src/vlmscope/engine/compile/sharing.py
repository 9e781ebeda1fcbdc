"""The keys by which sequences share work. Two that have a key in common have that work in common."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from vlmscope.engine.compile.actions import Action, varying
from vlmscope.engine.compile.selection import Selection
from vlmscope.engine.compile.sequences import SequencePicker
from vlmscope.ops.rows import ByRow

Sharing = Literal["by token", "whole", "never"]
"""When samples can share edited tokens: any of them, only all that the edit selects, or none."""


@dataclass(frozen=True)
class Shape:
    """What is known of a sequence from its token tables alone."""

    tokens: dict[str, int]
    """How many it has in each space."""
    prompt: str
    vision_picks: str
    llm_picks: str
    """Digests of its token ids, and of the tokens that are selected before the LLM and in it."""
    opening: str | None = None
    """A digest of its tokens through its last image and of the edits there. None if no other sample can share those."""
    opening_length: int = 0
    shareable: int = 0
    """How many of its first tokens another sample may share."""
    given_length: int = 0
    """How many of its tokens come before any generated ones."""


@dataclass(frozen=True)
class Sample:
    """The keys of one sequence."""

    shape: Shape
    pictures: str
    """The key of its images alone, or "" if it has none."""
    vision: str
    """With the tokens that are selected in them, and the donors that are patched into them."""
    whole: str
    """For a donor, all that its reads depend on."""
    frames: tuple[str, ...] = ()
    """If it has only a clip, the key of each frame alone, or of each group of frames that share tokens."""


class Keys:
    """For one run, given all the actions that it makes."""

    def __init__(self, actions: list[Action], is_donor: bool) -> None:
        early = [action for action in actions if not action.in_llm]
        self.early_references = {key for action in early for key in action.references}
        self.references = {key for action in actions for key in action.references}
        self._selections = list(dict.fromkeys(action.selection for action in (actions if is_donor else early)))
        changes = (action for action in actions if (action.is_edit or action.is_tracked) and action.in_llm)
        self._edits = list(dict.fromkeys((action.selection, _sharing(action)) for action in changes))
        self._by_row = [_arguments_by_row(early), _arguments_by_row(actions)]
        self._joins_sequences = any(action.selection.role in ("answer", "gradient") for action in actions)

    def shape(self, picker: SequencePicker) -> Shape:
        picks: dict[bool, list[Any]] = {False: [], True: []}
        for selection in self._selections:
            pieces = picker.pieces(selection)
            picks[selection.space == "llm"] += [len(pieces), *(part for piece in pieces for part in piece)]
        vision_picks = _digest(*picks[False])
        llm_picks = _digest(*picks[True]) if picks[True] else ""
        layouts = picker.sample.prompt.layouts
        tokens = {space: len(layout) for space, layout in layouts.items()}
        if "llm" not in layouts:
            return Shape(tokens, "", vision_picks, llm_picks)

        layout = layouts["llm"]
        ids = picker.marked_ids
        length = 1 + int(np.flatnonzero((layout.image >= 0) | (layout.kind == "visual")).max(initial=-1))
        shareable, inside = self._shareable(picker, length)
        opening = _digest(ids[:length], *inside) if shareable >= length else None
        prompt = _digest(ids, picker.sample.response_length - picker.dropped)
        tokens |= {"llm": picker.length}
        return Shape(tokens, prompt, vision_picks, llm_picks, opening, length, shareable, picker.given_length)

    def sample(
        self, shape: Shape, pictures: str, frames: tuple[str, ...], place: int, row: int, donors: list[list[str]]
    ) -> Sample:
        """Make a sequence's keys. `donors` has the keys of those that are patched in before the LLM, and of all."""
        early, overall = (
            place if arguments is None else [int(one.index[place]) for one in arguments] for arguments in self._by_row
        )
        vision = _digest(pictures, donors[0], shape.vision_picks, early)
        # An answer or a gradient is made of all its sample's sequences, so none of them can come from another's.
        own = row if self._joins_sequences else overall
        whole = _digest(vision, shape.prompt, shape.llm_picks, own, donors[1]) if shape.llm_picks else vision
        return Sample(shape, pictures, vision, whole, frames)

    def _shareable(self, picker: SequencePicker, opening: int) -> tuple[int, list[Any]]:
        """Return how many first tokens can be shared, and which of the opening's each edit takes."""
        shareable = picker.length
        inside: list[Any] = []
        for selection, sharing in self._edits:
            positions = picker.tokens(selection)
            if not len(positions):
                inside.append(None)
                continue
            is_shared = sharing == "by token" or (sharing == "whole" and positions[-1] < opening)
            count = np.searchsorted(positions, opening) if is_shared else 0
            inside.append(positions[:count])
            shareable = min([shareable, *positions[count : count + 1].tolist()])
        return shareable, inside


def pictures_key(pictures: tuple[Any, ...], encoder: str) -> str:
    """Name some pictures' features. `encoder` is equal for models that make the same, and empty for the call's own."""
    return encoder + _digest(pictures) if pictures else ""


def treats_tokens_alone(action: Action) -> bool:
    return all(step["takes"] == ["feature"] for step in action.steps)


def _arguments_by_row(actions: list[Action]) -> list[ByRow] | None:
    """Return None if every sample's ops are its own. A user's op may draw random numbers for each, and each adds to
    a learned argument's gradient."""
    if any(step["custom"] or step["learned"] for action in actions for step in action.steps):
        return None
    arguments = [argument for action in actions for argument in varying(action.steps)]
    units = [action.selection.units for action in actions if action.selection.units is not None]
    return list(dict.fromkeys([*arguments, *units]))


def _sharing(edit: Action) -> Sharing:
    selection: Selection = edit.selection
    is_own = _arguments_by_row([edit]) != []
    if is_own or edit.is_tracked or edit.references or selection.keys is not None:
        return "never"
    return "by token" if treats_tokens_alone(edit) and all(step["padding"] for step in edit.steps) else "whole"


def _digest(*parts: Any) -> str:
    texts = (f"{len(part)} {part.tobytes().hex()}" if isinstance(part, np.ndarray) else repr(part) for part in parts)
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:32]
