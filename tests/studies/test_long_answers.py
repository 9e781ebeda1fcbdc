"""Every study that takes an answer takes one of several tokens."""

import pandas as pd
import pytest

from support.every_study import CLEAN, MASKS, OTHER
from support.planted import lit
from vlmscope import ops, studies

TWINS = lit(twins=6)


def dose_response(model, answer):
    profile = studies.layer_profile(model, TWINS)
    return studies.dose_response(model, TWINS, profile.probes, "llm.0", profile.reads["acts"], answer, controls=2)


def steering(model, answer):
    direction = studies.layer_profile(model, TWINS).probes.direction("llm.0")
    return studies.steering(model, CLEAN, direction, answer, strengths=[-1, 0, 1], controls=2, max_new_tokens=2)


def dense(study, **options):
    def run(model, answer):
        profile = studies.dense_profile(model, lit(twins=8).assign(mask=MASKS), "mask")
        return study(profile, "vision.0", answer=answer, **options)

    return run


STUDIES = {
    "dose response": dose_response,
    "steering": steering,
    "dense ablation": dense(studies.dense_ablation, samples=2),
    "retention": dense(studies.retention, pairs=2),
    "tracing": lambda model, answer: studies.causal_tracing(model, CLEAN, OTHER, answer),
    "knockout": lambda model, answer: studies.attention_knockout(model, CLEAN, answer),
    "heads": lambda model, answer: studies.head_patching(model, CLEAN, OTHER, answer),
    "paths": lambda model, answer: studies.path_patching(model, CLEAN, OTHER, answer, "llm.1.v", 0),
    "attribution": lambda model, answer: studies.attribution(model, CLEAN, OTHER, answer, steps=2),
    "circuit": lambda model, answer: studies.circuit_faithfulness(
        studies.attribution(model, CLEAN, OTHER, answer), CLEAN, OTHER, controls=2
    ),
    "alignment": lambda model, answer: studies.alignment_search(model, TWINS, answer, "llm.1", ranks=[1], epochs=1),
}


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_a_token_followed_by_anything_gives_what_that_token_does(vlm, study):
    followed = [ops.Tokens([10, token]) for token in range(len(vlm.model.processor.tokenizer))]
    long, short = (study(vlm.model, ops.LogitDiff(answer, 11)).table for answer in (followed, 10))
    numbers = short.select_dtypes("float").columns
    pd.testing.assert_frame_equal(long[numbers], short[numbers], atol=2e-3, rtol=2e-3)


def test_integrated_gradients_of_a_long_answer_add_up_to_the_patch(vlm):
    answer = ops.LogitDiff("zebra", "giraffe")
    totals = studies.attribution(vlm.model, CLEAN, OTHER, answer, ["llm.1", "llm.3"], steps=8, verify=0).totals
    pd.testing.assert_series_equal(totals["attributed"], totals["patched"], atol=0.02, check_names=False)
