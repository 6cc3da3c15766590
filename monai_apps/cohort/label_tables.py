"""Reads the tables that `melapath manifest` is given: their labels, and the column that the files are named after."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from monai_apps.base.cells import MISSING, column_name
from monai_apps.base.errors import UserError, some
from monai_apps.cohort.columns import meant_by
from monai_apps.cohort.identity import TCGA_PATIENT
from monai_apps.cohort.manifest import KNOWN_COLUMNS, OTHER_FILE_COLUMNS, locate
from monai_apps.cohort.tables import NoHeader, read_table
from monai_apps.tasks.catalog import BIOMARKERS, RESERVED_NAMES, name_for

ANY_OTHER = "*"
"""In a rule of --map, it stands for every text that nothing else explains."""
SLIDE_KEYS = ("slide", "slide_id", "filename", "file_name", "file")
FILE_COLUMNS = ("annotation", "features", *OTHER_FILE_COLUMNS)
# Working columns of a join. No column of the user's starts with a space.
PLACE = " place"
NEW_PLACE = " new place"


@dataclass(frozen=True)
class Labels:
    """The user's tables as one, ready to be matched to slides. `rows`, `keys` and `places` share their index."""

    rows: pd.DataFrame
    """The columns to carry over into the manifest. Those of `FILE_COLUMNS` hold whole paths."""
    keys: pd.Series
    """The column that the slides' files are named after."""
    places: pd.Series
    """Where each row stands, for the user."""
    biomarkers: list[str]
    """The columns of `rows` that hold labels."""


def read_labels(paths: Sequence[Path], label: str | None, rules: Sequence[str], key: str | None) -> Labels:
    """Read one table of labels, or several that are joined by patient.

    `label`, `rules` and `key` are the options --label, --map and --key.
    """
    label_columns = {} if label is None else parse_label_option(label)
    key = column_name(key) if key else None
    required = [name for name in (*label_columns.values(), key) if name]
    if len(paths) == 1:
        table = read_only_table(paths[0], required, has_label_option=label is not None)
        places = pd.Series([f"row {number}" for number in table.index], table.index)
    else:
        table, places = join_tables(paths)

    files = " and ".join(str(path) for path in paths)
    for name in required:
        if name not in table:
            raise UserError(f"no column '{name}'", "check --label and --key", files)
    if label is None:
        label_columns = {name: name for name in BIOMARKERS if name in table}
    if not label_columns:
        raise UserError("no column 'bap1' or 'braf'", "name the one with the labels with --label", files)
    if rules and len(label_columns) > 1:
        raise UserError("--map is for one biomarker", "choose it with --label")

    rows = table.drop(columns=[*SLIDE_KEYS, *BIOMARKERS, *label_columns.values()], errors="ignore")
    for biomarker, column in label_columns.items():
        rows[biomarker] = map_labels(files, table[column], biomarker, rules)
    keys = table[key or find_key_column(files, table)]
    return Labels(rows=rows, keys=keys, places=places, biomarkers=list(label_columns))


def parse_label_option(label: str) -> dict[str, str]:
    """Return {biomarker: column} for --label BIOMARKER=COLUMN. The column's default is the biomarker's name."""
    biomarker, _, column = label.partition("=")
    name = name_for(biomarker).casefold()
    if not name or name in RESERVED_NAMES:
        raise UserError(f"--label {label}: write BIOMARKER=COLUMN, such as braf=result")
    return {name: column_name(column or biomarker)}


def read_only_table(path: Path, required: Sequence[str], has_label_option: bool) -> pd.DataFrame:
    """Read a table that is given alone. Without --label, it must have a column of a built-in biomarker."""
    if has_label_option:
        return read_with_whole_paths(path, required)
    try:
        return read_with_whole_paths(path, required, any_of=list(BIOMARKERS))
    except NoHeader as error:
        raise UserError(error.problem.cause, f"{error.problem.remedy}, or name another with --label", path) from error


def read_with_whole_paths(path: Path, required: Sequence[str], any_of: Sequence[str] = ()) -> pd.DataFrame:
    """Read a table, and resolve the files that it names against its own folder."""
    table = read_table(path, required, any_of, known=KNOWN_COLUMNS)
    for column in table.filter(FILE_COLUMNS):
        table[column] = ["" if cell in ("", "NA") else str(locate(cell, path.parent)) for cell in table[column]]
    return table


