"""A value for each token, drawn over its picture as a figure."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from PIL import Image

from vlmscope.data import Clip, Samples
from vlmscope.data.images import Picture, open_image
from vlmscope.data.video_column import is_video
from vlmscope.display.figures import canvas, time_label
from vlmscope.graph.layout import along_tokens

_FEW_IN_A_ROW = 4
_MOST_IN_A_ROW = 8
_STRIP_INCHES = 10
_FRAME_SIDE = 480
"""A strip holds many frames, so each is drawn with little more than so many pixels across."""


def overlay(
    picture: Picture | Clip,
    table: pd.DataFrame,
    values: Any,
    *,
    ax: Any = None,
    alpha: float = 0.6,
    colorbar: bool = True,
    **style: Any,
) -> Figure:
    """Draw a value for each visual token over its picture, or over a strip of its clip's frames, as a figure.

    Where a thumbnail and tiles overlap, the tiles show. All frames have one colour scale, and two that share their
    tokens are laid over each other. For values with further dimensions, use `vs.explore`.

    Args:
        picture: A path, a PIL image or an array; or a `vs.Clip` or a video's path.
        table: That picture's or clip's rows of `model.token_table`.
        values: A read of one sample with a value for each token or each key of a pattern, which is matched by position;
            or an array with a value for each row of the table.
        ax: The axes to draw on, or for a clip one for each frame. By default, those of a new figure.
        alpha: The colours' opacity.
        colorbar: Whether to add one.
        **style: For `imshow`, such as `cmap` or `vmax`.

    Returns:
        The figure.
    """
    placed = table.assign(value=_by_row(values, table)).dropna(subset="x0")
    drawn = placed.dropna(subset="value")
    if drawn.empty:
        raise ValueError("None of these tokens has both a value and a place in the picture.")
    style = {"alpha": alpha, "interpolation": "nearest"} | style
    has_frames = "frame" in drawn and drawn["frame"].max() >= 0
    is_gif = isinstance(picture, str | Path) and Path(picture).suffix.lower() == ".gif"
    if isinstance(picture, Clip) or (
        isinstance(picture, str | Path) and (is_video(picture) or (is_gif and has_frames))
    ):
        if not has_frames or drawn["sample"].nunique() > 1:
            raise ValueError("A clip is drawn with the tokens of its own frames: table.query('sample == 0').")
        frames = placed[(placed["sample"] == drawn["sample"].iloc[0]) & (placed["frame"] >= 0)]
        return _strip(picture if isinstance(picture, Clip) else Clip(picture), frames, ax, colorbar, style)

    if len(drawn[["sample", "image"]].drop_duplicates()) > 1:
        advice = "Give the clip, or pick one" if has_frames else "Pick one"
        raise ValueError(
            f"These tokens come from several pictures. {advice}: table.query('sample == 0 and image == 0')."
        )
    image = open_image(picture)
    _require_inside(drawn, image.size)
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    shown = _paint(ax, image, drawn, style)
    if colorbar:
        ax.figure.colorbar(shown, ax=ax, shrink=0.7)
    return ax.figure


def _by_row(values: Any, table: pd.DataFrame) -> Float[np.ndarray, " token"]:
    if isinstance(values, xr.DataArray) and {"position", "key_position"} & set(values.coords):
        values = values.squeeze([dim for dim, size in values.sizes.items() if size == 1 and dim != values.dims[-1]])
        positions = along_tokens(values)
        if positions is None or "sample" in values.dims:
            raise ValueError(f"overlay draws one value per token, and this read has the dimensions {values.dims}.")
        values, positions = xr.broadcast(values, positions)
        by_position = pd.Series(np.ravel(values), np.ravel(positions)).drop(-1, errors="ignore")
        values = by_position.reindex(table["position"]).to_numpy()
    if np.shape(values) != (len(table),):
        raise ValueError(f"The table has {len(table)} tokens, and the values have shape {list(np.shape(values))}.")
    return np.asarray(values, dtype=float)


def _require_inside(drawn: pd.DataFrame, size: tuple[int, int]) -> None:
    width, height = size
    if drawn["x1"].max() > width + 1 or drawn["y1"].max() > height + 1:
        raise ValueError(f"The tokens reach outside this {width} x {height} picture, so they are not its own.")


def _paint(ax: Axes, image: Image.Image, tokens: pd.DataFrame, style: dict[str, Any], shrink: int = 1) -> AxesImage:
    """Draw on axes that count the picture's own pixels, however much smaller it is drawn."""
    grey = image.convert("L").reduce(shrink)
    painted = np.full((grey.height, grey.width), np.nan)
    area = (tokens["x1"] - tokens["x0"]) * (tokens["y1"] - tokens["y0"])
    largest_first = tokens.iloc[np.argsort(-area.to_numpy(), kind="stable")].dropna(subset="value")
    boxes = (largest_first[["x0", "y0", "x1", "y1"]] / shrink).round().astype(int).to_numpy()
    for (x0, y0, x1, y1), value in zip(boxes, largest_first["value"], strict=True):
        painted[y0:y1, x0:x1] = value

    extent = (-0.5, image.width - 0.5, image.height - 0.5, -0.5)
    ax.imshow(grey, cmap="gray", vmin=0, vmax=255, extent=extent)
    ax.set_axis_off()
    style = {"extent": extent} | style
    return ax.imshow(painted, **style)


