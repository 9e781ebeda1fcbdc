"""Edits of logits, and the lens."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import vlmscope as vs
from support import families, tiny
from support.oracle import picture, token_text
from support.plain_decoding import contrasted, next_logits
from support.planning import assert_alike, counted, encodings, rows
from support.releases import IS_OLDEST_TRANSFORMERS
from support.subjects import shared
from vlmscope import Edit, Grad, Graph, Learn, Read, Run, Sweep, ops, tokens

STEPS = tokens.last | tokens.generated
BLIND = Run(graph=Graph(Edit("projector", tokens.visual, ops.Zero())))


def test_a_contrast_in_a_run_equals_two_passes_and_reaches_every_token_of_an_answer(vlm):
    hf, inputs = vlm.oracle.hf, vlm.inputs(1)

    def logits_after(ids, cutoff):
        with vlm.oracle.hook("projector", torch.zeros_like):
            other = next_logits(hf, inputs, ids)
        return contrasted(next_logits(hf, inputs, ids), other, 2, cutoff)

    def run(read, cutoff):
        return vlm.model.run(Graph(Edit("logits", STEPS, ops.Contrast(BLIND, 2, cutoff)), x=read), vlm.data)["x"][1]

    expected = logits_after([], 0.3)
    assert 1 < expected.isfinite().sum() < len(expected)
    np.testing.assert_allclose(run(Read("logits", tokens.last), 0.3), expected, atol=1e-4)
    answer = [20, 21, 22]
    total = sum(logits_after(answer[:n], 0).log_softmax(-1)[answer[n]] for n in range(3))
    np.testing.assert_allclose(run(Read("logits", tokens.last, ops.LogProbs([ops.Tokens(answer)])), 0), [total], 1e-4)


def test_logits_edited_at_every_token_steer_generation_and_the_model_itself(vlm):
    (cat,) = vlm.model.processor.tokenizer.encode(" cat", add_special_tokens=False)
    push = 100 * torch.eye(vlm.model.anatomy.sites["logits"].width)[cat]
    graph = Graph(Edit("logits", tokens.all, ops.Add(push)))
    assert set(vlm.model.generate(graph, vlm.data, max_new_tokens=2)["text"].values) == {"cat cat"}
    inputs = vlm.model.encode(vlm.data[:2])
    plain = vlm.model.hf_model(**inputs).logits
    with vlm.model.edited(graph) as hf, torch.no_grad():
        assert (hf.generate(**inputs, max_new_tokens=2, do_sample=False)[:, -2:] == cat).all()
        for kept in (1, 3):
            torch.testing.assert_close(hf(**inputs, logits_to_keep=kept).logits, plain[:, -kept:] + push)


def test_a_dose_of_zero_leaves_a_bfloat16_model_its_own_text():
    hf, processor = tiny.idefics3()
    model, data = (
        vs.wrap(hf.to(torch.bfloat16), processor),
        vs.Samples(image=[picture(30, 30, n) for n in range(8)], prompt="?"),
    )
    graph = Graph(Edit("logits", STEPS, ops.Scale(Sweep("factor", [vs.UNEDITED, 1]))))
    texts = model.generate(graph, data, max_new_tokens=30)["text"]
    assert (texts[:, 0] == texts[:, 1]).all()


def test_a_classifiers_logits_can_be_edited():
    hf, processor = tiny.vit()

    model = vs.wrap(transformers.ViTForImageClassification(hf.config).eval(), processor)
    data, read = vs.Samples(image=[picture(30, 30, 0)]), Graph(x=Read("logits"))
    doubled = Graph(Edit("logits", op=ops.Scale(2)))
    np.testing.assert_allclose(model.run(doubled + read, data)["x"], 2 * model.run(read, data)["x"], rtol=1e-5)
    with model.edited(doubled) as carrier, pytest.raises(ValueError, match="classifier's logits"):
        carrier(**model.encode(data))


def test_minus_infinity_is_a_score_that_knocks_keys_out(vlm):
    def knocked(value, queries=STEPS, keys=tokens.visual):
        edit = Edit("llm.1.scores", queries, ops.Replace(value), keys=keys)
        graph = Graph(edit, x=Read("logits", STEPS), attention=Read("llm.1.pattern", STEPS, keys=tokens.visual))
        return vlm.model.generate(graph, vlm.data, max_new_tokens=3)

    result = knocked(-torch.inf)
    assert_alike(result, knocked(-1e9))
    assert result["attention"].max() == 0
    with pytest.raises(ValueError, match="leaves some query no key"):
        knocked(-torch.inf, keys=tokens.all)
    with pytest.raises(ValueError, match="NaN or infinity"):
        vlm.run(Edit("llm.1", tokens.last, ops.Replace(-torch.inf)))


@pytest.mark.parametrize("name", [*families.VLMS, *families.DISCOVERED])
def test_the_lens_equals_decoding_a_block_through_the_model_itself(name):
    if name == "aya_vision" and IS_OLDEST_TRANSFORMERS:
        pytest.skip("There the model ignores its configuration's logit_scale, so the lens is refused.")
    subject = shared(name)
    model, data, where = subject.model, subject.data[:2], tokens.text
    blocks = ["llm.embed", *model.sites("llm.*")]
    lens = model.run(Graph(x=Read(blocks, where, ops.Lens())), data)["x"]
    earlier = ops.Replace(vs.Baseline(Read(Sweep("block", blocks), where)))
    expected = model.run(Graph(Edit(blocks[-1], where, earlier), x=Read("logits", where)), data)["x"]
    np.testing.assert_allclose(lens, expected, atol=10 * subject.tolerance)


def test_a_model_that_does_more_to_its_logits_has_no_lens():
    hf, processor = tiny.glm4v()
    hf.model.register_forward_hook(lambda _, args, output: output.__setitem__("last_hidden_state", -output[0]))
    with pytest.raises(ValueError, match="does more between its last block and its logits"):
        vs.wrap(hf, processor).run(Graph(x=Read("llm.1", tokens.last, ops.Lens())), shared("glm4v").data[0])


ON_LOGITS = {
    "top words": (tokens.text, ops.LogSoftmax() >> ops.TopK(2)),
    "a long answer": (tokens.last, ops.LogitDiff("zebra", "giraffe")),
    "answers": (tokens.last, ops.LogProbs([10, 11])),
    "likelihood": (tokens.response, ops.LogLikelihood()),
    "divergence": (tokens.text, ops.KL()),
    "contrast": (tokens.last, ops.Contrast(BLIND, cutoff=0)),
}


@pytest.mark.parametrize(("where", "op"), ON_LOGITS.values(), ids=ON_LOGITS)
def test_every_op_on_logits_can_follow_the_lens(vlm, where, op):
    data = vlm.data.assign(response="the dog")
    result = vlm.model.run(Graph(x=Read("llm.1", where, ops.Lens() >> op)), data)["x"]
    every = tokens.all | tokens.generated
    shortcut = Edit("llm.3", every, ops.Replace(vs.Ref("early")))
    expected = vlm.model.run(Graph(shortcut, early=Read("llm.1", every), x=Read("logits", where, op)), data)["x"]
    np.testing.assert_allclose(result, expected, atol=1e-4)
    assert ("word" in result.coords) == ("word" in expected.coords)


def test_the_lens_reads_generated_tokens_and_has_a_gradient(vlm):
    graph = Graph(
        lens=Read("llm.3", STEPS, ops.Lens() >> ops.LogitDiff(10, 11) >> ops.Sum()),
        own=Read("logits", STEPS, ops.LogitDiff(10, 11) >> ops.Sum()),
    )
    decoded = vlm.model.generate(graph, vlm.data, max_new_tokens=3)
    vlm.assert_same(decoded["lens"], decoded["own"])
    gradients = Graph(**{f"of {name}": Grad("llm.1", tokens.visual, of=name) for name in graph.reads})
    result = vlm.model.generate(graph + gradients, vlm.data, max_new_tokens=3)
    vlm.assert_same(result["of lens"], result["of own"])


def test_a_tuned_lens_comes_nearer_the_models_prediction_on_new_pictures_and_is_saved(vlm, tmp_path):
    data = vs.Samples(image=[picture(30, 30, seed) for seed in range(24)], prompt="What is this?")
    lens = ops.Lens(Learn(torch.zeros(32, 32)), Learn(torch.zeros(32)))
    graph = Graph(gap=Read("llm.1", tokens.text, lens >> ops.KL() >> ops.Mean()))
    tuned = vlm.model.fit(graph, data[:16], "gap", epochs=12)
    tuned.save(tmp_path / "lens")
    before = vlm.model.run(Graph(gap=Read("llm.1", tokens.text, ops.Lens() >> ops.KL() >> ops.Mean())), data[16:])
    after = vlm.model.run(Graph.load(tmp_path / "lens"), data[16:])
    assert (after["gap"] < 0.7 * before["gap"]).all()


def test_a_tuned_lens_decodes_the_mapped_activation(vlm):
    weight, bias = torch.randn(33, 32, generator=torch.Generator().manual_seed(0)).split(32)
    graph = Graph(h=Read("llm.1", tokens.last), x=Read("llm.1", tokens.last, ops.Lens(weight, bias[0])))
    result, hf = vlm.model.run(graph, vlm.data), vlm.oracle.hf
    hidden = torch.tensor(result["h"].values)
    with torch.no_grad():
        expected = hf.lm_head(hf.model.text_model.norm(hidden + torch.nn.functional.linear(hidden, weight, bias[0])))
    np.testing.assert_allclose(result["x"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (Graph(x=Read("vision.1", op=ops.Lens())), "residual stream of an LLM"),
        (Graph(x=Read("llm.1.mlp", op=ops.Lens())), "residual stream of an LLM"),
        (Graph(Edit("llm.1", op=ops.Lens()), x=Read("logits")), "belongs in a vs.Read"),
        (Graph(Edit("llm.1", op=ops.Contrast(BLIND)), x=Read("logits")), "works on logits"),
    ],
)
def test_misplaced_ops_are_refused(idle, graph, message):
    with pytest.raises(ValueError, match=message):
        idle.model.run(graph, idle.data)


def test_a_run_that_is_blinded_at_the_projector_shares_the_vision_tower(vlm):
    with encodings() as plain:
        vlm.model.run(Graph(x=Read("logits", tokens.last)), vlm.data)
    vlm.model.cache.clear()
    graph = Graph(Edit("logits", STEPS, ops.Contrast(BLIND)), x=Read("logits", tokens.last, ops.TopK(1)))
    with counted(vlm) as seen:
        result = vlm.model.run(graph, vlm.data)
    assert rows(seen["vision"]) == sum(plain) * len(vlm.model.sites("vision.*"))
    assert_alike(vlm.model.run(graph, vlm.data), result)
    assert_alike(vlm.model.run(graph, vlm.data, planner=False), result)


def test_a_long_answer_at_a_lens_is_the_same_whatever_is_edited_later(vlm):
    early = Graph(
        answer=Read("llm.1.mid", tokens.last, ops.Lens() >> ops.LogitDiff("zebra", "giraffe")),
        slope=Grad("llm.0", tokens.visual, of="answer"),
    )
    later = Graph(Edit("llm.1.mlp", tokens.all, ops.Scale(Sweep("factor", [0, 2]))), x=Read("logits", tokens.last))
    expected, swept = vlm.model.run(early, vlm.data), vlm.model.run(early + later, vlm.data)
    for name, factor in itertools.product(expected, (0, 1)):
        vlm.assert_same(swept[name][:, factor], expected[name])


@pytest.mark.parametrize("has_lens", [True, False])
def test_the_study_gives_the_same_words_with_and_without_the_op(llava, has_lens):
    hf, hidden = llava.oracle.hf, llava.oracle.record(llava.inputs(0), "llm.1")["llm.1"][0][0]
    expected = hf.lm_head(hf.model.language_model.norm(hidden)).argmax(-1)
    with mock.patch.object(vs.Model, "has_lens", has_lens):
        found = vs.studies.logit_lens(llava.model, llava.data[0], ["llm.1"])
    tokenizer = llava.model.processor.tokenizer
    for table, positions in [(found.text, found.text.index), (found.table, found.table["position"])]:
        assert table["llm.1"].tolist() == [token_text(tokenizer, token) for token in expected[list(positions)]]
    assert repr(token_text(tokenizer, llava.plain()[0].argmax())) in found.sentence
