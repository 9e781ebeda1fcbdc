"""The sites inside one transformer block, found by the usual names of its modules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from types import CodeType
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedModel

from vlmscope.anatomy.structure.site import Gain, Routing, Site

_ATTENTION = ("self_attn", "attention", "attn", "cross_attn", "linear_attn", "conv")
_ATTENTION_OUTPUT = ("o_proj", "out_proj", "proj", "projection_layer", "projection", "dense")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2")
_MLP_OUTPUT = ("down_proj", "fc2", "linear_fc2", "weights_out", "w2")
_NORM_BEFORE_MLP = (
    *("pre_feedforward_layernorm", "post_attention_layernorm", "layer_norm2", "norm2", "layernorm_after"),
    *("rms_norm2", "ffn_norm", "final_layer_norm"),
)
_AFTER_MLP = ("post_feedforward_layernorm", "post_mlp_layernorm", "layer_scale2")
_GAINS = [
    Gain("scale", "lambda_1"),
    Gain("scale", "layer_scale1.lambda1"),
    Gain("gate", "gate_attn"),
    Gain("gate", "cross_attn_attn_gate"),
]
_ROUTERS: dict[str, Routing] = {
    "Qwen3VLMoeTextTopKRouter": "softmax",
    "Qwen3_5MoeTopKRouter": "softmax",
    "Glm4vMoeTextTopkRouter": "grouped",
    "Llama4Router": "gated input",
    "Gemma4TextRouter": "own",
}
# A bridge's attention calls the model's own, or computes the pattern itself and passes it through a hook.
_BRIDGED_PATTERN = dict.fromkeys(["AttentionBridge", "GeneralizedComponent"], "._original_component")
_BRIDGED_PATTERN["PositionEmbeddingsAttentionBridge"] = ".hook_pattern"
BASIC_PARTS = ("pattern", "heads", "attn", "mlp")
"""Those that nearly every block has."""
_BUILT_IN_PARTS = (
    *("q", "k", "v", "scores", "pattern", "heads", "result", "attn", "attn_out"),
    *("mid", "mlp_in", "neurons", "router", "experts", "mlp", "mlp_out"),
)
MakePart = Callable[..., Site]


@dataclass(frozen=True)
class BlockSite:
    """A kind of site that another package adds, by an entry point in `vlmscope.sites` that is named for it.

    The entry point is a function from a block to a `BlockSite`, or to None if that block has none.

    Args:
        path: Of a module in the block that runs once, on `[..., token, feature]`.
        before: The built-in part that the model reaches next, such as "neurons".
        take: Whether the site is the module's "input" or its "output".
    """

    path: str
    before: str
    take: Literal["input", "output"] = "output"

    def __post_init__(self) -> None:
        if self.before not in _BUILT_IN_PARTS:
            raise ValueError(f"A BlockSite comes before one of {', '.join(_BUILT_IN_PARTS)}, and not {self.before!r}.")
        if self.take not in ("input", "output"):
            raise ValueError(f"A BlockSite takes a module's 'input' or 'output', and not {self.take!r}.")


def unwrapped(module: nn.Module | None) -> Any:
    """Return the model's own module, where a TransformerLens bridge has put one of its own in that place."""
    return getattr(module, "_modules", {}).get("_original_component", module)


def eager_attention(module: nn.Module) -> Any:
    """Return the model's own function for attention probabilities, if the module goes through such a function."""
    code = inspect.unwrap(type(module).forward).__code__
    if "ALL_ATTENTION_FUNCTIONS" in code.co_names:
        return getattr(inspect.getmodule(type(module)), "eager_attention_forward", None)
    return None


def is_packed(attention: nn.Module) -> bool:
    """Say whether an attention module takes several images as one sequence, and splits that for its kernel."""
    code = inspect.unwrap(type(attention).forward).__code__
    return "cu_seqlens" in code.co_varnames + code.co_cellvars and "split" in _names_in(code)


