"""Whether a value or a model is still what it was, on which the cache and the stores rest.

`digests.py` names any value by its content, with `checksums.py` for tensors. `model_state.py` digests a model's weights
and what a small rerun of it gives. `following.py` notices the changes for which a model must be wrapped again.
"""
