"""Tables and pages that are written again and again as slides arrive. Only the parts that changed are made anew."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from monai_apps.output.files import csv_line, write_text

Source = TypeVar("Source")
Made = TypeVar("Made")
Rows = Sequence[Mapping[str, Any]]


class Remembered(Generic[Source, Made]):
    """A function's results, each of which is kept for as long as what it was made from stays the same."""

    def __init__(self, make: Callable[[Source], Made]) -> None:
        self.make = make
        self.made: dict[Any, tuple[Source, Made]] = {}

    def of(self, sources: Mapping[Any, Source]) -> list[Made]:
        results = []
        for key, source in sources.items():
            made = self.made.get(key)
            if made is None or made[0] != source:
                made = self.made[key] = (source, self.make(source))
            results.append(made[1])
        return results


class GrowingTable(Generic[Source]):
    """A CSV file. `rows_of` gives the rows of one slide or patient, which may add columns after the `usual` ones."""

    def __init__(self, path: Path, usual: Sequence[str], rows_of: Callable[[Source], Rows]) -> None:
        self.path = path
        self.columns = dict.fromkeys(usual)
        self.rows_of = rows_of
        self.lines = Remembered(self.lines_of)

    def lines_of(self, source: Source) -> str:
        rows = self.rows_of(source)
        for row in rows:
            self.columns |= dict.fromkeys(row)
        return "".join(csv_line(row.get(column) for column in self.columns) for row in rows)

    def write(self, sources: Mapping[Any, Source]) -> None:
        column_count = len(self.columns)
        lines = self.lines.of(sources)
        if len(self.columns) > column_count:  # The rows that were made before a new column lack its cell.
            self.lines = Remembered(self.lines_of)
            lines = self.lines.of(sources)
        write_text(self.path, "".join([csv_line(self.columns), *lines]))
