"""Judging generated texts."""

import numpy as np
import pytest
import torch

import vlmscope as vs
from support.oracle import picture
from vlmscope import Edit, Graph, Sweep, ops, studies, tokens
from vlmscope.studies.texts.judging import paired_test

STEPS = tokens.last | tokens.generated
DATA = vs.Samples(image=[picture(30, 30, seed) for seed in range(10)], prompt="What is this?", objects="dog")


def pushing(vlm, word, scales=(0, 50)):
    (token,) = vlm.model.processor.tokenizer.encode(f" {word}", add_special_tokens=False)
    push = torch.eye(vlm.model.anatomy.sites["logits"].width)[token]
    return Graph(Edit("logits", STEPS, ops.Add(push, Sweep("scale", scales))))


def test_a_planted_hallucination_is_found_and_its_control_is_not(vlm):
    judge, model = studies.chair(["cat", "dog"]), vlm.model.edited(next(pushing(vlm, "dog", [25]).points()))
    found = studies.judge_texts(model, DATA, pushing(vlm, "cat"), judge, pushing(vlm, "dog"), max_new_tokens=3)
    values = found.table["value"].sort_index()
    assert found.significant and found.point == 50 and "differs from both" in found.sentence
    assert (values["CHAIR_i", "edited", 50], values["CHAIR_i", "control", 50], values["CHAIR_i", "lead", 50]) == (
        1,
        0,
        1,
    )
    assert (values["recall", "control", 50], values["words", "edited", 50], values["words", "change", 0]) == (1, 3, 0)
    assert len(found.plot().axes) == 4 and found.summary()["table"][0]["measure"] == "CHAIR_i"

    same = studies.judge_texts(model, DATA, pushing(vlm, "cat"), judge, pushing(vlm, "cat"), max_new_tokens=3)
    assert same.p == 1 and "not shown to differ" in same.sentence
    # Here only the control does anything.
    idle = studies.judge_texts(model, DATA, pushing(vlm, "dog"), judge, pushing(vlm, "cat"), max_new_tokens=3)
    assert idle.table["value"].sort_index()["CHAIR_i", "lead", 50] == -1 and not idle.significant


def test_a_share_of_no_mentions_is_not_compared(vlm):
    found = studies.judge_texts(vlm.model, DATA, pushing(vlm, "cat"), studies.chair(["zebra", "dog"]), max_new_tokens=1)
    assert found.p == 1 and "cannot be compared" in found.sentence


def test_draws_are_pooled_and_every_arm_draws_alike(vlm):
    options = {"max_new_tokens": 4, "do_sample": True, "num_return_sequences": 3}
    graph = Graph(Edit("logits", STEPS, ops.Scale(1)))
    found = studies.judge_texts(vlm.model, DATA, graph, lambda text, row: len(text), **options)
    assert (found.texts["edited"] == found.texts["unedited"]).all()
    lengths = [len(text) for text in found.texts["edited"].values.ravel()]
    assert found.table["value"]["score", "edited", "edited"] == pytest.approx(np.mean(lengths))
    assert len(found.plot().axes) == 2


def test_the_paired_test_keeps_its_level_where_texts_differ_in_length():
    rng, rejections = np.random.default_rng(0), 0
    for seed in range(300):
        rates, groups = rng.beta(1, 3, (12, 1)).repeat(2, 0), np.arange(12).repeat(2)
        # Each group's two rows are copies, and one arm's texts are three times as long.
        mentions = [rng.poisson(length, (12, 3)).repeat(2, 0) for length in (9, 3)]
        arms = [np.stack([rng.binomial(one[::2], rates[::2]).repeat(2, 0), one]).astype(float) for one in mentions]
        rejections += paired_test(arms[0], arms[1:], groups, seed)[0] <= 0.05
    assert rejections <= 24


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A Man and two WOMEN pass the buses.", (1, 3)),
        ("A hot\ndog. No human, no manual, no catalogue.", (1, 1)),
        ("Glasses and a glass", (1, 2)),
        ("Hot-dogs", (1, 1)),
        ("", (0, 0)),
    ],
)
def test_chair_counts_whole_words_in_any_form(text, expected):
    words = {
        "person": ["man", "women"],
        "Bus": [],
        "dog": [],
        "hot dog": [],
        "cat": "kitten",
        "glass": [],
        "glasses": [],
    }
    for objects in ("Person; dog,glass", ["man", "dog", "glass"]):
        assert studies.chair(words)(text, {"objects": objects})["CHAIR_i"] == expected
    assert studies.chair(words)(text, {"objects": None})["CHAIR_i"] == (expected[1], expected[1])


@pytest.mark.parametrize(
    ("judge", "message"),
    [
        (studies.chair(["cat"]), "names 'dog', which is in none"),
        (studies.chair(["dog"], "things"), "no column 'things'"),
        (lambda text, row: "good", "finite number or a pair"),
        (lambda text, row: np.nan, "finite number or a pair"),
        (lambda text, row: {text: 1}, "same measures"),
    ],
)
def test_a_wrong_judge_is_named(vlm, judge, message):
    with pytest.raises(ValueError, match=message):
        studies.judge_texts(vlm.model, DATA, pushing(vlm, "cat"), judge, max_new_tokens=2)


def test_a_control_needs_the_same_sweep(idle):
    with pytest.raises(ValueError, match="must have the graph's sweep"):
        studies.judge_texts(idle.model, DATA, pushing(idle, "cat"), len, pushing(idle, "cat", [1]))
