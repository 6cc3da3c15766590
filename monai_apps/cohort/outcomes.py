"""The manifest's columns that a study is asked about: time to an event, and subgroups."""

import re
from collections.abc import Sequence

import pandas as pd

from monai_apps.base.cells import MISSING, as_number, column_name
from monai_apps.base.errors import UserError, listed, some
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.tasks.task import class_key, column_of, plain

EVENTS = {
    1: r"(1:?)? ?(1|yes|y|event|dead|deceased|died|progress(ed|ion)|recurr(ed|ence)|relapsed?)",
    0: r"(0:?)? ?(0|no|n|no event|censored|alive|living)",
}
# TCGA's clinical tables write [Not Available], and the GDC two hyphens.
UNKNOWN = re.compile(r"\[.*\]|'?-+|\.")
THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
MAX_GROUPS, MAX_NUMERIC_GROUPS = 50, 6


def is_missing(cell: str) -> bool:
    return bool(MISSING.fullmatch(plain(cell)) or UNKNOWN.fullmatch(cell))


def columns_of(entry: SlideEntry) -> dict[str, str]:
    return entry.covariates | {column_name(name): label for name, label in entry.labels.items()} | {"site": entry.site}


def by_patient(entries: Sequence[SlideEntry], name: str) -> pd.Series:
    """A column's text for each patient who has any. A patient has one value."""
    held = [*dict.fromkeys(column for entry in entries for column, cell in columns_of(entry).items() if cell)]
    if (column := column_of(name, held)) is None:
        raise UserError(f"{entries[0].manifest}: no column '{name}' with any value; choose from {some(held, 20)}")
    values: dict[str, str] = {}
    problems = []
    for entry in entries:
        if is_missing(cell := columns_of(entry).get(column, "")):
            continue
        if class_key(first := values.setdefault(entry.patient_or_slide, cell)) != class_key(cell):
            problems.append(f"{entry.where}: {column} is '{cell}', and '{first}' for the same patient; correct one")
    if problems:
        raise UserError(f"{entries[0].manifest}: {listed(problems)}")
    return pd.Series(values, name=column, dtype=object)


def read_outcomes(entries: Sequence[SlideEntry], time: str | None, event: str | None) -> pd.DataFrame | None:
    """`time` and `event`, for each patient who has both."""
    if time is None and event is None:
        return None
    if time is None or event is None:
        raise UserError("survival takes a time and whether the event happened; give both --time and --event")
    times, events = by_patient(entries, time), by_patient(entries, event)
    where = {entry.patient_or_slide: entry.where for entry in reversed(entries)}
    happened = events.map(
        lambda cell: next((code for code, words in EVENTS.items() if re.fullmatch(words, class_key(cell))), None)
    )
    # Beside 310, 2.045 may be two thousand, unless another time shows the point to be a decimal one.
    clear = "".join(cell for cell in times if not THOUSANDS.fullmatch(cell))
    doubtful = [sign for sign in ".," if clear and sign not in clear]
    problems = [
        f"{where[patient]}: {times.name} '{cell}' is no time; write a number from 0 up, with no thousands separator"
        for patient, cell in times.items()
        if not as_number(cell) >= 0 or (THOUSANDS.fullmatch(cell) and cell[-4] in doubtful)
    ] + [
        f"{where[patient]}: {events.name} '{cell}' is not understood; write 1 for the event, and 0 for censored"
        for patient, cell in events[happened.isna()].items()
    ]
    if problems:
        raise UserError(f"{entries[0].manifest}: {listed(problems)}")
    return pd.DataFrame({"time": times.map(as_number), "event": happened}).dropna().astype({"event": int})


def as_measurements(values: pd.Series) -> pd.Series | None:
    """As numbers, if the column measures something, and does not number its categories."""
    numbers = values.map(as_number).astype(float)
    return (
        numbers if numbers.notna().all() and numbers.nunique() > MAX_NUMERIC_GROUPS and values.name != "site" else None
    )


def as_groups(values: pd.Series) -> pd.Series:
    """Spellings that differ only in case are one group. Many different numbers are divided at their median."""
    if (numbers := as_measurements(values)) is not None:
        return (numbers > numbers.median()).map(
            {False: f"up to {numbers.median():g}", True: f"over {numbers.median():g}"}
        )
    return values.groupby(values.map(class_key)).transform("first")


def read_groups(entries: Sequence[SlideEntry], name: str) -> pd.Series:
    groups = as_groups(by_patient(entries, name))
    if groups.nunique() > MAX_GROUPS:
        raise UserError(f"--by {name}: {groups.nunique()} different values, and the limit is {MAX_GROUPS}; group them")
    return groups
