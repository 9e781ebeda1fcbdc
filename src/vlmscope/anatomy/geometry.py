"""The pieces that families build their token geometry from. Boxes are fractions of the original picture."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

Box = Sequence[float] | Float[np.ndarray, "4"]
WHOLE = (0.0, 0.0, 1.0, 1.0)
_PER_TOKEN = ("kind", "tile", "window", "box")


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of an activation. Indexing reorders them."""

    kind: Shaped[np.ndarray, " token"]
    """A kind of the token table, or `padding` for a slot that no real token attends to."""
    tile: Int[np.ndarray, " token"]
    """The number of each token's tile in its picture."""
    window: Int[np.ndarray, " token"]
    """Tokens of one image attend to each other if they share this. It is the tile, unless a family says otherwise."""
    box: Float[np.ndarray, "token 4"]
    """Each token's corners `x0, y0, x1, y1` as fractions of the original picture, or NaN."""
    unplaced: str | None = None
    """Why visual tokens have no box, if they have none."""

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, index: Any) -> Run:
        return replace(self, **{name: getattr(self, name)[index] for name in _PER_TOKEN})

    def without_boxes(self, reason: str) -> Run:
        """Drop the tokens' places, so that regions are refused and not guessed.

        Args:
            reason: What the user is told who selects a region.

        Returns:
            The same tokens, with no boxes.
        """
        return replace(self, box=np.full_like(self.box, np.nan), unplaced=reason)


@dataclass(frozen=True)
class ImageTokens:
    """One image's or frame's tokens, in the order in which the flattened activations hold them."""

    vision: Run
    """Those in the vision tower."""
    projector: Run | None = None
    """Those that the projector gives."""
    llm: Run | None = None
    """What fills the image's placeholders in the prompt, if that is not the projector's output as it is."""
    size: tuple[int, int] | None = None
    """The width and height that the model saw, for when the original's are unknown."""
    whole: bool = True
    """False if these may be the tokens of several images."""
    patches: Int[np.ndarray, " patch"] | None = None
    """Which vision token each patch becomes, or -1, in the order in which the patch embedding meets them. By default
    they become, in order, all tokens but CLS and registers."""
    frames: int = 0
    """How many frames of a video each of them covers, or 0 for a still picture."""

    def in_prompt(self) -> Run:
        """Find the tokens that fill the image's placeholders.

        Returns:
            Those of the LLM, or else the projector's.
        """
        run = self.projector if self.llm is None else self.llm
        assert run is not None
        return run

    def without_boxes(self, reason: str) -> ImageTokens:
        """Drop the tokens' places, so that regions are refused and not guessed.

        Args:
            reason: What the user is told who selects a region.

        Returns:
            The same tokens, with no boxes.
        """
        runs = {space: getattr(self, space) for space in ("vision", "projector", "llm")}
        return replace(self, **{space: run.without_boxes(reason) for space, run in runs.items() if run is not None})


def cells(rows: int, columns: int, within: Box = WHOLE) -> Float[np.ndarray, "cell 4"]:
    """Divide a part of the picture into a grid.

    Args:
        rows: Of the grid.
        columns: Of the grid.
        within: The part of the picture that it covers, which may reach outside.

    Returns:
        The cells' boxes, row by row.
    """
    x0, y0, x1, y1 = within
    xs = np.linspace(x0, x1, columns + 1)
    ys = np.linspace(y0, y1, rows + 1)
    row, column = np.divmod(np.arange(rows * columns), columns)
    return np.stack([xs[column], ys[row], xs[column + 1], ys[row + 1]], axis=-1)


def raster(rows: int, columns: int, within: Box = WHOLE, tile: int = 0) -> Run:
    """Make a grid of tokens. Those that lie wholly outside the picture, in a letterbox, are `filler`.

    Args:
        rows: Of the grid.
        columns: Of the grid.
        within: The part of the picture that it covers, which may reach outside.
        tile: The number of the tile that they belong to.

    Returns:
        The tokens, row by row.
    """
    boxes = cells(rows, columns, within).clip(0, 1)
    inside = (boxes[:, 2:] - boxes[:, :2] > 1e-9).all(-1)
    tiles = np.full(rows * columns, tile)
    return Run(np.where(inside, "visual", "filler"), tiles, tiles, np.where(inside[:, None], boxes, np.nan))


def patches(width: int, height: int, patch: int, within: Box = WHOLE, tile: int = 0) -> Run:
    """Make the tokens of one input's patches. Pixels left over at the right and bottom belong to none.

    Args:
        width: Of the input, in pixels.
        height: Of the input, in pixels.
        patch: A patch's side in pixels.
        within: The part of the picture that it covers, which may reach outside.
        tile: The number of the tile that they belong to.

    Returns:
        The tokens, row by row.
    """
    rows, columns = height // patch, width // patch
    x0, y0, x1, y1 = within
    covered = (x0, y0, x0 + (x1 - x0) * columns * patch / width, y0 + (y1 - y0) * rows * patch / height)
    return raster(rows, columns, covered, tile)


def special(kind: str, count: int = 1, tile: int = 0) -> Run:
    """Make tokens that stand for no place in the picture.

    Args:
        kind: Such as "cls", "register", "newline" or "padding".
        count: How many.
        tile: The number of the tile that they belong to.

    Returns:
        The tokens.
    """
    return Run(np.full(count, kind), np.full(count, tile), np.full(count, tile), np.full((count, 4), np.nan))


def join(runs: Iterable[Run]) -> Run:
    """Put runs of tokens one after another.

    Args:
        runs: In the model's order.

    Returns:
        One run.
    """
    runs = [special("visual", 0), *runs]
    arrays = {name: np.concatenate([getattr(run, name) for run in runs]) for name in _PER_TOKEN}
    return Run(**arrays, unplaced=next((run.unplaced for run in runs if run.unplaced), None))


def tiled(boxes: Iterable[Box], edge: int, patch: int, before: Sequence[str] = ()) -> Run:
    """Make the tokens of square tiles.

    Args:
        boxes: The part of the picture that each tile covers.
        edge: A tile's side in pixels.
        patch: A token's side in pixels.
        before: The kinds of the special tokens ahead of each tile's patches.

    Returns:
        The tokens, tile by tile.
    """
    return join(
        run
        for tile, box in enumerate(boxes)
        for run in [*(special(kind, tile=tile) for kind in before), patches(edge, edge, patch, box, tile)]
    )


def centred(picture: tuple[int, int], canvas: tuple[int, int]) -> Box:
    """Return what a canvas covers when it is centred on a picture: a crop if it is smaller, and else a letterbox."""
    width, height = picture
    across, down = canvas
    left, top = int((width - across) / 2), int((height - down) / 2)
    return left / width, top / height, (left + across) / width, (top + down) / height


def inside(outer: Box, inner: Box) -> Box:
    """Convert `inner` from fractions of `outer` to fractions of the picture."""
    origin = np.array(outer[:2])
    extent = np.subtract(outer[2:], outer[:2])
    return (origin + extent * np.reshape(inner, (2, 2))).ravel()
