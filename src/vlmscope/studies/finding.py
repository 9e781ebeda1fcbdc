"""What every study's result offers: a table, a sentence, a plot, a summary and a notebook view, in one style."""

from __future__ import annotations

import base64
import html
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vlmscope import Explorer, RemoteError, Samples
from vlmscope.display.figures import as_png, canvas
from vlmscope.fit.significance import ALPHA


class Finding:
    """The base class of a study's result, which has a table, a sentence, a plot and a notebook view.

    A subclass gives it a `title`, a `table`, a `sentence` and a `draw(axes)`.
    """

    title: ClassVar[str]
    if TYPE_CHECKING:

        @property
        def table(self) -> pd.DataFrame:
            """Its numbers."""

    @property
    def sentence(self) -> str:
        """What the numbers say."""
        return " ".join(self.statements())

    def statements(self) -> Iterator[str]:
        """Say what the numbers show. A subclass defines either this or `sentence`.

        Yields:
            Each whole sentence of `sentence`.
        """
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """Gather its numbers for JSON.

        Returns:
            The table as a list of rows, and every attribute that is a number, a text, an estimate or a tuple of those.
        """
        facts = {name: value for name, value in vars(self).items() if isinstance(value, str | float | int | tuple)}
        return facts | {"table": self.table.reset_index(drop=not any(self.table.index.names)).to_dict("records")}

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of its panels."""
        return 1, self.panels

    @property
    def size(self) -> tuple[float, float]:
        """The width and height of its own figure, in inches."""
        return 9, 0.6 + 2.6 * self.grid[0]

    @property
    def panels(self) -> int:
        """The number of its panels, if they make one row."""
        return 1

    def draw(self, axes: list[Axes]) -> None:
        """Draw the panels. A subclass defines this, and users call `plot`.

        Args:
            axes: One for each panel of `grid`.
        """
        raise NotImplementedError

    def plot(self, ax: Any = None) -> Figure:
        """Draw its figure.

        Args:
            ax: As many matplotlib axes as there are panels. By default, those of a new figure.

        Returns:
            The figure.
        """
        with canvas(ax, self.grid, self.size) as axes:
            self.draw(axes)
        return axes[0].figure

    def _png(self) -> bytes:
        return as_png(self.plot())

    def _repr_html_(self) -> str:
        picture = f'<img width="765" src="data:image/png;base64,{base64.b64encode(self._png()).decode()}">'
        return f"<h4>{self.title}</h4>{picture}<p>{html.escape(self.sentence)}</p>"

    def __repr__(self) -> str:
        return self.sentence


@dataclass(frozen=True, repr=False)
class Test(Finding):
    """The base class of a finding that makes a claim. Its sentence is written from `significant`.

    Attributes:
        p: The p-value, corrected for whatever the study chose among. It is 1 where the samples allow no test.
    """

    p: float

    __test__ = False  # pytest would take it for a test of its own.

    @property
    def significant(self) -> bool:
        """Whether p is at most 0.05."""
        return bool(self.p <= ALPHA)

    def judged(self, claim: str, otherwise: str) -> str:
        """Choose the wording that the test supports.

        Args:
            claim: The clause for a significant result.
            otherwise: The clause for any other.

        Returns:
            That clause, followed by the p-value.
        """
        return f"{claim if self.significant else otherwise} (p = {self.p:.2g})"

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"significant": self.significant}


@dataclass(frozen=True, repr=False)
class Study:
    """The base class of several findings on one model and data. A section that is absent is None.

    Attributes:
        findings: Each section's finding, by name.
        skipped: Why a finding is absent.
        explorer: What the probes make of each token of a few test pictures.
    """

    findings: dict[str, Any]
    skipped: dict[str, str]
    explorer: Explorer | None

    sections: ClassVar[tuple[str, ...]] = ()

    def __getattr__(self, name: str) -> Any:
        return self.findings.get(name) if name in self.sections else self.__getattribute__(name)

    def summary(self) -> dict[str, Any]:
        """Gather the contents of `summary.json`.

        Returns:
            How it was run, and each finding's sentence and numbers.
        """
        raise NotImplementedError

    def _summarised(self, read: xr.DataArray, data: Samples, facts: dict[str, Any]) -> dict[str, Any]:
        origin = {name: value for name, value in read.attrs.items() if name != "graph"}
        sections = {name: {"sentence": finding.sentence} | finding.summary() for name, finding in self.findings.items()}
        return origin | facts | sections | {"samples": pd.DataFrame(data.coordinates()).to_dict("records")}

    def _repr_html_(self) -> str:
        return "".join(finding._repr_html_() for finding in self.findings.values())


def run_sections(
    findings: dict[str, Any], sections: Mapping[str, tuple[str, Callable[[], Any]]], say: Callable[[str], None]
) -> tuple[dict[str, Any], dict[str, str], Explorer | None]:
    """Announce and run each section, and return the findings and what was skipped. One that fails loses no other."""
    findings = dict(findings)
    skipped = {}
    for name, (doing, section) in sections.items():
        say(doing)
        try:
            findings[name] = section()
        except RemoteError:
            raise  # Every later section would meet it too, and a study resumes.
        except Exception as error:
            skipped[name] = str(error) if isinstance(error, ValueError) else repr(error)
            say(f"That could not be done: {skipped[name]}")
    explorer = findings.pop("explorer", None)
    return findings, skipped, explorer
