"""A model in 16 bits or under TF32, against the same weights in float32."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import tiny
from support.oracle import picture
from vlmscope import Graph, Read, ops, studies, tokens

CLEAN = vs.Samples(image=[picture(40, 40, n) for n in range(4)], prompt="What is this?")
OTHER = CLEAN.assign(image=[picture(40, 40, 10 + n) for n in range(4)])
ANSWER = ops.LogitDiff(5, 6)


@pytest.fixture(scope="module")
def models():
    """In bfloat16, and in float32 with the same rounded weights."""
    hf, processor = tiny.llava()
    return vs.wrap(hf.bfloat16(), processor), vs.wrap(copy.deepcopy(hf).float(), processor)


def test_logits_are_computed_in_float32(models):
    model = models[0]
    found = model.run(Graph(hidden=Read("llm.norm", tokens.last), logits=Read("logits", tokens.last)), CLEAN)
    expected = found["hidden"].values @ model.hf_model.lm_head.weight.detach().float().numpy().T
    np.testing.assert_allclose(found["logits"], expected, atol=1e-4)


def test_a_heads_effect_is_within_the_stated_rounding_of_the_true_one(models):
    rounded, exact = (studies.head_patching(model, CLEAN, OTHER, ANSWER) for model in models)
    effects = [found.table["value"] * np.abs(found.pairs.difference).sum() for found in (rounded, exact)]
    bound = rounded.rounding * np.abs(rounded.pairs.difference).sum()
    assert exact.rounding == 0 and "rounding" not in exact.sentence and "rounding alone" in rounded.sentence
    assert bound / 10 < np.abs(effects[0] - effects[1]).max() < bound
    assert 0 < len(rounded.top(16)) < 16 and (rounded.top(16)["value"].abs() >= rounded.rounding).all()


@pytest.mark.usefixtures("any_difference")
def test_an_effect_within_rounding_is_not_reported(models):
    """The counterfactuals differ from the clean pictures by one level of one pixel."""
    pixels = np.stack([np.array(image) for image in CLEAN.cells("image")])
    pixels[:, 20, 20, 0] ^= 1
    nearly = CLEAN.assign(image=list(pixels))
    assert "none exceeds rounding" in studies.head_patching(models[0], CLEAN, nearly, ANSWER).sentence
    assert "nothing is recovered" in studies.causal_tracing(models[0], CLEAN, nearly, ANSWER).sentence
    assert studies.attention_knockout(models[0], CLEAN, ANSWER, nearly).sentence.count("nothing") == 3


def test_a_patch_that_changes_nothing_has_no_effect_however_another_call_rounds(models):
    """The first block's heads at the first token are the same for all pictures."""
    pairs = studies.causal.counterfactuals.Pairs
    answers = pairs.answers

    def rounded_otherwise(self, *edits, **options):
        return answers(self, *edits, **options) + (0.5 if edits else 0)

    with mock.patch.object(pairs, "answers", rounded_otherwise):
        found = studies.head_patching(models[0], CLEAN, OTHER, ANSWER, "llm.0.heads", tokens.at(0))
    assert not found.table["value"].any()


def test_a_pattern_is_read_under_tf32(llava):
    attend = torch.nn.functional.scaled_dot_product_attention

    def with_ten_bits(*tensors, **options):
        return attend(*(tensor.half().float() for tensor in tensors), **options)

    graph = Graph(x=Read("llm.1.pattern", tokens.last))
    expected = llava.model.run(graph, CLEAN)["x"]
    torch.backends.cuda.matmul.fp32_precision, before = "tf32", torch.backends.cuda.matmul.fp32_precision
    try:
        with mock.patch("torch.nn.functional.scaled_dot_product_attention", with_ten_bits):
            np.testing.assert_allclose(llava.model.run(graph, CLEAN)["x"], expected, atol=5e-3)
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
