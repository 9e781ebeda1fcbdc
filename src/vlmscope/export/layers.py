"""Find the weights that write a site or read it. One pass of the unedited model confirms what their names suggest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.anatomy import Feed, Site
from vlmscope.anatomy.family import join_path
from vlmscope.anatomy.loading.adapters import twin_of
from vlmscope.anatomy.observing.observe import Point, observe, point_of
from vlmscope.anatomy.observing.precision import rounding_of
from vlmscope.anatomy.observing.user_code import watching_calls

_FURTHER_EMBEDDINGS = ("image_newline", "embed_positions.weight")
"""What the LLM's input has beside its words and the projector's output, by the names of the weights."""
_LAYER_SCALES = {"attn": ("lambda_1", "layer_scale1.lambda1"), "mlp": ("lambda_2", "layer_scale2.lambda1")}


@dataclass(frozen=True)
class Layer:
    """A weight and its bias, by their paths."""

    weight: str
    bias: str | None = None
    axis: int = 0
    """The weight's axis that runs over the layer's output."""
    rows: int | None = None
    """How many of a table's first rows are meant, if not all."""
    is_norm: bool = False
    """Whether the weight is a norm's gain, which can only scale each feature."""

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]


@dataclass(frozen=True)
class Sublayer:
    """A block's attention or MLP, as the residual stream gets it: `gain` times the output of `site`."""

    site: Site
    gain: Float[Tensor, " d"]
    is_exact: bool
    """False if a further factor, the same for all features, was only measured."""


