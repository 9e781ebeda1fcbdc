"""Find every site's module, in the order in which the model reaches them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from vlmscope.anatomy.family import Family, Tower

_ATTENTION = ("self_attn", "attention")
_ATTENTION_OUTPUT = ("o_proj", "out_proj")


@dataclass(frozen=True)
class Site:
    name: str
    space: str
    """Whose token table it has: vision, projector or llm."""
    path: str
    port: str
    """What is taken from the module: its input, output, heads, pattern or logits."""
    width: int
    heads: int | None = None
    final: bool = False
    """No attention follows it, so a change to one token reaches no other."""

    @property
    def axes(self) -> list[str]:
        return ["head", "token", "feature"] if self.heads else ["token", "feature"]


def module_path(model: Any, *parts: str | None) -> str:
    """The path from the root of a module given from the base model."""
    base = "" if model.base_model is model else model.base_model_prefix
    return ".".join(str(part) for part in (base, *parts) if part)


def find_sites(model: Any, family: Family) -> dict[str, Site]:
    sites = _tower_sites(model, "vision", family.vision, is_last=family.llm is None)
    if family.llm:
        llm = _tower_sites(model, "llm", family.llm, is_last=True)
        sites += [Site("projector", "projector", module_path(model, family.projector), "output", llm[0].width), *llm]
        if (head := model.get_output_embeddings()) is not None:
            sites.append(Site("logits", "llm", "", "logits", head.out_features, final=True))
    return {site.name: site for site in sites}


def _tower_sites(model: Any, name: str, tower: Tower, is_last: bool) -> list[Site]:
    config = model.get_submodule(module_path(model, tower.path)).config
    width, heads = int(config.hidden_size), int(config.num_attention_heads)
    blocks = module_path(model, tower.path, tower.blocks)
    sites = [Site(f"{name}.embed", name, f"{blocks}.0", "input", width)]
    for number, block in model.get_submodule(blocks).named_children():
        site, path = f"{name}.{number}", f"{blocks}.{number}"
        attention = _child(block, _ATTENTION)
        output = f"{attention}.{_child(block.get_submodule(attention), _ATTENTION_OUTPUT)}"
        head_width = block.get_submodule(output).in_features // heads
        sites += [
            Site(f"{site}.pattern", name, f"{path}.{attention}", "pattern", 0, heads),
            Site(f"{site}.heads", name, f"{path}.{output}", "heads", head_width, heads),
            Site(f"{site}.attn", name, f"{path}.{attention}", "output", width),
            Site(f"{site}.mlp", name, f"{path}.mlp", "output", width),
            Site(site, name, path, "output", width),
        ]
    tail = max(i for i, site in enumerate(sites) if site.port == "pattern")
    if tower.norm:
        sites.append(Site(f"{name}.norm", name, module_path(model, tower.path, tower.norm), "output", width))
    return [replace(site, final=is_last and i >= tail) for i, site in enumerate(sites)]


def _child(module: Any, names: tuple[str, ...]) -> str:
    return next(name for name in names if hasattr(module, name))
