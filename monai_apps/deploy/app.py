"""The MONAI Deploy application. Each slide is one message, which passes through the steps of `melapath predict`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from monai.deploy.conditions import CountCondition
from monai.deploy.core import Application, Fragment, Operator, OperatorSpec

from monai_apps.base.errors import UserError
from monai_apps.base.progress import Activity, doing, say
from monai_apps.bundle.loading import load_model
from monai_apps.bundle.trained import METADATA
from monai_apps.cohort.entry import SlideEntry
from monai_apps.cohort.inputs import TABLE_SUFFIXES, gather_entries
from monai_apps.output.status import write_status
from monai_apps.pipeline.batch import Batch, answers_in
from monai_apps.pipeline.service_status import count_statuses, failures_in
from monai_apps.pipeline.watch import Watcher
from monai_apps.reports.slide.summary import batch_summary
from monai_apps.runner.job import Work
from monai_apps.runner.loop import SlideRecords, count_slide
from monai_apps.runner.runner import Runner
from monai_apps.tasks.catalog import BUILT_IN


class SlideLoaderOperator(Operator):
    """Opens the next vendor file or DICOM series, and finds its tissue."""

    def __init__(self, fragment: Fragment, runner: Runner, entries: Sequence[SlideEntry]) -> None:
        self.runner = runner
        self.entries = iter(entries)
        self.passed_over: list[SlideEntry] = []
        """The slides that another run was working on."""
        super().__init__(fragment, CountCondition(fragment, len(entries)), name="load_slide")

    def setup(self, spec: OperatorSpec) -> None:
        spec.output("slide")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        entry = next(self.entries)
        if work := self.runner.begin(entry):
            op_output.emit(work, "slide")
        else:
            self.passed_over.append(entry)


class StepOperator(Operator):
    """Applies one of the batch's steps to each slide."""

    def __init__(self, fragment: Fragment, step: Callable[[Work], Work], name: str) -> None:
        self.step = step
        super().__init__(fragment, name=name)

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("slide")
        spec.output("slide")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        op_output.emit(self.step(op_input.receive("slide")), "slide")


class ResultWriterOperator(Operator):
    """Writes each slide's results, and adds its records to `done`."""

    def __init__(self, fragment: Fragment, runner: Runner, done: list[SlideRecords], progress: Activity) -> None:
        self.runner = runner
        self.done = done
        self.progress = progress
        super().__init__(fragment, name="write_results")

    def setup(self, spec: OperatorSpec) -> None:
        spec.input("slide")

    def compute(self, op_input: Any, op_output: Any, context: Any) -> None:
        work = op_input.receive("slide")
        self.done.append(self.runner.finish(work))
        count_slide(self.progress, work)
        say(f"{work.entry.slide_id}: written")


class MelapathApp(Application):
    """Load, find the tumour, predict, write."""

    def __init__(self, batch: Batch, runner: Runner, entries: Sequence[SlideEntry], progress: Activity) -> None:
        self.batch = batch
        self.runner = runner
        self.entries = entries
        self.progress = progress
        self.done: list[SlideRecords] = []
        super().__init__()

    def compose(self) -> None:
        load = self.loader = SlideLoaderOperator(self, self.runner, self.entries)
        find_tumor = StepOperator(self, self.batch.find_tumor, name="find_tumor")
        predict = StepOperator(self, self.runner.compute, name="predict")
        write = ResultWriterOperator(self, self.runner, self.done, self.progress)
        self.add_flow(load, find_tumor)
        self.add_flow(find_tumor, predict)
        self.add_flow(predict, write)


def load_batch(models: Path) -> Batch:
    return Batch([load_model(bundle) for bundle in bundles_in(models)])


def bundles_in(models: Path) -> list[Path]:
    """Return the one bundle that `models` is, or all that it holds, with the built-in ones first."""
    if (models / METADATA).is_file():
        return [models]
    names = dict.fromkeys([*BUILT_IN, *sorted(folder.name for folder in models.glob("[!.]*"))])
    bundles = [models / name for name in names if (models / name / "models").is_dir()]
    if not bundles:
        raise UserError("no trained bundle here", "give the models folder that melapath package wrote", models)
    return bundles


def inputs_in(source: Path) -> list[Path]:
    """Return the manifests in a folder or, with none, the folder itself. A container can be given only a folder."""
    manifests = [file for file in sorted(source.glob("manifest.*")) if file.suffix.lower() in TABLE_SUFFIXES]
    return manifests or [source]


def watch(source: Path, out: Path, models: Path, mpp: float | None, settle: float | None) -> int:
    """Run as a service. This does without the SDK's graph, which would take the signals that must stop it."""
    if not source.exists():
        raise UserError("no such file or folder", "check the path", source)
    return Watcher(load_batch(models), lambda: inputs_in(source), out, settle, mpp=mpp).run()


def serve(source: Path, out: Path, models: Path, mpp: float | None, sdk_options: list[str]) -> int:
    """Score the slides that are in `source` now, write status.json, and return the exit status."""
    Application.init_app_context(["melapath", "--log-level", "WARN", *sdk_options])
    entries = gather_entries(inputs_in(source), mpp=mpp, skip=out)
    batch = load_batch(models)
    runner = batch.runner_for(out)
    with runner.opened(entries):
        with doing(batch.activity, len(entries)) as progress:
            app = MelapathApp(batch, runner, entries, progress)
            app.run()
        if len(app.done) + len(app.loader.passed_over) != len(entries):
            raise RuntimeError("the pipeline stopped before the last slide")
        if app.loader.passed_over:
            app.done = runner.work_through(entries)  # This skips all that is finished.
    answers = answers_in(runner.as_reviewed(app.done))
    say(batch_summary(answers, len(runner.folder.listed), out))

    failures = failures_in(answers)
    failed_slides = {failure["slide_id"] for failure in failures}
    exit_status = 1 if failures else 0
    write_status(
        out,
        "failed" if failures else "ok",
        exit_status,
        f"{len(failed_slides)} of {len(entries)} slides failed",
        rows=count_statuses(answers),
        failures=failures,
        engines=batch.engines,
    )
    return exit_status
