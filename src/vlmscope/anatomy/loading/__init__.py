"""Read a checkpoint and its processor.

`checkpoints.py` picks the class, the dtype and the device, and refuses what it can before any weight is read. A folder
that holds only a PEFT adapter goes through `adapters.py`. A checkpoint that brings its own code has no processor, so
`remote_code.py` makes one of a function, and `older_code.py` supplies what such code expects of transformers 4.
"""
