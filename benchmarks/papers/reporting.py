"""What the paper scripts share: printing a table or a finding, and keeping its numbers and its figure."""

import json
import time
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from vlmscope.report.files import plain
from vlmscope.studies.toolkit import Finding


class Log:
    """The JSON file is rewritten after each entry, so that a run which is cut short keeps what it has found."""

    def __init__(self, numbers: Path, figures: Path | None) -> None:
        self.file, self.figures, self.start = numbers, figures, time.monotonic()
        self.numbers: dict[str, Any] = {}
        for folder in filter(None, [numbers.parent, figures]):
            folder.mkdir(parents=True, exist_ok=True)

    def keep(self, **numbers: Any) -> None:
        self.numbers |= numbers
        self.file.write_text(json.dumps(plain(self.numbers), indent=1))

    def say(self, title: str, text: str) -> None:
        print(f"\n{title} ({(time.monotonic() - self.start) / 60:.1f} min so far)\n{text}", flush=True)

    def table(self, title: str, table: pd.DataFrame) -> None:
        self.say(title, table.to_string(float_format=_number, na_rep=""))
        self.keep(**{title: table.reset_index().to_dict("records")})

    def finding(self, name: str, finding: Finding) -> None:
        self.say(name, finding.sentence)
        self.keep(**{name: {"sentence": finding.sentence} | finding.summary()})
        self.figure(name, finding.plot())

    def figure(self, name: str, figure: Figure) -> None:
        if self.figures:
            figure.savefig(self.figures / f"{name}.png", dpi=110)
        plt.close(figure)


def _number(value: float) -> str:
    return f"{value:.1e}" if 1e-9 < abs(value) < 1e-3 else f"{value:.4f}"
