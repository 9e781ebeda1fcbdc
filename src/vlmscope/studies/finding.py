"""What every study's result offers: a sentence, a plot, a summary and a notebook view, in one style."""

from __future__ import annotations

import base64
import html
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import Any, ClassVar

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from noto_cjk_sans_otc import FONT_PATH

from vlmscope.data import Samples
from vlmscope.studies.common import PARTS, part_of

# Okabe and Ito's palette, which stays distinct under colour blindness.
EFFECT, SECOND, THIRD, CONTROL = "#0072B2", "#D55E00", "#009E73", "#8C8C8C"
FEWEST_GROUPS = 5
"""With fewer independent samples than this, an interval supports no claim."""

STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "font.size": 9,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 3.5,
    "text.parse_math": False,
}


class Finding:
    title: ClassVar[str]

    @property
    def sentence(self) -> str:
        """What the numbers say."""
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """The numbers, for JSON."""
        raise NotImplementedError

    @property
    def grid(self) -> tuple[int, int] | None:
        """The rows and columns of its panels, if not one row."""
        return None

    @property
    def size(self) -> tuple[float, float]:
        """Of its own figure, in inches."""
        return 9, 0.6 + 2.6 * (self.grid or (1,))[0]

    @property
    def panels(self) -> int:
        return math.prod(self.grid or ())

    def draw(self, axes: list[Axes]) -> None:
        raise NotImplementedError

    def plot(self, ax: Any = None) -> Figure:
        """Draw on a new figure, or on `ax`: as many axes as there are `panels`."""
        with canvas(ax, self.grid or (1, self.panels), self.size) as axes:
            self.draw(axes)
        return axes[0].figure

    def png(self) -> bytes:
        return as_png(self.plot())

    def _repr_html_(self) -> str:
        picture = f'<img width="765" src="data:image/png;base64,{base64.b64encode(self.png()).decode()}">'
        return f"<h4>{self.title}</h4>{picture}<p>{html.escape(self.sentence)}</p>"

    def __repr__(self) -> str:
        return self.sentence


class Study:
    """Several findings on one model and data."""

    @property
    def findings(self) -> dict[str, Finding]:
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """How it was run, and each finding's sentence and numbers."""
        raise NotImplementedError

    def summarised(self, read: xr.DataArray, data: Samples, facts: dict[str, Any]) -> dict[str, Any]:
        return (
            {name: value for name, value in read.attrs.items() if name != "graph"}
            | facts
            | {name: {"sentence": finding.sentence} | finding.summary() for name, finding in self.findings.items()}
            | {"samples": pd.DataFrame(data.coordinates()).to_dict("records")}
        )

    def _repr_html_(self) -> str:
        return "".join(finding._repr_html_() for finding in self.findings.values())


@contextmanager
def canvas(ax: Any, grid: tuple[int, int], size: tuple[float, float], **options: Any) -> Iterator[list[Any]]:
    """The given axes, or those of a new figure, row by row and in the common style."""
    # The first figure turns a notebook's display on, which the end of the context would undo.
    figure = plt.figure(figsize=size, layout="constrained") if ax is None else None
    with plt.rc_context(STYLE | {"font.family": [*plt.rcParams["font.family"], _cjk_font().family_name]}):
        axes = list(np.ravel(figure.subplots(*grid, **options) if figure else ax))
        if len(axes) != (panels := math.prod(grid)):
            raise ValueError(f"This plot has {panels} panels, so ax must be {panels} axes.")
        yield axes


@cache
def _cjk_font() -> Any:
    """matplotlib's own font has no Chinese, Japanese or Korean, and a server seldom has another."""
    font_manager.fontManager.addfont(str(FONT_PATH))
    font = font_manager.get_font(str(FONT_PATH))
    # It has one weight, and a search for another would log a complaint on every plot.
    font_manager.fontManager.ttflist.append(replace(font_manager.ttfFontProperty(font), weight=700))
    return font


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=170)
    plt.close(figure)
    return buffer.getvalue()


def printable(token: str) -> str:
    """With its spaces visible, and with code points for the scripts that the plots' fonts lack."""
    drawn = (c.isprintable() and (ord(c) < 0x530 or _cjk_font().get_char_index(ord(c))) for c in token)
    return "".join(c if shown else ascii(c)[1:-1] for c, shown in zip(token, drawn, strict=True)).replace(" ", "␣")


def band(ax: Axes, x: Any, estimates: Any, colour: str, label: str) -> None:
    """A curve with its interval, from rows of (value, low, high)."""
    value, low, high = np.asarray(estimates, dtype=float).T
    ax.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    ax.plot(x, value, "o-", color=colour, label=label)


def control_lines(ax: Axes, x: Any, curves: Any) -> None:
    lines = ax.plot(x, np.transpose(curves), color=CONTROL, linewidth=0.8, alpha=0.7)
    lines[0].set_label(f"{len(lines)} random directions")


def label_sites(ax: Axes, sites: list[str], most: int = 16, role: str = "", axis: str = "x") -> None:
    """Ticks for a row of sites, thinned to fit. Those of one tower go by their blocks' numbers."""
    shown, parts = range(0, len(sites), -(-len(sites) // most)), set(map(part_of, sites))
    names, style = [sites[n] for n in shown], {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    if is_one_tower := len(parts) == 1 and "projector" not in parts:
        names = [name.partition(".")[2].replace("embed", "emb.") for name in names]
        role = f"{role} {'LLM' if 'llm' in parts else 'vision'} block".strip()
    own = getattr(ax, f"{axis}axis")
    own.set_ticks(shown, names, **{} if is_one_tower or axis == "y" else style)
    own.set_label_text(role)


def legend_below(axes: list[Axes], columns: int = 5) -> None:
    """One for the whole figure, with each label once."""
    handles = {label: handle for ax in axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)}
    # Only that layout makes room outside the axes.
    inside = not axes[0].figure.get_figure(root=True).get_constrained_layout()
    place: Any = "lower center" if inside else "outside lower center"
    axes[0].figure.legend(handles.values(), handles.keys(), loc=place, ncols=columns)


def mark_parts(ax: Axes, sites: list[str], most: int) -> None:
    """Ticks for the sites of a whole model, with its parts named if it has several."""
    parts = {part: list(span) for part, span in groupby(range(len(sites)), key=lambda n: part_of(sites[n]))}
    for part, span in parts.items() if len(parts) > 1 else ():
        ax.text(
            (span[0] + span[-1]) / 2, 1.01, PARTS[part], transform=ax.get_xaxis_transform(), ha="center", weight="bold"
        )
        if part == "projector":
            ax.axvspan(span[0] - 0.5, span[-1] + 0.5, color=CONTROL, alpha=0.15, linewidth=0, zorder=-1)
    label_sites(ax, sites, most)
    ax.set_xlim(-0.7, len(sites) - 0.3)
