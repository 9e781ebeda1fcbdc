from functools import partial

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics as sk
import torch
import xarray as xr
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import vlmscope as vs
from vlmscope import ops
from vlmscope.fit import metrics, stats

SPLIT = np.array(["train", "train", "val", "test"] * 100)


def planted(signal, seed=0, **columns):
    """Noise at the site `noise`; at `signal`, noise plus `signal` in the first features, all on very unequal scales."""
    values = np.random.default_rng(seed).normal(size=(len(signal), 2, 12))
    values[:, 1, : signal.shape[1]] += signal
    coords = {"site": ["noise", "signal"]} | {name: ("sample", cells) for name, cells in columns.items()}
    return xr.DataArray(values * np.logspace(-2, 2, 12) + 5, dims=["sample", "site", "feature"], coords=coords)


def table(probes, metric):
    return probes.scores.query("metric == @metric").set_index("site")


@pytest.fixture
def binary():
    label = np.random.default_rng(1).choice(["no", "yes"], 400)
    return planted(4.0 * (label == "yes")[:, None], label=label, split=SPLIT)


def test_a_planted_class_is_found_where_it_is_and_nowhere_else(binary):
    probes = vs.fit_probes(binary, "label", split="split")
    assert list(probes.scores) == ["site", "metric", "value", "low", "high", "null"]
    accuracy = table(probes, "accuracy")
    assert accuracy.low["signal"] > 0.85
    assert accuracy.low["noise"] < 0.5 < accuracy.high["noise"]
    np.testing.assert_allclose(accuracy["null"], 0.5, atol=0.12)
    assert probes.direction("signal").unit().vector[0] > 0.95


def test_scores_and_weights_equal_a_scikit_learn_pipeline(binary):
    probes, x, y = (
        vs.fit_probes(binary, "label", split="split"),
        binary.sel(site="signal").values,
        binary["label"].values,
    )
    solver = LogisticRegression(C=1 / probes.fits["signal"]["penalty"])
    pipeline = make_pipeline(StandardScaler(), solver).fit(x[SPLIT == "train"], y[SPLIT == "train"])
    x, y = x[SPLIT == "test"], y[SPLIT == "test"]
    np.testing.assert_allclose(ops.Score(probes, "signal")(torch.tensor(x)), pipeline.decision_function(x), atol=0.01)
    expected = {
        "accuracy": pipeline.score(x, y),
        "kappa": sk.cohen_kappa_score(y, pipeline.predict(x)),
        "ap": sk.average_precision_score(y == "yes", pipeline.decision_function(x)),
    }
    assert probes.scores.query("site == 'signal'").set_index("metric")["value"].to_dict() == pytest.approx(expected)


def test_test_samples_do_not_touch_the_fit(binary):
    spoiled = binary.where(binary["split"] != "test", binary * -100)
    assert vs.fit_probes(spoiled, "label", "split").direction("signal") == vs.fit_probes(
        binary, "label", "split"
    ).direction("signal")


def test_several_classes_give_a_subspace_and_class_to_class_directions():
    count = np.random.default_rng(2).integers(0, 3, 400)
    probes = vs.fit_probes(planted(5 * np.eye(3)[count]), count, SPLIT)
    assert table(probes, "kappa").value["signal"] > 0.9
    assert torch.linalg.matrix_rank(ops.ProjectOut(probes.direction("signal"))(torch.eye(12)), atol=1e-4) == 10
    toward_two = probes.direction("signal", toward=2, against=1).vector
    assert toward_two[2] > 0 > toward_two[1]


def test_a_number_is_regressed():
    depth = np.random.default_rng(3).uniform(0, 30, 400)
    probes = vs.fit_probes(planted(depth[:, None]), depth, SPLIT)
    assert table(probes, "r2").value["signal"] > 0.97 and table(probes, "r2").value["noise"] < 0.05
    assert table(probes, "mae").value["signal"] == pytest.approx(np.sqrt(2 / np.pi), rel=0.25)
    assert table(probes, "r2")["null"]["signal"] < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_weighted_metrics_equal_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    truth, output, weights = rng.integers(0, 2, 40), rng.normal(size=40).round(1), rng.integers(0, 3, (1, 40))
    for ours, theirs, said in [
        (metrics.accuracy, sk.accuracy_score, output > 0),
        (metrics.kappa, sk.cohen_kappa_score, output > 0),
        (metrics.ap, sk.average_precision_score, output),
        (metrics.mae, sk.mean_absolute_error, output),
        (metrics.r2, sk.r2_score, output),
    ]:
        assert ours(truth, output, weights)[0] == pytest.approx(theirs(truth, said, sample_weight=weights[0]))


