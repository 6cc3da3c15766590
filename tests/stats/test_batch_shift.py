"""On TCGA's features: a new site is noticed, its features are still taken, and spoilt ones are not."""

import numpy as np
import pandas as pd
import pytest

from monai_apps.stats.auc import kept_wide, score_interval
from monai_apps.stats.batch_shift import CohortSummary
from monai_apps.stats.calibration import FittedOn, fit_calibration
from monai_apps.stats.signature import EncoderSignature


@pytest.fixture(scope="module")
def thyroid(reference):
    table = pd.read_csv(reference / "bags/thca.csv").dropna(subset="braf").drop_duplicates("patient")
    with np.load(reference / "bags/thca.npz") as bags:
        table["bag"] = [bags[slide_id].astype(np.float32) for slide_id in table.slide_id]
    return table.assign(lab=pd.factorize(table.site)[0]).sample(frac=1, random_state=0)


def profiles(table):
    return np.array([bag.mean(0) for bag in table.bag])


def test_new_sites_are_flagged_and_the_cohorts_own_patients_are_not(thyroid):
    flagged = {"new": [], "own": [], "one class": []}
    for site in thyroid.site.value_counts().index[:5]:
        others = thyroid[thyroid.site != site]
        fitted, rest = others[:200], others[200:]
        summary = CohortSummary.fit(profiles(fitted), fitted.braf.to_numpy(), fitted.lab.to_numpy())
        pools = {"new": thyroid[thyroid.site == site], "own": rest, "one class": rest[rest.braf == "mutant"]}
        for kind, pool in pools.items():
            flagged[kind] += [summary.differs(profiles(pool.sample(10, random_state=draw))) for draw in range(30)]
    assert np.mean(flagged["new"]) >= 0.9 and max(np.mean(flagged["own"]), np.mean(flagged["one class"])) <= 0.02


def test_a_new_sites_features_are_taken_and_shuffled_or_rescaled_ones_are_not(thyroid):
    is_new = thyroid.site == thyroid.site.mode()[0]
    tiles = [bag[:16] for bag in thyroid.bag[~is_new]]
    signature = EncoderSignature.fit(np.concatenate(tiles[:60]), np.concatenate(tiles[60:90]))
    shuffled = np.random.default_rng(0).permutation(192)
    for bag in thyroid.bag[is_new]:
        assert not signature.objection(bag) and not signature.objection(bag[:1])
        assert all(map(signature.objection, (bag[:, shuffled], bag * 0.7, bag * 1.5)))


def test_subtracting_the_labs_centres_leaves_no_lone_patient():
    labs = np.repeat([0, 1, 2], [20, 20, 1])
    summary = CohortSummary.fit(np.random.default_rng(0).normal(size=(41, 100)), np.arange(41) % 2, labs)
    assert np.abs(summary.lab_sizes[1:] @ summary.lab_centres[1:]).max() < 1e-6


def test_an_interval_keeps_its_width_where_the_classes_separate():
    low, high = kept_wide((1.0, 1.0), 1.0, positives=6, negatives=6)
    # By Newcombe's equation with an area of 1: (1 - low)² = z² V(low).
    variance = low * (1 - low) * (1 + 5 * ((1 - low) / (2 - low) + low / (1 + low))) / 36
    assert high == 1 and (1 - low) ** 2 == pytest.approx(1.959964**2 * variance) and 0.6 < low < 0.8
    assert score_interval(1.0, 100, 100)[0] > 0.97 and kept_wide((0.7, 0.9), 0.8, 6, 6) == (0.7, 0.9)
    assert kept_wide((0.9996, 0.9999), 0.9998, 6, 6)[0] < 0.8


def test_an_approximate_rule_uses_its_whole_error_rate_and_a_scrap_does_not_widen_it():
    random, errors = np.random.default_rng(0), []
    for _ in range(150):
        labels = np.arange(52) % 2
        scores = 1 / (1 + np.exp(-random.normal(labels)))
        slides = pd.DataFrame({"patient": range(52), "label": labels, "score": scores, "tiles": 1000})
        rule = fit_calibration(slides, 0.1, FittedOn.HELD_OUT)
        new = 1 / (1 + np.exp(-(rule.slope * random.normal(1, size=2000) + rule.intercept)))
        errors.append((new < rule.low).mean())
    assert 0.085 < np.mean(errors) < 0.108  # A whole rank gives 2 in 27.
    scraps = slides[:10].assign(score=1 - slides.label[:10] * 0.98 - 0.01, tiles=1)
    with_scraps = fit_calibration(pd.concat([slides, scraps], ignore_index=True), 0.1, FittedOn.HELD_OUT)
    assert (with_scraps.low, with_scraps.high) == pytest.approx((rule.low, rule.high), abs=0.02)
