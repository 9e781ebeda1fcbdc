"""A tower's residual stream as a sum of what its components write, and the edges from those to what reads it later.

`parts.py` lists the writers and the readers. The engine runs the model and leaves their activations and gradients on
the device, where `edges.py` and `direct.py` multiply them with each other and with the blocks' weights.
"""

from vlmscope.stream.direct import direct_effects
from vlmscope.stream.edges import Edges

__all__ = ["Edges", "direct_effects"]