def _names_in(code: CodeType) -> set[str]:
    """Return the names that a function uses. Before Python 3.12, a comprehension is a function of its own."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)


def block_sites(model: PreTrainedModel, name: str, space: str, path: str) -> list[Site]:
    """Return a block's sites in the order in which the model reaches them, which ends in the block's output."""
    block = model.get_submodule(path)
    attention_name = _child(block, _ATTENTION)
    attention = getattr(block, attention_name or "", None)
    output = getattr(attention, _child(attention, _ATTENTION_OUTPUT) or "", None)
    width = getattr(_linear(output), "out_features", 0)
    whole = Site(name, space, path, "output", width, block=name, needs_image=attention_name == "cross_attn")

    def part(suffix: str, module: str, **changes: Any) -> Site:
        return replace(whole, name=f"{name}.{suffix}", path=f"{path}.{module}", **changes)

    sites = [
        *(_attention_sites(block, attention_name, whole, part) if attention_name else ()),
        *_mlp_sites(block, part),
    ]
    for suffix, find in added_kinds().items():
        if suffix in _BUILT_IN_PARTS:
            raise ValueError(f"A package adds the site {suffix!r}, which is built in. Rename its entry point.")
        added = find(block)
        names = [site.name for site in sites]
        if added and f"{name}.{added.before}" in names:
            site = part(suffix, added.path, kind=added.take, width=0)
            sites.insert(names.index(f"{name}.{added.before}"), site)
    return [*sites, whole]


@cache
def added_kinds() -> dict[str, Callable[[Any], BlockSite | None]]:
    """Load the kinds of site that other packages add, by name."""
    return {plugin.name: plugin.load() for plugin in entry_points(group="vlmscope.sites")}


def _kernel_sites(attention: nn.Module, name: str, heads: int, width: int, part: MakePart) -> Iterator[Site]:
    """Yield the sites at the call of the attention kernel. `width` is that of one head."""
    groups = heads // getattr(attention, "num_key_value_groups", 1)
    for kind, count in [("q", heads), ("k", groups), ("v", groups)]:
        yield part(kind, name, kind=kind, width=width, heads=count)
    yield part("scores", name, kind="scores", width=0, heads=heads)
    yield part("pattern", name, kind="pattern", width=0, heads=heads)


def _bridged_pattern(attention: nn.Module, name: str, heads: int, space: str, part: MakePart) -> Iterator[Site]:
    """Yield the pattern of a bridge's attention, if it is known where that can be had."""
    defining_class = inspect.getattr_static(type(attention), "forward").__qualname__.partition(".")[0]
    suffix = _BRIDGED_PATTERN.get(defining_class)
    is_output = suffix == ".hook_pattern"
    if suffix is not None and not (is_output and space == "vision"):
        yield part("pattern", name + suffix, kind="pattern", width=0, heads=heads, is_output=is_output)


