"""Each study, as a function of a tiny model and of what makes its samples, at the least that runs."""

import numpy as np

from support.planted import lit
from vlmscope import Edit, Graph, Sweep, ops, studies, tokens

CLEAN, OTHER, LOGITS = lit()[1], lit()[2], ops.LogitDiff(10, 11)
MASKS = [np.random.default_rng(seed).random((2, 2)) < 0.5 for seed in range(16)]


def studies_on(make):
    clean, other = make(twins=2)[1], make(twins=2)[2]
    contrast = Graph(Edit("logits", tokens.last | tokens.generated, ops.Contrast(other, Sweep("dose", [1, 2]))))
    return {
        "concept": lambda model: studies.concept_study(model, make(twins=6)),
        "probe steering": lambda model: studies.probe_steering(
            model, studies.concept_flow(model, make(twins=6)), strengths=[1], controls=2, max_new_tokens=2
        ),
        "spectra": lambda model: studies.attention_spectra(model, clean),
        "principal": lambda model: studies.principal_ablation(model, make(twins=6), doses=[1]),
        "reading": lambda model: studies.reading_vectors(model, make(twins=4), "honesty").scan(clean, max_new_tokens=2),
        "similarity": lambda model: studies.layer_similarity(model, clean),
        "lens": lambda model: studies.logit_lens(model, clean),
        "texts": lambda model: studies.judge_texts(
            model, make(), contrast, lambda text, row: len(text), max_new_tokens=3
        ),
        "tracing": lambda model: studies.causal_tracing(model, clean, other, LOGITS),
        "knockout": lambda model: studies.attention_knockout(model, clean, LOGITS),
        "circuit": lambda model: studies.circuit_faithfulness(
            studies.attribution(model, clean, other, LOGITS, steps=2), clean, other, controls=2
        ),
        "paths": lambda model: studies.path_patching(model, clean, other, LOGITS, "llm.1.v", 0),
        "alignment": lambda model: studies.alignment_search(model, make(twins=6), LOGITS, "llm.1", ranks=[1], epochs=1),
        "dense": lambda model: studies.dense_study(model, make(twins=8).assign(mask=MASKS), "mask", causal_samples=2),
    }


STUDIES = studies_on(lit)
