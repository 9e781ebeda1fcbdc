"""Experiments with their controls, one call each, written with the public API alone."""

from vlmscope.studies.concept import ConceptStudy, concept_study
from vlmscope.studies.dense import (
    DenseAblation,
    DenseProfile,
    DenseStudy,
    Erasure,
    Retention,
    dense_ablation,
    dense_profile,
    dense_study,
    erasure,
    retention,
)  # fmt: skip
from vlmscope.studies.dose import DoseResponse, dose_response
from vlmscope.studies.patching import PatchDecay, patch_decay
from vlmscope.studies.profile import LayerProfile, layer_profile
from vlmscope.studies.repe import (
    INSTRUCTIONS,
    AttentionSpectra,
    LayerSimilarity,
    PrincipalAblation,
    ReadingVectors,
    Scan,
    attention_spectra,
    layer_similarity,
    principal_ablation,
    reading_vectors,
)  # fmt: skip
from vlmscope.studies.spectra import SpectralGaps, spectral_gaps
from vlmscope.studies.steer import Steering, steering

__all__ = [
    "INSTRUCTIONS", "AttentionSpectra", "ConceptStudy", "DenseAblation", "DenseProfile", "DenseStudy", "DoseResponse",
    "Erasure", "LayerProfile", "LayerSimilarity", "PatchDecay", "PrincipalAblation", "ReadingVectors", "Retention",
    "Scan", "SpectralGaps", "Steering",
    "attention_spectra", "concept_study", "dense_ablation", "dense_profile", "dense_study", "dose_response", "erasure",
    "layer_profile", "layer_similarity", "patch_decay", "principal_ablation", "reading_vectors", "retention",
    "spectral_gaps", "steering",
]  # fmt: skip
