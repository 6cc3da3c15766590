import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from monai_apps.reports.prediction import call_for
from monai_apps.stats.calibration import fit_calibration
from monai_apps.stats.site_check import check_sites


def cohort(labels, scores):
    return pd.DataFrame({"patient": range(len(labels)), "label": labels, "score": scores})


def test_a_planted_miscalibration_is_undone():
    random = np.random.default_rng(0)
    truth = random.uniform(0.02, 0.98, 4000)
    rule = fit_calibration(cohort((random.random(4000) < truth) * 1, expit(logit(truth) / 20 + 1)), 0.1, "calibration")
    assert [rule.probability(expit(logit(p) / 20 + 1)) for p in (0.1, 0.5, 0.8)] == pytest.approx(
        [0.1, 0.5, 0.8], abs=0.03
    )


def test_the_conformal_rule_keeps_each_class_error():
    random, labels, errors = np.random.default_rng(0), np.repeat([0, 1], [49, 19]), []
    for _ in range(150):
        rule = fit_calibration(cohort(labels, expit(random.normal(0.8 * labels))), 0.1, "calibration")
        new = [[rule.probability(score) for score in expit(random.normal(0.8 * label, size=60))] for label in (0, 1)]
        calls = [[call_for("braf", p, rule.low, rule.high) for p in own] for own in new]
        errors.append([calls[0].count("mutant") / 60, calls[1].count("wildtype") / 60])
    negative, positive = np.mean(errors, axis=0)
    # Three standard errors. Calls at 0.5 would miss most of the rarer class.
    assert negative <= 0.115
    assert 0.08 <= positive <= 0.118


def test_too_few_patients_carry_no_guarantee_and_slides_do_not_count_as_patients():
    labels = np.repeat([0, 1], 24)
    slides = cohort(labels, np.linspace(0.1, 0.9, 48))
    assert fit_calibration(slides, 0.1, "validation").guarantee.startswith("approximate")
    few = fit_calibration(slides.assign(patient=np.arange(48) // 3), 0.1, "calibration")
    assert (few.low, few.guarantee[:12]) == (None, "no guarantee")
    assert 0.8 < few.probability(0.8) < 0.99


def test_an_inverted_validation_set_never_reverses_the_ranking():
    rule = fit_calibration(cohort(np.repeat([1, 0], 10), np.linspace(0.1, 0.9, 20)), 0.1, "validation")
    assert 0.4 < rule.probability(0.2) < rule.probability(0.8) < 0.6


def test_many_small_sites_are_no_cause_for_a_flag():
    labels = np.random.default_rng(0).integers(2, size=80)
    check = check_sites(labels, [str(number // 2) for number in range(80)])
    assert (check["auc"] > 0.8, check["flagged"]) == (True, False)


@pytest.mark.parametrize("tied", [True, False])
def test_evaluate_flags_a_label_that_is_only_the_scanner(melapath, tmp_path, tied):
    numbers = np.arange(24)
    labels = np.where(numbers % 2, "mutant", "wildtype")
    table = pd.DataFrame(
        {"slide": numbers, "patient": numbers, "braf": labels, "site": (numbers if tied else numbers // 2) % 2}
    )
    table.to_csv(tmp_path / "m.csv", index=False)
    pd.DataFrame({"slide_id": numbers, "probability": 0.2 + 0.6 * (numbers % 2)}).to_csv(
        tmp_path / "p.csv", index=False
    )
    result = melapath("evaluate", tmp_path / "p.csv", "--manifest", tmp_path / "m.csv", "--out", tmp_path)
    assert ("Warning" in result.out, pd.read_csv(tmp_path / "site_check.csv").flagged.item()) == (tied, tied)
    assert pd.read_csv(tmp_path / "metrics.csv").brier.to_numpy() == pytest.approx(0.04)
    assert (tmp_path / "braf_reliability.png").is_file()
