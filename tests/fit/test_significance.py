"""The studies' tests against independent ones, and a quick seeded part of `make calibrate`."""

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import calibration
from vlmscope.fit.design import Design
from vlmscope.fit.readability import held_out_outputs
from vlmscope.fit.significance import control_directions, matched_halves, rank_test, sign_test
from vlmscope.fit.stats import Bootstrap
from vlmscope.studies.causal.steering import judge_steering

RNG = np.random.default_rng


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(calibration.CASES)), ids=lambda n: "-".join(calibration.CASES[n][:3]))
def test_each_verdict_keeps_its_rates(number):
    """With so few runs, it catches a gross fault: a rate that the target would give once in a hundred times."""
    kind = calibration.CASES[number].kind
    size, runs = {calibration.FALSE: (40, 12), calibration.TRUE: (80, 5), calibration.COVERS: (40, 30)}[kind]
    found = calibration.rate(number, size, runs)
    errors, allowed = (
        (found, 0.05) if kind == calibration.FALSE else (1 - found, 0.2 if kind == calibration.TRUE else 0.08)
    )
    assert stats.binom.sf(round(errors * runs) - 1, runs, allowed) > 0.01


def test_scores_are_the_usual_ones():
    truth, said, output = RNG(0).random(90) < 0.2, RNG(1).integers(2, size=90), RNG(2).normal(size=90)
    design = Design(truth, np.arange(90))
    assert design.accuracy(said).value == pytest.approx(balanced_accuracy_score(truth, said, adjusted=True))
    assert design._ranking(design.truth[:, None], output[:, None, None]) == pytest.approx(
        2 * roc_auc_score(truth, output) - 1
    )
    assert design.contrast(output).value == pytest.approx(output[truth].mean() - output[~truth].mean())
    amounts = Design(output, np.arange(90), regresses=True)
    noisy = output + RNG(3).normal(size=90)
    assert amounts._ranking(amounts.truth[:, None], noisy[:, None, None]) == pytest.approx(
        stats.spearmanr(output, noisy)[0]
    )


@pytest.mark.parametrize("width", [5, 80])
def test_held_out_outputs_are_those_of_scikit_learns_ridge(width):
    features, targets, folds = RNG(0).normal(3, 2, (30, width)), RNG(1).normal(size=(30, 4)), np.arange(30) // 20 - 1
    probe = make_pipeline(StandardScaler(), Ridge(0.1 * width)).fit(features[:20], targets[:20])
    expected = probe.predict(features[20:]) - targets[:20].mean(0)
    np.testing.assert_allclose(held_out_outputs(features, targets, folds), expected, atol=1e-9)


def test_a_question_explains_no_difference():
    questions = np.arange(40) // 20
    design = Design(questions ^ (np.arange(40) % 5 == 0), np.arange(40), questions)
    assert design.contrast(3.0 * questions + 2 * design.truth).value == pytest.approx(2)


def test_permutations_keep_twins_opposed_copies_alike_and_labels_with_their_question():
    labels, groups = np.r_[[0, 1] * 5, np.repeat([0, 1, 1, 0], 3)], np.r_[np.arange(10) // 2, np.arange(5, 9).repeat(3)]
    drawn = Design(labels, groups).permuted()
    assert (drawn[:, 0] == labels).all() and (drawn[:10:2] != drawn[1:10:2]).all()
    assert (drawn[10::3] == drawn[12::3]).all() and (drawn[10::3].sum(0) == 2).all()
    np.testing.assert_allclose(drawn.mean(1), 0.5, atol=0.08)
    questions = np.arange(20) // 10
    assert (Design(np.r_[[1] * 8, [0] * 10, 1, 1], np.arange(20), questions).permuted()[:10].sum(0) == 8).all()


def test_a_rank_test_keeps_its_level_and_stops_early():
    rng = RNG(0)
    found = [rank_test(rng.normal(), lambda numbers: rng.normal(size=len(numbers)), 39) for _ in range(4000)]
    p, ran = np.array([p for p, _ in found]), [len(controls) for _, controls in found]
    assert np.mean(p <= 0.05) == pytest.approx(0.05, abs=0.01) and np.mean(p <= 0.5) < 0.52 and np.mean(ran) < 13
    assert rank_test(0.0, lambda numbers: np.zeros(len(numbers)))[0] == 1


def test_halves_keep_groups_whole_and_share_out_each_class_of_each_stratum():
    order = RNG(0).permutation(48)
    groups, labels, strata = (
        column[order] for column in (np.arange(48) // 2, np.arange(48) // 24, np.arange(48) % 24 // 8)
    )
    first, second = matched_halves(groups, strata, labels)
    assert sorted([*first, *second]) == list(range(48))
    assert set(groups[first]).isdisjoint(groups[second])
    assert np.bincount(2 * strata[first] + labels[first]).tolist() == [4] * 6


@pytest.mark.parametrize(
    "responses",
    [np.ones((4, 1)), np.eye(4), np.diag([5.0, 1, 1, 0]), np.array([[1.0], [1], [1], [3]])],
    ids=["alike", "independent", "uneven", "alike but for one"],
)
def test_steering_keeps_its_level_with_controls_on_half_of_the_samples(responses):
    """The direction is one more draw of the controls, and `responses` says how each sample's answer reads a vector."""
    rng, grid, runs = RNG(0), [-1.0, 0.0, 1.0], 600
    claims = 0
    for _ in range(runs):
        slopes = 10 * responses @ rng.normal(size=(responses.shape[1], 20))

        def answers(rows, numbers, strengths, slopes=slopes):
            return slopes[rows][:, numbers, None] * np.array(strengths)

        claims += judge_steering(answers(np.arange(4), [0], grid)[:, 0], grid, answers, 19)[0] <= 0.05
    assert claims > 0 and stats.binom.sf(claims - 1, runs, 0.05) > 0.01


def test_the_sign_test_is_the_binomial_one_for_signs():
    assert sign_test(np.r_[[1] * 9, -1, -1], np.arange(11)) == pytest.approx(stats.binom.sf(8, 11, 0.5), abs=0.01)
    assert sign_test(np.ones(40), np.arange(40) // 10) == 1


def test_controls_follow_the_covariance():
    drawn = control_directions(RNG(0).normal(size=(500, 3)) * [1, 1, 0], 200, 0)
    assert not drawn[:, 2].any() and np.allclose(drawn.norm(dim=1), 1)
    assert drawn[:, 0].square().mean() == pytest.approx(0.5, abs=0.07)


def test_fewer_than_five_groups_give_no_interval():
    assert f"{Bootstrap(np.arange(4)).ratio(np.arange(4.0), np.ones(4)):.1f}" == "1.5"
