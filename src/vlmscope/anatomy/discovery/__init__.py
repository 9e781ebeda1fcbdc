"""Make a family for a model that has none, of what real forward passes show.

`towers.py` guesses the lists of blocks from the module tree. `confirmation.py` keeps only the sites that a pair of
passes bears out (`pairs.py`), with `block_parts.py` for those inside a block, and returns a finished family. Its
geometry is `measured_geometry.py`: `coordinates.py` sends ramps through the processor to see where each input value
came from, and `measuring.py` follows those to the tokens.
"""
