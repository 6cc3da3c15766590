"""Patients' scores without their names, so that runs on a shared server can still be tested against each other."""

import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.evaluation.scores import Scores

PAIRED_SCORES = "paired_scores.csv"


def nameless_scores(scores: Scores) -> pd.DataFrame:
    """split, patients, unit, label and the probabilities, which are empty for a patient with no answer.

    `patients` is one digest of all the split's patients and labels. Runs with the same digest number their patients
    (`unit`) alike, in an order that takes the whole list to work out.
    """
    tables = []
    for split, slides in scores.slides.groupby("split"):
        everyone = slides[["patient", "label"]].drop_duplicates()
        if scores.task.outlined:
            everyone = pd.concat([everyone.assign(label=label) for label in (0, 1)])
        listing = sorted(zip(everyone.patient, everyone.label.astype(int), strict=True))
        secret = digest("order", listing)
        order = sorted(set(everyone.patient), key=lambda patient: digest(secret, patient))
        table = everyone.astype({"label": int}).merge(scores.rows("patient", slides).astype({"label": int}), how="left")
        table["unit"] = table.patient.map({patient: unit for unit, patient in enumerate(order)})
        tables.append(table.assign(split=split, patients=digest(scores.model, listing)).sort_values(["unit", "label"]))
    return pd.concat(tables)[["split", "patients", "unit", "label", *scores.task.columns()]]
