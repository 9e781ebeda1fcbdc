"""Selectors: values that pick tokens from a sample's token table. `vlmscope.tokens` has the vocabulary."""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool

from vlmscope.graph.layout import Layout
from vlmscope.values import Column, Placeholder, Value, brief, walk

Picked = Bool[np.ndarray, " token"]


class Selector(Value):
    """The base class of token selectors. A subclass has annotated attributes for its arguments, and a `pick`."""

    follows_donor: ClassVar[bool] = False
    """Whether in a donor its Columns are the donor's own. Otherwise they are the recipient's, as a region is."""

    def pick(self, layout: Layout) -> Picked:
        """Choose among one sample's tokens.

        Args:
            layout: The sample's token table as arrays: `kind`, `image` and `tile`, each `[token]`, and `box`,
                `[token, 4]`, in fractions of the picture and NaN for a token with no place.

        Returns:
            A boolean mask, `[token]`.
        """
        raise NotImplementedError

    def for_data(self, data: Any) -> Selector:
        """Settle whatever takes a whole column, before each `Column` is replaced with one row's cell.

        Args:
            data: All the samples.

        Returns:
            The selector that picks in this one's place, by default itself.
        """
        return self

    @property
    def _single(self) -> bool:
        """Whether it names one token per sample, so that results need no `token` dimension."""
        return False

    @property
    def _by_row(self) -> bool:
        """Whether it may pick other tokens in two rows that have the same token table, as one of a user's may."""
        parts = self._field_values().values()
        is_ours = type(self).__module__.startswith("vlmscope.")
        return not is_ours or self._has_columns or any(part._by_row for part in parts if isinstance(part, Selector))

    @cached_property
    def _has_columns(self) -> bool:
        return any(isinstance(part, Column) for part in walk(self))

    def __and__(self, other: Any) -> Selector:
        return Both(self, as_selector(other))

    def __or__(self, other: Any) -> Selector:
        return Either(self, as_selector(other))

    __rand__ = __and__
    __ror__ = __or__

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
    def _single(self) -> bool:
        return self.a._single or self.b._single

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


class Called(Selector):
    """A selector with arguments, shown as it is typed."""

    def __repr__(self) -> str:
        return f"tokens.{type(self).__name__}({', '.join(map(brief, self._field_values().values()))})"

    def _check(self, is_valid: Any, expected: str) -> None:
        values = self._field_values().values()
        if not any(isinstance(value, Placeholder) for value in values) and not is_valid(*values):
            raise ValueError(f"{self} is not valid: {expected}.")


def as_selector(tokens: Any) -> Any:
    """Return the selector itself, or a Sweep that stands for one."""
    if isinstance(tokens, Selector | Placeholder) and not isinstance(tokens, Column):
        return tokens
    if isinstance(tokens, type) and issubclass(tokens, Selector):
        raise TypeError(f"tokens.{tokens.__name__} makes a selector when called: tokens.{tokens.__name__}(...).")
    raise TypeError(f"{tokens!r} is not a token selector. Use one from vlmscope.tokens, such as tokens.visual.")
