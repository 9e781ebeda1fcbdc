"""Notebook views. Whatever they show is escaped."""

from __future__ import annotations

import html
from typing import Any

import pandas as pd


def table_view(title: str, rows: Any, note: str = "") -> str:
    with pd.option_context("display.max_colwidth", 200):
        table = pd.DataFrame(rows).to_html(
            index=False, border=0, justify="left", na_rep="", max_rows=20, float_format="{:.3g}".format
        )
    return f"<b>{html.escape(title)}</b>{table}" + f"<small>{html.escape(note)}</small>" * bool(note)
