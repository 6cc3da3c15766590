"""Many slides through trained bundles. While one slide is scored, the next is surveyed and the last is written."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from monai_apps.base.digests import digest
from monai_apps.base.errors import NoCall, SlideError
from monai_apps.base.parallel import map_ahead
from monai_apps.base.progress import say, track
from monai_apps.base.version import code_version
from monai_apps.bundle.trained import bundle_parts
from monai_apps.cohort.manifest import SlideEntry, inputs_of
from monai_apps.cohort.seen import SEEN_SPLITS
from monai_apps.output.ownership import claim
from monai_apps.pipeline.model import SlideModel, TumorFinder, sharing_tumornet
from monai_apps.reports.cohort.evaluation import refuse_study
from monai_apps.results.corrections import Corrections
from monai_apps.results.folder import Answer, ResultsFolder, Source, answer_of, files_written, source_of
from monai_apps.results.prediction import Prediction, Row
from monai_apps.results.tables import SlideFolder, as_table, summary
from monai_apps.runtime import ranks
from monai_apps.tiling.survey import Survey


@dataclass
class Work:
    """One slide on its way through the steps."""

    entry: SlideEntry
    inputs: dict[str, str]
    """For each model, a digest of everything that its result depends on."""
    earlier: dict[str, Answer]
    patient: str
    source: Source = field(default_factory=dict)
    given: SlideEntry | None = None
    """Without the tumour that a person drew."""
    rows: dict[str, Row] = field(default_factory=dict)
    survey: Survey | None = None
    predictions: list[Prediction] = field(default_factory=list)
    stays: bool = False
    """Whether the slide's files are to be left as they are."""


