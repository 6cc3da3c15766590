"""Many slides through trained bundles. While one slide is scored, the next is surveyed and the last is written."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
from monai.data import Dataset

from monai_apps.cohort.inputs import gather_cases
from monai_apps.cohort.manifest import Case, inputs_of
from monai_apps.cohort.seen import SEEN_SPLITS, Seen
from monai_apps.digests import digest
from monai_apps.errors import NoCall, SlideError, UserError
from monai_apps.inference import ranks
from monai_apps.inference.call import blank_prediction, predict_slide, without_answer
from monai_apps.inference.model import SlideModel, sharing_tumornet
from monai_apps.inference.scoring import SlideScorer
from monai_apps.inference.stored import bundle_parts, read_facts
from monai_apps.ownership import claim
from monai_apps.parallel import map_ahead
from monai_apps.progress import say, track
from monai_apps.reports.folder import Answer, ResultsFolder, answer_of, files_written
from monai_apps.reports.prediction import Prediction, Row
from monai_apps.reports.results import SlideFolder, summary
from monai_apps.version import code_version


@dataclass
class Work:
    """One slide on its way through the steps."""

    case: Case
    inputs: dict[str, str]
    """For each model, a digest of everything that its result depends on."""
    earlier: dict[str, Answer]
    patient: str
    rows: dict[str, Row] = field(default_factory=dict)
    scorer: SlideScorer | None = None
    predictions: list[Prediction] = field(default_factory=list)
    stays: bool = False
    """Whether the slide's files are to be left as they are."""


class Batch:
    """The steps of a prediction, which the Deploy app's operators also call. Finished slides are not scored again.

    Reports and tables are written within `writing`. Training's `eval/` goes without.
    """

    def __init__(self, models: Sequence[SlideModel], out: Path) -> None:
        self.models = sharing_tumornet(models)
        self.out = out
        self.folder: ResultsFolder | None = None
        self.all_rows: list[Row] = []
        self.facts = {model.name: read_facts(model.root) for model in self.models}
        self.roots = {
            model.name: [model.root, *([model.tumornet.root] if model.tumornet else [])] for model in self.models
        }
        self.seen = {name: Seen.by(roots) for name, roots in self.roots.items()}

    @contextmanager
    def writing(self, cases: Sequence[Case]) -> Iterator[None]:
        """Claim the folder, and bring its tables up to date at the end, however that comes."""
        inputs = [*inputs_of(cases), *bundle_parts(model.root for model in self.models)]
        writer = ranks.is_writer()
        with claim(self.out, files_written(cases, self.facts) if writer else [], inputs, lock=writer):
            self.folder = folder = ResultsFolder(self.out)
            if writer:
                folder.check_namesakes(cases)
            ranks.wait_for_all()
            try:
                if writer:
                    listed = [case for case in cases if case.slide_id in folder.listed]
                    folder.withdraw({case.slide_id for case in listed if not self.plan(case).stays})
                ranks.wait_for_all()
                yield
            finally:
                if writer:
                    roots = {
                        m.trained.version: [str(root.resolve()) for root in self.roots[m.name]] for m in self.models
                    }
                    self.all_rows = folder.close(cases, roots)

    def plan(self, case: Case) -> Work:
        """What is finished already. This reads no pixel."""
        earlier = self.folder.answers(case.slide_id) if self.folder else {}
        same_scan = (answer.row["patient"] for answer in earlier.values() if answer.scan and answer.scan == case.scan)
        work = Work(case, {}, earlier, case.patient or next(same_scan, ""))
        fingerprint = case.fingerprint()
        for model in self.models:
            identities = (model.identity, model.tumornet and model.tumornet.identity, code_version())
            facts = (model.trained.fusion and case.facts, self.folder and self.facts[model.name])
            work.inputs[model.name] = digest(fingerprint, identities, facts)
            if row := SlideFolder(self.out, case.slide_id, model.name).finished_row(work.inputs[model.name]):
                work.rows[model.name] = row
        reported = self.folder is None or (
            self.folder.report(case.slide_id).is_file()
            and all(name in earlier and earlier[name].inputs == own for name, own in work.inputs.items())
            and all(answer.row["patient"] == work.patient for answer in earlier.values())
        )
        work.stays = is_archived(work) or (reported and len(work.rows) == len(self.models))
        return work

    def load(self, case: Case) -> Work:
        if (work := self.plan(case)).stays:
            return work
        wanted = [model for model in self.models if model.name not in work.rows]
        try:
            work.scorer = SlideScorer(case.survey().with_overview(), wanted)
            _ = work.scorer.survey.patches
        except (SlideError, NoCall) as error:
            work.scorer = None
            work.predictions = [without_answer(blank_prediction(case, model), error) for model in wanted]
        return work

    def find_tumor(self, work: Work) -> Work:
        for model in work.scorer.models if work.scorer else []:
            tumornet = model if model.name == "tumornet" else None if work.case.annotation else model.tumornet
            # `predict` meets the same fault again, and gives it to the row that it belongs to.
            with suppress(SlideError, NoCall):
                if work.scorer and tumornet:
                    work.scorer.find_tumor(tumornet)
        return work

    def predict(self, work: Work) -> Work:
        if work.scorer:
            work.predictions = [predict_slide(work.case, model, work.scorer) for model in work.scorer.models]
        return work

    def write(self, work: Work) -> list[Row]:
        case, survey = work.case, work.scorer.survey if work.scorer else None
        if work.stays and len(work.rows) < len(self.models):
            return [self.archived_row(work, model) for model in self.models]
        folder = None if work.stays else self.folder
        kept = folder.clear(case, survey, self.facts) if folder else {}
        for prediction in work.predictions:
            files, inputs = SlideFolder(self.out, case.slide_id, prediction.model), work.inputs[prediction.model]
            work.rows[prediction.model] = files.write(prediction, survey, inputs, with_dicom=bool(folder))
        rows = {name: self.labelled(work.rows[name], work) for name in self.facts}
        if folder:
            own = {name: answer_of(case, row, self.facts[name], work.inputs[name]) for name, row in rows.items()}
            answers = kept | own
            in_order = {name: answers[name] for name in (*work.earlier, *own) if name in answers}
            folder.complete(case, survey, in_order, work.patient)
        return list(rows.values())

    def labelled(self, row: Row, work: Work) -> Row:
        case = work.case if work.patient == work.case.patient else replace(work.case, patient=work.patient)
        return row | {"patient": work.patient, "seen": self.seen[row["model"]].verdict(case)}

    def archived_row(self, work: Work, model: SlideModel) -> Row:
        """The earlier row, if it is the one asked for. Otherwise the slide fails, and what it had still stays."""
        case, earlier = work.case, work.earlier.get(model.name)
        same_slide = earlier and earlier.slide in ("", str(case.slide.resolve()))
        same_patient = earlier and case.patient in ("", earlier.row["patient"])
        if earlier and same_slide and same_patient and earlier.row["model_version"] == model.trained.version:
            say(f"{case.slide_id}, {model.name}: {case.slide} is no longer there; its earlier result stays")
            return earlier.row
        error = SlideError(f"{case.slide}: no such file; check the path. Its earlier results stay as they were")
        row = self.labelled(without_answer(blank_prediction(case, model), error).row(), work)
        if self.folder and not earlier:
            work.earlier[model.name] = answer_of(case, row, self.facts[model.name], work.inputs[model.name])
            self.folder.record(case.slide_id, work.earlier)
        return row

    def rows(self, cases: Sequence[Case]) -> list[Row]:
        """Write each slide's files, and return one row for each slide and model."""
        mine = ranks.my_share(cases)
        loaded = map_ahead(self.load, mine, threads=1)
        written = track(map_ahead(self.write, map(self.predict, loaded), threads=1), len(mine), "Predicting")
        return [row for rows in ranks.rejoin(list(written)) for row in rows]

    def summary(self, cases: Sequence[Case], rows: Sequence[Row]) -> str:
        lines = [summary(rows, self.out)]
        if others := len({row["slide_id"] for row in self.all_rows}) - len(cases):
            lines.append(f"{others} other slides keep their rows there")
        if seen := {row["slide_id"] for row in rows if row["seen"] in SEEN_SPLITS}:
            lines.append(f"{len(seen)} slides are of patients that a model was fitted on, so they are no test of it")
        return "\n".join(lines)


