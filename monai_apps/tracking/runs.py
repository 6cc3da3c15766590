"""One MLflow run. Once it has started, no fault of the server stops the work that it records."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from monai_apps.base.progress import say
from monai_apps.base.version import code_version
from monai_apps.tracking.client import connect, experiment_id, without_passwords

if TYPE_CHECKING:
    from mlflow import MlflowClient

PARENT_TAG = "mlflow.parentRunId"
BUNDLE_ARTIFACT = "bundle"
RESULTS_ARTIFACT = "results"
SECONDS_BETWEEN_TRIES = 60


class Run:
    """What cannot be sent waits, in order, and is tried again a minute later and at the end."""

    def __init__(self, client: "MlflowClient", run_id: str) -> None:
        self.client = client
        self.id = run_id
        self.waiting: list[Callable[[], object]] = []
        self.next_try = 0.0
        self.children: list[Run] = []

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.end("KILLED" if kind is KeyboardInterrupt else "FAILED" if kind else "FINISHED")

    @classmethod
    def start(
        cls, name: str, parent: str | None = None, resume: str | None = None, experiment: str | None = None
    ) -> "Run":
        from mlflow.exceptions import MlflowException

        client = connect()
        if resume:
            try:
                client.update_run(resume, status="RUNNING")
                client.set_tag(resume, "code_version", code_version())
                return cls(client, resume)
            except MlflowException:
                say(f"MLflow no longer has run {resume}, so a new one starts")
        within = client.get_run(parent).info.experiment_id if parent else experiment_id(client, experiment)
        tags = {"code_version": code_version()} | ({PARENT_TAG: parent} if parent else {})
        return cls(client, client.create_run(within, tags=tags, run_name=name).info.run_id)

    def nested(self, name: str, params: Mapping[str, Any]) -> "Run":
        """The child of this name, which is new unless this run was resumed."""
        child = Run(self.client, "")

        def find_or_create() -> None:
            experiment = self.client.get_run(self.id).info.experiment_id
            children = self.client.search_runs([experiment], f"tags.`{PARENT_TAG}` = '{self.id}'")
            found = next((run for run in children if run.info.run_name == name), None)
            child.id = (found or self.client.create_run(experiment, None, {PARENT_TAG: self.id}, name)).info.run_id

        child.send(find_or_create)
        child.log(params=params)
        self.children.append(child)
        return child

    def adopt(self, run_id: str) -> None:
        """Nest a run here that an earlier start of the same sweep finished."""
        with suppress(Exception):  # The run may be in another store, or deleted; its results are on disk.
            self.client.set_tag(run_id, PARENT_TAG, self.id)

    def send(self, request: Callable[[], object]) -> None:
        self.waiting.append(request)
        if time.monotonic() >= self.next_try:
            self.flush()

    def flush(self) -> None:
        while self.waiting:
            try:
                self.waiting[0]()
            except Exception as error:  # Whatever went wrong with the record, the model matters more.
                cause = without_passwords(" ".join(str(error).split()))[:150]
                say(f"warning: MLflow does not answer ({cause}); the work goes on")
                self.next_try = time.monotonic() + SECONDS_BETWEEN_TRIES
                return
            self.waiting.pop(0)

    def log(
        self,
        *,
        params: Mapping[str, Any] = {},
        tags: Mapping[str, Any] = {},
        metrics: Mapping[str, float] = {},
        step: int = 0,
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(time.time() * 1000)
        batch = (
            [Metric(key, float(value), now, step) for key, value in metrics.items() if math.isfinite(value)],
            [Param(key, str(value)) for key, value in params.items()],
            [RunTag(key, str(value)) for key, value in tags.items()],
        )
        self.send(lambda: self.client.log_batch(self.id, *batch))

    def upload(self, path: Path, folder: str | None = None) -> None:
        self.send(lambda: self.client.log_artifact(self.id, str(path), folder))

    def put_in_bundle(self, name: str, content: Path | str) -> None:
        """At once, and with any error: for `send`, or for a caller that cannot do without it."""
        place = PurePosixPath(BUNDLE_ARTIFACT, name)
        if isinstance(content, str):
            self.client.log_text(self.id, content, str(place))
        else:
            self.client.log_artifact(self.id, str(content), str(place.parent))

    def end(self, status: str = "FINISHED") -> None:
        for child in self.children:
            child.end(status)
        self.waiting.append(lambda: self.client.set_terminated(self.id, status))
        self.flush()
        if self.waiting:
            say("warning: the MLflow run is incomplete; everything is in the output folder")
