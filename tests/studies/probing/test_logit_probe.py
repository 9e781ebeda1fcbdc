"""The sparse probe on the logits, against scikit-learn's fit to the whole vocabulary."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from vlmscope.studies.probing.logit_probe import C, fit_sparse


@pytest.mark.parametrize("classes", [2, 3])
def test_leaving_out_tokens_changes_no_weight(classes):
    rng = np.random.default_rng(0)
    labels = np.arange(48) % classes
    # A thousand tokens say the same, so those that add to it are not among the first that are tried.
    logits = rng.normal(size=(48, 4000))
    logits[:, :1000] = 3 * (labels + rng.normal(size=48))[:, None] + 0.1 * logits[:, :1000]
    logits -= logits.mean(0)

    probe, tokens = fit_sparse(logits, labels, seed=0)
    solver = LogisticRegression(C=C, l1_ratio=1, solver="liblinear", random_state=0, tol=1e-6, max_iter=1000)
    whole = OneVsRestClassifier(solver).fit(logits, labels)
    assert 500 < len(tokens) < 4000
    for ours, theirs in zip(probe.estimators_, whole.estimators_, strict=True):
        weights = np.zeros(4000)
        weights[tokens] = ours.coef_[0]
        assert theirs.coef_[0, 1000:].any()
        np.testing.assert_allclose(weights[1000:], theirs.coef_[0, 1000:], atol=0.01)
        np.testing.assert_allclose(logits @ weights, logits @ theirs.coef_[0], atol=0.05)


def test_a_logit_that_is_not_a_number_is_refused():
    logits = np.random.default_rng(0).normal(size=(12, 600))
    logits[:, 7] = np.nan
    with pytest.raises(ValueError, match="logits contains NaN"):
        fit_sparse(logits, np.arange(12) % 2, seed=0)
