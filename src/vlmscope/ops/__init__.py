"""Ops: pure tensor functions that chain with `>>`. In a graph an op sees one sample's selected tokens at a time."""

from vlmscope.ops.answers import LogitDiff, LogProbs, TopK
from vlmscope.ops.base import Op, Ref
from vlmscope.ops.custom import op
from vlmscope.ops.direction import Direction
from vlmscope.ops.edits import Add, Erase, Patch, ProjectOut, Replace, Zero
from vlmscope.ops.readouts import Dot, Mean, Norm, Score, SpectralGap, Spectrum
from vlmscope.ops.shapes import Einsum, Rearrange, Reduce

__all__ = [
    "Add", "Direction", "Dot", "Einsum", "Erase", "LogProbs", "LogitDiff", "Mean", "Norm", "Op", "Patch", "ProjectOut",
    "Rearrange", "Reduce", "Ref", "Replace", "Score", "SpectralGap", "Spectrum", "TopK", "Zero", "op",
]  # fmt: skip
