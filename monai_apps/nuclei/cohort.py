"""Nuclear features by patient: what differs between the classes, and how well it predicts them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from monai_apps.cohort.manifest import SlideEntry
from monai_apps.cohort.splits import draw_folds
from monai_apps.nuclei.slide import ALL_FEATURES, LYMPHOCYTE_SHARE, Sums, count_of, means
from monai_apps.stats.calibration import MIN_PATIENTS_PER_CLASS
from monai_apps.stats.rank_sum import rank_sum
from monai_apps.stats.small_models import logistic, random_forest
from monai_apps.tasks.task import BIOMARKERS

FOLDS = 7
MODELS: dict[str, Callable[[], Any]] = {"random_forest": random_forest, "logistic": logistic}
TESTED = [*ALL_FEATURES, "pigment_per_tile_um2", LYMPHOCYTE_SHARE]
FEATURE_COLUMNS = ["patient", "split", *BIOMARKERS, "objects", "region", "tiles", "count", *TESTED]
TEST_COLUMNS = [
    *("biomarker", "objects", "region", "feature", "patients_negative", "patients_positive"),
    *("median_negative", "median_positive", "effect", "w", "p", "p_adjusted"),
]


def patient_features(entries: Sequence[SlideEntry], sums: Mapping[str, Sums]) -> pd.DataFrame:
    """One row for each patient, kind of object and region. A patient's objects are pooled over their slides."""
    parts = [
        {"patient": entry.patient_or_slide, "objects_of": kind, "region": region, **own}
        for entry in entries
        for kind, regions in sums.get(entry.slide_id, {}).items()
        for region, own in regions.items()
    ]
    labels: dict[str, dict[str, str]] = {}
    for entry in entries:
        labels.setdefault(entry.patient_or_slide, {}).update(
            entry.labels | ({"split": entry.split} if entry.split else {})
        )
    totals = pd.DataFrame(parts).groupby(["patient", "objects_of", "region"]).sum(min_count=1) if parts else None
    records = [
        {"patient": patient, "objects": kind, "region": region, "tiles": int(own["tiles"]), "count": count_of(own)}
        | labels[patient]
        | means(own)
        for (patient, kind, region), row in (() if totals is None else totals.iterrows())
        for own in [row.dropna().to_dict()]
    ]
    return pd.DataFrame(records, columns=FEATURE_COLUMNS)


def feature_tests(features: pd.DataFrame) -> pd.DataFrame:
    """`effect` is above 0 where `lost` or `mutant` is higher. p is adjusted over all of a biomarker's tests."""
    records = []
    for biomarker in BIOMARKERS:
        for (kind, region), own in features[features.region != "border"].groupby(["objects", "region"]):
            for feature in TESTED:
                negative, positive = (
                    own[feature][own[biomarker] == name].dropna() for name in BIOMARKERS[biomarker].classes
                )
                if len(negative) and len(positive) and pd.concat([negative, positive]).nunique() > 1:
                    test = rank_sum(positive.to_numpy(), negative.to_numpy())
                    sizes, medians = (len(negative), len(positive)), (negative.median(), positive.median())
                    records.append(
                        [biomarker, kind, region, feature, *sizes, *medians, test.effect, test.w, test.p, None]
                    )
    tests = pd.DataFrame(records, columns=TEST_COLUMNS)
    tests["p_adjusted"] = tests.groupby("biomarker").p.transform(false_discovery_control) if records else []
    return tests


def cross_validate(features: pd.DataFrame, biomarker: str, model: str) -> pd.Series | None:
    """Each patient's probability from their tumour nuclei, or None with too few patients.

    Test and external patients are scored by a model of all the others, who are scored by the fold that held them out.
    """
    usable = (features.objects == "nuclei") & (features.region == "tumor") & features.area_um2.notna()
    table = features[usable & features[biomarker].notna()].set_index("patient")
    values, labels = (
        table[ALL_FEATURES].to_numpy(float),
        (table[biomarker] == BIOMARKERS[biomarker].classes[1]).to_numpy(int),
    )
    fitted = ~table.split.isin(["test", "external"]).to_numpy()
    if np.bincount(labels[fitted], minlength=2).min() < MIN_PATIENTS_PER_CLASS or fitted.sum() < FOLDS:
        return None
    folds = table.index.map(draw_folds(table[biomarker][fitted].to_dict(), FOLDS, seed=0)).to_numpy(float)
    probabilities = pd.Series(np.nan, table.index)
    for held_out in (*(folds == fold for fold in range(FOLDS)), ~fitted):
        if held_out.any():
            rest = fitted & ~held_out
            probabilities[held_out] = (
                MODELS[model]().fit(values[rest], labels[rest]).predict_proba(values[held_out])[:, 1]
            )
    return probabilities
