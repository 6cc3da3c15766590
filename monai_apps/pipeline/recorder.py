"""A batch's dealings with its results folder: which slides are finished already, and the writing of the others.

A model is *finished* with a slide if its files there were made from the same inputs. A slide is *up to date* if every
model is finished and the report shows their answers, or if it is *archived*: it has results, and its file is gone.
`results.folder` describes the folder itself.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from monai_apps.base.digests import digest
from monai_apps.base.errors import SlideError, Status
from monai_apps.base.progress import say
from monai_apps.base.version import code_version
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.seen import Seen
from monai_apps.pipeline.model import SlideModel
from monai_apps.pipeline.work import Work
from monai_apps.reports.slide.index import write_index
from monai_apps.reports.slide.page import SlidePage, write_report
from monai_apps.results.corrections import CORRECTIONS, Corrections, refresh_manifest
from monai_apps.results.folder import ResultsFolder
from monai_apps.results.record import Record, ScanPicture, Source
from monai_apps.results.slide_files import SlideFiles
from monai_apps.tasks.answer import Answer


class Recorder:
    """Keeps one results folder for one set of models. Only `plan` may be called without a claim on the folder."""

    def __init__(self, folder: ResultsFolder, models: Mapping[str, SlideModel], seen: Mapping[str, Seen]) -> None:
        self.folder = folder
        self.out = folder.out
        self.models = models
        self.seen = seen
        self.facts = {name: model.facts for name, model in models.items()}

    # The start and the end of a run.

    def begin(self, entries: Sequence[SlideEntry]) -> None:
        """Take the slides that will change out of the tables. Their records stay true until their files change."""
        self.folder.convert()
        listed = [entry for entry in entries if entry.slide_id in self.folder.listed]
        changing = {entry.slide_id for entry in listed if not self.plan(entry).is_up_to_date}
        if not changing:
            return
        for slide_id in changing:  # A slide whose folder was archived stands only in the tables.
            self.folder.save_records(slide_id, self.folder.records(slide_id))
        self.write_tables(slide_id for slide_id in self.folder.listed if slide_id not in changing)

    def close(self, entries: Sequence[SlideEntry]) -> list[Answer]:
        """Write the tables of every slide in the folder, and return their answers."""
        slide_ids = [*self.folder.listed, *(entry.slide_id for entry in entries), *self.folder.recorded_slide_ids]
        answers = self.write_tables(dict.fromkeys(slide_ids))
        if answers:
            self.folder.add_model_folders({model.version: bundle_folders(model) for model in self.models.values()})
        manifests = {entry.manifest.resolve() for entry in entries if entry.manifest}
        if (self.out / CORRECTIONS).resolve() not in manifests:  # An input is never written.
            refresh_manifest(self.out)
        return answers

    def write_tables(self, slide_ids: Iterable[str]) -> list[Answer]:
        answers = self.folder.write_tables(slide_ids)
        write_index(self.folder, answers)
        return answers

    # One slide.

    def plan(self, given: SlideEntry) -> Work:
        """Return a slide's work, with the answers that are finished already. This reads no pixel."""
        # A tumour that was drawn in the viewer takes the place of the outline that the slide was given with.
        entry = Corrections(self.out / given.slide_id).apply(given)
        is_corrected = entry is not given
        earlier = self.folder.records(entry.slide_id)
        patient = entry.patient or earlier_patient(entry, earlier.values())
        work = Work(
            entry=entry,
            patient=patient,
            entry_before_correction=replace(given, patient=patient),
            source=Source.from_entry(given, self.out, drawn=is_corrected, earlier=earlier.values()),
            earlier=earlier,
        )
        fingerprint = entry.fingerprint()
        for name, model in self.models.items():
            clinical_values = entry.clinical_values if model.trained.fusion else None
            inputs = digest(fingerprint, model.identity, code_version(), clinical_values, self.facts[name])
            work.inputs_digests[name] = inputs
            if answer := SlideFiles(self.out, entry.slide_id, name).finished_answer(inputs):
                work.finished[name] = answer
        work.is_up_to_date = is_archived(work) or (self.all_are_finished(work) and self.report_shows_answers(work))
        return work

    def all_are_finished(self, work: Work) -> bool:
        return len(work.finished) == len(self.models)

    def report_shows_answers(self, work: Work) -> bool:
        recorded_digests = {name: record.inputs_digest for name, record in work.earlier.items()}
        return (
            self.folder.report(work.entry.slide_id).is_file()
            and work.inputs_digests.items() <= recorded_digests.items()
            and all(record.answer.patient == work.patient for record in work.earlier.values())
        )

    def write(self, work: Work) -> list[Answer]:
        """Write a slide's files, then its report, and last its records. Return each model's answer."""
        entry = work.entry
        Corrections(self.out / entry.slide_id).update(work.entry_before_correction or entry)
        if work.is_up_to_date and self.all_are_finished(work):
            return [self.for_patient(answer, work) for answer in work.finished.values()]
        if work.is_up_to_date:
            return [self.answer_for_archived(work, model) for model in self.models.values()]

        records = self.folder.clear(entry, work.survey, self.models)
        written = dict(work.finished)
        for prediction in work.predictions:
            name = prediction.model
            files = SlideFiles(self.out, entry.slide_id, name)
            written[name] = files.write(prediction, work.survey, work.inputs_digests[name], self.models[name].writers)
        answers = [self.for_patient(written[name], work) for name in self.models]
        for answer in answers:
            name = answer.model
            records[name] = Record.from_answer(answer, entry, self.facts[name], work.inputs_digests[name], work.source)
        self.complete(work, records)
        return answers

    def complete(self, work: Work, records: Mapping[str, Record]) -> None:
        """Write the report and the records of all models, which keep the order that they had."""
        slide_id = work.entry.slide_id
        picture = ScanPicture.from_survey(work.survey) if work.survey else None
        ordered = {}
        for name in (*work.earlier, *self.models):
            if name in records:
                answer = replace(records[name].answer, patient=work.patient)
                ordered[name] = replace(records[name], answer=answer, picture=picture)
        slide = work.survey.slide if work.survey else None
        page = SlidePage.read(self.folder, slide_id, work.patient, ordered, slide, work.predictions)
        write_report(self.folder.report(slide_id), page, work.survey)
        self.folder.save_records(slide_id, ordered)

    def for_patient(self, answer: Answer, work: Work) -> Answer:
        """Return the answer with its patient, and with whether the model was fitted on them."""
        seen = self.seen[answer.model].verdict(replace(work.entry, patient=work.patient))
        return replace(answer, patient=work.patient, seen=seen)

    def answer_for_archived(self, work: Work, model: SlideModel) -> Answer:
        """Return the earlier answer if it is the one asked for, and else a failure. The earlier results stay."""
        entry = work.entry
        earlier = work.earlier.get(model.name)
        if earlier and is_same_request(earlier, entry, model):
            say(f"{entry.slide_id}, {model.name}: {entry.slide} is no longer there; its earlier result stays")
            return earlier.answer
        error = SlideError("no such file", "check the path. Its earlier results stay as they were", entry.slide)
        answer = self.for_patient(model.blank_prediction(entry).answer.declined(error), work)
        if earlier is None:
            work.earlier[model.name] = Record.from_answer(
                answer, entry, self.facts[model.name], work.inputs_digests[model.name]
            )
            self.folder.save_records(entry.slide_id, work.earlier)
        return answer


def bundle_folders(model: SlideModel) -> list[str]:
    """Return where a model's bundle lies, and its TumorNet's."""
    models = [model, model.finder] if model.finder else [model]
    return [str(member.root.resolve()) for member in models]


def earlier_patient(entry: SlideEntry, earlier: Iterable[Record]) -> str:
    """Return the patient that an earlier run named for the same scan, if any did."""
    return next((record.answer.patient for record in earlier if record.scan and record.scan == entry.scan), "")


def is_archived(work: Work) -> bool:
    """Return whether the slide has results that could not be made again, since its file is gone."""
    has_results = any(record.answer.status != Status.FAILED for record in work.earlier.values())
    return has_results and not os.path.exists(work.entry.slide)  # noqa: PTH110 (Path.exists raises on a long path)


def is_same_request(earlier: Record, entry: SlideEntry, model: SlideModel) -> bool:
    same_slide = earlier.slide_path in ("", str(entry.slide.resolve()))
    same_patient = entry.patient in ("", earlier.answer.patient)
    return same_slide and same_patient and earlier.answer.model_version == model.version
