"""Make a family for a model that has none, of what real forward passes show.

`towers.py` guesses the lists of blocks from the module tree. `confirmation.py` keeps only the sites that a pass bears
out, with `block_parts.py` for those inside a block. For the geometry, `coordinates.py` sends ramps through the
processor to see where each input value came from, and `measuring.py` follows those to the tokens.
"""
