"""The tables that `melapath manifest` is given: their labels, and the column that the files are named after."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from monai_apps.base.cells import MISSING, column_name
from monai_apps.base.errors import UserError, some
from monai_apps.cohort.columns import meant_by
from monai_apps.cohort.manifest import FURTHER_FILES, KNOWN_COLUMNS, TCGA_PATIENT, locate
from monai_apps.cohort.tables import NoHeader, read_table
from monai_apps.tasks.task import BIOMARKERS, TAKEN_NAMES, name_for

ANY_OTHER = "*"
SLIDE_KEYS = ("slide", "slide_id", "filename", "file_name", "file")
FILE_COLUMNS = ("annotation", "features", *FURTHER_FILES)


@dataclass(frozen=True)
class Labels:
    rows: pd.DataFrame
    """The columns to carry over. Those of `FILE_COLUMNS` hold whole paths."""
    keys: pd.Series
    places: pd.Series
    """Where each row stands, for the user."""
    biomarkers: list[str]


def read_labels(paths: Sequence[Path], label: str | None, rules: Sequence[str], key: str | None) -> Labels:
    source, key = label_source(label), key and column_name(key)
    required = [name for name in (source and source[1], key) if name]
    if len(paths) == 1:
        try:
            table = read_one(paths[0], required, () if source else list(BIOMARKERS))
        except NoHeader as error:
            raise UserError(f"{error}{', or name another with --label' * (not source)}") from error
        places = pd.Series([f"row {number}" for number in table.index], table.index)
    else:
        table, places = joined(paths)
    named = Path(" and ".join(map(str, paths)))
    sources = dict([source] if source else [(name, name) for name in BIOMARKERS if name in table])
    if absent := [name for name in required if name not in table]:
        raise UserError(f"{named}: no column '{absent[0]}'; check --label and --key")
    if not sources:
        raise UserError(f"{named}: no column 'bap1' or 'braf'; name the one with the labels with --label")
    if rules and len(sources) > 1:
        raise UserError("--map is for one biomarker; choose it with --label")
    rows = table.drop(columns=[*SLIDE_KEYS, *BIOMARKERS, *sources.values()], errors="ignore")
    for biomarker, column in sources.items():
        rows[biomarker] = mapped_labels(named, table[column], biomarker, rules)
    return Labels(rows, table[key or key_column(named, table)], places, list(sources))


def read_one(path: Path, required: Sequence[str], any_of: Sequence[str] = ()) -> pd.DataFrame:
    table = read_table(path, required, any_of, KNOWN_COLUMNS)
    for column in table.filter(FILE_COLUMNS):
        table[column] = [str(locate(cell, path.parent)) if cell not in ("", "NA") else "" for cell in table[column]]
    return table


def joined(paths: Sequence[Path]) -> tuple[pd.DataFrame, pd.Series]:
    """Such as STAMP's table of patients and its table of slides. A row with no partner keeps its own cells."""
    whole = pd.DataFrame({"patient": [], " place": []}, dtype=object)
    for path in paths:
        table = read_one(path, ["patient"])
        if len(nameless := table.index[table.patient == ""]):
            raise UserError(f"{path}: row {nameless[0]} has no patient, by which the tables are joined; fill it in")
        table = table.drop(columns=[name for name in table if name != "patient" and meant_by(name, ["patient"])])
        if shared := sorted(set(whole) & set(table) - {"patient"}):
            raise UserError(f"{path}: the column '{shared[0]}' stands in another table too; keep it in one")
        table[" own"] = [f"row {number} of {path.name}" for number in table.index]
        whole = whole.merge(table, "outer", "patient")
        whole[" place"] = whole.pop(" own").fillna(whole[" place"])
    places = whole.pop(" place")
    return whole.fillna(""), places


def label_source(label: str | None) -> tuple[str, str] | None:
    if label is None:
        return None
    biomarker, _, column = label.partition("=")
    if (name := name_for(biomarker).casefold()) in ("", *TAKEN_NAMES):
        raise UserError(f"--label {label}: write BIOMARKER=COLUMN, such as braf=result")
    return name, column_name(column or biomarker)


def mapped_labels(path: Path, cells: pd.Series, biomarker: str, rules: Sequence[str]) -> pd.Series:
    """`NA` means "not altered" in some tables and "not tested" in others, so it is never guessed."""
    mapping, task = {}, BIOMARKERS.get(biomarker)
    for rule in rules:
        value, equals, name = rule.rpartition("=")
        try:
            if not equals:
                raise ValueError("write VALUE=CLASS")
            mapping[value.strip().casefold()] = (task.parse(name) if task else name.strip()) or ""
        except ValueError as error:
            raise UserError(f"--map {rule}: {error}") from error
    if unused := sorted(set(mapping) - {ANY_OTHER, *cells.str.casefold()}):
        raise UserError(f"{path}: --map names '{unused[0]}', but the column holds {some(sorted(set(cells)), 8)}")

    def meaning(cell: str) -> str | None:
        if cell.casefold() in mapping or not cell:
            return mapping.get(cell.casefold(), "")
        if MISSING.fullmatch(cell.casefold()):
            return None
        if task is None:  # Its classes are whatever the rules leave.
            return cell if cell.casefold() in map(str.casefold, mapping.values()) else mapping.get(ANY_OTHER, cell)
        try:
            return task.parse(cell)
        except ValueError:
            return mapping.get(ANY_OTHER)

    labels = cells.map(meaning)
    if unclear := [f"'{cell}' ({count})" for cell, count in cells[labels.isna()].value_counts().items()]:
        raise UserError(
            f"{path}: say what {some(unclear, 8)} in the column '{cells.name}' mean, with --map VALUE=CLASS; "
            "VALUE= leaves the label empty, and '*' stands for every other text"
        )
    return labels


def key_column(path: Path, table: pd.DataFrame) -> str:
    barcodes = [name for name in table if table[name].map(lambda cell: bool(TCGA_PATIENT.match(cell))).mean() > 0.5]
    if not (found := barcodes or [name for name in (*SLIDE_KEYS, "patient") if name in table]):
        raise UserError(f"{path}: no column of TCGA barcodes; name the one that the files are named after with --key")
    return "patient" if "patient" in barcodes else found[0]
