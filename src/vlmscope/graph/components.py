"""A component is a head, a neuron or an expert of a site, or a whole site that has none of those."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

Component = tuple[str, int | None]
"""A site, and the number of one of its units."""
FEATURE_UNITS = {"neurons": "neurons", "router": "experts", "experts": "experts"}
"""The kinds of site whose features are units, each with the keyword that picks them."""
_PARTS = {"mlp": "MLP", "attn": "attention"}


def kind_of(site: str) -> str:
    """Return the site without its block's number, as "llm.heads"."""
    return re.sub(r"\.\d+", "", site, count=1)


def block_of(site: str) -> int | None:
    number = re.match(r"(?:vision|llm)\.(\d+)", site)
    return int(number[1]) if number else None


def unit_keyword(site: str) -> str:
    """Return the keyword of an edit that picks the site's units, if it has any."""
    return FEATURE_UNITS.get(site.rpartition(".")[2], "heads")


def name_of(site: str, unit: int | None) -> str:
    """Return a component's name in a sentence or a plot, as "llm.12 head 3"."""
    block, _, part = site.rpartition(".")
    if unit is None:
        return f"{block} {_PARTS[part]}" if part in _PARTS else site
    keyword = unit_keyword(site)
    return f"{block if part == keyword else site} {keyword.removesuffix('s')} {unit}"


def for_kind(given: Any, kind: str, name: str) -> Any:
    """Return an argument, or its entry for one kind of site in one tower."""
    if not isinstance(given, Mapping):
        return given
    tower, _, part = kind.partition(".")
    for key in (kind, part, tower):
        if key in given:
            return given[key]
    raise ValueError(f"The circuit has components at {kind}, and {name} has no entry for {kind!r} or {tower!r}.")
