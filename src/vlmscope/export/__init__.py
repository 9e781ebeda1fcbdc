"""Build an edited model's edits into its weights, and save those for plain transformers.

An edit that treats every token alike and is affine, `h -> A h + c`, can be merged with a linear layer beside it: the
one that reads the site, or the one that writes it. `affine.py` turns the edits into such maps, `layers.py` finds the
layers, and `folding.py` decides which map goes into which. `checkpoints.py` writes the new weights, whole or as a LoRA.
`saving.py` does all that in a draft folder, which it loads again and compares with the edited model before it keeps it.
`destination.py` then moves the draft into place.
"""

from vlmscope.export.saving import Export, save_pretrained

__all__ = ["Export", "save_pretrained"]
