"""Many slides through trained bundles. While one slide is scored, the next is surveyed and the last is written."""

import copy
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
from monai.data import Dataset

from monai_apps.cohort.inputs import gather_cases
from monai_apps.cohort.manifest import Case
from monai_apps.errors import NoCall, SlideError, UserError
from monai_apps.files import claim, digest
from monai_apps.inference import ranks
from monai_apps.inference.model import SlideModel
from monai_apps.inference.scoring import SlideScorer
from monai_apps.parallel import map_ahead
from monai_apps.progress import say, track
from monai_apps.reports.prediction import Prediction
from monai_apps.reports.results import SlideFolder, summary, write_tables
from monai_apps.slides.survey import Survey
from monai_apps.version import code_version

Row = dict[str, Any]


@dataclass
class Work:
    """One slide on its way through the three steps."""

    case: Case
    inputs: dict[str, str]
    rows: dict[str, Row] = field(default_factory=dict)
    survey: Survey | None = None
    problem: SlideError | None = None
    predictions: list[Prediction] = field(default_factory=list)


def predict_rows(cases: Sequence[Case], models: Sequence[SlideModel], out: Path) -> list[Row]:
    """Write each slide's files, and return one row for each slide and model. Finished slides are not scored again."""
    identities = {model.name: (model.identity, model.tumornet and model.tumornet.identity) for model in models}

    def prepare(case: Case) -> Work:
        slide = case.fingerprint()
        work = Work(case, {name: digest(slide, identity, code_version()) for name, identity in identities.items()})
        for name, inputs in work.inputs.items():
            if row := SlideFolder(out, case.slide_id, name).finished_row(inputs):
                work.rows[name] = row
        if len(work.rows) < len(models):
            try:
                work.survey = case.survey().with_overview()
            except SlideError as error:
                work.problem = error
        return work

    def score(work: Work) -> Work:
        wanted = [model for model in models if model.name not in work.rows]
        scorer = SlideScorer(work.survey, wanted) if work.survey else None
        for model in wanted:
            note = model.trained.note or (model.tumornet.trained.note if model.tumornet else "")
            blank = Prediction(
                slide_id=work.case.slide_id, model=model.name, threshold=model.trained.threshold, note=note
            )
            try:
                if scorer is None:
                    raise work.problem or AssertionError
                work.predictions.append(scorer.predict(model, blank))
            except (SlideError, NoCall) as error:
                work.predictions.append(replace(blank, status=error.status, reason=str(error)))
        return work

    def write(work: Work) -> list[Row]:
        for prediction in work.predictions:
            folder = SlideFolder(out, prediction.slide_id, prediction.model)
            folder.write(prediction, work.survey, work.inputs[prediction.model])
            work.rows[prediction.model] = prediction.row()
        return [work.rows[model.name] | {"patient": work.case.patient} for model in models]

    mine = ranks.my_share(cases)
    scored = map(score, map_ahead(prepare, mine, threads=1))
    written = track(map_ahead(write, scored, threads=1), len(mine), "Predicting")
    return [row for rows in ranks.rejoin(list(written)) for row in rows]


def predict(cases: Sequence[Case], models: Sequence[SlideModel], out: Path) -> pd.DataFrame:
    """A biomarker that holds no TumorNet of its own uses the one among `models`."""
    by_name = {model.name: copy.copy(model) for model in models}
    if len(by_name) < len(models):
        raise UserError("two models of one kind would write the same files; run them into separate folders")
    for model in by_name.values():
        if model.name != "tumornet" and model.tumornet is None:
            model.tumornet = by_name.get("tumornet")
    ranks.join()
    with claim(out) if ranks.is_writer() else nullcontext():
        ranks.wait_for_all()
        rows = predict_rows(cases, list(by_name.values()), out)
        if ranks.is_writer():
            write_tables(out, rows)
            say(summary(rows, out))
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
