"""Studies on small models whose answer is planted."""

import json
import re
from unittest import mock

import numpy as np
import pytest
import torch

import vlmscope as vs
from support import tiny
from support.oracle import picture
from support.planted import copying_model, lit
from vlmscope import ops, studies
from vlmscope.fit.significance import FIRST_CONTROLS
from vlmscope.report import write_report
from vlmscope.studies import concept, toolkit
from vlmscope.studies.causal.directions import MEANS, PROBE
from vlmscope.studies.concept import prepare

ANSWER = ops.LogitDiff(10, 11)


class Planted:
    def __init__(self, twins=30):
        self.model, self.data = copying_model(2), lit(twins=twins)
        self.hf, self.blocks = self.model.hf_model, self.model.hf_model.model.text_model.layers
        self.profile = studies.layer_profile(self.model, self.data)
        self.probes, self.acts = self.profile.probes, self.profile.reads["acts"]
        self.sides = np.array(self.probes.split)
        self.test, self.u = self.data[self.sides == "test"], self.probes.direction("llm.0").unit()

    def difference(self, side):
        means = self.acts.sel(site="llm.0")[self.sides == side].groupby("label").mean().values
        return torch.tensor(means[1] - means[0])

    def answer_along(self, vector, first=10, second=11):
        self.hf.lm_head.weight.data[first], self.hf.lm_head.weight.data[second] = vector, 0

    def dose_response(self, **options):
        return studies.dose_response(self.model, self.test, self.probes, "llm.0", self.acts, ANSWER, **options)

    def patch_decay(self):
        return studies.patch_decay(self.model, self.test, self.probes, "llm.0")


@pytest.fixture
def planted():
    return Planted()


def test_a_real_concept_is_readable_and_random_labels_are_not(planted):
    assert planted.profile.readable == planted.probes.sites and planted.profile.samples == 60
    assert planted.profile.significant and "first at vision.embed" in planted.profile.sentence
    noise = planted.data.assign(label=np.random.default_rng(0).permutation(planted.data["label"]))
    assert "not shown" in studies.layer_profile(planted.model, noise).sentence
    assert studies.layer_profile(planted.model, planted.data.assign(split=planted.sides)).samples == 18


def test_a_question_that_gives_the_label_away_makes_nothing_readable(vlm):
    images, labels = [picture(32, 32, n) for n in range(40)], np.array([0, 1] * 20)
    for slips, caveat in [(0, "The question could give the label away"), (8, "Only pictures with the same question")]:
        prompts = np.array(["A cat.", "What is this?"])[labels ^ (np.arange(40) < slips)]
        flow = studies.concept_flow(
            vlm.model, vs.Samples(image=images, prompt=prompts, label=labels), pooling="average"
        )
        # With no regard to the questions, the same features would pass.
        ignoring = flow._profile_for(toolkit.Design(labels, np.arange(40)))
        assert slips or ignoring.significant
        assert not flow.profile.significant and caveat in flow.sentence


def separations(result, removed):
    return result.table.query("outcome == 'answer' and removed == @removed").set_index("dose")["value"]


def test_removing_the_direction_that_the_answer_reads_removes_the_answer(planted):
    planted.answer_along(planted.u.vector)
    result = planted.dose_response()
    curve = separations(result, PROBE)
    np.testing.assert_allclose(curve / curve[0], 1 - curve.index, atol=1e-4)
    assert result.share_interval[0] < 1 < result.share_interval[1] < 1.1 and result.whole_share == pytest.approx(
        1, abs=1e-4
    )
    assert result.significant and "The loss exceeds" in result.sentence and not result.is_negligible
    assert result.table.query("outcome == 'same probe'")["value"].tolist()[::4] == [1, 0]


def test_an_answer_that_reads_the_concept_elsewhere_survives_and_costs_few_controls(planted):
    both = torch.stack([planted.u.vector, planted.difference("train")])
    planted.answer_along(ops.ProjectOut(both)(planted.difference("test")))
    result = planted.dose_response()
    assert result.follows_p < 0.05 and result.share == pytest.approx(0, abs=1e-3)
    assert not result.significant and len(result.random) == FIRST_CONTROLS


