"""Verdicts on a tiny VLM that was trained to a known truth, with something else that goes with the label."""

from functools import partial

import numpy as np
import pytest

import trained_models
import vlmscope as vs
from known_truths import samples, trained
from support.releases import depends_on_trained_weights
from vlmscope import ops, studies, tokens
from vlmscope.fit.readability import held_out_outputs, nearest_class
from vlmscope.report import write_report
from vlmscope.studies import toolkit as tk
from vlmscope.studies.toolkit.near_copies import with_near_copies
from vlmscope.studies.toolkit.nuisances import Nuisances


def words(study):
    return [study.verdicts[name]["verdict"] for name in ("readable", "used", "steerable")]


@pytest.mark.slow
def test_a_concept_that_is_used_gets_three_times_yes(tmp_path):
    study = studies.concept_study(trained(0), samples("uses", 80, 0))
    assert words(study) == ["Yes"] * 3
    assert "Can the label be predicted from the model?" in write_report(study, tmp_path).read_text()


@pytest.mark.slow
@depends_on_trained_weights
def test_a_column_that_goes_with_the_label_is_found_and_held_fixed(tmp_path):
    model, data = trained(0), samples("nuisance", 80, 0)
    assert words(studies.concept_study(model, data, within=False)) == ["Yes"] * 3
    study = studies.concept_study(model, data.assign(id=np.argsort(np.argsort(data["label"])), noise=np.arange(80) % 3))
    assert study.flow.nuisances.held == ("tint",)
    assert words(study) == ["Not shown", "No", "No"]
    assert "with the same &#39;tint&#39;" in write_report(study, tmp_path).read_text()

    profile = studies.layer_profile(model, data)
    dose = studies.dose_response(
        model, data, profile.probes, "llm.0", profile.reads["acts"], ops.LogitDiff("Yes", "No")
    )
    assert not (profile.significant or dose.significant) and "with the same 'tint'" in dose.sentence


@pytest.mark.slow
def test_direct_calls_look_for_that_column_too():
    model, data, answer = trained(0), samples("nuisance", 160, 0), ops.LogitDiff("Yes", "No")
    acts = model.run(vs.Graph(acts=vs.Read("projector", tokens.visual, ops.Mean())), data)["acts"]
    given = model, data, vs.fit_probes(acts, "label"), "projector", acts, answer
    assert studies.dose_response(*given, within=False).significant
    dose = studies.dose_response(*given)
    assert not dose.significant and "with the same 'tint'" in dose.sentence
    assert studies.dose_response(model, data[np.array(given[2].split) == "test"], *given[2:]).sentence == dose.sentence

    search = partial(studies.alignment_search, model, data, answer, "llm.2", ranks=[1])
    assert search(within=False).significant and not search().significant


@pytest.mark.slow
def test_steering_can_be_tested_against_the_errors_of_its_own_direction():
    assert trained_models.steering("uses", 0) and not trained_models.steering("blind", 0)


@pytest.mark.slow
@pytest.mark.parametrize("claims", [trained_models.probe_steering_in_white_noise, trained_models.dense_in_white_noise])
def test_a_probe_of_the_tint_that_is_used_moves_the_answer_and_one_of_the_ignored_tint_does_not(claims):
    assert claims("uses", 0) and not claims("ignores", 0)


@pytest.mark.slow
def test_a_massive_feature_does_not_make_a_probe_of_random_masks_matter():
    assert not any(trained_models.dense("ablation", seed) for seed in range(2))


@pytest.mark.slow
def test_a_diagnosis_leaves_out_each_town_in_turn():
    model, towns = trained(0), np.arange(60) // 10
    data = samples("uses", 60, 0).assign(town=towns).split_by("town", test=0, val=1)
    flow = studies.concept_flow(model, data)
    assert flow.profile.samples == 10 and studies.diagnose(model, flow).verdicts[0].samples == 60
    assert len(set(zip(towns, flow._folds_in_turn, strict=True))) == len(set(flow._folds_in_turn)) == 6
    # Without the column, nothing shows which of the training samples are of one town.
    assert studies.concept_study(model, data.assign(town=None)).diagnosis.verdicts[0].samples == 10


