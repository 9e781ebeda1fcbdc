"""From a graph and data to actions that have been checked on every sample.

`compiler.py` needs no data. It turns each point of the sweeps into *actions*, each one edit or read at one site, in the
model's order. `linking.py` gives each a *key*, which two actions share exactly when their results are equal.
`experiment.py` then joins the actions with the samples. It has `preflight.py` evaluate every selection on the token
tables (`picking.py`), so that whatever can be known to be wrong is refused before the model runs.
"""
