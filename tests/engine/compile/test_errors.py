"""Mistakes are refused with their cause, and `idle` sees to it that the model has not run by then."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import vlmscope as vs
from support import tiny
from support.oracle import picture
from vlmscope import Edit, Graph, Read, ops, tokens

V = torch.ones(32)
LOGITS = Read("logits", tokens.last)


@pytest.mark.parametrize(
    ("typed", "suggested"),
    [
        ("lm.2", "llm.2"),
        ("llm.99", "llm.3"),
        ("LLM.1", "llm.1"),
        ("llm.layers.2", "llm.2"),
        ("llm.*.patern", "llm.*.pattern"),
        ("vison.1.mlp", "vision.1.mlp"),
        ("projecter", "projector"),
        ("llm.7:", "llm.3"),
    ],
)
def test_a_mistyped_site_suggests_the_nearest(idle, typed, suggested):
    with pytest.raises(ValueError, match="no site") as error:
        idle.model.run(Graph(x=Read(typed)), idle.data)
    assert f"Did you mean {suggested!r}" in str(error.value)


def edit(op, site="llm.1", where=tokens.visual, **options):
    return Graph(Edit(site, where, op, **options), logits=LOGITS)


CASES = {
    "width 5, but the activation has width 32": lambda d: edit(ops.ProjectOut(torch.ones(5))),
    "width 1, but": lambda d: edit(ops.Add(torch.ones(1))),
    "width 32, but the activation has width 24": lambda d: edit(ops.Patch(d, V), "vision.1"),
    "direction is zero": lambda d: edit(ops.ProjectOut(0 * V)),
    "has a zero row": lambda d: edit(ops.ProjectOut(torch.stack([V, 0 * V]))),
    "NaN": lambda d: edit(ops.Add(vs.Sweep("v", [V, V * torch.nan]))),
    "dose must be finite": lambda d: edit(ops.ProjectOut(V, dose=vs.Sweep("dose", [0, np.nan]))),
    "is a subspace": lambda d: edit(ops.Add(torch.eye(2, 32))),
    "there are 2 for 3 samples": lambda d: edit(ops.Patch(d[:2])),
    "do not line up.*sample 0.*tokens in it and": lambda d: edit(ops.Patch(d[::-1])),
    "do not line up.*different parts of the picture": lambda d: edit(ops.Patch(d[[1, 0, 2]])),
    "tokens.cls selects no token in sample 0": lambda d: edit(ops.Zero(), where=tokens.cls),
    "tokens.text selects no token": lambda d: edit(ops.Zero(), "vision.1", tokens.text),
    "selects no token in sample 1": lambda d: edit(ops.Zero(), where=tokens.word("What")),
    "only at llm sites, in model.generate": lambda d: edit(ops.Zero(), where=tokens.generated),
    "only llm sites see": lambda d: edit(ops.Zero(), "projector", tokens.last),
    "no attention follows": lambda d: edit(ops.Zero(), "llm.3"),
    "nothing is read at that site or after": lambda d: Graph(Edit("llm.2", tokens.all, ops.Zero()), x=Read("llm.1")),
    "attention looks only backwards": lambda d: Graph(
        Edit("llm.1", tokens.last, ops.Zero()), x=Read("llm.2:", tokens.visual)
    ),
    "stays in its own tokens": lambda d: Graph(Edit("llm.1", tokens.visual, ops.Zero()), x=Read("llm.1", tokens.last)),
    "keys all come after": lambda d: edit(ops.Zero(), "llm.1.pattern", keys=tokens.last),
    "is a readout": lambda d: edit(ops.Mean()),
    "numbers from 0 to 3": lambda d: edit(ops.Zero(), "llm.1.heads", heads=4),
    "heads= applies only": lambda d: edit(ops.Zero(), heads=0),
    "keys= applies only": lambda d: edit(ops.Zero(), keys=tokens.all),
    "names no read": lambda d: edit(ops.Add(vs.Ref("typo"))),
    "not earlier": lambda d: edit(ops.Add(vs.Ref("late"))) + Graph(late=Read("llm.1", tokens.all, ops.Mean())),
    "ends in .pattern": lambda d: Graph(x=Read("llm.1", tokens.all, ops.SpectralGap())),
    "at the site 'logits'": lambda d: Graph(x=Read("llm.1", tokens.last, ops.LogitDiff("Yes", "No"))),
    "takes several tokens": lambda d: Graph(x=Read("logits", tokens.at(0), ops.LogitDiff("zebra", "No"))),
    "share token": lambda d: Graph(x=Read("logits", tokens.last, ops.LogitDiff("Yes", "yes"))),
    "outside the vocabulary": lambda d: Graph(x=Read("logits", tokens.last, ops.LogitDiff(0, 10**6))),
    "works on the token axis": lambda d: Graph(x=Read("llm.1", tokens.all, ops.Mean() >> ops.Mean())),
    "mixes head": lambda d: Graph(x=Read(["llm.1", "llm.1.heads"])),
    "Two sweeps named": lambda d: edit(ops.Add(V, vs.Sweep("s", [1]))) + edit(ops.Add(V, vs.Sweep("s", [2]))),
    "Rename the sweep": lambda d: edit(ops.Zero(), vs.Sweep("site", ["llm.0"])) + Graph(x=Read("llm.*")),
    "fractions of the picture": lambda d: edit(ops.Zero(), where=tokens.box(0, 0, 100, 100)),
    "no column 'car'": lambda d: edit(ops.Zero(), where=tokens.mask("car")),
}


@pytest.mark.parametrize("message", CASES)
def test_a_faulty_graph_is_refused_before_the_model_runs(idle, message):
    with pytest.raises(ValueError, match=message):
        idle.model.run(CASES[message](idle.data), idle.data)


def test_a_fault_in_the_last_batch_is_found_before_the_first_runs(idle):
    data = vs.Samples(image=[picture(40, 40, 0)] * 5 + [None], prompt="What is this?")
    with pytest.raises(ValueError, match=r"sample 5\. That sample has no image"):
        idle.model.run(edit(ops.Zero()), data, batch_size=1)


def test_all_missing_images_are_listed(idle, tmp_path):
    data = vs.Samples(image=[tmp_path / "a.jpg", picture(40, 40, 0), "https://example.invalid/b.jpg"], prompt="?")
    with pytest.raises(FileNotFoundError, match=r"(?s)2 of 3.*a\.jpg.*b\.jpg"):
        idle.model.run(Graph(logits=LOGITS), data)


def test_a_prompt_past_the_context_is_refused(idle):
    with pytest.raises(ValueError, match="context of 2048"):
        idle.model.run(Graph(logits=LOGITS), vs.Samples(prompt=" cat" * 3000))


@pytest.mark.parametrize(
    "option", [{"prefill_chunk_size": 2}, {"num_return_sequences": 2}, {"max_length": 99}, {"min_length": 99}]
)
def test_generation_that_cannot_be_followed_is_refused(idle, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        idle.model.generate(Graph(), idle.data, **option)


def test_what_was_fitted_on_another_model_is_refused(vlm):
    data = vs.Samples(image=[picture(32, 32, seed) for seed in range(12)], prompt="?", label=[0, 1] * 6)
    probes = vs.fit_probes(vlm.model.run(Graph(x=Read("llm.1", tokens.visual, ops.Mean())), data)["x"], "label")
    other, processor = tiny.idefics3(seed=1)
    for graph in [edit(ops.Add(probes.direction())), Graph(x=Read("llm.1", tokens.all, ops.Score(probes)))]:
        with pytest.raises(ValueError, match=r"another model.*with other weights"):
            vs.wrap(other, processor).run(graph, data)
        halved = vs.wrap(tiny.idefics3()[0].bfloat16(), processor)
        assert all(np.isfinite(array).all() for array in halved.run(graph, data[:1]).values())


def test_another_projector_makes_another_model(vlm):
    hf, processor = tiny.idefics3()
    hf.model.connector.modality_projection.proj.weight.data.neg_()
    results = [model.run(Graph(x=LOGITS), vlm.data[0])["x"] for model in (vs.wrap(hf, processor), vlm.model)]
    assert results[0].attrs["fingerprint"] != results[1].attrs["fingerprint"]


def test_an_unknown_model_is_named(tmp_path):
    with pytest.raises(ValueError, match="Cannot find the model"):
        vs.load(tmp_path / "nothing")
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'gpt2'"):
        vs.load(tmp_path)


def test_a_mistyped_processor_setting_is_refused(tmp_path):
    for part in tiny.idefics3():
        part.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no setting 'do_image_spliting'"):
        vs.load(tmp_path, processor_kwargs={"do_image_spliting": False})


def test_loading_runs_no_code_from_a_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "odd", "auto_map": {"AutoConfig": "odd.Config"}}')
    (tmp_path / "odd.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="trust_remote_code"):
        vs.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_users_op_that_misbehaves_is_named(vlm):
    @vs.op
    def spoil(hidden):
        return hidden / 0

    @vs.op
    def shrink(hidden):
        return hidden[:1]

    with pytest.raises(ValueError, match=r"edit at llm\.1 gave NaN"):
        vlm.model.run(edit(spoil), vlm.data)
    with pytest.raises(ValueError, match="must keep the shape"):
        vlm.model.run(edit(shrink), vlm.data)


def test_a_spectrum_of_some_queries_asks_for_their_keys(vlm):
    with pytest.raises(ValueError, match="keys="):
        vlm.model.run(Graph(x=Read("llm.1.pattern", tokens.visual, ops.Spectrum(2))), vlm.data)


def test_an_oversized_grid_is_refused_before_it_is_compiled(idle):
    def grid(size):
        first, second = (ops.Add(torch.ones(32), vs.Sweep(name, range(size))) for name in "ab")
        return vs.Graph(vs.Edit("llm.1", tokens.last, first >> second), x=vs.Read("llm.*"))

    with mock.patch.object(ops.Add, "_steps", autospec=True, side_effect=ops.Add._steps) as compiled:
        with pytest.raises(ValueError, match=r"1,002,001 points, and the limit is 1,000,000"):
            idle.model.run(grid(1001), idle.data)
        with pytest.raises(ValueError, match=r"would take .* [GT]B"):
            idle.model.run(grid(1000), idle.data[[0] * 100])
    assert compiled.call_count == 2
