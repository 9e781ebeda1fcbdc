"""Representation engineering, and the account of it by the spectra of attention."""

from vlmscope.studies.repe.instructions import INSTRUCTIONS
from vlmscope.studies.repe.principal import PrincipalAblation, principal_ablation
from vlmscope.studies.repe.reading import ReadingVectors, reading_vectors
from vlmscope.studies.repe.scan import Scan
from vlmscope.studies.repe.similarity import LayerSimilarity, layer_similarity
from vlmscope.studies.repe.spectra import AttentionSpectra, attention_spectra

__all__ = [
    "INSTRUCTIONS", "AttentionSpectra", "LayerSimilarity", "PrincipalAblation", "ReadingVectors", "Scan",
    "attention_spectra", "layer_similarity", "principal_ablation", "reading_vectors",
]  # fmt: skip
