"""Experiments with their controls, one call each, written with the public API alone."""

from vlmscope.studies.concept import ConceptStudy, concept_study
from vlmscope.studies.dose import DoseResponse, dose_response
from vlmscope.studies.patching import PatchDecay, patch_decay
from vlmscope.studies.profile import LayerProfile, layer_profile
from vlmscope.studies.spectra import SpectralGaps, spectral_gaps
from vlmscope.studies.steer import Steering, steering

__all__ = [
    "ConceptStudy", "DoseResponse", "LayerProfile", "PatchDecay", "SpectralGaps", "Steering",
    "concept_study", "dose_response", "layer_profile", "patch_decay", "spectral_gaps", "steering",
]  # fmt: skip
