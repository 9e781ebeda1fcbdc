"""A graph's edits and selections, for a forward pass that someone else runs.

`hooks.py` plans the edits for one batch, and returns them as functions of whole activations. `edited_model.py` makes a
plain transformers model carry them. `selected.py` gives a selector's tokens to the user's own trace or hook.
"""
