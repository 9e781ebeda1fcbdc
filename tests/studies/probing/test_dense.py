"""Dense studies on a small ViT whose answer is planted."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

import vlmscope as vs
from support import tiny
from support.subjects import shared
from vlmscope import Edit, Graph, Read, ops, studies, tokens
from vlmscope.report import write_report
from vlmscope.studies.toolkit import control_directions


def marked_patches(count=80, fixed=False):
    """Red says with little noise whether a patch is marked, and green with much. Blue is noise."""
    rng = np.random.default_rng(0)
    masks = rng.random((count, 4, 4)) < (np.array([0.97, 0.97, 0.03, 0.03]) if fixed else 0.5)
    signal = 0 if fixed else masks[..., None] - 0.5
    colours = 128 + signal * np.array([12, 100, 0]) + rng.normal(size=(count, 4, 4, 3)) * [4, 35, 0]
    pixels = colours.repeat(8, 1).repeat(8, 2) + rng.normal(size=(count, 32, 32, 3)) * [0, 0, 30]
    return vs.Samples(image=list(pixels.clip(0, 255).astype(np.uint8)), mask=list(masks))


def planted(green=False):
    """Blocks that do nothing. The embedding puts red in dimension 0, perhaps green in 1, and blue in the rest."""
    hf, processor = tiny.vit()
    embeddings, weight = hf.embeddings, hf.embeddings.patch_embeddings.projection.weight.data
    weight.zero_()
    weight[:, 2].view(24, 64)[:, :24] = torch.eye(24) * 0.13
    weight[0, 2], weight[0, 0] = 0, 1 / 64
    if green:
        weight[1, 2], weight[1, 1] = 0, 1 / 64
    embeddings.position_embeddings.data.zero_()
    for block in hf.layers:
        for layer in (block.attention.o_proj, block.mlp.fc2):
            layer.weight.data.zero_()
            layer.bias.data.zero_()
    return vs.wrap(hf, processor)


@pytest.fixture(scope="module")
def single():
    return studies.dense_profile(planted(), marked_patches(), "mask")


@pytest.fixture(scope="module")
def redundant():
    return studies.dense_profile(planted(green=True), marked_patches(), "mask")


def test_a_concept_in_one_direction_is_told_from_one_held_redundantly(single, redundant):
    one, several = (studies.dense_ablation(profile, "vision.0") for profile in (single, redundant))
    for ablation in (one, several):
        assert ablation.at("same probe", "vision.0", 0).value > 0.95
        assert ablation.at("same probe", "vision.0").value == pytest.approx(0.5, abs=0.06)
        assert ablation.random("same probe", "vision.0").min() > 0.95
    assert one.at("refitted probe", "vision.0").value < 0.65
    assert several.at("refitted probe", "vision.0").value > 0.85

    one, several = (studies.erasure(profile, "vision.0").table for profile in (single, redundant))
    assert one["rank"]["iterated projection"] < several["rank"]["iterated projection"]
    assert several["value"][["LEACE", "iterated projection"]].max() < 0.62


def test_the_curves_of_an_ablation_equal_edits_made_by_hand(redundant):
    model, probes, test = redundant.model, redundant.probes, redundant.data[redundant.data["split"] == "test"]
    table = studies.dense_ablation(redundant, "vision.0", samples=1000).table.set_index(["curve", "control", "dose"])
    along = control_directions(redundant._residuals("vision.0"), 2, 0)[1]
    control = ops.Displace(probes.direction("vision.0"), along, probes.center("vision.0"))
    for number, dose, op in [(0, 0.75, ops.ProjectOut(probes, 0.75, probes)), (2, 1.0, control)]:
        graph = Graph(Edit("vision.0", tokens.visual, op), x=Read("vision.*", tokens.visual, ops.Score(probes)))
        said = model.run(graph, test)["x"].transpose("site", ...).values
        own, *later = (average_precision_score(np.ravel(test.cells("mask")), site.ravel()) for site in said)
        assert table["value"]["same probe", number, dose] == pytest.approx(own, abs=1e-4)
        assert table["value"]["later probes", number, dose] == pytest.approx(np.mean(later), abs=1e-4)


def test_a_change_carried_untouched_equals_its_null(redundant):
    found = studies.retention(redundant)
    np.testing.assert_allclose(found.matrix("observed").iloc[:, :-1], found.matrix("passive").iloc[:, :-1], atol=1e-4)
    np.testing.assert_allclose(found.matrix("along").loc["vision.embed"].iloc[:-1], 1, atol=1e-4)
    np.testing.assert_allclose(found.matrix("observed", "whole").loc["vision.embed"].iloc[:-1], 1, atol=1e-4)
    assert np.isinf(found.half_lives()).all(axis=None)
    assert not found.significant and found.gain == pytest.approx(1, abs=1e-3) and len(found.plot().axes) > 5


def test_a_change_that_a_block_overwrites_falls_below_its_null():
    def overwrite(module, args, hidden):
        return torch.cat([hidden[..., 1:2] * 0.12, hidden[..., 1:]], -1)

    model = planted(green=True)
    model.hf_model.layers[1].register_forward_hook(overwrite)
    # The read at vision.1 comes before the hook, so the first site to see it is vision.2.
    profile = studies.dense_profile(model, marked_patches(), "mask")
    found, (red, green, *_) = (
        studies.retention(profile, "vision.0"),
        profile.probes.direction("vision.0").unit().vector.tolist(),
    )
    assert found.matrix("excess").loc["vision.0", "vision.1"] == pytest.approx(0, abs=1e-4)
    assert found.matrix("excess", column="high").loc["vision.0", "vision.2"] < -0.1
    assert found.matrix("along").loc["vision.0", "vision.2"] == pytest.approx(1 - red**2 + 0.12 * red * green, abs=1e-4)
    assert 1 < found.half_lives()["value"]["vision.0"] < 2
    assert found.significant and "suppress" in found.sentence


def test_the_controls_tell_what_position_and_random_weights_give(single):
    assert single._beats("position", "vision.0") and single._score("position", "vision.0").value < 0.6
    prior = studies.dense_profile(shared("vit").model, marked_patches(fixed=True), "mask")
    assert prior._score("position", "vision.0").value > 0.9
    assert "do not show that the model adds anything" in prior.sentence and "to position" in prior.sentence


def test_the_best_site_is_judged_against_its_own_parts_chance(single):
    rows = [("vision.0", "ap", 0.8, 0, 1, 0.4), ("llm.0", "ap", 0.94, 0, 1, 0.9)]
    probes = single.probes._from_fields(**single.probes._field_values() | {"results": {"val": rows}})
    assert replace(single, probes=probes).best(["vision.0", "llm.0"]) == "vision.0"


def test_interventions_prefer_pictures_with_something_marked(single):
    empty = single.labels["vision"].where(single.labels["vision"]["sample"] % 4 == 0, 0)
    assert all(replace(single, labels={"vision": empty})._independent_tests()[:3] % 4 == 0)


def test_depth_is_read_from_rendered_scenes_with_twins_kept_together():
    data = vs.scenes.pedestrians(18, maps=True)
    profile = studies.dense_profile(shared("vit").model, data, "depth")
    assert (profile.data["split"][::2] == profile.data["split"][1::2]).all()
    assert profile.metric == "mae" and profile.curve("linear", "r2")["low"].max() > 0.3
    pixels = np.reshape(data.cells("depth")[0], (4, 128, 4, 128))
    np.testing.assert_allclose(profile.labels["vision"][0, -4:], np.nanmean(pixels[-1], (0, 2)), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parts"), [("qwen3_vl", 3), ("llava", 3), ("idefics2", 1)])
def test_the_whole_study_follows_a_vlm_as_far_as_its_tokens_have_places(name, parts, tmp_path):
    study = studies.dense_study(shared(name).model, marked_patches(16), "mask", causal_samples=2)
    assert len(study.profile.acts) == parts
    reached = study.retention.matrix("observed").loc["vision.0"].iloc[1:]
    assert (reached > 0).all() and reached.index[-2:].tolist() == ["llm.3" if parts == 3 else "vision.2", "output"]
    assert study.retention.matrix("signed", "whole").loc["vision.embed", "output"] == pytest.approx(1, abs=1e-3)
    assert write_report(study, tmp_path).read_text().count('class="plot"') == 5 and not study.skipped


def test_several_classes_are_probed_and_erased_but_have_no_direction_to_follow(tmp_path):
    data = marked_patches(16)
    data = data.assign(mask=[mask * (1 + np.arange(4) // 2) for mask in data.cells("mask")])
    study = studies.dense_study(shared("vit").model, data, "mask", "majority")
    assert study.profile.probes.classes == (0, 1, 2) and study.erasure.table["rank"]["LEACE"] == 2
    assert "follows one direction" in write_report(study, tmp_path).read_text()
