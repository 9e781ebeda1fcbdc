"""Probes, erasers and statistics: arrays in, arrays out."""

from vlmscope.fit.erasers import Eraser, fit_eraser
from vlmscope.fit.mlp import mlp_scores
from vlmscope.fit.probes import Probes
from vlmscope.fit.reading import reading_vector
from vlmscope.fit.training import fit_probes

__all__ = ["Eraser", "Probes", "fit_eraser", "fit_probes", "mlp_scores", "reading_vector"]