def test_the_losses_are_those_that_algebra_gives(planted):
    reader, mean = torch.linspace(-1, 1, 32) + planted.u.vector, planted.difference("train")
    planted.answer_along(reader)
    result, gap = planted.dose_response(), planted.difference("test")
    units = {PROBE: planted.u.vector, MEANS: mean / mean.norm()}
    for name, u in units.items():
        assert separations(result, name)[1] == pytest.approx(float((gap - (gap @ u) * u) @ reader), abs=1e-4)
    train = planted.acts.sel(site="llm.0")[planted.sides == "train"]
    drawn = toolkit.control_directions(train.groupby("label") - train.groupby("label").mean(), len(result.random), 0)
    np.testing.assert_allclose(
        result.random, result.sign * (gap @ units[result.direction]) * (drawn @ reader), atol=1e-4
    )


def test_with_enough_samples_the_controls_take_turns_on_two_halves_of_the_twins():
    planted = Planted(twins=40)
    reader = torch.linspace(-1, 1, 32) + planted.u.vector
    planted.answer_along(reader)
    result = planted.dose_response()

    u = torch.nn.functional.normalize(planted.difference("train"), dim=0)
    tested = torch.tensor(planted.acts.sel(site="llm.0")[planted.sides == "test"].values)
    gaps = (tested[1::2] - tested[::2]) @ u
    assert len(gaps) == 12
    assert result.loss.value == pytest.approx(float(result.sign * gaps.mean() * (u @ reader)), abs=1e-4)

    train = planted.acts.sel(site="llm.0")[planted.sides == "train"]
    drawn = toolkit.control_directions(train.groupby("label") - train.groupby("label").mean(), FIRST_CONTROLS, 0)
    halves = gaps[[0, 3, 4, 7, 8, 11]].mean(), gaps[[1, 2, 5, 6, 9, 10]].mean()
    assert abs(halves[0] - halves[1]) > 1e-2
    np.testing.assert_allclose(result.random, result.sign * torch.tensor(2 * halves) * (drawn @ reader), atol=1e-4)


def test_a_control_moves_each_token_exactly_as_far():
    hidden, donor, (u, along, center) = *torch.randn(2, 5, 8), torch.randn(3, 8)
    for edit, toward in [(ops.ProjectOut(u, 0.6, center), center), (ops.Patch(donor, u, 0.6), donor)]:
        own, control = (op(hidden) - hidden for op in (edit, ops.Displace(u, along, toward, 0.6)))
        torch.testing.assert_close(own.norm(dim=-1), control.norm(dim=-1))
        torch.testing.assert_close(torch.cosine_similarity(control, along).abs(), torch.ones(5))


def test_patch_decay_tells_an_overwritten_change_from_one_that_is_carried_rescaled_or_rotated(planted):
    carried = planted.patch_decay()
    np.testing.assert_allclose(
        carried.matrix("observed").iloc[:, :-1], carried.matrix("passive").iloc[:, :-1], atol=1e-4
    )
    np.testing.assert_allclose(carried.matrix("along").iloc[:, :-1], 1, atol=1e-4)
    assert not carried.significant and "never falls to a half" in carried.sentence

    rotation = torch.linalg.qr(torch.randn(32, 32, generator=torch.Generator().manual_seed(0))).Q
    for change in (lambda hidden: hidden / 2, lambda hidden: hidden @ rotation, ops.ProjectOut(planted.u, 0.8)):
        with planted.blocks[2].register_forward_pre_hook(lambda module, args, change=change: change(args[0])):
            found = planted.patch_decay()
        assert found.significant == isinstance(change, ops.Op) and found.matrix("excess").iloc[0, -2] < -0.1
    assert found.matrix("along").iloc[0, -2] == pytest.approx(0.2, abs=1e-3) and "suppress" in found.sentence
    assert found.half_lives()["value"].item() == pytest.approx(1 + 0.5 / 0.8, abs=1e-2) and len(found.plot().axes) == 3


