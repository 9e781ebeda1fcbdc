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
from vlmscope.studies.flow import (
    ConceptCosines,
    ConceptFlow,
    Diagnosis,
    FlowComparison,
    ModelAnswers,
    ProbeSteering,
    ProbeTransfer,
    compare_flows,
    concept_cosines,
    concept_flow,
    diagnose,
    model_answers,
    probe_steering,
    probe_transfer,
)
from vlmscope.studies.locate import (
    AttentionKnockout,
    CausalTrace,
    LogitLens,
    attention_knockout,
    causal_tracing,
    logit_lens,
)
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
    "INSTRUCTIONS", "AttentionKnockout", "AttentionSpectra", "CausalTrace", "ConceptCosines", "ConceptFlow",
    "ConceptStudy", "DenseAblation", "DenseProfile", "DenseStudy", "Diagnosis", "DoseResponse", "Erasure",
    "FlowComparison", "LayerProfile", "LayerSimilarity", "LogitLens", "ModelAnswers", "PatchDecay", "PrincipalAblation",
    "ProbeSteering", "ProbeTransfer", "ReadingVectors", "Retention", "Scan", "SpectralGaps", "Steering",
    "attention_knockout", "attention_spectra", "causal_tracing", "compare_flows", "concept_cosines", "concept_flow",
    "concept_study", "dense_ablation", "dense_profile", "dense_study", "diagnose", "dose_response", "erasure",
    "layer_profile", "layer_similarity", "logit_lens", "model_answers", "patch_decay", "principal_ablation",
    "probe_steering", "probe_transfer", "reading_vectors", "retention", "spectral_gaps", "steering",
]  # fmt: skip
