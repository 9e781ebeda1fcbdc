"""An edited model beside its original, against plain generation and against simulated truths."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import vlmscope as vs
from support import tiny
from support.oracle import picture
from vlmscope import Edit, Graph, Read, ops, studies, tokens
from vlmscope.fit.stats import paired_change

DATA = vs.Samples(image=[picture(40, 40, seed) for seed in range(6)], prompt="What is this?")


def saying(model, word):
    push = torch.zeros(model.anatomy.sites["logits"].width)
    push[model.processor.tokenizer.encode(word, add_special_tokens=False)[-1]] = 100
    return model.edited(Graph(Edit("logits", tokens.all, ops.Add(push))))


def test_accuracy_and_changes_are_those_of_the_answers(llava):
    target = DATA.assign(label=["cat"] * 5 + ["the"])
    controls = {"articles": DATA[:3].assign(label="article"), "<b>free</b>": DATA[:2]}
    original, edited = saying(llava.model, " the"), saying(llava.model, " cat")
    found = studies.side_effects(edited, original, target, controls, answers={"article": "the"}, max_new_tokens=1)
    values = found.table["value"]
    assert values["target"][:4].tolist() == pytest.approx([1 / 6, 5 / 6, 4 / 6, 1])
    assert values["articles", "change in accuracy"] == -1 and list(values["<b>free</b>"].index) == [
        "changed answers",
        "KL",
    ]
    assert "1 right before and 5 after" in found.sentence and "<b>" not in found._repr_html_()


@pytest.mark.parametrize(
    ("labels", "said", "right"),
    [
        ([True, True], " Yes", [True, True]),
        ([1, 1], " Yes", [True, True]),
        ([False, False], " Yes", [False, False]),
        (["Yes", "yes", "no"], " Yes", [True, True, False]),
        (["Cat", "cat", 3], " cat", [True, True, False]),
    ],
)
def test_labels_are_read_however_few_and_however_spelled(llava, labels, said, right):
    data = DATA[: len(labels)].assign(label=labels)
    found = studies.side_effects(saying(llava.model, said), llava.model, data, {}, max_new_tokens=1)
    assert found.samples["is_right"].tolist() == right


def test_the_divergence_is_that_along_the_originals_answer(llava):
    edited = llava.model.edited(Graph(Edit("llm.2.mlp", tokens.all, ops.Scale(0.5))))
    found = studies.side_effects(edited, llava.model, DATA[:1], {}, max_new_tokens=3)
    answered = DATA[:1].assign(response=found.samples["original"][0])
    graph = Graph(logits=Read("logits", tokens.last | tokens.response))
    p, q = (log_softmax(model.run(graph, answered)["logits"].values[0], -1) for model in (llava.model, edited))
    assert found.samples["kl"][0] == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=1e-3)


def test_a_model_beside_itself_has_no_change_and_an_interval_that_allows_one(llava):
    found = studies.side_effects(llava.model, llava.model, DATA.assign(label="cat"), {}, max_new_tokens=2)
    change = found.table.loc["target", "change in accuracy"]
    assert change["value"] == 0 and change["low"] < -0.2 and "not shown to change" in found.sentence
    assert not found.samples["changed"].any() and found.samples["kl"].abs().max() < 1e-6


def test_classifiers_are_compared_by_their_likeliest_class():
    model = vs.wrap(*tiny.dual_encoder()).zero_shot(["a cat", "a dog"])
    pictures = DATA.assign(prompt=None)
    numbers = model.run(Graph(logits=Read("logits")), pictures)["logits"].values.argmax(-1)
    reversed_model = model.edited(Graph(Edit("logits", tokens.all, ops.Scale(-1))))
    controls = {"names": pictures.assign(label=[["cat", "dog"][number] for number in numbers])}
    found = studies.side_effects(reversed_model, model, pictures.assign(label=numbers), controls)
    assert found.table["value"].xs("change in accuracy", level="measure").tolist() == [-1, -1]


@pytest.mark.parametrize("sizes", [[1] * 8, [1] * 40, [6] * 10, [1] * 12 + [15] * 3])
@pytest.mark.parametrize(("gains", "losses"), [(0.05, 0.05), (0.3, 0.3), (0.0, 0.1), (0.7, 0.05)])
def test_the_interval_of_a_change_covers_the_truth(sizes, gains, losses):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    draws = np.random.default_rng(0).choice([1, -1, 0], (400, len(sizes)), p=[gains, losses, 1 - gains - losses])
    intervals = np.array([paired_change(draw[groups], groups) for draw in draws])
    assert np.mean((intervals[:, 1] <= gains - losses) & (gains - losses <= intervals[:, 2])) > 0.92


def test_bad_input_is_refused_before_anything_runs(llava):
    with pytest.raises(ValueError, match="Sample 1 of the reading data has no label"):
        studies.side_effects(llava.model, llava.model, DATA, {"reading": DATA[:2].assign(label=["a", None])})
    with pytest.raises(TypeError, match="dict of samples by name"):
        studies.side_effects(llava.model, llava.model, DATA, DATA)
    with pytest.raises(ValueError, match="have a column 'lable'"):
        studies.side_effects(llava.model, llava.model, DATA.assign(label="cat"), {}, label="lable")