def join_tables(paths: Sequence[Path]) -> tuple[pd.DataFrame, pd.Series]:
    """Join tables by patient, such as STAMP's table of patients and its table of slides.

    Return the joined table, and where each of its rows stands in the last table that has it. A row with no partner
    keeps its own cells.
    """
    joined = pd.DataFrame({"patient": [], PLACE: []}, dtype=object)
    for path in paths:
        table = read_with_whole_paths(path, required=["patient"])
        nameless_rows = table.index[table.patient == ""]
        if len(nameless_rows):
            raise UserError(
                f"row {nameless_rows[0]} has no patient, by which the tables are joined", "fill it in", path
            )
        other_spellings = [name for name in table if name != "patient" and meant_by(name, ["patient"])]
        table = table.drop(columns=other_spellings)
        shared = sorted((set(joined) & set(table)) - {"patient"})
        if shared:
            raise UserError(f"the column '{shared[0]}' stands in another table too", "keep it in one", path)
        table[NEW_PLACE] = [f"row {number} of {path.name}" for number in table.index]
        joined = joined.merge(table, how="outer", on="patient")
        joined[PLACE] = joined.pop(NEW_PLACE).fillna(joined[PLACE])
    places = joined.pop(PLACE)
    return joined.fillna(""), places


def map_labels(files: str, cells: pd.Series, biomarker: str, rules: Sequence[str]) -> pd.Series:
    """Return the class of each cell, under the rules of --map. Refuse a column with a text that nothing explains."""
    mapping = parse_rules(rules, biomarker)
    unused = sorted(set(mapping) - {ANY_OTHER, *cells.str.casefold()})
    if unused:
        raise UserError(f"--map names '{unused[0]}', but the column holds {some(sorted(set(cells)), 8)}", path=files)
    labels = cells.map(lambda cell: class_of_cell(cell, biomarker, mapping))
    unclear = [f"'{cell}' ({count})" for cell, count in cells[labels.isna()].value_counts().items()]
    if unclear:
        raise UserError(
            f"say what {some(unclear, 8)} in the column '{cells.name}' mean, with --map VALUE=CLASS",
            "VALUE= leaves the label empty, and '*' stands for every other text",
            files,
        )
    return labels


def parse_rules(rules: Sequence[str], biomarker: str) -> dict[str, str]:
    """Return the class for each value, in lower case, that a rule VALUE=CLASS names. An empty class is no label."""
    task = BIOMARKERS.get(biomarker)
    mapping = {}
    for rule in rules:
        if "=" not in rule:
            raise UserError(f"--map {rule}: write VALUE=CLASS")
        value, _, written_class = rule.rpartition("=")
        try:
            label = task.parse(written_class) if task else written_class.strip()
        except ValueError as error:
            raise UserError(f"--map {rule}: {error}") from error
        mapping[value.strip().casefold()] = label or ""
    return mapping


def class_of_cell(cell: str, biomarker: str, mapping: Mapping[str, str]) -> str | None:
    """Return a cell's class, an empty text for no label, or None if the user has to say what the cell means."""
    text = cell.casefold()
    if text in mapping:
        return mapping[text]
    if not text:
        return ""
    # NA means "not altered" in some tables and "not tested" in others, so it is never guessed.
    if MISSING.fullmatch(text):
        return None
    task = BIOMARKERS.get(biomarker)
    if task is None:
        # The classes of the user's own biomarker are whatever the rules leave.
        is_a_class = any(text == name.casefold() for name in mapping.values())
        return cell if is_a_class else mapping.get(ANY_OTHER, cell)
    try:
        return task.parse(cell)
    except ValueError:
        return mapping.get(ANY_OTHER)


def find_key_column(files: str, table: pd.DataFrame) -> str:
    """Return the column that the files are named after: one of TCGA barcodes, or else one with a usual name."""
    barcode_columns = [name for name in table if is_mostly_barcodes(table[name])]
    if "patient" in barcode_columns:
        return "patient"
    if barcode_columns:
        return barcode_columns[0]
    for name in (*SLIDE_KEYS, "patient"):
        if name in table:
            return name
    raise UserError("no column of TCGA barcodes", "name the one that the files are named after with --key", files)


def is_mostly_barcodes(cells: pd.Series) -> bool:
    return cells.map(lambda cell: bool(TCGA_PATIENT.match(cell))).mean() > 0.5
