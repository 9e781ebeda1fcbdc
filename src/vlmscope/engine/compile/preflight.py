"""Check the actions against every sample's token table before the model runs, and note what the planner needs."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from vlmscope.anatomy import Feed
from vlmscope.anatomy.thinking import RECENT_CHARACTERS, open_thought, thinking_error
from vlmscope.engine.compile.actions import Action, Point, blamed_on
from vlmscope.engine.compile.arguments import varying
from vlmscope.engine.compile.reach import why_no_effect
from vlmscope.engine.compile.selection import Picker, Selection
from vlmscope.views import progress_bar

Donors = list[tuple[Feed, list[Action]]]
Sharing = Literal["by token", "whole", "never"]
"""When rows can share edited tokens: any of them, only all that the edit selects, or none."""


@dataclass(frozen=True)
class Shape:
    """What is known of a row from its token tables alone."""

    tokens: dict[str, int]
    """How many it has in each space."""
    prompt: str
    vision_picks: str
    llm_picks: str
    """Digests of its token ids, and of the tokens that are selected before the LLM and in it."""
    opening: str | None
    """A digest of its tokens through its last image and of the edits there. None if no other row can share those."""
    opening_length: int
    shareable: int
    """How many of its first tokens another row may share."""


@dataclass(frozen=True)
class Sample:
    """A row of the data or of its donors. Rows that have a key in common have that work in common."""

    shape: Shape
    pictures: str
    """The key of its images alone, or "" if it has none."""
    vision: str
    """With the tokens that are selected in them, and the donors that are patched into them."""
    whole: str
    """For a donor, all that its reads depend on."""


class _Run:
    """What decides which rows of one feed can share work, given all the actions that run on it."""

    def __init__(self, actions: list[Action]) -> None:
        self.labels = {action.selection: action.label for action in reversed(actions)}
        edits = (action for action in actions if (action.is_edit or action.is_tracked) and action.in_llm)
        self.edits = list(dict.fromkeys((action.selection, _sharing(action)) for action in edits))
        early = [action for action in actions if not action.in_llm]
        self.early_references = {key for action in early for key in action.references}
        self._groups = [
            (
                any(step["custom"] or step["learned"] for one in group for step in one.steps),
                {a for one in group for a in varying(one.steps)},
            )
            for group in (early, actions)
        ]

    def own_work(self, row: int) -> list[Any]:
        """What sets the row's ops apart, before the LLM and in all. A user's op may draw random numbers for each, and
        each adds to a learned argument's gradient."""
        return [row if is_custom else [int(a.index[row]) for a in arguments] for is_custom, arguments in self._groups]


