"""The shortcuts that are exact for a model as it stands."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from packaging.version import Version

from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.observing.user_code import is_hooked, is_hooked_or_patched
from vlmscope.anatomy.structure.site import Site

EARNED: dict[str, set[str]] = {
    "batching": set(),
    "shared images": set(),
    "resuming": set(),
    "stacking": {"batching", "resuming"},
    "KV reuse": {"stacking"},
}
"""What a family that needs a trial can earn, in the order of the trials, each with those that it builds on."""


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
        """Return those that are possible, less any that need a trial and have not passed one."""
        if not anatomy.family.needs_trial:
            return cls.possible(anatomy)
        earned = anatomy.options.earned
        if not earned:
            return cls(caveat="this model has no family, and no trial has confirmed a shortcut for it")
        most = cls.possible(anatomy)
        stackable = most.stackable if "stacking" in earned else None
        records = most.records and "KV reuse" in earned
        lost = [name for name in EARNED if name not in earned]
        return replace(
            most,
            features=most.features if "shared images" in earned else (),
            forks=_resumable(most.forks, stackable) if "resuming" in earned else (),
            stacks=most.stacks and "batching" in earned,
            stackable=stackable,
            records=records,
            prefix=most.prefix and records,
            packs=False,
            caveat=most.caveat or (f"a trial on this model has ruled out {', '.join(lost)}" if lost else None),
        )

    @classmethod
    def possible(cls, anatomy: Anatomy) -> Shortcuts:
        """Return those that the family allows, and that nothing about this model or its host rules out."""
        family = anatomy.family
        model = anatomy.model
        if anatomy.hosting and Version(anatomy.hosting.versions["transformers"]).release < (5, 23):
            return cls(caveat="the server's transformers is older than 5.23")
        if anatomy.is_bridged:
            return cls(shares=True, features=family.features, caveat="a bridge's blocks run whole, one point at a time")
        if anatomy.mixes_rows:
            return cls(shares=True, features=family.features, caveat="in int8, the rows of a pass affect each other")

        # Other kernels take their padding in forms that cannot be repeated and cut as a mask can.
        has_mask = model.config.get_text_config()._attn_implementation in ("sdpa", "eager")
        # A user's hook or patch may go by the number of a row or a token, or change the pixels on their way in.
        users_code = _users_code_in(anatomy)
        last_tower = anatomy.towers[-1]
        stackable = last_tower if getattr(family, last_tower).stackable and has_mask and not users_code else None

        # A sandbox can call only the whole model's methods.
        is_encoder_hidden = anatomy.sandboxed and not hasattr(model, "get_image_features")
        is_wrapped = is_hooked_or_patched(model) or is_hooked_or_patched(model.base_model)
        features = () if is_encoder_hidden or is_wrapped else family.features
        records = stackable == "llm" and bool(family.llm and family.llm.reuses_keys) and not anatomy.sandboxed
        return cls(
            shares=True,
            features=features,
            forks=_resumable(_stream_sites(anatomy), stackable),
            stacks=not users_code,
            stackable=stackable,
            records=records,
            prefix=records and family.causal,
            packs=records and family.causal and bool(features) and not family.routes,
            caveat=users_code and f"points are not stacked, since {users_code}",
        )


def _stream_sites(anatomy: Anatomy) -> list[Site]:
    """Return the sites between blocks whose activation is all that the later blocks need of the earlier ones."""
    family = anatomy.family
    stream = [site for name, site in anatomy.sites.items() if re.fullmatch(r"(vision|llm)\.(\d+|embed)", name)]
    sites = [site for site in stream if site.space == "vision"]
    if family.llm and family.llm.stackable:
        # Deepstack adds the image between the first blocks, to rows and tokens as the model laid them out.
        joined = max(len(family.routes), family.llm.joined_blocks)
        # The LLM's first site is `llm.embed`, which shifts both bounds by one.
        start = joined + 1 if joined else 0
        stop = None if family.llm.skippable is None else family.llm.skippable + 1
        sites += [site for site in stream if site.space == "llm"][start:stop]
    return sites


def _resumable(sites: Iterable[Site], stackable: str | None) -> tuple[Site, ...]:
    """Keep the sites at which a pass can resume. A tower's input serves only where rows can join that tower."""
    return tuple(site for site in sites if site.kind == "output" or site.space == stackable)


def _users_code_in(anatomy: Anatomy) -> str | None:
    """Say where the model runs a hook or a patch, if it does."""
    for name, module in anatomy.model.named_modules():
        if is_hooked_or_patched(module):
            return f"{name or 'the model'} has a {'hook' if is_hooked(module) else 'forward'} of yours"
    brief = anatomy.options.brief
    names = [code.co_name for codes in brief.user_code.values() for code in codes] if brief else []
    return f"the model runs your function {min(names)}" if names else None
