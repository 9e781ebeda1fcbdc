"""What varies between uses of one model, and what is remembered across them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from vlmscope.anatomy.observing.observe import Point
from vlmscope.anatomy.observing.reruns import Outcome, RerunResults
from vlmscope.anatomy.structure.site import Site
from vlmscope.anatomy.structure.sites import Structure
from vlmscope.graph import Graph


@dataclass(frozen=True, eq=False)
class Options:
    """How a model is used. `Anatomy.with_options` changes some, and leaves the original as it was."""

    edit_layers: tuple[Graph, ...] = ()
    """The edits of each `model.edited`, which are made in every pass, with the reads that they refer to."""
    sites: dict[str, Site] | None = None
    """All sites, if some have been added to the model's own or marked as unused."""
    labels: tuple[str, ...] = ()
    """The texts that a dual encoder compares each picture with."""
    zero_shot: dict[str, torch.Tensor] = field(default_factory=dict)
    """What turns its pooled output into the logits of those texts."""
    text_encoder: str | None = None
    """A digest of the weights that embedded them."""
    rerun: RerunResults | None = None
    """The small rerun of this call, which shows what code the model runs now."""
    earned: frozenset[str] = frozenset()
    """The shortcuts that a trial has confirmed for this call, if the family needs one."""
    widens: bool = False
    """Whether this call computes in float32, whatever the model's dtype."""

    @property
    def brief(self) -> Outcome | None:
        """What the rerun's pass has shown, if there is a rerun and the model can make it."""
        return self.rerun.brief if self.rerun else None

    @property
    def has_clips(self) -> bool:
        """Whether this call has a video."""
        return bool(self.rerun and self.rerun.clip)


@dataclass(frozen=True)
class ModuleCalls:
    """What one forward pass showed of all the model's modules."""

    shapes: dict[Point, list[torch.Size | None]]
    """The shape of each module's output on each call, in the order of the first calls."""
    tokens: Counter[str]
    """How many tokens the pass had in each space."""
    modules_of_text: set[str]


@dataclass
class Observations:
    """What has been found out about a model. It is shared whatever the options, until the model is wrapped again."""

    structure: Structure
    geometry: dict[Any, Any]
    """The token geometries that have been measured."""
    processed_shapes: dict[Any, Any] = field(default_factory=dict)
    """What the image processor makes of pictures of each size, without their pixels."""
    module_calls: dict[tuple[str, ...], ModuleCalls] = field(default_factory=dict)
    effects: dict[str, bool] = field(default_factory=dict)
    """For each site that has been disturbed, whether anything moved."""
    checked_derivatives: dict[str, Any] = field(default_factory=dict)
    """How the backward pass has fared, and on what code."""
    earned: dict[tuple[Any, bool], frozenset[str]] = field(default_factory=dict)
    """The shortcuts that trials have confirmed, by those that were possible and by whether the trial generated."""
    first_thoughts: dict[str, str | None] = field(default_factory=dict)
    """For each chat template and prompt, the mark with which the model's reply opens a thought, if it does."""
    processor_outputs: dict[str, str] = field(default_factory=dict)
    """A digest of what the processor last made of the small picture and of the small clip."""
    measured_patches: set[Any] | None = None
    """The user's functions that the model ran when its structure was measured."""
