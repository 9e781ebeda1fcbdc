"""An experiment as data: where, which tokens, what operation, what to measure."""

from vlmscope.graph.graph import Graph
from vlmscope.graph.nodes import Edit, Grad, Read
from vlmscope.graph.sweep import UNEDITED, Sweep

__all__ = ["UNEDITED", "Edit", "Grad", "Graph", "Read", "Sweep"]
