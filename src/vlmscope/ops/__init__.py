"""Ops: pure tensor functions that chain with `>>`. In a graph an op sees one sample's selected tokens at a time."""

from vlmscope.ops.answers import KL, LogitDiff, LogLikelihood, LogProbs, TopK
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
from vlmscope.ops.base import VALUES, Baseline, Op, Ref
from vlmscope.ops.custom import op
from vlmscope.ops.direction import Direction
from vlmscope.ops.edits import Add, Erase, Patch, ProjectOut, Replace, Zero
from vlmscope.ops.forms import Tokens
from vlmscope.ops.readouts import Dot, Mean, Norm, Score
from vlmscope.ops.shapes import Einsum, Rearrange, Reduce

__all__ = [
    "KL", "VALUES", "Add", "Alignment", "Baseline", "Direction", "Dot", "EffectiveRank", "Einsum", "Entropy", "Erase",
    "KeepPrincipal", "LogLikelihood", "LogProbs", "LogitDiff", "Mean", "MeanHead", "Norm", "Op", "Patch", "ProjectOut",
    "Rearrange", "Reduce", "Ref", "RemovePrincipal", "Replace", "Score", "SingularValues", "SpectralGap", "Spectrum",
    "Stationary", "Tokens", "TopK", "Zero", "op",
]  # fmt: skip
