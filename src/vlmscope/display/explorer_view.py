"""The explorer as a value: one page, which a notebook shows in a frame. Its scripts are in `page/`."""

from __future__ import annotations

import html
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
import xxhash
from jinja2.utils import htmlsafe_json_dumps

_VIEW = re.compile('(?<=<script id="view" type="application/json">)[^<]*')


@dataclass(frozen=True, repr=False)
class Explorer:
    """What `explore` returns. A notebook shows it, and it needs neither Python nor a network after that."""

    html: str
    """The whole page."""
    height: int = 800
    """Of its frame in pixels, in a notebook that does not let the frame fit itself to the page."""

    def save(self, path: str | Path) -> None:
        """Write the page to a file.

        Args:
            path: Where to write it, such as "attention.html".
        """
        Path(path).write_text(self.html, encoding="utf-8")

    def showing(self, view: Mapping[str, Any]) -> Explorer:
        """Make the page open at a certain view.

        Args:
            view: The choices, as the page's button "Copy code" writes them.

        Returns:
            The new explorer.
        """
        return replace(self, html=_VIEW.sub(lambda _: htmlsafe_json_dumps(dict(view)), self.html, count=1))

    def _repr_html_(self) -> str:
        attributes = {
            "title": "Explorer",
            "sandbox": "allow-scripts allow-downloads",
            "style": f"width: 100%; height: {self.height}px; border: 0",
            "data-key": f"vlmscope-{xxhash.xxh64_hexdigest(self.html.encode())}",
            "onload": resources.files("vlmscope.display").joinpath("page/frame.js").read_text(encoding="utf-8"),
            "srcdoc": self.html,
        }
        written = " ".join(f'{name}="{html.escape(value)}"' for name, value in attributes.items())
        return f"<iframe {written}></iframe>"

    def __repr__(self) -> str:
        return f"Explorer({len(self.html) / 1e6:.1f} MB: show it in a notebook, or call .save('explorer.html'))"


def explorer_of(samples: list[dict[str, Any]], title: str, model_name: str, call: str) -> Explorer:
    """`call` is the code that has made the explorer, to which the page adds its view."""
    colours = {
        name: matplotlib.colormaps[name](np.arange(256), bytes=True)[:, :3].tolist() for name in ("viridis", "RdBu")
    }
    content = {"samples": samples, "colours": colours, "model": model_name, "call": call}
    templates = jinja2.Environment(loader=jinja2.PackageLoader("vlmscope.display", "page"), autoescape=True)
    return Explorer(templates.get_template("explorer.html.j2").render(title=title, content=content))
