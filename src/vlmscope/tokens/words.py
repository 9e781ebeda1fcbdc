"""Select tokens by their text."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from vlmscope.graph.layout import Layout
from vlmscope.graph.selector import Called, Picked
from vlmscope.tokens.positions import require_llm


class word(Called):
    """Select the tokens of every occurrence of a whole word or phrase, in the prompt and the response.

    What the chat template puts before the question, such as a default system prompt, is left out. A read in `generate`
    also finds the word where the model wrote it. An edit cannot, since it is made before the word is finished.

    Args:
        phrase: Its text. Case matters.
    """

    phrase: Any

    follows_donor = True

    def __post_init__(self) -> None:
        self._check(lambda phrase: isinstance(phrase, str) and phrase.strip(), "give some text")

    def pick(self, layout: Layout) -> Picked:
        require_llm(self, layout)
        if layout.tokenizer is None or layout.ids is None:
            raise ValueError(f"{self} needs a tokenizer. Pass processor= to vs.wrap.")
        count = len(layout)
        if layout.following:
            # The token after the table's end shows whether the last word is whole.
            layout = layout.extended(1)
        assert layout.ids is not None
        positions = np.flatnonzero(layout.kind[: len(layout.ids)] != "visual")
        ids = layout.ids[positions].tolist()
        decode = partial(layout.tokenizer.decode, clean_up_tokenization_spaces=False)
        starts, ends = spans(ids, decode)

        picked = np.zeros(len(layout), dtype=bool)
        letter = "[0-9A-Za-z\u00c0-\u052f]"  # Of the scripts that put spaces between words.
        pattern = re.compile(f"(?<!{letter}){re.escape(self.phrase.strip())}(?!{letter})")
        text = decode(ids)
        for match in pattern.finditer(text, _end_of_preamble(text, layout)):
            picked[positions[(starts < match.end()) & (ends > match.start())]] = True
        return (picked & (layout.kind != "marker"))[:count]


def _end_of_preamble(text: str, layout: Layout) -> int:
    """Return where the template's own opening ends, or 0 if the text has another, such as the user's system prompt."""
    # A tokenizer may decode other spaces around special tokens than the template wrote.
    characters = "".join(layout.preamble.split())
    preamble = "".join(rf"\s*{re.escape(character)}" for character in characters)
    match = re.match(f"(?:{re.escape(layout.tokenizer.bos_token or '')})*{preamble}", text)
    return match.end() if match else 0


def spans(ids: list[int], decode: Callable[[list[int]], str]) -> tuple[np.ndarray, np.ndarray]:
    """Say where each token starts and ends in the decoded text.

    A token's text depends on the one before, so each is decoded after a few others, from the start of a character.
    """
    whole = [0]
    is_partial = []
    anchor = 0
    last_clean = 0
    offset = 0
    for end in range(1, len(ids) + 1):
        text = decode(ids[anchor:end])
        # A token that ends in mid-character decodes to U+FFFD, and belongs to the character that it begins.
        whole.append(offset + len(text.rstrip("\ufffd")))
        is_partial.append(text.endswith("\ufffd"))
        if not is_partial[-1]:
            if end - anchor > 8:
                anchor = last_clean
                offset = whole[-1] - len(decode(ids[last_clean:end]))
            last_clean = end
    return np.array(whole[:-1]), np.add(whole[1:], is_partial)
