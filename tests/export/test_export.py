"""Exports, judged by the edited model on other inputs than those on which an export checks itself."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import vlmscope as vs
from support import families, tiny
from support.oracle import picture
from support.releases import IS_OLDEST_TRANSFORMERS
from support.subjects import shared
from vlmscope import Edit, Graph, Read, ops, tokens

ALL = tokens.all
DATA = vs.Samples(image=picture(70, 44, 5), prompt="Is there a cat ahead?")
LOGITS = Graph(logits=Read("logits", tokens.last))
EVERY_MODEL = [name for name in families.CASES if name not in (*families.VARIANTS, "clip")]
NORMS_AFTER_SUBLAYERS = ("gemma3", "gemma4", "gemma4_moe", "glm4v")
NO_ABLITERATION = (*NORMS_AFTER_SUBLAYERS, "idefics2", "aya_vision", "qwen3_vl_moe", *families.ENCODERS)
if IS_OLDEST_TRANSFORMERS:
    NO_ABLITERATION += ("lfm2_vl",)  # There its projector is called once for each tile, and the export is refused.


def vector(model, site, seed=0):
    return torch.randn(model.anatomy.sites[site].width, generator=torch.Generator().manual_seed(seed))


def removal(model, site, **options):
    return Edit(site, ALL, ops.ProjectOut(vector(model, site), dose=0.8), **options)


def in_layers(model):
    """Edits that need only linear layers, and so fit a LoRA as well, unless there are experts."""
    edits = [Edit("vision.1.heads", ALL, ops.Scale(-1), heads=1), removal(model, "vision.1.mlp")]
    if "llm.1" in model.sites():
        edits += [
            removal(model, "llm.1.heads", heads=[0, 2]),
            removal(model, "llm.1.attn"),
            removal(model, "llm.1.mlp"),
        ]
    return [*edits, Edit("vision.0.neurons", ALL, ops.Zero(), neurons=[1, 2, 5])]


def anywhere(name, model):
    edits, sites = in_layers(model), model.sites()
    if "projector" in sites:
        edits.append(Edit("projector", ALL, ops.Scale(0.5)) if name == "idefics2" else removal(model, "projector"))
    # With the oldest transformers, Aya Vision's head is not recognised, since the model ignores its logit_scale.
    refused = {"llm.norm"} if name == "aya_vision" and IS_OLDEST_TRANSFORMERS else set()
    for site in {"deepstack.0", "llm.norm"}.intersection(sites) - refused:
        edits.append(removal(model, site))
    for site in {"llm.1.attn_out", "llm.1.mlp_out", "vision.1.mlp_out"}.intersection(sites):
        edits.append(Edit(site, ALL, ops.Scale(0.4)))
    if "llm.1.experts" in sites:
        edits.append(Edit("llm.1.experts", ALL, ops.Zero(), experts=[0, 3]))
    return edits


def abliteration(model):
    stream = ["llm.embed", *(["deepstack.*"] if "deepstack.0" in model.sites() else []), "llm.*.mid", "llm.*"]
    return [Edit(stream, ALL, ops.ProjectOut(vector(model, "llm.0")))]


def logits(model):
    return model.run(LOGITS, DATA)["logits"].values[0]


def assert_holds(model, folder, *edits, **options):
    edited = model.edited(Graph(*edits))
    edited.save_pretrained(folder, **options)
    np.testing.assert_allclose(logits(vs.load(folder, device="cpu")), logits(edited), atol=1e-4)
    assert np.abs(logits(edited) - logits(model)).max() > 5e-3


@pytest.mark.slow
def test_every_family_is_the_edited_model_in_a_process_without_vlmscope(tmp_path, monkeypatch):
    expected = {}
    for name in EVERY_MODEL:
        subject = shared(name)
        model = subject.model
        cases = {"checkpoint": anywhere(name, model)}
        cases |= {} if name in NO_ABLITERATION else {"abliterated": abliteration(model)}
        cases |= {} if name in families.MIXTURES else {"adapter": in_layers(model)}
        read = Read("logits", tokens.last) if model.can_generate else Read("vision.norm", ALL)
        data = DATA if model.can_generate else DATA.assign(prompt=None)
        plain = model.run(Graph(output=read), data)["output"].values[0]
        for case, edits in cases.items():
            edited, folder = model.edited(Graph(*edits)), tmp_path / f"{name}-{case}"
            if case == "adapter":
                # Saving writes to a model's configuration, and other tests share this one.
                for part in subject.case.build():
                    part.save_pretrained(folder.with_suffix(".base"))
                monkeypatch.setattr(model.hf_model, "name_or_path", str(folder.with_suffix(".base")))
            edited.save_pretrained(folder, adapter=case == "adapter")
            torch.save((type(model.hf_model).__name__, dict(model.encode(data))), folder.with_suffix(".job"))
            expected[folder] = edited.run(Graph(output=read), data)["output"].values[0]
            assert np.abs(expected[folder] - plain).max() > 0.02, folder.name

    subprocess.run([sys.executable, Path(tiny.__file__).with_name("plain_reader.py"), tmp_path], check=True)
    for folder, output in expected.items():
        tolerance = 2e-3 if folder.name.startswith(("gemma4", "qwen3_5")) else 1e-4
        np.testing.assert_allclose(torch.load(folder.with_suffix(".out")), output, atol=tolerance, err_msg=folder.name)


def test_constants_go_into_biases(llava, tmp_path):
    model = llava.model
    features = torch.randn(40, 32, generator=torch.Generator().manual_seed(0)) + 1
    eraser = vs.fit_eraser(features, (features[:, 0] > 1).long())
    assert_holds(
        model,
        tmp_path,
        Edit("vision.0.heads", ALL, ops.Replace(vector(model, "vision.0.heads")), heads=1),
        Edit("vision.0.heads", ALL, ops.ProjectOut(vector(model, "vision.0.heads", 1))),
        Edit("vision.0.result", ALL, ops.ProjectOut(vector(model, "vision.0"), center=vector(model, "vision.0", 1))),
        Edit(["vision.0.mid", "vision.1"], ALL, ops.Add(vector(model, "vision.0"), 0.5)),
        Edit("projector", tokens.visual, ops.Erase(eraser) >> ops.Add(vector(model, "projector"))),
    )


def test_a_vector_is_added_through_a_learned_scale(tmp_path):
    model = shared("internvl").model
    assert_holds(model, tmp_path, Edit(["vision.0.mid", "vision.1"], ALL, ops.Add(vector(model, "vision.0"))))


def test_a_direction_removed_from_all_that_writes_is_gone_from_the_stream(llava, tmp_path):
    direction = vector(llava.model, "llm.0")
    assert_holds(llava.model, tmp_path, Edit(["llm.embed", "llm.*.attn", "llm.*.mlp"], ALL, ops.ProjectOut(direction)))
    along = vs.load(tmp_path, device="cpu").run(Graph(x=Read("llm.*", ALL, ops.Dot(direction))), DATA)["x"]
    assert abs(along).max() < 1e-4


@pytest.mark.parametrize("site", ["llm.embed", "llm.norm"])
def test_tied_embeddings_are_untied_and_the_source_stays_as_it_was(site, tmp_path):
    hf, processor = tiny.paligemma()
    for part in (hf, processor):
        part.save_pretrained(tmp_path / "base")
    hf.name_or_path = str(tmp_path / "base")
    assert hf.lm_head.weight is hf.get_input_embeddings().weight
    before, settings = {name: weight.clone() for name, weight in hf.state_dict().items()}, hf.config.to_dict()
    state = torch.get_rng_state()
    model = vs.wrap(hf, processor)
    with pytest.raises(ValueError, match="one matrix"):
        model.edited(Graph(removal(model, site))).save_pretrained(tmp_path / "adapter", adapter=True)
    model.edited(Graph(removal(model, "llm.1.mlp"))).save_pretrained(tmp_path / "adapter", adapter=True)
    assert_holds(model, tmp_path / "whole", removal(model, site))

    assert all(torch.equal(weight, before[name]) for name, weight in hf.state_dict().items())
    assert hf.lm_head.weight is hf.get_input_embeddings().weight and hf.config.to_dict() == settings
    assert all(weight.requires_grad for weight in hf.parameters()) and torch.equal(state, torch.get_rng_state())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for part in tiny.llava():
        part.save_pretrained(folder)
    return folder


def test_an_adapter_has_the_rank_of_its_edits_and_may_move_a_bias(source, tmp_path):
    model = vs.load(source, device="cpu")
    plane = torch.stack([vector(model, "projector", seed) for seed in range(2)])
    centred = Edit("projector", ALL, ops.ProjectOut(plane, center=vector(model, "projector", 3)))
    assert_holds(model, tmp_path, centred, removal(model, "llm.2.mlp"), adapter=True)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 2


def test_an_adapter_is_refused_where_its_base_is_not_the_model_in_memory(source, llava, tmp_path):
    model = vs.load(source, device="cpu")
    model.hf_model.model.language_model.layers[0].mlp.down_proj.weight.data *= 2
    graph = Graph(removal(model, "projector"))
    with pytest.raises(ValueError, match="adapter=False would keep"):
        model.edited(graph).save_pretrained(tmp_path, adapter=True)
    with pytest.raises(ValueError, match="loaded from none"):
        llava.model.edited(graph).save_pretrained(tmp_path, adapter=True)
    assert_holds(model, tmp_path, *graph.edits)


def test_generation_settings_are_kept_as_they_were_published(source, tmp_path):
    model = vs.load(source, device="cpu")
    model.hf_model.generation_config.temperature = 0.1
    assert_holds(model, tmp_path, removal(model, "projector"))
    assert transformers.GenerationConfig.from_pretrained(tmp_path).temperature == 0.1


def test_a_quantised_model_gets_an_adapter_and_no_checkpoint(source, tmp_path):
    model = vs.load(source, device="cpu", quantization="nf4")
    edited = model.edited(Graph(*in_layers(model)))
    with pytest.raises(ValueError, match="adapter=True"):
        edited.save_pretrained(tmp_path)
    edited.save_pretrained(tmp_path, adapter=True)
    reloaded = vs.load(tmp_path, device="cpu", quantization="nf4")
    np.testing.assert_allclose(logits(reloaded), logits(edited), atol=1e-3)


def test_bfloat16_is_kept_and_differs_by_rounding_alone(source, tmp_path):
    model = vs.load(source, device="cpu", dtype="bfloat16")
    edited = model.edited(Graph(*anywhere("llava", model)))
    export = edited.save_pretrained(tmp_path)
    assert transformers.AutoModelForImageTextToText.from_pretrained(tmp_path).dtype == torch.bfloat16
    error = np.abs(logits(vs.load(tmp_path, device="cpu", dtype="bfloat16")) - logits(edited)).max()
    assert error < 0.1 * np.abs(logits(model) - logits(edited)).max() and export.error < 0.1 * export.effect


def test_a_dual_encoder_and_a_language_model_are_saved_whole(tmp_path):
    for name, model, site in [
        ("clip", vs.wrap(*tiny.dual_encoder()), "vision.1"),
        ("text", vs.wrap(*tiny.language_model()), "llm.1"),
    ]:
        edited = model.edited(Graph(removal(model, f"{site}.mlp")))
        edited.save_pretrained(tmp_path / name)
        data = DATA.assign(prompt=None) if name == "clip" else DATA.assign(image=None)
        reloaded = vs.load(tmp_path / name, device="cpu")
        found, expected = (one.run(Graph(x=Read(site, ALL)), data)["x"] for one in (reloaded, edited))
        np.testing.assert_allclose(found, expected, atol=1e-4)


@vs.op
def clipped(hidden):
    return hidden.clamp(max=1000)


U = torch.ones(32)
REFUSED = [
    ("llava", Edit("llm.1.mlp", tokens.last, ops.Zero()), "the same on tokens.all"),
    ("llava", Edit("llm.embed", tokens.visual, ops.Scale(2)), "one at the projector"),
    ("llava", Edit("vision.0.mlp", tokens.visual, ops.Zero()), "treats all its tokens alike"),
    ("llava_onevision", Edit("projector", tokens.visual, ops.Scale(2)), "treats all its tokens alike"),
    ("llava", Edit("llm.*", ALL, ops.ProjectOut(U)), r"llm\.0\.mlp.*\['llm\.embed', 'llm\.\*\.attn', 'llm\.\*\.mlp'\]"),
    ("llava", Edit("llm.1", ALL, ops.Add(U)), "down_proj has no bias"),
    ("llava", Edit("llm.1.heads", ALL, ops.Replace(1.0)), r"ops\.Zero\(\) in place of a mean"),
    ("llava", Edit("llm.1.pattern", ALL, ops.Zero()), r"one at llm\.1\.heads"),
    ("llava", Edit("logits", ALL, ops.Scale(2)), r"one at llm\.norm"),
    ("llava", Edit("projector", ALL, clipped()), "not known to be affine"),
    ("llava", Edit("projector", ALL, ops.Patch(DATA)), "another read or run"),
    ("llava", Edit("projector", ALL, ops.Scale(vs.Column("size"))), "from sample to sample"),
    ("llava", Edit("projector", ALL, ops.Replace(torch.ones(16, 32))), "for each token"),
    ("qwen3_vl", Edit(["llm.embed", "llm.*.mid", "llm.*"], ALL, ops.ProjectOut(U)), r"deepstack\.\*"),
    ("gemma3", Edit("llm.1.mlp_out", ALL, ops.ProjectOut(U)), r"is a norm.*llm\.1\.mlp, before that norm"),
    ("gemma4", Edit("llm.embed", ALL, ops.ProjectOut(U)), "more than linear layers"),
    ("llama4", Edit("llm.1.experts", ALL, ops.Scale(2), experts=0), "scales an expert's input"),
    ("llama4", Edit("llm.1.router", ALL, ops.Replace(-np.inf), experts=0), r"ops\.Zero\(\) at llm\.1\.experts"),
]


@pytest.mark.parametrize(("name", "edit", "message"), REFUSED)
def test_what_weights_cannot_hold_is_refused_with_the_nearest_edit(name, edit, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        shared(name).model.edited(Graph(edit)).save_pretrained(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_patch_of_the_user_or_a_setting_that_is_not_saved_is_refused(tmp_path, monkeypatch):
    hf, processor = tiny.llava()
    model = vs.wrap(hf, processor)
    edited, mlp = model.edited(Graph(removal(model, "projector"))), hf.model.language_model.layers[0].mlp
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="a hook or a patch of yours"):
        forward = type(mlp).forward
        patch.setattr(type(mlp), "forward", lambda self, hidden: 2 * forward(self, hidden))
        edited.save_pretrained(tmp_path)
    mlp.act_fn = torch.nn.ReLU()
    with pytest.raises(ValueError, match="differs from the edited model"):
        edited.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_no_folder_is_overwritten_unasked_and_the_card_records_the_graph(source, tmp_path):
    model = vs.load(source, device="cpu")
    first, second = Graph(removal(model, "projector")), Graph(removal(model, "llm.1.mlp"))
    model.edited(first).save_pretrained(tmp_path, adapter=True)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.edited(second).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds the model that was edited"):
        model.edited(second).save_pretrained(source, overwrite=True)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/README.md").write_text("mine")
    with pytest.raises(FileExistsError, match="no earlier export"):
        model.edited(second).save_pretrained(tmp_path / "project", overwrite=True)
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="not part of the earlier export"):
        model.edited(second).save_pretrained(tmp_path, overwrite=True)
    assert (tmp_path / "adapter_config.json").exists() and (tmp_path / "config.json").read_text() == "mine"
    (tmp_path / "config.json").unlink()

    assert_holds(model, tmp_path, *second.edits, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine" and not (tmp_path / "adapter_config.json").exists()
    card = (tmp_path / "README.md").read_text()
    assert repr(second) in card and "layers.1.mlp.down_proj.weight" in card and str(source) not in card
    assert Graph.load(tmp_path / "vlmscope") == second


def test_the_processor_keeps_the_settings_that_it_was_loaded_with(tmp_path):
    for part in tiny.internvl():
        part.save_pretrained(tmp_path / "source")
    model = vs.load(tmp_path / "source", device="cpu", processor_kwargs={"crop_to_patches": False})
    assert_holds(model, tmp_path / "out", removal(model, "projector"))
