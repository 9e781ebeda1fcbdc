"""An edited model, against the plain model with hooks."""

from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import tiny
from support.oracle import picture
from support.planning import assert_alike
from vlmscope import Edit, Graph, Read, Ref, Sweep, ops, tokens


def edits_of(subject):
    return Graph(*(Edit(site, tokens.all, ops.Add(subject.vector(site))) for site in ("vision.0", subject.site)))


@contextmanager
def hooks_of(subject):
    with ExitStack() as stack:
        for site in ("vision.0", subject.site):
            stack.enter_context(subject.oracle.hook(site, lambda hidden, site=site: hidden + subject.vector(site)))
        yield


def test_its_edits_reach_donors_baselines_and_unedited_points(vlm):
    data = vlm.data[:2]
    donors = data.assign(image=[picture(*image.size, seed=9) for image in data.cells("image")])
    graph = Graph(
        Edit("llm.2", tokens.left(), ops.Patch(donors, dose=Sweep("dose", [vs.UNEDITED, 1]))),
        output=vlm.output,
        damage=Read("logits", tokens.last, ops.KL()),
        early=Read("vision.1", tokens.all, ops.Mean()),
    )
    result = vlm.model.edited(edits_of(vlm)).run(graph, data)
    with hooks_of(vlm):
        assert_alike(result, vlm.model.run(graph, data))
    vlm.assert_same(vlm.run(), vlm.plain())


def test_the_plain_model_carries_the_edits_in_a_context(subject):
    with hooks_of(subject):
        expected = subject.oracle.output(subject.inputs(1))
    with subject.model.edited(edits_of(subject)):
        carried = subject.oracle.output(subject.inputs(1))
        unedited = subject.run()
    subject.assert_same(carried, expected)
    subject.assert_same(unedited, subject.plain())


