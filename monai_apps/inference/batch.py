"""Many slides through trained bundles. While one slide is scored, the next is surveyed and the last is written."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from monai.data import Dataset

from monai_apps.cohort.inputs import gather_cases
from monai_apps.cohort.manifest import Case
from monai_apps.errors import NoCall, SlideError, UserError
from monai_apps.files import claim, digest
from monai_apps.inference import ranks
from monai_apps.inference.call import blank_prediction, predict_slide, without_answer
from monai_apps.inference.model import SlideModel, sharing_tumornet
from monai_apps.inference.scoring import SlideScorer
from monai_apps.inference.stored import read_facts
from monai_apps.parallel import map_ahead
from monai_apps.progress import say, track
from monai_apps.reports.page import report_is_current, write_index, write_report
from monai_apps.reports.prediction import Prediction, Row
from monai_apps.reports.results import SlideFolder, summary, write_tables
from monai_apps.version import code_version

GPU_SLIDES = 2


@dataclass
class Work:
    """One slide on its way through the steps."""

    case: Case
    inputs: dict[str, str]
    """For each model, a digest of everything that its result depends on."""
    rows: dict[str, Row] = field(default_factory=dict)
    scorer: SlideScorer | None = None
    predictions: list[Prediction] = field(default_factory=list)


class Batch:
    """The steps of a prediction, which the Deploy app's operators also call. Finished slides are not scored again.

    Training's `eval/` has no `reports`.
    """

    def __init__(self, models: Sequence[SlideModel], out: Path, reports: bool = True) -> None:
        self.models = sharing_tumornet(models)
        self.out = out
        self.facts = {model.name: read_facts(model.root) for model in models} if reports else None

    def load(self, case: Case) -> Work:
        slide, work = case.fingerprint(), Work(case, {})
        for model in self.models:
            identities = (model.identity, model.tumornet and model.tumornet.identity, code_version())
            work.inputs[model.name] = digest(slide, identities, model.trained.fusion and case.facts, bool(self.facts))
            if row := SlideFolder(self.out, case.slide_id, model.name).finished_row(work.inputs[model.name]):
                work.rows[model.name] = row
        wanted = [model for model in self.models if model.name not in work.rows]
        if wanted or not self.has_report(work):
            try:
                work.scorer = SlideScorer(case.survey().with_overview(), wanted)
                _ = work.scorer.survey.patches
            except SlideError as error:
                work.scorer = None
                work.predictions = [without_answer(blank_prediction(case, model), error) for model in wanted]
        return work

    def has_report(self, work: Work) -> bool:
        return self.facts is None or report_is_current(self.out, work.case, work.inputs)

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
        survey = work.scorer.survey if work.scorer else None
        for prediction in work.predictions:
            folder = SlideFolder(self.out, prediction.slide_id, prediction.model)
            work.rows[prediction.model] = folder.write(
                prediction, survey, work.inputs[prediction.model], bool(self.facts)
            )
        rows = [work.rows[model.name] | {"patient": work.case.patient} for model in self.models]
        if self.facts is not None and (work.predictions or not self.has_report(work)):
            write_report(self.out, work.case, work.inputs, rows, survey, self.facts)
        return rows

    def rows(self, cases: Sequence[Case]) -> list[Row]:
        """Write each slide's files, and return one row for each slide and model."""
        mine = ranks.my_share(cases)
        loaded = map_ahead(self.load, mine, threads=1)
        # A GPU would stand still while the first blocks of each slide are decoded.
        overlap = any(model.encoder.experimental for model in self.models)
        scored = map_ahead(self.predict, loaded, GPU_SLIDES) if overlap else map(self.predict, loaded)
        written = track(map_ahead(self.write, scored, threads=1), len(mine), "Predicting")
        return [row for rows in ranks.rejoin(list(written)) for row in rows]

    def finish(self, rows: Sequence[Row]) -> None:
        write_index(self.out, rows)
        write_tables(self.out, rows)
        say(summary(rows, self.out))


def predict(cases: Sequence[Case], models: Sequence[SlideModel], out: Path) -> pd.DataFrame:
    batch = Batch(models, out)
    ranks.join()
    with claim(out) if ranks.is_writer() else nullcontext():
        ranks.wait_for_all()
        rows = batch.rows(cases)
        if ranks.is_writer():
            batch.finish(rows)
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
