"""Calibration, the conformal rule and intervals for three classes, on simulated scores."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from monai_apps.evaluation.site_check import check_sites
from monai_apps.stats.auc import mean_auc, paired_delong
from monai_apps.stats.bootstrap import cluster_interval
from monai_apps.tasks.catalog import task_named

TASK = task_named("driver", ["a", "b", "c"])


def draw(random, labels, apart=1.2):
    """Miscalibrated: too flat, and leaning to the first class."""
    return softmax(0.3 * (random.normal(size=(len(labels), 3)) + apart * np.eye(3)[labels]) + [0.5, 0, 0], 1)


def fitted(labels, scores, patients=None):
    slides = pd.DataFrame({"patient": range(len(labels)) if patients is None else patients, "label": labels})
    return TASK.fit_rule(slides, scores, "calibration", 0.1)


def test_a_planted_miscalibration_is_undone():
    random = np.random.default_rng(0)
    truth = random.dirichlet([2, 1, 1], 6000)
    labels, scores = random.multinomial(1, truth).argmax(1), softmax(np.log(truth) / 10 + [0, 1, -1], 1)
    assert np.abs(fitted(labels, scores).probabilities(scores) - truth).mean() < 0.01


@pytest.mark.parametrize("apart", [0, 1.2, 5])
def test_each_class_gets_the_wrong_call_at_most_as_often_as_promised(apart):
    random, labels, new, rates = np.random.default_rng(0), np.repeat([0, 1, 2], [59, 29, 9]), np.arange(600) % 3, []
    for _ in range(150):
        rule = fitted(labels, draw(random, labels, apart))
        probabilities = rule.probabilities(draw(random, new, apart))
        right, close = rule.lead(probabilities) == new, rule.is_close(probabilities)
        rates.append([[own[new == label].mean() for label in range(3)] for own in (~right & ~close, close, right)])
    wrong, close, leading = np.mean(rates, 0)
    assert wrong.max() <= 0.12  # Three standard errors, for nine patients.
    assert close.mean() > 0.8 if apart == 0 else close.mean() < (0.75 if apart < 2 else 0.01)
    assert apart == 0 or np.ptp(leading) < 0.1  # The rare class leads as often as the common one.


def test_too_few_patients_carry_no_guarantee_however_many_slides():
    labels = np.arange(120) % 3
    scores = draw(np.random.default_rng(0), labels)
    assert str(TASK.promise(fitted(labels, scores))).startswith("at most 10%")
    few = fitted(labels, scores, np.arange(120) % 24)
    assert (str(TASK.promise(few))[:12], few.is_close(few.probabilities(scores)).any()) == ("no guarantee", False)


def test_the_mean_auc_is_scikit_learns_and_its_interval_and_paired_test_keep_their_level():
    random, labels, everyone = (
        np.random.default_rng(0),
        np.repeat([0, 1, 2], [30, 20, 12]),
        np.repeat([0, 1, 2], [30000, 20000, 12000]),
    )
    truth = mean_auc(everyone, scores := draw(random, everyone))
    assert truth == pytest.approx(roc_auc_score(everyone, scores, multi_class="ovr"))
    covered, rejected = [], []
    for _ in range(200):
        first, second = draw(random, labels), draw(random, labels)
        low, high = cluster_interval(labels, first, np.arange(len(labels)))
        covered.append(low <= truth <= high)
        rejected.append(paired_delong(labels, first, second).p < 0.05)
    assert (0.92 <= np.mean(covered) <= 0.995, 0.01 <= np.mean(rejected) <= 0.09) == (True, True)


def test_a_site_that_gives_away_one_class_of_three_is_flagged():
    labels = np.arange(60) % 3
    assert [
        check_sites(labels, sites.astype(str).tolist())["flagged"] for sites in (labels == 0, np.arange(60) < 30)
    ] == [True, False]
