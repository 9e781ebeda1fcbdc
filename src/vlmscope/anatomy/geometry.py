"""The pieces that families build their token geometry from. Boxes are fractions of the original picture."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, Shaped

WHOLE = (0.0, 0.0, 1.0, 1.0)
NOWHERE = (np.nan,) * 4


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of an activation."""

    kind: Shaped[np.ndarray, " token"]
    tile: Int[np.ndarray, " token"]
    box: Float[np.ndarray, "token 4"]

    def __len__(self) -> int:
        return len(self.kind)


@dataclass(frozen=True)
class ImageTokens:
    """One image's tokens, in the order in which the flattened activations hold them."""

    vision: Run
    projector: Run | None = None
    size: tuple[int, int] | None = None
    """The width and height that the model saw, for when the original's are unknown."""
    unplaced: str | None = None
    """Why the boxes are NaN, if they are."""
    whole: bool = True
    """False if it is not known where one image ends and the next begins."""


def cells(rows: int, columns: int, within: Sequence[float] = WHOLE) -> Float[np.ndarray, "cell 4"]:
    """The boxes of a grid, row by row."""
    x0, y0, x1, y1 = within
    xs, ys = np.linspace(x0, x1, columns + 1), np.linspace(y0, y1, rows + 1)
    row, column = np.divmod(np.arange(rows * columns), columns)
    return np.stack([xs[column], ys[row], xs[column + 1], ys[row + 1]], axis=-1)


def raster(rows: int, columns: int, within: Sequence[float] = WHOLE, tile: int = 0) -> Run:
    """Visual tokens, row by row."""
    return Run(np.full(rows * columns, "visual"), np.full(rows * columns, tile), cells(rows, columns, within))


def special(kind: str, count: int = 1, tile: int = 0) -> Run:
    """Tokens that stand for no pixels."""
    return Run(np.full(count, kind), np.full(count, tile), np.full((count, 4), np.nan))


def join(runs: Iterable[Run]) -> Run:
    runs = [special("visual", 0), *runs]
    return Run(*(np.concatenate([getattr(run, name) for run in runs]) for name in ("kind", "tile", "box")))
