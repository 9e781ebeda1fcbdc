"""What a model family declares: its module paths, and a function from processed inputs to tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vlmscope.anatomy.geometry import ImageTokens


@dataclass(frozen=True)
class Tower:
    """`path` is relative to the base model, and the rest to the tower."""

    path: str
    blocks: str
    norm: str | None


@dataclass(frozen=True)
class Processed:
    """One batch after the processor."""

    inputs: Mapping[str, Any]
    config: Any
    processor: Any
    sizes: list[tuple[tuple[int, int], ...]] | None
    """Each sample's original (width, height) pairs, unless the user ran the processor."""


@dataclass(frozen=True)
class Family:
    types: tuple[str, ...]
    """The `model_type` of the configs that it covers."""
    geometry: Callable[[Processed], list[list[ImageTokens]]]
    """The tokens of each image of each sample."""
    vision: Tower
    projector: str | None = None
    llm: Tower | None = None
    markers: tuple[str, str] | None = None
    """The tokens that open and close an image in the prompt."""
