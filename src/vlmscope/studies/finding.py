"""What every study's result offers: a sentence, a plot, a summary and a notebook view, in one style."""

from __future__ import annotations

import base64
import html
import io
from typing import Any, ClassVar

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under colour blindness.
EFFECT, SECOND, THIRD, CONTROL = "#0072B2", "#D55E00", "#009E73", "#8C8C8C"
FEWEST_GROUPS = 5
"""With fewer independent samples than this, an interval supports no claim."""

_STYLE: Any = {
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
    def panels(self) -> int:
        return 1

    def draw(self, axes: list[Axes]) -> None:
        raise NotImplementedError

    def plot(self, ax: Any = None) -> Figure:
        """Draw on a new figure, or on `ax`: as many axes as there are `panels`."""
        with plt.rc_context(_STYLE):
            if ax is None:
                _, ax = plt.subplots(1, self.panels, figsize=(9, 3.2), layout="constrained")
            axes = list(np.ravel(ax))
            if len(axes) != self.panels:
                raise ValueError(f"This plot has {self.panels} panels, so ax must be {self.panels} axes.")
            self.draw(axes)
        return axes[0].figure

    def png(self) -> bytes:
        figure, buffer = self.plot(), io.BytesIO()
        figure.savefig(buffer, format="png", dpi=170)
        plt.close(figure)
        return buffer.getvalue()

    def _repr_html_(self) -> str:
        picture = f'<img width="765" src="data:image/png;base64,{base64.b64encode(self.png()).decode()}">'
        return f"<h4>{self.title}</h4>{picture}<p>{html.escape(self.sentence)}</p>"

    def __repr__(self) -> str:
        return self.sentence


def band(ax: Axes, x: Any, estimates: Any, colour: str, label: str) -> None:
    """A curve with its interval, from rows of (value, low, high)."""
    value, low, high = np.asarray(estimates, dtype=float).T
    ax.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    ax.plot(x, value, "o-", color=colour, label=label)


def control_lines(ax: Axes, x: Any, curves: Any) -> None:
    lines = ax.plot(x, np.transpose(curves), color=CONTROL, linewidth=0.8, alpha=0.7)
    lines[0].set_label(f"{len(lines)} random directions")


def label_sites(ax: Axes, sites: list[str], most: int = 16) -> None:
    """Ticks for a row of sites, thinned to fit."""
    shown = range(0, len(sites), -(-len(sites) // most))
    ax.set_xticks(shown, [sites[i] for i in shown], rotation=40, ha="right", rotation_mode="anchor")