def _attention_sites(block: Any, name: str, whole: Site, part: MakePart) -> Iterator[Site]:
    attention = getattr(block, name)
    is_bridged = unwrapped(block) is not block
    heads = _head_count(attention)
    output = _child(attention, _ATTENTION_OUTPUT)
    inner = getattr(_linear(getattr(attention, output or "", None)), "in_features", 0)
    # Cross-attention's keys are another table's tokens.
    if heads and eager_attention(unwrapped(attention)) and not whole.needs_image:
        if unwrapped(attention) is attention:
            yield from _kernel_sites(attention, name, heads, inner // heads, part)
        else:
            yield from _bridged_pattern(attention, name, heads, whole.space, part)

    after = _after_attention(block)
    if heads and inner and inner % heads == 0:
        yield part("heads", f"{name}.{output}", kind="heads", width=inner // heads, heads=heads)
        gain = _gain(block, whole.path)
        if not is_bridged and (gain or not (after or hasattr(block, "residual_multiplier"))):
            yield part("result", f"{name}.{output}", kind="result", heads=heads, gain=gain)
    yield part("attn", name)
    if after:
        yield part("attn_out", after)


def _mlp_sites(block: nn.Module, part: MakePart) -> Iterator[Site]:
    name = _child(block, _MLP)
    if not name:
        return
    norm = _child(block, _NORM_BEFORE_MLP)
    after = _child(block, _AFTER_MLP)
    follows_attention = norm is not None and norm == _after_attention(block)
    is_post_norm = follows_attention or not getattr(unwrapped(block), "do_layer_norm_before", True)
    if norm and not is_post_norm and unwrapped(block) is block:
        yield part("mid", norm, kind="mid")
    # OPT has the MLP's two layers in the block itself.
    yield part("mlp_in", "fc1" if name == "fc2" else name, kind="input")
    last = _child(getattr(block, name), _MLP_OUTPUT)
    path = name if name == "fc2" else last and f"{name}.{last}"
    if path:
        yield part("neurons", path, kind="neurons", width=getattr(_linear(block.get_submodule(path)), "in_features", 0))
    yield from _router_sites(getattr(block, name), f"{name}.", part)
    yield part("mlp", name)
    # Gemma 4 has its experts beside the MLP, and runs them after it.
    yield from _router_sites(block, "", part)
    if after:
        yield part("mlp_out", after)


def _router_sites(owner: Any, prefix: str, part: MakePart) -> Iterator[Site]:
    name = _child(owner, ("gate", "router"))
    router = getattr(owner, name or "", None)
    routing = _ROUTERS.get(type(router).__name__)
    if router is None or routing is None:
        return
    path = f"{prefix}{name}"
    is_own = routing == "own"
    experts = router.proj.out_features if is_own else router.num_experts
    yield part("router", f"{path}.proj" if is_own else path, kind="router", width=experts, routing=routing)
    yield part("experts", path, kind="experts", width=experts, routing=routing)


def _after_attention(block: nn.Module) -> str | None:
    """Return the name of the norm or scale between attention and the residual stream, if there is one."""
    names = ("post_self_attn_layernorm", "layer_scale1")
    # Unless the MLP has a norm after it too, `post_attention_layernorm` is the one before the MLP.
    is_sandwich = _child(block, ("post_feedforward_layernorm",))
    return _child(block, (*names, "post_attention_layernorm") if is_sandwich else names)


def _gain(block: Any, path: str) -> Gain | None:
    """Say how a block scales its attention's output, if it does."""
    name = _after_attention(block)
    after = block.get_submodule(name) if name else None
    kind = type(after).__name__
    if after is not None and kind.endswith("RMSNorm"):
        eps = getattr(after, "eps", None) or after.variance_epsilon
        adds_one = kind in ("GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm")
        return Gain("norm", f"{path}.{name}.weight", eps, offset=adds_one)
    weights = dict(block.named_parameters())
    return next((gain._replace(path=f"{path}.{gain.path}") for gain in _GAINS if gain.path in weights), None)


def _head_count(attention: nn.Module) -> int | None:
    owners = (unwrapped(attention), getattr(unwrapped(attention), "config", None))
    names = ("num_v_heads", "num_heads", "num_attention_heads")
    if hasattr(attention, "conv") and not hasattr(attention, "num_v_heads"):
        return None  # A convolution has no heads, whatever its model's config says.
    counts = (getattr(owner, name, None) for owner in owners for name in names)
    return next((count for count in counts if isinstance(count, int)), None)


def _linear(module: nn.Module | None) -> Any:
    """Return a projection's linear layer. Gemma 4 wraps each in a module that clips it."""
    return getattr(module, "linear", module)


def _child(module: nn.Module | None, names: tuple[str, ...]) -> str | None:
    """Return the first of the names that the module has a child of."""
    return next((name for name in names if getattr(unwrapped(module), "_modules", {}).get(name) is not None), None)
