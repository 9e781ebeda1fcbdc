"""Make a family for a model that has none, of what real forward passes show. Nothing is kept on a guess.

Two passes with different pixels show which sites run, in what order, and which tokens stand for pixels. The result is a
`Family` like any that is declared, so the rest of vlmscope goes by its fields and not by where it came from.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedConfig, PreTrainedModel

from vlmscope.anatomy import tolerances
from vlmscope.anatomy.discovery.block_parts import refuted_parts
from vlmscope.anatomy.discovery.measured_geometry import MeasuredGeometry
from vlmscope.anatomy.discovery.pairs import Pair, are_equal, entries, refutation
from vlmscope.anatomy.discovery.towers import guess_towers
from vlmscope.anatomy.family import POOLED, Family, Processed
from vlmscope.anatomy.inputs.tables import has_images
from vlmscope.anatomy.observing.abridging import tuple_length
from vlmscope.anatomy.observing.observe import Point, observe, point_of
from vlmscope.anatomy.structure.site import Site
from vlmscope.anatomy.structure.sites import Structure, find_sites
from vlmscope.anatomy.structure.unembedding import gives_logits

_MARKER_NAMES = [("vision_start", "vision_end"), ("image_start", "image_end"), ("boi", "eoi")]


def discover(model: PreTrainedModel, paths: Mapping[str, str], geometries: dict[Any, Any]) -> Structure:
    """Guess a model's structure from its modules. The first batch that it is `refined` with confirms or refutes that.

    `geometries` is where the family keeps what it measures.
    """
    vision, llm = guess_towers(model, paths)
    family = Family(
        geometry=lambda _: [],
        vision=vision,
        projector=paths.get("projector"),
        llm=llm,
        markers=_markers(model.config),
        # A processor for learned queries puts their placeholders in by itself.
        placeholder="" if hasattr(model.config, "num_query_tokens") else None,
        placeholder_ids=(),
        plain_blocks=False,
        has_lens=False,
        has_usual_wiring=False,
        is_measured=True,
        needs_trial=True,
    )
    guess = Structure(family, find_sites(model, family))
    return replace(guess, refined=partial(_confirmed, model, guess, geometries))


def _confirmed(model: PreTrainedModel, guess: Structure, geometries: dict[Any, Any], batch: Processed) -> Structure:
    if not has_images(batch.inputs):
        raise ValueError("A model with no family is confirmed on its first input, which must have an image.")
    confirmation = _Confirmation(model, guess, batch)
    confirmation.run()
    geometry = MeasuredGeometry(model, confirmation.family, confirmation.sites, confirmation.tuple_lengths, geometries)
    return _after_batch(geometry, batch)


def _after_batch(geometry: MeasuredGeometry, batch: Processed) -> Structure:
    """Return the structure that has that geometry. The first batch with a clip also shows a clip's placeholders."""
    if batch.times:
        family = replace(geometry.family, placeholder_ids=_with_video_placeholders(geometry, batch))
        return Structure(replace(family, geometry=replace(geometry, family=family)), geometry.sites)
    return Structure(replace(geometry.family, geometry=geometry), geometry.sites, partial(_after_batch, geometry))


def _with_video_placeholders(geometry: MeasuredGeometry, batch: Processed) -> tuple[int, ...]:
    """Return the placeholders of pictures and clips, once a clip is known to take a picture's way through the model."""
    inputs = [batch.with_noise(0), batch.with_noise(1)]
    sites = entries(geometry.sites)
    points = [point_of(site) for site in sites]
    pair = Pair.of(geometry.model, inputs, points, until=points[-1])
    for site in sites:
        if not (pair.runs_once(site) and pair.moved(site).any()):
            raise ValueError(
                f"This {geometry.model.config.model_type!r} model does not take a video through {site.name} once, as "
                "it does a picture, so its tokens cannot be followed. Give the frames as pictures."
            )
    is_visual = pair.moved(geometry.sites["llm.embed"])
    of_video = inputs[0]["input_ids"][0].numpy()[is_visual].tolist()
    return tuple(sorted({*(geometry.family.placeholder_ids or ()), *of_video}))


