"""Sets of twins: pictures and clips that differ in one concept and in nothing else."""

from vlmscope.data.scenes.blanking import blanked
from vlmscope.data.scenes.categories import CATEGORIES
from vlmscope.data.scenes.crossing import crossings
from vlmscope.data.scenes.mirroring import mirrored
from vlmscope.data.scenes.reordering import frozen, reversed, shuffled
from vlmscope.data.scenes.sets import counterfactuals, pedestrians

__all__ = [
    "CATEGORIES",
    "blanked",
    "counterfactuals",
    "crossings",
    "frozen",
    "mirrored",
    "pedestrians",
    "reversed",
    "shuffled",
]
