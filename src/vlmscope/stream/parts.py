"""The writers and the readers of one tower's residual stream.

The stream before a reader is the sum of all earlier writers. Most parts need no weights. What an MLP writes is the
stream after it less the stream before it, and the gradient through it is likewise a difference of the stream's own
gradients. Only single heads need their block's projections and norm.

Every tensor has its tokens first, and those of several samples lie end to end.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from vlmscope.anatomy import Anatomy, Site
from vlmscope.anatomy.added_sites.wiring import FUSED, attention_norm, with_wiring
from vlmscope.anatomy.weights import Norm, linear_at, norm_at
from vlmscope.engine.runtime.contributions import gain_of
from vlmscope.graph.components import Component

Run = Callable[[str], Float[Tensor, "token ..."]]
"""From a site's name, to its values in one run at some tokens, in float32."""
Vectors = Float[Tensor, "component token d"]
BETWEEN_BLOCKS = "deepstack"


@dataclass(frozen=True)
class Span:
    """A writer or a reader that is all of the model between two points of the stream."""

    name: str
    before: str | None
    after: str | None
    scale: float = 1.0
    """What the stream itself is multiplied by on the way."""

    @property
    def components(self) -> list[Component]:
        return [(self.name, None)]

    @property
    def sites(self) -> list[str]:
        return [site for site in (self.before, self.after) if site]

    def written(self, run: Run) -> Vectors:
        assert self.after is not None
        return (run(self.after) - self.scale * run(self.before) if self.before else run(self.after))[None]

    def change(self, clean: Run, counterfactual: Run) -> Vectors:
        return self.written(clean) - self.written(counterfactual)

    def gradient(self, gradients: Run) -> Vectors:
        """Return the part of the stream's gradient that comes through the span, and not past it."""
        assert self.before is not None
        passing = self.scale * gradients(self.after) if self.after else 0
        return (gradients(self.before) - passing)[None]


@dataclass(frozen=True)
class HeadWriters:
    """A block's heads. Together with the output projection's bias they are the span `whole`."""

    anatomy: Anatomy
    result: Site
    whole: Span

    @property
    def name(self) -> str:
        return f"{self.result.block}.heads"

    @property
    def components(self) -> list[Component]:
        return [(self.name, head) for head in range(self.result.heads or 0)]

    @property
    def sites(self) -> list[str]:
        return [self.name, *self.whole.sites]

    def written(self, run: Run) -> Vectors:
        heads = run(self.name)
        return self._projected(heads) * self._gain(heads)

    def change(self, clean: Run, counterfactual: Run) -> Vectors:
        if self.result.gain and self.result.gain.kind == "norm":
            return self.written(clean) - self.written(counterfactual)
        # With the same gain in both runs, one projection will do.
        heads = clean(self.name) - counterfactual(self.name)
        return self._projected(heads) * self._gain(heads) if self.result.gain else self._projected(heads)

    def bias(self, run: Run) -> Float[Tensor, "*token d"]:
        heads = run(self.name)
        return self._linear[1].to(heads) * self._gain(heads)

    @cached_property
    def _linear(self) -> tuple[Tensor, Tensor]:
        return linear_at(self.anatomy, self.result.path)

    def _projected(self, heads: Float[Tensor, "token head n"]) -> Vectors:
        matrices = rearrange(self._linear[0].to(heads), "d (head n) -> head n d", head=heads.shape[1])
        return heads.transpose(0, 1) @ matrices

    def _gain(self, heads: Float[Tensor, "token head n"]) -> Float[Tensor, "*token d"]:
        gain = self.result.gain
        if gain is None:
            return heads.new_ones(1)
        device = self.anatomy.model.get_parameter(gain.path).device
        output = torch.nn.functional.linear(heads.flatten(1), *(part.to(heads) for part in self._linear))
        return gain_of(self.anatomy.model, gain, output.to(device)).detach().to(heads)


@dataclass(frozen=True)
class Step:
    """One point of the path along which gradients are averaged."""

    weight: float
    activations: Run
    gradients: Run
    products: Run
    """At a projection, each head's gradient times its activation, `[token, head]`."""


