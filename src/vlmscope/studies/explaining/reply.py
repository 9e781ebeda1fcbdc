"""One sample's reply, and how likely its tokens are when parts of the picture are taken away."""

from __future__ import annotations

import operator
import os
import unicodedata
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

import vlmscope as vs
from vlmscope import ops, tokens

Target = list[int]
"""Some of the reply's tokens, by their numbers in it."""
CORNERS = ["x0", "y0", "x1", "y1"]
_WINDOWS = [(1, 3 / 8, 6), (5, 1 / 2, 3), (12, 1 / 2, 2), (np.inf, 1, 1)]
"""For up to so many pictures or frames: a region's side as a share of the picture's, and how many lie along it."""
_LIKELIHOOD = vs.Read("logits", tokens.response, ops.LogLikelihood())


class Word(NamedTuple):
    text: str
    """With the space before it, so that the words join to the reply."""
    target: Target


class Regions(NamedTuple):
    """Overlapping boxes of one size that cover each picture."""

    table: pd.DataFrame
    """Each one's `image` and corners."""
    masks: Bool[np.ndarray, "region visual"]


@ops.op
def replace_tokens(hidden: Float[Tensor, "token d"], donor: Float[Tensor, "..."], mask: Tensor) -> Tensor:
    return torch.lerp(hidden, donor.view_as(hidden), mask[:, None])


