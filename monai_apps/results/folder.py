"""A results folder, which accumulates: each run adds or replaces its own slides, and the others keep their rows.

A slide's record says what its report shows. The tables are made from the records, and keep the rows of slides whose
folders are gone. A slide leaves the tables before its files change, so that a killed run leaves no contradiction.
"""

import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from monai_apps.base.errors import NoCall, SlideError, UserError, listed, some
from monai_apps.base.progress import say
from monai_apps.cohort.manifest import SlideEntry, name_key
from monai_apps.output.files import write_text
from monai_apps.output.ownership import discard, in_folders
from monai_apps.reports.slide.index import index_page
from monai_apps.reports.slide.page import REPORT, SlidePage, shows_slide, text_of, write_report
from monai_apps.reports.slide.tile_map import TileMap
from monai_apps.results.corrections import CORRECTIONS, EARLIER, Corrections, moved, outline_of, refresh_manifest
from monai_apps.results.prediction import Prediction, Row, uses_tumor
from monai_apps.results.tables import SlideFolder, read_rows, write_tables
from monai_apps.slides.slide import Slide
from monai_apps.tasks.task import BUILT_IN, task_of
from monai_apps.tiling.survey import Survey

RECORD = ".answers.json"
MODELS_FILE = ".models.json"
TABLES = ("predictions.csv", "patients.csv", "index.html")
SOURCE_FILES = ("slide", "features", "annotation", "ihc_annotation", "manifest")
Source = dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """One model's row for one slide. Of a release's row, or one with no folder, only the row is known."""

    row: Row
    facts: dict[str, Any] = field(default_factory=dict)
    """What the report says about the model."""
    inputs: str = ""
    slide: str = ""
    scan: str | None = None
    outline: str = ""
    source: Source = field(default_factory=dict)
    """The slide as it was given, so that the viewer can open it and score it again."""

    def holds_for(self, entry: SlideEntry, survey: Survey | None, report: Path) -> bool:
        """Whether it still stands, now that another model is given this slide."""
        if self.inputs:
            same_scale = survey is None or self.row["mpp"] in (None, survey.slide.mpp)
            redrawn = self.row["tumor_from"] == "outlines" and outline_of(entry) not in ("", self.outline)
            return entry.scan in (None, self.scan) and same_scale and not redrawn
        return survey is not None and shows_slide(report, survey)


def source_of(entry: SlideEntry, out: Path, drawn: bool, earlier: Iterable[Answer]) -> Source:
    files = {name: os.path.abspath(file) for name in SOURCE_FILES if (file := getattr(entry, name))}  # noqa: PTH100 (a link stays one)
    settings = {name: getattr(entry, name) for name in ("tumor_label", "mpp", "fallback_mpp", "scene")}
    if drawn and entry.annotation and entry.annotation.resolve().parent == (out / entry.slide_id).resolve():
        # The drawing itself was given. If it is withdrawn, the outline from before it comes back.
        before = next((one.source for one in earlier if "annotation" in one.source.get("files", ())), None)
        del files["annotation"]
        if before:
            files["annotation"] = str(moved(Path(before["files"]["annotation"]), before["out"], out))
            settings["tumor_label"] = before["settings"]["tumor_label"]
    return {"files": files, "settings": settings, "out": str(out.absolute()), "drawn": drawn, "time": time.time()}


def answer_of(entry: SlideEntry, row: Row, facts: dict[str, Any], inputs: str, source: Source | None = None) -> Answer:
    return Answer(row, facts, inputs, str(entry.slide.resolve()), entry.scan, outline_of(entry), source or {})


def files_written(entries: Iterable[SlideEntry], models: Iterable[str]) -> list[str]:
    own = [file.name for model in models for file in SlideFolder(Path(), "", model).everything]
    return [*TABLES, MODELS_FILE, *in_folders([entry.slide_id for entry in entries], [REPORT, RECORD, EARLIER, *own])]


def model_folders(out: Path) -> dict[str, list[str]]:
    """By `model_version`, where the bundle and its TumorNet lay. `evaluate` asks them whom they were fitted on."""
    return json.loads((out / MODELS_FILE).read_bytes()) if (out / MODELS_FILE).is_file() else {}


