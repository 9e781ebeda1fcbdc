"""Refuse an experiment that would run and mean nothing: an edit with no effect, a read inside a thought, or an answer
to no question."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from vlmscope.anatomy import Feed
from vlmscope.anatomy.inputs.thinking import RECENT_CHARACTERS, open_thought, thinking_error
from vlmscope.engine.compile.actions import Action, Point
from vlmscope.engine.compile.picking import Horizon, Picker
from vlmscope.engine.compile.reach import why_no_effect
from vlmscope.engine.compile.selection import Selection


class Pointless:
    """`known` has the selections that can be evaluated. Unless it is `strict`, an edit need not reach a read."""

    def __init__(
        self, points: list[Point], known: Collection[Selection], feed: Feed, horizon: Horizon, strict: bool
    ) -> None:
        self._points = points
        self._known = known
        self._feed = feed
        self._horizon = horizon
        actions = list(dict.fromkeys(action for point in points for action in point))
        must_matter = [one for one in actions if strict and (one.is_edit or one.outcome) and not one.standing]
        self._without_effect = {one.number: "" for one in must_matter}
        """Why each edit or gradient has no effect, until a site, sweep point and sample are found where it has one."""
        self._answers = [one for one in actions if feed.anatomy.hides_thoughts and reads_first_answer(one)]

    def check(self, picker: Picker) -> None:
        self._look_for_effects(picker)
        if self._answers:
            self._refuse_answer_in_thought(picker)
        if self.lacks_question(picker.place):
            self._require_no_question(picker)

    def refuse_idle_actions(self) -> None:
        """Refuse an edit that matters nowhere. One site, sweep point or sample where it does is enough."""
        if self._without_effect:
            raise ValueError(next(iter(self._without_effect.values())))

    def lacks_question(self, place: int) -> bool:
        """Say whether the sample was read from a file that has no question for it."""
        data = self._feed.samples
        if data is None or data.root is None or not self._feed.anatomy.family.llm:
            return False
        return "prompt" not in data.columns or data.columns["prompt"][place] is None

    def _look_for_effects(self, picker: Picker) -> None:
        for point in self._points:
            if not self._without_effect:
                return
            for position, action in enumerate(point):
                if action.number not in self._without_effect:
                    continue
                fault = self._fault_of(action, point[position:], picker)
                if fault:
                    self._without_effect[action.number] = fault
                else:
                    del self._without_effect[action.number]

    def _fault_of(self, action: Action, later: Point, picker: Picker) -> str | None:
        """Say why an edit can change no result of this sample, or why a gradient is zero whatever the weights."""
        anatomy = self._feed.anatomy
        if action.is_edit:
            reads = [one for one in later if one.read and not one.standing]
        else:
            reads = [next(one for one in later if one.key == action.outcome)]
        if any(one.selection not in self._known for one in (action, *reads)):
            return None  # The generated text will decide.
        reaches_answer = any(read.selection.role == "answer" for read in reads) and action.selection.takes_generated
        if action.is_edit and reaches_answer:
            return None
        if not picker.pieces(action.selection):
            return f"{action.node} selects no token. Generated tokens exist only in model.generate."
        reads = [read for read in reads if picker.pieces(read.selection)]
        if action.is_edit:
            cause = why_no_effect(action, reads, picker, anatomy, generating=self._horizon.generates)
            return cause and f"{action.node} cannot change any result: {cause}."
        cause = None if any(read.site.unused for read in reads) else action.site.unused
        cause = cause or why_no_effect(action, reads, picker, anatomy, generating=False)
        return cause and f"{action.node} is zero by construction, as an edit there would have no effect: {cause}."

    def _refuse_answer_in_thought(self, picker: Picker) -> None:
        layout = picker.prompt.layouts["llm"]
        anatomy = self._feed.anatomy
        assert layout.ids is not None
        is_response = layout.kind == "response"
        prompt_end = anatomy.tokenizer.decode(layout.ids[layout.kind == "text"])[-RECENT_CHARACTERS:]
        for action in self._answers:
            if not picker.predicts_reply(action.selection):
                continue
            # A response may finish the thought before the last token that is read.
            is_seen = np.arange(len(layout)) <= picker.tokens(action.selection).max(initial=-1)
            mark = open_thought(prompt_end + anatomy.tokenizer.decode(layout.ids[is_response & is_seen]))
            if mark:
                raise thinking_error(anatomy.name, mark)

    def _require_no_question(self, picker: Picker) -> None:
        """Refuse a sample with no question, unless all that is selected comes before where one would be."""
        selections = [one for one in self._known if one.space == "llm" and not one.has_own_columns]
        ends = [end for one in selections for end in picker.tokens(one)[-1:]]
        if self._horizon.generates or any(picker.layouts["llm"].kind[end] in ("text", "response") for end in ends):
            columns = list(getattr(self._feed.samples, "columns", ()))
            raise ValueError(
                f"Sample {picker.row} has no question for the model to answer. The columns are {columns}. Pass "
                'prompt="..." or prompt=vs.Column(NAME) to Samples.read, or prompt="" to show the picture alone.'
            )


def reads_first_answer(action: Action) -> bool:
    """Say whether an action scores a given answer, which means nothing if the model begins a thought there."""
    selection = action.selection
    if selection.waits or (selection.predicts and selection.takes_generated):
        return False
    return selection.predicts or any(step["forms"] is not None for step in action.steps)
