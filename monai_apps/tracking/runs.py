"""Records one run in MLflow. Once the run has started, no fault of the server stops the work that it records."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from monai_apps.base.progress import say
from monai_apps.base.version import code_version
from monai_apps.tracking.client import connect, find_or_create_experiment, safe_message

if TYPE_CHECKING:
    from mlflow import MlflowClient

PARENT_TAG = "mlflow.parentRunId"
BUNDLE_ARTIFACT = "bundle"
RESULTS_ARTIFACT = "results"
SECONDS_BETWEEN_TRIES = 60


class Run:
    """A run in MLflow. As a context manager, it ends with the status that its block earned.

    A request that cannot be sent waits, and so do those after it. They are tried again a minute later, and at the end.
    """

    def __init__(self, client: "MlflowClient", run_id: str) -> None:
        self.client = client
        self.id = run_id
        self.unsent: list[Callable[[], object]] = []
        self.next_try = 0.0
        self.children: list[Run] = []
        self.earlier_params: set[str] = set()
        """The parameters that a resumed run has already. MLflow refuses a request that gives one another value."""

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.end("FINISHED")
        elif error_type is KeyboardInterrupt:
            self.end("KILLED")
        else:
            self.end("FAILED")

    @classmethod
    def start(
        cls, name: str, parent: str | None = None, resume: str | None = None, experiment: str | None = None
    ) -> "Run":
        """Start a run, or go on with the one whose id is `resume` if MLflow still has it.

        `parent` is the id of a run to nest it in. Without one it goes into `experiment`, by default the user's.
        """
        from mlflow.exceptions import MlflowException

        client = connect()
        if resume:
            try:
                client.update_run(resume, status="RUNNING")
                client.set_tag(resume, "code_version", code_version())
                run = cls(client, resume)
                run.note_earlier_params()
                return run
            except MlflowException:
                say(f"MLflow no longer has run {resume}, so a new one starts")
        tags = {"code_version": code_version()}
        if parent:
            tags[PARENT_TAG] = parent
            experiment_id = client.get_run(parent).info.experiment_id
        else:
            experiment_id = find_or_create_experiment(client, experiment)
        return cls(client, client.create_run(experiment_id, tags=tags, run_name=name).info.run_id)

    def note_earlier_params(self) -> None:
        self.earlier_params = set(self.client.get_run(self.id).data.params)

    def child(self, name: str, params: Mapping[str, object]) -> "Run":
        """Return the child run of this name, which is new unless this run was resumed. It ends when this run does."""
        # The child learns its id from its first request, which may have to wait like any other.
        child = Run(self.client, run_id="")

        def fetch_id() -> None:
            child.id = self.find_or_create_child(name)
            child.note_earlier_params()

        child.send(fetch_id)
        child.log(params=params)
        self.children.append(child)
        return child

    def find_or_create_child(self, name: str) -> str:
        """Return the id of the child run of this name."""
        experiment_id = self.client.get_run(self.id).info.experiment_id
        for child in self.client.search_runs([experiment_id], f"tags.`{PARENT_TAG}` = '{self.id}'"):
            if child.info.run_name == name:
                return child.info.run_id
        return self.client.create_run(experiment_id, tags={PARENT_TAG: self.id}, run_name=name).info.run_id

    def adopt(self, run_id: str) -> None:
        """Nest a run here that an earlier start of the same sweep or study finished."""
        with suppress(Exception):  # The run may be in another store, or deleted; its results are on disk.
            self.client.set_tag(run_id, PARENT_TAG, self.id)

    def log(
        self,
        *,
        params: Mapping[str, object] = {},
        tags: Mapping[str, object] = {},
        metrics: Mapping[str, float] = {},
        step: int = 0,
    ) -> None:
        """Record parameters, tags and metrics in one request. A metric that is NaN or infinite is left out."""
        from mlflow.entities import Param, RunTag

        new_metrics = metric_entities(metrics, step)
        all_params = [Param(key, str(value)) for key, value in params.items()]
        new_tags = [RunTag(key, str(value)) for key, value in tags.items()]

        def request() -> None:
            new_params = [param for param in all_params if param.key not in self.earlier_params]
            self.client.log_batch(self.id, new_metrics, new_params, new_tags)

        self.send(request)

    def log_steps(self, metrics_by_step: Mapping[int, Mapping[str, float]]) -> None:
        """Record the metrics of several steps in one request."""
        metrics = [metric for step, values in metrics_by_step.items() for metric in metric_entities(values, step)]
        self.send(lambda: self.client.log_batch(self.id, metrics))

    def upload(self, path: Path, folder: str | None = None) -> None:
        """Add a file to the run's artifacts, in `folder` if one is given."""
        self.send(lambda: self.client.log_artifact(self.id, str(path), folder))

    def put_in_bundle(self, name: str, content: Path | str) -> None:
        """Upload a file or a text into the run's copy of the bundle.

        Unlike the other methods, this one acts at once and raises any error. Wrap it in `send` if it may wait.
        """
        artifact = PurePosixPath(BUNDLE_ARTIFACT, name)
        if isinstance(content, str):
            self.client.log_text(self.id, content, str(artifact))
        else:
            self.client.log_artifact(self.id, str(content), str(artifact.parent))

    def end(self, status: str = "FINISHED") -> None:
        """End the run and its children, after a last try at whatever has not been sent."""
        for child in self.children:
            child.end(status)
        self.unsent.append(lambda: self.client.set_terminated(self.id, status))
        self.flush()
        if self.unsent:
            say("warning: the MLflow run is incomplete; everything is in the output folder")

    def send(self, request: Callable[[], object]) -> None:
        """Make a request now or, if the server has lately failed, later."""
        self.unsent.append(request)
        if time.monotonic() >= self.next_try:
            self.flush()

    def flush(self) -> None:
        """Make the waiting requests in their order, until one fails."""
        while self.unsent:
            request = self.unsent[0]
            try:
                request()
            except Exception as error:  # Whatever went wrong with the record, the model matters more.
                say(f"warning: MLflow does not answer ({safe_message(error, 150)}); the work goes on")
                self.next_try = time.monotonic() + SECONDS_BETWEEN_TRIES
                return
            self.unsent.pop(0)


def metric_entities(metrics: Mapping[str, float], step: int) -> list[Any]:
    """Return the finite metrics as MLflow takes them."""
    from mlflow.entities import Metric

    now_ms = int(time.time() * 1000)
    return [Metric(key, float(value), now_ms, step) for key, value in metrics.items() if math.isfinite(value)]
