"""Where a model's sites are, and what its tokens are.

An `Anatomy` is a loaded model as the engine needs to know it, and a `Feed` is some data as that model takes it. Both
rest on the model's `Family`, which has its module paths and a function from processed inputs to tokens. A model type
has a file in `families/`, or else its family is discovered from forward passes.

Each of these uses only those after it:

- `checks/` and `added_sites/` try an anatomy out, and extend it for one call.
- `feeding/` turns samples into batches with their token tables.
- `anatomy.py` puts the rest together. `options.py` has what varies between its uses, and what all of them remember.
- `discovery/` finds the family of a model that has none, and `loading/` reads a checkpoint.
- `inputs/` drives a model's processor, and `observing/` watches a plain forward pass.
- `structure/` finds the sites in a module tree.
- `families/` declares each model type, in the terms of `family.py` and `geometry.py`.
- `tolerances.py` says how exact every check of a model is.
"""

from vlmscope.anatomy.anatomy import Anatomy, Hosting
from vlmscope.anatomy.family import Family, Processed, Tower
from vlmscope.anatomy.feeding.feed import Feed
from vlmscope.anatomy.inputs.tables import Encoded
from vlmscope.anatomy.shortcuts import Shortcuts
from vlmscope.anatomy.structure.blocks import BlockSite
from vlmscope.anatomy.structure.site import Site

__all__ = ["Anatomy", "BlockSite", "Encoded", "Family", "Feed", "Hosting", "Processed", "Shortcuts", "Site", "Tower"]
