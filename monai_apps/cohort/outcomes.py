"""Reads the manifest's columns that a study is asked about: the time to an event, and subgroups."""

import re
from collections.abc import Sequence

import pandas as pd

from monai_apps.base.cells import MISSING, as_number, column_name
from monai_apps.base.errors import Problem, UserError, listed, some
from monai_apps.cohort.entry import SlideEntry
from monai_apps.tasks.catalog import column_of
from monai_apps.tasks.classes.spelling import class_key, plain

# cBioPortal writes 1:DECEASED and 0:LIVING.
EVENT = re.compile(r"(1:?)? ?(1|yes|y|event|dead|deceased|died|progress(ed|ion)|recurr(ed|ence)|relapsed?)")
CENSORED = re.compile(r"(0:?)? ?(0|no|n|no event|censored|alive|living)")
# TCGA's clinical tables write [Not Available], and the GDC two hyphens.
UNKNOWN = re.compile(r"\[.*\]|'?-+|\.")
MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?P<sign>[.,])\d{3}")
MAX_GROUPS = 50
# A column with more different numbers than this measures something. With fewer, they number its categories.
MAX_NUMERIC_GROUPS = 6


def read_outcomes(entries: Sequence[SlideEntry], time: str | None, event: str | None) -> pd.DataFrame | None:
    """Return a table with the columns `time` and `event`, and a row for each patient who has both.

    The arguments name the manifest's columns. If neither is given, the result is None.
    """
    if time is None and event is None:
        return None
    if time is None or event is None:
        raise UserError("survival takes a time and whether the event happened", "give both --time and --event")
    time_cells = cells_by_patient(entries, time)
    event_cells = cells_by_patient(entries, event)
    events = event_cells.map(parse_event)

    first_row: dict[str, str] = {}
    for entry in entries:
        first_row.setdefault(entry.patient_or_slide, entry.where)
    problems = []
    for patient, cell in unusable_times(time_cells).items():
        remedy = "write a number from 0 up, with no thousands separator"
        problems.append(Problem(f"{time_cells.name} '{cell}' is no time", remedy, first_row[patient]))
    for patient, cell in event_cells[events.isna()].items():
        remedy = "write 1 for the event, and 0 for censored"
        problems.append(Problem(f"{event_cells.name} '{cell}' is not understood", remedy, first_row[patient]))
    refuse_problems(entries, problems)
    return pd.DataFrame({"time": time_cells.map(as_number), "event": events}).dropna().astype({"event": int})


def parse_event(cell: str) -> int | None:
    """Return 1 if the event happened, 0 if the patient was censored, and None if the cell says neither."""
    if EVENT.fullmatch(class_key(cell)):
        return 1
    if CENSORED.fullmatch(class_key(cell)):
        return 0
    return None


def unusable_times(cells: pd.Series) -> dict[str, str]:
    """Return the cells, by patient, that are no number from 0 up, or that may have a thousands separator.

    Beside 310, 2.045 may be two thousand, unless another time shows the point to be a decimal one.
    """
    clear_times = [cell for cell in cells if not MAYBE_THOUSANDS.fullmatch(cell)]
    decimal_signs = {sign for sign in ".," if any(sign in cell for cell in clear_times)}
    unusable = {}
    for patient, cell in cells.items():
        thousands = MAYBE_THOUSANDS.fullmatch(cell)
        is_ambiguous = thousands and clear_times and thousands["sign"] not in decimal_signs
        is_time = as_number(cell) >= 0  # This is false for NaN.
        if is_ambiguous or not is_time:
            unusable[patient] = cell
    return unusable


def read_groups(entries: Sequence[SlideEntry], name: str) -> pd.Series:
    """Return each patient's subgroup by the column `name`."""
    groups = as_groups(cells_by_patient(entries, name))
    if groups.nunique() > MAX_GROUPS:
        raise UserError(
            f"--by {name}: {groups.nunique()} different values, and the limit is {MAX_GROUPS}", "group them"
        )
    return groups


def as_groups(values: pd.Series) -> pd.Series:
    """Return the group of each cell.

    Measurements are divided at their median. Spellings that differ only in case are one group.
    """
    numbers = as_measurements(values)
    if numbers is None:
        return values.groupby(values.map(class_key)).transform("first")
    median = numbers.median()
    return numbers.map(lambda number: f"over {median:g}" if number > median else f"up to {median:g}")


def as_measurements(values: pd.Series) -> pd.Series | None:
    """Return the cells as numbers if the column measures something, and None if it names or numbers categories."""
    if values.name == "site":
        return None
    numbers = values.map(as_number).astype(float)
    if numbers.isna().any() or numbers.nunique() <= MAX_NUMERIC_GROUPS:
        return None
    return numbers


def cells_by_patient(entries: Sequence[SlideEntry], name: str) -> pd.Series:
    """Return a column's text for each patient who has any. Refuse a patient whose slides disagree on it."""
    rows = [columns_of(entry) for entry in entries]
    filled_columns = list(dict.fromkeys(column for row in rows for column, cell in row.items() if cell))
    column = column_of(name, filled_columns)
    if column is None:
        remedy = f"choose from {some(filled_columns, 20)}"
        raise UserError(f"no column '{name}' with any value", remedy, entries[0].manifest or "")

    cells: dict[str, str] = {}
    problems = []
    for entry, row in zip(entries, rows, strict=True):
        cell = row.get(column, "")
        if is_missing(cell):
            continue
        first = cells.setdefault(entry.patient_or_slide, cell)
        if class_key(first) != class_key(cell):
            cause = f"{column} is '{cell}', and '{first}' for the same patient"
            problems.append(Problem(cause, "correct one", entry.where))
    refuse_problems(entries, problems)
    return pd.Series(cells, name=column, dtype=object)


def columns_of(entry: SlideEntry) -> dict[str, str]:
    """Return the cells of a slide's row that a study can be asked about: its covariates, its labels and its site."""
    labels = {column_name(name): str(label) for name, label in entry.labels.items()}
    return entry.covariates | labels | {"site": entry.site}


def is_missing(cell: str) -> bool:
    """Return whether a cell of clinical data says that its value is not known."""
    return bool(MISSING.fullmatch(plain(cell)) or UNKNOWN.fullmatch(cell))


def refuse_problems(entries: Sequence[SlideEntry], problems: Sequence[Problem]) -> None:
    """Raise one error, under the manifest's name, for all the problems that were found in its rows."""
    if problems:
        raise UserError(listed(problems), path=entries[0].manifest or "")
