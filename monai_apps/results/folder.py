"""A results folder. It accumulates: each run adds or replaces its own slides, and the others keep their answers.

    record          in a slide's folder: one model's answer, with the scan and the inputs that it was given for
    receipt         beside it: what that model's files were made from, so that a later run can keep them
    listed answer   one that the tables show. They are made from the records, and outlast a slide's folder
    earlier answer  one that a new outline has replaced

A slide leaves the tables before its files change, so that a killed run leaves no contradiction.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from monai_apps.base.digests import file_digest
from monai_apps.base.errors import NoCall, Problem, SlideError, Status, UserError, listed, some
from monai_apps.base.progress import say
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.identity import name_key
from monai_apps.output.files import write_text
from monai_apps.output.ownership import discard, in_folders
from monai_apps.results import conversion
from monai_apps.results.earlier import EARLIER_ANSWERS, EARLIER_TABLE, EarlierAnswers
from monai_apps.results.record import RECORDS, REPORT, Record
from monai_apps.results.slide_files import SlideFiles
from monai_apps.results.stored_answers import read_answers, write_answers
from monai_apps.results.tables import LISTED_ANSWERS, PREDICTIONS, TABLE_FILES, write_tables
from monai_apps.tasks.answer import Answer
from monai_apps.tasks.catalog import BUILT_IN
from monai_apps.tiling.selection import TumorSource
from monai_apps.tiling.survey import Survey

INDEX = "index.html"
MODEL_FOLDERS = ".models.json"
STUDY_RECORD = ".study.json"
"""This file marks the folder of a cross-validation."""


def refuse_study(out: Path) -> None:
    """Refuse to write into a study, whose tables have the names of a prediction's and must stay out of fold."""
    if (out / STUDY_RECORD).is_file():
        raise UserError("holds a cross-validation, whose tables would be replaced", "choose another folder", out)


def files_written(entries: Iterable[SlideEntry], models: Iterable[str]) -> list[str]:
    """Return, as patterns for `claim`, all that a prediction of these slides by these models may write."""
    slide_files = [REPORT, RECORDS, EARLIER_TABLE, EARLIER_ANSWERS]
    for model in models:
        slide_files += [file.name for file in SlideFiles(Path(), "", model).files_and_receipt]
    slide_ids = [entry.slide_id for entry in entries]
    return [*TABLE_FILES, INDEX, MODEL_FOLDERS, *in_folders(slide_ids, slide_files)]


def model_folders(out: Path) -> dict[str, list[str]]:
    """Return, for each `model_version` in a results folder, where its bundle and its TumorNet lay."""
    path = out / MODEL_FOLDERS
    return json.loads(path.read_bytes()) if path.is_file() else {}