def test_steering_measures_the_planted_slope(planted):
    planted.answer_along(3 * planted.u.vector)
    result = studies.steering(planted.model, planted.test[:2], planted.u * 0.5, ANSWER, max_new_tokens=2)
    assert result.slope == pytest.approx(1.5, abs=1e-3) and result.significant and len(result.random) == 38
    planted.answer_along(ops.ProjectOut(planted.u)(torch.ones(32)))
    result = studies.steering(planted.model, planted.test[:2], planted.u, ANSWER, max_new_tokens=2)
    assert not result.significant and len(result.random) == 2 * FIRST_CONTROLS


def test_steering_gives_what_plain_hooks_do_with_each_control_on_half_of_the_samples(vlm):
    model, data = vlm.model, lit(twins=2)
    vectors = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    direction = vs.Direction(vectors[0], site="llm.1")
    result = studies.steering(model, data, direction, ANSWER, [-1, 1], list(vectors[1:]), max_new_tokens=2)

    def answer(row, added):
        inputs = model.encode(data[row])
        is_visual = (inputs["input_ids"] == model.hf_model.config.image_token_id)[..., None]
        block = model.hf_model.get_submodule(model.anatomy.sites["llm.1"].path)
        with torch.no_grad(), block.register_forward_hook(lambda _, __, hidden: hidden + is_visual * added):
            logits = model.hf_model(**inputs).logits[0, -1]
        return float(logits[10] - logits[11])

    expected = np.array([[[answer(row, s * vector) for s in (-1, 0, 1)] for vector in vectors] for row in range(4)])
    np.testing.assert_allclose(result.answer, expected[:, 0], atol=1e-4)
    slopes = (expected[:, 1:, 2] - expected[:, 1:, 0]) / 2
    lowest, low, high, highest = np.argsort(expected[:, 0, 1])
    halves = [[lowest, highest], [low, high]]
    np.testing.assert_allclose(result.random, [slopes[halves[n % 2], n].mean() for n in range(4)], atol=1e-4)

    read = vs.Read("logits", vs.tokens.last, ANSWER)
    by_read = studies.steering(model, data, direction, read, [-1, 1], list(vectors[1:]), max_new_tokens=2)
    np.testing.assert_allclose(by_read.answer, expected[:, 0], atol=1e-4)


def test_uniform_attention_has_the_gaps_that_theory_gives(planted):
    for block in [*planted.blocks, *planted.hf.model.vision_model.encoder.layers]:
        for parameter in block.self_attn.q_proj.parameters():
            parameter.data.zero_()
    result = studies.spectral_gaps(planted.model, planted.test[:2])
    np.testing.assert_allclose(result.gaps["vision"], 1, atol=1e-5)
    np.testing.assert_allclose(result.gaps["llm"], 0.5, atol=1e-5)
    assert result.blind.all()


@pytest.mark.slow
@pytest.mark.parametrize("labels", [("no", "yes"), ("Yes", "no"), ("murky", "light")])
def test_the_whole_study_finds_a_planted_use_however_the_labels_are_written(planted, labels, tmp_path):
    words = planted.model.processor.tokenizer
    planted.hf.lm_head.weight.data.zero_()
    bright, dark = words.convert_tokens_to_ids(["ĠNo", "ĠYes"] if labels[0] == "Yes" else ["ĠYes", "ĠNo"])
    planted.answer_along(50 * planted.u.vector, bright, dark)
    result = studies.concept_study(planted.model, planted.data.assign(label=list(labels) * 30))
    assert [own["verdict"] for own in result.verdicts.values()] == ["Yes", "Yes", "No special treatment shown", "Yes"]
    assert result.dose.sign == 1 and result.steering.slope > 0 and result.dose.where == "visual" and not result.skipped
    page = write_report(result, tmp_path).read_text()
    assert re.findall('class="numbered" id="(.*?)"', page) == [
        "profile",
        "dose",
        "patching",
        "steering",
        "diagnosis",
        "spectra",
    ]
    assert json.loads((tmp_path / "summary.json").read_text())["used"]["share"] > 0.95
    assert all(len(finding.table) for finding in result.findings.values())


