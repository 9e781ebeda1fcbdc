"""From what the interpreter read to labelled arrays, in memory or in a store.

`arrays.py` gathers a batch's values by read, and a sink (`sinks.py`) keeps them in memory or writes them to a store
(`store.py`). `results.py` adds the coordinates. A store is served only if `identity.py` finds it to be of this
experiment and `integrity.py` finds it whole, and `migration.py` opens those of earlier releases.
"""
