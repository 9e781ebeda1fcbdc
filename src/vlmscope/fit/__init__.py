"""Probes and statistics: arrays in, arrays out."""

from vlmscope.fit.probes import Probes
from vlmscope.fit.training import fit_probes

__all__ = ["Probes", "fit_probes"]
