"""Reads that stay on the model's device, for work on them that the host has no use for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from vlmscope.engine.compile.experiment import Experiment
from vlmscope.engine.output.arrays import Output, routes
from vlmscope.engine.runtime.job import Reading
from vlmscope.ops.steps import copied_to


class Tensors:
    """Every read's values, which have no more than one piece for a sample at a site and a sweep point."""

    def __init__(self, experiment: Experiment, outputs: Sequence[Output]) -> None:
        samples = {place: number for number, place in enumerate(experiment.scope.places)}
        points = {number: number for number in experiment.point_numbers}
        self._pieces: dict[tuple[str, str, int], dict[int, tuple[Reading, int]]] = {}
        self._joined: dict[tuple[str, str, int], Tensor] = {}
        for read in experiment.reads:
            for reading, table in routes(read, outputs, samples, points):
                for piece, sample, point, site in table.T.tolist():
                    self._pieces.setdefault((read.name, read.sites[site], point), {})[sample] = reading, piece

    def joined(self, read: str, site: str, point: int, device: torch.device) -> Float[Tensor, "token ..."]:
        """Return all samples' tokens end to end, along the first axis."""
        key = (read, site, point)
        if key not in self._joined:
            # The pieces are let go of, so that the values are held only once.
            pieces = self._pieces.pop(key)
            self._joined[key] = torch.cat([_tokens_first(*pieces[sample], device) for sample in sorted(pieces)])
        return self._joined[key]

    def positions(self, read: str) -> list[Int[np.ndarray, " token"]]:
        """Return where each sample's tokens lie in its token table, for a read of one site."""
        pieces = next(pieces for (name, *_), pieces in self._pieces.items() if name == read)
        padded = [np.asarray(reading["positions"])[piece] for _, (reading, piece) in sorted(pieces.items())]
        return [positions[positions >= 0] for positions in padded]


def _tokens_first(reading: Reading, piece: int, device: torch.device) -> Float[Tensor, "token ..."]:
    assert reading["on_device"] is not None
    unpadded = tuple(slice(size) for size in reading["shapes"][piece].tolist())
    value = reading["on_device"].detach()[piece][unpadded]
    axes = reading["axes"]
    return copied_to(value.movedim(axes.index("token"), 0) if "token" in axes else value[None], device)
