"""Notebook views, in which whatever is shown is escaped, and progress bars."""

from __future__ import annotations

import html
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import pandas as pd
from tqdm import TqdmWarning

with warnings.catch_warnings(category=TqdmWarning, action="ignore"):  # A notebook without widgets gets a text bar.
    from tqdm.auto import tqdm

T = TypeVar("T")
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left{postfix}"


def progress_bar(title: str, total: int, shown: bool, delay: float = 1) -> Any:
    """It appears only once the work has taken `delay` seconds, and leaves no trace."""
    return tqdm(desc=title, total=total, disable=not shown, delay=delay, leave=False, smoothing=0, bar_format=_BAR)


def table_view(title: str, rows: Any, note: str = "", most: int = 20) -> str:
    with pd.option_context("display.max_colwidth", 200):
        table = pd.DataFrame(rows).to_html(
            index=False, border=0, justify="left", na_rep="", max_rows=most, float_format="{:.3g}".format
        )
    return f"<b>{html.escape(title)}</b>{table}" + (f"<small>{html.escape(note)}</small>" if note else "")


def counted(title: str, items: Sequence[T]) -> Iterator[T]:
    """Yield the items, under a bar that counts them."""
    with progress_bar(title, len(items), shown=True) as bar:
        for item in items:
            yield item
            bar.update()