class ResultsFolder:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.listed: dict[str, list[Row]] = defaultdict(list)
        for row in read_rows(out / TABLES[0]) if (out / TABLES[0]).is_file() else []:
            self.listed[row["slide_id"]].append(row | {"model_version": row["model_version"] or self.version_in(row)})

    @property
    def slide_ids(self) -> list[str]:
        """Those in the tables, and any that a killed run had recorded."""
        return list(
            dict.fromkeys([*self.listed, *sorted(record.parent.name for record in self.out.glob(f"*/{RECORD}"))])
        )

    def report(self, slide_id: str) -> Path:
        return self.out / slide_id / REPORT

    def version_in(self, row: Row) -> str:
        """A release gave the model's version only in the report."""
        text = text_of(self.report(row["slide_id"]))
        found = re.search(rf"<th>{re.escape(task_of(row).title)}</th>\s*<td>(\w+) ", text)
        return found[1] if found else ""

    def answers(self, slide_id: str) -> dict[str, Answer]:
        if not (record := self.out / slide_id / RECORD).is_file():
            return {row["model"]: Answer(row) for row in self.listed.get(slide_id, [])}
        try:
            answers = [Answer(**answer) for answer in json.loads(record.read_bytes())]
        except (ValueError, TypeError) as error:
            raise UserError(f"{record} is damaged; delete that slide's folder, and score it again") from error
        return {answer.row["model"]: answer for answer in answers if answer.row["slide_id"] == slide_id}

    def record(self, slide_id: str, answers: Mapping[str, Answer]) -> None:
        write_text(self.out / slide_id / RECORD, json.dumps([asdict(answer) for answer in answers.values()]))

    def check_namesakes(self, entries: Sequence[SlideEntry]) -> None:
        """Two batches may each have a 1.svs. With no patients to tell them apart, it is taken for a correction."""
        problems, replaced = [], []
        for entry in entries:
            earlier = [answer for answer in self.answers(entry.slide_id).values() if answer.row["status"] != "failed"]
            if not earlier or entry.scan in (None, earlier[0].scan):
                continue
            patient = earlier[0].row["patient"]
            if patient and entry.patient and name_key(patient) != name_key(entry.patient) and self.shows_another(entry):
                problems.append(
                    f"{entry.where}: {self.out / entry.slide_id} holds another slide, of patient '{patient}'; "
                    "give this one another slide_id, or delete that folder"
                )
            elif earlier[0].scan:
                replaced.append(f"{entry.slide_id} ({earlier[0].slide})")
        if problems:
            raise UserError(listed(problems))
        if replaced:
            say(f"New scans replace the results of {some(replaced)}")

    def shows_another(self, entry: SlideEntry) -> bool:
        """A release left no digest of the scan, but its report has the picture."""
        with suppress(SlideError, NoCall):
            return self.report(entry.slide_id).is_file() and not shows_slide(
                self.report(entry.slide_id), entry.survey()
            )
        return False

    def withdraw(self, slide_ids: set[str]) -> None:
        """Take slides out of the tables. Their records stay true until their files change."""
        if slide_ids := slide_ids & self.listed.keys():
            for slide_id in slide_ids:
                self.record(slide_id, self.answers(slide_id))
            self.write_tables([slide_id for slide_id in self.listed if slide_id not in slide_ids])

    def clear(self, entry: SlideEntry, survey: Survey | None, models: Iterable[str]) -> dict[str, Answer]:
        """Remove the report and what is out of date. Returns the answers that stay, of other models than `models`."""
        earlier, report = self.answers(entry.slide_id), self.report(entry.slide_id)
        others = {model: answer for model, answer in earlier.items() if model not in models}
        kept = {model: answer for model, answer in others.items() if answer.holds_for(entry, survey, report)}
        if lapsed := [model for model, one in others.items() if model not in kept and one.scan == entry.scan]:
            say(f"{entry.slide_id}: the outline or the scale is new, so run {some(lapsed)} on it again too")
        self.keep_replaced(entry, [answer for model, answer in earlier.items() if model not in kept])
        if earlier:
            self.record(entry.slide_id, kept)
        gone = [
            SlideFolder(self.out, entry.slide_id, model)
            for model in {*BUILT_IN, *earlier}
            if model not in (*kept, *models)
        ]
        discard([report, report.with_name(".report.json"), *(file for one in gone for file in one.everything)])
        return kept

    def keep_replaced(self, entry: SlideEntry, leaving: Sequence[Answer]) -> None:
        """An answer that gives way to another outline of the same scan stays on record."""
        if any(entry.scan and answer.scan not in (None, entry.scan) for answer in leaving):
            discard([self.out / entry.slide_id / EARLIER])
            return
        calls = [one for one in leaving if uses_tumor(one.row)]
        # A release kept no digest of its outline.
        redrawn = [
            one for one in calls if one.outline != outline_of(entry) and (one.inputs or self.is_drawn(entry, one))
        ]
        Corrections(self.out / entry.slide_id).keep(answer.row for answer in redrawn)

    def is_drawn(self, entry: SlideEntry, answer: Answer) -> bool:
        in_viewer = entry.annotation is not None and entry.annotation.parent == self.out / entry.slide_id
        return in_viewer or answer.row["tumor_from"] != "outlines"

    def page(
        self,
        slide_id: str,
        patient: str,
        answers: Mapping[str, Answer],
        slide: Slide | None,
        new: Iterable[Prediction] = (),
    ) -> SlidePage:
        """Only the tiles of an earlier run are read from their files."""
        evidence = {prediction.model: TileMap.of(prediction) for prediction in new}
        origin = slide.bounds_origin if slide else (0, 0)
        stored = [model for model in answers if model not in evidence]
        evidence |= {model: TileMap.read(SlideFolder(self.out, slide_id, model), origin) for model in stored}
        times = [answer.source["time"] for answer in answers.values() if answer.source]
        return SlidePage(
            slide_id=slide_id,
            patient=patient,
            rows=[answer.row for answer in answers.values()],
            facts={model: answer.facts for model, answer in answers.items()},
            evidence=evidence,
            before=Corrections(self.out / slide_id).earlier(),
            date=date.fromtimestamp(max(times, default=time.time())).isoformat(),
            slide=slide,
        )

    def complete(
        self,
        entry: SlideEntry,
        survey: Survey | None,
        answers: Mapping[str, Answer],
        patient: str,
        new: Iterable[Prediction],
    ) -> None:
        answers = {model: replace(one, row=one.row | {"patient": patient}) for model, one in answers.items()}
        write_report(
            self.report(entry.slide_id),
            self.page(entry.slide_id, patient, answers, survey.slide if survey else None, new),
            survey,
        )
        self.record(entry.slide_id, answers)

    def write_tables(self, slide_ids: Iterable[str]) -> list[Row]:
        answers = [answer for slide_id in slide_ids for answer in self.answers(slide_id).values()]
        last = {(one.row["patient"], one.row["model"], one.scan or place): place for place, one in enumerate(answers)}
        if rows := [answer.row for answer in answers]:
            write_tables(self.out, rows, set(range(len(rows))) - set(last.values()))
            write_text(self.out / TABLES[2], index_page(rows, lambda slide_id: self.report(slide_id).is_file()))
        else:
            discard([self.out / name for name in TABLES])
        return rows

    def close(self, entries: Sequence[SlideEntry], folders: Mapping[str, list[str]]) -> list[Row]:
        """Write the tables of every slide here, and return their rows."""
        if rows := self.write_tables(
            dict.fromkeys([*self.listed, *(entry.slide_id for entry in entries), *self.slide_ids])
        ):
            write_text(self.out / MODELS_FILE, json.dumps(model_folders(self.out) | dict(folders)))
        if not any(
            entry.manifest and entry.manifest.resolve() == (self.out / CORRECTIONS).resolve() for entry in entries
        ):
            refresh_manifest(self.out)
        return rows
