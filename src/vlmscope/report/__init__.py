"""A study as a self-contained page."""

from vlmscope.report.page import write_report

__all__ = ["write_report"]