class Preflight:
    """`steps` is how many generated tokens can be fed back, and None outside generation.

    Unless it is `strict`, an edit need not reach a read.
    """

    def __init__(self, points: list[Point], feed: Feed, donors: Donors, steps: int | None, strict: bool = True) -> None:
        self.samples: list[list[Sample]] = []
        """For each row, its donors and then itself."""
        self.extents: dict[Selection, tuple[int, int, int]] = {}
        """The most tiles, tokens and keys that a selection has in any sample."""
        self.tails: dict[Selection, int] = {}
        """The most tokens of a prompt that follow the first one selected, itself included."""

        self._points, self._feed, self._donors, self._steps = points, feed, donors, steps
        actions = list(dict.fromkeys(action for point in points for action in point))
        self._runs = [*(_Run(point) for _, point in donors), _Run(actions)]
        self._labels = self._runs[-1].labels
        self._by_row = any(selection.by_row for run in self._runs for selection in run.labels)
        must_matter = [one for one in actions if strict and (one.is_edit or one.outcome) and not one.standing]
        self._without_effect = {one.number: "" for one in must_matter}
        """Why each edit or gradient has no effect, until a site, sweep point and sample are found where it has one."""
        self._answers = [one for one in actions if _reads_answer(one)] if feed.anatomy.hides_thoughts else []
        referenced = {key for action in actions for key in action.references} if feed.has_replies else ()
        self._referenced = [action for action in actions if action.key in referenced]
        self._shapes: dict[Any, list[Shape]] = {}

    @property
    def tiled(self) -> bool:
        """Whether a vision pattern is selected beyond any sample's first attention matrix."""
        return any(tiles > 1 for tiles, _, _ in self.extents.values())

    @property
    def has_responses(self) -> bool:
        return self._feed.has_responses

    @property
    def could_answer_in_thought(self) -> bool:
        """Whether an answer is read just after a prompt, where a model that can think might begin a thought instead."""
        if not self._answers or self._feed.samples is None or self._feed.has_responses or self._feed.has_replies:
            return False
        return any(Picker(self._feed, 0).predicts_reply(action.selection) for action in self._answers)

    def check_all(self, progress: bool) -> None:
        with progress_bar("Checking", len(self._feed), progress) as bar:
            for row in range(len(self._feed)):
                self.samples.append(self.check(row))
                bar.update()
        # One site, sweep point or sample where an edit matters is enough: a sweep may include one where it does not.
        if self._without_effect:
            raise ValueError(next(iter(self._without_effect.values())))

    def check(self, row: int) -> list[Sample]:
        feeds = [*(donor for donor, _ in self._donors), self._feed]
        key = row if self._by_row else (self._lacks_question(row), *(feed.prompt_key(row) for feed in feeds))
        if key not in self._shapes:
            self._shapes[key] = self._check_tables(row)
        samples, patched_in = [], list[str]()
        for feed, run, shape in zip(feeds, self._runs, self._shapes[key], strict=True):
            samples.append(
                _sample(feed.pictures(row), shape, run.own_work(row), patched_in if feed is self._feed else [])
            )
            actions = self._donors[len(samples) - 1][1] if feed is not self._feed else []
            if used := [action for action in actions if action.key in self._runs[-1].early_references]:
                patched_in.append(samples[-1].whole if used[-1].in_llm else samples[-1].vision)
        return samples

    def _check_tables(self, row: int) -> list[Shape]:
        picker, shapes = Picker(self._feed, row, self._steps or 0), []
        for selection, label in reversed(self._labels.items()):
            with blamed_on(label):
                self._measure(selection, picker)
        for read in self._referenced:
            if "generated" in picker.layouts[read.site.space].kind[picker.tokens(read.selection)]:
                raise ValueError(f"{read.label} would show a Ref the answer. Select its tokens & ~tokens.generated.")
        for (donor, actions), run in zip(self._donors, self._runs, strict=False):
            theirs = Picker(donor, row, columns_of=self._feed)
            for selection, site in {read.selection: read.site for read in actions if read.is_donor}.items():
                with blamed_on(f"The patch at {site.name}"):
                    picker.check_donor(theirs, selection)
            shapes.append(_shape(theirs, list(run.labels), run.edits))
        self._look_for_effects(picker)
        if self._answers:
            self._refuse_answer_in_thought(picker)
        if self._lacks_question(row):
            self._require_no_question(picker)
        return [*shapes, _shape(picker, [one for one in self._labels if one.space != "llm"], self._runs[-1].edits)]

    def _measure(self, selection: Selection, picker: Picker) -> None:
        for tile, tokens, keys in picker.pieces(selection):
            most = self.extents.get(selection, (0, 0, 0))
            count = 0 if keys is None else len(keys)
            self.extents[selection] = max(most[0], tile + 1), max(most[1], len(tokens)), max(most[2], count)
            if selection.space == "llm":
                tail = len(picker.prompt.layouts["llm"]) - int(tokens[0])
                self.tails[selection] = max(self.tails.get(selection, 1), tail)

    def _look_for_effects(self, picker: Picker) -> None:
        for point in self._points:
            if not self._without_effect:
                return
            for position, action in enumerate(point):
                if action.number not in self._without_effect:
                    continue
                if fault := self._fault_of(action, point[position:], picker):
                    self._without_effect[action.number] = fault
                else:
                    del self._without_effect[action.number]

    def _fault_of(self, action: Action, later: Point, picker: Picker) -> str | None:
        """Say why an edit can change no result of this sample, or why a gradient is zero whatever the weights."""
        anatomy = self._feed.anatomy
        if action.is_edit:
            if action.selection.optional and picker.takes_generated(action.selection):
                return None  # It reaches the later tokens of an answer.
            reads = [one for one in later if one.read and not one.standing]
            cause = why_no_effect(action, reads, picker, anatomy, generating=self._steps is not None)
            return cause and f"{action.node} cannot change any result: {cause}."
        outcome = next(one for one in later if one.key == action.outcome)
        cause = None if outcome.site.unused else action.site.unused
        cause = cause or why_no_effect(action, [outcome], picker, anatomy, generating=False)
        return cause and f"{action.node} is zero by construction, as an edit there would have no effect: {cause}."

    def _refuse_answer_in_thought(self, picker: Picker) -> None:
        layout, anatomy = picker.prompt.layouts["llm"], self._feed.anatomy
        assert layout.ids is not None
        is_response = layout.kind == "response"
        prompt_end = anatomy.tokenizer.decode(layout.ids[layout.kind == "text"])[-RECENT_CHARACTERS:]
        for action in self._answers:
            if not picker.predicts_reply(action.selection):
                continue
            # A response may finish the thought before the last token that is read.
            is_seen = np.arange(len(layout)) <= picker.tokens(action.selection)[-1]
            if mark := open_thought(prompt_end + anatomy.tokenizer.decode(layout.ids[is_response & is_seen])):
                raise thinking_error(anatomy.name, mark)

    def _lacks_question(self, row: int) -> bool:
        """Whether it was read from a file that has none for it."""
        data = self._feed.samples
        if data is None or data.root is None or not self._feed.anatomy.family.llm:
            return False
        return "prompt" not in data.columns or data.columns["prompt"][row] is None

    def _require_no_question(self, picker: Picker) -> None:
        """What comes before the question does not need one."""
        selections = [one for one in self._labels if one.space == "llm" and not one.standing]
        ends = [end for one in selections for end in picker.tokens(one)[-1:]]
        if self._steps is not None or any(picker.layouts["llm"].kind[end] in ("text", "response") for end in ends):
            columns = list(getattr(self._feed.samples, "columns", ()))
            raise ValueError(
                f"Sample {picker.row} has no question for the model to answer. The columns are {columns}. Pass "
                'prompt="..." or prompt=vs.Column(NAME) to Samples.read, or prompt="" to show the picture alone.'
            )