class Batch:
    """The steps of a prediction, which the Deploy app's operators also call. Files are written within `writing`."""

    def __init__(self, models: Sequence[SlideModel]) -> None:
        self.models = {model.name: model for model in sharing_tumornet(models)}
        self.folder: ResultsFolder | None = None
        self.all_rows: list[Row] = []
        self.facts = {name: model.facts for name, model in self.models.items()}
        self.roots = {name: [one.root for one in (model, model.finder) if one] for name, model in self.models.items()}
        self.seen = {name: model.seen() for name, model in self.models.items()}

    @property
    def engines(self) -> dict[str, str]:
        """How each model runs, and what it would have run in but for the check."""
        encoders = {name: model.encoder for name, model in self.models.items() if model.encoder}
        return {name: "; not ".join([str(one.path), *one.rejected]) for name, one in encoders.items()}

    @contextmanager
    def writing(self, entries: Sequence[SlideEntry], out: Path) -> Iterator[None]:
        """Claim the folder, and bring its tables up to date at the end, however that comes."""
        inputs = [*inputs_of(entries), *bundle_parts(model.root for model in self.models.values())]
        writer = ranks.is_writer()
        refuse_study(out)
        with claim(out, files_written(entries, self.facts) if writer else [], inputs, lock=writer):
            self.folder = folder = ResultsFolder(out)
            if writer:
                folder.check_namesakes(entries)
            ranks.wait_for_all()
            try:
                if writer:
                    listed = [entry for entry in entries if entry.slide_id in folder.listed]
                    folder.withdraw({entry.slide_id for entry in listed if not self.plan(entry).stays})
                ranks.wait_for_all()
                yield
            finally:
                if writer:
                    roots = {
                        self.models[name].version: [str(r.resolve()) for r in own] for name, own in self.roots.items()
                    }
                    self.all_rows = folder.close(entries, roots)

    def plan(self, entry: SlideEntry) -> Work:
        """What is finished already, and is not scored again. This reads no pixel."""
        if self.folder is None:
            return Work(entry, {}, {}, entry.patient)
        given, entry = entry, Corrections(self.folder.out / entry.slide_id).applied(entry)
        earlier = self.folder.answers(entry.slide_id)
        same_scan = (answer.row["patient"] for answer in earlier.values() if answer.scan and answer.scan == entry.scan)
        work, fingerprint = Work(entry, {}, earlier, entry.patient or next(same_scan, "")), entry.fingerprint()
        work.given = replace(given, patient=work.patient)
        work.source = source_of(given, self.folder.out, entry is not given, earlier.values())
        for name, model in self.models.items():
            facts = (model.trained.fusion and entry.facts, self.facts[name])
            work.inputs[name] = digest(fingerprint, model.identity, code_version(), facts)
            if row := SlideFolder(self.folder.out, entry.slide_id, name).finished_row(work.inputs[name]):
                work.rows[name] = row
        reported = (
            self.folder.report(entry.slide_id).is_file()
            and all(name in earlier and earlier[name].inputs == own for name, own in work.inputs.items())
            and all(answer.row["patient"] == work.patient for answer in earlier.values())
        )
        work.stays = is_archived(work) or (reported and len(work.rows) == len(self.models))
        return work

    def wanted(self, work: Work) -> list[SlideModel]:
        return [model for name, model in self.models.items() if name not in work.rows]

    def load(self, entry: SlideEntry) -> Work:
        if (work := self.plan(entry)).stays:
            return work
        entry = work.entry
        on_pixels = [model for model in self.wanted(work) if not model.takes_features(entry)]
        try:
            survey = entry.survey().with_overview()
            _, work.survey = on_pixels and survey.patches, survey
        except (SlideError, NoCall) as error:
            work.predictions = [model.blank(entry).without_answer(error) for model in on_pixels]
        return work

    def find_tumor(self, work: Work) -> Work:
        for model in self.wanted(work):
            finder = model if isinstance(model, TumorFinder) else None if work.entry.annotation else model.finder
            # `predict` meets the same fault again, and gives it to the row that it belongs to.
            with suppress(SlideError, NoCall):
                if work.survey and finder:
                    finder.score(work.survey)
        return work

    def predict(self, work: Work) -> Work:
        models = [model for model in self.wanted(work) if work.survey or model.takes_features(work.entry)]
        if not work.stays:
            work.predictions += [model.predict(work.entry, work.survey) for model in models]
        return work

    def write(self, work: Work) -> list[Row]:
        entry, folder = work.entry, self.folder
        if folder is None:
            return [self.labelled(prediction.row(), work) for prediction in work.predictions]
        Corrections(folder.out / entry.slide_id).follow(work.given or entry)
        if work.stays:
            finished = (self.labelled(row, work) for row in work.rows.values())
            return (
                [self.archived_row(work, model) for model in self.models.values()] if self.wanted(work) else [*finished]
            )
        kept = folder.clear(entry, work.survey, self.models)
        for prediction in work.predictions:
            files = SlideFolder(folder.out, entry.slide_id, name := prediction.model)
            work.rows[name] = files.write(prediction, work.survey, work.inputs[name], self.models[name].writers)
        rows = {name: self.labelled(work.rows[name], work) for name in self.models}
        answers = kept | {
            name: answer_of(entry, row, self.facts[name], work.inputs[name], work.source) for name, row in rows.items()
        }
        in_order = {name: answers[name] for name in (*work.earlier, *rows) if name in answers}
        folder.complete(entry, work.survey, in_order, work.patient, work.predictions)
        return list(rows.values())

    def labelled(self, row: Row, work: Work) -> Row:
        entry = work.entry if work.patient == work.entry.patient else replace(work.entry, patient=work.patient)
        return row | {"patient": work.patient, "seen": self.seen[row["model"]].verdict(entry)}

    def archived_row(self, work: Work, model: SlideModel) -> Row:
        """The earlier row, if it is the one asked for. Otherwise the slide fails, and what it had still stays."""
        entry, earlier = work.entry, work.earlier.get(model.name)
        same_slide = earlier and earlier.slide in ("", str(entry.slide.resolve()))
        same_patient = earlier and entry.patient in ("", earlier.row["patient"])
        if earlier and same_slide and same_patient and earlier.row["model_version"] == model.version:
            say(f"{entry.slide_id}, {model.name}: {entry.slide} is no longer there; its earlier result stays")
            return earlier.row
        error = SlideError(f"{entry.slide}: no such file; check the path. Its earlier results stay as they were")
        row = self.labelled(model.blank(entry).without_answer(error).row(), work)
        if self.folder and not earlier:
            work.earlier[model.name] = answer_of(entry, row, self.facts[model.name], work.inputs[model.name])
            self.folder.record(entry.slide_id, work.earlier)
        return row

    def rows(self, entries: Sequence[SlideEntry]) -> list[Row]:
        """Write each slide's files, and return one row for each slide and model."""
        mine = ranks.my_share(entries)
        loaded = map_ahead(self.load, mine, threads=1)
        written = track(map_ahead(self.write, map(self.predict, loaded), threads=1), len(mine), "Predicting")
        return [row for rows in ranks.rejoin(list(written)) for row in rows]

    def summary(self, entries: Sequence[SlideEntry], rows: Sequence[Row], out: Path) -> str:
        lines = [summary(rows, out)]
        if others := len({row["slide_id"] for row in self.all_rows}) - len(entries):
            lines.append(f"{others} other slides keep their rows there")
        if seen := {row["slide_id"] for row in rows if row["seen"] in SEEN_SPLITS}:
            lines.append(f"{len(seen)} slides are of patients that a model was fitted on, so they are no test of it")
        return "\n".join(lines)


def is_archived(work: Work) -> bool:
    """The slide's file is gone, so its results could not be made again."""
    answered = any(answer.row["status"] != SlideError.status for answer in work.earlier.values())
    return answered and not os.path.exists(work.entry.slide)  # noqa: PTH110 (Path.exists raises on an overlong path)


def predict(entries: Sequence[SlideEntry], models: Sequence[SlideModel], out: Path | None) -> pd.DataFrame:
    """Returns this run's rows. The folder's tables also hold those of earlier runs."""
    batch = Batch(models)
    ranks.join()
    with ranks.together(), batch.writing(entries, out) if out else nullcontext():
        rows = batch.rows(entries)
    if out and ranks.is_writer():
        say(batch.summary(entries, rows, out))
    return as_table(rows)


def exit_status(table: pd.DataFrame) -> int:
    return int((table.status == SlideError.status).any())
