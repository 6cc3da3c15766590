"""The results of releases 0.1.0 and 0.2.0 as typed answers. Those releases stored only rows, sentences and pages.

This is the one place that reads them. `ResultsFolder.convert` saves what it makes of a folder, the first time that a
command writes there. The patterns describe what those releases wrote, and so never change.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.base.errors import Problem, Status, UserError, as_problems
from monai_apps.output.files import unescape
from monai_apps.results.record import REPORT, Record, ScanPicture, stored_report
from monai_apps.results.stored_answers import answer_to_stored
from monai_apps.results.tables import NUMBER_COLUMNS
from monai_apps.stats.calibration import FittedOn
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.catalog import task_in_row
from monai_apps.tasks.promise import Promise, PromiseKind
from monai_apps.tasks.task import Task
from monai_apps.tiling.selection import TumorSource

INSTRUCTION = re.compile(
    r"(add|check|choose|close|convert|copy|correct|crop|draw|empty|export|fill|give|import|join|leave|name|open"
    r"|outline|run|save|scan|simplify|smooth|test|to score|unpack|use)\b"
)
"""A reason was its causes and its remedies, with semicolons between. Each remedy began with one of these."""
UNWRITTEN_DICOM = "the DICOM results could not be written"
PROMISES = {
    r"no guarantee: the threshold was set by hand": (PromiseKind.NONE, FittedOn.BY_HAND),
    r"no guarantee: .*not calibrated": (PromiseKind.NONE, FittedOn.NOBODY),
    r"a screen": (PromiseKind.SCREEN, FittedOn.CALIBRATION),
    r"at most (?P<percent>[\d.]+)%": (PromiseKind.HOLDS, FittedOn.CALIBRATION),
    r"approximate: at most (?P<percent>[\d.]+)%.*held out": (PromiseKind.APPROXIMATE, FittedOn.HELD_OUT),
    r"approximate: at most (?P<percent>[\d.]+)%": (PromiseKind.APPROXIMATE, FittedOn.VALIDATION),
}
"""How each kind of promise began in the column `guarantee`. The first that fits counts."""
OVERVIEW_IN_REPORT = re.compile(r'id="slide"[^>]* src="(data:image/jpeg;base64,[\w+/=]+)"')
WIDTH_IN_REPORT = re.compile(r'data-microns="([\d.]+)"')


def read_rows(table: Path) -> list[dict[str, Any]]:
    """Return the rows of a predictions.csv or an earlier.csv, with numbers for the cells that hold them."""
    try:
        cells = pd.read_csv(table, dtype=str, keep_default_na=False).map(unescape)
        rows = cells.to_dict("records")
        for row in rows:
            for column in row.keys() & number_columns(task_in_row(row)):
                row[column] = float(row[column]) if row[column] else None
            answer_from_row(row)
    except (ValueError, KeyError, TypeError) as error:
        cause = f"{table} would be overwritten, and it has been changed since melapath wrote it"
        raise UserError(cause, "move it away, or choose another output folder") from error
    return rows


def number_columns(task: Task) -> set[str]:
    return {"tiles", *NUMBER_COLUMNS, *task.estimate_columns, *task.rule_cells(task.plain_rule())}


def answer_from_row(row: Mapping[str, Any]) -> Answer:
    """Return the answer that a row showed. The columns that release 0.1.0 lacked may be missing."""
    task = task_in_row(row)
    has_estimate = row["status"] == Status.OK and not task.finds_tumor
    return Answer(
        task=task,
        slide_id=row["slide_id"],
        patient=row["patient"],
        status=Status(row["status"]),
        estimate=tuple(task.estimate_in(row).tolist()) if has_estimate else None,
        score=row["score"],
        call=row["call"],
        rule=task.rule_in(row),
        promise=promise_in(row["guarantee"]),
        doubts=as_problems([row.get("caution", "")]),
        problems=problems_in(row["reason"]),
        has_unwritten_files=UNWRITTEN_DICOM in row["reason"],
        tiles=int(row["tiles"]),
        tumor_mm2=row["tumor_mm2"],
        tumor_from=TumorSource(row["tumor_from"]),
        mpp=row.get("mpp"),
        file_mpp=row.get("file_mpp"),
        model_version=row.get("model_version", ""),
        note=row["note"],
        seen=row.get("seen", "unknown"),
    )


def problems_in(reason: str) -> tuple[Problem, ...]:
    """Return the problems that a reason listed. Joined again, they give the same reason."""
    problems: list[Problem] = []
    for clause in reason.split("; ") if reason else []:
        if problems and INSTRUCTION.match(clause):
            remedy = f"{problems[-1].remedy}; {clause}" if problems[-1].remedy else clause
            problems[-1] = replace(problems[-1], remedy=remedy)
        else:
            problems.append(Problem(clause))
    return tuple(problems)


def promise_in(guarantee: str) -> Promise | None:
    """Return the promise that a cell stated. It keeps its words, and words that are not known promise nothing."""
    if not guarantee:
        return None
    for pattern, (kind, fitted_on) in PROMISES.items():
        if match := re.match(pattern, guarantee):
            error_rate = float(match.groupdict().get("percent", 0)) / 100
            return Promise(kind=kind, fitted_on=fitted_on, error_rate=error_rate, statement=guarantee)
    return Promise(kind=PromiseKind.NONE, fitted_on=FittedOn.VALIDATION, error_rate=0, statement=guarantee)


def listed_answers(table: Path) -> list[Answer]:
    """Return the answers in a predictions.csv. Release 0.1.0 gave a model's version only in the slide's report."""
    answers = []
    for row in read_rows(table):
        answer = answer_from_row(row)
        if not answer.model_version:
            version_cell = rf"<th>{re.escape(answer.task.title)}</th>\s*<td>(\w+) "
            if version := re.search(version_cell, stored_report(table.parent / answer.slide_id / REPORT)):
                answer = replace(answer, model_version=version[1])
        answers.append(answer)
    return answers


def picture_in_report(slide_folder: Path) -> ScanPicture | None:
    report = stored_report(slide_folder / REPORT)
    overview = OVERVIEW_IN_REPORT.search(report)
    width = WIDTH_IN_REPORT.search(report)
    return ScanPicture(digest(overview[1]), float(width[1])) if overview and width else None


def convert_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a model's summary with `has_gaps` in each result. The releases gave the gaps only in words."""
    if "results" not in summary:
        return summary
    results = [{"has_gaps": result.get("gaps") != "0 no call, 0 failed"} | result for result in summary["results"]]
    return summary | {"results": results}


def holds_rows(stored_records: list[dict[str, Any]]) -> bool:
    """Return whether a slide's records are those of release 0.2.0."""
    return any("row" in record for record in stored_records)


def records_from_rows(stored_records: list[dict[str, Any]], slide_folder: Path) -> list[Record]:
    """Return the records of release 0.2.0, which held a row where they now hold an answer."""
    picture = picture_in_report(slide_folder)
    records = []
    for stored in stored_records:
        answer = answer_to_stored(answer_from_row(stored["row"]))
        facts = convert_summary(stored["facts"])
        record = Record.from_stored(stored | {"answer": answer, "facts": facts, "picture": None})
        records.append(replace(record, picture=picture))
    return records


def records_from_table(answers: list[Answer], slide_folder: Path) -> list[Record]:
    """Return records for a slide that has none, as in release 0.1.0. Only its report tells which scan it was."""
    picture = picture_in_report(slide_folder) if answers else None
    return [Record(answer=answer, picture=picture) for answer in answers]
