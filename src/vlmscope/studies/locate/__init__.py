"""Where in the picture and the model is an answer made? The logit lens, causal tracing and attention knockout."""

from vlmscope.studies.locate.knockout import AttentionKnockout, attention_knockout
from vlmscope.studies.locate.logit_lens import LogitLens, logit_lens
from vlmscope.studies.locate.tracing import CausalTrace, causal_tracing

__all__ = ["AttentionKnockout", "CausalTrace", "LogitLens", "attention_knockout", "causal_tracing", "logit_lens"]
