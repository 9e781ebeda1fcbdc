"""Tell from a selector whether it can take generated tokens, before any has been generated."""

from __future__ import annotations

from contextlib import suppress

from vlmscope import tokens
from vlmscope.anatomy import Feed
from vlmscope.engine.compile.picking import Horizon, Known, Picker
from vlmscope.engine.compile.selection import Pending
from vlmscope.graph.selector import Both, Either, Selector
from vlmscope.tokens.by_value import TokenValues
from vlmscope.tokens.thoughts import Stage
from vlmscope.values import walk


class Foresight:
    """Where it cannot tell it says yes, which costs a run and never a wrong number."""

    def __init__(self, feed: Feed, horizon: Horizon) -> None:
        self._feed = feed
        self._known = Known(horizon)
        self.generates = horizon.generates
        self._answers: dict[Selector, bool] = {}

    def takes_generated(self, selector: Selector, finds_words: bool) -> bool:
        """Say whether a selector may take generated tokens.

        With `finds_words` it will see their text, as a read's does.
        """
        is_open = self._is_open(selector, finds_words)
        match selector:
            case Both(a, b):
                return self.takes_generated(a, finds_words) and self.takes_generated(b, finds_words)
            case Either(a, b):
                return self.takes_generated(a, finds_words) or self.takes_generated(b, finds_words)
            case tokens.matched(other):
                return self.takes_generated(other, finds_words)
            case tokens.word():
                return is_open
        return is_open or self._picks_any(selector & tokens.generated)

    def waits(self, selector: Selector, finds_words: bool) -> bool:
        """Say whether a selector's tokens are known only once the text has been generated."""
        if any(isinstance(part, Pending) and part.waits for part in walk(selector)):
            return True
        return self._is_open(selector, finds_words) and self.takes_generated(selector, finds_words)

    def takes_earlier(self, selector: Selector) -> bool:
        """Say whether a selector can take a token before the last of the input."""
        if any(isinstance(part, Pending) for part in walk(selector)):
            return True
        return self._picks_any(selector & ~tokens.at(-1) & ~tokens.generated)

    def _is_open(self, selector: Selector, finds_words: bool) -> bool:
        """Say whether some part of a selector goes by the generated text."""
        if not self.generates:
            return False
        for part in walk(selector):
            reads_text = isinstance(part, Stage) or (finds_words and isinstance(part, tokens.word))
            if reads_text or (isinstance(part, Pending) and part.waits):
                return True
        return False

    def _picks_any(self, selector: Selector) -> bool:
        if selector not in self._answers:
            varies = any(map(_varies, walk(selector)))
            if varies and not self.generates:
                return True  # In a forward pass a needless yes costs less than a look at every row.
            rows = range(len(self._feed)) if varies else [0]
            self._answers[selector] = any(self._picks_in(row, selector) for row in rows)
        return self._answers[selector]

    def _picks_in(self, row: int, selector: Selector) -> bool:
        picker = Picker(self._feed, row, self._known)
        with suppress(ValueError):  # The checks before the run will raise it again, and name the action.
            return bool(len(picker.picked(picker.imagined(), selector)))
        # Such a row tells nothing, as where the column of a box is empty.
        return any(part in (tokens.generated, tokens.all) for part in walk(selector._field_values()["a"]))


def _varies(part: object) -> bool:
    """Say whether a selector may take generated tokens in one row and none in another."""
    if isinstance(part, tokens.at):
        return not isinstance(part.i, int) or part.i > 0
    is_users = isinstance(part, Selector) and not type(part).__module__.startswith("vlmscope.")
    return is_users or isinstance(part, TokenValues | Stage)
