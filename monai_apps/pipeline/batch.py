"""Many slides through trained bundles. While one slide is scored, the next is surveyed and the previous written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from monai_apps.base.errors import NoCall, SlideError, Status
from monai_apps.base.parallel import map_ahead
from monai_apps.base.progress import say, track
from monai_apps.bundle.trained import bundle_parts
from monai_apps.cohort.entry import SlideEntry, inputs_of
from monai_apps.output.ownership import claim
from monai_apps.pipeline.model import SlideModel
from monai_apps.pipeline.recorder import Recorder
from monai_apps.pipeline.tumor_finder import TumorFinder, sharing_tumornet
from monai_apps.pipeline.work import Work
from monai_apps.reports.slide.summary import batch_summary
from monai_apps.results.folder import ResultsFolder, files_written, refuse_study
from monai_apps.results.tables import slide_table
from monai_apps.runtime import ranks
from monai_apps.tasks.answer import Answer


def predict(entries: Sequence[SlideEntry], models: Sequence[SlideModel], out: Path | None) -> pd.DataFrame:
    """Return this run's rows of predictions.csv. With `out`, also add its results to that folder."""
    batch = Batch(models)
    ranks.join()
    writing = batch.writing(entries, out) if out else nullcontext()
    with ranks.together(), writing:
        answers = batch.answers(entries)
    if out and ranks.is_writer():
        say(batch_summary(answers, batch.listed_answers, out))
    return slide_table(answers)


def exit_status(table: pd.DataFrame) -> int:
    """Return 1 if a slide failed, and otherwise 0."""
    return int((table.status == Status.FAILED).any())


class Batch:
    """Takes each slide through `load`, `predict` and `write`. The Deploy app's operators call the same three."""

    def __init__(self, models: Sequence[SlideModel]) -> None:
        self.models = {model.name: model for model in sharing_tumornet(models)}
        self.seen = {name: model.seen() for name, model in self.models.items()}
        self.recorder: Recorder | None = None
        """It is set by `writing`. Without one, nothing is written."""
        self.listed_answers: list[Answer] = []
        """All that the folder's tables held at the end of the last `writing`."""

    @property
    def engines(self) -> dict[str, str]:
        """For each model, the engine that it runs in, and those that failed the self-check."""
        engines = {}
        for name, model in self.models.items():
            if model.encoder:
                rejections = [f"not {rejected}" for rejected in model.encoder.rejected]
                engines[name] = "; ".join([str(model.encoder.engine), *rejections])
        return engines

    def recorder_for(self, out: Path) -> Recorder:
        return Recorder(ResultsFolder(out), self.models, self.seen)

    @contextmanager
    def writing(self, entries: Sequence[SlideEntry], out: Path) -> Iterator[None]:
        """Claim the results folder for these slides, and bring its tables up to date however the block ends."""
        refuse_study(out)
        is_writer = ranks.is_writer()
        inputs = [*inputs_of(entries), *bundle_parts(model.root for model in self.models.values())]
        writes = files_written(entries, self.models) if is_writer else []
        with claim(out, writes, inputs, lock=is_writer):
            recorder = self.recorder = self.recorder_for(out)
            if is_writer:
                recorder.folder.check_namesakes(entries)
            ranks.wait_for_all()
            try:
                if is_writer:
                    recorder.begin(entries)
                ranks.wait_for_all()
                yield
            finally:
                if is_writer:
                    self.listed_answers = recorder.close(entries)

    def answers(self, entries: Sequence[SlideEntry]) -> list[Answer]:
        """Return one answer for each slide and model. Under torchrun, each rank works on its share of the slides."""
        share = ranks.my_share(entries)
        loaded = map_ahead(self.load, share, threads=1)
        predicted = map(self.predict, loaded)
        written = map_ahead(self.write, predicted, threads=1)
        by_slide = ranks.gather_shares(list(track(written, len(share), "Predicting")))
        return [answer for answers in by_slide for answer in answers]

    def models_to_run(self, work: Work) -> list[SlideModel]:
        return [model for name, model in self.models.items() if name not in work.finished]

    def load(self, entry: SlideEntry) -> Work:
        """Find out what is left to do for a slide and, if anything is, open it and find its tissue."""
        work = self.recorder.plan(entry) if self.recorder else Work(entry=entry, patient=entry.patient)
        if work.is_up_to_date:
            return work
        on_pixels = [model for model in self.models_to_run(work) if not model.takes_features(work.entry)]
        try:
            survey = work.entry.survey().with_overview()
            if on_pixels:
                _ = survey.patches  # Read them on this thread, while another slide is being scored.
        except (SlideError, NoCall) as error:
            work.predictions = [model.blank_prediction(work.entry).declined(error) for model in on_pixels]
        else:
            work.survey = survey
        return work

    def find_tumor(self, work: Work) -> Work:
        """Run the TumorNets ahead of `predict`, for the Deploy app, where this is a stage of its own."""
        if work.survey is None:
            return work
        for model in self.models_to_run(work):
            with suppress(SlideError, NoCall):  # `predict` meets the same fault, and puts it into the right answer.
                if isinstance(model, TumorFinder):
                    model.score(work.survey)
                elif model.finder and not work.entry.annotation:
                    model.finder.score(work.survey)
        return work

    def predict(self, work: Work) -> Work:
        if work.is_up_to_date:
            return work
        for model in self.models_to_run(work):
            if work.survey or model.takes_features(work.entry):
                work.predictions.append(model.predict(work.entry, work.survey))
        return work

    def write(self, work: Work) -> list[Answer]:
        """Write a slide's results, if there is a folder, and return each model's answer."""
        if self.recorder:
            return self.recorder.write(work)
        return [
            replace(prediction.answer, patient=work.patient, seen=self.seen[prediction.model].verdict(work.entry))
            for prediction in work.predictions
        ]
