"""Nuclear features by patient: which differ between a biomarker's classes, and how well they predict them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.splits import draw_folds
from monai_apps.nuclei.measurement import (
    LYMPHOCYTE_SHARE,
    PAPER_FEATURES,
    PIGMENT_PER_TILE,
    SlideSums,
    mean_features,
    object_count,
)
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS
from monai_apps.stats.rank_sum import rank_sum
from monai_apps.stats.small_models import logistic, random_forest
from monai_apps.tasks.catalog import BIOMARKERS

FOLDS = 7
MODELS: dict[str, Callable[[], Any]] = {"random_forest": random_forest, "logistic": logistic}
"""Each makes a scikit-learn classifier."""
UNFITTED_SPLITS = ("test", "external")
TESTED_FEATURES = [*PAPER_FEATURES, PIGMENT_PER_TILE, LYMPHOCYTE_SHARE]
FEATURE_COLUMNS = ["patient", "split", *BIOMARKERS, "objects", "region", "tiles", "count", *TESTED_FEATURES]
TEST_COLUMNS = [
    "biomarker",
    "objects",
    "region",
    "feature",
    "patients_negative",
    "patients_positive",
    "median_negative",
    "median_positive",
    "effect",
    "w",
    "p",
    "p_adjusted",
]


def patient_features(slides: Sequence[tuple[SlideEntry, SlideSums]]) -> pd.DataFrame:
    """Return a row for each patient, kind of object and region. A patient's objects are pooled over their slides."""
    labels_and_split: dict[str, dict[str, object]] = {}
    slide_rows = []
    for entry, slide_sums in slides:
        patient = entry.patient_or_slide
        labels_and_split.setdefault(patient, {}).update(entry.labels)
        if entry.split:
            labels_and_split[patient]["split"] = entry.split
        for kind, by_region in slide_sums.items():
            for region, sums in by_region.items():
                slide_rows.append({"patient": patient, "kind": kind, "region": region, **sums})
    if not slide_rows:
        return pd.DataFrame([], columns=FEATURE_COLUMNS)

    totals = pd.DataFrame(slide_rows).groupby(["patient", "kind", "region"]).sum(min_count=1)
    rows = []
    for (patient, kind, region), total in totals.iterrows():
        sums = total.dropna().to_dict()
        rows.append(
            {
                "patient": patient,
                "objects": kind,
                "region": region,
                "tiles": int(sums["tiles"]),
                "count": object_count(sums),
                **labels_and_split[patient],
                **mean_features(sums),
            }
        )
    return pd.DataFrame(rows, columns=FEATURE_COLUMNS)


def feature_tests(features: pd.DataFrame) -> pd.DataFrame:
    """Return a rank-sum test for each biomarker, kind of object, region and feature.

    `effect` is above 0 where the positive class, `lost` or `mutant`, is higher. The p values are adjusted over all of
    a biomarker's tests.
    """
    rows = []
    for biomarker in BIOMARKERS:
        for (kind, region), patients in features[features.region != "border"].groupby(["objects", "region"]):
            for feature in TESTED_FEATURES:
                if comparison := compare_classes(patients, biomarker, feature):
                    rows.append(
                        {"biomarker": biomarker, "objects": kind, "region": region, "feature": feature, **comparison}
                    )
    tests = pd.DataFrame(rows, columns=TEST_COLUMNS)
    tests["p_adjusted"] = tests.groupby("biomarker").p.transform(false_discovery_control) if rows else []
    return tests


def compare_classes(patients: pd.DataFrame, biomarker: str, feature: str) -> dict[str, float] | None:
    """Return the figures of one test, or None if a class has no patient or the feature does not vary."""
    negative_class, positive_class = BIOMARKERS[biomarker].classes
    negative = patients[feature][patients[biomarker] == negative_class].dropna()
    positive = patients[feature][patients[biomarker] == positive_class].dropna()
    if negative.empty or positive.empty or pd.concat([negative, positive]).nunique() == 1:
        return None
    test = rank_sum(positive.to_numpy(), negative.to_numpy())
    return {
        "patients_negative": len(negative),
        "patients_positive": len(positive),
        "median_negative": negative.median(),
        "median_positive": positive.median(),
        "effect": test.effect,
        "w": test.w,
        "p": test.p,
    }


def cross_validate(features: pd.DataFrame, biomarker: str, model: str) -> pd.Series | None:
    """Return each patient's probability from their tumour nuclei, or None if the patients are too few.

    Test and external patients are scored by a model of all the others, who are scored by the fold that held them out.
    """
    has_tumor_nuclei = (features.objects == "nuclei") & (features.region == "tumor") & features.area_um2.notna()
    patients = features[has_tumor_nuclei & features[biomarker].notna()].set_index("patient")
    inputs = patients[PAPER_FEATURES].to_numpy(float)
    _, positive_class = BIOMARKERS[biomarker].classes
    labels = (patients[biomarker] == positive_class).to_numpy(int)
    may_be_fitted = ~patients.split.isin(UNFITTED_SPLITS).to_numpy()
    smaller_class = np.bincount(labels[may_be_fitted], minlength=2).min()
    if smaller_class < MIN_PATIENTS_PER_CLASS or may_be_fitted.sum() < FOLDS:
        return None

    fold_of_patient = draw_folds(patients[biomarker][may_be_fitted].to_dict(), FOLDS, seed=0)
    folds = patients.index.map(fold_of_patient).to_numpy(float)
    held_out_sets = [folds == fold for fold in range(FOLDS)]
    held_out_sets.append(~may_be_fitted)
    probabilities = pd.Series(np.nan, patients.index)
    for held_out in held_out_sets:
        if held_out.any():
            training = may_be_fitted & ~held_out
            classifier = MODELS[model]().fit(inputs[training], labels[training])
            probabilities[held_out] = classifier.predict_proba(inputs[held_out])[:, 1]
    return probabilities
