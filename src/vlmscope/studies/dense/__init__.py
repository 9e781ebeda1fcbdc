"""Studies of a per-pixel property, such as boundaries or depth, with a label for every visual token."""

from vlmscope.studies.dense.ablation import DenseAblation, dense_ablation
from vlmscope.studies.dense.erasing import Erasure, erasure
from vlmscope.studies.dense.profile import DenseProfile, dense_profile
from vlmscope.studies.dense.retaining import Retention, retention
from vlmscope.studies.dense.study import DenseStudy, dense_study

__all__ = [
    "DenseAblation", "DenseProfile", "DenseStudy", "Erasure", "Retention",
    "dense_ablation", "dense_profile", "dense_study", "erasure", "retention",
]  # fmt: skip
