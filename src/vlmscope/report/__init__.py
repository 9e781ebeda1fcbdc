"""Results to look at: a study as a self-contained page, and values drawn over a picture."""

from vlmscope.report.page import write_report
from vlmscope.studies.toolkit import overlay

__all__ = ["overlay", "write_report"]
