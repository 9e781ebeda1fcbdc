"""The sites that a model gets only when a call names them. Each function here returns a copy of the anatomy with them.

`modules.py` adds `pixels` and `module:PATH`, `wiring.py` the sites by which a block reads the residual stream, and
`classes.py` the `logits` of a dual encoder for some texts.
"""
