"""Selectors: values that pick tokens from a sample's token table. `vlmscope.tokens` has the vocabulary."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Bool

from vlmscope.graph.layout import Layout
from vlmscope.values import Placeholder, Value

Picked = Bool[np.ndarray, " token"]


class Selector(Value):
    """Picks tokens. A subclass has annotated attributes for its arguments, and a `pick` that returns a mask."""

    def pick(self, layout: Layout) -> Picked:
        raise NotImplementedError

    @property
    def single(self) -> bool:
        """Whether it names one token per sample, so that results need no `token` dimension."""
        return False

    @property
    def by_row(self) -> bool:
        """Whether it may pick other tokens in two rows that have the same token table, as one of a user's may."""
        parts = (part for part in self.fields().values() if isinstance(part, Selector))
        return not type(self).__module__.startswith("vlmscope.") or any(part.by_row for part in parts)

    def __and__(self, other: Any) -> Selector:
        return Both(self, as_selector(other))

    def __or__(self, other: Any) -> Selector:
        return Either(self, as_selector(other))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Selector:
        return Not(self)

    def __bool__(self) -> bool:
        raise TypeError("Selectors combine with &, | and ~, not with 'and', 'or' and 'not'.")


class All(Selector):
    def pick(self, layout: Layout) -> Picked:
        return np.ones(len(layout), dtype=bool)

    def __repr__(self) -> str:
        return "tokens.all"


class Both(Selector):
    a: Any
    b: Any

    def pick(self, layout: Layout) -> Picked:
        return self.a.pick(layout) & self.b.pick(layout)

    @property
    def single(self) -> bool:
        return self.a.single or self.b.single

    def __repr__(self) -> str:
        return f"({self.a} & {self.b})"


class Either(Selector):
    a: Any
    b: Any

    def pick(self, layout: Layout) -> Picked:
        return self.a.pick(layout) | self.b.pick(layout)

    def __repr__(self) -> str:
        return f"({self.a} | {self.b})"


class Not(Selector):
    a: Any

    def pick(self, layout: Layout) -> Picked:
        return ~self.a.pick(layout)

    def __repr__(self) -> str:
        return f"~{self.a}"


def as_selector(tokens: Any) -> Any:
    """The selector itself, or a Sweep that stands for one."""
    if isinstance(tokens, Selector | Placeholder):
        return tokens
    if isinstance(tokens, type) and issubclass(tokens, Selector):
        raise TypeError(f"tokens.{tokens.__name__} makes a selector when called: tokens.{tokens.__name__}(...).")
    raise TypeError(f"{tokens!r} is not a token selector. Use one from vlmscope.tokens, such as tokens.visual.")
