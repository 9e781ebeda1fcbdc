"""Decide which layers each edit is merged into, and compute their new weights.

An edit of a layer's input makes `W` into `W A` and `b` into `b + W c`. One of its output gives `A W` and `A b + c`.
The residual stream is no layer's output. An edit of it can be merged into the layer that has just written to it only
if it would leave the earlier stream as it is, or move it by a constant. That is so of adding a vector, and of removing
a direction that has been removed from everything before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from vlmscope.anatomy import Anatomy, Feed, Site
from vlmscope.anatomy.weights import linear_at, norm_at
from vlmscope.export.affine import Affine, Rows, affine_edits, refusal
from vlmscope.export.layers import Layer, Layers, Sublayer

Weights = tuple[Tensor, Tensor]
"""A layer's weight as it is stored and its bias, in float32 on the host. A layer with no bias has zeros."""
Fold = Callable[[Tensor, Tensor], Weights]
_NUMBERS_AT_ONCE = 2**24
_INSTEAD = {
    **dict.fromkeys(["q", "k", "v", "scores", "pattern", "q_proj", "k_proj", "v_proj", "qkv_proj"], "heads"),
    "in": "attn",
    "mlp_in": "neurons",
    "router": "experts",
}
"""For a kind of site in a block that no weights can stand for, the nearest that some can."""


