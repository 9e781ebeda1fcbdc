"""Experiments with their controls, one call each, written with the public API and `studies.toolkit` alone."""

from vlmscope.studies import toolkit
from vlmscope.studies.attention.gaps import SpectralGaps, spectral_gaps
from vlmscope.studies.attention.principal import PrincipalAblation, principal_ablation
from vlmscope.studies.attention.spectra import AttentionSpectra, attention_spectra
from vlmscope.studies.causal.ablation import DoseResponse, dose_response
from vlmscope.studies.causal.alignment import AlignmentSearch, alignment_search
from vlmscope.studies.causal.attribution import Attribution, attribution
from vlmscope.studies.causal.direct import DirectAttribution, direct_attribution
from vlmscope.studies.causal.edges import EdgeAttribution, edge_attribution
from vlmscope.studies.causal.erasure import Erasure, erasure
from vlmscope.studies.causal.experts import ExpertUsage, expert_usage
from vlmscope.studies.causal.faithfulness import CircuitEvaluation, Faithfulness, circuit_faithfulness, evaluate_circuit
from vlmscope.studies.causal.frame_order import FrameOrder, frame_order
from vlmscope.studies.causal.heads import head_patching, path_patching
from vlmscope.studies.causal.knockout import AttentionKnockout, attention_knockout
from vlmscope.studies.causal.patching import Retention, patch_decay, retention
from vlmscope.studies.causal.probe_steering import ProbeSteering, probe_steering
from vlmscope.studies.causal.ranking import Components
from vlmscope.studies.causal.side_effects import SideEffects, side_effects
from vlmscope.studies.causal.steering import Steering, steering
from vlmscope.studies.causal.token_ablation import DenseAblation, dense_ablation
from vlmscope.studies.causal.tracing import CausalTrace, causal_tracing
from vlmscope.studies.concept import ConceptStudy, concept_study
from vlmscope.studies.dense import DenseStudy, dense_study
from vlmscope.studies.explaining.map_scores import MapScores, score_maps
from vlmscope.studies.explaining.saliency import saliency_map
from vlmscope.studies.explaining.why import Why, why
from vlmscope.studies.probing.answers import ModelAnswers, model_answers
from vlmscope.studies.probing.comparison import FlowComparison, compare_flows
from vlmscope.studies.probing.concept_flow import ConceptFlow, concept_flow
from vlmscope.studies.probing.diagnosis import Diagnosis, diagnose
from vlmscope.studies.probing.profile import LayerProfile, layer_profile
from vlmscope.studies.probing.token_probes import DenseProfile, dense_profile
from vlmscope.studies.probing.transfer import ConceptCosines, ProbeTransfer, concept_cosines, probe_transfer
from vlmscope.studies.representations.instructions import INSTRUCTIONS
from vlmscope.studies.representations.latents import LatentPatches, latent_patches
from vlmscope.studies.representations.logit_lens import LogitLens, logit_lens
from vlmscope.studies.representations.reading import ReadingVectors, reading_vectors
from vlmscope.studies.representations.scan import Scan
from vlmscope.studies.representations.similarity import LayerSimilarity, layer_similarity
from vlmscope.studies.texts.chair import chair
from vlmscope.studies.texts.judging import JudgedTexts, judge_texts

__all__ = [
    "INSTRUCTIONS", "AlignmentSearch", "AttentionKnockout", "AttentionSpectra", "Attribution", "CausalTrace",
    "CircuitEvaluation", "Components", "ConceptCosines", "ConceptFlow", "ConceptStudy", "DenseAblation", "DenseProfile",
    "DenseStudy", "Diagnosis", "DirectAttribution", "DoseResponse", "EdgeAttribution", "Erasure", "ExpertUsage",
    "Faithfulness", "FlowComparison", "FrameOrder", "JudgedTexts", "LatentPatches", "LayerProfile", "LayerSimilarity",
    "LogitLens", "MapScores", "ModelAnswers", "PrincipalAblation", "ProbeSteering", "ProbeTransfer", "ReadingVectors",
    "Retention", "Scan", "SideEffects", "SpectralGaps", "Steering", "Why", "alignment_search", "attention_knockout",
    "attention_spectra", "attribution", "causal_tracing", "chair", "circuit_faithfulness", "compare_flows",
    "concept_cosines", "concept_flow", "concept_study", "dense_ablation", "dense_profile", "dense_study", "diagnose",
    "direct_attribution", "dose_response", "edge_attribution", "erasure", "evaluate_circuit", "expert_usage",
    "frame_order", "head_patching", "judge_texts", "latent_patches", "layer_profile", "layer_similarity", "logit_lens",
    "model_answers", "patch_decay", "path_patching", "principal_ablation", "probe_steering", "probe_transfer",
    "reading_vectors", "retention", "saliency_map", "score_maps", "side_effects", "spectral_gaps", "steering",
    "toolkit", "why",
]  # fmt: skip
