"""The MONAI Deploy application: one message for each slide, through the steps of `melapath predict`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Fragment, Operator, OperatorSpec

from monai_apps.base.errors import UserError
from monai_apps.base.progress import say
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import METADATA
from monai_apps.cohort.inputs import TABLE_SUFFIXES, gather_entries
from monai_apps.cohort.manifest import SlideEntry
from monai_apps.output.status import write_status
from monai_apps.pipeline.batch import Batch, Work
from monai_apps.pipeline.watch import Watcher, failures_in
from monai_apps.results.prediction import Row
from monai_apps.tasks.task import BUILT_IN


class SlideLoaderOperator(Operator):
    """Opens the next vendor file or DICOM series, and finds its tissue."""

    def __init__(self, fragment: Fragment, batch: Batch, entries: Sequence[SlideEntry]) -> None:
        self.batch, self.entries = batch, iter(entries)
        super().__init__(fragment, CountCondition(fragment, len(entries)), name="load_slide")

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("slide")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        op_output.emit(self.batch.load(next(self.entries)), "slide")


class StepOperator(Operator):
    def __init__(self, fragment: Fragment, batch: Batch, name: str) -> None:
        self.batch = batch
        super().__init__(fragment, name=name)

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("slide")
        spec.output("slide")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        op_output.emit(self.step(op_input.receive("slide")), "slide")

    def step(self, work: Work) -> Work:
        raise NotImplementedError


class TumorFinderOperator(StepOperator):
    def step(self, work: Work) -> Work:
        return self.batch.find_tumor(work)


class PredictorOperator(StepOperator):
    def step(self, work: Work) -> Work:
        return self.batch.predict(work)


class ResultWriterOperator(Operator):
    def __init__(self, fragment: Fragment, batch: Batch, rows: list[Row]) -> None:
        self.batch, self.rows = batch, rows
        super().__init__(fragment, name="write_results")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("slide")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        work = op_input.receive("slide")
        self.rows.extend(self.batch.write(work))
        say(f"{work.entry.slide_id}: written")


class MelapathApp(Application):
    def __init__(self, batch: Batch, entries: Sequence[SlideEntry]) -> None:
        self.batch, self.entries = batch, entries
        self.rows: list[Row] = []
        super().__init__()

    def compose(self) -> None:
        load, write = (
            SlideLoaderOperator(self, self.batch, self.entries),
            ResultWriterOperator(self, self.batch, self.rows),
        )
        find, predict = (
            TumorFinderOperator(self, self.batch, "find_tumor"),
            PredictorOperator(self, self.batch, "predict"),
        )
        for source, target in ((load, find), (find, predict), (predict, write)):
            self.add_flow(source, target)


def bundles_in(models: Path) -> list[Path]:
    names = dict.fromkeys([*BUILT_IN, *sorted(folder.name for folder in models.glob("[!.]*"))])
    folders = (
        [models]
        if (models / METADATA).is_file()
        else [models / name for name in names if (models / name / "models").is_dir()]
    )
    if not folders:
        raise UserError(f"{models}: no trained bundle here; give the models folder that melapath package wrote")
    return folders


def inputs_in(source: Path) -> list[Path]:
    """A container is given a folder, so that is where a manifest must be looked for."""
    return [file for file in sorted(source.glob("manifest.*")) if file.suffix.lower() in TABLE_SUFFIXES] or [source]


def watch(source: Path, out: Path, models: Path, mpp: float | None, settle: float | None) -> int:
    """The same steps, without the SDK's graph, which takes the signals that must stop a service."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder; check the path")
    batch = Batch([load_model(folder) for folder in bundles_in(models)])
    return Watcher(batch, lambda: inputs_in(source), out, settle, mpp=mpp).run()


def serve(source: Path, out: Path, models: Path, mpp: float | None, sdk_options: list[str]) -> int:
    Application.init_app_context(["melapath", "--log-level", "WARN", *sdk_options])
    entries = gather_entries(inputs_in(source), mpp=mpp, skip=out)
    batch = Batch([load_model(folder) for folder in bundles_in(models)])
    with batch.writing(entries, out):
        app = MelapathApp(batch, entries)
        app.run()
        if len(app.rows) != len(entries) * len(batch.models):
            raise RuntimeError("the pipeline stopped before the last slide")
    say(batch.summary(entries, app.rows, out))
    failed = failures_in(app.rows)
    message = f"{len({row['slide_id'] for row in failed})} of {len(entries)} slides failed"
    counts = Counter(row["status"] for row in app.rows)
    write_status(
        out,
        "failed" if failed else "ok",
        int(bool(failed)),
        message,
        rows=counts,
        failures=failed,
        engines=batch.engines,
    )
    return int(bool(failed))
