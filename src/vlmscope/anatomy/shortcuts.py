"""The shortcuts that are exact for a model as it stands."""

from __future__ import annotations

import inspect
import re
from dataclasses import dataclass, replace
from typing import Any

from packaging.version import Version

from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.family import POOLED
from vlmscope.anatomy.observing.user_code import is_hooked, is_hooked_or_patched
from vlmscope.anatomy.structure.site import Site

EARNED: dict[str, set[str]] = {
    "batching": set(),
    "shared images": set(),
    "resuming": set(),
    "stacking": {"batching", "resuming"},
    "KV reuse": {"stacking"},
}
"""What a discovered model can earn, in the order in which they are tried, each with those that it builds on."""


@dataclass(frozen=True)
class Shortcuts:
    """With the defaults, every sweep point is one ordinary forward pass."""

    shares: bool = False
    """Whether what is computed for one row or sweep point may serve another."""
    features: tuple[str, ...] = ()
    """As in `Family`: if there are any, images are encoded apart from their prompts."""
    forks: tuple[Site, ...] = ()
    """The sites at which a pass can take over from another."""
    stacks: bool = False
    """Whether sweep points can be further rows of one pass."""
    stackable: str | None = None
    """The tower in which such rows can join midway."""
    records: bool = False
    """Whether one pass can take the LLM's keys and values from another."""
    prefix: bool = False
    """Whether tokens before the first one edited can keep their keys and values."""
    packs: bool = False
    """Whether prompts with a common start can be packed into one row."""
    caveat: str | None = None

    @classmethod
    def of(cls, anatomy: Anatomy) -> Shortcuts:
        """A family vouches for its shortcuts, and a discovered model has those that it has earned in a trial."""
        if not anatomy.discovered:
            return cls.possible(anatomy)
        earned = anatomy.earned
        if not earned:
            return cls(caveat="this model has no family, and no trial has confirmed a shortcut for it")
        most = cls.possible(anatomy)
        stackable = most.stackable if "stacking" in earned else None
        records = most.records and "KV reuse" in earned
        lost = [n for n in EARNED if n not in earned]
        return replace(
            most,
            features=most.features if "shared images" in earned else (),
            forks=tuple(s for s in most.forks if "resuming" in earned and (s.kind == "output" or s.space == stackable)),
            stacks=most.stacks and "batching" in earned,
            stackable=stackable,
            records=records,
            prefix=most.prefix and records,
            packs=False,
            caveat=most.caveat or (f"a trial on this model has ruled out {', '.join(lost)}" if lost else None),
        )

    @classmethod
    def possible(cls, anatomy: Anatomy) -> Shortcuts:
        if anatomy.hosting and Version(anatomy.hosting.versions["transformers"]).release < (5, 23):
            return cls(caveat="the server's transformers is older than 5.23")
        model = anatomy.model
        family = anatomy.family
        last = anatomy.towers[-1]
        first_fork = len(family.routes) + bool(family.routes)
        discovered = anatomy.discovered
        if discovered:
            takes_features = "mm_encoder_outputs" in inspect.signature(type(model).forward).parameters
            fields = POOLED + (("deepstack_features",) if discovered.bypassed else ()) if takes_features else ()
            tower: Any = {last: replace(getattr(family, last), stackable=True)}
            family = replace(family, features=fields, causal=discovered.is_causal, **tower)
            first_fork = discovered.first_fork
        if anatomy.is_bridged:
            return cls(shares=True, features=family.features, caveat="a bridge's blocks run whole, one point at a time")
        # Other kernels take their padding in forms that cannot be repeated and cut as a mask can.
        masked = model.config.get_text_config()._attn_implementation in ("sdpa", "eager")
        if anatomy.mixes_rows:
            return cls(shares=True, features=family.features, caveat="in int8, the rows of a pass affect each other")
        # A user's hook or patch may go by the number of a row or a token, or change the pixels on their way in.
        hooked = _users_code_in(anatomy)
        stackable = last if getattr(family, last).stackable and masked and not hooked else None

        stream = [site for name, site in anatomy.sites.items() if re.fullmatch(r"(vision|llm)\.(\d+|embed)", name)]
        forks = [site for site in stream if site.space == "vision"]
        if family.llm and family.llm.stackable:
            # Deepstack adds the image between the first blocks, to rows and tokens as the model laid them out.
            after_last_fork = None if family.llm.skippable is None else family.llm.skippable + 1
            forks += [site for site in stream if site.space == "llm"][first_fork:after_last_fork]
        # A sandbox can call only the whole model's methods.
        hidden = anatomy.sandboxed and not hasattr(model, "get_image_features")
        features = (
            () if hidden or is_hooked_or_patched(model) or is_hooked_or_patched(model.base_model) else family.features
        )
        records = stackable == "llm" and bool(family.llm and family.llm.reuses_keys) and not anatomy.sandboxed
        return cls(
            shares=True,
            features=features,
            forks=tuple(site for site in forks if site.kind == "output" or site.space == stackable),
            stacks=not hooked,
            stackable=stackable,
            records=records,
            prefix=records and family.causal,
            packs=records and family.causal and bool(features) and not family.routes,
            caveat=hooked and f"points are not stacked, since {hooked}",
        )


def _users_code_in(anatomy: Anatomy) -> str | None:
    """Say where the model runs a hook or a patch, if it does."""
    for name, module in anatomy.model.named_modules():
        if is_hooked_or_patched(module):
            return f"{name or 'the model'} has a {'hook' if is_hooked(module) else 'forward'} of yours"
    brief = anatomy.rerun and anatomy.rerun.brief
    names = [code.co_name for codes in brief.user_code.values() for code in codes] if brief else []
    return f"the model runs your function {min(names)}" if names else None
