"""Explanations of one reply and scores of maps, against plain hooks and against a model whose truth is planted."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import vlmscope as vs
from support import families, tiny
from support.oracle import frames, picture
from support.subjects import shared
from vlmscope import Edit, Graph, Read, ops, report, studies, tokens
from vlmscope.cli import app
from vlmscope.studies.explaining.saliency import METHODS

SAMPLE = vs.Samples(image=picture(64, 64, 3), prompt="What is this?", response="A cat.")
HOSTILE = '</p><img src=x onerror="document.title=1"> & cat'


def log_probs(model, sample, change=None):
    """Of the response's tokens, by a plain pass in which `change` may replace the projector's output."""
    hf, inputs = model.hf_model, model.encode(sample)
    count = (model.token_table("llm.0", sample)["kind"] == "response").sum()
    with hf.model.multi_modal_projector.register_forward_hook(lambda *call: change and change(call[2])):
        logits = hf(**inputs).logits[0, -count - 1 : -1]
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, -count:, None])[:, 0]


def projected(model, sample):
    seen = []
    log_probs(model, sample, seen.append)
    return seen[0].detach()


@pytest.fixture(scope="module")
def planted():
    """A model whose vision tower mixes no patches, and which says " cat" for red in the picture."""
    hf, processor = tiny.llava()
    tower = hf.model.vision_tower
    for name, weight in tower.named_parameters():
        if "out_proj" in name:
            weight.data.zero_()
    model, rng = vs.wrap(hf, processor), np.random.default_rng(0)
    data = vs.Samples(image=[spotted(rng.integers(4, size=2) if n % 2 else None, n) for n in range(32)], prompt="?")
    inputs = model.encode(data.assign(response="A"))
    words = [processor.tokenizer.encode(word, add_special_tokens=False)[-1] for word in (" dog", " cat")]
    trained = [*hf.model.multi_modal_projector.parameters(), *hf.model.language_model.parameters()]
    optimiser = torch.optim.Adam(trained, 3e-3)
    for _ in range(60):
        optimiser.zero_grad()
        logits = hf(**inputs).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, torch.tensor(words * 16)).backward()
        optimiser.step()
    return vs.wrap(hf, processor)


def spotted(cell, seed):
    pixels = np.random.default_rng(seed).integers(120, 136, (64, 64, 3), dtype=np.uint8)
    if cell is not None:
        column, row = 16 * np.array(cell)
        pixels[row : row + 16, column : column + 16] = (255, 0, 0)
    return Image.fromarray(pixels)


def test_dependence_regions_and_heads_are_what_plain_hooks_give(planted):
    sample = vs.Samples(image=spotted((2, 1), 100), prompt="?", response="A cat.")
    found, grey = studies.why(planted, sample), vs.scenes.blanked(sample)
    with_picture = log_probs(planted, sample).detach()
    assert "".join(found.table["text"]).strip() == "A cat."
    assert found.table["dependence"].sum() == pytest.approx(
        (with_picture - log_probs(planted, grey)).sum().item(), abs=1e-3
    )

    word = found.table.loc[1]
    inside = torch.tensor(
        found.visual.eval("x0 >= {} and y0 >= {} and x1 <= {} and y1 <= {}".format(*word["region"])).tolist()
    )
    donor = projected(planted, grey)
    removed = log_probs(planted, sample, lambda output: torch.where(inside[:, None], donor, output))
    assert word["cost"] == pytest.approx((with_picture - removed)[-2].item(), abs=1e-3)

    head = found.heads.query("word == 1").iloc[0]
    projection = planted.hf_model.model.language_model.layers[int(head["site"].split(".")[1])].self_attn.o_proj
    seen, features = [], slice(8 * head["unit"], 8 * head["unit"] + 8)
    after = slice(found.visual["position"].max() + 1, None)

    def patch(_, inputs):
        inputs[0][0, after, features] = seen[0][0, after, features]

    with torch.no_grad():
        with projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            log_probs(planted, grey)
        with projection.register_forward_pre_hook(patch):
            patched = log_probs(planted, sample)
    assert head["cost"] == pytest.approx((with_picture - patched)[-2].item(), abs=1e-3)


@pytest.mark.parametrize("cell", [(0, 0), (2, 1), (3, 3)])
def test_the_word_that_needs_a_spot_peaks_on_it(planted, cell):
    found = studies.why(planted, vs.Samples(image=spotted(cell, 100), prompt="?"), "A cat")
    word = found.table.loc[1]
    assert word["dependence"] > 2 and word["is_confirmed"] and not found.is_own
    assert word["peak"] == pytest.approx(16 * np.array([*cell, *np.add(cell, 1)]))
    assert found.plot().axes and "A region stands out for “cat”" in found.sentence


def test_a_wrong_word_is_opposed_and_a_map_that_fails_its_test_is_not_shown(planted, tmp_path, monkeypatch):
    sample = vs.Samples(image=spotted((0, 0), 100), prompt="?")
    assert "It speaks against “dog”" in studies.why(planted, sample, "A dog").sentence

    monkeypatch.setitem(METHODS, "last", lambda reply, targets: np.tile(np.arange(16.0), (len(targets), 1)))
    misled = studies.why(planted, sample, "A cat", "last")
    assert 1 in misled.dependent and not misled.table["is_confirmed"].any()
    assert 'class="plot map"' not in report.write_why(misled, tmp_path).read_text()
    with pytest.raises(ValueError, match="explains nothing"):
        misled.plot_map(1)


def test_a_word_that_is_too_likely_to_double_can_still_depend_on_the_picture(planted):
    found = studies.why(planted, vs.Samples(image=spotted((0, 0), 100), prompt="?"), "A cat")

    def between(grey, with_picture):
        return replace(found, table=found.table.assign(grey_log_prob=np.log(grey), log_prob=np.log(with_picture)))

    assert between([0.55, 0.9], [0.99, 0.999]).dependent == [0]
    assert between([0.99, 0.999], [0.55, 0.9]).opposed == [0]


def test_the_true_map_scores_best_and_a_wrong_one_below_chance(planted):
    cells = [(0, 0), (1, 2), (3, 1), (2, 2), (0, 3), (3, 0)]
    boxes = [np.array([x, y, x + 1, y + 1]) / 4 for x, y in cells]
    images = [spotted(cell, 100 + seed) for seed, cell in enumerate(cells)]
    data = vs.Samples(image=images, prompt="?", response="A cat", box=[box.tolist() for box in boxes])
    like = planted.run(Graph(x=Read("llm.embed", tokens.visual, ops.Norm())), data)["x"]
    true = like.copy(data=np.eye(16)[[4 * y + x for x, y in cells]])
    maps = {"true": true, "wrong": -true, "default": "attention * occlusion"}
    found = studies.score_maps(planted, data, maps, tokens.word("cat"), tokens.box(vs.Column("box"), format="xyxy"))
    table = found.table
    assert table["pointing"].tolist() == pytest.approx([1, 0, 1, 1 / 16])
    assert (table.loc["true", ["deletion", "insertion"]] > 0.8 * found.dependence).all()
    assert table.loc["wrong", "deletion"] < 0.35 * found.dependence
    assert table.loc["true", "low"] > 0 > table.loc["wrong", "value"]
    assert "not shown to beat a random order: wrong" in found.sentence and found.plot().axes
    with pytest.raises(ValueError, match="of other pictures"):
        studies.score_maps(planted, data[::-1], maps)


def test_the_maps_are_those_of_plain_attention_and_autograd(llava):
    model, word = llava.model, tokens.word("cat")

    def mapped(method):
        return studies.saliency_map(model, SAMPLE, method, word).values[0]

    own, grey = projected(model, SAMPLE), projected(model, vs.scenes.blanked(SAMPLE))
    point = own.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(log_probs(model, SAMPLE, lambda _: point)[-2], point)
    np.testing.assert_allclose(mapped("gradient_activation"), (gradient * own).sum(-1)[0], atol=1e-5)

    integral = 0
    for node, weight in zip(*np.polynomial.legendre.leggauss(5), strict=True):
        point = torch.lerp(grey, own, (node + 1) / 2).requires_grad_()
        integral += torch.autograd.grad(log_probs(model, SAMPLE, lambda _: point)[-2], point)[0] * weight / 2  # noqa: B023
    expected = (integral * (own - grey)).sum(-1)[0].numpy()
    np.testing.assert_allclose(mapped("integrated_gradients"), expected, atol=1e-4)

    sites = model.sites("llm.*.pattern")
    seen = llava.oracle.record(dict(model.encode(SAMPLE)), *sites)
    is_visual = (model.token_table("llm.0", SAMPLE)["kind"] == "visual").tolist()
    attention = torch.stack([seen[site][0][0, :, -3] for site in sites]).mean((0, 1))[is_visual]
    np.testing.assert_allclose(mapped("attention"), attention, atol=1e-6)
    np.testing.assert_allclose(mapped("attention * lens"), attention * mapped("lens"), atol=1e-6)
    assert all(np.isfinite(mapped(method)).all() for method in METHODS)


@pytest.mark.parametrize("name", families.VLMS)
def test_every_family_is_explained(name, monkeypatch):
    # A random model's words hardly depend on the picture, and would not be followed through its heads.
    monkeypatch.setattr("vlmscope.studies.explaining.why.LEAST_DEPENDENCE", -np.inf)
    subject = shared(name)
    found = studies.why(subject.model, subject.data[0], "cat")
    assert set(found.skipped) == ({"regions"} if name in ("blip-2", "idefics2", "mllama") else set()), found.skipped
    assert np.isfinite(found.heads["cost"]).all() and len(found.heads) == 3 * len(found.table)


def test_a_clip_has_regions_in_each_frame(tmp_path):
    clip = vs.Samples(video=vs.Clip(frames(4), fps=2), prompt="What is this?")
    found = studies.why(shared("qwen2_vl").model, clip, "A cat.")
    assert not found.skipped and found.visual["image"].nunique() == 2 and (found.table["controls"] > 0).all()
    assert report.write_why(found, tmp_path).read_text().count("of those that the model saw") == 4


def test_characters_of_several_tokens_are_whole_words(llava):
    found = studies.why(llava.model, SAMPLE, "A 猫咪 🐈.")
    assert [text.strip() for text in found.table["text"]] == ["A", "猫", "咪", "🐈", "."]
    table = llava.model.token_table("llm.0", found.sample).query("kind == 'response'")
    assert "".join(table["token_text"]).strip() == "A 猫咪 🐈."


def test_the_command_writes_a_page_and_its_numbers_and_keeps_text_as_text(planted, tmp_path):
    for part in (planted.hf_model, planted.processor):
        part.save_pretrained(tmp_path / "model")
    spotted((2, 1), 100).save(tmp_path / "photo.png")

    def command(*arguments):
        common = ["--model", tmp_path / "model", "--out", tmp_path / "out", "--device", "cpu"]
        return CliRunner().invoke(app, ["why", *map(str, [*arguments, *common])])

    assert command(tmp_path / "photo.png", "--prompt", "?", "--answer", "A cat").exit_code == 0
    word = json.loads((tmp_path / "out/why.json").read_text())["words"][1]
    assert word["text"] == "cat" and word["dependence"] > 2 and word["peak"] == [32, 16, 48, 32]
    assert 'class="plot map"' in (tmp_path / "out/why.html").read_text()

    assert command(tmp_path / "photo.png", "--prompt", HOSTILE + "{x}", "--answer", HOSTILE).exit_code == 0
    assert "<img src=x" not in (tmp_path / "out/why.html").read_text()
    assert (tmp_path / "out/earlier/1/why.json").exists()
    for arguments, message in [
        ([tmp_path / "absent.png"], "There is no file"),
        ([tmp_path / "photo.png", "--map", "gradcam"], "There is no map"),
        ([tmp_path / "photo.png", "--answer", " "], "--answer is empty"),
    ]:
        assert message in command(*arguments).output


def test_an_edited_model_is_explained_with_its_edits(planted):
    blind = planted.edited(Graph(Edit("projector", tokens.all, ops.Zero())))
    found = studies.why(blind, vs.Samples(image=spotted((2, 1), 100), prompt="?"), "A cat")
    assert not found.dependent and "no word of this reply" in found.sentence
