"""Tools for watching a plain forward pass, with PyTorch's own hooks and no engine.

Every guess about a model is tested with these. `observe.py` records and changes activations, and `abridging.py` makes a
pass nearly free by leaving out its blocks. `precision.py` computes in float32 where rounding would blunt a test, and
`user_code.py` notes whose functions run, for the records of `reruns.py`. `memory.py` measures a device, and
`perturbation.py` tests a token geometry.
"""
