"""Reads the visible sheets of an Excel workbook, as a person sees them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

MERGED_ACROSS = "\0merged"
"""Stands in a cell that belongs to one in a column further left. No cell can hold this text."""
MERGE_ELEMENT = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


class MergedRange(NamedTuple):
    """A block of merged cells. Columns and rows count from 1, and the last ones are included."""

    left: int
    top: int
    right: int
    bottom: int


def visible_sheets(path: Path) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """Yield the title and the rows of each sheet that is not hidden."""
    import openpyxl

    with path.open("rb") as file:
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in workbook.worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Some programs write a wrong size.
                yield sheet.title, sheet_rows(sheet)


def sheet_rows(sheet: "ReadOnlyWorksheet") -> Iterator[list[str]]:
    """Yield each row's cells as text. A cell that is merged down several rows stands in each of them."""
    # The topmost range is the last, and so the first to be popped.
    upcoming = sorted(merged_ranges(sheet), key=lambda merged: -merged.top)
    current: dict[MergedRange, str] = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [cell_text(cell.value, cell.number_format) for cell in row]
        while upcoming and upcoming[-1].top <= number:
            merged = upcoming.pop()
            current[merged] = cells[merged.left - 1] if merged.left <= len(cells) else ""
        current = {merged: text for merged, text in current.items() if text and merged.bottom >= number}
        for merged, text in current.items():
            cells += [""] * (merged.right - len(cells))
            cells[merged.left - 1] = text
            cells[merged.left : merged.right] = [MERGED_ACROSS] * (merged.right - merged.left)
        yield cells


def merged_ranges(sheet: "ReadOnlyWorksheet") -> list[MergedRange]:
    """Return the sheet's merged cells, from its XML. openpyxl lists them only if it loads a whole workbook."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:
        references = MERGE_ELEMENT.findall(source.read())
    return [MergedRange(*range_boundaries(reference.decode())) for reference in references]


def cell_text(value: object, number_format: str | None) -> str:
    """Return a cell as Excel shows it, where that matters to an identifier: 7 with the format 000 is 007."""
    if value is None:
        return ""
    if isinstance(value, int) and number_format and re.fullmatch("0+", number_format):
        return str(value).zfill(len(number_format))
    return str(value)
