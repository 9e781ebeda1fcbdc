"""Find every site's module, in the order in which the model reaches them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter

from transformers import PreTrainedModel

from vlmscope.anatomy.family import Family, Processed, Tower, join_path
from vlmscope.anatomy.structure.blocks import BASIC_PARTS, block_sites
from vlmscope.anatomy.structure.site import Site


@dataclass(frozen=True, eq=False)
class Structure:
    """A model's family, and its sites in the order in which it reaches them."""

    family: Family
    sites: dict[str, Site]
    refined: Callable[[Processed], Structure] | None = None
    """Gives the structure as it is known after a batch, if a batch can still show something new."""


def is_basic(site: Site) -> bool:
    """Say whether a site is one of those that every model has, as far as they can be found."""
    if site.kind == "pixels":
        return False
    is_part = site.block not in (None, site.name)
    return site.name.rpartition(".")[2] in BASIC_PARTS if is_part else site.space != "pooled" and ":" not in site.name


def find_sites(model: PreTrainedModel, family: Family) -> dict[str, Site]:
    """Return all of a model's sites by name, in the order in which it reaches them."""
    vision = _with_tail(list(_tower_sites(model, "vision", family.vision))) if family.vision else []
    if family.llm is None:
        classes = getattr(getattr(model, "classifier", None), "out_features", 0)
        if classes:
            vision.append(Site("logits", "pooled", "", "logits", classes))
        return {site.name: site for site in vision}

    llm = list(_tower_sites(model, "llm", family.llm))
    if family.projector is not None:
        llm.insert(0, Site("projector", "projector", family.projector, "output", llm[0].width))
    for number, (block, path) in enumerate(family.routes.items()):
        after = [site.name for site in vision].index(f"vision.{block}") + 1
        vision.insert(after, Site(f"deepstack.{number}", "projector", path, "output", llm[0].width))
    if hasattr(model, "generate"):
        width = getattr(model.get_output_embeddings(), "out_features", 0)
        llm.append(Site("logits", "llm", family.head, "logits", width))
    return {site.name: site for site in vision + _with_tail(llm)}


def _tower_sites(model: PreTrainedModel, space: str, tower: Tower) -> Iterator[Site]:
    stacks = [join_path(tower.path, stack) for stack in tower.blocks]
    paths = [f"{stack}.{name}" for stack in stacks for name, _ in model.get_submodule(stack).named_children()]
    blocks = [block_sites(model, f"{space}.{n}", space, path) for n, path in enumerate(paths)]
    unused = None
    if tower.used is not None:
        unused = f"this model takes its image features from vision.{tower.used - 1}. Edit that site or an earlier one"

    yield Site(f"{space}.embed", space, paths[0], "input", blocks[0][-1].width)
    for number, sites in enumerate(blocks):
        is_used = tower.used is None or number < tower.used
        for site in sites:
            yield replace(site, unused=None if is_used else unused, windowed=number not in tower.global_blocks)
    if tower.norm and attrgetter(join_path(tower.path, tower.norm))(model) is not None:
        path = join_path(tower.path, tower.norm)
        width = blocks[-1][-1].width
        yield Site(f"{space}.norm", "cls" if tower.norm_takes_cls else space, path, "output", width, unused=unused)


def _with_tail(sites: list[Site]) -> list[Site]:
    """Mark what follows the last mixing of tokens, which is within the last block that the model uses."""
    last = [site.block for site in sites if site.block and not site.unused][-1]
    start = next(n for n, site in enumerate(sites) if site.block == last and (is_basic(site) or site.has_keys))
    is_final = [n >= start or (site.block == last and site.kind == "q") for n, site in enumerate(sites)]
    return [replace(site, final=final and not site.unused) for site, final in zip(sites, is_final, strict=True)]
