"""Studies on small models whose answer is planted."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ImageEnhance

import vlmscope as vs
from support import tiny
from support.oracle import picture
from vlmscope import ops, studies
from vlmscope.report import write_report
from vlmscope.studies.common import random_directions
from vlmscope.studies.concept import prepare
from vlmscope.studies.dose import displace

ANSWER = ops.LogitDiff(10, 11)


def dark_and_bright(twins=30):
    images = [ImageEnhance.Brightness(picture(32, 32, n)).enhance(level) for n in range(twins) for level in (0.5, 1.3)]
    return vs.Samples(
        image=images, prompt="Is this bright?", label=["no", "yes"] * twins, twin=np.arange(twins).repeat(2)
    )


class Planted:
    """An LLM whose blocks do nothing, but for one that copies the mean visual token to the end of the prompt."""

    def __init__(self):
        self.hf, processor = tiny.idefics3()
        processor.image_processor.do_image_splitting = False
        self.blocks = self.hf.model.text_model.layers
        for block in self.blocks:
            block.self_attn.o_proj.weight.data.zero_()
            block.mlp.down_proj.weight.data.zero_()
        self.hf.model.text_model.norm = torch.nn.Identity()
        self.model, self.data = vs.wrap(self.hf, processor), dark_and_bright()
        visual = self.model.token_table("llm.0", self.data[0]).query("kind == 'visual'")["position"].tolist()

        def copy(module, args, hidden):
            return hidden if hidden.shape[1] == 1 else torch.cat([hidden[:, :-1], hidden[:, visual].mean(1, True)], 1)

        self.blocks[2].register_forward_hook(copy)
        self.profile = studies.layer_profile(self.model, self.data, groups="twin")
        self.probes, self.acts = self.profile.probes, self.profile.reads["acts"]
        self.test = self.data[np.array(self.probes.split) == "test"]
        self.u = self.probes.direction("llm.0").unit()

    def answer_along(self, vector, first=10, second=11):
        self.hf.lm_head.weight.data[first], self.hf.lm_head.weight.data[second] = vector, 0

    def dose_response(self):
        return studies.dose_response(self.model, self.test, self.probes, "llm.0", self.acts, ANSWER, groups="twin")


@pytest.fixture
def planted():
    return Planted()


def test_a_real_concept_is_readable_and_random_labels_are_not(planted):
    assert planted.profile.readable == planted.probes.sites
    assert "first at vision.embed" in planted.profile.sentence
    noise = planted.data.assign(label=np.random.default_rng(0).permutation(planted.data["label"]))
    assert "do not show" in studies.layer_profile(planted.model, noise, groups="twin").sentence


def test_a_site_that_ties_by_luck_does_not_hide_a_readable_stretch(planted):
    sites = planted.probes.sites
    stretch, lucky = sites[-4:], sites[0]

    def rows(perfect):
        return [(s, m, *[float(s in perfect)] * 3, 0.5) for s in sites for m in ("accuracy", "kappa")]

    results = {"val": rows([lucky, *stretch]), "test": rows(stretch)}
    probes = planted.probes.from_fields(**planted.probes.fields() | {"results": results})
    profile = replace(planted.profile, probes=probes)
    assert profile.best() == lucky and profile.judged_at in stretch
    assert profile.sentence.startswith("The concept is readable")


def test_removing_the_direction_that_the_answer_reads_removes_the_answer(planted):
    planted.answer_along(planted.u.vector)
    result = planted.dose_response()
    curve = np.array([point.value for point in result.outcomes["answer"].curve])
    np.testing.assert_allclose(curve / curve[0], 1 - np.array(result.doses), atol=1e-4)
    assert result.outcomes["answer"].is_specific and "beyond" in result.sentence
    assert result.same_probe[0] == 1 and result.same_probe[-1] == 0.5


def test_an_answer_that_reads_the_concept_elsewhere_survives(planted):
    means = planted.acts.sel(site="llm.0").groupby("label").mean().values
    planted.answer_along(ops.ProjectOut(planted.u)(torch.tensor(means[1] - means[0])))
    result = planted.dose_response()
    assert result.outcomes["answer"].curve[-1].low > 0
    assert not result.outcomes["answer"].is_specific and "cannot be told from" in result.sentence
    assert result.refitted_probe[-1].value > 0.8


def test_the_controls_are_judged_at_the_full_dose(planted):
    reader = torch.linspace(-1, 1, 32) + planted.u.vector
    planted.answer_along(reader)
    outcome = planted.dose_response().outcomes["answer"]
    tested = planted.acts.sel(site="llm.0")[np.array(planted.probes.split) == "test"]
    gap = tested.groupby("label").mean().diff("label").values[0] @ planted.u.vector.numpy()
    losses = gap * (random_directions(8, planted.u.vector, seed=0) @ reader).numpy()
    np.testing.assert_allclose(outcome.curve[0].value - outcome.random, np.outer(losses, [0, 0.5, 1]), atol=1e-4)
    assert outcome.chance.value == pytest.approx(losses.mean() * np.sign(outcome.curve[0].value), abs=1e-4)


def test_a_control_moves_each_token_exactly_as_far():
    hidden, (u, along, center) = torch.randn(5, 8), torch.nn.functional.normalize(torch.randn(3, 8), dim=-1)
    moved = [op(hidden) - hidden for op in (ops.ProjectOut(u, 0.6, center), displace(u, center, along, 0.6))]
    torch.testing.assert_close(moved[0].norm(dim=-1), moved[1].norm(dim=-1))


def test_patch_decay_tells_a_carried_change_from_an_overwritten_one(planted):
    carried = studies.patch_decay(planted.model, planted.test, planted.probes, "llm.0", groups="twin")
    np.testing.assert_allclose(carried.observed, carried.passive, atol=1e-4)
    np.testing.assert_allclose([carried.observed[0].value, carried.along_direction[-1].value], 1, atol=1e-4)
    assert carried.half_life is None and "no evidence" in carried.sentence

    planted.blocks[2].register_forward_pre_hook(lambda module, args: ops.ProjectOut(planted.u, 0.8)(args[0]))
    overwritten = studies.patch_decay(planted.model, planted.test, planted.probes, "llm.0", groups="twin")
    assert overwritten.along_direction[-1].value == pytest.approx(0.2, abs=1e-3)
    assert overwritten.half_life == 2 and "overwrite" in overwritten.sentence


def test_steering_measures_the_planted_slope(planted):
    planted.answer_along(3 * planted.u.vector)
    result = studies.steering(planted.model, planted.test[:2], planted.u * 0.5, ANSWER, max_new_tokens=2)
    assert result.slope == pytest.approx(1.5, abs=1e-3) and result.is_specific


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
    planted.answer_along(5 * planted.u.vector, bright, dark)
    result = studies.concept_study(planted.model, planted.data.assign(label=list(labels) * 30))
    assert (result.readability[0], result.use[0]) == ("Yes", "Yes")
    assert "follows the label" in result.use[1] and result.steering.slope > 0
    assert result.answer.is_inferred == (labels[0] == "murky")
    assert write_report(result, tmp_path).read_text().count('class="plot"') == 9
    only_in_the_flow = replace(result, profile=replace(result.profile, test_groups=1)).readability
    assert only_in_the_flow[0] == "Yes" and "the flow's probes do" in only_in_the_flow[1]


def test_the_whole_study_claims_nothing_from_a_handful_of_pictures(planted):
    result = studies.concept_study(planted.model, planted.data[:12])
    assert (result.readability[0], result.use[0]) == ("Not shown", "Undecided")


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
    result = studies.concept_study(vs.wrap(hf, processor), dark_and_bright())
    assert (result.readability[0], result.use[0]) == ("Yes", "Not tested")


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
