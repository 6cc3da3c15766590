"""A table of slides that is built from their records, as those of `tiles`, `nuclei`, `explain` and `overlap` are."""

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.errors import Status
from monai_apps.cohort.identity import is_usable_id
from monai_apps.output.files import unescape
from monai_apps.results.record import Record
from monai_apps.results.record_folder import RecordFolder

TEXT_COLUMNS = ("slide_id", "patient", "model", "reason", "scan", "call")
Row = dict[str, Any]


def current_records(folder: RecordFolder) -> list[Record]:
    return [record for history in folder.listed.values() for record in history.current.values()]


def row_of_record(record: Record) -> Row:
    """Return a slide's row. A record's content holds the command's own cells under `row`."""
    names = {"slide_id": record.slide_id, "patient": record.patient, "scan": record.scan}
    return {"model": record.model, **record.content["row"], **names, "status": record.status.value}


def table_of(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
    """Return the rows with the narrowest type for each column, so that 3 is not written as 3.0."""
    return pd.DataFrame(list(rows), columns=list(columns), dtype=object).infer_objects().convert_dtypes()


def released_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    """Return the rows of a table that a release wrote. Another command's table of that name gives none."""
    as_text = dict.fromkeys(TEXT_COLUMNS, unescape)  # `write_csv` escapes what a spreadsheet would run.
    try:
        table = pd.read_csv(path, converters=as_text, keep_default_na=False, na_values="")
    except (OSError, ValueError):
        return []
    # An older release may have written fewer columns.
    if not set(table.columns) <= set(columns) or columns[0] not in table:
        return []
    return json.loads(table.to_json(orient="records", double_precision=15))


def released_row_records(command: str, path: Path, columns: Sequence[str], known: Container[str]) -> list[Record]:
    """Return a record for each row of a release's table of slides, unless its slide is `known`."""
    return [
        Record(
            command=command,
            slide_id=row["slide_id"],
            patient=row.get("patient") or "",
            status=Status(row["status"]),
            content={"row": row},
            scan=row.get("scan") or None,
        )
        for row in released_rows(path, columns)
        if row.get("status") in list(Status) and is_usable_id(row["slide_id"]) and row["slide_id"] not in known
    ]
