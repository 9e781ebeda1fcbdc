"""Samples, the files they come from, and rendered scenes."""

from vlmscope.data import scenes
from vlmscope.data.clips import Clip
from vlmscope.data.samples import Samples

__all__ = ["Clip", "Samples", "scenes"]