def test_the_middle_counts_are_read_where_all_lie_along_one_direction():
    rng, counts = np.random.default_rng(0), np.arange(100) % 5
    features = rng.normal(size=(100, 20)) + 4 * np.outer(counts, rng.normal(size=20))
    design, folds = tk.Design(counts, np.arange(100)), tk.folds_of(np.arange(100))
    outputs = held_out_outputs(features, design._columns(counts), folds)
    assert np.mean(outputs.argmax(1) == counts) < 0.7 and np.mean(nearest_class(outputs, design) == counts) > 0.95
    assert tk.readability([("site", features)], design, folds, 19)["value"].item() > 0.9


@pytest.mark.slow
def test_no_verdict_is_given_beside_a_column_that_is_the_label_in_all_but_name(tmp_path):
    data = samples("uses", 40, 0)
    study = studies.concept_study(trained(0), data.assign(camera=data["label"] == "yes"))
    assert words(study) == ["Withheld"] * 3 and "'camera'" in study.verdicts["used"]["reason"]
    assert "Withheld" in write_report(study, tmp_path).read_text()
    assert studies.layer_profile(trained(0), data.assign(answer=data["label"])).significant


@pytest.mark.slow
def test_near_copies_count_as_one():
    model, data = trained(0), samples("copies", 80, 0)
    assert studies.concept_flow(model, data, within=False).profile.significant
    flow = studies.concept_flow(model, data)
    assert flow.design.independent == 20 and not flow.profile.significant
    assert all(len(set(flow.data["split"][flow.design.groups == group])) == 1 for group in flow.design.groups)
    with pytest.raises(ValueError, match="most test samples are near copies"):
        studies.concept_flow(model, data.assign(split=["train"] * 50 + ["val"] * 10 + ["test"] * 20))


@pytest.mark.parametrize("twins", [False, True])
def test_the_drawn_errors_are_as_large_as_the_true_ones(twins):
    rng, labels = np.random.default_rng(0), np.arange(24) % 2
    design = tk.Design(labels, np.arange(24) // (1 + twins))
    noise = [rng.normal(size=(24, 30)) + 3 * rng.normal(size=(24, 30))[design.groups] for _ in range(40)]
    true = np.mean([np.square(design.difference(values)) for values in noise])
    drawn = np.mean([np.square(design.errors(values + 5 * labels[:, None], 50)) for values in noise])
    assert drawn == pytest.approx(true, rel=0.15)


def test_a_clips_labels_are_traded_whole_and_those_of_twins_are_shuffled():
    labels = np.array([[0, 0, 1, 1], [0, 0, 0, 1], [1, 1, 1, 1]])
    drawn = tk.Design(labels.ravel(), np.arange(12) // 4).permuted(200).T.reshape(-1, 4)
    assert set(map(tuple, drawn)) == {*map(tuple, labels), *map(tuple, labels[:, ::-1])}
    drawn = tk.Design(np.arange(8) % 2, np.zeros(8), twins=np.arange(8) // 2).permuted(200).T
    assert len(set(map(tuple, drawn))) == 16 and np.all(drawn[:, ::2] != drawn[:, 1::2])


@pytest.mark.slow
@depends_on_trained_weights
def test_ordinary_columns_and_rare_questions_change_nothing():
    data, rng = samples("uses", 80, 0), np.random.default_rng(0)
    is_yes = data["label"] == "yes"
    data = data.assign(
        prompt=[data["prompt"][0] if row % 7 else f"Is this red {row}?" for row in range(80)],
        prediction=is_yes ^ (rng.random(80) < 0.1),
        className=is_yes,
        number=np.r_[np.nan, np.argsort(np.argsort(is_yes))[1:]],
        ratio=np.r_[np.inf, rng.random(79)],
    )
    profile = studies.layer_profile(trained(0), data, within=True)
    assert profile.nuisances == Nuisances() and profile.significant


def test_a_film_is_joined_and_a_table_that_is_sorted_by_source_is_not():
    rng, design = np.random.default_rng(0), tk.Design(np.arange(80) % 2, np.arange(80))
    sources = rng.normal(size=(80, 30)) + rng.normal(size=(4, 30)).repeat(20, 0)
    film = rng.normal(size=(80, 30)) + rng.normal(size=(80, 30)).cumsum(0)
    assert len(set(with_near_copies([sources], design))) == 80
    assert len(set(with_near_copies([film], design))) < 10
