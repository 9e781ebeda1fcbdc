"""A study as a self-contained page."""

from vlmscope.report.page import write_report
from vlmscope.report.why_page import write_why

__all__ = ["write_report", "write_why"]
