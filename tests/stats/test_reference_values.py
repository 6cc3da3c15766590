"""Against R 4.2.2 and pROC 1.18.0."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import false_discovery_control

from monai_apps.stats.auc import auc, delong_interval, delong_variance, paired_delong, placements, roc_curve
from monai_apps.stats.power_law import fit_power_law
from monai_apps.stats.rank_sum import rank_sum
from monai_apps.stats.small_models import logistic
from monai_apps.tasks.classes.judge import rates_at_threshold


@pytest.fixture
def table(reference):
    return lambda name: pd.read_csv(reference / f"reference/stats/{name}.csv")


def test_auc_and_delong_interval(table):
    inputs = table("roc_inputs")
    for row in table("roc_auc_delong").itertuples():
        own = inputs[inputs.case == row.case]
        labels, scores = own.label.to_numpy(), own[row.score].to_numpy()
        false, true, _ = roc_curve(labels, scores)
        found = (auc(labels, scores), delong_variance(*placements(labels, scores)), *delong_interval(labels, scores))
        assert (*found, max(true - false)) == pytest.approx(
            (row.auc, row.delong_var, row.ci_low, row.ci_high, row.youden_j), abs=1e-12
        ), row.case


def test_paired_delong(table):
    inputs = table("roc_inputs")
    for row in table("roc_paired_delong").itertuples():
        test = paired_delong(*inputs[inputs.case == row.case][["label", "score_a", "score_b"]].to_numpy().T)
        assert (test.difference, test.z, test.p) == pytest.approx((row.auc_a - row.auc_b, row.z, row.p), abs=1e-12)


def test_table_6_of_the_bap1_paper(table):
    for row in table("bap1_table6_confusion").to_dict("records"):
        counts = [row[name] for name in ("tp", "fn", "tn", "fp")]
        figures = rates_at_threshold(np.repeat([1, 1, 0, 0], counts), np.repeat([1, 0, 0, 1], counts))
        assert figures.pop("npv") == row["tn"] / (row["tn"] + row["fn"])  # The paper does not print it.
        for name, value in figures.items():
            assert value == pytest.approx(row[f"exact_{name}"], abs=1e-9)
            assert value == pytest.approx(row[f"printed_{name}"], abs=0.001)


def test_power_law(table):
    inputs = table("powerlaw_inputs")
    for row in table("powerlaw_results").to_dict("records"):
        law = fit_power_law(*inputs[inputs.case == row["case"]][["n", "auc"]].to_numpy().T)
        assert (law.a, law.b, law.r2) == pytest.approx((row["a"], row["b"], row["r2_log"]))
        for target in (0.8, 0.9):
            # R solves a falling curve too, for a cohort of less than two.
            assert law.size_for(target) == (pytest.approx(row[f"n_for_auc_{target}"]) if row["b"] > 0 else None)


def test_wilcoxon_and_benjamini_hochberg(table):
    inputs, expected = (
        table("wilcoxon_inputs").set_index(["case", "group"]).value.sort_index(),
        table("wilcoxon_results"),
    )
    tests = [rank_sum(inputs[case, "x"].to_numpy(), inputs[case, "y"].to_numpy()) for case in expected.case]
    assert [test.w for test in tests] == expected.W.tolist()
    assert [test.p for test in tests] == pytest.approx(expected.p_default.tolist(), rel=1e-9)
    assert false_discovery_control([test.p for test in tests]) == pytest.approx(expected.p_default_bh.to_numpy())


def test_logistic_regression(table):
    inputs, (intercept, *slopes) = table("glm_inputs"), table("glm_results").coef
    features = inputs[["f1", "f2", "f3"]].to_numpy()
    found = logistic().fit(features, inputs.label).predict_proba(features)[:, 1]
    assert found == pytest.approx(expit(intercept + features @ slopes), abs=1e-6)
