"""The flow of a concept through small models in which its fate is planted."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch

import vlmscope as vs
from support.oracle import picture
from support.planted import copying_model
from support.planted import lit as lit_twins
from support.subjects import shared
from vlmscope import studies
from vlmscope.studies.causal.steering import Steerer
from vlmscope.studies.toolkit import answer_log_probs, control_directions, named, words_for

TWINS = 50
lit = partial(lit_twins, twins=TWINS)


class Planted:
    """Yes leads No by `slope` times the brightness, which is -1 or 1, plus `bias`.

    `forget` names a part that drops all. If it is `obedient`, an instruction after the question removes the bias.
    """

    def __init__(self, slope=5.0, bias=0.0, forget=None, obedient=False):
        self.model = copying_model(1)
        hf, processor, llm = self.model.hf_model, self.model.processor, self.model.hf_model.model.text_model
        means = self.model.run(vs.Graph(x=vs.Read("llm.0", vs.tokens.visual, vs.ops.Mean())), lit([0.5, 1.3], twins=8))[
            "x"
        ]
        dark, bright = torch.tensor(means.groupby("label").mean().values)
        self.u, middle = (bright - dark) / (bright - dark).norm(), (bright + dark) / 2
        self.unit = (bright - dark).norm().item() / 2
        plain = len(self.model.token_table("llm.0", lit()[0]))
        self.yes, self.no = processor.tokenizer.convert_tokens_to_ids(["ĠYes", "ĠNo"])

        def answer(module, args, logits):
            logits = torch.zeros_like(logits)
            logits[..., self.no] = 20
            logits[..., self.yes] = (
                20 + bias * (not (obedient and self.length > plain)) + slope * ((args[0] - middle) @ self.u) / self.unit
            )
            logits[..., hf.generation_config.eos_token_id] = 1e3 * (self.steps > 0)
            self.steps += 1
            return logits

        hf.lm_head.register_forward_hook(answer)
        llm.register_forward_pre_hook(self.restart, with_kwargs=True)
        parts = {"vision tower": hf.model.vision_model.encoder.layers[1], "projector": hf.model.connector}
        if forget:
            (parts | {"LLM": llm.layers[2]})[forget].register_forward_pre_hook(lambda _, a: (0 * a[0] + 0.1, *a[1:]))

    def restart(self, module, args, kwargs):
        self.steps = int(kwargs["inputs_embeds"].shape[1] == 1)
        self.length = kwargs["inputs_embeds"].shape[1]


@cache
def followed(**fate):
    planted = Planted(**fate)
    return planted, studies.concept_flow(planted.model, lit([0.5, 1.3]), pooling="average")


def verdict(planted, flow):
    (only,) = studies.diagnose(planted.model, flow).verdicts
    return only


def test_a_model_that_reads_and_uses_the_concept_is_fine():
    found = verdict(*followed())
    assert (found.verdict, found.probe.value, found.greedy.value, found.unanswered) == ("fine", 1, 1, 0)


def test_an_answer_with_a_bad_threshold_is_a_cognitive_failure_that_a_shift_mends():
    planted, flow = followed(bias=-15)
    diagnosis = studies.diagnose(planted.model, flow)
    (found,) = diagnosis.verdicts
    assert (found.verdict, found.model.value, found.gap.value) == ("cognitive", 0, 1)
    assert found.shifted.value == found.logit_probe.value == 1 and abs(found.logit_null.value) < 0.5
    assert "with shuffled labels" in diagnosis.sentence
    assert diagnosis.logit_probe.tokens[["token", "label"]].values.tolist() == [[" Yes", "yes"]]
    assert diagnosis.logit_probe.tokens["weight"][0] > 0 and len(diagnosis.plot().axes) == 2


def test_an_answer_that_ignores_the_concept_is_a_cognitive_failure_that_no_shift_mends():
    found = verdict(*followed(slope=0, bias=1))
    assert found.verdict == "cognitive" and found.shifted.value <= 0 and found.logit_probe.value <= 0


def test_a_failure_that_the_standard_instruction_removes_is_one_of_wording():
    found = verdict(*followed(bias=-15, obedient=True))
    assert (found.verdict, found.model.value, found.reworded.value) == ("wording", 0, 1)


def test_a_concept_that_never_reaches_the_last_token_is_no_cognitive_failure():
    model = copying_model(1)
    model.hf_model.model.text_model.layers[2].register_forward_hook(
        lambda *call: torch.cat([call[2][:, :-1], 0 * call[2][:, -1:] + 1], 1)
    )
    model.hf_model.lm_head.weight.data[model.processor.tokenizer.convert_tokens_to_ids("ĠYes")] = 5
    (found,) = studies.diagnose(model, studies.concept_flow(model, lit(), pooling="average")).verdicts
    assert (found.verdict, found.probe.value) == ("undecided", 1) and "only the visual tokens" in found.reason


@pytest.mark.parametrize(("part", "site"), [("vision tower", "vision.1"), ("projector", "projector"), ("LLM", "llm.2")])
def test_a_part_that_drops_the_concept_is_a_perceptual_failure_of_that_part(part, site):
    planted, flow = followed(forget=part)
    found = verdict(planted, flow)
    assert (found.verdict, found.lost_in) == ("perceptual", part)
    assert flow.changes[["end", "value"]].values.tolist() == [[site, -1]]


@pytest.mark.parametrize("seed", range(2))
def test_labels_that_are_noise_get_no_verdict(seed):
    model, data = followed()[0].model, lit([0.5, 1.3])
    noise = data.assign(label=np.random.default_rng(seed).permutation(data["label"]))
    flow = studies.concept_flow(model, noise, pooling="average")
    assert verdict(followed()[0], flow).verdict == "undecided" and "not shown" in flow.sentence
    assert flow.changes.empty


def test_a_site_that_ties_by_luck_is_not_the_best():
    flow = replace(followed()[1])
    stretch = flow.used[-4:]
    vars(flow)["scores"] = flow.scores.assign(validation=flow.scores["site"].isin([flow.used[0], *stretch]) * 1.0)
    assert flow.best()["site"] in stretch


def test_each_subset_gets_its_own_probes_and_verdict():
    near, far = lit([0.5, 1.3]), lit([0.9, 0.9], start=100)
    data = vs.Samples(image=[*near["image"], *far["image"]], prompt="Bright?", label=["dim", "vivid"] * 2 * TWINS)
    data = data.assign(distance=np.repeat([5, 50], 2 * TWINS), twin=np.arange(2 * TWINS).repeat(2))
    planted = Planted()
    flow = studies.concept_flow(planted.model, data.assign(prompt="Is this bright?"), by="distance")
    assert flow.answers.words == {"dim": ("No",), "vivid": ("Yes",)}
    table = studies.diagnose(planted.model, flow).table
    assert table[["verdict", "lost_in"]].fillna("").values.tolist() == [["fine", ""], ["perceptual", "vision tower"]]
    assert (flow.data["split"][::2] == flow.data["split"][1::2]).all()
    assert flow.plot().axes[0].images[0].get_array().shape == (5, 11)


def test_a_model_that_names_no_answer_is_not_blamed():
    planted, data = followed()[0], lit([0.5, 1.3], twins=20)
    flow = studies.concept_flow(planted.model, data, pooling="average", answers={"no": "cat", "yes": "dog"})
    assert "name no answer" in verdict(planted, flow).reason


def test_the_features_are_the_pooled_tokens_of_a_plain_hook(vlm):
    data = vs.Samples(image=[picture(48, 32, n) for n in range(12)], prompt="What is this?", label=[0, 1] * 6)
    flow = studies.concept_flow(vlm.model, data, at=0.3)
    seen = []
    with vlm.model.hf_model.model.text_model.norm.register_forward_hook(lambda m, a, out: seen.append(out[0])):
        vlm.model.hf_model(**vlm.model.encode(data[3]))
    table, hidden = vlm.model.token_table("llm.0", data[3]), seen[0].detach().numpy()
    visual, x = (table["kind"] == "visual").values, (table["x0"] + table["x1"]).values / 2 / 48
    parts = {"average": [visual], "sides": [visual & (x < 0.3), visual & (x >= 0.3)]}
    for pooling, regions in parts.items():
        expected = np.hstack([*(hidden[region].mean(0) for region in regions), hidden[-1]])
        vlm.assert_same(flow.features.at_site(flow.reads, pooling, "llm.norm", [3])[0], expected)
    joined = torch.cat([flow.direction("llm.1", part).vector for part in ("visual", "last")])
    torch.testing.assert_close(joined, flow.probes["all", "average"].direction("llm.1").vector)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava", "mllama", "blip-2", "paligemma"])
@pytest.mark.slow
def test_the_flow_runs_on_families_of_every_kind(family):
    model = shared(family).model
    flow = studies.concept_flow(model, lit([0.3, 0.9, 1.5], twins=7), answers={0: "Zero", 1: "cat", 2: "a pedestrian"})
    assert flow.scores.query("site == 'vision.0' and pooling == 'average'")["value"].item() > 0.4
    assert flow.features.sites[-1] == "llm.norm" and verdict(shared(family), flow).verdict == "undecided"
    steered = studies.probe_steering(model, flow, strengths=[1], pictures=1, controls=2, max_new_tokens=2)
    assert steered.flips.shape == (1, 3, 2) and not steered.flips[..., 0].any()


def test_answers_of_several_tokens_are_scored_over_all_of_them(vlm):
    words = {"a": ("Yes",), "b": ("1",), "c": ("12",), "d": ("zebra crossing",)}
    found, tokenizer = answer_log_probs(vlm.model, vlm.data[:2], words), vlm.model.processor.tokenizer

    def chance(row, text):
        inputs, ids = vlm.inputs(row), tokenizer.encode(text, add_special_tokens=False)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([ids])], 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        steps = vlm.model.hf_model(**inputs).logits[0, -len(ids) - 1 : -1].double().softmax(-1)
        return steps[range(len(ids)), ids].prod().item()

    for row in range(2):
        zebra = sum(chance(row, text) for text in (" zebra crossing", " Zebra crossing", " Zebra Crossing"))
        one = chance(row, " 1") + chance(row, "1") - chance(row, " 12")
        np.testing.assert_allclose(found[row, 1:], np.log([one, chance(row, " 12"), zebra]), atol=1e-4)
        assert found[row, 0] > np.log(chance(row, " Yes"))


@pytest.mark.parametrize(
    ("labels", "text", "expected"),
    [
        (["no", "yes"], "Yes, there is no doubt.", 1),
        (["no", "yes"], "There is no pedestrian.", 0),
        (["no", "yes"], "[Yes, No].", -1),
        (["no", "yes"], "Nothing but a nose.", -1),
        (["left", "right"], "On the RIGHT side.", 1),
        (["left", "right"], "Either left or right.", -1),
        (["red", "red car"], "A red car.", 1),
        ([0, 1, 2], "Answer: 2.", 2),
        ([0, 1, 2], "There are two people.", 2),
        ([0, 1, 2], "12", -1),
        ([0, 1, 2], "None.", 0),
        ([0, 1, 2], "No, there are two.", 2),
        ([0, 1, 2], "There are five people and no cars.", -1),
        ([0, 1, 2], "There is no way to tell.", -1),
        ([0, 1, 2], "There is no one ahead.", 0),
        ([0, 1, 2], "Twenty-one", -1),
        ([0.0, 1.0, 2.0], "[One, Two]", -1),
        ([0.0, 1.0, 2.0], "Two", 2),
        (["no", "yes"], "There is a pedestrian with no hat.", -1),
        (["left", "right"], "On the left-hand side.", 0),
        (["no", "yes"], "The image does not depict a person.", 0),
        (["no", "yes"], "There isn't a pedestrian ahead.", 0),
        (["no", "yes"], "The picture shows no people.", 0),
        (["no", "yes"], "The image does not contain enough information.", -1),
        (["no", "yes"], "A man is there, and he does not have a hat.", -1),
        (["no", "yes"], "Yes, but it does not show his face.", 1),
        (["left", "right"], "The image does not depict a person.", -1),
    ],
)
def test_a_text_names_an_answer_or_none(labels, text, expected):
    assert named(text, words_for(labels, None)) == expected


@pytest.mark.parametrize(("where", "site"), [("visual", "llm.0"), ("last", "llm.2"), ("both", "llm.2")])
def test_steering_flips_at_the_strength_that_algebra_gives(where, site):
    planted, flow = followed()
    grid = np.geomspace(1e-3, 1e3, 40)
    options = {"relative": False, "strengths": grid, "pictures": 2, "controls": 2, "max_new_tokens": 2}
    prompts = {"describe": "Is this bright?", "unrelated": "Is this bright?"}
    found = studies.probe_steering(planted.model, flow, site, where, "yes", "no", **options, **prompts)
    lead = np.diff(answer_log_probs(planted.model, found.data, flow.answers.words).values)[:, 0]
    # Only the part that is added where the answer reads it counts: after block 1, that is the last token.
    slope = 5 * (flow.direction(site, "visual" if where == "visual" else "last").vector @ planted.u).item()
    needed = -lead / (slope / planted.unit)
    np.testing.assert_allclose(found.smallest, grid[np.searchsorted(grid, needed)])
    assert [text.split()[0] for text in found.texts.iloc[0, [0, -1]]] == ["No", "Yes"]
    assert (found.damage[..., 0] == 0).all() and found.damage[0, 0, -1] > 1


def test_a_relative_strength_moves_each_token_by_that_share_of_its_length():
    hidden, own, random = torch.randn(4, 8), torch.randn(8), torch.randn(2, 8)
    steerer = Steerer.against_random("0", "last", vs.Direction(own), random.numpy(), 0, relative=True)
    for number, vector in enumerate([own, *control_directions(random, 1, 0)]):
        moved = steerer.op("last", number, 0.3)(hidden) - hidden
        torch.testing.assert_close(moved, 0.3 * torch.outer(hidden.norm(dim=-1), vector / vector.norm()))


def test_every_second_random_control_lies_among_the_principal_axes_as_the_direction_does():
    residuals = np.eye(8)[:3] * [[9], [3], [1]]
    own = torch.arange(1.0, 9)
    control = Steerer.against_random("0", "last", vs.Direction(own), residuals, 0, relative=False).control("last", 1)
    torch.testing.assert_close(control[:3].abs(), own[:3])
    assert control.norm() == pytest.approx(own.norm()) and not torch.allclose(control[3:].abs(), own[3:])


def test_directions_agree_and_transfer_where_the_concept_is_the_same():
    planted, flow = followed()
    again = studies.concept_flow(planted.model, lit([0.5, 1.3], twins=20, start=200), pooling="average")
    opposed = studies.concept_flow(planted.model, lit([1.3, 0.5], twins=20, start=300), pooling="average")
    found = studies.concept_cosines({"one": flow, "again": again, "opposed": opposed})
    assert found.cosines["one"]["again"] > found.chance["one"]["again"] and found.cosines["one"]["opposed"] < -0.8
    for other, accuracy in [(again, 1), (opposed.data, 0)]:
        scores = studies.probe_transfer(planted.model, flow, other).scores
        assert scores.query("site == 'llm.norm' and metric == 'accuracy'")["value"].item() == accuracy
    with pytest.raises(ValueError, match="probes were fitted on"):
        studies.probe_transfer(planted.model, flow, flow.data)
    assert studies.probe_transfer(planted.model, flow, flow).samples == len(flow._rows("all", "test"))
    with pytest.raises(ValueError, match="another model's"):
        studies.probe_transfer(shared("idefics3").model.randomised(), flow, again.data[:2])


def test_models_share_one_figure():
    flows = {"sound": followed()[1], "blind": followed(forget="projector")[1]}
    comparison = studies.compare_flows({"brightness": flows})
    assert comparison.table["verdict"].tolist() == ["fine", "perceptual"]
    assert [len(ax.images) for ax in comparison.plot().axes] == [1, 1, 0]


@pytest.mark.parametrize("classes", [2, 3])
def test_adamw_finds_the_direction_that_the_default_solver_does(classes):
    rng = np.random.default_rng(0)
    target = rng.integers(classes, size=400)
    acts = (rng.normal(size=(400, 6)) + 2 * np.eye(6)[target]) * [1, 10, 1, 0.1, 1, 1] + 50
    with torch.no_grad():
        descended, solved = (vs.fit_probes(acts, target, solver=name, shuffles=2) for name in ("adamw", "l2"))
    ours, theirs = (probes.direction(None, 1, 0).vector * torch.tensor(acts.std(0)) for probes in (descended, solved))
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.95
    assert descended.scores["value"][0] == pytest.approx(solved.scores["value"][0], abs=0.05)
    assert descended.scores["null"][0] < descended.scores["low"][0]
    assert len(descended.fits["0"]["accuracies"]) == len(descended.fits["0"]["rates"]) == 10
