"""Ops: pure tensor functions that chain with `>>`. In a graph an op sees one sample's selected tokens at a time."""

from vlmscope.ops.answers import KL, LogitDiff, LogLikelihood, LogProbs, LogSoftmax, TopK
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
from vlmscope.ops.attribution import Attribution, TimesActivation
from vlmscope.ops.autoencoders import AblateLatents, ClampLatents, Latents, Reconstruct, SteerLatents
from vlmscope.ops.base import VALUES, Baseline, Op, Ref, Run
from vlmscope.ops.custom import op
from vlmscope.ops.direction import Direction
from vlmscope.ops.edits import Add, Displace, Drop, Erase, Patch, ProjectOut, Replace, Scale, Zero
from vlmscope.ops.forms import Tokens
from vlmscope.ops.learn import Learn
from vlmscope.ops.logits import Contrast, Lens
from vlmscope.ops.readouts import Dot, Mean, Norm, Score, Sum
from vlmscope.ops.sae import load_sae
from vlmscope.ops.shapes import Einsum, Rearrange, Reduce

__all__ = [
    "KL", "VALUES", "AblateLatents", "Add", "Alignment", "Attribution", "Baseline", "ClampLatents", "Contrast",
    "Direction", "Displace", "Dot", "Drop", "EffectiveRank", "Einsum", "Entropy", "Erase", "KeepPrincipal", "Latents",
    "Learn", "Lens", "LogLikelihood", "LogProbs", "LogSoftmax", "LogitDiff", "Mean", "MeanHead", "Norm", "Op", "Patch",
    "ProjectOut", "Rearrange", "Reconstruct", "Reduce", "Ref", "RemovePrincipal", "Replace", "Run", "Scale", "Score",
    "SingularValues", "SpectralGap", "Spectrum", "Stationary", "SteerLatents", "Sum", "TimesActivation", "Tokens",
    "TopK", "Zero", "load_sae", "op",
]  # fmt: skip
