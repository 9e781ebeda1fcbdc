"""What a small rerun of the processor and the model shows. `checks/rerun.py` makes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Protocol

from torch import Tensor


@dataclass
class Small:
    """What the processor makes of a small picture and a question."""

    inputs: dict[str, Any] | None = None
    """None if there is no processor, or if it refuses that picture."""
    user_code: set[CodeType] = field(default_factory=set)
    patches: dict[CodeType, Any] = field(default_factory=dict)
    """The functions that have that code, which a store digests."""


@dataclass
class Outcome:
    """What one pass has shown. The tower "vision" stands for everything outside the LLM."""

    tensors: dict[str, list[Tensor]] = field(default_factory=lambda: {"vision": [], "llm": []})
    user_code: dict[str, set[CodeType]] = field(default_factory=lambda: {"vision": set(), "llm": set()})
    patches: dict[CodeType, Any] = field(default_factory=dict)
    all_code: dict[int, CodeType] = field(default_factory=dict)
    """Every function that has run, by its id."""
    tuple_lengths: dict[str, int] = field(default_factory=dict)
    """The form of each block's output, by its path."""


class RerunResults(Protocol):
    """What the rest of a call may ask of its `Rerun`, where each of these is described."""

    clip: Small | None

    @property
    def towers(self) -> list[str]: ...

    @property
    def brief(self) -> Outcome | None: ...

    @property
    def some_inputs(self) -> Mapping[str, Any]: ...

    def own_inputs(self, count: int) -> Mapping[str, Any]: ...
