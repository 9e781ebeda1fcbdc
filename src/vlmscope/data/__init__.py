"""Samples, the files they come from, and rendered scenes."""

from vlmscope.data import scenes
from vlmscope.data.samples import Samples

__all__ = ["Samples", "scenes"]
