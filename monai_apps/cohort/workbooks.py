"""The visible sheets of an Excel workbook, as a person sees them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MERGED_ACROSS = "\0merged"
"""Stands in a cell that belongs to one in a column further left. No cell can hold this text."""
MERGE = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


def sheets(path: Path) -> Iterator[tuple[str, Iterator[list[str]]]]:
    import openpyxl

    with path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()
                yield sheet.title, rows_of(sheet)


def rows_of(sheet: Any) -> Iterator[list[str]]:
    """A cell that is merged down several rows stands in each of them."""
    from openpyxl.utils import range_boundaries

    with sheet._get_source() as source:  # openpyxl lists merged cells only if it loads a whole workbook.
        waiting = sorted((range_boundaries(ref.decode()) for ref in MERGE.findall(source.read())), key=lambda r: -r[1])
    merges: dict[tuple[int, int, int, int], str] = {}
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [shown(cell.value, cell.number_format) for cell in row]
        while waiting and waiting[-1][1] <= number:
            merge = waiting.pop()
            merges[merge] = "".join(cells[merge[0] - 1 : merge[0]])
        merges = {merge: text for merge, text in merges.items() if text and merge[3] >= number}
        for (left, _, right, _), text in merges.items():
            cells += [""] * (right - len(cells))
            cells[left - 1 : right] = [text, *[MERGED_ACROSS] * (right - left)]
        yield cells


def shown(value: object, number_format: str | None) -> str:
    """A cell as Excel shows it, where that matters to an identifier: 7 with the format 000 is 007."""
    if isinstance(value, int) and re.fullmatch("0+", number_format or ""):
        return str(value).zfill(len(number_format or ""))
    return "" if value is None else str(value)
