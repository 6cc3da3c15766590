import numpy as np
import pytest
from scipy.special import ndtr
from sklearn.metrics import roc_curve

from monai_apps.stats import bootstrap
from monai_apps.stats.auc import auc, delong_interval, nearest_corner_threshold, paired_delong
from monai_apps.stats.bootstrap import BAND_RESAMPLES, class_sizes, cluster_interval, resampled_counts, roc_band


def clustered_cohort(random, patients, shift, paired):
    """Half of the variance lies between patients. With `paired`, every patient has both classes, as for TumorNet."""
    sizes = random.integers(10, 80, patients)
    owner = np.repeat(np.arange(patients), sizes)
    labels = random.integers(2, size=len(owner)) if paired else (owner < 0.4 * patients).astype(int)
    scores = shift * labels + random.normal(size=(patients, 2))[owner, labels] + random.normal(size=len(owner))
    return labels, scores, owner


@pytest.mark.parametrize(("patients", "truth_shift", "paired"), [(44, 2.0, False), (16, 1.2, False), (16, 2.0, True)])
def test_the_tile_interval_covers_the_truth_and_the_naive_one_does_not(patients, truth_shift, paired):
    random, truth = np.random.default_rng(0), ndtr(truth_shift / 2)
    covered = naive = 0
    for _ in range(400):
        labels, scores, owner = clustered_cohort(random, patients, truth_shift, paired)
        low, high = cluster_interval(labels, scores, owner)
        covered += low <= truth <= high
        low, high = delong_interval(labels, scores)
        naive += low <= truth <= high
    print(f"{patients} patients, paired {paired}, AUC {truth:.2f}: {covered / 400:.1%}, naive {naive / 400:.1%}")
    assert 0.9 <= covered / 400 <= 0.99
    assert naive / 400 < 0.6


def test_reweighting_equals_drawing_patients_again(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 50)
    monkeypatch.setattr(bootstrap, "PATIENTS_AT_ONCE", 4)
    labels, scores, owner = clustered_cohort(np.random.default_rng(1), 12, 1, True)
    scores = scores.round()
    _, sizes = bootstrap.class_sizes(labels, owner)
    draws = [counts[owner].astype(int) for counts in bootstrap.resampled_counts(sizes > 0, 50)]
    aucs = [auc(np.repeat(labels, times), np.repeat(scores, times)) for times in draws]
    expected = np.quantile(aucs, [bootstrap.tail_probability(sizes), 1 - bootstrap.tail_probability(sizes)])
    assert cluster_interval(labels, scores, owner) == pytest.approx(expected)


def test_the_threshold_lies_midway_between_the_classes():
    assert nearest_corner_threshold(np.array([0, 0, 1, 1]), np.array([0.1, 0.2, 0.4, 0.9])) == pytest.approx(0.3)


def test_a_paired_test_with_no_variance_gives_no_nan():
    labels = np.array([0, 0, 0, 1, 1, 1])
    assert paired_delong(labels, labels, labels).p == 1
    assert paired_delong(labels, labels, -labels).p is None


def test_the_roc_band_is_that_of_scikit_learns_weighted_curves():
    random, at = np.random.default_rng(0), np.linspace(0, 1, 51)
    labels, patients = random.integers(2, size=200), random.integers(30, size=200)
    scores = (random.random(200) + 0.3 * labels).round(1)  # With many ties.
    patient_of_row, sizes = class_sizes(labels, patients)
    draws = resampled_counts(sizes > 0, BAND_RESAMPLES)
    curves = [roc_curve(labels, scores, sample_weight=draw[patient_of_row])[:2] for draw in draws]
    expected = np.quantile([np.interp(at, *curve) for curve in curves], [0.025, 0.975], axis=0)
    assert roc_band(labels, scores, patients, at) == pytest.approx(expected)