def test_a_harness_that_calls_generate_gets_the_edits(any_vlm):
    graph = Graph(
        Edit("projector", tokens.all, ops.Add(any_vlm.vector("llm.0"))),
        Edit("llm.1", tokens.last | tokens.generated, ops.Add(any_vlm.vector("llm.1"), 3)),
        Edit("llm.1.k", tokens.at(1), ops.Zero()),
    )
    inputs = any_vlm.oracle.encode(any_vlm.data, [0, 1], padding=True, padding_side="left")
    steps = Graph(x=Read("logits", tokens.last | tokens.generated))
    expected = any_vlm.model.generate(graph + steps, any_vlm.data[:2], max_new_tokens=3, min_new_tokens=3)["x"]
    with any_vlm.model.edited(graph) as hf:
        output = hf.generate(
            **inputs, max_new_tokens=3, min_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
    any_vlm.assert_same(torch.stack(output.logits, 1), expected)
    assert "generate" not in vars(hf)


def test_a_forward_pass_with_right_padding_or_no_picture_gets_them_too(llava):
    size = Read("llm.0", tokens.last, ops.Norm())
    steer = Edit("llm.1", tokens.last | tokens.generated, ops.Add(llava.vector("llm.1"), Ref("size")))
    edited = llava.model.edited(Graph(steer, Edit("vision.0", tokens.left(), ops.Zero()), size=size))
    for data in (llava.data[:2], vs.Samples(prompt=["A cat.", "Describe the cat and the dog."])):
        inputs = llava.oracle.encode(data, [0, 1], padding=True, padding_side="right")
        with edited as hf, torch.no_grad():
            logits = hf(**inputs).logits[[0, 1], inputs["attention_mask"].sum(1) - 1]
        llava.assert_same(logits, edited.run(Graph(size=llava.output), data)["size"])
        llava.assert_different(logits, llava.run(data=data))


def test_a_call_that_would_miss_the_edits_is_refused(llava):
    inputs = llava.inputs(0)
    with llava.model.edited(edits_of(llava)) as hf:
        with pytest.raises(ValueError, match="only a part"):
            hf.model(**inputs)
        with pytest.raises(ValueError, match="num_beams"):
            hf.generate(**inputs, num_beams=2)
        with pytest.raises(ValueError, match="past_key_values"):
            hf(**inputs, past_key_values=hf(**inputs).past_key_values)
    llava.assert_same(llava.run(), llava.plain())


@pytest.mark.parametrize(
    "edit",
    [
        Edit("llm.0", op=ops.Replace(Sweep("value", [0, 1]))),
        Edit("llm.0", op=ops.Patch(vs.Samples(prompt=["A cat.", "A dog."]))),
        Edit("llm.99", op=ops.Zero()),
    ],
)
def test_edits_that_cannot_stand_are_refused(llava, edit):
    with pytest.raises(ValueError, match=r"edited model|no site"):
        llava.model.edited(Graph(edit))


def test_stores_and_gradients_see_the_edits(llava, tmp_path):
    edited, graph = llava.model.edited(edits_of(llava)), Graph(x=llava.output)
    llava.model.run(graph, llava.data, store=tmp_path)
    with pytest.raises(ValueError, match="another model"):
        edited.run(graph, llava.data, store=tmp_path)
    outcome = Read("logits", tokens.last, ops.LogitDiff("Yes", "No"))
    found = edited.gradients("llm.0", outcome, llava.data[:2])["llm.0"]
    with hooks_of(llava):
        expected = llava.model.gradients("llm.0", outcome, llava.data[:2])["llm.0"]
    np.testing.assert_allclose(torch.stack(found), torch.stack(expected), atol=1e-4)


@pytest.mark.slow
def test_a_study_runs_on_it():
    model, data = vs.wrap(*tiny.llava()), vs.scenes.pedestrians(12)
    blind = model.edited(Graph(Edit("llm.embed", tokens.visual, ops.Zero())))
    acts = vs.studies.layer_profile(blind, data, "label").reads["acts"]
    spread = acts.std("sample").max("feature")
    assert spread.sel(site="llm.2") < 1e-5 < spread.sel(site="projector") and "llm.embed" in acts.attrs["model_edits"]


def test_it_treats_a_donor_by_the_donors_own_columns(llava):
    data = vs.Samples(image=[picture(40, 40, 0), picture(40, 40, 1)], prompt="A cat.", dose=[1, -2])
    data = data.assign(box=[[0, 0, 0.5, 0.5], [0.5, 0, 1, 1]])
    edit = Edit("llm.0", tokens.box(vs.Column("box")), ops.Add(llava.vector("llm.0"), vs.Column("dose")))
    model, read = llava.model.edited(Graph(edit)), Graph(x=Read("llm.1"))
    patched = model.run(Graph(Edit("llm.1", tokens.all, ops.Patch(data[::-1]))) + read, data)["x"]
    llava.assert_same(patched, model.run(read, data[::-1])["x"])


def test_a_word_that_is_absent_is_refused_however_its_selector_is_written(llava):
    edit = Edit("llm.1", tokens.word("zebra") & ~tokens.generated, ops.Zero())
    with pytest.raises(ValueError, match="zebra"):
        llava.model.edited(Graph(edit)).run(Graph(x=llava.output), llava.data)


def test_its_random_twin_has_the_edits(llava):
    edits, read = edits_of(llava), Graph(x=llava.output)
    found = llava.model.edited(edits).randomised().run(read, llava.data)
    assert_alike(found, llava.model.randomised().run(edits + read, llava.data))


def test_random_tokens_are_the_same_in_a_run_and_in_the_context(llava):
    data, edited = llava.data[:2], llava.model.edited(Graph(Edit("llm.1", tokens.some(5), ops.Zero())))
    expected = edited.run(Graph(x=llava.output), data)["x"]
    with edited as hf, torch.no_grad():
        llava.assert_same(hf(**edited.encode(data)).logits[:, -1], expected)


def test_saving_inside_the_context_is_refused(llava, tmp_path):
    with llava.model.edited(edits_of(llava)) as hf, pytest.raises(ValueError, match="would save the unedited model"):
        hf.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    hf.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").exists()
