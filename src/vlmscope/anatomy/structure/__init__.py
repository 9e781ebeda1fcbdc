"""Find a model's sites in its module tree, without running it.

A `Site` (`site.py`) is a module's path, and what to take from that module. `sites.py` walks a family's towers in the
order in which they run, and `blocks.py` finds the parts of each block by the usual names of its modules.
`hook_names.py` gives each site TransformerLens's name, and `unembedding.py` finds the way from a block to the logits.
"""