class Reply:
    """`sample` is one row that has a `response`."""

    def __init__(self, model: vs.Model, sample: vs.Samples) -> None:
        self.model = model
        self.sample = sample
        self.grey = vs.scenes.blanked(sample)
        table = model.token_table("llm.embed", sample)
        self.tokens = table[table["kind"] == "response"]
        self.visual = table[table["kind"] == "visual"].reset_index(drop=True)
        if self.tokens.empty:
            raise ValueError("The reply is empty, so there is nothing to explain.")

    def run(self, graph: vs.Graph, data: vs.Samples | None = None) -> dict[str, xr.DataArray]:
        results = self.model.run(graph, self.sample if data is None else data, progress=False)
        return {name: read[0] for name, read in results.items()}

    def log_probs(self, *edits: vs.Edit, data: vs.Samples | None = None) -> Float[np.ndarray, "*sweeps token"]:
        return self.run(vs.Graph(*edits, said=_LIKELIHOOD), data)["said"].values.astype(float)

    @cached_property
    def with_picture(self) -> Float[np.ndarray, " token"]:
        return self.log_probs()

    @cached_property
    def with_grey(self) -> Float[np.ndarray, " token"]:
        return self.log_probs(data=self.grey)

    @cached_property
    def words(self) -> list[Word]:
        """Split the reply at spaces and punctuation. In a script that has no spaces, each token is a word."""
        words: list[Word] = []
        for number, piece in enumerate(self._pieces()):
            if words and _continues(words[-1].text, piece):
                words[-1] = Word(words[-1].text + piece, [*words[-1].target, number])
            else:
                words.append(Word(piece, [number]))
        return words

    def _pieces(self) -> list[str]:
        """Return what each token adds to the text. Decoded alone, some lose their spaces or half a character."""
        tokenizer = self.model.processor.tokenizer
        ids = self.tokens["token_id"].tolist()
        whole = tokenizer.decode(ids)
        beginnings = [tokenizer.decode(ids[:count]) for count in range(len(ids) + 1)]
        ends = [len(os.path.commonprefix([beginning, whole])) for beginning in beginnings]  # noqa: RUF071
        ends = np.maximum.accumulate(ends).tolist()
        return [whole[start:end] for start, end in pairwise(ends)]

    def positions(self, selector: tokens.Selector) -> list[int]:
        # A selector of one token would give a result with no positions.
        read = self.run(vs.Graph(at=vs.Read("llm.embed", selector | ~tokens.all, ops.Norm())))["at"]
        return read["position"].values.tolist()

    def target_of(self, selector: tokens.Selector) -> Target:
        return np.flatnonzero(self.tokens["position"].isin(self.positions(selector & tokens.response))).tolist()

    def outcome(self, targets: Sequence[Target]) -> vs.Read:
        """Return the read of each target's log-probability, along the sweep `target`."""
        positions = self.tokens["position"].to_numpy()
        selectors = [reduce(operator.or_, map(tokens.at, positions[target].tolist())) for target in targets]
        return vs.Read("logits", vs.Sweep("target", dict(enumerate(selectors))), ops.LogLikelihood() >> ops.Sum())

    @cached_property
    def entries(self) -> list[str]:
        """Return the sites by which the picture's tokens enter the LLM, each of which has them in the LLM's order."""
        sites = self.model.sites()
        if "projector" not in sites:
            return ["llm.embed"]
        projected = self.model.token_table("projector", self.sample).query("kind == 'visual'")
        if not np.array_equal(projected[CORNERS], self.visual[CORNERS], equal_nan=True):
            return ["llm.embed"]
        return ["projector", *(site for site in sites if site.startswith("deepstack"))]

    def require_places(self) -> None:
        if self.visual.empty or self.visual["x0"].isna().any():
            raise ValueError("This model's LLM has no tokens that stand for places in the picture.")

    def costs(self, masks: Bool[np.ndarray, "mask visual"]) -> Float[np.ndarray, "mask token"]:
        """Return how far each token's log-probability falls when each mask's visual tokens are the grey picture's."""
        # The baseline runs in the same call, so that in 16 bits it has the same rounding.
        nothing = np.zeros((1, len(self.visual)))
        everything = np.ones((1, len(self.visual)))
        distinct, places = np.unique(np.vstack([nothing, everything, masks]), axis=0, return_inverse=True)
        sweep = vs.Sweep("mask", dict(enumerate(torch.from_numpy(distinct).float())))
        removal = vs.Edit(self.entries, tokens.visual, replace_tokens(vs.Run(self.grey), sweep))
        plain, emptied, *removed = self.log_probs(removal)[places.ravel()]

        room = 0.02 + 30 * self.model.rounding + 0.02 * np.abs(self.with_grey - plain)
        if (np.abs(emptied - self.with_grey) > room).any():
            raise ValueError(
                "The picture also reaches this model's LLM by a way that is no site, so no part is removed."
            )
        return plain - np.array(removed)

    @cached_property
    def regions(self) -> Regions:
        self.require_places()
        by_image = self.visual.groupby("image")
        side, count = next((side, count) for most, side, count in _WINDOWS if len(by_image) <= most)
        centres = self.visual[CORNERS].to_numpy().reshape(-1, 2, 2).mean(1)
        rows = []
        masks = []
        for (image, own), top, left in product(by_image, *[np.linspace(0, 1 - side, count)] * 2):
            # A model that crops the picture has tokens for only a part of it.
            start, end = own[CORNERS[:2]].min().to_numpy(), own[CORNERS[2:]].max().to_numpy()
            low, high = start + np.array([[left, top], [left + side, top + side]]) * (end - start)
            mask = (self.visual["image"] == image).to_numpy() & ((low <= centres) & (centres < high)).all(1)
            if mask.any():
                covered = self.visual[mask]
                rows.append([image, *covered[CORNERS[:2]].min(), *covered[CORNERS[2:]].max()])
                masks.append(mask)
        return Regions(pd.DataFrame(rows, columns=["image", *CORNERS]), np.array(masks))

    @cached_property
    def region_costs(self) -> Float[np.ndarray, "region token"]:
        return self.costs(self.regions.masks)


def summed(by_token: Float[np.ndarray, "... token"], targets: Sequence[Target]) -> Float[np.ndarray, "target ..."]:
    return np.array([by_token[..., target].sum(-1) for target in targets])


def _continues(word: str, piece: str) -> bool:
    if not word.strip() or not piece:
        # A lone space belongs to the next word, and so does the first part of a character.
        return not word.strip()
    return _joins(word[-1]) and _joins(piece[0])


def _joins(letter: str) -> bool:
    is_spaceless = unicodedata.east_asian_width(letter) == "W"
    return not is_spaceless and (letter.isalnum() or letter in "'-" or unicodedata.category(letter).startswith("M"))
