"""What every study's result offers: a table, a sentence, a plot, a summary and a notebook view, in one style."""

from __future__ import annotations

import base64
import html
import io
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from noto_cjk_sans_otc import FONT_PATH

from vlmscope import RemoteError, Samples
from vlmscope.fit.significance import ALPHA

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
    """A study's result. A subclass gives it a `title`, a `table`, a `sentence` and a `draw`."""

    title: ClassVar[str]
    if TYPE_CHECKING:

        @property
        def table(self) -> pd.DataFrame:
            """Its numbers."""

    @property
    def sentence(self) -> str:
        """What the numbers say."""
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """For JSON: the table, and every attribute that is a number, a text, an estimate or a tuple of those."""
        facts = {name: value for name, value in vars(self).items() if isinstance(value, str | float | int | tuple)}
        return facts | {"table": self.table.reset_index(drop=not any(self.table.index.names)).to_dict("records")}

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of its panels."""
        return 1, self.panels

    @property
    def size(self) -> tuple[float, float]:
        """Of its own figure, in inches."""
        return 9, 0.6 + 2.6 * self.grid[0]

    @property
    def panels(self) -> int:
        return 1 if type(self).grid is Finding.grid else math.prod(self.grid)

    def draw(self, axes: list[Axes]) -> None:
        raise NotImplementedError

    def plot(self, ax: Any = None) -> Figure:
        """Draw on a new figure, or on `ax`: as many axes as there are `panels`."""
        with canvas(ax, self.grid, self.size) as axes:
            self.draw(axes)
        return axes[0].figure

    def png(self) -> bytes:
        return as_png(self.plot())

    def _repr_html_(self) -> str:
        picture = f'<img width="765" src="data:image/png;base64,{base64.b64encode(self.png()).decode()}">'
        return f"<h4>{self.title}</h4>{picture}<p>{html.escape(self.sentence)}</p>"

    def __repr__(self) -> str:
        return self.sentence


@dataclass(frozen=True, repr=False)
class Test(Finding):
    """A finding that makes a claim. Its sentence is written from `significant`."""

    p: float
    """Corrected for whatever the study chose among. It is 1 where the samples allow no test."""

    __test__ = False  # pytest would take it for a test of its own.

    @property
    def significant(self) -> bool:
        return bool(self.p <= ALPHA)

    def judged(self, claim: str, otherwise: str) -> str:
        """One of two clauses, with the p-value."""
        return f"{claim if self.significant else otherwise} (p = {self.p:.2g})"

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"significant": self.significant}


@dataclass(frozen=True, repr=False)
class Study:
    """Several findings on one model and data. Each of its `sections` is an attribute, which is None if it is absent."""

    findings: dict[str, Any]
    skipped: dict[str, str]
    """Why a finding is absent."""

    sections: ClassVar[tuple[str, ...]] = ()

    def __getattr__(self, name: str) -> Any:
        return self.findings.get(name) if name in self.sections else self.__getattribute__(name)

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


def run_sections(
    found: dict[str, Any], sections: Mapping[str, tuple[str, Callable[[], Any]]], say: Callable[[str], None]
) -> tuple[dict[str, Any], dict[str, str]]:
    """A study's findings and what it skipped. Each section is announced, and one that fails loses no other."""
    skipped = {}
    for name, (doing, section) in sections.items():
        say(doing)
        try:
            found = found | {name: section()}
        except RemoteError:
            raise  # Every later section would meet it too, and a study resumes.
        except Exception as error:
            skipped[name] = str(error) if isinstance(error, ValueError) else repr(error)
            say(f"That could not be done: {skipped[name]}")
    return found, skipped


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