class Folding:
    """How a feed's model would have its edits in its weights. Making one refuses an edit that cannot be so held."""

    def __init__(self, feed: Feed) -> None:
        self._anatomy: Anatomy = feed.anatomy
        self._edits = affine_edits(feed)
        self._folds: dict[str, list[tuple[Layer, Fold]]] = {}
        for edit in self._edits.values():
            self._require_foldable_site(edit.site)
        self._layers = Layers(feed, self._sites_to_watch())

        for edit in self._edits.values():
            if not _is_stream(edit.site):
                self._fold(edit)
        # In each layer these come last, as they do in the model.
        for tower in dict.fromkeys(edit.site.space for edit in self._edits.values() if _is_stream(edit.site)):
            self._fold_stream(tower)

    @property
    def layers(self) -> list[Layer]:
        return [folds[0][0] for folds in self._folds.values()]

    def weights(self) -> Iterator[tuple[Layer, Weights, Weights]]:
        """Yield each layer with its old and its new weights. Only one layer's are held at a time."""
        for layer, folds in zip(self.layers, self._folds.values(), strict=True):
            old = new = self._weights_of(layer)
            for _, fold in folds:
                new = fold(*new)
            yield layer, old, new

    def _weights_of(self, layer: Layer) -> Weights:
        model = self._anatomy.model
        if isinstance(model.get_submodule(layer.module), torch.nn.Linear):
            weight, bias = linear_at(self._anatomy, layer.module)
        else:
            weight = model.get_parameter(layer.weight).detach()
            bias = (
                model.get_parameter(layer.bias).detach() if layer.bias else weight.new_zeros(weight.shape[layer.axis])
            )
        return weight.cpu().float(), bias.cpu().float()

    def _require_foldable_site(self, site: Site) -> None:
        is_output = site.kind == "output" and site.width and ":" not in site.name
        part = site.name.rpartition(".")[2]
        is_input = site.kind in ("heads", "result", "neurons", "experts", "mid") or site.name == "llm.embed"
        if part not in _INSTEAD and (is_output or is_input):
            return
        if part == "router":
            nearest = f"ops.Zero() at {site.block}.experts, which removes an expert and sends its tokens to no other"
        elif f"{site.block}.{_INSTEAD.get(part)}" in self._anatomy.sites:
            nearest = f"one at {site.block}.{_INSTEAD[part]}"
        else:
            nearest = self._anywhere(site)
        raise refusal(site.name, "no linear layer reads or writes just that", nearest)

    def _anywhere(self, site: Site) -> str:
        if site.name == "logits" and "llm.norm" in self._anatomy.sites:
            return "one at llm.norm"
        if site.block:
            return f"one at {site.block}.heads or {site.block}.neurons"
        has_projector = "projector" in self._anatomy.sites and site.name != "projector"
        return "one at the projector" if has_projector else "one at a block's heads, neurons, attn or mlp"

    def _sites_to_watch(self) -> list[Site]:
        sites = self._anatomy.sites
        names = set(self._edits)
        for site in (edit.site for edit in self._edits.values()):
            if site.name == "llm.embed":
                names.add("projector")
            elif _is_stream(site) or site.name.endswith("_out"):
                names |= {f"{site.block}{part}" for part in ("", ".mid", ".attn", ".attn_out", ".mlp", ".mlp_out")}
        if any(_is_stream(edit.site) and edit.site.space == "llm" for edit in self._edits.values()):
            names |= {block.name for block in self._anatomy.blocks if block.space == "llm"}
        return [site for name, site in sites.items() if name in names]

    def _add(self, layer: Layer, fold: Fold) -> None:
        self._folds.setdefault(layer.weight, []).append((layer, fold))

    def _fold(self, edit: Affine) -> None:
        site = edit.site
        if site.kind == "experts":
            self._fold_experts(edit)
        elif site.kind == "result":
            self._fold_results(edit)
        elif site.kind in ("heads", "neurons") or site.name == "llm.norm":
            self._add(self._reader(edit), partial(_at_input, edit))
        elif site.name.endswith("_out") and (scaled := self._scaled_sublayer(site)):
            self._fold_output(edit, scaled.site, edit.constant, scaled.gain)
        else:
            self._fold_output(edit, site, edit.constant, torch.ones(site.width))

    def _scaled_sublayer(self, site: Site) -> Sublayer | None:
        """Return the sublayer whose output, times a learned scale, is the site."""
        block, _, part = site.name.removesuffix("_out").rpartition(".")
        sublayer = self._layers.sublayer(self._anatomy.sites[block], part)
        return sublayer if sublayer and sublayer.site is not site else None

    def _reader(self, edit: Affine) -> Layer:
        layer = self._layers.reader(edit.site)
        if layer is None:
            raise refusal(
                edit.site.name, "what reads it is no plain linear layer", "one at the projector or in the LLM"
            )
        self._require_bias(edit, [layer], edit.constant)
        return layer

    def _fold_results(self, edit: Affine) -> None:
        site = edit.site
        if site.gain:
            raise refusal(site.name, "the block scales its heads' outputs together", f"one at {site.block}.heads")
        # This goes first, since what an edit of the heads adds must pass through the changed weights too.
        layer = self._reader(edit)
        self._folds.setdefault(layer.weight, []).insert(0, (layer, partial(_at_results, edit)))

    def _fold_experts(self, edit: Affine) -> None:
        site = edit.site
        factors = edit.diagonal()
        if factors is None or edit.constant.any():
            raise refusal(site.name, "it gives an expert tokens that its router does not", "ops.Zero() or ops.Scale")
        if site.routing == "gated input" and not ((factors == 0) | (factors == 1)).all():
            raise refusal(site.name, "this model scales an expert's input by its weight", "ops.Zero()")
        self._add(self._layers.routed_experts(site), lambda weight, bias: (factors[:, None, None] * weight, bias))

    def _fold_output(self, edit: Affine, written: Site, constant: Tensor, gain: Float[Tensor, " d"]) -> None:
        """Merge the edit into the layers that write a site, whose value times `gain` is what it acts on."""
        layers = self._layers.writers(written)
        if not layers:
            raise refusal(edit.site.name, f"more than linear layers write {written.name}", self._anywhere(edit.site))
        self._require_bias(edit, layers, constant)
        for layer in layers:
            if not layer.is_norm:
                self._add(layer, partial(_at_output, edit, layer, constant, gain))
                continue
            factors = edit.diagonal()
            if factors is None:
                reason = f"{layer.module} is a norm, whose gain can scale each feature and cannot mix them"
                raise refusal(edit.site.name, reason, self._before_norm(written, layer))
            own_gain = norm_at(self._anatomy, layer.module, written.width).gain.cpu()
            self._add(layer, partial(_at_gain, factors, constant, own_gain))

    def _before_norm(self, written: Site, norm: Layer) -> str:
        if not written.name.endswith("_out"):
            return "ops.Scale there, or " + self._anywhere(written)
        return (
            f"one at {written.name.removesuffix('_out')}, before that norm. Projecting out the direction times the "
            "norm's gain there also keeps the direction out of the stream, and slightly rescales the rest"
        )

    def _require_bias(self, edit: Affine, layers: list[Layer], constant: Tensor) -> None:
        if constant.any() and not (len(layers) == 1 and layers[0].bias):
            nearest = (
                "one that adds nothing, such as ops.Zero() in place of a mean, or ops.ProjectOut(direction) with no "
                "center. A vector can be added only where a layer has a bias"
            )
            raise refusal(edit.site.name, f"it adds a constant, and {layers[0].module} has no bias for it", nearest)

    def _fold_stream(self, tower: str) -> None:
        """Follow a few random vectors through the tower, which stand for all that its stream can hold."""
        blocks = [block for block in self._anatomy.blocks if block.space == tower]
        generator = torch.Generator().manual_seed(0)

        def written_at(*names: str) -> Rows:
            rows = torch.randn(4, blocks[0].width, generator=generator)
            for edit in (self._edits[name] for name in names if name in self._edits):
                rows = edit(rows)
            return rows

        stream = written_at(f"{tower}.embed")
        for number, block in enumerate(blocks):
            if tower == "llm" and number and not self._layers.follows_directly(blocks[number - 1], block):
                stream = stream + written_at(f"deepstack.{number - 1}")
            for part, after in [("attn", f"{block.name}.mid"), ("mlp", block.name)]:
                has_norm = f"{block.name}.{part}_out" in self._anatomy.sites
                output = written_at(f"{block.name}.{part}_out" if has_norm else f"{block.name}.{part}")
                if after in self._edits:
                    self._fold_sum(self._edits[after], block, part, stream)
                    stream = self._edits[after](stream + output)
                else:
                    stream = stream + output

    def _fold_sum(self, edit: Affine, block: Site, part: str, earlier: Rows) -> None:
        """Merge an edit of the stream into the sublayer that has just written to the `earlier` stream."""
        name = edit.site.name
        sublayer = self._layers.sublayer(block, part)
        if sublayer is None:
            raise refusal(name, "the block does more than add to the stream", f"one at {block.name}.{part}")

        moves = edit.linear(earlier) - earlier
        noise = 1e-5 * earlier.norm(dim=1).max()
        if (moves - moves[0]).norm(dim=1).max() > noise:
            raise refusal(name, "it also changes what was written to the stream before", self._everywhere(sublayer))
        constant = edit.constant + moves.mean(0)
        constant = constant * (constant.norm() > noise) if moves.any() else constant
        if constant.any() and not sublayer.is_exact:
            raise refusal(name, "a gate scales what the block adds to the stream", f"one at {block.name}.{part}")
        self._fold_output(edit, sublayer.site, constant, sublayer.gain)

    def _everywhere(self, sublayer: Sublayer) -> str:
        site = sublayer.site
        if site.name.endswith("_out"):
            return f"one at {site.name.removesuffix('_out')}, which changes only what that writes"
        nearest = f"the same at {site.name}, which changes only what that writes"
        if site.space != "llm":
            return nearest
        writers = ["llm.embed", *(["deepstack.*"] if self._anatomy.family.routes else []), "llm.*.attn", "llm.*.mlp"]
        return f"{nearest}. To remove a direction from the whole stream, project it out at {writers}"