def test_intervals_cover_the_truth_when_samples_come_in_identical_groups():
    rng, groups, covered = np.random.default_rng(0), np.arange(8).repeat(10), 0
    for seed in range(300):
        estimate = stats.Bootstrap(groups, seed).estimate(partial(stats.weighted_mean, rng.normal(size=8)[groups]))
        covered += not estimate.excludes_zero
    assert 0.91 < covered / 300 < 0.99


def test_a_perfect_score_on_few_samples_keeps_a_wide_interval():
    label = np.array([0, 1] * 10)
    row = table(vs.fit_probes(planted(99.0 * label[:, None].repeat(12, 1)), label), "accuracy").loc["signal"]
    assert row.value == 1 and row.low < 0.7


def test_a_made_split_is_seeded_stratified_and_keeps_groups_whole():
    label, twin = np.array(["rare"] * 40 + ["common"] * 160), np.arange(100).repeat(2)
    acts, state = planted(np.zeros((200, 1))), np.random.get_state()[1].copy()
    first, again, other = (np.array(vs.fit_probes(acts, label, groups=twin, seed=seed).split) for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any() and (first[::2] == first[1::2]).all()
    assert pd.crosstab(label, first).loc["rare"].to_dict() == {"train": 20, "val": 8, "test": 12}
    assert np.array_equal(state, np.random.get_state()[1])


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("no column 'colour'", {"target": "colour"}),
        ("for every sample", {"target": ["a"] * 400}),
        ("both 'yes' and 'Yes'", {"target": ["yes", "no", "Yes", "no"] * 100}),
        ("missing for 100 samples", {"target": [0, 1, None, 1] * 100}),
        ("sample 399, which has 'n/a'", {"target": [*map(str, range(399)), "n/a"]}),
        ("400 samples", {"target": [0, 1]}),
        ("sample 0 has 'holdout'", {"split": ["holdout"] * 400}),
        ("test split needs", {"split": ["train"] * 400}),
        ("lie in both train and val", {"split": SPLIT, "groups": np.arange(400) // 4}),
        (
            "'c' has no training sample",
            {"target": [*"abababab"] * 49 + [*"abcaabab"], "split": SPLIT[[*range(392), 0, 1, 2, 3, 0, 1, 3, 3]]},
        ),
    ],
)
def test_what_would_mislead_is_refused(binary, message, arguments):
    with pytest.raises(ValueError, match=message):
        vs.fit_probes(binary, **{"target": "label"} | arguments)


def test_unpooled_or_broken_activations_are_refused(binary):
    with pytest.raises(ValueError, match=r"ops\.Mean"):
        vs.fit_probes(binary.expand_dims(token=3), "label")
    binary[7, 1, 3] = np.nan
    with pytest.raises(ValueError, match=r"signal hold NaN.*sample 7"):
        vs.fit_probes(binary, "label")


def test_the_interval_of_average_precision_covers_the_truth_with_few_positives():
    label, fresh = np.arange(80) % 8 == 0, np.arange(4000) % 8 == 0
    population = torch.tensor(planted(1.2 * fresh[:, None].repeat(8, 1), seed=999).sel(site="signal").values)
    covered = []
    for seed in range(40):
        probes = vs.fit_probes(planted(1.2 * label[:, None].repeat(8, 1), seed).sel(site="signal"), label, shuffles=0)
        row = table(probes, "ap").loc["signal"]
        covered.append(row.low <= sk.average_precision_score(fresh, ops.Score(probes)(population)) <= row.high)
    assert np.mean(covered) >= 0.9
