"""A concept study as a self-contained page, with its numbers beside it as JSON."""

from vlmscope.report.page import write_report

__all__ = ["write_report"]
