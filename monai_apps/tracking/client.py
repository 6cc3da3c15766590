"""The connection to MLflow: the user's server, or SQLite in the working folder."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from monai_apps.base.errors import UserError
from monai_apps.base.progress import say

if TYPE_CHECKING:
    from mlflow import MlflowClient

DEFAULT_EXPERIMENT = "melapath"
SQLITE = "sqlite:///"


def tracking_uri() -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}mlflow.db"
    return f"{SQLITE}{Path(uri.removeprefix(SQLITE)).absolute()}" if uri.startswith(SQLITE) else uri


def without_passwords(text: str) -> str:
    return re.sub(r"://[^/@\s]*@", "://", text)


def disable_telemetry() -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    from mlflow.telemetry import set_telemetry_client

    # `import monai` has imported MLflow before us, and MLflow read the variable then.
    set_telemetry_client()


def connect() -> "MlflowClient":
    """A client whose server has answered."""
    # By default MLflow retries for minutes before it admits that a server is gone.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    disable_telemetry()
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    uri = tracking_uri()

    def answering_client() -> MlflowClient:
        client = MlflowClient(uri, registry_uri=os.environ.get("MLFLOW_REGISTRY_URI", uri))
        client.search_experiments(max_results=1)
        return client

    try:
        if not uri.startswith(SQLITE):
            return answering_client()
        # Two runs that create the same new database at once would corrupt it.
        with FileLock(f"{uri.removeprefix(SQLITE)}.lock"):
            return answering_client()
    except Exception as error:  # MLflow passes on the errors of requests, SQLAlchemy and every database driver.
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            without_passwords(f"MLflow at {uri} does not answer ({cause}); start it, or change MLFLOW_TRACKING_URI")
        ) from error


def experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_EXPERIMENT)


def experiment_id(client: "MlflowClient", name: str | None = None) -> str:
    from mlflow.exceptions import MlflowException

    name = name or experiment_name()
    uri = tracking_uri()
    beside_database = Path(uri.removeprefix(SQLITE)).with_name("mlartifacts").as_uri() if SQLITE in uri else None
    try:
        return client.create_experiment(name, artifact_location=beside_database)
    except MlflowException:
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            raise
    if experiment.lifecycle_stage != "active":
        raise UserError(f"the MLflow experiment '{name}' was deleted; restore it, or set MLFLOW_EXPERIMENT_NAME")
    return experiment.experiment_id


def serve_ui(port: int) -> None:
    """Replace this process with MLflow's server."""
    uri = tracking_uri()
    if uri.startswith(("http://", "https://")):
        raise UserError(f"MLFLOW_TRACKING_URI names a server already; open {without_passwords(uri)}")
    if uri.startswith(SQLITE) and not Path(uri.removeprefix(SQLITE)).is_file():
        raise UserError(f"{uri.removeprefix(SQLITE)}: no runs here; start this in the folder where you trained")
    # Job execution serves none of our features, and takes 2 GB.
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    options += ["--uvicorn-opts=--log-level warning"]
    # MLflow's front page is made for language models, and does not show the runs.
    ours = connect().get_experiment_by_name(experiment_name())
    page = f"experiments/{ours.experiment_id}/runs" if ours else "experiments"
    say(f"Open http://127.0.0.1:{port}/#/{page}?workflowType=machine_learning in a few seconds. Ctrl+C stops it.")
    os.execve(sys.executable, [sys.executable, "-m", "mlflow", "server", *options], os.environ | settings)
