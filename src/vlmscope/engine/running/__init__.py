"""The host's side of running an experiment, around the interpreter in `runtime/`.

`batches.py` is the loop over batches, which builds the next job meanwhile and makes passes smaller if memory runs out.
`tracing.py` lets nnsight into the model for just that long. `progress.py` counts, and `heap.py` gives memory back.
"""
