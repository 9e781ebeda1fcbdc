"""Results to look at: a concept study as a self-contained page, and values drawn over a picture."""

from vlmscope.report.drawing import overlay
from vlmscope.report.page import write_report

__all__ = ["overlay", "write_report"]
