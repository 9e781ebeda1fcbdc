"""Where a model's sites are, and what its tokens are."""

from vlmscope.anatomy.anatomy import Anatomy, Hosting
from vlmscope.anatomy.blocks import BlockSite
from vlmscope.anatomy.family import Family, Processed, Tower
from vlmscope.anatomy.feed import Feed
from vlmscope.anatomy.shortcuts import Shortcuts
from vlmscope.anatomy.site import Site
from vlmscope.anatomy.tables import Encoded

__all__ = ["Anatomy", "BlockSite", "Encoded", "Family", "Feed", "Hosting", "Processed", "Shortcuts", "Site", "Tower"]