class ResultsFolder:
    """Reads and writes the records and the tables. Opening a folder changes nothing in it."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.needs_conversion = not (out / LISTED_ANSWERS).is_file()
        self.listed: dict[str, list[Answer]] = defaultdict(list)
        """The answers that the tables showed when the folder was opened, by their slides' ids."""
        if (out / PREDICTIONS).is_file():
            for answer in self.read_listed_answers():
                self.listed[answer.slide_id].append(answer)

    def read_listed_answers(self) -> list[Answer]:
        table = self.out / PREDICTIONS
        if self.needs_conversion:
            return conversion.listed_answers(table)
        try:
            answers, table_digest = read_answers(self.out / LISTED_ANSWERS)
        except (ValueError, TypeError, KeyError) as error:
            remedy = "delete that file, and it is made again from the tables"
            raise UserError(f"{self.out / LISTED_ANSWERS} is damaged", remedy) from error
        if file_digest(table) != table_digest:
            # An earlier table has been put back, which may hold the only rows of an archived slide.
            known = {answer.slide_id for answer in answers}
            with suppress(UserError):  # Someone has edited it instead, and no command will replace it.
                answers += [answer for answer in conversion.listed_answers(table) if answer.slide_id not in known]
        return answers

    @property
    def listed_answers(self) -> list[Answer]:
        return [answer for answers in self.listed.values() for answer in answers]

    @property
    def recorded_slide_ids(self) -> list[str]:
        """The slides that have records, including any that a killed run did not get into the tables."""
        return sorted(record.parent.name for record in self.out.glob(f"*/{RECORDS}"))

    def report(self, slide_id: str) -> Path:
        return self.out / slide_id / REPORT

    def earlier_answers(self, slide_id: str) -> EarlierAnswers:
        return EarlierAnswers(self.out / slide_id)

    def records(self, slide_id: str) -> dict[str, Record]:
        """Return a slide's records, by the names of their models."""
        path = self.out / slide_id / RECORDS
        if not path.is_file():
            records = conversion.records_from_table(self.listed.get(slide_id, []), path.parent)
        else:
            try:
                stored = json.loads(path.read_bytes())
                if conversion.holds_rows(stored):
                    records = conversion.records_from_rows(stored, path.parent)
                else:
                    records = [Record.from_stored(record) for record in stored]
            except (ValueError, TypeError, KeyError) as error:
                raise UserError(f"{path} is damaged", "delete that slide's folder, and score it again") from error
        # A folder that was copied under another name holds another slide's records.
        return {record.answer.model: record for record in records if record.answer.slide_id == slide_id}

    def save_records(self, slide_id: str, records: Mapping[str, Record]) -> None:
        write_text(self.out / slide_id / RECORDS, json.dumps([record.to_stored() for record in records.values()]))

    def convert(self) -> None:
        """Save a release's results as typed records, so that their rows and pages need not be read again."""
        if not self.needs_conversion:
            return
        for slide_id in dict.fromkeys([*self.listed, *self.recorded_slide_ids]):
            # A slide that cannot be converted must not stop the others. It is still read in its old form.
            with suppress(UserError, OSError):
                if (self.out / slide_id).is_dir() and (records := self.records(slide_id)):
                    self.save_records(slide_id, records)
        if self.listed:
            write_answers(self.out / LISTED_ANSWERS, self.listed_answers, table=self.out / PREDICTIONS)
        self.needs_conversion = False

    # Before a slide's files are replaced.

    def check_namesakes(self, entries: Sequence[SlideEntry]) -> None:
        """Refuse a slide whose id is that of another patient's. If either has no patient, the new scan replaces it."""
        problems = []
        replaced = []
        for entry in entries:
            records = self.records(entry.slide_id).values()
            record = next((record for record in records if record.answer.status != Status.FAILED), None)
            if record is None or entry.scan in (None, record.scan):
                continue
            patient = record.answer.patient
            is_other_patient = patient and entry.patient and name_key(patient) != name_key(entry.patient)
            if is_other_patient and self.shows_another_scan(record, entry):
                cause = f"{self.out / entry.slide_id} holds another slide, of patient '{patient}'"
                problems.append(Problem(cause, "give this one another slide_id, or delete that folder", entry.where))
            elif record.scan:
                replaced.append(f"{entry.slide_id} ({record.slide_path})")
        if problems:
            raise UserError(listed(problems))
        if replaced:
            say(f"New scans replace the results of {some(replaced)}")

    def shows_another_scan(self, record: Record, entry: SlideEntry) -> bool:
        with suppress(SlideError, NoCall):
            return self.report(entry.slide_id).is_file() and not record.shows(entry.survey())
        return False

    def clear(self, entry: SlideEntry, survey: Survey | None, models: Collection[str]) -> dict[str, Record]:
        """Make room for new answers of `models`, and return the other models' records that still hold."""
        records = self.records(entry.slide_id)
        kept = {}
        lapsed = []
        for model, record in records.items():
            if model in models:
                continue
            if record.still_holds(entry, survey):
                kept[model] = record
            elif record.scan == entry.scan:
                lapsed.append(model)
        if lapsed:
            say(f"{entry.slide_id}: the outline or the scale is new, so run {some(lapsed)} on it again too")

        self.keep_replaced(entry, [record for model, record in records.items() if model not in kept])
        if records:
            self.save_records(entry.slide_id, kept)
        report = self.report(entry.slide_id)
        outdated = [report, report.with_name(".report.json")]  # The second is release 0.1.0's receipt.
        for model in {*BUILT_IN, *records} - {*kept, *models}:
            outdated += SlideFiles(self.out, entry.slide_id, model).files_and_receipt
        discard(outdated)
        return kept

    def keep_replaced(self, entry: SlideEntry, leaving: Sequence[Record]) -> None:
        """Keep the answers that give way to another outline of the same scan. Those of another scan all go."""
        earlier = self.earlier_answers(entry.slide_id)
        if entry.scan and any(record.scan not in (None, entry.scan) for record in leaving):
            earlier.discard()
        else:
            earlier.add([record.answer for record in leaving if self.has_new_outline(entry, record)])

    def has_new_outline(self, entry: SlideEntry, record: Record) -> bool:
        if not record.answer.depends_on_outline or record.outline_digest == entry.outline_digest:
            return False
        if record.inputs_digest:
            return True
        # Release 0.1.0 kept no digest of its outline. A drawing is surely new, and so is a slide's first outline.
        is_drawing = entry.annotation is not None and entry.annotation.parent == self.out / entry.slide_id
        return is_drawing or record.answer.tumor_from != TumorSource.OUTLINES

    # The tables.

    def write_tables(self, slide_ids: Iterable[str]) -> list[Answer]:
        """Write the tables of these slides from their records, and return their answers."""
        records = [record for slide_id in slide_ids for record in self.records(slide_id).values()]
        if not records:
            discard([self.out / name for name in TABLE_FILES])
            return []
        # If a patient's scan stands under two ids, the later one counts in the patient's mean.
        last_places = {}
        for place, record in enumerate(records):
            scan = record.scan or f"unknown scan {place}"
            last_places[record.answer.patient, record.answer.model, scan] = place
        answers = [record.answer for record in records]
        write_tables(self.out, answers, [answers[place] for place in sorted(last_places.values())])
        return answers

    def add_model_folders(self, folders: Mapping[str, list[str]]) -> None:
        """Note where the models lie, for the viewer to score again and for `evaluate` to ask whom they have seen."""
        write_text(self.out / MODEL_FOLDERS, json.dumps(model_folders(self.out) | dict(folders)))
