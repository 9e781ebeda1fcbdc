"""The sites by which a block reads the residual stream: its input, and its attention's projections.

Edges between components are scored and patched there. A model gets these sites only when a graph names one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.structure.site import Site

FUSED = "qkv_proj"
_NAME = re.compile(r"(vision|llm)\..+\.(in|[qkv]_proj|qkv_proj)")
_NORM_BEFORE_ATTENTION = (
    *("input_layernorm", "layer_norm1", "norm1", "layernorm_before", "rms_norm1", "attention_norm"),
    *("self_attn_layer_norm", "operator_norm"),
)


def is_wiring(spec: str) -> bool:
    return bool(_NAME.fullmatch(spec))


def with_wiring(anatomy: Anatomy) -> Anatomy:
    if any(map(is_wiring, anatomy.sites)):
        return anatomy
    sites: dict[str, Site] = {}
    for name, site in anatomy.sites.items():
        if site.block and f"{site.block}.in" not in sites:
            sites |= {added.name: added for added in _sites_of(anatomy.sites[site.block], anatomy)}
        sites[name] = site
    return anatomy.with_options(sites=sites)


def attention_norm(anatomy: Anatomy, block: Site) -> str | None:
    """Return the path of the norm between the stream and a block's attention."""
    children = anatomy.model.get_submodule(block.path)._modules
    return next((f"{block.path}.{name}" for name in _NORM_BEFORE_ATTENTION if name in children), None)


def _sites_of(block: Site, anatomy: Anatomy) -> Iterator[Site]:
    # These come before the block's attention, which mixes the tokens.
    inside = replace(block, final=False)
    yield replace(inside, name=f"{block.name}.in", kind="input")

    in_kernel = [anatomy.sites.get(f"{block.name}.{part}") for part in "qkv"]
    if not all(in_kernel):
        return
    queries, keys, values = (site for site in in_kernel if site)
    attention = anatomy.model.get_submodule(queries.path)

    def projection(name: str, module: str, heads: Any) -> Site:
        layer = getattr(attention, module)
        width = getattr(layer, "linear", layer).out_features // heads
        return replace(inside, name=f"{block.name}.{name}", path=f"{queries.path}.{module}", width=width, heads=heads)

    if all(getattr(attention, f"{part}_proj", None) is not None for part in "qkv"):
        for site in (queries, keys, values):
            yield projection(f"{site.kind}_proj", f"{site.kind}_proj", site.heads)
    elif anatomy.family.has_usual_wiring:
        # All queries come first, then the keys and then the values. Other models interleave them.
        for module in (name for name in ("qkv", FUSED) if hasattr(attention, name)):
            yield projection(FUSED, module, sum(site.heads or 0 for site in (queries, keys, values)))