class Layers:
    """The layers around some `sites` of a feed's model, as a pass over its first sample shows them."""

    def __init__(self, feed: Feed, sites: Iterable[Site]) -> None:
        self._anatomy = feed.anatomy
        self._model = feed.anatomy.model
        self._inputs = feed.encode([0]).inputs
        self._takes_projector = "llm" in feed.layouts(0) and "visual" in feed.layouts(0)["llm"].table()["kind"].values
        points = [point for site in sites for point in self._points_for(site)]
        self._seen = self._watched(points)

    def reader(self, site: Site) -> Layer | None:
        """Return the layer whose input is the site, and which alone reads it."""
        if site.name != "llm.norm":
            return self._linear(site.path)
        head = self._model.get_output_embeddings() if self._anatomy.has_lens else None
        return next((self._linear(path) for path, module in self._model.named_modules() if module is head), None)

    def writers(self, site: Site) -> list[Layer]:
        """Return the layers whose outputs add up to the site, each with a factor for its token. There may be none."""
        if site.name == "llm.embed":
            return self._embeddings(site)
        module = self._model.get_submodule(site.path)
        if hasattr(module, "experts"):
            return self._experts(site)
        if hasattr(module, "mm_input_projection_weight"):
            return [Layer(f"{site.path}.mm_input_projection_weight", axis=1)]
        if isinstance(module, torch.nn.Embedding):
            # Ovis2 looks a picture up in a table, whose last rows are the marks around pictures.
            marks = self._model.config.vision_config.num_visual_indicator_tokens
            return [Layer(f"{site.path}.weight", axis=1, rows=module.num_embeddings - marks)]

        outputs = self._seen[site.path, "output"]
        for path in self._inside(site):
            if _are_same(self._seen.get((path, "output"), []), outputs):
                layer = self._linear(path) or self._gain(path)
                return [layer] if layer else []
        return []

    def routed_experts(self, site: Site) -> Layer:
        """Return the last layers of a router's experts, which are one weight with an entry for each."""
        path = f"{site.path.rpartition('.')[0]}.experts.down_proj"
        # Llama 4 keeps its experts' matrices transposed.
        return Layer(path, axis=2 if site.routing == "gated input" else 1)

    def sublayer(self, block: Site, part: str) -> Sublayer | None:
        """Return the block's "attn" or "mlp", if the stream after it is just the stream before it plus its output."""
        sites = self._anatomy.sites
        written = sites.get(f"{block.name}.{part}_out") or sites.get(f"{block.name}.{part}")
        middle = sites.get(f"{block.name}.mid")
        if written is None or middle is None:
            return None
        scales = self._layer_scales(block, part)
        if scales:
            written = sites[f"{block.name}.{part}"]
        gain = scales[0] if scales else torch.ones(block.width)

        ends = [(block.path, "input"), point_of(middle)] if part == "attn" else [point_of(middle), point_of(block)]
        before, after = map(self._last_token, ends)
        output = gain * self._last_token(point_of(written))
        factor = (after - before) @ output / output.square().sum().clamp(min=1e-30)
        for is_exact, added in [(True, output), (False, factor * output)]:
            if (after - before - added).norm() <= 4 * rounding_of(self._model) * (after.norm() + before.norm()):
                return Sublayer(written, gain, is_exact)
        return None

    def follows_directly(self, earlier: Site, block: Site) -> bool:
        """Say whether the model hands one block's output to the next as it is."""
        return _are_same(self._seen[point_of(earlier)], self._seen.get((block.path, "input"), []))

    def _points_for(self, site: Site) -> list[Point]:
        is_block = site.is_block
        inside = self._inside(site) if site.kind == "output" and not is_block else []
        return [point_of(site), *([(site.path, "input")] if is_block else []), *((path, "output") for path in inside)]

    def _inside(self, site: Site) -> list[str]:
        """Return the modules that have a weight of their own and might be the last to write the site."""
        modules = self._model.get_submodule(site.path).named_modules()
        return [
            join_path(site.path, name)
            for name, module in modules
            if module._parameters and site.width in (getattr(module, "out_features", None), *_vector_sizes(module))
        ]

    def _watched(self, points: list[Point]) -> Mapping[Point, list[Any]]:
        users_code = []

        def note(frame: FrameType, is_users: bool) -> None:
            if is_users:
                users_code.append(frame.f_code.co_qualname)

        with watching_calls(note):
            seen = observe(self._model, self._inputs, points)
        if users_code:
            raise ValueError(
                f"The model runs {users_code[0]}, a hook or a patch of yours, which no checkpoint can hold. Take it "
                "off, and if it changes activations, make it an edit."
            )
        return seen

    def _last_token(self, point: Point) -> Float[Tensor, " d"]:
        hidden = self._seen[point][-1]
        return hidden.reshape(-1, hidden.shape[-1])[-1].float()

    def _linear(self, path: str) -> Layer | None:
        module = self._model.get_submodule(path)
        # Gemma 4 wraps each projection in a module that may clip it.
        if getattr(module, "use_clipped_linears", None) is False:
            return self._linear(f"{path}.linear")
        is_clipped = getattr(self._model.get_submodule(path.rpartition(".")[0]), "use_clipped_linears", False)
        if is_clipped or not isinstance(module, torch.nn.Linear):
            return None
        return Layer(f"{path}.weight", None if module.bias is None else f"{path}.bias")

    def _gain(self, path: str) -> Layer | None:
        module = self._model.get_submodule(path)
        if "Norm" not in type(module).__name__:
            return None
        return Layer(f"{path}.weight", None if getattr(module, "bias", None) is None else f"{path}.bias", is_norm=True)

    def _layer_scales(self, block: Site, part: str) -> list[Float[Tensor, " d"]]:
        weights = dict(self._model.get_submodule(block.path).named_parameters())
        return [weights[name].detach().float().cpu() for name in _LAYER_SCALES[part] if name in weights]

    def _experts(self, site: Site) -> list[Layer]:
        router = self._anatomy.sites.get(f"{site.block}.experts")
        if router is None:
            return []
        children = self._model.get_submodule(site.path).named_children()
        shared = [name for name, child in children if name != "experts" and hasattr(child, "down_proj")]
        return [self.routed_experts(router), *(Layer(f"{site.path}.{name}.down_proj.weight") for name in shared)]

    def _embeddings(self, site: Site) -> list[Layer]:
        if self._anatomy.family.rereads_embeddings:
            return []
        words = self._model.get_input_embeddings()
        layers = [Layer(f"{path}.weight", axis=1) for path, module in self._model.named_modules() if module is words]
        names = (name for name, _ in self._model.named_parameters())
        layers += [Layer(name, axis=-1) for name in names if name.endswith(_FURTHER_EMBEDDINGS)]
        if self._takes_projector:
            projector = self._anatomy.sites.get("projector")
            layers += [replace(layer, rows=None) for layer in self.writers(projector)] if projector else []

        # If these are all that the LLM is given, it is given nothing without them.
        paths = [path for layer in layers for path in (layer.weight, layer.bias) if path]
        if self._anatomy.quantisation or any(layer.is_norm for layer in layers):
            return layers if self._anatomy.family.has_usual_wiring else []
        zeros = {path: torch.zeros_like(self._model.get_parameter(path)) for path in paths}
        point = point_of(site)
        (rest,) = observe(with_weights(self._model, zeros), self._inputs, [point], until=point)[point]
        return [] if rest.any() else layers


def with_weights(model: Any, weights: Mapping[str, Tensor], prefix: str = "") -> Any:
    """Return a twin that has some other weights, by their paths after a `prefix`, and shares all the rest."""
    twin = twin_of(model)
    for path, weight in weights.items():
        owner, _, name = join_path(prefix, path).rpartition(".")
        setattr(twin.get_submodule(owner), name, torch.nn.Parameter(weight, requires_grad=False))
    return twin


def _vector_sizes(module: torch.nn.Module) -> list[int]:
    return [len(weight) for weight in module._parameters.values() if weight is not None and weight.ndim == 1]


def _are_same(first: list[Tensor], second: list[Tensor]) -> bool:
    """Say whether two points had the same numbers on every call, in whatever shape."""
    if len(first) != len(second):
        return False
    return all(torch.equal(one.flatten(), other.flatten()) for one, other in zip(first, second, strict=True))
