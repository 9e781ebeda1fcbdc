"""Try a model as it is now, on a small input, before a call relies on it.

`rerun.py` shows what code it runs, `derivatives.py` holds its backward pass to finite differences, and `idle_sites.py`
disturbs a site to see whether the model makes any use of it.
"""
