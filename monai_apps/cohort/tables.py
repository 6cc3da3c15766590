"""Tables as people save them: CSV, TSV or xlsx, with any usual separator, and perhaps a title above the header."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import pandas as pd
from ftfy import guess_bytes

from monai_apps.base.cells import column_name
from monai_apps.base.errors import UserError, some
from monai_apps.base.progress import say
from monai_apps.cohort.columns import meant_by, with_meant_columns
from monai_apps.cohort.workbooks import MERGED_ACROSS, sheets
from monai_apps.output.files import unescape

MAX_ROWS = 100_000
MAX_FILE_MB = 100
HEADER_WITHIN = 30
SEPARATORS = ",;\t|"
TOTAL = re.compile(r"(?i)((grand |sub-?)?totals?( [a-z]+)?|sum|count|mean|average):?( [\d (n=)]*)?|n ?= ?\d+")
FIGURE = re.compile(r"|\W*(n\s*=\s*)?\d[\d.,]*%?(\s[^.]*|\W*)", re.IGNORECASE)
Rows = Iterator[tuple[int, list[str]]]


class NoHeader(UserError):
    """No row names the wanted columns."""


def read_table(
    path: Path, required: Collection[str], any_of: Collection[str] = (), known: Collection[str] = ()
) -> pd.DataFrame:
    """Every cell as stripped text. The index is the row number that a spreadsheet shows.

    A column whose name nearly is one of `known` is read as that one, or refused.
    """
    if not path.is_file():
        raise UserError(f"{path}: no such file; check the path")
    if path.stat().st_size > MAX_FILE_MB * 1e6:
        raise UserError(f"{path}: over {MAX_FILE_MB} MB; split the table")
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    tables: dict[str, pd.DataFrame] = {}
    try:
        for name, reading in sheets(path) if is_workbook else separations(path):
            if found := find_header(enumerate(reading, 1), required, any_of, known):
                tables[name] = body(path, *found)
                if not is_workbook:
                    break
    except (csv.Error, UnicodeError, zipfile.BadZipFile, KeyError, OSError) as error:
        raise UserError(f"{path}: cannot be read as a table ({error}); save it again as CSV or .xlsx") from error
    if not tables:
        wanted = " and ".join(filter(None, [*map(repr, required), " or ".join(map(repr, any_of))]))
        raise NoHeader(f"{path}: no header row with {wanted}{' on a visible sheet' * is_workbook}; add that column")
    (first, table), *others = [pair for pair in tables.items() if len(pair[1])] or tables.items()
    if rival := next((name for name, other in others if not other.equals(table)), None):
        raise UserError(f"{path}: the sheets '{first}' and '{rival}' could both be meant; hide or remove one")
    return with_meant_columns(path, table, known)


def find_header(
    rows: Rows, required: Collection[str], any_of: Collection[str], known: Collection[str]
) -> tuple[list[str], Rows] | None:
    """The row that names the most of our columns, since a title may name one too. And the rows below it."""
    head, merits, ours = [], {}, {*required, *any_of, *known}
    try:
        for number, cells in islice(rows, HEADER_WITHIN):
            head.append((number, cells))
            names = {*(header := header_of(cells)), *(meant_by(name, known) for name in header)}
            if set(required) <= names and (not any_of or set(any_of) & names):
                merits[number] = (len(ours & names), len(ours & set(header)), sum(map(bool, header)), -number)
    except csv.Error:  # Quotes make no sense under the wrong separator.
        if merits:
            raise
    if not merits:
        return None
    best = max(merits, key=merits.__getitem__)
    return header_of(head[best - 1][1]), chain(head[best:], rows)


def header_of(cells: list[str]) -> list[str]:
    return ["" if cell == MERGED_ACROSS else column_name(cell) for cell in cells]


def separations(path: Path) -> Iterator[tuple[str, Iterable[list[str]]]]:
    """The file split by each separator. Only the right one yields the wanted header."""
    text = guess_bytes(path.read_bytes())[0].removeprefix("\ufeff")
    head = text.splitlines()[:HEADER_WITHIN]
    # A header of one column fits every separator, so the most frequent goes first.
    for separator in sorted(SEPARATORS, key=lambda sign: -sum(sign in line for line in head)):
        lines = io.StringIO(text, newline=None)
        yield separator, csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def body(path: Path, header: list[str], rows: Rows) -> pd.DataFrame:
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    if repeated:
        raise UserError(f"{path}: the column '{repeated[0]}' stands twice; remove or rename one")
    records: dict[int, list[str]] = {}
    for number, raw in rows:
        cells = [unescape(cell.strip()) for cell in raw]
        if not any(cells) or [column_name(cell) for cell in cells] == header:
            continue
        if any(cell not in ("", MERGED_ACROSS) for cell in cells[len(header) :]):
            raise UserError(f"{path}: row {number} has more cells than the header; quote cells that hold the separator")
        if len(records) == MAX_ROWS:
            raise UserError(f"{path}: more than {MAX_ROWS:,} rows; split the table")
        records[number] = (cells + [""] * len(header))[: len(header)]
    table = pd.DataFrame(list(records.values()), index=list(records), columns=header, dtype=object)
    if totals := total_rows(records):
        say(f"{path}: passed over as totals: {some([f'row {number}' for number in totals])}")
        table = table.drop(index=totals)
    table = table.loc[:, [bool(name) for name in header]]
    if len(merged := table.index[(table == MERGED_ACROSS).any(axis=1)]):
        raise UserError(f"{path}: row {merged[0]} has a cell merged across columns; unmerge it, and fill in each one")
    return table


def total_rows(records: dict[int, list[str]]) -> list[int]:
    """Those that start with a word such as Total, and hold only figures beside it."""
    found, values = {}, set()
    for number, cells in records.items():
        cells = ["" if cell == MERGED_ACROSS else cell for cell in cells]
        place = next((place for place, cell in enumerate(cells) if cell), 0)
        if TOTAL.fullmatch(word := cells.pop(place)):
            if all(map(FIGURE.fullmatch, cells)):
                found[number] = (place, word.casefold())
            else:  # In this column it is a value, as of a total resection.
                values.add((place, word.casefold()))
    return [number for number, start in found.items() if start not in values]
