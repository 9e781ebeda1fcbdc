"""Values drawn over the picture that they belong to, as a figure or as a page to explore, and the figures' style."""

from vlmscope.display.explorer import explore
from vlmscope.display.explorer_view import Explorer
from vlmscope.display.overlays import overlay

__all__ = ["Explorer", "explore", "overlay"]
