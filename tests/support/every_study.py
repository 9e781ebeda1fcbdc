"""Each study, as a function of a tiny model, at the least that runs."""

import numpy as np

from support.planted import lit
from vlmscope import Edit, Graph, Sweep, ops, studies, tokens

CLEAN, OTHER, LOGITS = lit()[1], lit()[2], ops.LogitDiff(10, 11)
MASKS = [np.random.default_rng(seed).random((2, 2)) < 0.5 for seed in range(16)]
STUDIES = {
    "concept": lambda model: studies.concept_study(model, lit(twins=6)),
    "probe steering": lambda model: studies.probe_steering(
        model, studies.concept_flow(model, lit(twins=6)), strengths=[1], controls=2, max_new_tokens=2
    ),
    "spectra": lambda model: studies.attention_spectra(model, CLEAN),
    "principal": lambda model: studies.principal_ablation(model, lit(twins=6), doses=[1]),
    "reading": lambda model: studies.reading_vectors(model, lit(twins=4), "honesty").scan(CLEAN, max_new_tokens=2),
    "similarity": lambda model: studies.layer_similarity(model, CLEAN),
    "lens": lambda model: studies.logit_lens(model, CLEAN),
    "texts": lambda model: studies.judge_texts(
        model,
        lit(),
        Graph(Edit("logits", tokens.last | tokens.generated, ops.Contrast(OTHER, Sweep("dose", [1, 2])))),
        lambda text, row: len(text),
        max_new_tokens=3,
    ),
    "tracing": lambda model: studies.causal_tracing(model, CLEAN, OTHER, LOGITS),
    "knockout": lambda model: studies.attention_knockout(model, CLEAN, LOGITS),
    "circuit": lambda model: studies.circuit_faithfulness(
        studies.attribution(model, CLEAN, OTHER, LOGITS, steps=2), CLEAN, OTHER, controls=2
    ),
    "paths": lambda model: studies.path_patching(model, CLEAN, OTHER, LOGITS, "llm.1.v", 0),
    "alignment": lambda model: studies.alignment_search(model, lit(twins=6), LOGITS, "llm.1", ranks=[1], epochs=1),
    "dense": lambda model: studies.dense_study(model, lit(twins=8).assign(mask=MASKS), "mask", causal_samples=2),
}
