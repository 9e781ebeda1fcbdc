"""Measure which pixels each token stands for, on a model that has no family.

With the vision blocks passed over, tokens do not mix, and gradients show which token each input value reaches.
`coordinates` says where those values came from. Two more passes, on pictures with a region inverted, confirm the boxes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from vlmscope.anatomy import tolerances
from vlmscope.anatomy.discovery.coordinates import Places, Process, input_places
from vlmscope.anatomy.family import Size
from vlmscope.anatomy.geometry import Run
from vlmscope.anatomy.inputs.prompts import with_pixels_in
from vlmscope.anatomy.observing.abridging import passing_over
from vlmscope.anatomy.observing.observe import frozen, observe, point_of
from vlmscope.anatomy.observing.perturbation import REGIONS, inverted, misplaced
from vlmscope.anatomy.structure.site import Site
from vlmscope.data.images import noise_image

_FACTORS = torch.cat([2.0 ** torch.arange(-4, 4), -(2.0 ** torch.arange(-4, 4))])
"""They stand for the digits of a token's number. A power of two scales a gradient exactly, in any dtype."""


@dataclass(frozen=True)
class Measured:
    """A sample's tokens in one space."""

    run: Run
    image: Int[np.ndarray, " token"]
    """The picture that each comes from, or the first of the frames that it covers."""