def _strip(clip: Clip, tokens: pd.DataFrame, ax: Any, colorbar: bool, style: dict[str, Any]) -> Figure:
    pictures = _frames_by_time(clip, tokens)
    width, height = clip.size
    _require_inside(tokens, clip.size)
    # One norm for all panels, whichever of its limits were given.
    scale = plt.cm.ScalarMappable(style.pop("norm", None))
    scale.set_clim(style.pop("vmin", None), style.pop("vmax", None))
    scale.norm.autoscale_None(np.ma.masked_invalid(tokens["value"].to_numpy()))

    by_frame = [of_frame for _, of_frame in tokens.groupby("frame")]
    rows = -(-len(by_frame) // (_FEW_IN_A_ROW if len(by_frame) <= 2 * _FEW_IN_A_ROW else _MOST_IN_A_ROW))
    columns = -(-len(by_frame) // rows)
    side = min(_STRIP_INCHES / columns, 4 * min(width / height, 1))
    size = columns * side + 1, rows * (side * height / width + 0.3) + 0.3
    with canvas(ax, (rows, columns) if ax is None else (1, len(by_frame)), size) as axes:
        for panel in axes:
            panel.set_axis_off()
        for panel, of_frame in zip(axes, by_frame, strict=False):
            start, end = of_frame[["t0", "t1"]].iloc[0]
            image = Image.blend(open_image(pictures[start]), open_image(pictures[end]), 0.5)
            shown = _paint(panel, image, of_frame, style | {"norm": scale.norm}, max(width // _FRAME_SIDE, 1))
            panel.set_title(time_label(start, end), fontweight="normal")
        if colorbar:
            axes[0].figure.colorbar(shown, ax=axes, shrink=0.8, pad=0.01)
    return axes[0].figure


def _frames_by_time(clip: Clip, tokens: pd.DataFrame) -> dict[float, Picture]:
    times = np.unique(tokens[["t0", "t1"]])
    if np.isnan(times).any():
        raise ValueError("This table has no times, since it was made from a processor's output. Use vs.Samples.")
    if not clip._is_settled and clip.changes:
        raise ValueError("This clip's frames are not chosen yet. Take it from model.sample_frames(data).")
    frames = (clip if clip._is_settled else replace(clip, times=times))._frames
    pictures = dict(zip(frames.times, frames.pictures, strict=True))
    absent = [time for time in times if time not in pictures]
    if absent:
        raise ValueError(f"This clip has no frame at {absent[0]:g} s, so the tokens are not its own.")
    return pictures


def overlay_rows(
    data: Samples,
    table: pd.DataFrame,
    reads: dict[str, xr.DataArray],
    limits: tuple[float, float] | None = None,
    label: str = "",
    ax: Any = None,
) -> Figure:
    """Draw several per-token reads over several pictures, on one colour scale.

    Args:
        data: The samples. Each one's first picture heads a column.
        table: Their token table.
        reads: By its title, the read `[sample, token]` of each further row.
        limits: The ends of the colour scale. By default, the range of the first read.
        label: Of the colour bar.
        ax: As many axes as there are panels. By default, those of a new figure.

    Returns:
        The figure.
    """
    first = next(iter(reads.values()))
    low, high = limits or (float(first.min()), float(first.max()))
    scale: Any = {"vmin": low, "vmax": high, "colorbar": False, "alpha": 0.65}
    shape = (1 + len(reads), len(data))
    with canvas(ax, shape, (9, 1.9 * shape[0])) as panels:
        figure = panels[0].figure
        axes = np.reshape(panels, shape)
        for row, column in enumerate(axes.T):
            picture = data.pictures(row)[0]
            boxes = table[(table["sample"] == row) & (table["image"] == 0)]
            for ax in column:
                ax.imshow(open_image(picture))
                ax.set_axis_off()
            for ax, (title, read) in zip(column[1:], reads.items(), strict=True):
                ax.set_title(title if row == 0 else "")
                if read[row].notnull().any():
                    overlay(picture, boxes, read[row], ax=ax, **scale)
        colours = plt.cm.ScalarMappable(plt.Normalize(low, high))
        figure.colorbar(colours, ax=axes, shrink=0.5, label=label)
    return figure
