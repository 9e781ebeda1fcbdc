"""Ops: pure tensor functions that chain with `>>`. In a graph an op sees one sample's selected tokens at a time."""

from vlmscope.ops.answers import LogitDiff, LogProbs, TopK
from vlmscope.ops.attention import (
    Alignment,
    EffectiveRank,
    Entropy,
    KeepPrincipal,
    MeanHead,
    RemovePrincipal,
    SingularValues,
    SpectralGap,
    Spectrum,
    Stationary,
)  # fmt: skip
from vlmscope.ops.base import VALUES, Op, Ref
from vlmscope.ops.custom import op
from vlmscope.ops.direction import Direction
from vlmscope.ops.edits import Add, Erase, Patch, ProjectOut, Replace, Zero
from vlmscope.ops.readouts import Dot, Mean, Norm, Score
from vlmscope.ops.shapes import Einsum, Rearrange, Reduce

__all__ = [
    "VALUES", "Add", "Alignment", "Direction", "Dot", "EffectiveRank", "Einsum", "Entropy", "Erase", "KeepPrincipal",
    "LogProbs", "LogitDiff", "Mean", "MeanHead", "Norm", "Op", "Patch", "ProjectOut", "Rearrange", "Reduce", "Ref",
    "RemovePrincipal", "Replace", "Score", "SingularValues", "SpectralGap", "Spectrum", "Stationary", "TopK", "Zero",
    "op",
]  # fmt: skip
