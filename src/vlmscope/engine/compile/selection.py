"""Which tokens an action takes, and what is known of that before any sample is looked at."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from vlmscope.graph.selector import Selector
from vlmscope.ops.rows import ByRow
from vlmscope.tokens.by_value import TokenValues
from vlmscope.tokens.frames import RelativeFrames
from vlmscope.tokens.thoughts import Stage
from vlmscope.values import Placeholder, walk

Positions = Int[np.ndarray, " picked"]
Role = Literal["read", "step", "gradient", "answer"]
"""How a selection meets the tokens that follow the prompt.

- A "read" takes the sample's own tokens, all together.
- A "step" is an edit, or a read that an edit refers to. It takes the prompt's tokens together and each later one
  alone, as decoding does, and it also takes the tokens of an answer that is being scored.
- A "gradient" takes the sample's own tokens in every sequence that has them, since the terms add up.
- An "answer" takes the tokens whose logits choose an answer of several tokens.
"""


class Pending(Placeholder):
    """The values that a selector goes by, which an earlier run of the program will give."""

    run: int
    sweeps: tuple[str, ...]
    """The names of that run's sweeps."""
    source: str
    """What the user wrote."""
    waits: bool
    """Whether that run needs the generated text."""
    point: tuple[int, ...] = ()
    """The number of each sweep's value."""

    atomic: ClassVar[bool] = True

    def __repr__(self) -> str:
        return self.source


@dataclass(frozen=True, eq=False)
class Selection:
    """Some tokens, at any of the sites that have the same token table. The compiler makes each only once."""

    space: str
    tokens: Selector
    keys: Selector | None
    windowed: bool
    needs_image: bool
    role: Role = "read"
    predicts: bool = False
    """Whether each selected token stands for the one before it, whose logits predict it."""
    is_lenient: bool = False
    """Whether it may be empty for want of an image or of generated tokens, as an edited model's may."""
    has_own_columns: bool = False
    """Whether in a donor it goes by the donor's columns, and not by the recipient's."""
    takes_generated: bool = False
    """Whether it may take generated tokens."""
    waits: bool = False
    """Whether its tokens are known only once the text has been generated."""
    units: ByRow | None = None
    """Each row's heads or neurons, if they differ by row. A row that has none has no tokens either."""
    answers: Any = None
    """The forms of the answers that it scores, if its role is that."""
    requires: tuple[Selection, ...] = ()
    """Those of the reads that its action depends on. It is empty in a sample in which one of them is."""

    @cached_property
    def values(self) -> list[TokenValues | Pending]:
        """The values that its selectors go by."""
        return [part for part in walk([self.tokens, self.keys]) if isinstance(part, TokenValues | Pending)]

    @cached_property
    def sees_stages(self) -> bool:
        """Whether it tells the thought from the answer, which even an edit can do, since neither looks ahead."""
        return any(isinstance(part, Stage) for part in walk([self.tokens, self.keys]))

    @cached_property
    def is_relative(self) -> bool:
        """Whether its keys go by each query's frame, so that it has a piece for each frame."""
        return any(isinstance(part, RelativeFrames) for part in walk(self.keys))

    @cached_property
    def needs_text(self) -> bool:
        """Whether it waits for the generated text, or one that it requires does."""
        return self.waits or any(one.needs_text for one in self.requires)

    @cached_property
    def by_row(self) -> bool:
        selectors = [self.tokens] if self.keys is None else [self.tokens, self.keys]
        if self.units is not None or isinstance(self.answers, ByRow):
            return True
        return any(one._by_row for one in selectors) or any(one.by_row for one in self.requires)


class EmptySelectionError(ValueError):
    """A sample has none of the tokens."""


class Piece(NamedTuple):
    """What an op is applied to: a sample's tokens, or those of one tile at a vision pattern, or of one step."""

    tile: int
    """Or the frame of its queries, if its keys go by that."""
    tokens: Positions
    keys: Positions | None
    step: int = 0
    """0 for the prompt, and from 1 on for each token after it."""