class _Confirmation:
    """The tests of one guess. Each step of `run` corrects `family` and `sites`, or refutes the guess."""

    def __init__(self, model: PreTrainedModel, guess: Structure, batch: Processed) -> None:
        self.family = guess.family
        self.sites = dict(guess.sites)
        self.tuple_lengths: dict[str, int] = {}
        self._model = model
        self._inputs = batch.with_noise(0)
        self._other_inputs = batch.with_noise(1)
        self._pair = self._watch_everything()

    def run(self) -> None:
        self._confirm_vision()
        if self.family.llm:
            self._confirm_llm()
            self._confirm_logits()
            self._find_projector()
        self._keep_confirmed_sites()
        if self.family.llm:
            self._mark_unused()
            self._measure_stream()
        self._find_hidden_route()
        self._propose_shortcuts()

    def _watch_everything(self) -> Pair:
        blocks = [site for site in self.sites.values() if site.is_block]
        points = [point_of(site) for site in self.sites.values()]
        points += [(path, "output") for path in self._modules_outside_blocks()]
        points += [(block.path, "input") for block in blocks]

        def note_form(path: str, module: torch.nn.Module, args: tuple[Any, ...], output: object) -> None:
            self.tuple_lengths[path] = tuple_length(output)

        with ExitStack() as stack:
            for block in blocks:
                if block.space == "vision":
                    module = self._model.get_submodule(block.path)
                    stack.enter_context(module.register_forward_hook(partial(note_form, block.path)))
            return Pair.of(self._model, [self._inputs, self._other_inputs], points)

    def _modules_outside_blocks(self) -> list[str]:
        """Return the paths of what might be the projector, or hold the logits."""
        if self.family.llm is None:
            return []
        stacks = tuple(tower.blocks[0] for tower in (self.family.vision, self.family.llm) if tower)
        return [path for path, _ in self._model.named_modules() if not path.startswith(stacks)]

    def _confirm_vision(self) -> None:
        embed = self.sites["vision.embed"]
        self._require(self._pair.runs_once(embed), "the vision blocks do not run exactly once")
        self._require(self._pair.moved(embed).any(), "the vision blocks do not see the pixels")
        block = self._model.get_submodule(embed.path)
        widths = {weight.shape[-1] for weight in block.parameters() if weight.ndim <= 2}
        self._require(self._width(embed) in widths, "the vision blocks' last axis is not features")

    def _confirm_llm(self) -> None:
        embed = self.sites["llm.embed"]
        ids = self._inputs["input_ids"]
        self._require(self._pair.runs_once(embed), "the LLM's blocks do not run exactly once")
        self._require(self._turn(self.sites["vision.embed"]) < self._turn(embed), "the LLM runs first")
        self._require(
            self._pair.activation(embed).shape[:-1] == ids.shape, "the LLM's tokens are not those of input_ids"
        )

        is_visual = self._pair.moved(embed)
        placeholders = np.unique(ids[0].numpy()[is_visual]).tolist()
        self._require(len(placeholders) < max(2, is_visual.sum() / 4), "the image has no placeholder tokens")
        self.family = replace(self.family, placeholder_ids=tuple(placeholders))

    def _confirm_logits(self) -> None:
        logits = self.sites.get("logits")
        if logits is None:
            return
        self._require(self._pair.runs_once(logits) and self._pair.moved(logits).any(), "its logits ignore the image")
        # A model's own generate may call an inner language model and never the outer forward.
        seen = self._pair.first
        around_llm = [path for path, _ in seen if self.sites["llm.embed"].path.startswith(f"{path}.")]
        with_logits = [path for path in around_llm if are_equal(seen[path, "output"][0], seen["", "output"][0])]
        self.sites["logits"] = replace(logits, path=max(with_logits, key=len, default=""))

    def _find_projector(self) -> None:
        """Confirm the projector that the user has named, or take the last module whose output the LLM gets."""
        embed = self.sites["llm.embed"]
        between = list(self._pair.first)[self._turn(self.sites["vision.embed"]) : self._turn(embed)]
        if self.family.projector is not None:
            site = self.sites["projector"]
            is_projector = point_of(site) in between and self._pair.moved(site).any()
            self._require(is_projector, f"{self.family.projector} is no projector")
            return

        # Some models add the features to an embedding, which the difference between the two passes leaves out.
        arrived = self._pair.difference(point_of(embed))
        assert arrived is not None
        visual_tokens = arrived[0, self._pair.moved(embed)]
        for path, side in reversed(between):
            if side == "output" and _feeds(self._pair.difference((path, side)), visual_tokens):
                self.sites["projector"] = Site("projector", "projector", path, "output")
                return

    def _keep_confirmed_sites(self) -> None:
        """Drop the sites that are not what their modules' names suggest, and sort the rest as they ran."""
        behaving = [replace(site, width=self._width(site)) for site in self.sites.values() if self._behaves(site)]
        in_order = {site.name: site for site in sorted(behaving, key=self._turn)}
        sites = {name: site for name, site in in_order.items() if site.block is None or site.block in in_order}
        refuted = refuted_parts(self._model, sites, self._inputs, self._pair.first)
        self.sites = {name: site for name, site in sites.items() if name not in refuted}

    def _behaves(self, site: Site) -> bool:
        """Say whether a site runs once, on as many tokens as its tower's first."""
        if site.space == "projector":
            return True
        if not self._pair.runs_once(site):
            return False
        embed = self.sites[f"{site.space}.embed"]
        return self._pair.activation(site).shape[:-1].numel() == self._pair.activation(embed).shape[:-1].numel()

    def _mark_unused(self) -> None:
        """Disturb the vision tower from its end backwards, until the output moves."""
        plain = self._output(self._inputs)
        vision = [site for site in self.sites.values() if site.space == "vision"]
        stream = [site for site in vision if site.name.count(".") == 1 and site.kind == "output"]
        for site in reversed(stream):
            disturbed = self._output(self._inputs, {point_of(site): _with_features_reversed})
            if not torch.equal(plain, disturbed):
                reason = f"this model takes its image features from {site.name}. Edit that site or an earlier one"
                for later in vision[vision.index(site) + 1 :]:
                    self.sites[later.name] = replace(later, unused=reason)
                return
        raise refutation(self._model, self.family, "the vision blocks have no effect on the output")

    def _measure_stream(self) -> None:
        """Find where the model adds the image between the LLM's blocks, what makes its logits, and if it is causal."""
        assert self.family.llm is not None
        blocks = [site for site in self.sites.values() if site.is_block and site.space == "llm"]
        joined_blocks = 0
        for number, (block, following) in enumerate(pairwise(blocks), start=1):
            if not are_equal(self._pair.activation(block), self._pair.first[following.path, "input"][0]):
                joined_blocks = number

        has_lens = False
        if "logits" in self.sites:
            hidden = self._pair.activation(blocks[-1])
            has_lens = gives_logits(self._model, self.sites, hidden, self._pair.activation(self.sites["logits"]))
        llm = replace(self.family.llm, joined_blocks=joined_blocks)
        self.family = replace(self.family, llm=llm, has_lens=has_lens, causal=self._is_causal(blocks[-1]))

    def _is_causal(self, last_block: Site) -> bool:
        """Say whether a change to the image's last token leaves all earlier tokens as they were."""
        columns = np.flatnonzero(np.isin(self._inputs["input_ids"][0], self.family.placeholder_ids or ()))
        if not len(columns):
            return False
        column = int(columns[-1])
        end = point_of(last_block)
        change = {point_of(self.sites["llm.embed"]): lambda hidden: hidden[:, column].neg_()}
        changed = observe(self._model, self._inputs, [end], change, until=end)[end][0][:, :column]
        plain = self._pair.activation(last_block)[:, :column].float()
        error = (changed.float() - plain).norm(dim=-1) / plain.norm(dim=-1)
        return bool(error.max() < tolerances.CAUSAL)

    def _find_hidden_route(self) -> None:
        """See whether the output still depends on the pixels when the projector gives nothing."""
        if "projector" not in self.sites:
            return
        cut = {point_of(self.sites["projector"]): torch.zeros_like}
        is_cut_off = torch.equal(self._output(self._inputs, cut), self._output(self._other_inputs, cut))
        self.family = replace(self.family, has_hidden_route=not is_cut_off)

    def _propose_shortcuts(self) -> None:
        """Allow every shortcut that could hold. A trial decides on each before it is taken."""
        family = self.family
        if "mm_encoder_outputs" in inspect.signature(type(self._model).forward).parameters:
            family = replace(family, features=(*POOLED, "deepstack_features") if family.has_hidden_route else POOLED)
        if family.llm:
            family = replace(family, llm=replace(family.llm, stackable=True))
        elif family.vision:
            family = replace(family, vision=replace(family.vision, stackable=True))
        self.family = family

    def _turn(self, site: Site) -> int:
        """Return the site's place in the order in which the pass reached the points."""
        return list(self._pair.first).index(point_of(site))

    def _width(self, site: Site) -> int:
        if site.in_kernel or site.kind in ("pattern", "result"):
            return site.width  # No hook sees these.
        return self._pair.activation(site).shape[-1] // (site.heads or 1)

    def _output(
        self, inputs: Mapping[str, Any], change: Mapping[Point, Callable[[Tensor], Tensor]] | None = None
    ) -> Float[Tensor, "... d"]:
        last = point_of(list(self.sites.values())[-1])
        return observe(self._model, inputs, [last], change)[last][0]

    def _require(self, holds: object, fault: str) -> None:
        if not holds:
            raise refutation(self._model, self.family, fault)


def _markers(config: PreTrainedConfig) -> tuple[str | None, str | None]:
    """Return the configuration's attributes for the tokens that open and close an image, if it has such."""
    for start, end in _MARKER_NAMES:
        names = (f"{start}_token_id", f"{end}_token_id")
        if all(getattr(config, name, None) for name in names):
            return names
    return None, None


def _feeds(output: Float[Tensor, "... d"] | None, arrived: Float[Tensor, "token d"]) -> bool:
    """Say whether each of the LLM's visual tokens is, up to scale, a row of a module's output."""
    if output is None or not len(arrived) or output.ndim < 2 or output.shape[-1] != arrived.shape[-1]:
        return False
    cosines = normalize(arrived.float(), dim=-1) @ normalize(output.flatten(0, -2).float(), dim=-1).T
    return bool((cosines.amax(-1) > tolerances.SAME_DIRECTION).all())


def _with_features_reversed(hidden: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    return hidden.flip(-1)
