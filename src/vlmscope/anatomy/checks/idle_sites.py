"""Disturb a site that vlmscope has not built in, once, to see whether the model makes any use of it.

A module's first output is taken for its activation. A router's is its logits, which the block then throws away.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.checks.rerun import Rerun, process_small
from vlmscope.anatomy.observing.abridging import passing_over
from vlmscope.anatomy.observing.observe import observe, point_of
from vlmscope.anatomy.structure.blocks import added_kinds
from vlmscope.anatomy.structure.site import Site
from vlmscope.graph.sites import MODULE

_REASON = (
    "the model makes no use of that module's first output, as a trial has shown. Edit the module's input, or a site "
    "after it. For a mixture of experts, edit the site that ends in .router"
)


def with_idle_sites_marked(anatomy: Anatomy, specs: Iterable[Any], data: Any = None) -> Anatomy:
    """Mark each `module:` or plug-in site among `specs` as unused if nothing depends on it."""
    names = [spec for spec in specs if isinstance(spec, str) and _is_new(spec)]
    sites = [anatomy.sites[name] for name in anatomy.expand(names) if _is_new(name)]
    sites = [site for site in sites if not site.unused]
    effects = anatomy.observations.effects
    untried = [site for site in sites if site.name not in effects]
    can_run = not anatomy.hosting and (anatomy.processor or data is not None)
    if untried and can_run:
        rerun = Rerun(anatomy, process_small(anatomy), data, generates=False)
        effects.update({site.name: _has_effect(anatomy, site, rerun) for site in untried})
    idle = {site.name: replace(site, unused=_REASON) for site in sites if not effects.get(site.name, True)}
    return anatomy.with_options(sites=anatomy.sites | idle) if idle else anatomy


def _is_new(spec: str) -> bool:
    """Say whether a site is a `module:` site or a plug-in's, for which no family vouches."""
    return spec.startswith(MODULE) or spec.rpartition(".")[2] in added_kinds()


def _has_effect(anatomy: Anatomy, site: Site, rerun: Rerun) -> bool:
    """Say whether disturbing a site moves its block's output, or for a site outside the blocks, the model's."""
    end = anatomy.sites[site.block] if site.block else [one for one in anatomy.sites.values() if one.path][-1]
    until = point_of(end)

    def output(change: Any, passed_over: list[Site]) -> Tensor:
        with passing_over(anatomy.model, passed_over, rerun.brief.tuple_lengths if rerun.brief else {}):
            return observe(anatomy.model, rerun.some_inputs, [until], change, until)[until][0]

    def moves(passed_over: list[Site]) -> bool:
        change = _disturbed if site.kind == "output" else _disturb_in_place
        return not torch.equal(output(None, passed_over), output({point_of(site): change}, passed_over))

    # The vision blocks are most of a pass, and only where nothing has moved without them need they run.
    others = [block for block in anatomy.blocks if block.space == "vision" and block.name != site.block]
    return (rerun.brief is not None and moves(others)) or moves([])


def _disturbed(hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    noise = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)).to(hidden)
    return hidden + 4 * noise * (hidden.abs().mean() + 1e-3)


def _disturb_in_place(hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    return hidden.copy_(_disturbed(hidden))
