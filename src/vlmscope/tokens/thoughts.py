"""Tell a reasoning model's thought from its answer."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Picked, Selector
from vlmscope.tokens.positions import require_llm
from vlmscope.tokens.words import spans

OPENINGS = ("<think>", "<|think|>", "[THINK]", "◁think▷", "<|channel>")
CLOSINGS = re.compile(r"</think>|\[/THINK\]|◁/think▷|<channel\|>")
_OPENING = re.compile("|".join(map(re.escape, OPENINGS)))
_IN_THE_PROMPT = re.compile(rf"(?:{_OPENING.pattern})(?:thought)?\s*(?:(?:{CLOSINGS.pattern})\s*)?\Z")
"""A template may end by opening a thought, or with an empty one. Gemma 4 names the channel that it opens."""
_RECENT_TOKENS = 24


class Stage(Selector):
    """A part of the reply: its "thought" or its "answer"."""

    name: str

    def pick(self, layout: Layout) -> Picked:
        require_llm(self, layout)
        if layout.tokenizer is None:
            raise ValueError(f"{self} needs a tokenizer. Pass processor= to vs.wrap.")
        is_reply = np.isin(layout.kind, ["response", "generated"])
        thought = _thought(layout, int(np.sum(~is_reply)))
        positions = np.arange(len(layout))
        if self.name == "thought":
            return (positions >= thought.start) & (positions < thought.stop)
        return is_reply & (positions >= thought.stop)

    def __repr__(self) -> str:
        return f"tokens.{self.name}"


def _thought(layout: Layout, prompt: int) -> range:
    """Return the positions of the thought. An unfinished one runs on through the tokens that are still unknown."""
    assert layout.ids is not None
    first = max(prompt - _RECENT_TOKENS, 0)
    ids = layout.ids[first:].tolist()
    decode = partial(layout.tokenizer.decode, clean_up_tokenization_spaces=False)
    text = decode(ids)
    starts, ends = spans(ids, decode)
    prompt_end = ends[prompt - first - 1]
    # Only the template's own mark or the reply's first word opens a thought. Any other is talk of one.
    in_prompt = _IN_THE_PROMPT.search(text, 0, prompt_end)
    reply_start = len(text) - len(text[prompt_end:].lstrip())
    opening = _OPENING.match(text, in_prompt.start() if in_prompt else reply_start)
    if opening is None:
        return range(0)
    start = first + int(np.argmax(ends > opening.start()))
    closing = CLOSINGS.search(text, opening.end())
    if closing is None:
        return range(start, len(layout))
    # Blank lines after the mark belong to it, but a word that begins with a space does not.
    answer_start = len(text) - len(text[closing.end() :].lstrip())
    is_answer = (starts >= closing.end()) & (ends > answer_start)
    return range(start, first + int(np.argmax([*is_answer, True])))
