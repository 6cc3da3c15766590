"""Patients' scores without their names, so that runs on a shared server can still be tested against each other."""

import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.tasks.scores import Level, Scores

PAIRED_SCORES = "paired_scores.csv"


def nameless_scores(scores: Scores) -> pd.DataFrame:
    """Return a table of split, patients, unit, label and the probabilities. A patient with no answer has none.

    `patients` is one digest of all the split's patients and labels. Runs with the same digest give their patients the
    same numbers, under `unit`, in an order that takes the whole list to work out.
    """
    columns = ["split", "patients", "unit", "label", *scores.task.estimate_columns]
    if not scores.task.gives_probabilities:  # A label that is no class, such as a time, could identify its patient.
        return pd.DataFrame(columns=columns)
    tables = []
    for split, slides in scores.slides.groupby("split"):
        everyone = scores.task.judge.expected_units(slides).astype({"label": int})
        listing = sorted(zip(everyone.patient, everyone.label, strict=True))
        secret = digest("order", listing)
        order = sorted(set(everyone.patient), key=lambda patient: digest(secret, patient))

        table = everyone.merge(scores.units(Level.PATIENT, slides).astype({"label": int}), how="left")
        table["unit"] = table.patient.map({patient: unit for unit, patient in enumerate(order)})
        table = table.assign(split=split, patients=digest(scores.model, listing))
        tables.append(table.sort_values(["unit", "label"]))
    return pd.concat(tables)[columns]