@pytest.mark.slow
def test_given_answers_reach_every_section_and_a_section_that_fails_loses_no_other(planted, tmp_path):
    planted.hf.lm_head.weight.data.zero_()
    planted.answer_along(
        50 * planted.u.vector, *planted.model.processor.tokenizer.convert_tokens_to_ids(["ĠNo", "ĠYes"])
    )
    with mock.patch.object(concept.patching.Patcher, "pooled", side_effect=MemoryError):
        result = studies.concept_study(planted.model, planted.data, answers={"yes": "No", "no": "Yes"})
    assert result.dose.significant and result.steering.significant and result.skipped == {"patching": "MemoryError()"}
    page = write_report(result, tmp_path).read_text()
    assert (
        "could not be done: MemoryError" in page and "log-odds of “No” against “Yes”" in page and result.dose.sign == 1
    )


@pytest.mark.slow
def test_several_questions_about_each_picture_are_studied(planted):
    planted.answer_along(
        5 * planted.u.vector, *planted.model.processor.tokenizer.convert_tokens_to_ids(["ĠYes", "ĠNo"])
    )
    data = planted.data[np.arange(60).repeat(2)].assign(prompt=["Is this bright?", "Is it a bright picture?"] * 60)
    result = studies.concept_study(planted.model, data)
    assert result.profile.questions == "several" and result.dose.significant and not result.skipped


def test_the_whole_study_claims_nothing_from_a_handful_of_pictures(planted):
    result = studies.concept_study(planted.model, planted.data[:8])
    assert not any(finding.significant for finding in (result.profile, result.dose, result.patching))
    assert result.verdicts["used"]["verdict"] == "Not tested" and "Add samples" in result.verdicts["used"]["next"]
    assert [entry["p"] for entry in result.verdicts.values()] == [None] * 4


def test_copies_of_a_picture_stay_on_one_side_of_the_split():
    data = vs.Samples(image=[picture(8, 8, n % 10) for n in range(20)], label=[0, 1] * 10)
    split = prepare(data, "label")["split"]
    assert (split[:10] == split[10:]).all()
    with pytest.raises(ValueError, match=r"Samples \[0, 10\] are one group"):
        prepare(data.assign(split=["train"] * 10 + ["test"] * 10), "label")


def test_an_encoder_whose_blocks_do_nothing_is_not_said_to_use_the_concept():
    hf, processor = tiny.vit()
    for block in hf.layers:
        block.attention.o_proj.weight.data.zero_()
        block.mlp.fc2.weight.data.zero_()
    result = studies.concept_study(vs.wrap(hf, processor), lit())
    assert [result.verdicts[name]["verdict"] for name in ("readable", "used")] == ["Yes", "Not tested"]
    assert not result.skipped


def test_a_gap_is_called_blind_exactly_where_it_ignores_the_picture():
    data = vs.Samples(image=[picture(40, 40, seed) for seed in range(4)], prompt="What is this?")
    for build in (tiny.gemma3, tiny.paligemma):
        result = studies.spectral_gaps(vs.wrap(*build()), data)
        assert result.blind.tolist() == (np.ptp(result.gaps["llm"].values, axis=0) < 1e-6).tolist()


def test_awkward_labels_still_give_a_contrast():
    images = [picture(8, 8, n) for n in range(30)]
    capped = prepare(vs.Samples(image=images, label=np.minimum(np.arange(30) / 10, 1)), "label")
    assert ((capped["contrast"] == "high") == (capped["label"] == 1)).all()
    assert len(set(prepare(vs.Samples(image=images, group=["a", "b"] * 15), "group")["group"])) == 30
