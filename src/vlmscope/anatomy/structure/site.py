"""One place in a model where activations can be read or edited."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from vlmscope.graph.components import FEATURE_UNITS

Kind = Literal[
    "pixels", "input", "output", "q", "k", "v", "scores", "pattern", "heads", "result", "mid", "neurons", "router",
    "experts", "logits",
]  # fmt: skip
Routing = Literal["softmax", "grouped", "gated input", "own"]
"""How a router makes weights of its logits, which `engine/runtime/routing.py` repeats. With "own" the logits are a
module's output, and the router goes on from that by itself."""


class Gain(NamedTuple):
    """How a block scales its attention's output: by a weight, by the tanh of one, or by an RMS norm."""

    kind: Literal["scale", "gate", "norm"]
    path: str
    """Of the weight."""
    eps: float = 0
    offset: float = 0
    """What is added to the weight, as 1 is in Gemma's norm."""


@dataclass(frozen=True)
class Site:
    name: str
    space: str
    """Whose token table it has: vision, cls, pooled, projector or llm."""
    path: str
    kind: Kind
    """What is taken from the module."""
    width: int = 0
    """0 if it is not known ahead of a run."""
    heads: int | None = None
    block: str | None = None
    """The block that it is part of."""
    final: bool = False
    """No attention follows it in its tower, so a change to one token reaches no other there."""
    unused: str | None = None
    """Why nothing depends on it, if that is so."""
    windowed: bool = False
    """Whether its attention stays within a window of an image."""
    needs_image: bool = False
    """Whether the model skips it for a text-only prompt."""
    is_output: bool = False
    """Whether a pattern is simply its module's output."""
    gain: Gain | None = None
    routing: Routing | None = None

    @property
    def is_block(self) -> bool:
        """Whether it is the output of a whole block."""
        return self.name == self.block

    @property
    def unit(self) -> str | None:
        """The keyword that picks some of its features, if those are components of the model."""
        return FEATURE_UNITS.get(self.kind)

    @property
    def has_keys(self) -> bool:
        return self.kind in ("scores", "pattern")

    @property
    def in_kernel(self) -> bool:
        """Whether it is had from the call of the attention kernel."""
        return self.kind in ("q", "k", "v", "scores", "pattern") and not self.is_output

    @property
    def axes(self) -> list[str]:
        return ["head", "token", "feature"] if self.heads else ["token", "feature"]
