"""Values drawn over the picture that they belong to, as a figure or as a page to explore, and the figures' style."""

from vlmscope.display.explorer import Explorer, explore
from vlmscope.display.overlays import overlay

__all__ = ["Explorer", "explore", "overlay"]
