import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

from monai_apps.bundle import format1
from monai_apps.cohort.entry import SlideEntry
from monai_apps.evaluation.chance import chance_doubts
from monai_apps.evaluation.metrics import metrics_table
from monai_apps.evaluation.score_tables import read_scores
from monai_apps.evaluation.site_check import check_sites
from monai_apps.experiments.bap1_paper import slide_figures
from monai_apps.experiments.overview import MemberResults
from monai_apps.output.files import write_text
from monai_apps.stats.calibration import fit_calibration
from monai_apps.tasks.catalog import BAP1, BRAF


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
        calls = [[BRAF.call(rule, np.array([1 - p, p])) for p in own] for own in new]
        errors.append([calls[0].count("mutant") / 60, calls[1].count("wildtype") / 60])
    negative, positive = np.mean(errors, axis=0)
    # Three standard errors. Calls at 0.5 would miss most of the rarer class.
    assert negative <= 0.115
    assert 0.08 <= positive <= 0.118


@pytest.mark.parametrize(("patients", "spread"), [(36, 1), (36, 2), (14, 1), (200, 0.5)])
@pytest.mark.parametrize("prevalence", [0.15, 0.22, 0.5, 0.85])
def test_the_call_weighs_both_classes_equally_at_any_prevalence(prevalence, patients, spread):
    """An AUC of 0.72, and scores that lean to the commoner class. `spread` is that of the positive class."""
    random, positives = np.random.default_rng(0), round(prevalence * patients)
    labels, rates = np.repeat([0, 1], [patients - positives, positives]), []

    def draw(own):
        return expit(logit(prevalence) + random.normal(own * 0.583 * np.hypot(1, spread), np.where(own, spread, 1)))

    for _ in range(120):
        rule = fit_calibration(cohort(labels, draw(labels)), 0.1, "validation")
        new = [np.array([rule.probability(score) for score in draw(np.full(40, label))]) for label in (0, 1)]
        rates.append([(new[0] < rule.threshold).mean(), (new[1] >= rule.threshold).mean()])
    specificity, sensitivity = np.mean(rates, axis=0)
    assert abs(sensitivity - specificity) < 0.1
    assert min(sensitivity, specificity) > 0.58


@pytest.mark.parametrize(
    ("auc", "split", "said"),
    [
        ("0.580 (0.390 to 0.770)", "test", "is 0.580"),
        ("0.200 (0.050 to 0.400)", "test", "is 0.200"),
        ("1.000", "test", "too few"),
        ("0.900 (0.800 to 1.000)", "val", "too few"),
        ("0.700 (0.510 to 0.890)", "test", ""),
    ],
)
def test_only_a_held_out_interval_above_a_half_shows_that_a_model_beats_chance(auc, split, said):
    summary = format1.convert_summary({"results": [{"split": split, "auc": auc}], "warnings": []})
    caution = "".join(map(str, chance_doubts(BRAF, summary["results"])))
    assert (said in caution, bool(caution)) == (True, bool(said))


def test_an_unproven_model_says_so_beside_each_call(melapath, untaught, braf, tumornet, edited, case, tmp_path):
    manifest = edited(lambda table: table[-1:])
    for bundle, unproven in ((untaught, True), (braf, False)):
        said = melapath("predict", manifest, "--model", bundle, "--out", tmp_path).err
        files = ["predictions.csv", "patients.csv", "index.html", f"{case.slide_id}/report.html"]
        files += [bundle / "docs/README.md", bundle / "eval/predictions.csv"]
        texts = [said, *((tmp_path / file).read_text() for file in files)]
        assert {"not been shown to beat chance" in text for text in texts} == {unproven}


def test_table_6_calls_every_row_from_the_same_score(tmp_path):
    """The calibrated ensemble would call every one of these slides retained."""
    scores = [0.2, 0.4, 0.6, 0.8]
    cases = [
        SlideEntry(slide=tmp_path, slide_id=str(n), split="test", labels={"bap1": BAP1.classes[n // 2]})
        for n in range(4)
    ]
    table = pd.DataFrame({"slide_id": range(4), "score": scores, "probability": np.divide(scores, 4), "threshold": 0.3})
    table.to_csv(tmp_path / "p.csv", index=False)
    for number, score in enumerate(scores):
        write_text(tmp_path / f"{number}/bap1_tiles.csv", f"probability,probability_fold0\n{score},{score}\n")
    read = read_scores(tmp_path / "p.csv", cases)
    member = MemberResults(name="", folder=tmp_path, settings={}, scores=read, metrics=metrics_table(read))
    for fold in ("fold0", "ensemble"):
        row = slide_figures(member, fold, "region correlation")
        assert (row["sensitivity"], row["specificity"]) == (1, 1)
    assert member.row("test", "tile").sensitivity == member.row("test", "slide", "fold0").specificity == 1


def test_too_few_patients_carry_no_guarantee_and_slides_do_not_count_as_patients():
    labels = np.repeat([0, 1], 24)
    slides = cohort(labels, np.linspace(0.1, 0.9, 48))
    assert str(BRAF.promise(fit_calibration(slides, 0.1, "validation"))).startswith("approximate")
    few = fit_calibration(slides.assign(patient=np.arange(48) // 3), 0.1, "calibration")
    assert (few.low, str(BRAF.promise(few))[:12]) == (None, "no guarantee")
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