def measure(
    model: PreTrainedModel,
    sites: list[Site],
    blocks: list[Site],
    tuple_lengths: dict[str, int],
    process: Process,
    sizes: Sequence[Size],
    span: int,
) -> dict[str, Measured | str]:
    """Return for each of the sites' spaces its tokens, or the reason why they have no place.

    The first site is `vision.embed`, and a later one of the same space only confirms it. `tuple_lengths` has the form
    of the output of each of the vision `blocks`. A token may cover `span` neighbouring pictures, which are frames.
    """
    pictures = [noise_image(size, number) for number, size in enumerate(sizes)]
    with torch.inference_mode(False), frozen(model), passing_over(model, blocks, tuple_lengths):
        places = input_places(process, sizes)
        # Frames that share their tokens count as the first of them.
        places = places._replace(image=places.image.where(places.image < 0, places.image // span * span))
        run = partial(_activations, model, sites, places.names, process)
        pixels, plain = run(pictures)
        by_space = _by_gradients(pixels, plain, places, sizes)
        plain = {site: hidden.detach() for site, hidden in plain.items()}
        if not any(isinstance(tokens, Measured) for tokens in by_space.values()):
            return by_space

        for turn in range(len(REGIONS)):
            # Each picture gets another region, so that tokens in the wrong picture show too.
            pairs = [inverted(picture, REGIONS[(turn + n // span) % 2]) for n, picture in enumerate(pictures)]
            _, changed = run([picture for picture, _ in pairs])
            regions = np.array([region for _, region in pairs])
            for site, hidden in changed.items():
                tokens = by_space[site.space]
                if isinstance(tokens, Measured) and _has_misplaced(tokens, hidden != plain[site], regions, sizes):
                    by_space[site.space] = "the boxes that were measured fail the test of changing their pixels"
    return by_space


def _by_gradients(
    pixels: list[Tensor], activations: dict[Site, Tensor], places: Places, sizes: Sequence[Size]
) -> dict[str, Measured | str]:
    """Place each space's tokens by the gradients that lead from its first site back to the pixels."""
    firsts: dict[str, Tensor] = {}
    for site, hidden in activations.items():
        firsts.setdefault(site.space, hidden)
    owners = {space: _owners(hidden, pixels) for space, hidden in firsts.items()}
    vision_owner = owners["vision"]
    if isinstance(vision_owner, str):
        return dict.fromkeys(owners, vision_owner)

    counts = {space: hidden.shape[:-1].numel() for space, hidden in firsts.items()}
    rows = len(firsts["vision"]) if firsts["vision"].ndim > 2 else 1
    row_of = vision_owner // (counts["vision"] // rows)
    by_space: dict[str, Measured | str] = {}
    for space, owner in owners.items():
        by_space[space] = owner if isinstance(owner, str) else _tokens(owner, counts[space], places, row_of, sizes)
    if isinstance(by_space["vision"], Measured):
        by_space["vision"] = _by_row(by_space["vision"], rows, vision_owner)
    return by_space


def _has_misplaced(
    tokens: Measured, differs: Bool[Tensor, "... d"], regions: Int[np.ndarray, "picture 4"], sizes: Sequence[Size]
) -> bool:
    """Say whether other tokens have changed than those whose boxes meet their picture's inverted region."""
    moved = differs.any(-1).flatten().cpu().numpy()
    boxes = tokens.run.box * np.tile(sizes, 2)[tokens.image]
    tiles = 1000 * tokens.image + tokens.run.tile
    return misplaced(boxes, tiles, moved, regions[tokens.image]) > 0


def _activations(
    model: PreTrainedModel, sites: list[Site], names: list[str], process: Process, pictures: list[Any]
) -> tuple[list[Tensor], dict[Site, Tensor]]:
    """Return the pixels, and what the sites make of them. A site is its module's first call."""
    inputs = with_pixels_in(model.dtype, process(pictures))
    points = list(map(point_of, sites))
    pixels = [inputs[name].float().requires_grad_() for name in names]
    inputs |= {name: value.to(model.dtype, copy=True) for name, value in zip(names, pixels, strict=True)}
    seen = observe(model, inputs, points, until=points[-1], differentiable=True)
    if len(seen[points[0]]) > 1:
        raise ValueError("its vision blocks run more than once")
    return pixels, {site: seen[point][0] for site, point in zip(sites, points, strict=True)}


def _owners(hidden: Float[Tensor, "... d"], pixels: list[Tensor]) -> Int[Tensor, " value"] | str:
    """Return for each input value the token that it reaches or -1, or the reason why that cannot be told.

    Where a value reaches one token, scaling that token's part of a backward pass scales its gradient alike. So each
    backward pass reads one digit of the token's number.
    """
    if not hidden.requires_grad:
        return "no gradient leads from its tokens back to the pixels"
    tokens = hidden.flatten(0, -2)
    probe = torch.randn(tokens.shape, generator=torch.Generator().manual_seed(0)).to(tokens.dtype)

    def gradient(factors: Float[Tensor, " token"]) -> Float[Tensor, " value"]:
        scaled = (probe * factors[:, None].to(probe)).to(tokens.device)
        parts = torch.autograd.grad(tokens, pixels, scaled, retain_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    plain = gradient(torch.ones(len(tokens)))
    base = len(_FACTORS)
    if not (plain.isfinite().all() and plain.any()):
        return "no gradient leads from its tokens back to the pixels"
    is_reached = plain.abs() > 1e-3 * plain[plain != 0].abs().median()
    owner = torch.zeros(len(plain), dtype=torch.long)
    is_exact = is_reached.clone()
    for place in range(max(math.ceil(math.log(len(tokens), base)), 1)):
        digits = torch.arange(len(tokens)) // base**place % base
        ratio = (gradient(_FACTORS[digits]) / plain).nan_to_num(1, 1, 1)
        # This inverts `_FACTORS`: the exponent gives three bits of the digit, and the sign the fourth.
        digit = (ratio.abs().log2().round() + 4).clamp(0, 7).long() + 8 * (ratio < 0)
        owner = owner + digit * base**place
        is_exact = is_exact & ((ratio / _FACTORS[digit] - 1).abs() < tolerances.SCALED_GRADIENT)
    is_exact = is_exact & (owner < len(tokens))
    if is_exact.sum() < (1 - tolerances.STRAY_PIXELS) * is_reached.sum():
        return "each pixel reaches several of its tokens, as with a resampler or overlapping convolutions"
    return owner.where(is_exact, -1)


def _tokens(
    owner: Int[Tensor, " value"], count: int, places: Places, row_of: Int[Tensor, " value"], sizes: Sequence[Size]
) -> Measured | str:
    """Make each token's box of the values that reach it. Its tile is the vision tower's row that they pass through."""
    is_own = (owner >= 0) & (places.image >= 0) & (row_of >= 0)
    index = owner[is_own]

    def reduced(values: Tensor, how: str) -> Float[np.ndarray, " token"]:
        empty = torch.full((count,), torch.nan, dtype=torch.float64)
        return empty.scatter_reduce(0, index, values[is_own].double(), how, include_self=False).numpy()

    image = reduced(places.image, "amin")
    row = reduced(row_of, "amin")
    is_placed = ~np.isnan(image)
    if not is_placed.any() or (reduced(places.image, "amax") != image)[is_placed].any():
        return "its tokens do not each come from one picture"
    image = pd.Series(image).ffill().bfill().to_numpy(int)
    box = np.empty((count, 4))
    for axis, place in enumerate(places.xy):
        low, high = reduced(place, "amin"), reduced(place, "amax")
        variance = reduced(place.double() ** 2, "mean") - reduced(place, "mean") ** 2
        reach = high - low
        # Those are the outer pixels' centres. With even spacing, their reach and variance give one pixel's size.
        half = ((12 * variance - reach**2) / (4 * reach + 1e-12)).clip(0, reach / 2)
        box[:, axis] = low - half
        box[:, axis + 2] = high + half
    pixel = 1 / np.tile(sizes, 2)[image]
    box = np.where(box < 0.75 * pixel, 0, np.where(box > 1 - 0.75 * pixel, 1, box))
    if (box[is_placed, 2:] <= box[is_placed, :2]).any():
        return "some of the boxes that were measured have no area, as in a picture with fewer pixels than tokens"
    first_row = pd.Series(row).groupby(image).transform("min").to_numpy()
    tile = np.where(reduced(row_of, "amax") == row, row - first_row, -1).astype(int)
    # One row that covers a picture more than once holds several tiles, which nothing tells apart.
    area = pd.Series(np.prod(box[:, 2:] - box[:, :2], 1)).groupby([image, tile]).transform("sum").to_numpy()
    tile = np.where(area > 1.3, -1, tile)
    return Measured(Run(np.where(is_placed, "visual", "filler"), tile, tile.clip(0), box), image)


def _by_row(tokens: Measured, rows: int, owner: Int[Tensor, " value"]) -> Measured:
    """Mark the vision tower's windows and special tokens.

    Each row attends within itself, and a token that no value reaches is a CLS or a register.
    """
    count = len(tokens.run)
    row = np.arange(count) // (count // rows)
    is_reached = np.isin(np.arange(count), owner.unique()).reshape(rows, -1)
    kind = tokens.run.kind.astype("U9").reshape(rows, -1)
    is_leading = (is_reached.cumsum(1) == 0) & is_reached.any(1, keepdims=True)
    kind[is_leading] = "register"
    kind[is_leading[:, 0], 0] = "cls"
    kind[~is_reached[:, -1] & is_reached[:, :-1].all(1), -1] = "cls"
    image = tokens.image
    tile = tokens.run.tile.clip(max=0)
    window = 0 * row
    if rows > 1:
        placed = pd.Series(image).where(tokens.run.kind == "visual").groupby(row).transform("min")
        image = placed.ffill().bfill().to_numpy(int)
        tile = window = row - pd.Series(row).groupby(image).transform("min").to_numpy()
    elif (tile[tokens.run.kind == "visual"] == 0).all():
        tile = window
    return Measured(replace(tokens.run, kind=kind.ravel(), tile=tile, window=window), image)