def _is_stream(site: Site) -> bool:
    return site.kind == "mid" or site.is_block


def _by_rows(function: Callable[[Rows], Rows], vectors: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    """Apply a map to the last axis a part at a time, since an op makes several copies of what it is given."""
    rows = vectors.reshape(-1, vectors.shape[-1])
    parts = rows.split(max(_NUMBERS_AT_ONCE // rows.shape[1], 1))
    return torch.cat([function(part) for part in parts]).reshape(vectors.shape)


def _at_input(edit: Affine, weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"]) -> Weights:
    return _by_rows(edit.transposed, weight), bias + weight @ edit.constant


def _at_output(edit: Affine, layer: Layer, constant: Tensor, gain: Tensor, weight: Tensor, bias: Tensor) -> Weights:
    def mapped(rows: Rows) -> Rows:
        return edit.linear(gain * rows) / gain

    count = layer.rows or len(weight)
    changed = _by_rows(mapped, weight[:count].movedim(layer.axis, -1)).movedim(-1, layer.axis)
    whole = torch.cat([changed, weight[count:]]) if layer.rows else changed
    return whole, mapped(bias[None])[0] + constant / gain


def _at_results(edit: Affine, weight: Float[Tensor, "d inner"], bias: Float[Tensor, " d"]) -> Weights:
    """Fold an edit of the heads' results, by passing each head's columns through it."""
    heads = edit.site.heads or 1
    by_head = weight.unflatten(1, (heads, -1)).permute(2, 1, 0)
    changed = edit.linear(by_head.flatten(1)).view_as(by_head).permute(2, 1, 0).flatten(1)
    return changed, bias + edit.constant.view(heads, -1).sum(0)


def _at_gain(factors: Tensor, constant: Tensor, gain: Tensor, weight: Tensor, bias: Tensor) -> Weights:
    """A norm's gain is its weight, or in Gemma 1 more than that."""
    offset = (gain - weight).mean().round()
    return factors * (weight + offset) - offset, factors * bias + constant