def is_archived(work: Work) -> bool:
    """The slide's file is gone, so its results could not be made again."""
    answered = any(answer.row["status"] != SlideError.status for answer in work.earlier.values())
    return answered and not os.path.exists(work.case.slide)  # noqa: PTH110 (Path.exists raises on an overlong path)


def predict(cases: Sequence[Case], models: Sequence[SlideModel], out: Path) -> pd.DataFrame:
    """Returns this run's rows. The folder's tables also hold those of earlier runs."""
    batch = Batch(models, out)
    ranks.join()
    with batch.writing(cases):
        rows = batch.rows(cases)
    if ranks.is_writer():
        say(batch.summary(cases, rows))
    return pd.DataFrame(rows)


def exit_status(table: pd.DataFrame) -> int:
    return int((table.status == SlideError.status).any())


class SlideDataset(Dataset):
    """The slides of a manifest or, with none, of the folder `dataset_dir`."""

    def __init__(
        self, manifest: str | None, dataset_dir: str | None, mpp: float | None, tumor_label: str | None, skip: str
    ) -> None:
        if not manifest and not dataset_dir:
            raise UserError("no slides are given; add --manifest, or --dataset_dir with a folder of slides")
        source = Path(dataset_dir or ".") / (manifest or "")
        super().__init__(gather_cases([source], mpp=mpp, tumor_label=tumor_label, skip=Path(skip)))


@dataclass
class SlideEvaluator:
    """A bundle's `evaluator`: what `melapath predict` does, for one model."""

    model: SlideModel
    dataset: SlideDataset
    output_dir: str

    def run(self) -> None:
        if status := exit_status(predict(self.dataset.data, [self.model], Path(self.output_dir))):
            sys.exit(status)