@dataclass(frozen=True)
class HeadReaders:
    """A block's queries, keys and values, each of which reads the stream through the block's norm."""

    anatomy: Anatomy
    block: Site
    projections: list[Site]
    whole: Span

    @cached_property
    def components(self) -> list[Component]:
        sites = (self.anatomy.sites[f"{self.block.name}.{part}"] for part in "qkv")
        return [(site.name, head) for site in sites for head in range(site.heads or 0)]

    @cached_property
    def slots(self) -> list[tuple[Site, int]]:
        """For each component, the projection that computes it, and its head there."""
        return [(site, head) for site in self.projections for head in range(site.heads or 0)]

    def gradient(self, steps: list[Step]) -> Vectors:
        """Return the path's mean gradient with respect to a copy of the stream that only one head would read.

        For a head's output `y = M n + c`, with `n = x / deviation`, that is `(M^T g - n (g . M n) / d) / deviation`.
        Its first term is linear in `g / deviation`, so all steps share one product with the weights.
        """
        assert self.whole.before is not None
        streams = torch.stack([step.activations(self.whole.before) for step in steps])
        weights = streams.new_tensor([step.weight for step in steps])
        deviations = self._norm.deviation(streams)
        normalised = self._norm.centred(streams) / deviations
        factors = weights[:, None, None] / deviations

        by_projection = []
        for site in self.projections:
            matrices, constants = self._maps(site, streams)
            gradients = torch.stack([step.gradients(site.name) for step in steps])
            products = torch.stack([step.products(site.name) for step in steps])
            along_stream = (products - (gradients * constants).sum(-1)) * factors / streams.shape[-1]
            mean = (gradients * factors[..., None]).sum(0)
            through_norm = einsum(along_stream, normalised, "step token head, step token d -> head token d")
            by_projection.append(mean.transpose(0, 1) @ matrices - through_norm)
        return torch.cat(by_projection)

    def moved(self, slot: int, stream: Float[Tensor, "token d"], change: Tensor) -> Float[Tensor, "token n"]:
        """Return how far one head's projection moves if the stream that it alone reads is changed."""
        site, head = self.slots[slot]
        matrices, _ = self._maps(site, stream)
        return (self._norm.normalised(stream + change) - self._norm.normalised(stream)) @ matrices[head].T

    @cached_property
    def _norm(self) -> Norm:
        return norm_at(self.anatomy, str(attention_norm(self.anatomy, self.block)), self.block.width)

    @cached_property
    def _linears(self) -> Mapping[Site, tuple[Tensor, Tensor]]:
        return {site: linear_at(self.anatomy, site.path) for site in self.projections}

    def _maps(self, site: Site, like: Tensor) -> tuple[Float[Tensor, "head n d"], Float[Tensor, "head n"]]:
        """Return M and c, which have the norm's gain and bias in them."""
        weight, bias = (part.to(like) for part in self._linears[site])
        matrix = self._norm.centred(weight * self._norm.gain.to(like))
        constant = weight @ self._norm.bias.to(like) + bias
        return matrix.unflatten(0, (-1, site.width)), constant.unflatten(0, (-1, site.width))


Writer = Span | HeadWriters
Reader = Span | HeadReaders


class Stream:
    """One tower's writers and readers, each in the model's order."""

    def __init__(self, anatomy: Anatomy, tower: str) -> None:
        if anatomy.hosting:
            raise ValueError("The residual stream is split by the blocks' weights, which a remote model lacks.")
        if len(getattr(anatomy.family, tower).blocks) > 1:
            raise ValueError(
                f"This model's {tower} tower has several stacks of blocks with a norm between them, so its residual "
                "stream is no sum of their outputs. Use attribution."
            )
        self.anatomy = anatomy = with_wiring(anatomy)
        self.tower = tower
        self.writers: list[Writer] = []
        self.readers: list[Reader] = []
        self.writers_before: list[int] = []
        """For each reader, how many of the writers it reads."""
        self.writer_scales: list[float] = []
        self.reader_scales: list[float] = []
        """For each part, the product of all that the stream has been multiplied by up to there."""
        self.scale = 1.0
        self.end = f"{tower}.embed"
        """The site of the stream as far as it has been followed."""

        self._write(Span(self.end, None, self.end))
        for block in (block for block in anatomy.blocks if block.space == tower and not block.unused):
            self._follow(block)
        last_reader = "logits" if tower == "llm" else "projector" if anatomy.family.llm else "output"
        self._read(Span(last_reader, self.end, None))

    def _follow(self, block: Site) -> None:
        sites = self.anatomy.sites
        middle = f"{block.name}.mid"
        if middle not in sites:
            raise ValueError(
                f"{block.name} has no site between its attention and its MLP, so its residual stream is no sum of "
                "their outputs. That is so of a bridge, and of blocks that normalise the stream or run the two side by "
                "side. Use attribution."
            )
        family = self.anatomy.family
        if self.end != f"{self.tower}.embed" and (family.routes or not family.has_usual_wiring):
            # Some models take features out between the vision blocks, and put them in between those of the LLM.
            between = Span(BETWEEN_BLOCKS, self.end, f"{block.name}.in")
            (self._write if self.tower == "llm" else self._read)(between)
            self.end = f"{block.name}.in"

        attention = Span(f"{block.name}.attn", self.end, middle)
        names = (f"{block.name}.{name}" for name in ("q_proj", "k_proj", "v_proj", FUSED))
        projections = [sites[name] for name in names if name in sites]
        has_heads = projections and attention_norm(self.anatomy, block)
        self._read(HeadReaders(self.anatomy, block, projections, attention) if has_heads else attention)
        result = sites.get(f"{block.name}.result")
        self._write(HeadWriters(self.anatomy, result, attention) if result else attention)

        # Gemma 4 scales the whole stream at the end of each block.
        scale = float(getattr(self.anatomy.model.get_submodule(block.path), "layer_scalar", 1.0))
        mlp = Span(f"{block.name}.mlp", middle, block.name, scale)
        self._read(mlp)
        self.scale *= scale
        self._write(mlp)
        self.end = block.name

    def _write(self, writer: Writer) -> None:
        self.writers.append(writer)
        self.writer_scales.append(self.scale)

    def _read(self, reader: Reader) -> None:
        self.readers.append(reader)
        self.writers_before.append(len(self.writers))
        self.reader_scales.append(self.scale)

    def reads_of(self, writers: list[Writer]) -> dict[str, list[str]]:
        """Return the sites that some writers need, in lists that one read can take."""
        sites = dict.fromkeys(site for writer in writers for site in writer.sites)
        by_heads: dict[str, list[str]] = {}
        for site in sites:
            by_heads.setdefault("heads" if self.anatomy.sites[site].heads else "stream", []).append(site)
        return by_heads
