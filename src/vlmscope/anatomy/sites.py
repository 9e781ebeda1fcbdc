"""Find every site's module, in the order in which the model reaches them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal

from vlmscope.anatomy.family import Family, Tower, join_path

_ATTENTION = ("self_attn", "attention", "attn", "cross_attn")
_ATTENTION_OUTPUT = ("o_proj", "out_proj", "proj", "projection_layer", "projection", "dense")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2")
# A bridge's attention calls the model's own, or computes the pattern itself and passes it through a hook.
_BRIDGED_PATTERN = dict.fromkeys(["AttentionBridge", "GeneralizedComponent"], "._original_component")
_BRIDGED_PATTERN["PositionEmbeddingsAttentionBridge"] = ".hook_pattern"


@dataclass(frozen=True)
class Site:
    name: str
    space: str
    """Whose token table it has: vision, cls, projector or llm."""
    path: str
    kind: Literal["input", "output", "heads", "pattern", "logits"]
    """What is taken from the module."""
    width: int = 0
    """0 if it is not known ahead of a run."""
    heads: int | None = None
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

    @property
    def axes(self) -> list[str]:
        return ["head", "token", "feature"] if self.heads else ["token", "feature"]


def find_sites(model: Any, family: Family) -> dict[str, Site]:
    vision = _with_tail(list(_tower_sites(model, "vision", family.vision)))
    if family.llm is None:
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


def unwrapped(module: Any) -> Any:
    """A TransformerLens bridge puts the model's modules inside its own, which take their places and names."""
    return getattr(module, "_modules", {}).get("_original_component", module)


def eager_attention(module: Any) -> Any:
    """The model's own function that returns attention probabilities, if the module goes through such a function."""
    code = inspect.unwrap(type(module).forward).__code__
    if "attention_interface" in code.co_varnames + code.co_cellvars:
        return getattr(inspect.getmodule(type(module)), "eager_attention_forward", None)
    return None


def _tower_sites(model: Any, space: str, tower: Tower) -> Iterator[Site]:
    stacks = [join_path(tower.path, stack) for stack in tower.blocks]
    paths = [f"{stack}.{name}" for stack in stacks for name, _ in model.get_submodule(stack).named_children()]
    blocks = [list(_block_sites(model, f"{space}.{n}", space, path)) for n, path in enumerate(paths)]
    unused = None
    if tower.used is not None:
        unused = f"this model takes its image features from vision.{tower.used - 1}. Edit that site or an earlier one"

    yield Site(f"{space}.embed", space, paths[0], "input", blocks[0][-1].width)
    for number, sites in enumerate(blocks):
        is_used = tower.used is None or number < tower.used
        for site in sites:
            yield replace(site, unused=None if is_used else unused, windowed=number not in tower.global_blocks)
    if tower.norm and attrgetter(join_path(tower.path, tower.norm))(model) is not None:
        path, width = join_path(tower.path, tower.norm), blocks[-1][-1].width
        yield Site(f"{space}.norm", "cls" if tower.norm_takes_cls else space, path, "output", width, unused=unused)


def _block_sites(model: Any, name: str, space: str, path: str) -> Iterator[Site]:
    block = model.get_submodule(path)
    attention_name, mlp_name = _child(block, _ATTENTION), _child(block, _MLP)
    attention = getattr(block, attention_name or "", None)
    output_name = _child(attention, _ATTENTION_OUTPUT)
    output = getattr(attention, output_name or "", None)
    whole = Site(
        name, space, path, "output", getattr(output, "out_features", 0), needs_image=attention_name == "cross_attn"
    )

    def part(suffix: str, module: str, **changes: Any) -> Site:
        return replace(whole, name=f"{name}.{suffix}", path=f"{path}.{module}", **changes)

    if attention_name:
        heads = _head_count(attention)
        # Cross-attention's keys are another table's tokens.
        if heads and eager_attention(unwrapped(attention)) and not whole.needs_image:
            runs = inspect.getattr_static(type(attention), "forward").__qualname__.partition(".")[0]
            suffix = "" if unwrapped(attention) is attention else _BRIDGED_PATTERN.get(runs)
            if suffix is not None and not ((is_output := suffix == ".hook_pattern") and space == "vision"):
                yield part(
                    "pattern", attention_name + suffix, kind="pattern", width=0, heads=heads, is_output=is_output
                )
        if heads and (inner := getattr(output, "in_features", 0)) and inner % heads == 0:
            yield part("heads", f"{attention_name}.{output_name}", kind="heads", width=inner // heads, heads=heads)
        yield part("attn", attention_name)
    if mlp_name:
        yield part("mlp", mlp_name)
    yield whole


def _with_tail(sites: list[Site]) -> list[Site]:
    """Mark what follows the last mixing of tokens, which is within the last block that the model uses."""
    last_block = [site.name for site in sites if site.name.rpartition(".")[2].isdigit() and not site.unused][-1]
    start = next(n for n, site in enumerate(sites) if f"{site.name}.".startswith(f"{last_block}."))
    return [replace(site, final=n >= start and not site.unused) for n, site in enumerate(sites)]


def _head_count(attention: Any) -> int | None:
    owners = (unwrapped(attention), getattr(unwrapped(attention), "config", None))
    counts = (getattr(owner, name, None) for owner in owners for name in ("num_heads", "num_attention_heads"))
    return next((count for count in counts if isinstance(count, int)), None)


def _child(module: Any, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if getattr(unwrapped(module), "_modules", {}).get(name) is not None), None)