def _reads_answer(action: Action) -> bool:
    return action.selection.predicts or any(step["forms"] is not None for step in action.steps)


def _sharing(edit: Action) -> Sharing:
    is_own = varying(edit.steps) or any(step["custom"] for step in edit.steps)
    if is_own or edit.is_tracked or edit.references or edit.selection.keys is not None:
        return "never"
    return "by token" if all(step["takes"] == ["feature"] and step["padding"] for step in edit.steps) else "whole"


def _shape(picker: Picker, selections: list[Selection], edits: list[tuple[Selection, Sharing]]) -> Shape:
    picks: dict[bool, list[Any]] = {False: [], True: []}
    for selection in selections:
        for piece in picker.pieces(selection):
            picks[selection.space == "llm"] += [piece.tokens, piece.keys]
    tokens = {space: len(layout) for space, layout in picker.prompt.layouts.items()}
    vision_picks, llm_picks = _digest(*picks[False]), _digest(*picks[True]) if picks[True] else ""
    if (layout := picker.prompt.layouts.get("llm")) is None or layout.ids is None:
        return Shape(tokens, "", vision_picks, llm_picks, None, 0, 0)

    length = 1 + int(np.flatnonzero((layout.image >= 0) | (layout.kind == "visual")).max(initial=-1))
    shareable, inside = len(layout), []
    for selection, sharing in edits:
        if not len(positions := picker.tokens(selection)):
            continue
        is_shared = sharing == "by token" or (sharing == "whole" and positions[-1] < length)
        count = np.searchsorted(positions, length) if is_shared else 0
        inside.append(positions[:count])
        shareable = min([shareable, *positions[count : count + 1].tolist()])
    opening = _digest(layout.ids[:length], *inside) if shareable >= length else None
    prompt = _digest(layout.ids, int(np.sum(layout.kind == "response")))
    return Shape(tokens, prompt, vision_picks, llm_picks, opening, length, shareable)


def _sample(pictures: tuple[Any, ...], shape: Shape, own_work: list[Any], patched_in: list[str]) -> Sample:
    vision = _digest(pictures, patched_in, shape.vision_picks, own_work[0])
    whole = _digest(vision, shape.prompt, shape.llm_picks, own_work[1]) if shape.llm_picks else vision
    return Sample(shape, _digest(pictures) if pictures else "", vision, whole)


def _digest(*parts: Any) -> str:
    texts = (f"{len(part)} {part.tobytes().hex()}" if isinstance(part, np.ndarray) else repr(part) for part in parts)
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:32]
