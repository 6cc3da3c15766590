"""Tables as people save them: CSV, TSV or xlsx, with any usual separator, and perhaps a title above the header."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd

from monai_apps.errors import UserError
from monai_apps.files import unescape

MAX_ROWS = 100_000
MAX_FILE_MB = 100
HEADER_WITHIN = 30
SEPARATORS = ",;\t|"


def column_name(header: str) -> str:
    return re.sub(r"\s+", "_", header.strip().casefold())


def read_table(path: Path, required: Collection[str], any_of: Collection[str] = ()) -> pd.DataFrame:
    """Every cell as stripped text. The index is the row number that a spreadsheet shows."""
    if not path.is_file():
        raise UserError(f"{path}: no such file; check the path")
    if path.stat().st_size > MAX_FILE_MB * 1e6:
        raise UserError(f"{path}: over {MAX_FILE_MB} MB; split the table")
    try:
        for reading in sheets(path) if path.suffix.lower() in (".xlsx", ".xlsm") else separations(path):
            rows = enumerate(reading, 1)
            if header := find_header(rows, required, any_of):
                return body(path, header, rows)
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8' or as .xlsx") from error
    except (csv.Error, zipfile.BadZipFile, KeyError, OSError) as error:
        raise UserError(f"{path}: cannot be read as a table ({error}); save it again as CSV or .xlsx") from error
    wanted = " and ".join(filter(None, [*map(repr, required), " or ".join(map(repr, any_of))]))
    raise UserError(
        f"{path}: no header row with {wanted}; add that column" + ", or name another with --label" * bool(any_of)
    )


def find_header(
    rows: Iterator[tuple[int, list[str]]], required: Collection[str], any_of: Collection[str]
) -> list[str] | None:
    with suppress(csv.Error):  # Quotes make no sense under the wrong separator.
        for _, cells in islice(rows, HEADER_WITHIN):
            header = [column_name(cell) for cell in cells]
            if set(required) <= set(header) and (not any_of or set(any_of) & set(header)):
                return header
    return None


def separations(path: Path) -> Iterable[Iterable[list[str]]]:
    """The file split by each separator. Only the right one yields the wanted header."""
    text = path.read_text(encoding="utf-8-sig")
    head = text.splitlines()[:HEADER_WITHIN]
    # A header of one column fits every separator, so the most frequent goes first.
    for separator in sorted(SEPARATORS, key=lambda sign: -sum(sign in line for line in head)):
        yield csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)


def sheets(path: Path) -> Iterable[Iterable[list[str]]]:
    import openpyxl

    with path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()
            yield ([shown(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows())


def shown(value: object, number_format: str | None) -> str:
    """A cell as Excel shows it, where that matters to an identifier: 7 with the format 000 is 007."""
    if isinstance(value, int) and re.fullmatch("0+", number_format or ""):
        return str(value).zfill(len(number_format or ""))
    return "" if value is None else str(value)


def body(path: Path, header: list[str], rows: Iterable[tuple[int, list[str]]]) -> pd.DataFrame:
    repeated = [name for name, count in Counter(header).items() if name and count > 1]
    if repeated:
        raise UserError(f"{path}: the column '{repeated[0]}' stands twice; remove or rename one")
    records: dict[int, list[str]] = {}
    for number, raw in rows:
        cells = [unescape(cell.strip()) for cell in raw]
        if not any(cells) or [column_name(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]):
            raise UserError(f"{path}: row {number} has more cells than the header; quote cells that hold the separator")
        if len(records) == MAX_ROWS:
            raise UserError(f"{path}: more than {MAX_ROWS:,} rows; split the table")
        records[number] = (cells + [""] * len(header))[: len(header)]
    table = pd.DataFrame(list(records.values()), index=list(records), columns=header, dtype=object)
    return table.loc[:, [bool(name) for name in header]]


def parse_number(cell: str) -> float:
    """For scales and probabilities, which never have a thousands separator: a comma is a decimal sign."""
    return float(cell.replace(",", "."))
