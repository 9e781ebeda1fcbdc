"""An experiment as data: where, which tokens, what operation, what to measure."""

from vlmscope.graph.graph import Graph
from vlmscope.graph.nodes import Edit, Read
from vlmscope.graph.sweep import UNEDITED, Sweep

__all__ = ["UNEDITED", "Edit", "Graph", "Read", "Sweep"]
