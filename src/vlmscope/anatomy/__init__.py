"""Where a model's sites are, and what its tokens are."""

from vlmscope.anatomy.anatomy import Anatomy
from vlmscope.anatomy.feed import Batch, Feed
from vlmscope.anatomy.sites import Site

__all__ = ["Anatomy", "Batch", "Feed", "Site"]
